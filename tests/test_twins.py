"""The twins' quick ways, which only certain sizes or layouts reach."""

import math

import numpy as np
import pytest

import mgreduce
from mgreduce._api import submit
from mgreduce._api.table import STATISTICS
from mgreduce._backends import cpu, dispatch
from mgreduce._core.twins import IndexGrid

SIGNALLING_NAN = np.uint32(0x7F800001).view(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")
each_layout = pytest.mark.parametrize(
    ("order", "axis"), [("C", 0), ("C", 1), ("C", None), ("F", None)]
)


@pytest.fixture(autouse=True)
def twins_only(monkeypatch):
    monkeypatch.setenv("MGREDUCE_COMPILE", "never")


def slices_of(array, axis):
    return [array.ravel().tolist()] if axis is None else np.moveaxis(array, axis, -1).tolist()


def awkward(largest, order):
    """Zeros of both signs are the extremes of most slices, and NaN is rare, common or all."""
    random = np.random.default_rng(0)
    worse = -1.0 if largest else 1.0
    odds = [0.002, 0.004, 0.992, 0.002]
    array = random.choice([0.0, -0.0, worse, np.nan], (300, 270), p=odds).astype(np.float32)
    array[5], array[:, 7] = np.nan, np.nan
    array[9:, 11], array[11, 9:] = np.nan, np.nan
    return np.asarray(array, order=order)


@each_layout
@pytest.mark.parametrize("end", ["min", "max"])
@pytest.mark.parametrize("masked", [False, True])
def test_extremes_without_nan_keep_the_sign_of_zero_and_the_first_tie(order, axis, end, masked):
    array, pick = awkward(end == "max", order), {"min": min, "max": max}[end]
    where = np.random.default_rng(1).random(array.shape) < 0.5 if masked else True
    extremes, positions = [], []
    for values in slices_of(np.where(where, array, np.nan), axis):
        numbers = [value for value in values if value == value]
        extremes.append(pick(numbers, key=lambda x: (x, math.copysign(1, x)), default=np.nan))
        positions.append(values.index(extremes[-1]) if numbers else -1)
    given = np.ma.masked_array(array, ~where) if masked else array
    found = np.ma.filled(getattr(mgreduce, f"nan{end}")(given, axis), np.nan)
    assert np.ravel(found).tobytes() == np.float32(extremes).tobytes()
    found = getattr(mgreduce, f"nanarg{end}")(array, axis, where=where, fill_value=-1)
    assert np.ravel(found).tolist() == positions


@each_layout
@pytest.mark.parametrize("name", ["argmin", "argmax"])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool"])
def test_positions_are_numpys(order, axis, name, dtype):
    array = awkward(name == "argmax", order)
    if dtype == "float32":
        array[5], array[:, 7] = 0.5, 0.5
    else:
        array = (array == 0 if name == "argmax" else array != 0).astype(dtype)
    assert np.array_equal(getattr(mgreduce, name)(array, axis), getattr(np, name)(array, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_signalling_nan_hides_no_other_value(axis):
    array = np.ones((100, 100), np.float32)
    array[0], array[:, 0] = 2, 2
    np.fill_diagonal(array[1:, 1:], SIGNALLING_NAN)
    assert (mgreduce.nanmax(array, axis) == 2).all()
    assert (mgreduce.nanargmax(array, axis) == 0).all()


@pytest.mark.parametrize("value", [np.uint16(65535), np.int16(-32768), np.uint8(255), np.True_])
@pytest.mark.parametrize("shape", [(255, 300), (256, 300), (65536, 2), (200_001, 1)])
def test_narrow_sums_and_counts_do_not_wrap(value, shape):
    array = np.full(shape, value)
    assert (mgreduce.sum(array, 0) == int(value) * shape[0]).all()
    assert (mgreduce.mean(array, 0) == value).all()
    assert (mgreduce.count_nonzero(array, 0) == shape[0]).all()


@pytest.mark.parametrize(
    ("extents", "strides"),
    [((), ()), ((5,), (3,)), ((2, 3, 4), (40, 10, 1)), ((3, 2), (1, 3)), ((3, 1, 2), (5, 0, 1))],
)
def test_a_grid_of_indices_is_its_listing(extents, strides):
    grid = IndexGrid(7, extents, strides)
    listed = [7 + sum(map(math.prod, zip(at, strides, strict=True))) for at in np.ndindex(extents)]
    assert np.asarray(grid).tolist() == grid[np.arange(len(listed))].tolist() == listed
    assert grid.rises == (listed == sorted(listed))


SMALL = np.arange(2 * 40 * 3, dtype=np.float32).reshape(2, 40, 3) % 7 / 3
VIEWS = [SMALL, np.asfortranarray(SMALL), SMALL.transpose(1, 2, 0), SMALL[:, ::-2].astype(">f8")]


@pytest.mark.parametrize("name", STATISTICS)
def test_one_slab_gives_the_bits_types_and_order_of_the_general_path(name, monkeypatch):
    def results():
        return [
            getattr(mgreduce, name)(array, axis, keepdims=keepdims)
            for array in VIEWS
            for axis, keepdims in [(None, False), (0, False), (1, True), ((2, 0), False)]
        ]

    with monkeypatch.context() as patch:
        patch.delattr(cpu, "reduce")
        quick = results()
    monkeypatch.setattr(dispatch, "one_slab", lambda *_: None)
    monkeypatch.setattr(submit, "_plain_request", lambda *_: None)
    for found, model in zip(quick, results(), strict=True):
        assert (type(found), found.dtype, found.shape) == (type(model), model.dtype, model.shape)
        assert (found.strides, found.tobytes()) == (model.strides, model.tobytes())


def test_a_small_call_warns_every_time_and_owns_its_result():
    array = np.full((1, 3), np.nan)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="Mean of empty slice") as caught:
            mgreduce.nanmean(array, 0)
        assert caught[0].filename == __file__
    row = np.ones((1, 3))
    first, second = mgreduce.max(row, 0), mgreduce.max(row + 1, 0)
    assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)
    assert not np.shares_memory(first, row)
