"""The inputs: seeded arrays in any layout, and volumes whose statistics have closed forms."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import dask.array as da
import numpy as np

from mgreduce._bench.machine import array_module
from mgreduce._bench.oracle import FLOAT_AMPLITUDE, FOUR_STATISTICS, Axes

# Values repeat with this period, which is prime so that it lines up with no row or block.
# Drawing every value would take longer than the measurements.
_PERIOD = 1_048_573

# Factors lie within this share of unit size, so that a product of a billion stays in range.
_FACTOR_SPREAD = 2.0**-10
# About one value in 100 is missing. The first of these that divides no stride sets the spacing.
_GAP_PRIMES = (101, 103, 107, 109, 113, 127)

View = Literal["plain", "transposed", "fortran", "reversed", "offset", "sliced"]

# Data for quantiles. It starts from normal values with no period, since repeats would be ties.
_FROM_NORMAL: dict[str, Callable[[Any, ModuleType], Any]] = {
    "normal": lambda values, _: values,
    "sorted": lambda values, xp: xp.sort(values),
    "constant": lambda values, xp: xp.full_like(values, 1 / 3),
    "tied": lambda values, xp: xp.floor(values).clip(-4, 3),  # 8 values
}

DTYPE = np.dtype(np.float32)
Shape = tuple[int, ...]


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

    def __str__(self) -> str:
        gap = f"padding {self.padding}" if self.padding else f"step {self.step}"
        layouts = {
            "transposed": f"stored as {self.order}",
            "fortran": "Fortran",
            "offset": f"offset {self.offset}",
            "reversed": f"reversed on {self.sliced_axis}",
            "sliced": f"{gap} on {self.sliced_axis} (skips)",
        }
        words = [self.dtype, self.values * (self.values != "uniform"), "with NaN" * self.has_nan]
        shape = "×".join(map(str, self.shape))
        return " ".join(filter(None, [shape, *words, layouts.get(self.view)]))


def build_array(spec: ArraySpec, xp: ModuleType) -> tuple[Any, Any]:
    """The array and the flat buffer that it is a view of. `xp` is NumPy or CuPy."""
    stored = list(spec.shape)  # The shape before slicing.
    stored[spec.sliced_axis] = stored[spec.sliced_axis] * abs(spec.step) + spec.padding
    order = spec.order or tuple(range(len(stored)))
    size, dtype = spec.offset + math.prod(stored), np.dtype(spec.dtype)
    if spec.values in _FROM_NORMAL:
        buffer = _normal_buffer(spec.values, size, dtype, xp)
    else:
        buffer = xp.resize(xp.asarray(_random_values(spec.values, min(size, _PERIOD), dtype)), size)
    if spec.has_nan:
        buffer[:: next(prime for prime in _GAP_PRIMES if math.prod(stored) % prime)] = np.nan
    in_memory = buffer[spec.offset :].reshape([stored[axis] for axis in order])
    whole = in_memory.transpose([order.index(axis) for axis in range(len(order))])
    before = (slice(None),) * spec.sliced_axis
    unpadded = whole[(*before, slice(stored[spec.sliced_axis] - spec.padding))]
    return unpadded[(*before, slice(None, None, spec.step))], buffer


def _normal_buffer(kind: str, size: int, dtype: np.dtype, xp: ModuleType) -> Any:
    drawn = np.float64 if dtype == np.float64 else np.float32
    values = _FROM_NORMAL[kind](xp.random.default_rng(0).standard_normal(size, dtype=drawn), xp)
    if dtype.kind in "iu":  # The range holds 8 deviations on each side.
        values = (values + 8) * (np.iinfo(dtype).max / 16)
    return values.astype(dtype, copy=False)


def _random_values(kind: str, size: int, dtype: np.dtype) -> np.ndarray:
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return rng.random(size) < 0.5
    if dtype.kind in "iu":
        values = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
        if kind == "factors":  # 64 even factors would wrap to zero.
            values |= 1
    elif kind == "factors":
        logarithms = rng.uniform(-_FACTOR_SPREAD, _FACTOR_SPREAD, size)
        phases = np.exp(2j * np.pi * rng.random(size))
        signs = phases if dtype.kind == "c" else np.sign(phases.real)
        values = (signs * np.exp(logarithms - logarithms.mean())).astype(dtype)
    else:
        parts = rng.uniform(-FLOAT_AMPLITUDE, FLOAT_AMPLITUDE, size * (1 + (dtype.kind == "c")))
        values = parts.astype(np.finfo(dtype).dtype).view(dtype)
    if kind == "half zeros":
        values[rng.random(size) < 0.5] = 0
    return values


@dataclass(frozen=True)
class Volume:
    """The outer product of three vectors of integers below 2⁸, which float32 holds exactly."""

    shape: Shape
    on_gpu: bool = False

    dtype = DTYPE
    ndim = 3

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE.itemsize

    def __str__(self) -> str:
        return "×".join(map(str, self.shape))

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        xp, pieces = array_module(self.on_gpu), zip(_factors(self.shape), slices, strict=True)
        z, y, x = (xp.asarray(factor[piece].astype(DTYPE)) for factor, piece in pieces)
        return z[:, None, None] * y[:, None] * x

    def to_dask(self, chunks: Any) -> da.Array:
        """An array each of whose chunks a worker gets by slicing its own copy of this volume."""
        meta = array_module(self.on_gpu).empty((0, 0, 0), DTYPE)
        return da.from_array(self, chunks, name=False, asarray=False, meta=meta, inline_array=True)

    def exact(self, statistic: str, axes: Axes = None) -> Any:
        """The "sum", the "median" over one axis or all, or the four "stats" over all."""
        z, y, x = factors = _factors(self.shape)
        if statistic == "sum":
            return self.exact_sum(axes)
        if axes is not None:
            others = [factor for axis, factor in enumerate(factors) if axis not in axes]
            return np.outer(*others) * np.median(factors[axes[0]])
        (plane, in_plane), (row, in_row) = (
            np.unique(values, return_counts=True) for values in (np.outer(z, y), x)
        )
        exact = statistics_of(np.outer(plane, row).ravel(), np.outer(in_plane, in_row).ravel())
        return exact.get(statistic, {name: exact[name] for name in FOUR_STATISTICS})

    def exact_sum(self, axes: Axes) -> np.ndarray:
        total = np.ones(())
        for axis, factor in enumerate(_factors(self.shape)):
            reduced = axes is None or axis in axes
            total = np.multiply.outer(total, factor.sum() if reduced else factor)
        return np.asarray(total)


def statistics_of(values: np.ndarray, counts: np.ndarray) -> dict[str, np.float64]:
    """The four statistics and the median of data that holds each of `values` that many times."""
    order, size = values.argsort(), counts.sum()
    values, counts = values[order].astype(np.float64), counts[order]
    mean = np.average(values, weights=counts)
    std = np.sqrt(np.average((values - mean) ** 2, weights=counts))
    median = values[np.searchsorted(counts.cumsum(), [(size - 1) // 2, size // 2], "right")].mean()
    return {"min": values[0], "max": values[-1], "mean": mean, "std": std, "median": median}


def cube_side(nbytes: int, multiple: int = 1) -> int:
    """The side, a multiple of `multiple`, of the cube that is nearest to `nbytes` in size."""
    return multiple * max(1, round(math.cbrt(nbytes / DTYPE.itemsize) / multiple))


@functools.lru_cache(maxsize=4)
def _factors(shape: Shape) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.integers(1, 256, length) for length in shape]
