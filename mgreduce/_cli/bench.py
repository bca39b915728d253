"""`mgreduce bench`: measure the library on this machine."""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from mgreduce._cli.flag_values import number_from

_Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# The benchmarks' own tables have these names too, but are slow to import.
SUITES = {
    "kernels": (
        *("sum", "everyday", "random", "family", "multi", "expression", "groups", "quantiles"),
        *("along", "analyses", "reproducible", "table", "overhead", "cpu"),
    ),
    "dask": (
        *("resident", "growth", "file", "stats", "pipelines", "chains", "groups", "quantiles"),
        "scripts",
    ),
    "scaling": ("strong", "weak", "calls"),
    "files": ("speed", "memory", "decoding", "decoders", "command", "snapshots"),
}
_FORMATS = ("zarr", "hdf5", "tiff", "npy")
_PEERS = ("cupy", "torch", "jax")
# The largest volume takes 32 GiB at full size, and 512 MiB at a quarter of each length.
_SHRINK = {"gpu": 1, "cpu": 4}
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
    for name, benchmark in benchmarks.choices.items():
        setting_names = list(vars(benchmark.parse_args([])))
        benchmark.set_defaults(run=partial(_run, name, setting_names))
        _add_output_options(benchmark)


def _register_kernels(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "kernels",
        help="single calls, beside the memory floor and other libraries",
        description=f"Time single calls beside the memory floor and other libraries. {_VERDICTS}",
    )
    _add_choice(parser, "suite", SUITES["kernels"], ". All but cpu need a GPU")
    _add_match(
        parser,
        "run only the cases whose name has TEXT, such as 'argmax' or 'axis 0'; "
        "may be repeated. In the cpu suite, a heading counts too. overhead runs whole",
    )
    parser.add_argument(
        "--peers",
        type=_peer_names,
        metavar="NAMES",
        help=f"the peers on a GPU: some of {','.join(_PEERS)}, or none (default: those installed)",
    )
    parser.add_argument(
        "--random-peers", action="store_true", help="time the peers in the random suite too"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the seed of the random suite (default: %(default)s)",
    )
    parser.add_argument(
        "--count",
        type=number_from(1),
        default=36,  # Enough for every statistic to come up.
        help="the cases in the random suite (default: %(default)s)",
    )


def _register_dask(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "dask",
        help="lazy calls, beside dask.array on the same cluster",
        description="Time lazy calls beside dask.array on the same cluster and chunks, "
        f"from the call to the result. {_VERDICTS}",
    )
    _add_choice(parser, "suite", SUITES["dask"])
    _add_cluster_options(parser, repeats=5)
    parser.add_argument(
        "--shrink",
        type=number_from(1),
        metavar="N",
        help="divide every length by N; the largest volume is 32 GiB at 1 "
        f"(default: {_by_workers(_SHRINK)})",
    )
    parser.add_argument(
        "--max-chunks",
        type=number_from(1),
        metavar="N",
        help="leave out resident volumes of more than N chunks",
    )
    _add_match(
        parser,
        "in the scripts suite, run only the rows whose name has TEXT, such as 'Threads', "
        "'anomalies' or 'Threads: anomalies'; may be repeated",
    )


def _register_scaling(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "scaling",
        help="strong and weak scaling over GPUs, beside a cost model",
        description="Time a sum of resident chunks on a cluster of each size, beside dask.array, "
        f"a cost model and its projection, and a call that has nothing to read. {_VERDICTS}",
    )
    parser.add_argument(
        "--gpus",
        type=_counts,
        default=(1,),
        metavar="COUNTS",
        help="the numbers of workers, such as 1,2,4,8 (default: 1)",
    )
    _add_choice(parser, "suite", SUITES["scaling"])
    _add_cluster_options(parser, repeats=5, workers=tuple(_WORKERS))
    parser.add_argument(
        "--size",
        type=_size,
        help="the whole volume in strong scaling, and each worker's part in weak scaling "
        "(default: up to 32GiB, as half of the GPUs' memory allows, or 512MiB for cpu)",
    )


def _register_files(benchmarks: _Subparsers) -> None:
    parser = benchmarks.add_parser(
        "files",
        help="statistics of .npy, Zarr, HDF5 and TIFF files, plain and compressed",
        description="Time four statistics of a plain file beside dask.array, and of a compressed "
        "one beside decoding alone, and by each decoder. "
        "Compare peak memory with that for a tenth of the file, and the "
        "command's default device with the others. Time the mean of many snapshots beside "
        "dask.array. Files are written one case at a time "
        f"to the temporary folder (TMPDIR), and removed. {_VERDICTS}",
    )
    _add_choice(parser, "suite", SUITES["files"])
    _add_choice(parser, "format", _FORMATS)
    _add_cluster_options(parser, repeats=3)
    parser.add_argument(
        "--size",
        type=_size,
        default="4GiB",
        help="the size of each file (default: %(default)s)",
    )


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


def _add_match(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("--match", action="append", default=[], metavar="TEXT", help=description)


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
        default="tcp",
        help="how the client and the workers talk; ucx needs its extra (default: tcp)",
    )
    parser.add_argument(
        "--repeats",
        type=number_from(1),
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
        const=Path("-"),
        metavar="FILE",
        help="write JSON to FILE; with no FILE, to stdout, and the tables to stderr",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf")
    parser.add_argument("--force", action="store_true", help="overwrite files that exist")


def _peer_names(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in _PEERS:
            raise argparse.ArgumentTypeError(
                f"unknown peer {name!r}: give some of {','.join(_PEERS)}, or none"
            )
    return names


def _counts(text: str) -> tuple[int, ...]:
    return tuple(sorted({number_from(1)(count) for count in text.split(",")}))


def _size(text: str) -> int:
    from dask.utils import parse_bytes  # Imported late, so that --help needs no Dask.

    with contextlib.suppress(ValueError, OverflowError):
        if (size := parse_bytes(text)) >= _MIN_SIZE:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size of 1KiB or more, such as 512MiB")


def _run(benchmark: str, setting_names: Sequence[str], arguments: argparse.Namespace) -> int:
    from mgreduce._bench.machine import BenchmarkError
    from mgreduce._bench.report import Settings
    from mgreduce._bench.runner import run

    settings = Settings(**{name: getattr(arguments, name) for name in setting_names})
    # A choice that is repeated counts once, and none stands for all.
    settings.suites = tuple(dict.fromkeys(settings.suites or SUITES[benchmark]))
    if benchmark == "files":
        settings.formats = tuple(dict.fromkeys(settings.formats or _FORMATS))
    if benchmark == "dask":
        settings.shrink = settings.shrink or _SHRINK[settings.workers]
    try:
        return 0 if run(benchmark, settings, arguments.json, arguments.plot, arguments.force) else 1
    except BenchmarkError as error:
        print(f"mgreduce: error: {error}", file=sys.stderr)
        return 1
