"""CSV with a row for each position, and a column for each axis and each variable."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mgreduce._files.times import is_time
from mgreduce._files.writers.flat import Spool, open_spool
from mgreduce._files.writers.layout import OutputAxis, OutputLayout, Put, on_shared_axes
from mgreduce._files.writers.text import as_text, date_texts

ROWS_AT_ONCE = 2**13
# Many spreadsheets start a new cell at a semicolon too, whatever the quotes say.
FORMULA_START = re.compile(r'(^|[;,])(?=[\s"]*[-+=@＝＋－＠])')


@contextmanager
def write_csv(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    layout = on_shared_axes(layouts)
    with open_spool([layout], path.parent) as spool:
        yield spool.put
        notes = [_extra_columns(axis) for axis in layout.axes]
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            for start in range(0, max(layout.size, 1), ROWS_AT_ONCE):
                stop = min(start + ROWS_AT_ONCE, layout.size)
                names, columns = zip(*_columns(layout, notes, spool, start, stop), strict=True)
                if not start:
                    writer.writerow(FORMULA_START.sub(r"\1'", name) for name in names)
                writer.writerows(zip(*map(as_text, columns), strict=True))


def _extra_columns(axis: OutputAxis) -> dict[str, np.ndarray]:
    """An axis's dates or bounds, by the endings of their columns' names."""
    dates = None if axis.coordinates is None else date_texts(axis.coordinates, axis.attributes)
    return axis.bounds | ({} if dates is None else {"date": np.array(dates, object)})


def _columns(
    layout: OutputLayout, notes: list[dict[str, np.ndarray]], spool: Spool, start: int, stop: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each column's name and values. Dates and bounds come last, so they shift none."""
    indices = layout.unravel(np.arange(start, stop))
    for axis, along in zip(layout.axes, indices, strict=True):
        yield axis.name, axis.labels(along)
    results = {name: array.read(start, stop) for name, array in spool.arrays.items()}
    for name, values in results.items():
        if values.dtype.kind == "c":
            yield from [(f"{name}.real", values.real), (f"{name}.imag", values.imag)]
        else:
            yield name, values
    for axis, axis_notes, along in zip(layout.axes, notes, indices, strict=True):
        yield from [(f"{axis.name}.{ending}", note[along]) for ending, note in axis_notes.items()]
    for variable in layout.variables:
        if is_time(variable.attributes.get("units")):
            dates = date_texts(results[variable.name], variable.attributes, is_brief=False)
            yield f"{variable.name}.date", np.array(dates or [""] * (stop - start))
