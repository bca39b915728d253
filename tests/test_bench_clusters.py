"""The benchmarks that run on a cluster: `dask`, `scaling` and `files`, and the parts they share."""

import json
import sys
import tempfile
import time
from contextlib import nullcontext
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from bench_support import pretend_to_have_gpus, run_command, suites_of, verdicts_of
from distributed import Client

import mgreduce
from mgreduce._bench import clusters, comparison, cost_model, files, lazy, operations, scaling
from mgreduce._bench.comparison import Bars, Computation, Timing, time_in_turn
from mgreduce._bench.formats import FORMATS, stored
from mgreduce._bench.oracle import WrongValueError, check_close
from mgreduce._bench.volumes import Volume
from mgreduce._cli import bench

GRAPH = "mgreduce by dask.compute"


def timings_of(seconds):
    return {name: Timing(time, 0, [time], 0, 0) for name, time in seconds.items() if time}


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(comparison, "PAUSE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def threaded_cluster():
    options = {"processes": False, "n_workers": 2, "dashboard_address": ":0"}
    with mgreduce.local_cluster(device="cpu", **options) as cluster:
        yield cluster


@pytest.fixture
def client(threaded_cluster, monkeypatch):
    """A client that the commands use too, in place of starting processes."""
    with Client(threaded_cluster) as client:
        monkeypatch.setattr(clusters, "connect", lambda settings: nullcontext(client))
        yield client


@pytest.fixture
def judged(client, monkeypatch, capsys):
    """Runs a suite on made-up times of ours, a peer's and the graph's, and returns the verdicts."""
    pretend_to_have_gpus(monkeypatch)
    monkeypatch.setattr(lazy, "resident", lambda *_: nullcontext())
    monkeypatch.setattr(lazy, "_FLOOR_BUFFER_BYTES", 256)
    monkeypatch.setattr(lazy, "read_bandwidth", lambda buffer: 1000.0)

    def run(times, *arguments):
        names = "mgreduce", "dask.array", GRAPH, "levels"
        rows = iter([timings_of(dict(zip(names, row, strict=False))) for row in times])
        monkeypatch.setattr(comparison, "time_in_turn", lambda *_: next(rows))
        assert run_command(*arguments, "--json") == 0
        [suite] = suites_of(capsys).values()
        return verdicts_of(suite)

    return run


def test_the_command_offers_each_suite_that_exists():
    assert set(bench.SUITES["dask"]) == {*lazy.SUITES, "scripts"}
    assert set(bench.SUITES["files"]) == files.SUITES.keys()


def test_the_closed_forms_match_the_values():
    volume = Volume((7, 5, 9))
    values = volume[:, :, :].astype(np.float64)
    assert np.array_equal(volume.to_dask((3, 2, 4)).compute(scheduler="sync"), values)
    for axes in (None, (1,), (0, 2)):
        assert np.array_equal(volume.exact_sum(axes), values.sum(axes))
    for name, exact in volume.exact("stats").items():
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

    errors = {}
    timings = time_in_turn(
        client,
        {
            "a": computation("a", [1, 1, 1], 3),
            "b": computation("b", [1], 1),
            "c": computation("c", [1, 2, 1], 3),
        },
        errors,
    )
    assert "".join(calls) == "abcaca"
    assert {name: len(timing.samples) for name, timing in timings.items()} == {"a": 3, "b": 1}
    assert timings["a"].seconds == sorted(timings["a"].samples)[1] > timings["a"].graph_seconds
    assert list(errors) == ["c"]


def test_a_resident_volume_is_gone_after_its_block(client):
    with clusters.resident(client, Volume((4, 4, 4)), (2, 2, 2)):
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
    assert set(cases[2]) == {
        *(
            "name",
            "shape",
            "nbytes",
            "chunks",
            "axes",
            "floor_seconds",
            "peer",
            "remark",
            "timings",
        ),
        *("errors", "skipped", "bandwidths", "speed_up", "graph_speed_up", "share"),
    }
    assert set(ours) == {"seconds", "graph_seconds", "samples", "tasks", "bytes_sent"}
    assert resident["summary"]["empty_task"]["seconds"] > 0


@pytest.mark.parametrize("suite", ["growth", "file", "stats", "pipelines"])
def test_each_dask_suite_compares_right_values(client, monkeypatch, capsys, tmp_path, suite):
    monkeypatch.setattr(lazy, "STATS", {lazy.ChunkGrid((2, 1, 2), 256): [lazy.Row("stats")]})
    monkeypatch.setattr(lazy, "GROWTH", {lazy.ChunkGrid((3, 1, 1), 128): [lazy.Row("sum", (1,))]})
    monkeypatch.setattr(lazy, "_CHUNKS_A_SIDE", 2)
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
    assert len(resident["failures"]) == 6
    assert [list(case["timings"]) for case in resident["cases"]] == [["dask.array"]] * 2


@pytest.fixture
def run_chains(monkeypatch, capsys):
    """Runs on one worker, as on a GPU, so that all operands of a level lie together."""
    monkeypatch.setattr(lazy, "_CHUNKS_A_SIDE", 2)
    options = {"processes": False, "n_workers": 1, "dashboard_address": ":0"}
    with mgreduce.local_cluster(device="cpu", **options) as cluster, Client(cluster) as client:
        monkeypatch.setattr(clusters, "connect", lambda settings: nullcontext(client))

        def run(status):
            options = ["--suite", "chains", "--shrink", 64, "--repeats", 1, "--json"]
            assert run_command("dask", "--workers", "cpu", *options) == status
            assert not any(client.has_what().values())
            return suites_of(capsys)["chains"]

        yield run


def test_chains_are_timed_beside_their_direct_levels_and_dask_array(run_chains):
    suite = run_chains(status=0)
    for case, target in zip(suite["cases"], suite["targets"], strict=True):
        ours, levels = case["timings"]["mgreduce"], case["timings"]["levels"]
        ratio = ours["seconds"] / levels["seconds"]
        assert target["measured"] == f"{ratio:.2f} times as long as its levels"
        assert ("dask.array" in case["timings"]) == ("median" not in case["name"])
        assert ("not direct" in case["remark"]) == (levels["tasks"] > 0)
    assert [case["timings"]["levels"]["tasks"] for case in suite["cases"][:5]] == [0] * 5


def test_a_wrong_first_level_fails_each_way_to_compute_its_chains(run_chains, monkeypatch):
    mean = mgreduce.mean
    monkeypatch.setattr(mgreduce, "mean", lambda array, axes=None: mean(array[1:], axes))
    using_it = {name: chain for name, chain in lazy.CHAINS.items() if "mean" in name}
    monkeypatch.setattr(lazy, "CHAINS", using_it)
    suite = run_chains(status=1)
    wrong = [set(case["errors"]) for case in suite["cases"]]
    assert (wrong, len(suite["failures"])) == ([{"mgreduce", GRAPH, "levels"}] * 2, 6)


def test_a_chain_may_take_a_fifth_longer_than_its_levels(judged, monkeypatch):
    monkeypatch.setattr(lazy, "_CHUNKS_A_SIDE", 1)
    monkeypatch.setattr(lazy, "resident", clusters.resident)
    times = [(ours, 9, 9, levels) for ours, levels in [(1.2, 1), (1.21, 1), (1, None)] * 2]
    options = ["--workers", "cpu", "--suite", "chains", "--shrink", 64]
    assert judged(times, "dask", *options) == [True, False, False] * 2


@pytest.fixture
def run_groups(client, monkeypatch, capsys):
    monkeypatch.setattr(lazy, "_512_IN_64", lazy.ChunkGrid((2, 2, 2), 128))

    def run(status=0, workers="cpu"):
        options = ["--suite", "groups", "--shrink", 10, "--repeats", 1, "--json"]
        assert run_command("dask", "--workers", workers, *options) == status
        assert not any(client.has_what().values())
        return suites_of(capsys)["groups"]

    return run


def test_groups_are_timed_beside_dask_array_and_flox(run_groups):
    pytest.importorskip("flox")
    cases = run_groups()["cases"]
    assert [case["peer"] for case in cases] == ["dask.array", "flox", "flox", "flox"]
    assert all(case["speed_up"] > 0 and case["graph_speed_up"] > 0 for case in cases)


def test_flox_falls_back_to_host_chunks_and_each_row_has_a_bar(run_groups, monkeypatch):
    pytest.importorskip("flox")
    distribute, by_flox, on_host = mgreduce.distribute, operations.by_flox, []

    def place(array, device="auto"):
        on_host.append(device == "cpu")
        return distribute(array)

    monkeypatch.setattr(mgreduce, "distribute", place)
    monkeypatch.setattr(operations, "by_flox", lambda *a: by_flox(*a) if on_host[-1] else 1 / 0)
    monkeypatch.setattr(lazy, "GROUPS", dict(list(lazy.GROUPS.items())[:3]))
    pretend_to_have_gpus(monkeypatch)
    suite = run_groups(workers="gpu")
    for case in suite["cases"][1:]:
        assert case["remark"].endswith("on host chunks")
        assert case["speed_up"] > 0
        assert "ZeroDivisionError" in case["skipped"]["flox, engine numpy, GPU chunks"]
    peers = [target["goal"].split("10 times the speed of ")[1] for target in suite["targets"]]
    assert peers == ["dask.array", "flox", "flox"]


def test_without_flox_our_groups_are_still_timed(run_groups, monkeypatch):
    monkeypatch.setitem(sys.modules, "flox", None)
    for case in run_groups()["cases"][1:]:
        assert (case["speed_up"], case["errors"]) == (None, {})
        assert "mgreduce" in case["timings"]
        assert "flox can't run. ModuleNotFoundError" in case["remark"]


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_groups_in_the_wrong_order_fail_the_run(run_groups, monkeypatch):
    ours = operations.reduce_groups
    monkeypatch.setitem(sys.modules, "flox", None)
    monkeypatch.setattr(lazy, "reduce_groups", lambda *a: {k: v[::-1] for k, v in ours(*a).items()})
    assert len(run_groups(status=1)["failures"]) == 8


@pytest.mark.parametrize("shape", [(7, 5, 9), (8, 6, 4), (300, 20, 30), (1, 1, 1)])
@pytest.mark.parametrize("axes", [None, (0,), (2,)])
def test_the_exact_median_matches_the_values(shape, axes):
    volume = Volume(shape)
    assert np.array_equal(
        volume.exact("median", axes), np.median(volume[:, :, :].astype(float), axes)
    )


def test_medians_are_timed_beside_the_sum_and_dask_array(client, monkeypatch, capsys):
    grids = [lazy.ChunkGrid((3, 2, 2), 256), lazy.ChunkGrid((2, 2, 2), 128)]
    monkeypatch.setattr(lazy, "MEDIANS", dict(zip(grids, lazy.MEDIANS.values(), strict=True)))
    command = ["dask", "--workers", "cpu", "--suite", "quantiles", "--shrink", 64, "--repeats", 1]
    assert run_command(*command, "--json") == 0
    cases = suites_of(capsys)["quantiles"]["cases"]
    assert [len(case["timings"]) for case in cases] == [3, 3, 4, 4]
    monkeypatch.setattr(mgreduce, "median", mgreduce.mean)
    for most, wrong in [(12, 9), (8, 6)]:
        assert run_command(*command, "--max-chunks", most, "--json") == 1
        assert len(suites_of(capsys)["quantiles"]["failures"]) == wrong


@pytest.mark.parametrize(("ours", "met"), [(5, True), (5.1, False), (None, False)])
def test_each_median_target_can_be_missed(judged, ours, met):
    command, along = ["dask", "--suite", "quantiles", "--shrink", 64], [(ours, 25)] * 2
    assert judged([(1,), (ours,), *along], *command) == [met] * 3
    assert judged(along, *command, "--max-chunks", 64) == [met] * 2


def test_a_volume_that_would_spill_is_a_recorded_failure(client, monkeypatch, capsys):
    monkeypatch.setattr(clusters, "SPILL_SHARE", 1e-6)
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
def test_each_bar_of_a_row_is_judged(judged, monkeypatch, ours, graph, verdicts):
    # The floor of these 500 bytes is half a second.
    rows = [lazy.Row(bars=Bars(direct=30, graph=3, share=0.25, cpu=15)), lazy.Row(axes=(1,))]
    monkeypatch.setattr(lazy, "STATS", {lazy.ChunkGrid((1, 1, 1), 5): rows})
    times, command = [(ours, 30, graph)] * 2, ["dask", "--suite", "stats", "--shrink", 1]
    assert judged(times, *command) == verdicts
    assert judged(times, *command, "--workers", "cpu") == verdicts[1:2]


def test_growth_is_judged_for_each_axis_by_our_own_time(judged):
    times = [(seconds / 1e3,) for seconds in (1, 1, 9.9, 10.1, 20, 30, 23.1, 32.9)]
    verdicts = judged(times, "dask", "--suite", "growth", "--shrink", 64)
    assert verdicts == [True, False, False, True]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdicts"), [(15.1, 7.6, [False, True]), (14.9, 7.4, [True, False])]
)
def test_each_file_target_can_be_missed_alone(judged, ours, theirs, verdicts):
    times = [[4 * 16**3 / (speed * 1e9) for speed in (ours, theirs)]]
    assert judged(times, "dask", "--suite", "file", "--shrink", 64) == verdicts


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_back_what_was_written_and_is_removed(name):
    pytest.importorskip(FORMATS[name][0])
    volume = Volume((19, 4, 3))
    with stored(name, volume) as file:
        assert np.array_equal(file.to_dask((6, 3, 2)).compute(scheduler="sync"), volume[:, :, :])
        assert np.array_equal(mgreduce.open_volume(file.path).compute(), volume[:, :, :])
    assert not file.path.parent.exists()


