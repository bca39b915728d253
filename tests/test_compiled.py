"""The compiled CPU path against the oracles. Each library takes half a second, so they are few."""

import ctypes
import json
import mmap
from pathlib import Path

import digests
import numpy as np
import pytest
from backends import fetch
from expressions import Program, assert_same_bits
from forms import computed
from grouped import assert_by_group, assert_windows
from problems import hard_rows, pick, random_chunks, random_layout, random_values
from references import assert_statistics, expect, expect_pair
from samples import sample

import mgreduce
from mgreduce._backends import threads

pytestmark = [
    pytest.mark.usefixtures("compiled"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

# On either side of a vector's lanes, a batch, a segment and the room for states.
LENGTHS = [1, 2, 3, 5, 8, 15, 16, 17, 47, 48, 64, 65, 129, 200, 257, 600, 2049, 9000]


def random_case(seed, most=60_000):
    random = np.random.default_rng(seed)
    while np.prod(shape := [pick(random, LENGTHS) for _ in range(random.integers(1, 5))]) > most:
        pass
    axes = tuple(n for n in range(len(shape)) if random.random() < 0.5) or (len(shape) - 1,)
    return random, tuple(shape), axes


def laid_out(random, values):
    return random_layout(random, values) if random.random() < 0.5 else values


def flat_argmax(values, axes):
    moved = np.moveaxis(values, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: -len(axes)], -1).argmax(-1)


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setenv("MGREDUCE_THREADS", "3")
    monkeypatch.setattr(threads, "THREAD_ELEMENTS", 2000)
    monkeypatch.setattr(threads, "_LEAST_STRETCH_BYTES", 8)


@pytest.mark.usefixtures("three_threads")
class TestLayouts:
    """Whole numbers, so that an element that is missed or read twice changes the answer."""

    @pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
    def test_layouts_with_a_filter(self, compiled, dtype):
        for seed in range(200):
            random, shape, axes = random_case(seed)
            values = random.integers(1, 50, shape).astype(dtype)
            where = random.random([pick(random, [n, n, 1]) for n in shape]) < 0.7
            array = laid_out(random, values)
            if seed % 4 == 0:
                array = compiled.chunked(array, random_chunks(random, shape))
            found = fetch(mgreduce.sum(array, axes, where=laid_out(random, where)))
            np.testing.assert_array_equal(found, values.sum(axes, where=where), f"seed {seed}")

    @pytest.mark.parametrize("dtype", ["i2", "f4"])
    def test_layouts_of_the_first_of_equals(self, compiled, dtype):
        for seed in range(200):
            random, shape, axes = random_case(seed)
            values = random.integers(0, pick(random, [2, 50, 5000]), shape).astype(dtype)
            array = laid_out(random, values)
            if seed % 4 == 0:
                array = compiled.chunked(array, random_chunks(random, shape))
            found = fetch(mgreduce.argmax(array, axes))
            np.testing.assert_array_equal(found, flat_argmax(values, axes), f"seed {seed}")

    def test_layouts_by_label(self, compiled):
        for seed in range(150):
            random, shape, axes = random_case(seed)
            values = random.integers(1, 50, shape).astype("f4")
            by = random.integers(-1, 4, [pick(random, [n, n, 1]) for n in shape], "i4")
            by = np.sort(by, None).reshape(by.shape) if seed % 3 == 0 else by
            array = laid_out(random, values)
            if seed % 4 == 0:
                array = compiled.chunked(array, random_chunks(random, shape))
            found = computed(
                mgreduce.stats_by(array, laid_out(random, by), ["sum", "argmax"], axes, size=3)
            )
            for group in range(3):
                own = np.where(by == group, values, 0)
                first = np.where(own.any(axes), flat_argmax(own, axes), -1)
                for name, model in ("sum", own.sum(axes)), ("argmax", first):
                    taken = found[name].take(group, axes[0])
                    np.testing.assert_array_equal(taken, model, f"{name}, seed {seed}")


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        # Rows that are dealt out, with every number of them left over.
        *[((rows, 2100), (1,)) for rows in (4, 5, 6, 7, 9, 12, 13)],
        ((263, 130), (1,)),
        ((3, 70, 500), (2,)),
        # Depths that are spread, over an odd and an even number of batches.
        *[((length,), (0,)) for length in (32_768, 36_869, 41_000)],
        ((3, 40_001), (1,)),
        ((2, 3, 33_000), (0, 2)),
        ((20_003, 3), (0,)),
        ((1001, 100), (0,)),
    ],
    ids=str,
)
def test_reading_from_several_places_takes_each_element_once(compiled, shape, axes):
    random = np.random.default_rng(0)
    values = random.integers(1, 300, [n + 1 for n in shape]).astype("f4")
    values = values[tuple(map(slice, shape))]  # no axis continues another
    where = random.random(shape) < 0.9
    for view in values, values[::-1], values[..., ::-1], values.astype(">f4"):
        for array in view, compiled.chunked(view, (*shape[:-1], shape[-1] * 7 // 8)):
            found = fetch(mgreduce.sum(array, axes, where=where))
            np.testing.assert_array_equal(found, view.sum(axes, "f8", where=where).astype("f4"))
            found = fetch(mgreduce.argmax(array, axes))
            np.testing.assert_array_equal(found, flat_argmax(view, axes))


@pytest.mark.parametrize(
    ("name", "dtype"), [("argmax", "f4"), ("argmax", "i2"), ("nanargmin", "f8"), ("argmin", "?")]
)
def test_hard_values_in_a_lone_argmax(name, dtype):
    for length in 70, 1100:
        values = hard_rows(dtype, length)
        if name == "nanargmin":
            values = values[~np.isnan(values).all(1)]
        for array, axis in (values, 1), (values.T.copy(), 0):
            expect(name, array, axis).check(getattr(mgreduce, name)(array, axis))


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_64_bit_integers_round_to_float64_as_in_numpy(dtype):
    # Around each power of two and its negative, and around the ties between doubles above it.
    marks = [(1 << n) + (halves << n >> 53) for n in range(65) for halves in (0, 1, 3)]
    near = [sign * mark + step for mark in marks for sign in (1, -1) for step in (-1, 0, 1)]
    whole = np.array([n % (1 << 64) for n in near], "u8").view(dtype)
    assert_same_bits(mgreduce.max(mgreduce.lazy(whole).astype("f8"), ()), whole.astype("f8"))


@pytest.mark.parametrize("late", [3.0, np.nan])
@pytest.mark.parametrize("step", [1, -1])
def test_a_late_extreme_is_found_once_the_lanes_have_settled(late, step):
    values = np.ones((4, 30_001), "f4")[::step, 1:]
    values[1, 20_000] = values[2, 9_000] = late
    assert mgreduce.argmax(values, (0, 1)) == 50_000


def test_two_operands_whose_rows_share_cache_sets():
    a, b = np.random.default_rng(0).integers(0, 9, (2, 21, 1024)).astype("f4")
    np.testing.assert_array_equal(mgreduce.sum(mgreduce.lazy(a) * b, 0), (a * b).sum(0))


def test_reads_nothing_outside_the_array():
    """The array fills a page between two that can't be read."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), "u1")
    for start in 0, 2 * page:
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    values = memory[page : 2 * page].view("f4")
    values[:] = np.arange(len(values)) % 97
    for shape in (1001,), (3, 333), (333, 3), (9, 17), (50, 20), (2, 5, 100):
        count = np.prod(shape)
        for dense in values[:count].reshape(shape), values[-count:].reshape(shape):
            for view in dense, dense[::-1], dense[..., ::-1]:
                for axis in range(view.ndim):
                    assert (mgreduce.argmax(view, axis) == view.argmax(axis)).all()


SOME = ["sum", "nanmean", "std", "max", "nanmin", "nanargmin", "prod", "any", "count_nonzero"]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8"])
def test_hard_values(dtype):
    values = hard_rows(dtype, 200)
    # Side by side as rows in many ways, and then as columns.
    for array, axis in (values, 1), (values.T.copy(), 0):
        assert_statistics(
            mgreduce.stats(array, SOME, axis, fill_value=-1), array, axis, fill_value=-1
        )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_weighted_moments_of_masked_values(compiled, dtype):
    names = ["mean", "var", "skew", "kurtosis", "rms"]
    for seed in range(6):
        random = np.random.default_rng(seed)
        values = random_values(random, (5, 150), dtype)
        values = np.ma.MaskedArray(values, random.random(values.shape) < 0.2)
        weights = random.choice([0, 0.25, 1, 100], (1, 150))
        found = mgreduce.stats(values, names, 1, weights=weights)
        assert_statistics(found, values, 1, weights=weights)


def test_pairs():
    a, b = sample((4, 300), "f8") + 1e9, sample((300,), "i2", seed=1)
    expect_pair("corr", a, b, 1).check(mgreduce.corr(a, b, 1))


def test_a_long_sum_keeps_its_bound():
    values = np.full(3_000_001, 0.1)
    assert abs(mgreduce.sum(values) - 300_000.1) <= 1e-14 * 300_000.1


@pytest.mark.parametrize("by_label", [False, True])
def test_a_long_sum_of_weights_does_not_drift(by_label):
    """Equal weights change none of these, and rounding their sum goes the same way every time."""
    period, names = np.array([5.1, 5.7, 5.3, 6.9, 5.0]), ["var", "kurtosis"]
    values = np.lib.stride_tricks.sliding_window_view(np.resize(period, 100_079), 80)
    weights = np.full((len(values), 1), 0.1)
    if by_label:
        by = np.broadcast_to(np.array([0, 1, -1, 2]), (len(values), 4))
        found = mgreduce.stats_by(values[:, :4], by, names, size=3, weights=weights)
    else:
        found = mgreduce.stats(values, names, 0, weights=weights)
    kurtosis = np.mean((period - period.mean()) ** 4) / period.var() ** 2
    np.testing.assert_allclose(found["var"], period.var(), 1e-14)
    np.testing.assert_allclose(found["kurtosis"] + 3, kurtosis, 1e-14)


def test_numbers_and_parameters_are_not_compiled_in():
    values = sample((3, 100), "f8")
    for number in 0, 1:
        found = mgreduce.var(mgreduce.lazy(values) * (number + 2.5), 1, ddof=number)
        expect("var", values * (number + 2.5), 1, ddof=number).check(found)


@pytest.mark.parametrize("dtype", digests.AXES)
def test_reproducible_bits(dtype):
    recorded = json.loads(Path(__file__).with_name("digests.json").read_text())
    assert digests.digests(np.asarray, dtype) == recorded["digests"][dtype]


@pytest.mark.parametrize("seed", range(10))
def test_fusing_changes_no_value(seed):
    program = Program(seed)
    expression = program(map(mgreduce.lazy, program.sources))
    assert_same_bits(mgreduce.max(expression.real, ()), program.value.real)


def test_products_are_rounded_before_they_are_added():
    a = np.full(100, 1 + 2**-12, "f4")
    assert mgreduce.sum(mgreduce.lazy(a) * a - np.float32(1)) == 100 * 2**-11


def test_every_float16_widens_and_rounds_as_in_numpy():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    assert_same_bits(mgreduce.max(mgreduce.lazy(halves).astype("f8"), ()), halves.astype("f8"))
    exact = np.append(halves[:0x7C00].astype("f8"), [65536, 1e300])
    ties = (exact[1:] + exact[:-1]) / 2
    near = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    doubles = np.concatenate([near, -near, [np.inf, np.nan, 5e-324]])
    assert_same_bits(mgreduce.max(mgreduce.lazy(doubles).astype("f2"), ()), doubles.astype("f2"))


class TestGroups:
    NAMES = ("mean", "std", "argmin")

    @pytest.mark.parametrize("axis", [0, 1])
    def test_runs(self, compiled, axis):
        values = sample((30, 30))
        months = np.arange(30) // 2 % 5 - 1
        for array in values, compiled.chunked(values, 13):
            found = computed(mgreduce.stats_by(array, months, self.NAMES, axis, size=5))
            assert_by_group(found, values, np.expand_dims(months, 1 - axis), 5, axis)

    def test_windows(self):
        values = sample((11, 70))
        found = mgreduce.coarsen(values, {0: 2, 1: 3}, "mean", boundary="pad")
        assert_windows(found, "mean", values, {0: 2, 1: 3}, "pad")

    def test_labels(self):
        values, by = sample((3, 400)) + 1000, np.random.default_rng(0).integers(-1, 5, (3, 400))
        by[1].sort()
        assert_by_group(mgreduce.stats_by(values, by, self.NAMES, 1, size=4), values, by, 4, 1)

    @pytest.mark.parametrize("edges", [np.linspace(-1, 2, 31), [-3, 0, 0.1, 0.1, 0.5, 7]])
    def test_histograms(self, edges):
        near = np.array(edges, "f4")
        odd = [np.nan, np.inf, -np.inf, *near, *np.nextafter(near, -9), *np.nextafter(near, 9)]
        values = np.append(sample(1000), np.array(odd, "f4"))
        model = np.histogram(values.astype("f8"), edges)[0]
        np.testing.assert_array_equal(mgreduce.histogram(values, edges)[0], model)

    @pytest.mark.parametrize("dtype", ["i2", "f2"])
    def test_uneven_bins_of_every_16_bit_value(self, dtype):
        values, edges = np.arange(1 << 16, dtype="u2").view(dtype), [-900, -0.5, 0, 1, 7, 3000]
        model = np.histogram(values.astype("f8"), edges)[0]
        np.testing.assert_array_equal(mgreduce.histogram(values, edges)[0], model)

    def test_few_of_many_groups_in_each_chunk(self, compiled):
        labels = np.arange(900) * 211
        found = fetch(mgreduce.bincount(compiled.chunked(labels, 100)))
        np.testing.assert_array_equal(found, np.bincount(labels))

    @pytest.mark.parametrize("axis", [None, 0])
    def test_passes_of_a_quantile(self, compiled, axis):
        values, q = sample((70_000, 3)), [0.1, 0.5]
        array = compiled.chunked(values, (30_000, 3))
        found = fetch(mgreduce.quantile(array, q, axis, method="lower"))
        np.testing.assert_array_equal(found, np.quantile(values, q, axis, method="lower"))
