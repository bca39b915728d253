"""`linregress` against exact arithmetic."""

from fractions import Fraction
from math import nan, sqrt

import dask.array as da
import numpy as np
import pytest
from forms import computed, counting
from numpy.testing import assert_allclose, assert_array_equal

import mgreduce as mg
from mgreduce._backends.cuda import launch

PARTS = ["slope", "intercept", "rvalue", "stderr"]


def assert_within_bounds(found, x, y, weights=None):
    """The bounds of docs/reference/accuracy.md, for one line."""
    weights = np.ones(len(x)) if weights is None else weights
    keep = (x == x) & (y == y)
    x, y, w = (np.array([*map(Fraction, each[keep].tolist())]) for each in (x, y, weights))
    n, dtype = w.sum(), found["slope"].dtype
    x_mean, y_mean = w @ x / n, w @ y / n
    dx, dy = x - x_mean, y - y_mean
    xx, yy, xy = w @ (dx * dx), w @ (dy * dy), w @ (dx * dy)
    slope, s, eps = xy / xx, sqrt(yy / xx), 1e-13 if dtype == "f8" else 1e-8
    for value, right, bound in [
        (found["slope"], slope, 2 * s),
        (found["intercept"], y_mean - slope * x_mean, 2 * s * abs(x_mean) + sqrt(w @ y**2 / n)),
        (found["rvalue"], xy / sqrt(xx * yy), 1),
        (float(found["stderr"]) ** 2, (yy - slope * xy) / xx / (n - 2), 4 * s**2 / (n - 2)),
    ]:
        assert abs(float(value) - right) <= eps * bound + np.finfo(dtype).eps * abs(right)


def noisy_lines(times, dtype):
    """A row for each size of noise, down to none, with gaps."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(4, len(times))) * [[100], [1], [1e-4], [0]]
    lines = 300 - 0.37 * np.arange(len(times)) + noise
    return np.where(random.random(lines.shape) < 0.2, nan, lines).astype(dtype)


def test_gaps_and_large_times(backend):
    times = 1.7e9 + np.arange(50.0)
    lines = noisy_lines(times, "f4")
    found = computed(mg.nanlinregress(backend.put(times), backend.put(lines), 1))
    assert list(found) == PARTS
    for row, line in enumerate(lines):
        assert_within_bounds({part: found[part][row] for part in PARTS}, times, line)


def test_a_thread_measures_a_long_series_from_its_first_pair(kernels, monkeypatch):
    """That pair may be an outlier, and may come only after a long gap."""
    monkeypatch.setattr(launch, "cheapest", lambda plans, *_: (plans[0], 1))
    times = np.arange(5000, dtype="f4") + 2**20
    lines = noisy_lines(times, "f4") + np.float32(1e5)
    lines[0, 0], lines[1, :100], lines[1, 100] = 1e9, nan, -1e9
    found = computed(mg.nanlinregress(kernels.put(times[:, None]), kernels.put(lines.T.copy()), 0))
    for row in 0, 1, 3:
        assert_within_bounds({part: found[part][row] for part in PARTS}, times, lines[row])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "times", [np.arange(50, dtype="f4"), 1_700_000_000_000_000_001 + 3 * np.arange(50)]
)
def test_either_array_may_lead(times, weighted):
    line, weights = noisy_lines(times, "f4")[1], np.arange(50, dtype="f4") if weighted else None
    for x, y in (da.from_array(times, 7), line), (times, da.from_array(line, 9)):
        found = computed(mg.nanlinregress(x, y, weights=weights))
        assert found["slope"].dtype == np.result_type(times, line)
        assert_within_bounds(found, times, line, weights)


def test_as_in_scipy():
    stats = pytest.importorskip("scipy.stats")
    x, y = np.random.default_rng(1).normal(size=(2, 30))
    found, right = mg.linregress(x, y), stats.linregress(x, y)
    assert_allclose([found[part] for part in PARTS], [getattr(right, p) for p in PARTS], 1e-12)


def test_lines_that_lack_something(backend):
    x = np.array([[0.1, 0.1, 0.1], [1, 2, 4], [1, 2, nan], [1, 2, 3], [1, nan, nan]])
    y = np.array([[1, 2, 3], [0.1, 0.1, 0.1], [1, 3, 0], [1, np.inf, 2], [1, 2, 3]], "f4")
    found = computed(mg.nanlinregress(backend.put(x), backend.put(y), 1))
    right = [[nan] * 4, [0, y[1, 0], nan, 0], [2, -1, 1, nan], [nan] * 4, [nan] * 4]
    assert_array_equal(np.transpose([found[part] for part in PARTS]), right)


def test_nan_propagates_unless_it_is_left_out():
    x, y = np.arange(6.0), np.array([0, 1, 2, nan, nan, nan])
    assert np.isnan([*mg.linregress(x, y).values()]).all()
    assert mg.linregress(x, y, where=x < 3, keepdims=True)["slope"].tolist() == [1]
    masked = np.ma.masked_invalid([y, y + nan])
    assert mg.linregress(x, masked, 1)["stderr"].tolist() == [0, None]


def test_one_read():
    y, reads = counting(np.float32([1, 3, 5, 7]), 3)
    found = mg.linregress(1.7e9 + np.arange(4.0), y)
    assert not reads
    assert [*computed(found).values()] == [2, 1 - 3.4e9, 1, 0]
    assert len(reads) == 2


def test_bad_input():
    with pytest.raises(TypeError, match=r"linregress.* real numbers"):
        mg.linregress(np.ones(3), np.ones(3, complex))
    with pytest.raises(ValueError, match="don't broadcast"):
        mg.linregress(np.ones(3), np.ones(4))
