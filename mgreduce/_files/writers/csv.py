"""CSV with a row for each position, and a column for each axis and each variable."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mgreduce._files.writers.layout import OutputLayout, Put
from mgreduce._files.writers.spool import open_spool
from mgreduce._files.writers.text import as_text

ROWS_AT_ONCE = 2**13
# Many spreadsheets start a new cell at a semicolon too, whatever the quotes say.
FORMULA_START = re.compile(r'(^|[;,])(?=[\s"]*[-+=@＝＋－＠])')


@contextmanager
def write_csv(path: Path, layout: OutputLayout) -> Iterator[Put]:
    with open_spool(layout, path.parent) as spool:
        yield spool.put
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(_header(layout))
            for start in range(0, layout.size, ROWS_AT_ONCE):
                stop = min(start + ROWS_AT_ONCE, layout.size)
                columns = layout.labels(np.arange(start, stop))
                for array in spool.arrays.values():
                    values = array.read(start, stop)
                    columns += [values.real, values.imag] if values.dtype.kind == "c" else [values]
                writer.writerows(zip(*map(as_text, columns), strict=True))


def _header(layout: OutputLayout) -> list[str]:
    names = [FORMULA_START.sub(r"\1'", axis.name) for axis in layout.axes]
    for variable in layout.variables:
        parts = (".real", ".imag") if variable.dtype.kind == "c" else ("",)
        names += [variable.name + part for part in parts]
    return names
