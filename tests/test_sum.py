"""What a caller of `sum` sees, on every back end.

Tests share dtypes and shapes where they can, because each new kernel takes a compile.
"""

import os
import subprocess
import sys
import tracemalloc
from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest
from backends import chunks_of, fetch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from oracle import FLOAT64_BOUND, assert_sum
from samples import DTYPES, OnlyDlpack, record_field, sample, shifted

import mgreduce
from mgreduce._core.errors import GpuUnavailableError

CUBE = sample((4, 4, 8))
HALVES = (2, 4, 8)
MATRIX = sample((8, 8))
inf, nan = np.inf, np.nan


@pytest.fixture(params=["eager", "dask"])
def place(request, backend):
    """Puts an array on the back end, whole or in chunks."""
    if request.param == "dask":
        return backend.chunked
    return lambda values, chunks: backend.put(values)


def check(array, values, axis=None, dtype=None, *, keepdims=False, **options):
    result = mgreduce.sum(array, axis, dtype, keepdims=keepdims, **options)
    found = fetch(result)
    assert_sum(found, values, axis, dtype, keepdims)
    assert result.dtype == found.dtype
    assert all(n == m or np.isnan(n) for n, m in zip(result.shape, found.shape, strict=True))
    return result


def lazy_chunk(chunk, shape, dtype):
    meta = np.empty((0,) * len(shape), dtype)
    return da.from_delayed(dask.delayed(lambda: chunk)(), shape, meta=meta)


def never_computed(shape=(4, 4), dtype="f4"):
    def fail():
        raise AssertionError("a chunk was computed")

    meta = np.empty((0,) * len(shape), dtype)
    return da.from_delayed(dask.delayed(fail)(), shape, meta=meta)


class TestArguments:
    @pytest.mark.parametrize("keepdims", [False, True])
    @pytest.mark.parametrize(
        "axis", [None, 0, 1, -1, (), (1,), (2, 0), (-2, 0), (0, 1, 2), np.int8(1)], ids=repr
    )
    def test_axis(self, place, axis, keepdims):
        check(place(CUBE, HALVES), CUBE, axis, keepdims=keepdims)

    @pytest.mark.parametrize(
        ("source", "dtype"),
        [
            ("f4", "f8"),
            ("f4", "c8"),
            ("f8", "f2"),
            ("f2", "f4"),
            ("i8", float),
            ("i2", "u1"),
            ("u1", "i1"),
            ("?", "f4"),
            ("c8", "c16"),
        ],
    )
    def test_dtype(self, backend, source, dtype):
        values = sample(40, source)
        check(backend.put(values), values, None, dtype)

    def test_integer_dtype_truncates_each_value(self, place):
        values = np.float32([0.75, 0.75, -1.5, 300.5, 100, -200.25, 90, 0.5])
        check(place(values, 4), values, None, "i1")

    @pytest.mark.parametrize("values", [[1, -1], [0, 0], [0, 0.5], [0, nan]])
    def test_bool_dtype_asks_whether_any_value_is_true(self, place, values):
        values = np.float32(values * 4)
        check(place(values, 4), values, None, bool)

    def test_real_dtype_warns_that_it_drops_the_imaginary_part(self, place):
        values = sample(8, "c8")
        with pytest.warns(np.exceptions.ComplexWarning) as caught:
            check(place(values, 4), values, None, "f4")
        assert [warning.filename for warning in caught] == [__file__]

    @pytest.mark.parametrize("split_every", [2, 3, 100, np.int64(4), {0: 2}, {-2: 3, 1: 2}, {}])
    def test_split_every(self, backend, split_every):
        values = sample((44, 8))
        for axis in (None, 0):
            check(backend.chunked(values, (4, 8)), values, axis, split_every=split_every)

    def test_split_every_bounds_the_partials_that_a_task_takes(self):
        values = da.ones(300, chunks=1)
        graph = dict(mgreduce.sum(values, split_every=3).__dask_graph__())
        own = graph.keys() - values.__dask_graph__().keys()
        assert max(len(dask.core.get_dependencies(graph, key) & own) for key in own) <= 3

    def test_only_three_arguments_are_positional(self):
        with pytest.raises(TypeError):
            mgreduce.sum(CUBE, 0, "f4", True)


