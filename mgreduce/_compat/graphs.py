"""Takes Dask's graphs apart and puts them together."""

import operator
import re
import uuid
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import cache, cached_property, reduce, wraps
from itertools import product
from math import prod
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import dask
import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.array.core import finalize, handle_out
from dask.base import clone_key, get_scheduler, named_schedulers, tokenize
from dask.blockwise import Blockwise, BlockwiseDepDict, blockwise
from dask.delayed import Delayed
from dask.graph_manipulation import chunks as bound_chunks
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import cached_cumsum, key_split, parse_bytes, typename
from distributed import Future
from toolz import concat

from mgreduce._backends.moving import is_on_gpu
from mgreduce._backends.threads import FOR_A_STAGE
from mgreduce._compat.rebinding import is_rebound
from mgreduce._core.request import Array, Shape

# Dask ends a name with a hash of what the layer computes, or with a UUID. Our layers of folds
# add a word, since Dask names fused tasks by what comes first.
_ENDS_IN_TOKEN = re.compile(r"[0-9a-f-]{32}((-\w+)?-fold)?$")
_Value = TypeVar("_Value")


class ByIdentity(Generic[_Value]):
    """A weak dict keyed by identity, for notes on graphs and layers, which can't be hashed.

    An attribute would be copied and pickled along with them.
    """

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref, _Value]] = {}

    def __setitem__(self, subject: object, note: _Value) -> None:
        notes, key = self._notes, id(subject)
        notes[key] = weakref.ref(subject, lambda _: notes.pop(key, None)), note

    def get(self, subject: object) -> _Value | None:
        return entry[1] if (entry := self._notes.get(id(subject))) else None

    def noted_layers(self, graph: HighLevelGraph) -> Iterator[str]:
        return (name for name, layer in graph.layers.items() if id(layer) in self._notes)


def usual_chunk_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def has_layers(array: da.Array) -> bool:
    """Under `array.query-planning`, `da.Array` is another class, which has none."""
    return hasattr(array, "__dask_layers__")


def is_layered_array(thing: object) -> TypeGuard[da.Array]:
    """Whether it is a Dask array whose graph a plan can read."""
    return isinstance(thing, da.Array) and has_layers(thing)


def meta_of(array: Array) -> Array:
    """An array of the type that a Dask array declares for its chunks. Others come back as given."""
    return array._meta if isinstance(array, da.Array) else array


class ArrayForm:
    """Holds all of a Dask array but its graph, to make copies without a new array's checks."""

    def __init__(self, array: da.Array) -> None:
        state: Any = object.__getstate__(array)
        self._cached, self._slots = dict(state[0] or {}), {**state[1], "dask": None}
        self._notes = getattr(top_layer(array), "collection_annotations", None)

    def over(self, graph: HighLevelGraph) -> da.Array:
        """Makes the array on `graph`, which must give the same chunks under the same name."""
        array = object.__new__(da.Array)
        vars(array).update(self._cached)
        for name, value in self._slots.items():
            setattr(array, name, value)
        array.dask = graph
        graph.layers[array.name].collection_annotations = self._notes and dict(self._notes)
        return array


def top_layer(array: da.Array) -> Layer | None:
    return array.dask.layers.get(array.name) if has_layers(array) else None


