"""Quantiles by any labels, with weights, and with many or lazy q, against NumPy and xarray."""

import dask.array as da
import numpy as np
import pytest
from backends import fetch

import mgreduce as mg
from mgreduce._accumulators.order import METHODS
from mgreduce._api.by_name import prepare_named
from mgreduce._api.scalar_keywords import Options
from mgreduce._backends import dispatch, moving, selection
from mgreduce._backends.cuda import sorting
from mgreduce._core.groups import Labels
from mgreduce._core.request import Piece

Q = np.array([0, 0.1, 0.5, 0.77, 1])
BY_WEIGHT = {"method": "inverted_cdf"}


def drawn(rng, shape, dtype):
    """Values with ties and both ends of the dtype. Floats have a few NaN too."""
    if np.dtype(dtype).kind == "f":
        values = rng.normal(size=shape).round(1).astype(dtype)
        return np.where(rng.random(shape) < 0.03, np.nan, values).astype(dtype)
    limits = np.iinfo(dtype)
    ends = np.array([limits.min, limits.max], dtype)
    return np.where(
        rng.random(shape) < 0.2, rng.choice(ends, shape), rng.integers(0, 9, shape, dtype)
    )


def by_slice(function, axes, *arrays):
    """`function` of each slice's values, with the axes of its result last."""
    arrays = [np.moveaxis(a, axes, range(-len(axes), 0)) for a in np.broadcast_arrays(*arrays)]
    kept = arrays[0].shape[: -len(axes)]
    found = np.array([function(*(a[at].ravel() for a in arrays)) for at in np.ndindex(kept)])
    return found.reshape(kept + found.shape[1:])


def by_group(values, labels, size, axes, q=0.5, skips_nan=False, method="linear"):
    def of_members(members):
        members = members[~np.isnan(members)] if skips_nan else members
        return np.quantile(members.astype(float), q, method=method) if members.size else np.nan

    found = by_slice(
        lambda a, by: [of_members(a[by == n]) for n in range(size)], axes, values, labels
    )
    return np.moveaxis(found, -1, axes[0])


def assert_close(found, expected, rtol=1e-12):
    found = fetch(found)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol, rtol)


@pytest.fixture
def small_strips(monkeypatch):
    monkeypatch.setattr(sorting, "_STRIP_ELEMENTS", 300)
    monkeypatch.setattr(selection, "SLAB_ELEMENTS", 300)


@pytest.mark.parametrize("seed", range(26))
def test_any_labels(seed, small_strips):
    rng, method = np.random.default_rng(seed), [*METHODS][seed % 13]
    dtype = ["f4", "f8", "i2", "u1", "i8", "u8", "f2"][seed % 7]
    values, axes = drawn(rng, (7, 5, 6), dtype), [(0,), (1, 2), (0, 2), (0, 1, 2)][seed % 4]
    labels = rng.integers(-1, 6, [n if rng.random() < 0.7 else 1 for n in values.shape])
    where = rng.random(values.shape) < 0.8
    a, by = values, labels.astype("i1")
    if seed % 3:
        a = da.from_array(a, ((3, 0, 4), 2, 4))
        by = da.from_array(by, 3) if seed % 3 == 1 else by
    found = mg.stats_by(a, by, ["p30", "nanmedian"], axes, size=5, where=where, method=method)
    labels, rtol = np.where(where, labels, -1), {"f2": 1e-3, "f4": 1e-6}.get(dtype, 1e-12)
    assert_close(found["p30"], by_group(values, labels, 5, axes, 0.3, False, method), rtol)
    assert_close(found["nanmedian"], by_group(values, labels, 5, axes, 0.5, True, method), rtol)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_labels_and_bins_on_each_back_end(backend, dtype, small_strips):
    """Keys of 32 bits are sorted beside their labels, and those of 64 by way of their ranks."""
    rng = np.random.default_rng(1)
    values, where = drawn(rng, (9, 40, 3), dtype), rng.random((1, 40, 3)) < 0.9
    labels = rng.integers(-1, 5, values.shape)
    by, keywords = labels, {"size": 4}
    if dtype == "f8":
        by = np.where(labels < 0, np.nan, labels * 1e-42).astype("f4")  # subnormal
        keywords = {"bins": np.array([0, 0.5, 1.5, 2.5, 3.5]) * 1e-42}
    expected = by_group(values, np.where(where, labels, -1), 4, (1, 2), skips_nan=True)
    for a in backend.put(values), backend.chunked(values, (5, 15, 3)):
        found = mg.stats_by(a, by, "nanmedian", (1, 2), where=where, **keywords)["nanmedian"]
        assert backend.holds(da.compute(found, scheduler="sync")[0])
        assert_close(found, expected, 1e-6)


