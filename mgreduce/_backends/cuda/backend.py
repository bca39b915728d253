"""Folds, maps, merges and finalizes arrays that are on a GPU.

A partial is a C-ordered uint64 array whose last axis holds the words of one state.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache, lru_cache
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends.cuda import sizing
from mgreduce._backends.cuda.launch import KernelSink, Launch, Writes, prepare, single_launch
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.source import Program
from mgreduce._backends.layout import RawLayout, broadcast_strides, memory_order
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.unfolding import unfolded, unfoldings
from mgreduce._core.unread import Box, box_shape

Kind = tuple[int, Shape, Shape, np.dtype]  # address modulo 16, shape, strides and dtype
# A *probe* reduces the first few values of each slice, to rule out the warning for an empty one.
# Waiting for a whole launch leaves an H100 idle for 45 µs, and a probe costs it at most a tenth.
_PROBE_LENGTH, _PROBE_FROM_LENGTH = 8, 256
# A stencil's *seam* is a thin piece where a view wraps around or enters another chunk. It gets its
# own launch if the largest piece exceeds the first size, and is `_THINNER` times as thick.
_SEAMS_APART_FROM, _THINNER = 1 << 17, 8
# With so few views, a separate launch for the seams between rows costs Python more than it saves.
_FEW_VIEWS = 3


class Span(NamedTuple):
    """An array on the GPU, without its owner."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype

    def within(self, box: Box) -> "Span":
        """The part in a box. An axis of length 1 is broadcast, and so stays whole."""
        cuts = [cut if n > 1 else slice(0, 1) for cut, n in zip(box, self.shape, strict=True)]
        offset = sum(cut.start * stride for cut, stride in zip(cuts, self.strides, strict=True))
        return self._replace(address=self.address + offset, shape=box_shape(tuple(cuts)))


# A piece on the GPU: what each array's Span holds, and the origin. There may be thousands, and
# plain tuples take a fifth of the time to make.
Placed = tuple[Sequence[tuple[int, Shape, Shape, np.dtype]], Shape]

_Rows = list[tuple[RawLayout, Shape]]  # a table of chunks: the layout and origin of each


class _Reading(NamedTuple):
    """How a kernel reads the operands of one kind of piece."""

    stored: tuple[np.dtype, ...]
    starts: tuple[tuple[int, int], ...]  # an array's number, and bytes from its address
    shape: Shape
    strides: tuple[Shape, ...]
    phases: Shape


class _EagerLaunch(NamedTuple):
    launch: Launch | None  # None when no element feeds an output
    starts: tuple[tuple[int, int], ...]
    dense_shape: Shape
    transposition: Shape | None
    index_and_place: Shape = (0, 0)
    probe: "_EagerLaunch | None" = None


def reduce_whole(gpu: Gpu, request: Request, arrays: Sequence[Array]) -> list[Array]:
    """The outputs for whole arrays. This is the path of an eager call.

    It waits for the GPU only if the request has alarms, each of which is then a flag on the host.
    Outputs that the request stacks may come as one array, whose first axis numbers them.
    """
    addresses, kinds = addresses_and_kinds(gpu, arrays)
    is_stencil = len(arrays) > 1 and are_shifted(addresses, kinds)
    call = _prepare_eager(gpu, request, is_stencil, *kinds)
    if not request.alarms:
        return _queue(gpu, request, call, addresses)
    if not call.probe:
        results = _queue(gpu, request, call, addresses)
        gpu.synchronize()
        return results
    # The host waits only for the probe, while the GPU goes on with the whole launch.
    probed, wait = _queue(gpu, request, call.probe, addresses), gpu.mark()
    results = _queue(gpu, request, call, addresses)
    wait()
    if any(probed[alarm.output] for alarm in request.alarms):
        gpu.synchronize()
    return results


