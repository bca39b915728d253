"""The kernels, under the host emulation and on a GPU where there is one.

Tests share dtypes and shapes where they can, because each new kernel takes a compile.
"""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import emulation
import numpy as np
import pytest
from backends import Backend, fetch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_sum, assert_whole_sum, masked_argmax
from samples import OnlyCudaInterface, OnlyDlpack, sample, whole_numbers
from tables import argmax_under_mask, float32_sum, pieces_of

import mgreduce
from mgreduce._backends import dispatch, moving
from mgreduce._backends.cuda import runtime
from mgreduce._core.request import Piece

pytestmark = pytest.mark.usefixtures("as_if_large")
MOST_BLOCK_PARTIALS = 1024
MATRIX = whole_numbers((8, 8))


class Queued(NamedTuple):
    kernel: object
    blocks: int


@pytest.fixture
def queued(kernels, monkeypatch):
    """Every launch since the test began, on either kind of GPU."""
    kind = runtime.Kernel if kernels.name == "gpu" else emulation.Kernel
    launch, seen = kind.launch, []

    def note(kernel, grid, *arguments):
        seen.append(Queued(kernel, prod(grid)))
        launch(kernel, grid, *arguments)

    monkeypatch.setattr(kind, "launch", note)
    return seen


def check(array, values, axis=None):
    assert_whole_sum(fetch(mgreduce.sum(array, axis)), values, axis)


class TestLayouts:
    @pytest.mark.parametrize(
        ("shape", "axis"),
        [
            pytest.param((40, 50, 52), None, id="everything"),
            pytest.param((21, 1200), 1, id="long rows"),
            pytest.param((1501, 3), 1, id="rows of 3"),
            pytest.param((701, 7), 1, id="rows of 7"),
            pytest.param((301, 36), 1, id="rows of 36"),
            pytest.param((37, 1100), 0, id="leading"),
            pytest.param((3, 4100), 0, id="short leading"),
            pytest.param((5, 43, 132), 1, id="middle"),
            pytest.param((30, 50, 3), 1, id="middle with few columns"),
            pytest.param((11, 13, 68), (0, 2), id="alternating"),
            pytest.param((5, 4, 7, 3, 12), (0, 2, 4), id="alternating twice"),
            pytest.param((5, 4, 7, 3, 12), (1, 3), id="alternating with a kept end"),
        ],
    )
    def test_layout(self, kernels, shape, axis):
        values = whole_numbers(shape)
        check(kernels.put(values), values, axis)

    @pytest.mark.parametrize(
        ("shape", "axis"),
        [((-1,), 0), ((2, -1), 1), ((-1, 3), 0), ((-1, 2, 32), (0, 2))],
        ids=["everything", "few rows", "few columns", "alternating"],
    )
    def test_few_outputs_are_split_over_many_blocks(self, kernels, queued, shape, axis):
        values = whole_numbers(192 * (100_003 if kernels.name == "gpu" else 1009)).reshape(shape)
        result = fetch(mgreduce.sum(kernels.put(values), axis))
        assert_whole_sum(result, values, axis)
        assert queued[0].blocks > result.size

    @pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
    def test_heads_and_tails_of_rows(self, kernels, dtype):
        # Live values surround each view, so that reading one too many shows.
        values = whole_numbers((2, 2101), dtype)
        array, width = kernels.put(values), 16 // values.itemsize
        for start in range(width):
            for stop in {2080 + start + 1, 2080 + start * 7 % width, 2080 + width - 1}:
                check(array[:, start:stop], values[:, start:stop], 1)

    @pytest.mark.parametrize("dtype", ["u1", "f4"])
    def test_heads_and_tails_of_columns(self, kernels, dtype):
        values = whole_numbers((9, 151), dtype)
        array = kernels.put(values)
        for start, stop in [(0, 151), (1, 150), (2, 148), (3, 151), (5, 140)]:
            check(array[:, start:stop], values[:, start:stop], 0)

    def test_odd_line_that_fills_its_allocation(self, kernels):
        for length in range(2065, 2080):
            values = whole_numbers(length, "u1", seed=length)
            check(moving.to_gpu(values), values)

    @pytest.mark.parametrize(
        ("shapes", "axis"),
        [
            ([(4400,), (4480,), (4560,)], None),
            ([(21, 1200), (22, 1216), (23, 1232)], 1),
            ([(1501, 3), (1502, 3), (1511, 3)], 1),
            ([(37, 1100), (38, 1116), (39, 1132)], 0),
            ([(11, 13, 68), (11, 14, 68), (11, 15, 68)], (0, 2)),
        ],
        ids=["everything", "long rows", "short rows", "leading", "alternating"],
    )
    def test_new_shape_compiles_nothing(self, kernels, queued, shapes, axis):
        known = None
        for shape in shapes:
            values = whole_numbers(shape)
            check(kernels.put(values), values, axis)
            known = known or {launch.kernel for launch in queued}
        assert {launch.kernel for launch in queued} == known

    def test_known_kernel_in_a_new_thread(self, kernels):
        # A new thread has no CUDA context, and with warm caches nothing else makes it one.
        first, second = whole_numbers((25, 1200)), whole_numbers((26, 1200))
        arrays = kernels.put(first), kernels.put(second)
        check(arrays[0], first, 1)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check, arrays[1], second, 1).result()


