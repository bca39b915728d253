"""Float64 addition with small rounding error. The twin of compensated.cuh."""

import numpy as np

from mgreduce._core.twins import Fields

# Adding this many values one after another errs by less than 2e-15 of their magnitudes.
_RUN = 16


def rounding_error(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
    b_part = total - a
    return (a - (total - b_part)) + (b - b_part)


def corrected(total: np.ndarray, error: np.ndarray) -> np.ndarray:
    if np.count_nonzero(np.isfinite(error)) == error.size:
        return total + error
    return total + np.nan_to_num(error, nan=0, posinf=0, neginf=0)


def increased(running: Fields, amount: np.ndarray) -> Fields:
    """Adds `amount` to a running sum, which is (total,) or, if compensated, (total, error)."""
    total = running[0] + amount
    return total, *(error + rounding_error(running[0], amount, total) for error in running[1:])


def merged(left: Fields, right: Fields) -> Fields:
    total, *errors = increased(left, right[0])
    return total, *map(np.add, errors, right[1:])


def value_of(running: Fields) -> np.ndarray:
    return corrected(*running) if len(running) > 1 else running[0]


def tree_sum(values: np.ndarray) -> np.ndarray:
    """Column sums. NumPy adds pairwise only along the axis that is contiguous in memory."""
    alone = values.shape[1] == 1 or abs(values.strides[1]) > values.itemsize
    if not (values.strides[0] == values.itemsize and alone and values.flags.aligned):
        while len(values) > _RUN:
            groups, spare = divmod(len(values), _RUN)
            runs = values[spare:].reshape(_RUN, groups, -1).sum(axis=0)
            if spare:
                runs[0] += values[:spare].sum(axis=0)
            values = runs
    return np.add.reduce(values, 0)
