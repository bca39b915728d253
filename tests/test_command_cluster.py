"""`mgreduce reduce` on clusters, and as a process on a terminal or a pipe."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import contextmanager, suppress

import dask.array as da
import numpy as np
import psutil
import pytest
from command_line import reduce, reduce_to_json, refusal
from distributed import Client, get_task_stream
from drivers import pretend_driver
from sample_files import volume, write_npy, write_zarr

import mgreduce
from mgreduce._cli import workers
from mgreduce._execute.sinks import Parcels, Sink, fill

DATA = volume()
# The command, with CPU workers standing in for those of a GPU.
WITH_PRETEND_GPU = """
import sys, mgreduce
from mgreduce._cli import main, workers
start = mgreduce.local_cluster
mgreduce.local_cluster = lambda **options: start(**options | {"device": "cpu"})
workers.visible_gpus = lambda: ["0"]
sys.exit(main())
"""


@pytest.fixture(scope="module")
def scheduler():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": ":0"}
    with mgreduce.local_cluster(device="cpu", **options) as cluster:
        yield cluster.scheduler_address


@contextmanager
def each_task_once(scheduler):
    with Client(scheduler, set_as_default=False) as observer, get_task_stream(observer) as stream:
        yield
    keys = [task["key"] for task in stream.data]
    assert 1 < len(keys) == len(set(keys))


def test_the_client_writes_a_few_parcels_at_a_time(scheduler, tmp_path, monkeypatch):
    data, unpack, held = volume((2, 40, 100)), Parcels.unpack, []
    path = write_npy(tmp_path / "in", data)
    monkeypatch.chdir(tmp_path)  # The workers are elsewhere.
    with Client(scheduler, set_as_default=False) as observer:

        def observed(*arguments):
            held.append(sum(str(key[0]).startswith("parcel") for key in observer.who_has()))
            unpack(*arguments)

        monkeypatch.setattr(Parcels, "unpack", observed)
        flags = f"--stat sum --stat max --axis 0 --scheduler {scheduler} -o out.npz"
        with each_task_once(scheduler):
            reduce(path, flags, chunk_size="400B")
    with np.load("out.npz") as found:
        np.testing.assert_array_equal([found["sum"], found["max"]], [data.sum(0), data.max(0)])
    assert len(held) >= 20
    assert max(held) <= 8


@pytest.mark.parametrize(
    ("shape", "stored", "axis", "size"),
    [((40, 24, 50), (4, 6, 50), 0, "5kB"), ((6, 70_000), (1, 20_000), 1, "80kB")],
    ids=["strips", "passes"],
)
def test_no_task_of_a_median_runs_twice(scheduler, tmp_path, shape, stored, axis, size):
    data = volume(shape, "f4")
    path = write_zarr(tmp_path / "in.zarr", data, chunks=stored)
    flags = f"--stat max --stat median --axis {axis} --scheduler {scheduler}"
    with each_task_once(scheduler):
        found = reduce_to_json(path, flags, chunk_size=size)
    assert found == {"max": data.max(axis).tolist(), "median": np.median(data, axis).tolist()}


def test_no_task_runs_twice_that_several_boxes_need(scheduler, tmp_path):
    data = volume((35, 21), "f4")
    path = write_zarr(tmp_path / "in.zarr", data, chunks=(5, 7))
    flags = f"--stat max --coarsen 0=7,1=3 --scheduler {scheduler}"
    with each_task_once(scheduler):
        found = reduce_to_json(path, flags, chunk_size="140B")
    assert found == {"max": data.reshape(5, 7, 7, 3).max((1, 3)).tolist()}


def test_progress_on_a_cluster_shows_within_one_box(scheduler):
    def slowly(chunk):
        time.sleep(0.15)
        return chunk

    total = mgreduce.sum(da.ones(16, chunks=1).map_blocks(slowly, dtype=float))
    shares, found = [], {}
    with Client(scheduler) as client:
        sink = Sink({"total": total}, lambda box, blocks: found.update(blocks))
        fill([sink], client, shares.append)
    assert (found, shares[-1], shares) == ({"total": 16}, 1, sorted(shares))
    assert any(0 < share < 1 for share in shares)


def test_a_workers_error_is_one_line(scheduler, tmp_path):
    path = write_zarr(tmp_path / "in.zarr", DATA)
    (path / "c/0/0/0").write_bytes(b"damaged")
    assert str(path) in refusal(path, f"--scheduler {scheduler} -o", tmp_path / "out.nc")
    assert list(tmp_path.iterdir()) == [path]


def test_no_scheduler_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.2)
    path = write_npy(tmp_path / "in", DATA)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for address in ("", f"tcp://127.0.0.1:{reserved.getsockname()[1]}"):
            assert f"no Dask scheduler answers at '{address}'" in refusal(
                path, "--scheduler", address
            )


@contextmanager
def started(*arguments, **streams):
    command = [sys.executable, "-c", WITH_PRETEND_GPU, "reduce", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_terminal(terminal, until, seconds=120):
    text, deadline = "", time.monotonic() + seconds
    while not re.search(until, text):
        assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], text
        text += os.read(terminal, 4096).decode()
    return text


@pytest.mark.parametrize("flag", ["--device=cpu", "--gpus=1"])
def test_progress_bar_and_ctrl_c(tmp_path, flag):
    path, size = tmp_path / "in.bin", 2**39
    with path.open("wb") as file:
        file.truncate(size)  # Sparse, so it takes no room.
    flags = f"--shape {size // 2**20},{2**20} --dtype u1 --stat std --axis 1 {flag} -o".split()
    terminal, its_end = os.openpty()
    with started(path, *flags, tmp_path / "out.zarr", stdout=its_end, stderr=its_end) as process:
        text = read_terminal(terminal, r"\] +\d+%  0:\d\d")
        while flag == "--gpus=1" and len(psutil.Process(process.pid).children()) < 2:
            text += read_terminal(terminal, "%")
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        text += read_terminal(terminal, "interrupted\r\n")
        assert process.wait(30) == 130
        alive = psutil.wait_procs(children, 0.5)[1]
        assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    os.close(terminal)
    os.close(its_end)
    assert re.fullmatch(r"(\r\x1b\[K[][# \d%:]*)+mgreduce: interrupted\r\n", text)
    assert list(tmp_path.iterdir()) == [path]


def test_worker_warnings_and_a_closed_pipe(tmp_path):
    path = write_npy(tmp_path / "in", np.full((1, 100_000), np.nan))
    flags = ("--stat=nanmean", "--axis=0", "--json", "--gpus=1")
    with started(path, *flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(18) == b'{"nanmean": ["NaN"'
        process.stdout.close()
        assert process.stderr.read() == b"mgreduce: warning: Mean of empty slice\n"
        assert process.wait() == 141


def default_flags(**given):
    unset = dict.fromkeys(("scheduler", "gpus", "stat", "by", "coarsen", "histogram", "rolling"))
    return Namespace(**unset | {"device": "auto", "decode": "cpu", "reproducible": False} | given)


@pytest.mark.parametrize(
    ("flags", "elements", "compiler", "expected"),
    [
        ({"stat": ["nanstd"]}, 2**34, ["c++"], "auto"),
        ({"stat": ["std"]}, 2**36, ["c++"], "gpu"),
        ({"stat": ["std"]}, 2**31, None, "gpu"),
        ({"stat": ["max", "nanskew"]}, 2**34, ["c++"], "gpu"),
        ({"stat": ["std"], "by": "mask"}, 2**34, ["c++"], "gpu"),
        ({"histogram": 8}, 2**34, ["c++"], "gpu"),
        ({"histogram": 8}, 2**32, ["c++"], "auto"),
        ({"stat": ["median"]}, 2**32, ["c++"], "gpu"),
        ({"stat": ["median"]}, 2**31, ["c++"], "auto"),
    ],
)
def test_the_default_takes_a_gpu_for_long_work(monkeypatch, flags, elements, compiler, expected):
    monkeypatch.setenv("MGREDUCE_THREADS", "16")
    monkeypatch.setenv("MGREDUCE_COMPILE", "auto")
    monkeypatch.setattr(workers.toolchain, "find_command", lambda: compiler)
    pretend_driver(monkeypatch)
    monkeypatch.setattr(workers, "require_gpu", lambda: None)
    assert workers.choose_device(default_flags(**flags), elements) == expected


def test_the_default_warns_of_a_gpu_that_it_cannot_use(monkeypatch):
    pretend_driver(monkeypatch)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(RuntimeWarning, match="Using the CPU.*CuPy"):
        assert workers.choose_device(default_flags(stat=["sum"]), 2**50) == "cpu"
