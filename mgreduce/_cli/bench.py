"""`mgreduce bench`: measure the library on this machine."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mgreduce._bench.dask import settings as dask_settings
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.kernels import settings as kernels_settings
from mgreduce._bench.kernels.settings import PEERS

if TYPE_CHECKING:
    from mgreduce._bench.report import Report

_Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_STDOUT = Path("-")
_WORKERS = {
    "gpu": "dask-cuda workers with a GPU each",
    "shared": "dask-cuda workers that share one GPU",
    "cpu": "plain Dask workers",
}
_VERDICTS = "A wrong value fails the run; a missed speed target is only reported."


def register(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser("bench", help="measure speed on this machine")
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    _register_kernels(benchmarks)
    _register_dask(benchmarks)


def _register_kernels(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "kernels",
        help="single calls, beside the memory floor and other libraries",
        description=f"Time single calls beside the memory floor and other libraries. {_VERDICTS}",
    )
    parser.add_argument(
        "--suite",
        action="append",
        choices=kernels_settings.SUITES,
        help="a suite to run; may be repeated. All but cpu need a GPU (default: all)",
    )
    parser.add_argument(
        "--peers",
        type=_peer_names,
        metavar="NAMES",
        help=f"some of {','.join(PEERS)}, or none (default: those installed)",
    )
    parser.add_argument(
        "--random-peers", action="store_true", help="time the peers in the random suite too"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=kernels_settings.Settings.seed,
        help="the seed of the random suite (default: %(default)s)",
    )
    parser.add_argument(
        "--count",
        type=_positive_integer,
        default=kernels_settings.Settings.count,
        help="the cases in the random suite (default: %(default)s)",
    )
    _add_output_options(parser)
    parser.set_defaults(run=_run_kernels)


def _register_dask(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "dask",
        help="lazy calls, beside dask.array on the same cluster",
        description="Time lazy calls beside dask.array on the same cluster and chunks, "
        f"from the call to the result. {_VERDICTS}",
    )
    parser.add_argument(
        "--suite",
        action="append",
        choices=dask_settings.SUITES,
        help="a suite to run; may be repeated (default: all)",
    )
    _add_cluster_options(parser, dask_settings.Settings.repeats)
    parser.add_argument(
        "--shrink",
        type=_positive_integer,
        metavar="N",
        help="divide every length by N; the largest volume is 32 GiB at 1 "
        f"(default: {_by_workers(dask_settings.DEFAULT_SHRINK)})",
    )
    parser.add_argument(
        "--max-chunks",
        type=_positive_integer,
        metavar="N",
        help="leave out resident volumes of more than N chunks",
    )
    _add_output_options(parser)
    parser.set_defaults(run=_run_dask)


def _add_cluster_options(
    parser: argparse.ArgumentParser, repeats: int, workers: Sequence[str] = ("gpu", "cpu")
) -> None:
    parser.add_argument(
        "--workers",
        choices=workers,
        default="gpu",
        help="; ".join(f"{kind}: {_WORKERS[kind]}" for kind in workers) + " (default: gpu)",
    )
    parser.add_argument(
        "--repeats",
        type=_positive_integer,
        default=repeats,
        metavar="N",
        help="calls to take the median of; the first includes compiling (default: %(default)s)",
    )


def _by_workers(defaults: Mapping[str, object]) -> str:
    return ", ".join(f"{value} for {workers}" for workers, value in defaults.items())


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        type=Path,
        const=_STDOUT,
        metavar="FILE",
        help="write JSON to FILE; with no FILE, to stdout, and the tables to stderr",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf")
    parser.add_argument("--force", action="store_true", help="overwrite files that exist")


def _peer_names(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in PEERS:
            raise argparse.ArgumentTypeError(
                f"unknown peer {name!r}: give some of {','.join(PEERS)}, or none"
            )
    return names


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _run_kernels(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.kernels.run import run_kernels

    settings = kernels_settings.Settings(
        suites=tuple(arguments.suite or kernels_settings.SUITES),
        peers=arguments.peers,
        random_peers=arguments.random_peers,
        seed=arguments.seed,
        count=arguments.count,
    )
    return _run(lambda: run_kernels(settings), arguments)


def _run_dask(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.dask.run import run_dask

    settings = dask_settings.Settings(
        suites=tuple(arguments.suite or dask_settings.SUITES),
        workers=arguments.workers,
        shrink=arguments.shrink or dask_settings.DEFAULT_SHRINK[arguments.workers],
        repeats=arguments.repeats,
        max_chunks=arguments.max_chunks,
    )
    return _run(lambda: run_dask(settings), arguments)


def _run(benchmark: Callable[[], "Report"], arguments: argparse.Namespace) -> int:
    from mgreduce._bench.outputs import Outputs, run_and_report

    to_stdout = arguments.json == _STDOUT
    outputs = Outputs(
        json_file=None if to_stdout else arguments.json,
        json_to_stdout=to_stdout,
        plot_file=arguments.plot,
        overwrite=arguments.force,
    )
    try:
        report = run_and_report(benchmark, outputs)
    except BenchmarkError as error:
        print(f"mgreduce: error: {error}", file=sys.stderr)
        return 1
    return 1 if report.failures else 0
