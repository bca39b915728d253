"""Names the template instance that serves a request. All logic is in the headers."""

from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.plan import THREADS, Sizes, Variant, least_blocks
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.request import Filter, Output, Request, Term

KERNEL_NAME = "mgreduce_kernel"


class Program(NamedTuple):
    """A request, and the dtypes that its operands have in memory."""

    request: Request
    stored: tuple[np.dtype, ...] | None  # None when the one operand holds partials

    @property
    def sizes(self) -> Sizes:
        state = self.request.state.itemsize
        result = max(output.dtype.itemsize for output in self.request.outputs)
        if self.stored is None:
            return Sizes((state,), state, result, widest_tile=1)
        return Sizes(tuple(dtype.itemsize for dtype in self.stored), state, result)


def kernel_source(program: Program, variant: Variant, table: bool) -> str:
    request = program.request
    headers = {term.accumulator.header for term in request.terms}
    headers |= {output.formula.header for output in request.outputs}
    data_fold = _instance("Fold", *map(_term, request.terms))
    walk = _instance(
        "Walk",
        _instance("Loader", *_operands(program, variant)),
        "Refold<DataFold::StateType>" if program.stored is None else "DataFold",
        _instance("PatchShape", variant.tile.width, variant.outs, variant.depth, +variant.across),
        variant.kept_rank,
        variant.reduced_rank,
        variant.depth_axis,
        f"Edges::{variant.tile.edges}",
    )
    kernel = _instance(
        "Reduce",
        "RowTeam" if variant.shuffles else "ColumnTeam",
        walk,
        "ChunkTable" if table else "SingleChunk",
        _instance("Sink", *map(_output, request.outputs)),
    )
    blocks = least_blocks(variant, program.sizes)
    bounds = f"{THREADS}, {blocks}" if blocks else THREADS
    includes = "".join(f'#include "{header}"\n' for header in ["reduce.cuh", *sorted(headers)])
    return (
        f"{includes}using namespace mgreduce;\n"
        f"using DataFold = {data_fold};\n"
        f"static_assert(sizeof(DataFold::StateType) == {request.state.itemsize});\n"
        f"using Kernel = {kernel};\n"
        f'extern "C" __global__ void __launch_bounds__({bounds})\n'
        f"{KERNEL_NAME}(const __grid_constant__ Kernel kernel) {{ kernel.run(); }}\n"
    )


def _instance(template: str, *arguments: object) -> str:
    return f"{template}<{', '.join(map(str, arguments))}>"


def _operands(program: Program, variant: Variant) -> list[str]:
    if program.stored is None:
        return ["Operand<DataFold::StateType, DataFold::StateType, Access::strided, 8, 0>"]
    tile = variant.tile
    return [
        _instance(
            "Operand",
            cuda_type(stored),
            cuda_type(declared),
            f"Access::{access}",
            alignment,
            int(not stored.isnative),
        )
        for stored, declared, access, alignment in zip(
            program.stored, program.request.operands, tile.accesses, tile.alignments, strict=True
        )
    ]


def _filter(test: Filter) -> str:
    if test.test == "not_nan":
        return _instance("NotNan", test.operand)
    return _instance("Flagged", test.operand, test.test)


def _term(term: Term) -> str:
    filters = map(_filter, term.filters)
    further = [-1 if operand is None else operand for operand in (term.centre, term.weight)]
    cast = cuda_type(term.dtype)
    return _instance("Term", term.accumulator.cuda_type, term.source, cast, *further, *filters)


def _output(output: Output) -> str:
    return _instance("Output", output.formula.cuda_type, cuda_type(output.dtype), *output.terms)
