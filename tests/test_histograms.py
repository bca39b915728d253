"""histogram and bincount give NumPy's edges and counts."""

import itertools

import dask
import dask.array as da
import numpy as np
import pytest
from backends import Backend
from forms import computed, counting, delayed, device_of, eager, in_memory, lazy, without_sizes
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DTYPES, sample, whole_numbers

import mgreduce as mg

REAL = [dtype for dtype in DTYPES if dtype[0] not in "c?"]
FORMS = [eager, in_memory, lazy]


def assert_same(found, expected):
    for own, theirs in zip(computed(found), expected, strict=True):
        np.testing.assert_array_equal(own, theirs, strict=True)
    for own, theirs in zip(found, expected, strict=True):
        assert own.dtype == theirs.dtype
        assert own.shape == theirs.shape or np.isnan(own.shape[-1])


def around(edges, dtype):
    """The values of `dtype` nearest to each edge, on both sides."""
    if np.dtype(dtype).kind != "f":
        info = np.iinfo(dtype)
        near = [int(edge) + step for edge in edges for step in (-1, 0, 1)]
        return np.array([n for n in near if info.min <= n <= info.max], dtype)
    on = edges.astype(dtype)
    far = np.array([np.inf, -np.inf, np.nan], dtype)
    return np.concatenate([on, np.nextafter(on, far[0]), np.nextafter(on, far[1]), far])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u2", "i4", "i8"])
class TestValuesOnEdges:
    def test_even(self, backend, dtype):
        for count, ends in (7, (0.1, 0.7)), (90, (-100, 100)), (255, (np.float64(1 / 3), 101)):
            values = around(np.histogram_bin_edges(np.empty(0, dtype), count, ends), dtype)
            found = mg.histogram(backend.put(np.resize(values, 800)), count, ends)
            assert_same(found, np.histogram(np.resize(values, 800), count, ends))

    def test_given(self, backend, dtype):
        for edges in np.geomspace(0.1, 120, 37), np.array([-5, -5, 0, 1, 1, 90, 90]), [3, 4.5]:
            values = np.resize(around(np.array(edges), dtype), 160)
            assert_same(mg.histogram(backend.put(values), edges), np.histogram(values, edges))


@pytest.mark.parametrize(
    ("values", "edges"),
    [
        (np.array([2**62 - 1, 2**62, 2**62 + 1, 2**63 - 1]), np.array([0, 2**62, 2**63 - 1])),
        (np.float32([-np.inf, -3e38, 0, 3e38, np.inf]), np.array([-1e300, 0, 1e300, np.inf])),
        (np.float32([-np.inf, 0, np.inf]), np.array([-np.inf, 0, np.inf])),
        (np.float32([0, 1e-45, 3e-45, -0.0]), np.float32([0, 1e-45, 3e-45])),
        (np.array([1.0, 2]), np.array([1, 2]) + np.finfo("g").eps * np.array([2, -2], "g")),
        (sample(3000, "f8"), np.sort(sample(4097, "f8", 1))),
        (sample(3000, "f4"), np.sort(sample(4097, "f4", 1))),
        (sample(3000, "f4"), np.linspace(-2, 2, 20001)),
    ],
    ids=[
        "long integers",
        "beyond float32",
        "infinite",
        "subnormal",
        "long doubles",
        "many",
        "in shared",
        "even",
    ],
)
def test_unusual_edges(backend, values, edges):
    assert_same(mg.histogram(backend.put(values), edges), np.histogram(values, edges))


@pytest.mark.parametrize("dtype", ["i1", "u2"])
def test_every_short_integer(kernels, dtype):
    info, random = np.iinfo(dtype), np.random.default_rng(0)
    values = np.arange(info.min, info.max + 1).astype(dtype)
    cases = [(256, (info.min, info.max + 1)), (100, (info.min, info.max)), (1000, (3, 7))]
    cases += [(3, (0.2, 0.8)), (9, (-1e6, 1e7)), (4, (7e4, 8e4)), (4, (-9e4, -8e4))]
    cases += [(5, (5, 5 + 1e-3)), (7, (-1e30, 1e30))]
    cases += [(count, np.sort(random.uniform(info.min - 9, info.max + 9, 2))) for count in (1, 77)]
    for count, ends in cases:
        found = mg.histogram(kernels.put(values), count, ends)
        assert_same(found, np.histogram(values, count, ends))


