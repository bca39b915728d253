"""Reads the steps and views out of Dask arrays' graphs, down to the sources that make them.

A view is *piecewise* if it wraps around, as a roll does. A *seam* is where a shifted view enters
another chunk (see `_plan/seams.py`).
"""

from collections.abc import Container, Hashable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from mgreduce._backends.piecewise import LEAST_PIECE_ELEMENTS
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.graphs import Chunked, rechunked, recut, top_layer, usual_chunk_bytes
from mgreduce._compat.layers import (
    JOINS_ARRAYS,
    UNSIZED,
    LayerStep,
    UnreadableLayerError,
    cutting_layers,
    read_layer,
)
from mgreduce._compat.table_rows import in_one_chunk
from mgreduce._core import stencils
from mgreduce._core.calls import Elementwise, Literal, lowered
from mgreduce._core.dtypes import native
from mgreduce._core.request import Shape, map_request
from mgreduce._core.trees import Leaf, Script, Tree, flatten
from mgreduce._core.views import Lookup, View, broadcasting, compact_shape, is_piecewise
from mgreduce._plan.kernel_stages import Called, KernelStage
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.seams import seams_in
from mgreduce._plan.sources import (
    MOST_ABSENT,
    Absent,
    Cut,
    InFile,
    Input,
    Source,
    Uncomputed,
    fitness_to_lead,
    holds_results,
    mark,
    result_in,
    results_under,
    source_of,
)
from mgreduce._plan.stages import Produced
from mgreduce._plan.task_sizes import is_for_cluster

# Reading and compiling more would take longer than the temporaries that it saves.
_MOST_STEPS = 512
# In Dask's usual chunks. Each worker holds all the rows of the part of a table that it looks up in.
_MOST_TABLE_CHUNKS = 16
# A stencil that is five elements wide on three axes cuts each chunk into 125 pieces.
_MOST_PIECES_A_CHUNK = 128


def inputs_of(
    arrays: Sequence[Chunked], exact_only: bool, known: Mapping[str, np.ndarray] = {}
) -> tuple[tuple[Input, ...], Script | None]:
    """Returns the inputs that make these arrays, which broadcast to the first, and any steps.

    With `exact_only`, a step whose last bits depend on the device is left to Dask. `known` has the
    values of any results that have been computed already, by name.
    """
    reader = _Reader(exact_only, known)
    inputs, script = _inputs(arrays, reader)
    if narrow := {i.array.name for i in inputs if _is_narrow_stencil_of_a_file(i)}:
        reader = _Reader(exact_only, known, narrow)
        inputs, script = _inputs(arrays, reader)
    # Dask slices a chunk in the task that makes it, which is faster, except in a stencil.
    is_lone_slice = reader.cuts_uncomputed and not _has_lazy_stencil(inputs)
    is_shattered = reader.adds_seams and _has_too_many_pieces(arrays[0], inputs)
    if is_lone_slice or is_shattered:
        reader = _Reader(exact_only, known, narrow, may_cut=False, may_add_seams=not is_shattered)
        return _inputs(arrays, reader)
    return inputs, script


def _is_narrow_stencil_of_a_file(operand: Input) -> bool:
    """Whether it is a piecewise view of a small part of a file.

    Folds would get whole chunks of the file for it, whereas Dask's own slices narrow the reads.
    """
    is_stencil = isinstance(operand.source, InFile) and is_piecewise(operand.view or ())
    return is_stencil and not _is_most(operand.shape, operand.array.shape)


def _is_most(part: Shape, whole: Shape) -> bool:
    return 2 * prod(part) > prod(whole)


def _has_lazy_stencil(inputs: Sequence[Input]) -> bool:
    """Whether an array that has yet to be computed has a piecewise view, or several views."""
    lazy = [operand for operand in inputs if isinstance(operand.source, Uncomputed)]
    wraps = any(is_piecewise(operand.view or ()) for operand in lazy)
    return wraps or len({operand.array.name for operand in lazy}) < len(lazy)


def _has_too_many_pieces(array: Chunked, inputs: Sequence[Input]) -> bool:
    """Whether shifts on several axes would cut the array's chunks into too many small pieces."""
    pairs = zip(array.chunks, seams_in(array.chunks, inputs), strict=False)
    pieces = prod(len(chunks) + len(seams) for chunks, seams in pairs)
    is_many = pieces > _MOST_PIECES_A_CHUNK * array.npartitions
    return is_many and pieces * LEAST_PIECE_ELEMENTS > prod(array.shape)


