"""Decides when a library is worth loading or compiling, and does either once."""

import contextlib
import ctypes
import os
import threading
from dataclasses import dataclass, field

from mgreduce._backends.compiled import toolchain
from mgreduce._core.errors import report

VARIABLE, MODES = "MGREDUCE_COMPILE", ("auto", "never", "always")
# These count elements, for which the twins take 0.5 to 6 ns each. Finding a library on disk takes
# 20 ms the first time and 2 ms after that. Compiling takes 0.4 to 1 s, once for each machine, so
# only a job of the last size saves as much as it would spend waiting.
LEAST_TO_LOAD, LEAST_TO_COMPILE, LEAST_TO_WAIT = 1 << 22, 1 << 25, 1 << 30
_MOST_IN_BACKGROUND = 4


@dataclass
class _LibraryEntry:
    library: ctypes.CDLL | None = None
    elements: int = 0  # that the twins have folded in its place
    tried: int = 0  # the greatest of the thresholds that has been acted on
    lock: threading.Lock = field(default_factory=threading.Lock)


class Libraries:
    def __init__(self) -> None:
        self._entries: dict[str, _LibraryEntry] = {}
        self._in_background = threading.Semaphore(_MOST_IN_BACKGROUND)
        self._warned = threading.Lock()
        self.failure: str | None = None  # after which nothing more is compiled

    def get(self, source: str, elements: int, counts: bool = True) -> ctypes.CDLL | None:
        """The library, if it is ready or worth waiting for. The sizes of smaller jobs add up."""
        if mode() == "never":
            return None
        entry = self._entries.get(source) or self._entries.setdefault(source, _LibraryEntry())
        if entry.library is None:
            entry.elements += elements * counts
            # However much smaller jobs add up to, they never wait for the compiler.
            so_far = min(step_for(entry.elements), LEAST_TO_COMPILE)
            self._obtain(source, entry, max(step_for(elements), so_far))
            if self.failure and self._warned.acquire(blocking=False):
                report(RuntimeWarning, _failed(self.failure))
        return entry.library

    def has(self, source: str) -> bool:
        return source in self._entries and self._entries[source].library is not None

    def _obtain(self, source: str, entry: _LibraryEntry, step: int) -> None:
        if entry.tried >= step:
            return
        with entry.lock:
            if entry.library or entry.tried >= step:
                return
            try:
                if not self.failure and (command := toolchain.find_command()):
                    compiler = toolchain.compiler_for(command)
                    entry.library = compiler.cached(source)
                    if entry.library is None and step == LEAST_TO_COMPILE:
                        if not self._in_background.acquire(blocking=False):
                            return
                        self._obtain_later(source, entry, compiler)
                    elif entry.library is None and step == LEAST_TO_WAIT:
                        entry.tried = LEAST_TO_COMPILE  # so that modest jobs pass the lock by
                        entry.library = compiler.build(source)
            except toolchain.CompilerError as error:
                self.failure = str(error)
            entry.tried = step

    def _obtain_later(
        self, source: str, entry: _LibraryEntry, compiler: toolchain.Compiler
    ) -> None:
        builder = compiler.start_caching(source)

        def obtain() -> None:
            if builder:
                builder.wait()
            # If the library didn't reach the cache, this builds it here, or finds out why it can't.
            self._obtain(source, entry, LEAST_TO_WAIT)
            self._in_background.release()

        with contextlib.suppress(RuntimeError):  # no thread can start, as at exit
            threading.Thread(target=obtain, name="mgreduce-compile", daemon=True).start()


def mode() -> str:
    if (chosen := os.environ.get(VARIABLE) or MODES[0]) not in MODES:
        raise ValueError(f"{VARIABLE} must be 'auto', 'never' or 'always', not {chosen!r}")
    return chosen


def step_for(elements: int) -> int:
    """The greatest of the thresholds that `elements` reaches, or 0."""
    if mode() == "always":
        return LEAST_TO_WAIT
    return max(n for n in (0, LEAST_TO_LOAD, LEAST_TO_COMPILE, LEAST_TO_WAIT) if elements >= n)


def _failed(reason: str) -> str:
    return (
        f"mgreduce could not compile its CPU code, and uses slower NumPy code. {reason}\n"
        f"Name another compiler in CXX, or set {VARIABLE}=never."
    )


LIBRARIES = Libraries()
if hasattr(os, "register_at_fork"):  # a lock's holder doesn't live on in the child
    os.register_at_fork(after_in_child=lambda: Libraries.__init__(LIBRARIES))
