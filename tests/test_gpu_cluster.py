"""Real dask-cuda workers that share one GPU. Starting them is slow, so a class shares a cluster."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from clusters import added_tasks, directly, self_signed
from distributed import Client, futures_of, wait
from sample_files import write_zarr

import mgreduce
from mgreduce._backends.cuda import runtime
from mgreduce._backends.cuda.driver import visible_gpus
from mgreduce._bench.clusters import shared_gpu_cluster

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(150)]

DEVICE_LIMIT = 128 << 20
PATIENCE = 90
SHAPE, CHUNKS = (64, 96, 80), (16, 24, 20)


def pattern(shape=SHAPE, chunks=None):
    """Small whole numbers, whose sums float64 holds exactly. Lazy, if given chunks."""
    if chunks:
        i, j, k = (da.arange(n, chunks=c, dtype="i4") for n, c in zip(shape, chunks, strict=True))
    else:
        i, j, k = (np.arange(n, dtype="i4") for n in shape)
    return ((7 * i[:, None, None] + 3 * j[:, None] + k) % 251).astype("f4")


def assert_sums(x, host, axes=(None, 0, 1), routes=(mgreduce.compute, dask.compute)):
    for axis in axes:
        expected = host.sum(axis, dtype="f8").astype("f4")
        for compute in routes:
            [result] = compute(mgreduce.to_host(mgreduce.sum(x, axis)))
            np.testing.assert_array_equal(result, expected, strict=True, err_msg=f"axis={axis}")


def chunk_counts(client, x):
    return Counter(holders[0] for holders in client.who_has(futures_of(x)).values())


def chunk_libraries(client, x):
    return set(client.gather(client.map(lambda c: type(c).__module__, futures_of(x), pure=False)))


def start_counting(dask_worker):
    counts = dask_worker.counted = Counter()
    launch, send = runtime.Kernel.launch, runtime.Slot.send

    def counted_launch(*arguments):
        counts["launches"] += 1
        launch(*arguments)

    def counted_send(slot, size):
        counts["pinned bytes"] += size
        send(slot, size)

    runtime.Kernel.launch, runtime.Slot.send = counted_launch, counted_send


def read_counts(dask_worker):
    return dask_worker.counted + Counter(transfers=dask_worker.state.transfer_incoming_count_total)


@contextmanager
def counting(client):
    """Yields a Counter that ends up with what all the workers did meanwhile."""
    before, during = client.run(read_counts), Counter()
    yield during
    for address, after in client.run(read_counts).items():
        during.update(Counter(after) - Counter(before[address]))


def limit_pool(spare):
    import cupy

    mgreduce.sum(np.ones(2**26, "f4"), device="gpu")  # the pinned ring's twins come from the pool
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=0 if spare is None else pool.total_bytes() + spare)


def die_once(chunk, marker):
    with suppress(FileExistsError):
        marker.mkdir()
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


@pytest.fixture(scope="class")
def client(request, tmp_path_factory):
    options = {"device_memory_limit": DEVICE_LIMIT}
    if request.cls.protocol != "tcp":
        options |= {"protocol": request.cls.protocol, "host": "127.0.0.1"}
    if request.cls.protocol == "ucx":
        pytest.importorskip("distributed_ucxx")
    if request.cls.protocol == "tls":
        options["security"] = self_signed(tmp_path_factory.mktemp("tls"))
    with (
        shared_gpu_cluster(request.cls.workers, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(start_counting)
        yield client


class OnAnyCluster:
    workers: int
    protocol = "tcp"

    def test_distribute_spreads_cupy_chunks_evenly(self, client):
        import cupy

        x = mgreduce.distribute(pattern(SHAPE, CHUNKS))
        assert list(chunk_counts(client, x).values()) == [64 // self.workers] * self.workers
        assert chunk_libraries(client, x) == {cupy.ndarray.__module__}
        assert_sums(x, pattern(), [None, 0, 1, 2, (0, 2)])
        assert isinstance(mgreduce.sum(x, 1).compute(), cupy.ndarray)
        assert isinstance(mgreduce.sum(x).compute(), cupy.ndarray)
        text = mgreduce.explain(x, 1)
        assert "the GPU that holds the data" in text
        assert f"resident on {self.workers} worker(s)" in text

    def test_groups_bins_and_windows(self, client):
        host, x = pattern(), mgreduce.distribute(pattern(SHAPE, CHUNKS))
        months, cells = np.arange(64) // 5 % 12, host.astype("i4") * 400
        results = (
            mgreduce.histogram(x, 50),
            mgreduce.stats_by(x, x.astype("i4") * 400, "count", size=10**6)["count"],
            mgreduce.stats_by(x, months, "max", 0)["max"],
            mgreduce.coarsen(x, {0: 3, 2: 8}, "sum", boundary="trim"),
        )
        expected = (
            np.histogram(host, 50),
            np.bincount(cells.ravel(), minlength=10**6),
            np.stack([host[months == own].max(0) for own in range(12)]),
            host[:63].reshape(21, 3, 96, 10, 8).sum((1, 4)),
        )
        with directly():
            np.testing.assert_equal(mgreduce.compute(*mgreduce.to_host(results)), expected)
        np.testing.assert_equal(dask.compute(*mgreduce.to_host(results)), expected)

    def test_medians_over_all_axes_and_across_chunks(self, client):
        host, x = pattern(), mgreduce.distribute(pattern(SHAPE, CHUNKS))
        results = mgreduce.to_host([mgreduce.median(x, axis) for axis in (None, 0, 2)])
        expected = [np.median(host, axis) for axis in (None, 0, 2)]
        np.testing.assert_equal(mgreduce.compute(*results), expected)
        np.testing.assert_equal(dask.compute(*results), expected)

    def test_a_full_sum_is_one_launch_a_worker(self, client):
        x = mgreduce.distribute(pattern(SHAPE, CHUNKS))
        total = mgreduce.sum(x)
        assert added_tasks(total, x).total() == self.workers + 1
        with counting(client) as counts:
            assert float(total.compute()) == np.float32(pattern().sum(dtype="f8"))
        assert counts["launches"] == self.workers

    def test_expressions_are_one_launch_a_worker(self, client):
        def build(a, b):
            return np.where(a > 100, (a - b) ** 2, b * 2)[1:, ::-1].T

        a, b = (mgreduce.distribute(pattern(SHAPE, CHUNKS) % n) for n in (251, 7))
        right = build(pattern(), pattern() % 7)
        with counting(client) as counts, directly():
            total, top = mgreduce.compute(mgreduce.sum(build(a, b)), mgreduce.max(build(a, b)))
        assert (float(total), float(top)) == (np.float32(right.sum(dtype="f8")), right.max())
        assert counts["launches"] == self.workers
        assert_sums(build(a, b), right)
        assert_sums(a[1:] - a[:-1], np.diff(pattern(), axis=0), [0])
        assert_sums(a.map_blocks(lambda chunk: chunk + 1) * b, (pattern() + 1) * (pattern() % 7))
        assert_sums(da.from_array(pattern(), CHUNKS).map_blocks(lambda chunk: -chunk), -pattern())
        wrong = da.Array(a.dask, a.name, a.chunks, meta=a._meta.astype("i2"))
        assert_sums(wrong.astype("f4") + 1, pattern() + 1, [1])

    def test_plain_persist(self, client):
        import cupy

        meta = cupy.empty((0, 0, 0), "f4")
        x = pattern(SHAPE, CHUNKS).map_blocks(cupy.asarray, meta=meta).persist()
        wait(x)
        assert added_tasks(mgreduce.sum(x), x).total() <= self.workers + 1
        assert_sums(x, pattern())

    def test_partials_travel(self, client):
        x, host = mgreduce.distribute(pattern(SHAPE, CHUNKS)), pattern()
        with counting(client) as counts:
            lazy = mgreduce.stats(x, ["min", "argmax", "std"], 0, split_every=2)
            [found] = dask.compute(mgreduce.to_host(lazy))
        assert counts["transfers"] >= self.workers - 1
        np.testing.assert_array_equal(found["min"], host.min(0))
        np.testing.assert_array_equal(found["argmax"], host.argmax(0))
        np.testing.assert_allclose(found["std"], host.std(0, dtype="f8"), rtol=2e-7)

    def test_large_results_by_the_direct_route(self, client):
        import cupy

        shape = (8, 700, 601)
        x, host = mgreduce.distribute(pattern(shape, (1, 350, -1))), pattern(shape)
        with directly():
            assert_sums(x, host, [None, 0, 1, ()], [mgreduce.compute])
            with dask.config.set({"array.chunk-size": "2MiB"}):
                lazy = mgreduce.stats(x, ["min", "argmax", "std"], 0), mgreduce.sum(x, 0)
                found, total = mgreduce.compute(*lazy)
        assert {type(array) for array in [*found.values(), total]} == {cupy.ndarray}
        np.testing.assert_array_equal(total.get(), host.sum(0))
        np.testing.assert_array_equal(found["min"].get(), host.min(0))
        np.testing.assert_array_equal(found["argmax"].get(), host.argmax(0))
        np.testing.assert_allclose(found["std"].get(), host.std(0, dtype="f8"), rtol=2e-7)

    def test_a_repeat_reads_chunks_that_changed_or_came_back_from_the_host(self, client):
        def double(dask_worker):
            for key in dask_worker.data.device_keys:
                chunk = dask_worker.data[key]
                chunk *= 2

        def spill_and_return(dask_worker):
            data = dask_worker.data
            while data.device_buffer.fast:
                data.device_buffer.fast.evict()
            for key in sorted(data.device_keys, key=str, reverse=True):  # to other addresses
                data[key]

        x, host = mgreduce.distribute(pattern(SHAPE, CHUNKS)), pattern()
        weights = np.arange(SHAPE[0], dtype="f4")
        with directly():
            for change, factor in (id, 1), (spill_and_return, 1), (double, 2):
                client.run(lambda dask_worker, change=change: change(dask_worker))
                assert_sums(x, factor * host, routes=[mgreduce.compute])
                mean = mgreduce.mean(x, 0, weights=weights).compute().get()
                np.testing.assert_allclose(mean, factor * np.average(host, 0, weights), rtol=1e-6)

    def test_reproducible_sums_have_the_bits_of_the_cpu(self, client):
        rng = np.random.default_rng(0)
        host = (rng.standard_normal(SHAPE) * 10.0 ** rng.integers(-12, 12, SHAPE)).astype("f4")
        lazy = da.from_array(host, (13, 50, 33))
        for x in mgreduce.distribute(lazy), lazy:
            for axis in None, 0:
                lazy_sum = mgreduce.to_host(mgreduce.sum(x, axis, reproducible=True))
                result, [by_graph] = lazy_sum.compute(), dask.compute(lazy_sum)
                expected = mgreduce.sum(host, axis, reproducible=True, device="cpu")
                assert result.tobytes() == by_graph.tobytes() == expected.tobytes()


class TestTwoWorkers(OnAnyCluster):
    workers = 2

    def test_host_chunks_go_through_the_pinned_ring(self, client):
        shape = (96, 512, 512)
        x, host = pattern(shape, (24, 512, 512)), pattern(shape)
        resident = x.persist()
        wait(resident)
        for array in resident, x.map_blocks(np.copy):
            with counting(client) as counts:
                assert_sums(array, host)
            assert counts["pinned bytes"] == 6 * host.nbytes
        assert type(mgreduce.sum(resident, 1).compute()) is np.ndarray
        assert "pinned buffers" in mgreduce.explain(resident, 1)
        with counting(client) as counts:
            total = mgreduce.sum(resident, device="cpu").compute()
        assert total == np.float32(host.sum(dtype="f8"))
        assert counts["launches"] == 0

    def test_a_file_goes_through_the_pinned_ring(self, client, tmp_path):
        host = pattern((320, 512, 512))
        np.save(tmp_path / "volume.npy", host)
        x = mgreduce.open_volume(tmp_path / "volume.npy")
        with counting(client) as counts:
            assert_sums(x, host)
        assert counts["pinned bytes"] == 6 * host.nbytes

    def test_several_results_of_a_file(self, client, tmp_path):
        np.save(tmp_path / "volume.npy", host := pattern())
        x = mgreduce.open_volume(tmp_path / "volume.npy", chunks=CHUNKS)
        for axis in None, 1:
            lazy = mgreduce.stats(x, ["min", "argmax"], axis, device="gpu")
            for found in mgreduce.compute(lazy)[0], mgreduce.compute(mgreduce.to_host(lazy))[0]:
                for name, own in found.items():
                    assert np.array_equal(mgreduce.to_host(own), getattr(host, name)(axis))
        resident = mgreduce.stats(mgreduce.distribute(x), ["min", "max"], 1)
        low, high = resident["min"], mgreduce.to_host(resident["max"])
        low, high = mgreduce.compute(low, high, scheduler=client)
        assert np.array_equal(low.get(), host.min(1))
        np.testing.assert_array_equal(high, host.max(1), strict=True)

    def test_projections_of_a_compressed_file_share_one_read(self, client, tmp_path):
        host = pattern((320, 512, 512)).astype("i2")
        x = mgreduce.open_volume(write_zarr(tmp_path / "a", host, chunks=(64, 128, 128)))
        with counting(client) as counts:
            found = mgreduce.compute(*[mgreduce.sum(x, axis) for axis in range(3)])
        for axis, own in enumerate(found):
            assert np.array_equal(own, host.sum(axis))
        assert counts["pinned bytes"] == host.nbytes

    def test_distribute_uploads_large_chunks_in_order(self, client):
        shape = (48, 512, 512)
        x = mgreduce.distribute(pattern(shape, (24, 512, 512)))
        assert np.array_equal(mgreduce.to_host(x).compute(), pattern(shape))

    def test_four_times_the_device_memory_limit(self, client):
        shape = (1024, 512, 512)
        lazy, host = pattern(shape, (8, 512, 512)), pattern(shape)
        assert host.nbytes == 4 * DEVICE_LIMIT * self.workers
        client.run(limit_pool, 3 * DEVICE_LIMIT)  # less than a worker's share
        try:
            x = mgreduce.distribute(lazy)
            spilled = client.run(lambda dask_worker: len(dask_worker.data.device_buffer.slow))
            assert min(spilled.values()) >= 48
            assert added_tasks(mgreduce.sum(x), x).total() > host.nbytes / DEVICE_LIMIT
            assert_sums(x, host)
        finally:
            client.run(limit_pool, None)

    def test_out_of_memory_names_the_chunk_size_and_the_cure(self, client):
        x = da.ones((4, 1 << 25), chunks=(2, -1), dtype="f4")
        message = r"GPU ran out of memory.*256\.00 MiB.*smaller chunks.*device_memory_limit"
        client.run(limit_pool, 16 << 20)
        try:
            with pytest.raises(MemoryError, match=message):
                mgreduce.distribute(x)
            with pytest.raises(MemoryError, match=message):
                mgreduce.sum(x, 0).compute()
        finally:
            client.run(limit_pool, None)
        assert_sums(mgreduce.distribute(pattern(SHAPE, CHUNKS)), pattern(), [None])

    def test_a_client_without_a_gpu(self, client):
        script = """
