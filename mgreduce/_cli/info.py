"""`mgreduce info`: what this machine has and lacks, or what a file holds."""

import argparse
from pathlib import Path

import mgreduce
from mgreduce._cli.errors import CommandError, opening_file
from mgreduce._cli.raw_options import add_raw_options, raw_options


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show the GPUs and libraries, or what a file holds",
        description="Show the GPUs, the driver, the libraries' versions and what is missing. "
        "With FILE, show its variables, shapes, dtypes, axes and stored chunks.",
        allow_abbrev=False,
    )
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="a file to describe")
    add_raw_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.file is not None:
        with opening_file():
            description = mgreduce.describe(arguments.file, **raw_options(arguments))
        print(description)
    elif any(raw_options(arguments).values()):
        raise CommandError("--shape, --dtype and --offset describe a FILE, and none is given")
    else:
        from mgreduce._cli.machine import describe_machine

        print(describe_machine(), end="")
    return 0
