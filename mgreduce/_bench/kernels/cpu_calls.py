"""How mgreduce and each peer compute a case of the `cpu` suite."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench import groups
from mgreduce._bench.groups import FLOX, GROUPED, Keywords
from mgreduce._bench.kernels.cases import Case
from mgreduce._bench.kernels.libraries import UnsupportedCaseError, mean_of_windows, plain_axis
from mgreduce._bench.kernels.operations import FIVE, FIVE_QUANTILES, FUSED, operation_named
from mgreduce._bench.report import DASK_ARRAY

Start = Callable[[], Any]

# Eight chunks, large enough for the arithmetic to outweigh the scheduling.
_CHUNKS_PER_AXIS = 2


class Calls(NamedTuple):
    ours: Start
    peers: dict[str, Callable[[], Start]]  # Each imports its library, and may find none.


def calls_on_host(case: Case, array: np.ndarray, only: str | None = None) -> Calls:
    name = case.operation
    if name in GROUPED:
        peers = _group_peers(GROUPED[name].names[0], *groups.inputs(GROUPED[name], array))
    else:
        selects = name in ("median", "nanmedian", FIVE_QUANTILES)
        libraries = [only] if only else ["numpy", "numbagg", *["bottleneck"] * (not selects)]
        peers = {own: partial(_statistic, own, case, array) for own in libraries}
    return Calls(operation_named(name).bind(array, case.axes), peers)


def calls_on_chunks(case: Case, array: np.ndarray) -> Calls:
    """Each call builds its graph, as a program's would."""
    fused = FUSED.get(case.operation)
    volumes = [_in_chunks(own) for own in (array if fused else [array])]

    def total(library: ModuleType) -> Any:
        [values] = fused.values(da, *volumes) if fused else volumes
        return library.sum(values, case.axes).compute(scheduler="threads", num_workers=1)

    return Calls(partial(total, mgreduce), {DASK_ARRAY: lambda: partial(total, da)})


def _in_chunks(array: np.ndarray) -> da.Array:
    chunks = tuple(length // _CHUNKS_PER_AXIS for length in array.shape)
    sliced = da.from_array(array, chunks, name=False)
    return sliced.map_blocks(np.ascontiguousarray, meta=sliced).persist(scheduler="synchronous")


def _load(library: str) -> ModuleType:
    module = import_module(library)
    if library == "numbagg":
        import_module("numba").set_num_threads(1)
    return module


def _statistic(library: str, case: Case, array: np.ndarray) -> Start:
    name = case.operation
    keywords: Keywords = {"axis": plain_axis(case.axes)}
    name, arguments = ("quantile", [FIVE]) if name == FIVE_QUANTILES else (name, [])
    if library != "numpy":  # Their forms that skip NaN serve for data without any too.
        name = f"nan{name.removeprefix('nan')}"
    if name == "nanstd":
        keywords["ddof"] = 0  # numbagg's default is 1.
    return partial(getattr(_load(library), name), array, *arguments, **keywords)


def _group_peers(name: str, values: np.ndarray, keywords: Keywords) -> dict[str, Any]:
    if "bins" in keywords:
        return {"numpy": lambda: lambda: np.histogram(values, **keywords)[0]}
    if "factors" in keywords:
        windows = partial(mean_of_windows, values, keywords["factors"][0])
        return {
            "numpy": lambda: windows,
            "numbagg": lambda: partial(windows, _load("numbagg").nanmean),
        }
    by_library = {"numpy": _by_numpy, "numbagg": _by_numbagg, FLOX: _by_flox}
    return {own: partial(form, name, values, keywords) for own, form in by_library.items()}


def _by_numpy(name: str, values: np.ndarray, keywords: Keywords) -> Start:
    labels, size = keywords["by"], keywords["size"]
    if name == "sum" and labels.shape == values.shape:
        return partial(np.bincount, labels.ravel(), values.ravel(), size)
    return lambda: np.stack([getattr(values[labels == own], name)(0) for own in np.unique(labels)])


def _by_numbagg(name: str, values: np.ndarray, keywords: Keywords) -> Start:
    reduce, labels = getattr(_load("numbagg"), f"group_nan{name}"), keywords["by"]
    options = {"num_labels": keywords["size"], "axis": keywords.get("axis")}
    return lambda: np.moveaxis(reduce(values, labels, **options), -1, 0)


def _by_flox(name: str, values: np.ndarray, keywords: Keywords) -> Start:
    engine, errors = groups.try_flox(name, values, keywords)
    if engine is None:
        raise UnsupportedCaseError(errors["numpy"])
    return partial(groups.by_flox, name, values, keywords, engine)
