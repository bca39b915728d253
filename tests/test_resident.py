"""The graph of chunks that are on the workers already: one fold task a worker."""

import gc
import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import (
    CHUNKS,
    EVERY_AXIS,
    PATIENCE,
    VOLUME,
    added_tasks,
    assert_equal,
    assert_sums,
    connected,
    lazy,
    persisted,
    scattered,
    until,
)
from distributed import Client, Event, Future, futures_of, get_task_stream, wait

import mgreduce
from mgreduce._backends import dispatch
from mgreduce._compat import workers
from mgreduce._plan import batches

HALVES = [0] * 32 + [1] * 32
SHUFFLED = np.random.default_rng(0).permutation(HALVES).tolist()
FEW, FEW_OWNERS = (4, 6, 8), [0, 1, 1, 0, 1, 0, 0, 1]


@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


@pytest.fixture(autouse=True)
def by_the_graph():
    with dask.config.set({"mgreduce.direct": False}):
        yield


@pytest.fixture
def forgetful_client():
    """Dask otherwise keeps its last thousand messages, with the tasks in them."""
    with dask.config.set({"distributed.admin.low-level-log-length": 0}), connected(2) as client:
        yield client


def test_a_full_sum_of_512_chunks_adds_three_tasks(client):
    x = scattered(client, SHUFFLED * 8, chunks=(1, 3, 1))
    total = mgreduce.sum(x)
    assert added_tasks(total, x) == {"sum-fold": 2, "sum": 1}
    assert_equal(total, VOLUME.sum())


def test_a_plain_persist(client):
    x = persisted(lazy())
    for axis in None, 0, 1:
        assert added_tasks(mgreduce.sum(x, axis), x).total() <= 3
    assert_sums(x)


@pytest.mark.parametrize("owners", [HALVES, SHUFFLED], ids=["halves", "shuffled"])
def test_each_worker_folds_its_own_chunks_in_one_task(client, owners):
    x = scattered(client, owners)
    for axis in EVERY_AXIS:
        result = mgreduce.sum(x, axis)
        # Workers that hold whole slices finish them, and need no partials.
        apart = owners is HALVES and axis in (1, 2, (1, 2))
        assert added_tasks(result, x) == ({"sum": 2} if apart else {"sum-fold": 2, "sum": 1})
        assert_equal(result, VOLUME.sum(axis))
    assert {len(copies) for copies in client.who_has(futures_of(x)).values()} == {1}


def test_the_dashboard_shows_the_statistic_and_the_step(client):
    x = scattered(client, SHUFFLED)
    with get_task_stream(client) as stream:
        persisted(mgreduce.nanmean(x))
    names = sorted(dask.utils.key_split(task["key"]) for task in stream.data)
    assert names == ["nanmean", "nanmean-fold", "nanmean-fold"]


def test_two_groupings_alive_at_once(client):
    x = scattered(client, SHUFFLED)
    before = mgreduce.sum(x)
    fold = next(key for key in before.dask if dask.utils.key_split(key) == "sum-fold")
    alive = client.get(before.dask, fold, sync=False)
    wait(alive, timeout=PATIENCE)
    client.replicate(futures_of(x))
    mgreduce.explain(x)  # which looks up where the chunks are now
    after = mgreduce.sum(x)
    assert_equal(after, VOLUME.sum())
    assert dask.compute(before, after) == (VOLUME.sum(), VOLUME.sum())
    assert set(before.dask) & set(after.dask) <= set(x.dask)


def test_results_compose(client):
    x = scattered(client, FEW_OWNERS, chunks=FEW)
    centred = x - mgreduce.max(x, 1, keepdims=True)
    results = [
        mgreduce.sum(centred, 0)[1:5].T,
        mgreduce.min(mgreduce.sum(x, 2), 0) + x.sum((0, 2)),
        dask.optimize(mgreduce.sum(x, 1))[0],
        mgreduce.sum(mgreduce.sum(x, 1).persist(), 0),
        mgreduce.stats(x, ["min", "argmax"], 1),
    ]
    np.testing.assert_equal(
        list(dask.compute(*results)),
        [
            (VOLUME - VOLUME.max(1, keepdims=True)).sum(0)[1:5].T,
            VOLUME.sum(2).min(0) + VOLUME.sum((0, 2)),
            VOLUME.sum(1),
            VOLUME.sum((0, 1)),
            {"min": VOLUME.min(1), "argmax": VOLUME.argmax(1)},
        ],
    )
    assert dask.delayed(float)(mgreduce.sum(x)).compute() == VOLUME.sum()


def test_a_result_keeps_its_input_alive(client):
    result = mgreduce.sum(scattered(client, SHUFFLED), 0) + 1
    gc.collect()
    client.submit(int, pure=False).result()  # any release has reached the scheduler by now
    assert_equal(result, VOLUME.sum(0) + 1)


def test_further_operands_wherever_they_are(client):
    x, mask = scattered(client, FEW_OWNERS, chunks=FEW), VOLUME > 0
    wheres = [scattered(client, owners, mask, FEW) for owners in (FEW_OWNERS, [0, 1] * 4)]
    assert added_tasks(mgreduce.sum(x, where=wheres[0]), x, wheres[0]).total() == 3
    for where in [*wheres, mask, x > 0, persisted(lazy(mask, 10))]:
        assert_equal(mgreduce.sum(x, 0, where=where), VOLUME.sum(0, where=mask))
    row = persisted(lazy(mask[:1, :1], (1, 1, 8)))
    assert_equal(mgreduce.sum(x, 2, where=row), VOLUME.sum(2, where=mask[:1, :1]))
    np.testing.assert_equal(dask.compute(*mgreduce.sum_many([x, x], 1)), (VOLUME.sum(1),) * 2)


