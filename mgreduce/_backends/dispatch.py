"""Runs each step on the back end that holds its data, or on the one asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from math import prod
from operator import add
from typing import Any, Self

import numpy as np

from mgreduce._backends import cpu, cpu_scan, matrix_product, selection
from mgreduce._backends.compiled.kernel import expect, kernel_for
from mgreduce._backends.cuda import backend as cuda
from mgreduce._backends.cuda import decoder, runtime, splitting
from mgreduce._backends.cuda.relocation import Footprint, Relocation
from mgreduce._backends.cuda.scan import scan_whole, suits_kernel
from mgreduce._backends.cuda.selection import Selector, select_whole
from mgreduce._backends.moving import assign, empty_beside, to_gpu, to_host
from mgreduce._backends.one_slab import one_slab
from mgreduce._backends.scans import Stretch, as_map_and_scan
from mgreduce._backends.slabs import joined
from mgreduce._backends.threads import elements_in, for_eager_call
from mgreduce._core.request import Array, Consumer, Device, Piece, Request, Shape
from mgreduce._core.twins import has_no_state
from mgreduce._core.unread import Unread

_Processor = tuple[runtime.Gpu | None, bool]  # a GPU, and whether the data has yet to travel there


def check_device(device: Any) -> None:
    if device not in ("auto", "gpu", "cpu"):
        raise ValueError(f"device must be 'auto', 'gpu' or 'cpu', not {device!r}")


def reduce_whole(request: Request, arrays: Sequence[Array], device: Device) -> list[Array]:
    """The outputs for arrays that broadcast to the first one's shape."""
    first = arrays[0]
    if request.scan:
        whole, threads = Piece(tuple(arrays), (0,) * first.ndim), for_eager_call(first.size)
        return PreparedScan(request, [whole], first.shape, device, threads).results()
    if device != "gpu" and set(map(type, arrays)) == {np.ndarray}:
        planned = one_slab(request, first)
        if planned and not kernel_for(request, first.size):
            return planned.reduce(arrays)
    selects = request.selects
    may_split = not selects and splitting.subkernels_of(request)
    if device == "cpu" or not runtime.is_device_array(first) or may_split:
        whole = Piece(tuple(arrays), (0,) * first.ndim)
        shape, threads = request.output_shape(first.shape), for_eager_call(first.size)
        return prepare(request, [whole], shape, device, threads).results()
    gpu = runtime.gpu_of(first)
    with gpu.current():
        if len(arrays) > 1:
            arrays = [to_gpu(array, gpu) for array in arrays]
        return (select_whole if selects else cuda.reduce_whole)(gpu, request, arrays)


def prepare(
    request: Request, pieces: Sequence[Piece], shape: Shape, device: Device, threads: int = 1
) -> "PreparedFold | PreparedSelection | PreparedScan":
    if request.scan:
        return PreparedScan(request, pieces, shape, device, threads)
    kind = PreparedSelection if request.selects else PreparedFold
    return kind(request, pieces, shape, device, threads)


class _Relaunchable:
    """Work on pieces that are shared out among processors, with the launches for those on GPUs."""

    def __init__(self, given: Sequence[Piece], shares: dict[_Processor, list[Piece]]) -> None:
        self._pieces = shares
        self._launches: dict[runtime.Gpu, Any] = {}
        # A launch knows only addresses, so one that reads a copy must keep it.
        originals = {id(array) for piece in given for array in piece.arrays}
        used = (array for share in shares.values() for piece in share for array in piece.arrays)
        self._has_copies = not originals.issuperset(map(id, used))

    def let_go(self) -> bool:
        """Drops the arrays and returns True if their addresses will do. The caller keeps them."""
        if self._has_copies or len(self._launches) < len(self._pieces):
            return False
        self._pieces = {processor: [] for processor in self._pieces}
        return True

    def moved(self, old: Sequence[Footprint], new: Sequence[Footprint]) -> Self | None:
        """A copy that reads each new array wherever this one reads the old, after `let_go`.

        None if they differ in layout or alignment. The caller must then prepare again.
        """
        if any(self._pieces.values()) or not (relocation := Relocation.between(old, new)):
            return None
        prepared = copy(self)
        prepared._launches = {}
        for gpu, launches in self._launches.items():
            with gpu.current():
                prepared._launches[gpu] = launches.moved(relocation)
        return prepared

    def renumbered(self, request: Request) -> Self | None:
        """A copy for a request that differs only in its numbers, or None to prepare it again."""
        return None


