"""Dots, trends, joint histograms and other cases that are a few lines in any array library."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench import oracle
from mgreduce._bench.machine import module_of
from mgreduce._bench.oracle import FLOAT_AMPLITUDE, Axes

_FRAME_AXES = (1, 2), (1, 2)
_BINS, _RANGES = 64, [(-FLOAT_AMPLITUDE, FLOAT_AMPLITUDE)] * 2
_CELLS, _SHARES, _CHUNKS = 2000, np.linspace(0, 1, 3000), 8
# The error of a result that cancels, as a share of the largest. The moments promise it for float32.
_CANCELLATION_ERROR = 1e-8


class AnalysisCall(NamedTuple):
    """One of our calls, and the same work in a peer's words, which in float64 is the oracle too."""

    ours: Callable[..., Any]
    plain: Callable[..., Any]  # Takes an array library, then the inputs.
    inputs: Callable[[Any], list[Any]] = list  # Made from the case's array, and not timed.
    dtype: str = "float32"

    def bind(self, array: Any, _axes: Axes) -> Callable[[], Any]:
        return partial(self.ours, *self.inputs(array))

    def check(self, result: Any, array: Any, _axes: Axes) -> None:
        wide = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in self.inputs(array)]
        exact = self.plain(module_of(array), *wide)
        for key, values in exact.items() if isinstance(exact, dict) else [(..., exact[...])]:
            error = _CANCELLATION_ERROR * float(abs(values).max())
            oracle.check_rounded("", result[key], values, np.dtype(self.dtype), 0, error)


class Updated(NamedTuple):
    """One update of a `Running`. Its result is the state, which the update reads and writes."""

    names: tuple[str, ...]

    def bind(self, array: Any, _axes: Axes) -> Callable[[], Any]:
        running = mgreduce.Running(self.names)
        return lambda: running.update(array)._partial

    def check(self, _state: Any, array: Any, _axes: Axes) -> None:
        frames = module_of(array).stack([array, array[::-1], 2 * array])
        running = mgreduce.Running(self.names)
        for frame in frames:
            running.update(frame)
        for name, values in running.result().items():
            oracle.check_statistic(name, values, frames, (0,))


def _with_times(values: Any) -> list[Any]:
    return [module_of(values).arange(len(values), dtype=np.float32).reshape(-1, 1, 1), values]


def _trends(xp: Any, times: Any, values: Any) -> dict[str, Any]:
    is_valid = ~xp.isnan(values)
    count, pair = is_valid.sum(0), [xp.where(is_valid, array, 0) for array in (times, values)]
    means = [array.sum(0) / count for array in pair]
    x, y = (xp.where(is_valid, array - mean, 0) for array, mean in zip(pair, means, strict=True))
    xx, xy, yy = (x * x).sum(0), (x * y).sum(0), (y * y).sum(0)
    return {
        "slope": (slope := xy / xx),
        "intercept": means[1] - slope * means[0],
        "rvalue": xy / xp.sqrt(xx * yy),
        "stderr": xp.sqrt((yy - slope * xy) / xx / (count - 2)),
    }


def _with_cells(values: Any) -> list[Any]:
    count = min(_CELLS, values.size // 16)
    cells = np.arange(values.size, dtype=np.int32) % count
    return [values, np.random.default_rng(0).permutation(cells).reshape(values.shape)]


def _medians(library: Any, values: Any, cells: Any) -> Any:
    if library is not np:  # SciPy's ndimage
        return np.asarray(library.median(values, cells, np.arange(cells.max() + 1)))
    ordered = values.ravel()[cells.ravel().argsort()]
    return np.array([*map(np.median, np.split(ordered, np.bincount(cells.ravel()).cumsum()[:-1]))])


def _chunked(array: Any) -> da.Array:
    return da.from_array(array, (max(len(array) // _CHUNKS, 1), *array.shape[1:]), name=False)


def _detected(library: Any, frames: da.Array, masks: Any) -> Any:
    return library.tensordot(frames, masks, _FRAME_AXES).compute(scheduler="synchronous")


ANALYSES: dict[str, AnalysisCall | Updated] = {
    "4 masks": AnalysisCall(
        partial(mgreduce.tensordot, axes=_FRAME_AXES),
        lambda xp, frames, masks: xp.tensordot(frames, masks, _FRAME_AXES),
        lambda frames: [frames, abs(frames[:4])],
    ),
    "vdot": AnalysisCall(mgreduce.vdot, lambda xp, a, b: xp.vdot(a.reshape(-1), b.reshape(-1))),
    "nanlinregress": AnalysisCall(partial(mgreduce.nanlinregress, axis=0), _trends, _with_times),
    "histogram2d": AnalysisCall(
        lambda x, y: mgreduce.histogram2d(x, y, _BINS, _RANGES)[0],
        lambda xp, x, y: xp.histogram2d(x.reshape(-1), y.reshape(-1), _BINS, _RANGES)[0],
        dtype="float64",
    ),
    "reproducible var": AnalysisCall(
        partial(mgreduce.var, axis=0, reproducible=True), lambda xp, a: xp.var(a, 0), lambda a: [a]
    ),
    "running mean and var": Updated(("mean", "var")),
    "medians of 2,000 cells": AnalysisCall(
        lambda values, cells: mgreduce.stats_by(values, cells, "median")["median"],
        _medians,
        _with_cells,
    ),
    "3,000 quantiles": AnalysisCall(
        lambda a: mgreduce.quantile(_chunked(a), _SHARES).compute(scheduler="synchronous"),
        lambda xp, a: xp.quantile(a, _SHARES),
        lambda a: [a],
        "float64",
    ),
    "16 masks": AnalysisCall(
        partial(_detected, mgreduce), _detected, lambda a: [_chunked(a), abs(a[:16])]
    ),
}
