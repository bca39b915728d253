"""Says what to change when work won't fit in memory, or a task has run out of a GPU's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import isfinite
from typing import Any

from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from mgreduce._backends import moving
from mgreduce._compat import workers
from mgreduce._core.errors import TooManyGroupsError

_ALWAYS_FITS = 256 << 20


def require_room_for(groups: float, state_bytes: int, data: Any = None) -> None:
    """Raises unless the states fit where `data` lies or, without `data`, here or on a worker."""
    if not (needed := groups * state_bytes) > _ALWAYS_FITS:
        return
    if needed > (room := _room(needed, data)):
        raise TooManyGroupsError(
            f"{groups:,} groups or bins, over all slices, take {needed:,} bytes "
            f"({format_bytes(int(needed))}) at {state_bytes} each, and the memory holds "
            f"{format_bytes(int(room))}. Ask for fewer. Labels that are far apart can be numbered "
            "from 0 with np.unique(labels, return_inverse=True). Dask labels along one axis are "
            "best computed first: few groups are then held at a time."
        )


def require_room_to_sort(length: float, itemsize: int) -> None:
    """Raises if neither this process nor a worker could hold a slice and a copy of it."""
    if (needed := 2 * length * itemsize) > _ALWAYS_FITS and needed > (room := _room(needed, None)):
        raise MemoryError(
            f"Quantiles by label or with weights sort whole slices. One of {length:,} values takes "
            f"over {format_bytes(int(needed))}, and the memory holds {format_bytes(int(room))}. "
            "Reduce fewer axes or a part of the array at a time, or call quantile with where= for "
            "each group, which needs little memory."
        )


def _room(needed: float, data: Any) -> float:
    room: float = moving.gpu_memory(data) if moving.is_on_gpu(data) else MEMORY_LIMIT
    if needed > room and data is None and workers.can_ask(client := workers.current_client()):
        assert client is not None
        others = [w.host_room for w in workers.facts(client, client.nthreads()).values()]
        room = max([room, *filter(isfinite, others)])
    return room


@contextmanager
def explaining_exhaustion(chunks: Sequence[Any], noun: str = "chunk") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_exhaustion(error):
            raise
        sizes = [getattr(chunk, "nbytes", 0) for chunk in chunks]
        raise MemoryError(
            f"The GPU ran out of memory on {len(sizes)} {noun}(s) of up to "
            f"{format_bytes(max(sizes))}, {format_bytes(sum(sizes))} in all ({error}). Rechunk to "
            "smaller chunks, lower the workers' device_memory_limit so that they spill sooner, "
            'or pass device="cpu".'
        ) from None  # a client without CuPy could not unpickle the cause


def is_exhaustion(error: Exception) -> bool:
    # CuPy has a class for its pool, and others for CUDA's own errors. RMM raises a plain one.
    if type(error).__module__.startswith("cupy"):
        return isinstance(error, MemoryError) or "out of memory" in str(error)
    return isinstance(error, MemoryError) and "rmm" in str(error).lower()
