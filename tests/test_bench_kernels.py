import itertools
import json
import os
import sys
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import get_args

import bench_support
import numpy as np
import pytest
from bench_support import pretend_to_have_gpus, suites_of, verdicts_of
from scipy import stats

import mgreduce
from mgreduce._backends.compiled import toolchain
from mgreduce._bench import machine, operations
from mgreduce._bench.analyses import ANALYSES
from mgreduce._bench.kernels import cpu, peers, suites
from mgreduce._bench.kernels.suites import Measurement
from mgreduce._bench.kernels.tables import (
    DRAWN_DTYPES,
    DRAWN_STATISTICS,
    SUITES,
    Case,
    random_cases,
    with_data_for,
)
from mgreduce._bench.machine import Call, least_seconds, median_seconds, warm_seconds
from mgreduce._bench.operations import FUSED, GROUPED, MAPPING, arrays_in, operation_named
from mgreduce._bench.oracle import WrongValueError, check_statistic
from mgreduce._bench.volumes import ArraySpec, View, build_array

SMALL_DRAW = random_cases(seed=1, count=10 * len(DRAWN_STATISTICS), min_bytes=2**13)
OUR_TIME = {"mgreduce": 0.5}

run_command = partial(bench_support.run_command, "kernels")
check_sum = partial(check_statistic, "sum")


def accurate_sum(array, axes):
    wide = np.clongdouble if array.dtype.kind == "c" else np.longdouble
    total = array.sum(axes, dtype=wide if array.dtype.kind in "fc" else None)
    return np.asarray(total).astype(np.zeros(0, array.dtype).sum().dtype)


def measured(rows, seconds, axes=(1,), bar=None, **layout):
    """A case with 1,000 bytes in and out for each row, whose floor is `rows` seconds."""
    case = Case(ArraySpec((rows, 249), "float32", **layout), axes, bar=bar)
    return Measurement(
        case, bandwidth=1000, seconds=seconds, scratch_bytes=rows, output_bytes=4 * rows
    )


@pytest.fixture
def reported(monkeypatch, capsys):
    """Runs a suite on made-up measurements, and returns its part of the JSON."""
    pretend_to_have_gpus(monkeypatch)

    def run(suite, measurements):
        monkeypatch.setattr(suites, "measure_cases", lambda cases, peers: measurements)
        assert run_command("--suite", suite, "--peers", "none", "--json") == 0
        return suites_of(capsys)[suite]

    return run


@pytest.fixture(params=peers.PEERS)
def peer(request, monkeypatch):
    """Each peer of the GPU's suites, at work on NumPy's arrays."""
    pretend_to_have_gpus(monkeypatch)
    if request.param == "torch":
        cuda = pytest.importorskip("torch").cuda
        monkeypatch.setattr(cuda, "is_available", lambda: True)
        monkeypatch.setattr(cuda, "empty_cache", lambda: None)
    if request.param == "jax":
        jax = pytest.importorskip("jax")
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax.numpy, "from_dlpack", jax.numpy.asarray)
    return peers.PEERS[request.param]()


class WithPointer(np.ndarray):
    """JAX's peer reads the address of a CuPy array."""

    data = SimpleNamespace(ptr=0)


@pytest.fixture
def tiny_volume(monkeypatch):
    monkeypatch.setenv("MGREDUCE_COMPILE", "never")
    monkeypatch.setitem(sys.modules, "numbagg", None)  # It compiles for a minute.
    monkeypatch.setattr(cpu, "least_seconds", lambda starts: dict.fromkeys(starts, 1.0) | OUR_TIME)
    monkeypatch.setattr(cpu, "VOLUME", ArraySpec((8, 6, 11), "float32"))
    monkeypatch.setattr(cpu, "CHUNKED_VOLUME", ArraySpec((8, 6, 10), "float32"))
    monkeypatch.setattr(cpu, "SCANNED_PLANE", (9, 7))
    monkeypatch.setattr(cpu, "ANALYSED_SHAPES", [(20, 4, 6)] * 3)
    monkeypatch.setattr(cpu, "GROUPED_VOLUME", ArraySpec((366, 4, 6), "float32"))


def test_there_are_forty_distinct_sum_cases_far_above_the_cache():
    cases = SUITES["sum"].cases
    assert len(cases) == len(set(cases)) == 40
    assert min(case.array.nbytes for case in cases) > 500 * 2**20


def test_the_draw_depends_only_on_its_seed():
    assert random_cases(3, 30) == random_cases(3, 60)[:30]
    assert not set(random_cases(3, 30)) & set(random_cases(4, 30))


@pytest.mark.parametrize("seed", range(5))
def test_the_draw_is_large_and_varied(seed):
    cases = random_cases(seed, 36)
    assert {case.operation for case in cases} == set(DRAWN_STATISTICS)
    arrays = [case.array for case in cases]
    lengths = {length for array in arrays for length in array.shape}
    assert all(2**28 <= array.nbytes < 2**30 for array in arrays)
    assert {array.dtype for array in arrays} == set(DRAWN_DTYPES)
    assert Counter(array.view for array in arrays) == dict.fromkeys(get_args(View), 6)
    assert {len(array.shape) for array in arrays} == {1, 2, 3, 4, 5}
    assert {2, 3, 7} <= lengths
    assert {length % 2 for length in lengths if length > 1000} == {0, 1}
    assert max(lengths) > 10**7


def test_statistics_and_dtypes_come_up_equally_often():
    assert Counter(case.operation for case in SMALL_DRAW) == dict.fromkeys(DRAWN_STATISTICS, 10)
    assert set(Counter(case.array.dtype for case in SMALL_DRAW).values()) == {22, 23}


