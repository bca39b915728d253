"""The scripts in examples/, run as a user would."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
VOLUME = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def sum_npy(*arguments):
    command = [sys.executable, EXAMPLES / "sum_npy.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "volume.npy", VOLUME)
    return tmp_path / "volume.npy"


def test_sum_npy_over_axes(path):
    finished = sum_npy(path, "--axis", "0", "-1")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-1] == str(VOLUME.sum((0, -1)))


def test_sum_npy_on_a_real_file(shared_data):
    path = shared_data / "npy" / "gene-lens.npy"
    finished = sum_npy(path)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-1] == str(sum(np.load(path).tolist()))


def test_sum_npy_explains_a_missing_file(tmp_path):
    finished = sum_npy(tmp_path / "absent.npy")
    assert finished.returncode == 2
    assert "absent.npy" in finished.stderr
    assert "Traceback" not in finished.stderr


def test_sum_npy_explains_a_bad_axis(path):
    finished = sum_npy(path, "--axis", "3")
    assert finished.returncode == 2
    assert "error: axis 3 is out of bounds" in finished.stderr.lower()
