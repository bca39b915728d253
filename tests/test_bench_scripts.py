"""`mgreduce bench dask --suite scripts`: whole scripts with `accelerate` and without it."""

import runpy
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from bench_support import pretend_to_have_gpus, run_command, suites_of, verdicts_of
from distributed import Client

import mgreduce
from mgreduce._bench import clusters, comparison, machine, unchanged
from mgreduce._bench.comparison import Computation, Timing
from mgreduce._bench.scripts import SCRIPTS, Sample

OURS, DASK, THREADS = "mgreduce", "Dask", "Dask on threads"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the rows that match on a few small chunks, with workers that are threads."""

    @contextmanager
    def connect(settings, count):
        options = {"processes": False, "n_workers": count, "dashboard_address": ":0"}
        with mgreduce.local_cluster(device="cpu", **options) as cluster, Client(cluster) as client:
            yield client

    monkeypatch.setattr(clusters, "connect", connect)
    monkeypatch.setattr(comparison, "PAUSE_SECONDS", 0.01)
    for name, value in {"DAYS": 400, "CHUNK_DAYS": 150, "CHUNKS_A_SIDE": 2}.items():
        monkeypatch.setattr(unchanged, f"_{name}", value)
    monkeypatch.setattr(unchanged, "_ORACLE_CHUNKS", 1)

    def run(*texts, workers="cpu", status=0, repeats=2):
        options = ["--workers", workers, "--shrink", 64, "--repeats", repeats, "--json"]
        matches = [f"--match={text}" for text in texts]
        assert run_command("dask", "--suite", "scripts", *options, *matches) == status
        return suites_of(capsys)["scripts"]

    return run


@pytest.fixture
def only(monkeypatch):
    """Replaces the suite's scripts."""
    return lambda **scripts: monkeypatch.setattr(unchanged, "SCRIPTS", scripts)


def is_accelerated():
    return hasattr(da.sum, "__wrapped__")


def test_every_script_is_timed_and_agrees_with_the_oracle(run):
    pytest.importorskip("xarray")
    cases = run("Threads")["cases"]
    assert sorted(case["script"] for case in cases) == sorted(SCRIPTS)
    for case in cases:
        ours, theirs = (case["timings"][name]["seconds"] for name in (OURS, DASK))
        assert (case["errors"], case["speed_ups"]) == ({}, {DASK: theirs / ours})


def test_on_workers_only_the_plain_script_needs_tasks(run):
    [case] = run("Two CPU workers: projection")["cases"]
    assert case["timings"][OURS]["tasks"] == 0 < case["timings"][DASK]["tasks"]


def test_a_gpu_worker_is_compared_with_threads_too(run, monkeypatch):
    pretend_to_have_gpus(monkeypatch)
    suite = run("overview", workers="gpu")
    [case] = suite["cases"]
    assert case["timings"][THREADS]["tasks"] == 0 < case["timings"][DASK]["tasks"]
    assert [target["goal"].split("at least ")[1] for target in suite["targets"]] == [
        f"{bar} times the speed of {peer}"
        for bar, peer in [(30, DASK), (0.9, DASK), (20, THREADS), (0.9, THREADS)]
    ]


def test_a_slightly_wrong_part_of_a_result_fails_the_run(run, only):
    def script(flow):
        return flow.u.max().compute(), flow.u.sum(0).compute() * (1 + 1e-4 * is_accelerated())

    only(skewed=Sample(script, "flow"))
    suite = run("Threads", status=1)
    [failure] = suite["failures"]
    assert failure.startswith("Threads: skewed: WrongValueError")
    assert list(suite["cases"][0]["timings"]) == [DASK]
    assert verdicts_of(suite) == [False, False]


def test_a_peer_that_fails_is_shown_and_fails_nothing(run, only):
    def script(flow):
        if flow.u.dtype == np.float32 and not is_accelerated():
            raise TypeError("no such chunks")
        return flow.u.sum().compute()

    only(fragile=Sample(script, "flow"))
    [case] = run("Threads")["cases"]
    assert case["errors"] == {DASK: "TypeError: no such chunks"}
    assert (list(case["timings"]), case["speed_ups"]) == ([OURS], {DASK: None})


