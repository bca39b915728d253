"""`--device`, `--gpus` and `--scheduler`: which workers, if any, a command uses."""

import argparse
import asyncio
import logging
import signal
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from multiprocessing import resource_tracker
from typing import Literal

from distributed import Client, KilledWorker, LocalCluster
from distributed.comm import CommClosedError
from distributed.utils import silence_logging_cmgr

import mgreduce
from mgreduce._api.table import STATISTICS
from mgreduce._backends.compiled import libraries, toolchain
from mgreduce._backends.cuda.driver import visible_gpus
from mgreduce._backends.cuda.runtime import require_gpu
from mgreduce._backends.threads import most_threads
from mgreduce._cli.errors import CommandError
from mgreduce._cluster.starting import require_new_enough
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._files.errors import MissingFileError
from mgreduce._files.writers.signals import uninterrupted

# Importing CuPy, making a context, pinning buffers and loading kernels took 0.9 s on an H100.
GPU_START_SECONDS = 1.0
# A core's time to reduce one element, once it is read. `bench files --suite command` checks these.
PLAIN_SECONDS, COSTLY_SECONDS, QUANTILE_SECONDS = 0.5e-9, 2e-9, 5e-9
# With no compiler, NumPy takes this long, and threads beyond a few only wait for the GIL.
NUMPY_SECONDS, NUMPY_CORES = 3e-9, 4
# One GPU reads this much in the time that workers for several GPUs take to start.
CLUSTER_BYTES = 256 * 2**30
CONNECT_SECONDS = 10
STOP_SECONDS = 1

# Filled in the worker processes of a cluster that the command started.
_worker_warnings: list[str] = []


def choose_device(arguments: argparse.Namespace, elements: int) -> str:
    """The device to use. Without a cluster, the GPU gets only work that repays its start-up."""
    if arguments.decode == "gpu":
        if arguments.device == "cpu":
            raise CommandError("--decode gpu contradicts --device cpu: leave one out")
        return "gpu"
    if arguments.device != "auto" or arguments.scheduler is not None or arguments.gpus:
        return arguments.device
    if elements * _cpu_seconds(arguments) <= GPU_START_SECONDS or not (gpus := visible_gpus()):
        return "auto"
    try:
        require_new_enough(gpus[:1])  # the threads use only the first
        require_gpu()
    except GpuUnavailableError as error:
        warnings.warn(f"Using the CPU. {error}", RuntimeWarning, stacklevel=1)
        return "cpu"
    return "gpu"


def _cpu_seconds(arguments: argparse.Namespace) -> float:
    """The time that the CPU needs for each element, with all threads at work."""
    names = {name.removeprefix("nan") for name in arguments.stat or ()}
    is_grouped = arguments.by is not None or arguments.coarsen or arguments.histogram
    has_wide_states = arguments.reproducible or names & {"skew", "kurtosis"}
    is_costly = is_grouped or has_wide_states or arguments.rolling
    seconds = COSTLY_SECONDS if is_costly else PLAIN_SECONDS
    seconds = (QUANTILE_SECONDS if names - STATISTICS.keys() else seconds) / most_threads()
    if libraries.mode() == "never" or not toolchain.find_command():
        return max(seconds, NUMPY_SECONDS / min(most_threads(), NUMPY_CORES))
    return seconds


def choose_workers(
    arguments: argparse.Namespace, nbytes: int
) -> AbstractContextManager[Client | None]:
    """Refuses an impossible choice at once. Entering gives a client, or None for threads."""
    if arguments.scheduler is not None:
        return _running_cluster(arguments.scheduler)
    if arguments.gpus and arguments.device == "cpu":
        raise CommandError("--gpus contradicts --device cpu: leave one out")
    if arguments.gpus or arguments.device == "gpu":
        _require_gpus(arguments)
    if arguments.gpus:
        return _started_cluster("gpu", arguments.gpus)
    if arguments.device == "gpu" and nbytes >= CLUSTER_BYTES and len(visible_gpus()) > 1:
        return _started_cluster("auto", None)
    return nullcontext()


def _require_gpus(arguments: argparse.Namespace) -> None:
    count, flag = arguments.gpus, "--decode gpu" if arguments.decode == "gpu" else "--device gpu"
    flag = f"--gpus {count}" if count else flag
    if not (visible := len(visible_gpus())):
        raise CommandError(
            f"{flag} needs an NVIDIA GPU, and none is visible: see `mgreduce info`, or leave it out"
        )
    if count and count > visible:
        raise CommandError(f"{flag} asks for more GPUs than the {visible} visible here")


@contextmanager
def _running_cluster(address: str) -> Iterator[Client]:
    try:
        if not address:  # Dask would start a cluster of its own.
            raise ValueError("the address is empty")
        client = Client(address, timeout=CONNECT_SECONDS)
    except (OSError, TypeError, ValueError) as error:
        raise CommandError(f"no Dask scheduler answers at '{address}': {error}") from error
    # On losing its scheduler, a client logs tracebacks as well as raising the error.
    with silence_logging_cmgr(logging.CRITICAL), client, _cluster_errors():
        if not client.nthreads():
            warnings.warn(f"the scheduler at {address} has no workers yet: waiting", stacklevel=1)
        yield client


@contextmanager
def _cluster_errors() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise CommandError(
            "workers died on the same task again and again, most likely for lack of memory: "
            "see their logs, or make chunks smaller with DASK_ARRAY__CHUNK_SIZE=32MiB"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise CommandError("the scheduler was lost, or cancelled the work: see its log") from error
    except MissingFileError as error:
        raise CommandError(f"on a worker, {error}: workers must see it at that path") from error


@contextmanager
def _started_cluster(device: Literal["auto", "gpu"], count: int | None) -> Iterator[Client]:
    stack = ExitStack()
    try:
        with uninterrupted(), _children_deaf_to_ctrl_c():
            # A task's error reaches the user through the client, so the logs would repeat it.
            cluster = mgreduce.local_cluster(
                device=device,
                n_workers=count,
                dashboard_address=":0",
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
            client = stack.enter_context(Client(cluster))
        client.run(_collect_warnings)
        try:
            with _cluster_errors():
                yield client
        except BaseException:
            with uninterrupted():
                client.close()
                cluster.sync(_stop_workers, cluster)
            raise
        for messages in client.run(_collected_warnings).values():
            for message in messages:
                warnings.warn(message, stacklevel=1)
    finally:
        with uninterrupted():
            stack.close()


async def _stop_workers(cluster: LocalCluster) -> None:
    """Stops the workers at once. Closing the cluster would wait seconds for running tasks."""
    closing = [nanny.close(timeout=STOP_SECONDS) for nanny in cluster.workers.values()]
    await asyncio.gather(*closing, return_exceptions=True)


@contextmanager
def _children_deaf_to_ctrl_c() -> Iterator[None]:
    """Starts processes that ignore Ctrl-C. Workers would print tracebacks, and be restarted."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it unblocks the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _collect_warnings() -> None:
    def collect(message: object, *details: object) -> None:
        _worker_warnings.append(str(message))

    warnings.showwarning = collect  # type: ignore[assignment]


def _collected_warnings() -> list[str]:
    return _worker_warnings
