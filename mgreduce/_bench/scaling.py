"""`mgreduce bench scaling`: strong and weak scaling of a sum, beside a cost model."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client

import mgreduce
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.submit import FIRST_INPUT, prepare
from mgreduce._backends.cuda.driver import installed_cards
from mgreduce._bench import clusters, comparison, machine, report
from mgreduce._bench.clusters import resident
from mgreduce._bench.comparison import Computation
from mgreduce._bench.oracle import PEER_TOLERANCE, Axes
from mgreduce._bench.report import DASK_ARRAY, OURS, Record, Settings, Sheet, Table, noting
from mgreduce._bench.volumes import DTYPE, Shape, Volume, cube_side
from mgreduce._plan.place import portions_of, traffic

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
_COLUMNS = ("name", "nbytes", "tasks", "bytes_sent", "bandwidth", "speed_up", "efficiency")
_MANY_TASKS, _MANY_CHUNKS, _ROUNDS, _MAX_READ_BYTES = 64, 256, 5, 512 << 20  # For the probes.
# The first plane's partials are just large enough to be merged among workers.
_SMALL_PLANE, _LARGE_PLANE = (362, 362), (2048, 2048)
_LEAST_SECONDS = 1e-6  # This replaces a difference that noise has made negative.


class Load(NamedTuple):
    """What a sum asks of a cluster."""

    workers: int
    chunks: int
    bytes_read: int
    bytes_to_client: int
    bytes_between_workers: int
    peers: int  # The most workers that merge one output chunk among themselves, or else 1.
    tasks: int = 0


def load_of(shape: Shape, chunk_shape: Shape, axes: Axes, workers: int) -> Load:
    """The load of a sum whose chunks have one size, and lie as `distribute` leaves them."""
    array = da.empty(shape, chunks=chunk_shape, dtype=DTYPE)
    request, _ = prepare("sum", ("sum",), FIRST_INPUT, [array], axes, Options(), {})
    holders = ((np.arange(array.npartitions) + 0.5) * workers // array.npartitions).astype(int)
    portions = portions_of(request, array.chunks, holders.reshape(array.numblocks))
    between_workers, to_client = traffic(request, portions)
    peers = max(len(portion.parts) if portion.finisher == "peers" else 1 for portion in portions)
    return Load(workers, array.npartitions, array.nbytes, to_client, between_workers, peers)


@dataclass
class CostModel:
    """What a sum of resident chunks should take, given the direct route's plan for it."""

    latency_seconds: float  # Of a call to one worker.
    task_seconds: float  # Only the graph route has tasks.
    chunk_seconds: float  # A worker checks that each chunk is still there.
    read_bandwidth: float  # Bytes a second, of one device.
    link_bandwidth: float  # To the client.
    worker_seconds: float = 0  # The client writes to each further worker, and reads its reply.
    peer_seconds: float = 0  # A worker fetches from each further peer, and serves it.
    peer_byte_seconds: float = 0  # For each byte that one worker fetches.

    def seconds(self, load: Load, devices: float) -> float:
        """At most `devices` workers read at once. All fetch at once, and the client in turn."""
        return (
            self.latency_seconds
            + (load.workers - 1) * self.worker_seconds
            + load.tasks * self.task_seconds
            + load.chunks * self.chunk_seconds
            + load.bytes_read / (min(devices, load.workers) * self.read_bandwidth)
            + load.bytes_to_client / self.link_bandwidth
            + (load.peers - 1) * self.peer_seconds
            + load.bytes_between_workers / load.workers * self.peer_byte_seconds
        )


def measure_costs(client: Client, settings: Settings) -> CostModel:
    """Times small probes. Each gives one cost: the time that the costs so far don't explain."""

    def time(build: Callable[[], Any], rounds: int) -> float:
        return comparison.seconds_in_turn(client, {"probe": Computation(build, rounds)})["probe"]

    def unexplained(shape: Shape, axes: Axes, workers: int) -> tuple[float, Load]:
        volume, chunk_shape = Volume(shape, settings.on_gpu), (1, *shape[1:])
        place = mgreduce.distribute if workers > 1 else da.Array.persist
        with resident(client, volume, chunk_shape, place) as array:
            seconds = time(partial(mgreduce.sum, array, axes), _ROUNDS)
        load, devices = load_of(shape, chunk_shape, axes, workers), _WORKERS[settings.workers][1]
        return max(seconds - model.seconds(load, devices), _LEAST_SECONDS), load

    def read_bandwidth(volume: Volume) -> float:
        summing = machine.Call(partial(mgreduce.sum, volume[:, :, :]), mgreduce.to_host)
        return volume.nbytes / machine.warm_seconds(summing)

    count = len(client.nthreads())
    read = Volume((cube_side(min(settings.size, _MAX_READ_BYTES)),) * 3, settings.on_gpu)
    few, many = (time(partial(comparison.empty_tasks, tasks), 1) for tasks in (1, _MANY_TASKS))
    task_seconds = max(many - few, 0) / (_MANY_TASKS - 1)
    model = CostModel(0, task_seconds, 0, client.submit(read_bandwidth, read).result(), math.inf)
    model.latency_seconds = unexplained((1, 8, 8), None, 1)[0]
    if count > 1:
        model.worker_seconds = unexplained((count, 8, 8), None, count)[0] / (count - 1)
    model.chunk_seconds = unexplained((_MANY_CHUNKS, 8, 8), None, count)[0] / _MANY_CHUNKS
    seconds, load = unexplained((1, *_LARGE_PLANE), (0,), 1)
    model.link_bandwidth = load.bytes_to_client / seconds
    if count > 1:
        model.peer_seconds = unexplained((count, *_SMALL_PLANE), (0,), count)[0] / (count - 1)
        seconds, load = unexplained((count, *_LARGE_PLANE), (0,), count)
        model.peer_byte_seconds = seconds * count / load.bytes_between_workers
    return model


