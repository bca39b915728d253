"""`vdot`, `norm` and `tensordot`. Whole numbers keep NumPy's own results exact."""

from math import fsum, hypot, inf, nan

import dask
import dask.array as da
import numpy as np
import pytest
from backends import fetch
from clusters import connected, directly, scattered
from numpy.testing import assert_allclose, assert_array_equal

import mgreduce as mg
from mgreduce._backends import matrix_product

f4 = np.float32
FRAME_AXES = (1, 2), (1, 2)


def numbers(shape, dtype="f4", seed=0):
    random = np.random.default_rng(seed)
    values = random.integers(0 if np.dtype(dtype).kind in "bu" else -9, 9, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


class TestVdot:
    @pytest.mark.parametrize(
        ("a", "b", "right"),
        [
            (f4([4097, -4096]), f4([4097, 4098]), f4(1)),
            (np.array([1j, 2]), np.array([1j, 3]), np.complex128(7)),
            (np.uint8([200, 100]), np.uint8([200, 3]), np.uint64(40300)),
        ],
        ids=["products stay wide", "the first is conjugated", "integers widen"],
    )
    def test_values(self, backend, a, b, right):
        assert_array_equal(fetch(mg.vdot(backend.put(a), backend.put(b))), right, strict=True)
        assert mg.vdot(da.from_array(a, 1), da.from_array(b, 1)).compute() == right

    @pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 2), mg.lazy])
    def test_the_first_is_conjugated_whichever_broadcasts(self, wrap):
        small, large = numbers((5,), "c8"), numbers((3, 5), "c16", 1)
        assert_array_equal(mg.vdot(small, wrap(large), 1), (small.conj() * large).sum(1))
        assert_array_equal(mg.vdot(wrap(large), small, 0), (large.conj() * small).sum(0))

    @pytest.mark.parametrize("shapes", [[(6, 1), (6,)], [(2, 3), (3, 2)], [(1, 6), (6, 1)]])
    def test_arrays_of_one_size_pair_up_as_in_numpy(self, shapes):
        a, b = numbers(shapes[0]), numbers(shapes[1], seed=1)
        assert mg.vdot(a, b) == mg.vdot(a, da.from_array(b, 2)).compute() == np.vdot(a, b)

    def test_where_masks_and_keepdims(self):
        a, b = np.ma.masked_equal(numbers((4, 5)), 3), numbers((4, 5), seed=1)
        found = mg.vdot(a, b, 0, where=b > 0, keepdims=True, dtype="f8")
        assert_array_equal(found, (a.filled(0) * b * (b > 0)).sum(0, "f8", keepdims=True))

    def test_reproducible(self):
        a, b = np.random.default_rng(0).normal(size=(2, 999))
        found = {
            float(mg.vdot(da.from_array(a[::way], n), b[::way], reproducible=True))
            for way, n in [(1, 999), (-1, 70)]
        }
        assert found == {fsum(a * b)}


class TestNorm:
    @pytest.mark.parametrize("order", [2, 1, 0, inf, -inf, 3, -1, 0.5])
    @pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "c16", "?"])
    def test_as_numpy(self, order, dtype):
        values = numbers((4, 5, 6), dtype)
        for axis, keepdims in (None, False), ((0, 2), True), (1, False):
            with np.errstate(divide="ignore"):
                right = np.linalg.vector_norm(values, axis=axis, ord=order, keepdims=keepdims)
            for a in values, da.from_array(values, 3):
                found = np.asarray(mg.norm(a, axis, ord=order, keepdims=keepdims))
                assert_allclose(found, right, rtol=8 * np.finfo(right.dtype).eps, strict=True)

    @pytest.mark.parametrize("reproducible", [False, True])
    def test_nothing_leaves_the_range_on_the_way(self, backend, reproducible):
        scales = [5e-324, 1e-310, 1e-200, 1e-140, 1e-130, 1, 1e120, 1e153, 1e200, 1e307]
        rows = [[3 * scale, -4 * scale, 0] for scale in scales]
        rows += [1e200, 1, 1e-200], [0, 0, 0], [inf, 1, 1e300], [1.7e308, 1.7e308, 0], [1, nan, 2]
        found = mg.norm(backend.put(np.array(rows)), 1, reproducible=reproducible)
        assert_allclose(fetch(found), [hypot(*row) for row in rows], rtol=4e-16)

    def test_narrow_and_complex_values_do_not_overflow(self, backend):
        assert_allclose(fetch(mg.norm(backend.put(f4([3e30, 4e30])))), 5e30, rtol=2e-7)
        assert_allclose(fetch(mg.norm(backend.put(np.array([3e200 + 4e200j, 12e200])))), 13e200)

    def test_other_orders_do_not_overflow(self, backend):
        rows = np.array([[3e200, 4e200, 5e200], [3e-200, 4e-200, 5e-200], [0, 0, 0], [1, inf, 0]])
        found = fetch(mg.norm(backend.put(rows), 1, ord=3))
        assert_allclose(found, [6e200, 6e-200, 0, inf], rtol=1e-15)

    @pytest.mark.parametrize(("order", "empty"), [(2, 0), (inf, 0), (3, 0), (-inf, inf), (-2, inf)])
    def test_values_that_do_not_count(self, order, empty):
        values, where = f4([[1e30, -2, nan], [1, 2, 3]]), np.array([[0, 1, 0], [0, 0, 0]], bool)
        assert mg.norm(values, 1, ord=order, where=where).tolist() == [2, empty]
        assert mg.norm(np.ma.masked_array(values, ~where), 1, ord=order).tolist() == [2, None]

    def test_errors(self):
        with pytest.raises(ValueError, match="norm of vectors"):
            mg.norm(np.eye(2), ord="fro")
        with pytest.raises(TypeError, match="is a float"):
            mg.norm(np.eye(2), dtype=int)
        with pytest.raises(ValueError, match="reproducible"):
            mg.norm(np.eye(2), ord=3, reproducible=True)


