"""Variances, covariances and weighted statistics under `reproducible=True`."""

import dask.array as da
import numpy as np
import pytest
from digests import KINDS, SHAPE, build, digest
from forms import computed, counting
from problems import hard_rows
from references import assert_statistics, expect, expect_pair
from samples import sample
from test_trends import assert_within_bounds, noisy_lines

import mgreduce as mg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = ["var", "nanstd", "rms", "nanmean"]


def hard(dtype, order=1):
    """Rows of every kind that trips a binned sum up, and then rows with a large mean."""
    rows = [build(kind, dtype)[:8] for kind in [*KINDS][::order]]
    return np.concatenate([*rows, build("ordinary", dtype)[:8] + 1000])


WEIGHTS = abs(np.concatenate([build(kind, "f4") for kind in ["ordinary", "ties"] * 2])[:88])
TIMES = 2**62 + 1001 * np.arange(SHAPE[1]) * np.arange(-44, 44)[:, None]
# A call of two arrays, those arrays, and the start of its results' digest, which must never change.
CALLS = {
    "float32": (
        lambda a, b: mg.stats(a, NAMES, 1, where=b, reproducible=True),
        (hard("f4"), WEIGHTS < 4),
        "c93a940eec406846",
    ),
    "float64": (
        lambda a, _: {"var": mg.var(a, 1, reproducible=True)},
        (hard("f8"), TIMES),
        "41f7c8549f9d03c5",
    ),
    "weighted complex": (
        lambda a, b: mg.stats(a, ["nanvar", "mean"], 1, weights=b, reproducible=True),
        (hard("c16"), WEIGHTS),
        "c8dbe20294a61629",
    ),
    "complex weights": (
        lambda a, b: mg.stats(a, ["sum", "mean"], 1, weights=b, reproducible=True),
        (hard("c16"), hard("c8", -1)),
        "17f719b0bc1e3229",
    ),
    "pairs": (
        lambda a, b: mg.nanlinregress(a, b, 1, reproducible=True),
        (TIMES, hard("f8")),
        "46c2a88d96fbb0f6",
    ),
}


def digest_of(results):
    return digest(computed(results).values())[:16]


class TestSameBits:
    @pytest.mark.parametrize("case", CALLS)
    def test_on_every_back_end(self, backend, case):
        call, arrays, recorded = CALLS[case]
        assert digest_of(call(*map(backend.put, arrays))) == recorded

    def test_compiled(self, compiled):
        call, arrays, recorded = CALLS["float64"]
        assert digest_of(call(*arrays)) == recorded

    @pytest.mark.parametrize("case", CALLS)
    def test_any_order_and_chunks_and_either_array_lazy(self, case):
        call, arrays, recorded = CALLS[case]
        order = np.random.default_rng(0).permutation(SHAPE[1])
        a, b = (array[:, order] for array in arrays)
        assert digest_of(call(da.from_array(a, (-1, 33)), b)) == recorded
        assert digest_of(call(np.asfortranarray(a), da.from_array(b, (50, 50)))) == recorded

    @pytest.mark.parametrize("weighted", [False, True])
    def test_groups_and_windows_are_reductions_of_their_values(self, weighted):
        values, labels = 1e9 + sample(12, "f8"), np.arange(12) % 3
        weights = abs(sample(12, "f8", 1)) if weighted else None

        def plain(*parts):
            given = [{"weights": weights[part]} if weighted else {} for part in parts]
            pairs = zip(parts, given, strict=True)
            return [mg.std(values[part], reproducible=True, **more) for part, more in pairs]

        array, keywords = da.from_array(values, 5), {"weights": weights, "reproducible": True}
        for by in labels, da.from_array(labels, 5):
            found = mg.stats_by(array, by, "std", size=3, **keywords)["std"]
            assert computed(found).tolist() == plain(*(labels == n for n in range(3)))
        found = mg.rolling(array, 4, "std", **keywords)
        assert computed(found)[3:].tolist() == plain(*(slice(n, n + 4) for n in range(9)))

    def test_complex_products(self):
        a, b = build("ordinary", "c16"), build("cancellation", "c16")
        model = mg.vdot(a, b, 1, reproducible=True)
        assert (abs(model - (a.conj() * b).sum(1)) < 1e-14 * abs(a * b).sum(1)).all()
        found = mg.tensordot(da.from_array(a.conj(), 17), b[0], 1, reproducible=True)
        assert computed(found)[0] == model[0]

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_large_arrays_on_a_gpu(self, dtype):
        import cupy

        values = (1000 + sample((1100, 1024), "f8")).astype(dtype)
        found = computed(mg.var(cupy.asarray(values), 0, reproducible=True))
        assert found.tobytes() == mg.var(values, 0, reproducible=True).tobytes()


