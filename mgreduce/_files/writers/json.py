"""A JSON object of nested lists, keyed by statistic. Several variables get an object each."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from mgreduce._files.writers.flat import SLAB_LENGTH, FlatArray, Spool, open_spool
from mgreduce._files.writers.layout import OutputLayout, Put


@contextmanager
def write_json(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    with (
        path.open("w", encoding="ascii") as file,
        json_to_stream(file, layouts, path.parent) as put,
    ):
        yield put


@contextmanager
def json_to_stream(
    stream: TextIO, layouts: Sequence[OutputLayout], folder: Path | None = None
) -> Iterator[Put]:
    """Writes nothing until all the blocks have come. They wait in `folder` if they are large."""
    with open_spool(layouts, folder) as spool:
        yield spool.put
        objects = {layout.source: _object(_members(layout, spool)) for layout in layouts}
        stream.writelines(_object(objects) if len(layouts) > 1 else objects[layouts[0].source])
        stream.write("\n")


def _members(layout: OutputLayout, spool: Spool) -> dict[str, Iterable[str]]:
    members: dict[str, Iterable[str]] = {
        v.statistic: _encode(spool.arrays[v.name], 0, layout.shape) for v in layout.variables
    }
    return members | {key: [json.dumps(array.tolist())] for key, array in layout.legend.items()}


def _object(members: Mapping[str, Iterable[str]]) -> Iterator[str]:
    for number, (key, pieces) in enumerate(members.items()):
        yield f"{', ' if number else '{'}{json.dumps(key)}: "
        yield from pieces
    yield "}"


def _encode(array: FlatArray, start: int, shape: tuple[int, ...]) -> Iterator[str]:
    """The part of `array` that begins at `start` and has `shape`, a slab at a time."""
    if (size := math.prod(shape)) <= SLAB_LENGTH:
        yield _dumps(array.read(start, start + size).reshape(shape))
        return
    row_size = size // shape[0]
    step = max(SLAB_LENGTH // row_size, 1) * row_size
    for at in range(start, start + size, step):
        yield "[" if at == start else ", "
        if row_size > SLAB_LENGTH:
            yield from _encode(array, at, shape[1:])
        else:
            rows = array.read(at, min(at + step, start + size)).reshape(-1, *shape[1:])
            yield _dumps(rows)[1:-1]
    yield "]"


def _dumps(values: np.ndarray) -> str:
    text = json.dumps(values.tolist(), default=lambda z: {"real": z.real, "imag": z.imag})
    # Python writes these bare, which JSON doesn't allow.
    return text if np.isfinite(values).all() else re.sub("NaN|-?Infinity", r'"\g<0>"', text)
