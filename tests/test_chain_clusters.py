"""Chains on resident chunks run no task, survive what happens between stages, and leave nothing."""

import cProfile
import gc
import pstats
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod

import dask
import emulation
import numpy as np
import pytest
from chains import ANALYSES, COMPUTES, Chain, shrink_limits
from clusters import (
    PATIENCE,
    connected,
    directly,
    holders,
    lazy,
    remove_worker,
    scattered,
    tasks_run,
    until,
)
from distributed import Event, futures_of
from sample_files import volume

import mgreduce
from mgreduce._backends import dispatch
from mgreduce._compat import workers
from mgreduce._execute import folds
from mgreduce._execute.direct import itinerary, run
from mgreduce._plan import place, portions, strips

pytestmark = pytest.mark.timeout(3 * PATIENCE)
A = volume((12, 10, 16), "f8") + 1
B, CHUNKS = A[::-1].copy(), (4, 5, 8)
PLACEMENTS = {"one": [0] * 12, "slabs": [0] * 4 + [1] * 4 + [2] * 4, "mixed": [0, 1, 2, 2] * 3}
# Dask otherwise keeps its last messages, and leaves `scheduler` set once a client has closed.
SETTINGS = {"distributed.admin.low-level-log-length": 0, "scheduler": None}


@pytest.fixture(params=["client", "workers"])
def finisher(request, monkeypatch):
    """Who merges partials, and takes the steps after them."""
    if request.param == "workers":
        leave_all_to_the_workers(monkeypatch)


def leave_all_to_the_workers(monkeypatch):
    monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 0)
    monkeypatch.setattr(place, "_CLIENT_STAGE_BYTES", 0)


@pytest.fixture
def outputs(monkeypatch):
    """Weak references to the partials and results that are made from now on."""
    made = []

    def watched(function):
        def call(*arguments):
            arrays = function(*arguments)
            made.extend(map(weakref.ref, arrays if isinstance(arrays, list) else [arrays]))
            return arrays

        return call

    fold = dispatch.PreparedFold
    for owner, name in (fold, "partial"), (fold, "results"), (dispatch, "finalize"):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    return made


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def assert_right(name, a, b, values=(A, B)):
    found = mgreduce.to_host(ANALYSES[name](mgreduce, a, b).compute())
    np.testing.assert_allclose(found, ANALYSES[name](np, *values), 1e-12, strict=True)


@pytest.fixture(scope="class")
def client():
    with dask.config.set(SETTINGS), connected(3) as client:
        yield client


