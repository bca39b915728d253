"""Stored numbers turned into the values that they stand for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mgreduce._core.calls import Elementwise, astype
from mgreduce._core.calls import Literal as Number
from mgreduce._core.dtypes import native
from mgreduce._core.stored import Chunk, Decoder, Stored
from mgreduce._core.trees import Script, Step
from mgreduce._core.unread import Box, Grid, Packed
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.source import StoredArray

UNLIMITED = (-math.inf, math.inf)
# Few enough values that their mask stays in the cache.
SEARCH_LENGTH = 2**18


@dataclass(frozen=True)
class DecodedSource(StoredArray):
    """``stored * scale + offset``, and NaN where the stored value is one of `missing`."""

    stored: StoredArray
    dtype: np.dtype
    scale: float = 1
    offset: float = 0
    missing: tuple[float, ...] = ()
    # Whether the integers stand for unsigned ones or signed ones, if their dtype is wrong.
    unsigned: bool | None = None
    # Values outside these limits, before scaling, become NaN too.
    valid: tuple[float, float] = UNLIMITED
    # A stored value that may be data or missing, and the error to raise on reading it.
    suspect: tuple[float, str] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def is_streamable(self) -> bool:
        return self.stored.is_streamable and self.dtype == self.stored.dtype

    def decoded_by(self, decoder: Decoder) -> Self:
        return replace(self, stored=self.stored.decoded_by(decoder), decoder=decoder)

    def narrowed(self, box: Box) -> Self:
        stored = self.stored.narrowed(box)
        return self if stored is self.stored else replace(self, stored=stored)

    def undecoded(self) -> StoredArray:
        return self.stored

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored_bytes = max_bytes * self.stored.dtype.itemsize // self.dtype.itemsize
        return self.stored.natural_chunk_shape(stored_bytes)

    @property
    def read_layout(self) -> tuple[np.dtype, Sequence[int]]:
        dtype, order = self.stored.read_layout
        return dtype if self.dtype == self.stored.dtype else self.dtype, order

    def grid(self, box: Box) -> Grid | None:
        return self.stored.grid(box)

    def read(self, slices: Box) -> np.ndarray:
        return self._decode(self.stored.read(slices), self.dtype)

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        if native(out.dtype) == self.stored.dtype == self.dtype:
            self.stored.read_into(slices, out)
            self._decode(out, out.dtype)
        else:
            out[...] = self.read(slices)

    def packed(self, box: Box) -> Packed | None:
        """The stored numbers, and the steps that decode them on the device.

        That pays for packed integers, which are less to move. A GPU's decoder needs it always.
        """
        stored = self.stored
        is_narrower = stored.dtype.kind in "iu" and self.dtype.kind == "f"
        if not (is_narrower or self.decoder == "gpu") or self._only_checks:
            return None
        if self.suspect:
            stored = DecodedSource(stored, stored.dtype, suspect=self.suspect, decoder=self.decoder)
        return Packed(stored, self._script)

    def chunks_in(self, box: Box) -> list[Stored] | None:
        if not self._only_checks or (parts := self.stored.chunks_in(box)) is None:
            return None
        for number, part in enumerate(parts if self.suspect else ()):
            if isinstance(part, Chunk):
                parts[number] = part._replace(encoding=part.encoding._replace(suspect=self.suspect))
            else:
                self._decode(np.array([part.value], self.dtype), self.dtype)
        return parts

    @property
    def _only_checks(self) -> bool:
        """Whether the values are the stored numbers, so that only `suspect` is looked for."""
        steps = self.dtype, self.scale, self.offset, self.missing, self.valid
        return steps == (self.stored.dtype, 1, 0, (), UNLIMITED)

    @cached_property
    def _script(self) -> Script:
        """`_decode` as a script for the kernels, which gives the same bits."""
        steps = [Step(None, (0,))]

        def step(function: Callable[..., Any], *arguments: Any) -> Step:
            numbers = tuple([None if isinstance(a, Step) else Number.of(a) for a in arguments])
            inputs = tuple([steps.index(a) for a in arguments if isinstance(a, Step)])
            steps.append(Step(Elementwise(function, numbers), inputs))
            return steps[-1]

        values = steps[0]
        masks = [step(np.equal, values, missing) for missing in self.missing]
        if self.unsigned is not None:
            values = step(astype, values, self._with_intended_sign(self.stored.dtype))
        if self.valid != UNLIMITED:
            masks += [step(np.less, values, self.valid[0]), step(np.greater, values, self.valid[1])]
        values = step(astype, values, self.dtype)
        if self.scale != 1:
            values = step(np.multiply, values, self.scale)
        if self.offset != 0:
            values = step(np.add, values, self.offset)
        for mask in masks:
            values = step(np.where, mask, math.nan, values)
        return Script(tuple(steps), (len(steps) - 1,), (self.stored.dtype,))

    def _with_intended_sign(self, stored: np.dtype) -> np.dtype:
        return np.dtype(f"{stored.byteorder}{'u' if self.unsigned else 'i'}{stored.itemsize}")

    def _decode(self, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Turns stored numbers into values, in place if `stored` already has the dtype."""
        if self.suspect and _holds(stored, self.suspect[0]):
            raise UnreadableFileError(self.suspect[1])
        masks = [stored == value for value in self.missing if _holds(stored, value)]
        if self.unsigned is not None:
            stored = stored.view(self._with_intended_sign(stored.dtype))
        if self.valid != UNLIMITED:
            masks += [stored < self.valid[0], stored > self.valid[1]]
        values = stored.astype(dtype, copy=False)
        # Before scaling, which a fill value near the largest float would overflow.
        for mask in masks:
            np.copyto(values, np.nan, where=mask)
        if self.scale != 1:
            values *= self.scale
        if self.offset != 0:
            values += self.offset
        return values


def _holds(stored: np.ndarray, value: float) -> bool:
    """Whether `value` occurs. Most chunks hold no fill, and a search is cheaper than a mask."""
    flat, wanted = stored.ravel("K"), np.array(value, stored.dtype)
    if not stored.dtype.isnative and value:  # Bits need no swapping, but zero has two forms.
        flat, wanted = flat.view(f"u{flat.itemsize}"), wanted.view(f"u{flat.itemsize}")
    starts = range(0, flat.size, SEARCH_LENGTH)
    return any((flat[start : start + SEARCH_LENGTH] == wanted).any() for start in starts)