def test_concatenated_arrays_are_still_resident(client):
    x = scattered(client, SHUFFLED)
    twice = da.concatenate([x, x])
    assert added_tasks(mgreduce.sum(twice), twice).total() == 3
    assert_sums(twice, np.concatenate([VOLUME, VOLUME]))
    assert_equal(mgreduce.argmin(twice, 0), VOLUME.argmin(0))


def test_masked_empty_and_unknown_chunks(client):
    masked = np.ma.masked_less(VOLUME, 0)
    x = persisted(da.ma.masked_less(lazy(chunks=FEW), 0))
    np.testing.assert_equal(mgreduce.sum(x, 0).compute().tolist(), masked.sum(0).tolist())
    assert_sums(persisted(lazy(chunks=((0, 5, 0, 3), (12, 0), (7, 9)))))
    keep = VOLUME[:, 0, 0] > 0
    x = persisted(lazy(chunks=FEW)[da.from_array(keep, 4)])
    assert_sums(x, VOLUME[keep])
    assert_equal(mgreduce.argmax(x, 2), VOLUME[keep].argmax(2))


def test_chunks_that_are_not_there_yet(client):
    def held_up(chunk):
        assert Event("go").wait(PATIENCE)
        return chunk

    x = lazy(chunks=FEW).map_blocks(held_up, meta=VOLUME).persist()
    try:
        results = [mgreduce.sum(x, axis) for axis in (None, 1)]
        assert "8 are not there yet" in mgreduce.explain(x)
    finally:
        Event("go").set()
    np.testing.assert_equal(dask.compute(*results), (VOLUME.sum(), VOLUME.sum(1)))


def test_replicas_share_the_work(client):
    x = scattered(client, [0] * 64)
    client.replicate(futures_of(x))
    assert added_tasks(mgreduce.sum(x), x) == {"sum-fold": 2, "sum": 1}
    assert_sums(x)


def test_output_chunks_stay_within_dasks_chunk_size(client):
    x = scattered(client, SHUFFLED)
    with dask.config.set({"array.chunk-size": 400}):
        result = mgreduce.sum(x, 0)
    assert 1 < result.npartitions < 16
    assert np.prod(result.chunksize) * 8 <= 400
    assert_equal(result, VOLUME.sum(0))


def test_a_worker_folds_no_more_at_once_than_it_has_room_for(client, monkeypatch):
    room = VOLUME.nbytes / 8
    small = workers.WorkerFacts(is_cuda=False, threads=1, host_room=room, device_room=np.inf)
    monkeypatch.setattr(batches, "ALWAYS_FITS", 0)
    monkeypatch.setattr(workers, "facts", lambda _, addresses: dict.fromkeys(addresses, small))
    x = scattered(client, SHUFFLED)
    for axis in None, 0, 1:
        result = mgreduce.sum(x, axis)
        tasks = [task for task in result.dask.values() if not isinstance(task, list)]
        most = max(len(task.dependencies & set(x.dask)) for task in tasks)
        assert 1 < most <= room / 2 / (4 * np.prod(CHUNKS))
        assert_equal(result, VOLUME.sum(axis))


def test_an_asynchronous_client(client):
    async def total():
        async with Client(client.scheduler.address, asynchronous=True) as other:
            x = other.persist(lazy(chunks=FEW))
            await wait(x)
            return await other.compute(mgreduce.sum(x, 1))

    np.testing.assert_array_equal(client.sync(total), VOLUME.sum(1))


def test_200_calls_leak_nothing(forgetful_client, monkeypatch):
    def watched_fold(*arguments):
        partial = fold(*arguments)
        partials.append(weakref.ref(partial))
        return partial

    def live_objects_after(calls):
        for _ in range(calls // 10):
            totals = dask.compute(*[mgreduce.sum(x, 0) for x in arrays])
            np.testing.assert_array_equal(totals, [VOLUME.sum(0)] * 10)
            # Until then, the scheduler would answer with the last results.
            until(lambda: len(client.cluster.scheduler.tasks) == 20)
        until(lambda: sum(client.run(lambda dask_worker: len(dask_worker.data)).values()) == 20)
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        ours = [n for kind, n in kinds.items() if str(kind.__module__).startswith("mgreduce")]
        return sum(ours) + kinds[Future] + sum(partial() is not None for partial in partials)

    client, fold, partials = forgetful_client, dispatch.PreparedFold.partial, []
    monkeypatch.setattr(dispatch.PreparedFold, "partial", watched_fold)
    arrays = [scattered(client, [0, 1], chunks=(4, 12, 16)) for _ in range(10)]
    before = live_objects_after(20)  # A call's stage is kept from its second time on.
    assert live_objects_after(200) - before < 100
    assert len(partials) >= 2 * 220


def test_a_published_result_keeps_its_input(client):
    x = persisted(lazy())
    result = mgreduce.stats(x, ["sum", "max"], 0)["sum"]
    assert set(futures_of(result)) == set(futures_of(x))
    client.publish_dataset(profile=result)
    del x, result
    gc.collect()
    assert_equal(client.get_dataset("profile"), VOLUME.sum(0))
    client.unpublish_dataset("profile")