def test_a_shared_cluster_copies_its_worker_and_divides_the_memory(monkeypatch):
    asked, local_cluster = {}, mgreduce.local_cluster

    def stand_in(**options):
        asked.update(options)
        return local_cluster(**options | {"device": "cpu", "processes": False})

    monkeypatch.setattr(mgreduce, "local_cluster", stand_in)
    # Its workers are threads of this process, whose own memory must not pause them.
    unwatched = {f"distributed.worker.memory.{limit}": False for limit in ("pause", "spill")}
    with dask.config.set(unwatched), clusters.shared_gpu_cluster(4, memory_limit="1GiB") as cluster:
        assert len(cluster.workers) == len(cluster.scheduler.workers) == 4
        assert {each.memory_limit for each in cluster.scheduler.workers.values()} == {2**30}
    assert (asked["device"], asked["n_workers"], asked["device_memory_limit"]) == ("gpu", 1, 0.2)


@pytest.mark.parametrize("command", ["dask", "scaling", "files"])
def test_without_a_gpu_the_error_names_cpu_workers(monkeypatch, capsys, command):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert run_command(command) == 1
    assert "--workers cpu" in capsys.readouterr().err


def test_scaling_on_cpu_workers(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("mgreduce._bench.scaling._GRID", (2, 2, 2))
    monkeypatch.setattr("mgreduce._bench.cost_model._LARGE_PLANE", (512, 512))
    monkeypatch.setattr("mgreduce._bench.cost_model._MANY_TASKS", 8)
    monkeypatch.setattr("mgreduce._bench.cost_model._MANY_CHUNKS", 8)
    monkeypatch.setattr("mgreduce._bench.cost_model._ROUNDS", 1)
    monkeypatch.setattr("mgreduce._bench.round_trips._CALLS_IN_A_LOOP", 3)
    monkeypatch.setattr("mgreduce._bench.round_trips._CALLS_WHILE_BUSY", 1)
    plot = tmp_path / "run.svg"
    options = ["--workers", "cpu", "--size", "1MiB", "--repeats", 2, "--json", "--plot", plot]
    assert run_command("scaling", "--gpus", "1,2", *options) == 0
    captured = capsys.readouterr()
    document = json.loads(captured.out)
    assert "stand-ins: CPU workers" in document["device"]
    assert "Projection, not measured" in captured.err
    for text in "Weak scaling: PROJECTION", "Efficiency", "dask.array, axis 1", "ideal":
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
        counts = [each["worker_count"] for each in suite["summary"]["projection"]]
        assert counts == [1, 2, 4, 8, 16, 32, 64] * 3
    assert len(document["suites"]["strong"]["targets"]) == 4
    one, two = (calls := document["suites"]["calls"])["cases"]
    assert two["busy_seconds"] > sys.getswitchinterval()
    ratio, each = (float(target["measured"].split()[0]) for target in calls["targets"])
    assert ratio == pytest.approx(two["loop_seconds"] / two["empty_loop_seconds"], abs=0.01)
    assert each == pytest.approx(1e3 * (two["client_seconds"] - one["client_seconds"]), abs=0.01)


def test_more_gpus_than_exist_is_an_error(monkeypatch, capsys):
    pretend_to_have_gpus(monkeypatch)
    assert run_command("scaling", "--gpus", "4,1") == 1
    assert "4 GPUs, and this machine has 2" in capsys.readouterr().err


def test_a_cluster_that_does_not_start_is_a_recorded_failure(monkeypatch, capsys):
    def refuse(workers, count):
        raise RuntimeError(f"no {count}")

    monkeypatch.setattr(clusters, "connect", refuse)
    assert run_command("scaling", "--gpus", "1,2", "--workers", "cpu", "--json") == 1
    assert [text[-4:] for text in suites_of(capsys)["weak"]["failures"]] == ["no 1", "no 2"]


@pytest.fixture
def run_scaling(monkeypatch, capsys):
    """Runs with no cluster, on a made-up model and made-up seconds by the name of a case."""
    model = scaling.CostModel(1, 99, 0.25, 1024 * 2**20, 2 * 2**20, 0.5, 7, 3, 1 / 2**20)
    pretend_to_have_gpus(monkeypatch)
    monkeypatch.setattr(clusters, "connect", lambda *_: nullcontext())
    monkeypatch.setattr(scaling, "measure_costs", lambda *_: model)
    monkeypatch.setattr(cost_model, "LINK_SECONDS", 0.125)
    monkeypatch.setattr(cost_model, "LINK_BANDWIDTH", 4 * 2**20)
    monkeypatch.setattr(
        scaling, "resident", lambda _, v, chunks, __: nullcontext(v.to_dask(chunks))
    )
    monkeypatch.setattr(scaling, "installed_cards", lambda: [SimpleNamespace(memory=64 * 2**30)])
    monkeypatch.setattr(Volume, "exact_sum", lambda *_: None)

    def run(seconds, *options):
        def timed(client, computations, errors):
            return timings_of({name: seconds.get(name) for name in computations})

        monkeypatch.setattr(comparison, "time_in_turn", timed)
        assert run_command("scaling", "--suite", "strong", *options, "--json") == 0
        return suites_of(capsys)

    return run


def test_the_projection_matches_hand_computed_values(run_scaling):
    mib, options = 2**20, ["--workers", "shared", "--gpus", "1,8", "--suite", "weak"]
    suites = run_scaling({}, *options).values()
    points = {point["name"]: point for suite in suites for point in suite["summary"]["projection"]}
    # Each of 8 workers sends its one state, of 8 bytes. 64 swap theirs six times, and one replies.
    sent = [points[f"strong, all axes, {n} workers"]["bytes_sent"] for n in (8, 64)]
    assert sent == [64, 64 * 6 * 8 + 4]
    many = points["strong, all axes, 64 workers"]["model_seconds"]
    assert many == pytest.approx(1.25 + 31.5 + 0.25 + 0.5 + 6 * 7.125, abs=1e-4)
    # All 8 share 2048² states. Each sends 7 eighths of 32 MiB, and the client gets 16 MiB.
    shared = points["strong, axis 0, 8 workers"]
    assert (shared["tasks"], shared["bytes_sent"]) == (0, (7 * 32 + 16) * mib)
    assert shared["model_seconds"] == 1.25 + 3.5 + 2 + 4 + 4 + 3 * 3.125 + 7
    # Each worker has a 2048³ volume of its own, and sends its part of the result in 8 pieces.
    weak = points["weak, axis 1, 8 workers"]
    assert (weak["bytes_sent"], weak["model_seconds"]) == (128 * mib, 1.25 + 3.5 + 16 + 32 + 4)
    assert weak["efficiency"] == pytest.approx((1.25 + 16 + 32 + 0.5) / 56.75)


@pytest.mark.parametrize(
    ("workers", "protocol", "verdicts"),
    [
        ("shared", "tcp", [True, False]),
        ("shared", "ucx", [True, False]),
        ("cpu", "tcp", [True, False]),
        ("gpu", "tcp", []),
    ],
)
def test_scaling_targets(run_scaling, workers, protocol, verdicts):
    times = {"all axes": (1, 0.66, 1.25), "axis 0": (1, 0.7, 2.1)}
    seconds = {
        f"strong, {axes}, {count}": time
        for axes in times
        for count, time in zip(["1 worker", "2 workers", "8 workers"], times[axes], strict=True)
    }
    options = ["--workers", workers, "--protocol", protocol, "--size", "1MiB"]
    suites = run_scaling(seconds, *options, "--gpus", "1,2" if workers == "gpu" else "1,2,8")
    projected = [] if workers == "cpu" else [False, True]  # Eight are about twice as fast.
    assert verdicts_of(suites["strong"]) == [True, *verdicts, *projected]


def test_files_are_compared_and_removed(client, monkeypatch, capsys, tmp_path):
    for library in ("zarr", "h5py", "tifffile"):
        pytest.importorskip(library)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    status = run_command("files", "--workers", "cpu", "--size", "32KiB", "--repeats", 1, "--json")
    speed, memory, decoding, decoders, command, snapshots = suites = suites_of(capsys).values()
    assert (status, [suite["failures"] for suite in suites]) == (0, [[]] * 6)
    assert [list(case["seconds"]) for case in decoders["cases"]] == [["cpu"]] * 2
    assert [case["speed_up"] > 0 for case in speed["cases"]] == [True] * 4
    assert [len(case["seconds"]) for case in decoding["cases"]] == [3] * 3
    assert [len(case["seconds"]) for case in command["cases"]] == [2] * 2
    assert [case["nbytes"] for case in memory["cases"]] == [3200, 32000] * 8
    assert [case["format"] for case in memory["cases"][:4]] == ["zarr"] * 4
    assert list(memory["summary"]["kept_shares"])[:2] == ["zarr", "zarr, median"]
    assert [case["shape"] for case in snapshots["cases"]] == [[24, 7, 7, 7]] * 2
    for case in snapshots["cases"]:
        assert case["speed_up"] > 0
        assert [timing["tasks"] for timing in case["timings"].values()] == [0] * 3  # On threads.
    assert not list(tmp_path.iterdir())


def test_a_mean_that_misses_a_snapshot_fails_the_run(client, monkeypatch, capsys):
    mean = mgreduce.mean
    monkeypatch.setattr(mgreduce, "mean", lambda array, axis: mean(array[1:], axis))
    options = ["--suite", "snapshots", "--format", "npy", "--size", "32KiB", "--json"]
    assert run_command("files", "--workers", "cpu", *options) == 1
    [case] = suites_of(capsys)["snapshots"]["cases"]
    assert (list(case["timings"]), list(case["errors"])) == (["dask.array"], ["mgreduce", GRAPH])


@pytest.mark.parametrize(("ours", "met"), [(0.9, True), (1.1, False)])
def test_the_mean_of_snapshots_is_held_to_dask_arrays_speed(judged, ours, met):
    options = ["--suite", "snapshots", "--format", "npy", "--size", "32KiB"]
    assert judged([(ours, 1)], "files", *options) == [met]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdicts"), [(19.9, 19, [True, False]), (20.1, 21, [False, True])]
)
def test_each_target_of_an_npy_file_can_be_missed_alone(judged, ours, theirs, verdicts):
    times = [[4 * 20**3 / (speed * 1e9) for speed in (ours, theirs)]]
    options = ["--suite", "speed", "--format", "npy", "--size", "32kB"]
    assert judged(times, "files", *options) == verdicts


