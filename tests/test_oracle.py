"""The oracle accepts right answers and refuses wrong ones."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_sum, round_once
from references import REFERENCES, expect
from samples import sample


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


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("name", [name for name in REFERENCES if hasattr(np, name)])
def test_reference_accepts_numpy_and_refuses_a_near_miss(name, dtype):
    values = sample((3, 7), dtype)
    values[0, 1] = np.nan if name.startswith("nan") else 0
    expected, right = expect(name, values, 1), getattr(np, name)(values, 1)
    expected.check(right)
    wrong = right * (1 + 1e-12) if right.dtype.kind in "fc" else ~right
    with pytest.raises(AssertionError):
        expected.check(wrong)


@pytest.mark.parametrize(
    ("name", "values", "keywords", "right", "wrong"),
    [
        ("rms", np.float64([1, 7]), {}, np.float64(5), np.float64(4)),
        ("count", np.float64([1, np.nan]), {}, np.int64(1), np.int64(2)),
        ("min", np.float64([0, -0.0]), {}, np.float64(-0.0), np.float64(0)),
        ("var", np.float32([0, 2]), {}, np.float32(1), np.float32(1 + 2**-22)),
        ("var", np.float64([7, 7]), {}, np.float64(0), np.float64(1e-300)),
        (
            "var",
            np.int8([0, 4]),
            {"weights": np.int8([3, 1]), "ddof": 1},
            np.float64(4),
            np.int8(4),
        ),
        ("sum", np.ma.masked_all(2), {}, np.ma.masked, np.float64(0)),
    ],
)
def test_reference_beyond_numpy(name, values, keywords, right, wrong):
    expected = expect(name, values, **keywords)
    expected.check(right)
    with pytest.raises(AssertionError):
        expected.check(wrong)
