"""What a worker holds for one call: partials for its peers, and results for later stages."""

from collections.abc import Iterable

from mgreduce._backends import moving
from mgreduce._core.request import Array
from mgreduce._execute.direct.messages import PARTIAL, HeldChunk, Key, Operand, Order, put_shares


class Held:
    """A call's arrays on one worker. Nothing else refers to them, so they go when it ends."""

    def __init__(self, address: str) -> None:
        self.address = address  # this worker's, as the client knows it
        self.made: dict[Key, Array] = {}
        self.fetched: dict[tuple[str, Key], Array] = {}  # by the peer that made it
        self._operands: dict[int, Array] = {}

    def lacking(self, orders: Iterable[Order]) -> dict[str, list[Key]]:
        """By peer, the results that must be fetched before these orders can be carried out."""
        wanted = {
            (worker, chunk.key): None
            for order in orders
            for operand in order.operands
            if operand.number not in self._operands
            for chunk in operand.chunks
            for worker in chunk.workers
            if worker != self.address and (worker, chunk.key) not in self.fetched
        }
        by_peer: dict[str, list[Key]] = {}
        for worker, key in wanted:
            by_peer.setdefault(worker, []).append(key)
        return by_peer

    def operand(self, operand: Operand, on_gpu: bool) -> Array:
        """The chunk of an earlier result, on the GPU or on the host."""
        if (array := self._operands.get(operand.number)) is None:
            array = self._assembled(operand) if operand.chunks else operand.values
        self._operands[operand.number] = moving.to_gpu(array) if on_gpu else moving.to_host(array)
        return self._operands[operand.number]

    def drop_partials(self) -> None:
        self.made = {key: array for key, array in self.made.items() if key[1] != PARTIAL}

    def clear(self) -> None:
        """Frees the arrays now, even if a traceback or a thread still refers to this object."""
        self.made, self.fetched, self._operands = {}, {}, {}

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
        return array.reshape(operand.shape)

    def _whole(self, chunk: HeldChunk) -> Array:
        shares = [
            self.made[chunk.key] if worker == self.address else self.fetched[worker, chunk.key]
            for worker in chunk.workers
        ]
        if len(shares) == 1:
            return shares[0]
        put_shares(whole := _empty_for(shares, chunk.shape), shares)
        return whole


def _empty_for(parts: list[Array], shape: tuple[int, ...]) -> Array:
    return moving.empty(shape, parts[0].dtype, any(map(moving.is_on_gpu, parts)))
