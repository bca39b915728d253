"""Computes lazy results as one plan, for a caller that takes their values as they arrive."""

from collections.abc import Callable, Mapping, Sequence

import dask.array as da
import numpy as np

from mgreduce._api.compute import planned
from mgreduce._execute.graph import Graph
from mgreduce._execute.sinks import Sink

Results = Mapping[str, da.Array]


def as_planned(sets: Sequence[Results]) -> list[Results]:
    """The arrays that give these results with shared launches and reads, for `sinks.fill`.

    They have the results' shapes and dtypes, but may have other chunks.
    """
    plan, wanted, _ = planned([array for results in sets for array in results.values()])
    graph = Graph(plan, may_make_chunks=False)
    arrays = {key: graph.array_for(*pair) for key, pair in wanted.items()}
    return [{name: arrays.get(id(a), a) for name, a in results.items()} for results in sets]


def gathered(
    sets: Sequence[Results], fill: Callable[[Sequence[Sink]], None]
) -> list[dict[str, np.ndarray]]:
    """The values of results that have no axes, which `fill` computes as one plan."""

    def sink(arrays: Results, values: dict[str, np.ndarray]) -> Sink:
        return Sink(arrays, lambda box, blocks: values.update(blocks))

    computed: list[dict[str, np.ndarray]] = [{} for _ in sets]
    if any(sets):
        fill([*map(sink, as_planned(sets), computed)])
    return computed