import sys, dask.array as da, numpy as np, mgreduce
from distributed import Client
host = np.arange(64 * 48, dtype="f4").reshape(64, 48)
with Client(sys.argv[1]):
    x = mgreduce.distribute(da.from_array(host, 16))
    for axis in None, 0, 1:
        result = mgreduce.sum(x, axis).compute()
        assert isinstance(result, np.ndarray | np.generic), type(result)
        assert np.array_equal(result, host.sum(axis)), axis
    assert np.array_equal(mgreduce.to_host(x).compute(), host)
    print(mgreduce.explain(x, 1))
"""
        with counting(client) as counts:
            done = subprocess.run(
                [sys.executable, "-c", script, client.scheduler.address],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
            assert done.returncode == 0, done.stderr
        assert "the GPU that holds the data" in done.stdout
        assert counts["launches"] >= 3

    def test_a_client_makes_no_context_on_an_exclusive_gpu(self, client):
        """Only root can set the compute mode, so the client is told it, and the driver is asked."""
        script = """
import ctypes, sys, cupy, dask, dask.array as da, numpy as np, mgreduce
from distributed import Client, wait
from mgreduce._backends.cuda import runtime

def has_context():
    cuda, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)

runtime.numbered(0).is_exclusive = True
assert not has_context(), "reading the compute mode"
host = np.arange(64 * 48, dtype="f4").reshape(64, 48)
calls = [("sum", None), ("sum", 0), ("argmax", None), ("median", None), ("median", 1)]
with Client(sys.argv[1]):
    lazy = da.from_array(host, 16)
    # Given a CuPy meta, Dask's own map_blocks starts a context.
    made = lazy.map_blocks(cupy.asarray, meta=host)
    declared = da.Array(made.dask, made.name, made.chunks, meta=cupy.empty((0, 0), "f4"))
    wait(persisted := declared.persist())
    assert not has_context(), "Dask's own steps"
    arrays = {"lazy": declared, "persisted": persisted, "distributed": mgreduce.distribute(lazy)}
    assert not has_context(), "placing the chunks"
    for kind, x in arrays.items():
        for name, axis in calls:
            result = getattr(mgreduce, name)(x, axis)
            for found in result.compute(), *dask.compute(result):
                assert isinstance(found, np.ndarray | np.generic), (kind, name, type(found))
                assert np.array_equal(found, getattr(np, name)(host, axis)), (kind, name, axis)
            assert not has_context(), (kind, name, axis)
        counts, edges = mgreduce.compute(*mgreduce.histogram(x, 4))
        assert np.array_equal(counts, np.histogram(host, 4)[0])
        assert "the GPU that holds the data" in str(mgreduce.explain(x, 1))
        assert np.array_equal(mgreduce.to_host(x).compute(), host)
        assert not has_context(), kind
