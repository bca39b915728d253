"""The direct route's connections and threads, and how many workers combine their partials."""

import gc
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import ceil, log2

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from clusters import (
    PATIENCE,
    VOLUME,
    assert_sums,
    channel_threads,
    connected,
    directly,
    holders,
    lazy,
    remove_worker,
    scattered,
    self_signed,
    until,
)
from distributed import Client
from distributed.comm import tcp

import mgreduce
from mgreduce._backends import moving
from mgreduce._compat import comms
from mgreduce._execute.direct import channel, contacts, opening, peers, run, service
from mgreduce._plan import portions, sources

pytestmark = pytest.mark.timeout(3 * PATIENCE)
FEW = (4, 6, 8)


@pytest.fixture(autouse=True)
def peers_merge(monkeypatch):
    monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 100)


@pytest.fixture
def client():
    with connected(2) as client:
        yield client


def prepared():
    x = mgreduce.distribute(lazy(chunks=FEW))
    with directly():
        assert_sums(x)
    return x


def listening():
    connections = psutil.Process().net_connections("all")
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


class TestThreadsAndSockets:
    def test_no_new_port_listens(self, client):
        before = listening()
        prepared()
        assert listening() == before != set()

    def test_a_repeat_needs_no_event_loop(self, client, monkeypatch):
        def block():
            blocked.set()
            go.wait(PATIENCE)
            blocked.clear()

        monkeypatch.setattr(sources, "_TRUST_SECONDS", 3 * PATIENCE)
        x, blocked, go = prepared(), threading.Event(), threading.Event()
        result = mgreduce.sum(x, 0)
        client.loop.add_callback(block)  # the workers share it
        try:
            assert blocked.wait(PATIENCE)
            np.testing.assert_array_equal(result.compute(), VOLUME.sum(0))
            assert blocked.is_set()
        finally:
            go.set()

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_an_idle_thread_never_wakes(self, client):
        def wakings():
            tasks = (psutil.Process(thread.native_id) for thread in channel_threads())
            return [task.num_ctx_switches().voluntary for task in tasks]

        def is_asleep():
            before = wakings()
            time.sleep(4 * channel.WATCH_SECONDS)
            return wakings() == before

        prepared()
        assert len(wakings()) >= 4  # on each worker, one for the client and one for the peer
        assert any(is_asleep() for _ in range(3))

    def test_closing_a_client_or_a_worker_ends_its_threads(self):
        until(lambda: not channel_threads())
        with connected(2) as client:
            x = prepared()
            assert len(channel_threads()) == 4
            client.publish_dataset(shared=x)
            with Client(client.scheduler.address, set_as_default=False) as other, directly():
                assert_sums(other.get_dataset("shared"))
                assert len(channel_threads()) == 6
            until(lambda: len(channel_threads()) == 4)
            remove_worker(client, holders(client, x)[0])
            until(lambda: len(channel_threads()) == 1)
        until(lambda: not channel_threads())

    @pytest.mark.parametrize("protocol", ["tcp", "tls"])
    def test_over_tls_no_value_travels_in_the_clear(self, protocol, tmp_path, monkeypatch):
        """Every channel goes through a relay of the test's own, which notes what passes."""
        options = {"protocol": protocol, "host": "127.0.0.1"}
        options |= {"security": self_signed(tmp_path)} if protocol == "tls" else {}
        monkeypatch.setattr(moving, "_LEAST_BULK_BYTES", 256)
        with connected(2, **options), Wiretap() as wiretap:
            x = mgreduce.distribute(lazy(chunks=(4, -1, -1)))
            for module in contacts, peers:
                real = module.start_opening
                tapped = lambda owner, at, who, real=real: real(owner, wiretap.to(at), who)  # noqa: E731
                monkeypatch.setattr(module, "start_opening", tapped)
            with directly():
                assert_sums(x, axes=[0])
            heard = [b"".join(stream) for stream in wiretap.streams]
        assert len(heard) == 8
        for secret in VOLUME.sum(0)[0].tobytes(), b"mgreduce":
            assert any(secret in stream for stream in heard) == (protocol == "tcp")

    @pytest.mark.parametrize("odd", ["stream", "comm"])
    def test_unexpected_objects_stay_on_the_event_loop(self, client, monkeypatch, odd):
        x, remark = prepared(), "over the ordinary comm"
        assert remark not in mgreduce.explain(x)
        name = "IOStream" if odd == "stream" else "TCP"
        monkeypatch.setattr(comms, name, type("Changed", (getattr(comms, name),), {}))
        client.publish_dataset(shared=x)
        with Client(client.scheduler.address) as other, directly():
            assert_sums(shared := other.get_dataset("shared"))
            assert remark in mgreduce.explain(shared)

    def test_dasks_own_connections_are_what_the_takeover_expects(self, client):
        comm = client.sync(client.rpc.connect, next(iter(client.nthreads())))
        assert type(comm) is tcp.TCP and comms.can_take_socket(comm)


