"""Turns a caller's names, lists, patterns and addresses into a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from mgreduce._files.addresses import Address
from mgreduce._files.errors import MissingFileError, printable
from mgreduce._files.joining.order_of_names import in_natural_order

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]


class Matches(tuple[str, ...]):
    """Names that count as the matches of one pattern, so that their order means nothing."""

    __slots__ = ()


class NamedFiles(NamedTuple):
    # At least one. A list keeps its order, and the matches of a pattern are in natural order.
    files: list[Path | Address]
    # For each file, the number of the name or pattern that gave it.
    ranks: list[int]
    # Whether they form a series, as even a single match of a pattern does.
    is_series: bool


def named_files(names: Names, storage_options: Mapping[str, Any] | None) -> NamedFiles:
    listed = [names] if isinstance(names, str | os.PathLike) else names
    expanded = [_expand(os.fspath(name), storage_options or {}) for name in listed]
    if not expanded:
        raise ValueError("the list of files is empty")
    groups = [item if isinstance(item, list) else [item] for item in expanded]
    if isinstance(names, Matches | set | frozenset):
        groups = [[file for group in groups for file in group]]
    files = [file for group in groups for file in in_natural_order(group)]
    _require_distinct(files)
    ranks = [rank for rank, group in enumerate(groups) for _ in group]
    return NamedFiles(files, ranks, len(files) > 1 or isinstance(expanded[0], list))


def _require_distinct(files: Sequence[Path | Address]) -> None:
    """Raises if a file is named twice. Two links may share a target, as they do in git-annex."""
    seen: dict[str, Path | Address] = {}
    for file in files:
        identity = _identity(file)
        if identity in seen:
            raise _named_twice(seen[identity], file)
        seen[identity] = file
    for link in (file for file in files if isinstance(file, Path) and os.path.islink(file)):  # noqa: PTH114
        if (target := seen.get(os.path.realpath(link), link)) != link:
            raise _named_twice(target, link)


def _identity(file: Path | Address) -> str:
    if isinstance(file, Address):
        return file.url.rstrip("/")
    return os.path.join(os.path.realpath(file.parent), file.name)  # noqa: PTH118


def _named_twice(file: Path | Address, other: Path | Address) -> ValueError:
    also = "" if str(file) == str(other) else f", the second time as {other}"
    return ValueError(printable(f"{file} is named twice{also}"))


def _expand(name: str, storage_options: Mapping[str, Any]) -> Path | Address | list[Path | Address]:
    """One file, or a list of the matches if the name is a pattern."""
    if not os.path.lexists(name):
        # A Path keeps only one of an address's two slashes.
        if local := re.fullmatch(r"(?i)file:(?=/)(?://?localhost(?=/)|//)?(.*)", name):
            name = unquote(local[1])
        elif remote := re.fullmatch(r"(\w[\w+:]+)://?(.*)", name):
            return Address(f"{remote[1].lower()}://{remote[2]}", dict(storage_options))
    # Path's own method raises RuntimeError for a name such as ~draft.tif.
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    # Only the part of the path that doesn't exist as written can be a pattern.
    existing = next(filter(os.path.lexists, (path, *path.parents)))
    if not glob.has_magic(pattern := str(path.relative_to(existing))):
        return path
    # Unlike Path.glob, this leaves out hidden files, such as macOS's ._name.tif.
    if matches := glob.glob(pattern, root_dir=existing, recursive=True):  # noqa: PTH207
        return [existing / match for match in set(matches)]
    raise MissingFileError(f"{path} does not exist, and as a pattern it matches no file")
