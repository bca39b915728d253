"""histogram2d and histogramdd give NumPy's edges and counts."""

import itertools

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from backends import Backend
from forms import computed, counting, eager, in_memory, lazy, without_sizes
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import sample, whole_numbers
from test_histograms import around

import mgreduce as mg
import mgreduce.xarray

X, Y, WEIGHTS = sample((6, 40), "f4"), sample((6, 40), "f4", 1), whole_numbers((6, 40), "f4", 2)
RANGES = [(-1, 2), (-2, 0.5)]
UNEVEN = np.array([-3, -1, -1, 0.1, 2, 2])


def flat(results):
    counts, *edges = results
    return [counts, *(edges[0] if isinstance(edges[0], list) else edges)]


def assert_same(found, expected):
    for own, value, theirs in zip(flat(found), computed(flat(found)), flat(expected), strict=True):
        np.testing.assert_array_equal(value, theirs, strict=True)
        assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape)


def numpys(arrays, *arguments, weights=None, where=True, **keywords):
    *arrays, spread, where = np.broadcast_arrays(*arrays, 1 if weights is None else weights, where)
    weights = None if weights is None else spread[where]
    return np.histogramdd([a[where] for a in arrays], *arguments, weights=weights, **keywords)


def check_values_on_edges(backend):
    """Even and searched bins of two widths, and then more edges than shared memory holds."""
    bins = [np.linspace(0.1, 0.7, 8), UNEVEN, np.linspace(0, 9, 6001)]
    near = around(bins[0], "f4"), around(UNEVEN, "f8"), around(bins[2][::1500], "f4")
    arrays = np.meshgrid(*near, indexing="ij")
    assert_same(mg.histogramdd([*map(backend.put, arrays)], bins), numpys(arrays, bins))


def test_values_on_edges(backend):
    check_values_on_edges(backend)


def test_values_on_edges_compiled(compiled):
    check_values_on_edges(compiled)


@settings(max_examples=80)
@given(st.integers(0, 99), st.sampled_from([0, 1, 50]), st.integers(1, 3), st.data())
def test_as_numpy(seed, length, count, data):
    def each(choices):
        return data.draw(st.lists(st.sampled_from(choices), min_size=count, max_size=count))

    dtypes = each(["?", "i1", "u2", "i4", "i8", "u8", "f4", ">f4", "f8"])
    arrays = [whole_numbers(length, dtype, seed + n) for n, dtype in enumerate(dtypes)]
    arrays = [a / a.dtype.type(3) if a.dtype.kind == "f" else a for a in arrays]
    bins = each([1, 3, np.int8(12), UNEVEN, range(5)]) if seed % 4 else 5
    ranges = each([None, (0, 9), (1, 1), np.float32([-1.1, 7])]) if seed % 3 else None
    weights = whole_numbers(length, "i2", seed) if seed % 2 else None
    if dtypes == ["?"] * count:  # NumPy can't find a range of those
        arrays[0] = arrays[0].astype("u1")
    found = mg.histogramdd(arrays, bins, ranges, weights=weights)
    assert_same(found, np.histogramdd(arrays, bins, ranges, weights=weights))


@pytest.mark.parametrize("other", ["i8", "f4"])
def test_long_integers_round_only_beside_floats(other):
    arrays = [2**62 + np.arange(-1, 2), np.zeros(3, other)]
    bins = [[0, 2**62, 2**63 - 1], [0, 1]]
    assert_same(mg.histogramdd(arrays, bins), np.histogramdd(arrays, bins))


@pytest.mark.parametrize(
    "bins", [4, [2, 5], np.array([2, 5]), [-1, 0, 2], [3, [-1, 0, 2]], np.array([[0, 1], [-1, 3]])]
)
def test_forms_of_bins_for_two(bins):
    assert_same(mg.histogram2d(X[0], Y[0], bins), np.histogram2d(X[0], Y[0], bins))


def test_forms_of_points():
    for points in X[:3].T, X[0], [1, 2, 2], [], [[0, 1], [5, 7]]:
        assert_same(mg.histogramdd(points, 2), np.histogramdd(points, 2))
    assert_same(mg.histogramdd(da.from_array(X[:3].T, (9, 2)), 2), np.histogramdd(X[:3].T, 2))


