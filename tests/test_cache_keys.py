"""Calls that differ only in what a name or `==` doesn't show must not share a plan or a result."""

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import VOLUME, connected, directly, scattered
from distributed.protocol import deserialize, serialize
from numpy.testing import assert_array_equal

import mgreduce as mg

VIEWS = {
    "planes": [np.s_[k] for k in range(4)],
    "columns": [np.s_[:, k] for k in range(4)],
    "heads": [np.s_[:k] for k in (1, 2, 5)],
    "steps": [np.s_[:4], np.s_[::2], np.s_[::-2]],
}


@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


@pytest.fixture(scope="module")
def x(client):
    return scattered(client, [0] * 32 + [1] * 32)


def named(array, function=np.abs):
    return array.map_blocks(function, name="frame")


def one_by_one(results):
    with directly():
        return [result.compute() for result in results]


def while_the_others_are_held(results):
    held = [result.persist() for result in results]
    return [each.compute() for each in held]


def together(results):
    return mg.compute(*results)


ROUTES = [one_by_one, while_the_others_are_held, together, lambda results: dask.compute(*results)]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_views_under_one_name(x, views, route):
    found = route([mg.sum(named(x[view]) + 1, 0) for view in views])
    for view, values in zip(views, found, strict=True):
        assert_array_equal(values, (abs(VOLUME[view]) + 1).sum(0), strict=True)


@pytest.mark.parametrize("route", ROUTES)
def test_functions_under_one_name(x, route):
    functions = np.abs, np.negative, np.square
    found = route([mg.max(named(x, function)) for function in functions])
    assert list(found) == [function(VOLUME).max() for function in functions]


def test_a_step_that_dask_computes_under_one_name(x):
    for k in range(4):
        held = mg.sum(named(x[k], np.sort), 0).persist()
        rows = np.sort(VOLUME[k].reshape(12, 4, 4)).reshape(12, 16)
        assert_array_equal(held.compute(), rows.sum(0))


def test_operands_of_one_call_under_one_name(x):
    found = mg.mean(named(x[0]), weights=named(x[1])).compute()
    assert found == pytest.approx(np.average(abs(VOLUME[0]), weights=abs(VOLUME[1])))


def test_masks_under_one_name_in_one_round_trip(x):
    masks = VOLUME > 0, VOLUME < 0
    results = [mg.sum(x, where=da.from_array(mask, x.chunks, name="mask")) for mask in masks]
    assert mg.compute(*results) == tuple(VOLUME[mask].sum() for mask in masks)


@pytest.mark.parametrize("route", ROUTES)
def test_futures_under_one_name(client, route):
    futures = client.scatter([np.full(3, 1.0), np.full(3, 2.0)], hash=False)
    arrays = [da.Array({("x", 0): future}, "x", ((3,),), float) for future in futures]
    assert list(route([mg.sum(array) for array in arrays])) == [3, 6]


def test_the_same_call_keeps_its_name(x):
    frame = named(x[0])
    assert mg.sum(frame).name == mg.sum(frame).name
    assert mg.sum(x[0] + 1).name == mg.sum(x[0] + 1).name


def test_numbers_that_compare_equal(client):
    host = np.array([True, False, True])
    flags = scattered(client, [0], host, 3)
    for number in 1, 1.0, True, 0.0, -0.0, 0:
        found, right = mg.max(flags * number, ()).compute(), host * number
        assert (found.dtype, found.tobytes()) == (right.dtype, right.tobytes())


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "f4"])
@pytest.mark.parametrize("fill", [None, 7])
def test_a_masked_array_travels_with_its_fill_value(dtype, fill):
    masked = np.ma.masked_array(np.arange(3, dtype=dtype), [0, 1, 0], fill_value=fill)
    arrived = deserialize(*serialize(masked))
    assert_array_equal(arrived.filled(), masked.filled(), strict=True)
    if fill or masked.itemsize > 2:
        assert arrived.fill_value.dtype == dtype
