"""`cov` and `corr` of two DataArrays."""

from collections.abc import Callable
from typing import Any

import xarray as xr

import mgreduce
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._xarray.operands import (
    along_axes_of,
    checked_weights,
    dimensions,
    is_nullable,
    joint_frame,
    keeps_nan,
    lined_up,
    on_shared_labels,
    plain,
)
from mgreduce._xarray.reducing import statistic_of


def cov(
    data: Any,
    other: Any,
    dim: Any = None,
    *,
    ddof: float = 1,
    skipna: bool | None = None,
    weights: Any = None,
    **options: Any,
) -> Any:
    """The covariance with `other` over the named dimensions, as `xarray.cov` gives it."""
    pair = _Pair(data, other, dim, weights, options)
    function = mgreduce.cov if keeps_nan(skipna) else mgreduce.nancov
    if weights is None or ddof == 0:
        return pair.reduce(function, ddof=ddof)
    # xarray takes ddof from the number of pairs, and not from the sum of their weights.
    biased, count = pair.reduce(function, ddof=0), pair.count()
    factor = count / (count - ddof).where(count > ddof)
    return biased.copy(data=(biased * factor.astype(biased.dtype)).data)


def corr(
    data: Any,
    other: Any,
    dim: Any = None,
    *,
    skipna: bool | None = None,
    weights: Any = None,
    **options: Any,
) -> Any:
    """The correlation with `other` over the named dimensions, as `xarray.corr` gives it."""
    pair = _Pair(data, other, dim, weights, options)
    return pair.reduce(mgreduce.corr if keeps_nan(skipna) else mgreduce.nancorr)


class _Pair:
    """Two DataArrays and their weights, aligned by label and broadcast by name."""

    def __init__(self, a: Any, b: Any, dim: Any, weights: Any, options: dict[str, Any]) -> None:
        if not isinstance(b, xr.DataArray):
            raise TypeError(f"other must be a DataArray, not {type(b).__name__}")
        if isinstance(where := options.get("where"), xr.DataArray):
            xr.align(a, where, join="exact", copy=False)
        a, b = (x.copy(deep=False, data=plain(x.data)) if is_nullable(x) else x for x in (a, b))
        a, b = self._unweighted = on_shared_labels(a, b)
        self._frame = joint_frame([a, b], keep_attrs=True)
        if weights is not None:
            # A coordinate on which the two differ is dropped, and the weights may bring it back.
            a, b, frame, weights = on_shared_labels(a, b, self._frame, checked_weights(weights))
            self._frame = joint_frame([frame, weights])
            if not set(weights.dims) <= {*a.dims, *b.dims}:
                a = xr.broadcast(a, weights)[0]
        # The name and the attributes are those that arithmetic gives.
        model = _stand_in(self._unweighted[0]) & _stand_in(b)
        self._frame.name, self._frame.attrs = model.name, model.attrs
        self._arrays, self._weights, self._options = (a, b), weights, options
        self._dims = dimensions(dim, dict(self._frame.sizes))

    def reduce(self, function: Callable[..., Any], **keywords: Any) -> Any:
        frame = self._frame
        options = lined_up(self._options_for(frame) | keywords | {"weights": self._weights}, frame)
        keepdims = options.pop("keepdims", False)
        a, b = (along_axes_of(frame, array) for array in self._arrays)
        with allowing_empty_slices():
            values = function(a, b, frame.get_axis_num(self._dims), **options)
        return frame.reduce(lambda *_, **__: values, self._dims, keepdims=keepdims)

    def count(self) -> Any:
        """Counts the pairs in which neither value is missing, whether or not they have a weight."""
        complete = self._unweighted[0].notnull() & self._unweighted[1].notnull()
        dims = [name for name in self._dims if name in complete.dims]
        return statistic_of(complete, "count_nonzero", dims, **self._options_for(complete))

    def _options_for(self, array: Any) -> dict[str, Any]:
        if not isinstance(where := self._options.get("where"), xr.DataArray):
            return self._options
        return self._options | {"where": xr.align(array, where, join="left", copy=False)[1]}


def _stand_in(array: Any) -> Any:
    return xr.DataArray(False, name=array.name, attrs=array.attrs)
