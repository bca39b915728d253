"""Calls xarray's groupers to make the codes and the coordinates of groups.

Only this module calls `Grouper.factorize`. xarray's own GroupBy would stack the data, a copy.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from xarray.groupers import BinGrouper, Grouper, Resampler, TimeResampler, UniqueGrouper

import mgreduce
from mgreduce._backends import moving
from mgreduce._compat.graphs import meta_of
from mgreduce._core.bins import NO_GROUP

Choice = tuple[Any, Grouper]  # a name or a DataArray, and how its values make groups


class Key(NamedTuple):
    """One variable to group by, and the dimension of groups that it makes."""

    name: Hashable
    size: int
    coordinates: xr.Dataset
    dims: tuple[Hashable, ...]  # of the variable that it groups by
    codes: xr.Variable  # NO_GROUP, or a position along the new dimension
    # Only tasks on the host can make lazy codes, so `stats_by` gets these instead, if they serve.
    source: xr.Variable | None = None
    edges: np.ndarray | None = None


def groupby_choices(group: Any, groupers: dict[str, Any]) -> list[Choice]:
    if (group is None) == (not groupers):
        raise ValueError('groupby takes either a group, such as "time.month", or keywords')
    if isinstance(group, Grouper):
        raise TypeError(f"Name what to group by, as in groupby(time={type(group).__name__}(...))")
    if group is None or isinstance(group, Mapping):
        choices = list((group or groupers).items())
    else:
        is_list = isinstance(group, Sequence) and not isinstance(group, str)
        choices = [(name, UniqueGrouper()) for name in (group if is_list else [group])]
    if not choices:
        raise ValueError("groupby needs something to group by, and was given an empty collection")
    for name, grouper in choices:
        if not isinstance(grouper, Grouper):
            raise TypeError(f"{name} must be one of xarray.groupers, not {grouper!r}")
    return choices


def resample_choice(periods: dict[Any, Any], **options: Any) -> Choice:
    if len(periods) != 1:
        raise ValueError(f"resample takes one dimension, and was given {list(periods)}")
    [(name, period)] = periods.items()
    return name, period if isinstance(period, Resampler) else TimeResampler(period, **options)


def key_of(data: Any, group: Any, grouper: Grouper) -> Key:
    values, grouper = _group_variable(data, group), copy.deepcopy(grouper)  # factorizing changes it
    is_lazy = values.chunks is not None
    if is_lazy:
        _require_known_groups(values.name, grouper)
    encoded = grouper.factorize(_on_host(values))
    [name], index = encoded.unique_coord.dims, encoded.full_index
    coordinates = xr.Dataset(coords=encoded.coords)
    if encoded.unique_coord.size != len(index):
        coordinates = coordinates.reindex({name: index.rename(name)})
    is_bare_dimension = isinstance(group, Hashable) and name in set(data.dims) - set(data.coords)
    if is_bare_dimension and isinstance(grouper, UniqueGrouper) and grouper.labels is None:
        coordinates = xr.Dataset()
    key = Key(name, len(index), coordinates, values.dims, encoded.codes.variable)
    return _with_source(key, values.variable, grouper) if is_lazy else key


def key_of_grouper(resolved: Any, name: Hashable) -> Key:
    """Makes the key for one of the `groupers` of xarray's own GroupBy, which has the codes."""
    index, codes = resolved.full_index, resolved.codes.variable
    coordinates = xr.Dataset(coords={name: (name, index, resolved.codes.attrs)})
    key = Key(name, len(index), coordinates, resolved.group.dims, codes)
    is_lazy = codes.chunks is not None
    return _with_source(key, resolved.group.variable, resolved.grouper) if is_lazy else key


def _on_host(values: Any) -> Any:
    if not moving.is_on_gpu(meta_of(values.data)):
        return values
    return values.copy(deep=False, data=mgreduce.to_host(values.data))


def _group_variable(data: Any, group: Any) -> Any:
    if isinstance(group, xr.Variable):
        group = xr.DataArray(group)
    if isinstance(group, xr.DataArray):
        if foreign := [name for name in group.dims if name not in data.dims]:
            raise ValueError(f"The group has dimensions {foreign}, which the data lacks")
        try:
            xr.align(data, group, join="exact", copy=False)
        except ValueError as error:
            raise ValueError(f"The group doesn't line up with the data: {error}") from error
        values = group.rename("group") if group.name is None else group
    elif not isinstance(group, Hashable):
        raise TypeError(f"The group must be a name or a DataArray, not {type(group).__name__}")
    else:
        try:
            # A DataArray would take any other key for an index.
            has_keys = isinstance(group, str) or isinstance(data, xr.Dataset)
            values = (data if has_keys else data.coords.to_dataset())[group]
        except (AttributeError, KeyError) as error:
            known = list(data.variables if isinstance(data, xr.Dataset) else data.coords)
            raise KeyError(f"There is no {group!r} to group by. Choose from: {known}.") from error
    if not values.ndim or not values.size:
        raise ValueError(f"{values.name} has shape {values.shape}, and so makes no groups")
    return values


def _require_known_groups(name: Hashable, grouper: Grouper) -> None:
    is_built_in = type(grouper).__module__ == Grouper.__module__
    if isinstance(grouper, UniqueGrouper) and grouper.labels is None:
        remedy = f"group by {name}=UniqueGrouper(labels=...)"
    elif isinstance(grouper, BinGrouper) and isinstance(grouper.bins, int | np.integer):
        remedy = "pass the edges as bins"
    elif not isinstance(grouper, UniqueGrouper | BinGrouper) and is_built_in:
        remedy = "make it an index"
    else:
        return
    raise ValueError(f"{name} is lazy, so its groups aren't known yet. Compute it, or {remedy}.")


def _with_source(key: Key, values: xr.Variable, grouper: Grouper) -> Key:
    """Gives the key its `source` and `edges`, if `stats_by` finds the same groups from them."""
    if type(grouper) is UniqueGrouper and values.dtype.kind in "iu":
        labels_are_codes = np.array_equal(np.asarray(grouper.labels), np.arange(key.size))
        return key._replace(source=values) if labels_are_codes else key
    if type(grouper) is not BinGrouper or values.dtype.kind not in "iuf":
        return key
    given = np.asarray(grouper.bins)
    # Past 2⁵³, a double can't tell an integer from its neighbours.
    if given.dtype.kind not in "iuf" or (abs(given[np.isfinite(given)]) >= 2**53).any():
        return key
    # In `stats_by` each bin holds its lower edge, and the last one its upper edge too.
    edges = np.unique(given).astype(np.float64)
    if grouper.right:
        opened = slice(int(grouper.include_lowest), -1)
        edges[opened] = np.nextafter(edges[opened], np.inf)
    else:
        edges[-1] = np.nextafter(edges[-1], -np.inf)
    # Labels that repeat, or are out of order, number the bins differently.
    return key._replace(source=values, edges=edges) if grouper.labels is None else key


def joint_codes(keys: Sequence[Key]) -> xr.Variable:
    """Returns the `by` for `stats_by`. The combinations of several keys are numbered in C order."""
    if len(keys) == 1 and keys[0].source is not None:
        return keys[0].source
    joint = keys[0].codes
    for key in keys[1:]:
        is_member = (joint != NO_GROUP) & (key.codes != NO_GROUP)
        joint = (joint.astype(np.int64) * key.size + key.codes).where(is_member, NO_GROUP)
    return joint