class TestOnASteadyCluster:
    @pytest.fixture
    def gpu_workers(self, client, emulated, monkeypatch):
        monkeypatch.setattr(workers, "is_cuda_worker", lambda worker: True)
        monkeypatch.setattr(workers, "_known", {})

    def pair(self, client, placement="mixed"):
        return [scattered(client, PLACEMENTS[placement], values, CHUNKS) for values in (A, B)]

    @pytest.mark.parametrize("placement", PLACEMENTS)
    def test_analyses_run_no_task(self, client, finisher, placement):
        (a, b), before = self.pair(client, placement), tasks_run(client)
        with directly():
            for name in ANALYSES:
                assert_right(name, a, b)
            together = mgreduce.compute({k: each(mgreduce, a, b) for k, each in ANALYSES.items()})
        for name, found in together[0].items():
            np.testing.assert_allclose(found, ANALYSES[name](np, A, B), 1e-12)
        assert tasks_run(client) == before

    @pytest.mark.parametrize("seed", range(36))
    def test_random_chains(self, client, monkeypatch, seed):
        def put(values, chunks):
            count = 1 if seed % 7 == 1 else 3
            owners = np.random.default_rng(seed).integers(count, size=prod(map(len, chunks)))
            return scattered(client, sorted(owners) if seed % 2 else list(owners), values, chunks)

        shrink_limits(monkeypatch, seed)
        chain = Chain(seed, put, dask_steps=seed % 3 == 0)
        if seed % 3 == 0:
            for compute in COMPUTES.values():
                chain.check(compute)
        else:
            with directly():
                for compute in "own", "mgreduce", "mgreduce":  # the last finds the jobs kept
                    chain.check(COMPUTES[compute])

    def test_the_clients_work_grows_in_step_with_the_chunks(self, client):
        def calls(side):
            values = volume((2 * side, 2 * side), "f8")
            x = scattered(client, [n % 3 for n in range(side * side)], values, 2)
            with directly(), cProfile.Profile() as profile:
                found = mgreduce.median(x, 0).compute()
            np.testing.assert_array_equal(found, np.median(values, 0))
            counts = pstats.Stats(profile).stats
            return max(n for (file, *_), (n, *_) in counts.items() if "mgreduce/" in file)

        assert calls(16) < 2 * 4 * calls(8)

    def test_it_waits_for_chunks_that_are_being_persisted(self, client):
        def held_up(chunk):
            assert Event("go").wait(PATIENCE)
            return chunk

        a = lazy(A, CHUNKS).map_blocks(held_up, meta=A).persist()
        with ThreadPoolExecutor(1) as caller, directly():
            call = caller.submit(assert_right, "z-score", a, None)
            try:
                with pytest.raises(TimeoutError):
                    call.result(0.3)
            finally:
                Event("go").set()
            call.result(PATIENCE)

    def test_it_raises_the_error_of_a_chunk_that_is_being_persisted(self, client):
        def failing(chunk, block_id=None):
            time.sleep(0.02)
            if block_id == (1, 1, 0):
                raise LookupError("no such frame")
            return chunk

        a = lazy(A, CHUNKS).map_blocks(failing, meta=A).persist()
        with pytest.raises(LookupError, match="no such frame"):
            assert_right("z-score", a, None)

    def test_from_several_threads(self, client, finisher, monkeypatch):
        monkeypatch.setattr(itinerary, "_STEP_BYTES", 1000)
        a, b = self.pair(client)
        with directly(), ThreadPoolExecutor(5) as threads:
            calls = [threads.submit(assert_right, name, a, b) for name in [*ANALYSES] * 2]
            for call in calls:
                call.result(PATIENCE)

    def test_nothing_outlives_a_call(self, client, finisher, outputs, no_collections):
        a, b = self.pair(client)
        stores = [worker.data for worker in client.cluster.workers.values()]
        for name in ANALYSES:
            assert_right(name, a, b)
            until(lambda: all(output() is None for output in outputs))
        assert outputs
        names = a.name, b.name
        del a, b
        until(lambda: not any(key[0] in names for store in stores for key in list(store)))

    @pytest.mark.parametrize("name", ["z-score", "anomalies", "above the median"])
    def test_on_gpus_a_repeat_reads_the_chunks_as_they_are_now(
        self, client, gpu_workers, finisher, name
    ):
        a = mgreduce.distribute(lazy(A, CHUNKS))
        with directly():
            assert_right(name, a, None)
            for worker in client.cluster.workers.values():
                for key, chunk in list(worker.data.items()):
                    if key[0] == a.name:
                        chunk.view(np.ndarray)[...] = (chunk.view(np.ndarray) - 50) ** 2
            assert_right(name, a, None, ((A - 50) ** 2, None))

    @pytest.mark.parametrize("name", ["weighted mean", "z-score", "of a projection"])
    def test_on_gpus_a_repeat_prepares_nothing_and_launches_what_explain_says(
        self, client, gpu_workers, launches, finisher, monkeypatch, name
    ):
        a, b = (mgreduce.distribute(lazy(values, CHUNKS)) for values in (A, B))
        assert_right(name, a, b)
        text = mgreduce.explain(ANALYSES[name](mgreduce, a, b))
        prepared, prepare = [], folds.Fold.prepare
        monkeypatch.setattr(folds.Fold, "prepare", lambda *a: prepared.append(a) or prepare(*a))
        monkeypatch.delattr(run, "job_for")
        launches.clear()
        with directly():
            assert_right(name, a, b)
        assert not prepared
        assert len(launches) == int(re.search(r"Launches: +(\d+) on the workers' GPUs", text)[1])

    def test_nothing_outlives_a_call_on_a_gpu(self, client, gpu_workers, finisher, no_collections):
        def new_bytes():
            with emulation._one_grid_at_a_time:
                new = [memory for memory in emulation._allocations.values() if memory not in old]
            return sum(memory.bounds[1] - memory.bounds[0] for memory in new)

        values = volume((12, 40, 64), "f8")
        emulation.GPUS[0].tickets()  # which a GPU keeps for all its launches
        old = weakref.WeakSet(emulation._allocations.values())
        a = mgreduce.distribute(lazy(values, (4, 20, 64)))
        with directly():
            assert_right("z-score", a, None, (values, None))
        # The kept launches hold their tables of chunks, which are smaller than any result.
        until(lambda: new_bytes() - values.nbytes < values[0].nbytes / 2)
        del a
        until(lambda: new_bytes() == 0)

    @pytest.mark.parametrize("seed", range(4, 7))
    def test_random_chains_on_gpus(self, client, gpu_workers, monkeypatch, seed):
        shrink_limits(monkeypatch, seed)
        chain = Chain(seed, lambda *given: mgreduce.distribute(lazy(*given)), length=2)
        with directly():
            for _ in range(2):
                chain.check(mgreduce.compute)


