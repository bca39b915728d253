"""`mgreduce bench`: measure the library on this machine."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from dask.utils import parse_bytes

from mgreduce._bench.dask import settings as dask_settings
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.files import settings as files_settings
from mgreduce._bench.kernels import settings as kernels_settings
from mgreduce._bench.kernels.settings import PEERS
from mgreduce._bench.scaling import settings as scaling_settings

if TYPE_CHECKING:
    from mgreduce._bench.report import Report

_Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_STDOUT = Path("-")
_MIN_SIZE = 1024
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
    _register_scaling(benchmarks)
    _register_files(benchmarks)


def _register_kernels(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "kernels",
        help="single calls, beside the memory floor and other libraries",
        description=f"Time single calls beside the memory floor and other libraries. {_VERDICTS}",
    )
    _add_choice(parser, "suite", kernels_settings.SUITES, ". All but cpu need a GPU")
    parser.add_argument(
        "--match",
        action="append",
        metavar="TEXT",
        help="run only the cases whose name has TEXT, such as 'argmax' or 'axis 0'; "
        "may be repeated. The suites overhead and cpu run whole",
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
    _add_choice(parser, "suite", dask_settings.SUITES)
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


def _register_scaling(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "scaling",
        help="strong and weak scaling over GPUs, beside a cost model",
        description="Time a sum of resident chunks on a cluster of each size, beside a cost model "
        "and its projection. A wrong value fails the run.",
    )
    parser.add_argument(
        "--gpus",
        type=_counts,
        default=scaling_settings.Settings.gpus,
        metavar="COUNTS",
        help="the numbers of workers, such as 1,2,4,8 (default: 1)",
    )
    _add_choice(parser, "suite", scaling_settings.SUITES)
    _add_cluster_options(parser, scaling_settings.Settings.repeats, tuple(_WORKERS))
    parser.add_argument(
        "--size",
        type=_size,
        help="the whole volume in strong scaling, and each worker's part in weak scaling "
        f"(default: {_by_workers(scaling_settings.DEFAULT_SIZE)})",
    )
    _add_output_options(parser)
    parser.set_defaults(run=_run_scaling)


def _register_files(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "files",
        help="statistics of Zarr, HDF5 and TIFF files, beside dask.array",
        description="Time four statistics of a file beside dask.array with the same library, and "
        "compare peak memory with that for a tenth of the file. Files are written one at a time "
        f"to the temporary folder (TMPDIR), and removed. {_VERDICTS}",
    )
    _add_choice(parser, "suite", files_settings.SUITES)
    _add_choice(parser, "format", files_settings.FORMAT_NAMES)
    _add_cluster_options(parser, files_settings.Settings.repeats)
    parser.add_argument(
        "--size",
        type=_size,
        default=files_settings.DEFAULT_SIZE,
        help="the size of each file (default: %(default)s)",
    )
    _add_output_options(parser)
    parser.set_defaults(run=_run_files)


def _add_choice(
    parser: argparse.ArgumentParser, noun: str, choices: Sequence[str], remark: str = ""
) -> None:
    parser.add_argument(
        f"--{noun}",
        action="append",
        choices=choices,
        help=f"a {noun} to run; may be repeated{remark} (default: all)",
    )


def _chosen(given: Sequence[str] | None, choices: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(given or choices))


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


def _counts(text: str) -> tuple[int, ...]:
    return tuple(sorted({_positive_integer(count) for count in text.split(",")}))


def _size(text: str) -> int:
    with contextlib.suppress(ValueError, OverflowError):
        if (size := parse_bytes(text)) >= _MIN_SIZE:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size of 1KiB or more, such as 512MiB")


def _run_kernels(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.kernels.run import run_kernels

    settings = kernels_settings.Settings(
        suites=_chosen(arguments.suite, kernels_settings.SUITES),
        peers=arguments.peers,
        random_peers=arguments.random_peers,
        seed=arguments.seed,
        count=arguments.count,
        match=tuple(arguments.match or ()),
    )
    return _run(lambda: run_kernels(settings), arguments)


def _run_dask(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.dask.run import run_dask

    settings = dask_settings.Settings(
        suites=_chosen(arguments.suite, dask_settings.SUITES),
        workers=arguments.workers,
        shrink=arguments.shrink or dask_settings.DEFAULT_SHRINK[arguments.workers],
        repeats=arguments.repeats,
        max_chunks=arguments.max_chunks,
    )
    return _run(lambda: run_dask(settings), arguments)


def _run_scaling(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.scaling.run import run_scaling

    settings = scaling_settings.Settings(
        size=arguments.size or _size(scaling_settings.DEFAULT_SIZE[arguments.workers]),
        gpus=arguments.gpus,
        suites=_chosen(arguments.suite, scaling_settings.SUITES),
        workers=arguments.workers,
        repeats=arguments.repeats,
    )
    return _run(lambda: run_scaling(settings), arguments)


def _run_files(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.files.run import run_files

    settings = files_settings.Settings(
        size=arguments.size,
        suites=_chosen(arguments.suite, files_settings.SUITES),
        formats=_chosen(arguments.format, files_settings.FORMAT_NAMES),
        workers=arguments.workers,
        repeats=arguments.repeats,
    )
    return _run(lambda: run_files(settings), arguments)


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
