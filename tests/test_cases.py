"""Small inputs that other tools get wrong. Each stands for a kind of fault."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from forms import computed, device_of, in_memory, lazy, without_sizes
from numpy import float16 as f2
from numpy import float32 as f4
from numpy import inf, nan

import mgreduce as mg


def assert_right(result, right, dtype):
    found = computed(result)
    assert result.dtype == found.dtype == dtype
    assert result.shape == found.shape == np.shape(right)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, np.array(right, dtype), rtol=np.finfo(dtype).eps)
    else:
        assert found.tolist() == right


@pytest.mark.parametrize(
    ("name", "rows", "value", "chunks", "right"),
    [
        ("sum", 10**5, f4(0.3), -1, 30000.002),
        ("mean", 2**22, f4(291.7), -1, 291.7),
        ("std", 2**20, f4(77.7), (2**18, 2), 0),
        ("sum", 2**22, np.float64(0.1), -1, 0.1 * 2**22),
    ],
)
def test_long_leading_axis(backend, name, rows, value, chunks, right):
    array = backend.chunked(np.full((rows, 2), value), chunks)
    assert_right(getattr(mg, name)(array, axis=0), [right] * 2, value.dtype)


def by(a, labels, name, **keywords):
    return mg.stats_by(a, labels, name, **keywords)[name]


CASES = {
    "float16 mean": (lambda A: mg.mean(A(np.full(400, 250, f2), 100)), 250, "f2"),
    "float16 var": (lambda A: mg.var(A(np.tile(f2([-20, 20]), 200), 100)), 400, "f2"),
    "overflow on the way": (lambda A: mg.mean(A(f4([2e38] * 4), 2)), 2e38, "f4"),
    "underflow on the way": (lambda A: mg.std(A(f4([1e-24, 3e-24] * 4), 3)), 1e-24, "f4"),
    "subnormals": (lambda A: mg.sum(A(np.full(8, 2.0**-140, f4), 3)), 2.0**-137, "f4"),
    "large mean": (
        lambda A: mg.var(A(f4(2**22) + f4([0, 1, 1, 0, 1, 1, 0, 1, 1]), 3)),
        2 / 9,
        "f4",
    ),
    "large constant": (lambda A: mg.var(A(np.full(7, 1e10 + 0.1), 3)), 0, "f8"),
    "integer sum": (lambda A: mg.sum(A(np.full(4, 2**30, "i4"), 2)), 2**32, "i8"),
    "integer mean": (lambda A: mg.mean(A(np.full(4, 2**62), 2)), 2.0**62, "f8"),
    "integer rms": (lambda A: mg.rms(A(np.full(6, 60000, "u2"), 4)), 60000, "f8"),
    "integer argmax": (lambda A: mg.argmax(A(np.array([2**64 - 2, 2**64 - 1], "u8"), 1)), 1, "i8"),
    "ties": (lambda A: mg.argmax(A(np.array([[0, 0, 9, 0], [9, 0, 0, 0]]), 2)), 2, "i8"),
    "NaN argmax": (lambda A: mg.argmax(A(np.array([[0, 0, nan, 0], [nan, 0, 0, 0]]), 2)), 2, "i8"),
    "NaN max": (lambda A: mg.max(A(np.array([2, nan, 5, 1]), 2)), nan, "f8"),
    "NaN beside -inf": (lambda A: mg.nanargmax(A(np.array([nan, -inf]), 2)), 1, "i8"),
    "NaN fill_value": (
        lambda A: mg.nanargmax(A(np.array([[nan, nan], [1, 5]]), 1), axis=1, fill_value=-1),
        [-1, 1],
        "i8",
    ),
    "NaN min_count": (
        lambda A: mg.nansum(A(np.array([[nan, nan], [1, nan]]), 1), axis=1, min_count=1),
        [nan, 1],
        "f8",
    ),
    "identity min": (lambda A: mg.min(A(np.full(3, inf), 2)), inf, "f8"),
    "identity argmin": (lambda A: mg.argmin(A(np.full(5, 255, "u1"), 2)), 0, "i8"),
    "Fortran order": (
        lambda A: mg.argmax(A(np.asfortranarray([[0, 0, 7], [0, 0, 0]]), -1)),
        2,
        "i8",
    ),
    "big-endian": (lambda A: mg.sum(A(np.array([1.5, 2.5], ">f4"), 1)), 4, "f4"),
    "empty chunk": (
        lambda A: mg.max(A(np.arange(6).reshape(3, 2), ((2, 0, 1), 2)), axis=0),
        [4, 5],
        "i8",
    ),
    "where and initial": (
        lambda A: mg.max(A(np.array([1, 9, 4]), 2), where=np.array([True, False, True]), initial=0),
        4,
        "i8",
    ),
    "keepdims": (
        lambda A: mg.count_nonzero(A(np.eye(2), 1), axis=1, keepdims=True),
        [[1], [1]],
        "i8",
    ),
    "several axes": (
        lambda A: mg.argmax(A(np.arange(8).reshape(2, 2, 2), 1), axis=(1, 2)),
        [3, 3],
        "i8",
    ),
    "weights": (
        lambda A: mg.nanmean(A(np.array([[1, nan], [3, 5]]), 1), weights=np.array([[1.0], [2.0]])),
        3.4,
        "f8",
    ),
    "pairs cov": (
        lambda A: mg.nancov(A(np.array([1, 2, nan, 6]), 2), A(np.array([2, 4, 9, nan]), 2)),
        1,
        "f8",
    ),
    "pairs corr": (
        lambda A: mg.nancorr(
            A(np.array([-9, 9, 0, 0, nan]), 2), A(np.array([-4, 4, nan, nan, 0]), 2)
        ),
        1,
        "f8",
    ),
    "constant corr": (lambda A: mg.corr(A(np.full(3, 0.1), 2), A(np.full(3, 0.7), 2)), nan, "f8"),
    "large mean cov": (
        lambda A: mg.cov(A(1e9 + np.arange(4.0), 3), A(1e9 - 2 * np.arange(4.0), 3)),
        -10 / 3,
        "f8",
    ),
    "large mean skew": (lambda A: mg.skew(A(f4(2**20) + f4([0, 0, 0, 4]), 3)), 2 / 3**0.5, "f4"),
    "large mean kurtosis": (lambda A: mg.kurtosis(A(1e9 + np.array([0, 1.0] * 3), 4)), -2, "f8"),
    "groups: large mean": (
        lambda A: by(A(1e9 + np.array([0, 1, 2, 5.0]), 3), np.array([0, 1, 0, 1]), "std"),
        [1, 2],
        "f8",
    ),
    "groups: all missing": (
        lambda A: by(A(np.array([nan, 4, nan, 5]), 2), np.array([0, 1, 0, 1]), "nansum"),
        [0, 9],
        "f8",
    ),
    "groups: an empty one stays": (
        lambda A: by(
            A(np.array([2, 4, 9.0]), 2), np.array([1, 2, 25]), "mean", bins=[0, 10, 20, 30]
        ),
        [3, nan, 9],
        "f8",
    ),
    "groups: labels out of range": (
        lambda A: by(A(np.arange(1, 5), 2), A(np.array([0, -1, 7, 1]), 3), "sum", size=2),
        [1, 4],
        "i8",
    ),
    "groups: NaN among binned values": (
        lambda A: by(A(np.array([1, 50, 3.0]), 2), np.array([0, nan, 0]), "mean", bins=[0, 1]),
        [2],
        "f8",
    ),
    "groups: along an axis": (
        lambda A: by(A(np.arange(6).reshape(3, 2), 2), np.array([1, 0, 1]), "sum", axis=0),
        [[2, 3], [4, 6]],
        "i8",
    ),
    "groups: ties": (
        lambda A: by(A(np.array([5, 7, 5, 7]), 1), np.array([0, 1, 0, 1]), "argmax", size=3),
        [0, 1, -1],
        "i8",
    ),
    "bins: a small one after a large one": (
        lambda A: mg.histogram(A(np.array([0.5, 2]), 1), [0, 1, 3], weights=np.array([1e18, 3]))[0],
        [1e18, 3],
        "f8",
    ),
    "bins: the last edge is closed": (
        lambda A: mg.histogram(A(np.array([0, 1, 2, 3.0]), 3), 3)[0],
        [1, 1, 2],
        "i8",
    ),
    "bins: range of small integers": (
        lambda A: mg.histogram(A(np.int8([-120, -1, 5, 120]), 2), 3)[0],
        [1, 2, 1],
        "i8",
    ),
    "bins: values on edges": (
        lambda A: mg.histogram(A(np.linspace(0, 1, 11), 4), 10, (0, 1))[0],
        [1] * 9 + [2],
        "i8",
    ),
    "windows across chunks": (
        lambda A: mg.coarsen(A(np.arange(13.0), 4), {0: 3}, boundary="trim"),
        [1, 4, 7, 10],
        "f8",
    ),
    "a short last window": (
        lambda A: mg.coarsen(A(np.arange(5.0), 2), {0: 3}, boundary="pad"),
        [1, 3.5],
        "f8",
    ),
    "quantiles: any chunks": (
        lambda A: mg.percentile(A(np.array([9, 1, 2, 8, 3, 4, 100.0]), 2), 50),
        4,
        "f8",
    ),
    "beside an infinity": (lambda A: mg.quantile(A(np.array([2, 7, inf]), 2), 0.5), 7, "f8"),
    "between equal infinities": (
        lambda A: mg.quantile(A(np.array([-inf, -inf, -inf, 6]), 2), 0.25),
        -inf,
        "f8",
    ),
    "quantiles: integer overflow": (
        lambda A: mg.quantile(A(np.int8([-100, 120]), 1), 0.5),
        10,
        "f8",
    ),
    "quantiles: float overflow": (lambda A: mg.median(A(f4([3e38, 3e38]), 1)), 3e38, "f4"),
    "float16 and a long slice": (
        lambda A: mg.percentile(A(np.repeat(f2([1, 2, 3]), 30000), 40000), 50),
        2,
        "f2",
    ),
    "quantiles: a constant": (
        lambda A: mg.percentile(A(np.full(131, 0.7), 50), np.arange(0, 101, 20)),
        [0.7] * 6,
        "f8",
    ),
    "NaN median": (lambda A: mg.median(A(np.array([6, nan, 2]), 2)), nan, "f8"),
    "complex": (lambda A: mg.var(A(np.array([1j, -1j, 3j, -3j]), 2)), 5, "f8"),
}


@pytest.mark.parametrize("form", [in_memory, lazy])
@pytest.mark.parametrize("case", CASES)
def test_case(backend, form, case):
    call, right, dtype = CASES[case]
    assert_right(call(partial(form, backend)), right, dtype)


@pytest.mark.parametrize("form", [in_memory, lazy])
@pytest.mark.parametrize(
    ("name", "length", "chunks", "above", "right"),
    [("std", 8, 1, 5, 0.5), ("nanmin", 6, 2, 2, 3), ("median", 8, 2, 2, 5)],
)
def test_filtered_chunks(backend, form, name, length, chunks, above, right):
    values = np.arange(float(length))
    if backend.name == "cpu":
        array = form(backend, values, chunks)
        array = array[array > above]
    else:
        sizes = tuple((values > above).reshape(-1, chunks).sum(axis=1).tolist())
        array = without_sizes(form(backend, values[values > above], (sizes,)))
    assert_right(getattr(mg, name)(array), right, "f8")


@pytest.mark.parametrize("form", [in_memory, lazy])
def test_minlength_is_not_the_length(backend, form):
    counts = mg.bincount(form(backend, np.array([0, 1, 1, 5]), 2), minlength=3)
    assert np.isnan(counts.shape[0])
    assert computed(counts).tolist() == [1, 2, 0, 0, 0, 1]


def test_declared_dtype_lies(backend):
    chunk = dask.delayed(backend.put)(np.full(4, 0.75))
    array = da.from_delayed(chunk, (4,), meta=backend.put(np.empty(0, "i2")))
    with pytest.raises(TypeError, match=r"float64.*int16"):
        computed(mg.sum(array))


def test_masks(backend):
    array = da.from_array(np.ma.masked_equal([2.0, -999, 4, -999], -999), 2)
    assert_right(mg.mean(array, device=device_of(backend)), 3, "f8")


def test_masked_quantile(backend):
    array = da.from_array(np.ma.masked_equal([4, 99, 2, 99, 99.0], 99), 2)
    assert_right(mg.quantile(array, 0.5, device=device_of(backend)), 3, "f8")


def test_median_of_nothing_but_nan(backend):
    array = backend.chunked(np.array([[nan, nan, nan], [1, nan, 4]]), 2)
    with pytest.warns(RuntimeWarning, match="All-NaN slice"):
        assert_right(mg.nanmedian(array, axis=1), [nan, 2.5], "f8")


def test_bad_axis(backend):
    with pytest.raises(ValueError, match="repeated axis"):
        mg.sum(backend.chunked(np.ones((2, 2)), 1), axis=(0, 0))
