"""What is particular to `skew` and `kurtosis`. test_statistics.py runs them beside the others."""

import numpy as np
import pytest
from backends import Backend
from forms import computed, lazy
from references import assert_statistics, expect
from samples import sample
from scipy import stats

import mgreduce as mg

BOTH = ["skew", "kurtosis"]
VARIANTS = [
    ("skew", {}),
    ("skew", {"bias": False}),
    ("kurtosis", {}),
    ("kurtosis", {"bias": False}),
    ("kurtosis", {"fisher": False}),
    ("kurtosis", {"fisher": False, "bias": False}),
]


@pytest.mark.parametrize(("name", "keywords"), VARIANTS)
def test_agrees_with_scipy_down_to_samples_too_small_to_correct(backend, name, keywords):
    values = sample((7, 8), "f8") ** 2
    values[~np.tri(7, 8, 1, bool)] = np.nan
    model = getattr(stats, name)
    expected = np.array([model(row[row == row], **keywords) for row in values])
    found = computed(getattr(mg, f"nan{name}")(backend.put(values), 1, **keywords))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    reference = expect(f"nan{name}", values, 1, **keywords)
    reference.check(expected)
    with pytest.raises(AssertionError):
        reference.check(expected + 1e-11)


@pytest.mark.parametrize(("name", "keywords"), VARIANTS)
def test_weights_are_repeats(name, keywords):
    values, repeats = sample(6, "f8"), np.array([0, 1, 5, 2, 1, 3])
    expected = getattr(stats, name)(values.repeat(repeats), **keywords)
    assert getattr(mg, name)(values, weights=repeats, **keywords) == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4", "f8"])
def test_an_outlier_first(backend, dtype):
    values = (sample((3, 2**12 + 1), "u1") % 3).astype(dtype)
    values[:, 0] = np.iinfo(dtype).max if values.dtype.kind in "iu" else 1e6 + 0.3
    for length in 63, 2**12 + 1:
        own = values[:, :length]
        assert_statistics(computed(mg.stats(backend.put(own), BOTH, 1)), own, 1)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_many_chunks_of_a_large_mean(dtype):
    values = (2.0 ** (np.finfo(dtype).nmant - 8) + sample(600, "f8") ** 2).astype(dtype)
    results = mg.stats(lazy(Backend("cpu"), values, 2), BOTH, split_every=99)
    assert_statistics(computed(results), values)


def test_has_the_range_of_a_variance_and_gives_nan_beyond(backend):
    scales = np.array([[1e145], [1e80], [1e-80], [1e-145], [1e160], [1e-160]])
    values = sample((6, 64), "f8") * scales
    found = computed(mg.stats(lazy(backend, values, (-1, 16)), BOTH, 1))
    assert_statistics({name: own[:4] for name, own in found.items()}, values[:4], 1)
    assert np.isnan([own[4:] for own in found.values()]).all()


def test_a_huge_value_of_weight_zero(backend):
    values, weights = sample((2, 8), "f8"), np.arange(8.0)[None]
    values[:, 0] = 1e300
    results = mg.stats(backend.put(values), BOTH, 1, weights=weights)
    assert_statistics(computed(results), values, 1, weights=weights)


@pytest.mark.parametrize("name", BOTH)
def test_bad_input(name):
    function = getattr(mg, name)
    with pytest.raises(TypeError, match="skew and kurtosis take real numbers"):
        function([1j, 2, 3])
    with pytest.raises(ValueError, match="must not be negative"):
        function([1, 2, 3], weights=[1, -1, 1])
    with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
        assert np.isnan(function([]))


@pytest.mark.parametrize(("name", "keyword"), [("var", "bias"), ("skew", "fisher")])
def test_stats_refuses_a_keyword_that_nothing_takes(name, keyword):
    with pytest.raises(ValueError, match=f"{keyword} was given"):
        mg.stats([1, 2, 4], name, **{keyword: False})
