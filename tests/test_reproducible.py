"""`reproducible=True` gives the same bits however the work is divided, and on any device."""

import json
import math
import tracemalloc
from fractions import Fraction
from pathlib import Path

import dask.array as da
import digests
import emulation
import numpy as np
import pytest
from backends import Backend
from digests import KINDS, NAMES, build
from distributed import Client
from forms import computed, eager, in_memory, lazy, without_sizes
from oracle import exact_sums, round_once, slices, ulp
from problems import random_chunks, random_layout
from references import REFERENCES, expect
from samples import sample

import mgreduce
from mgreduce._accumulators import binned
from mgreduce._api.compose import compose
from mgreduce._api.table import STATISTICS
from mgreduce._core.twins import Slab

CPU = Backend("cpu")
DTYPES = list(digests.AXES)
pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice")


def summary(array, axis=None, **keywords):
    return computed(mgreduce.stats(array, NAMES, axis, reproducible=True, **keywords))


def bits(results):
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in results.items()}


def assert_within_bound(results, values, axis):
    """The error is at most n × max|x| × 2**-66, or 2**-88 for float64, before the rounding."""
    dtype = np.finfo(values.dtype).dtype
    unit = Fraction(1, 2 ** (88 if dtype == np.float64 else 66))
    for name, result in results.items():
        rows = slices(values, axis)
        counted = rows == rows if name.startswith("nan") else np.ones(rows.shape, bool)
        for part in [np.real, np.imag][: 1 + (values.dtype.kind == "c")]:
            for found, row, keep in zip(part(result).ravel(), part(rows), counted, strict=True):
                row, divisor = row[keep], int(keep.sum()) if name.endswith("mean") else 1
                if not divisor or not np.isfinite(row).all():
                    special = sum(row[~np.isfinite(row)].tolist()) if divisor else np.nan
                    np.testing.assert_equal(found, special)
                    continue
                exact = Fraction(exact_sums(row[None])[0]) / divisor
                slack = len(row) * Fraction(float(abs(row).max(initial=0))) * unit / divisor
                # The total is rounded to 53 bits before it is divided or narrowed.
                slack += abs(exact) / 2**52 if divisor > 1 or dtype != np.float64 else 0
                low, high = round_once(exact - slack, dtype), round_once(exact + slack, dtype)
                assert low <= found <= high, name


