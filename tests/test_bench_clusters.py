"""The benchmarks that run on a cluster: `dask`, `scaling` and `files`, and the parts they share."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import nullcontext
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from distributed import Client

import mgreduce
from mgreduce._bench import cluster_timing, clusters, groups, workers
from mgreduce._bench.cluster_timing import Computation, Timing, time_in_turn
from mgreduce._bench.comparison import Case, Comparison
from mgreduce._bench.dask import groups as dask_groups
from mgreduce._bench.dask import run as dask_run
from mgreduce._bench.dask import suites
from mgreduce._bench.files import compressed
from mgreduce._bench.files import run as files_run
from mgreduce._bench.files.memory import Growth, Peak, conclude_memory, peak_during
from mgreduce._bench.formats import FORMATS, open_with_dask
from mgreduce._bench.oracle import WrongValueError, check_close
from mgreduce._bench.scaling import run as scaling_run
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.scaling.points import Point, project
from mgreduce._bench.settings import DaskSettings, ScalingSettings
from mgreduce._bench.stored import temporary_file
from mgreduce._bench.volumes import Volume
from mgreduce._bench.workers import Work
from mgreduce._cli import bench


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    bench.register(parser.add_subparsers())
    parsed = parser.parse_args(["bench", *map(str, arguments)])
    return parsed.run(parsed)


def suites_of(capsys):
    return json.loads(capsys.readouterr().out)["suites"]


def whole(volume):
    return volume[(slice(None),) * 3]


def compared(chunks, ours, theirs, axes=None, nbytes=1, graph=None, floor=None):
    times = {"mgreduce": ours, "dask.array": theirs, "mgreduce by dask.compute": graph}
    timings = {name: Timing(each, 0, [each], 1, 0) for name, each in times.items() if each}
    return Comparison(Case("a case", (1, 1, 1), nbytes, chunks, axes, floor), timings)


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(cluster_timing, "PAUSE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def threaded_cluster():
    options = {"processes": False, "n_workers": 2, "dashboard_address": ":0"}
    with mgreduce.local_cluster(device="cpu", **options) as cluster:
        yield cluster


@pytest.fixture
def client(threaded_cluster, monkeypatch):
    """A client that the commands use too, in place of starting processes."""
    with Client(threaded_cluster) as client:
        for command in (dask_run, files_run):
            monkeypatch.setattr(command, "connect", lambda workers: nullcontext(client))
        yield client


def test_the_closed_forms_match_the_values():
    volume = Volume((7, 5, 9))
    values = whole(volume).astype(np.float64)
    assert np.array_equal(volume.to_dask((3, 2, 4)).compute(scheduler="sync"), values)
    for axes in (None, (1,), (0, 2)):
        assert np.array_equal(volume.exact_sum(axes), values.sum(axes))
    for name, exact in volume.exact_statistics().items():
        assert exact == pytest.approx(getattr(values, name)(), rel=1e-14)


@pytest.mark.parametrize(
    "result",
    [np.float32([3, 4.001]), np.float32([3, np.nan]), np.float64([3, 4]), np.float32([[3, 4]])],
)
def test_the_check_names_the_statistic_that_is_wrong(result):
    exact = {"min": np.array([3.0, 4.0]), "max": np.array([3.0, 4.0])}
    right = np.float32([3, 4])
    check_close({"min": right, "max": right}, exact, 1e-7)
    with pytest.raises(WrongValueError, match=r"^max"):
        check_close({"min": right, "max": result}, exact, 1e-7)


def test_computations_take_turns_and_one_failure_spares_the_rest(client):
    calls = []

    def computation(name, values, repeats):
        def build():
            calls.append(name)
            return dask.delayed(np.float32)(values.pop(0))

        return Computation(build, repeats, exact=np.array(1.0))

    timings, errors = time_in_turn(
        client,
        {
            "a": computation("a", [1, 1, 1], 3),
            "b": computation("b", [1], 1),
            "c": computation("c", [1, 2, 1], 3),
        },
    )
    assert "".join(calls) == "abcaca"
    assert {name: len(timing.samples) for name, timing in timings.items()} == {"a": 3, "b": 1}
    assert timings["a"].seconds == sorted(timings["a"].samples)[1] > timings["a"].graph_seconds
    assert list(errors) == ["c"]


def test_a_resident_volume_is_gone_after_its_block(client):
    with workers.resident(client, Volume((4, 4, 4)), (2, 2, 2)):
        assert sum(map(len, client.has_what().values())) == 8
    assert not any(client.run(lambda dask_worker: len(dask_worker.data)).values())


def test_dask_reports_times_and_tasks(client, capsys):
    options = ["--shrink", 64, "--repeats", 2, "--max-chunks", 8, "--json"]
    assert run_command("dask", "--workers", "cpu", "--suite", "resident", *options) == 0
    resident = suites_of(capsys)["resident"]
    cases = resident["cases"]
    assert [(case["chunks"], case["axes"]) for case in cases] == [
        (chunks, axes) for chunks in (1, 8) for axes in (None, [1])
    ]
    ours, theirs = (cases[2]["timings"][name] for name in ("mgreduce", "dask.array"))
    assert cases[2]["speed_up"] == theirs["seconds"] / ours["seconds"]
    assert 8 < theirs["tasks"] < 16
    assert ours["tasks"] == 0 < cases[2]["timings"]["mgreduce by dask.compute"]["tasks"] <= 4
    assert resident["summary"]["empty_task"]["seconds"] > 0


@pytest.mark.parametrize("suite", ["growth", "file", "stats", "pipelines"])
def test_each_dask_suite_compares_right_values(client, monkeypatch, capsys, tmp_path, suite):
    monkeypatch.setattr(suites, "_STATS", [suites.Grid((2, 1, 2), 256)])
    monkeypatch.setattr(suites, "_GROWTH", [suites.Grid((3, 1, 1), 128)])
    plot = tmp_path / "run.svg"
    options = ["--shrink", 64, "--repeats", 1, "--json", "--plot", plot]
    assert run_command("dask", "--workers", "cpu", "--suite", suite, *options) == 0
    cases = suites_of(capsys)[suite]["cases"]
    assert cases
    assert all(case["speed_up"] > 0 for case in cases)
    assert cases[0]["name"] in plot.read_text(encoding="utf-8")


def test_a_wrong_sum_fails_the_run_and_dask_array_is_still_timed(client, monkeypatch, capsys):
    monkeypatch.setattr(mgreduce, "sum", lambda array, axes: array[1:].sum(axes))
    options = ["--shrink", 64, "--repeats", 1, "--max-chunks", 1, "--json"]
    assert run_command("dask", "--workers", "cpu", "--suite", "resident", *options) == 1
    resident = suites_of(capsys)["resident"]
    assert len(resident["failures"]) == 4
    assert [list(case["timings"]) for case in resident["cases"]] == [["dask.array"]] * 2


@pytest.fixture
def run_groups(client, monkeypatch, capsys):
    monkeypatch.setattr(dask_groups, "_CHUNKS_A_SIDE", 2)

    def run(status=0):
        options = ["--suite", "groups", "--shrink", 10, "--repeats", 1, "--json"]
        assert run_command("dask", "--workers", "cpu", *options) == status
        assert not any(client.has_what().values())
        return suites_of(capsys)["groups"]

    return run


def test_groups_are_timed_beside_dask_array_and_flox(run_groups):
    pytest.importorskip("flox")
    cases = run_groups()["cases"]
    assert [case["peer"] for case in cases] == ["dask.array", "flox", "flox", "flox"]
    assert all(case["speed_up"] > 0 and case["graph_speed_up"] > 0 for case in cases)


def test_flox_falls_back_to_host_chunks_and_each_row_has_a_bar(client, monkeypatch):
    pytest.importorskip("flox")
    distribute, by_flox, on_host = mgreduce.distribute, groups.by_flox, []

    def place(array, device="auto"):
        on_host.append(device == "cpu")
        return distribute(array)

    monkeypatch.setattr(mgreduce, "distribute", place)
    monkeypatch.setattr(groups, "by_flox", lambda *a: by_flox(*a) if on_host[-1] else 1 / 0)
    monkeypatch.setattr(dask_groups, "_CHUNKS_A_SIDE", 2)
    monkeypatch.setattr(dask_groups, "_ROWS", dict(list(dask_groups._ROWS.items())[:3]))
    monkeypatch.setattr(dask_groups, "Volume", lambda shape, on_gpu: Volume(shape))
    monkeypatch.setattr(dask_groups, "array_module", lambda on_gpu: np)
    result = dask_groups.run_groups_suite(client, DaskSettings(shrink=10, repeats=1))
    for case in result.cases[1:]:
        assert case["remark"].endswith("on host chunks")
        assert case["speed_up"] > 0
        assert "ZeroDivisionError" in case["skipped"]["flox, engine numpy, GPU chunks"]
    peers = [target.goal.split("10 times the speed of ")[1] for target in result.targets]
    assert (peers, result.failures) == (["dask.array", "flox", "flox"], [])


def test_without_flox_our_groups_are_still_timed(run_groups, monkeypatch):
    monkeypatch.setitem(sys.modules, "flox", None)
    for case in run_groups()["cases"][1:]:
        assert (case["speed_up"], case["errors"]) == (None, {})
        assert "mgreduce" in case["timings"]
        assert "flox can't run. ModuleNotFoundError" in case["remark"]


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_groups_in_the_wrong_order_fail_the_run(run_groups, monkeypatch):
    ours = groups.ours
    monkeypatch.setitem(sys.modules, "flox", None)
    monkeypatch.setattr(groups, "ours", lambda *a: {k: v[::-1] for k, v in ours(*a).items()})
    assert len(run_groups(status=1)["failures"]) == 8


@pytest.mark.parametrize("shape", [(7, 5, 9), (8, 6, 4), (300, 20, 30), (1, 1, 1)])
@pytest.mark.parametrize("axes", [None, (0,), (2,)])
def test_the_exact_median_matches_the_values(shape, axes):
    volume = Volume(shape)
    assert np.array_equal(volume.exact_median(axes), np.median(whole(volume).astype(float), axes))


def test_medians_are_timed_beside_the_sum_and_dask_array(client, monkeypatch, capsys):
    grids = [suites.Grid((3, 2, 2), 256), suites.Grid((2, 2, 2), 128)]
    monkeypatch.setattr(suites, "_MEDIANS", dict(zip(grids, suites._MEDIANS.values(), strict=True)))
    command = ["dask", "--workers", "cpu", "--suite", "quantiles", "--shrink", 64, "--repeats", 1]
    assert run_command(*command, "--json") == 0
    cases = suites_of(capsys)["quantiles"]["cases"]
    assert [len(case["timings"]) for case in cases] == [2, 2, 3, 3]
    monkeypatch.setattr(mgreduce, "median", mgreduce.mean)
    for most, wrong in [(12, 6), (8, 4)]:
        assert run_command(*command, "--max-chunks", most, "--json") == 1
        assert len(suites_of(capsys)["quantiles"]["failures"]) == wrong


@pytest.mark.parametrize(("ours", "met"), [(5, True), (5.1, False), (None, False)])
def test_each_median_target_can_be_missed(ours, met):
    done = [compared(512, 1, None), compared(512, ours, None), compared(64, ours, 25, (0,))]
    assert [target.met for target in suites.median_targets(done)] == [met] * 2
    assert [target.met for target in suites.median_targets(done[2:])] == [met]


def test_a_volume_that_would_spill_is_a_recorded_failure(client, monkeypatch, capsys):
    monkeypatch.setattr(workers, "SPILL_SHARE", 1e-6)
    assert run_command("dask", "--workers", "cpu", "--suite", "stats", "--shrink", 1) == 1
    assert "32.00 GiB would spill" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours", "graph", "verdicts"),
    [
        (1, 10, [True] * 3),
        (1.1, 10, [False, True, True]),
        (2.1, 10.1, [False] * 3),
        (None, None, [False] * 3),
    ],
)
def test_each_bar_of_a_grid_is_judged(ours, graph, verdicts):
    bars = [suites.Bars(along=bar) for bar in (30, 0.35, 3, 15)]
    grid, comparison = (
        suites.Grid((4, 4, 4), 8, *bars),
        compared(64, ours, 30, graph=graph, floor=0.7),
    )
    assert [t.met for t in suites.grid_targets(grid, "along", comparison, True)] == verdicts
    assert [t.met for t in suites.grid_targets(grid, "along", comparison, False)] == verdicts[1:2]
    assert suites.grid_targets(grid, "whole", comparison, True) == []


def test_growth_is_judged_for_each_axis_by_our_own_time():
    rows = [
        (64, 1, 0.001, 0.001),
        (640, 10, 0.0099, 0.0101),
        (64, 64, 0.02, 0.03),
        (4096, 64, 0.0231, 0.0329),
    ]
    comparisons = [
        compared(chunks, ours, None, axes, nbytes)
        for chunks, nbytes, *times in rows
        for ours, axes in zip(times, (None, (1,)), strict=True)
    ]
    assert [t.met for t in suites.growth_targets(comparisons, True)] == [True, False, False, True]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdicts"), [(1, 1.9, [True, False]), (1.1, 2.2, [False, True])]
)
def test_each_file_target_can_be_missed_alone(ours, theirs, verdicts):
    targets = suites.file_targets(compared(32, ours, theirs, nbytes=15e9))
    assert [target.met for target in targets] == verdicts


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_back_what_was_written_and_is_removed(name):
    pytest.importorskip(FORMATS[name].library)
    volume = Volume((19, 4, 3))
    with temporary_file(name, volume) as path:
        array = open_with_dask(FORMATS[name], path, volume.to_dask((6, 3, 2)), on_gpu=False)
        assert np.array_equal(array.compute(scheduler="sync"), whole(volume))
    assert not path.parent.exists()


def test_a_shared_cluster_copies_its_worker_and_divides_the_memory(monkeypatch):
    asked, local_cluster = {}, mgreduce.local_cluster

    def stand_in(**options):
        asked.update(options)
        return local_cluster(**options | {"device": "cpu", "processes": False})

    monkeypatch.setattr(mgreduce, "local_cluster", stand_in)
    with clusters.shared_gpu_cluster(4, memory_limit="1GiB") as cluster:
        assert len(cluster.workers) == len(cluster.scheduler.workers) == 4
        assert {each.memory_limit for each in cluster.scheduler.workers.values()} == {2**30}
    assert (asked["device"], asked["n_workers"], asked["device_memory_limit"]) == ("gpu", 1, 0.2)


@pytest.mark.parametrize("command", ["dask", "scaling", "files"])
def test_without_a_gpu_the_error_names_cpu_workers(monkeypatch, capsys, command):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert run_command(command) == 1
    assert "--workers cpu" in capsys.readouterr().err


def test_scaling_on_cpu_workers(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("mgreduce._bench.scaling.points._GRID", (2, 2, 2))
    monkeypatch.setattr("mgreduce._bench.scaling.probes._LARGE_PLANE", 2**18)
    monkeypatch.setattr("mgreduce._bench.scaling.probes._MANY_TASKS", 8)
    monkeypatch.setattr("mgreduce._bench.scaling.probes._MANY_CHUNKS", 8)
    monkeypatch.setattr("mgreduce._bench.scaling.probes._ROUNDS", 1)
    plot = tmp_path / "run.svg"
    options = ["--workers", "cpu", "--size", "1MiB", "--repeats", 2, "--json", "--plot", plot]
    assert run_command("scaling", "--gpus", "1,2", *options) == 0
    captured = capsys.readouterr()
    document = json.loads(captured.out)
    assert "stand-ins: CPU workers" in document["device"]
    assert "Projection, not measured" in captured.err
    for text in "Weak scaling", "Efficiency", "dask.array, axis 1", "mgreduce, axis 0", "ideal":
        assert text in plot.read_text(encoding="utf-8")
    for name, growth in [("strong", 1), ("weak", 2)]:
        suite = document["suites"][name]
        one, two, *_ = suite["cases"]
        assert (one["worker_count"], two["worker_count"], two["axes"]) == (1, 2, None)
        assert two["nbytes"] == growth * one["nbytes"]
        assert two["speed_up"] == pytest.approx(growth * one["seconds"] / two["seconds"])
        assert two["efficiency"] == pytest.approx(two["speed_up"] / 2)
        assert two["model_error"] == pytest.approx(two["model_seconds"] / two["seconds"] - 1)
        assert [(case["tasks"], case["bytes_sent"]) for case in (one, two)] == [(0, 4), (0, 16)]
        assert two["dask_array_seconds"] > 0
        assert [each["worker_count"] for each in suite["summary"]["projection"]] == [1, 8, 64] * 3
    assert len(document["suites"]["strong"]["targets"]) == 4


def test_more_gpus_than_exist_is_an_error(monkeypatch, capsys):
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 2)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(clusters, "gpu_name", lambda: "a GPU")
    assert run_command("scaling", "--gpus", "4,1") == 1
    assert "4 GPUs, and this machine has 2" in capsys.readouterr().err


def test_a_cluster_that_does_not_start_is_a_recorded_failure(monkeypatch, capsys):
    def refuse(workers, count):
        raise RuntimeError(f"no {count}")

    monkeypatch.setattr(scaling_run, "connect", refuse)
    assert run_command("scaling", "--gpus", "1,2", "--workers", "cpu", "--json") == 1
    assert [text[-4:] for text in suites_of(capsys)["weak"]["failures"]] == ["no 1", "no 2"]


def test_the_projection_matches_hand_computed_values():
    mib = 2**20
    model = CostModel(1, 99, 0.25, 1024 * mib, 2 * mib, 0.5, 3, 1 / mib)
    settings = ScalingSettings(
        size=32768 * mib, weak_size=4096 * mib, gpus=(1, 8), workers="shared"
    )
    points = {str(point): point for point in project(settings, model)}
    # Each worker sends its one state, of 8 bytes.
    assert [points[f"strong, all axes, {n} workers"].work for n in (8, 64)] == [(0, 64), (0, 512)]
    # All 8 share 2048² states. Each fetches 7 eighths of 32 MiB, and the client gets 16 MiB.
    shared = points["strong, axis 0, 8 workers"]
    assert shared.work == (0, (7 * 32 + 16) * mib)
    assert shared.seconds == 1 + 3.5 + 16 + 4 + 8 + 7 * 3 + 28
    # Each worker has a 1024³ volume of its own, and finishes its part of the result.
    weak = points["weak, axis 1, 8 workers"]
    assert (weak.work, weak.seconds) == ((0, 32 * mib), 4.5 + 128 + 4 + 16)
    assert weak.efficiency(points["weak, axis 1, 1 worker"]) == pytest.approx(23 / 152.5)


@pytest.mark.parametrize(
    ("workers", "protocol", "verdicts"),
    [
        ("shared", "tcp", [True]),
        ("shared", "ucx", [True, False]),
        ("cpu", "tcp", [True, False]),
        ("gpu", "tcp", []),
    ],
)
def test_scaling_targets(workers, protocol, verdicts):
    times = {
        (1, None): 1,
        (2, None): 0.66,
        (8, None): 1.25,
        (1, (0,)): 1,
        (2, (0,)): 0.7,
        (8, (0,)): 2.1,
    }
    points = [Point("strong", axes, n, 1, 1, Work(0, 0), t, t) for (n, axes), t in times.items()]
    settings = ScalingSettings(size=1, weak_size=1, workers=workers, protocol=protocol)
    assert [target.met for target in scaling_run.speed_targets(settings, points)] == verdicts


def test_files_are_compared_and_removed(client, monkeypatch, capsys, tmp_path):
    for library in ("zarr", "h5py", "tifffile"):
        pytest.importorskip(library)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    status = run_command("files", "--workers", "cpu", "--size", "32KiB", "--repeats", 1, "--json")
    speed, memory, decoding, command = suites = suites_of(capsys).values()
    assert (status, [own["failures"] for own in suites]) == (0, [[]] * 4)
    assert [case["speed_up"] > 0 for case in speed["cases"]] == [True] * 4
    assert [len(case["seconds"]) for case in decoding["cases"]] == [3] * 3
    assert [len(case["seconds"]) for case in command["cases"]] == [2] * 2
    assert [case["nbytes"] for case in memory["cases"]] == [3200, 32000] * 8
    assert [case["format"] for case in memory["cases"][:4]] == ["zarr"] * 4
    assert list(memory["summary"]["kept_shares"])[:2] == ["zarr", "zarr, median"]
    assert not list(tmp_path.iterdir())


def test_a_wrong_median_of_a_file_fails_the_run(client, monkeypatch, capsys):
    pytest.importorskip("h5py")
    monkeypatch.setattr(mgreduce, "median", mgreduce.mean)
    options = ["--suite", "memory", "--format", "hdf5", "--size", "32KiB", "--json"]
    assert run_command("files", "--workers", "cpu", *options) == 1
    [failure] = suites_of(capsys)["memory"]["failures"]
    assert failure.startswith("hdf5, median: WrongValueError")


def test_a_wrong_statistic_of_a_compressed_file_fails_the_run(client, monkeypatch, capsys):
    pytest.importorskip("tifffile")
    stats = mgreduce.stats
    monkeypatch.setattr(mgreduce, "stats", lambda array, names: stats(array[1:], names))
    options = ["--suite", "decoding", "--format", "tiff", "--size", "32KiB", "--json"]
    assert run_command("files", "--workers", "cpu", *options) == 1
    [failure] = suites_of(capsys)["decoding"]["failures"]
    assert "WrongValueError" in failure


@pytest.mark.parametrize(
    ("suite", "first_row"), [("decoding", "| zarr, "), ("command", "| min, max, mean, std of zarr")]
)
def test_an_interrupted_suite_shows_the_rows_that_it_measured(
    client, monkeypatch, capsys, suite, first_row
):
    pytest.importorskip("zarr")
    pytest.importorskip("h5py")
    rounds = [lambda calls: dict.fromkeys(calls, 1.5)]

    def once(calls, repeats):
        if not rounds:
            raise KeyboardInterrupt
        return rounds.pop()(calls)

    monkeypatch.setattr(compressed, "_in_turn", once)
    options = ["--suite", suite, "--format", "zarr", "--format", "hdf5", "--size", "32KiB"]
    with pytest.raises(KeyboardInterrupt):
        run_command("files", "--workers", "cpu", *options)
    [row] = [line for line in capsys.readouterr().out.splitlines() if "| 1.50, " in line]
    assert row.startswith(first_row)


def test_a_file_that_cannot_be_written_fails_each_suite(client, capsys):
    pytest.importorskip("zarr")
    assert run_command("files", "--workers", "cpu", "--format", "zarr", "--size", "1PiB", "--json")
    for suite in suites_of(capsys).values():
        [failure] = suite["failures"]
        assert "set TMPDIR" in failure


def test_the_peak_sees_memory_that_is_freed_again(client):
    def hold(nbytes):
        held = np.ones(nbytes, np.uint8)
        time.sleep(0.2)
        del held

    idle = peak_during(client, lambda: None, on_gpu=False)
    busy = peak_during(client, lambda: hold(200 * 2**20), on_gpu=False)
    assert (busy.host_bytes - idle.host_bytes) / 2**20 == pytest.approx(200, abs=50)


def test_growth_in_either_memory_misses_the_target():
    large_peaks = {"flat": Peak(540, 200), "host": Peak(550, 200), "gpu": Peak(500, 250)}
    growths = {
        name: Growth({100: Peak(500, 200), 1000: peak}) for name, peak in large_peaks.items()
    }
    assert [target.met for target in conclude_memory(growths, []).targets] == [True, False, False]


@pytest.mark.parametrize(
    "arguments",
    [
        ["scaling", "--gpus", "1,0"],
        ["scaling", "--gpus", ""],
        ["scaling", "--size", "lots"],
        ["files", "--size=-1GiB"],
        ["files", "--workers", "shared"],
        ["dask", "--shrink", "0"],
    ],
)
def test_bad_options_are_usage_errors(arguments):
    with pytest.raises(SystemExit) as stopped:
        run_command(*arguments)
    assert stopped.value.code == 2
