"""Names the template instance that serves a request. It depends on no layout."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mgreduce._backends.compiled.loops import LEAST_WIDTH, MOST_WIDTH, SEGMENT, Room
from mgreduce._backends.finders import Finder, finder_of
from mgreduce._backends.templates import (
    expression_bytes,
    expression_type,
    headers_of,
    instance,
    output_type,
    term_type,
    without_plain_counts,
)
from mgreduce._core.bins import NO_GROUP
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.expression import Node
from mgreduce._core.groups import Labels
from mgreduce._core.operations import OPERATIONS
from mgreduce._core.request import Request

ENTRY_NAME = "mgreduce_run"
_VECTOR_BYTES = 64
# Rows in a batch. With 16, more is left to shallow batches, and rows of 500 take 10 to 20% longer.
# But an index costs more to merge, and a lone argmax of long rows then takes 20% less.
_SHALLOW, _DEEP, _DEEP_FOR_AN_INDEX = 4, 8, 16
# The lanes' states stay in the L1 cache. With 8 KiB, wide columns take 10 to 30% longer.
_STATE_BYTES = 32 << 10
# Beyond these, compiling takes many seconds, and a thread's stack may not hold the lanes.
_MOST_OPERANDS, _MOST_NODES, _MOST_STATE_BYTES = 24, 128, 512
# Each of a scan's 16 lanes keeps a state for every element of a window.
_MOST_WINDOW_BYTES = 2 << 20
_DIVISIONS = ("floor_divide", "remainder", "fmod")
# The groups of more columns than this would seldom stay in the cache.
_LABELLED_COLUMNS = 1024
_MOST_GROUPS = (1 << 31) - 1


class CpuProgram(NamedTuple):
    source: str
    room: Room
    parameters: bytes  # the last of the arguments
    held: np.ndarray | None = None  # a table whose address is among the parameters
    needs_carries: bool = False  # an array like the partial, for weights.h


@lru_cache(maxsize=256)
def program_of(request: Request) -> CpuProgram | None:
    if why_not_compiled(request):
        return None
    if request.scan and request.scan.window:
        request = without_plain_counts(request)
    fold = instance("Fold", expression_type(request), *map(term_type, request.terms))
    numbers = expression_bytes(request)
    if request.labels:
        return _scatter(request, request.labels, fold, numbers)
    outputs, carries = map(output_type, request.outputs), int(carries_weights(request))
    formulas = b"".join(output.formula.parameters for output in request.outputs)
    if request.scan:
        element = instance("LoneValues", *map(cuda_type, request.operands))
        rolls, room = int(bool(request.scan.window)), Room(LEAST_WIDTH, LEAST_WIDTH, LEAST_WIDTH)
        kernel = instance("LaneScan", element, fold, rolls, carries, *outputs)
        return CpuProgram(_source(request, "scan.h", kernel), room, formulas + numbers)
    width = max(_VECTOR_BYTES // min(dtype.itemsize for dtype in request.operands), LEAST_WIDTH)
    capacity = max(1 << (_STATE_BYTES // request.state.itemsize).bit_length() - 1, SEGMENT)
    finds_an_index = request.index_strides is not None and len(request.terms) == 1
    may_repeat = all(term.accumulator.is_idempotent for term in request.terms)
    deep = _DEEP_FOR_AN_INDEX if finds_an_index else _DEEP
    room = Room(width, capacity, deep, may_repeat, may_reorder=True)
    kernel = instance("LaneFold", _walk(request, room), fold, carries, capacity, *outputs)
    return CpuProgram(_source(request, "fold.h", kernel), room, formulas + numbers)


def _scatter(request: Request, labels: Labels, fold: str, numbers: bytes) -> CpuProgram:
    (finder, nodes), room = _finder(request, labels), Room(MOST_WIDTH, _LABELLED_COLUMNS, _DEEP)
    walk, carries = _walk(request, room), carries_weights(request)
    label = instance("LabelNodes", *nodes)
    kernel = instance("LaneScatter", walk, fold, int(carries), label, finder.cuda_type)
    strays = labels.size - 1 if labels.keeps_strays else NO_GROUP
    words = [strays, 0] if finder.table is None else [strays, *[finder.table.ctypes.data] * 2]
    parameters = np.array(words, np.int64).tobytes() + finder.parameters + numbers
    source = _source(request, "scatter.h", kernel)
    return CpuProgram(source, room, parameters, finder.table, carries)


def carries_weights(request: Request) -> bool:
    """Whether weights.h must stop the total weight drifting. Narrow results have bits to spare."""
    return any(term.accumulator.precise for term in request.terms if term.weight is not None)


def _finder(request: Request, labels: Labels) -> tuple[Finder, tuple[int, ...]]:
    """The finder, and the nodes that it reads. A table takes a third of the time of a search."""
    numbers, bins = request.terms[0].label_nodes, labels.bins
    node = request.nodes[numbers[0]]
    if bins and bins.scale is None and node.operation == "cast":
        narrow = request.nodes[node.inputs[0]].dtype
        if narrow.itemsize <= 2:
            every = np.arange(1 << 8 * narrow.itemsize, dtype=f"u{narrow.itemsize}")
            with np.errstate(invalid="ignore"):
                table = bins.locate(every.view(narrow).astype(bins.dtype)).astype(np.int32)
            return Finder(instance("LookedUp", cuda_type(every.dtype)), table, b""), node.inputs
    return finder_of(labels), numbers


def why_not_compiled(request: Request) -> str | None:
    if request.selects:
        return "NumPy's sorting is as quick"
    if request.maps:
        return "a map's steps are NumPy's own loops"
    slow = next((node for node in request.nodes if _is_scalar(node, request)), None)
    if slow and not request.labels:  # by label, the twins lose more than that
        return f"NumPy's {slow.operation} is quicker than the compiler's"
    if request.scan and (request.scan.window or 0) * request.state.itemsize > _MOST_WINDOW_BYTES:
        return "the window is too long"
    groups = request.labels.size if request.labels else 0
    sizes = len(request.operands), len(request.nodes), request.state.itemsize, groups
    if any(map(int.__gt__, sizes, (_MOST_OPERANDS, _MOST_NODES, _MOST_STATE_BYTES, _MOST_GROUPS))):
        return "the request is too large to compile"
    return None


def _is_scalar(node: Node, request: Request) -> bool:
    """Whether it is compiled to a call for each element, which takes 3 to 7 times NumPy's time."""
    if node.operation not in OPERATIONS or node.operation in ("multiply", "square"):
        return False
    kind = request.nodes[node.inputs[0]].dtype.kind
    return node.operation in _DIVISIONS or kind in OPERATIONS[node.operation].inexact


def _walk(request: Request, room: Room) -> str:
    inputs = [instance("Input", cuda_type(dtype)) for dtype in request.operands]
    return instance("PieceWalk", room.width, room.deep, _SHALLOW, *inputs)


def _source(request: Request, header: str, kernel: str) -> str:
    headers = headers_of(request) | {"operations.cuh"}
    includes = "".join(f'#include "{name}"\n' for name in (header, *sorted(headers)))
    return (
        f"{includes}using namespace mgreduce;\n"
        f"using Kernel = {kernel};\n"
        f"static_assert(sizeof(Kernel::State) == {request.state.itemsize});\n"
        'extern "C" __attribute__((visibility("default"), flatten))\n'
        f"void {ENTRY_NAME}(const Kernel* kernel, const Kernel::WalkType* walk) "
        "{ kernel->run(*walk); }\n"
    )
