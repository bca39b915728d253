"""The `scripts` suite: whole scripts under `accelerate`, beside the same scripts without it."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from importlib import import_module, util
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace
from typing import Any, NamedTuple
from warnings import catch_warnings

import dask
import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench import clusters, machine, scripts
from mgreduce._bench.comparison import Bench, Computation, time_in_turn
from mgreduce._bench.formats import temporary_path
from mgreduce._bench.oracle import PEER_TOLERANCE, check_parts
from mgreduce._bench.report import OURS, Settings, Sheet, noting, print_list, ratio
from mgreduce._bench.scripts import SCRIPTS

DASK, THREADS = "Dask", "Dask on threads"


class Scenario(NamedTuple):
    """Where the scripts run, and on how much data. The lengths are those before `--shrink`."""

    bars: dict[str, float]  # For each peer, how many times its speed the geometric mean should be.
    side: int  # Of the flow's cubes.
    grid: tuple[int, int]  # The weather's latitudes and longitudes.
    workers: int = 0
    suffix: str = ""  # Of the files that a fresh process reads. Without one, the data is resident.


GPU_SETTINGS = {"One GPU worker": Scenario({DASK: 30, THREADS: 20}, 512, (180, 360), workers=1)}
CPU_SETTINGS = {
    "Two CPU workers": Scenario({DASK: 10}, 512, (80, 120), workers=2),
    "Threads": Scenario({DASK: 2.5}, 1152, (240, 480)),
    "NetCDF, start to exit": Scenario({DASK: 1}, 0, (240, 480), suffix=".nc"),
    "Zarr, start to exit": Scenario({DASK: 1}, 0, (240, 480), suffix=".zarr"),
}
_FROM_FILES = ("weighted mean", "climatology", "anomalies")  # Each process takes seconds.
_WORST_BAR = 0.9
_DAYS, _CHUNK_DAYS, _CHUNKS_A_SIDE, _ORACLE_CHUNKS = 3650, 60, 4, 16
_TOLERANCE = 1e-5  # A script rounds to float32 at each of up to some dozens of steps.
_SECONDS_TO_REPEAT, _SECONDS_TO_RESTART = 1.0, 6.0
# While a client is open, Dask would rechunk from worker to worker, even on threads.
_on_threads = partial(dask.config.set, {"scheduler": "threads", "array.rechunk.method": "tasks"})


def run(settings: Settings, sheet: Sheet) -> None:
    for title, scenario in (GPU_SETTINGS if settings.on_gpu else CPU_SETTINGS).items():
        offered = _FROM_FILES if scenario.suffix else SCRIPTS
        names = [name for name in offered if settings.matches(f"{title}: {name}")]
        if not util.find_spec("xarray"):
            print_list(f"Left out {n}: it needs xarray" for n in names if SCRIPTS[n].data != "flow")
            names = [name for name in names if SCRIPTS[name].data == "flow"]
        with noting(sheet.failures, title), ExitStack() as stack:
            for category in UserWarning, da.PerformanceWarning:  # Of large graphs and many chunks.
                stack.enter_context(catch_warnings(action="ignore", category=category))
            if names:
                _run_scenario(Bench(sheet, None, settings), stack, title, scenario, names)
    sheet.title = "Unchanged scripts"


def _run_scenario(
    bench: Bench, stack: ExitStack, title: str, scenario: Scenario, names: list[str]
) -> None:
    sheet, rows = bench.sheet, []
    if not scenario.suffix:
        stack.enter_context(machine.compiling_at_once())
    if scenario.workers:
        bench.client = stack.enter_context(clusters.connect(bench.settings, scenario.workers))
    keys = ["seconds", "first_seconds", "speed_ups", "notes"]
    sheet.begin(title, keys, ["speed_ups"], [OURS, *scenario.bars])
    for kind in dict.fromkeys(SCRIPTS[name].data for name in names):
        lazy = (_flow if kind == "flow" else _weather)(scenario, bench.settings.shrink)
        host = _with_each_array(lazy, lambda array: array.persist(scheduler="threads"))
        held = _with_each_array(lazy, partial(bench.hold, stack)) if scenario.workers else host
        if scenario.suffix and not (held := _store(stack, host, scenario.suffix)):
            return
        for name in (name for name in names if SCRIPTS[name].data == kind):
            rows.append(_measure(bench, f"{title}: {name}", name, scenario, host, held))
    for peer, bar in scenario.bars.items():
        # A script that fails without us has no speed-up, and one that fails with us is a miss.
        speeds = {row["script"]: row["speed_ups"][peer] for row in rows if peer in row["timings"]}
        unit = f"times the speed of {peer}"
        if counted := list(speeds.values()):
            mean = geometric_mean(counted) if all(counted) else None
            sheet.judge(f"{title}, geometric mean of {len(counted)}", mean, bar, unit)
            worst = min(speeds, key=lambda name: speeds[name] or 0)
            sheet.judge(f"{title}, worst script ({worst})", speeds[worst], _WORST_BAR, unit)


def _measure(bench: Bench, title: str, name: str, scenario: Scenario, host: Any, held: Any) -> Any:
    """Times a script on the data that is `held` by workers or files, and returns its row."""
    script, errors, reports = SCRIPTS[name], dict[str, str](), []
    with _on_threads():
        exact = _parts(script.run(_with_each_array(host, _widened)))

    def accelerated() -> Any:
        reports.append(report := mgreduce.accelerate())
        return report

    def timed(run: Any, data: Any, within: Any, tolerance: float = PEER_TOLERANCE) -> Computation:
        whole = Computation(partial(run, data), bench.settings.repeats, exact, tolerance)
        return whole._replace(compute=lambda done: [_parts(done)], check=check_parts, within=within)

    plain = partial(_in_a_process, [], name) if scenario.suffix else script.run
    ours = partial(_in_a_process, ["-m", "mgreduce", "run"], name) if scenario.suffix else plain
    ways = {DASK: timed(plain, held, nullcontext), OURS: timed(ours, held, accelerated, _TOLERANCE)}
    # The oracle has warmed up the threads. Our first process finds an empty cache, and fills it.
    first = time_in_turn(bench.client, {way: ways[way]._replace(repeats=1) for way in ways}, errors)
    if THREADS in scenario.bars:
        ways[THREADS] = timed(plain, host, _on_threads)
    enough = _SECONDS_TO_RESTART if scenario.suffix else _SECONDS_TO_REPEAT
    timings = time_in_turn(bench.client, ways, errors, enough)

    seconds = {way: timing.seconds for way, timing in timings.items()}
    left = [": ".join(pair) for pair in reports[-1].left] if reports else []
    row: dict[str, Any] = {"name": title, "script": name, "errors": errors, "left": left}
    row["timings"] = {way: asdict(timing) for way, timing in timings.items()}
    row["first_seconds"] = first[OURS].seconds if OURS in first else None
    row["speed_ups"] = {peer: ratio(seconds.get(peer), seconds.get(OURS)) for peer in scenario.bars}
    notes = [f"{way} FAILED {error:.200}" for way, error in errors.items()]
    notes += [f"left to Dask: {operation}" for operation in left]
    bench.sheet.add(row, seconds=seconds, notes="; ".join(notes))
    if OURS in errors:
        bench.sheet.failures[title] = errors[OURS]
    return row


def _parts(result: Any) -> list[Any]:
    """The plain arrays in a script's result."""
    parts = [*result.values()] if hasattr(result, "data_vars") else result
    parts = parts if isinstance(parts, tuple | list) else [parts]
    return [part.data if hasattr(part, "dims") else part for part in parts]


