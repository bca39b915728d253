"""The GPU memory that a call takes from CuPy's pool beyond its result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class PoolEvent(NamedTuple):
    address: int
    size: int  # Negative when the block is freed.


def call_with_scratch(start: Callable[[], Any]) -> tuple[Any, int]:
    """The CuPy array that `start` returns, and the peak bytes of its other allocations."""
    import cupy

    events: list[PoolEvent] = []

    class Recorder(cupy.cuda.MemoryHook):
        name = "mgreduce-scratch"

        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            events.append(PoolEvent(mem_ptr, mem_size))

        def free_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            events.append(PoolEvent(mem_ptr, -mem_size))

    with Recorder():
        result = start()
    return result, peak_scratch(events, result.data.ptr, result.nbytes)


def peak_scratch(events: Sequence[PoolEvent], result_address: int, result_bytes: int) -> int:
    """The most bytes alive at once among the blocks in `events`, less the result's own."""
    # The pool reuses addresses, so the result lies in the last block that covers its address.
    covering = [
        index
        for index, (address, size) in enumerate(events)
        if address <= result_address < address + size
    ]
    live: dict[int, int] = {}
    peak = 0
    for index, (address, size) in enumerate(events):
        if size < 0:
            live.pop(address, None)
        else:
            live[address] = size - result_bytes if index in covering[-1:] else size
            peak = max(peak, sum(live.values()))
    return peak