VOLUME = whole_numbers((11, 9, 40))
RAGGED = ((1, 0, 7, 3), (4, 5, 0), (12, 0, 20, 8))


def finished(request, *partials):
    [result] = dispatch.finalize(request, list(partials))
    return fetch(result)


class TestTable:
    @pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)], ids=str)
    def test_ragged_and_empty_chunks_in_one_launch(self, kernels, queued, axes):
        request, pieces = float32_sum(3, axes), pieces_of(RAGGED, kernels.put(VOLUME))
        [result] = dispatch.PreparedFold(
            request, pieces, request.kept(VOLUME.shape), "auto"
        ).results()
        assert_whole_sum(fetch(result), VOLUME, axes)
        assert len(queued) <= 2  # a second one may merge splits

    @pytest.mark.parametrize("axes", [(0,), (2,), (0, 1, 2)], ids=str)
    def test_partials_merge_on_either_back_end(self, kernels, axes):
        request, pieces = float32_sum(3, axes), pieces_of(RAGGED, kernels.put(VOLUME))
        shape = request.kept(VOLUME.shape)
        first, second, third = (
            dispatch.PreparedFold(request, pieces[i::3], shape, device).partial()
            for i, device in enumerate(["auto", "cpu", "auto"])
        )
        merged = dispatch.merge(request, [first, second])
        assert_whole_sum(finished(request, merged, third), VOLUME, axes)
        assert_whole_sum(finished(request, *map(fetch, [first, second, third])), VOLUME, axes)

    @pytest.mark.parametrize("rows", [7, 6000], ids=["shallow", "deep"])
    def test_places_without_chunks_keep_the_identity(self, kernels, rows):
        values = whole_numbers((rows, 32))
        pieces = pieces_of(((3, rows - 3), (4, 8, 12, 8)), kernels.put(values))
        request = float32_sum(2, (0,))
        partial = dispatch.PreparedFold(
            request, [p for p in pieces if p.origin[1] in (4, 24)], (32,), "auto"
        ).partial()
        values[:, :4] = values[:, 12:24] = 0
        assert_whole_sum(finished(request, partial), values, 0)

    def test_place_whose_chunks_are_all_empty_is_zero(self, kernels):
        array = kernels.put(MATRIX)
        pieces = [Piece((array[:0, :4],), (0, 0)), Piece((array[:, 4:],), (0, 4))]
        [result] = dispatch.PreparedFold(float32_sum(2, (0,)), pieces, (8,), "auto").results()
        assert fetch(result).tolist() == [0] * 4 + MATRIX[:, 4:].sum(0, int).tolist()

    @pytest.mark.parametrize("axis", [0, 1])
    def test_chunks_that_lie_differently_in_memory(self, kernels, axis):
        parts = [MATRIX, MATRIX.T, MATRIX[::-1, ::-1], np.broadcast_to(MATRIX[3], (8, 8))]
        pieces = [Piece((kernels.put(part),), (8 * i, 0)) for i, part in enumerate(parts)]
        request = float32_sum(2, (axis,))
        [result] = dispatch.PreparedFold(request, pieces, request.kept((32, 8)), "auto").results()
        assert_whole_sum(fetch(result), np.concatenate(parts), axis)

    def test_chunks_of_different_dtypes(self, kernels):
        parts = [MATRIX, MATRIX.astype("i2"), MATRIX]
        pieces = [Piece((kernels.put(part),), (8 * i, 0)) for i, part in enumerate(parts)]
        [result] = dispatch.PreparedFold(float32_sum(2, (0,)), pieces, (8,), "auto").results()
        assert_whole_sum(fetch(result), np.concatenate(parts), 0)

    def test_splits_that_cross_chunks(self, kernels, queued):
        rows = (2_000_001 if kernels.name == "gpu" else 9001, 0, 13, 4000, 1, 2985)
        values = whole_numbers((sum(rows), 8))
        pieces = pieces_of((rows, (4, 4)), kernels.put(values))
        [result] = dispatch.PreparedFold(float32_sum(2, (0,)), pieces, (8,), "auto").results()
        assert_whole_sum(fetch(result), values, 0)
        assert queued[0].blocks > 2

    def test_full_reduction_is_one_launch(self, kernels, queued):
        unit = 40_000 if kernels.name == "gpu" else 100
        sizes = tuple(unit * (i % 17) for i in range(150))
        values = whole_numbers(sum(sizes))
        [result] = dispatch.PreparedFold(
            float32_sum(1, (0,)), pieces_of((sizes,), kernels.put(values)), (), "auto"
        ).results()
        assert_whole_sum(fetch(result), values)
        [launch] = queued
        assert 1 < launch.blocks <= MOST_BLOCK_PARTIALS

    def test_block_partials_are_bounded_on_any_gpu(self, dry_gpu):
        dry_gpu.processors = 5000
        chunk = dry_gpu.empty(2**24, "f4")
        pieces = [Piece((chunk,), (i * chunk.size,)) for i in range(500)]
        dispatch.PreparedFold(float32_sum(1, (0,)), pieces, (), "auto").partial()
        [launch] = dry_gpu.launches
        assert 1 < prod(launch.grid) <= MOST_BLOCK_PARTIALS


