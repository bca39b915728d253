"""A sum whose bits don't depend on the order of its values. binned.cuh explains the method.

The bins, the number of limbs and the final rounding fix the bits of users' results for good.
"""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import rounding_error
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Accumulator, Fields, Slab

BITS = 22
# A digit is at most 2^21, so this many can't overflow a limb.
MOST_ELEMENTS = 1 << 41

_BY_FLAGS = np.array([0, np.inf, -np.inf, np.nan])


@dataclass(frozen=True)
class BinnedSum(Accumulator):
    limbs: int
    base: int  # the exponent of the lowest bin's unit
    header = "binned.cuh"

    @property
    def state(self) -> np.dtype:
        limbs = [(f"limb{k}", "i8") for k in range(self.limbs)]
        return np.dtype([*limbs, ("lowest", "u4"), ("flags", "u4")])

    def reduce(self, slab: Slab) -> Fields:
        rest = scratch_like(slab.values, np.float64)
        rest[...] = slab.values
        if slab.valid is not None:
            np.copyto(rest, 0, where=~slab.valid)
        high, low = rest.max(axis=0), rest.min(axis=0)
        flags = (high == np.inf) + 2 * (low == -np.inf) + 3 * np.isnan(high)
        # The flags decide such a column's result, whatever its limbs hold.
        largest = np.where(flags, 0, np.maximum(high, -low))
        field = (largest.view(np.int64) >> 52) & 0x7FF
        excess = field - 1023 - (BITS - 2) - self._top_exponent(np.int64(0))
        lowest = np.maximum(-(-excess // BITS), 0)
        if flags.any():
            rest[:, flags != 0] = 0

        rest *= np.ldexp(1.0, -self._top_exponent(lowest))
        digits = scratch_like(rest, np.float64, "second")
        limbs = []
        for k in range(self.limbs):
            if k:
                rest -= digits
                rest *= 2.0**BITS
            limbs.append(np.einsum("ij->j", np.rint(rest, out=digits)).astype(np.int64))
        return *limbs, lowest.astype(np.uint32), flags.astype(np.uint32)

    def merge(self, left: Fields, right: Fields) -> Fields:
        lowest = np.maximum(left[-2], right[-2])
        pairs = zip(self._raised(left, lowest), self._raised(right, lowest), strict=True)
        return *(a + b for a, b in pairs), lowest, left[-1] | right[-1]

    def value(self, state: Fields) -> np.ndarray:
        return self.over(state, 1)

    def over(self, state: Fields, count: np.ndarray | int) -> np.ndarray:
        *limbs, lowest, flags = state
        carry, digits = np.zeros_like(limbs[0]), []
        for limb in reversed(limbs):
            carry = carry + limb
            digits.append(carry & (1 << BITS) - 1)
            carry >>= BITS
        total, error = carry * 2.0**BITS, np.zeros(carry.shape)
        for k, digit in enumerate(reversed(digits)):
            amount = digit * 2.0 ** (-BITS * k)
            error += rounding_error(total, amount, total + amount)
            total += amount
        finite = (total + error) / count * np.ldexp(1.0, self._top_exponent(lowest))
        return np.where(flags, _BY_FLAGS[flags], finite)

    def _top_exponent(self, lowest: np.ndarray | np.int64) -> np.ndarray:
        return np.asarray(self.base + BITS * (lowest.astype(np.int32) + self.limbs - 1))

    def _raised(self, state: Fields, lowest: np.ndarray) -> Fields:
        limbs, steps = state[: self.limbs], lowest - state[-2]
        for step in range(min(steps.max(initial=0), self.limbs)):
            above = (np.zeros_like(limbs[0]), *limbs[:-1])
            limbs = tuple(np.where(steps > step, a, b) for a, b in zip(above, limbs, strict=True))
        return limbs


@dataclass(frozen=True)
class ComplexBinnedSum(Accumulator):
    part: BinnedSum
    header = "binned.cuh"

    @property
    def state(self) -> np.dtype:
        return np.dtype([("", field[1]) for field in self.part.state.descr] * 2)

    def reduce(self, slab: Slab) -> Fields:
        real = self.part.reduce(slab._replace(values=slab.values.real))
        return real + self.part.reduce(slab._replace(values=slab.values.imag))

    def merge(self, left: Fields, right: Fields) -> Fields:
        half = len(left) // 2
        real = self.part.merge(left[:half], right[:half])
        return real + self.part.merge(left[half:], right[half:])

    def value(self, state: Fields) -> np.ndarray:
        return self.over(state, 1)

    def over(self, state: Fields, count: np.ndarray | int) -> np.ndarray:
        half = len(state) // 2
        parts = self.part.over(state[:half], count), self.part.over(state[half:], count)
        return np.stack(parts, axis=-1).view(np.complex128)[..., 0]


# Each lowest unit is the type's smallest subnormal.
SINGLE = BinnedSum(limbs=4, base=-149)
DOUBLE = BinnedSum(limbs=5, base=-1074)
