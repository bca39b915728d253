"""`mgreduce bench files`: statistics of stored volumes, and the memory that they take."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import psutil
from dask.utils import format_bytes

import mgreduce
from mgreduce._bench import comparison
from mgreduce._bench.comparison import Bars, Bench, Comparison, Computation, reduce_by
from mgreduce._bench.formats import (
    COMPRESSIONS,
    FORMATS,
    Blocks,
    Counts,
    Field,
    stored,
    temporary_path,
)
from mgreduce._bench.machine import BenchmarkError, array_module, empty_gpu_pool, run_python
from mgreduce._bench.oracle import FOUR_STATISTICS, check_close
from mgreduce._bench.report import Settings, Sheet, noting, print_list, ratio
from mgreduce._bench.volumes import DTYPE, Volume, cube_side

_FOUR = ", ".join(FOUR_STATISTICS)
_GROWTH = 10  # The memory suite's large file is this many times its small one.
# The small file needs more chunks than a cluster reads at once, or its peak is just its size.
_CHUNKS_OF_SMALL_FILE = 48
_AS_FAST = Bars(direct=1, cpu=1)
_SAMPLE_SECONDS, _PEAKS = 0.005, ("host_bytes", "gpu_bytes")
_ALONE, _SPEEDS = "decoding alone", ("seconds", "bandwidths")
# Bars, as shares of the speed of decoding alone. For HDF5 that uses zlib, as h5py does, and our
# libdeflate is about twice as fast.
_SHARES_OF_ALONE = {"zarr": 0.6, "hdf5": 1.1}
_FOR_DECODERS: dict[str, tuple[Callable[[int], Blocks], str]] = {
    "zarr": (Counts, "Zstandard, uint16"),
    "hdf5": (Field, "shuffle and gzip, float32"),
}
_SNAPSHOT_COUNT, _SNAPSHOT_SIDE, _SNAPSHOT_MEAN = 24, 128, 300
_SNAPSHOTS = {"npy": "npy, a file for each", "zarr": "zarr, Zstandard, a chunk for each"}


def run(settings: Settings, sheets: dict[str, Sheet]) -> str:
    for name in settings.formats:
        if not util.find_spec(library := FORMATS[name][0]):
            raise BenchmarkError(
                f"the format {name} needs {library}. Install mgreduce's files extra, "
                "or choose others with --format."
            )
    return comparison.run_suites(settings, sheets, SUITES)


def compare_on_file(
    bench: Bench, name: str, volume: Volume, statistic: str, bars: Bars
) -> float | None:
    """Writes a file of the named format, which leaves it cached, and times opening and reducing.

    Returns our seconds, unless that failed.
    """
    title = f"{name}, {volume}, {format_bytes(volume.nbytes)}"
    case = Comparison(title, volume.shape, volume.nbytes)

    def build(library: Any) -> Any:
        if library is mgreduce:
            return reduce_by(mgreduce, statistic, mgreduce.open_volume(file.path))
        array, xp = file.to_dask(opened.chunks), array_module(bench.settings.on_gpu)
        if bench.settings.on_gpu:
            array = array.map_blocks(xp.asarray, meta=xp.empty((0, 0, 0), DTYPE))
        return reduce_by(da, statistic, array)

    with bench.reporting(case, bars), stored(name, volume) as file:
        opened = mgreduce.open_volume(file.path)
        case.chunks = opened.npartitions
        bench.compare(case, build, volume.exact(statistic), peer_repeats=3, both_routes=False)
    return case.seconds()


def _volume_of(nbytes: int) -> Volume:
    side = cube_side(nbytes)
    return Volume((side + -side % _GROWTH, side, side))


def _speed_suite(bench: Bench) -> None:
    bench.begin(f"{_FOUR} of cached files")
    seconds = {}
    for name in bench.settings.formats:
        bars = _AS_FAST._replace(gb_a_second=20 if name == "npy" else None)
        seconds[name] = compare_on_file(bench, name, _volume_of(bench.settings.size), "stats", bars)
    if {"npy", "hdf5"} <= seconds.keys():
        share = ratio(seconds["npy"], seconds["hdf5"])
        bench.sheet.judge("hdf5", share, 0.5, "% of the speed of npy")


def _snapshots_suite(bench: Bench) -> None:
    side = min(_SNAPSHOT_SIDE, cube_side(bench.settings.size // _SNAPSHOT_COUNT))
    bench.begin(f"The mean of {_SNAPSHOT_COUNT} snapshots of {side}³, on threads")
    shape = (_SNAPSHOT_COUNT, side, side, side)

    def build(library: Any) -> Any:
        return library.mean(mgreduce.open_volume(path), 0)

    for name in filter(_SNAPSHOTS.__contains__, bench.settings.formats):
        values = np.random.default_rng(0).poisson(_SNAPSHOT_MEAN, shape).astype(DTYPE)
        case = Comparison(_SNAPSHOTS[name], shape, values.nbytes, axes=(0,))
        with bench.reporting(case, _AS_FAST), temporary_path(name, case.nbytes) as path:
            if name == "zarr":  # Its default is Zstandard.
                import_module(name).create_array(path, data=values, chunks=(1, *shape[1:]))
            else:
                for index, snapshot in enumerate(values):
                    np.save(path.with_stem(str(index)), snapshot)
                path = path.with_stem("*")
            with dask.config.set(scheduler="threads"):
                case.chunks = mgreduce.open_volume(path).npartitions
                bench.compare(case, build, values.mean(0, np.float64), bench.settings.repeats)


def _memory_suite(bench: Bench) -> None:
    sheet, large = bench.sheet, _volume_of(bench.settings.size)
    small = Volume((large.shape[0] // _GROWTH, *large.shape[1:]))
    chunks = (max(1, small.shape[0] // _CHUNKS_OF_SMALL_FILE), -1, -1)
    kept_shares = sheet.summary["kept_shares"] = {}
    sheet.begin("The workers' peak memory", _PEAKS, plotted=_PEAKS)

    def peak_bytes(case: str, statistic: str, file: Any) -> int:
        def reduce() -> None:
            lazy = reduce_by(mgreduce, statistic, mgreduce.open_volume(file.path, chunks=chunks))
            check_close(mgreduce.to_host(*dask.compute(lazy)), exact)

        exact = file.exact(statistic)
        host, gpu = peaks_during(bench, reduce)
        record = {"name": f"{case}, {format_bytes(file.nbytes)}", "format": file.format_name}
        sheet.add(record | {"nbytes": file.nbytes, "host_bytes": host, "gpu_bytes": gpu})
        return host + gpu

    for name in bench.settings.formats:
        with noting(sheet.failures, name), stored(name, large) as full, stored(name, small) as part:
            for case, statistic in (name, "stats"), (f"{name}, median", "median"):
                with noting(sheet.failures, case):
                    less, more = (peak_bytes(case, statistic, file) for file in (part, full))
                    share = kept_shares[case] = (more - less) / (large.nbytes - small.nbytes)
                    sheet.judge(case, share, 0.05, "% of the file's growth in memory", at_most=True)


def peaks_during(bench: Bench, work: Callable[[], object]) -> tuple[int, int]:
    """The most bytes that all workers hold while `work` runs: on the host, and in CuPy's pools."""
    client, on_gpu, host_bytes = bench.client, bench.settings.on_gpu, 0
    # Workers that are threads share a process.
    processes = [psutil.Process(pid) for pid in set(client.run(os.getpid).values())]
    if on_gpu:
        client.run(empty_gpu_pool)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not host_bytes or not wait([running], _SAMPLE_SECONDS).done:
            host_bytes = max(host_bytes, sum(process.memory_info().rss for process in processes))
        running.result()
    if not on_gpu:
        return host_bytes, 0
    # The pool keeps what is freed, so its size is a high-water mark.
    pools = client.run(lambda: array_module().get_default_memory_pool().total_bytes())
    return host_bytes, sum(pools.values())


