"""Names the template instance that serves a request. All logic is in the headers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.comoments import CoMoments
from mgreduce._accumulators.higher_moments import HigherMoments
from mgreduce._accumulators.moments import Moments
from mgreduce._accumulators.order import Selection
from mgreduce._backends.cuda.plan import THREADS, Sizes, Variant
from mgreduce._backends.cuda.scatter import Tally, finder_of
from mgreduce._backends.cuda.variants import least_blocks
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.expression import Node
from mgreduce._core.request import Output, Request, Term

KERNEL_NAME = "mgreduce_kernel"
# What a statistic itself needs. The compiler finds the repeats among so few instructions.
_CHEAP = {"load", "cast", "not_nan", "logical_not", "logical_and", "subtract", "key"}
_MOST_CHEAP_STEPS_AN_OPERAND = 3


class Program(NamedTuple):
    """A request, and the dtypes that its operands have in memory."""

    request: Request
    stored: tuple[np.dtype, ...] | None  # None when the one operand holds partials
    group_stride: int = 0  # in the output, for a request with labels
    is_whole: bool = False  # whether it reads one array of whole slices, and so writes results

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return (0,) if self.stored is None else self.request.axes

    @property
    def leader(self) -> int:
        """The stream that the kernel follows through memory. Scattered stores cost a map most."""
        return -1 if self.request.maps else 0

    @property
    def sizes(self) -> Sizes:
        state = self.request.state.itemsize
        result = max(output.dtype.itemsize for output in self.request.outputs)
        if self.stored is None:
            return Sizes((state,), state, result, widest_tile=1)
        operands = tuple(dtype.itemsize for dtype in self.stored)
        if self.request.maps:
            return Sizes(operands, state, result)
        is_indexed = self.request.index_strides is not None
        length, is_delicate = _subtotal_length(self.request), _is_delicate(self.request)
        return Sizes(operands, state, result, 0, length, is_indexed, is_delicate)

    @property
    def numbers(self) -> bytes:
        """The last of the kernel's arguments. A struct takes a word even if it needs none."""
        nodes = () if self.stored is None else self.request.nodes
        return b"".join(map(_padded, nodes)) or bytes(8)


def _subtotal_length(request: Request) -> int:
    """As in subtotal.cuh, or 0 where subtotals would gain nothing."""
    terms = [term for term in request.terms if term.weight is None]
    dtypes = [request.nodes[term.source].dtype for term in terms]
    for term, dtype in zip(terms, dtypes, strict=True):
        own, is_exact = term.accumulator, _is_short_integer(dtype)
        if isinstance(own, Moments | HigherMoments) and not (own.precise or is_exact):
            return 1 << 12
    return 1 << 15 if any(dtype.itemsize <= 2 for dtype in dtypes) else 0


def _is_delicate(request: Request) -> bool:
    """It goes by the nodes, since an expression may turn bytes into any floats."""
    for own, source, partner, _, weight, _ in request.terms:
        if isinstance(own, Moments | HigherMoments | CoMoments) and own.precise:
            dtypes = [request.nodes[node].dtype for node in (source, partner) if node is not None]
            if weight is not None or not all(map(_is_short_integer, dtypes)):
                return True
    return False


def _is_short_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" and dtype.itemsize <= 2


def _padded(node: Node) -> bytes:
    return node.detail.ljust(8, b"\0") if node.operation == "number" else b""


def kernel_source(
    program: Program, variant: Variant, table: bool, tally: Tally | None, subtotals: bool
) -> str:
    request = program.request
    if request.maps:
        return _map_source(program, variant, table)
    headers = {term.accumulator.header for term in request.terms}
    headers |= {output.formula.header for output in request.outputs}
    if program.stored is None:
        # Partials merge alike whatever expression made them, and so share their kernels.
        state = _instance("State", *(term.accumulator.cuda_type for term in request.terms))
        fold = _instance("Refold", state)
    else:
        headers.add("operations.cuh")
        how = "FoldOnce" if variant.adds_once else "FoldSubtotals" if subtotals else "Fold"
        fold = _instance(how, _expression(request), *map(_term, request.terms))
    sink, folding = _instance("Sink", *map(_output, request.outputs)), "DataFold"
    if tally:
        finder = finder_of(tally.labels).cuda_type
        states = _instance(tally.cuda_type, _team(variant), "DataFold::StateType")
        folding = _instance("Labelled", folding, request.terms[0].label, finder, states, sink)
    kind = "Scatter" if tally else "Reduce"
    return _source(
        [f"{kind.lower()}.cuh", *sorted(headers)],
        _instance(kind, *_walking(program, variant, folding, table), sink),
        tally.least_blocks if tally else least_blocks(variant, program.sizes),
        f"using DataFold = {fold};\n"
        f"static_assert(sizeof(DataFold::Settled) == {request.state.itemsize});\n",
    )


