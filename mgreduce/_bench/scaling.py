"""`mgreduce bench scaling`: strong and weak scaling of a sum, beside a cost model."""

import math
import os
from dataclasses import asdict
from functools import partial
from itertools import product

import dask
from dask.utils import format_bytes
from distributed import Client

import mgreduce
from mgreduce._backends.cuda.driver import installed_cards
from mgreduce._bench.clusters import connect, device_of
from mgreduce._bench.comparison import Computation, affordable_repeats, time_in_turn
from mgreduce._bench.cost_model import CostModel, Load, load_of, measure_costs
from mgreduce._bench.machine import BenchmarkError, count_gpus
from mgreduce._bench.oracle import PEER_TOLERANCE, Axes
from mgreduce._bench.report import DASK_ARRAY, OURS, Record, Report, Settings, Sheet, noting
from mgreduce._bench.table import Table, describe_axes, number, percent, print_list
from mgreduce._bench.volumes import Shape, Volume, cube_side
from mgreduce._bench.workers import resident

# Up to 8 workers finish their own part of a sum over axis 1, and all share one over axis 0.
_AXES: tuple[Axes, ...] = (None, (1,), (0,))
_GRID = (8, 4, 2)
_PROJECTED_COUNTS = (8, 64)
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
    ("shared", "tcp"): [(8, None, 1.25)],
    ("shared", "ucx"): [(8, None, 1.25), (8, (0,), 2.0)],
    **{("cpu", protocol): [(2, axes, 1 / 1.5) for axes in _AXES] for protocol in ("tcp", "ucx")},
}


def run(report: Report) -> None:
    settings, (kind, devices) = report.settings, _WORKERS[report.settings.workers]
    report.device = f"{device_of(settings.workers)} ({kind})"
    if settings.workers == "gpu" and (wanted := max(settings.gpus)) > (present := count_gpus("")):
        raise BenchmarkError(
            f"--gpus asks for {wanted} GPUs, and this machine has {present}. Ask for fewer, "
            "or for stand-ins with --workers shared or --workers cpu."
        )
    settings.size, settings.weak_size = _sizes(settings)
    table = Table(f"Scaling on {report.device}, over {settings.protocol.upper()}")
    models: dict[int, CostModel] = {}
    for count in settings.gpus:
        errors: dict[str, str] = {}
        with noting(errors, f"{count} worker(s)"), connect(settings, count) as client:
            models[count] = measure_costs(client, settings, devices)
            for suite, sheet in report.sheets.items():
                with noting(sheet.failures, f"{suite}, {count} worker(s)"):
                    _measure(report, table, client, suite, count, models[count])
        for (suite, sheet), (name, error) in product(report.sheets.items(), errors.items()):
            sheet.failures[f"{suite}, {name}"] = error
    print_list(f"The model for {count} worker(s): {model}" for count, model in models.items())
    for suite, sheet in report.sheets.items():
        sheet.title = f"{suite.capitalize()} scaling"
        sheet.cases.sort(key=lambda case: case["axes"] or ())
        sheet.summary["models"] = [{"worker_count": n, **asdict(models[n])} for n in models]
        sheet.summary["projection"] = []
        sheet.target("Every value right", f"{len(sheet.failures)} failed", not sheet.failures)
    if "strong" in report.sheets:
        judge(report.sheets["strong"], settings)
    project(report, models)