def test_what_is_left_to_dask_is_shown(run, only):
    only(objects=Sample(lambda flow: float(flow.u.astype(object).sum().compute()), "flow"))
    [case] = run("Threads")["cases"]
    assert any(text.startswith("sum: ") for text in case["left"])


@pytest.mark.parametrize(
    ("speed_ups", "verdicts"),
    [
        ((1, 17.4, 0.9), [True, True]),
        ((1, 6.2, 2.5), [False, True]),
        ((0.8, 20, 1), [True, False]),
        ((3, 3, 0.8), [False, False]),
    ],
)
def test_every_script_counts_in_the_mean_and_can_be_the_worst(
    run, only, monkeypatch, speed_ups, verdicts
):
    # The warm-up and the timing each take one.
    times = iter([{OURS: 1, DASK: speed_up} for speed_up in speed_ups for _ in range(2)])

    def timed(*_):
        return {name: Timing(each, 0, [each], 0, 0) for name, each in next(times).items()}

    monkeypatch.setattr(unchanged, "time_in_turn", timed)
    script = SCRIPTS["projection"]
    only(first=script, second=script, third=script)
    assert verdicts_of(run("Threads")) == verdicts


def test_without_xarray_its_scripts_are_left_out(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "xarray", None)
    matches = ["--match", "Threads: projection", "--match", "anomalies", "--shrink", 64]
    assert run_command("dask", "--suite", "scripts", "--workers", "cpu", *matches) == 0
    printed = capsys.readouterr().out
    assert "Left out anomalies: it needs xarray" in printed
    assert "| Threads: projection |" in printed


@pytest.mark.parametrize(("setting", "library"), [("NetCDF", "scipy"), ("Zarr", "zarr")])
def test_from_start_to_exit_only_the_first_run_has_an_empty_cache(
    run, monkeypatch, tmp_path, setting, library
):
    pytest.importorskip("xarray")
    pytest.importorskip(library)
    run_python, launches = machine.run_python, []

    def watched(*arguments, MGREDUCE_CACHE_DIR, **variables):
        if is_ours := arguments[:3] == ("-m", "mgreduce", "run"):
            launches.append(Path(MGREDUCE_CACHE_DIR).exists())
            Path(MGREDUCE_CACHE_DIR).mkdir(exist_ok=True)
            if len(launches) == 1:
                return run_python(*arguments, MGREDUCE_CACHE_DIR=MGREDUCE_CACHE_DIR)
        # A process takes seconds to start, so the other runs happen in this one.
        monkeypatch.setattr(sys, "argv", [*map(str, arguments[3 * is_ours :])])
        return runpy.run_path(sys.argv[0], run_name="__main__")

    monkeypatch.setattr(machine, "run_python", watched)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    [case] = run(f"{setting}, start to exit: weighted", repeats=1)["cases"]
    assert (launches, case["errors"]) == ([False, True], {})
    assert case["first_seconds"] > 0 < case["speed_ups"][DASK]
    assert not list(tmp_path.iterdir())


def test_files_that_nothing_can_write_are_left_out(run, monkeypatch, capsys):
    pytest.importorskip("xarray")
    monkeypatch.setitem(sys.modules, "zarr", None)
    options = ["--suite", "scripts", "--workers", "cpu", "--match", "Zarr", "--shrink", 64]
    assert run_command("dask", *options) == 0
    assert "Left out: writing these files needs zarr" in capsys.readouterr().out


def test_a_slow_computation_is_repeated_less(run):
    ways = {
        name: Computation(partial(time.sleep, seconds), 3, compute=lambda done: [done])
        for name, seconds in [("quick", 0), ("slow", 0.21)]
    }
    timings = comparison.time_in_turn(None, ways, {}, enough_seconds=0.2)
    assert [len(timing.samples) for timing in timings.values()] == [3, 1]
