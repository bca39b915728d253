"""Quantiles have the order statistics of a full sort, by each of the three methods."""

import itertools
from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import VOLUME, connected, directly, remove_worker, scattered
from forms import computed, counting, delayed, device_of, eager, in_memory, lazy, without_sizes
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import round_once, slices
from samples import DTYPES, record_field, sample, shifted, whole_numbers
from test_groups import chunkings, with_peak

import mgreduce as mg
from mgreduce._accumulators.order import METHODS
from mgreduce._execute import local
from mgreduce._plan import strips

REAL = [dtype for dtype in DTYPES if dtype[0] != "c"]
Q = [0, 0.01, 0.25, 0.5, 0.77, 1]
BEYOND_SHARED_MEMORY = 30_001

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice", "ignore:Quantile of an empty")


def exact(values, q, method, dtype, skips_nan):
    """The bounds on one slice's quantile. NumPy gives only the position among the ranks."""
    numbers = [x for x in values.tolist() if x == x]
    if not numbers or (len(numbers) < len(values) and not skips_nan):
        return np.nan, np.nan
    numbers.sort(key=lambda x: (x, not np.signbit(x)))
    rank, share = divmod(np.quantile(np.arange(len(numbers), dtype=float), q, method=method), 1)
    a, b = numbers[int(rank)], numbers[int(rank) + bool(share)]
    if a == b or not np.isfinite([float(a), float(b)]).all():
        return (a if a == b != 0 else a + b,) * 2
    found = Fraction(a) + (Fraction(b) - Fraction(a)) * Fraction(share)
    slack = (abs(Fraction(a)) + abs(Fraction(b))) * Fraction(len(numbers), 2**52)
    return round_once(found - slack, dtype), round_once(found + slack, dtype)


def assert_quantiles(result, values, q, axis=None, method="linear", where=True, skips_nan=False):
    found, data = computed(result), values.astype("u1") if values.dtype == bool else values
    model = np.quantile(np.ones(1, data.dtype.newbyteorder("=")), q, method=method)
    keeps_bool = values.dtype == bool and model.dtype == data.dtype
    assert found.dtype == result.dtype == (bool if keeps_bool else model.dtype)
    assert found.shape == model.shape + np.zeros(values.shape, bool).any(axis).shape
    rows = list(
        zip(slices(data, axis), slices(np.broadcast_to(where, data.shape), axis), strict=True)
    )
    pairs = itertools.product(np.ravel(q), rows)
    for own, (share, (row, chosen)) in zip(found.ravel().tolist(), pairs, strict=True):
        low, high = exact(row[chosen], share, method, found.dtype, skips_nan)
        if low == high or low != low:
            assert repr(own) == repr(found.dtype.type(low).item())  # which tells the zeros apart
        else:
            assert low <= own <= high