def test_the_forms_that_skip_nan_meet_some_but_no_slice_of_nothing_else():
    for case in SMALL_DRAW:
        array, _ = build_array(case.array, np)
        skips = case.operation.startswith("nan") or case.operation == "count"
        assert np.isnan(array).any() == (skips and array.dtype.kind in "fc")
        assert not np.isnan(array).all(case.axes).any()
    array, _ = build_array(ArraySpec((2, 101, 103), "float32", has_nan=True), np)
    assert not any(np.isnan(array).all(axis).any() for axis in range(3))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex64"])
def test_a_long_product_neither_vanishes_nor_overflows(dtype):
    array, _ = build_array(ArraySpec((2**21,), dtype, values="factors"), np)
    product = array.prod(dtype=complex if array.dtype.kind in "fc" else None)
    assert product % 2 if dtype == "int8" else 0.5 < abs(product) < 2


def spoilt(right):
    wrong = np.array(right)
    last = wrong.flat[-1]
    if wrong.dtype.kind in "fc":
        step = max(1e-4, 8 * np.finfo(wrong.dtype).eps)
        wrong.flat[-1] = 1 if np.isnan(last) else last * (1 + step) + 1e-6
    else:
        wrong.flat[-1] = last ^ True
    return wrong


def test_each_drawn_case_passes_its_check_and_one_wrong_value_is_noticed():
    for case in SMALL_DRAW:
        array, operation = build_array(case.array, np)[0], operation_named(case.operation)
        result = operation.bind(array, case.axes)()
        operation.check(result, array, case.axes)
        wrong = result | {"std": spoilt(result["std"])} if type(result) is dict else spoilt(result)
        with pytest.raises(WrongValueError, match="1 of"):
            operation.check(wrong, array, case.axes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "values", "dtype", "right", "wrong"),
    [
        ("prod", [300, -300], "float16", -np.inf, np.inf),
        ("sum", [6e4, 5e3], "float16", 6.5e4, np.inf),
        ("nanmean", [np.nan, np.nan], "float32", np.nan, 0),
        ("nanmax", [np.nan, np.nan], "float32", np.nan, -np.inf),
        ("max", [1 + 1j, 1 + 2j, 3j], "complex64", 1 + 2j, 1 + 3j),
        ("max", [2**63, 1], "uint64", 2**63, 1),
        ("ptp", [-100, 100], "int8", -56, 127),
        ("std", [2**62, 2**62 + 2], "int64", 1.0, 0.0),
    ],
)
def test_the_check_holds_at_the_edges_of_each_dtype(name, values, dtype, right, wrong):
    array = np.array(values, dtype)
    cast = getattr(np, name)(array).dtype.type
    check_statistic(name, cast(right), array, None)
    with pytest.raises(WrongValueError, match="1 of"):
        check_statistic(name, cast(wrong), array, None)


def test_arrays_are_laid_out_as_described():
    for case in SMALL_DRAW:
        spec = case.array
        array, buffer = build_array(spec, np)
        low, high = np.lib.array_utils.byte_bounds(array)
        assert (array.shape, array.dtype, array.nbytes) == (spec.shape, spec.dtype, spec.nbytes)
        assert low - buffer.ctypes.data == spec.offset * array.itemsize
        assert (high - low > array.nbytes) == spec.skips_elements == (spec.view == "sliced")
        assert array.flags.c_contiguous == (spec.view in ("plain", "offset"))
        assert array.flags.f_contiguous or spec.view != "fortran"
        assert (min(array.strides) < 0) == (spec.view == "reversed")


def test_data_is_seeded_and_fills_the_buffer():
    spec = ArraySpec((3_500_000,), "float32")
    array, _ = build_array(spec, np)
    assert np.all(array != 0)
    assert np.unique(array[-1000:]).size > 990
    assert np.array_equal(array, build_array(spec, np)[0])


def test_the_check_accepts_right_sums_and_notices_one_missing_element():
    for case in SMALL_DRAW:
        array, _ = build_array(replace(case.array, values="uniform", has_nan=False), np)
        result = accurate_sum(array, case.axes)
        check_sum(result, array, case.axes)
        array[np.unravel_index(np.argmax(abs(array)), array.shape)] = 0
        with pytest.raises(WrongValueError, match="wrong"):
            check_sum(result, array, case.axes)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda right: right * np.float32(1 + 2**-21),
        lambda right: right * np.float32("nan"),
        lambda right: right.astype(np.float64),
        lambda right: right[np.newaxis],
    ],
    ids=["four ulp", "nan", "dtype", "shape"],
)
def test_the_check_rejects(spoil):
    array, _ = build_array(ArraySpec((101, 5), "float32"), np)
    with pytest.raises(WrongValueError):
        check_sum(spoil(accurate_sum(array, 0)), array, (0,))


def test_time_is_the_median_round_over_its_calls(monkeypatch):
    clock = iter([0, 8, 10, 110, 200, 212])
    events = []
    call = Call(lambda: events.append("start"), lambda _: events.append("wait"))
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: next(clock))
        assert median_seconds(call, calls=4, rounds=3) == 3
    assert events == (["start"] * 4 + ["wait"]) * 3


@pytest.mark.parametrize(
    ("seconds", "repeats"), [(2e-4, (32, 5)), (5e-3, (4, 5)), (0.03, (1, 3)), (0.05, (1, 2))]
)
def test_slow_calls_are_repeated_less(seconds, repeats):
    starts, waits = [], []
    warm_seconds(Call(lambda: starts.append(None), waits.append), estimate=seconds)
    assert (len(starts) / len(waits), len(waits)) == repeats