def _flow(scenario: Scenario, shrink: int) -> Any:
    """Correlated noise on a slope, so that a lost chunk shows in any statistic.

    Like the weather's, its values lie on a coarse scale, so that rounding crosses no threshold.
    """
    side = _CHUNKS_A_SIDE * max(1, scenario.side // shrink // _CHUNKS_A_SIDE)
    a, b, c = _noise(3, (side,) * 3, side // _CHUNKS_A_SIDE)
    z, y, x = np.ix_(*[np.linspace(0, 256, side, dtype=np.float32).round()] * 3)
    return SimpleNamespace(u=(a + z) / 512, v=(b + y) / 512, w=(a + b + c + x + z) / 1024)


def _weather(scenario: Scenario, shrink: int) -> Any:
    rows, columns = (max(2, length // shrink) for length in scenario.grid)
    days = np.datetime64("2001-01-01", "ns") + np.arange(_DAYS) * np.timedelta64(1, "D")
    latitudes = np.linspace(-80, 80, rows)
    axes = {"time": days, "lat": latitudes, "lon": np.linspace(0, 350, columns)}
    seasons = np.outer(np.sin(np.arange(_DAYS) * 2 * np.pi / 365), 4 * latitudes)
    cycle = seasons.round().astype(np.float32)[..., None]
    a, b = _noise(2, (_DAYS, rows, columns), (_CHUNK_DAYS, -1, -1))
    fields = {"temp": (a + cycle) / 32, "rain": (b + cycle + 320) / 128}
    return import_module("xarray").Dataset({n: ([*axes], f) for n, f in fields.items()}, axes)


def _noise(count: int, shape: tuple[int, ...], chunks: Any) -> list[da.Array]:
    draws = (da.random.default_rng(seed).integers for seed in range(count))
    return [draw(0, 1024, shape, np.uint16, chunks=chunks).astype(np.float32) for draw in draws]


def _with_each_array(data: Any, change: Callable[[da.Array], da.Array]) -> Any:
    if isinstance(data, SimpleNamespace):
        return SimpleNamespace(**{name: change(array) for name, array in vars(data).items()})
    return data.copy(data={name: change(field.data) for name, field in data.items()})


def _widened(array: da.Array) -> da.Array:
    """The oracle's input. With the first axis whole, Dask is quick at the weather's scripts."""
    return array.rechunk((-1, max(1, array.shape[1] // _ORACLE_CHUNKS), -1)).astype(np.float64)


def _store(stack: ExitStack, weather: Any, suffix: str) -> Path | None:
    """Writes one Zarr store, or a NetCDF file for each year. Returns None if no library can."""
    libraries = ["zarr"] if suffix == ".zarr" else ["netCDF4", "h5netcdf", "scipy"]
    if not any(map(util.find_spec, libraries)):
        print_list([f"Left out: writing these files needs {' or '.join(libraries)}"])
        return None
    path = stack.enter_context(temporary_path("zarr", weather.nbytes)).with_suffix(suffix)
    if suffix == ".zarr":
        weather.to_zarr(path)
        return path
    for year, part in weather.compute().groupby("time.year"):
        part.to_netcdf(path.with_stem(str(year)))
    return path.with_stem("*")


def _in_a_process(launcher: list[str], name: str, files: Path) -> Any:
    """Each script has a compile cache of its own beside the files, which starts empty."""
    output = files.with_name("result.pickle")
    output.unlink(missing_ok=True)
    cache = str(files.with_name(f"cache of {name}"))
    # pip has written Dask's bytecode, and a checkout of ours gets its own only when it runs.
    variables = {"MGREDUCE_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    machine.run_python(*launcher, scripts.__file__, name, files, output, **variables)
    return pickle.loads(output.read_bytes())