def check_argmax(backend, values, mask, axes, chunks):
    request = argmax_under_mask(values.shape, axes, values.dtype)
    pieces = pieces_of(chunks, backend.put(values), backend.put(mask))
    shape, expected = request.kept(values.shape), masked_argmax(values, mask, axes)
    [result] = dispatch.PreparedFold(request, pieces, shape, "auto").results()
    assert fetch(result).ravel().tolist() == expected
    return request, pieces, expected


class TestArgmaxUnderAMask:
    """A statistic with an index and a second operand needs no kernel of its own."""

    @staticmethod
    def data():
        """Many ties, some NaN, and slices that are wholly masked or hold only the worst value."""
        random = np.random.default_rng(0)
        values = random.choice(np.float32([-2, -0.0, 0, 1]), VOLUME.shape, p=[0.5, 0.2, 0.2, 0.1])
        values[random.random(values.shape) < 0.002] = np.nan
        values[:, 1] = -np.inf
        mask = random.random(values.shape) < 0.6
        mask[:, 2] = False
        return values, mask

    @pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)], ids=str)
    def test_ragged_chunks(self, backend, axes):
        check_argmax(backend, *self.data(), axes, RAGGED)

    def test_through_partials(self, backend):
        request, pieces, expected = check_argmax(backend, *self.data(), (0,), RAGGED)
        halves = [
            dispatch.PreparedFold(request, pieces[i::2], (9, 40), "auto").partial()
            for i in range(2)
        ]
        assert finished(request, *halves).ravel().tolist() == expected

    def test_first_in_c_order_whatever_the_memory_order(self, backend):
        values, mask = self.data()
        check_argmax(backend, np.asfortranarray(values)[::-1], mask, (0, 2), RAGGED)

    def test_mask_that_broadcasts(self, backend):
        values, mask = self.data()
        check_argmax(backend, values, mask[:, :, :1], (0,), RAGGED)

    @settings(max_examples=100)
    @given(st.data(), st.sampled_from(["?", "i1", "u2", "i8", "u8", "f2", "f4", "f8"]))
    def test_any_table_on_the_cpu(self, data, dtype):
        sizes = st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(any)
        chunks = data.draw(st.lists(sizes, min_size=1, max_size=3))
        shape = tuple(map(sum, chunks))
        axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
        seed, order = data.draw(st.integers(0, 99)), data.draw(st.sampled_from("CF"))
        values = np.random.default_rng(seed).choice(sample(4, dtype, seed), shape).copy(order)
        check_argmax(Backend("cpu"), values, sample(shape, bool, seed + 1), axes, chunks)


