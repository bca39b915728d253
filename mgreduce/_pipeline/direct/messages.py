"""What a client and a worker say to each other.

  client: the orders          worker: "unknown", if it lacks their jobs
client: those jobs          worker: "arrays" and "folded", or "obstacle", or "error"

Workers that share a large output chunk each fetch their share of the others' partials before they
reply. They hold their own until the client, having heard from all, says "release" or hangs up.
"""

import asyncio
import pickle
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed.protocol import to_serialize

from mgreduce._core.request import Array
from mgreduce._pipeline.direct.plan import Finisher

OPERATION = "mgreduce_reduce"
# Up to here a copy is quicker than Dask's serializer, which takes 0.3 ms there and back.
_MOST_INLINE_BYTES = 32 << 10

Message = dict[str, Any]


class Order(NamedTuple):
    token: str
    finisher: Finisher | None  # None only looks for the chunks
    outputs: Sequence[int]  # the request's that are wanted
    slot: int  # names the output chunk among the workers
    peers: Sequence[str]
    position: int  # this worker's, among the peers


def share_of(size: int, position: int, peers: int) -> slice:
    """Of a flattened output chunk."""
    return slice(size * position // peers, size * (position + 1) // peers)


def carries_gpu_arrays(address: str) -> bool:
    return address.startswith("ucx")


def opening(identity: str, call: str, orders: list[Order], takes_gpu: bool) -> Message:
    # As bytes, since Dask weighs every item of a message in Python.
    return {"op": OPERATION, "request": pickle.dumps((identity, call, orders, takes_gpu))}


def packed(arrays: Sequence[Array]) -> list[Any]:
    """Keep these in lists: an inproc:// connection doesn't look for arrays inside tuples."""
    return [
        (array.shape, array.dtype.str, array.tobytes())
        if array.nbytes <= _MOST_INLINE_BYTES
        else to_serialize(array)
        for array in arrays
    ]


def unpacked(items: Sequence[Any]) -> list[Array]:
    return [
        np.ndarray(item[0], item[1], bytearray(item[2])) if isinstance(item, tuple) else item
        for item in items
    ]


async def all_or_none(coroutines: list[Coroutine[Any, Any, Any]]) -> list[Any]:
    """As `asyncio.gather`, but the first error stops the others."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
