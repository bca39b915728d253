"""`cov` and `corr` of two DataArrays."""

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
    with_numpy_dtype,
)
from mgreduce._xarray.reducing import Arguments, OverDimensions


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
    """The covariance with `other` over the named dimensions, as `xarray.cov` gives it.

    So with `weights`, `ddof` comes off the number of pairs, and not the sum of the weights. Unlike
    in xarray, float32 stays float32, and ``skipna=False`` lets NaN through.

    >>> x = xr.DataArray([1.0, 4, 1, 8], dims="t")
    >>> x.mgreduce.cov(-x, "t").item()
    -11.0
    """
    return Pair(data, other, dim, weights, options).cov(skipna, ddof)


def corr(
    data: Any,
    other: Any,
    dim: Any = None,
    *,
    skipna: bool | None = None,
    weights: Any = None,
    **options: Any,
) -> Any:
    """The correlation with `other` over the named dimensions, as `xarray.corr` gives it.

    >>> x = xr.DataArray([1.0, 4, 1, 8], dims="t")
    >>> x.mgreduce.corr(x, "t").item()
    1.0
    """
    return Pair(data, other, dim, weights, options).corr(skipna)


class Pair:
    """Two DataArrays and their weights, aligned by label and broadcast by name."""

    def __init__(self, a: Any, b: Any, dim: Any, weights: Any, options: dict[str, Any]) -> None:
        if not isinstance(b, xr.DataArray):
            raise TypeError(f"other must be a DataArray, not {type(b).__name__}")
        if isinstance(where := options.get("where"), xr.DataArray):
            xr.align(a, where, join="exact", copy=False)
        a, b = (with_numpy_dtype(x) if is_nullable(x) else x for x in (a, b))
        a, b = self._unweighted = on_shared_labels(a, b)
        self._frame = joint_frame([a, b], keep_attrs=True)
        if weights is not None:
            # A coordinate on which a and b differ is dropped, and the weights may bring it back.
            a, b, frame, weights = on_shared_labels(a, b, self._frame, checked_weights(weights))
            self._frame = joint_frame([frame, weights])
            if not set(weights.dims) <= {*a.dims, *b.dims}:
                a = xr.broadcast(a, weights)[0]
        # The name and the attributes are those that arithmetic gives.
        model = _name_and_attrs_of(self._unweighted[0]) & _name_and_attrs_of(b)
        self._frame.name, self._frame.attrs = model.name, model.attrs
        self._arrays, self._weights, self._options = (a, b), weights, options
        self._dims = dimensions(dim, dict(self._frame.sizes))

    def cov(self, skipna: bool | None, ddof: float) -> Any:
        name = "cov" if keeps_nan(skipna) else "nancov"
        if self._weights is None or ddof == 0:
            return self._reduce(name, ddof=ddof)
        # xarray takes ddof from the number of pairs, and not from the sum of their weights.
        biased, count = self._reduce(name, ddof=0), self._complete_pairs()
        factor = count / (count - ddof).where(count > ddof)
        return biased.copy(data=(biased * factor.astype(biased.dtype)).data)

    def corr(self, skipna: bool | None) -> Any:
        return self._reduce("corr" if keeps_nan(skipna) else "nancorr")

    def _reduce(self, name: str, **keywords: Any) -> Any:
        frame, function = self._frame, getattr(mgreduce, name)
        options = lined_up(self._options_for(frame) | keywords | {"weights": self._weights}, frame)
        keepdims = options.pop("keepdims", False)
        a, b = (along_axes_of(frame, array) for array in self._arrays)
        with allowing_empty_slices():
            values = function(a, b, frame.get_axis_num(self._dims), **options)
        return frame.reduce(lambda *_, **__: values, self._dims, keepdims=keepdims)

    def _complete_pairs(self) -> Any:
        """Counts the pairs in which neither value is missing, whether or not they have a weight."""
        complete = self._unweighted[0].notnull() & self._unweighted[1].notnull()
        dims = [name for name in self._dims if name in complete.dims]
        options = self._options_for(complete)
        return self._count(complete, Arguments(["count_nonzero"], dims, None, None, None, options))

    def _count(self, flags: Any, call: Arguments) -> Any:
        statistics: Any = OverDimensions(flags)
        return statistics.count_nonzero(call.dims, **call.options)

    def _options_for(self, array: Any) -> dict[str, Any]:
        if not isinstance(where := self._options.get("where"), xr.DataArray):
            return self._options
        return self._options | {"where": xr.align(array, where, join="left", copy=False)[1]}


def _name_and_attrs_of(array: Any) -> Any:
    return xr.DataArray(False, name=array.name, attrs=array.attrs)