def awkward(shape, dtype, seed=0):
    """With ties, and the ends of the dtype."""
    values, random = sample(shape, dtype, seed), np.random.default_rng(seed)
    if values.dtype.kind == "f":
        info = np.finfo(dtype)
        ends = [0.0, -0.0, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal, 1, 1]
    else:
        ends = [0, 1] if values.dtype == bool else [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.where(random.random(shape) < 0.3, random.choice(np.array(ends, dtype), shape), values)


@pytest.fixture
def by_digits(monkeypatch):
    """Short slices take the passes of long ones."""
    monkeypatch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", 0)


@pytest.fixture(params=["strips", "digits"])
def across_chunks(request):
    if request.param == "digits":
        request.getfixturevalue("by_digits")


@pytest.mark.parametrize("dtype", REAL)
class TestEveryDtype:
    @pytest.mark.parametrize("length", [64, 1040], ids=["ordered", "searched"])
    def test_short_slices(self, backend, dtype, length):
        values = awkward((5, length), dtype)
        assert_quantiles(mg.quantile(backend.put(values), Q, 1), values, Q, 1)

    def test_by_digits(self, by_digits, dtype):
        values = awkward((3, 50), dtype)
        for method in "linear", "nearest":
            found = mg.quantile(da.from_array(values, (2, 17)), Q, 1, method=method)
            assert_quantiles(found, values, Q, 1, method)


@pytest.mark.parametrize(
    ("dtype", "method", "q"),
    [("f4", "linear", 0.5), ("f8", "hazen", Q), ("i2", "lower", Q), ("i8", "higher", 0.3)],
)
def test_long_slices_in_one_piece(backend, dtype, method, q):
    values = awkward((2, BEYOND_SHARED_MEMORY), dtype)
    if dtype[0] == "f":
        values[1, ::7] = np.nan
    found = mg.nanquantile(backend.put(values), q, 1, method=method)
    assert_quantiles(found, values, q, 1, method, skips_nan=True)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_every_rank_by_search(kernels, dtype):
    values = awkward(1100, dtype)
    found = mg.quantile(kernels.put(values), q := np.arange(0.5, 1099, 3) / 1099)
    assert_quantiles(found, values, q)


def test_thousands_of_quantiles_of_uneven_slices():
    values, where, q = sample((30, 50), "f8"), sample((30, 50), "?"), np.linspace(0, 1, 3000)
    found = mg.quantile(da.from_array(values, 20), q, 1, where=where).compute()
    theirs = [np.quantile(row[chosen], q) for row, chosen in zip(values, where, strict=True)]
    np.testing.assert_allclose(found, np.transpose(theirs), 0, 1e-14)


def test_many_quantiles_of_a_long_slice(kernels):
    values, q = sample(BEYOND_SHARED_MEMORY, "u2"), np.linspace(0, 1, 9)
    assert_quantiles(mg.quantile(kernels.put(values), q), values, q)


@pytest.mark.parametrize("method", METHODS)
def test_every_method(backend, method):
    q, lengths = np.linspace(0, 1, 41), np.arange(1, 21)
    values, where = sample((20, 20), "f8"), np.arange(20) < lengths[:, None]
    found = mg.quantile(backend.put(values), q, 1, method=method, where=where)
    assert_quantiles(found, values, q, 1, method, where)
    theirs = [
        np.quantile(row[:n], q, method=method) for row, n in zip(values, lengths, strict=True)
    ]
    np.testing.assert_allclose(computed(found), np.transpose(theirs), 0, 1e-14)


@pytest.mark.parametrize(
    "make",
    [
        np.sort,
        np.ones_like,
        np.sign,
        lambda a: np.exp(25 * a),
        lambda a: np.where(a > 2.2, np.float32(1e37), a * np.float32(1e-40)),
        lambda a: np.where(a > 0.5, -np.float32(np.nan), a),
    ],
    ids=["sorted", "constant", "two values", "wide", "outliers", "NaN"],
)
@pytest.mark.parametrize("length", [500, 1100], ids=["ordered", "searched"])
def test_any_spread_of_values(backend, make, length):
    values = make(sample((9, length)))
    for function, skips in (mg.quantile, False), (mg.nanquantile, True):
        assert_quantiles(function(backend.put(values), Q, 1), values, Q, 1, skips_nan=skips)


@pytest.mark.parametrize("form", [eager, in_memory, lazy])
@pytest.mark.parametrize("axis", [None, 0, 2, (0, 2), ()], ids=str)
def test_axes_and_chunks(backend, across_chunks, form, axis):
    values = awkward((7, 3, 20), "f4")
    found = mg.quantile(form(backend, values, ((4, 0, 3), (1, 2), (7, 13))), [0.3, 0.5], axis)
    assert_quantiles(found, values, [0.3, 0.5], axis)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "lay_out",
    [
        lambda a: a,
        lambda a: shifted(a, 4),
        lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
        record_field,
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: np.broadcast_to(a[:1], a.shape),
    ],
    ids=["dense", "unaligned", "reversed", "field", "swapped", "broadcast"],
)
def test_any_memory_layout(backend, lay_out, axis):
    values = lay_out(sample((9, 203)))
    assert_quantiles(mg.median(backend.put(values), axis), values, 0.5, axis)


