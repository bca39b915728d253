"""`mgreduce reduce`: statistics of a file."""

import argparse
from pathlib import Path

from mgreduce._cli.raw_options import add_raw_options, whole_number
from mgreduce._statistics.table import PAIR_STATISTICS, PERCENTILE_NAMES, STATISTICS, look_up

# They skip NaN, which is what a file's missing values become.
DEFAULT_STATISTICS = ("count", "nanmin", "nanmax", "nanmean", "nanstd")


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "reduce",
        help="compute statistics of a file",
        description="Compute statistics of a file, all from one read. "
        "Medians and percentiles are exact, and share further reads.",
        epilog="example: mgreduce reduce stack.tif --stat max --axis z -o projection.png",
        allow_abbrev=False,
    )
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help=".npy, Zarr, HDF5, NetCDF, TIFF, a folder of TIFF slices, NIfTI, MRC or raw binary",
    )
    _add_statistic_options(parser)
    _add_output_options(parser)
    _add_worker_options(parser)
    add_raw_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from mgreduce._cli.reduce_run import reduce_file

    # A standard deviation has no reproducible form.
    defaults = [
        name for name in DEFAULT_STATISTICS if name != "nanstd" or not arguments.reproducible
    ]
    return reduce_file(arguments, arguments.stat or defaults)


def _add_statistic_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to compute")
    group.add_argument("--var", metavar="NAME", help="the variable, in a file that holds several")
    group.add_argument(
        "--valid-range",
        action="store_true",
        help="treat values outside the file's valid_range, valid_min or valid_max as missing",
    )
    group.add_argument(
        "--stat",
        action="append",
        type=_statistic,
        metavar="NAME",
        help=f"a statistic; may be repeated (default: {', '.join(DEFAULT_STATISTICS)}). "
        f"One of {', '.join(STATISTICS)}, {PERCENTILE_NAMES}",
    )
    group.add_argument(
        "--axis", action="append", help="a name or a number; may be repeated (default: all)"
    )
    group.add_argument(
        "--weights",
        metavar="NAME",
        help="a variable of the file, or its cosine as in 'cos(lat)', "
        "to weight mean, average, var, std, rms, skew, kurtosis and their nan forms. "
        "Not with a median or a percentile",
    )
    group.add_argument(
        "--ddof",
        type=whole_number,
        default=0,
        metavar="N",
        help="var and std divide by the count minus N (default: 0)",
    )
    group.add_argument(
        "--reproducible", action="store_true", help="the same bits on any workers and devices"
    )


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output, by default a table")
    group.add_argument("--json", action="store_true", help="print one object, keyed by statistic")
    group.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="write .npy, .npz, .zarr, .nc, .tif, .csv, .json or .png",
    )
    group.add_argument("--force", action="store_true", help="replace OUT if it exists")


def _add_worker_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where to run")
    group.add_argument(
        "--device",
        choices=("auto", "gpu", "cpu"),
        default="auto",
        help="default: auto, which uses GPUs for a large file and on dask-cuda workers",
    )
    cluster = group.add_mutually_exclusive_group()
    cluster.add_argument(
        "--gpus", type=_gpu_count, metavar="N", help="use N of this machine's GPUs"
    )
    cluster.add_argument(
        "--scheduler", metavar="ADDRESS", help="use a running Dask cluster, whose workers see FILE"
    )


def _statistic(name: str) -> str:
    try:
        # The library's advice on a statistic of two arrays is for Python.
        if name in PAIR_STATISTICS:
            raise ValueError(f"{name} takes two arrays, and the command reads one")
        return look_up(name).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _gpu_count(text: str) -> int:
    if (count := whole_number(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more, or --device cpu for none")
    return count
