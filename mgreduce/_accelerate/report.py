"""What `accelerate` took over and what it left to Dask, and which reports a thread adds to."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Self

open_reports: list["Report"] = []  # in the order in which they were opened
_counting = threading.Lock()


class Report:
    """What `accelerate` has taken over so far, and what it has left to Dask. Print it.

    Attributes
    ----------
    taken
        How often each operation was taken over, by its name.
    left
        An (operation, reason) pair for each reduction that Dask runs, and for each step before one
        that doesn't fuse. `strict` raises only for the reductions.

    >>> with mgreduce.accelerate() as report:
    ...     largest = da.arange(6.0, chunks=2).topk(2)
    >>> report.left
    [('topk', 'mgreduce has no such reduction')]
    """

    def __init__(self, strict: bool, close: Callable[["Report"], None]) -> None:
        self.taken: Counter[str] = Counter()
        self.left: list[tuple[str, str]] = []
        self._strict, self._close, self._thread = strict, close, threading.current_thread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close(self)

    def __repr__(self) -> str:
        taken = ", ".join(f"{name} ({count})" for name, count in self.taken.most_common())
        left = "".join(f"\n  {operation}: {reason}" for operation, reason in self.left)
        text = f"Taken over by mgreduce: {taken or 'nothing'}\nLeft to Dask:{left or ' nothing'}"
        hint = "Only Dask arrays are taken over. In xarray, open files with chunks={}."
        return text if taken or left else f"{text}\n{hint}"


def note_taken(operation: str) -> None:
    with _counting:
        for report in _reports_for_this_thread():
            report.taken[operation] += 1


def note_left(operation: str, reason: str, is_reduction: bool = True) -> None:
    """Reports an operation left to Dask. For a reduction, a strict innermost report raises."""
    with _counting:
        reports = _reports_for_this_thread()
        for report in reports:
            if (operation, reason) not in report.left:
                report.left.append((operation, reason))
    if is_reduction and reports and reports[-1]._strict:
        raise NotImplementedError(
            f"mgreduce can't take over {operation}, since {reason}. Without strict=True, Dask "
            "runs it."
        )


def _reports_for_this_thread() -> list[Report]:
    """Returns the main thread's reports and then this thread's, or all if neither has any."""
    reports, thread, main = list(open_reports), threading.current_thread(), threading.main_thread()
    inner = [report for report in reports if report._thread is thread]
    outer = [report for report in reports if report._thread is main and thread is not main]
    return outer + inner or reports
