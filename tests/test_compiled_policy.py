"""When the CPU path compiles, what it does when it can't, and how many threads it takes."""

import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import PATIENCE, until
from command_line import run

import mgreduce
from mgreduce._backends import disk_cache, threads
from mgreduce._backends.compiled import kernel, libraries, toolchain

LOADS, STARTS, COMPILES = 1 << 18, 1 << 20, 1 << 21  # the thresholds, scaled down
REAL = toolchain.find_command()

pytestmark = pytest.mark.skipif(not REAL, reason="needs a C++ compiler")


class Machine:
    """Its compiler notes each build, and waits for `gate`. Only a module's first build is real."""

    def __init__(self, folder, library, monkeypatch):
        self.cache, self._log, self.gate = folder / "cache", folder / "log", folder / "gate"
        self._script, self._library, self._monkeypatch = folder / "c++", library, monkeypatch
        self.install()
        self.gate.touch()
        self._log.touch()
        monkeypatch.setenv("CXX", str(self._script))
        monkeypatch.setenv("MGREDUCE_CACHE_DIR", str(self.cache))
        monkeypatch.setenv("MGREDUCE_COMPILE", "auto")
        monkeypatch.setattr(libraries, "LEAST_TO_COMPILE", STARTS)
        monkeypatch.setattr(libraries, "LEAST_TO_WAIT", COMPILES)
        for module in libraries, kernel:
            monkeypatch.setattr(module, "LEAST_TO_LOAD", LOADS)
        monkeypatch.setenv("MGREDUCE_THREADS", "1")
        self.runs, real = 0, kernel.CpuKernel._run

        def counted(*arguments):
            self.runs += 1
            real(*arguments)

        monkeypatch.setattr(kernel.CpuKernel, "_run", counted)
        self.restart()

    def install(self, options="", first=":"):
        real = " ".join(REAL)
        self._script.write_text(f"""#!/bin/sh
case "$*" in *-dM*) exec {real} "$@" {options};; esac
echo >> {self._log}; {first}
until [ -e {self.gate} ]; do sleep 0.01; done
for word; do [ "$last" = -o ] && out=$word; last=$word; done
[ -e {self._library} ] || {{ {real} "$@" && cp "$out" {self._library}; }}
cp {self._library} "$out"
""")
        self._script.chmod(0o755)

    def restart(self):
        """As a new process would find things."""
        toolchain.compiler_for.cache_clear()
        fresh = libraries.Libraries()
        for module in libraries, kernel:
            self._monkeypatch.setattr(module, "LIBRARIES", fresh)

    @property
    def builds(self):
        return len(self._log.read_text())

    def path_of(self, elements):
        before = self.runs
        assert mgreduce.sum(np.ones(elements, "f4")) == elements
        return "compiled" if self.runs > before else "twins"

    def settle(self):
        for thread in threading.enumerate():
            if thread.name == "mgreduce-compile":
                thread.join()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return tmp_path_factory.mktemp("library") / "sum.so"


@pytest.fixture
def machine(tmp_path, library, monkeypatch):
    machine = Machine(tmp_path, library, monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield machine
    machine.gate.touch()
    machine.settle()


def explained(array):
    text = mgreduce.explain(array)
    return next(line for line in text.splitlines() if line.startswith("Kernel:"))


class TestWhen:
    def test_a_large_call_compiles_and_smaller_ones_then_use_the_library(self, machine):
        paths = [machine.path_of(n) for n in (LOADS, COMPILES, 1 << 16, 100)]
        assert (paths, machine.builds) == (["twins", "compiled", "compiled", "twins"], 1)

    def test_a_library_on_disk_serves_a_modest_call(self, machine):
        machine.path_of(COMPILES)
        machine.restart()
        assert [machine.path_of(n) for n in (1 << 16, LOADS)] == ["twins", "compiled"]
        assert machine.builds == 1

    def test_modest_calls_add_up_and_never_wait(self, machine):
        machine.gate.unlink()
        assert {machine.path_of(LOADS) for _ in range(12)} == {"twins"}
        machine.gate.touch()
        machine.settle()
        assert (machine.path_of(LOADS), machine.builds) == ("compiled", 1)

    @pytest.mark.parametrize("trouble", [None, "no cache", "no interpreter"])
    def test_a_call_that_would_not_repay_the_wait_builds_in_the_background(
        self, machine, monkeypatch, trouble
    ):
        if trouble == "no cache":
            machine.cache.write_text("not a folder")
        if trouble == "no interpreter":
            monkeypatch.setattr(sys, "executable", None)
        machine.gate.unlink()
        assert machine.path_of(STARTS) == "twins"
        machine.gate.touch()
        machine.settle()
        assert machine.path_of(1 << 16) == "compiled"

    def test_a_script_exits_before_the_build_and_the_next_finds_the_library(self, machine):
        machine.gate.unlink()
        ones = "numpy.broadcast_to(numpy.float32(1), 1 << 25)"
        script = f"import mgreduce, numpy; print(int(mgreduce.sum({ones})))"
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", script]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
        assert (done.stdout, done.stderr) == (b"33554432\n", b"")
        machine.gate.touch()
        until(lambda: any(machine.cache.glob("*.so")))
        assert (machine.path_of(LOADS), machine.builds) == ("compiled", 1)

    def test_every_chunk_of_a_large_dask_array_is_compiled(self, machine, monkeypatch):
        monkeypatch.setattr("mgreduce._backends.cpu.evaluate_piece", None)
        array = da.ones(COMPILES, dtype="f4", chunks=1 << 16).map_blocks(np.copy)
        assert mgreduce.sum(array).compute(scheduler="threads", num_workers=4) == COMPILES
        assert machine.builds == 1

    def test_threads_share_one_build(self, machine):
        machine.install(first="sleep 0.2")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(machine.path_of, [COMPILES] * 4))
        assert (machine.runs, machine.builds) == (4, 1)

    def test_the_variable(self, machine, monkeypatch):
        monkeypatch.setenv("MGREDUCE_COMPILE", "always")
        assert machine.path_of(3) == "compiled"
        monkeypatch.setenv("MGREDUCE_COMPILE", "never")
        assert machine.path_of(COMPILES) == "twins"
        monkeypatch.setenv("MGREDUCE_COMPILE", "no")
        with pytest.raises(ValueError, match="MGREDUCE_COMPILE must be 'auto'"):
            machine.path_of(COMPILES)

    def test_a_chunk_of_a_narrower_dtype_goes_to_the_twins(self, machine):
        chunks = {("a", 0): np.ones(COMPILES, "f4"), ("a", 1): np.ones(COMPILES, "u1")}
        array = da.Array(chunks, "a", ((COMPILES, COMPILES),), "f4")
        assert mgreduce.sum(array).compute(scheduler="sync") == 2 * COMPILES
        assert machine.runs == 1


