"""`cov` and `corr` against their exact references."""

import inspect
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from backends import Backend
from forms import computed, counting, delayed, device_of, eager, in_memory, lazy, without_sizes
from problems import REAL_DTYPES, hard_rows, random_chunks, random_pair
from references import PAIR_REFERENCES, expect_pair
from samples import sample

import mgreduce as mg
from mgreduce._api.table import PAIR_STATISTICS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CPU = Backend("cpu")
A, B = sample((6, 8), "f8"), sample((6, 8), "f8", seed=1)


def check(arrays, values, axis=None, names=PAIR_STATISTICS, device="auto", **keywords):
    for name in names:
        known = {"where", "keepdims", *PAIR_STATISTICS[name].keywords}
        own = {key: value for key, value in keywords.items() if key in known}
        result = getattr(mg, name)(*arrays, axis, device=device, **own)
        expected = expect_pair(name, *values, axis, **own)
        assert isinstance(result, da.Array) == any(isinstance(x, da.Array) for x in arrays)
        assert result is np.ma.masked or result.dtype == expected.dtype
        expected.check(computed(result))


@pytest.mark.parametrize("name", PAIR_STATISTICS)
def test_function_matches_its_row(name):
    parameters, keywords = inspect.signature(getattr(mg, name)).parameters, PAIR_STATISTICS[name]
    shared = inspect.signature(mg.ptp).parameters
    assert parameters.keys() == {"b", *shared, *keywords.keywords}
    assert [key for key, p in parameters.items() if p.kind is not p.KEYWORD_ONLY] == [
        "a",
        "b",
        "axis",
    ]
    assert PAIR_REFERENCES[name].keywords == keywords.keywords


def test_references_accept_numpy_and_refuse_a_near_miss():
    a, b, weights = A[0], A[0] + B[0], np.arange(8)
    for expected, right in [
        (expect_pair("cov", a, b), np.cov(a, b)),
        (expect_pair("cov", a, b, weights=weights, ddof=2), np.cov(a, b, fweights=weights, ddof=2)),
        (expect_pair("corr", a, b), np.corrcoef(a, b)),
    ]:
        expected.check(right[0, 1])
        with pytest.raises(AssertionError):
            expected.check(right[0, 1] + 1e-12)


class TestRandomProblems:
    @pytest.mark.parametrize("seed", range(120))
    def test_eager(self, seed):
        problem, *values = random_pair(seed)
        check(values, values, problem.axis, **problem.keywords)

    @pytest.mark.parametrize("seed", range(200, 260))
    def test_each_with_its_own_chunks_or_none(self, seed):
        (problem, *values), random = random_pair(seed), np.random.default_rng(seed)
        arrays = [da.from_array(x, random_chunks(random, x.shape), asarray=False) for x in values]
        if seed % 3 < 2:
            arrays[seed % 3] = delayed(arrays[seed % 3]) if seed % 4 < 2 else values[seed % 3]
        check(arrays, values, problem.axis, **problem.keywords)


class TestHardRows:
    """Each hard row beside itself, beside another, and beside ordinary values."""

    @staticmethod
    def rows(dtype, other, length):
        a, b = hard_rows(dtype, length), hard_rows(other, length)
        partners = [np.resize(own, a.shape) for own in (b, b[::-1], sample(a.shape, other))]
        return np.tile(a, (3, 1)), np.concatenate(partners)

    @pytest.mark.parametrize("dtype", REAL_DTYPES)
    def test_on_the_cpu(self, dtype):
        values = self.rows(dtype, dtype, 36)
        check(values, values, 1)
        check([lazy(CPU, x, (-1, (1, 0, 33, 2))) for x in values], values, 1)

    @pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f8", "i8"), ("u1", "f2")], ids="-".join)
    def test_as_rows(self, kernels, dtypes):
        values = self.rows(*dtypes, 100)
        check([kernels.put(x) for x in values], values, 1, ["cov", "nancorr"])

    @pytest.mark.parametrize(("dtype", "form"), [("f4", eager), ("u8", in_memory), ("f8", lazy)])
    def test_as_columns(self, kernels, dtype, form):
        values = [np.ascontiguousarray(x.T) for x in self.rows(dtype, dtype, 64)]
        check([form(kernels, x, (32, -1)) for x in values], values, 0, ["nancov", "corr"])

    def test_masked_selected_and_weighted(self, backend):
        random = np.random.default_rng(0)
        values = [
            np.ma.masked_where(random.random(x.shape) < 0.2, x) for x in self.rows("f4", "f4", 40)
        ]
        values[1][5] = np.ma.masked
        keywords = {"weights": random.choice([0, 0.5, 3], (1, 40)), "where": np.arange(40) % 7 > 0}
        check(values, values, 1, ["nancov", "corr"], device_of(backend), **keywords)


