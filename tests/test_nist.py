"""NIST's reference sets for the mean and the standard deviation."""

import json
from fractions import Fraction

import numpy as np
import pytest
from forms import computed, in_memory, lazy

import mgreduce

MEASURED = ["Lew", "Lottery", "Mavro", "Michelso", "PiDigits"]
# Each is its mean, then pairs of values one standard deviation below and above it.
NUM_ACC = {
    "NumAcc1": ("10000002", "1", 1),
    "NumAcc2": ("1.2", "0.1", 500),
    "NumAcc3": ("1000000.2", "0.1", 500),
    "NumAcc4": ("10000000.2", "0.1", 500),
}
pytestmark = pytest.mark.parametrize("form", [in_memory, lazy])


def error(found, certified):
    return abs(Fraction(float(found)) / Fraction(certified) - 1)


def check_in_chunks_of_seven(backend, form, values, mean, std):
    found = computed(mgreduce.stats(form(backend, values, 7), ["mean", "std"], ddof=1))
    assert error(found["mean"], mean) <= 1e-14
    # Some sets lose digits as they are rounded to float64, before any arithmetic.
    assert error(found["std"], std) <= max(1e-14, 2 * error(values.std(ddof=1), std))


@pytest.mark.parametrize("name", NUM_ACC)
def test_constructed(backend, form, name):
    mean, std, pairs = map(Fraction, NUM_ACC[name])
    values = np.array([mean, *[mean - std, mean + std] * int(pairs)], float)
    check_in_chunks_of_seven(backend, form, values, mean, std)


@pytest.mark.parametrize("name", MEASURED)
def test_measured(backend, shared_data, form, name):
    certified = json.loads((shared_data / "nist" / "certified.json").read_text())[f"{name}.dat"]
    values = np.loadtxt(shared_data / "nist" / f"{name}.dat", skiprows=certified["skiprows"])
    assert values.shape == (certified["n"],)
    check_in_chunks_of_seven(backend, form, values, certified["mean"], certified["std_ddof1"])