@settings(max_examples=120)
@given(st.data())
def test_any_chunking(data):
    shape = data.draw(st.lists(st.integers(0, 7), min_size=1, max_size=3).map(tuple))
    axis = tuple(sorted(data.draw(st.sets(st.sampled_from(range(len(shape)))))))
    seed, q = data.draw(st.integers(0, 99)), data.draw(st.lists(st.floats(0, 1), max_size=3))
    values, where = awkward(shape, data.draw(st.sampled_from(REAL)), seed), sample(shape, "?", seed)
    array = da.from_array(values, tuple(data.draw(chunkings(n)) for n in shape))
    array = delayed(array) if data.draw(st.booleans()) else array
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"array.chunk-size": 16}):
        patch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", data.draw(st.sampled_from([0, 999])))
        assert_quantiles(mg.quantile(array, q, axis, where=where), values, q, axis, where=where)


@pytest.mark.parametrize(
    ("values", "q", "right"),
    [
        ([-(2.0**1023), 2.0**1023], 0.25, -(2.0**1022)),
        ([1.7e308, 1.7e308, 1e308], 0.25, 1.35e308),
        ([1.0, np.inf], 0.5, np.inf),
        ([-np.inf, np.inf], 0.5, np.nan),
        ([5e-324, 1.5e-323], 0.5, 1e-323),
        ([-(2**62) + 1, 2**62], 0.5, 0.5),
        (np.array([2**64 - 1, 0], "u8"), 0.5, 2.0**63),
    ],
)
def test_nothing_overflows_on_the_way(backend, values, q, right):
    np.testing.assert_equal(computed(mg.quantile(backend.put(values), q)), right)


class TestShapesAndDtypes:
    @pytest.mark.parametrize("dtype", ["i2", "f2", "f4"])
    @pytest.mark.parametrize("q", [1, 0.5, np.float32(0.5), [0, 1], [[0.1], [0.9]], []], ids=str)
    @pytest.mark.parametrize("name", ["quantile", "percentile"])
    def test_as_numpy(self, across_chunks, name, q, dtype):
        values = whole_numbers((4, 5, 6), dtype)
        expected = getattr(np, name)(values, q, (0, 2), keepdims=True)
        for array in values, da.from_array(values, 3):
            found = getattr(mg, name)(array, q, (0, 2), keepdims=True)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(computed(found), expected, 2e-3, strict=True)

    def test_out(self):
        out = np.empty(2, "f4")
        assert mg.median([[1, 2], [4, 8]], 1, out=out) is out and out.tolist() == [1.5, 6]

    def test_the_input_stays_as_it_is(self):
        values = np.array([3, 1, 2], "u4")
        assert mg.median(values) == 2 and values.tolist() == [3, 1, 2]

    def test_empty_slices(self):
        with pytest.warns(RuntimeWarning, match="empty slice"):
            assert np.isnan(mg.median(np.zeros((0, 2)), 0)).tolist() == [True, True]
        with pytest.raises(ValueError, match="int64 has no NaN"):
            mg.quantile([1, 2], 0.5, method="lower", where=[False, False])