def test_launches_follow_their_chunks_to_new_addresses(emulated):
    values, labels = np.random.default_rng(9).integers(0, 4, (2, 9, 40, 3))
    values, where = values.astype("f4"), np.ones((1, 40, 3), bool)
    further, groups = {"where": where, "by": labels}, (Labels(1, 4),)
    [(_, request, arrays)] = prepare_named(
        values, ("nanmedian",), (1, 2), Options(), further, groups
    )
    old, new = ([emulated.put(a) for a in (each, *arrays[1:])] for each in (values, -values))
    prepared = dispatch.prepare(request, [Piece(tuple(old), (0, 0, 0))], (9, 4), "auto")
    assert prepared.let_go()
    moved = prepared.moved(*([*map(moving.footprint, each)] for each in (old, new)))
    assert_close(moved.results()[0], by_group(-values, labels, 4, (1, 2)))


def test_a_slice_that_cannot_be_sorted_in_memory_is_refused_at_the_call():
    huge = da.ones(2**44, dtype=int, chunks=2**40)
    with pytest.raises(MemoryError, match="sort whole slices"):
        mg.stats_by(huge, huge + 1, "median", size=3)


def test_masks_and_empty_groups():
    values = np.ma.masked_array([[5.0, 1, 9], [2, 7, 3]], [[0, 0, 1], [0, 0, 0]])
    labels = np.ma.masked_array([[0, 0, 1], [0, 2, 2]], [[0, 0, 0], [0, 1, 0]])
    for a in values, da.from_array(values, 1):
        assert fetch(mg.stats_by(a, labels, "median")["median"]).tolist() == [2, None, 3]
    found = mg.stats_by(values.data, labels.data + 5, "median", size=2, empty={"median": -1})
    assert found["median"].tolist() == [-1, -1]
    assert mg.stats_by(values.data, labels.data, "p5", size=0)["p5"].shape == (0,)


def test_unsorted_labels_along_one_axis_take_no_view_for_each_run(monkeypatch):
    rng = np.random.default_rng(2)
    values, labels = rng.normal(size=20_000), rng.integers(0, 100, 20_000)
    monkeypatch.delattr(selection.cpu, "unfolded_views")
    assert_close(
        mg.stats_by(values, labels, "median")["median"], by_group(values, labels, 100, (0,))
    )


