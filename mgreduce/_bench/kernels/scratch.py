"""The GPU memory that a call takes from CuPy's pool beyond its results."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mgreduce._bench.kernels.operations import arrays_in


class PoolEvent(NamedTuple):
    address: int
    size: int  # Negative when the block is freed.


def call_with_scratch(start: Callable[[], Any]) -> tuple[Any, int]:
    """The CuPy arrays that `start` returns, and the peak bytes of its other allocations."""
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
    return result, peak_scratch(
        events, [(each.data.ptr, each.nbytes) for each in arrays_in(result)]
    )


def peak_scratch(events: Sequence[PoolEvent], results: Iterable[tuple[int, int]]) -> int:
    """The most bytes alive at once among the blocks in `events`, less the results' own.

    Each result is given as its address and its bytes.
    """
    result_bytes: Counter[int] = Counter()
    for result_address, nbytes in results:
        # The pool reuses addresses, so a result lies in the last block that covers its address.
        for index, (address, size) in reversed(list(enumerate(events))):
            if address <= result_address < address + size:
                result_bytes[index] += nbytes
                break
    live: dict[int, int] = {}
    peak = 0
    for index, (address, size) in enumerate(events):
        if size < 0:
            live.pop(address, None)
        else:
            live[address] = size - result_bytes[index]
            peak = max(peak, sum(live.values()))
    return peak
