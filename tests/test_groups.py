"""stats_by and coarsen: each group's value is the plain statistic of its members."""

import itertools
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from forms import computed, counting, device_of, eager, in_memory, lazy, without_sizes
from grouped import assert_by_group, assert_windows
from hypothesis import given, settings
from hypothesis import strategies as st
from references import REFERENCES
from samples import DTYPES, record_field, sample, shifted, whole_numbers

import mgreduce as mg
from mgreduce._backends import moving, sparse
from mgreduce._plan import cohorts

SHAPE, CHUNKS = (11, 6, 20), ((4, 0, 5, 2), (1, 5), (7, 13))
FAMILIES = [
    ["count", "sum", "nanmean", "max", "nanmin", "rms", "any", "ptp"],  # these need no lock
    ["std", "nanvar", "argmax", "nanargmin", "prod", "all"],
    ["skew", "nankurtosis", "average", "count_nonzero", "nansum"],
]
TOO_MANY_FOR_SHARED_MEMORY = 9000


def labels(shape, size, seed=1):
    """With some out of range, and none in the last group."""
    found = np.random.default_rng(seed).integers(-1, size + 1, shape)
    return np.where(found == size - 1, -7, found)


def with_nan(values):
    values = values.copy()
    values[np.random.default_rng(5).random(values.shape) < 0.02] = np.nan
    return values


@pytest.fixture
def narrow_cohorts(monkeypatch):
    """Small arrays take the paths of large ones."""
    monkeypatch.setattr(cohorts, "_LEAST_COHORT_BYTES", 0)
    monkeypatch.setattr(cohorts, "_TRIFLING_SHARE", 0)
    monkeypatch.setattr(sparse, "_LEAST_BYTES", 0)
    cohorts.cohorts_of.cache_clear()
    yield
    cohorts.cohorts_of.cache_clear()


class TestEveryStatistic:
    @pytest.mark.parametrize("by_shape", [SHAPE, (11, 1, 1)], ids=["everywhere", "one axis"])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_on_the_cpu(self, dtype, by_shape):
        values, by = sample(SHAPE, dtype)[:, :2], labels(by_shape, 4)[:, :2]
        values = with_nan(values) if values.dtype.kind in "fc" else values
        refused = {"?": ["ptp"], "c": ["skew", "kurtosis"]}.get(dtype[0], [])
        names = [name for name in REFERENCES if name.removeprefix("nan") not in refused]
        assert_by_group(mg.stats_by(values, by, names, (0, 2), size=4), values, by, 4, (0, 2))

    @pytest.mark.parametrize("size", [5, TOO_MANY_FOR_SHARED_MEMORY])
    @pytest.mark.parametrize(
        ("dtype", "family"), [("f4", 0), ("f4", 1), ("f8", 0), ("f8", 2), ("i8", 0), ("u2", 1)]
    )
    def test_in_the_kernel(self, kernels, dtype, family, size):
        values, by = sample((37, 64), dtype), labels((37, 64), 5).astype("i4")
        values = with_nan(values) if values.dtype.kind == "f" else values
        by[by == 5], by[:9] = size, 2
        found = computed(mg.stats_by(kernels.put(values), by, FAMILIES[family], size=size))
        assert_by_group({name: own[:5] for name, own in found.items()}, values, by, 5)
        for own in found.values():
            np.testing.assert_array_equal(own[4:], own[4])

    def test_complex(self, backend):
        values, by = sample((9, 30), "c8"), labels((9, 30), 3)
        found = mg.stats_by(backend.put(values), by, ["mean", "var", "max"], size=3)
        assert_by_group(computed(found), values, by, 3)


