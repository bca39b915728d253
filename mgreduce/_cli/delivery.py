"""One graph for all the results, which ends in a parcel for each box of whole chunks.

Parcels come to this process to be written, so workers never need to see the output.
"""

import uuid
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

import mgreduce
from mgreduce._files.writers import Box, OutputLayout, Put

Key = Any


class Delivery:
    def __init__(
        self, results: Mapping[str, da.Array], layout: OutputLayout, puts: Sequence[Put]
    ) -> None:
        """The results get the dtypes of the layout, which lists them in the same order."""
        on_host = [mgreduce.to_host(result) for result in results.values()]
        self._variables, self._puts = layout.variables, puts
        edges = [[[0, *accumulate(lengths)] for lengths in array.chunks] for array in on_host]
        # Quantiles have chunks of their own. Cut only where all do, so that parcels share no task.
        self._edges = [
            sorted(set(at).intersection(*rest)) for at, *rest in zip(*edges, strict=True)
        ]
        self._name = f"parcel-{uuid.uuid4().hex}"
        self.graph = dict(HighLevelGraph.merge(*(array.dask for array in on_host)))
        grid = tuple(len(at) - 1 for at in self._edges)
        self.parcels = [(self._name, *index) for index in np.ndindex(grid)]
        for key in self.parcels:
            box = self._box(key)
            blocks = [_within(box, at, (own.name,)) for own, at in zip(on_host, edges, strict=True)]
            self.graph[key] = Task(key, _pack, *blocks)
        # The last steps take no time, and there are more of them with each statistic.
        self.instant_steps = {array.name for array in [*results.values(), *on_host]}

    def is_parcel(self, key: Key) -> bool:
        return step_of(key) == self._name

    def count_work(self, keys: Any) -> int:
        return sum(step_of(key) not in self.instant_steps for key in keys)

    def unpack(self, key: Key, parcel: list[np.ndarray]) -> None:
        """Empties the parcel, because Dask holds on to it."""
        blocks = {
            variable.name: block.astype(variable.dtype, copy=False)
            for variable, block in zip(self._variables, parcel, strict=True)
        }
        parcel.clear()
        for put in self._puts:
            put(self._box(key), blocks)

    def _box(self, key: Key) -> Box:
        return tuple(slice(at[i], at[i + 1]) for at, i in zip(self._edges, key[1:], strict=True))


def step_of(key: Key) -> str:
    return key[0] if isinstance(key, tuple) else key


def _within(box: Box, edges: Sequence[list[int]], key: Key) -> List | TaskRef:
    """The chunks in the box whose keys start with `key`, nested as for `np.block`."""
    if not box:
        return TaskRef(key)
    numbers = range(bisect_left(edges[0], box[0].start), bisect_left(edges[0], box[0].stop))
    return List(*[_within(box[1:], edges[1:], (*key, number)) for number in numbers])


def _pack(*nests: Any) -> list[np.ndarray]:
    return [_joined(nest) for nest in nests]


def _joined(nest: Any, axis: int = 0) -> np.ndarray:
    """`np.block`, but that a single chunk isn't copied."""
    if not isinstance(nest, list):
        return np.asarray(nest)
    parts = [_joined(own, axis + 1) for own in nest]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
