"""Every statistic in the table against its exact reference."""

import inspect
import pickle

import dask.array as da
import numpy as np
import pytest
from backends import Backend
from forms import computed, delayed, device_of, eager, in_memory, lazy, without_sizes
from problems import hard_rows, random_chunks, random_problem, random_values
from references import REFERENCES, assert_statistics, expect
from samples import DTYPES, sample

import mgreduce
from mgreduce._api.table import STATISTICS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CPU = Backend("cpu")


SHARED = ("axis", "keepdims", "split_every", "out", "where", "device", "reproducible")


def taken(names, keywords):
    known = {*SHARED, *(key for name in names for key in STATISTICS[name].keywords)}
    return {key: value for key, value in keywords.items() if key in known}


def check_problem(problem, array, names=STATISTICS, **changes):
    """Those statistics that have an answer give it, and the others raise."""
    values, axis, _, keywords = problem
    expected = {name: expect(name, values, axis, **keywords) for name in names}
    keywords = keywords | changes
    for name in [name for name in names if expected[name].error]:
        with pytest.raises(expected.pop(name).error):
            computed(mgreduce.stats(array, name, axis, **taken([name], keywords)))
    # A product refuses to stand beside weights.
    apart = [name for name in expected if "prod" in name and "weights" in keywords]
    for batch in filter(None, [apart, [name for name in expected if name not in apart]]):
        results = mgreduce.stats(array, batch, axis, **taken(batch, keywords))
        for name, found in computed(results).items():
            expected[name].check(found)
        if isinstance(results[name], da.Array):
            assert results[name].dtype == expected[name].dtype
            assert results[name].ndim == found.ndim


def check_all(array, values, axis, **keywords):
    names = [name for name in STATISTICS if (name, values.dtype) != ("ptp", bool)]
    names = [name for name in names if REFERENCES[name].takes_complex or values.dtype.kind != "c"]
    results = computed(mgreduce.stats(array, names, axis, fill_value=-1, **keywords))
    assert_statistics(results, values, axis, fill_value=-1, **keywords)


