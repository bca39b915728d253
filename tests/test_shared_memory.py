"""What only a real GPU shows of the kernels whose threads share states or keys."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import mgreduce as mg

pytestmark = pytest.mark.gpu

PRELUDE = """
import cupy, mgreduce as mg
from mgreduce._backends.cuda import sizing
sizing.SMALL_ELEMENTS = 0  # for the kernels of large arrays
# A pool would hide a stray write. Loads are of whole vectors.
cupy.cuda.set_allocator(lambda n: cupy.cuda.MemoryPointer(cupy.cuda.Memory(n + -n % 16), 0))
a = cupy.random.default_rng(0).standard_normal((37, 41, 53), "f4")
by = (a * 4).astype("i8")
by[0, 0, :4] = cupy.asarray([2**40, -(2**40), 300_000, 299_999])
"""
CALLS = {
    "plain": "[mg.std(x, axis) for x in (a, by.astype('u1')[1:]) for axis in (0, 2, (0, 1), None)]",
    "atomic": "mg.histogram(a, 64), [mg.stats_by(a, by, 'sum', size=n) for n in (5, 300_000)]",
    "locked": "[mg.stats_by(a, by, ['max', 'std'], size=n) for n in (5, 300_000)]",
    "selection": "[mg.median(a, axis) for axis in (0, 2, (1, 2), None)]",
    "sieve": "[mg.median(cupy.resize(a, n), 0) for n in (400_000, (7300, 1100))]",
}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "calls"),
    [("memcheck", calls) for calls in CALLS]
    # It knows only barriers, and so reports every access under a lock.
    + [("racecheck", calls) for calls in CALLS if calls != "locked"],
)
def test_the_sanitizer_finds_nothing(tool, calls):
    script = f"{PRELUDE}{CALLS[calls]}\ncupy.cuda.Device().synchronize()"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable]
    run = subprocess.run([*command, "-c", script], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(("used", "size"), [(5, 5), (200, 200), (7, 300_000), (300_000, 300_000)])
def test_no_update_is_lost_under_a_lock(used, size):
    cupy, random = pytest.importorskip("cupy"), np.random.default_rng(0)
    values, by = random.integers(0, 99, 2**24).astype("f4"), random.integers(0, used, 2**24)
    found = mg.stats_by(cupy.asarray(values), cupy.asarray(by), ["count", "sum", "std"], size=size)
    np.testing.assert_array_equal(found["count"].get(), np.bincount(by, minlength=size))
    np.testing.assert_array_equal(found["sum"].get(), np.bincount(by, values, size).astype("f4"))
