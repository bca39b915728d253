"""Opens a channel at both ends, over a connection that Dask makes to a worker's own port."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from distributed.comm import Comm, CommClosedError
from distributed.core import ConnectionPool

from mgreduce._compat.comms import can_take_socket
from mgreduce._execute.direct.channel import Channel, LoopChannel, SocketChannel
from mgreduce._plan.portions import carries_gpu_arrays

OPEN = "mgreduce_open"


def start_opening(owner: Any, address: str, identity: str | None) -> Future[Channel]:
    """Starts to open a channel from a client, which gives the worker's `identity`, or a peer."""
    opening = _opened(owner.rpc, address, identity)
    try:
        return asyncio.run_coroutine_threadsafe(opening, owner.loop.asyncio_loop)
    except RuntimeError as error:
        opening.close()
        raise CommClosedError("the event loop has stopped") from error


async def _opened(pool: ConnectionPool, address: str, identity: str | None) -> Channel:
    try:
        comm = await pool.connect(address)
    except RuntimeError as error:  # the pool is closed
        raise CommClosedError(str(error)) from error
    give_back = partial(pool.reuse, address, comm)
    try:
        await comm.write({"op": OPEN, "identity": identity, "takes_socket": can_take_socket(comm)})
        answer = await comm.read()
        # Through a tunnel, the same address may be quite another server.
        if not (isinstance(answer, dict) and "takes_socket" in answer):
            raise ConnectionRefusedError(f"{address} is not the worker that was meant")
        has_gpu = answer["has_gpu"] and carries_gpu_arrays(address)
        return _channel(comm, give_back, answer["takes_socket"], has_gpu)
    except BaseException:
        comm.abort()
        give_back()
        raise


async def accepted(
    comm: Comm, takes_socket: bool, has_gpu: bool, on_closed: Callable[[], Any]
) -> Channel:
    """Opens the worker's end of a channel. `takes_socket` says whether the other end can do so."""
    takes_socket = takes_socket and can_take_socket(comm)
    await comm.write({"takes_socket": takes_socket, "has_gpu": has_gpu})
    # The event loop hasn't run since, so Tornado has read nothing of what follows.
    return _channel(comm, on_closed, takes_socket, carries_gpu_arrays(comm.local_address))


def _channel(comm: Comm, on_closed: Callable[[], Any], takes_socket: bool, to_gpu: bool) -> Channel:
    return SocketChannel(comm, on_closed) if takes_socket else LoopChannel(comm, on_closed, to_gpu)