class TestInputs:
    VALUES = sample((6, 40))

    def test_masks(self, backend, across_chunks):
        mask = sample((6, 40), "?") | (np.arange(6) == 2)[:, None]
        array = da.from_array(np.ma.array(self.VALUES, mask=mask), (4, 15))
        found = computed(mg.quantile(array, Q, 1, device=device_of(backend)))
        assert (found.mask == (np.arange(6) == 2)).all()
        assert_quantiles(found.filled(np.nan), self.VALUES, Q, 1, where=~mask)

    def test_masks_with_a_table_of_q_and_kept_axes(self, across_chunks):
        mask, q = np.broadcast_to((np.arange(6) == 2)[:, None], (6, 40)), np.reshape(Q, (2, 3))
        array = da.from_array(np.ma.array(self.VALUES, mask=mask), (4, 15))
        found = computed(mg.quantile(array, q, 1, keepdims=True))
        assert found.shape == (2, 3, 6, 1) and (found.mask == mask[:, :1]).all()
        assert_quantiles(found.filled(np.nan)[..., 0], self.VALUES, q, 1, where=~mask)

    @pytest.mark.parametrize("form", [eager, in_memory])
    def test_expressions(self, backend, across_chunks, form):
        a = mg.lazy(form(backend, self.VALUES, (4, 15)))
        assert_quantiles(
            mg.median(abs(a[1:] - a[:-1]).T, 0), abs(np.diff(self.VALUES, axis=0)), 0.5, 1
        )

    @pytest.mark.parametrize("unknown", [(0,), (1,)])
    def test_unknown_chunk_sizes(self, backend, unknown):
        array = without_sizes(lazy(backend, self.VALUES, (4, 15)), unknown)
        assert_quantiles(computed(mg.median(array, 1)), self.VALUES, 0.5, 1)

    def test_files_are_read_in_strips(self, backend, tmp_path):
        np.save(tmp_path / "a.npy", self.VALUES)
        array = mg.open_volume(tmp_path / "a.npy", chunks=(1, 40))
        with dask.config.set({"array.chunk-size": 400}):
            found = mg.median(-array, 0, device=device_of(backend))
        assert_quantiles(found, -self.VALUES, 0.5, 0)

    def test_a_declared_dtype_that_lies(self):
        chunk = dask.delayed(np.array)([1, 5, 100], "i1")
        assert mg.median(da.from_delayed(chunk, (3,), "i8") * 2).compute() == 2


class TestByName:
    VALUES = np.where(sample((12, 10)) > 1.5, np.nan, sample((12, 10)))

    @pytest.mark.parametrize("form", [eager, lazy])
    def test_beside_other_statistics(self, backend, across_chunks, form):
        names = ["p5", "nanmax", "nanmedian", "median", "count", "nanp99.9"]
        found = mg.stats(form(backend, self.VALUES, 5), names, 0)
        assert list(found) == names
        for name, q in {"p5": 0.05, "median": 0.5, "nanmedian": 0.5, "nanp99.9": 0.999}.items():
            assert_quantiles(found[name], self.VALUES, q, 0, skips_nan="nan" in name)
        np.testing.assert_array_equal(computed(found["nanmax"]), np.nanmax(self.VALUES, 0))

    @pytest.mark.parametrize("form", [eager, in_memory, lazy])
    def test_by_month(self, backend, form):
        months = np.array([0, 0, 1, 1, 1, 3, 0, 0, 1, 1, -1, 3])
        array = form(backend, self.VALUES, 5)
        found = computed(mg.stats_by(array, months, ["nanmedian", "p90"], 0, empty={"p90": -1}))
        for month in range(4):
            members = self.VALUES[months == month]
            assert_quantiles(found["nanmedian"][month], members, 0.5, 0, skips_nan=True)
            if month != 2:
                assert_quantiles(found["p90"][month], members, 0.9, 0)
        assert (found["p90"][2] == -1).all()

    @pytest.mark.parametrize("form", [eager, in_memory, lazy])
    def test_of_windows(self, backend, form):
        array = form(backend, self.VALUES, 5)
        found = mg.coarsen(array, {0: 3, 1: 4}, "nanmedian", boundary="pad")
        padded = np.pad(self.VALUES, [(0, 0), (0, 2)], constant_values=np.nan).reshape(4, 3, 3, 4)
        assert_quantiles(found, padded, 0.5, (1, 3), skips_nan=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: mg.quantile(a, 50), ValueError, r"Quantiles must be in the range \[0, 1\]"),
        (lambda a: mg.percentile(a, [5, np.nan]), ValueError, r"range \[0, 100\], and nan isn't"),
        (lambda a: mg.quantile(a, "a"), TypeError, "q must be real numbers"),
        (lambda a: mg.quantile(a, a[a > 0]), ValueError, "q has chunks of unknown size"),
        (lambda a: mg.quantile(a, 0.5, method="best"), ValueError, "not a valid method"),
        (lambda a: mg.median(a, weights=a), ValueError, "takes no weights"),
        (lambda a: mg.stats(a, ["mean", "p5"], weights=a), ValueError, "takes no weights"),
        (lambda a: mg.median(a * 1j), TypeError, "Complex numbers have no median"),
        (lambda a: mg.stats(a, "p101"), ValueError, "p101 isn't"),
        (lambda a: mg.stats(a, "p"), ValueError, "Unknown statistic 'p'.*nanp99.9"),
    ],
)
def test_bad_input_raises_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(da.ones((4, 4), chunks=2))