@pytest.mark.parametrize("form", [eager, in_memory, lazy])
@pytest.mark.parametrize("ranges", [None, RANGES, [None, (0, 1)]])
def test_on_every_route(form, ranges):
    backend = Backend("cpu")
    x, y = form(backend, X, ((2, 0, 4), 16)), form(backend, Y, 5)
    found = mg.histogram2d(x, y, (3, 4), ranges, weights=abs(WEIGHTS), density=True)
    expected = numpys([X, Y], (3, 4), ranges, weights=abs(WEIGHTS), density=True)
    assert_same(found, expected)
    np.testing.assert_equal([*mg.compute(*found, scheduler="sync")], flat(expected))


def test_each_slice(backend):
    x, y = backend.chunked(X, (6, 20)), backend.chunked(Y, (6, 20))
    counts, *edges = mg.histogram2d(x, y, (3, 4), RANGES, axis=1, keepdims=True)
    rows = [np.histogram2d(*pair, (3, 4), RANGES) for pair in zip(X, Y, strict=True)]
    assert all(map(backend.holds, mg.compute(counts, *edges, scheduler="sync")))
    assert_same((counts, *edges), (np.array([[row[0]] for row in rows]), *rows[0][1:]))


@pytest.mark.gpu
def test_large_arrays_on_a_gpu():
    backend, random = Backend("gpu"), np.random.default_rng(0)
    x, y = random.standard_normal((2, 128, 128, 128), "f4")
    weights = random.integers(0, 9, x.shape, "u1")
    found = mg.histogram2d(backend.put(x), backend.put(y), 64, RANGES)
    assert_same(found, numpys([x, y], 64, RANGES))
    arrays = backend.chunked(x, 64), backend.put(y[0, 0])
    found = mg.histogram2d(*arrays, 200, weights=backend.put(weights), density=True)
    assert_same(found, numpys([x, y[0, 0]], 200, weights=weights, density=True))


def test_large_arrays_take_one_pass_with_every_count_in_shared_memory(dry_gpu):
    x, y = (dry_gpu.empty((512,) * 3, "f4") for _ in range(2))
    mg.histogram2d(x, y, 64, RANGES)
    [scatter] = [source for source, *_ in dry_gpu.launches if "operations.cuh" in source]
    assert "JointBins<EvenBins<float, 1>, EvenBins<float, 1>>, EveryGroup<" in scatter


@pytest.mark.parametrize("lazily", [*itertools.product([False, True], repeat=3)], ids=str)
def test_coordinates_broadcast(lazily):
    for arrays in [X[0], Y, np.float64(1)], [X[:, :1], Y[0], WEIGHTS[:2, :1, None]]:
        given = [
            da.from_array(a, 4) if wanted else a for a, wanted in zip(arrays, lazily, strict=True)
        ]
        assert_same(mg.histogramdd(given, (2, 3, 4)), numpys(arrays, (2, 3, 4)))


def test_where_masks_and_expressions():
    where, masked = sample(40, "?"), np.ma.masked_less(Y, 0)
    expected = numpys([X, Y], 3, where=where & (Y >= 0))
    for y in masked, da.from_array(masked, 4):
        assert_same(mg.histogram2d(X, y, 3, where=where), expected)
    assert_same(mg.histogram2d(mg.lazy(X) * 2, abs(mg.lazy(Y))), numpys([X * 2, abs(Y)]))
    assert_same(mg.histogram2d(mg.lazy(X[:, :1]) * 2, Y[0]), numpys([X[:, :1] * 2, Y[0]]))


@pytest.mark.parametrize(("ranges", "reads"), [(RANGES, 1), (None, 2)])
def test_how_often_chunks_are_read(ranges, reads):
    (x, of_x), (y, of_y) = counting(X, 20), counting(Y, 20)
    found = mg.histogram2d(x, y + 1, 3, ranges)
    assert not of_x + of_y
    assert_same(mg.compute(*found, scheduler="sync"), numpys([X, Y + 1], 3, ranges))
    assert len(of_x) == len(of_y) == 2 * reads


def test_histograms_that_share_one_coordinate_stay_apart():
    x, y = da.from_array(X, 20), da.from_array(Y, 20)
    found = [mg.histogram2d(*pair, 3, RANGES)[0] for pair in ((x, y), (x, -y), (y, x), (x, x))]
    expected = [numpys(pair, 3, RANGES)[0] for pair in ((X, Y), (X, -Y), (Y, X), (X, X))]
    np.testing.assert_array_equal(mg.compute(*found), expected)


def test_lazy_edges_and_ranges_and_unknown_sizes():
    x, y = (without_sizes(da.from_array(a, 4)) for a in (X, Y))
    found = mg.histogram2d(x, y, [da.from_array(UNEVEN, 2), 3], [None, (mg.min(y), 1)])
    assert_same(found, numpys([X, Y], [UNEVEN, 3], [None, (Y.min(), 1)]))


