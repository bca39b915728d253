"""Results as a table for people."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import TextIO

import numpy as np

from mgreduce._cli.analyses.along_axes import Analysis
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put
from mgreduce._files.writers.text import aligned, as_text, date_texts, label_texts

MAX_ROWS = 100
ROWS_AT_EACH_END = 10


@contextmanager
def tables_to_stream(
    stream: TextIO, layouts: Sequence[OutputLayout], analyses: Sequence[Analysis]
) -> Iterator[Put]:
    tables = [_Table(layout, analysis) for layout, analysis in zip(layouts, analyses, strict=True)]

    def put(box: Box, blocks: Blocks) -> None:
        for name, block in blocks.items():
            next(table for table in tables if name in table.values).put(name, box, block)

    yield put
    headings = [f"{layout.source}\n" if layouts[1:] else "" for layout in layouts]
    stream.write("\n".join(h + table.text() for h, table in zip(headings, tables, strict=True)))


class _Table:
    """One variable's results as a table. It keeps only the values that it will show."""

    def __init__(self, layout: OutputLayout, analysis: Analysis) -> None:
        self.layout, self.analysis, self.is_cut = layout, analysis, layout.size > MAX_ROWS
        ends = np.arange(ROWS_AT_EACH_END if self.is_cut else layout.size)
        positions = np.append(ends, layout.size - 1 - ends[::-1]) if self.is_cut else ends
        self.indices = layout.unravel(positions)
        self.values = {
            variable.name: np.empty(len(positions), variable.dtype) for variable in layout.variables
        }

    def put(self, name: str, box: Box, block: np.ndarray) -> None:
        parts, inside = list(zip(self.indices, box, strict=True)), np.True_
        for at, part in parts:
            inside = inside & (part.start <= at) & (at < part.stop)
        within = tuple(at[inside] - part.start for at, part in parts)
        self.values[name][inside] = block[within]

    def text(self) -> str:
        layout, columns = self.layout, list(self._columns())
        if not layout.axes:
            return aligned([(name, *texts) for name, texts in columns])
        rows = list(zip(*([name, *texts] for name, texts in columns), strict=True))
        if not self.is_cut:
            return aligned(rows, ">")
        rows.insert(1 + ROWS_AT_EACH_END, ("...",) * len(columns))
        note = f"{layout.size:,} rows, of shape {layout.shape}. -o or --json gives all.\n"
        return aligned(rows, ">") + note

    def _columns(self) -> Iterator[tuple[str, list[str]]]:
        for axis, at in zip(self.layout.axes, self.indices, strict=True):
            for side, bound in axis.bounds.items():
                yield side, date_texts(bound[at], axis.attributes) or as_text(bound[at])
            if not axis.bounds:
                yield axis.name, label_texts(axis, at)
        for variable in self.layout.variables:
            values = self.values[variable.name]
            yield variable.statistic, date_texts(values, variable.attributes) or as_text(values)
        for variable in self.layout.variables:
            if variable.statistic.removeprefix("nan") in ("argmin", "argmax"):
                yield from self._by_axis(variable.statistic, self.values[variable.name])

    def _by_axis(self, statistic: str, flat: np.ndarray) -> Iterator[tuple[str, list[str]]]:
        """The file's own index along each searched axis, and its coordinate."""
        analysis, region = self.analysis, self.analysis.region
        lengths = {
            number: len(region.indices(number)) for number in analysis.reduced
        } | analysis.windows
        numbers = sorted(lengths)
        shape = [lengths[number] for number in numbers]
        is_found = (flat >= 0) & (flat < prod(shape))
        if not numbers or not is_found.any():
            return
        for number, at in zip(numbers, np.unravel_index(flat * is_found, shape), strict=True):
            axis = region.axis(number)
            is_plain = axis.coordinates is None and axis.indices == range(shape[0])
            if len(numbers) == 1 and is_plain:  # It would repeat the flat index.
                return
            if number in analysis.windows:
                at = at + self.indices[list(analysis.kept).index(number)] * analysis.windows[number]
                at = at.clip(max=axis.length - 1)  # A fill value may lie past a short window.
            texts = [str(axis.indices[position]) for position in at]
            if axis.coordinates is not None:
                texts = [f"{i} ({c})" for i, c in zip(texts, label_texts(axis, at), strict=True)]
            yield f"{statistic}.{axis.name}", list(np.where(is_found, texts, "-"))
