"""Quantiles of long slices on a GPU are exact, whether or not their sample misleads."""

import emulation
import numpy as np
import pytest
from forms import computed
from samples import sample, shifted
from test_quantiles import awkward

import mgreduce as mg
from mgreduce._backends.cuda import selection, sieving
from mgreduce._plan import strips

pytestmark = [
    pytest.mark.usefixtures("as_if_large"),
    pytest.mark.filterwarnings("ignore:All-NaN slice", "ignore:Quantile of an empty"),
]
SPREADS = {
    "normal": lambda a: a,
    "sorted": np.sort,
    "periodic": lambda a: np.resize(a[:16], a.shape),
    "constant": np.ones_like,
    "tied": np.floor,
    "both zeros": lambda a: a * 0,
    "NaN": lambda a: np.where(a > 0.5, np.nan, a),
    "few values": lambda a: np.where(a > 2.5, a, np.nan),
    "no values": lambda a: a * np.nan,
    "ends of the dtype": lambda a: awkward(a.shape, a.dtype),
}


def every_spread(length, dtype="f4"):
    return np.stack([make(sample(length, dtype, 1)) for make in SPREADS.values()])


def midpoints(rows, q, where=True):
    """For each q and row, from a sort in which -0 comes before +0. NaN is left out."""
    found = np.full((len(q), len(rows)), np.nan)
    for number, chosen in enumerate(where & (rows == rows)):
        if len(row := rows[number, chosen].astype(float)):
            row, position = row[np.lexsort([~np.signbit(row), row])], np.multiply(q, len(row) - 1)
            low, high = row[np.floor(position).astype(int)], row[np.ceil(position).astype(int)]
            found[:, number] = np.where(abs(low) > 1e300, low / 2 + high / 2, (low + high) / 2)
    return found


@np.errstate(all="ignore")
def assert_exact(array, rows, q, axis, chosen=True, **keywords):
    found = computed(mg.nanquantile(array, q, axis, method="midpoint", **keywords))
    right = midpoints(rows, q, chosen).astype(found.dtype).reshape(found.shape)
    assert repr(found.tolist()) == repr(right.tolist())  # which tells the zeros apart


@pytest.fixture(params=["in one block", "in many blocks"])
def sieved(request, monkeypatch):
    """Short slices are sieved as long ones are."""

    def way_to_select(quantiles, slices, _processors, shared_bytes):
        if request.param == "in one block":
            return sieving.Sieving.in_one_block(quantiles, slices, shared_bytes) or pytest.fail()
        return sieving.Sieving.split(quantiles, slices) or pytest.fail()

    monkeypatch.setattr(sieving, "_MOST_SCRATCH_SHARE", np.inf)
    monkeypatch.setattr(selection, "way_to_select", way_to_select)