class TestTrouble:
    def test_no_compiler_is_silent(self, machine, monkeypatch, tmp_path):
        monkeypatch.delenv("CXX")
        monkeypatch.setenv("PATH", str(tmp_path / "empty"))
        assert machine.path_of(COMPILES) == "twins"
        assert "NumPy, since no C++ compiler was found" in run("info").out

    def test_a_compiler_that_fails_warns_once(self, machine):
        machine.install(first="echo 'error: too old' >&2; exit 1")
        with pytest.warns(RuntimeWarning, match="could not compile.*too old") as caught:
            assert machine.path_of(COMPILES) == "twins"
            assert mgreduce.max(np.ones(COMPILES)) == 1
        assert (len(caught), caught[0].filename, machine.builds) == (1, __file__, 1)
        assert "compiling failed" in explained(np.ones(COMPILES))

    def test_a_compiler_that_fails_in_the_background_warns_the_next_call(self, machine):
        machine.install(first="sleep 0.1; echo 'error: too old' >&2; exit 1")
        assert machine.path_of(STARTS) == "twins"
        machine.settle()
        with pytest.warns(RuntimeWarning, match="could not compile.*too old"):
            assert machine.path_of(STARTS) == "twins"

    @pytest.mark.parametrize("kept", [0, 5000])
    def test_a_damaged_library_is_replaced(self, machine, kept):
        machine.path_of(COMPILES)
        [path] = machine.cache.iterdir()
        damaged = path.read_bytes()[:kept]
        path.unlink()  # this process has the file mapped
        path.write_bytes(damaged)
        for _ in range(2):
            machine.restart()
            assert (machine.path_of(COMPILES), machine.builds) == ("compiled", 2)

    def test_a_cache_that_cannot_be_written(self, machine):
        machine.cache.write_text("not a folder")
        assert machine.path_of(COMPILES) == "compiled"

    def test_a_failed_write_leaves_no_draft(self, tmp_path):
        (tmp_path / "taken").mkdir()
        disk_cache.write(tmp_path / "taken", b"code")
        assert [path.name for path in tmp_path.iterdir()] == ["taken"]

    def test_a_cache_in_the_working_folder(self, machine, monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MGREDUCE_CACHE_DIR", ".")
        machine.path_of(COMPILES)
        machine.restart()
        assert machine.path_of(LOADS) == "compiled"

    def test_the_users_headers_and_fast_math_stay_out(self, tmp_path):
        """In a process of its own, since fast math would make all of it flush subnormals."""
        (tmp_path / "sum.cuh").write_text("#error the user's own")
        script = "import mgreduce, numpy; print(mgreduce.nansum(numpy.array([5e-324, numpy.nan])))"
        variables = os.environ | {"MGREDUCE_COMPILE": "always", "MGREDUCE_CACHE_DIR": str(tmp_path)}
        variables["CXX"] = " ".join([*REAL, "-ffast-math", "-funsafe-math-optimizations"])
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
        assert subprocess.check_output(command, env=variables, cwd=tmp_path) == b"5e-324\n"

    def test_a_forked_childs_exit_spares_a_build(self, machine):
        machine.path_of(COMPILES)
        machine.gate.unlink()
        machine.install(first=f"touch {machine.gate}.reached")
        script = f"""
import mgreduce, numpy, os, sys, threading, time
call = threading.Thread(target=lambda: print(mgreduce.sum(numpy.ones(9, 'f4'))))
call.start()
while call.is_alive() and not os.path.exists('{machine.gate}.reached'):
    time.sleep(0.01)
if not os.fork():
    sys.exit()
os.wait()
open('{machine.gate}', 'w').close()
"""
        fresh = machine.cache / "fresh"
        variables = os.environ | {"MGREDUCE_COMPILE": "always", "MGREDUCE_CACHE_DIR": str(fresh)}
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
        assert subprocess.check_output(command, env=variables) == b"9.0\n"

    def test_another_processor_gets_its_own_library(self, machine):
        machine.path_of(COMPILES)
        machine.install(options="-D__SOME_OTHER_INSTRUCTIONS__")
        machine.restart()
        assert machine.path_of(LOADS) == "twins"
        machine.path_of(COMPILES)
        assert len(list(machine.cache.iterdir())) == 2

    def test_processes_that_compile_at_once(self, machine):
        machine.path_of(COMPILES)
        script = "import mgreduce, numpy; print(mgreduce.sum(numpy.ones(9, 'f4')))"
        shared = machine.cache / "shared"
        variables = os.environ | {"MGREDUCE_COMPILE": "always", "MGREDUCE_CACHE_DIR": str(shared)}
        machine.gate.unlink()
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
        both = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(2)]
        while machine.builds < 3 and all(own.poll() is None for own in both):
            threading.Event().wait(0.02)
        machine.gate.touch()
        assert [own.communicate()[0] for own in both] == [b"9.0\n"] * 2
        assert len(list(shared.iterdir())) == 1


