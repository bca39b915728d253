"""What a process may assume of a machine that it shares: its cores, its GPU and its cache."""

import os
import socket
import stat

import dask
import dask.array as da
import emulation
import numpy as np
import psutil
import pytest
from clusters import VOLUME, connected, persisted, scattered
from distributed import futures_of
from numpy.testing import assert_array_equal

import mgreduce as mg
from mgreduce._backends import disk_cache, threads
from mgreduce._compat import workers
from mgreduce._plan import batches


@pytest.fixture(scope="module")
def client():
    with connected(3) as client:
        yield client


def runs(length, *starts):
    return [set(range(start, start + length)) for start in starts]


@pytest.mark.parametrize(
    ("allowed", "quota", "share"),
    [
        pytest.param(runs(128, 0, 0, 0, 0), 128, 32, id="a whole machine"),
        pytest.param(runs(32, 0, 0, 0, 0), 32, 8, id="a part of one"),
        pytest.param(runs(64, 0, 0, 64, 64), 128, 32, id="pinned to two sockets"),
        pytest.param(runs(64, 0, 0, 0, 0), 128, 16, id="pinned to one socket"),
        pytest.param(runs(8, 0, 8, 16, 24), 8, 8, id="cores of its own"),
        pytest.param(runs(64, 0, 0, 64, 64), 16, 4, id="a container's quota"),
    ],
)
def test_a_workers_share_of_the_cores(monkeypatch, allowed, quota, share):
    monkeypatch.setattr(threads, "allowed_cores", lambda: allowed[0])
    monkeypatch.setattr(threads, "CPU_COUNT", quota)
    assert threads.share_of_cores(allowed) == share


def test_workers_count_their_neighbours(client, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(threads, "CPU_COUNT", 12)
    monkeypatch.setattr(workers, "_shares", {})
    monkeypatch.delenv("MGREDUCE_THREADS", raising=False)
    assert client.submit(lambda: workers.cores_of(workers.this_worker())).result() == 4


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux pins processes")
def test_a_neighbours_cores_are_found_by_its_port(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", {0: {0}, os.getpid(): {1}}.get)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        addresses = [f"tcp://127.0.0.1:{each.getsockname()[1]}" for each in (server, silent)]
        assert workers._cores_allowed_at(addresses) == [{1}, {0}]


@pytest.mark.parametrize("can_import_their_type", [True, False])
def test_chunks_of_an_unknown_type_on_a_gpu_worker_fit_its_gpu(
    client, monkeypatch, can_import_their_type
):
    room = VOLUME.nbytes / 8
    facts = workers.WorkerFacts(is_cuda=True, threads=1, host_room=np.inf, device_room=room)
    monkeypatch.setattr(batches, "ALWAYS_FITS", 0)
    monkeypatch.setattr(workers, "facts", lambda _, addresses: dict.fromkeys(addresses, facts))
    x = scattered(client, [0] * 64)
    for future in [] if can_import_their_type else futures_of(x):
        future._state.type = None
    tasks = [task for task in mg.sum(x).dask.values() if not isinstance(task, list)]
    most = max(len(task.dependencies & set(x.dask)) for task in tasks)
    assert (most * x.blocks[0, 0, 0].nbytes <= room) != can_import_their_type


class TestAnExclusiveGpu:
    HOST = VOLUME[0]

    @pytest.fixture(autouse=True)
    def exclusive(self, emulated, monkeypatch):
        """Only a worker's threads can allocate on it."""
        gpu, allocate = emulation.GPUS[0], emulation.GPUS[0].empty

        def empty(shape, dtype):
            assert workers.this_worker() or 0 in shape, "the client needs a context"
            return allocate(shape, dtype)

        monkeypatch.setattr(gpu, "is_exclusive", True)
        monkeypatch.setattr(gpu, "empty", empty)

    @pytest.mark.parametrize("name", ["sum", "median"])
    def test_results_come_to_the_host(self, client, name):
        gpu = emulation.GPUS[0]
        lazy = da.from_array(self.HOST, 6, name=False)
        declared = lazy.map_blocks(upload, meta=gpu.empty((0, 0), "f4"))
        for x in declared, persisted(declared), mg.distribute(lazy, device="gpu"):
            for axis in None, 0:
                result = getattr(mg, name)(x, axis)
                [found] = dask.compute(result)
                assert type(found) is type(result._meta[()]) is not emulation.DeviceArray
                assert_array_equal(found, getattr(np, name)(self.HOST, axis))
        assert gpu.launches

    def test_without_a_cluster_they_stay_on_it(self):
        meta = emulation.GPUS[0].empty((0, 0), "f4")
        with dask.config.set(scheduler="sync"):
            result = mg.sum(da.from_array(self.HOST).map_blocks(upload, meta=meta), 0)
        assert isinstance(result._meta, emulation.DeviceArray)


def upload(chunk):
    return emulation.GPUS[0].upload(chunk)


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_the_cache_follows_the_umask(tmp_path, umask):
    path, before = tmp_path / "cache" / "mgreduce" / "entry", os.umask(umask)
    try:
        disk_cache.write(path, b"code")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:2])]
    assert modes == [0o666 & ~umask, 0o777 & ~umask, 0o777 & ~umask]
    assert [*path.parent.iterdir()] == [path]