class TestLayouts:
    @pytest.mark.parametrize("form", [eager, in_memory, lazy])
    @pytest.mark.parametrize(
        ("axis", "by_shape"),
        [
            (None, SHAPE),
            (0, SHAPE),
            (2, SHAPE),
            ((1, 2), (1, 6, 20)),
            (0, (11, 1, 1)),
            ((0, 2), (1, 1, 20)),
            ((0, 2), (1, 6, 1)),
        ],
        ids=str,
    )
    def test_axes_and_chunks(self, backend, narrow_cohorts, form, axis, by_shape):
        values, by = sample(SHAPE), labels(by_shape, 4)
        found = mg.stats_by(form(backend, values, CHUNKS), by, ["sum", "argmax"], axis, size=4)
        assert_by_group(computed(found), values, by, 4, axis)

    @pytest.mark.parametrize("axis", [0, 1])
    def test_many_groups_for_each_slice(self, backend, axis):
        size, values = TOO_MANY_FOR_SHARED_MEMORY, whole_numbers((5, 6))
        by = np.random.default_rng(0).choice([0, 17, size - 1], values.shape)
        found = computed(mg.stats_by(backend.put(values), backend.put(by), "sum", axis))["sum"]
        expected = np.stack([(values * (by == own)).sum(axis) for own in range(size)], axis)
        np.testing.assert_array_equal(found, expected, strict=True)

    @pytest.mark.parametrize("by_shape", [(24, 203), (24, 1)], ids=["everywhere", "one axis"])
    @pytest.mark.parametrize(
        "lay_out",
        [
            np.asfortranarray,
            lambda a: shifted(a, 4),
            lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
            record_field,
            lambda a: a.astype(a.dtype.newbyteorder()),
        ],
        ids=["Fortran", "unaligned", "reversed", "field", "swapped"],
    )
    def test_any_memory_layout(self, backend, lay_out, by_shape):
        values, by = sample((24, 203)).round(), labels(by_shape, 3).astype("i4")
        found = mg.stats_by(backend.put(lay_out(values)), lay_out(by), ["sum", "argmin"], size=3)
        assert_by_group(computed(found), values, by, 3)

    @pytest.mark.parametrize("period", [1, 2, 3])
    def test_labels_that_recur(self, backend, period):
        values, by = sample((50, 8)), np.arange(50) // period % 4
        found = mg.stats_by(in_memory(backend, values, (23, 8)), backend.put(by), "mean", 0)
        assert_by_group(computed(found), values, by[:, None], 4, 0)

    def test_labels_on_the_gpu_that_change_in_place(self, kernels):
        values = whole_numbers((6, 1024))
        array, by = kernels.put(values), kernels.put(np.zeros(6, int))
        for now in [0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]:
            moving.assign(by, np.array(now))
            expected = [values[np.equal(now, own)].sum(0) for own in range(2)]
            np.testing.assert_array_equal(
                computed(mg.stats_by(array, by, "sum", 0))["sum"], expected
            )

    @settings(max_examples=150)
    @given(st.data())
    def test_any_chunking(self, data):
        shape = data.draw(st.lists(st.integers(0, 7), min_size=1, max_size=3).map(tuple))
        axis = tuple(data.draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
        by_shape = tuple(data.draw(st.sampled_from([1, n])) for n in shape)
        seed, size = data.draw(st.integers(0, 99)), data.draw(st.integers(1, 6))
        values, by = sample(shape, "f8", seed).round(1), labels(by_shape, size, seed)
        array = da.from_array(values, tuple(data.draw(chunkings(n)) for n in shape))
        array = array.map_blocks(np.copy, meta=values) if data.draw(st.booleans()) else array
        given_by = da.from_array(by, 2) if by.size and data.draw(st.booleans()) else by
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cohorts, "_LEAST_COHORT_BYTES", 0)
            patch.setattr(sparse, "_LEAST_BYTES", 0)
            names = ["sum", "var", "argmax", "min"]
            found = mg.stats_by(array, given_by, names, sorted(axis), size=size, split_every=2)
            assert_by_group(computed(found), values, by, size, axis)


def chunkings(length):
    cuts = st.lists(st.integers(0, length), max_size=3 * (length > 1)).map(sorted)
    return cuts.map(lambda own: tuple(np.diff([0, *own, length]).tolist()))


