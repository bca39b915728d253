"""Seeded random inputs, described apart from their data and built by NumPy or CuPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np

from mgreduce._bench.table import describe_shape

# Floats lie within ± this, so that float16 sums of a billion values stay finite and checkable.
FLOAT_AMPLITUDE = 2.0**-8

# Values repeat with this period, which is prime so that it lines up with no row or block.
# Drawing every value would take longer than the measurements.
_PERIOD = 1_048_573

# Factors lie within this share of unit size, so that a product of a billion stays in range.
_FACTOR_SPREAD = 2.0**-10
# About one value in 100 is missing. The first of these that divides no stride sets the spacing.
_GAP_PRIMES = (101, 103, 107, 109, 113, 127)

View = Literal["plain", "transposed", "fortran", "reversed", "offset", "sliced"]

# Each is made of normal values that have no period, which would tie each rank with its neighbours.
_FROM_NORMAL: dict[str, Callable[[Any, ModuleType], Any]] = {
    "normal": lambda values, _: values,
    "sorted": lambda values, xp: xp.sort(values),
    "constant": lambda values, xp: xp.full_like(values, 1 / 3),
    "tied": lambda values, xp: xp.floor(values).clip(-4, 3),  # 8 values
}


@dataclass(frozen=True)
class ArraySpec:
    """An array of `shape` and `dtype`, and how it lies in a flat buffer."""

    shape: tuple[int, ...]
    dtype: str
    view: View = "plain"
    order: tuple[int, ...] | None = None  # The axes, outermost in memory first. None is C order.
    offset: int = 0  # Elements of the buffer that come before the array.
    sliced_axis: int = 0  # The axis that `step` and `padding` apply to.
    step: int = 1
    padding: int = 0  # Unused positions at the end of that axis.
    values: str = "uniform"  # Or "factors", "half zeros", or a key of `_FROM_NORMAL`.
    has_nan: bool = False  # Never in two neighbours along an axis, so no slice is all NaN.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def skips_elements(self) -> bool:
        return abs(self.step) > 1 or self.padding > 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape before slicing."""
        return tuple(
            length * abs(self.step) + self.padding if axis == self.sliced_axis else length
            for axis, length in enumerate(self.shape)
        )

    def __str__(self) -> str:
        gap = f"padding {self.padding}" if self.padding else f"step {self.step}"
        layouts = {
            "transposed": f"stored as {self.order}",
            "fortran": "Fortran",
            "offset": f"offset {self.offset}",
            "reversed": f"reversed on {self.sliced_axis}",
            "sliced": f"{gap} on {self.sliced_axis} (skips)",
        }
        words = [describe_shape(self.shape), self.dtype, self.values * (self.values != "uniform")]
        return " ".join(filter(None, [*words, "with NaN" * self.has_nan, layouts.get(self.view)]))


def build_array(spec: ArraySpec, xp: ModuleType, seed: int = 0) -> tuple[Any, Any]:
    """The array and the flat buffer that it is a view of. `xp` is NumPy or CuPy."""
    stored = spec.stored_shape
    order = spec.order or tuple(range(len(stored)))
    fill = _normal_buffer if spec.values in _FROM_NORMAL else _random_buffer
    buffer = fill(spec.values, spec.offset + math.prod(stored), np.dtype(spec.dtype), xp, seed)
    if spec.has_nan:
        buffer[:: next(prime for prime in _GAP_PRIMES if math.prod(stored) % prime)] = np.nan
    in_memory = buffer[spec.offset :].reshape([stored[axis] for axis in order])
    whole = in_memory.transpose([order.index(axis) for axis in range(len(order))])
    before = (slice(None),) * spec.sliced_axis
    unpadded = whole[(*before, slice(stored[spec.sliced_axis] - spec.padding))]
    return unpadded[(*before, slice(None, None, spec.step))], buffer


def _normal_buffer(kind: str, size: int, dtype: np.dtype, xp: ModuleType, seed: int) -> Any:
    drawn = np.float64 if dtype == np.float64 else np.float32
    values = _FROM_NORMAL[kind](xp.random.default_rng(seed).standard_normal(size, dtype=drawn), xp)
    if dtype.kind in "iu":  # The range holds 8 deviations on each side.
        values = (values + 8) * (np.iinfo(dtype).max / 16)
    return values.astype(dtype, copy=False)


def _random_buffer(kind: str, size: int, dtype: np.dtype, xp: ModuleType, seed: int) -> Any:
    buffer = xp.empty(size, dtype)
    filled = min(size, _PERIOD)
    xp.copyto(buffer[:filled], xp.asarray(_random_values(kind, filled, dtype, seed)))
    while filled < size:
        count = min(filled, size - filled)
        xp.copyto(buffer[filled : filled + count], buffer[:count])
        filled += count
    return buffer


def _random_values(kind: str, size: int, dtype: np.dtype, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.random(size) < 0.5
    if dtype.kind in "iu":
        values = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
        if kind == "factors":  # 64 even factors would wrap to zero.
            values |= 1
    elif kind == "factors":
        logarithms = rng.uniform(-_FACTOR_SPREAD, _FACTOR_SPREAD, size)
        turns = np.exp(2j * np.pi * rng.random(size))
        signs = turns if dtype.kind == "c" else np.sign(turns.real)
        values = (signs * np.exp(logarithms - logarithms.mean())).astype(dtype)
    else:
        parts = rng.uniform(-FLOAT_AMPLITUDE, FLOAT_AMPLITUDE, size * (1 + (dtype.kind == "c")))
        values = parts.astype(np.finfo(dtype).dtype).view(dtype)
    if kind == "half zeros":
        values[rng.random(size) < 0.5] = 0
    return values
