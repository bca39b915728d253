"""Hard inputs for reproducible sums, and the digests of their results.

The inputs come from integer arithmetic alone, so every machine and NumPy version builds the same
ones. `python tests/digests.py OUT.json` records the digests on a real GPU.
"""

import hashlib
import json
import sys
import zlib
from pathlib import Path

import numpy as np

import mgreduce

SHAPE = (24, 80)
# For each dtype. Every pair takes a compile.
AXES = {"f2": [1], "f4": [None, 0, 1], "f8": [None, 0, 1], "c8": [0], "c16": [1]}
NAMES = ["sum", "mean", "nansum", "nanmean"]


class Draws:
    """SplitMix64, since NumPy doesn't promise to keep its own streams."""

    def __init__(self, seed, dtype):
        self._state, self.dtype = zlib.crc32(seed.encode()), np.dtype(dtype)
        info = np.finfo(dtype)
        self.bits = int(info.nmant) + 1
        # A whole number of `bits` bits is exact when scaled by any power of two between these.
        self.least, self.most = int(info.minexp) + 1 - self.bits, int(info.maxexp) - self.bits

    def integers(self, low, high):
        """From `low` to `high`, both included."""
        size = SHAPE[0] * SHAPE[1]
        z = np.arange(self._state, self._state + size, dtype="u8") * np.uint64(0x9E3779B97F4A7C15)
        self._state += size
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
        return (z % np.uint64(high - low + 1)).astype("i8").reshape(SHAPE) + low

    def floats(self, low, high, bits=None):
        """Whole numbers of either sign, times a power of two from 2**low to 2**high."""
        largest = 2 ** (bits or self.bits) - 1
        whole, powers = self.integers(-largest, largest), self.integers(low, high)
        return np.ldexp(whole.astype("f8"), powers.astype("i4")).astype(self.dtype)


def ordinary(draws):
    return draws.floats(-draws.bits - 3, -draws.bits + 3)


def full_range(draws):
    return draws.floats(draws.least, draws.most - 8)


def cancellation(draws):
    """Large values cancel in every row and column, and leave the small ones."""
    large = draws.floats(0, min(draws.most, 24))
    rows, columns = SHAPE[0] // 2, SHAPE[1] // 2
    large[rows:] = -large[:rows][::-1]
    large[:, columns:] = -large[:, :columns][:, ::-1]
    values = ordinary(draws)
    values[1:-1, 1:-1] = large[1:-1, 1:-1]
    return values


def subnormals(draws):
    return draws.floats(draws.least, draws.least, draws.bits - 1)


def near_overflow(draws):
    """Sums overflow on the way. Some come back, and some don't."""
    return draws.floats(draws.most - 1, draws.most)


def signed_zeros(draws):
    values = np.where(draws.integers(0, 1), -0.0, 0.0).astype(draws.dtype)
    values[0] = values[:, 0] = -0.0
    return values


def infinities(draws):
    values = ordinary(draws)
    values[1, 2] = values[3, 4] = values[3, 70] = np.inf
    values[20, 2] = values[3, 79] = values[7, 7] = -np.inf
    return values


def nans(draws):
    values = np.where(draws.integers(0, 40), ordinary(draws), np.nan).astype(draws.dtype)
    values[:, 5] = values[9] = -np.nan
    return values


def largest_last(draws):
    values = ordinary(draws)
    large = draws.floats(min(draws.most - 7, 20), min(draws.most - 7, 90))
    values[-1], values[:, -1] = large[-1], large[:, -1]
    return values


def ties(draws):
    """Values of two bits, many of which lie halfway between two units of some bin."""
    return draws.floats(max(draws.least, -100), min(draws.most, 30), bits=2)


KINDS = {
    kind.__name__: kind
    for kind in [
        ordinary,
        full_range,
        cancellation,
        subnormals,
        near_overflow,
        signed_zeros,
        infinities,
        nans,
        largest_last,
        ties,
    ]
}


def build(kind, dtype):
    draws = Draws(f"{kind} {dtype}", np.finfo(dtype).dtype)
    values = np.empty(SHAPE, dtype)
    values.real = KINDS[kind](draws)
    if values.dtype.kind == "c":
        values.imag = KINDS[kind](draws)[::-1, ::-1]
    return values


def digest(arrays):
    little = (np.asarray(array, array.dtype.newbyteorder("<")) for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in little)).hexdigest()


def digests(put, dtype):
    """For each kind, the digests of the input and of its results. `put` moves it to a device."""
    found = {}
    for kind in KINDS:
        values = build(kind, dtype)
        array = put(values)
        results = [mgreduce.stats(array, NAMES, axis, reproducible=True) for axis in AXES[dtype]]
        outputs = [each[name] for each in mgreduce.to_host(results) for name in NAMES]
        found[kind] = {"input": digest([values]), "results": digest(outputs)}
    return found


def main(path):
    import cupy

    device = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    record = {
        "device": device,
        "cupy": cupy.__version__,
        "digests": {dtype: digests(cupy.asarray, dtype) for dtype in AXES},
    }
    Path(path).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python tests/digests.py OUT.json")
    main(sys.argv[1])