class PreparedFold(_Relaunchable):
    """Prepares a fold or a map once for some pieces, and reads their values anew on every run."""

    def __init__(
        self,
        request: Request,
        pieces: Sequence[Piece],
        shape: Shape,
        device: Device,
        threads: int = 1,
    ) -> None:
        super().__init__(pieces, _by_processor(pieces, device))
        self._request, self.shape, self._device, self._threads = request, shape, device, threads
        if request.maps and len(self._pieces) > 1:
            return  # A map's outputs lie on one processor, which gets a piece at a time.
        for (gpu, staged), share in self._pieces.items():
            if gpu and not staged:
                placed = cuda.placed(gpu, share)
                is_split = splitting.subkernels_for(request, placed)
                kind = splitting.SplitLaunches if is_split else cuda.Launches
                with gpu.current():
                    self._launches[gpu] = kind(gpu, request, placed, shape)

    def renumbered(self, request: Request) -> Self:
        prepared = copy(self)
        prepared._request = request
        prepared._launches = {gpu: old.renumbered(request) for gpu, old in self._launches.items()}
        return prepared

    def expect(self, elements: int) -> None:
        """Says how large the job is that this is a part of, which may repay compiling."""
        if (None, False) in self._pieces and not matrix_product.factors_of(self._request):
            expect(self._request, elements)

    def partial(self, met: np.ndarray | None = None) -> Array:
        """Folds the pieces. If the CPU does all the work, it marks in `met` the labels seen."""
        return merge(self._request, self._partials(met if len(self._pieces) == 1 else None))

    def results(self) -> list[Array]:
        """The outputs, for pieces that hold whole slices between them."""
        request, shape = self._request, self.shape
        [((gpu, staged), pieces), *others] = self._pieces.items()
        if not request.maps and (others or staged):
            return finalize(request, self._partials())
        if others:
            scattered = [piece for share in self._pieces.values() for piece in share]
            return _mapped_piece_by_piece(request, scattered, shape, self._device)
        if gpu is None and request.maps:
            return cpu.mapped(request, pieces, shape, self._threads)
        if gpu is None:
            return cpu.reduce(request, joined(request, pieces), shape, self._threads)
        with gpu.current():
            if staged:
                return decoder.fold(gpu, [Consumer(request, shape, (0,) * request.ndim)], pieces)
            return self._launches[gpu].results()

    def _partials(self, met: np.ndarray | None = None) -> list[Array]:
        request, shape, partials = self._request, self.shape, []
        for (gpu, staged), pieces in self._pieces.items():
            if gpu is None:
                pieces = list(joined(request, pieces))
                partials.append(cpu.fold(request, pieces, shape, self._threads, met))
                continue
            with gpu.current():
                if staged:
                    alone = Consumer(request, shape, (0,) * request.ndim)
                    partials += _staged(gpu, [alone], pieces)
                else:
                    partials.append(self._launches[gpu].partial())
        return partials


def _mapped_piece_by_piece(
    request: Request, pieces: Iterable[Piece], shape: Shape, device: Device
) -> list[Array]:
    """A map's outputs, which lie where the first piece's values are computed."""
    outputs: list[Array] = []
    for piece in pieces:
        alone = piece._replace(origin=(0,) * request.ndim)
        computed = PreparedFold(request, [alone], piece.arrays[0].shape, device).results()
        if computed[0].shape == shape:
            return computed
        outputs = outputs or [empty_beside(values, shape) for values in computed]
        for output, values in zip(outputs, computed, strict=True):
            assign(output[piece.box], values)
    return outputs


def _staged(
    gpu: runtime.Gpu, consumers: Sequence[Consumer], pieces: Sequence[Piece]
) -> list[Array]:
    partials = decoder.fold(gpu, consumers, pieces)
    return [gpu.download(total) if prod(total.shape[:-1]) == 1 else total for total in partials]


def fold_together(
    consumers: Sequence[Consumer], pieces: Sequence[Piece], device: Device, elements: int
) -> list[Array]:
    """Returns a partial for each consumer from one read. The whole job has so many `elements`."""
    if device == "gpu":
        return _staged(runtime.current_gpu(), consumers, pieces)
    for consumer in consumers:
        expect(consumer.request, elements)
    return cpu.fold_together(consumers, pieces)


