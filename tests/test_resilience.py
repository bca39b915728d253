"""Workers die, arrive, spill and fail: a right answer or a clear error, and no hang."""

import os
import signal
from concurrent.futures import CancelledError
from contextlib import suppress

import dask
import numpy as np
import pytest
from clusters import (
    PATIENCE,
    VOLUME,
    assert_equal,
    assert_sums,
    connected,
    holders,
    lazy,
    leave,
    persisted,
    remove_worker,
    scattered,
)
from distributed import futures_of

import mgreduce
from mgreduce._backends import dispatch
from mgreduce._compat import workers

pytestmark = pytest.mark.timeout(3 * PATIENCE)
FEW = (4, 6, 8)


@pytest.fixture
def client():
    with connected(2) as client:
        yield client


def die_once(chunk, marker):
    with suppress(FileExistsError):
        marker.mkdir()
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


def test_killed_processes(tmp_path):
    with connected(2, processes=True) as client:
        x = mgreduce.distribute(lazy(chunks=FEW))
        built_before = mgreduce.sum(x, 0)
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        assert_equal(built_before, VOLUME.sum(0))
        assert_sums(x.map_blocks(die_once, tmp_path / "died", meta=VOLUME), axes=[1])
        assert (tmp_path / "died").exists()
        client.wait_for_workers(2, timeout=PATIENCE)
        assert_sums(x)


def test_a_worker_lost_before_the_computation(client):
    x = persisted(lazy(chunks=FEW))
    built_before = mgreduce.sum(x, 1)
    remove_worker(client, holders(client, x)[0])
    built_after = mgreduce.sum(x, 0)
    np.testing.assert_equal(dask.compute(built_before, built_after), (VOLUME.sum(1), VOLUME.sum(0)))


@pytest.mark.parametrize("step", [(dispatch.PreparedFold, "partial"), (dispatch, "finalize")])
def test_a_worker_lost_in_the_middle_of_a_task(client, monkeypatch, step):
    x, real, fate = mgreduce.distribute(lazy(chunks=FEW)), getattr(*step), [leave]

    def fatal_once(*arguments):
        with suppress(IndexError):
            fate.pop()()
        return real(*arguments)

    monkeypatch.setattr(*step, fatal_once)
    np.testing.assert_array_equal(dask.compute(mgreduce.sum(x, 0))[0], VOLUME.sum(0))
    assert len(client.nthreads()) == 1


def test_a_worker_added_and_chunks_moved_after_the_graph_was_built(client):
    x = mgreduce.distribute(lazy(chunks=FEW))
    results, first = [mgreduce.sum(x, axis) for axis in (None, 0, 1)], holders(client, x)[0]
    client.cluster.scale(3)
    client.wait_for_workers(3, timeout=PATIENCE)
    assert_equal(results[0], VOLUME.sum())
    client.retire_workers([first], close_workers=False)
    assert first not in holders(client, x)
    np.testing.assert_equal(dask.compute(*results[1:]), (VOLUME.sum(0), VOLUME.sum(1)))


def test_chunks_spilled_after_the_graph_was_built():
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return len(dask_worker.data.slow)

    def spill_threshold(dask_worker):
        return dask_worker.data.n

    with connected(2, memory_limit="1TB") as client:
        x = mgreduce.distribute(lazy(chunks=FEW))
        result = mgreduce.sum(x, 0)
        [facts] = set(workers.facts(client, client.nthreads()).values())
        assert facts.host_room == pytest.approx(client.run(spill_threshold).popitem()[1])
        assert sum(client.run(spill).values()) >= x.npartitions
        assert_equal(result, VOLUME.sum(0))


def test_scattered_chunks_that_are_lost_for_good(client):
    x = scattered(client, [0, 1] * 4, chunks=FEW)
    built_before = mgreduce.sum(x)
    remove_worker(client, holders(client, x)[0])
    for attempt in built_before.compute, mgreduce.sum(x, 1).compute, lambda: mgreduce.distribute(x):
        with pytest.raises(CancelledError, match="lost dependencies"):
            attempt()
    assert_sums(lazy(chunks=FEW), axes=[None])


def test_scattered_chunks_lost_in_the_middle_of_a_fold(client, monkeypatch):
    x, real, fate = (
        scattered(client, [0, 1] * 4, chunks=FEW),
        dispatch.PreparedFold.partial,
        [leave],
    )

    def fatal_once(*arguments):
        with suppress(IndexError):
            fate.pop()()
        return real(*arguments)

    monkeypatch.setattr(dispatch.PreparedFold, "partial", fatal_once)
    with pytest.raises(CancelledError):
        dask.compute(mgreduce.sum(x))


def failing(chunk):
    raise LookupError("no such tile") from OSError("disk on fire")


def test_an_exception_arrives_with_its_cause(client):
    broken = lazy(chunks=FEW).map_blocks(failing, meta=VOLUME)
    for x in broken, broken.persist():
        with pytest.raises(LookupError, match="no such tile") as caught:
            mgreduce.sum(x, 1).compute()
        assert repr(caught.value.__cause__) == "OSError('disk on fire')"
    assert_sums(persisted(lazy(chunks=FEW)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda chunk: chunk.astype("c8"), TypeError, "dtype complex64.*float32"),
        (lambda chunk: chunk[1:], ValueError, r"shape \(3, 6, 8\).*\(4, 6, 8\)"),
        (lambda chunk: chunk[0], ValueError, "2 dimensions.*declares 3"),
    ],
    ids=["dtype", "shape", "ndim"],
)
def test_resident_chunks_that_are_not_as_declared(client, change, error, message):
    x = persisted(lazy(chunks=FEW).map_blocks(change, meta=VOLUME))
    with pytest.raises(error, match=message):
        mgreduce.sum(x, 1).compute()
    assert {future.status for future in futures_of(x)} == {"finished"}
