"""`mgreduce demo`: sum a volume on a local cluster, check the results and print the speed."""

import argparse
import sys

# Up to here float64 holds the exact sums over one axis, and rounds the total only once.
MAX_SIZE = 8192


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "sum a volume on a local cluster, check the results and print the speed"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "--size",
        type=_edge_length,
        default=512,
        help="edge length of the float32 cube (default: %(default)s)",
    )
    parser.add_argument(
        "--device",
        choices=("auto", "gpu", "cpu"),
        default="auto",
        help="kind of workers (default: GPUs where there are some)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from mgreduce._cli.demo_run import sum_and_report

    if sum_and_report(arguments.size, arguments.device):
        return 0
    print("mgreduce: error: a sum is more than 1 ulp from the exact value", file=sys.stderr)
    return 1


def _edge_length(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_SIZE}")
    return int(text)
