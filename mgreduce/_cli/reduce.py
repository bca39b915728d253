"""`mgreduce reduce`: statistics of a file."""

import argparse
import math
import re
from pathlib import Path

from mgreduce._api.table import (
    PAIR_STATISTICS,
    PERCENTILE_NAMES,
    STATISTICS,
    look_up,
    selects,
)
from mgreduce._cli.errors import CommandError
from mgreduce._cli.inputs import add_input_options, whole_number

# They skip NaN, which is what a file's missing values become.
DEFAULT_STATISTICS = ("count", "nanmin", "nanmax", "nanmean", "nanstd")
GOES_WITH = {"by_var": "by", "boundary": "coarsen", "range": "histogram", "cmap": "figure"}


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "reduce",
        help="compute statistics of a file",
        description="Compute statistics of a file, all from one read. "
        "Medians and percentiles are exact, and share further reads.",
        epilog="example: mgreduce reduce stack.tif --stat max --axis z -o projection.png",
        allow_abbrev=False,
    )
    # As from Python 3.14, so that -5,5 and -1=0:9 are values and not flags.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help=".npy, Zarr, HDF5, NetCDF, TIFF, a folder of TIFF slices, NIfTI, MRC or raw binary. "
        "Several names or a glob are joined, and Zarr may be at a remote address",
    )
    _add_statistic_options(parser)
    _add_group_options(parser)
    _add_output_options(parser)
    _add_worker_options(parser)
    add_input_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from mgreduce._cli.reduce_run import reduce_file

    _check_combination(arguments)
    # A standard deviation has no reproducible form.
    defaults = [
        name for name in DEFAULT_STATISTICS if name != "nanstd" or not arguments.reproducible
    ]
    names = arguments.stat or (["nanmean"] if arguments.coarsen else defaults)
    arguments.stat = list(dict.fromkeys(names))
    return reduce_file(arguments)


def _check_combination(arguments: argparse.Namespace) -> None:
    given = {
        key for key, value in vars(arguments).items() if value is not None and value is not False
    }
    for key, needed in GOES_WITH.items():
        if key in given and needed not in given:
            raise CommandError(f"--{key.replace('_', '-')} goes with --{needed}")
    is_png = arguments.output and arguments.output.suffix.lower() == ".png"
    for key in ("figure", "contrast"):
        if key in given and not is_png:
            raise CommandError(f"--{key} is for a picture: add -o with a name that ends in .png")
    if arguments.histogram and (given & {"stat", "fill_value"} or arguments.ddof):
        raise CommandError("--histogram gives counts, and takes no --stat, --ddof or --fill-value")
    unweighable = (name for name in arguments.stat or () if selects(name) or name.endswith("prod"))
    if "weights" in given and (name := next(unweighable, None)):
        raise CommandError(f"{name} takes no --weights: compute it in a command of its own")


def _add_statistic_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to compute")
    group.add_argument(
        "--var",
        action="append",
        metavar="NAME",
        help="the variable, in a file that holds several; may be repeated",
    )
    group.add_argument(
        "--select",
        action="append",
        metavar="AXIS=INDEX",
        help="read only an index or a slice, such as z=5, z=10:20 or 0=::2; may be repeated",
    )
    group.add_argument(
        "--valid-range",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="treat values outside the file's valid_range, valid_min or valid_max as missing "
        "(default: yes)",
    )
    group.add_argument(
        "--raw",
        action="store_true",
        help="read the values as they are stored, with no scale, fill value, valid range or mask",
    )
    group.add_argument(
        "--stat",
        action="extend",
        type=_statistics,
        metavar="NAME",
        help=f"statistics, with commas or repeated (default: {', '.join(DEFAULT_STATISTICS)}). "
        f"Any of {', '.join(STATISTICS)}, {PERCENTILE_NAMES}",
    )
    group.add_argument(
        "--axis", action="append", help="names or numbers, with commas or repeated (default: all)"
    )
    group.add_argument(
        "--weights",
        metavar="NAME",
        help="a variable of the file, or its cosine as in 'cos(lat)', "
        "to weigh sum, mean, average, var, std, rms, skew, kurtosis and their nan forms. "
        "Not with a product, a median or a percentile",
    )
    group.add_argument(
        "--ddof",
        type=whole_number,
        default=0,
        metavar="N",
        help="var and std divide by the count minus N (default: 0)",
    )
    group.add_argument(
        "--fill-value",
        type=int,
        metavar="N",
        help="the index that nanargmin and nanargmax give where all values are missing",
    )
    group.add_argument(
        "--reproducible", action="store_true", help="the same bits on any workers and devices"
    )


def _add_group_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("groups, windows and histograms")
    kind = group.add_mutually_exclusive_group()
    kind.add_argument(
        "--by",
        metavar="LABELS",
        help="statistics for each label of a variable or a file, "
        "or for a part of the date, such as time.month, time.year or time.season",
    )
    group.add_argument(
        "--by-var", metavar="NAME", help="the variable, in a label file that holds several"
    )
    kind.add_argument(
        "--coarsen",
        action="append",
        metavar="AXIS=N",
        help="statistics of each N neighbours (default: nanmean); may be repeated",
    )
    group.add_argument(
        "--boundary",
        choices=("trim", "pad"),
        help="where N doesn't divide the axis, leave the rest out or make it a short window",
    )
    kind.add_argument("--histogram", type=_bin_count, metavar="N", help="counts in N equal bins")
    group.add_argument(
        "--range",
        type=_range,
        metavar="LOW,HIGH",
        help="the ends of the bins (default: the extremes, from a further read)",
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
    group = parser.add_argument_group("pictures, with -o OUT.png")
    group.add_argument(
        "--contrast",
        type=_percentiles,
        metavar="LOW,HIGH",
        help="the percentiles at the ends of the scale, such as 0.1,99.9 (default: the extremes)",
    )
    group.add_argument("--figure", action="store_true", help="draw axes, titles and a colour bar")
    group.add_argument(
        "--cmap", metavar="NAME", help="matplotlib's colour map for --figure (default: viridis)"
    )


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


def _statistics(text: str) -> list[str]:
    return [_statistic(name.strip()) for name in text.split(",")]


def _statistic(name: str) -> str:
    try:
        # The library's advice on a statistic of two arrays is for Python.
        if name in PAIR_STATISTICS:
            raise ValueError(f"{name} takes two arrays, and the command reads one")
        return look_up(name).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers LOW,HIGH that rise")
    return low, high


def _percentiles(text: str) -> tuple[float, float]:
    low, high = _range(text)
    if low < 0 or high > 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not two percentiles, from 0 to 100")
    return low, high


def _bin_count(text: str) -> int:
    if (count := whole_number(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more bins")
    return count


def _gpu_count(text: str) -> int:
    if (count := whole_number(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more, or --device cpu for none")
    return count
