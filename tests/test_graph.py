"""The graph's shape, names and memory, with Dask's local schedulers."""

import tracemalloc
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import VOLUME, added_tasks, assert_equal, assert_sums, lazy
from dask.graph_manipulation import bind, clone
from hypothesis import given, settings
from hypothesis import strategies as st

import mgreduce
from mgreduce._cluster.memory import explaining_exhaustion
from mgreduce._execute import stage_tasks, tasks
from mgreduce._plan.schedule import Batching

pytestmark = pytest.mark.usefixtures("one_task_at_a_time")


@st.composite
def batchings(draw):
    lengths = st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any).map(tuple)
    chunks = tuple(draw(st.lists(lengths, min_size=1, max_size=3)))
    axes = tuple(draw(st.sets(st.sampled_from(range(len(chunks))))))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    grid = tuple(map(len, chunks))
    owners = rng.integers(0, draw(st.integers(1, 6)), grid)
    if draw(st.booleans()):
        owners = np.sort(owners, axis=None).reshape(grid)
    host = rng.integers(-9, 9, tuple(map(sum, chunks)))
    return host, chunks, axes, Batching(owners, draw(st.booleans()))


@settings(max_examples=120)
@given(batchings(), st.sampled_from([None, 2, 3]), st.sampled_from([1, 64, 2**20]), st.booleans())
def test_any_batching_folds_each_chunk_once_for_numpys_answer(case, split_every, room, keepdims):
    host, chunks, axes, batching = case
    x, axis = da.from_array(host, chunks), axes[0] if len(axes) == 1 else None
    options = {"split_every": split_every, "keepdims": keepdims}
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"array.chunk-size": room}):
        patch.setattr(stage_tasks, "batch_chunks", lambda stage: batching)
        total, place = mgreduce.sum(x, axes, **options), mgreduce.argmax(x, axis, **options)

    folded = Counter()
    for task in total.dask.layers[total.name].values():
        if task.func is tasks.fold_chunks:
            folded.update(task.dependencies)
            assert len({batching.owners[key[1:]] for key in task.dependencies}) == 1
        else:
            assert 2 <= len(task.dependencies) <= (split_every or 32)
    assert folded == {(x.name, *index): 1 for index in np.ndindex(x.numblocks)}

    expected = host.sum(axes, keepdims=keepdims)
    assert total.shape == expected.shape
    blocks = dask.get(dict(total.dask), list(dask.core.flatten(total.__dask_keys__())))
    for block, box in zip(blocks, da.core.slices_from_chunks(total.chunks), strict=True):
        np.testing.assert_array_equal(block, expected[box], strict=True)
    assert_equal(place, host.argmax(axis, keepdims=keepdims))


def test_calls_that_differ_share_no_key():
    x = lazy(chunks=(2, 6, 16))
    results = [
        mgreduce.sum(x),
        mgreduce.sum(lazy(chunks=(2, 6, 16))),
        mgreduce.sum(x, 0),
        mgreduce.sum(x, dtype="f8"),
        mgreduce.sum(x, keepdims=True),
        mgreduce.sum(x, split_every=2),
        mgreduce.sum(x, device="cpu"),
        mgreduce.sum(x, reproducible=True),
        *[mgreduce.sum(x, initial=n) for n in (1, 2, 1 + 2**-20)],
        *[mgreduce.sum(x, where=x > n) for n in (0, 1)],
        *[mgreduce.nansum(x, min_count=n) for n in (1, 2)],
        *[mgreduce.var(x, ddof=n) for n in (0, 1)],
        *[mgreduce.stats(x, names)["min"] for names in (["min", "max"], ["max", "min"])],
    ]
    assert len({result.name for result in results}) == len(results)


def test_the_same_call_has_the_same_keys():
    x = lazy()
    assert set(mgreduce.std(x, 1).dask) == set(mgreduce.std(x, 1).dask)


def test_tasks_are_named_for_the_statistic_and_the_step():
    x = da.ones((8, 12, 16), chunks=(2, 3, 4))
    names = added_tasks(mgreduce.argmax(x, split_every=8), x)
    assert names == {"argmax-fold": 64, "argmax-merge": 8, "argmax": 1}
    names = added_tasks(mgreduce.stats(x, ["min", "sum"], split_every=64)["sum"], x)
    assert names == {"stats-fold": 64, "stats": 1, "stats-pick": 1}


def _ones():
    return da.ones((8, 64), chunks=(1, 64), name=f"ones-{np.random.default_rng().integers(2**62)}")


@pytest.mark.parametrize(
    "build",
    [
        lambda: _ones() + 1,
        lambda: _ones().map_blocks(np.cumsum, axis=1),
        lambda: _ones().map_blocks(np.copy).T * _ones().map_blocks(np.flip).T,
        lambda: da.random.default_rng(0).integers(0, 9, (8, 64), chunks=(1, 64)),
        lambda: da.random.default_rng(0).integers(0, 9, (8, 64), chunks=(1, 64)).round() * 2,
        lambda: lazy(np.ones((8, 64)), (1, 64)),
    ],
)
def test_a_lazy_chunk_is_folded_by_the_task_that_makes_it(build):
    x = build()
    total = mgreduce.sum(x)
    assert len(total.__dask_optimize__(total.dask, total.__dask_keys__())) == 8 + 1
    assert total.compute() == x.compute().sum()