@pytest.mark.parametrize(
    ("shape", "chunks", "axis", "said"),
    [
        ((9, 500), (3, 500), 1, "each slice lies in one piece"),
        ((900, 500), (30, 500), 0, "a strip of them at a time is brought together by the task"),
        ((900, 2**20), (1, -1), 0, "brought together by a rechunk"),
        ((900, 500), (30, 500), None, "of 12, 10, 10 bits"),
    ],
)
def test_explain(shape, chunks, axis, said):
    text = mg.explain(da.ones(shape, chunks=chunks, dtype="f4"), axis, names=["mean", "median"])
    assert said in text and ("in each of 3 passes" in text) == (axis is None)


@pytest.mark.parametrize("compute", [dask.compute, mg.compute])
class TestPasses:
    @pytest.mark.parametrize(("dtype", "passes"), [("u1", 1), ("i2", 2), ("f4", 3), ("f8", 6)])
    def test_all_q_share_them_and_no_chunk_waits(self, by_digits, compute, dtype, passes):
        array, calls = counting(values := sample(200, dtype), 20)
        found = mg.quantile(array, Q)
        assert not calls
        assert_quantiles(compute(found, scheduler="sync")[0], values, Q)
        assert len(calls) == 10 * passes
        assert all(len(set(calls[at : at + 10])) == 10 for at in range(0, len(calls), 10))

    def test_data_that_changes_raises(self, by_digits, compute):
        ticks = itertools.count()
        array = da.zeros(8, chunks=4).map_blocks(lambda a: a + next(ticks), dtype=float)
        with pytest.raises(RuntimeError, match="data changed between"):
            compute(mg.median(array), scheduler="sync")


@pytest.mark.parametrize("axis", [None, 0])
def test_a_file_in_flat_memory(tmp_path, axis):
    stored = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "u2", (400, 512, 512))
    stored[...] = np.arange(400)[:, None, None]
    with dask.config.set({"array.chunk-size": "4MiB", "num_workers": 1}):
        median = mg.median(mg.open_volume(tmp_path / "a.npy"), axis)
        found, peak = with_peak(median.compute)
    assert (found == 199.5).all() and peak < stored.nbytes / 6


