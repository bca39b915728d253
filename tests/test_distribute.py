"""`distribute`, on CPU workers and on stand-ins for dask-cuda's, which have the emulated GPU."""

from collections import Counter
from contextlib import suppress

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import (
    EVERY_AXIS,
    PATIENCE,
    VOLUME,
    assert_equal,
    assert_sums,
    connected,
    holders,
    lazy,
    leave,
    remove_worker,
    scattered,
    until,
)
from distributed import Client, futures_of

import mgreduce
from mgreduce._backends.cuda import runtime
from mgreduce._cluster import distribute as distribute_module
from mgreduce._compat import workers
from mgreduce._compat.arrays import empty_meta
from mgreduce._core.errors import GpuUnavailableError

pytestmark = pytest.mark.timeout(3 * PATIENCE)
FEW = (2, 4, 16)  # 12 chunks


def shares(client, x):
    return list(Counter(holders(client, x)).values())


def libraries(client, x):
    kinds = client.map(runtime.is_device_array, futures_of(x), pure=False)
    return {"gpu" if on_gpu else "cpu" for on_gpu in client.gather(kinds)}


class TestOnThreeWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with connected(3) as client:
            yield client

    @pytest.mark.parametrize("origin", ["data", "tasks", "rechunked", "one worker", "file"])
    def test_workers_get_equal_runs_of_chunks(self, client, origin, tmp_path):
        np.save(tmp_path / "volume.npy", VOLUME)
        x = mgreduce.distribute(
            {
                "data": lambda: da.from_array(VOLUME, FEW),
                "tasks": lambda: lazy(chunks=FEW),
                "rechunked": lambda: lazy(chunks=7).rechunk(FEW),
                "one worker": lambda: scattered(client, [0] * 12, chunks=FEW),
                "file": lambda: mgreduce.open_volume(tmp_path / "volume.npy", chunks=FEW),
            }[origin]()
        )
        assert holders(client, x) == np.repeat(sorted(client.nthreads()), 4).tolist()
        assert_equal(x, VOLUME)
        assert_sums(x, axes=[1])

    def test_without_fusion(self, client):
        with dask.config.set({"optimization.fuse.active": False}):
            x = mgreduce.distribute(lazy(chunks=FEW))
        assert shares(client, x) == [4, 4, 4]

    def test_bytes_are_even_when_chunks_are_not(self, client):
        x = mgreduce.distribute(lazy(chunks=(8, (4, 1, 1, 1, 1, 2, 2), 16)))
        assert shares(client, x) == [1, 4, 2]

    @pytest.mark.parametrize("host", [VOLUME, VOLUME[:2], VOLUME[0, 0, :3].tolist()], ids=np.shape)
    def test_too_few_chunks_are_cut_further(self, client, host):
        x = mgreduce.distribute(host)
        assert shares(client, x) == [1, 1, 1]
        assert_equal(x, np.asarray(host))

    def test_odd_arrays(self, client):
        assert_equal(mgreduce.distribute(np.float32(3)), np.float32(3))
        assert_equal(mgreduce.distribute(VOLUME[:0]), VOLUME[:0])
        x = lazy(VOLUME.ravel(), 400)
        assert_equal(mgreduce.sum(mgreduce.distribute(x[x > 0])), VOLUME[VOLUME > 0].sum())
        masked = np.ma.masked_less(VOLUME, 0)
        assert_equal(mgreduce.count(mgreduce.distribute(masked), 0), masked.count(0))

    def test_a_failure_arrives_and_leaves_nothing_behind(self, client):
        def failing(chunk, block_id):
            if block_id == (3, 2, 0):
                raise LookupError("no such tile")
            return chunk

        before = set(client.cluster.scheduler.tasks)
        with pytest.raises(LookupError, match="no such tile") as caught:
            mgreduce.distribute(lazy(chunks=FEW).map_blocks(failing, meta=VOLUME))
        until(lambda: client.cluster.scheduler.tasks.keys() <= before)
        assert caught.traceback  # which was alive all the while

    def test_refusals(self, client, monkeypatch):
        def no_gpu():
            raise GpuUnavailableError("CUDA finds no device")

        async def asynchronously():
            async with Client(client.scheduler.address, asynchronous=True):
                mgreduce.distribute(VOLUME)

        monkeypatch.setattr(runtime, "require_gpu", no_gpu)
        with pytest.raises(GpuUnavailableError, match="finds no device"):
            mgreduce.distribute(VOLUME, device="gpu")
        with pytest.raises(TypeError, match="can't hold a masked array"):
            mgreduce.distribute(np.ma.masked_less(VOLUME, 0), device="gpu")
        with pytest.raises(ValueError, match="not 'cuda'"):
            mgreduce.distribute(VOLUME, device="cuda")
        with pytest.raises(RuntimeError, match="asynchronous client"):
            client.sync(asynchronously)


