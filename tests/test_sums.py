"""`sum_many`, `sum_fields` and `sum_packed`."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from backends import Backend
from forms import computed, counting, eager, in_memory, lazy, without_sizes
from oracle import assert_sum
from problems import random_layout, random_problem
from samples import DTYPES, sample

import mgreduce
from mgreduce._api.sums import MOST_SUMS_A_LAUNCH

CPU = Backend("cpu")
FORMS = [eager, in_memory, lazy]
PARTICLE = np.dtype([(name, "f4") for name in ["x", "y", "z", "vx", "vy", "vz", "mass"]])
MIXED = np.dtype([("flag", "?"), ("mass", ">f8"), ("velocity", "f4", 3), ("id", "i2")])
# Where each element of a symmetric 8×8 matrix lies in its upper triangle, packed by rows.
SYMMETRIC = np.zeros((8, 8), int)
SYMMETRIC[np.triu_indices(8)] = SYMMETRIC.T[np.triu_indices(8)] = np.arange(36)


def records(shape, dtype):
    values = np.zeros(shape, dtype)
    for seed, name in enumerate(values.dtype.names):
        values[name] = sample(values[name].shape, values[name].dtype, seed)
    return values


def assert_fields(results, values, axis=None, **keywords):
    assert results
    for name, found in computed(results).items():
        assert_sum(found, values[name], range_of(values, axis), **keywords)
        assert (results[name].shape, results[name].dtype) == (found.shape, found.dtype)


def range_of(values, axis):
    axes = range(values.ndim) if axis is None else np.atleast_1d(axis)
    return tuple(int(number) % values.ndim for number in axes)


class TestMany:
    @pytest.mark.parametrize("form", [eager, in_memory])
    def test_three_arrays(self, backend, form):
        arrays = [form(backend, np.full(1000, n), 500) for n in (1, 2, 3)]
        assert computed(mgreduce.sum_many(arrays)) == (1000, 2000, 3000)

    def test_takes_one_launch(self, dry_gpu):
        mgreduce.sum_many([dry_gpu.empty((64, 40), dtype) for dtype in ("f4", "i2", "f8")], 1)
        assert len(dry_gpu.launches) == 1

    def test_dtypes_and_layouts_may_differ(self, backend):
        arrays = [sample((8, 12)), sample((12, 8), ">i2").T, sample((8, 24), "c16")[::-1, ::2]]
        results = mgreduce.sum_many(map(backend.put, arrays), 0)
        assert all(map(backend.holds, results))
        for found, values in zip(computed(results), arrays, strict=True):
            assert_sum(found, values, 0)

    @pytest.mark.parametrize("seed", range(20))
    def test_random_arrays(self, seed):
        first, axis, chunks, keywords = random_problem(seed, keywords=False)
        random = np.random.default_rng(seed)
        others = [random_layout(random, sample(first.shape, d)) for d in random.choice(DTYPES, 2)]
        arrays = [
            FORMS[seed % 3](CPU, first, chunks),
            FORMS[seed % 2](CPU, others[0], 2),
            others[1],
        ]
        results = computed(mgreduce.sum_many(arrays, axis, **keywords))
        for found, values in zip(results, [first, *others], strict=True):
            assert_sum(found, values, axis, **keywords)

    @pytest.mark.parametrize("place", [0, -1])
    def test_more_than_fit_a_launch(self, place):
        count = 2 * MOST_SUMS_A_LAUNCH + 1
        arrays = [np.full(4, n) for n in range(count)]
        assert mgreduce.sum_many(arrays) == tuple(range(0, 4 * count, 4))
        arrays[place] = da.from_array(arrays[place], 2)
        results = mgreduce.sum_many(arrays)
        assert all(isinstance(result, da.Array) for result in results)
        assert computed(results) == tuple(range(0, 4 * count, 4))

    def test_each_array_has_its_own_mask(self):
        values = np.arange(4)
        arrays = [np.ma.masked_less(values, 2), values, np.ma.masked_greater(values, 2)]
        found = mgreduce.sum_many(arrays, where=values != 2, dtype="f4")
        assert found == (3, 4, 1)
        assert {each.dtype for each in found} == {np.dtype("f4")}

    def test_errors(self):
        with pytest.raises(ValueError, match=r"one shape, not \(3,\) and \(1,\)"):
            mgreduce.sum_many([np.ones(3), np.ones(1)])
        with pytest.raises(ValueError, match="at least one"):
            mgreduce.sum_many([])


class TestFields:
    def test_chosen_fields(self, backend):
        values = records(100, PARTICLE)
        results = mgreduce.sum_fields(backend.put(values), ["vz", "vx", "vy"])
        assert list(results) == ["vz", "vx", "vy"]
        assert all(map(backend.holds, results.values()))
        assert_fields(results, values)

    @pytest.mark.parametrize("form", [eager, lazy])
    def test_unaligned_and_mixed(self, backend, form):
        # CuPy's own kernels, which Dask runs on the meta, know only the native byte order.
        values = records((8, 6), MIXED if form is eager else MIXED.newbyteorder("="))
        results = mgreduce.sum_fields(form(backend, values, (4, 6)), axis=0)
        assert tuple(results) == MIXED.names
        assert_fields(results, values, 0)

    def test_large_field(self, backend):
        values = records(8, [("flag", "u1"), ("grid", "f4", (3, MOST_SUMS_A_LAUNCH))])
        assert_fields(mgreduce.sum_fields(backend.put(values), "grid"), values)

    @pytest.mark.parametrize("seed", range(20))
    def test_random_records(self, seed):
        model, axis, chunks, keywords = random_problem(seed, keywords=False)
        random = np.random.default_rng(seed)
        shapes = [(), (), (), (1,), (3,), (2, 5), (MOST_SUMS_A_LAUNCH + 1,), (0,)]
        fields = [
            (f"f{n}", random.choice(["<", ">"]) + random.choice(DTYPES), shapes[random.integers(8)])
            for n in range(5)
        ]
        values = records(model.shape, np.dtype(fields, align=seed % 2 == 0))
        array = FORMS[seed % 3](CPU, values, chunks)
        assert_fields(mgreduce.sum_fields(array, axis=axis, **keywords), values, axis, **keywords)

    @pytest.mark.parametrize("form", FORMS)
    def test_where_and_dtype(self, form):
        values = records((4, 6), [("a", "i1"), ("b", "f4", 2), ("c", "f2", MOST_SUMS_A_LAUNCH + 1)])
        where = np.arange(6) % 3 > 0
        results = mgreduce.sum_fields(form(CPU, values, 3), axis=-1, where=where, dtype="f8")
        assert_fields(results, values[:, where], -1, dtype="f8")

    def test_empty_chunk_on_an_axis_of_length_one(self):
        values = records((1, 2), [("wide", "f4", MOST_SUMS_A_LAUNCH + 1)])
        assert_fields(mgreduce.sum_fields(lazy(CPU, values, ((0, 1), 2)), axis=1), values, 1)

    def test_each_number_has_its_own_mask(self):
        values = np.ma.MaskedArray(np.ones(3, [("a", "i4"), ("v", "f4", 2)]))
        values["a"][0] = values["v"][:, 1] = np.ma.masked
        for array in values, da.from_array(values, 2):
            found = computed(mgreduce.sum_fields(array))
            assert (found["a"], found["v"].tolist()) == (2, [3, None])

    def test_takes_one_launch(self, dry_gpu):
        mgreduce.sum_fields(dry_gpu.empty((64, 8), PARTICLE), axis=1)
        assert len(dry_gpu.launches) == 1

    def test_each_chunk_is_computed_once(self):
        values = records(8, [("a", "f4", MOST_SUMS_A_LAUNCH), ("b", "f4"), ("c", "i1", 99)])
        array, calls = counting(values, 4)
        assert_fields(mgreduce.sum_fields(array), values)
        assert sorted(calls) == [(0,), (1,)]

    @pytest.mark.usefixtures("one_thread")
    def test_makes_no_unpacked_copy(self):
        values = np.ones(2**22, [("flag", "u1"), ("mass", ">f8")])
        tracemalloc.start()
        try:
            assert mgreduce.sum_fields(values) == {"flag": 2**22, "mass": 2**22}
            assert tracemalloc.get_traced_memory()[1] < values["mass"].nbytes / 2
        finally:
            tracemalloc.stop()

    def test_other_fields_may_be_of_any_plain_type(self):
        values = np.ones(3, [("name", "U3"), ("mass", "f4")])
        assert mgreduce.sum_fields(values, "mass") == {"mass": 3}
        with pytest.raises(TypeError, match="the field 'name'"):
            mgreduce.sum_fields(values)

    @pytest.mark.parametrize(
        ("dtype", "arguments", "error", "words"),
        [
            ("f4", (), TypeError, "structured"),
            ([("a", "O")], (), TypeError, "Python objects"),
            (PARTICLE, (["vx", "w"],), ValueError, "Unknown field 'w'. Choose from: x, y"),
            (PARTICLE, ([],), ValueError, "names is empty"),
            (MIXED, ("velocity", 1), np.exceptions.AxisError, "axis 1"),
        ],
    )
    def test_errors(self, dtype, arguments, error, words):
        with pytest.raises(error, match=words):
            mgreduce.sum_fields(np.zeros(3, dtype), *arguments)


class TestPacked:
    def test_a_mapping_and_its_transpose_get_tasks_of_their_own(self):
        tiles, mapping = da.arange(16).reshape(4, 4), np.array([[0, 1], [2, 3]])
        straight, turned = da.compute(
            *(mgreduce.sum_packed(tiles, m, 0) for m in (mapping, mapping.T))
        )
        assert (straight.tolist(), turned.tolist()) == ([[24, 28], [32, 36]], [[24, 32], [28, 36]])

    @pytest.mark.parametrize("form", [eager, in_memory])
    def test_symmetric_tiles(self, backend, form):
        tiles = sample((4, 64, 36))
        result = mgreduce.sum_packed(form(backend, tiles, (2, 32, 36)), SYMMETRIC, axis=1)
        assert backend.holds(getattr(result, "_meta", result))
        assert result.shape == (4, 8, 8)
        assert_sum(computed(result), tiles[..., SYMMETRIC], 1)

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize(
        "mapping", [[4, 4, 0], [-5, -1], 3, [], np.uint64([[[1], [2]]]), range(5)], ids=repr
    )
    def test_any_mapping(self, form, mapping):
        tiles, indices = sample((1, 4, 5), "i2"), np.array(mapping, int)
        array = form(CPU, tiles, ((0, 1), 2, (2, 0, 3)))
        for axis, keepdims in (1, False), ((0, -2), True), ((), False):
            result = mgreduce.sum_packed(array, mapping, axis, keepdims=keepdims)
            model = tiles.sum(axis, keepdims=keepdims)[..., indices]
            assert (result.shape, result.dtype) == (model.shape, model.dtype)
            np.testing.assert_array_equal(computed(result), model, strict=True)

    def test_masks_where_and_dtype(self):
        tiles = np.ma.masked_greater(np.arange(6).reshape(2, 3), 3)
        for array in tiles, da.from_array(tiles, 1):
            result = mgreduce.sum_packed(array, [2, 0], 0, where=[[False], [True]], dtype="f4")
            assert (result.dtype, computed(result).tolist()) == ("f4", [None, 3])

    @pytest.mark.parametrize(
        ("mapping", "axis", "error", "words"),
        [
            ([0, 3], 0, IndexError, "holds 3"),
            ([-4], 0, IndexError, "holds -4"),
            (np.uint64([2**64 - 1]), 0, IndexError, "out of range"),
            ([0.0], 0, TypeError, "integers"),
            ([True], 0, TypeError, "integers"),
            ([0], -1, ValueError, "last axis"),
            ([0], None, ValueError, "last axis"),
        ],
    )
    def test_errors_come_before_any_work(self, mapping, axis, error, words):
        with pytest.raises(error, match=words):
            mgreduce.sum_packed(da.ones((2, 3)), mapping, axis)

    def test_unknown_sizes(self):
        tiles = da.ones((4, 3), chunks=2)
        assert computed(mgreduce.sum_packed(without_sizes(tiles), [2], 0)).tolist() == [4]
        with pytest.raises(ValueError, match="unknown length"):
            mgreduce.sum_packed(without_sizes(tiles, [1]), [2], 0)
