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


def test_maximum_projection(example, tmp_path):
    import tifffile

    stack = np.random.default_rng(0).integers(0, 4000, (2, 5, 6, 7), np.uint16)
    tifffile.imwrite(tmp_path / "stack.tif", stack[:, :, None], imagej=True)
    example("maximum_projection", tmp_path / "stack.tif", tmp_path / "out.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), stack.max(1))
    with pytest.raises(FileExistsError):
        example("maximum_projection", tmp_path / "stack.tif", tmp_path / "out.tif")


def test_median_projection(example):
    rows = [line.split() for line in example("median_projection")[1:]]
    greatest = {name: float(value) for name, _, value in rows}
    assert greatest["stack"] == 65535
    assert [greatest["limits"], greatest["projection"]] == pytest.approx([1000, 1000], rel=0.05)


def test_latitude_weighted_mean(example, tmp_path):
    import xarray as xr

    # The weights are 1 and 1/2, and one cell is land.
    sst = xr.DataArray([[[30, 20], [np.nan, 5]]], {"lat": [0, 60]}, ("time", "lat", "lon"))
    sst.to_dataset(name="sst").to_netcdf(tmp_path / "ocean.nc")
    [line] = example("latitude_weighted_mean", tmp_path / "ocean.nc", "sst")
    assert ast.literal_eval(line) == pytest.approx([52.5 / 2.5])


def table(lines):
    return np.array([line.split() for line in lines[1:]], float)


def test_monthly_climatology(example):
    months, means, spreads = table(example("monthly_climatology")).T
    assert months.tolist() == list(range(1, 13))
    assert means[[0, 6]] == pytest.approx([275, 295], abs=0.3)
    assert spreads == pytest.approx(3.2, abs=0.3)


def test_labelled_cells(example):
    rows = table(example("labelled_cells"))
    assert rows[:, 2] == pytest.approx([120, 220, 320, 420, 520], abs=2)
    assert rows[2, 3:] == pytest.approx([16, 48, 48], abs=0.1)


def test_radial_spectrum(example):
    # A wave's energy is a quarter of its squared amplitude.
    assert table(example("radial_spectrum"))[:, [0, 2]].tolist() == [[5, 1], [12, 0.25]]


def test_pipeline():
    command = [sys.executable, EXAMPLES / "pipeline.py"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-1] == str([10] * 8)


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


def test_enstrophy():
    command = [sys.executable, EXAMPLES / "enstrophy.py", "--side", "32"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    # A central difference scales the derivative of a sine by sin(h) / h.
    right = 3 / 8 * np.sinc(2 / 32) ** 2
    assert float(finished.stdout.split()[-1]) == pytest.approx(right, rel=1e-5)


def test_virtual_detectors(example):
    _, bright, dark, hot = example("virtual_detectors")
    # Of 10,000 electrons a frame, the particle scatters a quarter.
    assert [*map(float, bright.split()[-2:])] == pytest.approx([7500, 10_000], rel=0.01)
    assert [*map(float, dark.split()[-2:])] == pytest.approx([2500, 0], rel=0.01)
    assert hot == "hot pixels: [[3, 40]]"
