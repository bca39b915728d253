"""What a worker holds for one call: the results that later stages read."""

from mgreduce._backends import moving
from mgreduce._core.request import Array
from mgreduce._execute.direct.messages import Box, HeldChunk, Key, Operand


class Held:
    """A call's arrays on one worker. Nothing else refers to them, so they go when it ends."""

    def __init__(self) -> None:
        self.made: dict[Key, Array] = {}  # here, or by a peer
        self.operands: dict[Box, Array] = {}

    def operand(self, operand: Operand, on_gpu: bool) -> Array:
        """The chunk of an earlier result, on the GPU or on the host."""
        if (array := self.operands.get(operand.box)) is None:
            array = self._assembled(operand)
        self.operands[operand.box] = moving.to_gpu(array) if on_gpu else moving.to_host(array)
        return self.operands[operand.box]

    def clear(self) -> None:
        """Frees the arrays now, even if a traceback still refers to this object."""
        self.made, self.operands = {}, {}

    def _assembled(self, operand: Operand) -> Array:
        parts = []
        for chunk in operand.chunks:
            inside, outside = [], []
            for low, length, at, held in zip(
                operand.start, operand.extent, chunk.start, chunk.shape, strict=True
            ):
                start, stop = max(low, at), min(low + length, at + held)
                inside.append(slice(start - at, stop - at))
                outside.append(slice(start - low, stop - low))
            parts.append((self._whole(chunk)[(*inside, ...)], (*outside, ...)))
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


def _empty_for(parts: list[Array], shape: tuple[int, ...]) -> Array:
    return moving.empty(shape, parts[0].dtype, any(map(moving.is_on_gpu, parts)))