@pytest.mark.parametrize(
    ("events", "scratch"),
    [
        ([(9000, -512), (0, 2048), (2048, 1024), (2048, -1024)], 1024),  # An older block is freed.
        ([(512, 2048)], 0),
        ([(512, 2560)], 512),
        ([(0, 2048), (2048, 512), (2048, -512), (2048, 1024), (2048, -1024)], 1024),
    ],
)
def test_scratch_is_the_peak_without_the_result(monkeypatch, events, scratch):
    hooks, result = [], SimpleNamespace(nbytes=2048)

    class Hook:
        def __enter__(self):
            hooks.append(self)

        def __exit__(self, *_):
            hooks.clear()

    def start():
        for address, size in events:
            report = hooks[0].malloc_postprocess if size > 0 else hooks[0].free_postprocess
            report(mem_ptr=address, mem_size=abs(size), device_id=0)
        return result

    cupy = SimpleNamespace(cuda=SimpleNamespace(MemoryHook=Hook))
    monkeypatch.setattr(suites, "array_module", lambda: cupy)
    assert suites.call_with_scratch(start) == (result, scratch)


def test_scores_and_lags_match_hand_computed_values(reported):
    measurements = [
        measured(1, {"mgreduce": 1.0, "cupy": 10.0, "jax": 0.96}),
        measured(2, {"mgreduce": 8.0, "cupy": 5.0, "jax": 6.0}),
        measured(3, {"mgreduce": 6.0}),
    ]
    summary = reported("sum", measurements)["summary"]
    for name, score in ("mgreduce", [3, 0.5, 0.25]), ("cupy", [2, 0.2, 0.1]):
        found = [summary["dense"][name][key] for key in ("cases", "geometric_mean", "worst")]
        assert found == pytest.approx(score)
    slowest = "2×249 float32, axis 1"
    assert summary["dense"]["mgreduce"]["worst_case"] == slowest
    assert summary["time_ratios"]["cupy"] == pytest.approx(0.4)
    assert summary["behind"] == [
        {"case": slowest, "peer": "cupy", "extra_time": pytest.approx(0.6)}
    ]


@pytest.mark.parametrize(
    ("ours", "peer", "verdicts"),
    [
        ([1.0, 1.1], 1.05, [True, True, True]),
        ([1.0, 1.1], 1.04, [True, True, False]),
        ([1.1, 1.1], 2.0, [False, True, True]),
        ([1.0] * 9 + [1.3], 2.0, [True, False, True]),
    ],
)
def test_each_listed_target_can_be_missed_alone(reported, ours, peer, verdicts):
    measurements = [measured(1, {"mgreduce": seconds, "jax": peer}) for seconds in ours]
    assert verdicts_of(reported("sum", measurements)) == [*verdicts, True, True]


@pytest.mark.parametrize(
    ("ours", "jax", "verdicts"),
    [
        ([1.21, 1.21], 1.16, [True, True, True]),
        ([1.21, 1.21], 1.15, [True, True, False]),
        ([1.23, 1.23], 2.0, [False, True, True]),
        ([0.9, 1.55], 2.0, [True, False, True]),
    ],
)
def test_each_everyday_target_can_be_missed_alone_and_holds_for_dense_draws(
    reported, ours, jax, verdicts
):
    dense = [measured(1, {"mgreduce": seconds, "jax": jax, "torch": 0.5}) for seconds in ours]
    skipping = measured(1, {"mgreduce": 4.0, "jax": 1.0}, view="sliced", step=2)
    assert verdicts_of(reported("everyday", dense)) == [*verdicts, True]
    assert verdicts_of(reported("random", [*dense, skipping])) == [*verdicts, True, True]


def test_a_report_keeps_skipped_peers_and_failures(monkeypatch, capsys, tmp_path):
    first, second, third = SUITES["sum"].cases[:3]
    measurements = [
        Measurement(first, 2**29, {"mgreduce": 1.25, "torch": 1.0}, scratch_bytes=2**24),
        Measurement(second, 3e12, {"mgreduce": 1.8e-4}, {"torch": "no such dtype"}, 0),
        Measurement(third, 3e12, failure="3 values are wrong"),
    ]
    pretend_to_have_gpus(monkeypatch)
    monkeypatch.setattr(suites, "measure_cases", lambda cases, peers: measurements)
    json_file, plot = tmp_path / "run.json", tmp_path / "run.svg"
    assert (
        run_command("--suite", "sum", "--peers", "none", "--json", json_file, "--plot", plot) == 1
    )

    printed = capsys.readouterr().out
    assert "| 512×512×512 float32, all axes | 1.00 s | 1.25 s | 80.0% | 3.1% |" in printed
    assert "25.0% behind torch: 512×512×512 float32, all axes" in printed
    assert "torch can't run 512×512×512 float32, axis 0. no such dtype" in printed
    assert "at most 1% of the input | 3.12% of the input | NO |" in printed
    assert "| Every value right | 2 of 3 | NO |" in printed
    suite = json.loads(json_file.read_text())["suites"]["sum"]
    assert suite["failures"] == ["512×512×512 float32, axis 1: 3 values are wrong"]
    cases = suite["cases"]
    assert set(cases[2]) == {
        *("name", "case", "bandwidth", "seconds", "skipped", "scratch_bytes", "failure", "idioms"),
        *("output_bytes", "label_bytes", "skips_elements", "floor_seconds", "shares"),
        "scratch_share",
    }
    assert cases[0]["shares"] == {"mgreduce": 0.8, "torch": 1.0}
    assert cases[1]["skipped"] == {"torch": "no such dtype"}
    assert "512×512×512 float32, axis 1" in plot.read_text(encoding="utf-8")