class PreparedSelection(_Relaunchable):
    """Like a `PreparedFold`, for quantiles. They have no partials."""

    def __init__(
        self, request: Request, pieces: Sequence[Piece], shape: Shape, device: Device, threads: int
    ) -> None:
        self._request, self.shape, self._threads = request, shape, threads
        on_gpu = [piece.arrays[0] for piece in pieces if runtime.is_device_array(piece.arrays[0])]
        if on_gpu and device != "cpu":
            gpu = runtime.gpu_of(on_gpu[0])
            share = [_on_gpu(piece, gpu) for piece in pieces]
            super().__init__(pieces, {(gpu, False): share})
            with gpu.current():
                self._launches[gpu] = Selector(gpu, request, cuda.placed(gpu, share), shape)
        else:
            super().__init__(pieces, _by_processor(pieces, device))

    partial = has_no_state

    def results(self) -> list[Array]:
        [((gpu, staged), pieces)] = self._pieces.items()
        if gpu is None:
            return selection.select(self._request, pieces, self.shape, self._threads)
        with gpu.current():
            return self._a_strip_at_a_time(gpu, pieces) if staged else self._launches[gpu].results()

    def _a_strip_at_a_time(self, gpu: runtime.Gpu, pieces: Sequence[Piece]) -> list[Array]:
        request = self._request
        outputs = [gpu.empty(o.formula.leading + self.shape, o.dtype) for o in request.outputs]
        for box, strip in selection.strips(request, decoder.decoded(gpu, pieces)):
            uploaded = [_on_gpu(piece, gpu) for piece in strip]
            shape = outputs[0][box].shape[len(request.outputs[0].formula.leading) :]
            selector = Selector(gpu, request, cuda.placed(gpu, uploaded), shape)
            for output, values in zip(outputs, selector.results(), strict=True):
                assign(output[box], values)
        return outputs


class PreparedScan:
    """Like a `PreparedFold`, for a scan. It has no partials.

    The pieces tile a box that may reach beyond the output along the axis, by the halos that its
    windows need. Unless there is only one, a map first gathers their values into a dense array.
    """

    def __init__(
        self, request: Request, pieces: Sequence[Piece], shape: Shape, device: Device, threads: int
    ) -> None:
        assert request.scan is not None
        self.shape, self._axis, self._threads = shape, request.scan.axis, threads
        self._request, self._arrays = request, pieces[0].arrays
        self._gather: PreparedFold | None = None
        self._is_on_host = device == "cpu" or not (
            device == "gpu" or runtime.is_device_array(self._arrays[0])
        )
        axis = self._axis
        self._lead = max(0, -min(piece.origin[axis] for piece in pieces))
        if len(pieces) == 1 and _can_scan_in_place(request, self._arrays, device):
            return
        end = self._lead + max(origin[axis] + arrays[0].shape[axis] for arrays, origin in pieces)
        shift = [self._lead * (number == axis) for number in range(request.ndim)]
        moved = [Piece(arrays, tuple(map(add, origin, shift))) for arrays, origin in pieces]
        (mapping, self._request), self._arrays = as_map_and_scan(request), ()
        box = (*shape[:axis], end, *shape[axis + 1 :])
        self._gather = PreparedFold(mapping, moved, box, device, threads)

    partial = has_no_state

    def expect(self, elements: int) -> None:
        if self._is_on_host:
            expect(self._request, elements)

    def let_go(self) -> bool:
        return bool(self._gather and self._gather.let_go())

    def moved(self, old: Sequence[Footprint], new: Sequence[Footprint]) -> Self | None:
        prepared = copy(self)
        prepared._gather = self._gather and self._gather.moved(old, new)
        return prepared if prepared._gather else None

    def renumbered(self, request: Request) -> Self | None:
        prepared, (mapping, prepared._request) = copy(self), as_map_and_scan(request)
        prepared._gather = self._gather and self._gather.renumbered(mapping)
        return prepared if prepared._gather else None

    def results(self, first: int = 0, carry: Array | None = None) -> list[Array]:
        """The outputs. They start at index `first` of the whole axis.

        For a cumulative scan, `carry` is the partial of `for_totals` over all that comes before.
        """
        arrays = self._gather.results() if self._gather else self._arrays
        stretch = Stretch(self._lead, self.shape[self._axis], first - self._lead)
        if not runtime.is_device_array(arrays[0]):
            carry = None if carry is None else to_host(carry)
            arrays = [*map(_off_gpu, arrays)]
            return cpu_scan.scan_whole(self._request, arrays, stretch, carry, self._threads)
        gpu = runtime.gpu_of(arrays[0])
        with gpu.current():
            carry = None if carry is None else to_gpu(carry, gpu)
            return scan_whole(gpu, self._request, [to_gpu(a, gpu) for a in arrays], stretch, carry)


def _can_scan_in_place(request: Request, arrays: Sequence[Any], device: Device) -> bool:
    """Whether a scan's kernel can read these arrays itself, and compute the expression too."""
    on_gpu = runtime.is_device_array(arrays[0])
    if device == ("cpu" if on_gpu else "gpu") or any(isinstance(a, Unread) for a in arrays):
        return False
    return not on_gpu or suits_kernel(request)


