"""The oracle accepts right answers and refuses wrong ones."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_sum, round_once


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["f2", "f4", "f8"]))
def test_rounding_agrees_with_a_cast(number, dtype):
    with np.errstate(over="ignore"):
        assert round_once(Fraction(number), dtype) == np.float64(number).astype(dtype)


def test_rounding_happens_once():
    just_above_a_tie = 1 + Fraction(1, 2**24) + Fraction(1, 2**80)
    assert round_once(just_above_a_tie, "f4") == 1 + 2**-23


@pytest.mark.parametrize(
    ("values", "right", "wrong"),
    [
        (np.float32([1, 0.5]), np.float32(1.5), np.float32(1.5 + 2**-22)),
        (np.float32([2, -0.5]), np.float32(1.5), np.float32(1.5 + 2**-23)),
        (np.float32([2**-140] * 2), np.float32(2**-139), np.float32(0)),
        (np.float32([3e38] * 2), np.float32(np.inf), np.finfo("f4").max),
        (np.float32([1, 2]), np.float32(3), np.float64(3)),
        (np.float32([1, 2]), np.float32(3), np.float32([3])),
        (np.float32([1, 2]), np.float32(3), np.float32(np.nan)),
        (np.float64([0.5, 0.5]), 1 + 9e-15, 1 + 11e-15),
        (np.float64([np.inf, -np.inf]), np.nan, np.inf),
        (np.complex128([1, 2j]), 1 + 2j, 1 - 2j),
        (np.int64([2**63 - 1, 1]), -(2**63), 2**63 - 1),
    ],
)
def test_sum_check(values, right, wrong):
    assert_sum(right, values)
    with pytest.raises(AssertionError):
        assert_sum(wrong, values)