def _inputs(
    arrays: Sequence[Chunked], reader: "_Reader"
) -> tuple[tuple[Input, ...], Script | None]:
    first = arrays[0]
    is_sized = prod(first.shape) > 0  # and so not NaN
    trees = [reader.tree(array, _MOST_STEPS * is_sized) for array in arrays]
    has_steps = any(tree.branches or tree.holder.cut for tree in trees)
    if not (is_sized and (has_steps or len(set(trees)) < len(trees))):
        return tuple(tree.holder for tree in trees), None

    def rank(leaf: Leaf) -> tuple[bool, ...]:
        operand = leaf.tree.holder
        is_whole = compact_shape(leaf.view, first.shape) == first.shape and not operand.cut
        return not leaf.tree.is_inner, is_whole, *fitness_to_lead(operand)

    def is_leaf(tree: Tree, followed: int) -> bool:
        return followed >= _MOST_STEPS and not tree.is_inner

    script, leaves = flatten(trees, rank, is_leaf)
    return tuple(_input(leaf, first, leaf is leaves[0]) for leaf in leaves), script


def movable_inputs_of(
    arrays: Sequence[Chunked], exact_only: bool
) -> tuple[tuple[Input, ...], Script | None]:
    """Like `inputs_of`, but makes each array a Map stage's result, which workers can exchange."""
    results = [mapped(array, exact_only) for array in arrays]
    if not all(results):
        return inputs_of(arrays, exact_only)
    pairs = zip(arrays, filter(None, results), strict=True)
    return tuple(Input(array, result, array.shape) for array, result in pairs), None


def result_behind(array: Any) -> Produced | None:
    """Returns the stage that gives this array, or None if Dask has to compute it.

    That is the array's own stage, or a Map of the elementwise steps that follow other stages.
    """
    if not holds_results(array):
        return None
    if result := result_in(array):
        return result
    result = mapped(chunked := Chunked.of(array), is_reproducible(chunked))
    return result if result and result.stage.needs else None


def is_reproducible(array: Chunked) -> bool:
    """Whether an array is made from a result whose bits must not depend on the device."""
    stages = [result.stage for result in results_under(array, set())]
    return any(isinstance(stage, KernelStage) and stage.request.reproducible for stage in stages)


def reduced_chunks(chunks: Sequence[Any], axes: Sequence[int], keepdims: bool) -> tuple[Any, ...]:
    """The chunks that Dask's tree of tasks gives its result."""
    pairs = enumerate(chunks)
    return tuple((1,) if n in axes else sizes for n, sizes in pairs if keepdims or n not in axes)


def in_chunks(result: da.Array, chunks: tuple[tuple[int, ...], ...]) -> da.Array:
    """Rechunks a lazy result as Dask would have chunked it. That costs a plan nothing."""
    if result.chunks == chunks:
        return result
    array = recut(result, chunks)
    pairs = zip(result.chunks, chunks, strict=True)
    is_finer = all({*accumulate(old)} <= {*accumulate(new)} for old, new in pairs)
    # A scan's result is large, so its readers cut their chunks at its seams, and copy nothing.
    is_scan = (produced := result_behind(result)) and produced.stage.kind == "Scan"
    if (is_finer or is_scan) and all(0 not in lengths for lengths in chunks):
        cutting_layers[top_layer(array)] = result.name
    if produced:
        mark(array, produced)
    return array


def mapped(
    array: Chunked, exact_only: bool, known: Mapping[str, np.ndarray] = {}
) -> Produced | None:
    """Returns the array as a Map stage's result, or None if Dask must compute a part anyway."""
    if array.dtype.kind not in "biufc" or not (array.on_gpu or array.kind == "numpy.ndarray"):
        return None
    if isinstance(source := source_of(array), Produced):
        return source
    inputs, script = inputs_of([array], exact_only, known)
    if any(isinstance(each.source, Uncomputed) for each in inputs) or not prod(array.shape) > 0:
        return None
    request = map_request(array.dtype, len(array.shape))
    settings = Presentation(array.on_gpu, False), DeviceChoice("auto", array.on_gpu, 0)
    name = f"map-{array.token}"
    stage = KernelStage.of(Called(request, (array,), script, inputs, *settings), (name,))
    return Produced(name, stage, array.on_gpu)


