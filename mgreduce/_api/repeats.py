"""Lets a repeated call on resident chunks use the stage of the last one."""

from collections.abc import Callable, Hashable
from typing import Any

import dask
import dask.array as da

from mgreduce._compat.graphs import ByIdentity, meta_of
from mgreduce._compat.workers import can_ask
from mgreduce._core.recent import Recent
from mgreduce._execute.graph import LazyResults
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.sources import Produced, Resident

# The key is the graph of the array that was reduced. The stages read a copy of that graph: if they
# held the graph itself, it would never be freed, and nor would its chunks.
_built: ByIdentity[Recent[tuple[LazyResults, list[int]]]] = ByIdentity()


def results_for(
    array: da.Array, settings: Hashable, stage_for: Callable[[da.Array], KernelStage]
) -> LazyResults:
    """The results of `stage_for(array)`, which must depend on nothing else but `settings`."""
    form = array.name, array.chunks, array.dtype, type(meta_of(array))
    key: Any = settings, form, dask.config.get("array.chunk-size")
    if (recent := _built.get(array.dask)) is None:
        # Most arrays are reduced only once, and shouldn't pay for the copy.
        _built[array.dask] = Recent()
        return LazyResults(stage_for(array))
    if (cached := recent.find(key)) and cached[1] == _placements(cached[0].stage):
        return cached[0]
    graph = array.dask.copy()
    results = LazyResults(stage_for(da.Array(graph, array.name, array.chunks, meta=array)))
    is_at_hand = all(isinstance(a.source, Resident | Produced) for a in results.stage.inputs)
    if is_at_hand and results.stage.residents:
        recent.add(key, (results, _placements(results.stage)))
    return results


def _placements(stage: KernelStage) -> list[int]:
    """Numbers that change when a chunk is known to have moved, or its client has closed."""
    sources = [source for source in stage.residents if can_ask(source.client)]
    for source in sources:
        source.locate_unless_known()
    return [source.version for source in sources]