@pytest.mark.parametrize("by_shape", [(12, 10), (12, 1)], ids=["everywhere", "one axis"])
class TestKeywords:
    VALUES = sample((12, 10))

    def test_where_and_weights(self, backend, by_shape):
        by, where, weights = labels(by_shape, 3), sample((12, 10), "?"), abs(sample((1, 10)))
        array, given = lazy(backend, self.VALUES, 5), {"where": where, "weights": weights}
        found = mg.stats_by(array, by, ["mean", "std", "sum"], size=3, ddof=1, **given)
        assert_by_group(computed(found), self.VALUES, by, 3, ddof=1, **given)

    def test_masked_values(self, backend, narrow_cohorts, by_shape):
        by, values = labels(by_shape, 4), np.ma.array(self.VALUES, mask=sample((12, 10), "?"))
        names, device = ["mean", "count", "argmax", "max"], device_of(backend)
        found = mg.stats_by(da.from_array(values, 5), by, names, 0, size=4, device=device)
        assert_by_group(computed(found), values, by, 4, 0)

    def test_masked_labels_are_left_out(self, by_shape):
        by = np.ma.masked_greater(labels(by_shape, 6), 2)
        found = mg.stats_by(self.VALUES, by, "sum")
        assert type(found["sum"]) is np.ndarray
        assert_by_group(found, self.VALUES, by.filled(-1), 3)

    @pytest.mark.parametrize("form", [eager, in_memory])
    def test_expressions(self, backend, by_shape, form):
        by = labels(by_shape, 6)
        a, key = (mg.lazy(form(backend, own, 5)) for own in (self.VALUES, by))
        found = mg.stats_by(a * a, key // 2, "mean", size=3)
        assert_by_group(computed(found), self.VALUES**2, by // 2, 3)

    def test_bins(self, backend, by_shape):
        by = np.random.default_rng(0).choice([-1, 0, 0.1, 0.5, 2, 2.5, np.nan], by_shape)
        found = mg.stats_by(backend.put(self.VALUES), by, "sum", bins=[0, 0.1, 1, 2])
        groups = np.select([by == 0, by == 0.1, by == 0.5, by == 2], [0, 1, 1, 2], -1)
        assert_by_group(computed(found), self.VALUES, groups, 3)

    def test_keepdims(self, by_shape):
        array, by = da.from_array(self.VALUES[None], 5), labels(by_shape, 3)[None]
        for own in array, self.VALUES[None]:
            found = mg.stats_by(own, by, "sum", (1, 2), size=3, keepdims=True)["sum"]
            assert found.shape == computed(found).shape == (1, 3, 1)

    def test_unknown_chunk_sizes(self, by_shape):
        by = labels(by_shape, 3)
        array, key = (without_sizes(da.from_array(own, 5)) for own in (self.VALUES, by))
        found = mg.stats_by(array, key, ["mean", "argmax"], size=3)
        assert_by_group(computed(found), self.VALUES, by, 3)

    def test_from_a_file(self, backend, narrow_cohorts, tmp_path, by_shape):
        np.save(tmp_path / "a.npy", self.VALUES)
        array, by = mg.open_volume(tmp_path / "a.npy", chunks=5), labels(by_shape, 5)
        found = mg.stats_by(array, by, "mean", 0, size=5, device=device_of(backend))
        assert_by_group(computed(found), self.VALUES, by, 5, 0)

    def test_reproducible(self, backend, by_shape):
        values, by = self.VALUES * np.float32(10) ** labels((12, 10), 9, 3), labels(by_shape, 3)
        groups = np.broadcast_to(by, values.shape)
        expected = [mg.sum(values[groups == own], reproducible=True) for own in range(3)]
        for array in backend.put(values), lazy(backend, values, 5):
            found = computed(mg.stats_by(array, by, "sum", size=3, reproducible=True))["sum"]
            assert found.tobytes() == np.array(expected).tobytes()


class TestEmptyGroups:
    @pytest.mark.parametrize(
        ("dtype", "name", "value", "result"),
        [
            ("i2", "sum", np.nan, "f8"),
            ("i2", "max", -1, "i2"),
            ("u1", "max", -1, "i2"),
            ("u1", "min", 7.0, "u1"),
            ("f4", "mean", 0.1, "f4"),
            ("f4", "argmax", 99, "i8"),
            ("f4", "any", np.nan, "f8"),
        ],
    )
    def test_chosen_value(self, backend, dtype, name, value, result):
        values = whole_numbers(6, dtype)
        array, by = backend.put(values), np.array([0, 0, 0, 0, 0, 0])
        found = computed(mg.stats_by(array, by, name, size=2, empty={name: value}))[name]
        expected = np.array([getattr(np, name)(values), value], result)
        np.testing.assert_array_equal(found, expected, strict=True)

    def test_a_group_of_nan_has_members(self):
        found = mg.stats_by([np.nan, 1], [0, 2], "nansum", empty={"nansum": -5})
        assert found["nansum"].tolist() == [0, -5, 1]

    @pytest.mark.parametrize("form", [eager, lazy])
    @pytest.mark.parametrize("by", [[-1, -1], [[-1, -3]] * 2])
    def test_no_groups_or_no_members(self, backend, form, by):
        array = form(backend, np.ones((2, 2), "f4"), 1)
        assert computed(mg.stats_by(array, by, "sum", 0))["sum"].shape == (0, 2)
        assert computed(mg.stats_by(array, by, "sum", 0, size=1))["sum"].tolist() == [[0, 0]]


@pytest.mark.parametrize("size", [3, TOO_MANY_FOR_SHARED_MEMORY])
@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u8"])
def test_no_label_writes_out_of_bounds(backend, dtype, size):
    info = np.iinfo(dtype)
    wild = [info.min, info.max, -1, size, size + 1, 2**31, 2**32, 2**32 + 1, -(2**32) + 1]
    by = np.array([[1, *(n for n in wild if info.min <= n <= info.max)]] * 2, dtype)
    found = computed(mg.stats_by(backend.put(np.ones(by.shape, "f4")), by, "sum", size=size))
    assert found["sum"].tolist() == [by.ravel().tolist().count(own) for own in range(size)]


def test_as_scipy_measures_labels():
    ndimage = pytest.importorskip("scipy.ndimage")
    image = sample((30, 40, 50), "f8")
    cells, count = ndimage.label(ndimage.gaussian_filter(image, 1.5) > 0.08)
    theirs = {
        "sum": ndimage.sum_labels,
        "mean": ndimage.mean,
        "var": ndimage.variance,
        "min": ndimage.minimum,
        "argmax": lambda *a: np.ravel_multi_index(
            np.transpose(ndimage.maximum_position(*a)), image.shape
        ),
    }
    found = computed(mg.stats_by(da.from_array(image, 17), cells, theirs))
    for name, function in theirs.items():
        expected = function(image, cells, np.arange(count + 1))
        np.testing.assert_allclose(found[name], expected, 1e-11, 1e-12)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"by": np.ones((4, 3))}, TypeError, "float64 values, and labels must be integers"),
        ({"by": np.ones((4, 3), "c8"), "bins": [0, 1]}, TypeError, "Complex values have no bins"),
        ({"by": np.full((4, 3), "a")}, TypeError, "labels of dtype <U1"),
        ({"bins": [0, 2, 1]}, ValueError, "increase monotonically, but 1 follows 2"),
        ({"bins": [0, np.nan]}, ValueError, "increase monotonically"),
        ({"bins": 4}, ValueError, "at least two edges"),
        ({"bins": [0, 1], "size": 2}, ValueError, "size is 2"),
        ({"by": np.ones((3, 3), int)}, ValueError, r"by has shape \(3, 3\), which doesn't"),
        ({"by": np.ones(3, int), "axis": 0}, ValueError, "Shape of by must be consistent"),
        ({"by": np.ones(3, int)}, TypeError, "Axis must be specified"),
        ({"by": da.ones((4, 3), dtype=int)}, ValueError, "Pass their number as size"),
        ({"size": -1}, ValueError, "size must be 0 or more"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"size": 10**13}, MemoryError, "take 80,000,000,000,000 bytes"),
        ({"by": np.arange(4) << 50, "axis": 0}, MemoryError, "bytes"),
        ({"empty": {"mean": 0}}, ValueError, "empty names 'mean'"),
        ({"empty": 0}, TypeError, "empty must map names to values"),
    ],
)
@pytest.mark.parametrize("a", [np.ones((4, 3), "f4"), da.ones((4, 3), dtype="f4", chunks=2)])
def test_bad_groups_raise_at_the_call(a, keywords, error, message):
    with pytest.raises(error, match=message):
        mg.stats_by(a, names="sum", **{"by": np.ones((4, 3), int)} | keywords)


