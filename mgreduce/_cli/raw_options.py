"""The flags that describe a raw binary file."""

import argparse
import re
from typing import Any


def add_raw_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("raw binary files")
    group.add_argument("--shape", type=_shape, help="the lengths in C order, such as 64,512,512")
    group.add_argument("--dtype", help="a NumPy dtype, such as uint16, or '>u2' for big-endian")
    group.add_argument(
        "--offset", type=whole_number, default=0, metavar="BYTES", help="the size of a header"
    )


def raw_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"shape": arguments.shape, "dtype": arguments.dtype, "offset": arguments.offset}


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+( *[,x] *\d+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as 64,512,512")
    return tuple(map(int, re.findall(r"\d+", text)))
