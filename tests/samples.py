"""Seeded test data, and the ways in which it can lie in memory."""

from itertools import pairwise

import numpy as np

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def sample(shape, dtype="f4", seed=0):
    """Values of both signs, so varied that a lost or repeated one changes the sum."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        values = random.random(shape) < 0.5
    elif dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = random.integers(info.min, info.max, shape, dtype.type, endpoint=True)
    elif dtype.kind == "f":
        values = random.normal(size=shape)
    else:
        values = random.normal(size=shape) + 1j * random.normal(size=shape)
    return np.asarray(values).astype(dtype)


def whole_numbers(shape, dtype="f4", seed=0):
    """Values that int64 sums exactly and fast. None is 0, so that a lost one shows."""
    random = np.random.default_rng(seed)
    values = random.integers(1, 128, shape, np.int8)
    if np.dtype(dtype).kind != "u":
        values *= 2 * random.integers(0, 2, shape, np.int8) - 1
    return values.astype(dtype)


def shifted(values, offset):
    """A C-ordered copy that starts `offset` bytes past a multiple of 16."""
    memory = np.empty(values.nbytes + 16, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, memory, (offset - memory.ctypes.data) % 16)
    copy[...] = values
    return copy


def record_field(values):
    """The values as a field of packed records, so that none but a byte is aligned."""
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def boxes(chunks):
    """The slices of every chunk, in C order."""
    cuts = [
        [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())] for sizes in chunks
    ]
    return [
        tuple(axis[i] for axis, i in zip(cuts, index, strict=True))
        for index in np.ndindex(*map(len, cuts))
    ]


class OnlyDlpack:
    """Another library's array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, array):
        self._owner, self.__cuda_array_interface__ = array, array.__cuda_array_interface__
