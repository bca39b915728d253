"""Names the template instance that serves a request. All logic is in the headers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.comoments import CoMoments
from mgreduce._accumulators.higher_moments import HigherMoments
from mgreduce._accumulators.moments import Moments
from mgreduce._accumulators.order import Selection
from mgreduce._backends.cuda.config import THREADS, ScanVariant, Sizes, Variant
from mgreduce._backends.cuda.scatter import Tally
from mgreduce._backends.cuda.variants import least_blocks, least_scan_blocks
from mgreduce._backends.templates import (
    expression_bytes,
    expression_type,
    headers_of,
    instance,
    output_type,
    term_type,
)
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.request import Request

KERNEL_NAME = "mgreduce_kernel"


class Program(NamedTuple):
    """A request, and the dtypes that its operands have in memory."""

    request: Request
    stored: tuple[np.dtype, ...] | None  # None when the one operand holds partials
    group_stride: int = 0  # in the output, for a request with labels
    is_whole: bool = False  # whether it reads one array of whole slices, and so writes results
    is_stencil: bool = False  # whether operands are shifted views of one array
    is_in_place: bool = False  # whether it reads one array, and only ever merges into a partial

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
        return Sizes(operands, state, result, 0, length, is_indexed, is_delicate, self.is_stencil)

    @property
    def numbers(self) -> bytes:
        """The expression's constants, which end the arguments. They take at least one word."""
        return bytes(8) if self.stored is None else expression_bytes(self.request)


def _subtotal_length(request: Request) -> int:
    """How many values a subtotal takes (see subtotal.cuh), or 0 if subtotals gain nothing."""
    terms = [term for term in request.terms if term.weight is None]
    dtypes = [request.nodes[term.source].dtype for term in terms]
    for term, dtype in zip(terms, dtypes, strict=True):
        is_rounded = not (term.accumulator.precise or _is_short_integer(dtype))
        if is_rounded and isinstance(term.accumulator, Moments | HigherMoments):
            return 1 << 12
        if term.accumulator == CoMoments(precise=False):
            return 1 << 12
    return 1 << 15 if any(dtype.itemsize <= 2 for dtype in dtypes) else 0


def _is_delicate(request: Request) -> bool:
    """Whether float64 moments round. It checks nodes, which may make floats of integers."""
    for accumulator, source, partner, _, weight, _ in request.terms:
        if accumulator.precise:
            dtypes = [request.nodes[node].dtype for node in (source, partner) if node is not None]
            if weight is not None or not all(map(_is_short_integer, dtypes)):
                return True
    return False


def _is_short_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" and dtype.itemsize <= 2


def kernel_source(
    program: Program, variant: Variant, table: bool, tally: Tally | None, subtotals: bool
) -> str:
    request = program.request
    if request.maps:
        return _map_source(program, variant, table)
    headers = headers_of(request) | ({"operations.cuh"} if program.stored else set())
    how = "FoldOnce" if variant.adds_once else "FoldSubtotals" if subtotals else "Fold"
    sink, folding = instance("Sink", *map(output_type, request.outputs)), "DataFold"
    blocks: int | None
    if tally:
        states = tally.cuda_type(_team(variant), "DataFold::StateType")
        label = instance("LabelNodes", *tally.finder.nodes or request.terms[0].label_nodes)
        folding = instance("Labelled", folding, label, tally.finder.cuda_type, states, sink)
        kind, header, blocks = "Scatter", "scatter.cuh", tally.least_blocks
    elif program.is_in_place and variant.adds_once:
        kind, header, blocks = "MergeInPlace", "in_place.cuh", None
    else:
        kind, header, blocks = "Reduce", "reduce.cuh", least_blocks(variant, program.sizes)
    return instance_source(
        [header, *sorted(headers)],
        instance(kind, *_walking(program, variant, folding, table), sink),
        blocks,
        f"using DataFold = {_fold(program, how)};\n"
        f"static_assert(sizeof(DataFold::Settled) == {request.state.itemsize});\n",
    )


def _fold(program: Program, how: str) -> str:
    terms = program.request.terms
    if program.stored is None:
        # Partials merge alike whatever expression made them, and so share their kernels.
        return instance("Refold", instance("State", *(t.accumulator.cuda_type for t in terms)))
    return instance(how, expression_type(program.request), *map(term_type, terms))


def _map_source(program: Program, variant: Variant, table: bool) -> str:
    request = program.request
    mapping = instance("Map", expression_type(request), *(term.source for term in request.terms))
    outputs = [instance("Written", cuda_type(dtype), term) for _, [term], dtype in request.outputs]
    sink = instance("Sink", *outputs)
    kernel = instance("Reduce", *_walking(program, variant, mapping, table), sink)
    return instance_source(["reduce.cuh", "map.cuh", "operations.cuh"], kernel)


