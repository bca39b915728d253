"""Opens FILE as the flags say."""

import argparse
from typing import Any

from mgreduce._cli.errors import opening_file
from mgreduce._files import LabelledVolume, open_labelled
from mgreduce._files.addresses import Address
from mgreduce._files.joining.order_of_names import are_as_a_shell_sorts
from mgreduce._files.names import Matches


def input_options(arguments: argparse.Namespace) -> dict[str, Any]:
    raw = {"shape": arguments.shape, "dtype": arguments.dtype, "offset": arguments.offset}
    return raw | {"storage_options": dict(arguments.storage_option)}


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"raw": arguments.raw, "valid_range": arguments.valid_range}


def redacted(name: str) -> str:
    """A name as messages give it, without any password or token that an address holds."""
    return str(Address(name, {})) if "://" in name else name


def input_title(arguments: argparse.Namespace) -> str:
    first, *others = arguments.files
    return redacted(first) + (f" with {len(others):,} more" if others else "")


def open_variables(arguments: argparse.Namespace) -> dict[str, LabelledVolume]:
    """The variables that `--var` names, or else the file's default one."""
    name, *others = arguments.var or [None]
    options = input_options(arguments) | decoding_options(arguments)
    names = arguments.files
    # The shell has expanded any pattern, so names in its order are taken for the matches of one.
    names = Matches(names) if are_as_a_shell_sorts(names) else names
    with opening_file():
        first = open_labelled(names, var=name, decode=arguments.decode, **options)
        volumes = [first, *(first.sibling(other, decode=arguments.decode) for other in others)]
    return {volume.name: volume for volume in volumes}