class TestWindows:
    @pytest.mark.parametrize("form", [eager, in_memory, lazy])
    @pytest.mark.parametrize(
        ("name", "factors", "boundary"),
        [
            ("mean", {1: 2, 2: 2}, "exact"),
            ("mean", {0: 2, 1: 4, 2: 3}, "pad"),
            ("argmax", {0: 3, 2: 6}, "trim"),
            ("std", {0: 10}, "pad"),
        ],
    )
    def test_across_chunks(self, backend, narrow_cohorts, form, name, factors, boundary):
        values = sample(SHAPE).round(1)
        found = mg.coarsen(form(backend, values, CHUNKS), factors, name, boundary=boundary)
        assert_windows(computed(found), name, values, factors, boundary)

    @pytest.mark.parametrize("name", REFERENCES)
    def test_every_statistic(self, name):
        values, where = with_nan(sample((7, 9))), sample((7, 9), "?")
        given = {"boundary": "pad", "where": where}
        if "weights" in REFERENCES[name].keywords:
            given["weights"] = abs(sample((7, 1)))
        found = mg.coarsen(values, {0: 2, -1: 2}, name, **given)
        assert_windows(found, name, values, {0: 2, 1: 2}, **given)

    @settings(max_examples=150)
    @given(st.data())
    def test_any_chunking(self, data):
        shape = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3).map(tuple))
        factors = data.draw(st.dictionaries(st.sampled_from(range(len(shape))), st.integers(1, 14)))
        boundary, values = data.draw(st.sampled_from(["trim", "pad"])), sample(shape, "f8").round()
        array = da.from_array(values, tuple(data.draw(chunkings(n)) for n in shape))
        array = array.map_blocks(np.copy, meta=values) if data.draw(st.booleans()) else array
        name = data.draw(st.sampled_from(["var", "argmin", "sum"]))
        found = mg.coarsen(-array, factors, name, boundary=boundary)
        assert_windows(computed(found), name, -values, factors, boundary)
        for block, shape in zip(
            found.blocks.ravel(), itertools.product(*found.chunks), strict=True
        ):
            assert computed(block).shape == shape

    def test_from_a_file(self, backend, narrow_cohorts, tmp_path):
        np.save(tmp_path / "a.npy", values := sample(SHAPE))
        array, factors = mg.open_volume(tmp_path / "a.npy", chunks=5), {0: 2, 2: 3}
        found = mg.coarsen(array, factors, "max", boundary="pad", device=device_of(backend))
        assert_windows(computed(found), "max", values, factors, "pad")

    @pytest.mark.parametrize("boundary", ["trim", "pad"])
    @pytest.mark.usefixtures("one_thread")
    def test_no_copy_of_the_input(self, boundary):
        values = np.ones((255, 257, 259), "f4")
        found, peak = with_peak(lambda: mg.coarsen(values, {0: 2, 1: 2, 2: 2}, boundary=boundary))
        assert (found == 1).all() and peak < found.nbytes + values.nbytes / 4

    @pytest.mark.parametrize(
        ("factors", "keywords", "error", "message"),
        [
            ({0: 3}, {}, ValueError, "Windows of 3 don't divide axis 0, of length 4"),
            ({0: 0}, {}, ValueError, "must be 1 or more"),
            ({0: 2.0}, {}, TypeError, "must be an integer"),
            ({2: 2}, {}, np.exceptions.AxisError, "factors"),
            ({0: 2, -2: 2}, {}, ValueError, "repeated axis"),
            ((2, 2), {}, TypeError, "must map axes to lengths"),
            ({0: 2}, {"boundary": "wrap"}, ValueError, "boundary must be"),
            ({0: 2}, {"name": np.mean}, TypeError, "name must be one statistic"),
        ],
    )
    def test_bad_windows_raise_at_the_call(self, factors, keywords, error, message):
        with pytest.raises(error, match=message):
            mg.coarsen(da.ones((4, 3), chunks=2), factors, **keywords)