cupy.ones(1)
assert has_context(), "the probe sees no context at all"
"""
        command = [sys.executable, "-c", script, client.scheduler.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr


class TestOverUcx(OnAnyCluster):
    workers, protocol = 4, "ucx"


class TestOverTls(OnAnyCluster):
    workers, protocol = 2, "tls"


class TestFourWorkers(OnAnyCluster):
    workers = 4

    def test_killed_workers(self, client, tmp_path):
        """It comes last, since the workers that replace the dead ones count nothing."""
        x, host = mgreduce.distribute(pattern(SHAPE, CHUNKS)), pattern()
        built_before = mgreduce.to_host(mgreduce.sum(x, 0))
        pids = client.run(os.getpid)
        os.kill(min(pids.values()), signal.SIGKILL)
        np.testing.assert_array_equal(built_before.compute(), host.sum(0))

        assert_sums(x.map_blocks(die_once, tmp_path / "died", meta=x._meta), host, [None])
        assert (tmp_path / "died").exists()
        client.wait_for_workers(self.workers, timeout=PATIENCE)
        assert len(pids.keys() - client.nthreads().keys()) in (1, 2)
        assert_sums(x, host)


@contextmanager
def dask_command(*arguments):
    command = [sys.executable, "-m", "dask", *map(str, arguments)]
    process = psutil.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": visible_gpus()[0]})
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def test_scheduler_and_workers_started_apart(tmp_path):
    import cupy

    file = tmp_path / "scheduler.json"
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    worker = ["cuda", "worker", "--device-memory-limit", "1GiB", "--local-directory", tmp_path]
    with ExitStack() as stack:
        commands = [["scheduler", "--port", 0], worker, worker]
        processes = [stack.enter_context(dask_command(*own, *common)) for own in commands]

        def until(condition):
            deadline = time.monotonic() + PATIENCE
            while not condition():
                assert [process.poll() for process in processes] == [None] * 3
                assert time.monotonic() < deadline
                time.sleep(0.1)

        until(file.exists)
        client = stack.enter_context(Client(scheduler_file=str(file)))
        until(lambda: len(client.nthreads()) == 2)
        x = mgreduce.distribute(pattern(SHAPE, CHUNKS))
        assert list(chunk_counts(client, x).values()) == [32, 32]
        assert chunk_libraries(client, x) == {cupy.ndarray.__module__}
        assert_sums(x, pattern())
