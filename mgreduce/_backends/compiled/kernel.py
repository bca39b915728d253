"""Calls a compiled fold on host arrays, without the GIL."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import add, mul
from typing import NamedTuple

import numpy as np

from mgreduce._backends.compiled.libraries import LEAST_TO_LOAD, LIBRARIES, mode
from mgreduce._backends.compiled.loops import LoopNest, loop_nest
from mgreduce._backends.compiled.source import ENTRY_NAME, CpuProgram, program_of
from mgreduce._backends.layout import RawLayout, broadcast_strides
from mgreduce._backends.templates import packed
from mgreduce._core.dtypes import native
from mgreduce._core.request import Piece, Request, Shape

# The twins sum this many floats in the 50 µs that a compiled call takes whatever its size.
_LEAST_ELEMENTS = 1 << 16
# The twins take 5 to 200 ns to scan an element, where they take 0.5 to 6 to fold one.
_SCAN_COST = 16
# A core's own cache, roughly. The states of a larger partial are prefetched.
_CACHE_BYTES = 1 << 20


class _PieceWalk(NamedTuple):
    """The struct of the same name in walk.h: one piece's loops, and where its streams start."""

    nest: LoopNest
    origin: Shape


class CpuKernel(NamedTuple):
    """A compiled fold. Its methods take pieces whose arrays are in memory."""

    program: CpuProgram
    function: Callable[[bytes, bytes], None]

    def writing(
        self, request: Request, place: Sequence[Piece], results: Sequence[np.ndarray]
    ) -> Callable[[], None] | None:
        """A function that writes the results for pieces that share outputs, or None if none can.

        All the `results` must have the same layout.
        """
        strides = [stride // results[0].itemsize for stride in results[0].strides]
        walks, refused = self._walks(request, place, strides)
        if refused or len(walks) != 1:
            return None
        return lambda: self._run(walks[0], [*map(address_of, results), False])

    def add(self, request: Request, pieces: Sequence[Piece], partial: np.ndarray) -> list[Piece]:
        """Folds pieces into `partial`, and returns any whose dtypes differ from the request's."""
        strides = [stride // request.state.itemsize for stride in partial.strides[:-1]]
        if request.labels:
            carries = np.zeros(partial.size * self.program.needs_carries, partial.dtype)
            sink = [address_of(partial), address_of(carries)]
            sink += strides[request.group_axis], partial.nbytes > _CACHE_BYTES
        else:
            sink = [*[address_of(partial)] * len(request.outputs), True]
        walks, refused = self._walks(request, pieces, strides)
        for walk in walks:
            self._run(walk, sink)
        return refused

    def _walks(
        self, request: Request, pieces: Sequence[Piece], output_strides: Sequence[int]
    ) -> tuple[list[list[_PieceWalk]], list[Piece]]:
        """Groups pieces whose lanes feed the same outputs. Also returns those of other dtypes."""
        along = dict(zip(request.output_axes, output_strides, strict=True))
        placing = tuple([along.get(axis, 0) for axis in range(request.ndim)])
        shared = request.index_strides or (0,) * request.ndim, placing
        walks: dict[Hashable, list[_PieceWalk]] = defaultdict(list)
        refused = []
        for piece in pieces:
            arrays, origin = piece
            locations, shape = request.locate([array.dtype for array in arrays]), arrays[0].shape
            stored = tuple([location.dtype for location in locations])
            if tuple(map(native, stored)) != request.operands:
                refused.append(piece)
            elif 0 not in shape:
                holders = [arrays[location.array] for location in locations]
                strides = [broadcast_strides(a.shape, a.strides, shape) for a in holders]
                raw = RawLayout(shape, (*strides, *shared), ())
                nest = loop_nest(raw, request.axes, stored, self.program.room)
                starts = [address_of(arrays[array]) + offset for array, offset, _ in locations]
                starts += request.first_index(origin), sum(map(mul, origin, placing))
                walk = _PieceWalk(nest, tuple(map(add, starts, nest.shifts)))
                walks[walk.origin[-1], nest.units].append(walk)
        return list(walks.values()), refused

    def _run(self, walk: Sequence[_PieceWalk], sink: Sequence[int]) -> None:
        words = [len(walk)] + [word for nest, at in walk for word in (nest.address, *at)]
        self.function(packed(sink) + self.program.parameters, packed(words))


def kernel_for(request: Request, elements: int) -> CpuKernel | None:
    """The kernel for a job of so many elements, if one is at hand or worth the wait."""
    if not is_large_enough(elements := as_folded_elements(request, elements)):
        return None
    program = program_of(request)
    library = program and LIBRARIES.get(program.source, elements)
    return CpuKernel(program, getattr(library, ENTRY_NAME)) if program and library else None


def as_folded_elements(request: Request, elements: int) -> int:
    """How many elements the twins would fold in the time that they take for this job."""
    return elements * _SCAN_COST if request.scan else elements


def is_large_enough(elements: int) -> bool:
    return elements >= _LEAST_ELEMENTS or mode() == "always"


def expect(request: Request, elements: int) -> None:
    """Loads or builds a large job's library before each part, so that all parts take one path."""
    elements = as_folded_elements(request, elements)
    if elements >= LEAST_TO_LOAD and (program := program_of(request)):
        LIBRARIES.get(program.source, elements, counts=False)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data