def test_without_a_client():
    x = mgreduce.distribute(lazy())
    assert {type(chunk) for chunk in x.dask.values()} == {np.ndarray}
    assert_sums(x)


def test_workers_lost_before_and_after():
    with connected(3) as client:
        remove_worker(client, min(client.nthreads()))
        x = mgreduce.distribute(lazy(chunks=FEW))
        assert shares(client, x) == [6, 6]
        remove_worker(client, min(client.nthreads()))
        assert_sums(x)


FATE = []


def meet_fate(chunk, block_id):
    if block_id == (0, 0, 0):
        with suppress(IndexError):
            FATE.pop()()
    return chunk


def test_a_worker_lost_meanwhile():
    FATE[:] = [leave]
    with connected(3) as client:
        x = mgreduce.distribute(lazy(chunks=FEW).map_blocks(meet_fate, meta=VOLUME))
        assert shares(client, x) == [6, 6]
        assert_equal(x, VOLUME)


def test_a_chunk_that_kills_every_worker_is_given_up():
    FATE[:] = [leave] * 5
    with connected(5) as client:
        with pytest.raises(RuntimeError, match=r"gave up after 4 attempts.*a worker left"):
            mgreduce.distribute(lazy(chunks=FEW).map_blocks(meet_fate, meta=VOLUME))
        assert len(client.nthreads()) == 1


def test_a_worker_that_cannot_say_what_it_is_is_not_taken_for_a_cpu(monkeypatch):
    monkeypatch.setattr(workers, "is_cuda_worker", lambda worker: 1 / 0)
    with connected(1), pytest.raises(RuntimeError, match="didn't answer"):
        mgreduce.distribute(VOLUME)


class TestOnGpuWorkers:
    @pytest.fixture
    def client(self, emulated, monkeypatch):
        """The last of its three workers has no GPU."""
        monkeypatch.setattr(workers, "is_cuda_worker", lambda worker: worker.name != 2)
        with connected(3) as client:
            yield client

    def test_one_launch_a_worker_on_every_axis(self, client, launches):
        x = mgreduce.distribute(lazy(chunks=(2, 6, 8)))
        assert shares(client, x) == [8, 8]
        assert libraries(client, x) == {"gpu"}
        for axis in EVERY_AXIS:
            launches.clear()
            assert_equal(mgreduce.sum(x, axis), VOLUME.sum(axis))
            assert len(launches) == 2, axis
            launches.clear()
            with dask.config.set({"mgreduce.direct": False}):
                assert_equal(mgreduce.sum(x, axis), VOLUME.sum(axis))
            finalizing = axis in (None, 0, (0, 1), (0, 2))
            assert len(launches) == 2 + finalizing, axis

    def test_cpu_keeps_chunks_on_the_host_of_every_worker(self, client):
        x = mgreduce.distribute(lazy(chunks=FEW), device="cpu")
        assert shares(client, x) == [4, 4, 4]
        assert libraries(client, x) == {"cpu"}

    def test_host_chunks_go_to_the_gpu_where_there_is_one(self, client, launches):
        x = mgreduce.distribute(lazy(chunks=FEW), device="cpu")
        assert "pinned buffers" in mgreduce.explain(x, 0)
        assert_equal(mgreduce.sum(x, 0, device="cpu"), VOLUME.sum(0))
        assert not launches
        result = mgreduce.sum(x, 0).compute()
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, VOLUME.sum(0))
        assert launches

    def test_a_client_without_a_gpu_gets_numpy(self, client, monkeypatch):
        def no_gpu():
            raise GpuUnavailableError

        monkeypatch.setattr(
            distribute_module, "empty_meta", lambda *own: no_gpu() if own[2] else empty_meta(*own)
        )
        x = mgreduce.distribute(lazy(chunks=(2, 6, 8)))
        assert libraries(client, x) == {"gpu"}
        result = mgreduce.sum(x, 1).compute()
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, VOLUME.sum(1))