class Wiretap:
    def __init__(self):
        self.streams, self._sockets = [], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def to(self, address):
        """An address that leads to this one, for a single connection."""
        start, _, port = address.rpartition(":")
        self._sockets.append(listener := socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=self._join, args=(listener, int(port)), daemon=True).start()
        return f"{start}:{listener.getsockname()[1]}"

    def _join(self, listener, port):
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        self._sockets += ends
        threading.Thread(target=self._copy, args=ends[::-1], daemon=True).start()
        self._copy(*ends)

    def _copy(self, source, target):
        self.streams.append(stream := [])
        with suppress(OSError):
            while data := source.recv(1 << 16):
                stream.append(data)
                target.sendall(data)


class TestVersions:
    def test_another_version_is_a_clear_error(self, client, monkeypatch):
        monkeypatch.setattr(service, "exact_version", lambda: "0.0.1+abc")
        x = mgreduce.distribute(lazy(chunks=FEW))
        with pytest.raises(RuntimeError, match=r"versions of mgreduce differ.* has 0\.0\.1\+abc"):
            mgreduce.sum(x).compute()
        monkeypatch.undo()
        with directly():
            assert_sums(x)

    def test_a_worker_whose_mgreduce_has_no_channels(self, client, monkeypatch):
        def install(dask_worker):
            raise ModuleNotFoundError("No module named 'mgreduce._execute'")

        monkeypatch.setattr(contacts, "install", install)
        with pytest.raises(RuntimeError, match=r"versions of mgreduce differ.*No module named"):
            mgreduce.sum(mgreduce.distribute(lazy(chunks=FEW))).compute()


def in_a_forked_child(x, address, answers):
    try:
        mgreduce.sum(x).compute()
    except RuntimeError as error:
        answers.put(str(error))
    with Client(address) as own, directly():
        answers.put(mgreduce.sum(own.get_dataset("shared"), 0).compute())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_client(client):
    x, context = prepared(), multiprocessing.get_context("fork")
    client.publish_dataset(shared=x)
    arguments = x, client.scheduler.address, (answers := context.Queue())
    (child := context.Process(target=in_a_forked_child, args=arguments, daemon=True)).start()
    assert "forked" in answers.get(timeout=PATIENCE)
    np.testing.assert_array_equal(answers.get(timeout=PATIENCE), VOLUME.sum(0))
    child.join(PATIENCE)
    assert child.exitcode == 0
    with directly():
        assert_sums(x)


