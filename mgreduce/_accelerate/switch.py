"""`accelerate` itself, which puts the takeovers in place for as long as any call of it lasts."""

import importlib
import sys
import threading
from functools import cache

from mgreduce._accelerate import binning, computing, quantiles, reductions, scans, weighted_sums
from mgreduce._accelerate.report import Report, open_reports
from mgreduce._accelerate.takeover import Takeover
from mgreduce._compat.rebinding import ImportWatcher, Namespace, Rebinding

# For each optional package, our module whose `takeovers()` lists its functions. It may have
# `stand_ins()` too, for hooks that the report doesn't count.
_OPTIONAL = {"xarray": "._xarray.takeovers", "dask_array": "._accelerate.dask_array"}

_lock = threading.RLock()
_applied: dict[str, Rebinding] = {}
_callers: dict[int, Namespace] = {}  # the globals of each module that called `accelerate`


def accelerate(*, strict: bool = False) -> Report:
    """Run the reductions of plain Dask and xarray code on mgreduce, from now on.

    Types, dtypes, chunks, coordinates, attributes, laziness and errors stay Dask's and xarray's.
    What mgreduce doesn't recognise runs in Dask, as it did. It starts no cluster.

    It holds for the whole process. In a ``with`` statement it ends with the block.

    Parameters
    ----------
    strict
        Raise ``NotImplementedError`` where a reduction would be left to Dask.

    Returns
    -------
    A report. ``taken`` counts the operations that were taken over, by name, and ``left`` lists
    (operation, reason) for the others.

    >>> with mgreduce.accelerate() as report:
    ...     x = da.arange(6.0, chunks=2)
    ...     (x - x.mean()).max().compute()
    np.float64(2.5)
    >>> dict(report.taken)
    {'mean': 1, 'max': 1}
    """
    report, caller = Report(strict, _close), sys._getframe(1).f_globals
    with _lock:
        if not open_reports:
            sys.meta_path.insert(0, _watcher)
        open_reports.append(report)
        _callers[id(caller)] = caller
    for package in "dask", *(_OPTIONAL.keys() & sys.modules.keys()):
        _apply(package, caller)
    return report


def _apply(package: str, caller: Namespace | None = None) -> None:
    rebinding = _rebinding(package)  # It may import, and an import may be waiting for the lock.
    with _lock:
        if package in _applied:
            _applied[package].apply_in(caller or {})
        elif open_reports:
            _applied[package] = rebinding
            rebinding.apply(caller or {})


def _close(report: Report) -> None:
    with _lock:
        if report not in open_reports:
            return
        open_reports.remove(report)
        if not open_reports:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _watcher]
            while _applied:
                _applied.popitem()[1].undo([*_callers.values()])
            _callers.clear()


@cache
def _rebinding(package: str) -> Rebinding:
    takeovers: list[Takeover]
    if package == "dask":
        hooks = computing.stand_ins()
        modules = reductions, scans, quantiles, binning, weighted_sums
        takeovers = [row for module in modules for row in module.takeovers()]
    else:
        module = importlib.import_module(_OPTIONAL[package], "mgreduce")
        hooks, takeovers = getattr(module, "stand_ins", list)(), module.takeovers()
    # Older versions lack some of the names.
    present = [row for row in takeovers if hasattr(row.owner, row.name)]
    return Rebinding(hooks + [(row.owner, row.name, row.stand_in()) for row in present])


_watcher = ImportWatcher(_OPTIONAL, _apply)