def test_a_missing_peer_is_an_error_only_when_named(numpy_as_gpu, monkeypatch, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "jax", None)
    assert run_command("--suite", "family", "--match", "var", "--json") == 0
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert (settings["peers"], list(settings["absent_peers"])) == (["cupy"], ["torch", "jax"])
    assert run_command("--suite", "family", "--peers", "cupy,torch") == 1
    assert "the peer torch can't run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "first", "verdicts"), [(24e-6, 2.1, [True, False]), (26e-6, 1.9, [False, True])]
)
def test_the_overheads_are_judged_and_small_sums_checked(
    monkeypatch, capsys, call, first, verdicts
):
    pretend_to_have_gpus(monkeypatch)
    monkeypatch.setattr(peers, "wait_for_gpu", id)
    monkeypatch.setattr(suites, "median_seconds", lambda *_: call)
    monkeypatch.setattr(suites, "first_call_seconds", lambda: first)
    assert run_command("--suite", "overhead", "--json") == 0
    suite = suites_of(capsys)["overhead"]
    assert (verdicts_of(suite), suite["summary"]) == (verdicts, {"first_call_seconds": first})
    assert [list(case["seconds"]) for case in suite["cases"]] == [["mgreduce", "cupy"]] * 3
    monkeypatch.setattr(mgreduce, "sum", mgreduce.mean)
    assert run_command("--suite", "overhead", "--json") == 1
    assert len(suites_of(capsys)["overhead"]["failures"]) == 3


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_floor_kernel_keeps_its_wide_streaming_loads(architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(suites.FLOOR_SOURCE.read_text(), "floor.cu", (), ())
    try:
        nvrtc.compileProgram(program, [f"-arch=compute_{architecture}"])
        assert nvrtc.getPTX(program).count(b"ld.global.cs.v4") >= 5
    finally:
        nvrtc.destroyProgram(program)


def test_json_on_stdout_is_all_that_goes_there(tiny_volume, capsys):
    assert run_command("--suite", "cpu", "--json") == 0
    captured = capsys.readouterr()
    document = json.loads(captured.out)
    assert document["version"] == 1
    assert "CPU" in document["device"]
    assert document["libraries"]["numpy"] == np.__version__
    cases = document["suites"]["cpu"]["cases"]
    assert len(cases) == 6
    for case in cases:
        assert case["ratio"] == case["seconds"]["mgreduce"] / case["seconds"]["dask.array"]
    assert "| 8×6×10 float32, axis 2 | twins | 500.00 ms | 1.00 s | 2.00 |" in captured.err
    counts = {key: len(cases) for key, cases in document["suites"]["cpu"]["summary"].items()}
    alone = dict.fromkeys(("cells", "shares", "masks"), 1)
    assert (
        counts == {"statistics": 39, "groups": 7, "quantiles": 9, "small": 3, "scans": 138} | alone
    )
    assert "Left out numbagg: ModuleNotFoundError" in captured.err


@pytest.mark.skipif(not toolchain.find_command(), reason="needs a C++ compiler")
def test_a_cpu_case_is_timed_on_the_path_that_repeated_calls_reach(
    tiny_volume, monkeypatch, capsys
):
    monkeypatch.setenv("MGREDUCE_COMPILE", "auto")
    monkeypatch.setattr(cpu, "VOLUME", ArraySpec((48, 48, 48), "float32"))
    cases = ["--match", "Statistics: 48×48×48 float32, all", "--match", "16 float32, all"]
    assert run_command("--suite", "cpu", *cases, "--json") == 0
    summary = suites_of(capsys)["cpu"]["summary"]
    assert [case["path"] for cases in summary.values() for case in cases] == ["compiled", "twins"]


def test_match_chooses_cpu_cases_by_name_or_heading(tiny_volume, capsys):
    assert run_command("--suite", "cpu", "--match", "argmax", "--match", "Small", "--json") == 0
    suite = suites_of(capsys)["cpu"]
    counts = [len(cases) for cases in (suite["cases"], *suite["summary"].values())]
    assert counts == [0, 3, 0, 0, 3, 0, 0, 0, 0]
    assert run_command("--suite", "cpu", "--match", "nothing") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can pin threads")
def test_the_cpu_suite_takes_one_core_and_gives_the_others_back(tiny_volume, monkeypatch):
    def cores():
        return set().union(*(os.sched_getaffinity(t.native_id) for t in threading.enumerate()))

    def timed(starts):
        during.append(len(cores()))
        return dict.fromkeys(starts, 1.0)

    before, during = cores(), []
    monkeypatch.setattr(cpu, "least_seconds", timed)
    assert run_command("--suite", "cpu", "--match", "Dask") == 0
    assert (during, cores()) == ([1] * 6, before)


@pytest.mark.parametrize("library", ["numpy", "dask.array", "flox", "numbagg", "bottleneck"])
def test_each_peer_on_the_cpu_computes_its_cases(monkeypatch, library):
    pytest.importorskip(library)
    monkeypatch.setattr(operations, "_FLOX_ENGINES", ["numpy"])
    for section in cpu.sections().values():
        for case in section.cases:
            shape = (*case.array.shape[:-3], 366, 4, 6)
            array, _ = build_array(replace(case.array, shape=shape), np)
            is_sampled = case.axes == (0,) or case.operation in GROUPED
            if case.operation in cpu.SCANS or not (is_sampled and library in section.rivals):
                continue
            if start := cpu.peer_call(library, case, array):
                [right] = arrays_in(operation_named(case.operation).bind(array, case.axes)())
                theirs = np.nan_to_num(start())  # flox's sum of no values
                np.testing.assert_allclose(theirs, right, atol=1e-5 * abs(right).max())


@pytest.mark.parametrize("library", ["numpy", "numbagg", "bottleneck"])
def test_each_peer_on_the_cpu_computes_its_scans(library):
    module, array = pytest.importorskip(library), build_array(ArraySpec((40, 3), "float64"), np)[0]
    for scan in cpu.SCANS.values():
        if scan.window <= 30 and (start := scan.bind(array, (0,), module)):
            right, theirs = scan.bind(array, (0,))()[-10:], start()[-10:]
            if (library, scan.name) == ("numbagg", "std"):  # It has no choice of ddof.
                right *= (scan.window / (scan.window - 1)) ** 0.5
            np.testing.assert_allclose(theirs, right)


@pytest.mark.parametrize("name", cpu.SCANS)
def test_the_check_of_a_cpu_scan_finds_one_wrong_value(name):
    scan, (array, _) = cpu.SCANS[name], build_array(ArraySpec((3, 40), "float64"), np)
    result = scan.bind(array, (1,))()
    scan.check(result, array, (1,))
    result[1, 20] *= 1 + 1e-9
    with pytest.raises(WrongValueError, match="1 of 120"):
        scan.check(result, array, (1,))


@pytest.mark.parametrize(
    ("match", "speeds", "verdicts"),
    [
        ("Statistics: nanmean", [0.81, 2.8], [True, True]),
        ("Statistics: nanmean", [0.81, 2.7], [False, True]),
        ("Statistics: nanmean", [0.79, 9], [True, False]),
        *((match, [0.99, 9], [False]) for match in ("Dask", "histogram", "nanmedian")),
        ("histogram", [1.01, None], [True]),
        ("Small", [0.099], [False]),
        ("Small", [0.101], [True]),
    ],
)
def test_each_cpu_target_is_judged_at_its_bar(
    tiny_volume, monkeypatch, capsys, match, speeds, verdicts
):
    def timed(starts):
        speed = next(turns)
        return (dict.fromkeys(starts, speed) if speed else {}) | {"mgreduce": 1.0}

    turns = itertools.cycle(speeds)
    monkeypatch.setattr(cpu, "least_seconds", timed)
    assert run_command("--suite", "cpu", "--match", match, "--json") == 0
    assert verdicts_of(suites_of(capsys)["cpu"]) == verdicts


def test_the_best_round_counts_and_a_hopeless_peer_runs_once(monkeypatch):
    now, costs = [0.0], {"ours": [3, 2, 1, 2, 5, 2], "slow": [50]}

    def spend(name):
        now[0] += costs[name].pop(0)

    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: now[0])
        seconds = least_seconds({name: partial(spend, name) for name in costs})
    assert seconds == {"ours": 1, "slow": 50}


