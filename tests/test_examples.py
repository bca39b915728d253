"""The scripts in examples/, run as a user would."""

import ast
import math
import runpy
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


@pytest.fixture
def example(capsys, monkeypatch):
    """Runs an example that starts no cluster, and returns the lines that it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_stats_in_one_read(example):
    planes = np.arange(40_000.0).reshape(4, -1)
    printed = dict(line.split(" ", 1) for line in example("stats_in_one_read"))
    assert list(printed) == ["min", "max", "mean", "std"]
    for name, text in printed.items():
        np.testing.assert_allclose(ast.literal_eval(text), getattr(planes, name)(1), rtol=1e-7)


def test_sum_many(example):
    assert example("sum_many") == ["1000 2000 3000"]


def test_sum_fields(example):
    assert example("sum_fields") == ["vx 500.0", "vy -1000.0", "vz 2000.0"]


def test_sum_packed(example):
    shape, rows = map(ast.literal_eval, example("sum_packed"))
    assert shape == (100, 8, 8)
    assert rows == [[64 * i for i in row] for row in (range(8), [1, *range(8, 15)])]


def test_reproducible_sum(example):
    _, theirs, ours = zip(*(line.split() for line in example("reproducible_sum")[1:]), strict=True)
    assert len(set(theirs)) > 1
    assert len(set(ours)) == 1
    assert math.isclose(float(ours[0]), float(theirs[0]), rel_tol=1e-12)


def table(lines):
    return np.array([line.split() for line in lines[1:]], float)


def test_radial_spectrum(example):
    # A wave's energy is a quarter of its squared amplitude.
    assert table(example("radial_spectrum"))[:, [0, 2]].tolist() == [[5, 1], [12, 0.25]]


def test_turbulence():
    command = [sys.executable, EXAMPLES / "turbulence.py", "--side", "32"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    found = {
        name: float(value) for name, value in map(str.split, finished.stdout.splitlines()[-9:])
    }
    # A sine's mean square is a half, and those of different periods are uncorrelated.
    stresses = {"u'u'": 0.02, "u'v'": -0.01, "u'w'": 0, "v'v'": 0.01, "v'w'": 0.005, "w'w'": 0.005}
    assert found == pytest.approx({"u": 1, "v": 0, "w": 0, **stresses}, abs=1e-4)