def test_data_that_changes_raises():
    ticks = iter(range(99))
    y = da.zeros(8, chunks=4).map_blocks(lambda a: a + next(ticks), dtype=float)
    with pytest.raises(RuntimeError, match="data changed between"):
        mg.compute(mg.histogram2d(np.arange(8), y), scheduler="sync")


def test_named_dimensions_pair_up():
    x, y = xr.DataArray(X[:, :6], dims=("t", "z")), xr.DataArray(Y[:, :6], dims=("t", "z"))
    found = mg.histogram2d(x, y.T, weights=x.T > 0)
    assert_same(found, numpys([x.data, y.data], weights=x.data > 0))


@pytest.mark.parametrize(
    ("arrays", "keywords", "error", "message"),
    [
        ([X, Y.T], {}, ValueError, "don't broadcast"),
        (np.ones((2, 2, 2)), {}, ValueError, "a row for each point"),
        ([X, Y * 1j], {}, TypeError, "real coordinates"),
        ([X, Y * np.nan], {}, ValueError, "not finite"),
        ([X, Y], {"bins": [1, 2, 3]}, ValueError, "bins must have one entry for each of the 2"),
        ([X, Y], {"bins": [2, 0]}, ValueError, "bins must be 1 or more"),
        ([X, Y], {"bins": da.ones((), dtype=int)}, TypeError, "can't be a Dask array"),
        ([X, Y], {"bins": "auto"}, TypeError, "bins must be an integer"),
        ([X, Y], {"bins": [2, [1, 0]]}, ValueError, "increase monotonically"),
        ([X, Y], {"bins": 10**7}, MemoryError, "800,000,000,000,000 bytes"),
        ([X, Y], {"range": [(0, 1)]}, ValueError, "range must have one entry"),
        ([X, Y], {"range": (0, 1)}, ValueError, "range must be two numbers"),
        ([X, da.ones(40)], {"range": [None, (1, 0)]}, ValueError, "max must be larger"),
        ([X, Y], {"weights": X * 1j}, TypeError, "and weights, not complex"),
    ],
)
def test_bad_input(arrays, keywords, error, message):
    with pytest.raises(error, match=message):
        mg.histogramdd(arrays, **keywords)


class TestAccessor:
    @pytest.fixture(params=[None, 4], ids=["eager", "lazy"])
    def data(self, request):
        gappy = np.where(WEIGHTS > 0, Y, np.nan)
        variables = {"t": (("z", "x"), X, {"units": "K"}), "s": (("x", "z"), gappy.T)}
        data = xr.Dataset(variables, {"z": np.arange(6.0), "x": np.arange(40)})
        return data.chunk(request.param) if request.param else data

    @pytest.mark.parametrize("ranges", [None, RANGES])
    def test_against_another(self, data, ranges):
        found = data.t.mgreduce.histogram((3, 4), ranges, against=data.s[::-1, 1:], dim="x")
        assert (found.name, found.dims) == ("histogram_t_s", ("z", "t_bin", "s_bin"))
        assert ("s_bin" in found.xindexes) == bool(ranges or not data.chunks)
        assert found.t_bin.attrs == {"units": "K"} and found.z.values.tolist() == [1, 2, 3, 4, 5]
        x, y, where = X[1:], Y[1:], WEIGHTS[1:] > 0
        _, edges = numpys([x, y], (3, 4), ranges, where=where)
        rows = [numpys([x[n], y[n]], edges, where=where[n])[0] for n in range(5)]
        np.testing.assert_array_equal(found, rows)
        np.testing.assert_array_equal(found.s_bin_upper, edges[1][1:])

    def test_of_a_dataset_against_several(self, data):
        found = data[["t"]].mgreduce.histogram(2, against=[data.x, data.z], weights=data.z)
        z = np.arange(6.0)[:, None]
        np.testing.assert_array_equal(found.t, numpys([X, np.arange(40), z], 2, weights=z)[0])

    def test_lazy_edges(self, data):
        found = data.t.mgreduce.histogram(da.from_array(UNEVEN))
        np.testing.assert_array_equal(found, np.histogram(X, UNEVEN)[0])

    def test_bad_input(self, data):
        with pytest.raises(ValueError, match="would be named 't_bin'"):
            data.t.mgreduce.histogram(against=data.t * 2)
        with pytest.raises(TypeError, match="against must be a DataArray"):
            data.t.mgreduce.histogram(against=Y)