class TestOut:
    @pytest.mark.parametrize("on_host", [False, True])
    def test_is_filled_and_returned(self, backend, on_host):
        out = np.zeros((4, 8), "f4") if on_host else backend.put(np.zeros((4, 8), "f4"))
        assert mgreduce.sum(backend.put(CUBE), 0, out=out) is out
        assert_sum(fetch(out), CUBE, 0)

    def test_view_leaves_its_surroundings_alone(self, backend):
        whole = backend.put(np.full((8, 2), 7, "f4"))
        mgreduce.sum(backend.put(MATRIX), 0, out=(whole[:, 1],))
        assert_sum(fetch(whole)[:, 1], MATRIX, 0)
        assert (fetch(whole)[:, 0] == 7).all()

    def test_may_overlap_the_input(self, backend):
        array = backend.put(MATRIX.copy())
        assert_sum(fetch(mgreduce.sum(array, 1, out=array[0])), MATRIX, 1)

    def test_wider_dtype_gets_the_wider_sum(self, backend):
        out = backend.put(np.zeros((), "f8"))
        assert_sum(fetch(mgreduce.sum(backend.put(MATRIX), out=out)), MATRIX, None, "f8")

    @pytest.mark.parametrize("dtype", [None, "i8", "f8"])
    @pytest.mark.parametrize(
        ("values", "out_dtype"),
        [([0.75] * 4, "i8"), ([100, 100, 100], "i1"), ([1, -1], "?"), ([True, True], "f4")],
    )
    def test_casts_as_numpy_does(self, values, out_dtype, dtype):
        expected = np.sum(values, None, dtype, out=np.zeros((), out_dtype))
        assert mgreduce.sum(values, None, dtype, out=np.zeros((), out_dtype)) == expected

    def test_dask_array_becomes_the_lazy_result(self, backend):
        out = da.zeros((1, 4, 8), dtype="f4", chunks=1)
        assert mgreduce.sum(backend.chunked(CUBE, HALVES), 0, keepdims=True, out=out) is out
        assert_sum(fetch(out), CUBE, 0, keepdims=True)

    @pytest.mark.parametrize(
        ("array", "out", "error", "cause"),
        [
            (MATRIX, np.zeros((1, 8)), ValueError, "shape"),
            (MATRIX, [0] * 8, TypeError, "NumPy or CuPy"),
            (MATRIX, da.zeros(8), TypeError, "NumPy or CuPy"),
            (MATRIX, np.broadcast_to(0.0, 8), ValueError, "read-only"),
            (never_computed(), da.zeros(5), ValueError, "shape"),
            (never_computed(), np.zeros(4), TypeError, "Dask array"),
        ],
    )
    def test_unfit(self, array, out, error, cause):
        with pytest.raises(error, match=cause):
            mgreduce.sum(array, 0, out=out)


