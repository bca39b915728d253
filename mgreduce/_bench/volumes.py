"""float32 volumes that any worker can build a piece of, and whose statistics have closed forms."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._bench.machine import array_module
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes
from mgreduce._bench.table import describe_shape

DTYPE = np.dtype(np.float32)
Shape = tuple[int, ...]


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
        return describe_shape(self.shape)

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        xp = array_module(self.on_gpu)
        z, y, x = (
            xp.asarray(factor[piece].astype(DTYPE))
            for factor, piece in zip(_factors(self.shape), slices, strict=True)
        )
        return z[:, None, None] * y[:, None] * x

    def whole(self) -> Any:
        return self[(slice(None),) * 3]

    def to_dask(self, chunk_shape: Shape) -> da.Array:
        return as_dask_array(self, chunk_shape, self.on_gpu)

    def exact(self, statistic: str, axes: Axes = None) -> Any:
        """The "sum" or the "median", or for "stats" the four statistics over all axes."""
        if statistic == "stats":
            return self._exact_statistics()
        return self.exact_sum(axes) if statistic == "sum" else self._exact_median(axes)

    def exact_sum(self, axes: Axes) -> np.ndarray:
        total = np.ones(())
        for axis, factor in enumerate(_factors(self.shape)):
            reduced = axes is None or axis in axes
            total = np.multiply.outer(total, factor.sum() if reduced else factor)
        return np.asarray(total)

    def _exact_median(self, axes: Axes) -> np.ndarray:
        """The median along one axis, or over all of them from the count of each value."""
        z, y, x = factors = _factors(self.shape)
        if axes is not None:
            others = [factor for axis, factor in enumerate(factors) if axis not in axes]
            return np.outer(*others) * np.median(factors[axes[0]])
        (plane, in_plane), (row, in_row) = (
            np.unique(values, return_counts=True) for values in (np.outer(z, y), x)
        )
        counts = np.bincount(np.outer(plane, row).ravel(), np.outer(in_plane, in_row).ravel())
        size = math.prod(self.shape)
        middle = np.searchsorted(counts.cumsum(), [(size - 1) // 2, size // 2], side="right")
        return np.asarray(middle.mean())

    def _exact_statistics(self) -> dict[str, np.ndarray]:
        factors = [factor.tolist() for factor in _factors(self.shape)]
        mean, mean_square = (
            math.prod(Fraction(sum(n**power for n in factor), len(factor)) for factor in factors)
            for power in (1, 2)
        )
        exact = {
            "min": math.prod(map(min, factors)),
            "max": math.prod(map(max, factors)),
            "mean": mean,
            "std": math.sqrt(mean_square - mean**2),
        }
        return {name: np.asarray(float(exact[name])) for name in FOUR_STATISTICS}


def as_dask_array(source: Any, chunks: Any, on_gpu: bool = False) -> da.Array:
    """An array each of whose chunks a worker gets by slicing its own copy of `source`."""
    meta = array_module(on_gpu).empty((0,) * source.ndim, source.dtype)
    return da.from_array(source, chunks, name=False, asarray=False, meta=meta, inline_array=True)


def cube_side(nbytes: int, multiple: int) -> int:
    """The side, a multiple of `multiple`, of the cube that is nearest to `nbytes` in size."""
    return multiple * max(1, round(math.cbrt(nbytes / DTYPE.itemsize) / multiple))


@functools.lru_cache(maxsize=4)
def _factors(shape: Shape) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.integers(1, 256, length) for length in shape]
