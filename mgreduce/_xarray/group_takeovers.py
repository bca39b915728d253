"""The reductions and arithmetic of xarray's `groupby` and `resample`, as `accelerate` runs them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.groupby import DataArrayGroupBy, DatasetGroupBy, GroupBy
from xarray.core.resample import DataArrayResample, DatasetResample, Resample

from mgreduce._accelerate.report import note_left
from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._accumulators.order import METHODS
from mgreduce._api.table import name_of_share
from mgreduce._frontends.dask import in_chunks
from mgreduce._xarray.arithmetic import combine_by_group
from mgreduce._xarray.ends import ENDS, EndReducer
from mgreduce._xarray.group_chunks import Lengths, after_take, flox_plan, unified_chunks
from mgreduce._xarray.group_parts import GroupReducer
from mgreduce._xarray.groupby_objects import (
    BINARY_OPERATION,
    data_and_keys,
    has_simple_groups,
    on_host,
    unread_as_dask,
    uses_flox,
    variables_of,
    with_data,
)
from mgreduce._xarray.groupers import Key, joint_codes
from mgreduce._xarray.operands import is_numeric
from mgreduce._xarray.parts import keeping_attrs
from mgreduce._xarray.quantiles import as_shares, join_quantiles
from mgreduce._xarray.reducing import Arguments
from mgreduce._xarray.results import ANY_AND_ALL
from mgreduce._xarray.single_takeovers import KEYWORDS_OF

_SELECTIONS, _TOTALS = ("median", "quantile"), ("sum", "prod")
_KEYWORDS = KEYWORDS_OF | {"quantile": ("skipna", "q")} | dict.fromkeys(ENDS, ("skipna",))
_ARITHMETIC = "arithmetic with groups"


def takeovers() -> list[Takeover]:
    rows = [Takeover(GroupBy, BINARY_OPERATION, _ARITHMETIC, _combined)]
    for owner in DataArrayGroupBy, DatasetGroupBy, DataArrayResample, DatasetResample:
        verb = "resample" if issubclass(owner, Resample) else "groupby"
        rows += [Takeover(owner, n, f"{verb}.{n}", partial(_reduced, n, verb)) for n in _KEYWORDS]
        rows += [Takeover.never(owner, n, f"{verb}.{n}") for n in ("cumsum", "cumprod")]
    return rows


def _reduced(
    name: str,
    verb: str,
    self: Any,
    keep_attrs: bool | None,
    dim: Any = None,
    skipna: bool | None = None,
    min_count: Any = None,
    ddof: Any = 0,
    q: Any = 0.5,
    method: str = "linear",
    kwargs: dict[str, Any] | None = None,
) -> Any:
    keywords = {"skipna": skipna, "min_count": min_count, "ddof": ddof, "q": q}
    given = {key: keywords[key] for key in _KEYWORDS[name]}
    (data, keys), kwargs = data_and_keys(self), kwargs or {}
    by_flox = method == "linear" and uses_flox(self)  # flox has no other method
    along = list({d: None for key in keys for d in key.dims})
    dims = _dimensions(along if dim is None else dim, data)
    if by_flox and set(dims).isdisjoint(along):
        return NotImplemented  # flox calls the plain reduction, which has a takeover of its own
    if not set(along) <= set(dims) or any(k.name in set(data.dims) - set(dims) for k in keys):
        raise Declined("a dimension of the groups is not reduced")
    if foreign := kwargs.keys() - ({"method", "engine"} if by_flox else set()):
        raise Declined(f"it was given {min(foreign)}")
    is_known = isinstance(method, str) and method in METHODS
    if not is_known or ddof not in (0, 1) or not isinstance(min_count, int | None):
        raise Declined("method, ddof or min_count has an unusual value")
    if keep_attrs not in (None, True, False) or not np.size(q):
        raise Declined("keep_attrs is not a bool, or q is empty")
    by, variables, reasons = joint_codes(keys), {}, {}
    reducer = GroupReducer(keys, by, dims)
    has_gaps = by.chunks is not None or len(self.encoded.unique_coord.data) < len(self)
    if name in ENDS and (by.chunks is not None or by.size == len(self.encoded.unique_coord.data)):
        return NotImplemented  # xarray may give the data back as it is
    if reducer.has_gaps and not has_gaps:
        raise Declined("a label that was given has no member")
    for key, variable in variables_of(data).items():
        try:
            _require_supported(name, variable, dims, has_gaps, skipna, min_count)
            variables[key] = variable
        except Declined as declined:
            reasons[key] = str(declined)
    if not variables:
        raise Declined(next(iter(reasons.values()), "there is no variable"))

    options = {k: given[k] for k in ("ddof", "min_count") if given.get(k)}
    call = keeping_attrs(Arguments([name], dims, skipna, None, keep_attrs, options))
    is_usual = len(keys) == len(dims) == 1 and not (has_gaps or reasons or kwargs)
    # Without keep_attrs, flox drops the coordinates' attributes too, and xarray doesn't.
    is_usual = is_usual and bool(call.keep_attrs)
    if is_usual and name not in (*_SELECTIONS, *ENDS) and has_simple_groups(self, keys[0]):
        return _usual_case(data, keys[0], reducer, call, by_flox)

    # xarray's own lazy result gives the labels, dtypes, chunks, and variables not taken over.
    given |= {} if name in ENDS else {"dim": dim}
    reducer_class = EndReducer if name in ENDS else GroupReducer
    if method != "linear":
        given["method"], call = method, call._replace(options={"method": method})
    model = getattr(on_host(self), name)(keep_attrs=keep_attrs, **given, **kwargs)
    results, models = {}, variables_of(model)
    for key in variables.keys() & models.keys():
        variable, wanted, fills = variables[key], models[key], True
        if by_flox and has_gaps and name in _TOTALS and not min_count:
            # flox leaves an empty group at 0, or at 1, unless it finishes the groups apart.
            fills = (kwargs.get("method") or _flox_method(self, variable, dims)) != "map-reduce"
        result = _statistic(reducer_class(keys, by, dims, fills), variable, call, q, wanted.dtype)
        if by_flox and has_gaps and name == "count":
            result = result.copy(deep=False, data=np.where(result.data > 0, result.data, np.nan))
        if result.sizes != wanted.sizes:
            raise Declined("xarray gives the result other dimensions than the groups'")
        values = result.transpose(*wanted.dims).data.astype(wanted.dtype)
        results[key] = in_chunks(values, wanted.data.chunks)
    for key, reason in reasons.items():
        if key in models and data[key].chunks and not set(dims).isdisjoint(data[key].dims):
            note_left(f"{verb}.{name}", f"{reason}, in {key}")
    return with_data(model, results)


def _dimensions(dim: Any, data: Any) -> list[Hashable]:
    dims = list(data.dims) if dim is ... else [dim] if isinstance(dim, str) else dim
    if type(dims) not in (list, tuple) or len({*dims} & {*data.dims}) < len(dims):
        raise Declined("dim is not a name of a dimension, nor a list of them")
    return list(dims)


def _require_supported(
    name: str, variable: Any, dims: Sequence[Hashable], has_gaps: bool, skipna: Any, min_count: Any
) -> None:
    _require_lazy(variable)
    kind = variable.dtype.kind
    if not set(dims) <= set(variable.dims):
        raise Declined("a variable lacks one of the reduced dimensions")
    if kind == "c" and name not in (*_TOTALS, *ENDS, "mean", "count"):
        raise Declined("the values are complex")
    if min_count and (min_count < 0 or kind not in "fc" or skipna not in (None, True)):
        raise Declined("min_count was given, and no NaN is skipped")
    if has_gaps and (name in ANY_AND_ALL or (kind == "b" and name in ("min", "max", *ENDS))):
        raise Declined("a group may be empty, and a boolean can't be NaN")


def _require_lazy(variable: xr.Variable) -> None:
    if variable.chunks is None:
        raise Declined("the values are not lazy")
    require_plain(variable.data)
    if any(0 in lengths for lengths in variable.chunks):
        raise Declined("a chunk is empty")


def _usual_case(data: Any, key: Key, reducer: GroupReducer, call: Arguments, by_flox: bool) -> Any:
    """Reduces by one key along one dimension, where we can label the result without xarray."""
    [name], [dim], results = call.names, key.dims, {}
    for label, variable in variables_of(data).items():
        result, chunks = reducer.reduce_variable(variable, call)[name], dict(variable.chunksizes)
        chunks[key.name] = (
            flox_plan(key.codes.values, (chunks[dim],), key.size)[1] if by_flox else (1,) * key.size
        )
        if isinstance(data, xr.Dataset):
            result = result.transpose(key.name, ...)
        values = in_chunks(result.data, tuple(chunks[d] for d in result.dims))
        results[label] = xr.Variable(result.dims, values, result.attrs)
    # The coordinates are known to agree, and xarray's merge of them takes as long as a kernel.
    kept = {label: coord for label, coord in data.coords.variables.items() if dim not in coord.dims}
    indexes = {label: index for label, index in data.xindexes.items() if label in kept}
    frame = xr.Coordinates(
        kept | {**key.coordinates.variables}, indexes | {**key.coordinates.xindexes}
    )
    if isinstance(data, xr.Dataset):
        return xr.Dataset(results, frame, data.attrs)
    array = xr.DataArray(results[None], frame)
    array.name = data.name
    return array


def _statistic(
    reducer: GroupReducer, variable: xr.Variable, call: Arguments, q: Any, dtype: np.dtype
) -> xr.Variable:
    [name] = call.names
    if name != "quantile":
        return reducer.reduce_variable(variable, call)[name]
    shares = as_shares(q)
    names = [name_of_share(share) for share in shares.flat]
    results = reducer.reduce_variable(variable.astype(dtype), call._replace(names=names))
    return join_quantiles([xr.DataArray(results[share_name]) for share_name in names], shares, 0)


def _flox_method(groups: Any, variable: xr.Variable, dims: Sequence[Hashable]) -> str:
    codes = groups.encoded.codes.variable
    if codes.chunks is not None:
        return "map-reduce"
    chunks = tuple(variable.chunksizes[dim] for dim in dims)
    return flox_plan(codes.set_dims(dims).values, chunks, len(groups))[0]


def _combined(self: Any, other: Any, f: Callable[[Any, Any], Any], reflexive: bool) -> Any:
    try:
        data, key, chunks = _arithmetic_operands(self, other)
    except Declined as declined:
        note_left(_ARITHMETIC, str(declined), is_reduction=False)
        return NotImplemented
    function = (lambda x, y: f(y, x)) if reflexive else f
    result = combine_by_group(function, data, key, with_data(other, unread_as_dask(other)))
    recut = {}
    for label, variable in variables_of(result).items():
        ours = variable.chunksizes
        of_xarray = chunks[label if isinstance(other, xr.Dataset) else None]
        wanted = tuple(unified_chunks(ours[d], of_xarray.get(d, ours[d])) for d in variable.dims)
        recut[label] = in_chunks(variable.data, wanted)
    return with_data(result, recut)


def _arithmetic_operands(groups: Any, table: Any) -> tuple[Any, Key, dict[Any, dict[Any, Lengths]]]:
    """Returns the data, the key, and the chunks of each table variable after xarray's lookup."""
    data, (key, *others) = data_and_keys(groups)
    if others or key.codes.ndim > 1 or key.codes.chunks or isinstance(groups, Resample):
        raise Declined("the groups are lazy, or are not those of one variable with one dimension")
    [dim], codes = key.dims, key.codes.values
    if not isinstance(table, xr.DataArray | xr.Dataset) or key.name not in table.indexes:
        raise Declined("the other operand has no index of the groups")
    if len(np.unique(codes)) < key.size or not has_simple_groups(groups, key):
        raise Declined("a group is empty or named as a dimension, or an element is in none")
    shared = table.sizes.keys() & data.sizes.keys()
    if dim in shared or not all(table.get_index(d).equals(data.get_index(d)) for d in shared):
        raise Declined("the operands' other dimensions have to be aligned")
    if not table.indexes[key.name].is_unique or any(c.chunks for c in table.coords.values()):
        raise Declined("the other operand's coordinates repeat, or are lazy")
    for variable in variables_of(data).values():
        _require_lazy(variable)
    rows = table.indexes[key.name].get_indexer(key.coordinates.indexes[key.name])
    is_lazy, chunks = bool(data.chunks and table.chunks), {}
    for label, variable in variables_of(table).items():
        if key.name not in variable.dims or not is_numeric(variable):
            raise Declined("a variable of the other operand has no number for each group")
        if is_lazy:
            _require_lazy(variable)
        sizes = dict(variable.chunksizes if is_lazy else data.chunksizes)
        lengths = sizes[key.name] if is_lazy else (1,) * variable.sizes[key.name]
        chunks[label] = sizes | {dim: after_take(after_take(lengths, rows), codes)}
    return data, key, chunks