def addresses_and_kinds(gpu: Gpu, arrays: Sequence[Array]) -> tuple[list[int], list[Kind]]:
    # A plain loop, since on a small array Python is most of the call's time.
    addresses, kinds = [], []
    for array in arrays:
        addresses.append(address := gpu.address(array))
        kinds.append((address & 15, array.shape, array.strides, array.dtype))
    return addresses, kinds


def are_shifted(addresses: Sequence[int], kinds: Sequence[Kind]) -> bool:
    """Whether some array is the first one, shifted."""
    _, shape, _, dtype = first = kinds[0]
    reach = prod(shape) * dtype.itemsize
    pairs = zip(addresses, kinds, strict=True)
    return any(0 < abs(at - addresses[0]) < reach and kind[1:] == first[1:] for at, kind in pairs)


def _queue(gpu: Gpu, request: Request, call: _EagerLaunch, addresses: list[int]) -> list[Array]:
    launch, starts, shape, transposition, rest, _ = call
    if not launch:
        results = finalize(gpu, request, [gpu.zeros((*shape, request.state_words), np.uint64)])
        return [result.transpose(transposition) for result in results] if transposition else results
    origin = [addresses[number] + offset for number, offset in starts]
    if request.stacks_outputs and not transposition:
        # Joining separate arrays afterwards would take Python longer than many a kernel.
        stack = gpu.empty((len(request.outputs), *shape), request.outputs[0].dtype)
        start = gpu.address(stack)
        places = range(start, start + stack.nbytes, stack.nbytes // len(stack))
        launch.run(KernelSink(places, Writes.RESULTS), (*origin, *rest))
        return stack
    results, targets = [], []
    alarms = [alarm.output for alarm in request.alarms]
    for number, output in enumerate(request.outputs):
        if number in alarms:
            result, address = gpu.flag()
            targets.append(-address)
        else:
            result = gpu.empty(shape, output.dtype)
            targets.append(gpu.address(result))
            if transposition:
                result = result.transpose(transposition)
        results.append(result)
    launch.run(KernelSink(targets, Writes.RESULTS), (*origin, *rest))
    return results


@lru_cache(maxsize=4096)
def _prepare_eager(gpu: Gpu, request: Request, is_stencil: bool, *kinds: Kind) -> _EagerLaunch:
    if request.groups:
        return _prepare_groups(gpu, request, kinds)
    program, raw, starts, order = whole_layout(request, kinds)
    dense_shape = tuple(raw.shape[axis] for axis in order)
    outputs, probed = prod(dense_shape), _probed_kinds(request, kinds)
    return _EagerLaunch(
        single_launch(gpu, program._replace(is_stencil=is_stencil), raw, outputs)
        if outputs
        else None,
        starts,
        dense_shape,
        None if order == sorted(order) else tuple(map(order.index, request.kept_axes)),
        probe=_prepare_eager(gpu, request, False, *probed) if probed else None,
    )


def _probed_kinds(request: Request, kinds: Sequence[Kind]) -> list[Kind]:
    """The arrays cut to the first few values of each slice, or [] if a probe doesn't pay.

    If each slice has a value that counts among those, the host needn't wait for the whole launch.
    """
    shape, strides = list(kinds[0][1]), kinds[0][2]
    length = prod(shape[axis] for axis in request.axes)
    is_worthwhile = length >= _PROBE_FROM_LENGTH and prod(shape) > sizing.SMALL_ELEMENTS
    if not (is_worthwhile and {alarm.of_emptiness for alarm in request.alarms} == {True}):
        return []
    wanted = _PROBE_LENGTH
    for axis in memory_order(tuple(shape), strides):
        if axis in request.axes:
            shape[axis] = min(shape[axis], wanted)
            wanted //= shape[axis]
    return [
        (phase, tuple(map(min, n, shape)), strides, dtype) for phase, n, strides, dtype in kinds
    ]


def _prepare_groups(gpu: Gpu, request: Request, kinds: Sequence[Kind]) -> _EagerLaunch:
    """Prepares an eager call with groups, for arrays at any addresses with these alignments."""
    shape = request.output_shape(kinds[0][1])
    launches = _launches(gpu, request, [(kinds, (0,) * request.ndim)], shape)
    if not launches:
        return _EagerLaunch(None, (), shape, None)
    [(launch, origin)] = launches
    gpu.synchronize()  # a later run may be on another stream than the table's upload
    arrays = [array for array, _ in reading_of(request, *kinds).starts]
    starts = [(array, at - kinds[array][0]) for array, at in zip(arrays, origin, strict=False)]
    return _EagerLaunch(launch, tuple(starts), shape, None, origin[-2:])


def whole_layout(
    request: Request, kinds: Sequence[Kind]
) -> tuple[Program, RawLayout, tuple[tuple[int, int], ...], list[int]]:
    """Returns an eager call's program, layout, operands' starts and order of output axes."""
    stored, starts, shape, strides, phases = reading_of(request, *kinds)
    # Results lie in the input's memory order, as NumPy's do, so that writes coalesce.
    # A map's are in C order, and its kernel follows them.
    order = [axis for axis in memory_order(shape, strides[0]) if axis not in request.axes][::-1]
    if request.maps:
        order.sort()
    shared = _shared_strides(request, order, tuple(shape[axis] for axis in order))
    raw = RawLayout(shape, (*strides, *shared), phases)
    return Program(request, stored, is_whole=True), raw, starts, order


@lru_cache(maxsize=4096)
def reading_of(request: Request, *kinds: Kind) -> _Reading:
    shape = kinds[0][1]
    locations = request.locate([dtype for *_, dtype in kinds])
    strides, phases = [], []
    for array, offset, _ in locations:
        phase, array_shape, array_strides, _ = kinds[array]
        strides.append(broadcast_strides(array_shape, array_strides, shape))
        phases.append((phase + offset) & 15)
    return _Reading(
        tuple(location.dtype for location in locations),
        tuple((location.array, location.offset) for location in locations),
        shape,
        tuple(strides),
        tuple(phases),
    )


class Launches:
    """The launches that fold some pieces into an output of `shape`. They keep no array."""

    def __init__(self, gpu: Gpu, request: Request, pieces: Sequence[Placed], shape: Shape) -> None:
        self._gpu, self._request, self._shape = gpu, request, shape
        self._launches = _launches(gpu, request, pieces, shape)

    def moved(self, relocation: Relocation) -> "Launches":
        launches = copy(self)
        launches._launches = [launch.moved(at, relocation) for launch, at in self._launches]
        return launches

    def renumbered(self, request: Request) -> "Launches":
        launches = copy(self)
        launches._launches = [(launch.renumbered(request), at) for launch, at in self._launches]
        return launches

    def partial(self) -> Array:
        partial = self._gpu.zeros((*self._shape, self._request.state_words), np.uint64)
        sink = KernelSink([self._gpu.address(partial)], Writes.PARTIAL)
        for launch, origin in self._launches:
            launch.run(sink, origin)
            sink = sink._replace(writes=Writes.MERGED_PARTIAL)
        return partial

    def results(self) -> list[Array]:
        """The outputs, for pieces that hold whole slices between them."""
        gpu = self._gpu
        if len(self._launches) != 1 and not self._request.maps:
            return finalize(gpu, self._request, [self.partial()])
        results = [gpu.empty(self._shape, output.dtype) for output in self._request.outputs]
        for launch, origin in self._launches:
            launch.run(KernelSink([*map(gpu.address, results)], Writes.RESULTS), origin)
        return results


def new_targets(gpu: Gpu, request: Request, shape: Shape) -> list[Array]:
    """What `add_to` fills, a few pieces at a time: a map's outputs, or else one partial."""
    if request.maps:
        return [gpu.empty(shape, output.dtype) for output in request.outputs]
    return [gpu.zeros((*shape, request.state_words), np.uint64)]


def add_to(gpu: Gpu, request: Request, pieces: Sequence[Placed], targets: Sequence[Array]) -> None:
    """Folds pieces into the partial from `new_targets`, or writes their part of a map's outputs."""
    shape = targets[0].shape if request.maps else targets[0].shape[:-1]
    writes = Writes.RESULTS if request.maps else Writes.MERGED_PARTIAL
    if len(pieces) == 1 and not request.unfolds:
        launches = _lone_launches(gpu, request, pieces[0], shape)
    else:
        launches = _launches(gpu, request, pieces, shape)
    for launch, origin in launches:
        launch.run(KernelSink([*map(gpu.address, targets)], writes), origin)


def _lone_launches(
    gpu: Gpu, request: Request, piece: Placed, shape: Shape
) -> list[tuple[Launch, Shape]]:
    """Like `_launches` for one piece, but cached: a file has thousands of parts of a few kinds."""
    launches, starts, placing = _prepare_lone(gpu, request, shape, *_kinds(piece))
    return [(launch, _stream_starts(request, piece, starts, placing)) for launch in launches]


@lru_cache(maxsize=4096)
def _prepare_lone(
    gpu: Gpu, request: Request, shape: Shape, *kinds: Kind
) -> tuple[list[Launch], Sequence[tuple[int, int]], Shape]:
    launches = _launches(gpu, request, [(kinds, (0,) * request.ndim)], shape)
    placing = _shared_strides(request, _output_order(request), shape)[1]
    return [launch for launch, _ in launches], reading_of(request, *kinds).starts, placing


def merge_in_place(
    gpu: Gpu, request: Request, arrays: Sequence[Array], first_index: int, partial: Array
) -> None:
    """Folds whole arrays into a partial, with a cached launch and no wait."""
    if 0 in arrays[0].shape:
        return
    addresses, kinds = addresses_and_kinds(gpu, arrays)
    launch, starts = _prepare_in_place(gpu, request, *kinds)
    origin = [addresses[number] + offset for number, offset in starts]
    launch.run(KernelSink([gpu.address(partial)], Writes.MERGED_PARTIAL), (*origin, first_index, 0))


@lru_cache(maxsize=1024)
def _prepare_in_place(
    gpu: Gpu, request: Request, *kinds: Kind
) -> tuple[Launch, Sequence[tuple[int, int]]]:
    stored, starts, shape, strides, phases = reading_of(request, *kinds)
    kept = request.kept(shape)
    raw = RawLayout(shape, (*strides, *_shared_strides(request, request.kept_axes, kept)), phases)
    return single_launch(gpu, Program(request, stored, is_in_place=True), raw, prod(kept)), starts


def merge(gpu: Gpu, request: Request, partials: Sequence[Array]) -> Array:
    merged = gpu.empty(partials[0].shape, np.uint64)
    _refold(gpu, request, partials, KernelSink([gpu.address(merged)], Writes.PARTIAL))
    return merged


def finalize(gpu: Gpu, request: Request, partials: Sequence[Array]) -> list[Array]:
    results = [gpu.empty(partials[0].shape[:-1], output.dtype) for output in request.outputs]
    _refold(gpu, request, partials, KernelSink([*map(gpu.address, results)], Writes.RESULTS))
    return results


def _refold(gpu: Gpu, request: Request, partials: Sequence[Array], sink: KernelSink) -> None:
    if outputs := prod(partials[0].shape[:-1]):
        raw = RawLayout((1, outputs), ((0, request.state.itemsize), (0, 0), (0, 1)), (0,))
        chunks = [(raw, (gpu.address(partial), 0, 0)) for partial in partials]
        launch, origin = prepare(gpu, Program(request, None), chunks, outputs)
        launch.run(sink, origin)


def placed(gpu: Gpu, pieces: Sequence[Piece]) -> list[Placed]:
    return [
        ([(gpu.address(a), a.shape, a.strides, a.dtype) for a in arrays], origin)
        for arrays, origin in pieces
    ]


def _launches(
    gpu: Gpu, request: Request, pieces: Sequence[Placed], shape: Shape
) -> list[tuple[Launch, Shape]]:
    return [
        prepare(gpu, program, chunks, prod(shape))
        for program, chunks in tabulate(request, pieces, shape)
    ]


def tabulate(
    request: Request, pieces: Sequence[Placed], shape: Shape
) -> list[tuple[Program, _Rows]]:
    """Lists the pieces as (layout, origin), with a program for each launch that they take."""
    group_stride = prod(shape[request.group_axis + 1 :]) if request.labels else 0
    may_be_stencil = not (request.groups or request.selects)  # those need one launch for all
    if request.unfolds:
        request, pieces = unfolded(request), [*unfolded_pieces(request, pieces)]
    shared = _shared_strides(request, _output_order(request), shape)
    tables: dict[tuple[Program, int], _Rows] = defaultdict(list)
    is_stencil, largest = False, pieces[0] if pieces else None
    if largest and len(largest[0]) > 1 and may_be_stencil:
        largest = max(pieces, key=lambda piece: prod(piece[0][0][1]))
        is_stencil = are_shifted([span[0] for span in largest[0]], _kinds(largest))

    @cache
    def read_as(*kinds: Kind) -> tuple[RawLayout, Sequence[tuple[int, int]], _Rows]:
        stored, starts, piece_shape, strides, phases = reading_of(request, *kinds)
        seam = _kind_of_seam(piece_shape, largest[0]) if largest and is_stencil else 0
        program = Program(request, stored, group_stride, is_stencil=is_stencil and not seam)
        rows = [] if 0 in (*request.kept(piece_shape), *shape) else tables[program, seam]
        return RawLayout(piece_shape, (*strides, *shared), phases), starts, rows

    for piece in pieces:
        raw, starts, rows = read_as(*_kinds(piece))
        rows.append((raw, _stream_starts(request, piece, starts, shared[1])))
    return [(program, rows) for (program, _), rows in tables.items()]


def _kind_of_seam(shape: Shape, largest_piece: Sequence[Any]) -> int:
    """0 for a stencil's thick pieces, 2 for those that are thin along the rows, and 1 for others.

    A kernel that suits long rows takes as long for a row of one element, so each kind has its own.
    """
    largest = Span(*largest_piece[0])
    if prod(largest.shape) <= _SEAMS_APART_FROM:
        return 0
    is_thin = [n * _THINNER <= most for n, most in zip(shape, largest.shape, strict=True)]
    if is_thin[memory_order(largest.shape, largest.strides)[0]]:
        return 2
    return int(any(is_thin) and len(largest_piece) > _FEW_VIEWS)


def _kinds(piece: Placed) -> list[Kind]:
    return [(address & 15, shape, strides, dtype) for address, shape, strides, dtype in piece[0]]


def _stream_starts(
    request: Request, piece: Placed, starts: Sequence[tuple[int, int]], placing: Shape
) -> Shape:
    """Each operand's address, the first element's index, and its place in the output."""
    spans, origin = piece
    addresses = [spans[array][0] + offset for array, offset in starts]
    return (*addresses, request.first_index(origin), sum(map(mul, origin, placing)))


def unfolded_pieces(request: Request, pieces: Sequence[Placed]) -> Iterator[Placed]:
    for spans, origin in pieces:
        for unfolding in unfoldings(request, spans[0][1], origin):
            views = []
            for address, shape, strides, dtype in spans:
                offset, strides = unfolding.of(shape, strides)
                views.append((address + offset, unfolding.shape, strides, dtype))
            yield views, unfolding.origin


def _output_order(request: Request) -> list[int | None]:
    return [axis if isinstance(axis, int) else None for axis in request.output_axes]


def _shared_strides(
    request: Request, order: Sequence[int | None], shape: Shape
) -> tuple[Shape, Shape]:
    """Strides of the index, and of a dense output whose axes are the data's in `order`."""
    output = [0] * request.ndim
    for position, axis in enumerate(order):
        if axis is not None:
            output[axis] = prod(shape[position + 1 :])
    return request.index_strides or (0,) * request.ndim, tuple(output)