class TestDevices:
    @pytest.mark.parametrize("keepdims", [False, True])
    @pytest.mark.parametrize("axis", [None, 0])
    @pytest.mark.parametrize("device", ["auto", "cpu", "gpu"])
    @pytest.mark.parametrize("on_host", [False, True], ids=["device data", "host data"])
    def test_result_has_the_type_of_the_input(self, kernels, on_host, device, axis, keepdims):
        eager = MATRIX if on_host else kernels.put(MATRIX)
        result = check(eager, MATRIX, axis, keepdims=keepdims, device=device)
        assert kernels.holds(result) != on_host
        for chunks in (-1, (4, 8)):
            lazy = da.from_array(MATRIX, chunks) if on_host else kernels.chunked(MATRIX, chunks)
            result = check(lazy, MATRIX, axis, keepdims=keepdims, device=device)
            assert {kernels.holds(part) for part in [result._meta, *chunks_of(result)]} == {
                not on_host
            }

    @pytest.mark.parametrize("lazy", [False, True])
    @pytest.mark.parametrize(
        ("on_host", "device", "uses_gpu"),
        [(True, "auto", False), (True, "gpu", True), (False, "auto", True), (False, "cpu", False)],
    )
    def test_where_the_work_runs(self, emulated, launches, on_host, device, uses_gpu, lazy):
        if lazy:
            array = da.from_array(MATRIX, (4, 8)) if on_host else emulated.chunked(MATRIX, (4, 8))
        else:
            array = MATRIX if on_host else emulated.put(MATRIX)
        check(array, MATRIX, 0, device=device)
        assert bool(launches) == uses_gpu

    @pytest.mark.parametrize("axis", [None, 0])
    def test_host_and_device_chunks_in_one_array(self, kernels, axis):
        parts = [lazy_chunk(part, (4, 8), "f4") for part in (MATRIX[:4], kernels.put(MATRIX[4:]))]
        result = check(da.concatenate(parts), MATRIX, axis)
        assert not any(map(kernels.holds, chunks_of(result)))

    def test_host_views_reach_the_gpu(self, kernels):
        for values in (MATRIX.astype(">f4"), MATRIX[::-1], MATRIX.T, record_field(MATRIX)):
            check(values, values, 0, device="gpu")

    def test_full_reduction_of_numpy_is_a_scalar(self):
        assert type(mgreduce.sum(CUBE)) is np.float32
        assert type(mgreduce.sum(da.from_array(CUBE, 2)).compute()) is np.float32

    def test_gpu_failure_is_not_hidden(self, emulated, monkeypatch):
        def fail(*arguments):
            raise RuntimeError("launch failed")

        monkeypatch.setattr("emulation.Kernel.launch", fail)
        with pytest.raises(RuntimeError, match="launch failed"):
            mgreduce.sum(emulated.put(MATRIX))

    @pytest.mark.parametrize("array", [MATRIX, never_computed()], ids=["eager", "dask"])
    def test_gpu_without_cupy(self, monkeypatch, array):
        monkeypatch.setitem(sys.modules, "cupy", None)
        with pytest.raises(GpuUnavailableError, match=r"CuPy.*pip install.*cuda1[23]"):
            mgreduce.sum(array, device="gpu")

    def test_gpu_without_a_driver_or_device(self):
        pytest.importorskip("cupy")
        script = (
            "import dask.array, mgreduce, numpy, pytest\n"
            "for array in numpy.ones(3), dask.array.ones(3):\n"
            "    with pytest.raises(RuntimeError, match='driver or device.*nvidia-smi'):\n"
            "        mgreduce.sum(array, device='gpu')\n"
        )
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([sys.executable, "-c", script], env=hidden, check=True)


class TestInputs:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_every_dtype(self, backend, dtype):
        values = sample((6, 32), dtype)
        check(backend.put(values), values, 0)
        check(backend.chunked(values, (3, 32)), values)

    @pytest.mark.parametrize("dtype", [">i2", ">u8", ">f2", ">c8"])
    def test_byte_order(self, backend, dtype):
        values = sample((6, 32), dtype)
        check(backend.put(values), values, 1)

    @pytest.mark.parametrize(
        "values",
        [shifted(MATRIX, 2), shifted(sample((8, 8), "c16"), 8), record_field(sample((8, 8), "f8"))],
        ids=["off by two bytes", "complex off by half", "record field"],
    )
    def test_unaligned(self, backend, values):
        check(backend.put(values), values, 0)

    def test_any_nonzero_byte_is_true(self, backend):
        flags = np.uint8([0, 1, 2, 255] * 24)
        assert fetch(mgreduce.sum(backend.put(flags.view(bool)))) == 72

    @pytest.mark.parametrize("axis", [None, 0, 1])
    @pytest.mark.parametrize(
        "values",
        [
            MATRIX.T,
            MATRIX[::-1, ::-1],
            MATRIX[1::2, ::3],
            np.broadcast_to(MATRIX[0], (8, 8)),
            np.broadcast_to(MATRIX[:, :1], (8, 8)),
            np.broadcast_to(MATRIX[0, 0], (8, 8)),
            np.lib.stride_tricks.sliding_window_view(MATRIX.ravel()[:15], 8),
        ],
        ids=["transposed", "reversed", "sliced", "one row", "one column", "one value", "windows"],
    )
    def test_views(self, backend, values, axis):
        array = backend.put(values)
        check(array, values, axis)
        np.testing.assert_array_equal(fetch(array), values)

    def test_twelve_alternating_axes(self, backend):
        values = sample((2,) * 12)
        check(backend.put(values), values, tuple(range(0, 12, 2)))

    def test_as_many_dimensions_as_numpy_allows(self, backend):
        values = MATRIX.reshape(8, *[1] * 62, 8)
        check(backend.put(values), values, tuple(range(40)))

    @pytest.mark.parametrize("axis", [None, (), 0, -1])
    def test_no_dimensions(self, place, axis):
        values = np.array(2.5, "f4")
        check(place(values, ()), values, axis, keepdims=True)

    @pytest.mark.parametrize("axis", [None, 0, 1, ()])
    @pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
    def test_empty(self, place, shape, axis):
        values = np.zeros(shape, "f4")
        check(place(values, 4), values, axis)

    @pytest.mark.parametrize(
        "values", [3, 2.5, True, [], [[1, 2], [3, 4]], np.float32(2), range(5)]
    )
    def test_python_values(self, values):
        check(values, values)

    def test_memory_map(self, tmp_path):
        np.save(tmp_path / "cube.npy", CUBE)
        assert type(check(np.load(tmp_path / "cube.npy", mmap_mode="r"), CUBE, 1)) is np.ndarray

    def test_dlpack_on_the_host(self):
        assert type(check(OnlyDlpack(CUBE.T), CUBE.T, 1)) is np.ndarray


