"""Reads xarray's own GroupBy objects. Only this module knows their private names."""

import copy
from collections.abc import Hashable
from functools import cache
from importlib.util import find_spec
from typing import Any

import pandas as pd
import xarray as xr
from xarray.core import utils
from xarray.core.resample import Resample

from mgreduce._accelerate.takeover import Declined, require_plain
from mgreduce._api.compute import to_host
from mgreduce._backends.moving import is_on_gpu
from mgreduce._compat.graphs import meta_of
from mgreduce._xarray.groupers import Key, key_of_grouper

BINARY_OPERATION = "_binary_op"  # the method that all of GroupBy's operators call


def variables_of(data: Any) -> dict[Hashable, xr.Variable]:
    if isinstance(data, xr.DataArray):
        return {None: data.variable}
    return {name: data.variables[name] for name in data.data_vars}


def with_data(data: Any, values: dict[Hashable, Any]) -> Any:
    data = data.copy(deep=False)
    for name, array in values.items():
        variables_of(data)[name].data = array
    return data


def unread_as_dask(data: Any) -> dict[Hashable, Any]:
    """Wraps in a Dask array each variable that is still in its file, which `.data` would read."""
    return {
        name: array.chunk(-1).data
        for name, array in variables_of(data).items()
        if array.chunks is None and not (array._in_memory or is_on_gpu(array._data))
    }


def data_and_keys(groups: Any) -> tuple[Any, list[Key]]:
    if not all(hasattr(groups, name) for name in ("_original_obj", "_obj", "groupers", "encoded")):
        raise Declined("this version of xarray keeps its groups in another way")
    keys = []
    for grouper in groups.groupers:
        codes, dims = grouper.codes, grouper.group.dims
        if isinstance(grouper.full_index, pd.MultiIndex) or codes.dims != dims:
            raise Declined("the groups overlap, or have a MultiIndex")
        if isinstance(groups, Resample) and not _resamples(groups):
            raise Declined("it resamples a coordinate that is no dimension")
        if codes.chunks is not None:
            require_plain(codes.data)
        keys.append(key_of_grouper(grouper, dims[0] if _resamples(groups) else grouper.name))
    return groups._original_obj, keys


def _resamples(groups: Any) -> bool:
    return (getattr(groups, "_dim", None),) == groups.encoded.codes.dims


def has_simple_groups(groups: Any, key: Key) -> bool:
    """Whether every element is in a group, and the groups' name clashes with no other."""
    data = groups._original_obj
    is_named_anew = _resamples(groups) or key.name not in {*data.dims, *variables_of(data)}
    is_range = isinstance(groups.groupers[0].full_index, pd.RangeIndex)
    is_subclass = type(data) not in (xr.DataArray, xr.Dataset)
    return is_named_anew and not (is_range or is_subclass) and key.codes.values.min() >= 0


def on_host(groups: Any) -> Any:
    """Copies a GroupBy with NumPy chunks, since xarray and flox often fail on CuPy's."""
    groups = copy.copy(groups)
    for name in "_original_obj", "_obj":
        data = getattr(groups, name)
        lazy = {k: v.data for k, v in variables_of(data).items() if v.chunks is not None}
        on_gpu = {key: values for key, values in lazy.items() if is_on_gpu(meta_of(values))}
        setattr(groups, name, with_data(data, to_host(on_gpu)))
    return groups


def uses_flox(groups: Any) -> bool:
    if not (xr.get_options()["use_flox"] and _is_installed("flox")):
        return False
    if not (_is_installed("flox.options") and hasattr(utils, "contains_only_chunked_or_numpy")):
        raise Declined("this version of flox plans in another way")
    return utils.contains_only_chunked_or_numpy(groups._obj)


@cache
def _is_installed(module: str) -> bool:
    return find_spec(module) is not None