class TestTensordot:
    @pytest.mark.parametrize("seed", range(40))
    def test_as_numpy(self, seed):
        random = np.random.default_rng(seed)
        summed = random.integers(seed % 8 > 0, 5, random.integers(3)).tolist()
        arrays, axes = [], []
        for number in range(2):
            shape = [*summed, *random.integers(1, 7, random.integers(4))]
            order = random.permutation(len(shape))
            dtype = random.choice(["f4", "f8", "u2", "i1", "?", "c8"])
            arrays.append(numbers(shape, dtype, seed + number).transpose(order))
            axes.append(order.argsort()[: len(summed)].tolist())
        right = np.tensordot(*arrays, axes)
        assert_array_equal(mg.tensordot(*arrays, axes), right, strict=True)
        a, b = da.from_array(arrays[0], 3), da.from_array(arrays[1], 4)
        for pair in (a, b), (a, arrays[1]), (arrays[0], b):
            found = mg.tensordot(*pair, axes)
            assert (found.shape, found.dtype) == (right.shape, right.dtype)
            assert_array_equal(found.compute(), right, strict=True)

    @pytest.mark.parametrize(
        ("shape", "dtype", "count"),
        [((9, 16, 32), "f4", 4), ((35, 19, 15), "u2", 3), ((3, 10, 30), "f8", 16)],
    )
    def test_masks_by_frames_take_one_launch(self, kernels, as_if_large, shape, dtype, count):
        frames, masks = numbers(shape, dtype), numbers((count, *shape[1:]), seed=1)
        found = mg.tensordot(kernels.put(frames), masks, FRAME_AXES)
        assert_array_equal(fetch(found), np.tensordot(frames, masks, FRAME_AXES), strict=True)
        chunked = kernels.chunked(frames, (5, -1, -1))
        found = mg.to_host(mg.tensordot(masks, chunked, FRAME_AXES)).compute(scheduler="sync")
        assert_array_equal(found, np.tensordot(masks, frames, FRAME_AXES), strict=True)

    @pytest.mark.parametrize("dtypes", ["f4 f4", "u2 f8", "i2 i1", "u2 ?", "i8 i8", ">f4 f2"])
    @pytest.mark.parametrize("axes", [(1, 2), (0, 2), (0,)])
    def test_large_stacks_on_the_cpu(self, dtypes, axes):
        frames = numbers((70, 67, 71), dtypes.split()[0])[::-1]
        masks = numbers((5, *(frames.shape[axis] for axis in axes)), dtypes.split()[1], 1)
        pairs = axes, range(1, masks.ndim)
        right = np.tensordot(frames.astype("i8"), masks.astype("i8"), pairs)
        wide = {"dtype": "i8"} if "f" not in dtypes else {}
        for a in frames, da.from_array(frames, (30, 20, -1)):
            assert_array_equal(mg.tensordot(a, masks, pairs, **wide), right)

    @pytest.mark.parametrize(
        ("dtypes", "result", "count"),
        [("f4 f4", "f4", 16), ("u2 i1", "i8", 3), ("f8 f4", "f8", 5)],
    )
    def test_dense_stacks_in_compiled_code(self, compiled, monkeypatch, dtypes, result, count):
        monkeypatch.delattr(matrix_product, "_in_runs")
        for rows, length in (4, 256), (7, 1027), (50, 513):
            frames = numbers((rows, length), dtypes.split()[0])
            masks = numbers((count, length), dtypes.split()[1], 1)
            found = mg.tensordot(da.from_array(frames), masks, (1, 1), dtype=result).compute()
            assert_array_equal(found, frames.astype("i8") @ masks.astype("i8").T)

    def test_boolean_masks_in_compiled_code(self, compiled, monkeypatch):
        monkeypatch.delattr(matrix_product, "_in_runs")
        frames = numbers((5, 300), "u2")
        mask_bytes = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (3, 300))
        found = mg.tensordot(da.from_array(frames), mask_bytes.view(bool), (1, 1), dtype="i8")
        assert_array_equal(found, frames.astype("i8") @ (mask_bytes > 0).T)

    def test_compiled_stacks_keep_their_digits_and_infinities(self, compiled, monkeypatch):
        monkeypatch.delattr(matrix_product, "_in_runs")
        frames = np.full((4, 100_001), 0.1)
        frames[1, -1], frames[2, 0], frames[3, [0, 9000]] = inf, nan, (inf, -inf)
        found = mg.tensordot(frames, np.ones((5, 100_001), "f4"), (1, 1))
        assert_allclose(found.T, [[fsum(frames[0]), inf, nan, nan]] * 5, rtol=2e-15)

    def test_a_large_float64_stack_is_compensated(self):
        frames = np.full((4, 100_000), 0.1)
        found = mg.tensordot(frames, np.ones((3, 100_000)), (1, 1))
        assert_allclose(found, fsum(frames[0]), rtol=2e-15)

    def test_a_stack_keeps_the_accuracy_of_a_sum(self):
        frames, masks = f4([[4097, -4096]]), f4([[4097, 1], [4098, 0]])
        assert mg.tensordot(frames, masks, 1).tolist() == [[1, 4097]]
        counts = np.full((1, 3), 60000, "u2")
        assert mg.tensordot(counts, np.ones(3, bool), 1, dtype="i8").tolist() == [180000]

    def test_a_file_is_read_once(self, tmp_path, bytes_read):
        frames, masks = numbers((20, 6, 8), "u2"), numbers((2, 8, 6, 8), seed=1)
        np.save(tmp_path / "frames.npy", frames)
        volume, axes = mg.open_volume(tmp_path / "frames.npy", chunks=(7, 3, 8)), ((1, 2), (2, 3))
        assert_array_equal(mg.tensordot(volume, masks, axes), np.tensordot(frames, masks, axes))
        assert sum(bytes_read) == frames.nbytes

    @pytest.mark.parametrize("count", [3, 17])
    def test_masked_values_and_expressions(self, count):
        a, b = np.ma.masked_equal(numbers((20, 6)), 3), np.ma.masked_less(numbers((6, count)), -6)
        right = a.filled(0) @ b.filled(0)
        assert_array_equal(np.ma.filled(mg.tensordot(a, b, 1), 0), right)
        assert_array_equal(mg.tensordot(mg.lazy(a.filled(0)) * 2, b.filled(0), 1), 2 * right)

    @pytest.mark.parametrize("count", [3, 17])
    def test_a_result_of_only_masked_values_is_masked(self, count):
        a, b = np.ma.masked_equal(numbers((20, 6)), 3), numbers((6, count))
        a[0] = a[1, :3] = np.ma.masked
        right = np.ma.dot(a, b)
        for first in a, da.from_array(a, (9, 3), asarray=False):
            [found] = dask.compute(mg.tensordot(first, b, 1))
            assert found.tolist() == right.tolist()

    @pytest.mark.parametrize(
        ("row", "column", "dtype", "right"),
        [
            (np.float16([300, -300]), np.float16([300, 299]), None, np.float16(300)),
            (np.array([1e9 + 1, -1e9]), np.ones(2), "f4", f4(1)),
            (np.uint64([2**60, 1]), np.ones(2, "u8"), "i8", np.int64(2**60 + 1)),
        ],
    )
    def test_the_products_of_chunks_stay_wide(self, row, column, dtype, right):
        a, b = np.tile(row, (17, 1)), np.tile(column, (17, 1))
        for first in a, da.from_array(a, (17, 1)):
            [found] = dask.compute(mg.tensordot(first, b, (1, 1), dtype=dtype))
            assert_array_equal(found, np.full((17, 17), right), strict=True)

    def test_a_matrix_product_of_floats_is_no_integer(self):
        with pytest.raises(TypeError, match="can't have the dtype int64"):
            mg.tensordot(np.ones((17, 2)), np.ones((2, 17)), 1, dtype="i8")

    @pytest.mark.gpu
    def test_a_matrix_product_on_the_gpu(self):
        import cupy

        a, b = numbers((40, 30)), numbers((30, 20), "f8", 1)
        for first in cupy.asarray(a), da.from_array(cupy.asarray(a), 17, asarray=False):
            [found] = dask.compute(mg.tensordot(first, b, 1))
            assert isinstance(found, cupy.ndarray)
            assert_array_equal(found.get(), a @ b, strict=True)
        assert_array_equal(mg.tensordot(a, b, 1, device="gpu"), a @ b, strict=True)

    @pytest.mark.parametrize(
        ("axes", "error", "words"),
        [
            (3, ValueError, "out of range"),
            ((0, 1), ValueError, r"lengths \[20\] and \[30\]"),
            (((0, 0), (0, 1)), ValueError, "repeated axis"),
            (1.5, TypeError, "axes must be"),
        ],
    )
    def test_bad_axes(self, axes, error, words):
        with pytest.raises(error, match=words):
            mg.tensordot(np.ones((20, 30)), np.ones((20, 30)), axes)

    def test_a_matrix_product_is_not_reproducible(self):
        with pytest.raises(ValueError, match="at most 16"):
            mg.tensordot(np.ones((17, 2)), np.ones((2, 17)), 1, reproducible=True)