class TestDask:
    @pytest.mark.parametrize("axis", [None, 0, 1, ()])
    @pytest.mark.parametrize(
        "chunks", [((1, 4, 3), (5, 3)), ((0, 4, 0, 4), (8, 0))], ids=["ragged", "empty"]
    )
    def test_chunks(self, backend, chunks, axis):
        check(backend.chunked(MATRIX, chunks), MATRIX, axis)

    @pytest.mark.parametrize("keepdims", [False, True])
    @pytest.mark.parametrize("axis", [None, 0, 1])
    def test_unknown_chunk_sizes(self, backend, axis, keepdims):
        values = sample((9, 8))
        known = backend.chunked(values, ((4, 0, 1, 4), (4, 4)))
        unknown = da.Array(known.dask, known.name, ((nan,) * 4, (4, 4)), meta=known._meta)
        check(unknown, values, axis, keepdims=keepdims)

    @pytest.mark.parametrize("least", [0, 100])
    def test_boolean_selection(self, least):
        array = da.from_array(CUBE, 3)
        check(array[array > least], CUBE[least < CUBE])

    def test_nothing_is_computed_at_the_call(self):
        result = mgreduce.to_host(mgreduce.sum(never_computed(), 1))
        assert (type(result), result.shape, result.dtype) == (da.Array, (4,), np.float32)
        with pytest.raises(AssertionError, match="was computed"):
            result.compute()

    def test_each_chunk_is_made_once(self):
        made = []

        def note(chunk, block_id):
            made.append(block_id)
            return chunk

        array = da.from_array(MATRIX, 3).map_blocks(note, meta=MATRIX[:0, :0])
        dask.compute(mgreduce.sum(array, 0), mgreduce.sum(array))
        assert sorted(made) == list(np.ndindex(3, 3))

    def test_composes_with_other_operations(self):
        values = np.arange(120).reshape(4, 5, 6)
        result = mgreduce.sum(mgreduce.sum(da.from_array(values, 2) * 2, 1)[1:] + 1, 0)
        np.testing.assert_array_equal(result.compute(), ((values * 2).sum(1)[1:] + 1).sum(0))

    def test_threads_share_a_back_end(self, backend):
        values = sample((64, 8))
        result = mgreduce.to_host(mgreduce.sum(backend.chunked(values, (4, 8)), 0))
        assert_sum(result.compute(scheduler="threads", num_workers=4), values, 0)

    def test_name_is_the_same_for_the_same_work(self):
        assert len({mgreduce.sum(da.ones((8, 8), chunks=2), axis).name for axis in (1, -1)}) == 1

    def test_different_requests_alive_at_once(self):
        values = sample((12, 12))
        arrays = [da.from_array(values, chunks) for chunks in (1, 5)]
        options = [{"axis": 0}, {"axis": 1}, {"axis": 0, "keepdims": True}, {"dtype": "f8"}, {}]
        calls = [(a, n, option) for a in arrays for n in (2, 3) for option in options]
        results = dask.compute(*[mgreduce.sum(a, split_every=n, **o) for a, n, o in calls])
        for result, (_, _, option) in zip(results, calls, strict=True):
            assert_sum(result, values, **option)

    def test_chunks_narrower_than_declared(self, backend):
        parts = [sample(8, "i2"), sample(8)]
        array = da.concatenate([lazy_chunk(backend.put(part), (8,), "f4") for part in parts])
        check(array, np.concatenate(parts))

    def test_chunk_that_does_not_fit_the_declared_dtype(self, backend):
        result = mgreduce.sum(lazy_chunk(backend.put(np.full(4, 0.75)), (4,), "i2"))
        with pytest.raises(TypeError, match=r"float64.*int16"):
            fetch(result)

    @pytest.mark.parametrize("shape", [(4, 9), (4, 7), (32,)])
    def test_chunk_of_another_shape_than_declared(self, backend, shape):
        result = mgreduce.sum(lazy_chunk(backend.put(sample(shape)), (4, 8), "f4"), 0)
        with pytest.raises(ValueError, match="A chunk has"):
            fetch(result)

    def test_unknown_sizes_that_do_not_line_up(self, backend):
        graph = {("uneven", i, 0): backend.put(sample((4, n))) for i, n in enumerate([8, 4])}
        array = da.Array(graph, "uneven", ((4, 4), (nan,)), meta=MATRIX[:0, :0])
        with pytest.raises(ValueError, match="shape"):
            fetch(mgreduce.sum(array, 0))


