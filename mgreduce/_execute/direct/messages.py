"""What a client and a worker say to each other, and how arrays travel with it.

The client sends its orders. A worker that lacks their jobs asks for them first, and then replies,
in several parts if the results are large. Workers fetch from each other the shares of large
partials, and the results of earlier stages. So in a call that has a name they hold those, and take
further orders, until the client says "release" or hangs up.
"""

import asyncio
import pickle
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed.comm import Comm, CommClosedError
from distributed.protocol import to_serialize

from mgreduce._backends import moving
from mgreduce._core.request import Array, Shape
from mgreduce._plan.place import Finisher

REDUCE, SHARES = "mgreduce_reduce", "mgreduce_shares"
# Up to here a copy is quicker than Dask's serializer, which takes 0.3 ms there and back.
_MOST_INLINE_BYTES = 32 << 10

# Names an array that a worker holds for a call: a slot, and an output's number or PARTIAL.
Key = tuple[int, int]
PARTIAL = -1


class HeldChunk(NamedTuple):
    """An output chunk of an earlier stage. Several workers each hold a share of it, in turn."""

    key: Key
    start: Shape
    shape: Shape
    workers: Sequence[str]


class Operand(NamedTuple):
    """A chunk of an earlier stage's result, as a later one reads it."""

    number: int  # among the operands of the call
    shape: Shape
    values: np.ndarray | None  # if they come from the client
    # Otherwise its box in that stage's output, and the output chunks that reach into the box.
    start: Shape = ()
    extent: Shape = ()
    chunks: Sequence[HeldChunk] = ()


class Order(NamedTuple):
    token: str  # names the job
    finisher: Finisher | None  # None only looks for the chunks
    slot: int  # names the output chunk among the workers
    sent: Sequence[int] = ()  # the request's outputs that the client wants
    held: Sequence[int] = ()  # and those that later stages read on the workers
    peers: Sequence[str] = ()
    position: int = 0  # this worker's, among the peers
    level: int = 0  # of its stage. Orders come by level, and may read what lower ones made
    operands: Sequence[Operand] = ()


class Reply(NamedTuple):
    """With none of the last four fields set, the orders were carried out."""

    arrays: dict[int, list[Array]]  # by slot
    folded: Sequence[bytes] = ()  # for each order, its chunks' numbers
    more: bool = False  # whether another reply follows, for the next orders
    unknown: Sequence[str] = ()  # the tokens of jobs that the worker needs first
    obstacle: str = ""
    error: dict[str, Any] | None = None  # as Dask sends a task's
    stranger: bool = False  # whether it isn't the worker that was meant


def share_of(size: int, position: int, peers: int) -> slice:
    """The part of a flattened output chunk that one of its workers finishes."""
    return slice(size * position // peers, size * (position + 1) // peers)


def put_shares(place: Array, shares: Sequence[Array]) -> None:
    """Fills an output chunk, wherever it lies, from its workers' shares."""
    if len(shares) == 1:
        moving.assign(place, shares[0])
        return
    is_dense = place.flags.c_contiguous
    dense = place if is_dense else moving.empty_beside(place, place.shape)
    for position, share in enumerate(shares):
        moving.assign(dense.reshape(-1)[share_of(place.size, position, len(shares))], share)
    if not is_dense:
        moving.assign(place, dense)


async def ask(comm: Comm, operation: str, *arguments: Any) -> Reply:
    # As bytes, since Dask weighs every item of a message in Python.
    await comm.write({"op": operation, "request": pickle.dumps(arguments)})
    return await receive(comm)


async def send(comm: Comm, reply: Reply) -> None:
    """Its arrays are as `moving.for_sending` leaves them."""
    on_host, on_gpu = [], []

    def described(array: Array) -> tuple[Any, ...]:
        if moving.is_on_gpu(array):
            on_gpu.append(array)
        elif array.nbytes > _MOST_INLINE_BYTES:
            on_host.append(to_serialize(array))
            return ()
        return array.shape, array.dtype.str, None if moving.is_on_gpu(array) else array.tobytes()

    forms = {slot: [*map(described, arrays)] for slot, arrays in reply.arrays.items()}
    await comm.write([pickle.dumps((forms, *reply[1:])), *on_host], on_error="raise")
    for array in on_gpu:
        await _over_ucx(comm, "send", array)


async def receive(comm: Comm) -> Reply:
    if not isinstance(message := await comm.read(), list | tuple):
        # Dask's own answer, from a server that doesn't have our operation, or has blocked it.
        return Reply({}, stranger=True)
    (forms, *others), on_host, on_gpu = pickle.loads(message[0]), iter(message[1:]), []

    def made(form: tuple[Any, ...]) -> Array:
        if not form:
            return next(on_host)
        shape, dtype, content = form
        if content is not None:
            return np.ndarray(shape, dtype, bytearray(content))
        on_gpu.append(moving.empty(shape, np.dtype(dtype), on_gpu=True))
        return on_gpu[-1]

    arrays = {slot: [*map(made, listed)] for slot, listed in forms.items()}
    for array in on_gpu:
        # UCX knows no streams, and queued work may still use memory that the pool hands out.
        await _over_ucx(comm, "recv", moving.finished(array))
    return Reply(arrays, *others)


async def _over_ucx(comm: Any, direction: str, array: Array) -> None:
    """Through the connection's endpoint, so that the array lands in memory from CuPy's pool.

    Dask would allocate and free each array with CUDA itself, which takes longer than the transfer.
    """
    try:
        await getattr(comm.ep, direction)(array.reshape(-1).view(np.uint8))
    except Exception as error:
        comm.abort()
        raise CommClosedError(f"UCX could not {direction} an array: {error!r}") from error


async def all_or_none(coroutines: list[Coroutine[Any, Any, Any]]) -> list[Any]:
    """As `asyncio.gather`, but the first error stops the others."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:  # a failed one holds its error, whose traceback holds this frame
            tasks.pop().cancel()
