"""`mgreduce bench`: measure the library on this machine."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from dask.utils import parse_bytes

from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.settings import (
    DASK_SHRINK,
    FILES_SIZE,
    PEERS,
    DaskSettings,
    FilesSettings,
    KernelsSettings,
    ScalingSettings,
)

if TYPE_CHECKING:
    from mgreduce._bench.report import Report

_Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_Settings = TypeVar("_Settings")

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
    for add in (_register_kernels, _register_dask, _register_scaling, _register_files):
        add(benchmarks)
    for benchmark in benchmarks.choices.values():
        _add_output_options(benchmark)


def _register_kernels(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "kernels",
        help="single calls, beside the memory floor and other libraries",
        description=f"Time single calls beside the memory floor and other libraries. {_VERDICTS}",
    )
    _add_choice(parser, "suite", KernelsSettings.suites, ". All but cpu need a GPU")
    parser.add_argument(
        "--match",
        action="append",
        metavar="TEXT",
        help="run only the cases whose name has TEXT, such as 'argmax' or 'axis 0'; "
        "may be repeated. In the cpu suite, a heading counts too. overhead runs whole",
    )
    parser.add_argument(
        "--peers",
        type=_peer_names,
        metavar="NAMES",
        help=f"the peers on a GPU: some of {','.join(PEERS)}, or none (default: those installed)",
    )
    parser.add_argument(
        "--random-peers", action="store_true", help="time the peers in the random suite too"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=KernelsSettings.seed,
        help="the seed of the random suite (default: %(default)s)",
    )
    parser.add_argument(
        "--count",
        type=_positive_integer,
        default=KernelsSettings.count,
        help="the cases in the random suite (default: %(default)s)",
    )
    parser.set_defaults(run=_run_kernels)


def _register_dask(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "dask",
        help="lazy calls, beside dask.array on the same cluster",
        description="Time lazy calls beside dask.array on the same cluster and chunks, "
        f"from the call to the result. {_VERDICTS}",
    )
    _add_choice(parser, "suite", DaskSettings.suites)
    _add_cluster_options(parser, DaskSettings.repeats)
    parser.add_argument(
        "--shrink",
        type=_positive_integer,
        metavar="N",
        help="divide every length by N; the largest volume is 32 GiB at 1 "
        f"(default: {_by_workers(DASK_SHRINK)})",
    )
    parser.add_argument(
        "--max-chunks",
        type=_positive_integer,
        metavar="N",
        help="leave out resident volumes of more than N chunks",
    )
    parser.set_defaults(run=_run_dask)


def _register_scaling(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "scaling",
        help="strong and weak scaling over GPUs, beside a cost model",
        description="Time a sum of resident chunks on a cluster of each size, beside dask.array, "
        f"a cost model and its projection. {_VERDICTS}",
    )
    parser.add_argument(
        "--gpus",
        type=_counts,
        metavar="COUNTS",
        help="the numbers of workers, such as 1,2,4,8 (default: 1)",
    )
    _add_choice(parser, "suite", ScalingSettings.suites)
    _add_cluster_options(parser, ScalingSettings.repeats, tuple(_WORKERS))
    parser.add_argument(
        "--size",
        type=_size,
        help="the whole volume in strong scaling, and each worker's part in weak scaling "
        "(default: up to 32GiB, as half of the GPUs' memory allows, or 512MiB for cpu)",
    )
    parser.set_defaults(run=_run_scaling)


def _register_files(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "files",
        help="statistics of .npy, Zarr, HDF5 and TIFF files, plain and compressed",
        description="Time four statistics of a plain file beside dask.array, and of a compressed "
        "one beside decoding alone. Compare peak memory with that for a tenth of the file, and the "
        "command's default device with the others. Files are written one at a time "
        f"to the temporary folder (TMPDIR), and removed. {_VERDICTS}",
    )
    _add_choice(parser, "suite", FilesSettings.suites)
    _add_choice(parser, "format", FilesSettings.formats)
    _add_cluster_options(parser, FilesSettings.repeats)
    parser.add_argument(
        "--size",
        type=_size,
        default=FILES_SIZE,
        help="the size of each file (default: %(default)s)",
    )
    parser.set_defaults(run=_run_files)


def _add_choice(
    parser: argparse.ArgumentParser, noun: str, choices: Sequence[str], remark: str = ""
) -> None:
    parser.add_argument(
        f"--{noun}",
        action="append",
        dest=f"{noun}s",
        choices=choices,
        help=f"a {noun} to run; may be repeated{remark} (default: all)",
    )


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
        "--protocol",
        choices=("tcp", "ucx"),
        help="how the client and the workers talk; ucx needs its extra (default: tcp)",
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

    return _run(run_kernels, KernelsSettings, arguments, match=tuple(arguments.match or ()))


def _run_dask(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.dask.run import run_dask

    shrink = arguments.shrink or DASK_SHRINK[arguments.workers]
    return _run(run_dask, DaskSettings, arguments, shrink=shrink)


def _run_scaling(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.scaling.run import default_sizes, run_scaling

    counts = arguments.gpus or ScalingSettings.gpus
    size, arguments.weak_size = default_sizes(arguments.workers, counts)
    if arguments.size:
        size = arguments.weak_size = arguments.size
    return _run(run_scaling, ScalingSettings, arguments, size=size)


def _run_files(arguments: argparse.Namespace) -> int:
    from mgreduce._bench.files.run import run_files

    return _run(run_files, FilesSettings, arguments)


def _given(kind: type, arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that are fields of `kind`. A choice that is repeated counts once."""
    options = {field.name: getattr(arguments, field.name) for field in fields(kind)}
    return {
        name: tuple(dict.fromkeys(value)) if isinstance(value, list) else value
        for name, value in options.items()
        if value is not None
    }


def _run(
    benchmark: Callable[[_Settings], "Report"],
    kind: type[_Settings],
    arguments: argparse.Namespace,
    **worked_out: Any,
) -> int:
    from mgreduce._bench.outputs import Outputs, run_and_report

    settings = kind(**_given(kind, arguments) | worked_out)
    to_stdout = arguments.json == _STDOUT
    outputs = Outputs(
        json_file=None if to_stdout else arguments.json,
        json_to_stdout=to_stdout,
        plot_file=arguments.plot,
        overwrite=arguments.force,
    )
    try:
        report = run_and_report(lambda: benchmark(settings), outputs)
    except BenchmarkError as error:
        print(f"mgreduce: error: {error}", file=sys.stderr)
        return 1
    return 1 if report.failures else 0
