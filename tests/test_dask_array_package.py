"""The packages dask-array and frisky change Dask for a whole process, so their tests run apart."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

needs_package = pytest.mark.skipif(not find_spec("dask_array"), reason="needs dask-array")


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=500, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def run_cases(name, *options):
    run("-m", "pytest", "-q", "-p", "no:cacheprovider", *options, Path(__file__).with_name(name))


@needs_package
@pytest.mark.parametrize("marker", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_cases_in_their_own_process(marker):
    run_cases("dask_array_cases.py", "-m", marker)


def test_unknown_schedulers_in_their_own_process():
    run_cases("unknown_scheduler_cases.py")


@needs_package
def test_the_package_is_not_imported():
    script = """
import sys, dask.array as da, mgreduce
with mgreduce.accelerate():
    mgreduce.compute(mgreduce.sum(mgreduce.distribute(da.ones(4))), da.ones(4).sum())
assert "dask_array" not in sys.modules
"""
    run("-c", script)