@pytest.mark.parametrize("seed", range(16))
def test_weights_pick_what_numpy_picks(seed, small_strips):
    rng = np.random.default_rng(seed)
    values = drawn(rng, (7, 5, 6), ["f4", "f8", "i2", "u8"][seed // 4])
    axes = [(0,), (1, 2), (2, 0), (0, 1, 2)][seed % 4]
    weights = rng.integers(0, 4, values.shape) if seed % 2 else rng.random(values.shape)
    weights[0] += 1
    weights[:, 0] += 1
    a, w = (
        (da.from_array(x, (3, 2, 4)) for x in (values, weights)) if seed % 3 else (values, weights)
    )
    for name in "quantile", "nanquantile":
        expected = by_slice(
            lambda a, w, name=name: getattr(np, name)(a, Q, weights=w, **BY_WEIGHT),
            *(axes, values, weights),
        )
        found = fetch(getattr(mg, name)(a, Q, axes, weights=w, **BY_WEIGHT))
        np.testing.assert_array_equal(found, np.moveaxis(expected, -1, 0), strict=True)


@pytest.mark.parametrize("reproducible", [False, True])
def test_weights_on_each_back_end(backend, reproducible, small_strips):
    rng = np.random.default_rng(3)
    values, weights = drawn(rng, (50, 13), "f8"), rng.random(50)
    where = rng.random(values.shape) < 0.8
    expected = by_slice(
        lambda a, w, m: np.nanpercentile(a[m], 100 * Q, weights=w[m], **BY_WEIGHT),
        *((0,), values, weights[:, None], where),
    )
    keywords = {"weights": weights, "where": where, "reproducible": reproducible, **BY_WEIGHT}
    for a in backend.put(values), backend.chunked(values, (20, 7)):
        assert_close(mg.nanpercentile(a, 100 * Q, 0, **keywords), expected.T, 0)


def test_reproducible_weights_add_up_in_one_order():
    """The weights of the zeros add up to 0.6 in one order, and to a little more in another."""
    values, weights = np.array([0, 0, 0, 1]), np.array([0.1, 0.2, 0.3, 0.4])
    q, keywords = np.nextafter(0.6, 1), {"reproducible": True, **BY_WEIGHT}
    orders = [0, 1, 2, 3], [2, 1, 0, 3]
    assert len({mg.quantile(values[o], q, weights=weights[o], **keywords) for o in orders}) == 1


@pytest.mark.parametrize(
    ("weights", "method", "error", "message"),
    [
        ([1, 1, 1], "linear", ValueError, "Only method 'inverted_cdf' supports weights"),
        ([1, -1, 1], "inverted_cdf", ValueError, "must be non-negative"),
        ([0, 0, 0], "inverted_cdf", ValueError, "were all zero"),
        ([1, np.nan, 1], "inverted_cdf", ValueError, "included NaN"),
        ([1, np.inf, 1], "inverted_cdf", ValueError, "included NaN, inf"),
        ([1, 1j, 1], "inverted_cdf", TypeError, "must be real"),
        ([1, 1], "inverted_cdf", ValueError, "weights has shape"),
    ],
)
def test_bad_weights(weights, method, error, message):
    with pytest.raises(error, match=message):
        mg.quantile([1.0, 2, 3], 0.5, weights=weights, method=method)


def test_many_quantiles_of_a_small_array_take_one_read():
    values, q = np.random.default_rng(4).normal(size=100_000), np.linspace(0, 1, 3000)
    found = mg.quantile(da.from_array(values, 30_000), q)
    assert "digits" not in mg.explain(found)
    assert_close(found, np.quantile(values, q))


def test_many_quantiles_in_passes(monkeypatch):
    monkeypatch.setattr("mgreduce._plan.strips._MOST_COPIED_ELEMENTS", 10)
    values, q = np.random.default_rng(5).normal(size=(2, 500)).astype("f4"), np.linspace(0, 1, 40)
    assert_close(mg.quantile(values, q, 1), np.quantile(values.astype(float), q, 1))


@pytest.mark.parametrize(
    ("shape", "axis", "keepdims"), [((8, 9), 0, False), ((8, 9), 1, True), ((2, 70_000), 1, False)]
)
def test_a_lazy_q(shape, axis, keepdims):
    values = np.random.default_rng(6).normal(size=shape).astype("f4")
    chunked, grid = da.from_array(values, (3, shape[1] // 2)), 100 * Q[1:].reshape(2, 2)
    for a, q in (chunked, grid), (values, np.array(30.0)):
        found = mg.percentile(a, da.from_array(q, 1), axis, keepdims=keepdims)
        expected = np.percentile(values.astype(float), q, axis, keepdims=keepdims)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_close(found, expected)
    beyond = mg.quantile(chunked, da.from_array(grid), axis)
    with pytest.raises(ValueError, match="must be in the range"):
        beyond.compute()


@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
def test_dasks_weights_and_lazy_q_under_accelerate(name):
    rng = np.random.default_rng(7)
    a, weights = da.from_array(drawn(rng, (9, 8), "f8"), 4), rng.random(9)
    for call in (
        lambda: getattr(da, name)(a, Q, 0, weights=weights, **BY_WEIGHT),
        lambda: getattr(da, name)(a, da.from_array(Q), 1),
    ):
        expected = call()
        with mg.accelerate(strict=True) as report:
            found = call()
        assert report.taken == {name: 1}
        assert (found.chunks, found.dtype) == (expected.chunks, expected.dtype)
        assert_close(found, expected.compute())


@pytest.fixture
def xr():
    pytest.importorskip("mgreduce.xarray")
    return pytest.importorskip("xarray")


def weighted_sample(xr, seed):
    rng = np.random.default_rng(seed)
    coordinates = {"y": np.arange(5), "x": np.arange(6.0), "height": 2, "name": ("t", [*"abcd"])}
    values = drawn(rng, (4, 5, 6), ["f8", "f4", "i2"][seed % 3])
    array = xr.DataArray(values, coordinates, ("t", "y", "x"), "field", {"units": "K"})
    dims = [("y",), ("x", "y"), ("member", "x")][seed // 2 % 3]
    weights = rng.random([{"y": 5, "x": 6, "member": 2}[name] for name in dims])
    weights = xr.DataArray(np.where(weights < 0.2, -1e-3 * (seed % 2), weights), dims=dims)
    data = xr.Dataset({"field": array, "twice": array * 2.0}) if seed % 4 == 3 else array
    keywords = {"dim": [("y", "x"), "y", None, "x", "t"][seed % 5], "skipna": seed % 7 != 1}
    return data, weights, [Q, 0.3, [0.9]][seed // 3 % 3], keywords | {"keep_attrs": seed % 2 == 0}


def assert_same_labels_and_values(xr, found, expected):
    xr.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    xr.testing.assert_identical(xr.zeros_like(found), xr.zeros_like(expected))


@pytest.mark.parametrize("seed", range(12))
def test_xarrays_weighted_quantile(xr, seed):
    data, weights, q, keywords = weighted_sample(xr, seed)
    expected = data.weighted(weights).quantile(q, **keywords)
    for given in data, data.chunk(2):
        found = given.mgreduce.weighted(weights).quantile(q, **keywords)
        assert_same_labels_and_values(xr, found.compute(), expected)
    lazy = data.chunk(t=-1 if keywords["dim"] in ("t", None) else 3)
    chunks = lazy.weighted(weights).quantile(q, **keywords).chunksizes
    with mg.accelerate(strict=True) as report:
        found = lazy.weighted(weights).quantile(q, **keywords)
    assert [*report.taken] == ["weighted.quantile"]
    assert found.chunksizes == chunks
    assert_same_labels_and_values(xr, found.compute(), expected)


def test_equal_weights_give_linear_quantiles_beside_infinities(xr):
    values = np.append(1e9 + np.random.default_rng(8).normal(size=999), [np.inf, -np.inf])
    weights = xr.DataArray(np.full(1001, 1e200), dims="x")
    found = xr.DataArray(values, dims="x").mgreduce.weighted(weights).quantile(Q[1:-1])
    np.testing.assert_allclose(found, np.quantile(values, Q[1:-1]), rtol=1e-15)