def with_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class TestCosts:
    @pytest.mark.parametrize("by_shape", [(12, 10), (12, 1)], ids=["everywhere", "one axis"])
    def test_results_share_one_read(self, narrow_cohorts, by_shape):
        (array, calls), by = counting(sample((12, 10)), 5), labels(by_shape, 7)
        results = [mg.stats_by(array, by, name, 0, size=7) for name in ("mean", "max")]
        results += [mg.stats_by(array, by[::-1], "mean", 0, size=7)]
        assert not calls
        mean, most, other = mg.compute(*results)
        assert len(calls) == array.npartitions
        assert_by_group(mean | most, sample((12, 10)), by, 7, 0)
        assert_by_group(other, sample((12, 10)), by[::-1], 7, 0)

    def test_day_of_year_of_forty_years_in_bounded_memory(self):
        days = np.arange("1981-01-01", "2021-01-01", dtype="M8[D]")
        day = (days - days.astype("M8[Y]")).astype(int)
        months = tuple(np.unique(days.astype("M8[M]"), return_counts=True)[1].tolist())
        column = da.from_array(day.astype("f4"), (months,))[:, None]
        fields = column.map_blocks(np.repeat, 8192, 1, chunks=(months, 8192), dtype="f4")
        mean = mg.stats_by(fields, day, "mean", 0)["mean"]
        found, peak = with_peak(lambda: mean.compute(num_workers=2))
        assert (found == np.arange(366)[:, None]).all()
        assert peak < fields.nbytes / 4

    def test_a_long_axis_is_resampled_in_cohorts(self):
        steps = da.zeros((200_000, 900), chunks=(4000, -1), dtype="f4")
        found = mg.stats_by(steps, np.arange(200_000) // 4, "mean", 0)["mean"]
        assert max(found.chunks[0]) <= 2000

    def test_labels_that_jump_about_leave_chunks_whole(self):
        steps, by = da.zeros((4000, 4096), chunks=(20, -1)), labels(4000, 800)
        assert len(mg.stats_by(steps, by, "mean", 0)["mean"].dask) < 8 * steps.npartitions

    def test_partials_hold_the_groups_that_they_met(self):
        size, step = 10**7, 10**7 // 200
        by = (da.arange(200 * 8, chunks=8) // 8 * step).map_blocks(np.copy)
        total = mg.stats_by(da.ones(by.shape, chunks=8), by, "count", size=size)["count"]
        sizes = []
        with dask.callbacks.Callback(
            posttask=lambda _, made, *__: sizes.append(dask.sizeof.sizeof(made))
        ):
            found = dask.compute(total, scheduler="sync")[0]
        assert (found[::step] == 8).all() and found.sum() == by.size
        assert sum(sizes) < 3 * found.nbytes


class TestListsOfElements:
    """States that take no atomic operation, in blocks whose lists fill up several times."""

    NAMES, SIZE = FAMILIES[1], 300

    def mixed_labels(self, shape):
        """Scattered labels, long and short runs, and a background, each in a quarter of a row."""
        by, quarter = labels(shape, self.SIZE).astype("i4"), shape[-1] // 4
        places = np.arange(quarter)
        by[..., :quarter], by[..., -quarter:] = places // 1500, places // 11 % 290
        by[..., quarter : 2 * quarter] *= sample(quarter, "?")
        return by

    def far_from_zero(self, by):
        """Each group has a large mean of its own, and three have a value that isn't finite."""
        values = (sample(by.shape, "f8").round(1) + 3000.0 * by * (-1) ** abs(by)).astype("f4")
        for group, value in enumerate([np.nan, np.inf, -np.inf], 1):
            values.flat[np.flatnonzero(by == group)[-2]] = value
        return values

    def assert_right(self, found, values, by):
        with np.errstate(invalid="ignore"):
            for group in range(self.SIZE - 1):
                [places] = np.nonzero(by == group)
                members = values[places].astype("g")
                for name in "std", "nanvar":
                    expected = getattr(np, name)(members) if len(places) else np.nan
                    np.testing.assert_allclose(found[name][group], expected, 2**-23)
                for name in "argmax", "nanargmin":
                    expected = places[getattr(np, name)(members)] if len(places) else -1
                    assert found[name][group] == expected

    def test_of_one_array(self, kernels):
        by = self.mixed_labels((200_003,))
        values = self.far_from_zero(by)
        found = mg.stats_by(kernels.put(values), kernels.put(by), self.NAMES, size=self.SIZE)
        self.assert_right(computed(found), values, by)

    @pytest.mark.usefixtures("as_if_large")
    def test_of_columns_in_uneven_chunks(self, kernels):
        by = self.mixed_labels((5, 6001)).T.copy()
        values, chunks = self.far_from_zero(by), ((4000, 0, 1, 2000), 5)
        array, key = (in_memory(kernels, each, chunks) for each in (values, by))
        found = computed(mg.stats_by(array, key, self.NAMES, 0, size=self.SIZE))
        for n in range(5):
            self.assert_right({name: found[name][:, n] for name in found}, values[:, n], by[:, n])

    @pytest.mark.parametrize("axis", [None, 0, 1])
    @pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
    def test_they_fit_shared_memory_or_give_way(self, dry_gpu, dtype, axis):
        values, by = dry_gpu.empty((2048, 1024), dtype), dry_gpu.empty((2048, 1024), "i4")
        for size in 2, 30, 250, 1000, 1400, 2500:
            mg.stats_by(values, by, "std", axis, size=size)
        assert "ListedGroups" in dry_gpu.launches[0].source
        assert max(dry_gpu.shared_bytes_used) <= dry_gpu.shared_bytes

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    def test_reproducible_bits(self, dtype):
        cupy, by = pytest.importorskip("cupy"), self.mixed_labels((1_200_000,))
        values, given = (
            self.far_from_zero(by).astype(dtype),
            {"size": self.SIZE, "reproducible": True},
        )
        found = computed(mg.stats_by(cupy.asarray(values), by, ["sum", "var"], **given))
        for name, expected in mg.stats_by(values, by, ["sum", "var"], **given).items():
            assert found[name].tobytes() == expected.tobytes()


@pytest.mark.gpu
class TestThreadsThatMeet:
    """Only a real GPU can show a lost update."""

    @pytest.mark.parametrize("names", [["count", "sum", "max"], ["count", "var", "argmax"]])
    @pytest.mark.parametrize(
        ("size", "hot"), [(3, 0), (1000, 0.5), (5000, 0), (300_000, 0), (300_000, 0.9), (10**6, 1)]
    )
    def test_contended_groups(self, names, size, hot):
        cupy, random = pytest.importorskip("cupy"), np.random.default_rng(0)
        values = whole_numbers(3_000_001, "f8")
        by = np.where(random.random(values.shape) < hot, 1, random.integers(0, size, values.shape))
        found = computed(mg.stats_by(cupy.asarray(values), cupy.asarray(by), names, size=size))
        counts, sums = np.bincount(by, minlength=size), np.bincount(by, values, size)
        order = np.lexsort((-values, by))
        firsts = order[np.searchsorted(by[order], np.arange(size)).clip(max=len(by) - 1)]
        with np.errstate(all="ignore"):
            expected = {
                "count": counts,
                "sum": sums,
                "max": np.where(counts, values[firsts], np.nan),
                "var": (np.bincount(by, values**2, size) * counts - sums**2) / counts**2,
                "argmax": np.where(counts, firsts, -1),
            }
        for name, own in found.items():
            np.testing.assert_allclose(own, expected[name], 1e-13)

    @pytest.mark.parametrize("size", [2, 10**5])
    def test_small_values_after_a_large_one(self, size):
        cupy = pytest.importorskip("cupy")
        values, by = np.full(2**22, 0.1), np.arange(2**22) % 2
        values[:2] = 1e15
        found = computed(mg.stats_by(cupy.asarray(values), cupy.asarray(by), "sum", size=size))
        np.testing.assert_allclose(found["sum"][:2], 1e15 + 0.1 * (2**21 - 1), 1e-15)

    @pytest.mark.parametrize("bins", [4, 10**5])
    def test_counts_past_32_bits(self, bins):
        cupy = pytest.importorskip("cupy")
        values = cupy.ones(2**32 + 5, "u1")
        values[-2:] = 0
        counts = computed(mg.histogram(values, bins, (0, 1))[0])
        assert (counts[0], counts[-1], counts.sum()) == (2, 2**32 + 3, 2**32 + 5)