MISHAPS = {
    "a sample that is right": {"_STAGED_BYTES": 4 << 10},  # which many blocks overflow
    "brackets that miss": {"_DEVIATIONS": 0, "_DEVIATIONS_IN_BLOCK": 0.5},
    "brackets that overflow": {
        "_DEVIATIONS": 1000,
        "_DEVIATIONS_IN_BLOCK": 1000,
        "_most_inside": lambda *_: 1,
    },
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_any_spread_of_values(kernels, sieved, monkeypatch, mishap):
    for name, value in MISHAPS[mishap].items():
        monkeypatch.setattr(sieving, name, value)
    rows = every_spread(1000)
    assert_exact(kernels.put(rows.T.copy()), rows, [0.5], 0)


@pytest.mark.parametrize("sieved", ["in many blocks"], indirect=True)
def test_one_read_is_enough_for_any_spread(emulated, sieved, monkeypatch):
    """The array is spoiled after its sample and one read, which any further read would show."""
    rows = every_spread(1000)
    array, reads, launch = emulated.put(rows.T.copy()), [], emulation.Kernel.launch

    def spoiling(kernel, *arguments):
        launch(kernel, *arguments)
        reads.append("Collect" in emulation.GPUS[0].launches[-1].source)
        if sum(reads) == 2:
            array.view(np.ndarray)[...] = 77

    monkeypatch.setattr(emulation.Kernel, "launch", spoiling)
    assert_exact(array, rows, [0.5], 0)
    assert sum(reads) == 2


def test_the_ends_of_integers_under_a_mask_in_chunks(kernels, sieved, monkeypatch):
    monkeypatch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", np.inf)
    rows, where = shifted(awkward((2, 3001), "i4"), 4), sample((2, 3001), "?")
    array, mask = (kernels.chunked(each, (2, 700)) for each in (rows, where))
    assert_exact(~array, ~rows, [0, 0.5, 1], 1, where, where=mask)


def test_a_nan_spoils_its_slice(kernels, sieved):
    columns = sample((1000, len(SPREADS)))
    columns[567, 3] = np.nan
    found = computed(mg.quantile(kernels.put(columns), 0.2, 0, method="lower"))
    np.testing.assert_array_equal(found, np.quantile(columns, 0.2, 0, method="lower"))


@pytest.mark.parametrize(
    ("shape", "dtype", "axis", "launches"),
    [
        ((2**27,), "f4", None, 8),
        ((2**26,), "f8", None, 14),
        ((14_600, 9000), "f4", 0, 1),
        ((4000, 40_000), "f4", 1, 1),
    ],
    ids=str,
)
def test_long_slices_are_sieved(dry_gpu, shape, dtype, axis, launches):
    array = dry_gpu.empty(shape, dtype)
    mg.median(array, axis)
    assert ["sieve.cuh" in each.source for each in dry_gpu.launches] == [True] * launches
    assert "once, and a sample" in mg.explain(array, axis, names="median")


@pytest.mark.parametrize(("shape", "count"), [((2**19, 256), 5), ((150_000, 2000), 1)])
def test_columns_that_a_block_would_read_narrowly_take_digits(dry_gpu, shape, count):
    mg.quantile(dry_gpu.empty(shape, "f4"), np.linspace(0.1, 0.9, count), 0)
    assert "narrow.cuh" in dry_gpu.launches[-1].source


@pytest.mark.gpu
@pytest.mark.parametrize("deviations", [sieving._DEVIATIONS, 0])
class TestLargeOnAGpu:
    @pytest.fixture(autouse=True)
    def put(self, monkeypatch, deviations):
        monkeypatch.setattr(sieving, "_DEVIATIONS", deviations)
        monkeypatch.setattr(sieving, "_DEVIATIONS_IN_BLOCK", deviations * 0.7)
        return pytest.importorskip("cupy").asarray

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
    def test_few_slices(self, put, dtype):
        rows = every_spread(1_500_001, dtype)
        assert_exact(put(rows), rows, [0.5], 1)

    def test_few_columns(self, put):
        rows = every_spread(1_000_000)
        assert_exact(put(rows.T.copy()), rows, [0.001, 0.5], 0)

    @pytest.mark.parametrize(
        ("shape", "dtype"), [((14_600, 2001), "u1"), ((8000, 2001), "i8"), ((2 * 10**6, 2), "u2")]
    )
    def test_integers(self, put, shape, dtype):
        columns = awkward(shape, dtype)
        found = mg.quantile(put(columns), 0.4, 0, method="higher").get()
        np.testing.assert_array_equal(found, np.quantile(columns, 0.4, 0, method="higher"))

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
    def test_many_columns(self, put, dtype):
        rows, shares = every_spread(14_600, dtype), [0.5]
        found = mg.nanquantile(put(np.tile(rows.T, 301)), shares, 0, method="midpoint").get()
        with np.errstate(all="ignore"):
            right = np.tile(midpoints(rows, shares), 301).astype(found.dtype)
        np.testing.assert_array_equal(found, right)