def test_resident_chunks_take_no_task(client):
    frames, masks = numbers((8, 12, 16)), numbers((3, 12, 16), seed=1)
    a = scattered(client, [0, 1] * 32, frames)
    with directly():
        found = mg.tensordot(a, masks, FRAME_AXES).compute()
        assert_array_equal(found, np.tensordot(frames, masks, FRAME_AXES))
        assert_array_equal(mg.vdot(a, a + 1, 1).compute(), (frames * (frames + 1)).sum(1))
        for order in 2, 3, 4:
            right = np.linalg.vector_norm(frames.astype(float), axis=0, ord=order)
            assert_allclose(mg.norm(a, 0, ord=order).compute(), right, rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("tensordot", lambda a, b: da.tensordot(a, b, FRAME_AXES)),
        ("tensordot", lambda a, b: da.tensordot(b.astype("i2"), a.astype("i2"), (2, 2))[0]),
        ("einsum", lambda a, b: da.einsum("tyx,kyx->kt", a, b)),
        ("matmul", lambda a, b: a[:, 0] @ b[:, 0].T),
        ("norm", lambda a, b: np.linalg.norm(a, axis=(0, 2), keepdims=True)),
        ("norm", lambda a, b: da.linalg.norm(a.astype("i2"), 2, axis=1)),
    ],
)
def test_under_accelerate(name, call):
    a, b = da.from_array(numbers((20, 4, 6)), (7, 2, 4)), da.from_array(numbers((3, 4, 6)), 2)
    right = call(a, b)
    with mg.accelerate() as report:
        found = call(a, b)
    assert (report.taken[name], report.left) == (1, [])
    assert (found.chunks, found.dtype) == (right.chunks, right.dtype)
    assert_allclose(found.compute(), right.compute(), rtol=1e-6, strict=True)


@pytest.mark.parametrize("shapes", [((0, 3), (2, 0)), ((0,), (0, 4)), ((0, 3), (0, 2))])
def test_vdot_of_empty_arrays_that_do_not_broadcast_is_zero(shapes):
    a, b = np.ones(shapes[0], "f4"), np.ones(shapes[1], "f8")
    for second in b, mg.lazy(b) * 2, da.from_array(b, 1):
        result = np.asarray(mg.vdot(a, second))
        assert (result.shape, result.dtype, result) == ((), np.vdot(a, b).dtype, 0)


def test_vdot_flattens_an_array_with_empty_chunks():
    a, b = np.arange(6.0), np.arange(6.0).reshape(2, 3)
    assert mg.vdot(a, da.from_array(b, ((1, 0, 1), (2, 0, 1)))).compute() == np.vdot(a, b)
