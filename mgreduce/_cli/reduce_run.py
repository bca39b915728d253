"""The work behind `mgreduce reduce`, apart from its parser so that it is imported only when run."""

import argparse
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from mgreduce._cli import on_cluster, on_threads
from mgreduce._cli.delivery import Delivery, Order
from mgreduce._cli.errors import reducing
from mgreduce._cli.inputs import input_title, open_variables
from mgreduce._cli.jobs import Job, Results, choose_job
from mgreduce._cli.progress import Progress
from mgreduce._cli.region import Region
from mgreduce._cli.table import tables_to_stream
from mgreduce._cli.workers import choose_device, choose_workers
from mgreduce._files.writers import (
    Blocks,
    Box,
    OutputLayout,
    PictureStyle,
    Put,
    json_to_stream,
    open_output,
    rehearse,
)
from mgreduce._files.writers.dataset import MAX_LENGTH
from mgreduce._files.writers.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from distributed import Client


class Terminated(BaseException):
    """A signal other than Ctrl-C's asked the process to end."""


def reduce_file(arguments: argparse.Namespace) -> int:
    try:
        with _cleaning_up_on_signals():
            _reduce(arguments)
    except Terminated as stop:
        return 128 + stop.args[0]
    return 0


def _reduce(arguments: argparse.Namespace) -> None:
    jobs, title = _open_jobs(arguments), input_title(arguments)
    with reducing(title):
        drafts = [job.layout() for job in jobs]
    arguments.device = choose_device(arguments, sum(int(job.region.array.size) for job in jobs))
    workers = choose_workers(arguments, sum(int(job.region.array.nbytes) for job in jobs))
    if arguments.output:
        # Its axes may depend on a first pass, and the graph on the cluster. Neither is started
        # for an output that is impossible.
        rehearse(_output(arguments, drafts, jobs))

    # Unwound in reverse: the bar goes, the file appears, and only then is anything printed.
    with ExitStack() as outputs, Progress() as progress, workers as client, reducing(title):
        deliver = partial(_deliver, client, progress)
        for job in jobs:
            job.survey(lambda arrays, put: deliver([Order(arrays, put)]))
        results = [job.results() for job in jobs]
        layouts = [_chunked(job.layout(), own) for job, own in zip(jobs, results, strict=True)]
        puts = []
        if arguments.json:
            puts.append(outputs.enter_context(json_to_stream(sys.stdout, layouts)))
        elif not arguments.output:
            puts.append(outputs.enter_context(tables_to_stream(sys.stdout, layouts, jobs)))
        if arguments.output:
            puts.append(outputs.enter_context(_output(arguments, layouts, jobs)))
        pairs = zip(results, layouts, strict=True)
        deliver([Order(own, partial(_put, layout, puts)) for own, layout in pairs])


def _open_jobs(arguments: argparse.Namespace) -> list[Job]:
    volumes = open_variables(arguments)
    jobs: list[Job] = []
    for name, volume in volumes.items():
        title, prefix = input_title(arguments), ""
        if len(volumes) > 1:
            title, prefix = f"'{name}' of {title}", re.sub(r"\W", "_", name[-MAX_LENGTH:]) + "_"
            while any(job.prefix == prefix for job in jobs):
                prefix += "_"
        region = Region(title, volume, arguments.select or ())
        jobs.append(choose_job(arguments)(arguments, region, prefix))
    return jobs


def _output(
    arguments: argparse.Namespace, layouts: Sequence[OutputLayout], jobs: Sequence[Job]
) -> AbstractContextManager[Put]:
    inputs = {file for job in jobs for file in job.files}
    style = PictureStyle(arguments.contrast, arguments.figure, arguments.cmap)
    return open_output(arguments.output, layouts, inputs, arguments.force, style)


def _chunked(layout: OutputLayout, results: Results) -> OutputLayout:
    chunk = map(max, zip(*(own.chunksize for own in results.values()), strict=True))
    axes = [replace(axis, chunk=n) for axis, n in zip(layout.axes, chunk, strict=True)]
    return replace(layout, axes=axes)


def _put(layout: OutputLayout, puts: Sequence[Put], box: Box, blocks: Blocks) -> None:
    named = {v.name: blocks[v.statistic].astype(v.dtype, copy=False) for v in layout.variables}
    for put in puts:
        put(box, named)


def _deliver(client: "Client | None", progress: Progress, orders: Sequence[Order]) -> None:
    progress.fraction = 0
    if client:
        on_cluster.deliver(client, Delivery(orders), progress)
    else:
        on_threads.deliver(Delivery(orders), progress)


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Batch systems and closed terminals would otherwise end the process on the spot."""

    def stop(number: int, frame: object) -> None:
        raise Terminated(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in STOP_SIGNALS if on_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
