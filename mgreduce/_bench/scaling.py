"""`mgreduce bench scaling`: strong and weak scaling of a sum, beside a cost model."""

import math
import os
from dataclasses import asdict
from functools import partial
from itertools import product

import dask

import mgreduce
from mgreduce._backends.cuda.driver import installed_cards
from mgreduce._bench import clusters, comparison, machine, report, round_trips
from mgreduce._bench.clusters import resident
from mgreduce._bench.comparison import Computation
from mgreduce._bench.cost_model import (
    LINK_BANDWIDTH,
    LINK_SECONDS,
    CostModel,
    SumLoad,
    load_of,
    measure_costs,
    sends_pieces,
)
from mgreduce._bench.oracle import PEER_TOLERANCE, Axes
from mgreduce._bench.report import DASK_ARRAY, OURS, Record, Settings, Sheet, Table, noting
from mgreduce._bench.volumes import Shape, Volume, cube_side

# Up to 8 workers finish their own part of a sum over axis 1, and all share one over axis 0.
_AXES: tuple[Axes, ...] = (None, (1,), (0,))
_GRID = (8, 4, 2)
_PROJECTED_COUNTS = (1, 2, 4, 8, 16, 32, 64)
# For each kind of workers: what they are, and how many of them can read at once.
_WORKERS = {
    "gpu": ("a GPU for each worker", math.inf),
    "shared": ("stand-ins: workers that share one GPU", 1),
    "cpu": ("stand-ins: CPU workers of one thread", os.cpu_count() or 1),
}
# Reading these takes much longer than a round trip: 11 ms on an H100, and 0.2 s on a CPU core.
_GPU_SIZE, _CPU_SIZE = 32 << 30, 512 << 20
# In strong scaling: workers, axes, and the most time that they may take as a multiple of one's.
_BARS: dict[tuple[str, str], list[tuple[int, Axes, float]]] = {
    ("shared", "tcp"): [(8, None, 1.25), (8, (0,), 2.0)],
    ("shared", "ucx"): [(8, None, 1.25), (8, (0,), 2.0)],
    **{("cpu", protocol): [(2, axes, 1 / 1.5) for axes in _AXES] for protocol in ("tcp", "ucx")},
}
_COLUMNS = ("name", "nbytes", "tasks", "bytes_sent", "bandwidth", "speed_up", "efficiency")
# In the projection for GPUs: the least speed-up, as bytes a second over those of one GPU.
_PROJECTED_BARS: dict[tuple[str, Axes, int], float] = {
    ("strong", None, 8): 4.5,
    ("strong", (0,), 8): 1.0,
    ("weak", None, 8): 0.9 * 8,
    ("weak", None, 64): 0.75 * 64,
}


def run(settings: Settings, sheets: dict[str, Sheet]) -> str:
    kind, devices = _WORKERS[settings.workers]
    device = f"{machine.device_name(settings.on_gpu)} ({kind})"
    _settle_sizes(settings)
    keys = [*_COLUMNS, "seconds", "model_seconds", "model_error", "dask_array_seconds"]
    table = Table(f"Scaling on {device}, over {settings.protocol.upper()}", keys)
    models, errors = dict[int, CostModel](), dict[str, str]()
    sums = {suite: sheet for suite, sheet in sheets.items() if suite != "calls"}
    for count in settings.gpus:
        with noting(errors, f"{count} worker(s)"), clusters.connect(settings, count) as client:
            if sums:
                models[count] = measure_costs(client, settings, devices)
            for suite, sheet in sheets.items():
                with noting(sheet.failures, f"{suite}, {count} worker(s)"):
                    if suite in sums:
                        bench = comparison.Bench(sheet, client, settings)
                        _measure(bench, table, suite, count, models)
                    else:
                        round_trips.measure(client, settings, sheet, count)
    for suite, sheet in sheets.items():
        sheet.failures |= {f"{suite}, {name}": error for name, error in errors.items()}
    if "calls" in sheets:
        round_trips.sum_up(settings, sheets["calls"])
    if sums:
        _sum_up(settings, sums, models)
        _project(settings, sums, models)
    return device


def _sum_up(settings: Settings, sheets: dict[str, Sheet], models: dict[int, CostModel]) -> None:
    table = Table("The model's inputs", ["worker_count", *CostModel.__annotations__])
    inputs = [{"worker_count": count, **asdict(model)} for count, model in models.items()]
    for row in inputs:
        table.add(row | {"peer_byte_seconds": f"{row['peer_byte_seconds'] * 1e9:.3g} ns"})
    for suite, sheet in sheets.items():
        sheet.title = f"{suite.capitalize()} scaling"
        sheet.summary = {"models": inputs, "projection": []}
        sheet.cases.sort(key=lambda case: case["axes"] or ())
        sheet.target("Every value right", f"{len(sheet.failures)} failed", not sheet.failures)
        seconds = {case["name"]: case["seconds"] for case in sheet.cases}
        for count, axes, most in _BARS.get((settings.workers, settings.protocol), ()):
            one, many = (_name("strong", axes, workers) for workers in (1, count))
            if slowdown := report.ratio(seconds.get(many), seconds.get(one)):
                sheet.judge(many, slowdown, most, "times as long as one", at_most=True)


