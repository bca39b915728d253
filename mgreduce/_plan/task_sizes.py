"""How many bytes one task should take on, given the threads that there are to run tasks."""

import dask
import numpy as np
from dask.system import CPU_COUNT

from mgreduce._compat import workers
from mgreduce._compat.graphs import usual_chunk_bytes

# Less than this is not worth a task, and more holds up progress and the sharing of work.
_LEAST_TASK_BYTES, _MOST_FILE_TASK_BYTES = 4 << 20, 1 << 30
_MOST_DECODING_TASK_BYTES = 4 << 30
_TASKS_PER_THREAD = 4
# How much a task may make, and so hold, in Dask's usual chunks. A GPU needs more to repay a task.
_HOST_BATCH, _GPU_BATCH = 0.25, 2
# A chunk may be slow to make, and workers that join later need tasks to take.
_MOST_BATCHED_CHUNKS = 16


def local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


def _cluster_threads() -> int:
    client = workers.current_client()
    return sum(client.nthreads().values()) if client and workers.can_ask(client) else 0


def is_for_cluster() -> bool:
    """Whether a cluster will run the tasks: a client is open, and no local scheduler is set."""
    return bool(workers.current_client() and workers.scheduling_client())


def known_threads() -> int:
    """How many threads will run the tasks, or 0 with no worker yet or a user's own scheduler."""
    if is_for_cluster():
        return _cluster_threads()
    is_unknown = dask.config.get("pool", None) or workers.has_unknown_scheduler()
    return 0 if is_unknown else local_threads()


def in_process_task_bytes(total: float) -> float:
    """A task's bytes of chunks in this process's memory: one task for each thread."""
    return max(total / local_threads(), _LEAST_TASK_BYTES)


def file_task_bytes(total: float, few: bool = False) -> float:
    """A task's bytes of a file: several tasks for each thread, or with `few` only one."""
    threads = (is_for_cluster() and _cluster_threads()) or local_threads()
    share = total / (threads if few else threads * _TASKS_PER_THREAD)
    return min(max(share, _LEAST_TASK_BYTES), _MOST_FILE_TASK_BYTES)


def decoding_task_bytes(total: float) -> float:
    """A task's bytes of a file that a GPU decodes, which is fastest with gigabytes at once."""
    threads = (is_for_cluster() and _cluster_threads()) or 1
    return min(max(total / threads, _LEAST_TASK_BYTES), _MOST_DECODING_TASK_BYTES)


def making_task_bytes(sizes: np.ndarray, on_gpu: bool, threads: int) -> float:
    """A task's bytes of chunks that it makes itself, and holds until it folds them."""
    room = usual_chunk_bytes() * (_GPU_BATCH if on_gpu else _HOST_BATCH)
    return min(
        sizes.sum() / (_TASKS_PER_THREAD * threads), room, _MOST_BATCHED_CHUNKS * sizes.max()
    )
