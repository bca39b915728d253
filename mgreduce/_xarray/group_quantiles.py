"""The quantiles of each group, by methods other than the linear one.

Many of these jump from one value to the next, so q must be exact. `stats_by` takes percentiles,
and no float divided by 100 gives 1/3. So here a percentile's name only labels its result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from mgreduce._accumulators.order import checked_method
from mgreduce._api.by_group import _groups_of
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.groups import Labels
from mgreduce._xarray.group_parts import GroupParts, GroupReducer
from mgreduce._xarray.groupers import Key
from mgreduce._xarray.operands import aligned
from mgreduce._xarray.other_values import has_statistic
from mgreduce._xarray.parts import check_keywords
from mgreduce._xarray.quantiles import QUANTILE, percentile_names, quantile
from mgreduce._xarray.reducing import STATISTIC_KEYWORDS, Arguments
from mgreduce._xarray.results import with_room_for_nan


class QuantileReducer(GroupReducer):
    def __init__(self, shares: np.ndarray, method: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shares = _by_name(shares)
        self._method = checked_method(method)

    def _stats(
        self, by: Any, data: Any, names: Sequence[str], axes: tuple[int, ...], **options: Any
    ) -> dict[str, Any]:
        sample = np.ones(1, np.uint8 if data.dtype == bool else data.dtype)
        method: Any = self._method
        dtype = np.quantile(sample.real, [0.0], method=method).dtype
        if self.has_gaps or "where" in options:
            dtype = with_room_for_nan(dtype)
        elif data.dtype == bool and dtype == sample.dtype:
            dtype = data.dtype
        shares = tuple(self._shares[name.removeprefix("nan")] for name in names)
        reproducible = bool(options.get("reproducible"))
        scalars = Options(dtype, reproducible=reproducible, q=shares, method=method, empty=())
        axes = tuple(sorted(axes))  # The groups take the place of the lowest.
        groups = _groups_of(data, by, axes, self._size, self._edges, True)
        labels = by if isinstance(groups, Labels) else None
        further = further_operands(options.get("where", True), by=labels)
        name = "nanquantile" if names[0].startswith("nan") else "quantile"
        request, arrays = prepare(
            name, (name,), FIRST_INPUT, [data], axes, scalars, further, (groups,)
        )
        split_every, device = options.get("split_every"), options.get("device", "auto")
        return dict(zip(names, execute(request, arrays, False, split_every, device), strict=True))


class _QuantileParts(QuantileReducer, GroupParts):
    def _without_groups(self, array: Any, call: Arguments) -> dict[str, Any]:
        if array.ndim and set(array.dims).isdisjoint(call.dims):
            return super()._without_groups(array, call)
        return _of_whole(array, self._shares, self._method, call)

    def by_xarray(self, variable: xr.Variable, name: str, call: Arguments) -> xr.Variable:
        if set(variable.dims).isdisjoint(self._by.dims):
            if not has_statistic(array := xr.DataArray(variable), name):
                raise NotImplementedError(f"{variable.dtype} values have no quantiles")
            return self._repeated(self._without_groups(array, call)[name]).variable

        def reduce(groups: Any, dim: Any) -> Any:
            keywords = {"skipna": call.skipna, "keep_attrs": call.keep_attrs}
            quantiles = groups.quantile(self._shares[name], dim, method=self._method, **keywords)
            [found] = quantiles.values()
            return found

        return self._of_xarrays_groups(variable, call, reduce)


def _by_name(shares: np.ndarray) -> dict[str, float]:
    return dict(zip(percentile_names(shares), shares.ravel().tolist(), strict=True))


def _of_whole(data: Any, shares: dict[str, float], method: str, call: Arguments) -> dict[str, Any]:
    """The quantiles over dimensions that the groups don't lie along."""
    dims = [dim for dim in call.dims if dim in data.dims]
    keywords: Any = call.options | {"skipna": call.skipna, "keep_attrs": call.keep_attrs}
    return {
        name: quantile(data, shares[name], dims, method=method, **keywords).drop_vars(QUANTILE)
        for name in call.names
    }


@taking_dask_array
def quantiles_by_name(
    data: Any,
    keys: Sequence[Key],
    by: xr.Variable,
    shares: np.ndarray,
    method: str,
    call: Arguments,
) -> dict[str, Any]:
    """A DataArray or a Dataset for each of the shares, by the name of its percentile."""
    data, _, options = aligned(data, None, call.options)
    call = call._replace(options=options)
    check_keywords(call, unsuited=STATISTIC_KEYWORDS)
    if set(by.dims).isdisjoint(call.dims):
        return _of_whole(data, _by_name(shares), method, call)
    found = _QuantileParts(shares, method, data, keys, by, call).reduce(data, call)
    if not found:
        raise TypeError(f"Values of dtype {data.dtype} have no quantiles")
    return found


def stacked(arrays: Sequence[Any], shares: np.ndarray, axis: int) -> xr.Variable:
    """As `quantiles.joined`, but values that were picked from the data keep their dtype."""
    first = arrays[0].variable
    if not shares.ndim:
        return first
    whole = xr.Variable.concat([array.variable for array in arrays], QUANTILE)
    return whole.transpose(*first.dims[:axis], QUANTILE, ...)
