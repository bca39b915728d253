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
from mgreduce._xarray.operands import coordinates_without, is_numeric, plain
from mgreduce._xarray.other_values import (
    alone,
    counts_and_truths,
    is_of_pandas,
    statistics_of_other_values,
    xarray_statistic,
)
from mgreduce._xarray.parts import Parts
from mgreduce._xarray.reducing import (
    Arguments,
    array_over_dimensions,
    values_of,
)
from mgreduce._xarray.results import is_extreme, labelled, nan_unless, promoted, with_room_for_nan

_JOINT, _MEMBER = "__joint_code__", "__member__"


def cut_to(data: Any, by: xr.Variable, whole: Any) -> xr.Variable:
    """The codes `by`, which were made for `whole`, at those of its labels that `data` has left."""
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
        # Seasons that overlap have a row of codes for each set that doesn't.
        self._overlaps = [name for name in by.dims if all(name not in key.dims for key in keys)]
        self._occupied = None if by.chunks is not None else self._occupancy(dims)
        self.has_gaps = self._occupied is None or not self._occupied.values.all()

    def _occupancy(self, dims: Sequence[Hashable]) -> xr.Variable:
        """Whether each group has a member, along those of the codes' dimensions that stay."""
        kept = {k: n for k, n in self._by.sizes.items() if k not in (*dims, *self._overlaps)}
        codes = self._by.transpose(*kept, ...).values
        rows = prod(kept.values())
        flags = np.zeros((rows, self._size + 1), bool)  # NO_GROUP marks the last column
        flags[np.arange(rows)[:, None], codes.reshape(rows, codes.size // max(rows, 1))] = True
        sizes = kept | self._sizes
        return xr.Variable(tuple(sizes), flags[:, :-1].reshape(tuple(sizes.values())))

    def reduce_variable(self, array: xr.Variable, call: Arguments) -> dict[str, xr.Variable]:
        """Each statistic, with the groups in the place of the first reduced dimension."""
        call = call._replace(dims=[*self._overlaps, *call.dims])
        first = min(array.get_axis_num([name for name in call.dims if name in array.dims]))
        kept = [name for name in array.dims if name not in call.dims]
        dims = [*kept[:first], *self._sizes, *kept[first:]]
        reshape = methodcaller("reshape", [{**array.sizes, **self._sizes}[name] for name in dims])
        found = self._values(array, call)
        if len(self._sizes) > 1:
            found = {name: applied(reshape, reshape, values) for name, values in found.items()}
        attrs = array.attrs if call.keep_attrs else None
        return {name: xr.Variable(dims, values, attrs) for name, values in found.items()}

    def _values(self, array: xr.Variable, call: Arguments) -> dict[str, Any]:
        return values_of(array, call, partial(self._stats, self._by.set_dims(array.dims).data))

    def _stats(
        self, by: Any, data: Any, names: Sequence[str], axes: tuple[int, ...], **options: Any
    ) -> dict[str, Any]:
        """As in xarray, a group with no member is NaN. One that `where` empties has members."""
        selects, is_known = "where" in options, self._occupied is not None
        if self.has_gaps and self._fills and not (selects and is_known):
            filled = [name for name in names if "arg" not in name]
        else:
            filled = [name for name in names if selects and is_extreme(name)]
        if "method" in options and self.has_gaps:
            options["dtype"] = with_room_for_nan(options["dtype"])
        empty = dict.fromkeys(filled, nan)
        groups: dict[str, Any] = {"size": self._size, "bins": self._edges, "empty": empty}
        found = mgreduce.stats_by(data, by, names, axes, **groups, **options)
        return promoted(found, filled, data.dtype)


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
        if not self._of_dataset and self._is_each_element():
            coordinates = coordinates_without(data, set(call.dims) - set(by.dims))
        for key in keys:
            coordinates = coordinates.assign_coords(key.coordinates.coords)
        Parts.__init__(self, coordinates)

    def _is_each_element(self) -> bool:
        """Whether dimensions are grouped by themselves, and stay as they are."""
        if self._by.dims != tuple(self._sizes) or self._by.chunks is not None:
            return False
        return np.array_equal(self._by.values.ravel(), np.arange(self._size))

    def reduce_array(self, array: Any, call: Arguments) -> dict[str, Any]:
        if set(array.dims).isdisjoint(self._by.dims):
            found = self._without_groups(array, call)
            return {name: self._repeated(result) for name, result in found.items()}
        if lacking := {k: n for k, n in self._by.sizes.items() if k not in array.dims}:
            array = array.copy(deep=False, data=plain(array.data)).expand_dims(lacking)
        kept = [name for name in array.dims if name not in (*self._overlaps, *call.dims)]
        order = self._order(array.dims, kept)
        coordinates = coordinates_without(array, call.dims).drop_vars(self._sizes, errors="ignore")
        found = {}
        for name, result in self.reduce_variable(array.variable, call).items():
            values = result.transpose(*order).data
            found[name] = labelled(values, order, coordinates, array.name, result.attrs)
            if "where" in call.options and self._occupied is not None and "arg" not in name:
                found[name] = nan_unless(found[name], self._occupied)
        return found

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
        if is_of_pandas(array):
            return {}
        same = dict.fromkeys(call.names, self._repeated(array))
        call = call.without_where()._replace(weights=None)
        if array.ndim:
            return same | counts_and_truths(array, call, self.reduce_array)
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
            return self._repeated(xarray_statistic(alone(variable), name, call, dims)).variable
        return self._of_xarrays_groups(
            variable, call, lambda groups, dim: xarray_statistic(groups, name, call, dim)
        )

    def _of_xarrays_groups(
        self, variable: xr.Variable, call: Arguments, reduce: Callable[[Any, Any], xr.DataArray]
    ) -> xr.Variable:
        """`reduce` takes xarray's own groups of `alone(variable)`, and the dimensions to reduce."""
        dims, along = [*self._overlaps, *call.dims], self._by.dims
        if self._by.chunks is not None or not set(along) <= set(dims):
            raise NotImplementedError("xarray needs codes at hand, and reduces all of their axes")
        variable = variable.set_dims({**variable.sizes, **self._by.sizes})
        codes = xr.DataArray(self._by.where(self._by != NO_GROUP).stack({_MEMBER: along}))
        stacked = variable.stack({_MEMBER: along})
        dim = [dim for dim in (_MEMBER, *dims) if dim in stacked.dims]
        found = reduce(alone(stacked).groupby(codes.rename(_JOINT)), dim)
        every = found.reindex({_JOINT: np.arange(self._size, dtype=float)}).variable
        kept = [dim for dim in variable.dims if dim not in dims]
        return every.unstack({_JOINT: self._sizes}).transpose(*self._order((), kept))