def _add_calls(
    bench: Bench, name: str, nbytes: int, calls: Mapping[str, Callable[[], object]]
) -> dict[str, float]:
    """Times calls that do and check all their work, adds them as a row, and returns the seconds."""
    whole = partial(Computation, repeats=bench.settings.repeats, compute=lambda done: [done])
    seconds = comparison.seconds_in_turn(bench.client, {key: whole(calls[key]) for key in calls})
    bandwidths = {key: nbytes / seconds[key] for key in calls}
    bench.sheet.add({"name": name, "nbytes": nbytes, "seconds": seconds}, bandwidths=bandwidths)
    return seconds


def _reduce(blocks: Blocks, path: Path, scheduler: Any, decode: Any = "cpu") -> None:
    with dask.config.set(scheduler=scheduler):  # The call itself sizes the tasks for it.
        lazy = mgreduce.stats(mgreduce.open_volume(path, decode=decode), FOUR_STATISTICS)
        blocks.check(FOUR_STATISTICS, *mgreduce.compute(lazy))


def _decoding_suite(bench: Bench) -> None:
    sheet, counts = bench.sheet, Counts(bench.settings.size)
    schedulers = {"the workers": bench.client, "threads": "threads"}
    sheet.begin(f"{_FOUR} of compressed counts", _SPEEDS, ["bandwidths"], [_ALONE, *schedulers])

    for format_name in filter(COMPRESSIONS.__contains__, bench.settings.formats):
        name = f"{format_name}, {COMPRESSIONS[format_name]}, {format_bytes(counts.nbytes)}"
        with noting(sheet.failures, name), temporary_path(format_name, counts.nbytes) as path:
            calls = {_ALONE: counts.write(format_name, path)}
            calls |= {
                where: partial(_reduce, counts, path, schedulers[where]) for where in schedulers
            }
            seconds = _add_calls(bench, name, counts.nbytes, calls)
            for where in schedulers if format_name in _SHARES_OF_ALONE else ():
                share = seconds[_ALONE] / seconds[where]
                bar = _SHARES_OF_ALONE[format_name]
                sheet.judge(f"{name}, on {where}", share, bar, f"% of the speed of {_ALONE}")


