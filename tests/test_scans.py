"""The values of scans of arrays in memory, on every back end.

Each result is compared with the exact statistic of just its own window. A kernel takes seconds to
build with g++, so the twins and a real GPU take the wide sweeps.
"""

import math
import tracemalloc

import numpy as np
import pytest
from backends import Backend, fetch
from expressions import assert_same_bits
from numpy import inf, nan
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from problems import hard_rows, pick, random_layout, random_values
from references import MASKED, REFERENCES, expect
from samples import DTYPES, sample, whole_numbers

import mgreduce
from mgreduce._accumulators.sum import WideSum
from mgreduce._api.table import STATISTICS
from mgreduce._backends import slab_scan, threads

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
RUNNING = ["cumsum", "nancumsum", "cumprod", "nancumprod"]


def chosen_backend(request):
    is_built = request.param in ("compiled", "emulated")
    return request.getfixturevalue(request.param) if is_built else Backend(request.param)


wide = pytest.fixture(chosen_backend, params=["cpu", GPU], name="wide")
host = pytest.fixture(chosen_backend, params=["cpu", "compiled"], name="host")
every = pytest.fixture(chosen_backend, params=["cpu", "compiled", "emulated", GPU], name="every")


def members(length, window, center):
    """A row for each result, which says whether each element of the line is in its window."""
    distance = np.arange(length)[:, None] - np.arange(length)
    if window is None:
        return distance >= 0
    behind = window // 2 if center else window - 1
    return (behind - window < distance) & (distance <= behind)


def expect_scan(name, values, axis, window=None, center=False, min_count=None, **keywords):
    """What a scan should give, once its axis is moved last."""
    length = values.shape[axis]

    def for_each_result(array):
        lines = np.moveaxis(np.broadcast_to(array, values.shape), axis, -1)
        return np.repeat(lines[..., None, :], length, -2)

    data = for_each_result(np.ma.getdata(values))
    inside = for_each_result(keywords.pop("where", True) & ~np.ma.getmaskarray(values))
    inside &= members(length, window, center)
    if "weights" in keywords:
        keywords["weights"] = for_each_result(keywords["weights"])
    expected = expect(name, data, -1, where=inside, **keywords)
    if (least := window if min_count is None else min_count) is None:
        return expected
    counts = (inside & (data == data) if REFERENCES[name].skips_nan else inside).sum(-1).ravel()
    is_exact = expected.dtype.kind in "biu"
    answers = [
        [nan, 0] if count < least else [float(answer)] if is_exact else answer
        for count, answer in zip(counts, expected.answers, strict=True)
    ]
    if np.ma.isMaskedArray(values) and REFERENCES[name].maskable:
        answers = [each if count else MASKED for count, each in zip(counts, answers, strict=True)]
    return expected._replace(dtype=np.dtype("f8") if is_exact else expected.dtype, answers=answers)


def assert_scan(backend, name, values, axis, window=None, **keywords):
    placed = {k: backend.put(v) if isinstance(v, np.ndarray) else v for k, v in keywords.items()}
    array = values if np.ma.isMaskedArray(values) else backend.put(values)
    if window is None:
        found = mgreduce.cumulative(array, name, axis, **placed)
    else:
        found = mgreduce.rolling(array, window, name, axis, **placed)
    assert backend.holds(found)
    expect_scan(name, values, axis, window, **keywords).check(np.moveaxis(fetch(found), axis, -1))


def takes(name, dtype):
    kind = np.dtype(dtype).kind
    return (name, kind) != ("ptp", "b") and (kind != "c" or REFERENCES[name].takes_complex)