class TestSecondGpu:
    @pytest.fixture
    def second(self, emulated):
        return emulation.GPUS[1]

    @pytest.mark.parametrize("device", ["auto", "gpu", "cpu"])
    @pytest.mark.parametrize("axis", [None, 0])
    def test_result_stays_beside_its_input(self, second, launches, axis, device):
        result = mgreduce.sum(moving.to_gpu(MATRIX, second), axis, device=device)
        assert_whole_sum(fetch(result), MATRIX, axis)
        assert (result.number, launches) == (1, [])
        assert emulation.current_gpu().number == 0

    def test_splits_merge_where_they_were_made(self, second, launches):
        values = whole_numbers((2, 96 * 1009))
        check(moving.to_gpu(values, second), values, 1)
        assert second.launches and not launches

    @pytest.mark.parametrize("axis", [None, 0])
    def test_dask_chunks_are_reduced_where_they_lie(self, emulated, second, launches, axis):
        with second.current():
            array = emulated.chunked(MATRIX, (4, 8))
        check(array, MATRIX, axis)
        assert second.launches and not launches

    def test_host_data_goes_to_the_current_gpu(self, second, launches):
        with second.current():
            assert_whole_sum(mgreduce.sum(MATRIX, 0, device="gpu"), MATRIX, 0)
        assert second.launches and not launches

    @pytest.mark.parametrize("axes", [(0,), (0, 1)], ids=str)
    def test_table_across_both(self, second, launches, axes):
        halves = moving.to_gpu(MATRIX[:4]), moving.to_gpu(MATRIX[4:], second)
        pieces = [Piece((half,), (4 * i, 0)) for i, half in enumerate(halves)]
        request = float32_sum(2, axes)
        [result] = dispatch.PreparedFold(request, pieces, request.kept((8, 8)), "auto").results()
        assert_whole_sum(fetch(result), MATRIX, axes)
        assert second.launches and launches

    def test_out_on_the_other_gpu(self, second):
        out = moving.to_gpu(np.zeros(8, "f4"), second)
        mgreduce.sum(moving.to_gpu(MATRIX), 0, out=out)
        assert_whole_sum(fetch(out), MATRIX, 0)


SPIN = """
extern "C" __global__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""


@pytest.mark.gpu
class TestOnARealGpu:
    @pytest.fixture
    def cupy(self):
        import cupy

        yield cupy
        cupy.get_default_memory_pool().free_all_blocks()

    def test_more_than_2_to_the_32_elements(self, cupy):
        # Each element is its row's number plus its column's, so the sums have a closed form.
        rows, columns = whole_numbers(66_001, "u1"), whole_numbers(65_539, "u1", seed=1)
        assert rows.size * columns.size > 2**32
        cupy.get_default_memory_pool().free_all_blocks()
        if cupy.cuda.Device().mem_info[0] < 5 << 30:
            pytest.skip("needs 5 GiB of free GPU memory")
        array = cupy.asarray(rows)[:, None] + cupy.asarray(columns)
        rows, columns = rows.astype(np.uint64), columns.astype(np.uint64)
        row_sums = rows * columns.size + columns.sum()
        column_sums = columns * rows.size + rows.sum()
        for axis, expected in [(None, row_sums.sum()), (0, column_sums), (1, row_sums)]:
            np.testing.assert_array_equal(fetch(mgreduce.sum(array, axis)), expected, strict=True)

    @pytest.mark.parametrize(
        "view",
        [
            pytest.param(lambda a: a, id="dense"),
            pytest.param(lambda a: a.transpose(2, 0, 1), id="transposed"),
            pytest.param(lambda a: a[::-1, :, ::-1], id="reversed"),
            pytest.param(lambda a: a[1:, ::2, 3:-2], id="sliced"),
        ],
    )
    def test_input_is_not_copied(self, cupy, view):
        values = whole_numbers((256, 320, 384))
        array, values = view(cupy.asarray(values)), view(values)
        for axis in (None, 0, 1, 2, (0, 2)):
            # A pool keeps all that it ever took, so its size bounds the peak.
            pool = cupy.cuda.MemoryPool()
            with cupy.cuda.using_allocator(pool.malloc):
                result = mgreduce.sum(array, axis)
            rounding = 4096
            assert 0 <= pool.total_bytes() - result.nbytes <= array.nbytes // 100 + rounding, axis
            assert_whole_sum(fetch(result), values, axis)

    @pytest.mark.parametrize("axis", [None, 0, 1])
    def test_work_queues_on_the_current_stream_without_waiting(self, cupy, axis):
        spin = cupy.RawKernel(SPIN, "spin")
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            array = cupy.empty((512, 2048), "f4")
            # The first round compiles and allocates, either of which may synchronise.
            for value, cycles in [(2, 1), (3, 10**9)]:
                spin((1,), (1,), (np.int64(cycles),))
                array.fill(value)
                result = mgreduce.sum(array, axis)
                waited = stream.done
                stream.synchronize()
                assert_whole_sum(fetch(result), np.full(array.shape, value, "f4"), axis)
                del result
        assert not waited

    @pytest.mark.parametrize("foreign", [OnlyDlpack, OnlyCudaInterface])
    def test_array_of_another_library(self, cupy, foreign):
        values = sample((8, 12))
        result = mgreduce.sum(foreign(cupy.asarray(values).T), 1)
        assert type(result) is cupy.ndarray
        assert_sum(fetch(result), values.T, 1)


def test_a_fold_of_only_empty_chunks_is_the_identity(kernels):
    request, empty = float32_sum(2, (0,)), kernels.put(np.ones((2, 0), "f4"))
    partial = dispatch.PreparedFold(request, [Piece((empty,), (0, 1))], (1,), "auto").partial()
    assert fetch(partial).tolist() == [[0]]
