"""The hardware that figures are measured on, and the timing of calls that may finish later."""

import importlib
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from mgreduce._backends.compiled import libraries

CALLS_PER_WAIT = 32
ROUNDS = 5

# A slower call dwarfs the wait for the GPU, so it needs fewer repeats.
_SLOW_CALL_SECONDS = 2e-3
_SLOW_TOTAL_SECONDS = 0.1
# A round of calls on the CPU is long beside reading the clock, and short beside a time slice.
_ROUND_SECONDS = 5e-4
# No disturbance makes a call this much slower than it is, so more rounds wouldn't make it win.
_HOPELESS = 4


class BenchmarkError(Exception):
    """The benchmark can't run as asked. The message gives the cause and the cure."""


def array_module(on_gpu: bool = True) -> ModuleType:
    return importlib.import_module("cupy" if on_gpu else "numpy")


def module_of(array: Any) -> ModuleType:
    return array_module(on_gpu=not isinstance(array, np.ndarray))


def device_name(on_gpu: bool, alternative: str = "pass --workers cpu") -> str:
    """Raises an error if the GPU is absent. `alternative` tells the user what runs without one."""
    try:
        return gpu_name() if on_gpu else f"{platform.machine()} CPU, {os.cpu_count()} cores"
    except (ImportError, RuntimeError) as error:
        raise BenchmarkError(
            f"this benchmark needs CuPy and an NVIDIA GPU ({error}). "
            f"Run `mgreduce info` to see what to install, or {alternative}."
        ) from error


def gpu_name() -> str:
    cuda = array_module().cuda
    return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()


def wait_for_gpu(_result: object = None) -> None:
    import cupy  # This is timed, and the statement is quicker than `array_module`.

    cupy.cuda.runtime.deviceSynchronize()


def empty_gpu_pool() -> None:
    array_module().get_default_memory_pool().free_all_blocks()


def compiling_at_once() -> Any:
    """A context in which the CPU compiles for the first call, and not only for repeated ones."""
    eagerly = "never" if libraries.mode() == "never" else "always"
    return patch.dict(os.environ, {libraries.VARIABLE: eagerly})


def run_python(*arguments: object, **variables: str) -> str:
    """The output of a fresh process, which has these variables and imports this same mgreduce."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(done.stderr)
    return done.stdout


class Call(NamedTuple):
    start: Callable[[], Any]
    wait: Callable[[Any], object]  # Takes the last result, and returns when all work is done.


def median_seconds(call: Call, calls: int = CALLS_PER_WAIT, rounds: int = ROUNDS) -> float:
    """Seconds a call: the median over `rounds` of `calls` calls and one wait. No warm-up."""
    start, wait = call
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        for _ in range(calls - 1):
            start()
        wait(start())
        times.append((time.perf_counter() - began) / calls)
    return statistics.median(times)


def least_seconds(starts: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Each call's seconds in its best round. Calls take turns, so a busy spell hits all alike."""
    least = {name: median_seconds(Call(start, id), 1, 1) for name, start in starts.items()}
    quick_rounds = _SLOW_TOTAL_SECONDS / max(_ROUND_SECONDS, *least.values())
    for _ in range(max(ROUNDS, int(quick_rounds))):
        for name, start in starts.items():
            if least[name] < max(_SLOW_TOTAL_SECONDS, _HOPELESS * min(least.values())):
                calls = max(1, int(_ROUND_SECONDS / least[name]))
                least[name] = min(least[name], median_seconds(Call(start, id), calls, 1))
    return least


def estimate_seconds(call: Call) -> float:
    """Seconds of the second call. The first may compile."""
    call.wait(call.start())
    return median_seconds(call, calls=1, rounds=1)


def warm_seconds(call: Call, estimate: float | None = None) -> float:
    """Seconds a call once it is compiled, with fewer repeats if it is slow."""
    estimate = estimate or estimate_seconds(call)
    if estimate <= _SLOW_CALL_SECONDS:
        return median_seconds(call)
    if (affordable := round(_SLOW_TOTAL_SECONDS / estimate)) <= 1:
        return estimate
    return median_seconds(call, max(1, affordable // ROUNDS), min(ROUNDS, affordable))