def test_a_wrong_value_fails_the_run(tiny_volume, monkeypatch, capsys):
    monkeypatch.setattr(mgreduce, "sum", lambda array, axis: array.max(axis))
    assert run_command("--suite", "cpu") == 1
    assert "FAILED 8×6×10 float32, axis 0" in capsys.readouterr().out


@pytest.mark.parametrize(("option", "start"), [("--json", b"{"), ("--plot", b"\x89PNG")])
def test_only_force_overwrites_a_file(tiny_volume, tmp_path, capsys, option, start):
    path = tmp_path / "kept.png"
    path.write_text("precious")
    assert run_command("--suite", "cpu", option, path) == 1
    captured = capsys.readouterr()
    assert (captured.out, path.read_text()) == ("", "precious")
    assert "--force" in captured.err
    assert run_command("--suite", "cpu", option, path, "--force") == 0
    assert path.read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "hidden_module", "message"),
    [
        (["--json", "absent/run.json"], None, "doesn't exist"),
        (["--json", ".", "--force"], None, "is a folder"),
        (["--json", "run.png", "--plot", "run.png"], None, "its own file"),
        (["--plot", "run.txt"], None, "no image format"),
        (["--plot", "run.png"], "matplotlib.backend_bases", "plot extra"),
        (["--suite", "sum"], "cupy", "--suite cpu"),
    ],
)
def test_what_cannot_finish_does_not_start(
    monkeypatch, tmp_path, capsys, arguments, hidden_module, message
):
    monkeypatch.chdir(tmp_path)
    if hidden_module:
        monkeypatch.setitem(sys.modules, hidden_module, None)
    assert run_command("--suite", "cpu", *arguments) == 1
    captured = capsys.readouterr()
    assert captured.out == ""
    assert message in captured.err


@pytest.mark.parametrize("arguments", [["--peers", "cupy,numpy"], ["--count", "0"]])
def test_bad_options_are_usage_errors(arguments):
    with pytest.raises(SystemExit) as stopped:
        run_command(*arguments)
    assert stopped.value.code == 2


@pytest.fixture
def numpy_as_gpu(monkeypatch):
    """Runs the suites of large arrays on small NumPy ones, with a floor of a second a byte."""

    def build_small(spec, xp):
        kept = (1, 2, 3, 7, 36)
        return build_array(
            replace(spec, shape=tuple(n if n in kept else 5 for n in spec.shape)), xp
        )

    pretend_to_have_gpus(monkeypatch)
    monkeypatch.setattr(suites, "build_array", build_small)
    monkeypatch.setattr(suites, "read_bandwidth", lambda buffer: 1.0)
    monkeypatch.setattr(machine, "estimate_seconds", lambda call: (call.start(), 1.0)[1])
    monkeypatch.setattr(suites, "call_with_scratch", lambda start: (start(), 0))
    monkeypatch.setattr(machine, "warm_seconds", lambda call, *_: (call.start(), 1.0)[1])


