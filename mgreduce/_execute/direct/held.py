"""What a worker holds for one call: halos, carries, and the results that later stages read."""

from operator import add, sub

from distributed import Worker

from mgreduce._backends import dispatch, moving
from mgreduce._compat.arrays import is_masked
from mgreduce._compat.workers import unspilled
from mgreduce._core.request import Array, Shape, box_at
from mgreduce._execute.direct.messages import (
    BoxKey,
    Cutting,
    Dropping,
    HeldChunk,
    HeldKey,
    Merging,
    OperandBox,
)
from mgreduce._execute.folds import cut_out
from mgreduce._plan.place import Obstacle


class Held:
    """A call's arrays on one worker. Nothing else refers to them, so they go when it ends."""

    def __init__(self) -> None:
        self.made: dict[HeldKey, Array] = {}  # by this worker, or by a peer
        self.operands: dict[BoxKey, Array] = {}

    def operand(self, operand: OperandBox, on_gpu: bool) -> Array:
        """Returns an operand's values, put together from held chunks, on the GPU or on the host."""
        if (array := self.operands.get(operand.box)) is None:
            array = self._assembled(operand)
        array = moving.to_gpu(array) if on_gpu else moving.to_host(array)
        if operand.is_kept:
            self.operands[operand.box] = array
        return array

    def carry_out(self, action: Cutting | Merging | Dropping, worker: Worker) -> None:
        made = self.made
        if isinstance(action, Dropping):
            for key in action.keys:
                del made[key]
        elif isinstance(action, Merging):
            made[action.key] = dispatch.merge(action.request, [made[key] for key in action.needs])
        else:
            source, is_held, *box, [key] = action
            [chunk] = [made[source]] if is_held else unspilled(worker, [source])
            if chunk is None:
                raise Obstacle(f"a chunk has left the memory of {worker.address}")
            made[key] = halo = cut_out(chunk, *box)
            if is_masked(halo) or halo.dtype.kind not in "biufc":
                raise Obstacle("a neighbouring chunk is masked, or doesn't hold numbers")

    def clear(self) -> None:
        """Frees the arrays now, even if a traceback still refers to this object."""
        self.made, self.operands = {}, {}

    def _assembled(self, operand: OperandBox) -> Array:
        parts = []
        for chunk in operand.chunks:
            start, shape = overlap(operand, chunk)
            inside = box_at([*map(sub, start, chunk.start)], shape)
            outside = box_at([*map(sub, start, operand.start)], shape)
            parts.append((self._whole(chunk)[inside], outside))
        array = parts[0][0]
        if len(parts) > 1:
            array = _empty_for([part for part, _ in parts], operand.extent)
            for part, place in parts:
                moving.assign(array[place], part)
        return array.reshape(operand.box[2])

    def _whole(self, chunk: HeldChunk) -> Array:
        if len(chunk.shares) == 1:
            return self.made[chunk.shares[0]]
        slot, output, _ = chunk.shares[0]
        if (whole := self.made.get(key := (slot, output, -1))) is None:
            shares = [self.made[share] for share in chunk.shares]
            whole, at = _empty_for(shares, chunk.shape), 0
            for share in shares:
                moving.assign(whole.reshape(-1)[at : at + share.size], share)
                at += share.size
            self.made[key] = whole
        return whole


def overlap(operand: OperandBox, chunk: HeldChunk) -> tuple[Shape, Shape]:
    """The start and the shape of the box in which an operand and a held chunk overlap."""
    start = tuple(map(max, operand.start, chunk.start))
    stop = map(min, map(add, operand.start, operand.extent), map(add, chunk.start, chunk.shape))
    return start, tuple(map(sub, stop, start))


def _empty_for(parts: list[Array], shape: tuple[int, ...]) -> Array:
    return moving.empty(shape, parts[0].dtype, any(map(moving.is_on_gpu, parts)))