def select_source(
    program: Program, variant: Variant, table: bool, lanes: int, sorted_keys: int
) -> str:
    """The source of select.cuh's kernel. Each lane sorts `sorted_keys`, or with 0, searches."""
    request = program.request
    fold = instance("Fold", expression_type(request))
    values = cuda_type(Selection.of(request).dtype)
    gather = instance("Gather", fold, term_type(request.terms[0]), values, variant.reduced_width)
    network = instance("Network", values, lanes, sorted_keys)
    ranks = network if sorted_keys else instance("Search", values, lanes)
    kernel = instance(
        "Select", *_walking(program, variant, gather, table), _quantiles(request), ranks
    )
    return instance_source(["select.cuh", "operations.cuh"], kernel, blocks=3)


def sieve_sources(program: Program, variant: Variant, table: bool, brackets: int) -> list[str]:
    """The sources of sieve.cuh's kernels. With no `brackets`, one kernel takes whole slices."""
    request, dtype = program.request, Selection.of(program.request).dtype
    sieving = instance("Sieving", _quantiles(request))
    fold = instance("Fold", expression_type(request))

    def reader(taker: str, samples: int = 0) -> str:
        keyed = instance("Keyed", fold, term_type(request.terms[0]), cuda_type(dtype), taker)
        walked = variant._replace(depth=1) if samples else variant
        return instance("Reader", *_walking(program, walked, keyed, table), samples)

    sampler = reader(instance("Sieve", sieving, 1, 1), 1)
    sifter = reader(instance("Sieve", sieving, brackets or 1, 0))
    kernels = [instance("SieveInBlock", sieving, sampler, sifter)]
    if brackets:
        kernels = [instance("Collect", sieving, source) for source in (sampler, sifter)]
        kernels.append(instance("Round", sieving, reader(f"Binner<{sieving}::Key>")))
    return [
        instance_source(["sieve.cuh", "operations.cuh"], kernel, blocks=3) for kernel in kernels
    ]


def scan_source(
    program: Program, alignments: Sequence[int], rank: int, variant: ScanVariant
) -> str:
    """The source of scan.cuh's kernel, for lines that `rank` kept axes tell apart."""
    request, target = program.request, "ToStates"
    if variant.writes_results:
        target = instance("ToResults", *map(output_type, request.outputs))
    ways = [("strided", alignment, "cached") for alignment in alignments]
    element, gives = instance("LoneElement", *_operands(program, ways)), f"Gives::{variant.gives}"
    words = variant.team_words(program.sizes)
    sizes = rank, variant.lanes, variant.depth, variant.block, variant.reach
    return instance_source(
        ["scan.cuh", "operations.cuh", *sorted(headers_of(request))],
        instance("Scan", "DataFold", element, target, gives, *sizes, +variant.is_dense, words),
        least_scan_blocks(variant.depth, request.state.itemsize),
        f"using DataFold = {_fold(program, 'FoldOnce')};\n",
    )


def narrow_source(request: Request) -> str:
    return instance_source(["narrow.cuh"], instance("Narrow", _quantiles(request)))


def instance_source(
    headers: Sequence[str], kernel: str, blocks: int | None = None, types: str = ""
) -> str:
    """The text to compile. With `blocks`, so many must fit on a processor at once."""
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
    ways = [*zip(tile.accesses, tile.alignments, tile.reuses, strict=True)]
    walk = instance(
        "Walk",
        instance("Loader", *_operands(program, ways)),
        fold,
        instance("PatchShape", *patch, variant.pitch),
        variant.kept_rank,
        variant.reduced_rank,
        variant.depth_axis,
        f"Edges::{tile.edges}",
    )
    several = "ChunksInTurn" if variant.takes_turns else "ChunkTable"
    return _team(variant), walk, several if table else "SingleChunk"


def _quantiles(request: Request) -> str:
    selection = Selection.of(request)
    return instance("Quantiles", cuda_type(selection.dtype), cuda_type(selection.result))


def _operands(program: Program, ways: Sequence[tuple[str, int, str]]) -> list[str]:
    """Names each operand's type. `ways` has each operand's access, alignment and reuse."""
    if program.stored is None:
        how = "Access::strided, 8, 0, Reuse::streamed"
        return [f"Operand<DataFold::StateType, DataFold::StateType, {how}>"]
    dtypes = program.stored, program.request.operands
    return [
        instance(
            "Operand",
            cuda_type(stored),
            cuda_type(declared),
            f"Access::{access}",
            alignment,
            int(not stored.isnative),
            f"Reuse::{reuse}",
        )
        for stored, declared, (access, alignment, reuse) in zip(*dtypes, ways, strict=True)
    ]