@pytest.mark.parametrize(
    ("suite", "count"),
    [
        ("sum", 40),
        ("everyday", 12),
        ("family", 15),
        ("multi", 7),
        ("reproducible", 6),
        ("table", None),
        ("expression", 9),
        ("quantiles", 18),
    ],
)
def test_every_listed_case_runs_and_passes_its_check(numpy_as_gpu, capsys, suite, count):
    status = run_command("--suite", suite, "--peers", "none", "--json")
    result = suites_of(capsys)[suite]
    assert (status, result["failures"]) == (0, [])
    assert len(result["cases"]) == (count or 3 * (len(DRAWN_STATISTICS) - 1))
    assert list(result["summary"]["time_ratios"]) == ["default sum"] * (suite == "reproducible")


def test_the_cases_beyond_sums_are_512_mib():
    for case in [*SUITES["family"].cases, *SUITES["multi"].cases, *SUITES["reproducible"].cases]:
        assert 2**29 <= case.array.nbytes < 1.01 * 2**29


def test_match_chooses_cases_and_the_floor_counts_the_result(numpy_as_gpu, capsys):
    options = ["--suite", "sum", "--suite", "multi", "--peers", "none", "--json"]
    assert run_command(*options, "--match", "uint8, axis 0") == 0
    results = suites_of(capsys)
    [case] = results.pop("sum")["cases"]
    assert (case["floor_seconds"], results) == (2**29 + 5 * 5 * 8, {})
    assert run_command(*options, "--match", "nothing") == 1
    assert "Change --match" in capsys.readouterr().err


def test_an_array_that_cannot_be_built_fails_only_its_own_cases(numpy_as_gpu, monkeypatch, capsys):
    monkeypatch.setattr(suites, "read_bandwidth", lambda buffer: 1 / (buffer.itemsize - 1))
    assert run_command("--suite", "sum", "--peers", "none", "--match", "int", "--json") == 1
    result = suites_of(capsys)["sum"]
    assert [case["failure"] is None for case in result["cases"]] == [False] * 3 + [True] * 3


NUMPY_NAMES = "nansum prod mean average var nanstd min max ptp argmin argmax any all count_nonzero"
NUMPY_ORACLES = {name: getattr(np, name) for name in NUMPY_NAMES.split()} | {
    "rms": lambda values, axis: np.sqrt(np.mean(values**2, axis)),
    "skew": lambda values, axis: stats.skew(values, axis),
    "kurtosis": lambda values, axis: stats.kurtosis(values, axis),
    "count": lambda values, axis: np.sum(~np.isnan(values), axis),
}


@pytest.mark.parametrize("name", NUMPY_ORACLES)
@pytest.mark.parametrize("axis", [None, 0, 2])
def test_each_statistic_is_checked_as_numpy_has_it(name, axis):
    array, _ = build_array(ArraySpec((3, 6, 5), "float32"), np)
    array[2, 3], array[0, :, 0] = 0, array.max()
    axes = None if axis is None else (axis,)
    right = np.array(NUMPY_ORACLES[name](array.astype(np.float64), axis))
    right = right.astype(np.float32) if right.dtype.kind == "f" else right
    check_statistic(name, right, array, axes)
    wrong, last = right.copy(), right.flat[-1]
    wrong.flat[-1] = {"b": not last, "i": last + 1, "f": last * 1.00001 + 1e-15}[right.dtype.kind]
    with pytest.raises(WrongValueError, match="1 of"):
        check_statistic(name, wrong, array, axes)


def test_the_mapping_unpacks_an_upper_triangle_by_rows():
    matrix = MAPPING.reshape(8, 8)
    assert np.array_equal(matrix, matrix.T)
    assert [place for row in range(8) for place in matrix[row, row:]] == list(range(36))


@pytest.mark.parametrize(
    ("name", "shape", "right", "wrong"),
    [
        ("sum_many", (3, 4, 5), lambda sums: tuple(sums), lambda sums: tuple(sums[::-1])),
        (
            "sum_fields",
            (4, 5, 7),
            lambda sums: dict(zip(["vx", "vy", "vz"], sums.T[3:6], strict=True)),
            lambda sums: dict(zip(["vx", "vy", "vz"], sums.T[[3, 4, 6]], strict=True)),
        ),
        (
            "sum_packed",
            (4, 5, 36),
            lambda sums: sums[:, MAPPING],
            lambda sums: sums[:, np.sort(MAPPING)],
        ),
    ],
)
def test_sums_in_the_wrong_places_are_noticed(name, shape, right, wrong):
    array, _ = build_array(ArraySpec(shape, "float32"), np)
    sums, axes = accurate_sum(array, 1), (0,) if name == "sum_many" else (1,)
    operation_named(name).check(right(sums), array, axes)
    with pytest.raises(WrongValueError):
        operation_named(name).check(wrong(sums), array, axes)


def test_the_peers_compute_each_expression_and_a_wrong_one_is_noticed(peer):
    for name, fused in FUSED.items():
        array, _ = build_array(ArraySpec((fused.arrays, 3, 4, 5), "float64"), np)
        result = np.asarray(peer(array, fused.axes, name)[""].start())
        operation_named(name).check(result, array, fused.axes)
        with pytest.raises(WrongValueError):
            operation_named(name).check(result * 1.001, array, fused.axes)


@pytest.mark.parametrize("peer", ["cupy", "jax"], indirect=True)
@pytest.mark.parametrize("name", [*DRAWN_STATISTICS, "median"])
def test_the_peers_that_follow_numpy_compute_each_statistic(peer, name):
    for axes in (None, (1,), (0, 2)):
        case = with_data_for(name, ArraySpec((3, 4, 5), "float32", order=(2, 0, 1)), axes)
        array, _ = build_array(case.array, np)
        result = peer(array.view(WithPointer), axes, name)[""].start()
        ours = arrays_in(operation_named(name).bind(array, axes)())
        for theirs, right in zip(result if name == "stats" else [result], ours, strict=True):
            assert theirs.shape == right.shape
            np.testing.assert_allclose(np.asarray(theirs), right, rtol=1e-3)


