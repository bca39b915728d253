"""The cluster changes before or during a direct call: the right answer, and no hang."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

import dask
import numpy as np
import pytest
from clusters import (
    PATIENCE,
    VOLUME,
    added_tasks,
    connected,
    directly,
    holders,
    lazy,
    persisted,
    remove_worker,
    scattered,
    self_signed,
    services,
    until,
)
from distributed import futures_of, wait
from distributed.core import Status

import mgreduce
from mgreduce._backends import dispatch, moving
from mgreduce._compat.graphs import Chunked
from mgreduce._execute.direct import channel, contacts, peers, service
from mgreduce._plan import portions, sources

pytestmark = pytest.mark.timeout(3 * PATIENCE)
FEW = (4, 6, 8)
HELD = weakref.WeakSet()


@pytest.fixture(autouse=True)
def peers_merge(monkeypatch):
    """The longest conversation. A full sum still takes the short one."""
    monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 100)


@pytest.fixture(autouse=True)
def note_held(monkeypatch):
    real = service.Held
    monkeypatch.setattr(service, "Held", lambda: HELD.add(held := real()) or held)


@pytest.fixture
def client():
    # Dask keeps its last messages, and leaves `scheduler` set if a client closes inside `with`.
    settings = {"distributed.admin.low-level-log-length": 0, "scheduler": None}
    with dask.config.set(settings), connected(2) as client:
        yield client


def assert_right(x):
    for axis in None, 0, 1:
        np.testing.assert_array_equal(mgreduce.sum(x, axis).compute(), VOLUME.sum(axis))


def assert_direct(x):
    with directly():
        assert_right(x)


def prepared():
    x = mgreduce.distribute(lazy(chunks=FEW))
    assert_direct(x)
    return x


def worker_at(client, address):
    return next(each for each in client.cluster.workers.values() if each.address == address)


def assert_nothing_is_held(client):
    """No worker keeps a result for a later stage, or a parcel from a peer."""

    def is_clear():
        inboxes = [box for each in services(client) for box in each._peers._inboxes.values()]
        parcels = [box[sender].qsize() for box in inboxes for sender in list(box)]
        return not any(parcels) and not any(each.made or each.operands for each in HELD)

    until(is_clear)


class Stall:
    """Holds up the first thread that comes to a step, until the block ends."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._go, real = threading.Event(), threading.Event(), getattr(owner, name)
        first = [True]

        def stalling(*arguments):
            with suppress(IndexError):
                first.pop()
                self.reached.set()
                assert self._go.wait(PATIENCE)
            return real(*arguments)

        monkeypatch.setattr(owner, name, stalling)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._go.set()


STEPS = pytest.mark.parametrize(
    "step", [(dispatch.PreparedFold, "partial"), (dispatch, "finalize")], ids=["fold", "merge"]
)


def test_a_worker_that_is_closing_when_it_must_reach_a_peer(client, monkeypatch):
    x, real = mgreduce.distribute(lazy(chunks=FEW)), peers.start_opening
    leaving = [worker_at(client, holders(client, x)[0])]

    def closing_first(worker, *arguments):
        if worker in leaving:  # Dask closes the outgoing connections before the incoming.
            client.sync(leaving.pop().rpc.close)
            worker.loop.add_callback(worker.loop.call_later, 0.1, worker.close, executor_wait=False)
        return real(worker, *arguments)

    monkeypatch.setattr(peers, "start_opening", closing_first)
    np.testing.assert_array_equal(mgreduce.sum(x, 0).compute(), VOLUME.sum(0))
    assert not leaving


def test_workers_come_and_go_and_chunks_move(client):
    x = prepared()
    built_before = mgreduce.sum(x, 0)
    client.cluster.scale(3)
    client.wait_for_workers(3, timeout=PATIENCE)
    assert_direct(x)
    client.retire_workers([holders(client, x)[0]], close_workers=False)
    assert_direct(x)
    client.replicate(futures_of(x))
    assert_direct(x)
    client.replicate(futures_of(x), n=1)
    assert_direct(x)
    np.testing.assert_array_equal(built_before.compute(), VOLUME.sum(0))


