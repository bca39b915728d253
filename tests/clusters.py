"""Small CPU clusters, and ways to see and to disturb what they do."""

import shutil
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, Security, futures_of, get_worker, wait
from distributed.core import Status

import mgreduce
from mgreduce._execute.direct import contacts, opening, service

PATIENCE = 60  # seconds, after which something has hung
VOLUME = np.random.default_rng(0).integers(-99, 99, (8, 12, 16)).astype("f4")
CHUNKS = (2, 3, 4)
EVERY_AXIS = [None, 0, 1, 2, (0, 1), (0, 2), (1, 2)]
_STEADY = {
    "distributed.scheduler.active-memory-manager.start": False,  # it drops replicas at any time
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def connected(workers, **options):
    """Workers are threads of this process unless `options` say otherwise, but talk over TCP."""
    options = {"processes": False, "threads_per_worker": 1, "memory_limit": 0} | options
    with (
        dask.config.set(_STEADY),
        mgreduce.local_cluster(
            device="cpu", n_workers=workers, dashboard_address=":0", **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def lazy(host=VOLUME, chunks=CHUNKS):
    """Chunks that tasks make, under a name that no other array has."""
    return da.from_array(host, chunks, name=False).map_blocks(np.copy, meta=host)


def persisted(array):
    array = array.persist()
    wait(array, timeout=PATIENCE)
    return array


def scattered(client, owners, host=VOLUME, chunks=CHUNKS):
    """`owners` gives each chunk's worker by number, in C order."""
    model, addresses = da.empty(host.shape, chunks=chunks), sorted(client.nthreads())
    name = f"scattered-{np.random.default_rng().bytes(16).hex()}"
    boxes = da.core.slices_from_chunks(model.chunks)
    rows = list(zip(np.ndindex(model.numblocks), boxes, owners, strict=True))
    graph = {}
    for number in set(owners):
        held = {(name, *index): host[box] for index, box, owner in rows if owner == number}
        graph |= client.scatter(held, workers=[addresses[number]])
    return da.Array(graph, name, model.chunks, meta=host)


def holders(client, array):
    """The worker of each chunk, in C order."""
    found = client.who_has(futures_of(array))
    return [found[(array.name, *index)][0] for index in np.ndindex(array.numblocks)]


def added_tasks(result, *inputs):
    """How many tasks of each name `result` has beyond those of its inputs."""
    keys = set(result.dask).difference(*[array.dask for array in inputs])
    return Counter(key_split(key) for key in keys if not isinstance(result.dask[key], list))


def assert_equal(result, expected):
    np.testing.assert_array_equal(mgreduce.to_host(result).compute(), expected, strict=True)


def assert_sums(array, host=VOLUME, axes=(None, 0, 1)):
    for axis in axes:
        assert_equal(mgreduce.sum(array, axis), host.sum(axis))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def remove_worker(client, address):
    """Its data is lost, as in a crash."""
    [worker] = [w for w in client.cluster.workers.values() if w.address == address]
    client.sync(worker.close, executor_wait=False)
    until(lambda: address not in client.nthreads())


def leave():
    """In a task: its worker goes away before the task can finish."""
    worker = get_worker()
    worker.loop.add_callback(worker.close, executor_wait=False)
    until(lambda: worker.status == Status.closed)


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@contextmanager
def directly():
    """Fails if anything in the block hands a graph to the scheduler."""
    log = mock.Mock()

    def refuse(*_, **__):
        raise AssertionError(f"a graph ran: {log.debug.call_args_list}")

    with mock.patch.object(Client, "get", refuse), mock.patch("mgreduce._api.compute._log", log):
        yield


def services(client):
    """The direct route's side of each worker that has been called, for workers of this process."""
    handlers = (worker.handlers for worker in client.cluster.workers.values())
    return [each[opening.OPEN].__self__ for each in handlers if opening.OPEN in each]


def channel_threads():
    return [thread for thread in threading.enumerate() if thread.name == service.THREAD_NAME]


@contextmanager
def own_channels(client):
    """Calls in the block open new channels, and later calls don't use those."""

    def close_idle():
        pools = [contacts.contacts_of(client)._idle, *(s._peers.idle for s in services(client))]
        for idle in (channels for pool in pools for channels in pool.values()):
            while idle:
                idle.pop().close()

    close_idle()
    try:
        yield
    finally:
        close_idle()


def self_signed(folder):
    """Settings for TLS, with a new certificate that is its own authority."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    command = [*request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    files = {
        f"tls_{role}_{kind}": path
        for role in ("client", "scheduler", "worker")
        for kind, path in (("key", key), ("cert", certificate))
    }
    return Security(require_encryption=True, tls_ca_file=certificate, **files)
