"""`cov` and `corr` of each group."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from mgreduce._api.submit import allowing_empty_slices
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._xarray.group_parts import GroupParts, aligned_codes
from mgreduce._xarray.groupers import Key
from mgreduce._xarray.operands import along_axes_of, lined_up, repeated_for
from mgreduce._xarray.pairs import Pair
from mgreduce._xarray.reducing import Arguments


@taking_dask_array
def of_grouped_pair(
    name: str, keys: Sequence[Key], by: xr.Variable, pair: tuple[Any, ...], **keywords: Any
) -> Any:
    """Calls the method `name` of `Pair(*pair)`, "cov" or "corr", for each group."""
    return getattr(_GroupedPair(keys, by, *pair), name)(**keywords)


class _GroupedPair(Pair):
    def __init__(self, keys: Sequence[Key], by: xr.Variable, data: Any, *others: Any) -> None:
        super().__init__(data, *others)
        self._keys, self._by, self._whole = keys, by, data

    def _reduce(self, name: str, **keywords: Any) -> Any:
        frame, (first, second) = self._frame, self._arrays
        if set(self._by.dims).isdisjoint(self._dims):
            return super()._reduce(name, **keywords)
        array = frame.copy(deep=False, data=along_axes_of(frame, repeated_for(first, frame)))
        options = self._options_for(frame) | keywords
        call = Arguments([name], self._dims, None, self._weights, True, options)
        by = aligned_codes(array, self._by, self._whole)
        return _PairParts(second, array, self._keys, by, call).reduce(array, call)[name]

    def _count(self, flags: Any, call: Arguments) -> Any:
        if set(self._by.dims).isdisjoint(self._dims):
            return super()._count(flags, call)
        parts = GroupParts(flags, self._keys, aligned_codes(flags, self._by, self._whole), call)
        return parts.reduce(flags, call)["count_nonzero"]


class _PairParts(GroupParts):
    def __init__(self, other: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._other = other

    def _values(self, array: xr.Variable, call: Arguments) -> dict[str, Any]:
        by, axes = self._by.set_dims(array.dims).data, array.get_axis_num(call.dims)
        options = lined_up(call.options | {"weights": call.weights}, xr.DataArray(array))
        options["other"] = along_axes_of(array, self._other)
        with allowing_empty_slices():
            return self._stats(by, array.data, call.names, axes, **options)