class TestEveryStatistic:
    @pytest.mark.parametrize("name", STATISTICS)
    def test_random_problems(self, wide, name):
        """Each name meets every kind of dtype. A GPU compiles for each, so it takes fewer."""
        random = np.random.default_rng(list(STATISTICS).index(name))
        kinds = [[dtype for dtype in DTYPES if dtype[0] == kind] for kind in "?iufffc"]
        dtypes = [dtype for kind in kinds if takes(name, dtype := pick(random, kind))]
        for dtype in dtypes if wide.name == "cpu" else random.choice(dtypes, 2):
            shape = pick(random, [(23,), (9, 3), (2, 7, 2), (1, 18)])
            values = random_layout(random, random_values(random, shape, dtype))
            axis = int(np.argmax(shape))
            options = {
                "where": random.random(shape) < 0.7,
                "weights": random.choice([0.25, 1, 2, 100], shape),
                "ddof": 1,
                "bias": False,
                "fisher": False,
            }
            known = [key for key in options if key in ("where", *STATISTICS[name].keywords)]
            keywords = {key: options[key] for key in known if random.random() < 0.4}
            window, center = pick(random, [1, 2, 3, 4, 8, 30]), bool(random.integers(2))
            least = int(random.integers(1, min(window, 4) + 1))
            assert_scan(
                wide, name, values, axis, window, center=center, min_count=least, **keywords
            )
            assert_scan(wide, name, values, axis, min_count=1, **keywords)

    @pytest.mark.parametrize("name", ["sum", "prod", "nanmean", "var", "max", "nanargmin"])
    @pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
    def test_hard_values(self, wide, name, dtype):
        assert_scan(wide, name, hard_rows(dtype, 7), 1, 3, min_count=1)

    @pytest.mark.parametrize("name", STATISTICS)
    def test_without_min_count_a_cumulative_result_has_the_dtype_of_the_reduction(self, name):
        for dtype in "?", "i2", "u8", "f2", "c8":
            if takes(name, dtype):
                assert_scan(Backend("cpu"), name, sample((2, 5), dtype), 1)

    @pytest.mark.parametrize(
        ("name", "dtype", "window"),
        [("nanstd", "f8", 5), ("prod", "f8", None), ("nanargmax", "f2", 4), ("mean", "c16", 3)],
    )
    def test_compiled(self, compiled, name, dtype, window):
        values = hard_rows(dtype, 18)[::2]
        for lines, axis in (values, 1), (values.T.copy(), 0):
            assert_scan(compiled, name, lines, axis, window, min_count=1)

    @pytest.mark.parametrize("name", ["sum", "nanmean", "std", "max", "argmin", "count"])
    def test_masked_values_do_not_count(self, name):
        values = np.ma.masked_less(sample((3, 12), "f8"), -0.3)
        values[0, 3:9] = np.ma.masked
        for window in 4, None:
            assert_scan(Backend("cpu"), name, values, 1, window, min_count=2)


class TestAccuracy:
    def test_a_spike_a_nan_or_an_infinity_leaves_no_trace(self, every):
        clean = sample((4, 700), "f4")
        spoiled = clean.copy()
        spoiled[:, 300] = 1e30, nan, inf, -inf
        for window in 5, 200:
            found, expected = (
                fetch(mgreduce.rolling(every.put(values), window, min_count=1))
                for values in (spoiled, clean)
            )
            assert not (abs(found[:, 300 : 300 + window]) < 1e20).any()
            found[:, 300 : 300 + window] = expected[:, 300 : 300 + window]
            assert_array_equal(found, expected)

    def test_a_long_running_total_does_not_drift(self, host):
        totals = mgreduce.cumsum(np.full(10**6, 0.1))
        assert_allclose(totals, np.arange(1, 10**6 + 1) * 0.1, rtol=1e-15)

    @pytest.mark.parametrize("shape", [(200_000,), (20_000, 40)])
    def test_a_long_weighted_variance_does_not_drift(self, host, shape):
        values = 1e6 + np.indices(shape)[0] % 2
        found = mgreduce.cumulative(values, "var", 0, weights=np.full(shape, 0.1))
        assert_allclose(found[1::2], 0.25, rtol=1e-13)

    def test_only_a_product_itself_overflows(self, wide):
        values = np.array([1e300, 1e300, 1e-300, 1e-300, 1e-300, 1e-20, 1e-300, 1e300])
        found = fetch(mgreduce.cumprod(wide.put(values)))
        assert_allclose(found, [1e300, inf, 1e300, 1, 1e-300, 1e-320, 0, 1e-320], rtol=1e-14)

    @pytest.mark.parametrize(("name", "window"), [("sum", None), ("nanmean", 9)])
    def test_reproducible_bits_are_those_of_the_window_alone(self, every, name, window):
        random = np.random.default_rng(0)
        values = random.normal(size=(3, 300)) * 10.0 ** random.integers(-12, 12, (3, 300))
        values[1, 200], values[2, 250] = nan, inf
        array, keywords = every.put(values), {"reproducible": True, "min_count": 1}
        if window:
            found = mgreduce.rolling(array, window, name, **keywords)
        else:
            found = mgreduce.cumulative(array, name, **keywords)
        spread, inside = np.repeat(values[:, None], 300, 1), members(300, window, False)
        alone = getattr(mgreduce, name)(spread, -1, where=inside, reproducible=True)
        assert_same_bits(fetch(found), alone)


