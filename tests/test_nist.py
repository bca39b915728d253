"""NIST's reference sets for the mean and the standard deviation."""

import json
from fractions import Fraction

import numpy as np
import pytest
from forms import computed, in_memory, lazy

import mgreduce

SETS = ["Lew", "Lottery", "Mavro", "Michelso", "PiDigits", *(f"NumAcc{n}" for n in range(1, 5))]


def error(found, certified):
    return abs(Fraction(float(found)) / Fraction(certified) - 1)


@pytest.mark.parametrize("form", [in_memory, lazy])
@pytest.mark.parametrize("name", SETS)
def test_in_chunks_of_seven(backend, shared_data, form, name):
    certified = json.loads((shared_data / "nist" / "certified.json").read_text())[f"{name}.dat"]
    values = np.loadtxt(shared_data / "nist" / f"{name}.dat", skiprows=certified["skiprows"])
    assert values.shape == (certified["n"],)

    found = computed(mgreduce.stats(form(backend, values, 7), ["mean", "std"], ddof=1))
    assert error(found["mean"], certified["mean"]) <= 1e-14
    # Some sets lose digits as they are rounded to float64, before any arithmetic.
    allowed = max(1e-14, 2 * error(values.std(ddof=1), certified["std_ddof1"]))
    assert error(found["std"], certified["std_ddof1"]) <= allowed