def test_analyses_run_no_task_on_a_single_worker():
    with dask.config.set(SETTINGS), connected(1):
        a, b = (lazy(values, CHUNKS).persist() for values in (A, B))
        with directly():
            for name in ANALYSES:
                assert_right(name, a, b)


class TestBetweenTwoStages:
    """The z-score's first results stay on the workers. The median's passes go by the client."""

    CHAINS = pytest.mark.parametrize("name", ["z-score", "median deviation", "above the median"])

    @pytest.fixture
    def client(self, monkeypatch):
        leave_all_to_the_workers(monkeypatch)
        with dask.config.set(SETTINGS), connected(3) as client:
            yield client

    @pytest.fixture
    def a(self, client, monkeypatch, name):
        if name == "above the median":
            monkeypatch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", 0)
        return mgreduce.distribute(lazy(A, CHUNKS))

    @pytest.fixture
    def pause(self, monkeypatch):
        """Events: a worker is about to read an earlier stage's result, and it may go on."""
        reached, go, first = threading.Event(), threading.Event(), [True]
        prepare = folds.Fold.prepare

        def pausing(fold, *arguments):
            if len(fold.files) > 1:
                with suppress(IndexError):
                    first.pop()
                    reached.set()
                    assert go.wait(PATIENCE)
            return prepare(fold, *arguments)

        monkeypatch.setattr(folds.Fold, "prepare", pausing)
        yield reached, go
        go.set()

    @CHAINS
    @pytest.mark.parametrize("event", ["lost", "retired"])
    @pytest.mark.parametrize("rounds", ["one", "many"])
    def test_a_worker_goes(self, client, a, pause, monkeypatch, name, event, rounds):
        if rounds == "many":
            monkeypatch.setattr(itinerary, "_STEP_BYTES", 1)
        (reached, go), address = pause, holders(client, a)[-1]
        with ThreadPoolExecutor(1) as caller:
            call = caller.submit(assert_right, name, a, None)
            try:
                assert reached.wait(PATIENCE)
                if event == "lost":
                    remove_worker(client, address)
                else:
                    client.retire_workers([address], close_workers=False)
            finally:
                go.set()
            call.result(PATIENCE)
        until(lambda: all(client.who_has(futures_of(a)).values()))
        # The client hears that a lost chunk is back a little later than the scheduler does.
        until(lambda: all(future.status == "finished" for future in futures_of(a)))
        with directly():
            assert_right(name, a, None)

    @CHAINS
    def test_ctrl_c(self, client, a, pause, outputs, name):
        if threading.current_thread() is not threading.main_thread():
            pytest.skip("only the main thread gets signals")
        (reached, go), main = pause, threading.get_ident()

        def press():
            if reached.wait(PATIENCE):
                signal.pthread_kill(main, signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            assert_right(name, a, None)
        with directly():
            assert_right(name, a, None)
        go.set()
        until(lambda: gc.collect() >= 0 and all(output() is None for output in outputs))

    @CHAINS
    def test_an_error_reaches_the_caller(self, client, a, outputs, monkeypatch, name):
        def failing(fold, *arguments):
            if len(fold.files) > 1 and faults:
                raise LookupError(faults.pop())
            return prepare(fold, *arguments)

        prepare, faults = folds.Fold.prepare, ["a fault"]
        monkeypatch.setattr(folds.Fold, "prepare", failing)
        with directly():
            with pytest.raises(LookupError, match="a fault"):
                assert_right(name, a, None)
            assert_right(name, a, None)
        until(lambda: gc.collect() >= 0 and all(output() is None for output in outputs))
