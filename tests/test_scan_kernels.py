"""The GPU's scans and stencils in every kind of layout. Whole numbers make each result exact."""

from itertools import pairwise

import emulation
import numpy as np
import pytest
from backends import Backend, fetch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import mgreduce
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.submit import FIRST_INPUT, prepare
from mgreduce._backends import dispatch, piecewise
from mgreduce._backends.cuda import backend as cuda_backend
from mgreduce._core.request import Piece


def numbers(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def window_sums(values, window, axis, center):
    """From differences of running totals, which integers keep exact."""
    totals = np.insert(np.cumsum(values.astype("i8"), axis), 0, 0, axis)
    ends = np.arange(values.shape[axis]) + 1 + center * (window - 1) // 2
    low, high = (np.clip(at, 0, values.shape[axis]) for at in (ends - window, ends))
    counts = (high - low).reshape([-1 if a == axis else 1 for a in range(values.ndim)])
    return totals.take(high, axis) - totals.take(low, axis), counts


def assert_rolling_mean(backend, values, window, axis, center):
    found = mgreduce.rolling(backend.put(values), window, "mean", axis, center=center, min_count=1)
    sums, counts = window_sums(values, window, axis, center)
    assert backend.holds(found)
    assert_array_equal(fetch(found), (sums / counts).astype(found.dtype))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        pytest.param((37, 900), 0, id="columns"),
        pytest.param((150, 20), 0, id="columns in stretches"),
        pytest.param((25, 700), 1, id="rows"),
        pytest.param((5001,), 0, id="one line in stretches"),
    ],
)
def test_running_totals(kernels, shape, axis):
    values = numbers(shape)
    assert_array_equal(fetch(mgreduce.cumsum(kernels.put(values), axis)), values.cumsum(axis))


@pytest.mark.parametrize(
    ("shape", "axis", "window", "center"),
    [
        pytest.param((3, 40, 17), 1, 5, True, id="columns, several blocks a lane"),
        pytest.param((150, 20), 0, 70, True, id="columns, a table"),
        pytest.param((5, 700), 1, 30, False, id="rows"),
        pytest.param((70, 3), 0, 12, True, id="few columns, part of a warp"),
        pytest.param((2100,), 0, 900, True, id="a table from a table"),
    ],
)
def test_windows(kernels, shape, axis, window, center):
    assert_rolling_mean(kernels, numbers(shape), window, axis, center)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("window", [3, 11, 18, 25, 33, 47, 61])
def test_every_element_of_a_tile_at_a_lines_ends_counts(dtype, window):
    for length, axis in (19, 0), (70, 0), (70, 1):
        values = numbers((length, 40) if axis == 0 else (40, length), dtype) + 1
        assert_rolling_mean(Backend("gpu"), values, window, axis, center=True)


def test_views_keep_their_memory_order_and_indices_count_along_the_axis(kernels):
    values = numbers((4, 20, 45), ">i2").transpose(2, 0, 1)[::-1, :, ::2]
    found = mgreduce.rolling(kernels.put(values), 4, "argmax", 0)
    expected = sliding_window_view(values, 4, 0).argmax(-1) + np.arange(42)[:, None, None]
    assert_array_equal(fetch(found)[3:], expected)
    assert np.isnan(fetch(found)[:3]).all()
    assert np.argmin(found.strides) == 0


def test_a_large_expression_is_written_out_first(kernels):
    arrays = [numbers((9, 40), seed=seed) for seed in range(5)]
    total = sum(mgreduce.lazy(kernels.put(array)) for array in arrays)
    assert_array_equal(fetch(mgreduce.nancumsum(total, 0)), sum(arrays).cumsum(0))


def test_many_lines_take_one_launch_and_no_scratch(dry_gpu):
    for axis in range(3):
        mgreduce.cumsum(dry_gpu.empty((300, 400, 500), "f4"), axis)
        mgreduce.rolling(dry_gpu.empty((300, 400, 500), "f4"), 32, "nanmean", axis)
    assert len(dry_gpu.launches) == 6


@pytest.mark.parametrize("name", ["kurtosis", "nanargmax", "nanvar", "prod"])
def test_the_largest_states_fit_in_shared_memory(dry_gpu, name):
    for window in 2, 6, 12, 24, 48:
        mgreduce.rolling(dry_gpu.empty((10, 5000), "f8"), window, name)
    assert 0 < max(dry_gpu.shared_bytes_used) <= 48 << 10


@pytest.mark.parametrize(("dtype", "axis"), [("f4", None), ("f8", 0), ("i4", 2)])
def test_views_that_are_shifted_along_the_rows(kernels, as_if_large, monkeypatch, dtype, axis):
    monkeypatch.setattr(cuda_backend, "_SEAMS_APART_FROM", 0)
    monkeypatch.setattr(piecewise, "LEAST_PIECE_ELEMENTS", 0)
    values = numbers((3, 10, 300), dtype)

    def stencil(u):
        return np.roll(u, 1, 2) - 2 * np.roll(u, -1, 1) + u

    found = mgreduce.sum(stencil(mgreduce.lazy(kernels.put(values))) ** 2, axis)
    assert_array_equal(
        fetch(found), (stencil(values.astype("i8")) ** 2).sum(axis).astype(found.dtype)
    )


def test_the_splits_of_a_stencil_take_turns_in_each_chunk(kernels, as_if_large):
    values = numbers((7, 50, 101), "i8")
    on_device = kernels.put(values)
    views = [
        (on_device[low + 1 : high + 1], on_device[low:high]) for low, high in pairwise([0, 1, 4, 6])
    ]
    weighted = prepare(
        "sum", ("sum",), FIRST_INPUT, [views[0][0]], None, Options(), {"weights": views[0][1]}
    )
    pieces = [Piece(arrays, (0, 0, 0)) for arrays in views]
    [found] = dispatch.prepare(weighted[0], pieces, (), "auto").results()
    assert fetch(found) == (values[1:] * values[:-1]).sum()
    if kernels.name == "emulated":
        [launch] = emulation.GPUS[0].launches
        assert "ChunksInTurn" in launch.source and launch.grid[1] > 1


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_layouts_on_a_gpu(seed):
    random, gpu = np.random.default_rng(seed), Backend("gpu")
    shape = tuple(np.exp(random.dirichlet([1] * random.integers(1, 5)) * 14).astype(int))
    values = numbers(shape, random.choice(["f4", "f8", "u1", "i8"]), seed)
    values = values.transpose(random.permutation(len(shape)))[..., :: random.choice([1, 1, -1, 2])]
    for axis, length in enumerate(values.shape):
        found = mgreduce.cumsum(gpu.put(values), axis)
        assert_array_equal(fetch(found), values.astype("i8").cumsum(axis).astype(found.dtype))
        window = int(np.exp(random.random() * np.log(2 * length)))
        assert_rolling_mean(gpu, values, window, axis, bool(seed % 2))
