"""The commands and their flags. It imports no Dask, so that `--help` and wrong usage are quick."""

import argparse
import re
from pathlib import Path

import mgreduce
from mgreduce._api.table import PERCENTILE_NAMES, STATISTICS
from mgreduce._cli import bench
from mgreduce._cli import flag_values as values

# Up to here float64 holds the demo's exact sums over one axis, and rounds the total only once.
MAX_DEMO_SIZE = 8192
# They skip NaN, which is what a file's missing values become.
DEFAULT_STATISTICS = ("count", "nanmin", "nanmax", "nanmean", "nanstd")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mgreduce", description="Array reductions at memory speed, on one GPU, many, or none."
    )
    parser.add_argument("--version", action="version", version=f"mgreduce {mgreduce.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in (_add_run, _add_reduce, _add_info, _add_demo, bench.register):
        add_command(subparsers)
    return parser


def _add_run(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a Dask or xarray script, with its reductions on mgreduce",
        description="Run a script as Python does, under mgreduce.accelerate().",
        usage="%(prog)s [-h] [--report] [--strict] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="all that follows is the script's"
    )
    parser.add_argument(
        "--report",
        action="store_true",
        help="at the end, print to stderr what was taken over and what was left to Dask",
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail where a reduction would be left to Dask"
    )


def _add_info(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show the GPUs and libraries, or what a file holds",
        description="Show the GPUs, the driver, the libraries' versions and what is missing. "
        "With FILE, show its variables, shapes, dtypes, axes and stored chunks.",
        allow_abbrev=False,
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="as `mgreduce reduce` takes it")
    _add_input_options(parser)
    parser.set_defaults(module="info")


def _add_demo(subparsers: argparse._SubParsersAction) -> None:
    summary = "sum a volume on a local cluster, check the results and print the speed"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "--size",
        type=values.number_from(1, MAX_DEMO_SIZE),
        default=512,
        help="edge length of the float32 cube (default: %(default)s)",
    )
    parser.add_argument(
        "--device",
        choices=("auto", "gpu", "cpu"),
        default="auto",
        help="kind of workers (default: GPUs where there are some)",
    )
    parser.set_defaults(module="demo")


def _add_reduce(subparsers: argparse._SubParsersAction) -> None:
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
        "Several names or a glob are joined, and Zarr may be at a remote address. Quote a glob "
        "that may match one file, so that it keeps its new axis",
    )
    _add_statistic_options(parser)
    _add_group_options(parser)
    _add_rolling_options(parser)
    _add_output_options(parser)
    _add_worker_options(parser)
    _add_input_options(parser)
    parser.set_defaults(module="reduce")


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
        help="read only an index or a slice, such as z=5, z=10:20 or 0=::2; with commas or "
        "repeated. One index takes the axis away, but other flags still number the file's axes",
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
        help="read the values as they are stored, with no scale, fill value, valid range or mask. "
        "That includes labels and weights, but not coordinates",
    )
    group.add_argument(
        "--decode",
        choices=("cpu", "gpu"),
        default="cpu",
        help="where to decompress FILE (default: cpu). gpu needs nvCOMP, and is only for files "
        "that you know to be intact",
    )
    group.add_argument(
        "--stat",
        action="extend",
        type=values.statistics,
        metavar="NAME",
        help=f"statistics, with commas or repeated (default: {', '.join(DEFAULT_STATISTICS)}). "
        f"Any of {', '.join(STATISTICS)}, {PERCENTILE_NAMES}",
    )
    group.add_argument(
        "--axis",
        action="append",
        help="the axes to reduce, by name or by number from 0, with commas or repeated "
        "(default: all)",
    )
    group.add_argument(
        "--weights",
        metavar="NAME",
        help="a variable of the file, or its cosine as in 'cos(lat)', "
        "to weigh sum, mean, average, var, std, rms, skew, kurtosis and their nan forms. "
        "Not with a product, a median or a percentile. An angle is in degrees, unless its units "
        "say radians",
    )
    group.add_argument(
        "--ddof",
        type=values.number_from(0),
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
        help="statistics for each whole number that occurs in a variable or a file, or for a part "
        "of the date, such as time.month. The parts are year, season, quarter, month, day, "
        "dayofyear, dayofweek, hour, minute and second",
    )
    group.add_argument(
        "--by-var", metavar="NAME", help="the variable, in a label file that holds several"
    )
    kind.add_argument(
        "--coarsen",
        action="append",
        metavar="AXIS=N",
        help="statistics of each N neighbours (default: nanmean); with commas or repeated. "
        "Other axes stay, unless --axis names them",
    )
    group.add_argument(
        "--boundary",
        choices=("trim", "pad"),
        help="where N doesn't divide the axis, leave the rest out or make it a short window",
    )
    kind.add_argument(
        "--histogram",
        type=values.number_from(1),
        metavar="N",
        help="counts, or sums of --weights, in N equal bins, without missing values. With --axis "
        "each slice gets its own, with the bins last",
    )
    group.add_argument(
        "--range",
        type=values.rising_pair,
        metavar="LOW,HIGH",
        help="the ends of the bins (default: the extremes, from a further read)",
    )


def _add_rolling_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rolling windows")
    group.add_argument(
        "--rolling",
        action="append",
        metavar="AXIS=N",
        help="statistics of the N values that end at each element (default: nanmean), but no "
        "median, percentile or index. With commas or repeated, a box along several axes, which has "
        "only sum, mean, min, max, their nan forms, ptp and count",
    )
    group.add_argument("--center", action="store_true", help="centre the window on its element")
    group.add_argument(
        "--min-count",
        type=values.number_from(1),
        metavar="N",
        help="a window with fewer values gives NaN (default: all that it can hold)",
    )
    group.add_argument(
        "--rolling-stat",
        type=values.statistic,
        metavar="NAME",
        help="take this statistic of each window first, and apply --stat, --axis, --by and the "
        "like to the result. Use nan forms there, to skip the windows that aren't full",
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
    group.add_argument(
        "--force",
        action="store_true",
        help="replace OUT and keep its permissions, unless it is an input or a non-Zarr folder",
    )
    group = parser.add_argument_group("pictures, with -o OUT.png")
    group.add_argument(
        "--contrast",
        type=values.percentiles,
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
        "--gpus", type=values.number_from(1), metavar="N", help="use N of this machine's GPUs"
    )
    cluster.add_argument(
        "--scheduler", metavar="ADDRESS", help="use a running Dask cluster, whose workers see FILE"
    )


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        action="append",
        default=[],
        type=values.storage_option,
        metavar="KEY=VALUE",
        help="for a remote address, as fsspec takes it, such as anon=true; may be repeated. "
        """VALUE is JSON or else text, so write 'key="123"' for text that looks like a number""",
    )
    group = parser.add_argument_group("raw binary files")
    group.add_argument(
        "--shape", type=values.shape, help="the lengths in C order, such as 64,512,512"
    )
    group.add_argument("--dtype", help="a NumPy dtype, such as uint16, or '>u2' for big-endian")
    group.add_argument(
        "--offset",
        type=values.number_from(0),
        default=0,
        metavar="BYTES",
        help="the size of a header",
    )
