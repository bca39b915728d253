"""Runs the chosen suites on one cluster and gathers their results into one report."""

from dataclasses import asdict

from mgreduce._bench.clusters import connect, describe_cluster, device_of
from mgreduce._bench.dask import suites
from mgreduce._bench.dask.groups import run_groups_suite
from mgreduce._bench.dask.pipelines import run_pipelines_suite
from mgreduce._bench.machine import library_versions
from mgreduce._bench.report import Report
from mgreduce._bench.settings import DaskSettings

_SUITES = {
    "resident": suites.run_resident_suite,
    "growth": suites.run_growth_suite,
    "file": suites.run_file_suite,
    "stats": suites.run_stats_suite,
    "pipelines": run_pipelines_suite,
    "groups": run_groups_suite,
    "quantiles": suites.run_quantiles_suite,
}


def run_dask(settings: DaskSettings) -> Report:
    device = device_of(settings.workers)
    with connect(settings) as client:
        recorded = asdict(settings) | describe_cluster(client)
        results = {name: _SUITES[name](client, settings) for name in settings.suites}
    return Report("dask", device, library_versions(), recorded, results)