class TestOnACluster:
    @pytest.fixture(scope="class")
    def client(self):
        with connected(2) as client:
            yield client

    def test_passes_go_direct(self, client, by_digits):
        array = scattered(client, [0, 1] * 32)
        with directly():
            found = mg.quantile(array * 2, Q, (0, 2)).compute()
        assert_quantiles(found, VOLUME * 2, Q, (0, 2))
        assert_quantiles(dask.compute(mg.quantile(array, Q))[0], VOLUME, Q)

    def test_slices_on_one_worker_go_direct(self, client):
        array = scattered(client, [0] * 32 + [1] * 32)
        with directly():
            found = mg.quantile(array, Q, 1).compute()
        assert_quantiles(found, VOLUME, Q, 1)

    @pytest.mark.parametrize("chunk_size", ["128MiB", 64])
    def test_slices_across_workers(self, client, chunk_size):
        with dask.config.set({"array.chunk-size": chunk_size}):
            found = mg.quantile(scattered(client, [0] * 32 + [1] * 32), Q, 0).compute()
        assert_quantiles(found, VOLUME, Q, 0)

    def test_a_worker_that_dies_between_passes(self, by_digits, monkeypatch):
        def run_stage(*arguments, go_on=local.run_stage):
            if len(addresses := client.nthreads()) > 1:
                remove_worker(client, min(addresses))
            return go_on(*arguments)

        monkeypatch.setattr(local, "run_stage", run_stage)
        with connected(2) as client:
            array = delayed(da.from_array(VOLUME, 4)).persist()
            assert_quantiles(mg.quantile(array, Q).compute(), VOLUME, Q)
            assert len(client.nthreads()) == 1


@pytest.mark.gpu
class TestLargeOnAGpu:
    @pytest.mark.parametrize(
        ("shape", "axis"),
        [
            ((9, 100_003), 0),
            ((70_000, 3), 1),
            ((513, 2051), 0),
            ((14_600, 70), 0),
            ((40_000, 37), 0),
            ((3, 10**6), 1),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
    def test_as_a_sort(self, shape, axis, dtype):
        cupy, values = pytest.importorskip("cupy"), awkward(shape, dtype)
        found = mg.quantile(cupy.asarray(values), Q, axis, method="lower").get()
        np.testing.assert_array_equal(found, np.quantile(values, Q, axis, method="lower"))

    def test_more_than_32_bits_of_elements(self):
        cupy = pytest.importorskip("cupy")
        values = cupy.full(2**32 + 7, 300, "u2")
        values[-3:] = cupy.asarray([1000, 2000, 2001])
        q = 1 - np.array([3.5, 2.5, 1.5, 0.5]) / (values.size - 1)
        assert mg.quantile(values, q, method="higher").tolist() == [300, 1000, 2000, 2001]


@pytest.mark.parametrize("pair", [(-1, 0), (-1, 1), (-(2**40), 2**40 + 1), (-(2**62), 2**62 + 3)])
def test_wide_integers_on_both_sides_of_zero(backend, pair):
    values, q = np.array(pair, "i8"), [0.1, 0.499, 0.5 + 1e-11]
    assert_quantiles(mg.quantile(backend.put(values), q), values, q)


def test_between_the_two_zeros_is_the_positive_one(backend):
    assert repr(computed(mg.median(backend.put(np.array([-0.0, 0.0])))).item()) == "0.0"


def test_bool_stays_bool_where_an_element_is_picked(backend):
    values = np.array([[True, False, True], [False, False, True]])
    found = computed(mg.quantile(backend.put(values), 0.5, 1, method="lower"))
    np.testing.assert_array_equal(found, np.array([True, False]), strict=True)


def test_a_group_along_an_axis_of_one_element():
    found = mg.stats_by(np.arange(3.0)[None], np.array([1]), "median", 0)["median"]
    np.testing.assert_array_equal(found, [[np.nan] * 3, [0, 1, 2]])


def test_an_empty_group_has_no_complex_quantile():
    with pytest.raises(TypeError, match="A quantile is real"):
        mg.stats_by(np.arange(4.0), [0, 2, 0, 2], "median", empty={"median": 1j})


def test_overwrite_input_is_a_permission_that_is_not_used():
    values = np.array([5.0, 1, 3])
    assert mg.median(values, overwrite_input=True) == 3
    assert mg.nanpercentile(values, 100, overwrite_input=True) == 5
    assert values.tolist() == [5, 1, 3]
