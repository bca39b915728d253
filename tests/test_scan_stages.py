"""Scans of Dask arrays on local schedulers: their values, chunks, tasks, reads and memory."""

import tracemalloc
from collections import Counter
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import added_tasks, lazy
from dask.callbacks import Callback
from numpy.testing import assert_allclose, assert_array_equal
from scanned import CASES, RandomScan, check_case, random_chunks, rolled, spells, windowed

import mgreduce as mg

VALUES = np.random.default_rng(0).integers(0, 9, (24, 5, 6)).astype("f8")
CHUNKS = (4, 5, 3)


@pytest.fixture(params=["in process", "lazy", "file"])
def make(request, tmp_path):
    def from_file(values, chunks):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", values)
        if isinstance(chunks, tuple) and isinstance(chunks[0], tuple):  # a file has no empty ones
            chunks = tuple(tuple(filter(None, axis)) for axis in chunks)
        return mg.open_volume(path, chunks=chunks)

    return {"in process": da.from_array, "lazy": lazy, "file": from_file}[request.param]


@pytest.fixture
def small_chunks():
    """Output chunks don't grow, as they don't where the chunks are large."""
    with dask.config.set({"array.chunk-size": 1}):
        yield


@pytest.mark.parametrize("name", CASES)
def test_cases(name, make, small_chunks):
    check_case(name, make)


@pytest.mark.parametrize("name", ["any statistic", "a spike", "runs cross chunks"])
def test_cases_on_each_back_end(name, backend, small_chunks):
    check_case(name, backend.chunked)