class TestReports:
    def test_explain_names_the_path_and_compiles_nothing(self, machine):
        large, modest = np.ones(COMPILES, "f4"), np.ones(LOADS, "f4")
        assert "compiled to vector" in explained(large)
        assert "compiled to vector" in explained(da.from_array(large, LOADS))
        assert "NumPy, since the work doesn't yet repay" in explained(modest)
        assert "NumPy, since NumPy's exp is quicker" in explained(np.exp(mgreduce.lazy(large)))
        assert machine.builds == 0
        machine.path_of(COMPILES)
        machine.restart()
        assert "compiled to vector" in explained(modest)
        assert "NumPy, since the input is small" in explained(modest[:10])

    def test_info(self, machine, monkeypatch):
        assert f"compiled for large inputs, by {os.environ['CXX']} " in run("info").out
        monkeypatch.setenv("MGREDUCE_COMPILE", "never")
        assert "NumPy, since MGREDUCE_COMPILE is 'never'" in run("info").out


class TestThreads:
    @pytest.fixture
    def used(self, monkeypatch):
        """The number of threads of each fold that took several."""
        monkeypatch.setenv("MGREDUCE_THREADS", "4")
        monkeypatch.setattr(threads, "THREAD_ELEMENTS", 1 << 12)
        used, pool = [], threads._pool
        monkeypatch.setattr(threads, "_pool", lambda count: used.append(count) or pool(count))
        return used

    @pytest.mark.parametrize("axis", [None, 0, 1])
    def test_a_large_call_takes_them_all_and_repeats_its_bits(self, used, axis):
        values = np.random.default_rng(0).standard_normal((400, 3000))
        results = [mgreduce.std(values, axis) for _ in range(4)]
        np.testing.assert_allclose(results[0], values.std(axis), 1e-13)
        assert (len({own.tobytes() for own in results}), used) == (1, [4] * 4)

    def test_a_call_in_a_dask_task_takes_one(self, used):
        array = da.ones((4, 1 << 16), chunks=(1, -1))
        sums = array.map_blocks(mgreduce.sum, 1, drop_axis=1, dtype=float)
        assert list(sums.compute(scheduler="threads")) == [1 << 16] * 4
        assert mgreduce.sum(array).compute(scheduler="threads") == array.size
        assert not used

    @pytest.mark.skipif(
        not hasattr(dask.threaded, "ContextAwareThreadPoolExecutor"), reason="needs a newer Dask"
    )
    @pytest.mark.parametrize("axis", [None, 0, 1])
    def test_too_few_chunks_share_dasks_threads_unless_they_are_limited(self, used, axis):
        values = np.random.default_rng(0).standard_normal((400, 3000))
        result = mgreduce.std(da.from_array(values, -1), axis)
        with dask.config.set(num_workers=4):
            mgreduce.compute(result, num_workers=1)
            with dask.config.set(scheduler="sync"):
                mgreduce.compute(result)
            assert not used
            np.testing.assert_allclose(mgreduce.compute(result)[0], values.std(axis), 1e-13)
        assert used == [4]

    def test_a_bad_number(self, used, monkeypatch):
        monkeypatch.setenv("MGREDUCE_THREADS", "0")
        with pytest.raises(ValueError, match="MGREDUCE_THREADS must be a positive"):
            mgreduce.sum(np.ones(1 << 20))