@pytest.mark.parametrize(("seconds", "met"), [(1.9, True), (2.1, False)])
def test_hdf5_is_held_to_half_of_npys_speed(judged, seconds, met):
    pytest.importorskip("h5py")
    options = ["--suite", "speed", "--format", "npy", "--format", "hdf5", "--size", "32kB"]
    assert judged([(1, 9), (seconds, 9)], "files", *options)[-1] is met


@pytest.mark.parametrize(
    ("suite", "seconds", "verdicts"),
    [
        ("decoding", {"decoding alone": 1, "the workers": 0.9, "threads": 0.92}, [True, False]),
        ("decoders", {"cpu": 3.1, "gpu": 1}, [True]),
        ("decoders", {"cpu": 2.9, "gpu": 1}, [False]),
        ("decoders", {"cpu": 9}, [False]),
    ],
)
def test_the_targets_of_deflated_hdf5(judged, monkeypatch, suite, seconds, verdicts):
    pytest.importorskip("h5py")
    monkeypatch.setattr(comparison, "seconds_in_turn", lambda *_: seconds)
    assert judged([], "files", "--suite", suite, "--format", "hdf5", "--size", "32kB") == verdicts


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

    def once(client, calls):
        if not rounds:
            raise KeyboardInterrupt
        return rounds.pop()(calls)

    monkeypatch.setattr(comparison, "seconds_in_turn", once)
    options = ["--suite", suite, "--format", "zarr", "--format", "hdf5", "--size", "32KiB"]
    assert run_command("files", "--workers", "cpu", *options) == 130
    [row] = [line for line in capsys.readouterr().out.splitlines() if "| 1.50 s |" in line]
    assert row.startswith(first_row)