class TestToHost:
    def test_containers(self, backend):
        array = backend.put(MATRIX)
        hosted = mgreduce.to_host({"pair": (array, [array.T]), "scalar": np.float32(2)})
        first, [second] = hosted["pair"]
        assert [type(hosted["pair"]), type(first), type(second)] == [tuple, np.ndarray, np.ndarray]
        np.testing.assert_array_equal([first, second.T], [MATRIX, MATRIX])
        assert type(hosted["scalar"]) is np.float32

    def test_dask_array(self, backend):
        hosted = mgreduce.to_host(backend.chunked(MATRIX, 4))
        assert {type(part) for part in [hosted._meta, *chunks_of(hosted)]} == {np.ndarray}
        np.testing.assert_array_equal(hosted.compute(), MATRIX)

    def test_numpy_array_is_not_copied(self):
        assert mgreduce.to_host(MATRIX) is MATRIX


@pytest.mark.parametrize("make", [np.zeros, never_computed], ids=["eager", "dask"])
class TestErrorsAtTheCall:
    @pytest.mark.parametrize(
        ("options", "error", "cause"),
        [
            ({"axis": 2}, np.exceptions.AxisError, "out of bounds"),
            ({"axis": (0, -3)}, np.exceptions.AxisError, "out of bounds"),
            ({"axis": (0, 0)}, ValueError, "repeated"),
            ({"axis": (1, -1)}, ValueError, "repeated"),
            ({"axis": 1.0}, TypeError, "integer"),
            ({"axis": True}, TypeError, "integer"),
            ({"axis": (0, None)}, TypeError, "integer"),
            ({"axis": "x"}, TypeError, "integer"),
            ({"dtype": object}, TypeError, "does not support dtype object"),
            ({"dtype": "U3"}, TypeError, "does not support dtype"),
            ({"split_every": 1}, ValueError, "at least 2"),
            ({"split_every": 0}, ValueError, "at least 2"),
            ({"split_every": -4}, ValueError, "at least 2"),
            ({"split_every": {0: 1}}, ValueError, "at least 2"),
            ({"split_every": {2: 4}}, np.exceptions.AxisError, "split_every"),
            ({"split_every": 2.5}, TypeError, "split_every"),
            ({"device": "cuda"}, ValueError, "'auto', 'gpu' or 'cpu'"),
        ],
        ids=str,
    )
    def test_bad_argument(self, make, options, error, cause):
        # Fills the caches first: 1.0 and True are equal to a good axis.
        mgreduce.sum(make((4, 4), "f4"), 1)
        with pytest.raises(error, match=cause):
            mgreduce.sum(make((4, 4), "f4"), **options)

    @pytest.mark.parametrize("dtype", ["O", "U3", "S3", "T", "M8[s]", "m8[s]", "V8", "f4,f4"])
    def test_unsupported_dtype(self, make, dtype):
        with pytest.raises(TypeError, match=r"does not support.*(astype|sum_fields)"):
            mgreduce.sum(make((4, 4), dtype))