@pytest.mark.parametrize("seed", range(40))
def test_random_scans(seed, make):
    with dask.config.set({"array.chunk-size": [1, 200, "1MiB"][seed // 3 % 3]}):
        scan = RandomScan(seed, make)
        scan.check(mg.compute)
        scan.check(dask.compute)


def test_building_computes_nothing_and_each_block_has_its_declared_shape(make):
    a = make(VALUES, CHUNKS)
    with Callback(start=lambda _: pytest.fail("a graph ran")):
        results = mg.cumsum(a, 0), mg.rolling(a, 3, "sum", 0)
    for result, right in zip(results, (VALUES.cumsum(0), rolled(VALUES, 3)), strict=True):
        assert result.chunks == a.chunks
        assert_array_equal(result.blocks[2, 0, 1].compute(), right[8:12, :, 3:])


@pytest.mark.parametrize(
    ("shape", "chunks"), [((0, 4), 2), ((4, 0), 2), ((4, 1), (2, (0, 1, 0))), ((1,), ((0, 1, 0),))]
)
def test_empty_arrays_and_chunks(shape, chunks, small_chunks):
    a = da.from_array(values := np.ones(shape), chunks)
    results = mg.cumsum(a, 0), mg.rolling(a, 2, "sum", 0)
    for result, right in zip(results, (values.cumsum(0), rolled(values, 2)), strict=True):
        assert result.chunks == a.chunks
        assert_array_equal(result.compute(), right, strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_an_array_with_empty_chunks_or_no_elements_is_flattened(seed):
    random = np.random.default_rng(seed)
    values = random.integers(9, size=random.integers(0, 5, 2 + seed % 2))
    a = da.from_array(values, random_chunks(random, values.shape))
    assert_array_equal(mg.cumsum(a).compute(), values.cumsum(), strict=True)
    assert_array_equal(mg.cumsum(values, where=a > 3).compute(), (values * (values > 3)).cumsum())


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unknown_chunk_sizes_are_refused(axis):
    a = da.ones((4, 3), chunks=2)
    with pytest.raises(ValueError, match="cumsum needs to know the chunks' sizes"):
        mg.cumsum(a[a[:, 0] > 0], axis)


def test_masks_and_weights(small_chunks):
    masked, weights = np.ma.masked_equal(VALUES, 3), np.arange(1.0, 25)
    a = da.from_array(masked, CHUNKS, asarray=False)
    found = mg.cumsum(a, 0).compute()
    assert_array_equal(found.mask, masked.mask)
    assert_array_equal(found.filled(-1), masked.cumsum(0).filled(-1))
    found = mg.rolling(a, 3, "sum", 0, min_count=0).compute()
    assert_array_equal(np.ma.filled(found, 0), windowed(masked.filled(0), np.sum, 0, 2))
    found = mg.rolling(lazy(VALUES, CHUNKS), 3, "mean", 0, weights=weights).compute()
    weights = weights[:, None, None]
    assert_allclose(found, rolled(VALUES * weights, 3) / rolled(weights, 3), rtol=1e-14)


def test_chunks_of_another_dtype_than_declared_take_the_steps_one_by_one(small_chunks):
    a = da.from_array(VALUES.astype("i1"), CHUNKS)
    a = da.Array(a.dask, a.name, a.chunks, dtype="i8") * 100
    wrapped = VALUES.astype("i1") * 100
    assert_array_equal(mg.cumsum(a, 0).compute(), wrapped.cumsum(0))
    assert_array_equal(mg.rolling(a, 3, "sum", 0).compute(), rolled(wrapped, 3))


def test_a_chunk_of_another_shape_than_declared_is_refused(small_chunks):
    a = lazy(VALUES, CHUNKS).map_blocks(lambda chunk: chunk[1:], dtype="f8")
    for result in mg.cumsum(a, 0), mg.rolling(a, 2, "sum", 0):
        with pytest.raises(ValueError, match="A chunk has shape"):
            result.compute()


def test_reproducible_bits_do_not_depend_on_the_chunks(small_chunks):
    random = np.random.default_rng(1)
    values = random.normal(size=(30, 3)) * 10.0 ** random.integers(-8, 8, (30, 3))
    for call in partial(mg.cumsum, axis=0), partial(mg.rolling, window=6, axis=0):
        right = call(values, reproducible=True).tobytes()
        for _ in range(4):
            a = da.from_array(values, random_chunks(random, values.shape))
            assert call(a, reproducible=True).compute().tobytes() == right


@pytest.mark.parametrize("size", [1, "1MiB"])
def test_a_lazy_chunk_is_made_once(size):
    made = Counter()

    def make(chunk, block_id=None):
        made[block_id] += 1
        return chunk

    a = da.from_array(VALUES, (1, 5, 3)).map_blocks(make, meta=VALUES)
    with dask.config.set({"array.chunk-size": size}, scheduler="sync"):
        for result, right in (
            (mg.cumsum(a, 0), VALUES.cumsum(0)),
            (mg.rolling(a, 3, "sum", 0), rolled(VALUES, 3)),
            (mg.max(mg.run_lengths(a < 5, 0), 0), spells(VALUES < 5).max(0)),
        ):
            made.clear()
            assert_array_equal(result.compute(), right)
            assert list(made.values()) == [1] * a.npartitions


def test_tasks_and_reads_grow_no_faster_than_the_chunks(small_chunks):
    a = lazy(np.zeros(2000), 10)
    for result in mg.cumsum(a), mg.rolling(a, 3), mg.rolling(a, 500):
        assert added_tasks(result, a).total() <= 3 * a.npartitions
        needs = result.dask.get_all_dependencies().values()
        assert sum(map(len, needs)) <= 6 * a.npartitions


def test_a_neighbour_gives_only_its_halo(small_chunks):
    a = lazy(VALUES, (8, 5, 6))
    tasks = dict((result := mg.rolling(a, 3, "sum", 0)).dask)
    [halo] = tasks[result.name, 1, 0, 0].dependencies - {(a.name, 1, 0, 0)}
    assert_array_equal(found := dask.get(tasks, halo), VALUES[6:8])
    assert found.base is None


def test_a_file_is_read_once_but_for_the_halos(tmp_path, bytes_read, small_chunks):
    np.save(path := tmp_path / "values.npy", VALUES)
    a = mg.open_volume(path, chunks=(8, 5, 6))
    assert_array_equal(mg.rolling(a, 3, "sum", 0).compute(), rolled(VALUES, 3))
    assert sum(bytes_read) == VALUES.nbytes + 4 * VALUES[0].nbytes
    bytes_read.clear()
    assert_array_equal(mg.cumsum(a, 0).compute(), VALUES.cumsum(0))
    assert sum(bytes_read) == VALUES.nbytes


@pytest.mark.parametrize("kind", ["lazy", "file"])
@pytest.mark.parametrize(
    ("analysis", "right"),
    [
        (lambda a: mg.max(mg.cumsum(a, 0)), 1600),
        (lambda a: mg.nanmax(mg.rolling(a, 3, "sum", 0)), 3),
        (lambda a: mg.nanmax(a - mg.rolling(a, 3, "sum", 0)), -2),
        (lambda a: mg.mean(mg.cumsum(a, 0) <= mg.sum(a, 0) / 2), 0.5),
    ],
)
def test_a_long_array_streams(tmp_path, kind, analysis, right, one_thread):
    a = da.ones((1600, 2048), chunks=(16, 2048)).map_blocks(np.copy)
    if kind == "file":
        np.save(path := tmp_path / "ones.npy", np.ones(a.shape))
        a = mg.open_volume(path, chunks=a.chunks)
    with dask.config.set({"array.chunk-size": "256KiB"}, scheduler="sync"):
        result = analysis(a)
        tracemalloc.start()
        try:
            assert result.compute() == right
            assert tracemalloc.get_traced_memory()[1] < a.nbytes / 2.5
        finally:
            tracemalloc.stop()


def test_scans_that_wait_for_reductions_of_their_source(make, small_chunks):
    def analysis(library, a):
        totals, flags = library.cumsum(a, 0), library.cumsum(a > 4, 1)
        centred = totals - library.mean(a, 0)
        return library.max(centred * flags + a - library.std(a), 0), library.sum(centred), totals

    found = mg.compute(*analysis(mg, make(VALUES, CHUNKS)))
    for each, right in zip(found, analysis(np, VALUES), strict=True):
        assert_allclose(each, right)


def test_explain_names_the_scan(small_chunks):
    a = lazy(VALUES, CHUNKS)
    text = mg.explain(mg.max(mg.rolling(a, 3, "sum", 0, center=True), 0))
    assert "Stage 1, Scan: rolling_sum along axis 0" in text
    assert "windows of 3. A task also reads halos: 1 behind its chunks and 1 ahead" in text
    assert "a result of stage 1" in text
    assert "cumulative. 10 task(s) start from carries" in mg.explain(mg.cumsum(a, 0))
    assert "Each task has whole lines" in mg.explain(mg.cumsum(a, 1))