def test_a_worker_that_left_before_the_first_call_is_not_waited_for(client, monkeypatch):
    monkeypatch.setattr(sources, "_TRUST_SECONDS", 3 * PATIENCE)
    x = mgreduce.distribute(lazy(chunks=FEW))
    result, leaving = mgreduce.sum(x, 0), holders(client, x)[0]
    source = sources.source_of(Chunked.of(x))
    source.locate()
    client.retire_workers([leaving], close_workers=False)
    client.sync(worker_at(client, leaving).close)
    assert leaving in source.holders
    with directly():
        np.testing.assert_array_equal(result.compute(), VOLUME.sum(0))


def test_the_graph_follows_chunks_that_have_moved(client, monkeypatch):
    monkeypatch.setattr(sources, "_TRUST_SECONDS", 0)
    x = scattered(client, [0, 1] * 4, chunks=FEW)
    assert_direct(x)
    client.retire_workers([holders(client, x)[0]], close_workers=False)
    assert added_tasks(mgreduce.sum(x), x) == {"sum": 1}


def test_a_scheduler_with_an_idle_timeout_sees_direct_calls(monkeypatch):
    with connected(1) as client:
        x = mgreduce.distribute(lazy(chunks=FEW))
        # Only now, since a busy machine can take longer than that to start a cluster.
        client.cluster.scheduler.idle_timeout, end = 3, time.monotonic() + 4
        while time.monotonic() < end:
            assert_direct(x)
        real = dispatch.PreparedFold.results
        monkeypatch.setattr(dispatch.PreparedFold, "results", lambda s: time.sleep(4) or real(s))
        assert mgreduce.sum(x).compute() == VOLUME.sum()
        assert client.cluster.scheduler.status == Status.running


def test_a_lost_worker(client):
    x = prepared()
    remove_worker(client, holders(client, x)[0])
    assert_right(x)
    wait(x, timeout=PATIENCE)
    assert_direct(x)


@STEPS
@pytest.mark.parametrize("event", ["lost", "retired", "released"])
def test_in_the_middle_of_a_call(client, monkeypatch, step, event):
    x = prepared()
    with ThreadPoolExecutor(1) as caller:
        with Stall(monkeypatch, *step) as stall:
            call = caller.submit(mgreduce.sum(x, 0).compute)
            assert stall.reached.wait(PATIENCE)
            if event == "lost":
                remove_worker(client, holders(client, x)[0])
            elif event == "retired":
                client.retire_workers([holders(client, x)[0]], close_workers=False)
            else:
                client.cancel(x)
                until(lambda: not any(len(w.data) for w in client.cluster.workers.values()))
        try:
            np.testing.assert_array_equal(call.result(PATIENCE), VOLUME.sum(0))
        except CancelledError:  # unless both had taken their chunks by then
            assert event == "released"
    assert_nothing_is_held(client)


def test_released_chunks_are_an_error(client):
    x = prepared()
    result = mgreduce.sum(x)
    client.cancel(x)
    with pytest.raises(CancelledError):
        result.compute()


def test_a_paused_worker_still_answers(client):
    x = prepared()
    client.run(lambda dask_worker: setattr(dask_worker, "status", Status.paused))
    assert_direct(x)


def test_spilled_chunks_are_left_to_the_graph():
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    with connected(2, memory_limit="1TB") as client:
        x = prepared()
        client.run(spill)
        assert "graph, since a chunk has left the memory" in mgreduce.explain(x)
        assert_right(x)
        assert_direct(x)


@pytest.mark.parametrize("failure", ["refused", "silent", "another server"])
def test_a_client_that_reaches_only_the_scheduler(client, monkeypatch, failure):
    x, connect, attempts = mgreduce.distribute(lazy(chunks=FEW)), client.rpc.connect, []
    one, other = addresses = list(client.nthreads())

    async def through_a_tunnel(address, timeout=None):
        if address in addresses:
            attempts.append(address)
            if failure == "refused":
                raise ConnectionRefusedError(address)
            if failure == "silent":
                await asyncio.sleep(PATIENCE)
            address = other if address == one else one
        return await connect(address, timeout)

    monkeypatch.setattr(client.rpc, "connect", through_a_tunnel)
    monkeypatch.setattr(contacts, "_GREETING_SECONDS", 0.1)
    assert_right(x)
    assert "can't reach" in mgreduce.explain(x)
    assert len(attempts) == 2


