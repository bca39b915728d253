"""Scans and halos on clusters: by the direct route, in little memory, and through failures."""

import gc
import tracemalloc
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from chains import shrink_limits
from clusters import connected, directly, lazy, remove_worker, scattered, until
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scanned import CASES, RandomScan, check_case, rolled, spells

import mgreduce as mg
from mgreduce._bench.clusters import shared_gpu_cluster
from mgreduce._compat import workers
from mgreduce._execute import folds
from mgreduce._execute.direct import held, run
from mgreduce._plan import place

RAIN = np.random.default_rng(0).integers(0, 4, (72, 40, 32)).astype("f8")
CHUNKS = (6, 20, 32)
YEARS = np.arange(72) // 20


def _yearly_peaks(sums):
    return np.stack([np.nanmax(sums[year == YEARS], 0) for year in range(4)])


def _five_days(a):
    return mg.rolling(a, 5, "sum", 0)


def _slopes(library, a):
    return library.mean(np.diff(a, axis=0) ** 2 + (a[1:] + a[:-1]))


# Each is an analysis, and the same in NumPy.
ANALYSES = {
    "wettest": (lambda a: mg.nanmax(_five_days(a), 0), lambda a: np.nanmax(rolled(a, 5), 0)),
    "wettest by year": (
        lambda a: mg.stats_by(_five_days(a), YEARS, "nanmax", 0)["nanmax"],
        lambda a: _yearly_peaks(rolled(a, 5)),
    ),
    "half the rain": (
        lambda a: mg.mean(mg.cumsum(a, 0) < mg.sum(a, 0) / 2),
        lambda a: np.mean(a.cumsum(0) < a.sum(0) / 2),
    ),
    "dry spell": (lambda a: mg.max(mg.run_lengths(a < 1, 0), 0), lambda a: spells(a < 1).max(0)),
    "a series": (lambda a: mg.max(mg.cumsum(a, 0), (1, 2)), lambda a: a.cumsum(0).max((1, 2))),
    "a scan of a scan": (
        lambda a: mg.nanmax(mg.rolling(mg.cumsum(a, 0), 3, "sum", 0) - a, 0),
        lambda a: np.nanmax(rolled(a.cumsum(0), 3) - a, 0),
    ),
    "read on two levels": (
        lambda a: mg.max(mg.cumsum(a, 0) - mg.mean(mg.cumsum(a, 0)), 0),
        lambda a: np.max(a.cumsum(0) - a.cumsum(0).mean(), 0),
    ),
    "totals of slopes": (
        lambda a: mg.sum(mg.cumsum(a[1:] - a[:-1], 0), 0),
        lambda a: np.diff(a, axis=0).cumsum(0).sum(0),
    ),
    "slopes": (partial(_slopes, mg), partial(_slopes, np)),
    "periodic": (
        lambda a: mg.sum((np.roll(a, 1, 0) - np.roll(a, -1, 0)) * np.roll(a, 1, 1), 0),
        lambda a: np.sum((np.roll(a, 1, 0) - np.roll(a, -1, 0)) * np.roll(a, 1, 1), 0),
    ),
    "all the totals": (partial(mg.cumsum, axis=0), partial(np.cumsum, axis=0)),
    "all the windows": (_five_days, partial(rolled, window=5)),
}


def assert_right(name, a, values=RAIN):
    analysis, right = ANALYSES[name]
    assert_allclose(mg.to_host(analysis(a)).compute(), right(values), rtol=1e-12, err_msg=name)


def distributed(values=RAIN, chunks=CHUNKS):
    return mg.distribute(lazy(values, chunks))


