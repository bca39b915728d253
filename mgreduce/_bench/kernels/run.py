"""Runs the chosen suites and gathers their results into one report."""

from collections.abc import Callable, Mapping
from dataclasses import asdict

from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.kernels import cases, targets
from mgreduce._bench.kernels.cpu import run_cpu_suite
from mgreduce._bench.kernels.libraries import DEFAULT_SUM, Peer, load_peers
from mgreduce._bench.kernels.overhead import run_overhead_suite
from mgreduce._bench.kernels.throughput import Suite, run_suite
from mgreduce._bench.machine import cpu_name, gpu_name, library_versions, require_cupy
from mgreduce._bench.report import Report, SuiteResult
from mgreduce._bench.settings import KernelsSettings
from mgreduce._bench.table import print_list


def run_kernels(settings: KernelsSettings) -> Report:
    chosen = settings.suites
    devices = []
    if set(chosen) - {"cpu"}:
        require_cupy(alternative="run only --suite cpu")
        devices.append(gpu_name())
    if "cpu" in chosen:
        devices.append(cpu_name())

    with_peers = {
        "sum",
        "everyday",
        "family",
        "expression",
        "groups",
        "quantiles",
        *(["random"] if settings.random_peers else []),
    }
    peers, absent = load_peers(settings.peers if with_peers.intersection(chosen) else ())
    if absent:
        print_list(f"Left out {name}: {reason}" for name, reason in absent.items())

    results: dict[str, SuiteResult] = {}
    for name in chosen:
        if name == "overhead":
            results[name] = run_overhead_suite()
        elif name == "cpu":
            if result := run_cpu_suite(lambda text: _matches(text, settings)):
                results[name] = result
        else:
            suite = _suite(name, settings, peers if name in with_peers else {})
            if matching := [case for case in suite.cases if _matches(str(case), settings)]:
                results[name] = run_suite(suite._replace(cases=matching))
    if not results:
        raise BenchmarkError(f"no case's name has {' or '.join(settings.match)}. Change --match.")
    recorded = asdict(settings) | {"peers": list(peers), "absent_peers": absent}
    return Report("kernels", " and ".join(devices), library_versions(), recorded, results)


def _matches(name: str, settings: KernelsSettings) -> bool:
    return not settings.match or any(text in name for text in settings.match)


def _suite(name: str, settings: KernelsSettings, peers: Mapping[str, Peer]) -> Suite:
    suites: dict[str, Callable[[], Suite]] = {
        "sum": lambda: Suite("The listed sums", cases.sum_cases(), targets.sum_targets, peers),
        "everyday": lambda: Suite(
            "Everyday shapes", cases.everyday_cases(), targets.everyday_targets, peers
        ),
        "random": lambda: Suite(
            f"Random statistics, dtypes, shapes, axes and views (seed {settings.seed})",
            cases.random_cases(settings.seed, settings.count),
            targets.random_targets,
            peers,
        ),
        "family": lambda: Suite(
            "The family of statistics", cases.family_cases(), targets.family_targets, peers
        ),
        "multi": lambda: Suite(
            "Several sums from one read", cases.multi_cases(), targets.multi_targets, peers
        ),
        "expression": lambda: Suite(
            "Statistics of expressions", cases.expression_cases(), targets.expression_targets, peers
        ),
        "groups": lambda: Suite(
            "Bins, labels and windows", cases.group_cases(), targets.group_targets, peers
        ),
        "quantiles": lambda: Suite(
            "Medians and quantiles", cases.quantile_cases(), targets.quantile_targets, peers
        ),
        "reproducible": lambda: Suite(
            "Reproducible sums",
            cases.reproducible_cases(),
            targets.reproducible_targets,
            DEFAULT_SUM,
        ),
        "table": lambda: Suite("Every statistic", cases.table_cases(), lambda _: [], peers),
    }
    return suites[name]()