@pytest.mark.parametrize(
    ("suite", "shares", "verdicts"),
    [
        ("family", [0.87, 0.87], [False, True]),
        ("family", [1.1, 0.74], [True, False]),
        ("reproducible", [0.79, 0.7], [False, True, True]),
        ("reproducible", [0.8, 0.61], [True, False, True]),
        ("reproducible", [0.9, 0.59], [True, True, False]),
        ("multi", [0.76, 0.74], [True, False]),
    ],
)
def test_each_target_of_the_other_suites_can_be_missed_alone(reported, suite, shares, verdicts):
    bars = [SUITES[suite].cases[index].bar for index in (0, -1)]
    measurements = [
        measured(1, {"mgreduce": 1 / share}, bar=bar)
        for share, bar in zip(shares, bars, strict=True)
    ]
    assert verdicts_of(reported(suite, measurements)) == [*verdicts, True]


@pytest.mark.parametrize("case", SUITES["along"].cases, ids=str)
def test_the_check_along_an_axis_notices_one_wrong_value(case):
    operation = operation_named(case.operation)
    shape = [*case.array.shape[:-3], 3, 4, 5]
    for axis in case.axes or ():
        shape[axis] += operation.window
    array = build_array(replace(case.array, shape=tuple(shape)), np)[0]
    result = operation.bind(array, case.axes)()
    operation.check(result, array, case.axes)
    with pytest.raises(WrongValueError, match="1 of"):
        operation.check(spoilt(result), array, case.axes)


@pytest.mark.parametrize("name", [name for name, row in ANALYSES.items() if name[:7] != "running"])
def test_the_check_of_an_analysis_notices_one_wrong_value(name):
    shape = (2, 20, 4, 6) if name in ("vdot", "histogram2d") else (20, 4, 6)
    spec = ArraySpec(shape, ANALYSES[name].dtype, has_nan=name == "nanlinregress")
    operation, array = ANALYSES[name], build_array(spec, np)[0]
    result = operation.bind(array, None)()
    operation.check(result, array, None)
    wrong = result | {"stderr": spoilt(result["stderr"])} if spec.has_nan else spoilt(result)
    with pytest.raises(WrongValueError, match="1 of"):
        operation.check(wrong, array, None)


def test_an_update_is_timed_with_its_state_and_checked(monkeypatch):
    operation, array = ANALYSES["running mean and var"], np.float32([[1, 2, 3], [5, 8, 13]])
    assert operation.bind(array, ())().shape[:2] == array.shape
    operation.check(None, array, ())
    monkeypatch.setattr("mgreduce.Running.result", lambda _: {"mean": array})
    with pytest.raises(WrongValueError):
        operation.check(None, array, ())


@pytest.mark.parametrize("name", ["cumsum", "rolling mean (5)", "rolling max (5)"])
def test_each_idiom_along_an_axis_gives_the_whole_windows(peer, name):
    array = build_array(ArraySpec((3, 20, 4), "float32"), np)[0]
    window = operation_named(name).window
    ours = operation_named(name).bind(array, (1,))()[:, max(window - 1, 0) :]
    for call in peer(array, (1,), name).values():
        np.testing.assert_allclose(np.asarray(call.start()), ours, atol=1e-8)


GROUPED_SHAPE = (366, 4, 34)  # Has every month, and several cubes.


def grouped_array(name):
    return build_array(ArraySpec(GROUPED_SHAPE, GROUPED[name].dtype), np)[0]


@pytest.mark.parametrize("name", GROUPED)
def test_each_grouped_case_passes_its_check_and_one_wrong_value_is_noticed(name):
    array, operation = grouped_array(name), operation_named(name)
    result = operation.bind(array, None)()
    operation.check(result, array, None)
    assert tuple(result) == GROUPED[name].names
    for statistic, right in result.items():
        wrong = right.copy()
        wrong.flat[np.nanargmax(right)] += 1 if right.dtype.kind in "iu" else np.nanmax(right) / 1e5
        with pytest.raises(WrongValueError, match="1 of"):
            operation.check(result | {statistic: wrong}, array, None)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", [name for name, row in GROUPED.items() if row.with_peers])
def test_each_idiom_of_the_peers_computes_its_grouped_case(name, peer):
    row, array = GROUPED[name], grouped_array(name)
    expected = operations.exact_groups(row.names, *row.inputs(array))
    for call in peer(array, row.axes, name).values():
        result = call.start()
        results = result if len(expected) > 1 else [result]
        for theirs, wide in zip(results, expected.values(), strict=True):
            np.testing.assert_allclose(np.ravel(theirs), wide.ravel(), atol=1e-4 * abs(wide).max())


def test_the_groups_suite_counts_labels_and_keeps_each_peers_fastest_idiom(
    numpy_as_gpu, monkeypatch, capsys
):
    def peer(*_):
        broken = Call(lambda: 1 / 0, id)
        return {"slow": Call(lambda: 3.0, id), "broken": broken, "fast": Call(lambda: 2.0, id)}

    small = [replace(c, array=replace(c.array, shape=(36, 2, 36))) for c in SUITES["groups"].cases]
    monkeypatch.setitem(SUITES, "groups", SUITES["groups"]._replace(cases=small))
    monkeypatch.setattr(suites, "PEERS", {"cupy": lambda: peer})
    monkeypatch.setattr(machine, "estimate_seconds", lambda call: call.start())
    assert run_command("--suite", "groups", "--json") == 0
    suite = suites_of(capsys)["groups"]
    cases = {case["case"]["operation"]: case for case in suite["cases"]}
    assert list(cases) == list(GROUPED)
    assert cases["sum (1,000 at random)"]["floor_seconds"] == 36 * 2 * 36 * 8 + 4000
    for case in cases.values():
        assert (case["idioms"], list(case["skipped"])) == ({"cupy": "fast"}, ["cupy's broken"])