class Chunked(NamedTuple):
    """Describes a Dask array, or one inside a graph. Unlike a Dask array, it never changes."""

    graph: HighLevelGraph
    name: str
    chunks: tuple[tuple[Any, ...], ...]
    dtype: np.dtype
    shape: tuple[Any, ...]
    kind: str  # the name of the type that it declares for its chunks
    on_gpu: bool

    @classmethod
    def of(cls, array: da.Array) -> "Chunked":
        meta = array._meta
        described = array.dask, array.name, array.chunks, array.dtype, array.shape
        return cls(*described, typename(type(meta)), is_on_gpu(meta))

    @property
    def layer(self) -> Layer | None:
        return self.graph.layers.get(self.name)

    @property
    def token(self) -> str:
        """Identifies the array's values. Its name can't, since users may give two the same one."""
        tags = _tags_of(self.graph)
        behind = tags.get(self.name, ()) if self.layer is not None else concat(tags.values())
        return "-".join([self.name, *sorted(set(behind))]) if tags else self.name

    @property
    def key(self) -> Hashable:
        """Equal for arrays that have the same values, in the same chunks."""
        return self.token, self.chunks, self.dtype

    @property
    def numblocks(self) -> tuple[int, ...]:
        return tuple(map(len, self.chunks))

    @property
    def npartitions(self) -> int:
        return prod(self.numblocks)

    @property
    def keys(self) -> list[Any]:
        """The keys of its chunks, in C order."""
        return [*product([self.name], *map(range, self.numblocks))]

    @property
    def nbytes(self) -> float:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_elements(self) -> np.ndarray:
        """The size of each chunk. One of unknown size counts as large as Dask's usual chunk."""
        lengths = [np.array(axis, float) for axis in self.chunks]
        elements: Any = reduce(np.multiply.outer, lengths, np.ones(()))
        return np.nan_to_num(elements, nan=usual_chunk_bytes() / max(self.dtype.itemsize, 1))

    def box_of(self, block: Shape) -> tuple[Shape, Shape]:
        """The start and the shape of one chunk."""
        pairs = list(zip(self.chunks, block, strict=True))
        start = [cached_cumsum(axis, initial_zero=True)[i] for axis, i in pairs]
        return tuple(start), tuple([axis[i] for axis, i in pairs])


_layer_tags: ByIdentity[str] = ByIdentity()
_graph_tags: ByIdentity[dict[str, set[str]]] = ByIdentity()


def _tags_of(graph: HighLevelGraph) -> dict[str, set[str]]:
    """Gives a random tag to each layer that a user has named, and to all that depend on it."""
    if (tags := _graph_tags.get(graph)) is not None:
        return tags
    layers = graph.layers.items()
    named = {name: layer for name, layer in layers if not _ENDS_IN_TOKEN.search(str(name))}
    tags, dependents = {}, graph.dependents if named else {}  # Dask works those out on each access
    for name, layer in named.items():
        if (tag := _layer_tags.get(layer)) is None:
            tag = _layer_tags[layer] = uuid.uuid4().hex
        waiting = [name]
        while waiting:
            if tag not in tags.setdefault(reached := waiting.pop(), set()):
                tags[reached].add(tag)
                waiting += dependents[reached]
    _graph_tags[graph] = tags
    return tags


@cache
def intercept_compute(kind: Any, wanted: Callable[[Any], Any], instead: Callable[..., Any]) -> None:
    """Makes `array.compute()` call `instead([array], keywords)` for the arrays that are `wanted`.

    A subclass won't do: xarray refuses to mix two types of chunked array.
    """
    as_dask_does = kind.compute

    @wraps(as_dask_does)
    def compute(self: Any, **kwargs: Any) -> Any:
        if is_rebound() or not wanted(self):  # `accelerate` does the same, and more
            return as_dask_does(self, **kwargs)
        return instead([self], kwargs)[0]

    kind.compute = compute


def compute_in_process(threads: int, *arrays: da.Array) -> list[Any]:
    """Computes as `dask.compute` does on threads, but saves the 1 ms spent on its expressions."""
    graph = HighLevelGraph.merge(*[array.dask for array in arrays])
    keys, get = [array.__dask_keys__() for array in arrays], get_scheduler(cls=da.Array)
    context = copy_context()
    context.run(FOR_A_STAGE.set, threads if get is named_schedulers["threads"] else 1)
    return list(map(finalize, context.run(get, da.Array.__dask_optimize__(graph, keys), keys)))


def become(out: da.Array, result: da.Array) -> da.Array:
    """As in Dask, `out` becomes the result, dtype and all."""
    out._chunks = result.chunks  # Dask compares the shapes, and NaN lengths would fail that
    return handle_out(out, result)


def with_layer(graph: HighLevelGraph, name: str, layer: Layer, *needs: str) -> HighLevelGraph:
    return HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {*needs}})


def graph_over(arrays: Sequence[Chunked], name: str, layer: Layer) -> HighLevelGraph:
    """Returns `layer` on just the layers behind `arrays`, since unused readers prevent fusion."""
    whole = {id(array.graph): array.graph for array in arrays}.values()
    graph = HighLevelGraph.merge(*whole)
    if any(array.layer is None for array in arrays):  # Dask has optimized it, under other names
        return with_layer(graph, name, layer, *graph.layers)
    return with_layer(graph, name, layer, *(array.name for array in arrays)).cull_layers([name])


