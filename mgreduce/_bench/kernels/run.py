"""Runs the chosen suites and gathers their results into one report."""

from collections.abc import Callable
from dataclasses import asdict

from mgreduce._bench.kernels.cpu import run_cpu_suite
from mgreduce._bench.kernels.libraries import load_peers
from mgreduce._bench.kernels.overhead import run_overhead_suite
from mgreduce._bench.kernels.settings import Settings
from mgreduce._bench.kernels.throughput import run_random_suite, run_sum_suite
from mgreduce._bench.machine import cpu_name, gpu_name, library_versions, require_cupy
from mgreduce._bench.report import Report, SuiteResult
from mgreduce._bench.table import print_list


def run_kernels(settings: Settings) -> Report:
    chosen = dict.fromkeys(settings.suites)
    devices = []
    if chosen.keys() - {"cpu"}:
        require_cupy(alternative="run only --suite cpu")
        devices.append(gpu_name())
    if "cpu" in chosen:
        devices.append(cpu_name())

    times_peers = "sum" in chosen or ("random" in chosen and settings.random_peers)
    peers, absent = load_peers(settings.peers if times_peers else ())
    if absent:
        print_list(f"Left out {name}: {reason}" for name, reason in absent.items())

    suites: dict[str, Callable[[], SuiteResult]] = {
        "sum": lambda: run_sum_suite(peers),
        "random": lambda: run_random_suite(
            peers if settings.random_peers else {}, settings.seed, settings.count
        ),
        "overhead": run_overhead_suite,
        "cpu": run_cpu_suite,
    }
    results = {name: suites[name]() for name in chosen}
    recorded = asdict(settings) | {"peers": list(peers), "absent_peers": absent}
    return Report("kernels", " and ".join(devices), library_versions(), recorded, results)
