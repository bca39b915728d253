"""Reduces variables by group, and labels the results as xarray does."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import nan, prod
from operator import methodcaller
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._core.bins import NO_GROUP
from mgreduce._frontends.decisions import applied
from mgreduce._xarray.groupers import Key
from mgreduce._xarray.operands import coordinates_without, is_numeric, with_numpy_dtype
from mgreduce._xarray.other_values import (
    as_dataset,
    count_any_all,
    has_pandas_dtype,
    statistics_of_other_values,
    xarray_statistic,
)
from mgreduce._xarray.parts import Parts
from mgreduce._xarray.reducing import Arguments, array_over_dimensions, bare_stats
from mgreduce._xarray.results import (
    is_extreme,
    labelled,
    nan_unless,
    promote,
    with_room_for_nan,
)

_JOINT, _MEMBER = "__joint_code__", "__member__"


def aligned_codes(data: Any, by: xr.Variable, whole: Any) -> xr.Variable:
    """Cuts the codes `by`, which were made for `whole`, down to the labels that `data` has."""
    coordinates = coordinates_without(whole, set(whole.dims) - set(by.dims))
    indexed = coordinates.drop_vars(set(coordinates.coords) - set(coordinates.xindexes))
    return xr.align(data, xr.DataArray(by, indexed.coords), join="left", copy=False)[1].variable


class GroupReducer:
    """Reduces `dims` of variables by group. Without `fills`, an empty group's sum is 0, not NaN."""

    def __init__(
        self, keys: Sequence[Key], by: xr.Variable, dims: Sequence[Hashable], fills: bool = True
    ) -> None:
        self._keys, self._by, self._fills = keys, by, fills
        self._edges = keys[0].edges if len(keys) == 1 else None
        self._sizes = {key.name: key.size for key in keys}
        self._size = prod(self._sizes.values())
        # Overlapping seasons give the codes a further dimension: a row for each disjoint set.
        self._overlaps = [name for name in by.dims if all(name not in key.dims for key in keys)]
        self._occupied = None if by.chunks is not None else self._occupancy(dims)
        self.has_gaps = self._occupied is None or not self._occupied.values.all()

    def _occupancy(self, dims: Sequence[Hashable]) -> xr.Variable:
        """Flags the groups that have a member, at each place along the codes' unreduced axes."""
        kept = {k: n for k, n in self._by.sizes.items() if k not in (*dims, *self._overlaps)}
        codes = self._by.transpose(*kept, ...).values
        rows = prod(kept.values())
        flags = np.zeros((rows, self._size + 1), bool)  # NO_GROUP marks the last column
        flags[np.arange(rows)[:, None], codes.reshape(rows, codes.size // max(rows, 1))] = True
        sizes = kept | self._sizes
        return xr.Variable(tuple(sizes), flags[:, :-1].reshape(tuple(sizes.values())))

    def reduce_variable(self, array: xr.Variable, call: Arguments) -> dict[str, xr.Variable]:
        """Returns each statistic, with the groups where the first reduced dimension was."""
        call = call._replace(dims=[*self._overlaps, *call.dims])
        first = min(array.get_axis_num([name for name in call.dims if name in array.dims]))
        kept = [name for name in array.dims if name not in call.dims]
        dims = [*kept[:first], *self._sizes, *kept[first:]]
        reshape = methodcaller("reshape", [{**array.sizes, **self._sizes}[name] for name in dims])
        results = self._values(array, call)
        if len(self._sizes) > 1:
            results = {name: applied(reshape, reshape, values) for name, values in results.items()}
        attrs = array.attrs if call.keep_attrs else None
        return {name: xr.Variable(dims, values, attrs) for name, values in results.items()}

    def _values(self, array: xr.Variable, call: Arguments) -> dict[str, Any]:
        return bare_stats(array, call, partial(self._stats, self._by.set_dims(array.dims).data))

    def _stats(
        self, by: Any, data: Any, names: Sequence[str], axes: tuple[int, ...], **options: Any
    ) -> dict[str, Any]:
        """Calls `stats_by`. As in xarray, a group is NaN if it has no member before `where`."""
        has_where, is_known = "where" in options, self._occupied is not None
        if self.has_gaps and self._fills and not (has_where and is_known):
            filled = [name for name in names if "arg" not in name]
        else:
            filled = [name for name in names if has_where and is_extreme(name)]
        if "method" in options and self.has_gaps:
            options["dtype"] = with_room_for_nan(options["dtype"])
        empty = dict.fromkeys(filled, nan)
        groups: dict[str, Any] = {"size": self._size, "bins": self._edges, "empty": empty}
        results = mgreduce.stats_by(data, by, names, axes, **groups, **options)
        return promote(results, filled, data.dtype)


class GroupParts(GroupReducer, Parts):
    def __init__(self, data: Any, keys: Sequence[Key], by: xr.Variable, call: Arguments) -> None:
        if taken := [key.name for key in keys if key.name in set(data.dims) - set(call.dims)]:
            raise ValueError(
                f"The groups are named {taken[0]!r}, as is a dimension that isn't reduced. "
                "Rename the group, or add that dimension to dim."
            )
        GroupReducer.__init__(self, keys, by, call.dims)
        self._of_dataset = isinstance(data, xr.Dataset)
        if self._overlaps and any("arg" in name for name in call.names):
            raise ValueError("argmin and argmax don't support groups that overlap")
        coordinates = coordinates_without(data, call.dims).drop_vars(self._sizes, errors="ignore")
        if not self._of_dataset and self._has_a_group_per_element():
            coordinates = coordinates_without(data, set(call.dims) - set(by.dims))
        for key in keys:
            coordinates = coordinates.assign_coords(key.coordinates.coords)
        Parts.__init__(self, coordinates)

    def _has_a_group_per_element(self) -> bool:
        """Whether each element is a group of its own, so that the dimensions stay as they are."""
        if self._by.dims != tuple(self._sizes) or self._by.chunks is not None:
            return False
        return np.array_equal(self._by.values.ravel(), np.arange(self._size))

    def reduce_array(self, array: Any, call: Arguments) -> dict[str, Any]:
        if set(array.dims).isdisjoint(self._by.dims):
            results = self._without_groups(array, call)
            return {name: self._repeated(result) for name, result in results.items()}
        if lacking := {k: n for k, n in self._by.sizes.items() if k not in array.dims}:
            array = with_numpy_dtype(array).expand_dims(lacking)
        kept = [name for name in array.dims if name not in (*self._overlaps, *call.dims)]
        order = self._order(array.dims, kept)
        coordinates = coordinates_without(array, call.dims).drop_vars(self._sizes, errors="ignore")
        results = {}
        for name, result in self.reduce_variable(array.variable, call).items():
            values = result.transpose(*order).data
            results[name] = labelled(values, order, coordinates, array.name, result.attrs)
            if "where" in call.options and self._occupied is not None and "arg" not in name:
                results[name] = nan_unless(results[name], self._occupied)
        return results

    def _without_groups(self, array: Any, call: Arguments) -> dict[str, Any]:
        return array_over_dimensions(array, call)

    def _order(self, dims: Sequence[Hashable], kept: list[Hashable]) -> list[Hashable]:
        """The result's dimensions, in the order that xarray gives them without flox."""
        key, *others = self._keys
        if self._of_dataset and not others:
            return [key.name, *kept]
        if others or len(key.dims) > 1 or self._overlaps:
            return [*kept, *self._sizes]
        [along] = key.dims
        return [key.name if name == along else name for name in dims if name in (along, *kept)]

    def without_dimensions(self, array: Any, call: Arguments) -> dict[str, Any]:
        if has_pandas_dtype(array):
            return {}
        same = dict.fromkeys(call.names, self._repeated(array))
        call = call.without_where()._replace(weights=None)
        if array.ndim:
            return same | count_any_all(array, call, self.reduce_array)
        # xarray reduces a scalar, where it leaves an array as it is.
        return same | statistics_of_other_values(array, call, self.reduce_array, self.by_xarray)

    def _repeated(self, array: Any) -> Any:
        array = array.drop_vars(self._sizes, errors="ignore")
        repeated = array.expand_dims(self._sizes).transpose(*self._order((), list(array.dims)))
        if self._occupied is None or self._occupied.ndim > len(self._sizes):
            return repeated
        if is_numeric(array):
            return nan_unless(repeated, self._occupied)
        return repeated if self._occupied.values.all() else repeated.where(self._occupied)

    def by_xarray(self, variable: xr.Variable, name: str, call: Arguments) -> xr.Variable:
        if set(variable.dims).isdisjoint(self._by.dims):
            dims = [dim for dim in call.dims if dim in variable.dims]
            return self._repeated(xarray_statistic(as_dataset(variable), name, call, dims)).variable
        return self._of_xarrays_groups(
            variable, call, lambda groups, dim: xarray_statistic(groups, name, call, dim)
        )

    def _of_xarrays_groups(
        self, variable: xr.Variable, call: Arguments, reduce: Callable[[Any, Any], xr.DataArray]
    ) -> xr.Variable:
        """Calls `reduce` with xarray's own groups of the variable and the dimensions to reduce."""
        dims, along = [*self._overlaps, *call.dims], self._by.dims
        if self._by.chunks is not None or not set(along) <= set(dims):
            raise NotImplementedError("xarray needs computed codes, and reduces all of their axes")
        variable = variable.set_dims({**variable.sizes, **self._by.sizes})
        codes = xr.DataArray(self._by.where(self._by != NO_GROUP).stack({_MEMBER: along}))
        stacked = variable.stack({_MEMBER: along})
        dim = [dim for dim in (_MEMBER, *dims) if dim in stacked.dims]
        occupied = reduce(as_dataset(stacked).groupby(codes.rename(_JOINT)), dim)
        all_groups = occupied.reindex({_JOINT: np.arange(self._size, dtype=float)}).variable
        kept = [dim for dim in variable.dims if dim not in dims]
        return all_groups.unstack({_JOINT: self._sizes}).transpose(*self._order((), kept))
