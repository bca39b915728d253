"""The work behind `mgreduce reduce`, apart from its parser so that it is imported only when run."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import dask.array as da

import mgreduce
from mgreduce._cli import on_cluster, on_threads
from mgreduce._cli.axes import choose_axes
from mgreduce._cli.delivery import Delivery
from mgreduce._cli.errors import CommandError, opening_file, reducing
from mgreduce._cli.progress import Progress
from mgreduce._cli.raw_options import raw_options
from mgreduce._cli.result_layout import result_layout
from mgreduce._cli.table import table_to_stream
from mgreduce._cli.weights import open_weights
from mgreduce._cli.workers import choose_workers
from mgreduce._files import open_labelled
from mgreduce._files.writers import OutputLayout, Put, json_to_stream, open_output
from mgreduce._files.writers.signals import STOP_SIGNALS
from mgreduce._statistics.table import selects


class Terminated(BaseException):
    """A signal other than Ctrl-C's asked the process to end."""


def reduce_file(arguments: argparse.Namespace, names: Sequence[str]) -> int:
    try:
        with _cleaning_up_on_signals():
            _reduce(arguments, names)
    except Terminated as stop:
        return 128 + stop.args[0]
    return 0


def _reduce(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    path, valid_range = arguments.file, arguments.valid_range
    if arguments.weights is not None and (name := next(filter(selects, names), None)):
        raise CommandError(f"{name} takes no --weights: compute it in a command of its own")
    with opening_file():
        volume = open_labelled(
            path, var=arguments.var, valid_range=valid_range, **raw_options(arguments)
        )
        weights, weight_files = open_weights(path, arguments.weights, volume, valid_range)
    if volume.array.dtype.names:  # The library's advice is for Python.
        raise CommandError(f"{path} cannot be reduced: '{volume.name}' holds records, not numbers")
    axes = choose_axes(path, volume, arguments.axis)
    workers = choose_workers(arguments, int(volume.array.nbytes))
    stats = partial(
        mgreduce.stats,
        names=names,
        axis=axes if len(axes) < volume.array.ndim else None,
        ddof=arguments.ddof,
        reproducible=arguments.reproducible,
    )
    # The real graph depends on the cluster, which starts only once the output has been accepted.
    with reducing(path):
        drafts = stats(_stand_in(volume.array), weights=_stand_in(weights))
    if weights is not None and (sums := [name for name in drafts if name in ("sum", "nansum")]):
        warnings.warn(f"--weights does not apply to {' or '.join(sums)}", stacklevel=1)
    layout = result_layout(volume, axes, {name: draft.dtype for name, draft in drafts.items()})

    with ExitStack() as stack:
        # Unwound in reverse: the bar goes, the file appears, and only then is anything printed.
        puts = _open_printer(stack, arguments, layout)
        if arguments.output:
            inputs = volume.files | weight_files
            puts += [
                stack.enter_context(open_output(arguments.output, layout, inputs, arguments.force))
            ]
        progress = stack.enter_context(Progress())
        client = stack.enter_context(workers)
        with reducing(path):
            results = stats(volume.array, weights=weights, device=arguments.device)
            delivery = Delivery(results, layout, puts)
            if client:
                on_cluster.deliver(client, delivery, progress)
            else:
                on_threads.deliver(delivery, progress)


def _stand_in(array: da.Array | None) -> da.Array | None:
    return None if array is None else da.empty(array.shape, dtype=array.dtype, chunks=-1)


def _open_printer(
    stack: ExitStack, arguments: argparse.Namespace, layout: OutputLayout
) -> list[Put]:
    if arguments.json:
        return [stack.enter_context(json_to_stream(sys.stdout, layout))]
    if arguments.output:
        return []
    return [stack.enter_context(table_to_stream(sys.stdout, layout))]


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
