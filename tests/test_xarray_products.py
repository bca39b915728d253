"""The accessor's `dot`, `vdot` and `norm`, against xarray's own."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from test_xarray_groups import (  # noqa: F401
    assert_same,
    chunked,
    computing_nothing,
    make_field,
    plain_xarray,
)

import mgreduce
import mgreduce.xarray


@pytest.fixture(params=["eager", "lazy"])
def field(request):
    return chunked(make_field(), time=15, lat=3) if request.param == "lazy" else make_field()


def masks_for(field, count=3):
    flags = np.random.default_rng(1).random((4, count, 5)) > 0.5
    labels = {"lat": field.lat, "mask": np.arange(count)}
    return xr.DataArray(flags, labels, ("lon", "mask", "lat"), "masks", {"units": "1"})


@pytest.mark.parametrize("dim", [None, "lat", ...])
def test_dot_and_vdot(field, dim):
    masks = masks_for(field)
    pairs = (field, masks), (masks[:, :, 1:], field), (field * (1 + 2j), masks * (3 - 1j))
    for a, b in pairs:
        with computing_nothing():
            plain, conjugated = a.mgreduce.dot(b, dim), a.mgreduce.vdot(b, dim)
        assert_same(plain, xr.dot(a.compute(), b.compute(), dim=dim))
        assert_same(conjugated, xr.dot(a.compute().conj(), b.compute(), dim=dim))


def test_dot_with_many_masks(field):
    masks = masks_for(field, 17)
    assert_same(field.mgreduce.dot(masks), xr.dot(field.compute(), masks))


@pytest.mark.parametrize("dim", [None, ...])
def test_dots_of_small_integers_do_not_wrap(dim):
    frames = xr.DataArray(np.full((2, 3), 60_000, "u2"), dims=("frame", "x"))
    found = frames.mgreduce.dot(xr.DataArray(np.ones((1, 3), bool), dims=("mask", "x")), dim)
    assert (found.dtype, found.sum()) == (np.uint64, 360_000)


def test_a_stack_of_masks_reads_each_chunk_once():
    values, reads = np.random.default_rng(0).integers(0, 999, (8, 5, 4), "u2"), []
    lazy = da.from_array(values, (2, 5, 4)).map_blocks(
        lambda chunk: reads.append(1) or chunk, meta=values[:0, :0, :0]
    )
    frames = xr.DataArray(lazy, {"lat": range(5)}, ("frame", "lat", "lon"))
    masks = masks_for(frames, 16).astype("f4")
    expected = xr.dot(frames.copy(data=values), masks)
    assert_same(frames.mgreduce.dot(masks), expected)
    with mgreduce.accelerate(strict=True) as report:
        assert_same(xr.dot(frames, masks).compute(), expected)
    assert (len(reads), report.taken) == (2 * lazy.npartitions, {"einsum": 1})


@pytest.mark.parametrize("skipna", [None, False])
def test_norm(field, skipna):
    for data in field, xr.Dataset({"sst": field, "area": ("lat", [1, np.nan, 3, 4, 5]), "n": 2.5}):
        with computing_nothing():
            found = data.mgreduce.norm("time", skipna=skipna)
        assert_same(found, np.sqrt((data.compute() ** 2).sum("time", skipna=skipna)))


def test_norm_with_keywords(field):
    found = field.mgreduce.norm("lat", ord=3, where=field.lat > 0, keepdims=True)
    cubes = (abs(field.compute()) ** 3).where(field.lat > 0).sum("lat", keepdims=True)
    assert_same(found, cubes ** (1 / 3))
    assert list(xr.Dataset({"a": field, "b": field.astype(str)}).mgreduce.norm()) == ["a"]


def test_what_products_refuse(field):
    with pytest.raises(TypeError, match="must be a DataArray"):
        field.mgreduce.dot(field.data)
    with pytest.raises(TypeError, match="no keyword 'where'"):
        field.mgreduce.vdot(field, where=field > 0)
    with pytest.raises(ValueError, match="not found"):
        field.mgreduce.dot(field, "height")
    with pytest.raises(TypeError, match="have no norm"):
        field.zone.mgreduce.norm()
