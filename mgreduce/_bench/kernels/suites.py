"""Runs the suites of `mgreduce bench kernels`, and reports those of large arrays on a GPU."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from statistics import geometric_mean

from mgreduce._bench.kernels.cases import random_cases
from mgreduce._bench.kernels.cpu import cpu_suite
from mgreduce._bench.kernels.listed import RELATIVE_BARS, SUITES, Suite
from mgreduce._bench.kernels.measure import Measurement, Peers, measure_cases
from mgreduce._bench.kernels.overhead import overhead_suite
from mgreduce._bench.kernels.peers import PEERS, default_sum
from mgreduce._bench.machine import BenchmarkError, count_gpus, cpu_name, gpu_name
from mgreduce._bench.report import OURS, Record, Report, Settings, Sheet, noting
from mgreduce._bench.table import describe_rivals, number, percent, print_list

_TOLERATED_LAG = 0.05
_MOST_SCRATCH_SHARE = 0.01


def run(report: Report) -> None:
    settings, devices = report.settings, [cpu_name()] if "cpu" in report.sheets else []
    if report.sheets.keys() - {"cpu"}:
        count_gpus(alternative="run only --suite cpu")
        devices.insert(0, gpu_name())
    report.device = " and ".join(devices)

    def matches(name: str) -> bool:
        return not settings.match or any(text in name for text in settings.match)

    suites = {name: SUITES[name] for name in settings.suites if name in SUITES}
    if drawn := suites.get("random"):
        suites["random"] = drawn._replace(
            title=f"{drawn.title} (seed {settings.seed})",
            cases=random_cases(settings.seed, settings.count),
            with_peers=settings.random_peers,  # The peers compile anew for most drawn cases.
        )
    peers = _load_peers(settings, any(suite.with_peers for suite in suites.values()))
    for name, sheet in list(report.sheets.items()):
        if name == "overhead":
            overhead_suite(sheet)
        elif name == "cpu":
            cpu_suite(sheet, matches)
        elif cases := [case for case in suites[name].cases if matches(str(case))]:
            suite = suites[name]
            beside = {"default sum": default_sum} if name == "reproducible" else {}
            timed = peers if suite.with_peers else beside
            sheet.begin(suite.title, "Share of the floor's speed")
            done = [_add(sheet, found, timed) for found in measure_cases(cases, timed)]
            _sum_up(sheet, done)
            judge(sheet, suite, done, dense_only=name == "random")
        if not (sheet.points or sheet.failures):
            del report.sheets[name]
    if not report.sheets:
        raise BenchmarkError(f"no case's name has {' or '.join(settings.match)}. Change --match.")


def _load_peers(settings: Settings, are_wanted: bool) -> Peers:
    """The peers that `--peers` names, or else all that load. The settings record which did."""
    peers, absent = {}, dict[str, str]()
    for name in (PEERS if settings.peers is None else settings.peers) if are_wanted else ():
        with noting(absent, name):
            peers[name] = PEERS[name]()
        if absent and settings.peers:
            raise BenchmarkError(
                f"the peer {name} can't run ({absent[name]}). "
                "Install its CUDA build, or leave it out of --peers."
            )
    print_list(f"Left out {name}: {reason}" for name, reason in absent.items())
    settings.peers, settings.absent_peers = list(peers), absent
    return peers


def _add(sheet: Sheet, found: Measurement, peers: Collection[str]) -> Measurement:
    name, cells = str(found.case), {"Floor µs": number(found.floor_seconds, 1e-6)}
    for library in OURS, *peers:
        cell = f"FAILED {found.failure}" if library == OURS else "not run"
        if seconds := found.seconds.get(library):
            idiom = f" by {found.idioms[library]}" if library in found.idioms else ""
            cell = f"{number(seconds, 1e-6)} ({percent(found.shares[library])}){idiom}"
        cells[f"{library} µs (share)"] = cell
    record = {"name": name, **asdict(found), "skips_elements": found.case.array.skips_elements}
    record |= {key: getattr(found, key) for key in ("floor_seconds", "shares", "scratch_share")}
    sheet.add(
        record, cells | {"Scratch": percent(found.scratch_share)}, {OURS: None} | found.shares
    )
    if found.failure:
        sheet.failures[name] = found.failure
    return found


def _sum_up(sheet: Sheet, done: Sequence[Measurement]) -> None:
    """Prints and records each library's scores, and where we are behind."""
    speeds = [found.bandwidth / 1e9 for found in done if found.bandwidth] or [0.0]
    lines = [f"The read-only kernel reached {min(speeds):,.0f} to {max(speeds):,.0f} GB/s."]
    # Memory moves in whole sectors, so a view that skips elements may never reach its floor.
    for kind, skips in ("dense", False), ("skipping", True):
        shares, sheet.summary[kind] = defaultdict(list), {}
        for found in done:
            for name, share in found.shares.items():
                if found.case.array.skips_elements == skips:
                    shares[name].append((share, str(found.case)))
        for name, cases in shares.items():
            mean, (worst, where) = geometric_mean(share for share, _ in cases), min(cases)
            score = {"geometric_mean": mean, "worst": worst, "worst_case": where}
            sheet.summary[kind][name] = {"cases": len(cases), **score}
            scores = f"geometric mean {percent(mean)}, worst {percent(worst)} ({where})"
            lines.append(f"{name}, {len(cases)} {kind}: {scores}")
    ratios = sheet.summary["time_ratios"] = _time_ratios(done)
    lags = sheet.summary["behind"] = _lags(done, ratios)
    lines += [f"{OURS} takes {ratio:.2f} times as long as {peer}" for peer, ratio in ratios.items()]
    lines += [f"{percent(lag['extra_time'])} behind {lag['peer']}: {lag['case']}" for lag in lags]
    for found in done:
        lines += [f"{peer} can't run {found.case}. {why}" for peer, why in found.skipped.items()]
    print_list(lines)


