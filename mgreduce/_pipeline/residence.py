"""Finds out whether a Dask array's chunks exist already, and on which workers."""

from itertools import product
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import Alias, DataNode
from distributed import Client, Future

from mgreduce._backends.cuda import runtime
from mgreduce._pipeline.workers import can_ask

NOWHERE = ""


class Residence(NamedTuple):
    """Chunks that are futures."""

    client: Client
    futures: np.ndarray  # for each chunk
    holders: np.ndarray  # for each chunk, a worker's address, or NOWHERE
    on_gpu: bool


def existing_chunks(array: da.Array) -> list[Any] | None:
    """Each chunk's future or data, in C order. None if some chunk has yet to be computed."""
    layers = {name: layer for name, layer in array.dask.layers.items() if layer.is_materialized()}
    own, found = layers.get(array.name, {}), []
    for key in product([array.name], *map(range, array.numblocks)):
        if not isinstance(chunk := own.get(key), Future):
            chunk = _follow(layers, key)
            if not (isinstance(chunk, Future | np.ndarray) or runtime.is_device_array(chunk)):
                return None
        found.append(chunk)
    return found


def _follow(layers: dict[str, Any], key: Any) -> Any:
    """The value of a key, through the aliases that renaming and concatenating leave."""
    while isinstance(name := key[0] if isinstance(key, tuple) and key else key, str):
        value = layers.get(name, {}).get(key)
        key = value.target if isinstance(value, Alias) else value
    return key.value if isinstance(key, DataNode) else key


def locate(array: da.Array, chunks: list[Any]) -> Residence | None:
    """Where the chunks are at this moment, if they are all futures."""
    if not all(isinstance(chunk, Future) for chunk in chunks) or not can_ask(chunks[0].client):
        return None
    client = chunks[0].client
    if len(workers := client.nthreads()) == 1:
        holders = np.full(len(chunks), *workers)
    else:
        copies = client.sync(client.scheduler.who_has, keys=[chunk.key for chunk in chunks])
        choices = [sorted(copies.get(chunk.key, ())) or [NOWHERE] for chunk in chunks]
        # Replicas share the work out in contiguous runs.
        holders = np.array([own[i * len(own) // len(chunks)] for i, own in enumerate(choices)])
    # A client without a GPU declares NumPy chunks wherever they are, but futures know their type.
    declared = runtime.is_device_array(array._meta)
    on_gpu = declared or getattr(chunks[0].type, "__module__", "").startswith("cupy")
    futures = np.fromiter(chunks, object).reshape(array.numblocks)
    return Residence(client, futures, holders.reshape(array.numblocks), on_gpu)
