"""NumPy's keywords, errors and warnings, then weights and masks."""

import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pytest
from backends import Backend
from forms import computed, delayed, device_of, eager, in_memory, lazy
from numpy import inf, nan
from references import assert_statistics, expect
from samples import sample

import mgreduce as mg
from mgreduce._api.table import STATISTICS

CPU = Backend("cpu")
X = sample((8, 16), "f8")
SMALL = np.arange(6, dtype="i1").reshape(2, 3)
GAPS = np.array([[nan, nan, nan], [1, nan, 4]])
EMPTY = np.zeros((0, 3))
MASKED = np.ma.MaskedArray(SMALL.astype("f4"), [[1, 1, 1], [0, 1, 0]])
WEIGHTED = ["mean", "var", "std", "rms", "nanmean", "nanvar"]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=[eager, in_memory, lazy])
def place(request):
    return lambda values: request.param(CPU, values, 2)


def outcome(call):
    """The result or the error's class, and the warnings that aren't about floating point."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = computed(call())
        except (ValueError, TypeError, ArithmeticError) as error:
            return type(error), None
    texts = {(each.category, str(each.message).rstrip(".")) for each in caught}
    return result, {(kind, text[:23]) for kind, text in texts if "encountered in" not in text}


AS_IN_NUMPY = [
    ("sum", SMALL, {"initial": 2.5}),
    ("sum", SMALL, {"initial": 2**70}),
    ("sum", X, {"initial": 2**70}),
    ("sum", SMALL > 1, {"initial": 2}),
    ("sum", X, {"initial": 1j}),
    ("sum", SMALL, {"where": [1, 0, 1]}),
    ("sum", SMALL, {"where": np.array([1, 0, 1])}),
    ("sum", SMALL, {"where": [True, False]}),
    ("sum", SMALL, {"where": np.ones((2, 2, 3), bool)}),
    ("nansum", GAPS, {"axis": 1, "initial": 3}),
    ("nansum", GAPS, {"initial": nan}),
    ("nansum", GAPS, {"dtype": "i4"}),
    ("prod", SMALL + 50, {"dtype": "i1"}),
    ("prod", SMALL + 1.5, {"dtype": "i8"}),
    ("prod", np.full(64, 2), {"dtype": bool}),
    ("prod", SMALL + 1j, {"dtype": "f8"}),
    ("prod", SMALL + 1, {"initial": -3, "axis": 0, "where": [True, False, True]}),
    ("prod", EMPTY, {"axis": 0}),
    ("nanprod", GAPS, {"axis": 1, "initial": 0.5}),
    ("mean", SMALL, {"dtype": "f2"}),
    ("mean", SMALL, {"dtype": "c8"}),
    ("mean", SMALL + 0.75, {"dtype": "i8"}),
    ("mean", SMALL + 1j, {"dtype": "f8"}),
    ("mean", SMALL, {"where": False}),
    ("mean", SMALL, {"where": SMALL > 3, "axis": 1}),
    ("mean", EMPTY, {"axis": 0}),
    ("mean", EMPTY, {"axis": 1}),
    ("mean", GAPS, {"axis": 1}),
    ("nanmean", GAPS, {"axis": 1}),
    ("average", SMALL, {"axis": 1, "returned": True, "keepdims": True}),
    ("average", SMALL, {"axis": 1, "weights": [1, -3, 0], "returned": True}),
    ("average", SMALL, {"axis": 1, "weights": [1j, 2, 0], "returned": True}),
    ("average", SMALL, {"axis": 0, "weights": np.float32([1, 3])}),
    ("average", SMALL, {"axis": 1, "weights": [True, False, True]}),
    ("average", SMALL, {"axis": 1, "weights": [1, nan, 1]}),
    ("average", SMALL, {"axis": 1, "weights": [1, -1, 0]}),
    ("average", SMALL, {"axis": 0, "weights": [1, 2, 3]}),
    ("average", SMALL, {"axis": 1, "weights": [2, 1]}),
    ("average", SMALL, {"weights": [1, 2, 3]}),
    ("average", SMALL, {"axis": (1, 0), "weights": SMALL.T**2}),
    ("average", SMALL[:, :2], {"axis": (1, 0), "weights": SMALL[:, :2] ** 2}),
    ("average", X.reshape(2, 4, 16), {"axis": (2, 0), "weights": abs(X[:2].T)}),
    ("average", X.astype("f4"), {"weights": np.ones(X.shape, "i8")}),
    ("average", X.astype("f4"), {"weights": np.ones(X.shape, "i1")}),
    ("var", SMALL, {"ddof": 1.5}),
    ("var", SMALL, {"ddof": np.array(1)}),
    ("var", SMALL, {"ddof": np.True_}),
    ("var", SMALL, {"ddof": "1"}),
    ("var", SMALL, {"correction": 2}),
    ("var", SMALL, {"correction": 1, "ddof": 1}),
    ("var", SMALL, {"ddof": 6}),
    ("var", SMALL, {"ddof": 7, "axis": ()}),
    ("var", SMALL, {"ddof": 1, "axis": 1, "where": SMALL > 1}),
    ("var", SMALL, {"dtype": "f4"}),
    ("var", SMALL * (1 + 2j), {"dtype": "c16"}),
    ("var", SMALL, {"mean": 1}),
    ("var", X.astype("f4"), {"mean": 0.25}),
    ("var", SMALL * 1j, {"mean": 2 + 1j}),
    ("var", SMALL, {"axis": 1, "mean": np.array([[0.5], [9]]), "ddof": 1}),
    ("var", SMALL, {"axis": 1, "mean": np.ones(2)}),
    ("std", EMPTY, {"axis": 0}),
    ("nanvar", GAPS, {"axis": 1}),
    ("nanvar", GAPS, {"axis": 1, "ddof": 2}),
    ("nanvar", SMALL, {"ddof": 6}),
    ("nanstd", GAPS[1], {"mean": 2.0, "correction": 1}),
    ("max", SMALL, {"initial": 7.5}),
    ("max", SMALL, {"initial": 300}),
    ("max", SMALL, {"initial": -inf}),
    ("max", SMALL, {"where": SMALL > 1}),
    ("max", SMALL, {"where": False, "initial": -4}),
    ("max", X, {"initial": nan}),
    ("min", SMALL.astype("u8"), {"initial": 2**64 - 1, "axis": 1, "where": SMALL > 3}),
    ("min", SMALL * 1j, {"initial": -1j}),
    ("min", EMPTY, {"axis": 0}),
    ("min", EMPTY, {"axis": 1}),
    ("min", EMPTY, {"axis": 0, "initial": 2}),
    ("min", np.zeros((0, 0)), {"axis": 0}),
    ("nanmax", GAPS, {"axis": 1}),
    ("nanmax", GAPS, {"axis": 1, "initial": 2}),
    ("nanmax", GAPS, {"axis": 1, "initial": nan}),
    ("nanmin", EMPTY, {}),
    ("ptp", EMPTY, {}),
    ("ptp", SMALL > 1, {}),
    ("ptp", np.int8([-100, 100]), {}),
    ("argmax", EMPTY, {"axis": 0}),
    ("argmax", EMPTY, {"axis": 1}),
    ("argmin", SMALL, {"keepdims": True}),
    ("nanargmin", GAPS, {"axis": 1}),
    ("nanargmin", GAPS, {}),
    ("nanargmax", EMPTY, {}),
    ("any", EMPTY, {"axis": 0}),
    ("all", EMPTY, {"axis": 0}),
    ("all", SMALL, {"axis": 1, "where": SMALL > 3}),
    ("count_nonzero", GAPS, {"axis": 0}),
    *((name, SMALL.view(bool), {}) for name in ["sum", "prod", "mean", "var", "max", "argmax"]),
]


@pytest.mark.parametrize(("name", "values", "keywords"), AS_IN_NUMPY)
def test_as_in_numpy(place, name, values, keywords):
    model, warned = outcome(lambda: getattr(np, name)(values, **keywords))
    found, warns = outcome(lambda: getattr(mg, name)(place(values), **keywords))
    assert warns == warned
    if isinstance(model, type):
        assert issubclass(model, found)
        return
    for ours, theirs in zip(*(r if type(r) is tuple else [r] for r in (found, model)), strict=True):
        rtol = max(np.finfo(theirs.dtype).eps * 8, 1e-13) if theirs.dtype.kind in "fc" else 0
        np.testing.assert_allclose(ours, theirs, rtol=rtol)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)


@pytest.mark.parametrize(
    ("name", "dtype", "keywords"),
    [
        ("nansum", "f4", {"initial": 2.5, "min_count": 16}),
        ("prod", "i8", {"initial": -3}),
        ("prod", "f8", {"initial": 1e-300, "dtype": "c16"}),
        ("nanmin", "f2", {"initial": -1.5}),
        ("nanstd", "c8", {"mean": sample((8, 1), "c8", 1), "ddof": 1}),
        ("mean", "u8", {"dtype": "f4"}),
    ],
)
def test_keywords_that_stats_lacks(backend, name, dtype, keywords):
    values = sample((8, 16), dtype)
    if name.startswith("nan"):
        values[2, 5] = nan
    result = getattr(mg, name)(backend.put(values), 1, **keywords)
    assert backend.holds(result)
    expect(name, values, 1, **keywords).check(computed(result))


class TestErrors:
    @pytest.mark.parametrize("name", STATISTICS)
    def test_shared_arguments(self, name):
        function = getattr(mg, name)
        with pytest.raises(np.exceptions.AxisError):
            function(X, 2)
        with pytest.raises(ValueError, match="repeated axis"):
            function(X, (1, -1))
        with pytest.raises(TypeError, match="axis must be"):
            function(X, 1.0)
        with pytest.raises(TypeError, match="does not support"):
            function(np.array(["a"]))
        with pytest.raises(ValueError, match="device must be"):
            function(X, device="tpu")

    @pytest.mark.parametrize(
        ("name", "keywords", "error", "words"),
        [
            ("sum", {"min_count": -1}, ValueError, "min_count"),
            ("sum", {"min_count": 1.5}, TypeError, "min_count"),
            ("sum", {"min_count": 9, "dtype": "i8"}, ValueError, "min_count gives NaN"),
            ("sum", {"min_count": 9, "out": np.zeros((), "i8")}, ValueError, "min_count gives NaN"),
            ("sum", {"initial": [1, 2]}, ValueError, "one number"),
            ("nanargmax", {"fill_value": nan}, TypeError, "fill_value"),
            ("nanargmax", {"fill_value": 2**63}, ValueError, "fill_value"),
            ("var", {"ddof": 1j}, TypeError, "ddof"),
            ("var", {"ddof": [1]}, TypeError, "ddof"),
            ("var", {"weights": SMALL - 1}, ValueError, "negative"),
            ("rms", {"weights": SMALL - 1.0}, ValueError, "negative"),
            ("std", {"weights": SMALL * 1j}, TypeError, "must be real"),
            ("mean", {"weights": np.ones((3, 3))}, ValueError, r"weights has shape \(3, 3\)"),
            ("argmax", {"where": SMALL > 9}, ValueError, "empty sequence"),
            ("ptp", {"where": SMALL > 3, "axis": 1}, ValueError, "no identity"),
        ],
    )
    def test_names_the_cause(self, name, keywords, error, words):
        with pytest.raises(error, match=words):
            getattr(mg, name)(SMALL, **keywords)

    def test_known_empty_slice_fails_before_computing(self):
        with pytest.raises(ValueError, match="no identity"):
            mg.max(da.zeros((0, 3)), 0)

    def test_slice_that_turns_out_empty(self):
        values = da.arange(6, chunks=2)
        for name in "min", "ptp", "argmax":
            result = getattr(mg, name)(values[values > 9])
            with pytest.raises(ValueError, match=r"no identity|empty sequence"):
                computed(result)

    def test_all_nan_slice_has_no_index(self, backend):
        with pytest.raises(ValueError, match="All-NaN slice"):
            mg.nanargmax(backend.put(GAPS), 1)


class TestWarnings:
    def test_point_at_the_caller(self):
        with pytest.warns(RuntimeWarning, match="Mean of empty slice") as caught:
            mg.nanmean(GAPS, 1)
        assert [each.filename for each in caught] == [__file__]

    def test_come_when_a_lazy_result_is_computed(self, backend):
        result = mg.nanmax(backend.chunked(GAPS, -1), 1)
        with pytest.warns(RuntimeWarning, match="All-NaN slice"):
            np.testing.assert_array_equal(computed(result), [nan, 4])

    def test_eager_gpu_call_does_not_wait_for_one(self, kernels):
        with warnings.catch_warnings(action="error"):
            result = mg.nanmax(kernels.put(GAPS), 1)
        np.testing.assert_array_equal(computed(result), [nan, 4])


class TestMinCount:
    def test_integers_stay_integers_where_no_slice_can_fall_short(self, place):
        assert computed(mg.sum(place(SMALL), 1, min_count=3)).dtype == np.int64
        short = computed(mg.prod(place(SMALL), 1, min_count=4))
        np.testing.assert_array_equal(short, [nan, nan], strict=True)

    def test_initial_does_not_count(self, place):
        found = computed(mg.nansum(place(GAPS), 1, min_count=1, initial=10))
        np.testing.assert_array_equal(found, [nan, 15])


class TestOut:
    def test_a_scalar_clears_the_mask(self):
        assert mg.sum(np.ma.array([1.0, 2]), out=np.ma.array(0.0, mask=True)).tolist() == 3

    def test_widening_keeps_subnormals(self, backend):
        out = backend.put(np.zeros(1))
        mg.max(backend.put(np.float32([[2.0**-140, 0]])), 1, out=out)
        assert computed(out).tolist() == [2.0**-140]

    @pytest.mark.parametrize("name", STATISTICS)
    def test_is_filled_and_returned(self, name):
        function = getattr(mg, name)
        result = function(X, 1, keepdims=True)
        out = np.zeros_like(result)
        assert function(X, 1, keepdims=True, out=out) is out
        np.testing.assert_array_equal(out, result)
        with pytest.raises(ValueError, match="out has shape"):
            function(X, 1, out=out)

    def test_lazy(self):
        out = da.zeros(8)
        assert mg.std(lazy(CPU, X, 8), 1, out=out) is out
        expect("std", X, 1).check(computed(out))

    @pytest.mark.parametrize(
        ("name", "values", "dtype"),
        [
            ("sum", np.int8([100] * 3), "i2"),
            ("mean", np.float16([1, 1, 2]), "f8"),
            ("mean", np.float64([1.5, 1.5, 2]), "i4"),
            ("max", np.float64([1.5, 2.5]), "f2"),
            ("argmax", np.float64([1, 2]), "i4"),
            ("any", np.float64([0, 2]), "f8"),
            ("ptp", np.int8([-100, 100]), "i8"),
            ("ptp", np.float32([-3e38, 3e38]), "f8"),
        ],
    )
    def test_of_another_dtype(self, name, values, dtype):
        model = getattr(np, name)(values, out=np.zeros((), dtype))
        assert getattr(mg, name)(values, out=np.zeros((), dtype)) == model

    def test_wider_range(self, backend):
        out = backend.put(np.zeros(1, "i8"))
        mg.ptp(backend.put(np.int8([[-128, 127]])), 1, out=out)
        assert computed(out).tolist() == [255]

    @pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "any"])
    def test_takes_the_mask(self, name):
        out = np.ma.MaskedArray(np.zeros(2), [False, True])
        getattr(mg, name)(MASKED, 1, out=out)
        assert out.tolist() == [None, getattr(MASKED[1], name)()]
        assert getattr(mg, name)(MASKED[0], out=np.ma.zeros(())).mask


class TestWeights:
    def test_squares_beyond_float64(self, backend):
        values = backend.put(np.array([1, 2, 1e200]))
        assert computed(mg.var(values, weights=np.array([1.0, 1, 0]))) == 0.25
        assert computed(mg.var(values)) == inf

    @pytest.mark.parametrize("form", [eager, lazy])
    def test_hard_weights(self, backend, form):
        """Each row weighs the same values, of which three lie far out."""
        values = np.tile(1e8 + sample(32, "f8"), (7, 1))
        far = [0, 17, 31]
        values[:, far] = 1e150, -1e30, 9.97e36
        weights = np.tile(abs(sample(32, "f8", 1)), (7, 1))
        weights[:, far] = 0
        weights[1, :16] = weights[2, 16:] = 0
        weights[3, far] = 1e-300, 1e-70, 1e-80
        weights[4] *= 1e-200
        weights[5, 20] = 1e40
        weights[6] = np.arange(32) == 9
        array, beside = (form(backend, each, (7, 16)) for each in (values, weights))
        results = mg.stats(array, WEIGHTED, 1, weights=beside)
        assert_statistics(computed(results), values, 1, weights=weights)

    def test_constant_has_no_variance(self, place):
        assert computed(mg.var(place(np.full(9, 1e10 + 0.1)), weights=abs(X[0, :9]))) == 0

    def test_whole_numbers_repeat_values(self, place):
        counts = np.array([2, 0, 5, 1])
        found = computed(mg.var(place(X[0, :4]), weights=counts, ddof=1))
        expect("var", np.repeat(X[0, :4], counts), ddof=1).check(found)

    def test_narrow_weights_do_not_overflow(self, backend):
        values, weights = np.full(300, 6e4, "f2"), np.full(300, 6e4, "f2")
        results = mg.stats(backend.put(values), ["average", "std", "rms"], weights=weights)
        assert list(computed(results).values()) == [values[0], 0, values[0]]

    def test_complex_weights_and_their_sum(self, backend):
        weights = sample(16, "c16") + 2
        found = computed(mg.average(backend.put(X), 1, weights=weights, returned=True))
        np.testing.assert_allclose(found, np.average(X, 1, weights, returned=True), rtol=1e-13)

    @pytest.mark.parametrize("name", ["mean", "var", "rms"])
    def test_fewer_dimensions_line_up_with_axis(self, place, name):
        square, weights = X[:4, :4], np.array([1.0, 2, 0, 7])
        found = computed(getattr(mg, name)(place(square), 0, weights=weights))
        expect(name, square, 0, weights=weights[:, None]).check(found)

    def test_zero_sum_is_nan_but_for_average(self, place):
        with pytest.warns(RuntimeWarning, match="Mean of empty slice"):
            assert np.isnan(computed(mg.mean(place(X[0, :2]), weights=[1, -1])))

    def test_skipped_values_take_their_weights_along(self, place):
        found = computed(mg.nanvar(place(GAPS[1]), weights=[1, -inf, 2]))
        assert found == pytest.approx(2, rel=1e-15)

    def test_lazy_operands_with_other_chunks(self, place):
        weights, where = abs(X[:1]), X > -1
        operands = {"weights": lazy(CPU, weights, 5), "where": lazy(CPU, where, (3, 7))}
        results = mg.stats(place(X), ["mean", "std"], 1, **operands)
        assert all(isinstance(result, da.Array) for result in results.values())
        assert_statistics(computed(results), X, 1, weights=weights, where=where)

    @pytest.mark.parametrize("form", [eager, lazy])
    @pytest.mark.usefixtures("one_thread")
    def test_broadcast_without_expanding(self, form):
        values = np.ones((2**12, 2**12), "u1")
        weights = np.broadcast_to(np.arange(2.0**12), values.shape)
        where = np.arange(2**12)[:, None] % 2 == 0
        array = form(CPU, values, (2**11, -1))
        tracemalloc.start()
        try:
            assert computed(mg.mean(array, weights=weights, where=where)) == 1
            assert tracemalloc.get_traced_memory()[1] < where.itemsize * values.size
        finally:
            tracemalloc.stop()

    def test_broadcast_reaches_the_gpu_unexpanded(self, dry_gpu, monkeypatch):
        array, sizes, empty = dry_gpu.empty((512, 512), "f4"), [], dry_gpu.empty
        monkeypatch.setattr(dry_gpu, "empty", lambda s, d: sizes.append(np.prod(s)) or empty(s, d))
        weights = np.broadcast_to(np.arange(512.0), array.shape)
        mg.mean(array, 1, weights=weights, where=np.ones((512, 1), bool))
        assert dry_gpu.launches
        assert max(sizes) < array.size / 8


class TestWeightedSums:
    @pytest.mark.parametrize(
        ("dtype", "of_weights"),
        [("u1", "u1"), ("i2", "u4"), ("?", "?"), ("i8", "i8"), ("u8", "i1"), ("i1", "f4"),
         ("f2", "f2"), ("f4", "f4"), ("f4", "f8"), ("f8", "i4"), ("c8", "f4")],
    )  # fmt: skip
    def test_dtypes(self, backend, dtype, of_weights):
        values, weights = sample((8, 16), dtype), sample((1, 16), of_weights, 1)
        found = mg.sum(backend.put(values), 1, weights=weights)
        expect("sum", values, 1, weights=weights).check(computed(found))

    @pytest.mark.parametrize(
        "keywords",
        [{"initial": 7}, {"min_count": 15}, {"where": X > 0}, {"dtype": "f4"}, {"keepdims": True}],
    )
    def test_keywords(self, place, keywords):
        values, weights = np.where(X > 1.2, nan, X), sample((8, 16), "f8", 1)
        found = mg.nansum(place(values), 1, weights=weights, **keywords)
        expect("nansum", values, 1, weights=weights, **keywords).check(computed(found))

    def test_products_do_not_overflow_in_the_inputs_dtype(self, place):
        assert computed(mg.sum(place(np.uint8([200, 200])), weights=np.uint8([2, 3]))) == 1000
        large = np.float32([3e38, 3e38, 1])
        assert computed(mg.sum(place(large), weights=np.float32([4, -4, 0]))) == 0
        whole = np.int64([2**62, 2**62])
        assert computed(mg.sum(place(whole), dtype=float, weights=[4, 4])) == 2.0**65

    def test_complex_weights(self, backend):
        values, weights = sample(16, "c16"), sample(16, "c16", 1)
        found = computed(mg.sum(backend.put(values), weights=weights))
        assert found == pytest.approx(values @ weights, rel=1e-13)
        assert mg.sum(values, weights=weights, reproducible=True) == pytest.approx(found, rel=1e-13)

    def test_a_missing_weight_is_not_skipped(self):
        assert np.isnan(mg.nansum([1.0, 2], weights=[1, nan]))
        assert mg.nansum([1.0, nan], weights=[3, nan]) == 3

    def test_masks(self):
        assert mg.sum(SMALL, 1, weights=MASKED).tolist() == [None, 34]
        assert mg.sum(MASKED, 1, weights=[0, 1, 0]).tolist() == [None, 0]

    @pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
    def test_reproducible(self, backend, dtype):
        values, weights = sample(200, dtype), sample(200, "f8", 1)
        first = mg.sum(values, weights=weights, reproducible=True)
        expect("sum", values, weights=weights).check(first)
        turned = lazy(backend, values[::-1], 70)
        assert computed(mg.sum(turned, weights=weights[::-1], reproducible=True)) == first

    def test_groups_and_windows(self):
        values, weights = [1, 2, 3, 4], [10, 1, 0, -2]
        found = mg.stats_by(values, [0, 1, 1, 0], "sum", weights=weights)["sum"]
        assert found.tolist() == [2, 2]
        assert mg.coarsen(values, {0: 2}, "sum", weights=weights).tolist() == [12, -8]


class TestMasks:
    @pytest.mark.parametrize("axis", [None, 0, 1])
    @pytest.mark.parametrize(
        "name", ["sum", "prod", "mean", "var", "std", "min", "max", "ptp", "argmax", "any", "count"]
    )
    def test_as_in_numpy(self, name, axis):
        model = np.ma.asarray(getattr(MASKED, name)(axis)).tolist()
        for array in MASKED, delayed(da.from_array(MASKED, 2)):
            assert np.ma.asarray(computed(getattr(mg, name)(array, axis))).tolist() == model

    def test_wholly_masked_scalar(self, backend):
        assert mg.mean(MASKED[0], device=device_of(backend)) is np.ma.masked

    def test_masked_weights(self):
        found = mg.average(SMALL, 1, weights=MASKED)
        assert found.tolist() == np.ma.average(SMALL, 1, MASKED).tolist() == [None, 4.25]

    def test_lazy_result_is_declared_masked(self):
        array = da.from_array(MASKED, 2)
        assert computed(mg.count(mg.mean(array, 1))) == 1
        assert computed(mg.count(mg.mean(array[0]))) == 0

    def test_undeclared_mask_is_refused(self):
        array = da.from_array(MASKED.data, 2).map_blocks(np.ma.masked_less, 2, meta=MASKED.data)
        with pytest.raises(TypeError, match="masked array"):
            computed(mg.mean(array))