def test_a_worker_that_could_not_be_reached_is_tried_again(client, monkeypatch):
    x, connect, addresses = (
        mgreduce.distribute(lazy(chunks=FEW)),
        client.rpc.connect,
        [*client.nthreads()],
    )

    async def flaky(address, timeout=None):
        if address in addresses:
            addresses.remove(address)
            raise ConnectionRefusedError(address)
        return await connect(address, timeout)

    monkeypatch.setattr(client.rpc, "connect", flaky)
    monkeypatch.setattr(contacts, "_RETRY_SECONDS", 0)
    assert "can't reach" in mgreduce.explain(x)
    assert_direct(x)


def test_a_scheduler_that_blocks_calls_to_workers():
    with connected(2, scheduler_kwargs={"blocked_handlers": ["broadcast"]}):
        x = persisted(lazy(chunks=FEW))
        assert_right(x)
        assert "graph, since the scheduler refuses" in mgreduce.explain(x)


def test_closing_the_client_cancels_a_call(client, monkeypatch):
    x = prepared()
    with ThreadPoolExecutor(1) as caller, Stall(monkeypatch, dispatch, "finalize") as stall:
        call = caller.submit(mgreduce.sum(x, 0).compute)
        assert stall.reached.wait(PATIENCE)
        client.close()
        with pytest.raises(CancelledError):
            call.result(PATIENCE)


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("trouble", ["moved", "no memory"])
def test_a_failed_attempt_keeps_no_chunk_alive(client, monkeypatch, trouble, axis):
    def failing_once(self):
        monkeypatch.undo()
        raise MemoryError

    x = prepared()
    gc.disable()
    try:
        result = mgreduce.sum(x, axis)
        if trouble == "moved":
            client.retire_workers([holders(client, x)[0]], close_workers=False)
        else:
            monkeypatch.setattr(dispatch.PreparedFold, "partial", failing_once)
        workers = [worker_at(client, address) for address in client.nthreads()]
        held = (each for w in workers for key, each in list(w.data.items()) if key[0] == x.name)
        chunks = [*map(weakref.ref, held)]
        assert len(chunks) >= x.npartitions
        np.testing.assert_array_equal(result.compute(), VOLUME.sum(axis))
        del x, result
        until(lambda: all(chunk() is None for chunk in chunks))
    finally:
        gc.enable()


def test_workers_that_cannot_reach_each_other(client, monkeypatch):
    def refuse(worker, address, identity):
        (attempt := Future()).set_exception(ConnectionRefusedError(address))
        return attempt

    x = mgreduce.distribute(lazy(chunks=FEW))
    monkeypatch.setattr(peers, "start_opening", refuse)
    assert_right(x)
    assert_nothing_is_held(client)


def test_a_peer_has_hung_up_on_an_idle_channel(client, monkeypatch):
    """Only the receiving end is closed, as when a parcel finds no room there."""
    x, ends = mgreduce.distribute(lazy(chunks=FEW)), []
    real = peers.Peers.collect
    monkeypatch.setattr(peers.Peers, "collect", lambda s, end: ends.append(end) or real(s, end))
    assert_direct(x)
    ends[0].close()
    until(ends[0].comm.closed)
    with ThreadPoolExecutor(1) as caller, directly():
        call = caller.submit(mgreduce.sum(x, 0).compute)
        try:
            np.testing.assert_array_equal(call.result(PATIENCE), VOLUME.sum(0))
        finally:
            ends[1].close()


def test_a_parcel_finds_no_room_before_its_turn_has_begun(client, monkeypatch):
    def arrays(self, *on_gpu):
        if on_gpu and not printed:  # only a peer's parcel may go to a GPU
            raise MemoryError
        return real(self, *on_gpu)

    x, real, printed = mgreduce.distribute(lazy(chunks=(4, -1, -1))), channel.Channel.arrays, []
    assert_direct(x)
    monkeypatch.setattr(channel.Channel, "arrays", arrays)
    monkeypatch.setattr(threading, "excepthook", lambda hook: printed.append(hook.exc_type))
    monkeypatch.setattr(peers, "WATCH_SECONDS", 1)  # so that the sender doesn't notice
    with ThreadPoolExecutor(1) as caller:
        with Stall(monkeypatch, service._Service, "_program_for"):
            call = caller.submit(mgreduce.sum(x, 0).compute)
            until(lambda: printed)
        try:
            np.testing.assert_array_equal(call.result(PATIENCE), VOLUME.sum(0))
        finally:
            client.close()


