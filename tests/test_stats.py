"""`stats` gives any number of statistics from one read."""

import dask
import numpy as np
import pytest
from forms import computed, counting, without_sizes
from references import assert_statistics
from samples import sample

import mgreduce
from mgreduce._api.by_name import prepare_named
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.table import STATISTICS

X = sample((8, 16))
SUMMARY = ["min", "max", "mean", "std"]


def test_gives_a_dict_in_the_order_asked_for():
    assert list(mgreduce.stats(X, iter(["std", "min", "std", "any"]))) == ["std", "min", "any"]
    assert mgreduce.stats(X, "max") == {"max": X.max()}


def test_company_changes_no_result():
    for name, found in mgreduce.stats(X, STATISTICS, 0).items():
        np.testing.assert_array_equal(found, getattr(mgreduce, name)(X, 0), strict=True)


def test_results_are_on_the_back_end(backend):
    results = mgreduce.stats(backend.put(X), SUMMARY, 1, keepdims=True)
    assert all(map(backend.holds, results.values()))
    assert_statistics(computed(results), X, 1, keepdims=True)


def test_takes_one_launch(dry_gpu):
    mgreduce.stats(dry_gpu.empty(X.shape, X.dtype), [*SUMMARY, "argmax", "nansum"], 1)
    assert len(dry_gpu.launches) == 1


@pytest.mark.parametrize(
    ("names", "free"),
    [
        (["mean"], ["sum", "average"]),
        (["nanmean"], ["nansum", "count"]),
        (["var"], ["std"]),
        (["skew"], ["kurtosis"]),
        (["min", "max"], ["ptp"]),
        (["any"], ["count_nonzero"]),
    ],
)
def test_accumulators_are_shared(names, free):
    def terms(names):
        return prepare_named(X, tuple(names), 0, Options(), {})[0][1].terms

    assert terms(names + free) == terms(names)


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("sizes_known", [True, False])
def test_each_chunk_is_computed_once(axis, sizes_known):
    array, calls = counting(X, (4, 8))
    results = mgreduce.stats(array if sizes_known else without_sizes(array), STATISTICS, axis)
    assert not calls
    [found] = dask.compute(results)
    assert sorted(calls) == list(np.ndindex(2, 2))
    assert_statistics(found, X, axis)


def test_one_result_can_be_computed_alone():
    results = mgreduce.stats(counting(X, 4)[0], SUMMARY, 0)
    np.testing.assert_array_equal(results["max"][3:].compute(), X.max(0)[3:])


def test_calls_that_differ_in_one_keyword_keep_apart():
    values = np.where(np.arange(16) == 3, np.nan, X)
    array, names = counting(values, 8)[0], ["nansum", "nanvar", "nanargmax"]
    changes = [
        {},
        {"ddof": 1},
        {"min_count": 1},
        {"fill_value": 5},
        {"keepdims": True},
        {"weights": abs(X)},
        {"weights": abs(X) + 1},
        {"where": np.arange(8)[:, None] > 2},
    ]
    settings = [{"fill_value": -1} | change for change in changes]
    with pytest.warns(RuntimeWarning):
        found = computed([mgreduce.stats(array, names, 0, **each) for each in settings])
    for results, keywords in zip(found, settings, strict=True):
        assert_statistics(results, values, 0, **keywords)


def test_keywords_go_only_to_those_that_take_them():
    results = mgreduce.stats([1, 2, 6], ["sum", "max", "mean", "var"], weights=[1, 1, 0], ddof=1)
    assert results == {"sum": 3, "max": 6, "mean": 1.5, "var": 0.5}


@pytest.mark.parametrize(
    ("names", "keywords", "words"),
    [
        (["mean", "mode"], {}, "Unknown statistic 'mode'. Choose from: .*nanstd"),
        ([np.mean], {}, "Unknown statistic"),
        ([], {}, "names is empty"),
        (["max"], {"weights": X}, "weights was given"),
        (["mean", "nanprod"], {"weights": X}, "product takes no weights"),
        (["mean"], {"correction": 1}, "ddof was given"),
        (["mean"], {"min_count": 1}, "min_count was given"),
        (["argmax"], {"fill_value": 0}, "fill_value was given"),
    ],
)
def test_errors(names, keywords, words):
    with pytest.raises(ValueError, match=words):
        mgreduce.stats(X, names, **keywords)


def test_dtype_goes_to_the_statistics_that_take_it():
    values = np.int8([100, 100, 1, 2])
    found = mgreduce.stats(values, ["mean", "max"], dtype="f4")
    assert [(value, value.dtype) for value in found.values()] == [(50.75, "f4"), (100, "i1")]
    halves = np.float32([100, 1.5])
    np.testing.assert_array_equal(mgreduce.coarsen(values, {0: 2}, dtype="f4"), halves, strict=True)
    found = mgreduce.stats_by(values, [0, 0, 1, 1], "mean", dtype="f4")
    np.testing.assert_array_equal(found["mean"], halves, strict=True)
    with pytest.raises(ValueError, match="dtype was given"):
        mgreduce.coarsen(values, {0: 2}, "max", dtype="f4")
