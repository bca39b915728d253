"""The kernels that large arrays get, on arrays small enough for the exact references."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from math import prod

import dask.array as da
import numpy as np
import pytest
from backends import Backend, fetch
from forms import computed
from grouped import assert_by_group
from problems import pick, random_values
from references import REFERENCES, assert_statistics
from samples import DTYPES, shifted, whole_numbers

import mgreduce
from mgreduce._api.table import STATISTICS
from mgreduce._backends.cuda import launch, runtime, sizing

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("as_if_large"),
]
LENGTHS = (2, 3, 3, 5, 7, 8, 9, 12, 17, 27, 32, 49, 70, 150, 203, 512, 1031)
NARROW = ("?", "i1", "u1", "i2", "u2", "f2")
COMMON = ("sum", "mean", "std", "max", "argmin", "argmax", "kurtosis")


def in_random_layout(random, values):
    """Dense, but in any order of axes, reversed or at an odd address."""
    order = random.permutation(values.ndim) if random.random() < 0.4 else np.arange(values.ndim)
    memory = np.zeros([values.shape[axis] for axis in order], values.dtype)
    memory = shifted(memory, pick(random, [0, 0, 1, 2, 3, 5]) * values.itemsize % 16)
    steps = tuple(slice(None, None, pick(random, [1, 1, 1, -1])) for _ in order)
    view = memory[steps].transpose(np.argsort(order))
    view[...] = values
    return view


def check_random_case(kernels, seed):
    random = np.random.default_rng(seed)
    shape = (10**6,)
    while not 100 < prod(shape) < 7000:
        shape = tuple(pick(random, LENGTHS) for _ in range(pick(random, [1, 2, 2, 2, 3, 3, 4])))
    axes = tuple(axis for axis in range(len(shape)) if random.random() < 0.5) or (0,)
    dtype = np.dtype(pick(random, pick(random, [NARROW, DTYPES])))
    names = {pick(random, COMMON), pick(random, [*STATISTICS])} - {"ptp" * (dtype.kind == "b")}
    names = [n for n in sorted(names) if REFERENCES[n].takes_complex or dtype.kind != "c"] or [
        "sum"
    ]
    values = in_random_layout(random, random_values(random, shape, dtype))
    keywords = {"fill_value": -1} if any(name.startswith("nanarg") for name in names) else {}
    if random.random() < 0.25 and not {"min", "max", "ptp", "argmin", "argmax"} & {
        name.removeprefix("nan") for name in names
    }:
        mask = random.random([pick(random, [n, n, n, 1]) for n in shape]) < 0.8
        keywords["where"] = in_random_layout(random, mask) if seed % 2 else mask
    if random.random() < 0.2:
        array = kernels.chunked(values, [n // 2 + 1 if n > 9 else n for n in shape])
        given = keywords
    else:
        array = kernels.put(values)
        given = {key: kernels.put(own) if key == "where" else own for key, own in keywords.items()}
    results = computed(mgreduce.stats(array, names, axes, **given))
    assert_statistics(results, values, axes, **keywords)


@pytest.mark.parametrize("seed", range(40))
def test_random_case(kernels, seed):
    check_random_case(kernels, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40, 400))
def test_further_random_cases_on_a_gpu(seed):
    check_random_case(Backend("gpu"), seed)


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [((3, 203), "u1", 1), ((150, 3), "i2", 0), ((5, 70, 3), "f4", (0, 1)), ((2, 333), "f4", None)],
)
def test_labels_and_quantiles_of_unaligned_lines(kernels, shape, dtype, axis):
    values = shifted(whole_numbers(shape, dtype), np.dtype(dtype).itemsize)
    array, by = kernels.put(values), np.random.default_rng(0).integers(-1, 3, shape).astype("i1")
    results = mgreduce.stats_by(array, kernels.put(by), ["sum", "argmax"], axis, size=3)
    assert_by_group(computed(results), values, by, 3, axis)
    for own in array, kernels.chunked(values, [n // 2 + 1 if n > 9 else n for n in shape]):
        np.testing.assert_array_equal(fetch(mgreduce.median(own, axis)), np.median(values, axis))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f4"])
@pytest.mark.parametrize("most_splits", [sizing.MOST_SPLITS, 1], ids=["split", "unsplit"])
def test_subtotals_hold_the_largest_values(kernels, monkeypatch, dtype, most_splits):
    """A thread gets as many values as a subtotal takes, or if it must get more, no subtotal."""
    monkeypatch.setattr(launch, "cheapest", lambda plans, *_: (plans[0], 1))
    monkeypatch.setattr(launch, "MOST_SPLITS", most_splits)
    low, high = (1e6, 1e6 + 1) if dtype == "f4" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    length, highs = 4 << 15, [1, 2 << 15, (4 << 15) - 1]
    values = np.where(np.arange(length) < np.array(highs)[:, None], high, low).astype(dtype)
    found = computed(mgreduce.stats(kernels.put(values), ["mean", "var", "kurtosis"], 1))
    shares, gap = [Fraction(own, length) for own in highs], Fraction(high - low)
    exact = {
        "mean": [Fraction(low) + gap * p for p in shares],
        "var": [gap**2 * p * (1 - p) for p in shares],
        "kurtosis": [1 / (p * (1 - p)) - 6 for p in shares],
    }
    for name, own in exact.items():
        tolerance = 2.0**-23 if dtype == "f4" else 1e-13
        np.testing.assert_allclose(found[name], [*map(float, own)], tolerance, err_msg=name)


@pytest.mark.parametrize("last", ["broadcast", "strided"])
def test_chunk_with_lines_of_one_element_among_unaligned_ones(kernels, last):
    """Its strides along them mean nothing, and here differ from those of the other chunk."""
    values, where = whole_numbers((6, 202), "u1"), np.arange(6).reshape(6, 1) % 2 == 0
    if last == "broadcast":
        found = mgreduce.sum(kernels.chunked(values, (6, 201)), 1, where=where)
        np.testing.assert_array_equal(fetch(found), values.sum(1, where=where))
    else:
        parts = values[:, :201].copy(), values[:, 201].copy()[:, None]
        array = da.concatenate([kernels.chunked(part, -1) for part in parts], 1)
        np.testing.assert_array_equal(fetch(mgreduce.sum(array, 1)), values.sum(1))
        np.testing.assert_array_equal(fetch(mgreduce.median(array, 1)), np.median(values, 1))


def test_variance_of_constant_bytes_is_zero_whatever_the_lanes_count(kernels):
    values = np.repeat(np.arange(256, dtype="u1")[:, None], 1000, 1)
    where = np.random.default_rng(0).random(values.shape) < 0.9
    assert not fetch(mgreduce.var(kernels.put(values), 1, where=kernels.put(where))).any()


class TestLongBatchesThatStartWithAnOutlier:
    """Sums about the first value cancel the most there."""

    def rows(self, dtype, length):
        random, top = np.random.default_rng(0), np.iinfo(dtype).max
        values = np.repeat(random.integers(top // 2, top, (300, 1)), length, 1).astype(dtype)
        values[:, 0] = random.integers(20, size=300)
        return values

    @pytest.mark.parametrize(("dtype", "length"), [("u1", 96), ("u2", 64)])
    def test_kurtosis(self, kernels, dtype, length):
        found = fetch(mgreduce.kurtosis(kernels.put(self.rows(dtype, length)), 1, fisher=False))
        np.testing.assert_allclose(found, length**2 / (length - 1) - 3, 1e-13)

    def test_variance_of_scaled_bytes(self, kernels):
        values, scale = self.rows("u1", 96), np.float64(0.1)
        found = fetch(mgreduce.var(kernels.chunked(values, -1) * scale, 1))
        gaps = values[:, 1] * scale - values[:, 0] * scale
        np.testing.assert_allclose(found, gaps**2 * 95 / 96**2, 1e-13)


def test_states_too_large_for_lanes_to_share_on_short_lines(kernels):
    values = whole_numbers((33, 40, 5), "f8")
    for found in mgreduce.sum_many([kernels.put(values)] * 9, (0, 2), reproducible=True):
        np.testing.assert_array_equal(fetch(found), values.sum((0, 2)))


def test_general_variant_of_many_operands_fits_the_arguments(emulated, monkeypatch):
    monkeypatch.setattr(sizing, "SMALL_ELEMENTS", 1 << 20)
    values, axes = np.ma.masked_equal(whole_numbers((2,) * 7), 1), (0, 2, 4, 6)
    for found in mgreduce.sum_many([values] * 16, axes, device="gpu"):
        np.testing.assert_array_equal(found, values.sum(axes))


class TestAllNanSlices:
    """A probe of each slice's first values spares the host the wait for the rest."""

    @pytest.fixture
    def waits(self, kernels, monkeypatch):
        seen, gpu = [], runtime.current_gpu()
        synchronize = gpu.synchronize
        monkeypatch.setattr(gpu, "synchronize", lambda: seen.append(synchronize()), raising=False)
        return seen

    @pytest.mark.parametrize("axis", [0, 1])
    @pytest.mark.parametrize("missing", [0, 7, 8, 299, 300])
    def test_only_a_wholly_missing_slice_raises(self, kernels, waits, axis, missing):
        values = whole_numbers((300, 300))
        np.moveaxis(values, axis, 0)[:missing, 299] = np.nan
        array = kernels.put(values)
        waits.clear()
        if missing == 300:
            with pytest.raises(ValueError, match="All-NaN slice"):
                mgreduce.nanargmax(array, axis)
        else:
            found = fetch(mgreduce.nanargmax(array, axis))
            np.testing.assert_array_equal(found, np.nanargmax(values, axis))
        assert len(waits) == (missing >= 8)


def test_splits_meet_without_a_second_launch(emulated, launches):
    values = whole_numbers(400_001)
    assert fetch(mgreduce.sum(emulated.put(values))) == values.sum(dtype="f8")
    [(_, grid, _)] = launches
    assert grid[1] > 1


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_splits_of_launches_that_overlap_meet_apart(own_streams):
    import cupy

    def sums(number):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else cupy.cuda.Stream.ptds:
            array = cupy.ones((3, 1 << 19), "i4")
            found = []
            for _ in range(300):
                array += number
                found.append(mgreduce.sum(array, 1))
            return cupy.stack(found).get()

    with ThreadPoolExecutor(4) as threads:
        for number, found in enumerate(threads.map(sums, range(4))):
            expected = (1 + number * np.arange(1, 301)) << 19
            np.testing.assert_array_equal(found, np.stack([expected] * 3, 1))
