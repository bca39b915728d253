"""What `cov` and `corr` share."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import xarray as xr

from mgreduce.xarray._operands import checked_weights, dimensions, lined_up, plain
from mgreduce.xarray._reducing import allowing_empty_slices


class Pair:
    """Two DataArrays and their weights, aligned by label and broadcast by name."""

    def __init__(self, a: Any, b: Any, dim: Any, weights: Any, options: dict[str, Any]) -> None:
        if not isinstance(b, xr.DataArray):
            raise TypeError(f"other must be a DataArray, not {type(b).__name__}")
        if isinstance(where := options.get("where"), xr.DataArray):
            xr.align(a, where, join="exact", copy=False)
        a, b = (own.copy(deep=False, data=plain(own.data)) for own in (a, b))
        a, b = self._unweighted = xr.align(a, b, join="inner", copy=False)
        # Arithmetic on stand-ins settles the dimensions, coordinates, name and attributes.
        self._frame = _stand_in(a) & _stand_in(b)
        if weights is not None:
            a, b, weights = xr.align(a, b, checked_weights(weights), join="inner", copy=False)
            if not set(weights.dims) <= set(self._frame.dims):
                a = xr.broadcast(a, weights)[0]
            self._frame = self._frame & _stand_in(weights).drop_attrs().rename(self._frame.name)
        self._arrays, self._weights, self._options = (a, b), weights, options
        self._dims = dimensions(dim, dict(self._frame.sizes))

    def reduce(self, function: Callable[..., Any], **own: Any) -> Any:
        frame, options = self._frame, self._options_for(self._frame) | own
        if isinstance(options.get("where"), xr.DataArray):
            options["where"] = lined_up(options["where"], frame)
        if self._weights is not None:
            options["weights"] = lined_up(self._weights, frame)
        keepdims = options.pop("keepdims", False)
        a, b = (lined_up(array, frame) for array in self._arrays)
        with allowing_empty_slices():
            values = function(a, b, frame.get_axis_num(self._dims), **options)
        return frame.reduce(lambda *_, **__: values, self._dims, keepdims=keepdims)

    def count(self) -> Any:
        """The complete pairs, whether or not they have a weight."""
        complete = self._unweighted[0].notnull() & self._unweighted[1].notnull()
        dims = [name for name in self._dims if name in complete.dims]
        return complete.mgreduce.count_nonzero(dims, **self._options_for(complete))

    def _options_for(self, array: Any) -> dict[str, Any]:
        if not isinstance(where := self._options.get("where"), xr.DataArray):
            return self._options
        return self._options | {"where": xr.align(array, where, join="left", copy=False)[1]}


def _stand_in(array: Any) -> Any:
    return array.copy(deep=False, data=da.empty(array.shape, dtype=bool, chunks=-1))
