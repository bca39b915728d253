"""Working arrays that each thread reuses.

Dask workers tell malloc to return freed memory at once, so a fresh array costs a page fault for
every 4 KiB, which takes longer than the arithmetic.
"""

import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_MOST_KEPT_BYTES = 32 << 20
_buffers = threading.local()


def scratch_bytes(size: int, slot: str) -> np.ndarray:
    """A buffer for this thread, which is valid until the thread asks for `slot` again."""
    if size > _MOST_KEPT_BYTES:
        return np.empty(size, np.uint8)
    if len(getattr(_buffers, slot, ())) < size or not hasattr(_buffers, slot):
        setattr(_buffers, slot, np.empty(size, np.uint8))
    return getattr(_buffers, slot)[:size]


def scratch_like(model: np.ndarray, dtype: DTypeLike, slot: str = "first") -> np.ndarray:
    """A buffer with the shape and memory order of a 2-D `model`, valid as `scratch_bytes` is."""
    room = scratch_bytes(model.size * np.dtype(dtype).itemsize, slot)
    along_depth = model.shape[1] == 1 or 0 < abs(model.strides[0]) < abs(model.strides[1])
    order: Any = "F" if along_depth else "C"
    return np.ndarray(model.shape, dtype, room, order=order)