@settings(max_examples=300)
@given(st.sampled_from(REAL), st.integers(0, 99), st.integers(0, 300), st.booleans(), st.data())
def test_as_numpy(dtype, seed, length, ranged, data):
    values = sample(length, dtype, seed) if seed % 2 else whole_numbers(length, dtype, seed)
    bins = data.draw(st.integers(1, 60) | st.sampled_from(["sqrt", "sturges", "rice"]))
    ends = data.draw(st.sampled_from([(0, 100), (-1.1, 0.3), (5, 5)])) if ranged else None
    try:
        expected = np.histogram(values, bins, ends)
    except ValueError:
        with pytest.raises(ValueError, match="Too many bins"):
            mg.histogram(values, bins, ends)
    else:
        assert_same(mg.histogram(values, bins, ends), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bins", [12, "sturges"])
@pytest.mark.parametrize("ends", [None, (-1, 2.5)])
def test_on_every_route(backend, form, bins, ends):
    values = sample((20, 30))
    found = mg.histogram(form(backend, values, ((7, 0, 13), 16)), bins, ends)
    assert_same(found, expected := np.histogram(values, bins, ends))
    for own, theirs in zip(mg.compute(*found, scheduler="sync"), expected, strict=True):
        assert backend.holds(own) and (mg.to_host(own) == theirs).all()


@pytest.mark.parametrize("form", [eager, lazy])
@pytest.mark.parametrize("axis", [0, 2, (0, 2)], ids=str)
@pytest.mark.parametrize("density", [False, True])
def test_each_slice(backend, form, axis, density):
    values = sample((9, 5, 40))
    edges = np.histogram_bin_edges(values, 6)
    slices = np.moveaxis(values, axis, range(-np.size(axis), 0))
    kept = slices.shape[: -np.size(axis)]
    counts = [np.histogram(slices[i], edges, density=density)[0] for i in np.ndindex(kept)]
    found = mg.histogram(form(backend, values, (4, 3, 24)), 6, axis=axis, density=density)
    assert_same(found, (np.reshape(counts, (*kept, 6)), edges))


@pytest.mark.parametrize(
    ("values", "rule", "ends"),
    [
        ([4.6, 5, 5.3], "sqrt", (5, 5)),
        (np.random.default_rng(0).random(999).astype("f2"), "rice", (0, 1)),
    ],
)
def test_rules_within_a_range(values, rule, ends):
    assert_same(mg.histogram(values, rule, ends), np.histogram(values, rule, ends))


OF_MORE_STATISTICS = ["scott", "doane", "fd", "stone"]
if np.lib.NumpyVersion(np.__version__) >= "2.3.0":  # which changed this rule
    OF_MORE_STATISTICS.append("auto")


@pytest.mark.filterwarnings("ignore:The number of bins estimated may be suboptimal")
@pytest.mark.parametrize("rule", OF_MORE_STATISTICS)
class TestRulesOfMoreStatistics:
    SKEWED = np.random.default_rng(3).gamma(2, 9, (20, 30))

    @pytest.mark.parametrize("ends", [None, (2.5, 60), (-9, -1)])
    def test_as_numpy(self, rule, ends):
        outlier, tied = np.append(self.SKEWED, 1e4), np.array([3.0] * 20 + [4, 50])
        few = [np.arange(3.0, 3 + n) ** 2 for n in range(4)]
        typed = [self.SKEWED.astype(dtype) for dtype in ("f8", "f4", "u1", "i8")]
        for values in *typed, outlier, tied, np.full(9, 7), *few:
            assert_same(mg.histogram(values, rule, ends), np.histogram(values, rule, ends))

    @pytest.mark.parametrize("ends", [None, (2.5, 60)])
    def test_lazily_of_the_values_that_count(self, rule, ends):
        values, where = self.SKEWED, sample((20, 30), "?", 1)
        array, calls = counting(np.ma.masked_greater(values, 50), 15)
        found = mg.histogram(array, rule, ends, where=where)
        assert not calls
        assert_same(found, np.histogram(values[where & (values <= 50)], rule, ends))

    def test_slices_share_the_bins_of_the_whole(self, rule):
        edges = np.histogram_bin_edges(self.SKEWED, rule)
        rows = np.array([np.histogram(row, edges)[0] for row in self.SKEWED])
        assert_same(mg.histogram(self.SKEWED, rule, axis=1), (rows, edges))


def test_stones_rule_warns_at_its_most_bins():
    with pytest.warns(RuntimeWarning, match="may be suboptimal"):
        assert len(mg.histogram([0.0] * 50 + [1], "stone")[0]) == 100


@pytest.mark.gpu
@pytest.mark.parametrize("rule", OF_MORE_STATISTICS)
def test_rules_on_a_gpu(rule):
    values, backend = sample((20, 30), "f4"), Backend("gpu")
    for array in backend.put(values), backend.chunked(values, 15):
        assert_same(mg.histogram(array, rule, (-1, 2)), np.histogram(values, rule, (-1, 2)))


class TestLazyEdges:
    @pytest.mark.parametrize("density", [False, True])
    def test_as_numpy(self, density):
        values, edges = sample(100), np.array([-2, -0.5, 0, 3])
        expected, given = np.histogram(values, edges, density=density), da.from_array(edges, 3)
        for array in values, da.from_array(values, 30):
            for bins in given, given[given < 9], [-2, given[1], 0, 3]:
                assert_same(mg.histogram(array, bins, density=density), expected)

    def test_from_an_earlier_pass(self):
        array, shares = da.from_array(values := sample(100), 30), [0, 0.25, 0.5, 1]
        counts, _ = mg.histogram(array, mg.quantile(array, shares, method="lower"))
        expected, _ = np.histogram(values, np.quantile(values, shares, method="lower"))
        assert mg.compute(counts)[0].tolist() == expected.tolist()

    @pytest.mark.parametrize("ends", [None, (0, 1)])
    def test_of_a_lazy_number(self, ends):
        numbers, calls = counting(np.array([3, 4]), 1)
        found = mg.histogram(values := sample(100), numbers.sum(), ends)
        assert not calls
        assert_same(found, np.histogram(values, 7, ends))

    def test_that_fall_raise_when_computed(self):
        counts, _ = mg.histogram(np.ones(3), -da.arange(3))
        with pytest.raises(ValueError, match="increase monotonically"):
            counts.compute()


def test_keepdims():
    found = mg.histogram(da.ones((4, 5, 6), chunks=3), 7, axis=(0, 2), keepdims=True)[0]
    assert found.shape == found.compute().shape == (1, 5, 1, 7)


@pytest.mark.parametrize(("dtype", "result"), [("f4", "f4"), ("c16", "c16"), ("u1", "u8")])
def test_weights(backend, dtype, result):
    values, weights = sample(500), whole_numbers(500, dtype)
    counts, edges = np.histogram(values, 5, weights=weights.astype(result))
    assert_same(mg.histogram(lazy(backend, values, 99), 5, weights=weights), (counts, edges))


def test_where_masks_and_expressions(backend):
    values, where = sample(300), sample(300, "?", 1)
    expected, device = np.histogram(values[where]), device_of(backend)
    assert_same(mg.histogram(backend.put(values), where=where), expected)
    masked = np.ma.array(values, mask=~where)
    assert_same(mg.histogram(da.from_array(masked, 70), device=device), expected)
    assert_same(mg.histogram(abs(mg.lazy(backend.put(values)))), np.histogram(abs(values)))


@pytest.mark.parametrize(
    "values",
    [np.zeros(0), np.full(5, 3, "f4"), np.ma.masked_all(4), np.array(2.5), np.array([True, False])],
    ids=["empty", "constant", "all masked", "0-d", "bool"],
)
def test_degenerate_ranges(values):
    plain = np.ma.compressed(values).astype("u1" if values.dtype == bool else values.dtype)
    for array in values, da.from_array(values, 2):
        assert_same(mg.histogram(array), np.histogram(plain))


class TestTwoPasses:
    @pytest.mark.parametrize("compute", [dask.compute, mg.compute])
    def test_chunks_are_made_again_and_never_all_held(self, compute):
        array, calls = counting(values := sample(400), 10)
        found = mg.histogram(array[1:] * 2, density=True)
        assert not calls
        assert_same(compute(*found, scheduler="sync"), np.histogram(values[1:] * 2, density=True))
        assert sorted(calls[:40]) == sorted(calls[40:]) == [(n,) for n in range(40)]

    @pytest.mark.parametrize("compute", [dask.compute, mg.compute])
    @pytest.mark.parametrize("call", [mg.histogram, mg.bincount])
    def test_data_that_changes_raises(self, compute, call):
        ticks = itertools.count()
        array = da.zeros(8, chunks=4, dtype=int).map_blocks(lambda a: a + next(ticks), dtype=int)
        with pytest.raises(RuntimeError, match="data changed between"):
            compute(call(array), scheduler="sync")

    def test_an_input_changed_in_place_afterwards(self):
        array = da.arange(6.0, chunks=2)
        counts, _ = mg.histogram(array, 2)
        array[0] = 5
        assert counts.compute().tolist() == [3, 3]

    def test_from_a_file_and_of_unknown_size(self, tmp_path):
        np.save(tmp_path / "a.npy", values := sample((20, 30)))
        array = mg.open_volume(tmp_path / "a.npy", chunks=8)
        assert_same(mg.histogram(array), np.histogram(values))
        assert_same(mg.histogram(without_sizes(delayed(array))), np.histogram(values))
        found = mg.histogram(values, weights=da.ones(values.shape, chunks=8))
        assert_same(found, np.histogram(values, weights=np.ones(values.shape)))

    def test_a_lazy_range(self):
        array = da.from_array(values := sample(100), 30)
        found = mg.histogram(array, 4, (mg.min(array), mg.mean(array)))
        assert_same(found, np.histogram(values, 4, (values.min(), mg.mean(values))))


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (([0, 2, 1],), {}, ValueError, "increase monotonically"),
        ((0,), {}, ValueError, "bins must be 1 or more"),
        ((2.5,), {}, TypeError, "bins must be an integer"),
        ((10**14,), {}, MemoryError, "800,000,000,000,000 bytes"),
        ((3, (1, 0)), {}, ValueError, "max must be larger than min"),
        ((3, (0, np.inf)), {}, ValueError, "not finite"),
        ((3, 5), {}, ValueError, "range must be two numbers"),
        ((da.ones((2, 2)),), {}, ValueError, "must be 1d"),
        ((da.ones(1),), {}, ValueError, "at least two edges"),
        ((da.ones(3, dtype=complex),), {}, TypeError, "must be real numbers"),
        ((da.ones(()), (0, 1)), {}, TypeError, "bins must be an integer"),
        (("best",), {}, ValueError, "'best' for bins is unknown"),
        (("sqrt",), {"weights": np.ones(6)}, TypeError, "takes no weights"),
        ((), {"weights": np.ones(5)}, ValueError, "weights has shape"),
        ((), {"axis": 1}, np.exceptions.AxisError, "axis 1"),
    ],
)
def test_bad_bins_raise_at_the_call(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        mg.histogram(da.ones(6, chunks=2), *arguments, **keywords)


def test_values_without_a_range():
    with pytest.raises(ValueError, match=r"range of \[nan, nan\] is not finite"):
        mg.histogram([1, np.nan])
    with pytest.raises(TypeError, match="Complex values have no bins"):
        mg.histogram([1j])


class TestBincount:
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize(("dtype", "minlength"), [("u2", 0), ("i8", 300), ("?", 0)])
    def test_as_numpy(self, backend, form, dtype, minlength):
        x = whole_numbers(200, "u1").astype(dtype)
        found = mg.bincount(form(backend, x, 64), minlength=minlength)
        assert_same([found], [np.bincount(x, minlength=minlength)])

    @pytest.mark.parametrize("dtype", ["f4", "i2"])
    def test_weights_give_float64(self, backend, dtype):
        x, weights = whole_numbers(200, "u1"), whole_numbers(200, dtype, 1)
        assert_same([mg.bincount(lazy(backend, x, 64), weights)], [np.bincount(x, weights)])

    def test_empty(self):
        assert mg.bincount([]).tolist() == []
        assert mg.bincount(da.zeros(0, dtype=int), minlength=2).compute().tolist() == [0, 0]

    @pytest.mark.parametrize(
        ("x", "keywords", "error", "message"),
        [
            ([1, -2], {}, ValueError, "the least is -2"),
            ([1.0], {}, TypeError, "counts integers"),
            ([[1]], {}, ValueError, "one dimension"),
            ([2**50], {}, MemoryError, "bytes"),
            ([1], {"minlength": -1}, ValueError, "minlength must be 0 or more"),
            ([1], {"weights": [1j]}, TypeError, "real weights"),
        ],
    )
    def test_bad_input(self, x, keywords, error, message):
        with pytest.raises(error, match=message):
            mg.bincount(x, **keywords)


def test_edges_keep_the_sign_of_a_zero_whatever_came_before():
    for end in 0.0, -0.0, 0.0:
        assert repr(float(mg.histogram(np.ones(2), 2, (-1.0, end))[1][-1])) == repr(end)