class TestAccuracy:
    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "u1", "i4", "i8", "u8"])
    @pytest.mark.parametrize("weighted", [False, True])
    def test_hard_rows(self, dtype, weighted):
        values = hard_rows(dtype, 6)
        keywords = {"weights": WEIGHTS[24:25, :6]} if weighted else {}
        results = mg.stats(values, NAMES, 1, reproducible=True, **keywords)
        assert_statistics(results, values, 1, **keywords)
        for name in ["cov", "nancorr"] * (dtype != "c8"):
            arrays = values, np.roll(values, 3, 0)[:, ::-1]
            found = getattr(mg, name)(*arrays, 1, reproducible=True, **keywords)
            expect_pair(name, *arrays, 1, **keywords).check(found)

    def test_a_large_mean(self):
        values = da.from_array(1e9 + np.array([0, 1.0] * 3), 4)
        assert computed(mg.var(values, reproducible=True)) == 0.25

    @pytest.mark.parametrize("value", [np.float32(291.7), 0.1, 1e300, 3e-300, 2**63 - 1])
    def test_a_constant_gives_exactly_zero(self, value):
        values = np.full(300, value)
        for weights in None, np.exp(-np.arange(300.0)):
            assert mg.std(values, weights=weights, reproducible=True) == 0
            assert mg.cov(values, np.arange(300), weights=weights, reproducible=True) == 0

    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_one_of_many_differs_in_its_last_bit(self, dtype):
        values = np.full(2**15, 1e10 / 3, dtype)
        values[7] += (step := np.spacing(values[0]))
        right = float(step) ** 2 * (2**15 - 1) / 2**30
        assert mg.var(values, reproducible=True) == right

    def test_squares_beyond_float64(self):
        values = np.array([1, 1 + 2.0**-50]) * 2.0**550
        assert mg.std(values, reproducible=True) == 2.0**499
        assert mg.var(values * 2.0**400, reproducible=True) == np.inf

    def test_weights_of_any_size(self):
        values, weights = np.tile(1e8 + sample(8, "f8"), (4, 1)), abs(sample((4, 8), "f8", 1))
        values[:, 0], weights[:, 0] = 1e150, [0, 1e-300, 0, 0]
        weights[2] *= 1e-200
        weights[3, 5] = 1e40
        found = mg.var(values, 1, weights=weights, reproducible=True)
        expect("var", values, 1, weights=weights).check(found)

    def test_keywords(self):
        values, weights = np.ma.masked_less(sample((5, 7), "f8"), 0), abs(sample(7, "f8", 1))
        values[0] = np.ma.masked
        for more in {"ddof": 1.5}, {"mean": np.full((5, 1), 0.3)}:
            found = mg.var(values, 1, weights=weights, reproducible=True, **more)
            expect("var", values, 1, weights=weights[None], **more).check(found)
        found = mg.average(values.data, 1, weights=weights, returned=True, reproducible=True)
        np.testing.assert_allclose(found, np.average(values.data, 1, weights, True), rtol=1e-13)

    def test_lines(self):
        times = 1.7e9 + np.arange(50.0)
        for line in noisy_lines(times, "f8"):
            assert_within_bounds(mg.nanlinregress(times, line, reproducible=True), times, line)
        assert mg.corr(times, times, reproducible=True) == 1


@pytest.mark.parametrize("length", [3, 12, 300])
def test_scans_of_the_largest_states_fit_shared_memory(dry_gpu, length):
    values, weights = (dry_gpu.empty((2, length), dtype) for dtype in ("c16", "u1"))
    mg.rolling(values, 10, "var", weights=weights, reproducible=True)
    assert max(dry_gpu.shared_bytes_used) <= 48 << 10


def test_one_read():
    values, reads = counting(sample(9, "f8"), 3)
    computed(mg.stats(values, NAMES, weights=np.arange(9.0), reproducible=True))
    assert len(reads) == 3


@pytest.mark.parametrize(("dtype", "bits"), [("f4", 41), ("f8", 37)])
def test_longer_slices_are_refused(dtype, bits):
    assert mg.var(da.zeros(2**bits, chunks=-1, dtype=dtype), reproducible=True).shape == ()
    with pytest.raises(ValueError, match=rf"at most 2\*\*{bits}"):
        mg.var(da.zeros(2**bits + 1, chunks=-1, dtype=dtype), reproducible=True)


def test_bad_weights_are_refused():
    with pytest.raises(ValueError, match="must not be negative"):
        mg.var(np.ones(2), weights=[2, -1], reproducible=True)
    with pytest.raises(ZeroDivisionError, match="sum to zero"):
        mg.average(np.ones(2), weights=[1, -1], reproducible=True)