def test_a_chunk_with_whole_slices_is_one_task_too():
    rows = mgreduce.sum(_ones().map_blocks(np.copy), 1)
    assert len(rows.__dask_optimize__(rows.dask, rows.__dask_keys__())) == 8
    assert_equal(rows, np.full(8, 64.0))


def test_results_computed_together_make_each_chunk_once():
    def make(chunk):
        made.append(chunk.shape)
        return chunk

    made = []
    x = lazy().map_blocks(make, meta=VOLUME)
    found = dask.compute(mgreduce.sum(x, 0), mgreduce.stats(x, ["min", "max"]), x.sum(1))
    extremes = {"min": VOLUME.min(), "max": VOLUME.max()}
    np.testing.assert_equal(found, (VOLUME.sum(0), extremes, VOLUME.sum(1)))
    assert len(made) == 64


def test_arrays_that_dask_has_rewritten():
    for x in dask.optimize(lazy())[0], lazy().persist(), dask.persist(lazy(), lazy())[1]:
        assert_sums(x)


@pytest.mark.usefixtures("one_thread")
def test_256_thin_chunks_peak_below_24_of_them():
    width = 2**19
    x = da.map_blocks(
        lambda block_id: np.full((1, width), float(block_id[0])),
        chunks=((1,) * 256, (width,)),
        meta=np.empty((0, 0)),
    )
    tracemalloc.start()
    try:
        total = mgreduce.sum(x, 0).compute()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 24 * 8 * width
    assert np.array_equal(total, np.full(width, sum(range(256))))


def test_a_file_is_read_by_few_tasks_that_keep_the_threads_busy(tmp_path):
    host = np.resize(np.arange(251, dtype="u1"), (512, 256, 256))
    np.save(tmp_path / "volume.npy", host)
    x = mgreduce.open_volume(tmp_path / "volume.npy", chunks=(1, 256, 256))
    with dask.config.set(num_workers=2):
        result = mgreduce.max(x, 1)
    assert 2 <= len(result.dask) <= 8
    assert_equal(result, host.max(1))


def error_of(module, base, text):
    return type("Error", (base,), {"__module__": module})(text)


@pytest.mark.parametrize(
    "error",
    [
        error_of("cupy.cuda.memory", MemoryError, "Out of memory allocating 8 bytes"),
        error_of("cupy_backends.cuda.api.runtime", RuntimeError, "cudaError...: out of memory"),
        MemoryError("std::bad_alloc: out_of_memory: RMM failure"),
    ],
    ids=["pool", "cuda", "rmm"],
)
def test_running_out_of_gpu_memory_names_the_chunk_size_and_the_cure(error, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(tasks.dispatch.PreparedFold, "partial", fail)
    message = r"GPU ran out of memory.*4\.00 MiB.*smaller chunks.*device_memory_limit"
    with pytest.raises(MemoryError, match=message) as caught:
        mgreduce.sum(da.ones(2**20, chunks=2**19)).compute()
    assert str(error) in str(caught.value)


@pytest.mark.parametrize(
    "error", [MemoryError("host"), error_of("cupy_backends", RuntimeError, "illegal address")]
)
def test_other_errors_are_not_blamed_on_gpu_memory(error):
    with pytest.raises(type(error)) as caught, explaining_exhaustion([VOLUME]):
        raise error
    assert caught.value is error


@pytest.mark.parametrize("chunks", [4, (-1, 4, 4)], ids=["merged", "whole slices"])
@pytest.mark.parametrize("names", [["sum"], ["sum", "max"]])
def test_results_can_be_cloned_and_bound(names, chunks):
    x, events = lazy(chunks=chunks), []
    result = mgreduce.stats(x, names, 0)["sum"]
    assert set(clone(result).dask).isdisjoint(result.dask)
    assert_equal(clone(result), VOLUME.sum(0))
    assert_equal(bind(result, dask.delayed(events.append)("first"), omit=x), VOLUME.sum(0))
    assert events == ["first"]


def test_a_chunk_of_length_one_is_not_taken_for_a_broadcast():
    x = da.arange(1.0, 9, chunks=4)
    whole, sparse = x[x > 0], x[x % 4 == 0]
    for result in (
        mgreduce.sum_many([whole, sparse]),
        mgreduce.mean(whole, weights=sparse),
        mgreduce.sum(whole, where=sparse > 5),
    ):
        with pytest.raises(ValueError, match=r"line up have the shapes \(4,\) and \(1,\)"):
            dask.compute(result)


def test_wrapped_dask_arrays_stay_lazy():
    xr = pytest.importorskip("xarray")
    for wrapped in xr.DataArray(lazy()), list(lazy()):
        result = mgreduce.sum(wrapped, 0)
        assert isinstance(result, da.Array)
        assert_equal(result, VOLUME.sum(0))
    with pytest.raises(TypeError, match="lazy Delayed"):
        mgreduce.sum(dask.delayed(np.ones)(3))
