"""Calls a compiled fold on host arrays, without the GIL."""

import struct
from collections.abc import Callable, Sequence
from operator import add, mul
from typing import NamedTuple

import numpy as np

from mgreduce._backends.compiled.libraries import LEAST_TO_LOAD, LIBRARIES, mode
from mgreduce._backends.compiled.plan import plan_walk
from mgreduce._backends.compiled.source import ENTRY_NAME, Program, program_of
from mgreduce._backends.cuda.layout import View
from mgreduce._core.dtypes import native
from mgreduce._core.request import Piece, Request, Shape

# Planning a new layout takes 60 µs, in which the twins fold about this many elements.
_LEAST_ELEMENTS = 1 << 14


class Kernel(NamedTuple):
    """Its methods take pieces that have been read. They give false where the twins must serve."""

    program: Program
    function: Callable[[bytes], None]

    def write(self, request: Request, piece: Piece, results: Sequence[np.ndarray]) -> bool:
        """Finishes whole slices. The results all lie alike."""
        strides = [stride // results[0].itemsize for stride in results[0].strides]
        return self._run(request, piece, strides, [*map(_address, results), False])

    def add(self, request: Request, piece: Piece, partial: np.ndarray) -> bool:
        strides = [stride // request.state.itemsize for stride in partial.strides[:-1]]
        if request.labels:
            sink = [_address(partial), strides[request.group_axis]]
        else:
            sink = [*[_address(partial)] * len(request.outputs), True]
        return self._run(request, piece, strides, sink)

    def _run(self, request: Request, piece: Piece, output: list[int], sink: list[int]) -> bool:
        arrays, origin = piece
        locations, shape = request.locate([array.dtype for array in arrays]), arrays[0].shape
        stored = tuple([location.dtype for location in locations])
        if 0 in shape or tuple(map(native, stored)) != request.operands:
            return False
        pairs = zip(request.output_axes, output, strict=True)
        places = {axis: stride for axis, stride in pairs if isinstance(axis, int)}
        placing = tuple([places.get(axis, 0) for axis in range(len(shape))])
        strides = [_broadcast_strides(arrays[location.array], shape) for location in locations]
        view = View(shape, (*strides, request.index_strides or (0,) * len(shape), placing), ())
        plan = plan_walk(view, request.axes, stored, self.program.room)
        starts = [_address(arrays[array]) + offset for array, offset, _ in locations]
        starts += request.first_index(origin), sum(map(mul, origin, placing))
        words = plan.address, *map(add, starts, plan.shifts), *sink
        self.function(struct.pack(f"={len(words)}q", *words) + self.program.parameters)
        return True


def kernel_for(request: Request, elements: int) -> Kernel | None:
    """For a job of so many elements, if one is at hand or worth the wait."""
    if elements < _LEAST_ELEMENTS and mode() != "always":
        return None
    program = program_of(request)
    library = program and LIBRARIES.get(program.source, elements)
    return Kernel(program, getattr(library, ENTRY_NAME)) if program and library else None


def expect(request: Request, elements: int) -> None:
    """Before each part of a job of so many elements, so that all its parts take the same path."""
    if elements >= LEAST_TO_LOAD and (program := program_of(request)):
        LIBRARIES.get(program.source, elements, counts=False)


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


def _broadcast_strides(array: np.ndarray, shape: Shape) -> Shape:
    axes = zip(array.shape, array.strides, shape, strict=True)
    return tuple([stride if own == length else 0 for own, stride, length in axes])