class TestManyWorkers:
    @pytest.mark.parametrize("count", [3, 7, 32])
    def test_results_bits_and_messages(self, count, monkeypatch):
        random, shape = np.random.default_rng(count), (32, 5, 9)
        host = (random.standard_normal(shape) * 10.0 ** random.integers(-9, 9, shape)).astype("f4")
        whole, sent, real = host.astype("f8"), Counter(), peers.Exchanges._swap

        def counted(self, members, parcels):
            sent[self._address] += len(parcels)
            return real(self, members, parcels)

        monkeypatch.setattr(peers.Exchanges, "_swap", counted)
        monkeypatch.setattr(portions, "MOST_CLIENT_PARTIALS", 2)
        with connected(count) as client, directly():
            x = scattered(client, np.arange(32) * count // 32, host, (1, -1, -1))
            # With the small limit each finishes a share. With the large one, the whole.
            for limit, axis in (100, 0), (1 << 20, 0), (1 << 20, None):
                monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", limit)
                sent.clear()
                found = mgreduce.sum(x, axis, reproducible=True, keepdims=limit == 100).compute()
                assert found.tobytes() == mgreduce.sum(host, axis, reproducible=True).tobytes()
                assert len(sent) == count
                assert max(sent.values()) <= 2 * ceil(log2(count))
                assert count * int(log2(count)) <= sent.total() <= count * (log2(count) + 1)
                assert np.array_equal(mgreduce.argmax(x, axis).compute(), host.argmax(axis))
                spread = mgreduce.max(abs(x - mgreduce.mean(x, axis, dtype="f8")), axis).compute()
                np.testing.assert_allclose(spread, abs(whole - whole.mean(axis)).max(axis), 1e-12)

    @pytest.mark.parametrize("swap", [0, 1])
    @pytest.mark.parametrize("limit", [100, 1 << 20])
    def test_a_worker_dies_in_the_middle_of_a_collective(self, monkeypatch, swap, limit):
        reached, go, swaps, real = threading.Event(), threading.Event(), [], peers.Exchanges._swap

        def stalling(self, members, parcels):
            if self._address == victim:
                swaps.append(members)
                if len(swaps) > swap:
                    reached.set()
                    assert go.wait(PATIENCE)
            return real(self, members, parcels)

        monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", limit)
        monkeypatch.setattr(portions, "MOST_CLIENT_PARTIALS", 2)
        with connected(4) as client, ThreadPoolExecutor(1) as caller:
            x = mgreduce.distribute(lazy(chunks=(2, -1, -1)))
            victim = holders(client, x)[1]
            monkeypatch.setattr(peers.Exchanges, "_swap", stalling)
            call = caller.submit(mgreduce.sum(x, 0).compute)
            try:
                assert reached.wait(PATIENCE)
                remove_worker(client, victim)
                np.testing.assert_array_equal(call.result(PATIENCE), VOLUME.sum(0))
            finally:
                go.set()
            assert_sums(x)

    def test_an_error_is_not_hidden_by_the_peers_that_it_lets_down(self, client, monkeypatch):
        def failing(self, members, parcels):
            if self._address == members[0] and faults:
                self._channel_to(members[1])
                raise LookupError(faults.pop())
            return swap(self, members, parcels)

        def slowly(self, message, *arrays):
            if type(message) is tuple and "LookupError" in str(message[-1]):
                time.sleep(3 * channel.WATCH_SECONDS)
            send(self, message, *arrays)

        x, faults, swap, send = prepared(), ["a fault"], peers.Exchanges._swap, channel.Channel.send
        monkeypatch.setattr(peers.Exchanges, "_swap", failing)
        monkeypatch.setattr(channel.Channel, "send", slowly)
        with directly():
            with pytest.raises(LookupError, match="a fault"):
                mgreduce.sum(x, 0).compute()
            assert_sums(x)


class TestRepeats:
    def test_a_chain_is_one_message_to_each_worker(self, client, monkeypatch):
        x, written, real = prepared(), [], channel.SocketChannel.write

        def noted(self, packed):
            written.append(threading.current_thread())
            real(self, packed)

        def outliers():
            z = (x - mgreduce.mean(x)) / mgreduce.std(x)
            return mgreduce.sum(abs(z) > 1, 1).compute()

        outliers()
        monkeypatch.setattr(channel.SocketChannel, "write", noted)
        with directly():
            found = outliers()
        np.testing.assert_array_equal(found, (abs(VOLUME - VOLUME.mean()) > VOLUME.std()).sum(1))
        assert written.count(threading.current_thread()) == 2

    @pytest.mark.parametrize("on_gpus", [False, True])
    def test_other_numbers_need_no_new_job(self, client, request, monkeypatch, on_gpus):
        if on_gpus:
            request.getfixturevalue("emulated")
            monkeypatch.setattr("mgreduce._compat.workers.is_cuda_worker", lambda worker: True)
        x = mgreduce.distribute(lazy(chunks=FEW))
        for level in 3.5, -20.25, 3.5, 41.75:
            with directly():
                found = mgreduce.to_host(mgreduce.sum((x - level > 7.5) * level, 0)).compute()
            np.testing.assert_array_equal(found, ((VOLUME - level > 7.5) * level).sum(0))
            monkeypatch.delattr(run, "job_for", raising=False)

    def test_each_gives_arrays_of_its_own_and_follows_its_input(self, client):
        x = prepared()
        first, second, third, fourth = (mgreduce.sum(x, 0) for _ in range(4))
        third[0] = -1
        x[0] = 0
        for found in first, second, fourth, dask.compute(fourth + 0)[0]:
            np.testing.assert_array_equal(found, VOLUME.sum(0), strict=True)
        assert (third.compute()[0] == -1).all()
        for _ in range(3):
            np.testing.assert_array_equal(mgreduce.sum(x, 0), VOLUME[1:].sum(0))

    @pytest.mark.parametrize("library", ["mgreduce", "dask", "xarray"])
    @pytest.mark.parametrize("end", ["deleted", "overwritten"])
    def test_they_keep_no_chunk_alive(self, client, library, end):
        x = mgreduce.distribute(lazy(chunks=FEW))
        name, stores = x.name, [worker.data for worker in client.cluster.workers.values()]
        reduce = {
            "mgreduce": mgreduce.max,
            "dask": da.max,
            "xarray": lambda a: pytest.importorskip("xarray").DataArray(a).max(),
        }[library]
        with mgreduce.accelerate():
            assert [reduce(x).compute() for _ in range(4)] == [VOLUME.max()] * 4
        if end == "overwritten":
            np.negative(lazy(chunks=FEW), out=x)
        else:
            del x
        gc.collect()
        until(lambda: not any(key[0] == name for store in stores for key in list(store)))


@pytest.mark.parametrize("on_the_loop", [False, True])
def test_large_gpu_arrays_by_either_kind_of_channel(client, emulated, monkeypatch, on_the_loop):
    monkeypatch.setattr("mgreduce._compat.workers.is_cuda_worker", lambda worker: True)
    monkeypatch.setattr(peers, "is_cuda_worker", lambda worker: True)
    monkeypatch.setattr(moving, "_LEAST_BULK_BYTES", 64)
    if on_the_loop:
        monkeypatch.setattr(opening, "can_take_socket", lambda comm: False)
    prepared()
