"""Says what to change when a task runs out of GPU memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dask.utils import format_bytes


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