class _Functions(BlockwiseDepDict):
    def __init__(self, name: str, functions: dict[Any, Any], numblocks: tuple[int, ...]) -> None:
        super().__init__(functions)
        self.name, self.numblocks = name, numblocks

    def __dask_tokenize__(self) -> str:
        return self.name


def for_each_chunk(
    name: str,
    functions: dict[Any, Any],
    numblocks: tuple[int, ...],
    arrays: Sequence[tuple[Chunked, Sequence[int]]],
) -> HighLevelGraph:
    """Makes a layer that calls each block's function on the arrays' chunks at that block.

    Each array comes with the axes of the grid that it lies along. Dask fuses such a layer with
    those before it, and leaves no alias for the scheduler to run.
    """
    axes = tuple(range(len(numblocks)))
    pairs: list[Any] = [_Functions(name, functions, numblocks), axes]
    pairs += [item for array, used in arrays for item in (array.name, used)]
    blocks = {array.name: array.numblocks for array, _ in arrays}
    layer = blockwise(operator.call, name, axes, *pairs, numblocks=blocks)
    return graph_over([array for array, _ in arrays], name, layer)


def prefix_without_alias(arrays: Sequence[Chunked]) -> str | None:
    """Returns the prefix that a `for_each_chunk` layer's name needs, if Dask fuses it by task.

    Unless the fused tasks' names start alike, Dask renames each one and leaves an alias.
    """
    seen: set[str] = set()
    first_tasks, waiting = {}, [(array.graph, array.name) for array in arrays]
    while waiting:
        graph, name = waiting.pop()
        if isinstance(layer := graph.layers.get(name), Blockwise):
            waiting += [(graph, needed) for needed in graph.dependencies[name] - seen]
            seen |= graph.dependencies[name]
        elif layer and len(layer) >= arrays[0].npartitions:
            first_tasks[name] = next(iter(layer.values()))
    made = [name for name, task in first_tasks.items() if not isinstance(task, Future)]
    return key_split(made[0]) if len(made) == len(first_tasks) == 1 else None


def is_annotated(graph: HighLevelGraph) -> bool:
    return any(layer.annotations for layer in graph.layers.values())


def makers_of(arrays: Sequence[Chunked]) -> tuple[list[list[Any]], dict[Any, Any]] | None:
    """Returns each chunk's single task or data, in C order, and the data that the tasks share.

    That may be an open file. Returns None if the tasks need other tasks, or are annotated.
    """
    graph = graph_over(arrays, "makers", MaterializedLayer({}))
    if is_annotated(graph):
        return None
    # Dask fuses no tasks that several layers read, which spares the time to optimize the graph.
    common = (graph.layers[name] for name, readers in graph.dependents.items() if len(readers) > 1)
    if any(isinstance(layer, Blockwise) for layer in common):
        return None
    keys = [array.keys for array in arrays]
    tasks = convert_legacy_graph(dict(da.Array.__dask_optimize__(graph, keys)))

    def made_by(key: Any) -> Any:
        while isinstance(task := tasks.get(key), Alias) and task.target != key:
            key = task.target
        return task

    makers = [list(map(made_by, of_array)) for of_array in keys]
    every = list(concat(makers))
    if len({id(task) for task in every if isinstance(task, Task | DataNode)}) < len(every):
        return None
    needed = {key for task in every for key in task.dependencies}
    shared = {key: node for key in needed if isinstance(node := tasks.get(key), DataNode)}
    others = map(made_by, needed.difference(shared))
    return None if any(isinstance(node, Task | DataNode) for node in others) else (makers, shared)


