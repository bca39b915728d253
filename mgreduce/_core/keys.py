"""Keys: unsigned integers that sort as the values do. The twin is in keys.cuh."""

import numpy as np


def key_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _sign_bit(dtype: np.dtype) -> np.unsignedinteger:
    return key_dtype(dtype).type(1 << 8 * dtype.itemsize - 1)


def keys_of(values: np.ndarray, rising: bool = True) -> np.ndarray:
    """Unsigned keys that sort as the values do. -0 comes before +0, and NaN is always highest."""
    if not values.ndim:
        return keys_of(values.reshape(1), rising).reshape(())
    sign = _sign_bit(values.dtype)
    bits = values.astype(np.uint8) if values.dtype.kind == "b" else values.view(sign.dtype)
    if values.dtype.kind == "f":
        flips = (values.view(f"i{values.itemsize}") >> 8 * values.itemsize - 1).view(sign.dtype)
        flips |= sign
        bits = np.bitwise_xor(bits, flips, out=flips)
    elif values.dtype.kind == "i":
        bits = bits ^ sign
    keys = bits if rising else ~bits
    if values.dtype.kind == "f":
        keys[np.isnan(values)] = np.iinfo(sign.dtype).max
    return keys


def values_of(keys: np.ndarray, dtype: np.dtype, rising: bool = True) -> np.ndarray:
    sign = _sign_bit(dtype)
    bits = (keys if rising else ~keys).astype(sign.dtype)
    if dtype.kind == "f":
        bits = np.where(bits >= sign, bits ^ sign, ~bits)
    elif dtype.kind == "i":
        bits = bits ^ sign
    elif dtype.kind == "b":
        bits = bits & 1
    return bits.view(dtype)
