"""Starts a cluster of each size in turn, and gathers the results into one report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from dask.utils import format_bytes

from mgreduce._backends.cuda.driver import installed_cards
from mgreduce._bench.clusters import connect, device_of
from mgreduce._bench.errors import BenchmarkError, one_line
from mgreduce._bench.machine import array_module, library_versions
from mgreduce._bench.report import DASK_ARRAY, OURS, Curves, Report, SuiteResult, Target
from mgreduce._bench.scaling.measure import Failure, measure_suite
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.scaling.points import AXES, Point, base_of, project
from mgreduce._bench.scaling.probes import measure_costs
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.table import (
    describe_axes,
    gigabytes_per_second,
    milliseconds,
    percent,
    print_header,
    print_heading,
    print_list,
    print_row,
)

_WORKERS = {
    "gpu": "a GPU for each worker",
    "shared": "stand-ins: workers that share one GPU",
    "cpu": "stand-ins: CPU workers of one thread",
}
_COLUMNS = ("Case", "Size", "Tasks", "Sent", "ms", "GB/s", "Speed-up", "Efficiency")
# Reading these takes much longer than a round trip: 11 ms on an H100, and 0.2 s on a CPU core.
_GPU_SIZE, _CPU_SIZE = 32 << 30, 512 << 20
# Workers, axes, and the most time that they may take as a multiple of one worker's.
_SHARED_BARS = {"tcp": [(8, None, 1.25)], "ucx": [(8, None, 1.25), (8, (0,), 2.0)]}
_CPU_BARS = [(2, axes, 1 / 1.5) for axes in AXES]


def default_sizes(workers: str, counts: Sequence[int]) -> tuple[int, int]:
    """For strong scaling, and for each worker in weak scaling."""
    if workers == "cpu":
        return _CPU_SIZE, _CPU_SIZE
    room = min([card.memory // 2 for card in installed_cards() if card.memory] or [_GPU_SIZE])
    return min(_GPU_SIZE, room), min(_GPU_SIZE, room // (max(counts) if workers == "shared" else 1))


def run_scaling(settings: ScalingSettings) -> Report:
    device = f"{device_of(settings.workers)} ({_WORKERS[settings.workers]})"
    if settings.workers == "gpu":
        _require_gpus(max(settings.gpus))

    print_heading(f"Scaling on {device}, over {settings.protocol.upper()}")
    print_header([*_COLUMNS, "Model ms", "Model's error", f"{DASK_ARRAY} ms"])
    points: list[Point] = []
    failures: list[Failure] = []
    models: dict[int, CostModel] = {}
    for count in settings.gpus:
        for outcome in _on_cluster(settings, count, models):
            if isinstance(outcome, Failure):
                failures.append(outcome)
                print_row([f"FAILED {outcome.message}"])
                continue
            points.append(outcome)
            modelled = [milliseconds(outcome.model_seconds), f"{outcome.model_error:+.0%}"]
            peer = outcome.dask_array_seconds
            print_row([*_cells(outcome, points), *modelled, milliseconds(peer) if peer else ""])
    print_list(f"The model for {count} worker(s): {model}" for count, model in models.items())

    largest = max(models, default=1)
    projected = list(project(settings, models[largest])) if largest > 1 else []
    _print_projection(projected, "GPU" if settings.on_gpu else "CPU core")
    results = {
        suite: _conclude(
            settings,
            suite,
            [point for point in points if point.suite == suite],
            [point for point in projected if point.suite == suite],
            [failure.message for failure in failures if failure.suite == suite],
            models,
        )
        for suite in settings.suites
    }
    return Report("scaling", device, library_versions(), asdict(settings), results)


def _require_gpus(count: int) -> None:
    present = array_module(on_gpu=True).cuda.runtime.getDeviceCount()
    if count > present:
        raise BenchmarkError(
            f"--gpus asks for {count} GPUs, and this machine has {present}. Ask for fewer, "
            "or for stand-ins with --workers shared or --workers cpu."
        )


def _on_cluster(
    settings: ScalingSettings, count: int, models: dict[int, CostModel]
) -> Iterator[Point | Failure]:
    """Measure each suite on `count` workers, and add their cost model to `models`."""

    def failed(suite: str, error: Exception) -> Failure:
        return Failure(suite, f"{suite}, {count} worker(s): {one_line(error)}")

    try:
        with connect(settings, count) as client:
            models[count] = measure_costs(client, settings)
            for suite in settings.suites:
                try:
                    yield from measure_suite(client, settings, suite, count, models[count])
                except Exception as error:
                    yield failed(suite, error)
    except Exception as error:
        yield from (failed(suite, error) for suite in settings.suites)


def _cells(point: Point, measured: Sequence[Point]) -> list[str]:
    base = base_of(point, measured)
    return [
        str(point),
        format_bytes(point.nbytes),
        f"{point.work.tasks:,}",
        format_bytes(point.work.bytes_sent),
        milliseconds(point.seconds),
        gigabytes_per_second(point.bandwidth),
        f"{point.speed_up(base):.2f}",
        percent(point.efficiency(base)),
    ]


def _print_projection(projected: Sequence[Point], device: str) -> None:
    print_heading(f"Projection, not measured: the model with a {device} for each worker")
    if not projected:
        print_list(["None: it takes several workers to tell what each one costs."])
        return
    print_header(_COLUMNS)
    for point in projected:
        print_row(_cells(point, projected))
    print_list(
        [
            "The bytes sent follow from the direct route's own plan.",
            "The costs are the largest cluster's, with its links within one machine.",
        ]
    )


def _conclude(
    settings: ScalingSettings,
    suite: str,
    points: Sequence[Point],
    projected: Sequence[Point],
    failures: list[str],
    models: dict[int, CostModel],
) -> SuiteResult:
    shown = sorted(points, key=lambda point: point.axes or ())
    bases = [base_of(point, points) for point in shown]
    pairs = list(zip(shown, bases, strict=True))
    curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for point, base in pairs:
        found = {OURS: point.speed_up(base), DASK_ARRAY: point.dask_array_speed_up(base)}
        for library, speed_up in found.items():
            if speed_up is not None:
                curves[library, describe_axes(point.axes)][point.worker_count] = speed_up
    chart = Curves(f"{suite.capitalize()} scaling", dict(curves))
    summary = {
        "models": [{"worker_count": count, **asdict(model)} for count, model in models.items()],
        "projection": [point.to_record(base_of(point, projected)) for point in projected],
    }
    right = Target("Every value right", f"{len(failures)} failed", not failures)
    records = [point.to_record(base) for point, base in pairs]
    return SuiteResult(records, chart, [right, *speed_targets(settings, points)], summary, failures)


def speed_targets(settings: ScalingSettings, points: Sequence[Point]) -> Iterator[Target]:
    bars: Any = {"shared": _SHARED_BARS[settings.protocol], "cpu": _CPU_BARS}.get(settings.workers)
    seconds = {(p.worker_count, p.axes): p.seconds for p in points if p.suite == "strong"}
    for count, axes, most in bars or ():
        if (1, axes) in seconds and (count, axes) in seconds:
            ratio = seconds[count, axes] / seconds[1, axes]
            goal = (
                f"{count} workers, {describe_axes(axes)}: at most {most:.2f} times as long as one"
            )
            yield Target(goal, f"{ratio:.2f} times", ratio <= most)