def bytes_sent(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


@pytest.fixture
def small_chunks():
    """Output chunks don't grow, as they don't where the chunks are large."""
    with dask.config.set({"array.chunk-size": 1}):
        yield


def check_random_scan(client, monkeypatch, seed):
    """The chunks lie anywhere, and the direct route runs however much has to travel."""
    random, count = np.random.default_rng([seed, 2]), len(client.nthreads())

    def make(values, chunks):
        owners = random.integers(count, size=np.prod([*map(len, chunks)]))
        return scattered(client, (np.sort(owners) if seed % 2 else owners).tolist(), values, chunks)

    shrink_limits(monkeypatch, seed)
    monkeypatch.setattr(place, "_TRAVELLING_SHARE", np.inf)
    with dask.config.set({"array.chunk-size": [1, 200, "1MiB"][seed // 3 % 3]}):
        scan = RandomScan(seed, make)
        with directly():
            scan.check(mg.compute)
            scan.check(mg.compute)
        if seed % 4 == 0:
            scan.check(dask.compute)


class TestOnThreeWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with connected(3) as client:
            yield client

    @pytest.mark.parametrize("name", CASES)
    def test_cases(self, client, name, small_chunks):
        check_case(name, lambda *arguments: mg.distribute(da.from_array(*arguments)))

    @pytest.mark.parametrize("size", [1, "1MiB"])
    def test_analyses_run_no_task_and_a_repeat_sends_no_job(self, client, monkeypatch, size):
        a = distributed()
        with dask.config.set({"array.chunk-size": size}), directly():
            for name in ANALYSES:
                assert_right(name, a)
                with monkeypatch.context() as patch:
                    patch.delattr(run, "job_for")
                    assert_right(name, a)

    @pytest.mark.parametrize("seed", range(36))
    def test_random_scans(self, client, monkeypatch, seed):
        check_random_scan(client, monkeypatch, seed)

    def test_only_halos_and_carries_travel(self, client, small_chunks):
        a, row = distributed(), RAIN[0].nbytes
        # A row or four cross each boundary. Three totals travel, with 16 bytes for each element.
        for name, rows, result in (
            ("slopes", 2, mg.mean(da.diff(a, axis=0) ** 2)),
            ("windows", 8, mg.nanmax(_five_days(a))),
            ("totals", 6, mg.max(mg.cumsum(a, 0))),
            ("windows of windows", 16, mg.nanmax(_five_days(_five_days(a)))),
        ):
            before = bytes_sent(client)
            with directly():
                result.compute()
            assert 0 < bytes_sent(client) - before < (rows + 0.1) * row, name
        assert "80.00 kiB of halos between workers" in mg.explain(mg.nanmax(_five_days(a)))

    def test_the_graph_sends_only_halos_too(self, client, small_chunks):
        a = distributed(RAIN, (24, 40, 32))
        halos = [key for key in _five_days(a).dask if "halo" in key[0]]
        assert [each.shape[0] for each in client.get(dict(_five_days(a).dask), halos)] == [4, 4]

    def test_the_graph_runs_if_much_would_travel(self, client):
        a = distributed()
        for result, right in (
            (mg.sum(a * a[::-1], 0), (RAIN * RAIN[::-1]).sum(0)),
            (mg.rolling(a, 30, "sum", 0), rolled(RAIN, 30)),
        ):
            assert "lie on different workers" in mg.explain(result)
            assert_array_equal(result.compute(), right)

    def test_masked_halos_keep_their_masks(self, client):
        masked = np.ma.masked_equal(RAIN, 3)
        a = mg.distribute(da.from_array(masked, CHUNKS, asarray=False))
        assert mg.sum(a[1:] - a[:-1]).compute() == (masked[1:] - masked[:-1]).sum()
        found = mg.rolling(a, 2, "sum", 0, min_count=1).compute()[1:]
        assert_array_equal(np.nan_to_num(np.ma.filled(found, 0)), rolled(masked.filled(0), 2)[1:])

    def test_a_scan_that_is_also_wanted_or_selected_from_is_held(self, client, small_chunks):
        totals, right = mg.cumsum(distributed(), 0), RAIN.cumsum(0)
        with directly():
            found = mg.compute(totals, mg.max(totals, 0), mg.median(totals, 2))
        for each, values in zip(found, (right, right.max(0), np.median(right, 2)), strict=True):
            assert_array_equal(each, values)

    def test_workers_hold_only_a_few_chunks(self, client, monkeypatch, one_thread):
        a = mg.distribute(da.ones((2880, 1024), chunks=(16, 1024)).map_blocks(np.copy))
        monkeypatch.setattr(place, "ALWAYS_FITS", 0)
        facts = workers.WorkerFacts(False, 1, a.nbytes / 4, np.inf)  # too little to hold a result
        monkeypatch.setattr(workers, "facts", lambda _, addresses: dict.fromkeys(addresses, facts))
        with dask.config.set({"array.chunk-size": "128KiB"}), directly():
            for result, right in (
                (mg.nanmax(_five_days(a), 0), 5),
                (mg.mean(mg.cumsum(a, 0) <= mg.sum(a[:2], 0) * 720), 0.5),
                (mg.max(mg.run_lengths(a < 2, 0), 0), 2880),
            ):
                result.compute()
                tracemalloc.start()
                try:
                    assert_array_equal(result.compute(), right)
                    assert tracemalloc.get_traced_memory()[1] < a.nbytes / 2.5
                finally:
                    tracemalloc.stop()

    def test_chunks_that_move_or_spill(self, client, monkeypatch, small_chunks):
        a = scattered(client, [0, 0, 1, 1, 2, 2], RAIN, (12, 40, 32))
        for name in "wettest", "slopes", "half the rain":
            assert_right(name, a)
        first, second, _ = sorted(client.nthreads())
        moved = a.dask[a.name, 1, 0, 0]
        client.submit(len, moved, workers=[second]).result()
        client.run_on_scheduler(_drop_replica, first, moved.key)
        until(lambda: client.who_has([moved])[moved.key] == (second,))
        with directly():
            for name in "wettest", "slopes", "half the rain":
                assert_right(name, a)
        monkeypatch.setattr(held, "unspilled", lambda _, keys: [None] * len(keys))
        assert_right("wettest", a)

    def test_nothing_outlives_a_call(self, client, monkeypatch, small_chunks):
        left = []
        clear = held.Held.clear
        monkeypatch.setattr(held.Held, "clear", lambda self: (left.extend(self.made), clear(self)))
        a = distributed()
        for name in "wettest", "dry spell", "slopes", "a scan of a scan":
            assert_right(name, a)
        assert not left
        del a
        gc.collect()
        until(lambda: not any(client.has_what().values()))


def _drop_replica(address, key, dask_scheduler):
    dask_scheduler.request_remove_replicas(address, [key], stimulus_id="moved")


@pytest.mark.parametrize("name", ["wettest", "half the rain"])
def test_a_worker_that_dies_before_it_sends(monkeypatch, name, small_chunks):
    with connected(3) as client:
        a, carry_out = distributed(), held.Held.carry_out
        assert_right(name, a)
        victim = sorted(client.nthreads())[1]

        def dying(self, action, worker):
            if worker.address == victim and victim in client.nthreads():
                remove_worker(client, victim)
            carry_out(self, action, worker)

        monkeypatch.setattr(held.Held, "carry_out", dying)
        assert_right(name, a)
        assert victim not in client.nthreads()


def test_emulated_gpu_workers_prepare_a_readers_folds_once(emulated, monkeypatch):
    monkeypatch.setattr(workers, "is_cuda_worker", lambda _: True)
    monkeypatch.setattr(workers, "_known", {})
    with connected(2), dask.config.set({"array.chunk-size": "256KiB"}):
        a = distributed()
        with directly():
            for name in "wettest", "dry spell", "slopes":
                assert_right(name, a)
                with monkeypatch.context() as patch:
                    patch.delattr(folds.Fold, "prepare")
                    assert_right(name, a)


@pytest.mark.gpu
@pytest.mark.timeout(300)
class TestOnGpuWorkers:
    @pytest.fixture(scope="class", params=[1, 2], ids=["one worker", "two workers"])
    @classmethod
    def client(cls, request):
        with shared_gpu_cluster(request.param) as cluster, Client(cluster) as client:
            yield client

    @pytest.mark.parametrize("name", CASES)
    def test_cases(self, client, name, small_chunks):
        check_case(name, lambda *arguments: mg.distribute(da.from_array(*arguments)))

    @pytest.mark.parametrize("size", [1, "128MiB"])
    @pytest.mark.parametrize("name", ANALYSES)
    def test_analyses_by_both_routes(self, client, name, size):
        values = np.tile(RAIN, (1, 1, 16))  # so that halos go through pinned memory
        a = distributed(values, (6, 20, 256))
        with dask.config.set({"array.chunk-size": size}):
            with directly():
                assert_right(name, a, values)
                assert_right(name, a, values)
            with dask.config.set({"mgreduce.direct": False}):
                assert_right(name, a, values)

    def test_nothing_outlives_a_call(self, client, small_chunks):
        def used():
            import cupy

            return cupy.get_default_memory_pool().used_bytes()

        a = distributed()
        before = sum(client.run(used).values())
        for name in ANALYSES:
            assert_right(name, a)
        del a
        gc.collect()
        until(lambda: sum(client.run(used).values()) < before - RAIN.nbytes / 2)
