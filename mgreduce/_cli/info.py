"""`mgreduce info`: what this machine has and lacks, or what a file holds."""

import argparse

import mgreduce
from mgreduce._cli.errors import CommandError, opening_file
from mgreduce._cli.inputs import add_input_options, input_options


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show the GPUs and libraries, or what a file holds",
        description="Show the GPUs, the driver, the libraries' versions and what is missing. "
        "With FILE, show its variables, shapes, dtypes, axes and stored chunks.",
        allow_abbrev=False,
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="as `mgreduce reduce` takes it")
    add_input_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.files:
        with opening_file():
            description = mgreduce.describe(arguments.files, **input_options(arguments))
        print(description)
    elif any(input_options(arguments).values()):
        raise CommandError("these flags say how to read a FILE, and none is given")
    else:
        from mgreduce._cli.machine import describe_machine

        print(describe_machine(), end="")
    return 0
