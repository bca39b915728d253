"""The element types that mgreduce reduces."""

from functools import lru_cache

import numpy as np

CUDA_TYPES = {
    "b1": "bool",
    **{f"{kind}{size}": f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "f2": "Half",
    "f4": "float",
    "f8": "double",
    "c8": "Complex<float>",
    "c16": "Complex<double>",
}


def cuda_type(dtype: np.dtype) -> str:
    return CUDA_TYPES[f"{dtype.kind}{dtype.itemsize}"]


def supported(dtype: np.dtype, role: str = "an array of dtype") -> np.dtype:
    """Returns `dtype` in native byte order, or raises TypeError if it can't be reduced."""
    if dtype.names:
        raise TypeError(
            f"mgreduce does not support {role} {dtype}, which holds records. Reduce one field, "
            f"as in a[{dtype.names[0]!r}], or use sum_fields."
        )
    if f"{dtype.kind}{dtype.itemsize}" not in CUDA_TYPES:
        raise TypeError(
            f"mgreduce does not support {role} {dtype}. It reduces bool, integers, float16, "
            "float32, float64, complex64 and complex128: convert with .astype() first."
        )
    return native(dtype)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def widest(dtype: np.dtype) -> np.dtype:
    """float64, or complex128 for a complex dtype."""
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is a float or complex type that float64 arithmetic has bits to spare for."""
    return dtype.kind in "fc" and dtype != widest(dtype)


@lru_cache(maxsize=64)  # each field of a record asks, and the answer takes time for each field
def mask_dtype(dtype: np.dtype) -> np.dtype:
    return np.ma.make_mask_descr(dtype)


def field_offset(record: np.dtype, name: str) -> int:
    assert record.fields is not None
    return record.fields[name][1]


def convert(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts values as `convert` in numbers.cuh does for the kernels."""
    if values.dtype is dtype:
        return values
    if values.dtype.kind == "c" and dtype.kind not in "cb":
        values = values.real
    if values.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8:
        values = values.astype(np.int64)
    return values.astype(dtype, copy=False)


def with_canonical_nan(values: np.ndarray) -> np.ndarray:
    """Gives every NaN the same bits, as the kernels do in numbers.cuh."""
    if values.dtype.kind not in "fc" or not np.count_nonzero(np.isnan(values)):
        return values
    values = np.array(values, order="C")
    parts = values.view(values.real.dtype)
    parts[np.isnan(parts)] = np.nan
    return values


def complex_of(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    """Joins two float64 parts. `real + 1j * imag` would turn an infinity into NaN."""
    joined = np.empty_like(real, np.complex128, shape=np.broadcast_shapes(real.shape, imag.shape))
    joined.real, joined.imag = real, imag
    return joined