def _map_source(program: Program, variant: Variant, table: bool) -> str:
    request = program.request
    mapping = _instance("Map", _expression(request), *(term.source for term in request.terms))
    outputs = [_instance("Written", cuda_type(dtype), term) for _, [term], dtype in request.outputs]
    sink = _instance("Sink", *outputs)
    kernel = _instance("Reduce", *_walking(program, variant, mapping, table), sink)
    return _source(["reduce.cuh", "map.cuh", "operations.cuh"], kernel)


def select_source(
    program: Program, variant: Variant, table: bool, lanes: int, sorted_keys: int
) -> str:
    """Each of a slice's `lanes` sorts so many keys, or with 0, they search."""
    request = program.request
    fold, values = _instance("Fold", _expression(request)), cuda_type(Selection.of(request).dtype)
    gather = _instance("Gather", fold, _term(request.terms[0]), values, variant.reduced_width)
    ranks = (
        f"Network<{values}, {lanes}, {sorted_keys}>"
        if sorted_keys
        else f"Search<{values}, {lanes}>"
    )
    kernel = _instance(
        "Select", *_walking(program, variant, gather, table), _quantiles(request), ranks
    )
    return _source(["select.cuh", "operations.cuh"], kernel, blocks=3)


def narrow_source(request: Request) -> str:
    return _source(["narrow.cuh"], _instance("Narrow", _quantiles(request)))


def _source(headers: Sequence[str], kernel: str, blocks: int | None = None, types: str = "") -> str:
    """`blocks` of the kernel must fit on a processor."""
    includes = "".join(f'#include "{header}"\n' for header in headers)
    bounds = f"{THREADS}, {blocks}" if blocks else THREADS
    return (
        f"{includes}using namespace mgreduce;\n{types}"
        f"using Kernel = {kernel};\n"
        f'extern "C" __global__ void __launch_bounds__({bounds})\n'
        f"{KERNEL_NAME}(const __grid_constant__ Kernel kernel) {{ kernel.run(); }}\n"
    )


def _team(variant: Variant) -> str:
    return "RowTeam" if variant.shuffles else "ColumnTeam"


def _walking(program: Program, variant: Variant, fold: str, table: bool) -> tuple[str, str, str]:
    tile = variant.tile
    patch = tile.width, variant.outs, variant.depth, +variant.across, tile.members, variant.order
    walk = _instance(
        "Walk",
        _instance("Loader", *_operands(program, variant)),
        fold,
        _instance("PatchShape", *patch),
        variant.kept_rank,
        variant.reduced_rank,
        variant.depth_axis,
        f"Edges::{tile.edges}",
    )
    return _team(variant), walk, "ChunkTable" if table else "SingleChunk"


def _quantiles(request: Request) -> str:
    selection = Selection.of(request)
    return _instance("Quantiles", cuda_type(selection.dtype), cuda_type(selection.result))


def _instance(template: str, *arguments: object) -> str:
    return f"{template}<{', '.join(map(str, arguments))}>"


def _operands(program: Program, variant: Variant) -> list[str]:
    if program.stored is None:
        how = "Access::strided, 8, 0, Reuse::streamed"
        return [f"Operand<DataFold::StateType, DataFold::StateType, {how}>"]
    tile, dtypes = variant.tile, (program.stored, program.request.operands)
    ways = tile.accesses, tile.alignments, tile.reuses
    return [
        _instance(
            "Operand",
            cuda_type(stored),
            cuda_type(declared),
            f"Access::{access}",
            alignment,
            int(not stored.isnative),
            f"Reuse::{reuse}",
        )
        for stored, declared, access, alignment, reuse in zip(*dtypes, *ways, strict=True)
    ]


def _expression(request: Request) -> str:
    nodes, words = [], 0
    for node in request.nodes:
        own = cuda_type(node.dtype)
        if node.operation == "load":
            nodes.append(_instance("Load", node.detail, own))
        elif node.operation == "number":
            nodes.append(_instance("Number", words, own))
            words += len(_padded(node)) // 8
        else:
            nodes.append(_instance("Step", f"op::{node.operation}", own, *node.inputs))
    few = len(nodes) <= (1 + _MOST_CHEAP_STEPS_AN_OPERAND) * len(request.operands)
    cheap = few and all(node.operation in _CHEAP for node in request.nodes)
    return _instance("Expression", int(not cheap), max(words, 1), *nodes)


def _term(term: Term) -> str:
    nodes = [-1 if node is None else node for node in term[1:5]]
    return _instance("Term", term.accumulator.cuda_type, *nodes)


def _output(output: Output) -> str:
    return _instance("Output", output.formula.cuda_type, cuda_type(output.dtype), *output.terms)
