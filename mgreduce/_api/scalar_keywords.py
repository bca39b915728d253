"""The keywords that change what a statistic computes, checked and made hashable."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.dtypes import supported


class Scalar(NamedTuple):
    text: str  # keeps apart what compares equal, such as 0.0 and -0.0
    value: complex


class Options(NamedTuple):
    dtype: np.dtype | None = None
    out: np.dtype | None = None
    initial: Scalar | None = None
    ddof: float = 0
    min_count: int = 0
    fill_value: int | None = None
    returned: bool = False
    reproducible: bool = False
    bias: bool = True
    fisher: bool = True
    method: str = "linear"
    # Values for an empty slice, by statistic. Unless this is None, such a slice raises nothing.
    empty: tuple[tuple[str, Scalar], ...] | None = None
    least: int | None = None  # a scan's `min_count`, which serves any statistic
    ord: float = 2  # of a norm
    is_reversed: bool = False  # whether a pair's arrays have been swapped


def options_of(
    ddof: Any = 0,
    dtype: Any = None,
    initial: Any = None,
    correction: Any = None,
    min_count: Any = None,
    fill_value: Any = None,
    returned: Any = False,
    reproducible: Any = False,
    bias: Any = True,
    fisher: Any = True,
) -> Options:
    """Checks these keywords, as a caller gave them."""
    return Options(
        as_dtype(dtype),
        None,
        None if initial is None else _scalar("initial", initial),
        _as_ddof(ddof, correction),
        0 if min_count is None else as_count("min_count", min_count),
        None if fill_value is None else _integer("fill_value", fill_value),
        bool(returned),
        bool(reproducible),
        bool(bias),
        bool(fisher),
    )


def as_dtype(dtype: Any) -> np.dtype | None:
    return None if dtype is None else supported(np.dtype(dtype), "dtype")


def as_empty(empty: Any, names: Sequence[str]) -> tuple[tuple[str, Scalar], ...]:
    if empty is None:
        return ()
    if not isinstance(empty, Mapping):
        raise TypeError(f"empty must map names to values, as {{'sum': nan}} does, not be {empty!r}")
    if unknown := [name for name in empty if name not in names]:
        raise ValueError(f"empty names {unknown[0]!r}, which is not among {', '.join(names)}")
    return tuple([(name, _scalar(f"empty[{name!r}]", value)) for name, value in empty.items()])


def _scalar(name: str, given: Any) -> Scalar:
    from mgreduce._api.compute import to_host  # It imports Dask, which `--help` needn't wait for.

    value = np.asarray(to_host(given))
    if value.ndim or not isinstance(value.item(), int | float | complex):
        raise ValueError(f"{name} must be one number, not {given!r}")
    return Scalar(repr(value.item()), value.item())


def _as_ddof(ddof: Any, correction: Any) -> float:
    if type(ddof) is int and correction is None:  # spares a small call the slower checks
        return float(ddof)
    if correction is not None:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = correction
    if isinstance(ddof, np.ndarray | np.generic) and not ddof.ndim:
        ddof = ddof.item()
    if not isinstance(ddof, Real):
        raise TypeError(f"ddof must be a real number, not {ddof!r}")
    return float(ddof)


def as_count(name: str, value: Any, least: int = 0) -> int:
    if (count := _integer(name, value)) < least:
        raise ValueError(f"{name} must be {least} or more, not {count}")
    return count


def _integer(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not -(2**63) <= (number := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must fit 64 bits, and {number} doesn't")
    return number