class TestSameBits:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_as_on_a_real_gpu(self, backend, dtype):
        recorded = json.loads(Path(__file__).with_name("digests.json").read_text())
        assert digests.digests(backend.put, dtype) == recorded["digests"][dtype]

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("kind", KINDS)
    def test_any_order_layout_and_chunks(self, kind, dtype):
        seed = [list(KINDS).index(kind), DTYPES.index(dtype)]
        random, values = np.random.default_rng(seed), build(kind, dtype)
        axis = [None, 0, 1][sum(seed) % 3]
        model = bits(summary(values, axis))
        for form in eager, in_memory, lazy:
            shuffled = random_layout(random, random.permuted(values, axis=axis))
            array = form(CPU, shuffled, random_chunks(random, values.shape))
            assert bits(summary(array, axis, split_every=random.integers(2, 5))) == model

    @pytest.mark.parametrize(("dtype", "axis", "form"), [("f4", None, in_memory), ("f8", 0, lazy)])
    def test_chunks_on_the_kernels(self, kernels, dtype, axis, form):
        for seed, kind in enumerate(KINDS):
            values = build(kind, dtype)
            shuffled = np.random.default_rng(seed).permuted(values, axis=axis)
            found = summary(form(kernels, shuffled, (8, -1)), axis, split_every=2)
            assert bits(found) == bits(summary(values, axis)), kind

    def test_values_at_the_edges_of_bins(self, backend):
        """Whatever the top bin, the lowest one's ties and the values it drops are the same."""
        powers = np.arange(-24, 0)[:, None] + np.arange(0, -160, -2)
        for start in -940, -40, 1023:
            mantissas = np.resize([1, 1.5, -1.5, 2 - 2.0**-52, -1, 2.5, -1.25], powers.shape)
            values = np.ldexp(mantissas, start + powers)
            values[:, 1:40] = 0
            values[:, 1] = -values[:, 0]
            found = summary(backend.put(values), 1)
            assert bits(found) == bits(summary(lazy(CPU, values[:, ::-1], (-1, 39)), 1))
            assert_within_bound(found, values, 1)

    def test_any_launch_size(self, emulated, monkeypatch):
        values = np.resize(build("full_range", "f4"), 2**17)
        model, grids = mgreduce.sum(values, reproducible=True), set()
        for processors in 1, 3:
            gpu = emulation.Gpu(0, processors)
            monkeypatch.setattr(emulation, "GPUS", [gpu])
            monkeypatch.setattr(emulation._current, "gpu", gpu, raising=False)
            assert computed(mgreduce.sum(emulated.put(values), reproducible=True)) == model
            grids.add(gpu.launches[0].grid)
        assert len(grids) == 2

    def test_any_number_of_workers(self):
        values = build("cancellation", "f8")
        model = bits(summary(values, 0))
        for workers in 1, 3:
            options = {"processes": False, "threads_per_worker": 1, "dashboard_address": None}
            with Client(n_workers=workers, **options) as client:
                array = mgreduce.distribute(da.from_array(values, (2, 40)))
                results = mgreduce.stats(array, NAMES, 0, reproducible=True)
                assert bits(client.gather(client.compute(results))) == model

    def test_across_slabs(self):
        values = np.resize(build("full_range", "f8"), (2**19, 2))
        ascending = np.take_along_axis(values, abs(values).argsort(axis=0), axis=0)
        assert bits(summary(ascending, 0)) == bits(summary(np.asfortranarray(values), 0))

    def test_values_left_out_leave_no_trace(self):
        values = build("cancellation", "f8").ravel()
        padded = np.insert(values, [0, 700, 700], [1e300, np.inf, -1e200])
        model, where = bits(summary(values)), abs(padded) < 1e100
        assert bits(summary(padded, where=where)) == model
        assert bits(summary(np.ma.MaskedArray(padded, ~where))) == model
        assert bits(summary(without_sizes(lazy(CPU, values, 700)))) == model

    def test_every_function(self, backend):
        values = build("cancellation", "f8")[:, :4].copy()
        model = summary(values, 0)
        for name in NAMES:
            found = getattr(mgreduce, name)(values[::-1], 0, reproducible=True)
            assert found.tobytes() == model[name].tobytes()

        array = backend.put(values)
        records = backend.put(values.view([("a", "f8"), ("b", "f8", 3)])[:, 0])
        fields = computed(mgreduce.sum_fields(records, reproducible=True))
        for found in [
            *computed(mgreduce.sum_many([array, array], 0, reproducible=True)),
            computed(mgreduce.sum_packed(array, range(4), 0, reproducible=True)),
            np.append(fields["a"], fields["b"]),
        ]:
            assert found.tobytes() == model["sum"].tobytes()

    def test_default_sum_does_depend_on_the_order(self):
        values = build("cancellation", "f8").ravel()
        assert mgreduce.sum(values) != mgreduce.sum(np.sort(values))


class TestAccuracy:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("kind", KINDS)
    def test_within_the_bound(self, kind, dtype):
        values = build(kind, dtype)
        for axis in None, 1:
            assert_within_bound(summary(values, axis), values, axis)

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
    def test_ordinary_data_is_within_two_ulp_of_fsum(self, dtype):
        random = np.random.default_rng(0)
        rows = [random.normal(size=9999), random.random(9999), random.lognormal(-3, 2, 9999)]
        values = np.array(rows, dtype)
        for found, row in zip(mgreduce.sum(values, 1, reproducible=True), values, strict=True):
            model = math.fsum(row.tolist())
            assert abs(float(found) - model) <= 2 * ulp(model, dtype)

    def test_zero_is_positive(self):
        for values in [-0.0, -0.0], [-1.0, 1.0], []:
            assert mgreduce.sum(np.array(values), reproducible=True).tobytes() == bytes(8)

    def test_no_overflow_on_the_way(self):
        largest = np.finfo("f8").max
        results = summary(np.array([[largest] * 3, [largest, largest, -largest]]), 1)
        assert results["sum"].tolist() == [np.inf, largest]
        assert results["mean"].tolist() == pytest.approx([largest, largest / 3], rel=3e-16)

    def test_initial_and_dtype(self, backend):
        values = backend.put(np.float32([2**60, 1, 2**-20]))
        found = mgreduce.sum(values, dtype="f8", initial=-(2**60), reproducible=True)
        assert computed(found) == 1 + 2**-20

    @pytest.mark.usefixtures("one_thread")
    def test_scratch_memory_is_bounded(self):
        values = np.broadcast_to(np.float32(0.5), 2**23)
        tracemalloc.start()
        try:
            assert mgreduce.sum(values, reproducible=True) == 2**22
            assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
        finally:
            tracemalloc.stop()

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_more_than_2_to_the_32_elements(self, dtype):
        import cupy

        count, usual = 2**32 + 5, Fraction(2047, 1024)
        values = cupy.full(count, float(usual), "f2")
        values[-1] = -60000
        found = computed(mgreduce.sum(values, dtype=dtype, reproducible=True))
        assert found == round_once((count - 1) * usual - 60000, dtype)