@pytest.mark.parametrize(
    ("ours", "peer", "verdicts"), [(1.9, 1.91, [True, True]), (2.1, 2.09, [False, False])]
)
def test_a_grouped_case_must_reach_its_bar_and_lead(reported, ours, peer, verdicts):
    seconds = {"mgreduce": ours, "cupy": 9.0, "jax": peer}
    names = "sum (1,000 at random)", "sum (4 at random)"
    bars = [case.bar for case in SUITES["groups"].cases if case.operation in names]
    measurements = [measured(1, seconds, bar=bar) for bar in bars]
    assert verdicts_of(reported("groups", measurements)) == [*verdicts, True]


def test_a_very_slow_call_is_not_made_again_after_its_estimate():
    assert warm_seconds(Call(pytest.fail, id), estimate=0.5) == 0.5


def test_only_an_engine_of_flox_that_is_right_is_chosen(monkeypatch):
    values, keywords = np.float32([1, 2, 4]), {"by": np.array([0, 1, 0]), "size": 2}
    results = {"numpy": np.array([5, np.nan]), "flox": np.array([5, 2]), "numba": np.array([2, 5])}
    monkeypatch.setattr(operations, "by_flox", lambda *arguments: results[arguments[-1]])
    engine, errors = operations.try_flox("sum", values, keywords)
    assert (engine, list(errors)) == ("flox", ["numpy", "numba", "numbagg"])


def test_the_cpu_suite_checks_groups_and_needs_no_flox(tiny_volume, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flox", None)
    monkeypatch.setattr(mgreduce, "histogram", lambda *_, **__: (np.zeros(256, int), None))
    assert run_command("--suite", "cpu", "--json") == 1
    suite = suites_of(capsys)["cpu"]
    assert [failure[:9] for failure in suite["failures"]] == ["histogram"] * 2
    assert [case["remark"] for case in suite["summary"]["groups"]] == ["numpy"] * 5
    assert "flox" in suite["summary"]["groups"][0]["skipped"]


def small_array(case):
    return build_array(replace(case.array, shape=(9, 6, 40)), np)[0]


@pytest.mark.parametrize("case", SUITES["quantiles"].cases, ids=str)
def test_each_quantile_case_is_about_512_mib_and_one_wrong_value_is_noticed(case):
    assert 2**29 <= case.array.nbytes < 1.1 * 2**29
    array, operation = small_array(case), operation_named(case.operation)
    result = np.array(operation.bind(array, case.axes)())
    operation.check(result, array, case.axes)
    with pytest.raises(WrongValueError, match="got"):
        operation.check(result[np.newaxis], array, case.axes)
    result.flat[-1] = result.flat[-1] * (1 + 1e-6) + 1e-12
    with pytest.raises(WrongValueError, match="1 of"):
        operation.check(result, array, case.axes)


def test_the_data_of_quantiles_is_as_described():
    def values(kind, dtype="float32"):
        return build_array(ArraySpec((10**5,), dtype, values=kind), np)[0]

    assert stats.normaltest(values("normal")).pvalue > 0.01
    assert stats.normaltest(values("normal", "uint16").astype(float)).pvalue > 0.01
    assert np.array_equal(values("sorted"), np.sort(values("normal")))
    assert [np.unique(values(kind)).size for kind in ("constant", "tied")] == [1, 8]


def test_the_peers_sit_out_the_relative_rows_and_their_errors_stop_nothing(
    numpy_as_gpu, monkeypatch, capsys
):
    monkeypatch.setattr(suites, "PEERS", {"cupy": lambda: lambda *_: 1 / 0})
    assert run_command("--suite", "quantiles", "--json") == 0
    suite = suites_of(capsys)["quantiles"]
    assert [len(case["skipped"]) for case in suite["cases"]] == [1] * 3 + [0] * 8 + [1] * 7
    assert len(suite["targets"]) == 5 + 8 + 1


@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_each_quantile_target_is_judged_at_its_bar(reported, factor):
    whole, first, last = (factor / bar for bar in (0.45, 0.45, 0.55))
    relative = [factor * most * base for most in (2, 3, 3, 3) for base in (whole, last)]
    measurements = [
        Measurement(case, 2**29, {"mgreduce": seconds})
        for case, seconds in zip(
            SUITES["quantiles"].cases, [whole, first, last, *relative], strict=False
        )
    ]
    assert verdicts_of(reported("quantiles", measurements)) == [factor < 1] * 11 + [True]
    assert verdicts_of(reported("quantiles", measurements[3:])) == [True]


def test_the_cpu_suite_checks_medians_and_needs_no_numbagg(tiny_volume, monkeypatch, capsys):
    monkeypatch.setattr(mgreduce, "nanmedian", lambda a, axes: np.median(a, axes and 0))
    assert run_command("--suite", "cpu", "--json") == 1
    suite = suites_of(capsys)["cpu"]
    assert [failure[:17] for failure in suite["failures"]] == ["nanmedian, axis 2"]
    for case in suite["summary"]["quantiles"]:
        assert (list(case["seconds"]), list(case["skipped"])) == (
            ["mgreduce", "numpy"],
            ["numbagg"],
        )
