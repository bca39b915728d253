"""One graph for all the results, which ends in a parcel for each box of whole chunks.

Parcels come to this process to be written, so workers never need to see the output.
"""

import uuid
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product, starmap
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

import mgreduce
from mgreduce._files.writers import Box, Put

Key = Any


class Order(NamedTuple):
    """Results of one shape, and what takes their blocks."""

    results: Mapping[str, da.Array]
    put: Put


class Delivery:
    def __init__(self, orders: Sequence[Order]) -> None:
        self._name = f"parcel-{uuid.uuid4().hex}"
        self._addresses: dict[Key, tuple[Order, Box]] = {}
        self.graph: dict[Key, Any] = {}
        # The last steps take no time, and there are more of them with each statistic.
        self.instant_steps: set[str] = set()
        for order in orders:
            self._add(order)
        self.parcels = list(self._addresses)

    def is_parcel(self, key: Key) -> bool:
        return step_of(key) == self._name

    def count_work(self, keys: Any) -> int:
        return sum(step_of(key) not in self.instant_steps for key in keys)

    def unpack(self, key: Key, parcel: list[np.ndarray]) -> None:
        """Empties the parcel, because Dask holds on to it."""
        order, box = self._addresses[key]
        blocks = dict(zip(order.results, parcel, strict=True))
        parcel.clear()
        order.put(box, blocks)

    def _add(self, order: Order) -> None:
        on_host = [mgreduce.to_host(result) for result in order.results.values()]
        self.graph.update(HighLevelGraph.merge(*(array.dask for array in on_host)))
        self.instant_steps |= {array.name for array in [*order.results.values(), *on_host]}
        edges = [[[0, *accumulate(lengths)] for lengths in array.chunks] for array in on_host]
        # Quantiles have chunks of their own. Cut only where all do.
        cuts = [sorted(set(at).intersection(*rest)) for at, *rest in zip(*edges, strict=True)]
        for box in product(*(starmap(slice, pairwise(at)) for at in cuts)):
            key = (self._name, len(self._addresses))
            blocks = [_within(box, at, (own.name,)) for own, at in zip(on_host, edges, strict=True)]
            self.graph[key], self._addresses[key] = Task(key, _pack, *blocks), (order, box)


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