class TestLimits:
    @pytest.mark.parametrize("accumulator", [binned.SINGLE, binned.DOUBLE])
    def test_limbs_hold_2_to_the_41_elements(self, accumulator):
        # Some of these have the largest digit there is, wherever the bins' edges lie.
        values = np.ldexp([[2**24 - 1], [1 - 2**24], [1.0]], np.arange(44)).reshape(1, -1)
        state = accumulator.reduce(Slab(values))
        for _ in range(41):
            state = accumulator.merge(state, state)
        np.testing.assert_array_equal(accumulator.value(state), values[0] * 2.0**41)

    @pytest.mark.parametrize("name", NAMES)
    def test_longer_slices_are_refused(self, name):
        function = getattr(mgreduce, name)
        assert function(da.zeros((2**41, 2), chunks=-1), 0, reproducible=True).shape == (2,)
        with pytest.raises(ValueError, match=r"at most 2\*\*41"):
            function(da.zeros(2**41 + 1, chunks=-1), reproducible=True)

    def test_limit_holds_where_sizes_are_unknown(self, monkeypatch, request):
        monkeypatch.setattr(binned, "MOST_ELEMENTS", 6)
        compose.cache_clear()
        request.addfinalizer(compose.cache_clear)
        assert summary(without_sizes(da.ones(6, chunks=4)))["sum"] == 6
        with pytest.raises(ValueError, match=r"at most 2\*\*41"):
            summary(without_sizes(da.ones(7, chunks=4)))

    @pytest.mark.parametrize("dtype", ["i4", "f4"])
    @pytest.mark.parametrize("name", STATISTICS)
    def test_what_is_supported(self, name, dtype):
        function, values = getattr(mgreduce, name), sample(5, dtype)
        if values.dtype.kind not in REFERENCES[name].reproducible_for:
            with pytest.raises(ValueError, match=rf"support {name} of .* supports every"):
                function(values, reproducible=True)
        elif name.removeprefix("nan") in ["var", "std", "rms"]:
            expect(name, values).check(function(values, reproducible=True))
        else:
            assert function(values, reproducible=True) == function(values)

    def test_whatever_is_supported_ignores_the_order_and_the_chunks(self):
        names = [n for n in STATISTICS if "f" in REFERENCES[n].reproducible_for and "arg" not in n]
        # Values that cancel make even a compensated sum depend on the order.
        random = np.random.default_rng(0)
        half = random.normal(size=(40, 20)) * 10.0 ** random.integers(-30, 30, (40, 20))
        values = np.concatenate([half, -half, random.normal(size=(3, 20))])
        shuffled = da.from_array(random.permutation(values), (30, -1))

        def differing(**keywords):
            whole, parts = mgreduce.compute(
                *(mgreduce.stats(array, names, 0, **keywords) for array in (values, shuffled))
            )
            return [name for name in names if whole[name].tobytes() != parts[name].tobytes()]

        assert "sum" in differing()
        assert differing(reproducible=True) == []

    def test_one_statistic_among_others_is_refused(self):
        with pytest.raises(ValueError, match="support skew"):
            mgreduce.stats(np.ones(3), ["max", "skew"], weights=np.ones(3), reproducible=True)
