"""Selects quantiles by label or with weights on a GPU, a few whole slices at a time."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from mgreduce._accumulators.order import in_order_of_outputs
from mgreduce._backends import cpu, selection, sorting
from mgreduce._backends.cuda import backend
from mgreduce._backends.cuda.backend import Placed, Span
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.unread import Box, box_shape

# Sorting takes several 8-byte copies of each element, which for this many is about 1 GiB.
_STRIP_ELEMENTS = 1 << 24


class Sorter(NamedTuple):
    """Selects from pieces that together hold whole slices. It keeps no array alive."""

    gpu: Gpu
    request: Request
    pieces: Sequence[Placed]
    shape: Shape

    def moved(self, relocation: Relocation) -> "Sorter":
        return self._replace(pieces=relocation.of_pieces(self.pieces))

    def results(self) -> list[Array]:
        request = self.request
        outputs = selection.outputs_of_nothing(request, self.shape)
        pieces = [Piece(tuple(map(Span._make, spans)), at) for spans, at in self.pieces]
        for place in cpu.by_place(request, [p for p in pieces if 0 not in p.arrays[0].shape]):
            for box in selection.boxes_of(request, place, _STRIP_ELEMENTS):
                selection.write(self._from_box, request, *outputs, (place, box))
        return in_order_of_outputs(request, *map(self.gpu.upload, outputs))

    def _from_box(self, request: Request, place: Sequence[Piece], box: Box) -> sorting.Selected:
        mapping = sorting.as_map(request)

        def mapped(piece: Piece) -> list[Array]:
            spans = [
                span.within(selection.whole_slices(request, piece, box)) for span in piece.arrays
            ]
            outputs = backend.new_targets(self.gpu, mapping, spans[0].shape)
            backend.add_to(self.gpu, mapping, [(spans, (0,) * request.ndim)], outputs)
            return outputs

        select = partial(sorting.select, request, prod(box_shape(box)))
        return self.gpu.with_library(select, map(mapped, place))