class TestTable:
    def test_every_statistic_has_a_reference(self):
        assert REFERENCES.keys() == STATISTICS.keys()

    def test_has_each_nan_form_that_numpy_has(self):
        plain = {name for name in STATISTICS if not name.startswith("nan")}
        forms = {f"nan{name}" for name in plain if hasattr(np, f"nan{name}")}
        skipping = {name for name, row in REFERENCES.items() if row.skips_nan} - {"count"}
        assert STATISTICS.keys() - plain == skipping
        assert skipping >= forms | {"nanrms", "nanskew", "nankurtosis"}

    @pytest.mark.parametrize("name", STATISTICS)
    def test_function_matches_its_row(self, name):
        function, keywords = getattr(mgreduce, name), STATISTICS[name].keywords
        parameters = inspect.signature(function).parameters
        assert parameters.keys() == {"a", *SHARED, *keywords}
        positional = [key for key, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
        assert positional == ["a", "axis", "dtype"][: 2 + ("dtype" in keywords)]
        assert set(REFERENCES[name].keywords) == set(keywords) - {"dtype", "correction", "returned"}
        assert name in mgreduce.__all__
        assert pickle.loads(pickle.dumps(function)) is function

    @pytest.mark.parametrize("name", STATISTICS)
    def test_function_passes_its_keywords_on(self, name):
        values = sample((5, 6))
        values[0, 1:] = values[1] = np.nan
        offered = {
            "where": np.arange(6) != 2,
            "initial": 0.5,
            "min_count": 2,
            "weights": abs(sample((1, 6))) + 1,
            "ddof": 1,
            "mean": sample((5, 1), seed=1),
            "fill_value": -7,
            "bias": False,
            "fisher": False,
            "keepdims": True,
        }
        keywords = taken([name], offered)
        for array in values, lazy(CPU, values, 3):
            result = getattr(mgreduce, name)(array, 1, split_every=2, device="cpu", **keywords)
            assert isinstance(result, type(array))
            expect(name, values, 1, **keywords).check(computed(result))

    @pytest.mark.parametrize("name", [name for name in STATISTICS if hasattr(np, name)])
    def test_dtype_and_type_are_those_of_numpy(self, name):
        for dtype in [*DTYPES[name == "ptp" :], ">i2", ">f4"]:
            values = np.ones((2, 3), dtype)
            model, found = getattr(np, name)(values, 0), getattr(mgreduce, name)(values, 0)
            np.testing.assert_array_equal(found, model, strict=True)
            assert type(getattr(mgreduce, name)(values)) is model.dtype.type


class TestRandomProblems:
    @pytest.mark.parametrize("seed", range(90))
    def test_eager(self, seed):
        problem = random_problem(seed, lengths=(1, 2, 3, 4, 5, 7) if seed % 8 else (2, 3, 40))
        check_problem(problem, problem.values)

    @pytest.mark.parametrize("seed", range(100, 130))
    def test_chunks_in_memory(self, seed):
        problem = random_problem(seed)
        check_problem(problem, da.from_array(problem.values, problem.chunks, asarray=False))

    @pytest.mark.parametrize("seed", range(200, 230))
    def test_lazy_chunks(self, seed):
        problem = random_problem(seed)
        array = da.from_array(problem.values, problem.chunks, asarray=False)
        check_problem(problem, delayed(array), split_every=2 + seed % 2)

    @pytest.mark.parametrize("seed", range(300, 316))
    def test_unknown_chunk_sizes(self, seed):
        problem = random_problem(seed, keywords=False)
        axes = [axis for axis in range(problem.values.ndim) if (seed | 1) >> axis & 1]
        check_problem(problem, without_sizes(lazy(CPU, problem.values, problem.chunks), axes))


class TestHardRows:
    """The relatives of the rows in test_cases.py, for every statistic."""

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_on_the_cpu(self, dtype):
        values = hard_rows(dtype, 36)
        check_all(values, values, 1)
        columns = np.ascontiguousarray(values.T)
        check_all(lazy(CPU, columns, ((1, 0, 33, 2), -1)), columns, 0, split_every=2)

    @pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f2", "f4", "c8"])
    def test_as_rows(self, kernels, dtype):
        values = hard_rows(dtype)
        check_all(kernels.put(values), values, 1)

    @pytest.mark.parametrize(("dtype", "form"), [("u8", eager), (">f4", in_memory), ("f8", lazy)])
    def test_as_columns(self, kernels, dtype, form):
        values = np.ascontiguousarray(hard_rows(dtype, 64).T)
        check_all(form(kernels, values, (32, -1)), values, 0)

    def test_masked_selected_and_weighted(self, backend):
        random, data = np.random.default_rng(0), hard_rows("f4", 40)
        mask = random.random(data.shape) < np.resize([0, 0.5, 0.9, 1, 0.5], (len(data), 1))
        values = np.ma.MaskedArray(data, mask)
        weights, where = random.choice([0, 0.5, 3], (1, 40)), np.arange(40) % 7 > 0
        keywords = {"where": where, "weights": weights, "ddof": 1, "min_count": 9, "fill_value": -1}
        names = [name for name in STATISTICS if "prod" not in name]
        results = mgreduce.stats(values, names, 1, device=device_of(backend), **keywords)
        assert_statistics(results, values, 1, **keywords)


class TestOrder:
    NAMES = ("argmin", "argmax", "nanargmin", "nanargmax", "min", "max")

    @pytest.mark.parametrize("axis", [None, (2, 0)])
    def test_first_in_c_order_whatever_the_memory_order(self, backend, axis):
        for seed in range(6):
            random = np.random.default_rng(seed)
            memory = random.choice(np.float32([0, -0.0, 1, -1, np.nan][: seed + 2]), (8, 4, 16))
            values = memory.transpose(2, 1, 0)[::-1]
            results = mgreduce.stats(backend.chunked(values, (8, 4, 4)), self.NAMES, axis)
            assert_statistics(computed(results), values, axis)

    def test_unknown_sizes(self, backend):
        for seed in range(4):
            random = np.random.default_rng(seed)
            values = random_values(random, (9, 4), "f4")
            values[:, 0] = np.nan
            chunks = (4, 0, 4, 1) if backend.name != "cpu" else random_chunks(random, (9,))[0]
            array = without_sizes(backend.chunked(values, (chunks, -1)))
            results = mgreduce.stats(array, self.NAMES, 0, fill_value=77)
            assert_statistics(computed(results), values, 0, fill_value=77)

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
    def test_nan_is_canonical(self, dtype):
        values = sample(9, dtype)
        parts = values.view(f"u{values.real.itemsize}")
        parts[4] = np.iinfo(parts.dtype).max
        results = mgreduce.stats(values, ["min", "max", "ptp", "sum", "var"])
        for found in results.values():
            assert found.real.tobytes() == values.real.dtype.type(np.nan).tobytes()

    @pytest.mark.gpu
    def test_index_and_count_beyond_32_bits(self):
        import cupy

        values = cupy.ones(2**32 + 9, "u1")
        values[-3:] = 7
        results = computed(mgreduce.stats(values, ["argmax", "argmin", "count_nonzero", "sum"]))
        assert list(results.values()) == [2**32 + 6, 0, 2**32 + 9, 2**32 + 27]


class TestAccuracy:
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    @pytest.mark.parametrize("columns", [1, 2, 40])
    def test_variance_with_an_outlier_first(self, dtype, columns):
        rows = 2**18 // columns
        for first, rest in (0, 291.7), (-9999, 291.7), (1e6 + 0.3, 0.1), (3.3, 1e-3):
            values = np.full((rows, columns), rest, dtype)
            values[0] = first
            pair, counts = values[:2, 0], np.array([1, rows - 1])
            expected = expect("var", pair, weights=counts, dtype=dtype)
            for found in mgreduce.var(values, 0):
                expected.check(found)

    @pytest.mark.parametrize("start", [2040, -9, 2**52 - 9])
    def test_variance_of_64_bit_integers(self, backend, start):
        values = start + np.random.default_rng(0).integers(0, 3, (200, 4))
        weights = np.array([[1.0, 100, 1, 100]])
        found = mgreduce.var(lazy(backend, values, (-1, 2)), 1, weights=weights)
        expect("var", values, 1, weights=weights).check(computed(found))

    @pytest.mark.parametrize("weights", [None, np.arange(1.0, 7)])
    @pytest.mark.parametrize("dtype", ["f8", "c16"])
    def test_a_variance_overflows_to_infinity_in_any_pieces(self, backend, dtype, weights):
        """Only data that isn't finite gives NaN, also where a mean overflows on the way."""
        most = np.finfo(float).max
        rows = [[-most, 2, 3, 4, 5, 6], [1, 2, 3, most, -most, 0], [most, most, -most, 1, most, 0]]
        rows += [[most] * 6, [-most, 2, 3, 4, np.inf, 6], [1, most, 3, np.nan, 5, -most]]
        values, right = np.array(rows, dtype), [np.inf] * 3 + [0, np.nan, np.nan]
        keywords = {"axis": 1, "weights": weights}
        for array in backend.put(values), *(lazy(backend, values, (-1, n)) for n in (1, 3)):
            found = computed(mgreduce.stats(array, ["var", "nanstd"], **keywords))
            np.testing.assert_array_equal(found["var"], right)
            np.testing.assert_array_equal(found["nanstd"], [*right[:-1], np.inf])
            labels = np.zeros(values.shape, int)
            grouped = mgreduce.stats_by(array, labels, "var", size=1, **keywords)
            np.testing.assert_array_equal(computed(grouped)["var"][:, 0], right)

    def test_a_skipped_nan_before_a_long_run_of_weight_zero(self):
        values, weights = sample(2**20 + 9, "f8"), np.repeat([0.0, 1], [2**20, 9])
        values[0] = np.nan
        results = mgreduce.stats(values, ["nanvar", "nanskew"], weights=weights)
        assert_statistics(results, values[-9:])

    def test_many_chunks_lose_nothing(self):
        values = 1e9 + sample(600, "f8")
        results = mgreduce.stats(
            lazy(CPU, values, 2), ["sum", "mean", "var", "rms"], split_every=99
        )
        assert_statistics(computed(results), values)

    @pytest.mark.parametrize("dtype", ["f8", "c16"])
    def test_product_stays_in_range_on_the_way(self, backend, dtype):
        values = np.repeat(np.array([1.5e308, 5e-324, 1e-308, 2.0**1000, 2.0**74], dtype), 60)
        expect("prod", values).check(computed(mgreduce.prod(backend.put(values))))

    def test_ends_of_the_float64_range(self, backend):
        info = np.finfo("f8")
        ends = [info.max, -info.max, info.smallest_subnormal, -info.smallest_subnormal, 0]
        values = np.array([[a, b] for a in ends for b in ends])
        names = ["sum", "prod", "min", "max", "ptp", "argmax", "all", "count_nonzero"]
        results = computed(mgreduce.stats(backend.put(values), names, 1))
        with np.errstate(over="ignore"):
            for name in names:
                np.testing.assert_array_equal(results[name], getattr(np, name)(values, 1), name)


@pytest.mark.parametrize("name", ["var", "nanstd"])
@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((), {}, "missing .*'a'"),
        (([1], 0, None, True), {}, "positional argument"),
        (([1], 0), {"axis": 0}, "multiple values .*'axis'"),
        (([1],), {"initial": 0}, "unexpected keyword argument 'initial'"),
    ],
)
def test_a_wrong_call_is_a_type_error_that_names_the_function(name, arguments, keywords, words):
    with pytest.raises(TypeError, match=rf"{name}\(\).*{words}"):
        getattr(mgreduce, name)(*arguments, **keywords)
