"""Finds the system's C++ compiler, and builds and loads libraries with it."""

import contextlib
import ctypes
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mgreduce._backends import disk_cache

# No option may change a value. Without traps and errno, both sides of a branch can be computed.
_OPTIONS = (
    # First, since they undo the later ones too. CXX may bring fast math, as Intel's compiler does.
    *("-fno-fast-math", "-fno-unsafe-math-optimizations"),
    *("-std=c++20", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"),
    *("-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden", "-fPIC", "-w"),
)
# GCC vectorises a loop only while its body stays in one piece, and lanes leave no remainder.
_GCC_OPTIONS = (
    *("--param=vect-epilogues-nomask=0", "-fno-unswitch-loops", "-fno-split-loops"),
    *("-fno-split-paths", "-fno-thread-jumps", "-fno-tree-slp-vectorize"),
    "-fno-tree-loop-distribute-patterns",  # a memset of 16 states is slower than the loop
)
_NATIVE = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512"),
    "aarch64": ("-mcpu=native",),
    "ppc64le": ("-mcpu=native",),
}
_PATIENCE_SECONDS = 120
# Its argument is the folder that holds this package. It leaves busy cores to the user's work.
_BUILDER = """
import os, pickle, sys
os.nice(10)
sys.path.append(sys.argv[1])
compiler, source = pickle.load(sys.stdin.buffer)
compiler.build(source)
"""


class CompilerError(RuntimeError):
    pass


class Compiler(NamedTuple):
    command: tuple[str, ...]  # with its options
    macros: str  # that it predefines. They show its version, and what "native" means here

    @property
    def version(self) -> str:
        match = re.search(r"#define __VERSION__ \D*([\d.]+)", self.macros)
        return match[1] if match else ""

    def cached(self, source: str) -> ctypes.CDLL | None:
        path = self._path(source)
        with contextlib.suppress(OSError):
            if disk_cache.read(path):
                return ctypes.CDLL(str(path.absolute()))  # a bare name would be searched for
        return None

    def build(self, source: str) -> ctypes.CDLL:
        try:
            with contextlib.ExitStack() as stack:
                # A TemporaryDirectory would also be deleted by a forked child's exit.
                folder = tempfile.mkdtemp(prefix="mgreduce-")
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                # From standard input, the source would include the working folder's headers first.
                for name, text in (_headers() | {"main.cpp": source}).items():
                    Path(folder, name).write_text(text, "utf-8")
                library = Path(folder, self._path(source).name)
                _run([*self.command, "-shared", "-o", str(library), f"{folder}/main.cpp"])
                disk_cache.write(self._path(source), library.read_bytes())
                # Either folder may be one that code can't run from.
                return self.cached(source) or ctypes.CDLL(str(library))
        except OSError as error:
            raise CompilerError(str(error)) from error

    def start_caching(self, source: str) -> subprocess.Popen[bytes] | None:
        """Builds in a process that may outlast this one, so that a script's exit needn't wait."""
        command = [sys.executable or "", "-ISB", "-c", _BUILDER, str(Path(__file__).parents[3])]
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as order:
            pickle.dump((self, source), order)
            order.seek(0)
            nowhere = subprocess.DEVNULL
            return subprocess.Popen(
                command, stdin=order, stdout=nowhere, stderr=nowhere, start_new_session=True
            )
        return None

    def _path(self, source: str) -> Path:
        return disk_cache.path_for((source, self, _headers()), ".so")


def find_command() -> tuple[str, ...] | None:
    """The compiler's path and any options from `CXX`, found without running anything."""
    if os.name != "posix":
        return None
    chosen = os.environ.get("CXX", "").split()
    for name, *options in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(name):
            return path, *options
    return None


@cache
def compiler_for(command: tuple[str, ...]) -> Compiler:
    command = *command, *_OPTIONS, *_NATIVE.get(platform.machine(), ())
    macros = _run([*command, "-E", "-dM", "-xc++", "-"])
    if "__clang__" not in macros:
        command += _GCC_OPTIONS
    return Compiler(command, "\n".join(sorted(macros.splitlines())))


@cache
def _headers() -> dict[str, str]:
    texts = disk_cache.package_files("*.cuh") | disk_cache.package_files("*.h")
    texts["intrinsics.cuh"] = texts.pop("intrinsics.h")
    # GCC ignores CUDA's spelling, and a loop over lanes vectorises only with no loop inside it.
    # The finders' loops are longer than 16: they are over lanes, and stay loops.
    unroll = "#pragma unroll\n", "#pragma GCC unroll 16\n"
    return {name: text.replace(*unroll) for name, text in texts.items()}


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
            start_new_session=True,  # or Ctrl-C would make a compile in the background fail
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompilerError(str(error)) from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        reason = errors[0] if errors else done.stderr.strip() or f"exit status {done.returncode}"
        raise CompilerError(f"{command[0]}: {reason[:500]}")
    return done.stdout
