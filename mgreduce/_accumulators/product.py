"""Products. The twins are in product.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._core.twins import Accumulator, Fields, Slab

# This many mantissas, each within a factor of two of 1, can't leave a double's range.
_RUN = 512
_BITS_OF_ONE = np.float64(1).view(np.uint64)


def _factors(slab: Slab) -> np.ndarray:
    if slab.valid is None:
        return slab.values
    return np.where(slab.valid, slab.values, slab.values.dtype.type(1))


@dataclass(frozen=True)
class IntegerProduct(Accumulator):
    header = "product.cuh"
    state = np.dtype([("flipped", np.uint64)])

    def reduce(self, slab: Slab) -> Fields:
        wide = np.int64 if slab.values.dtype.kind == "i" else np.uint64
        return (_factors(slab).prod(axis=0, dtype=wide).view(np.uint64) ^ 1,)

    def merge(self, left: Fields, right: Fields) -> Fields:
        return (self.value(left) * self.value(right) ^ 1,)

    def value(self, state: Fields) -> np.ndarray:
        return state[0] ^ 1


@dataclass(frozen=True)
class ScaledProduct(Accumulator):
    wide: np.dtype
    header = "product.cuh"

    @property
    def state(self) -> np.dtype:
        return np.dtype([("flipped", self.wide), ("exponent", np.int64)])

    def reduce(self, slab: Slab) -> Fields:
        # NumPy starts from 1 too, which matters for a complex infinity.
        factors = _factors(slab).astype(self.wide)
        factors[0] *= 1
        exponent = np.zeros(factors.shape[1], np.int64)
        while True:
            factors, powers = _split(factors)
            exponent += powers.sum(axis=0, dtype=np.int64)
            if len(factors) == 1:
                return _flip(factors[0]), exponent
            factors = np.multiply.reduceat(factors, range(0, len(factors), _RUN))

    def merge(self, left: Fields, right: Fields) -> Fields:
        product, powers = _split(_flip(left[0]) * _flip(right[0]))
        return _flip(product), left[1] + right[1] + powers

    def value(self, state: Fields) -> np.ndarray:
        return _scaled(_flip(state[0]), state[1].clip(-4096, 4096).astype(np.int32))


def _flip(values: np.ndarray) -> np.ndarray:
    flipped = values.copy()
    flipped.real.view(np.uint64)[...] ^= _BITS_OF_ONE
    return flipped


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype.kind != "c":
        return np.frexp(values)
    powers = np.frexp(np.maximum(abs(values.real), abs(values.imag)))[1]
    return _scaled(values, -powers), powers


def _scaled(values: np.ndarray, powers: np.ndarray) -> np.ndarray:
    scaled = np.empty_like(values)
    scaled.real = np.ldexp(values.real, powers)
    if values.dtype.kind == "c":
        scaled.imag = np.ldexp(values.imag, powers)
    return scaled
