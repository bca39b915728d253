"""Takes the socket of one of Dask's TCP or TLS connections out of Tornado's event loop.

The connection stays Dask's, so a client or a worker that closes still shuts the socket down.
"""

import socket
from typing import Any

import numpy as np
from distributed.comm import Comm, CommClosedError
from distributed.comm.tcp import TCP, TLS
from tornado.iostream import IOStream, SSLIOStream

from mgreduce._core.request import Array


def can_take_socket(comm: Comm) -> bool:
    """Whether `comm` is a TCP or TLS connection, made of the objects that `take_socket` knows."""
    stream: Any = getattr(comm, "stream", None)
    return (
        (type(comm), type(stream)) in [(TCP, IOStream), (TLS, SSLIOStream)]
        and isinstance(getattr(stream, "socket", None), socket.socket)
        and getattr(stream, "_read_buffer_size", None) == 0
        and hasattr(stream, "_state")
        and hasattr(getattr(stream, "io_loop", None), "remove_handler")
    )


def take_socket(comm: Any) -> socket.socket:
    """Returns the non-blocking socket. Call this on the event loop, between two messages."""
    if not can_take_socket(comm) or comm.stream.reading() or comm.stream.writing():
        raise CommClosedError(f"The connection to {comm.peer_address} is closed, or still in use")
    stream = comm.stream
    if stream._state is not None:
        stream.io_loop.remove_handler(stream.fileno())
        stream._state = None  # or closing would remove whatever has that number by then
    return stream.socket


async def over_ucx(comm: Any, direction: str, array: Array) -> None:
    """Sends or receives through the endpoint, so that an array lands in memory from CuPy's pool.

    Dask would allocate and free each array with CUDA itself, which takes longer than the transfer.
    """
    try:
        await getattr(comm.ep, direction)(array.reshape(-1).view(np.uint8))
    except Exception as error:
        raise CommClosedError(f"UCX could not {direction} an array: {error!r}") from error
