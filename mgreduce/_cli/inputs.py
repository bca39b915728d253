"""FILE, and the flags that say how to read it."""

import argparse
import json
import re
from typing import Any

from mgreduce._cli.errors import opening_file
from mgreduce._files import LabelledVolume, open_labelled
from mgreduce._files.addresses import Address
from mgreduce._files.joining.order_of_names import are_as_a_shell_sorts
from mgreduce._files.names import Matches


def add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        action="append",
        default=[],
        type=_storage_option,
        metavar="KEY=VALUE",
        help="for a remote address, as fsspec takes it, such as anon=true; may be repeated",
    )
    group = parser.add_argument_group("raw binary files")
    group.add_argument("--shape", type=_shape, help="the lengths in C order, such as 64,512,512")
    group.add_argument("--dtype", help="a NumPy dtype, such as uint16, or '>u2' for big-endian")
    group.add_argument(
        "--offset", type=whole_number, default=0, metavar="BYTES", help="the size of a header"
    )


def input_options(arguments: argparse.Namespace) -> dict[str, Any]:
    raw = {"shape": arguments.shape, "dtype": arguments.dtype, "offset": arguments.offset}
    return raw | {"storage_options": dict(arguments.storage_option)}


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"raw": arguments.raw, "valid_range": arguments.valid_range}


def shown(name: str) -> str:
    """For messages, since an address may hold a password or a token."""
    return str(Address(name, {})) if "://" in name else name


def input_title(arguments: argparse.Namespace) -> str:
    first, *others = arguments.files
    return shown(first) + (f" with {len(others):,} more" if others else "")


def open_variables(arguments: argparse.Namespace) -> dict[str, LabelledVolume]:
    """Those of `--var`, by name."""
    name, *others = arguments.var or [None]
    options = input_options(arguments) | decoding_options(arguments)
    names = arguments.files
    # The shell has expanded any pattern, so names in its order are taken for the matches of one.
    names = Matches(names) if are_as_a_shell_sorts(names) else names
    with opening_file():
        first = open_labelled(names, var=name, **options)
        volumes = [first, *map(first.sibling, others)]
    return {volume.name: volume for volume in volumes}


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+( *[,x] *\d+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as 64,512,512")
    return tuple(map(int, re.findall(r"\d+", text)))


def _storage_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):  # The text may be a secret, so it isn't repeated.
        raise argparse.ArgumentTypeError("give KEY=VALUE, such as anon=true")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value
