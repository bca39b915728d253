"""The direct route gives what the graph gives, and runs no task."""

import copy
import gc
import pickle
import threading
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dask
import dask.array as da
import emulation
import numpy as np
import pytest
from clusters import (
    EVERY_AXIS,
    PATIENCE,
    VOLUME,
    channel_threads,
    connected,
    directly,
    lazy,
    own_channels,
    persisted,
    scattered,
    tasks_run,
    until,
)
from distributed import Client, Future, futures_of
from distributed.comm import Comm
from problems import random_problem
from references import expect, expect_pair

import mgreduce
from mgreduce._api.table import PAIR_STATISTICS, STATISTICS
from mgreduce._backends import dispatch, moving
from mgreduce._compat import workers
from mgreduce._execute import folds as tasks
from mgreduce._execute.direct import conversation, itinerary, opening, run, service
from mgreduce._plan import place, portions, sources

THIRDS = sorted(np.arange(64) % 3)
SHUFFLED = np.random.default_rng(0).permutation(THIRDS).tolist()
SLABS = [0] * 16 + [1] * 16 + [2] * 32
FEW = (4, 6, 8)


@pytest.fixture(scope="module")
def client():
    # Dask otherwise keeps its last thousand messages, with the tasks in them.
    with dask.config.set({"distributed.admin.low-level-log-length": 0}), connected(3) as client:
        yield client


@pytest.fixture(params=["client", "peers"])
def finisher(request, monkeypatch):
    """Who merges the partials of workers that share an output."""
    monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 2**30 if request.param == "client" else 0)


@pytest.fixture
def gpu_workers(client, emulated, monkeypatch):
    monkeypatch.setattr(workers, "is_cuda_worker", lambda worker: True)
    monkeypatch.setattr(workers, "_known", {})


def outcome(compute, build):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            [value] = compute(build())
        except (TypeError, ValueError, ZeroDivisionError) as error:
            value = error
    return value, {(each.category, str(each.message)) for each in caught}


def assert_routes_agree(build):
    """Returns the direct route's value, whose numbers are for the caller to check."""
    by_graph, graph_warnings = outcome(dask.compute, build)
    with directly():
        direct, direct_warnings = outcome(mgreduce.compute, build)
    assert direct_warnings == graph_warnings
    if isinstance(by_graph, Exception):
        assert repr(direct) == repr(by_graph)
        return direct
    pairs = zip(direct.values(), by_graph.values(), strict=True) if type(direct) is dict else None
    for one, other in pairs or [(direct, by_graph)]:
        assert (type(one), one.shape, one.dtype) == (type(other), other.shape, other.dtype)
        assert np.array_equal(np.ma.getmaskarray(one), np.ma.getmaskarray(other))
    return direct


def equal(found, right):
    return np.array_equal(np.asarray(found), right)