class TestAccuracy:
    def test_long_leading_axis_of_float32(self, place):
        result = mgreduce.sum(place(np.full((10**5, 2), 0.3, "f4"), -1), axis=0)
        np.testing.assert_array_equal(fetch(result), np.float32([30000.002] * 2), strict=True)

    def test_long_leading_axis_of_float64(self, backend):
        result = mgreduce.sum(backend.chunked(np.full((2**19, 2), 0.1), -1), axis=0)
        np.testing.assert_allclose(fetch(result), [0.1 * 2**19] * 2, rtol=1e-15)

    @pytest.mark.parametrize(
        ("values", "chunks", "expected"),
        [
            (np.full(8, 2.0**-140, "f4"), 3, np.float32(2.0**-137)),
            (np.full(8, 2.0**-24, "f2"), 8, np.float16(2.0**-21)),
            (np.full(8, 5e-324), 4, np.float64(4e-323)),
            (np.full(4, 2**30, "i4"), 2, np.int64(2**32)),
            (np.full(4, 2**62 + 1), 2, np.int64(4)),
            (np.array([1.5, 2.5], ">f4"), 1, np.float32(4)),
            (np.float32([3e38] * 4 + [-3e38] * 3 + [0]), 4, np.float32(3e38)),
            (np.float16([6e4] * 8 + [-6e4] * 7 + [0]), 8, np.float16(6e4)),
            (np.float32([-3e38] * 8), 4, np.float32(-inf)),
            (np.float16([6e4] * 8), 8, np.float16(inf)),
            (np.float64([1e308] * 8), 4, np.float64(inf)),
            (np.float32([2**30, 1, 1, 1, -(2**30), 1, 1, 1]), 4, np.float32(6)),
            (np.float16([1, 2**-11, 2**-24, 0, 0, 0, 0, 0]), 8, np.float16(1 + 2**-10)),
        ],
        ids=[
            "float32 subnormals",
            "float16 subnormals",
            "float64 subnormals",
            "int32 widens",
            "int64 wraps",
            "big-endian",
            "float32 overflow on the way",
            "float16 overflow on the way",
            "float32 overflow",
            "float16 overflow",
            "float64 overflow",
            "cancellation",
            "float16 is rounded once",
        ],
    )
    def test_known_answer(self, place, values, chunks, expected):
        result = fetch(mgreduce.sum(place(values, chunks)))
        np.testing.assert_array_equal(result, expected, strict=True)

    @pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
    def test_extreme_narrow_integers(self, backend, dtype):
        for extreme in (np.iinfo(dtype).min, np.iinfo(dtype).max):
            array = backend.put(np.full(2**17, extreme, dtype))
            assert fetch(mgreduce.sum(array)) == extreme * 2**17

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c16"])
    def test_infinities_and_nan_stay_in_their_slices(self, place, dtype):
        values = sample((6, 32), dtype)
        values[0, :4] = inf, -inf, inf, nan
        values[5, 2:6] = -inf, inf, nan, inf
        check(place(values, (3, 32)), values, 0)

    def test_cancellation_between_chunks(self, place):
        large = sample((64, 8)) * 2**20
        values = np.concatenate([large, sample((64, 8), seed=1), -large])
        check(place(values, (32, 8)), values, 0)

    def test_float64_bound_over_many_chunks(self, backend):
        # Each small value is under half an ulp of the first, so a running sum loses them all.
        values = np.full((256, 2), 2.0**-53)
        values[0] = 1
        check(backend.chunked(values, (1, 2)), values, 0, split_every=1000)

    @pytest.mark.parametrize(
        ("view", "axis"),
        [
            pytest.param(lambda line: line.reshape(-1, 64), 0, id="columns"),
            pytest.param(lambda line: line.reshape(2, -1), 1, id="rows"),
            pytest.param(lambda line: line.reshape(-1, 2, 4), (0, 2), id="alternating"),
            pytest.param(lambda line: line[::-2], 0, id="reversed"),
            pytest.param(lambda line: shifted(line, 4), 0, id="unaligned"),
            pytest.param(lambda line: line.astype(">f8"), 0, id="big-endian"),
            pytest.param(lambda line: np.broadcast_to(line[0], line.shape), 0, id="one value"),
            pytest.param(lambda line: np.broadcast_to(line, (2, len(line))), 1, id="one row"),
            pytest.param(lambda line: np.broadcast_to(line, (2, len(line))).T, 0, id="one column"),
            pytest.param(
                lambda line: np.lib.stride_tricks.sliding_window_view(line, 2), 0, id="windows"
            ),
        ],
    )
    def test_float64_bound_in_any_layout(self, backend, view, axis):
        values = view(np.full(2**16 if backend.name == "emulated" else 2**18, 0.1))
        result = np.ravel(fetch(mgreduce.sum(backend.put(values), axis)))
        exact = Fraction(0.1) * (values.size // result.size)
        assert max(abs(Fraction(found) / exact - 1) for found in result) <= FLOAT64_BOUND


class TestCpuSlabs:
    @pytest.mark.parametrize("order", ["C", "F"])
    @pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (0, 2), ()])
    @pytest.mark.parametrize("shape", [(67, 129, 131), (3, 5, 70001), (70001, 5, 3)])
    def test_arrays_larger_than_a_slab(self, shape, axis, order):
        values = sample(shape, "i2").copy(order)
        expected = values.sum(axis, np.int64)
        np.testing.assert_array_equal(mgreduce.sum(values, axis), expected)
        np.testing.assert_array_equal(mgreduce.sum(values, axis, "f8"), expected)
        lazy = da.from_array(values, (2 * shape[0] // 3, -1, -1), name=False)
        np.testing.assert_array_equal(fetch(mgreduce.sum(lazy, axis)), expected)

    @pytest.mark.parametrize("dtype", ["f4", ">f8", "u1"])
    @pytest.mark.parametrize(
        ("shape", "axis"),
        [((-1,), 0), ((-1, 3), 0), ((3, -1), 0), ((-1, 3), 1), ((-1, 64, 3), (0, 2))],
    )
    @pytest.mark.usefixtures("one_thread")
    def test_scratch_does_not_grow_with_the_chunk(self, shape, axis, dtype, monkeypatch):
        monkeypatch.setenv("MGREDUCE_THREADS", "1")  # each thread has its own

        def scratch(size):
            values = np.ones(size, dtype).reshape(shape)
            tracemalloc.start()
            try:
                result = mgreduce.sum(values, axis)
                return tracemalloc.get_traced_memory()[1] - result.nbytes
            finally:
                tracemalloc.stop()

        small, large = scratch(3 << 19), scratch(3 << 22)
        assert large <= min(small + (1 << 18), 16 << 20)


@st.composite
def chunk_sizes(draw, length):
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=2)))
    return tuple(np.diff([0, *cuts, length]).tolist())