def window_sums(values, axis, window, center):
    """Exact for whole numbers, as differences of running totals."""
    length = values.shape[axis]
    totals = np.insert(values.cumsum(axis, "i8"), 0, 0, axis)
    ends = np.arange(1, length + 1) + center * ((window - 1) // 2)
    low, high = (np.clip(at, 0, length) for at in (ends - window, ends))
    return totals.take(high, axis) - totals.take(low, axis)


class TestLayoutsOnTheHost:
    """Whole numbers, so that an element that is missed or read twice changes the answer."""

    @pytest.fixture(params=[1, 3], ids="{} threads".format)
    def random_arrays(self, request, monkeypatch):
        monkeypatch.setenv("MGREDUCE_THREADS", str(request.param))
        monkeypatch.setattr(threads, "THREAD_ELEMENTS", 200)
        monkeypatch.setattr(threads, "_LEAST_STRETCH_BYTES", 8)
        monkeypatch.setattr(slab_scan, "_SLAB_ELEMENTS", 2048)
        random, arrays = np.random.default_rng(request.param), []
        while len(arrays) < 40:
            # On either side of a tile, a band of tiles, and a line that is cut into segments.
            lengths = [1, 2, 3, 15, 16, 17, 33, 100, 255, 256, 1100, 5000]
            shape = [pick(random, lengths) for _ in range(random.integers(1, 4))]
            if math.prod(shape) < 40_000:
                values = whole_numbers(shape, "f4", len(arrays))
                arrays.append(random_layout(random, values) if len(arrays) % 2 else values)
        return random, arrays

    def test_running_totals(self, host, random_arrays):
        for values in random_arrays[1]:
            for axis in range(values.ndim):
                assert_array_equal(mgreduce.cumsum(values, axis), values.cumsum(axis))

    def test_windows(self, host, random_arrays):
        random, arrays = random_arrays
        for values in arrays:
            for axis, length in enumerate(values.shape):
                window, center = int((3 * length) ** random.random()), bool(random.integers(2))
                least = int(random.integers(1, window + 1))
                found = mgreduce.rolling(
                    values, window, "sum", axis, center=center, min_count=least
                )
                sums, counts = (
                    window_sums(each, axis, window, center) for each in (values, values != 0)
                )
                assert_array_equal(found, np.where(counts < least, nan, sums))

    def test_runs_with_a_broadcast_filter(self, host, random_arrays):
        random, arrays = random_arrays
        for values in arrays:
            axis = int(random.integers(values.ndim))
            where = random.random([pick(random, [n, 1]) for n in values.shape]) < 0.9
            places = np.indices(values.shape)[axis] + 1
            breaks = np.maximum.accumulate(places * ~((values > -100) & where), axis)
            found = mgreduce.run_lengths(values > -100, axis, where=where)
            assert_array_equal(found, places - breaks, strict=True)

    def test_a_window_too_long_to_compile(self, monkeypatch):
        monkeypatch.setenv("MGREDUCE_COMPILE", "always")
        values = whole_numbers(400_000)
        found = mgreduce.rolling(values, 300_000, "sum", min_count=1)
        assert_array_equal(found, window_sums(values, 0, 300_000, False))

    @pytest.mark.parametrize("shape", [(2**20,), (2**18, 4), (4, 2**18), (2**10, 2**10)])
    @pytest.mark.parametrize("window", [3, 1000, 2**19])
    def test_work_is_linear_and_temporaries_are_small(self, one_thread, monkeypatch, shape, window):
        values, made, reduce = np.ones(shape, "f4"), [], WideSum.reduce

        def noted(self, slab):
            made.append(slab.values.size)
            return reduce(self, slab)

        monkeypatch.setattr(WideSum, "reduce", noted)
        monkeypatch.setattr(slab_scan, "_SLAB_ELEMENTS", 1 << 14)
        tracemalloc.start()
        try:
            found = mgreduce.rolling(values, window, "mean", 0, min_count=1)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (found == 1).all()
        assert values.size <= sum(made) <= 3 * values.size
        assert peak < found.nbytes + (4 << 20)  # the states of all elements would take 16 MiB


class TestAsNumpy:
    @pytest.mark.parametrize("name", RUNNING)
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_dtypes_and_axes(self, name, dtype):
        values = np.array([[1, 2, 0], [3, 1, 2]], dtype)
        if values.dtype.kind in "fc":
            values[0, 1] = nan
        for axis in None, 0, 1, -1:
            expected = getattr(np, name)(values, axis)
            assert_array_equal(getattr(mgreduce, name)(values, axis), expected, strict=True)

    @pytest.mark.parametrize("name", RUNNING)
    @pytest.mark.parametrize("given", ["?", "i1", "f4", "c8"])
    def test_dtype_and_out(self, name, given):
        values = np.array([[1.5, 2, 3], [0.5, 4, 2]])
        ours, numpy = getattr(mgreduce, name), getattr(np, name)
        assert_array_equal(ours(values, 1, given), numpy(values, 1, given), strict=True)
        for source in values, values.astype("i2"):
            out = np.empty((2, 3), given)
            assert ours(source, 1, out=out) is out
            assert_array_equal(out, numpy(source, 1, out=np.empty_like(out)))

    def test_out_may_be_the_input(self, wide):
        values = whole_numbers((40, 50))
        array = wide.put(values.copy())
        assert mgreduce.cumsum(array, 0, out=array) is array
        assert_array_equal(fetch(array), values.cumsum(0))

    def test_integers_wrap(self, wide):
        values = sample((3, 50), "i8") | 1
        for name in "cumsum", "cumprod":
            found = getattr(mgreduce, name)(wide.put(values), 1)
            assert_array_equal(fetch(found), getattr(np, name)(values, 1), strict=True)

    @pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
    def test_empty_arrays_and_scalars(self, wide, shape):
        values = np.ones(shape, "f4")
        for axis in None, 0, -1:
            found = mgreduce.cumsum(wide.put(values), axis)
            assert_array_equal(fetch(found), values.cumsum(axis), strict=True)
        for axis in range(len(shape)):
            assert_array_equal(fetch(mgreduce.rolling(wide.put(values), 2, "max", axis)), values)
            assert mgreduce.run_lengths(wide.put(values), axis).shape == shape

    @pytest.mark.parametrize("axis", [None, 0, 1])
    @pytest.mark.parametrize("name", ["cumsum", "cumprod"])
    def test_masked_arrays(self, name, axis):
        values = np.ma.masked_equal([[1, 2, 3], [2, 5, 2]], 2)
        found, expected = getattr(mgreduce, name)(values, axis), getattr(np, name)(values, axis)
        assert found.tolist() == expected.tolist()
        assert not np.shares_memory(found.mask, values.mask)

    @pytest.mark.parametrize("axis", [None, 0, 1])
    def test_where_leaves_values_out_of_a_total(self, wide, axis):
        values, where = whole_numbers((5, 6)), np.arange(6) % 3 > 0
        found = mgreduce.cumsum(wide.put(values), axis, where=wide.put(where))
        assert_array_equal(fetch(found), (values * where).cumsum(axis))

    @pytest.mark.filterwarnings("ignore:the matrix subclass")
    def test_a_matrix_is_flattened(self):
        assert mgreduce.cumsum(np.matrix([[1, 2], [4, 8]])).tolist() == [1, 3, 7, 15]

    def test_a_masked_flag_leaves_its_value_out(self):
        where = np.ma.masked_array([True, True], [False, True])
        assert mgreduce.cumsum(np.array([[1, 2], [4, 8]]), where=where).tolist() == [1, 1, 5, 5]

    def test_expressions(self, wide):
        a, b = whole_numbers((6, 40)), whole_numbers(40, seed=1)
        x, y = mgreduce.lazy(wide.put(a)), mgreduce.lazy(wide.put(b))
        assert_array_equal(fetch(mgreduce.cumsum(x * y + 1, 1)), (a * b + 1).cumsum(1))
        assert_array_equal(fetch(mgreduce.cumsum(y - x)), (b - a).cumsum())
        assert_array_equal(fetch(mgreduce.cumsum(y - x, 0)), (b - a).cumsum(0))
        assert_array_equal(fetch(mgreduce.cumsum(np.roll(x, 1, 1), 1)), np.roll(a, 1, 1).cumsum(1))
        found = mgreduce.rolling(abs(np.diff(x)), 3, "max")
        assert_array_equal(fetch(found)[:, 2:], sliding_window_view(abs(np.diff(a)), 3, 1).max(-1))

    def test_weights_may_lie_along_the_axis(self, wide):
        values, weights = whole_numbers((6, 4)), np.arange(6, dtype="f4")
        found = mgreduce.cumulative(wide.put(values), "sum", 0, weights=wide.put(weights))
        assert_array_equal(fetch(found), (values * weights[:, None]).cumsum(0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "std", "var", "min", "max"])
def test_alignment_min_count_and_gaps_are_xarrays(name):
    xr = pytest.importorskip("xarray")
    values = sample((2, 11), "f8")
    values[0, [2, 5, 6, 7]] = nan
    labelled = xr.DataArray(values, dims=["x", "t"])
    with xr.set_options(use_bottleneck=False, use_numbagg=False):
        for window in 1, 2, 3, 4, 11, 14, 25:
            for center, least in (False, None), (True, None), (False, 1), (True, min(window, 2)):
                theirs = labelled.rolling(t=window, center=center, min_periods=least)
                ours = mgreduce.rolling(
                    values, window, f"nan{name}", center=center, min_count=least
                )
                assert_allclose(ours, getattr(theirs, name)(), rtol=1e-12, atol=1e-15)
        ours = mgreduce.cumulative(values, f"nan{name}", min_count=3)
        assert_allclose(ours, getattr(labelled.cumulative("t", 3), name)(), rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "values", "expected"),
    [
        (lambda a: mgreduce.cumsum(a)[-1:], np.float32([2**24] + [1] * 8), [2**24 + 8]),
        (mgreduce.cumsum, np.full(3, 200, "u1"), [200, 400, 600]),
        (mgreduce.cumsum, np.arange(6).reshape(2, 3).T, [0, 3, 4, 8, 10, 15]),
        (mgreduce.cumprod, [2, 3, 4], [2, 6, 24]),
        (mgreduce.nancumsum, [nan, 1, nan, 2], [0, 1, 1, 3]),
        (lambda a: mgreduce.cumulative(a, "mean", 0), [1.0, 5, 3], [1, 3, 3]),
        (lambda a: mgreduce.rolling(a, 2, "sum"), [1e30, 1, 2, 3], [nan, 1e30, 3, 5]),
        (lambda a: mgreduce.rolling(a, 2), [1, inf, 2, 4], [nan, inf, inf, 3]),
        (lambda a: mgreduce.rolling(a, 3, "std")[-1:], [1e8, 0.1, 0.1, 0.1], [0]),
        (lambda a: mgreduce.rolling(a, 5, "max"), np.arange(6.0), [nan, nan, nan, nan, 4, 5]),
        (lambda a: mgreduce.rolling(a, 9, min_count=1), [1.0, 3], [1, 2]),
        (lambda a: mgreduce.rolling(a, 2**62), [1.0, 3], [nan, nan]),
        (
            lambda a: mgreduce.rolling(a, 4, "sum", center=True),
            np.arange(5.0),
            [nan, nan, 6, 10, nan],
        ),
        (
            lambda a: mgreduce.rolling(a, 3, "nanmean", min_count=2),
            [1, nan, 3, 5],
            [nan, nan, 2, 4],
        ),
        (lambda a: mgreduce.rolling(a, 2, "nansum", min_count=0), [nan, nan, 3], [0, 0, 3]),
        (lambda a: mgreduce.rolling(a, 2, "nanmax", min_count=0), [nan, nan, 3], [nan, nan, 3]),
        (lambda a: mgreduce.cumulative(a, "nanargmax"), [nan, 1, 3, 2], [-1, 1, 2, 2]),
        (lambda a: mgreduce.cumulative(a, "nanargmax", fill_value=9), [nan, 1, 3], [9, 1, 2]),
        (
            lambda a: mgreduce.run_lengths(mgreduce.lazy(a) > 0),
            [1, 1, 1, 0, 1, 1],
            [1, 2, 3, 0, 1, 2],
        ),
    ],
)
def test_known_answers(wide, call, values, expected):
    assert_array_equal(fetch(call(wide.put(values))), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        *[(lambda a, w=w: mgreduce.rolling(a, w), ValueError, "window") for w in (0, -2)],
        *[
            (lambda a, w=w: mgreduce.rolling(a, w), TypeError, "window")
            for w in (2.5, "3", None, True)
        ],
        (lambda a: mgreduce.rolling(a, 2, "median"), ValueError, "median can't be"),
        (lambda a: mgreduce.cumulative(a, "nanp95"), ValueError, "nanp95 can't be"),
        (lambda a: mgreduce.rolling(a, 2, "mode"), ValueError, "Unknown statistic 'mode'"),
        (lambda a: mgreduce.rolling(a, 2, min_count=3), ValueError, "holds only 2"),
        (lambda a: mgreduce.rolling(a, 2, min_count=-1), ValueError, "min_count"),
        (lambda a: mgreduce.rolling(a, 2, "sum", dtype="i4"), ValueError, "int32 can't hold"),
        (lambda a: mgreduce.rolling(a, 2, "max", weights=a), ValueError, "weights"),
        (lambda a: mgreduce.rolling(a, 2, "var", weights=-a), ValueError, "negative"),
        (lambda a: mgreduce.rolling(a, 2, "skew", reproducible=True), ValueError, "reproducible"),
        (lambda a: mgreduce.rolling(a, 2, axis=None), TypeError, "one integer"),
        (lambda a: mgreduce.rolling(a, 2, device="tpu"), ValueError, "device"),
        (lambda a: mgreduce.cumsum(a, (0, 1)), TypeError, "one integer"),
        (lambda a: mgreduce.cumsum(a, ()), TypeError, "one integer"),
        (lambda a: mgreduce.cumsum(a, 0.0), TypeError, "integer"),
        (lambda a: mgreduce.cumsum(a, 2), np.exceptions.AxisError, "out of bounds"),
        (lambda a: mgreduce.cumsum(a, 0, out=a[0]), ValueError, "out has shape"),
        (lambda a: mgreduce.cumsum(a.astype(str)), TypeError, "dtype"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))
