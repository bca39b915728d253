"""Finds the `first` or the `last` value of each group, in one read of the data."""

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
from mgreduce._xarray.operands import from_nullable, is_numeric, keeps_nan, with_numpy_dtype
from mgreduce._xarray.other_values import has_pandas_dtype
from mgreduce._xarray.reducing import Arguments
from mgreduce._xarray.results import placed_like, with_room_for_nan

ENDS = ("first", "last")
_IMAGINARY_UNIT = complex(-0.0, 1)  # A product with `1j` would turn -0.0 into 0.0.


class EndReducer(GroupReducer):
    """Finds the first or the last value along the dimensions of the groups."""

    def _values(self, array: xr.Variable, call: Arguments) -> dict[str, Any]:
        [name], data = call.names, from_nullable(array.data)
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
                ends = self._stats(by, _ranked(values, positions, skips), [extreme], axes)[extreme]
            rank = ends.real
            return np.where(np.floor(rank) == rank, ends - rank, complex(nan, nan))

        values = mgreduce.lazy(data)
        if data.dtype.kind != "c":
            return {name: imaginary_ends(values).imag.astype(with_room_for_nan(data.dtype))}
        values = np.where(np.isnan(values), complex(nan, nan), values)
        ends = imaginary_ends(values.real).imag + imaginary_ends(values.imag)
        return {name: ends.astype(data.dtype)}


def _only_ends(by: xr.Variable, name: str) -> xr.Variable:
    """Returns codes in which only the first or the last member of each group is still in it."""
    order = slice(None, None, 1 if name == "first" else -1)
    codes = by.values.ravel()[order]
    groups, ends = np.unique(codes, return_index=True)
    kept = np.full(codes.size, NO_GROUP)
    kept[ends] = groups
    return xr.Variable(by.dims, kept[order].reshape(by.shape))


def _positions(by: xr.Variable, dims: Sequence[Hashable]) -> list[np.ndarray]:
    """Returns a vector along each axis of `by`. Their broadcast sum counts up in C order."""
    vectors, stride = [], 1.0
    for dim in reversed(by.dims):
        vector = stride * np.arange(by.sizes[dim])
        vectors.append(vector.reshape([-1 if name == dim else 1 for name in dims]))
        stride *= by.sizes[dim]
    return vectors


def _ranked(values: Any, positions: Sequence[Any], skips: bool) -> Any:
    """Packs each value into a complex number: minus its position, plus i times the value.

    Complex numbers are ordered by their real parts, so the maximum holds the first value and the
    minimum the last. A NaN that must not be skipped is marked by a real part that isn't whole.
    """
    is_finite, for_nan = np.isfinite(values), nan if skips else 0.5
    special = np.where(values > 0, complex(0, inf), np.where(values < 0, complex(0, -inf), for_nan))
    finite = np.where(is_finite, values.astype(np.float64), 0)
    ranked = np.where(is_finite, finite * _IMAGINARY_UNIT, special)
    for vector in positions:
        ranked = ranked - vector
    return ranked


class _EndParts(EndReducer, GroupParts):
    def _of_any_values(self, array: Any, call: Arguments) -> dict[str, Any]:
        [name] = call.names
        if has_pandas_dtype(array) and not is_numeric(array):
            return {}
        if set(array.dims).isdisjoint(call.dims):
            return {name: self._repeated(with_numpy_dtype(array))}
        if is_numeric(array):
            return self.reduce_array(array, call)
        if self._by.chunks is not None:
            raise TypeError(
                f"{array.name or 'The data'} holds {array.dtype} values, whose {name} needs groups "
                "that aren't lazy. Compute what you group by, or leave the variable out."
            )

        def reduce(groups: Any, dim: Any) -> Any:
            keywords = {"keep_attrs": call.keep_attrs, "skipna": call.skipna}
            [result] = groups.reduce(getattr(duck_array_ops, name), dim, **keywords).values()
            return result

        return {name: self._of_xarrays_groups(array.variable, call, reduce)}


@taking_dask_array
def group_ends(data: Any, keys: Sequence[Key], by: xr.Variable, call: Arguments) -> Any:
    """Returns each group's first or last value. A Dataset loses variables such as categoricals."""
    [name] = call.names
    if name not in (results := _EndParts(data, keys, by, call).reduce(data, call)):
        raise TypeError(f"Values of dtype {data.dtype} have no {name}")
    return results[name]