def made_again(
    arrays: Sequence[Chunked], after: Sequence[Chunked], shared: Collection[str]
) -> list[Chunked]:
    """Copies the arrays under other names, with tasks that wait until `after` is computed.

    The layers named in `shared` are not copied, and nor is what only they need.
    """
    graph = graph_over(arrays, "again", MaterializedLayer({}))
    shared = graph.layers.keys() & shared
    seed = tokenize([array.token for array in (*arrays, *after)])
    keys = [key for array in arrays for key in array.keys]

    def cloned() -> dict[Any, Any]:
        # Empty, so that Dask's optimizer leaves their keys as they are.
        layers = {**graph.layers, **{name: MaterializedLayer({}) for name in shared}}
        needs = {**graph.dependencies, **{name: set[str]() for name in shared}}
        optimized = da.Array.__dask_optimize__(HighLevelGraph(layers, needs), keys)
        tasks = convert_legacy_graph(dict(optimized))
        copied = {
            key
            for key, task in tasks.items()
            if isinstance(task, Task) or (isinstance(task, Alias) and task.target != key)
        }
        # A task for each awaited chunk, so that the chunks needn't travel to one worker.
        awaited = enumerate(concat(array.keys for array in after))
        gates = [Task((f"wait-{seed}", n), bound_chunks.checkpoint, TaskRef(k)) for n, k in awaited]
        gate = Task(f"gate-{seed}", bound_chunks.checkpoint, *[each.ref() for each in gates])
        layer = dict(TaskLayer(tasks).clone(copied, seed, gate.key)[0])
        layer |= {task.key: task for task in (*gates, gate)}
        for key in set(keys) - copied:
            layer[clone_key(key, seed)] = Alias(clone_key(key, seed), key)
        return layer

    names = [clone_key(array.name, seed) for array in arrays]
    needed = [*after, *(arrays[0]._replace(graph=graph, name=name) for name in shared)]
    whole = graph_over(needed, names[0], DeferredLayer(cloned))
    for name in names[1:]:
        whole = with_layer(whole, name, DeferredLayer(dict), names[0])
    return [
        array._replace(graph=whole, name=name) for array, name in zip(arrays, names, strict=True)
    ]


def graph_of_delayed(delayed: Delayed) -> list[Chunked]:
    """A delayed value as an array of one object, if its graph has layers."""
    if not isinstance(graph := delayed.dask, HighLevelGraph):
        return []
    return [Chunked(graph, str(delayed.key), (), np.dtype(object), (), "numpy.ndarray", False)]


def layers_under(array: Chunked, seen: set[str]) -> Iterator[Layer]:
    """Yields the layers behind an array, except those named in `seen`, and adds them to it."""
    graph = array.graph
    waiting = [array.name] if array.layer is not None else list(graph.layers)
    while waiting:
        if (name := waiting.pop()) not in seen and name in graph.layers:
            seen.add(name)
            yield graph.layers[name]
            waiting += graph.dependencies[name]


def layer_names(array: Chunked) -> set[str]:
    """The names of the layers behind an array, and its own even if Dask has merged the layers."""
    list(layers_under(array, names := set[str]()))
    return names | {array.name}


def rechunked(array: Chunked, chunks: tuple[tuple[Any, ...], ...]) -> Chunked:
    if repr(array.chunks) == repr(chunks):  # by repr, since unknown lengths are NaN
        return array
    meta = np.empty((0,) * len(chunks), array.dtype)  # the tasks are the same for any kind of chunk
    cut = da.Array(array.graph, array.name, array.chunks, meta=meta).rechunk(chunks, method="tasks")
    return array._replace(graph=cut.dask, name=cut.name, chunks=cut.chunks)


def input_of_map(array: da.Array, function: str) -> da.Array | None:
    """`x`, if the array is `x.map_blocks` of a function of that name that changes no value."""
    if not (has_layers(array) and array.name.startswith(f"{function}-")):
        return None
    [name] = array.dask.dependencies[array.name]
    return da.Array(array.dask, name, array.chunks, meta=meta_of(array))


def recut(array: da.Array, chunks: tuple[tuple[int, ...], ...]) -> da.Array:
    """As `array.rechunk(chunks)`, but its tasks are made only when Dask looks at them."""
    whole = Chunked.of(array)
    name = f"recut-{tokenize(whole.key, repr(chunks))}"  # Dask would visit every length

    def tasks() -> dict[Any, Any]:
        cut = rechunked(whole, chunks)
        added = (layer for key, layer in cut.graph.layers.items() if key not in whole.graph.layers)
        made = {key: task for layer in added for key, task in layer.items()}
        # Dask's own names for them could meet those of a rechunk that the user asks for.
        renamed = {key: (name, *key[1:]) for key in cut.keys}
        renamed |= {key: (f"part-{name}", n) for n, key in enumerate(made) if key not in renamed}
        return {renamed[k]: task.substitute(renamed, renamed[k]) for k, task in made.items()}

    graph = with_layer(whole.graph, name, DeferredLayer(tasks), whole.name)
    return da.Array(graph, name, chunks, meta=meta_of(array))