class _Reader:
    """Makes a tree of each array. The trees of one reader share what their graphs share.

    A tree's holder is the `Input` that a stage takes if fusing stops there. Dask's own tasks read
    the files named in `read_by_dask`. Without `may_cut`, they also take the views of uncomputed
    chunks, and without `may_add_seams`, the gradients and the rechunks of shifted arrays.
    """

    def __init__(
        self,
        exact_only: bool,
        known: Mapping[str, np.ndarray],
        read_by_dask: Container[str] = (),
        may_cut: bool = True,
        may_add_seams: bool = True,
    ) -> None:
        self._exact_only, self._known, self._read_by_dask = exact_only, known, read_by_dask
        self._may_cut, self._may_add_seams = may_cut, may_add_seams
        self.cuts_uncomputed = False  # whether some tree cuts chunks that have yet to be computed
        self.adds_seams = False  # whether some tree has seams where Dask's chunks have no edges
        self._left_to_dask: dict[Tree, Tree] = {}  # for a cut that became a leaf, its fused tree
        self._trees: dict[Hashable, Tree] = {}
        self._absent: dict[Tree, frozenset[Tree]] = {}  # the leaves that aren't in memory
        self._constants: dict[Tree, np.generic] = {}  # for trees whose elements are all the same

    def tree(self, top: Chunked, most: int) -> Tree:
        """The tree of an array's steps and views. After `most` layers, the rest become leaves."""
        steps: dict[Hashable, LayerStep] = {}
        waiting = [(top, top.key)]
        while waiting:
            array, key = waiting.pop()
            if key in self._trees:
                continue
            if key in steps:
                self._trees[key] = self._node(array, steps[key])
                continue
            try:
                if len(steps) >= most:
                    why = f"it lies behind {most} other steps" if most else UNSIZED
                    raise UnreadableLayerError(why)
                steps[key] = step = read_layer(array, self._exact_only)
            except UnreadableLayerError as stop:
                self._trees[key] = self._leaf(array, str(stop))
            else:
                branches = () if step.lookup else step.branches
                waiting += (array, key), *((branch, branch.key) for branch, _ in branches)
        return self._trees[top.key]

    def _leaf(self, array: Chunked, stop: str) -> Tree:
        source = Uncomputed() if array.name in self._read_by_dask else source_of(array)
        holder = Input(array, source, array.shape, stop=stop)
        if (values := self._known.get(holder.result)) is not None:
            whole = Chunked.of(in_one_chunk(values))
            holder = Input(whole, source_of(whole), array.shape)
        tree = Tree(array.shape, array.dtype, holder=holder)
        self._absent[tree] = frozenset([tree] if isinstance(holder.source, Absent) else [])
        if values is not None and values.size == 1:
            self._constants[tree] = values.flat[0]
        return tree

    def _node(self, array: Chunked, step: LayerStep) -> Tree:
        if step.restores_chunks or step.gradient:
            if not self._may_add_seams:
                return self._leaf(array, "its shifts would cut the chunks into too many pieces")
            self.adds_seams = True
        if step.lookup:
            return self._looked_up(array, step.branches[0][0], step.lookup)
        call, branches = step.call, [(self._trees[a.key], view) for a, view in step.branches]
        is_stencil = step.gradient or step.joined_axis is not None
        if not is_stencil and all(branch in self._constants for branch, _ in branches):
            return self._constant(array, step, [self._constants[tree] for tree, _ in branches])
        if call and any(branch in self._constants for branch, _ in branches):
            call, branches = self._with_numbers(array, call, branches)
        if step.cuts:  # a thin slice may be one end of a roll
            branches = [(self._left_to_dask.get(tree, tree), view) for tree, view in branches]
        if step.joined_axis is not None:
            branches = [(self._as_padding(tree) or tree, view) for tree, view in branches]
        absent = frozenset().union(*(self._absent[branch] for branch, _ in branches))
        tree: Tree | None = Tree(array.shape, array.dtype, call, branches)
        if step.gradient:
            tree = stencils.gradient(branches[0][0], step.gradient, self._table)
        elif step.joined_axis is not None:
            tree = self._concatenation([branch for branch, _ in branches], step.joined_axis)
        if tree is None:
            return self._leaf(array, JOINS_ARRAYS)
        why = "its views would take too many steps"
        tree.holder, self._absent[tree] = Input(array, Uncomputed(), array.shape, stop=why), absent
        if (step.cuts or is_stencil) and not self._should_cut(tree, absent):
            leaf = self._leaf(array, "it cuts chunks that have yet to be computed")
            self._left_to_dask[leaf] = tree
            return leaf
        if sum(prod(leaf.shape) >= prod(array.shape) for leaf in absent) > MOST_ABSENT:
            return self._leaf(
                array, f"a fold would hold chunks of over {MOST_ABSENT} arrays at once"
            )
        return tree

    def _should_cut(self, tree: Tree, absent: frozenset[Tree]) -> bool:
        """Whether folds should take this view of any chunks that have yet to be computed."""
        lazy = [leaf for leaf in absent if isinstance(leaf.holder.source, Uncomputed)]
        if not lazy:
            return True
        # Dask narrows the making of a small slice, and sends only halos between its workers.
        is_most = all(_is_most(tree.shape, leaf.shape) for leaf in lazy)
        is_better = self._may_cut and is_most and not is_for_cluster()
        self.cuts_uncomputed |= is_better
        return is_better

    def _concatenation(self, parts: list[Tree], axis: int) -> Tree | None:
        """Fuses a concatenation of views of one array and any padding. Returns None for others.

        Every element of the result loads the padding too. So padding must be in memory, and be
        constant along `axis`.
        """
        bases, not_padding = set(), set()
        for part in parts:
            base, view = stencils.behind_views(part)
            if base.shape:  # and not a number
                bases.add(base)
            if self._absent[part] or compact_shape(view, part.shape)[axis] > 1:
                not_padding.add(base)
        is_one = len(not_padding or bases) == 1
        return stencils.concatenation(parts, axis, self._table) if is_one else None

    def _as_padding(self, tree: Tree) -> Tree | None:
        """A constant array as a view of its one number, so that Dask needn't make it."""
        if (value := self._constants.get(tree)) is None:
            return None
        padding = Tree(tree.shape, tree.dtype, None, [(self._table(np.asarray(value)), ())])
        self._absent[padding] = frozenset()
        return padding

    def _table(self, values: np.ndarray) -> Tree:
        name = f"table-{tokenize(values)}"
        if name not in self._trees:
            graph, chunks = {(name, *[0] * values.ndim): values}, tuple(zip(values.shape))
            array = Chunked.of(da.Array(graph, name, chunks, meta=values))
            self._trees[name] = table = self._leaf(array, "")
            table.is_inner = True
        return self._trees[name]

    def _constant(self, array: Chunked, step: LayerStep, values: list[np.generic]) -> Tree:
        """Notes an array of one value. Beside another array it is a number, else Dask makes it."""
        tree = self._leaf(array, "it holds one value, and is not combined with another array")
        if step.call:
            with np.errstate(all="ignore"):
                values = [step.call(*[np.full(1, value) for value in values])[0]]
        self._constants[tree] = values[0] if step.constant is None else step.constant
        return tree

    def _with_numbers(
        self, array: Chunked, call: Elementwise, branches: list[tuple[Tree, View]]
    ) -> tuple[Elementwise, list[tuple[Tree, View]]]:
        """The call with numbers in place of its constant arrays, if a kernel has that form."""
        values = (self._constants.get(branch) for branch, _ in branches)
        arguments = [
            given if given is not None or (value := next(values)) is None else Literal.of(value)
            for given in call.arguments
        ]
        others = [(branch, view) for branch, view in branches if branch not in self._constants]
        shorter = call._replace(arguments=tuple(arguments))
        try:
            step = lowered(shorter, tuple([native(branch.dtype) for branch, _ in others]))
        except (ArithmeticError, TypeError, ValueError):
            return call, branches
        return (shorter, others) if step.dtype == native(array.dtype) else (call, branches)

    def _looked_up(self, array: Chunked, table: Chunked, lookup: Lookup) -> Tree:
        """Makes a leaf that indexes a table. As a stage's result, the table reaches any worker."""
        axis = lookup.axis
        chunks = (*array.chunks[:axis], (table.shape[axis],), *array.chunks[axis + 1 :])
        if prod(map(max, chunks)) * table.dtype.itemsize > _MOST_TABLE_CHUNKS * usual_chunk_bytes():
            return self._leaf(array, "it is indexed by an array, and is too large for a table")
        source: Source | None = source_of(table)
        if not isinstance(source, Produced):
            repeats = len(lookup.indices) > table.shape[lookup.axis]
            source = mapped(table, self._exact_only) if repeats else None
        if source is None:
            return self._leaf(array, "it is indexed by an array, and not as a small table is")
        table = rechunked(table, chunks)
        holder = Input(table, source, array.shape, Cut.of(table, (), lookup))  # viewed in `_input`
        self._absent[tree := Tree(array.shape, array.dtype, holder=holder)] = frozenset()
        return tree


def _input(leaf: Leaf, first: Chunked, leads: bool) -> Input:
    array, source, _, cut, stop = leaf.tree.holder
    shape = first.shape if leads else compact_shape(leaf.view, first.shape)
    if cut:
        return Input(array, source, shape, cut._replace(view=leaf.view))
    is_as_it_is = (array.shape, leaf.view) == (shape, broadcasting(shape, shape)) and all(
        chunks == whole or (chunks == (1,) and not leads)
        for chunks, whole in zip(array.chunks, first.chunks, strict=True)
    )
    return Input(array, source, shape, None if is_as_it_is else Cut.of(array, leaf.view), stop)
