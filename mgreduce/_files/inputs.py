"""The contents of whatever a caller names: one file, or several as one."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from mgreduce._files.contents import Contents
from mgreduce._files.decoding import IN_FULL, Decoding
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.choice import read_file, resolved
from mgreduce._files.joining.join import joined
from mgreduce._files.names import Names, named_files


def read_contents(
    names: Names,
    shape: tuple[int, ...] | None,
    dtype: DTypeLike | None,
    offset: int,
    storage_options: Mapping[str, Any] | None,
    decoding: Decoding = IN_FULL,
) -> Contents:
    (head, *others), ranks, is_series = named_files(names, storage_options)
    first = read_file(head, shape, dtype, offset, decoding)
    if not is_series:
        return first
    # Each file of an OME-TIFF set opens as all of them, so a join would repeat every value.
    linked = {path for variable in first.variables for path in files_behind(variable.source)}
    linked -= {first.path}
    for other in others:
        if linked and isinstance(other, Path) and resolved(other) in linked:
            raise UnreadableFileError(f"{first.path} already includes {other}: open it alone")
    return joined(
        [first, *(read_file(other, shape, dtype, offset, decoding) for other in others)], ranks
    )


def files_behind(part: object) -> Iterator[Path]:
    """Sources are records, which hold their paths directly, in stamps or in other sources."""
    if isinstance(part, dict):
        yield from files_behind(tuple(part.values()))
    elif isinstance(part, Path):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from files_behind(inner)
