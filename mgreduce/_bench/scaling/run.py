"""Starts a cluster of each size in turn, and gathers the results into one report."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from dask.utils import format_bytes

from mgreduce._bench.clusters import connect, device_of
from mgreduce._bench.errors import BenchmarkError, one_line
from mgreduce._bench.machine import array_module, library_versions
from mgreduce._bench.report import Chart, Report, SuiteResult, Target
from mgreduce._bench.scaling.measure import Failure, measure_suite
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.scaling.points import Point, base_of, project
from mgreduce._bench.scaling.probes import measure_costs
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.table import (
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


def run_scaling(settings: ScalingSettings) -> Report:
    device = f"{device_of(settings.workers)} ({_WORKERS[settings.workers]})"
    if settings.workers == "gpu":
        _require_gpus(max(settings.gpus))

    print_heading(f"Scaling on {device}")
    print_header([*_COLUMNS, "Model ms", "Model's error"])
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
            print_row([*_cells(outcome, points), *modelled])
    print_list(f"The model for {count} worker(s): {model}" for count, model in models.items())

    projected = list(project(points, models[max(models)])) if models else []
    _print_projection(projected, "GPU" if settings.on_gpu else "CPU core")
    results = {
        suite: _conclude(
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
        with connect(settings.workers, count) as client:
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
        print_list(["None: it takes clusters of two sizes to tell how the work grows."])
        return
    print_header(_COLUMNS)
    for point in projected:
        print_row(_cells(point, projected))
    print_list(
        [
            "Tasks and bytes sent continue the trend of the two largest clusters measured.",
            "The costs are the largest cluster's, with its loopback link.",
        ]
    )


def _conclude(
    suite: str,
    points: Sequence[Point],
    projected: Sequence[Point],
    failures: list[str],
    models: dict[int, CostModel],
) -> SuiteResult:
    shown = sorted(points, key=lambda point: point.axes or ())
    bases = [base_of(point, points) for point in shown]
    pairs = list(zip(shown, bases, strict=True))
    chart = Chart(
        f"{suite.capitalize()} scaling",
        "Speed-up",
        list(map(str, shown)),
        {
            "measured": [point.speed_up(base) for point, base in pairs],
            "model": [point.speed_up(base) / (1 + point.model_error) for point, base in pairs],
            "ideal": [point.worker_count / base.worker_count for point, base in pairs],
        },
    )
    summary = {
        "models": [{"worker_count": count, **asdict(model)} for count, model in models.items()],
        "projection": [point.to_record(base_of(point, projected)) for point in projected],
    }
    right = Target("Every value right", f"{len(failures)} failed", not failures)
    records = [point.to_record(base) for point, base in pairs]
    return SuiteResult(records, chart, [right], summary, failures)