def with_alternatives(
    array: da.Array, alternatives: ByIdentity[Callable[[], da.Array]]
) -> da.Array:
    """The same array, in which each noted layer passes on the chunks of its alternative."""
    graph, done = array.dask, set[str]()
    while name := next((n for n in alternatives.noted_layers(graph) if n not in done), None):
        done.add(name)
        build = alternatives.get(graph.layers[name])
        if build and (other := Chunked.of(build())).name != name:
            aliases = {(name, *key[1:]): Alias((name, *key[1:]), key) for key in other.keys}
            whole = HighLevelGraph.merge(other.graph, graph)
            graph = with_layer(whole, name, TaskLayer(aliases), other.name)
    if not done:
        return array
    return da.Array(graph.cull_layers([array.name]), array.name, array.chunks, meta=array._meta)


def restricted(array: da.Array, workers: Mapping[Any, list[str]]) -> tuple[da.Array, list[Any]]:
    """Returns the optimized array with each chunk pinned to its workers, and the pinned keys."""
    tasks = dict(array.__dask_optimize__(array.dask, list(workers)))
    # Fusion leaves each key as an alias of the task that does the work.
    targets = {
        tasks[k].target: allowed for k, allowed in workers.items() if isinstance(tasks[k], Alias)
    }
    targets |= workers
    bound = MaterializedLayer({k: tasks.pop(k) for k in targets}, {"workers": targets.__getitem__})
    needs: dict[str, set[str]] = {"inputs": set(), array.name: {"inputs"}}
    graph = HighLevelGraph({"inputs": tasks, array.name: bound}, needs)
    return da.Array(graph, array.name, array.chunks, meta=array._meta), list(targets)


def existing_chunks(array: Chunked) -> list[Any] | None:
    """Each chunk's future or data, in C order. None if some chunk has yet to be computed."""
    layers: Any = {
        name: layer for name, layer in array.graph.layers.items() if layer.is_materialized()
    }
    top, chunks = layers.get(array.name, {}), []
    for key in array.keys:
        if not isinstance(chunk := top.get(key), Future):
            chunk = _follow(layers, key)
            if not (isinstance(chunk, Future | np.ndarray) or is_on_gpu(chunk)):
                return None
        chunks.append(chunk)
    return chunks


def _follow(layers: dict[str, Any], key: Any) -> Any:
    """The value of a key, through the aliases that renaming and concatenating leave."""
    while isinstance(name := key[0] if isinstance(key, tuple) and key else key, str):
        value = layers.get(name, {}).get(key)
        key = value.target if isinstance(value, Alias) else value
    return key.value if isinstance(key, DataNode) else key


class TaskLayer(MaterializedLayer):
    """A layer whose `clone` also renames the keys inside a Task, which Dask's own doesn't."""

    def clone(self, keys: set, seed: Hashable, bind_to: Any = None) -> tuple[Layer, bool]:
        cloned, bound = {}, False
        for key, task in self.items():
            if key in keys and isinstance(task, Task | Alias):
                renamed: Any = {name: clone_key(name, seed) for name in task.dependencies & keys}
                key = clone_key(key, seed)
                task = task.substitute(renamed, key)
                if bind_to is not None and not renamed:
                    task, bound = Task(key, bound_chunks.bind, task, TaskRef(bind_to)), True
            cloned[key] = task
        return TaskLayer(cloned), bound


class DeferredLayer(TaskLayer):
    """Makes its tasks only when they are looked at, which the direct route never does."""

    def __init__(self, make_tasks: Callable[[], dict[Any, Any]]) -> None:
        Layer.__init__(self)
        self._make_tasks = make_tasks

    @cached_property
    def mapping(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._make_tasks()

    def is_materialized(self) -> bool:
        return "mapping" in vars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        notes = {name: vars(self)[name] for name in ("annotations", "collection_annotations")}
        return TaskLayer, (self.mapping,), notes