@pytest.mark.parametrize("owners", [SLABS, THIRDS, SHUFFLED, [1] * 64], ids=lambda o: str(o[14:24]))
def test_any_placement_and_axes(client, finisher, owners):
    x = scattered(client, owners)
    with directly():
        for axis in [*EVERY_AXIS, ()]:
            found = mgreduce.sum(x, axis).compute()
            np.testing.assert_array_equal(found, VOLUME.sum(axis), strict=True)
        for axis in None, 0, 2:
            found = mgreduce.argmax(x, axis, keepdims=True).compute()
            np.testing.assert_array_equal(found, VOLUME.argmax(axis, keepdims=True), strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_random_problems_by_both_routes(client, finisher, seed):
    values, axis, chunks, keywords = random_problem(seed)
    x = mgreduce.distribute(da.from_array(values, chunks, asarray=False))
    for name in np.random.default_rng(seed).choice(list(STATISTICS), 4).tolist():
        keywords = {
            k: v
            for k, v in keywords.items()
            if k in ("where", "keepdims", *STATISTICS[name].keywords)
        }
        found = assert_routes_agree(lambda n=name, k=keywords: mgreduce.stats(x, n, axis, **k))
        if not isinstance(found, Exception):
            expect(name, values, axis, **keywords).check(found[name])


@pytest.mark.parametrize("name", STATISTICS)
def test_every_statistic(client, name):
    values = VOLUME / 50
    values[:, 3, 5] = values[2, 7, 1] = np.nan
    x = scattered(client, [0, 1, 2, 0, 1, 2, 0, 1], values, FEW)
    found = assert_routes_agree(lambda: getattr(mgreduce, name)(x, 0))
    if name.startswith("nanarg"):
        assert "All-NaN slice" in str(found)
    else:
        expect(name, values, 0).check(found)


@pytest.mark.filterwarnings("ignore:Degrees of freedom:RuntimeWarning")
@pytest.mark.parametrize("name", PAIR_STATISTICS)
def test_pairs(client, finisher, name):
    a, b = np.cos(VOLUME), VOLUME / 50
    b[:, 3, 5] = b[2, 7, 1] = np.nan
    x, y = (scattered(client, [0, 1, 2, 0, 1, 2, 0, 1], host, FEW) for host in (a, b))
    function, series = getattr(mgreduce, name), a[:, :1, :1]
    expect_pair(name, a, b, 0).check(assert_routes_agree(lambda: function(x, y, 0)))
    expect_pair(name, series, b, 0).check(assert_routes_agree(lambda: function(series, y, 0)))
    apart = scattered(client, [2] * 8, a, FEW)
    expect_pair(name, a, b, 0).check(function(apart, y, 0).compute())


def test_reproducible_bits(client, finisher):
    rng = np.random.default_rng(1)
    host = (rng.standard_normal(VOLUME.shape) * 10.0 ** rng.integers(-9, 9, VOLUME.shape)).astype(
        "f4"
    )
    x = scattered(client, SHUFFLED, host)
    for axis in None, 0:
        result = mgreduce.sum(x, axis, reproducible=True)
        with directly():
            direct = result.compute()
        whole = mgreduce.sum(host, axis, reproducible=True)
        assert direct.tobytes() == dask.compute(result)[0].tobytes() == whole.tobytes()


def test_sums_of_several_things(client, finisher):
    records = np.zeros(VOLUME.shape, [("mass", "f4"), ("velocity", "i2", 2)])
    records["mass"], records["velocity"] = VOLUME, np.stack([VOLUME, -VOLUME], -1)
    x, y = scattered(client, THIRDS), scattered(client, THIRDS, VOLUME.astype("i2") * 2)
    fields, mapping = scattered(client, THIRDS, records), np.array([[0, 15], [3, 3]])
    with directly():
        many, by_field, packed, weighed = mgreduce.compute(
            mgreduce.sum_many([x, y], 0),
            mgreduce.sum_fields(fields, axis=0),
            mgreduce.sum_packed(x, mapping, 0),
            mgreduce.average(x, 0, weights=np.arange(8), returned=True),
        )
    total = VOLUME.sum(0)
    np.testing.assert_equal(many, (total, 2 * total))
    np.testing.assert_equal(by_field, {name: records[name].sum(0) for name in records.dtype.names})
    np.testing.assert_array_equal(packed, total[..., mapping], strict=True)
    np.testing.assert_allclose(weighed, np.average(VOLUME, 0, np.arange(8), True), rtol=1e-15)


def test_masks_scalars_and_empty_or_unknown_chunks(client, finisher):
    masked = np.ma.masked_less(VOLUME.astype("i2"), 60)
    x = mgreduce.distribute(da.from_array(masked, FEW, asarray=False))
    assert assert_routes_agree(lambda: mgreduce.max(x, 0)).tolist() == masked.max(0).tolist()
    ragged = mgreduce.distribute(lazy(chunks=((0, 5, 0, 3), (12, 0), (7, 9))))
    chosen, scalar = (persisted(a) for a in (lazy(chunks=FEW)[lazy(chunks=FEW) > 0], lazy().max()))
    nothing = persisted(da.ones((4, 0), chunks=2))
    with directly():
        assert equal(mgreduce.sum(ragged, 0), VOLUME.sum(0))
        assert float(mgreduce.sum(chosen)) == VOLUME[VOLUME > 0].sum()
        assert float(mgreduce.sum(scalar)) == VOLUME.max()
        assert mgreduce.sum(nothing, 0).compute().shape == (0,)


@pytest.mark.parametrize("axis", [0, 1, ()])
def test_a_large_result_comes_in_bounded_rounds(client, finisher, monkeypatch, axis):
    monkeypatch.setattr(itinerary, "_STEP_BYTES", 500)
    sizes, real = [], service._Run._take_step

    def noted(self, step, jobs, *others):
        sizes.append(sum(np.prod(jobs[order.token].job.fold.shape) * 8 for order in step.actions))
        return real(self, step, jobs, *others)

    monkeypatch.setattr(service._Run, "_take_step", noted)
    x = scattered(client, SHUFFLED)
    with dask.config.set({"array.chunk-size": 200}), directly():
        assert equal(mgreduce.sum(x, axis), VOLUME.sum(axis))
    assert max(sizes) <= 500 < sum(sizes)


def test_large_partials_merge_among_the_workers(client):
    host = np.random.default_rng(0).integers(0, 9, (3, 300, 400)).astype("f4")
    x, total = scattered(client, [0, 1, 2], host, (1, -1, -1)), host.sum(0)
    counters = client.cluster.workers.values()
    before = sum(worker.transfer_outgoing_bytes_total for worker in counters)
    with directly():
        assert equal(mgreduce.sum(x, 0), total)
    sent = sum(worker.transfer_outgoing_bytes_total for worker in counters) - before
    assert sent == 2 * (2 * total.nbytes) + total.nbytes
    assert "1.83 MiB of partial results between workers, then 468.75 kiB" in mgreduce.explain(x, 0)


def test_several_results_share_a_round_trip(client, monkeypatch):
    trips, real = [], conversation.Conversation.take_turn

    def noted(*arguments):
        trips.append(1)
        return real(*arguments)

    monkeypatch.setattr(conversation.Conversation, "take_turn", noted)
    x, y = scattered(client, THIRDS), scattered(client, SLABS, -VOLUME)
    things = {"x": [mgreduce.sum(x, 1), 7], "y": mgreduce.stats(y, ["min", "argmax"])}
    with directly():
        found = mgreduce.compute(things, "text")
    right = {"x": [VOLUME.sum(1), 7], "y": {"min": -VOLUME.max(), "argmax": VOLUME.argmin()}}
    np.testing.assert_equal(found, (right, "text"))
    assert len(trips) == 1
    mixed = mgreduce.compute(mgreduce.sum(x), x.max(), dask.delayed(abs)(-1), mgreduce.sum(x + 1))
    assert mixed == (VOLUME.sum(), VOLUME.max(), 1, (VOLUME + 1).sum())
    assert mgreduce.compute() == () and mgreduce.compute([1]) == ([1],)


def test_operands_that_share_a_name_keep_their_own_values(client):
    x = scattered(client, THIRDS)
    with directly():
        for mask in VOLUME > 0, VOLUME < 0:
            where = da.from_array(mask, x.chunks, name="mask")
            assert mgreduce.sum(x, where=where).compute() == VOLUME[mask].sum()


@pytest.mark.parametrize("length", [50, place.MOST_KEPT_BYTES // 8 + 1])
def test_stages_that_differ_only_in_their_weights(client, length):
    def refined(library, x):
        level = library.mean(x)
        for weights in all_weights:
            level = library.mean((x - level) * weights)
        return level

    host, all_weights = np.random.default_rng(0).random((2, 3, length))
    x = scattered(client, [0, 1, 2], host, (1, -1))
    for _ in range(2):
        with directly():
            assert refined(mgreduce, x).compute() == pytest.approx(refined(np, host), rel=1e-12)
        all_weights = all_weights[::-1]


def test_two_results_share_no_memory(client):
    result = mgreduce.sum(scattered(client, THIRDS), 0)
    with directly():
        one, other = mgreduce.compute(result, mgreduce.to_host(result))
    one += 1
    assert equal(other, VOLUME.sum(0))


def test_a_chunk_that_counts_twice_is_noticed(client, monkeypatch):
    x, real = scattered(client, THIRDS), run.job_for
    mgreduce.sum(x)  # notes the holders, before every worker has every chunk
    monkeypatch.setattr(
        run, "job_for", lambda stage, portion, _: real(stage, portion, portion.parts[0])
    )
    client.replicate(list(x.dask.values()))
    assert mgreduce.sum(x).compute() == VOLUME.sum()


class TestWhenTheGraphRuns:
    def check(self, client, build, why, **keywords):
        result, before = build(mgreduce.sum), tasks_run(client)
        until(lambda: result.name not in {key[0] for key in client.cluster.scheduler.tasks})
        value = result.compute(**keywords)
        until(lambda: tasks_run(client) > before)
        assert why in build(mgreduce.explain)
        return value

    def test_settings(self, client):
        x = scattered(client, THIRDS)
        with dask.config.set({"mgreduce.direct": False}):
            assert self.check(client, lambda f: f(x), "graph, since the setting") == VOLUME.sum()
        assert self.check(client, lambda f: f(x), "direct", scheduler=client) == VOLUME.sum()
        with dask.annotate(priority=3):
            assert self.check(client, lambda f: f(x), "annotations") == VOLUME.sum()
        with dask.config.set(scheduler="sync"):
            assert "not the current scheduler" in mgreduce.explain(x)

        class Wrapper:
            def get(self, *arguments, **keywords):
                return client.get(*arguments, **keywords)

        with dask.config.set(scheduler=Wrapper().get):
            assert mgreduce.sum(x).compute() == VOLUME.sum()

    def test_operands(self, client):
        x, mask = scattered(client, THIRDS), VOLUME > 0
        for where, why in (
            (x.map_blocks(lambda chunk: chunk > 0), "yet to be computed"),
            (scattered(client, SLABS, mask), "different"),
        ):
            found = self.check(client, lambda f, w=where: f(x, where=w), why)
            assert found == VOLUME[mask].sum()
        rounded = x.map_blocks(lambda chunk: chunk.round())
        assert self.check(client, lambda f: f(rounded), "not on workers") == VOLUME.round().sum()


class TestStillADaskArray:
    @pytest.fixture
    def result(self, client):
        return mgreduce.sum(scattered(client, THIRDS), 1)

    def test_its_graph_is_made_only_when_needed(self, client, result):
        assert type(result) is da.Array
        with directly():
            for each in result, result.copy(), copy.deepcopy(result), mgreduce.to_host(result):
                assert equal(each, VOLUME.sum(1))
        assert not result.dask.layers[result.name].is_materialized()
        np.testing.assert_array_equal(result[1:3].T.compute(), VOLUME.sum(1)[1:3].T)
        np.testing.assert_array_equal(persisted(result).compute(), VOLUME.sum(1))

    def test_it_pickles(self, result):
        twin = pickle.loads(pickle.dumps(result))
        assert twin.name == result.name
        np.testing.assert_array_equal(twin.compute(), VOLUME.sum(1))

    def test_changes_in_place(self, client, result):
        right = VOLUME.sum(1)
        result[0] = right[0] = 1
        np.testing.assert_array_equal(result.compute(), right)
        np.add(result, 1, out=result)
        np.testing.assert_array_equal(mgreduce.compute(result)[0], right + 1)
        mgreduce.max(scattered(client, SLABS), 1, out=result)
        with directly():
            np.testing.assert_array_equal(result.compute(), VOLUME.max(1))

    def test_the_input_changes_in_place_after_the_call(self, client):
        x = scattered(client, THIRDS)
        before = mgreduce.sum(x)
        x[0] = 0
        assert before.compute() == dask.compute(before)[0] == VOLUME.sum()
        assert mgreduce.sum(x).compute() == VOLUME[1:].sum()

    def test_xarray(self, client):
        xr = pytest.importorskip("xarray")
        pytest.importorskip("mgreduce.xarray")
        field = xr.DataArray(scattered(client, THIRDS), {"z": np.arange(8)}, ("z", "y", "x"), "f")
        plain = field.compute()
        peak, both = field.mgreduce.max("y"), field.mgreduce.stats(["min", "sum"], "x")
        with directly():
            assert equal(peak.values, VOLUME.max(1))
            found, found_both = mgreduce.compute(peak, both)
        xr.testing.assert_identical(found, plain.max("y"))
        xr.testing.assert_equal(
            found_both, xr.Dataset({"min": plain.min("x"), "sum": plain.sum("x")})
        )
        assert isinstance(peak.data, da.Array) and isinstance(both["min"].data, da.Array)
        mixed = xr.Dataset({"peak": peak, "field": field, "less": field - peak})
        right = xr.Dataset({"peak": found, "field": plain, "less": plain - found})
        for each in mixed.compute(), *mgreduce.compute(mixed):
            xr.testing.assert_equal(each, right)


class TestOnGpuWorkers:
    def test_any_axes(self, client, gpu_workers, finisher):
        x = mgreduce.distribute(lazy(chunks=FEW))
        with directly():
            for axis in None, 0, 1:
                result = mgreduce.sum(x, axis)
                found, on_host = mgreduce.compute(result, mgreduce.to_host(result))
                assert (type(found), type(on_host)) == (emulation.DeviceArray, np.ndarray)
                assert equal(mgreduce.to_host(found), VOLUME.sum(axis))
                assert equal(on_host, VOLUME.sum(axis))

    def test_a_large_result_travels_in_pieces(self, client, gpu_workers, monkeypatch):
        def noted(self, count, folded):
            replies.append(count)
            if len(replies) == failing:
                raise MemoryError
            return real(self, count, folded)

        monkeypatch.setattr(portions, "_LEAST_PIECE_BYTES", 256)
        monkeypatch.setattr(service, "_REPLY_BYTES", 64)
        real, replies, failing = service._Run._reply, [], None
        monkeypatch.setattr(service._Run, "_reply", noted)
        monkeypatch.setattr(sources.Resident, "on_gpu", True)
        x = scattered(client, [0] * 64)
        with directly():
            assert equal(mgreduce.sum(x, 1), VOLUME.sum(1))
        assert replies == [1] * 4
        failing = 7
        assert equal(mgreduce.sum(x, 1), VOLUME.sum(1))
        assert len(replies) == failing

    def test_gpu_arrays_go_through_the_endpoint_of_a_ucx_connection(
        self, client, gpu_workers, monkeypatch
    ):
        class Endpoint:
            def __init__(self, comm):
                self._comm = comm

            async def send(self, array):
                sent.append(array.nbytes)
                await self._comm.write(array.tobytes())

            async def recv(self, array):
                array.view(np.ndarray)[...] = np.frombuffer(await self._comm.read(), np.uint8)

        sent, x = [], mgreduce.distribute(lazy(chunks=(1, 12, 16)))
        monkeypatch.setattr(Comm, "ep", property(Endpoint), raising=False)
        monkeypatch.setattr(moving, "_LEAST_BULK_BYTES", 0)
        monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 0)
        monkeypatch.setattr(opening, "carries_gpu_arrays", lambda address: True)
        monkeypatch.setattr(opening, "can_take_socket", lambda comm: False)
        with own_channels(client), directly():
            assert equal(mgreduce.to_host(mgreduce.sum(x, 0).compute()), VOLUME.sum(0))
        results, partials = VOLUME[0].size * 4, VOLUME[0].size * 8
        assert sum(sent) == results + 2 * partials

    def test_a_repeat_is_one_launch_a_worker_and_no_preparing(
        self, client, gpu_workers, launches, monkeypatch
    ):
        x, mask = mgreduce.distribute(lazy()), VOLUME[:1] > 0
        right = VOLUME.sum(where=mask)
        assert mgreduce.to_host(mgreduce.sum(x, where=mask)).compute() == right
        launches.clear()
        for owner, name in (
            (tasks.Fold, "prepare"),
            (dispatch.PreparedFold, "__init__"),
            (run, "job_for"),
        ):
            monkeypatch.delattr(owner, name)
        with directly():
            assert mgreduce.to_host(mgreduce.sum(x, where=mask)).compute() == right
        assert len(launches) == 3

    def test_two_threads_prepare_one_job_and_each_keeps_its_weights(
        self, client, gpu_workers, monkeypatch
    ):
        """Launches know only addresses, and the job keeps the uploads of only the later thread."""
        uploads, alive = [], []
        prepared, stored = (threading.Barrier(2, timeout=PATIENCE) for _ in range(2))
        real = moving.beside, dispatch.PreparedFold.let_go, dispatch.PreparedFold.results

        def beside(*arguments):
            uploads.append(weakref.ref(array := real[0](*arguments)))
            return array

        def let_go(self):
            prepared.wait()
            return real[1](self)

        def results(self):
            stored.wait()
            alive.extend(upload() is not None for upload in uploads)
            stored.wait()
            return real[2](self)

        x = persisted(lazy(chunks=-1).map_blocks(moving.to_gpu, meta=moving.to_gpu(VOLUME)))
        mask = VOLUME[:1] > 0
        total = mgreduce.to_host(mgreduce.sum(x, where=mask))
        assert "direct" in mgreduce.explain(total)
        monkeypatch.setattr(moving, "beside", beside)
        monkeypatch.setattr(dispatch.PreparedFold, "let_go", let_go)
        monkeypatch.setattr(dispatch.PreparedFold, "results", results)
        with ThreadPoolExecutor(2) as callers, directly():
            found = [*callers.map(mgreduce.compute, [total] * 2)]
        assert alive == [True] * 4
        assert found == [(VOLUME.sum(where=mask),)] * 2

    def test_chunks_that_change_or_are_replaced_are_read_anew(self, client, gpu_workers):
        def change(replace, dask_worker):
            for key, chunk in list(dask_worker.data.items()):
                if key[0] == x.name:
                    values = mgreduce.to_host(chunk)
                    chunk.view(np.ndarray)[...] = 0 if replace else 2 * values
                    dask_worker.data[key] = emulation.GPUS[0].upload(values) if replace else chunk
                    old.append(chunk)  # so that only its identity gives it away

        x, old = mgreduce.distribute(lazy(chunks=FEW)), []
        total = mgreduce.to_host(mgreduce.sum(x, 0))
        with directly():
            assert equal(total, VOLUME.sum(0))
            for replace in False, True:
                for worker in client.cluster.workers.values():
                    change(replace, worker)
                assert equal(total, 2 * VOLUME.sum(0))

    def test_deleting_the_array_frees_the_gpu(self, client, gpu_workers):
        gc.collect()
        before = set(emulation._allocations)
        gc.disable()
        try:
            with mock.patch("mgreduce._compat.workers._WATCH_SECONDS", 0.001):
                x = mgreduce.distribute(lazy())
            mean = mgreduce.to_host(mgreduce.mean(x, 0, weights=np.ones(8))).compute()
            assert mean.shape == (12, 16)
            del x
            until(lambda: set(emulation._allocations) <= before)
        finally:
            gc.enable()


def test_threads_and_two_clients(client, finisher):
    x = scattered(client, SHUFFLED)
    client.publish_dataset(shared=x)
    with Client(client.scheduler.address, set_as_default=False) as other, directly():
        arrays = [x, other.get_dataset("shared")]
        until(lambda: all(future.done() for future in futures_of(arrays[1])))

        def right(number):
            axis = EVERY_AXIS[number % len(EVERY_AXIS)]
            return equal(mgreduce.sum(arrays[number % 2], axis), VOLUME.sum(axis))

        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(right, range(60), timeout=PATIENCE))
    client.unpublish_dataset("shared")


def test_deleting_the_array_frees_the_workers_without_a_collection(client, finisher):
    gc.disable()
    try:
        x = mgreduce.distribute(lazy())
        name, results = x.name, mgreduce.stats(x, ["min", "sum"], 0)
        mgreduce.compute(results, mgreduce.to_host(results))
        del x, results
        holders = client.cluster.workers.values()
        until(lambda: not any(key[0] == name for worker in holders for key in list(worker.data)))
    finally:
        gc.enable()


def test_5000_calls_leak_nothing(client, monkeypatch):
    def live_objects_after(calls):
        for number in range(calls):
            array = alone if number % 10 else shared
            assert mgreduce.sum(array, initial=number % 400).compute() == total + number % 400
        gc.collect()
        return Counter(map(type, gc.get_objects()))

    monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 0)
    alone, total = scattered(client, [0], chunks=-1), VOLUME.sum()
    shared = scattered(client, [0, 1], chunks=(4, -1, -1))
    before = live_objects_after(400)
    threads = set(channel_threads())
    growth = live_objects_after(5000) - before
    assert set(channel_threads()) <= threads  # each connection has one
    assert growth[Future] == 0
    assert growth.total() < 2500, growth.most_common(5)
