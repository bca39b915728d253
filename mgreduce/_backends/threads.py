"""Shares the work on host arrays among threads."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any

from dask.system import CPU_COUNT

from mgreduce._backends.layout import memory_order
from mgreduce._core.request import Piece, Request
from mgreduce._core.unread import Unread

VARIABLE = "MGREDUCE_THREADS"
# Less than this is not worth waking a thread for, which takes 50 µs.
THREAD_ELEMENTS = 1 << 20
# Threads that read shorter stretches of the same rows would fetch each other's bytes.
_LEAST_STRETCH_BYTES = 4096
# A state costs as much to clear and merge as several elements do to add.
_ELEMENTS_PER_STATE = 16
# How many threads the folds of one stage may use between them. Dask passes it on to its tasks.
FOR_A_STAGE = ContextVar("threads_for_a_stage", default=1)


def most_threads() -> int:
    if chosen := os.environ.get(VARIABLE):
        if not (chosen.isdecimal() and int(chosen)):
            raise ValueError(f"{VARIABLE} must be a positive whole number, not {chosen!r}")
        return int(chosen)
    return min(len(allowed_cores()), CPU_COUNT)


def allowed_cores(pid: int = 0) -> set[int]:
    """The cores that a process may run on, by default this one."""
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(CPU_COUNT))


def share_of_cores(neighbours: Sequence[set[int]]) -> int:
    """This process's share, given the allowed cores of each busy process, itself among them."""
    allowed = allowed_cores()
    if len(allowed) > CPU_COUNT:  # a container's quota, which all of them draw on
        return -(-CPU_COUNT // max(len(neighbours), 1))
    rivals = sum(not allowed.isdisjoint(cores) for cores in neighbours)
    return -(-len(allowed) // max(rivals, 1))


def for_eager_call(elements: int) -> int:
    """The threads for an eager call. Off the main thread or process, as in a task, it is one."""
    if elements < 2 * THREAD_ELEMENTS or threading.current_thread() is not threading.main_thread():
        return 1
    return 1 if multiprocessing.parent_process() else most_threads()


def for_part_of_stage(elements: int, of_stage: int) -> int:
    """The threads for a task's fold: several if there are too few chunks to occupy them all."""
    if not 2 * THREAD_ELEMENTS <= elements <= of_stage:
        return 1
    return max(min(FOR_A_STAGE.get(), most_threads()) * elements // of_stage, 1)


def elements_in(pieces: Sequence[Piece]) -> int:
    return sum(prod(piece.arrays[0].shape) for piece in pieces)


def useful_threads(threads: int, pieces: Sequence[Piece]) -> int:
    return threads if threads == 1 else max(min(threads, elements_in(pieces) // THREAD_ELEMENTS), 1)


def shared_out(
    request: Request, pieces: Sequence[Piece], states: int, threads: int
) -> Sequence[Piece]:
    """Cuts a lone piece into one for each thread. `states` is the size of its output."""
    if threads == 1 or len(pieces) != 1 or any(isinstance(a, Unread) for a in pieces[0].arrays):
        return pieces
    [(arrays, origin)] = pieces
    shape, strides = arrays[0].shape, arrays[0].strides

    def parts_along(axis: int) -> int:
        most = shape[axis] * abs(strides[axis]) // _LEAST_STRETCH_BYTES
        if axis in request.axes:
            most = min(most, prod(shape) // (states * _ELEMENTS_PER_STATE))
        return max(min(threads, shape[axis], most), 1)

    def merit(axis: int) -> tuple[float, bool]:
        speed_up = shape[axis] / -(-shape[axis] // parts_along(axis))
        return round(speed_up / threads, 1), axis not in request.axes

    axis = max(memory_order(shape, strides)[::-1], key=merit)
    parts, before = parts_along(axis), (slice(None),) * axis
    return [
        Piece(
            tuple([a if a.shape[axis] == 1 else a[(*before, slice(start, stop))] for a in arrays]),
            (*origin[:axis], origin[axis] + start, *origin[axis + 1 :]),
        )
        for start, stop in pairwise(shape[axis] * part // parts for part in range(parts + 1))
    ]


def for_each(work: Callable[[Any], None], jobs: Iterable[Any], threads: int) -> None:
    waiting = iter(list(jobs))

    def drain(_: int) -> None:
        for job in waiting:
            work(job)

    if threads == 1:
        drain(0)
    else:
        list(_pool(max(threads, most_threads())).map(drain, range(threads)))


# Shared, so that folds which run at once don't each bring a full set of threads.
_pool = cache(lambda threads: ThreadPoolExecutor(threads, "mgreduce-fold"))
if hasattr(os, "register_at_fork"):  # a pool's threads don't live on in the child
    os.register_at_fork(after_in_child=_pool.cache_clear)