def _decoders_suite(bench: Bench) -> None:
    sheet, settings = bench.sheet, bench.settings
    sheet.begin(f"{_FOUR} by each decoder", _SPEEDS, ["bandwidths"], ["cpu", "gpu"])
    has_nvcomp = util.find_spec("nvidia") and util.find_spec("nvidia.libnvcomp")
    decoders = ["cpu", "gpu"] if settings.on_gpu and has_nvcomp else ["cpu"]
    if settings.on_gpu and not has_nvcomp:
        print_list(['Left out decode="gpu": it needs nvCOMP'])
    for format_name in filter(_FOR_DECODERS.__contains__, settings.formats):
        kind, words = _FOR_DECODERS[format_name]
        blocks = kind(settings.size)
        name = f"{format_name}, {words}, {format_bytes(blocks.nbytes)}"
        with noting(sheet.failures, name), temporary_path(format_name, blocks.nbytes) as path:
            blocks.write(format_name, path)
            calls = {key: partial(_reduce, blocks, path, bench.client, key) for key in decoders}
            seconds = _add_calls(bench, name, blocks.nbytes, calls)
            if settings.on_gpu:
                speed_up = ratio(seconds["cpu"], seconds.get("gpu"))
                sheet.judge(f'{name}, decode="gpu"', speed_up, 3, "times the default's speed")


def _command_suite(bench: Bench) -> None:
    sheet, counts = bench.sheet, Counts(bench.settings.size)
    devices = ["cpu", "gpu"] if bench.settings.on_gpu else ["cpu"]
    sheet.begin("`mgreduce reduce` from start to exit", _SPEEDS, ["seconds"], ["auto", *devices])
    if "zarr" not in bench.settings.formats:
        return

    def command(names: Sequence[str], device: str) -> None:
        flags = [f"--stat={','.join(names)}", f"--device={device}", "--json"]
        counts.check(names, json.loads(run_python("-m", "mgreduce", "reduce", path, *flags)))

    with noting(sheet.failures, "the command"), temporary_path("zarr", counts.nbytes) as path:
        counts.write("zarr", path)
        for names in FOUR_STATISTICS, ("median",):
            name = f"{', '.join(names)} of zarr, {format_bytes(counts.nbytes)}"
            calls = {device: partial(command, names, device) for device in ["auto", *devices]}
            seconds = _add_calls(bench, name, counts.nbytes, calls)
            slowdown = seconds["auto"] / min(seconds[device] for device in devices)
            sheet.judge(name, slowdown, 1.2, "times the faster device's time", at_most=True)


# They run in this order. Memory comes first, since workers keep some of what dask.array takes.
SUITES = {
    "memory": _memory_suite,
    "speed": _speed_suite,
    "decoding": _decoding_suite,
    "decoders": _decoders_suite,
    "command": _command_suite,
    "snapshots": _snapshots_suite,
}