def _on_gpu(piece: Piece, gpu: runtime.Gpu) -> Piece:
    return Piece(tuple([to_gpu(array, gpu) for array in cpu.read(piece)]), piece.origin)


class PieceByPiece:
    """Like a `PreparedFold`, for pieces that have to be made. One exists at a time."""

    def __init__(
        self, request: Request, pieces: Sequence[Callable[[], Piece]], shape: Shape, device: Device
    ) -> None:
        self._request, self._pieces, self.shape, self._device = request, pieces, shape, device

    def let_go(self) -> bool:
        return False

    def moved(self, old: Sequence[Footprint], new: Sequence[Footprint]) -> None:
        return None

    def renumbered(self, request: Request) -> None:
        return None

    def partial(self, met: np.ndarray | None = None) -> Array:
        request = self._request
        total: list[Array] = []
        for make in self._pieces:
            added = PreparedFold(request, [make()], self.shape, self._device).partial()
            total = [merge(request, [*total, added])]
        return total[0]

    def results(self) -> list[Array]:
        if self._request.maps:
            made = (make() for make in self._pieces)
            return _mapped_piece_by_piece(self._request, made, self.shape, self._device)
        if self._request.selects:
            pieces = [make() for make in self._pieces]
            return prepare(self._request, pieces, self.shape, self._device).results()
        return finalize(self._request, [self.partial()])


Prepared = PreparedFold | PreparedSelection | PreparedScan | PieceByPiece


def fold_into(
    partial: Array | None, request: Request, pieces: Sequence[Piece], shape: Shape, device: Device
) -> Array:
    """Returns `partial` with the pieces added, on the pieces' GPU or else on the partial's.

    It changes `partial` itself only by a single launch, so a failure leaves that as it was.
    """
    first = pieces[0].arrays[0]
    is_on_gpu = runtime.is_device_array(first)
    if device == "cpu" or not (is_on_gpu or device == "gpu" or runtime.is_device_array(partial)):
        [pieces] = _by_processor(pieces, "cpu").values()
        threads = for_eager_call(elements_in(pieces))
        return cpu.fold(request, pieces, shape, threads, before=partial)
    lead = first if is_on_gpu else partial
    gpu = runtime.gpu_of(lead) if runtime.is_device_array(lead) else runtime.current_gpu()
    with gpu.current():
        if partial is None:
            [partial] = cuda.new_targets(gpu, request, shape)
        partial = to_gpu(partial, gpu)
        if not is_on_gpu or len(pieces) > 1 or splitting.subkernels_of(request):
            return merge(request, [partial, PreparedFold(request, pieces, shape, "gpu").partial()])
        arrays = [first, *[to_gpu(array, gpu) for array in pieces[0].arrays[1:]]]
        cuda.merge_in_place(gpu, request, arrays, request.first_index(pieces[0].origin), partial)
        return partial


def merge(request: Request, partials: Sequence[Array]) -> Array:
    if len(partials) == 1:
        return partials[0]
    gpu, partials = _together(partials)
    if gpu is None:
        return cpu.merge(request, partials)
    with gpu.current():
        return cuda.merge(gpu, request, partials)


def finalize(request: Request, partials: Sequence[Array]) -> list[Array]:
    gpu, partials = _together(partials)
    if gpu is None:
        return cpu.finalize(request, partials)
    with gpu.current():
        return cuda.finalize(gpu, request, partials)


def _by_processor(pieces: Sequence[Piece], device: Device) -> dict[_Processor, list[Piece]]:
    """Sorts pieces by where they will run, which their first array and `device` decide."""
    shares: dict[_Processor, list[Piece]] = defaultdict(list)
    for piece in pieces:
        arrays, origin = piece
        if device != "cpu" and runtime.is_device_array(arrays[0]):
            gpu = runtime.gpu_of(arrays[0])
            if len(arrays) > 1:
                piece = Piece(tuple([to_gpu(array, gpu) for array in arrays]), origin)
            shares[gpu, False].append(piece)
        else:
            processor = (runtime.current_gpu(), True) if device == "gpu" else (None, False)
            shares[processor].append(Piece(tuple(map(_off_gpu, arrays)), origin))
    return shares


def _off_gpu(array: Any) -> Any:
    return array if isinstance(array, Unread) else np.asarray(to_host(array))


def _together(partials: Sequence[Array]) -> tuple[runtime.Gpu | None, list[Array]]:
    gpu = next((runtime.gpu_of(p) for p in partials if runtime.is_device_array(p)), None)
    return gpu, [to_gpu(partial, gpu) if gpu else partial for partial in partials]
