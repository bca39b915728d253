"""The elementwise operations. Each has a struct of the same name in operations.cuh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.dtypes import complex_of, convert
from mgreduce._core.keys import keys_of


class Operation(NamedTuple):
    function: Callable[..., Any]  # a ufunc, or a function that takes the result's `dtype`
    kinds: str  # of the dtypes that it works in
    inexact: str = ""  # the kinds for which the back ends may differ in the last bits


def _ufuncs(names: str, kinds: str, inexact: str = "") -> dict[str, Operation]:
    return {name: Operation(getattr(np, name), kinds, inexact) for name in names.split()}


_ANY = "biufc"
UFUNCS = {
    **_ufuncs("add subtract negative positive conjugate equal not_equal", _ANY),
    **_ufuncs("logical_and logical_or logical_xor logical_not isnan isinf isfinite", _ANY),
    **_ufuncs("multiply square absolute", _ANY, "c"),
    **_ufuncs("divide reciprocal sqrt", "fc", "c"),
    **_ufuncs("less less_equal greater greater_equal minimum maximum fmin fmax", "biuf"),
    **_ufuncs("floor_divide remainder fmod sign floor ceil trunc", "biuf"),
    **_ufuncs("bitwise_and bitwise_or bitwise_xor invert left_shift right_shift", "biu"),
    **_ufuncs("fabs rint deg2rad rad2deg radians degrees", "f"),
    **_ufuncs("power", "iuf", "f"),
    **_ufuncs("exp log", "fc", "fc"),
    **_ufuncs("exp2 expm1 log2 log10 log1p cbrt hypot arctan2", "f", "f"),
    **_ufuncs("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh", "f", "f"),
}
OPERATIONS = UFUNCS | {
    "where": Operation(lambda *inputs, dtype: np.where(*inputs), _ANY),
    "real": Operation(lambda values, dtype: np.real(values), "c"),
    "imag": Operation(lambda values, dtype: np.imag(values), _ANY),
    "from_parts": Operation(lambda real, imag, dtype: complex_of(real, imag), "f"),
    "not_nan": Operation(lambda values, dtype: values == values, "fc"),
    "key": Operation(lambda values, dtype: keys_of(values), "iuf"),
    "cast": Operation(convert, _ANY),
    # Unlike a cast, it gives what astype gives for a float that the integer can't hold.
    "to_integer": Operation(np.asarray, "f"),
}
