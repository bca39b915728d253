"""One graph for all the results, which ends in a parcel for each of their chunks.

Parcels come to this process to be written, so workers never need to see the output.
"""

import uuid
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

import mgreduce
from mgreduce._files.writers import OutputLayout, Put

Key = Any


class Delivery:
    def __init__(
        self, results: Mapping[str, da.Array], layout: OutputLayout, puts: Sequence[Put]
    ) -> None:
        """The results have the same chunks, as those of one `stats` call do.

        They are delivered with the dtypes of the layout, which lists them in the same order.
        """
        on_host = [mgreduce.to_host(result) for result in results.values()]
        self._variables, self._puts = layout.variables, puts
        self._edges = [[0, *accumulate(lengths)] for lengths in on_host[0].chunks]
        self._name = f"parcel-{uuid.uuid4().hex}"
        self.graph = dict(HighLevelGraph.merge(*(array.dask for array in on_host)))
        self.parcels = [(self._name, *index) for index in np.ndindex(on_host[0].numblocks)]
        for key in self.parcels:
            blocks = [TaskRef((array.name, *key[1:])) for array in on_host]
            self.graph[key] = Task(key, _pack, *blocks)
        # The last steps take no time, and there are more of them with each statistic.
        self.instant_steps = {array.name for array in [*results.values(), *on_host]}

    def is_parcel(self, key: Key) -> bool:
        return step_of(key) == self._name

    def count_work(self, keys: Any) -> int:
        return sum(step_of(key) not in self.instant_steps for key in keys)

    def unpack(self, key: Key, parcel: list[np.ndarray]) -> None:
        """Empties the parcel, because Dask holds on to it."""
        box = tuple(slice(at[i], at[i + 1]) for at, i in zip(self._edges, key[1:], strict=True))
        blocks = {
            variable.name: block.astype(variable.dtype, copy=False)
            for variable, block in zip(self._variables, parcel, strict=True)
        }
        parcel.clear()
        if all(part.stop > part.start for part in box):
            for put in self._puts:
                put(box, blocks)


def step_of(key: Key) -> str:
    return key[0] if isinstance(key, tuple) else key


def _pack(*blocks: Any) -> list[np.ndarray]:
    return [np.asarray(block) for block in blocks]
