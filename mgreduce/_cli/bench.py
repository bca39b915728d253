"""`mgreduce bench`: measure the library on this machine."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.kernels.settings import PEERS, SUITES, Settings

if TYPE_CHECKING:
    from mgreduce._bench.report import Report

_STDOUT = Path("-")


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser("bench", help="measure speed on this machine")
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    _register_kernels(benchmarks)


def _register_kernels(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "kernels",
        help="single calls, beside the memory floor and other libraries",
        description="Time single calls beside the memory floor and other libraries. "
        "A wrong value fails the run; a missed speed target is only reported.",
    )
    parser.add_argument(
        "--suite",
        action="append",
        choices=SUITES,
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
        default=Settings.seed,
        help="the seed of the random suite (default: %(default)s)",
    )
    parser.add_argument(
        "--count",
        type=_positive_integer,
        default=Settings.count,
        help="the cases in the random suite (default: %(default)s)",
    )
    _add_output_options(parser)
    parser.set_defaults(run=_run_kernels)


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

    settings = Settings(
        suites=tuple(arguments.suite or SUITES),
        peers=arguments.peers,
        random_peers=arguments.random_peers,
        seed=arguments.seed,
        count=arguments.count,
    )
    return _run(lambda: run_kernels(settings), arguments)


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