def run(settings: Settings, sheets: dict[str, Sheet]) -> str:
    device = f"{machine.device_name(settings.on_gpu)} ({_WORKERS[settings.workers][0]})"
    _settle_sizes(settings)
    keys = [*_COLUMNS, "seconds", "model_seconds", "model_error", "dask_array_seconds"]
    table = Table(f"Scaling on {device}, over {settings.protocol.upper()}", keys)
    models, errors = dict[int, CostModel](), dict[str, str]()
    for count in settings.gpus:
        with noting(errors, f"{count} worker(s)"), clusters.connect(settings, count) as client:
            models[count] = measure_costs(client, settings)
            for suite, sheet in sheets.items():
                with noting(sheet.failures, f"{suite}, {count} worker(s)"):
                    _measure(comparison.Bench(sheet, client, settings), table, suite, count, models)
    table = Table("The model's inputs", ["worker_count", *CostModel.__annotations__])
    inputs = [{"worker_count": count, **asdict(model)} for count, model in models.items()]
    for row in inputs:
        table.add(row | {"peer_byte_seconds": f"{row['peer_byte_seconds'] * 1e9:.3g} ns"})
    for suite, sheet in sheets.items():
        sheet.title = f"{suite.capitalize()} scaling"
        sheet.summary = {"models": inputs, "projection": []}
        sheet.failures |= {f"{suite}, {name}": error for name, error in errors.items()}
        sheet.cases.sort(key=lambda case: case["axes"] or ())
        sheet.target("Every value right", f"{len(sheet.failures)} failed", not sheet.failures)
        seconds = {case["name"]: case["seconds"] for case in sheet.cases}
        for count, axes, most in _BARS.get((settings.workers, settings.protocol), ()):
            one, many = (_name("strong", axes, workers) for workers in (1, count))
            if slowdown := report.ratio(seconds.get(many), seconds.get(one)):
                sheet.judge(many, slowdown, most, "times as long as one", at_most=True)
    _project(settings, sheets, models)
    return device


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


def _geometry(settings: Settings, suite: str, count: int) -> tuple[Shape, Shape]:
    """The volume's shape on `count` workers, and the shape of its chunks."""
    weak = suite == "weak"
    side = cube_side(settings.weak_size if weak else settings.size, max(_GRID))
    return (side * count if weak else side, side, side), tuple(side // n for n in _GRID)


def _name(suite: str, axes: Axes, count: int) -> str:
    return f"{suite}, {report.describe_axes(axes)}, {count} worker{'s' * (count > 1)}"


def _add_point(points: list[Record], point: Record, load: Load, seconds: float) -> None:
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
    settings, sheet, ours, theirs = bench.settings, bench.sheet, {}, {}
    shape, chunk_shape = _geometry(settings, suite, count)
    volume, names = Volume(shape, settings.on_gpu), {_name(suite, a, count): a for a in _AXES}
    with resident(bench.client, volume, chunk_shape, mgreduce.distribute) as array:
        for name, axes in names.items():
            exact, summing = volume.exact_sum(axes), partial(array.sum, axes)
            repeats = comparison.affordable_repeats(array.npartitions, axes, settings.repeats)
            ours[name] = Computation(partial(mgreduce.sum, array, axes), settings.repeats, exact)
            theirs[name] = Computation(summing, repeats, exact, PEER_TOLERANCE, dask.compute)
        timings = comparison.time_in_turn(bench.client, ours, sheet.failures)
        # The peer runs afterwards, since the scheduler may move chunks for its tasks.
        peer_timings = comparison.time_in_turn(bench.client, theirs, {})
    for name, timed in timings.items():
        axes, peer = names[name], peer_timings[name].seconds if name in peer_timings else None
        load = load_of(shape, chunk_shape, axes, count)._replace(tasks=timed.tasks)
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
    measured = max(settings.gpus) if settings.workers == "gpu" else min(settings.gpus)
    counts = [min(settings.gpus), *(count for count in _PROJECTED_COUNTS if count > measured)]
    for (suite, sheet), axes, count in product(sheets.items(), _AXES, counts):
        load = load_of(*_geometry(settings, suite, count), axes, count)
        seconds = models[max(models)].seconds(load, devices=count)
        point: Record = {"name": _name(suite, axes, count), "axes": axes, "model_seconds": seconds}
        point["bytes_sent"] = load.bytes_to_client + load.bytes_between_workers
        _add_point(sheet.summary["projection"], point, load, seconds)
        table.add(point)
    report.print_list(["The costs are the largest cluster's, with its links within one machine."])
