"""Times lazy computations on a cluster, from the call to the result."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed import Client

import mgreduce
from mgreduce._bench.errors import one_line
from mgreduce._bench.oracle import ONE_ULP, check_close
from mgreduce._bench.workers import Work, work_so_far

# Without it the scheduler hands back the last result, or is still clearing its graph away.
PAUSE_SECONDS = 0.15


class Computation(NamedTuple):
    build: Callable[[], Any]  # Returns a Dask collection, or a dict or list of them.
    repeats: int  # The first pays for compiling, which a median of three or more leaves out.
    exact: Any = None  # None leaves the result unchecked.
    tolerance: float = ONE_ULP
    compute: Callable[[Any], Any] = mgreduce.compute


@dataclass(frozen=True)
class Timing:
    seconds: float  # The median of the samples.
    graph_seconds: float  # The part of that spent in the call, which builds the lazy result.
    samples: list[float]
    tasks: int  # As the workers counted them.
    bytes_sent: int


def time_in_turn(
    client: Client, computations: Mapping[str, Computation]
) -> tuple[dict[str, Timing], dict[str, str]]:
    """The timing of each computation that was right every time, and the error of each other.

    They take turns, so that a change in the machine's speed falls on all alike.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in computations}
    work: dict[str, Work] = {}
    errors: dict[str, str] = {}
    for repeat in range(max(each.repeats for each in computations.values())):
        for name, computation in computations.items():
            if name in errors or repeat >= computation.repeats:
                continue
            try:
                before = None if repeat else work_so_far(client)
                samples[name].append(_time_once(computation))
                if before:
                    work[name] = Work(*np.subtract(work_so_far(client), before).tolist())
            except Exception as error:
                errors[name] = one_line(error)
    timings = {name: _summarize(samples[name], work[name]) for name in work if name not in errors}
    return timings, errors


def empty_tasks(count: int) -> list[Any]:
    return [dask.delayed(int)() for _ in range(count)]


def _time_once(computation: Computation) -> tuple[float, float]:
    began = time.perf_counter()
    lazy = computation.build()
    built = time.perf_counter()
    [result] = computation.compute(lazy)
    finished = time.perf_counter()
    if computation.exact is not None:
        check_close(mgreduce.to_host(result), computation.exact, computation.tolerance)
    time.sleep(max(0.0, finished + PAUSE_SECONDS - time.perf_counter()))
    return finished - began, built - began


def _summarize(samples: list[tuple[float, float]], work: Work) -> Timing:
    whole, graph = zip(*samples, strict=True)
    return Timing(statistics.median(whole), statistics.median(graph), list(whole), *work)
