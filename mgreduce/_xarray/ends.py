"""The `first` and `last` value of each group, each from one read."""

from collections.abc import Hashable, Sequence
from math import inf, nan
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import duck_array_ops

import mgreduce
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.bins import NO_GROUP
from mgreduce._xarray.group_parts import GroupParts, GroupReducer
from mgreduce._xarray.groupers import Key
from mgreduce._xarray.operands import is_numeric, keeps_nan, plain
from mgreduce._xarray.other_values import is_of_pandas
from mgreduce._xarray.reducing import Arguments
from mgreduce._xarray.results import placed_like, with_room_for_nan

ENDS = ("first", "last")
_IMAGINARY_UNIT = complex(-0.0, 1)  # A product with `1j` would turn -0.0 into 0.0.


class EndReducer(GroupReducer):
    """Finds one of `ENDS` along the dimensions of the groups."""

    def _values(self, array: xr.Variable, call: Arguments) -> dict[str, Any]:
        [name], data = call.names, plain(array.data)
        skips = data.dtype.kind in "fc" and not keeps_nan(call.skipna)
        axes = array.get_axis_num([dim for dim in call.dims if dim in array.dims])
        if not skips and self._by.chunks is None:
            # With all other members left out, a group's maximum is the value at its end.
            by = _only_ends(self._by, name).set_dims(array.dims).data
            with allowing_empty_slices():
                return {name: self._stats(by, data, ["max"], axes)["max"]}

        by, extreme = self._by.set_dims(array.dims).data, "nanmax" if name == "first" else "nanmin"
        positions = [placed_like(data, term) for term in _positions(self._by, array.dims)]

        def imaginary_ends(values: Any) -> Any:
            with allowing_empty_slices():
                found = self._stats(by, _ranked(values, positions, skips), [extreme], axes)[extreme]
            rank = found.real
            return np.where(np.floor(rank) == rank, found - rank, complex(nan, nan))

        values = mgreduce.lazy(data)
        if data.dtype.kind != "c":
            return {name: imaginary_ends(values).imag.astype(with_room_for_nan(data.dtype))}
        values = np.where(np.isnan(values), complex(nan, nan), values)
        found = imaginary_ends(values.real).imag + imaginary_ends(values.imag)
        return {name: found.astype(data.dtype)}


def _only_ends(by: xr.Variable, name: str) -> xr.Variable:
    """The codes, with each group cut down to its first or last member."""
    order = slice(None, None, 1 if name == "first" else -1)
    codes = by.values.ravel()[order]
    groups, ends = np.unique(codes, return_index=True)
    kept = np.full(codes.size, NO_GROUP)
    kept[ends] = groups
    return xr.Variable(by.dims, kept[order].reshape(by.shape))


def _positions(by: xr.Variable, dims: Sequence[Hashable]) -> list[np.ndarray]:
    """Lines along the axes `dims`, whose sum numbers the elements of `by` in C order."""
    lines, stride = [], 1.0
    for dim in reversed(by.dims):
        line = stride * np.arange(by.sizes[dim])
        lines.append(line.reshape([-1 if each == dim else 1 for each in dims]))
        stride *= by.sizes[dim]
    return lines


def _ranked(values: Any, positions: Sequence[Any], skips: bool) -> Any:
    """Complex numbers with minus the position as their real part, and the value as the other.

    They are ordered by their real parts, so an extreme carries the value at one end along. A NaN
    that must not be skipped is marked by a real part that isn't whole.
    """
    is_finite, marked = np.isfinite(values), nan if skips else 0.5
    others = np.where(values > 0, complex(0, inf), np.where(values < 0, complex(0, -inf), marked))
    finite = np.where(is_finite, values.astype(np.float64), 0)
    ranked = np.where(is_finite, finite * _IMAGINARY_UNIT, others)
    for line in positions:
        ranked = ranked - line
    return ranked


class _EndParts(EndReducer, GroupParts):
    def _of_any_values(self, array: Any, call: Arguments) -> dict[str, Any]:
        [name] = call.names
        if is_of_pandas(array) and not is_numeric(array):
            return {}
        if set(array.dims).isdisjoint(call.dims):
            return {name: self._repeated(array.copy(deep=False, data=plain(array.data)))}
        if is_numeric(array):
            return self.reduce_array(array, call)
        if self._by.chunks is not None:
            raise TypeError(
                f"{array.name or 'The data'} holds {array.dtype} values, whose {name} needs groups "
                "that aren't lazy. Compute what you group by, or leave the variable out."
            )

        def reduce(groups: Any, dim: Any) -> Any:
            keywords = {"keep_attrs": call.keep_attrs, "skipna": call.skipna}
            [found] = groups.reduce(getattr(duck_array_ops, name), dim, **keywords).values()
            return found

        return {name: self._of_xarrays_groups(array.variable, call, reduce)}


@taking_dask_array
def group_ends(data: Any, keys: Sequence[Key], by: xr.Variable, call: Arguments) -> Any:
    """One of `ENDS` of a DataArray, or of a Dataset's variables but those such as categoricals."""
    [name] = call.names
    if name not in (found := _EndParts(data, keys, by, call).reduce(data, call)):
        raise TypeError(f"Values of dtype {data.dtype} have no {name}")
    return found[name]
