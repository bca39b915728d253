"""Names the template instance that serves a request. It depends on no layout."""

from functools import lru_cache
from typing import NamedTuple

from mgreduce._backends.cuda import source as cuda
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.expression import Node
from mgreduce._core.operations import OPERATIONS
from mgreduce._core.request import Request

ENTRY_NAME = "mgreduce_run"
# The lanes' states fill half of an L1 cache.
_STATE_BYTES, _LEAST_CAPACITY = 32 << 10, 256
# Beyond these, compiling takes many seconds, and a thread's stack may not hold the lanes.
_MOST_OPERANDS, _MOST_NODES, _MOST_STATE_BYTES = 8, 64, 512
DEEP, SHALLOW = 8, 4


class Program(NamedTuple):
    source: str
    capacity: int  # in lanes
    parameters: bytes  # the last of the arguments


@lru_cache(maxsize=1024)
def program_of(request: Request) -> Program | None:
    if why_not_compiled(request):
        return None
    fitting = _STATE_BYTES // request.state.itemsize
    capacity = max(1 << fitting.bit_length() - 1, _LEAST_CAPACITY)
    reader = cuda._instance("Reader", *(f"Input<{cuda_type(own)}>" for own in request.operands))
    fold = cuda._instance("Fold", cuda._expression(request), *map(cuda._term, request.terms))
    outputs = map(cuda._output, request.outputs)
    kernel = cuda._instance("LaneFold", reader, fold, capacity, DEEP, SHALLOW, *outputs)
    formulas = b"".join(output.formula.parameters for output in request.outputs)
    numbers = cuda.Program(request, request.operands).numbers
    return Program(_source(request, "fold.h", kernel), capacity, formulas + numbers)


def why_not_compiled(request: Request) -> str | None:
    if request.selects or request.labels:
        return "NumPy's sorting is as quick"
    if slow := next(filter(_calls_the_math_library, request.nodes), None):
        return f"NumPy's {slow.operation} is quicker than the C library's"
    sizes = len(request.operands), len(request.nodes), request.state.itemsize
    if any(map(int.__gt__, sizes, (_MOST_OPERANDS, _MOST_NODES, _MOST_STATE_BYTES))):
        return "the request is too large to compile"
    return None


def _calls_the_math_library(node: Node) -> bool:
    operation = OPERATIONS.get(node.operation)
    return operation is not None and "f" in operation.inexact and node.dtype.kind in "fc"


def _source(request: Request, header: str, kernel: str) -> str:
    headers = {term.accumulator.header for term in request.terms}
    headers |= {output.formula.header for output in request.outputs}
    includes = "".join(
        f'#include "{name}"\n' for name in (header, "operations.cuh", *sorted(headers))
    )
    return (
        f"{includes}using namespace mgreduce;\n"
        f"using Kernel = {kernel};\n"
        f"static_assert(sizeof(Kernel::State) == {request.state.itemsize});\n"
        'extern "C" __attribute__((visibility("default")))\n'
        f"void {ENTRY_NAME}(const Kernel* kernel) {{ kernel->run(); }}\n"
    )
