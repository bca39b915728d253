"""The `calls` suite of `mgreduce bench scaling`: what a call costs when it has nothing to read."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

from distributed import Client, get_worker, wait

import mgreduce
from mgreduce._bench import comparison
from mgreduce._bench.clusters import resident
from mgreduce._bench.comparison import Computation
from mgreduce._bench.report import Record, Settings, Sheet, Table
from mgreduce._bench.volumes import Volume
from mgreduce._execute.direct import channel, conversation

_CALLS_IN_A_LOOP, _CALLS_WHILE_BUSY = 200, 9
_MOST_EMPTY_MESSAGES, _MOST_MS_A_WORKER = 1.25, 0.05
_TIMES = ("loop", "idle", "busy", "empty_loop", "empty_idle", "client")
# A worker's Python task ends when it finds this attribute on the worker.
_STOP = "mgreduce_bench_stop"


def measure(client: Client, settings: Settings, sheet: Sheet, count: int) -> None:
    """Times the sum of one tiny chunk on each worker, beside an empty message to each."""
    volume, addresses = Volume((count, 8, 8), settings.on_gpu), list(client.nthreads())

    async def empty_messages() -> None:
        await asyncio.gather(*[client.rpc(address).echo() for address in addresses])

    with resident(client, volume, (1, 8, 8), mgreduce.distribute) as array:
        ours = Computation(partial(mgreduce.sum, array), settings.repeats, volume.exact_sum(None))
        empty = Computation(list, settings.repeats, compute=lambda _: [client.sync(empty_messages)])
        ways = {"idle": ours, "empty_idle": empty}
        ways |= {n.replace("idle", "loop"): ways[n]._replace(calls=_CALLS_IN_A_LOOP) for n in ways}
        seconds = comparison.seconds_in_turn(client, ways)
        seconds["client"] = _processor_seconds(lambda: mgreduce.sum(array).compute())
        tasks = [client.submit(_run_python, workers=[at], pure=False) for at in addresses]
        try:
            busy = ours._replace(calls=_CALLS_WHILE_BUSY)
            seconds |= comparison.seconds_in_turn(client, {"busy": busy})
        finally:
            client.run(lambda dask_worker: setattr(dask_worker, _STOP, True))
            wait(tasks)
            client.cancel(tasks)
    sheet.cases.append({"worker_count": count} | {f"{n}_seconds": seconds[n] for n in _TIMES})


def sum_up(settings: Settings, sheet: Sheet) -> None:
    sheet.title = "A call with nothing to read"
    table = Table(sheet.title, ["worker_count", *(f"{name}_seconds" for name in _TIMES)])
    cases: dict[int, Record] = {case["worker_count"]: case for case in sheet.cases}
    for case in cases.values():
        table.add(case)
    if not settings.on_gpu and (two := cases.get(2)):
        ratio, unit = two["loop_seconds"] / two["empty_loop_seconds"], "times an empty message"
        sheet.judge("2 workers, in a loop", ratio, _MOST_EMPTY_MESSAGES, unit, at_most=True)
    if len(cases) > 1:
        few, many = min(cases), max(cases)
        extra = cases[many]["client_seconds"] - cases[few]["client_seconds"]
        per_worker, unit = 1e3 * extra / (many - few), "ms of the client's time"
        sheet.judge("Each further worker", per_worker, _MOST_MS_A_WORKER, unit, at_most=True)


def _processor_seconds(call: Callable[[], Any]) -> float:
    """This thread's time for a call in a loop, without the polling that it does while it waits."""
    samples, polling, ready_soon = [], [0.0], channel.ready_soon

    def timed(*arguments: Any) -> Any:
        began, events = time.thread_time(), ready_soon(*arguments)
        polling.append(time.thread_time() - began)
        return events

    with (
        patch.object(channel, "ready_soon", timed),
        patch.object(conversation, "ready_soon", timed),
    ):
        for _ in range(_CALLS_IN_A_LOOP):
            polling.clear()
            began = time.thread_time()
            call()
            samples.append(time.thread_time() - began - sum(polling))
    return median(samples)


def _run_python() -> None:
    """Keeps a worker busy. It never releases the GIL, so other threads wait for Python's timer."""
    attributes = vars(get_worker())
    while _STOP not in attributes:
        pass