def _settle_sizes(settings: Settings) -> None:
    """Sets the bytes of the volume in strong scaling, and of each worker's part in weak scaling."""
    wanted, xp = max(settings.gpus), machine.array_module(settings.on_gpu)
    if settings.workers == "gpu" and wanted > (present := xp.cuda.runtime.getDeviceCount()):
        raise machine.BenchmarkError(
            f"--gpus asks for {wanted} GPUs, and this machine has {present}. Ask for fewer, "
            "or for stand-ins with --workers shared or --workers cpu."
        )
    if settings.size or not settings.on_gpu:
        settings.size = settings.weak_size = settings.size or _CPU_SIZE
    else:
        room = min([card.memory // 2 for card in installed_cards() if card.memory] or [_GPU_SIZE])
        sharing = wanted if settings.workers == "shared" else 1
        settings.size, settings.weak_size = min(_GPU_SIZE, room), min(_GPU_SIZE, room // sharing)


def _geometry(size: int, count: int) -> tuple[Shape, Shape]:
    """The shape of `count` cubes of about `size` bytes each, and the shape of their chunks."""
    side = cube_side(size, max(_GRID))
    return (side * count, side, side), tuple(side // n for n in _GRID)


def _name(suite: str, axes: Axes, count: int) -> str:
    return f"{suite}, {report.describe_axes(axes)}, {count} worker{'s' * (count > 1)}"


def _add_point(points: list[Record], point: Record, load: SumLoad, seconds: float) -> None:
    """Completes a sum's record, and appends it to those of smaller clusters."""
    point |= {"worker_count": load.workers, "nbytes": load.bytes_read, "chunks": load.chunks}
    point |= {"tasks": load.tasks, "bandwidth": load.bytes_read / seconds}
    points.append(point)
    # A ratio of bytes a second means the same in strong and in weak scaling.
    base = next(smallest for smallest in points if smallest["axes"] == point["axes"])
    point["speed_up"] = point["bandwidth"] / base["bandwidth"]
    point["efficiency"] = point["speed_up"] * base["worker_count"] / load.workers


def _measure(
    bench: comparison.Bench, table: Table, suite: str, count: int, models: dict[int, CostModel]
) -> None:
    settings, sheet, ours, by_peer = bench.settings, bench.sheet, {}, {}
    cubes = (settings.weak_size, count) if suite == "weak" else (settings.size, 1)
    shape, chunk_shape = _geometry(*cubes)
    volume, names = Volume(shape, settings.on_gpu), {_name(suite, a, count): a for a in _AXES}
    with resident(bench.client, volume, chunk_shape, mgreduce.distribute) as array:
        for name, axes in names.items():
            exact, summing = volume.exact_sum(axes), partial(array.sum, axes)
            repeats = comparison.affordable_repeats(array.npartitions, axes, settings.repeats)
            ours[name] = Computation(partial(mgreduce.sum, array, axes), settings.repeats, exact)
            by_peer[name] = Computation(summing, repeats, exact, PEER_TOLERANCE, dask.compute)
        timings = comparison.time_in_turn(bench.client, ours, sheet.failures)
        # The peer runs afterwards, since the scheduler may move chunks for its tasks.
        peer_timings = comparison.time_in_turn(bench.client, by_peer, {})
    for name, timed in timings.items():
        axes, peer = names[name], peer_timings[name].seconds if name in peer_timings else None
        load = load_of(shape, chunk_shape, axes, count, sends_pieces(settings))
        load = load._replace(tasks=timed.tasks)
        modelled = models[count].seconds(load, _WORKERS[settings.workers][1])
        point: Record = {"name": name, "axes": axes, **asdict(timed), "dask_array_seconds": peer}
        point |= {"model_seconds": modelled, "model_error": modelled / timed.seconds - 1}
        _add_point(sheet.cases, point, load, timed.seconds)
        table.add(point)
        for library, seconds in (OURS, timed.seconds), (DASK_ARRAY, peer):
            if speed := report.ratio(volume.nbytes, seconds):
                sheet.curves[f"{library}, {report.describe_axes(axes)}"][count] = speed


def _project(settings: Settings, sheets: dict[str, Sheet], models: dict[int, CostModel]) -> None:
    """Reports what the largest cluster's model expects with a device for each worker."""
    title = f"Projection, not measured: a {'GPU' if settings.on_gpu else 'core'} for each worker"
    table = Table(title, [*_COLUMNS, "model_seconds"])
    if max(models, default=1) == 1:
        return report.print_list(["None: it takes several workers to tell what each one costs."])
    model, counts = models[max(models)].over_links(), _PROJECTED_COUNTS
    for (suite, sheet), axes, count in product(sheets.items(), _AXES, counts):
        geometry = _geometry(settings.size, count if suite == "weak" else 1)
        load = load_of(*geometry, axes, count, sends_pieces(settings))
        seconds, name = model.seconds(load, devices=count), _name(suite, axes, count)
        point: Record = {"name": name, "axes": axes, "model_seconds": seconds}
        point["bytes_sent"] = load.bytes_to_client + load.bytes_between_workers
        _add_point(sheet.summary["projection"], point, load, seconds)
        table.add(point)
        sheet.projected[f"{OURS}, {report.describe_axes(axes)}"][count] = point["bandwidth"]
        bar = _PROJECTED_BARS.get((suite, axes, count)) if settings.on_gpu else None
        sheet.judge(f"Projected: {name}", point["speed_up"], bar, "times the speed of one")
    link = f"{LINK_SECONDS * 1e6:g} µs and {LINK_BANDWIDTH / 1e9:g} GB/s"
    report.print_list([f"The costs are the largest cluster's, with links of {link}."])
