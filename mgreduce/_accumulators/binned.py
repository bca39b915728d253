"""A sum whose bits don't depend on the order of its values. binned.cuh explains the method.

The bins, the number of limbs and the final rounding fix the bits of users' results for good.
"""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import rounding_error
from mgreduce._core.dtypes import complex_of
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
        lowest = self.lowest_for(field - 1022)
        if flags.any():
            rest[:, flags != 0] = 0
        rest *= np.ldexp(1.0, -self.top_exponent(lowest))
        return *self.digit_sums(rest), lowest, flags.astype(np.uint32)

    def lowest_for(self, exponent: np.ndarray) -> np.ndarray:
        """The last limb's bin, for values below 2 ** exponent."""
        excess = exponent - (BITS - 1) - self.top_exponent(np.int64(0))
        return np.maximum(-(-excess // BITS), 0).astype(np.uint32)

    def digit_sums(self, rest: np.ndarray) -> list[np.ndarray]:
        """Each column's limbs, for values in units of the top bin. It overwrites them."""
        digits = scratch_like(rest, np.float64, "second")
        limbs = []
        for k in range(self.limbs):
            if k:
                rest -= digits
                rest *= 2.0**BITS
            limbs.append(np.einsum("ij->j", np.rint(rest, out=digits)).astype(np.int64))
        return limbs

    def merge(self, left: Fields, right: Fields) -> Fields:
        lowest = np.maximum(left[-2], right[-2])
        pairs = zip(self.raised(left, lowest), self.raised(right, lowest), strict=True)
        return *(a + b for a, b in pairs), lowest, left[-1] | right[-1]

    def value(self, state: Fields) -> np.ndarray:
        return self.over(state, 1)

    def over(self, state: Fields, count: np.ndarray | int) -> np.ndarray:
        lowest, flags = state[-2:]
        finite = self.in_top_units(state) / count * np.ldexp(1.0, self.top_exponent(lowest))
        return np.where(flags, _BY_FLAGS[flags], finite)

    def digits(self, state: Fields) -> list[np.ndarray]:
        """The limbs after carrying, with two more at the top. Only the first can be negative."""
        carry, digits = np.zeros_like(state[0]), []
        for limb in (*reversed(state[: self.limbs]), 0):
            carry = carry + limb
            digits.append(carry & (1 << BITS) - 1)
            carry >>= BITS
        return [carry, *reversed(digits)]

    def in_top_units(self, state: Fields) -> np.ndarray:
        first, second, *digits = self.digits(state)
        total, error = ((first << BITS) + second) * 2.0**BITS, np.zeros(first.shape)
        for k, digit in enumerate(digits):
            amount = digit * 2.0 ** (-BITS * k)
            error += rounding_error(total, amount, total + amount)
            total += amount
        return total + error

    def top_exponent(self, lowest: np.ndarray | np.int64) -> np.ndarray:
        return np.asarray(self.base + BITS * (lowest.astype(np.int32) + self.limbs - 1))

    def raised(self, state: Fields, lowest: np.ndarray) -> Fields:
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
        return complex_of(self.part.over(state[:half], count), self.part.over(state[half:], count))


# Each lowest unit is the type's smallest subnormal.
SINGLE = BinnedSum(limbs=4, base=-149)
DOUBLE = BinnedSum(limbs=5, base=-1074)