@st.composite
def problems(draw, dtypes, lazy):
    """Values in some memory layout, axes to reduce, and chunks or None."""
    dtype = np.dtype(draw(st.sampled_from(dtypes))).newbyteorder(draw(st.sampled_from("<>")))
    shape = draw(st.lists(st.sampled_from([5, 3, 8, 2, 1, 17, 4, 0]), max_size=4).map(tuple))
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    stored = tuple(length * abs(step) for length, step in zip(shape, steps, strict=True))
    if draw(st.booleans()):
        values = sample(stored, dtype, draw(st.integers(0, 99)))
    else:
        # Float64 promises nothing once its magnitudes overflow.
        limits = {"f8": {"min_value": -1e300, "max_value": 1e300}, "c16": {"max_magnitude": 1e300}}
        values = draw(npst.arrays(dtype, stored, elements=limits.get(dtype.str[1:])))
    values = shifted(values, draw(st.sampled_from([0, 8, 4, 1])))
    values = values[(*(slice(None, None, step) for step in steps), ...)]
    values = values.transpose(draw(st.permutations(range(len(shape)))))
    axes = tuple(axis for axis in range(len(shape)) if draw(st.booleans()))
    chunks = tuple(draw(chunk_sizes(length)) for length in values.shape) if lazy else None
    return values, axes, chunks


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "dask"])
def test_any_array(backend, lazy):
    # Nearly every example compiles kernels of its own.
    examples = {"cpu": (200, 150), "emulated": (8, 3), "gpu": (30, 10)}[backend.name][lazy]

    @settings(max_examples=int(os.environ.get("MGREDUCE_TEST_EXAMPLES", examples)))
    @given(problems(DTYPES, lazy), st.booleans(), st.sampled_from([None, 2]))
    def agrees_with_the_oracle(problem, keepdims, split_every):
        values, axes, chunks = problem
        array = backend.chunked(values, chunks) if lazy else backend.put(values)
        check(array, values, axes, keepdims=keepdims, split_every=split_every)

    agrees_with_the_oracle()