def test_a_file_that_cannot_be_written_fails_each_suite(client, monkeypatch, capsys):
    pytest.importorskip("zarr")
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    assert run_command("files", "--workers", "cpu", "--format", "zarr", "--size", "1MiB", "--json")
    for suite in suites_of(capsys).values():
        [failure] = suite["failures"]
        assert "set TMPDIR" in failure


def test_the_peak_sees_memory_that_is_freed_again(client):
    def hold(nbytes):
        held = np.ones(nbytes, np.uint8)
        time.sleep(0.2)
        del held

    on_cpu = SimpleNamespace(client=client, settings=SimpleNamespace(on_gpu=False))
    idle, _ = files.peaks_during(on_cpu, lambda: None)
    busy, _ = files.peaks_during(on_cpu, lambda: hold(200 * 2**20))
    assert (busy - idle) / 2**20 == pytest.approx(200, abs=50)


@pytest.mark.parametrize(
    ("host", "gpu", "met"), [(1400, 0, True), (1500, 0, False), (0, 1500, False)]
)
def test_growth_in_either_memory_misses_the_target(judged, monkeypatch, host, gpu, met):
    peaks = iter([(500, 200), (500 + host, 200 + gpu)] * 2)  # The file grows by 28,800 bytes.
    monkeypatch.setattr(files, "peaks_during", lambda *_: next(peaks))
    options = ["--suite", "memory", "--format", "npy", "--size", "32kB"]
    assert judged([], "files", *options) == [met] * 2


def test_the_memory_suite_asks_each_gpu_worker_for_its_pool(client, monkeypatch, capsys):
    pretend_to_have_gpus(monkeypatch)
    assert (
        run_command("files", "--suite", "memory", "--format", "npy", "--size=32kB", "--json") == 0
    )
    assert [case["gpu_bytes"] for case in suites_of(capsys)["memory"]["cases"]] == [2000] * 4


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