class TestBroadcasting:
    @pytest.mark.parametrize("form", [eager, in_memory, lazy])
    @pytest.mark.parametrize("shapes", [[(8, 1), (4, 8, 6)], [(8, 4), (4, 8, 1)]], ids=str)
    def test_either_or_both_may_be_smaller(self, backend, form, shapes):
        values = [sample(shape, "f4", seed) for seed, shape in enumerate(shapes)]
        for pair in values, values[::-1]:
            arrays = [form(backend, x, 4) for x in pair]
            check(arrays, pair, 1, ["cov"])
        assert form is not eager or backend.holds(mg.cov(*arrays, 1))

    def test_a_gpu_array_beside_a_host_one_is_reduced_there(self, kernels):
        for pair in (kernels.put(A), B), (A, kernels.put(B)):
            found = mg.corr(*pair, 0)
            assert kernels.holds(found)
            expect_pair("corr", A, B, 0).check(computed(found))

    def test_broadcast_host_arrays_travel_to_a_gpu(self, kernels):
        values = sample((8, 4)), sample((4, 8, 1), seed=1)
        check(values, values, 1, ["cov"], "gpu")

    @pytest.mark.usefixtures("one_thread")
    def test_expands_nothing(self):
        a, b = sample((400, 1, 200)), sample((1, 400, 200), seed=1)
        tracemalloc.start()
        mg.cov(a, b, 2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 400 * a.nbytes / 4

    def test_broadcast_axes_take_the_partners_chunks(self):
        a, b = da.ones((6, 1, 4), chunks=2), da.ones((1, 9, 4), chunks=(1, 3, 2))
        assert mg.cov(a, b, 2).chunks == ((2, 2, 2), (3, 3, 3))

    def test_unknown_chunk_sizes(self):
        a, b = (without_sizes(lazy(CPU, x, 4)) for x in (A, B))
        check([a, b], [A, B], 0)
        check([B[0], a], [B[0], A], 1)
        for pair in (a, B), (a[:, :1], B[0]):
            with pytest.raises(ValueError, match="compute_chunk_sizes"):
                mg.cov(*pair)

    def test_each_chunk_is_computed_once(self):
        (a, of_a), (b, of_b) = counting(A, (3, 4)), counting(B[0], 4)
        result = mg.corr(b, a, 1)
        assert not of_a and not of_b
        result.compute(scheduler="sync")
        assert (len(of_a), len(of_b)) == (4, 2)


class TestAccuracy:
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_corr_stays_within_its_range(self, backend, dtype):
        a = sample((300, 7), dtype)
        b = a * sample((300, 1), dtype, seed=1)
        found = computed(mg.corr(backend.put(a), backend.put(b), 1))
        assert 1 - 1e-6 < abs(found).min() <= abs(found).max() == 1
        assert (computed(mg.corr(backend.put(a), backend.put(-a), 1)) == -1).all()

    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_many_chunks_of_a_large_mean(self, dtype):
        far = 2.0 ** (np.finfo(dtype).nmant - 8)
        values = [(mean + sample(600, "f8", n)).astype(dtype) for n, mean in enumerate([far, -far])]
        check([lazy(CPU, x, 2) for x in values], values, names=["cov", "corr"])

    def test_an_outlier_first(self, backend):
        a, b = np.full((2**13, 2), 291.7), 1e-3 * sample((2**13, 2), "f8")
        a[0], b[0] = -9999, (1e6, 0)
        check([backend.put(a), backend.put(b)], [a, b], 0, ["cov", "corr"])

    def test_squares_out_of_range_give_no_wrong_correlation(self, backend):
        a, b = A * np.array([[1e200], [1e-200], [1e-160], [1e140], [1e-140], [1]]), A + B
        found = computed(mg.corr(backend.put(a), backend.put(b), 1))
        assert np.isnan(found[:3]).all()
        expect_pair("corr", a[3:], b[3:], 1).check(found[3:])
        check([backend.put(a), backend.put(b)], [a, b], 1, ["cov"])

    def test_a_huge_value_of_weight_zero(self, backend):
        a, weights = A.copy(), np.arange(8.0)[None]
        a[:, 0] = 1e300
        check([backend.put(a), backend.put(a[::-1])], [a, a[::-1]], 1, ["corr"], weights=weights)


class TestKeywords:
    def test_cov_with_itself_is_var(self):
        keywords = {"ddof": 2, "weights": np.arange(1, 7), "where": B > -1}
        np.testing.assert_allclose(mg.cov(A, A, 0, **keywords), mg.var(A, 0, **keywords), 1e-14)

    def test_out(self):
        out = np.zeros(6)
        assert mg.corr(A.astype("f4"), B.astype("f4"), 1, out=out) is out
        wide = [x.astype("f4").astype("f8") for x in (A, B)]
        expect_pair("corr", *wide, 1).check(out)
        out = da.zeros(6)
        assert mg.cov(A, lazy(CPU, B, 2), 1, out=out, split_every=2) is out
        expect_pair("cov", A, B, 1).check(computed(out))

    def test_too_few_pairs_warn(self):
        for call in lambda: mg.cov([1.0], [2.0]), lambda: mg.nancorr([1, np.nan], [np.nan, 2]):
            with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
                assert np.isnan(call())

    @pytest.mark.parametrize("name", PAIR_STATISTICS)
    @pytest.mark.parametrize(
        ("b", "keywords", "error", "words"),
        [
            (B.T, {}, ValueError, r"a has shape \(6, 8\) and b has shape \(8, 6\)"),
            (B * 1j, {}, TypeError, "cov and corr take real numbers"),
            (B.astype(str), {}, TypeError, "does not support"),
            (None, {}, TypeError, "does not support"),
            (B, {"axis": 2}, np.exceptions.AxisError, "out of bounds"),
            (B, {"weights": -abs(A)}, ValueError, "must not be negative"),
            (B, {"where": B.T > 0}, ValueError, "where has shape"),
            (B, {"weights": -abs(A), "reproducible": True}, ValueError, "must not be negative"),
            (B, {"device": "tpu"}, ValueError, "device must be"),
        ],
    )
    def test_bad_input(self, name, b, keywords, error, words):
        with pytest.raises(error, match=words):
            getattr(mg, name)(A, b, **keywords)

    def test_stats_points_to_the_function(self):
        with pytest.raises(ValueError, match=r"mgreduce.corr\(a, b\)"):
            mg.stats(A, ["mean", "corr"])