def _time_ratios(done: Sequence[Measurement]) -> dict[str, float]:
    """For each peer that ran, the geometric mean of our time over the peer's."""
    ratios = defaultdict(list)
    for found in done:
        for name, seconds in found.seconds.items():
            ratios[name].append(found.seconds[OURS] / seconds)
    return {name: geometric_mean(values) for name, values in ratios.items() if name != OURS}


def _lags(done: Sequence[Measurement], peers: Collection[str]) -> list[Record]:
    """The cases in which we are further behind the fastest of `peers` than is tolerated."""
    lags = []
    for found in done:
        if times := [(found.seconds[peer], peer) for peer in peers if peer in found.seconds]:
            seconds, fastest = min(times)
            if (extra_time := found.seconds[OURS] / seconds - 1) > _TOLERATED_LAG:
                lags.append({"case": str(found.case), "peer": fastest, "extra_time": extra_time})
    return lags


def judge(sheet: Sheet, suite: Suite, done: Sequence[Measurement], dense_only: bool) -> None:
    """Adds a suite's targets. With `dense_only`, views that skip elements are held to no speed."""
    right, prefix = [found for found in done if not found.failure], "Dense: " * dense_only
    timed = [found for found in right if not (dense_only and found.case.array.skips_elements)]

    def reach(name: str, bar: float | None, score: float) -> None:
        if bar:
            goal = f"{prefix}{name} at least {bar:.0%} of the floor's speed"
            sheet.judge(goal, score, percent, least=bar)

    barred = defaultdict(list)
    for found in timed:
        barred[suite.bar_of(found.case)].append(found)
    for (name, bar), sharing in barred.items():
        reach(name, bar, min(found.shares[OURS] for found in sharing))
        if bar and suite.must_lead and (ratios := _time_ratios(sharing)):
            goal, worst = f"{name} ahead of {', '.join(ratios)}", max(ratios.values())
            sheet.target(goal, f"{1 / worst:.2f} times as fast", worst < 1)
    seconds = {found.case: found.seconds[OURS] for found in timed}
    for case, (base, most) in RELATIVE_BARS.items():
        if case in seconds and base in seconds:
            goal = f"{case} at most {most} times as long as the median of normal data"
            sheet.judge(goal, seconds[case] / seconds[base], most=most)
    if shares := [found.shares[OURS] for found in timed]:
        reach("Geometric mean", suite.mean, geometric_mean(shares))
        reach("Worst case", suite.worst, min(shares))
    if rivals := [peer for peer in _time_ratios(timed) if peer in suite.rivals]:
        goal = f"{prefix}No case over {_TOLERATED_LAG:.0%} behind {describe_rivals(rivals)}"
        sheet.judge(goal, len(_lags(timed, rivals)), "{} behind".format, most=0)
    if suite.limits_scratch and right:
        goal = f"Scratch, partials included, at most {_MOST_SCRATCH_SHARE:.0%} of the input"
        scratch = max(found.scratch_share or 0 for found in right)
        sheet.judge(goal, scratch, percent, most=_MOST_SCRATCH_SHARE)
    sheet.target("Every value right", f"{len(right)} of {len(done)}", len(right) == len(done))