def test_no_channel_is_kept_to_a_worker_that_has_left(client):
    leaving = holders(client, x := prepared())[0]
    [survivor] = [each for each in services(client) if each._worker.address != leaving]
    pools = contacts.contacts_of(client)._idle, survivor._peers.idle
    until(lambda: all(pool[leaving] for pool in pools))
    del x
    client.cluster.scale(3)
    client.wait_for_workers(3, timeout=PATIENCE)
    remove_worker(client, leaving)
    prepared()
    assert not any(pool[leaving] for pool in pools)


def test_only_running_out_of_memory_is_left_to_the_graph(client, monkeypatch):
    x, real = prepared(), dispatch.PreparedFold.partial

    def failing(self):
        with suppress(IndexError):
            raise fate.pop()
        return real(self)

    monkeypatch.setattr(dispatch.PreparedFold, "partial", failing)
    fate = [MemoryError()]
    assert_right(x)
    fate = [LookupError("a fault")]
    with pytest.raises(LookupError, match="a fault"):
        mgreduce.sum(x, 0).compute()
    assert_direct(x)
    assert_nothing_is_held(client)


def test_an_error_while_a_reply_is_made_ready(client, monkeypatch):
    """A GPU reports a kernel's fault only when the copy of its result is waited for."""

    def fail():
        raise LookupError("a fault")

    x = prepared()
    with monkeypatch.context() as patches, pytest.raises(LookupError, match="a fault"):
        patches.setattr(moving, "for_sending", lambda *_: fail)
        mgreduce.sum(x, 1).compute()
    assert_direct(x)


@STEPS
def test_ctrl_c_returns_while_the_workers_are_still_at_it(client, monkeypatch, step):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    x = prepared()
    with Stall(monkeypatch, *step) as stall:
        main = threading.get_ident()
        press = lambda: stall.reached.wait(PATIENCE) and signal.pthread_kill(main, signal.SIGINT)  # noqa: E731
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            mgreduce.sum(x, 0).compute()
        assert_direct(x)
    assert_nothing_is_held(client)


def hold_the_interpreter(seconds):
    import ctypes

    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.skipif(sys.platform == "win32", reason="uses signals")
def test_busy_frozen_and_killed_processes():
    with connected(3, processes=True) as client:
        x = mgreduce.distribute(lazy(chunks=(2, 6, 8)))
        pids, scheduler = client.run(os.getpid), client.cluster.scheduler
        busy, frozen, killed = pids
        for _ in "before the first contact", "and after it":
            hog = client.submit(hold_the_interpreter, 2, workers=[busy], pure=False)
            until(lambda: scheduler.workers[busy].processing)
            assert_direct(x)
            hog.result(PATIENCE)

        os.kill(pids[frozen], signal.SIGSTOP)
        try:
            with ThreadPoolExecutor(1) as caller:
                call = caller.submit(assert_right, x)
                with pytest.raises(TimeoutError):
                    call.result(1)
                # As the scheduler does by itself after distributed.scheduler.worker-ttl.
                client.sync(scheduler.remove_worker, frozen, stimulus_id="frozen")
                call.result(PATIENCE)
        finally:
            os.kill(pids[frozen], signal.SIGKILL)

        wait(x, timeout=PATIENCE)
        assert_right(x)
        os.kill(pids[killed], signal.SIGKILL)
        assert_right(x)


@pytest.mark.parametrize("protocol", ["tls", "inproc"])
def test_other_protocols(protocol, tmp_path):
    options = {"protocol": protocol}
    if protocol == "tls":
        options |= {"security": self_signed(tmp_path), "host": "127.0.0.1"}
    with connected(2, **options) as client:
        assert all(address.startswith(protocol) for address in client.nthreads())
        prepared()