def _sizes(settings: Settings) -> tuple[int, int]:
    """The bytes of the volume in strong scaling, and of each worker's part in weak scaling."""
    if settings.size or not settings.on_gpu:
        return (settings.size or _CPU_SIZE,) * 2
    room = min([card.memory // 2 for card in installed_cards() if card.memory] or [_GPU_SIZE])
    sharing = max(settings.gpus) if settings.workers == "shared" else 1
    return min(_GPU_SIZE, room), min(_GPU_SIZE, room // sharing)


def _geometry(settings: Settings, suite: str, count: int) -> tuple[Shape, Shape]:
    """The volume's shape on `count` workers, and the shape of its chunks."""
    weak = suite == "weak"
    side = cube_side(settings.weak_size if weak else settings.size, max(_GRID))
    return (side * count if weak else side, side, side), tuple(side // n for n in _GRID)


def _name(suite: str, axes: Axes, count: int) -> str:
    return f"{suite}, {describe_axes(axes)}, {count} worker{'s' * (count > 1)}"


def _add_point(
    points: list[Record], suite: str, axes: Axes, load: Load, bytes_sent: int, seconds: float
) -> tuple[Record, dict[str, str]]:
    """Appends a sum's record to those of smaller clusters. Returns it, and its row of a table."""
    name, bandwidth = _name(suite, axes, load.workers), load.bytes_read / seconds
    point: Record = {"name": name, "axes": axes, "worker_count": load.workers}
    point |= {"nbytes": load.bytes_read, "chunks": load.chunks, "tasks": load.tasks}
    point |= {"bytes_sent": bytes_sent, "bandwidth": bandwidth}
    points.append(point)
    # A ratio of bytes a second means the same in strong and in weak scaling.
    base = _base(points, axes)
    point["speed_up"] = speed_up = bandwidth / base["bandwidth"]
    point["efficiency"] = efficiency = speed_up * base["worker_count"] / load.workers
    return point, {
        "Case": name,
        "Size": format_bytes(load.bytes_read),
        "Tasks": f"{load.tasks:,}",
        "Sent": format_bytes(bytes_sent),
        "ms": number(seconds, 1e-3),
        "GB/s": number(bandwidth, 1e9, 2),
        "Speed-up": f"{speed_up:.2f}",
        "Efficiency": percent(efficiency),
    }


def _base(points: list[Record], axes: Axes) -> Record:
    """The smallest cluster's sum over these axes."""
    return next(point for point in points if point["axes"] == axes)


def _measure(
    report: Report, table: Table, client: Client, suite: str, count: int, model: CostModel
) -> None:
    settings, sheet, ours, theirs = report.settings, report.sheets[suite], {}, {}
    shape, chunk_shape = _geometry(settings, suite, count)
    volume = Volume(shape, settings.on_gpu)
    names = {_name(suite, axes, count): axes for axes in _AXES}
    with resident(client, volume, chunk_shape, mgreduce.distribute) as array:
        for name, axes in names.items():
            exact, summing = volume.exact_sum(axes), partial(array.sum, axes)
            repeats = affordable_repeats(array.npartitions, axes, settings.repeats)
            ours[name] = Computation(partial(mgreduce.sum, array, axes), settings.repeats, exact)
            theirs[name] = Computation(summing, repeats, exact, PEER_TOLERANCE, dask.compute)
        timings = time_in_turn(client, ours, sheet.failures)
        # The peer runs afterwards, since the scheduler may move chunks for its tasks.
        peer_timings = time_in_turn(client, theirs, {})
    for name, timing in timings.items():
        axes, peer = names[name], peer_timings[name].seconds if name in peer_timings else None
        load = load_of(shape, chunk_shape, axes, count)._replace(tasks=timing.tasks)
        point, cells = _add_point(sheet.cases, suite, axes, load, timing.bytes_sent, timing.seconds)
        modelled = model.seconds(load, _WORKERS[settings.workers][1])
        error = modelled / timing.seconds - 1
        point |= {"seconds": timing.seconds, "samples": timing.samples, "dask_array_seconds": peer}
        point |= {"model_seconds": modelled, "model_error": error}
        cells |= {"Model ms": number(modelled, 1e-3), "Model's error": f"{error:+.0%}"}
        table.add(cells | {f"{DASK_ARRAY} ms": number(peer, 1e-3)})
        sheet.curves[OURS, describe_axes(axes)][count] = point["speed_up"]
        if peer and (base := _base(sheet.cases, axes))["dask_array_seconds"]:
            speed_up = volume.nbytes / base["nbytes"] * base["dask_array_seconds"] / peer
            sheet.curves[DASK_ARRAY, describe_axes(axes)][count] = speed_up


def judge(sheet: Sheet, settings: Settings) -> None:
    seconds = {(case["worker_count"], case["axes"]): case["seconds"] for case in sheet.cases}
    for count, axes, most in _BARS.get((settings.workers, settings.protocol), ()):
        if (1, axes) in seconds and (count, axes) in seconds:
            subject = f"{count} workers, {describe_axes(axes)}"
            goal = f"{subject}: at most {most:.2f} times as long as one"
            sheet.judge(goal, seconds[count, axes] / seconds[1, axes], most=most)


def project(report: Report, models: dict[int, CostModel]) -> None:
    """Reports what the largest cluster's model expects with a device for each worker."""
    settings, device = report.settings, "GPU" if report.settings.on_gpu else "CPU core"
    table = Table(f"Projection, not measured: the model with a {device} for each worker")
    if max(models, default=1) == 1:
        print_list(["None: it takes several workers to tell what each one costs."])
        return
    measured = max(settings.gpus) if settings.workers == "gpu" else min(settings.gpus)
    counts = [min(settings.gpus), *(count for count in _PROJECTED_COUNTS if count > measured)]
    for (suite, sheet), axes, count in product(report.sheets.items(), _AXES, counts):
        load = load_of(*_geometry(settings, suite, count), axes, count)
        sent = load.bytes_to_client + load.bytes_between_workers
        seconds = models[max(models)].seconds(load, devices=count)
        point, cells = _add_point(sheet.summary["projection"], suite, axes, load, sent, seconds)
        point["model_seconds"] = seconds
        table.add(cells)
    source = "The bytes sent follow from the direct route's own plan."
    print_list([source, "The costs are the largest cluster's, with its links within one machine."])
