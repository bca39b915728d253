"""`mgreduce reduce`: its flags, what it prints, and how it refuses."""

import pickle
import re
import sys

import distributed
import numpy as np
import pytest
from command_line import reduce, reduce_to_json, refusal, run
from sample_files import WRITERS, volume, write_hdf5, write_netcdf, write_npy

import mgreduce
from mgreduce._api.table import STATISTICS
from mgreduce._cli import main, workers

DATA = volume()


@pytest.fixture
def npy(tmp_path):
    return write_npy(tmp_path / "in.npy", DATA)


@pytest.fixture
def netcdf(tmp_path):
    return write_netcdf(tmp_path / "in.nc", DATA)


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format(tmp_path, kind):
    path = WRITERS[kind](tmp_path / "in", DATA)
    assert reduce_to_json(path, "--stat sum --stat max --axis 1") == {
        "sum": DATA.sum(1).tolist(),
        "max": DATA.max(1).tolist(),
    }


def test_every_statistic(tmp_path):
    data = volume((3, 4), "f8")
    flags = " ".join(f"--stat {name}" for name in STATISTICS)
    found = reduce_to_json(write_npy(tmp_path / "in", data), f"{flags} --axis 0")
    assert list(found) == list(STATISTICS)
    for name, values in found.items():
        expected = getattr(np if hasattr(np, name) else mgreduce, name)(data, axis=0)
        np.testing.assert_allclose(values, expected, rtol=1e-13, err_msg=name)


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_range_of_signed_integers_does_not_wrap(tmp_path, bits):
    ends = np.array([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1], f"i{bits // 8}")
    finished = run("reduce", write_npy(tmp_path / "in", ends), "--stat=ptp")
    assert (finished.out.split(), finished.err) == (["ptp", str(2**bits - 1)], "")


def test_default_statistics_skip_nan(tmp_path):
    path = write_npy(tmp_path / "in", np.array([1, np.nan, 3]))
    assert reduce(path) == "count    2\nnanmin   1.0\nnanmax   3.0\nnanmean  2.0\nnanstd   1.0\n"


@pytest.mark.parametrize("dtype", ["?", "u1", "c8"])
def test_default_statistics_suit_any_dtype(tmp_path, dtype):
    found = reduce_to_json(write_npy(tmp_path / "in", np.array([0, 1], dtype)))
    assert (found["count"], found["nanstd"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("flags", "axes"),
    [
        ("", None),
        ("--axis Z", 0),
        ("--axis -1", 2),
        ("--axis x --axis 0", (0, 2)),
        ("--axis x --axis y --axis z", None),
    ],
)
def test_axes(netcdf, flags, axes):
    assert reduce_to_json(netcdf, f"--stat sum {flags}") == {"sum": DATA.sum(axes).tolist()}


def test_ddof_and_reproducible(tmp_path):
    data = np.random.default_rng(0).normal(size=(50, 41)) * 10.0 ** np.arange(-20, 21)
    path = write_npy(tmp_path / "in", data)
    assert reduce_to_json(path, "--stat var --ddof 1")["var"] == pytest.approx(data.var(ddof=1))
    sums = [reduce(path, "--stat sum --reproducible", chunk_size=size) for size in ("1kB", "1MB")]
    assert sums[0] == sums[1]


def test_weights(tmp_path):
    data, area = volume((3, 4, 5), "f8"), 1 + volume((5, 4), "f8")
    path = write_netcdf(tmp_path / "in.nc", data)
    with pytest.importorskip("netCDF4").Dataset(path, "a") as dataset:
        dataset.createVariable("area", "f8", ("x", "y"))[:] = area
        dataset.createDimension("other", 5)
        dataset.createVariable("stray", "f8", ("other",))[:] = 1
        dataset["z"][:], dataset["z"].units = [0, 1, np.float32(np.pi / 2)], "radians"
    for text, weights in {
        "area": area.T,
        "cos(y)": np.cos(np.radians([0, 10, 20, 30]))[:, None],
        "cos(z)": np.cos([0, 1, np.pi / 2])[:, None, None],
    }.items():
        weights = np.broadcast_to(weights, data.shape)
        for flag, axis in {"": None, "--axis x --axis z": (0, 2)}.items():
            found = reduce_to_json(path, f"--var field --stat mean --weights {text} {flag}")
            np.testing.assert_allclose(found["mean"], np.average(data, axis, weights), rtol=1e-13)
    assert re.search("--weights .* area", refusal(path, "--var field --weights cos(lat)"))
    assert "don't line up" in refusal(path, "--var field --weights stray")
    assert "none of max" in refusal(path, "--var field --weights area --stat max")


def test_weights_on_a_square_grid_with_few_names(tmp_path):
    data, lat = volume((3, 4, 4), "f8"), np.array([0.0, 30, 60, 80])
    path = write_hdf5(tmp_path / "in.h5", data, "v")
    with pytest.importorskip("h5py").File(path, "a") as file:
        file["lat"], file["plain"], file["scale"], file["zero"] = lat, lat, lat, np.zeros((4, 4))
        file["v"].dims[1].label = file["scale"].dims[0].label = "lat"
    expected = np.average(data, weights=np.broadcast_to(lat[:, None], data.shape))
    for name in ("lat", "scale"):
        found = reduce_to_json(path, f"--var v --stat mean --weights {name}")
        assert found["mean"] == pytest.approx(expected)
    assert "fit several axes" in refusal(path, "--var v --stat mean --weights plain")
    found = reduce_to_json(path, "--var v --stat sum,nansum,max --weights lat")
    assert found["sum"] == found["nansum"] == pytest.approx((data * lat[:, None]).sum())
    assert found["max"] == data.max()
    assert "prod takes no --weights" in refusal(path, "--var v --stat sum,prod --weights lat")
    assert "sum to zero" in refusal(path, "--var v --stat average --weights zero")


def test_reproducible_suits_the_default_statistics(tmp_path):
    path = write_npy(tmp_path / "in", volume(dtype="f4"))
    found = reduce_to_json(path, "--reproducible")
    assert list(found) == ["count", "nanmin", "nanmax", "nanmean", "nanstd"]
    assert "--reproducible doesn't" in refusal(path, "--reproducible --stat skew")


def test_odd_paths(npy, monkeypatch):
    monkeypatch.chdir(npy.parent)
    reduce(npy, "--stat max --axis 0 -o ~draft.npy")
    assert reduce_to_json("~draft.npy", "--stat max") == {"max": DATA.max()}


def test_raw_binary(tmp_path):
    path = tmp_path / "dump.bin"
    path.write_bytes(bytes(7) + DATA.astype(">i2").tobytes())
    layout = "--dtype >i2 --offset 7 --stat sum --shape"
    assert reduce_to_json(path, layout, "5,20,37") == {"sum": DATA.sum()}
    assert "dump.bin" in refusal(path, layout, "5000000x20000x37")
    assert "if --shape and --dtype are given" in refusal(path)
    assert "both --shape and --dtype" in refusal(path, "--shape 5")
    assert "dtype" in refusal(path, "--shape 5 --dtype int13")
    assert re.search("1,480 bytes.*--shape.*--raw", refusal(path, layout, "4,20,37"))
    assert reduce_to_json(path, layout, "4,20,37", "--raw") == {"sum": DATA[:4].sum()}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([2**64 - 1, 2**53 + 1], "u8"), [2**64 - 1, 2**53 + 1]),
        (np.array([np.nan, np.inf, -np.inf, 0.5], "f2"), ["NaN", "Infinity", "-Infinity", 0.5]),
        (np.array([0.1], "f4"), [float(np.float32(0.1))]),
        (np.array([complex(1, -np.inf)]), [{"real": 1, "imag": "-Infinity"}]),
        (np.zeros((2, 0)), [[], []]),
        (np.array(3), 3),
    ],
)
def test_json_values(tmp_path, values, expected):
    path = write_npy(tmp_path / "in", values[None])
    assert reduce_to_json(path, "--stat sum --axis 0") == {"sum": expected}


@pytest.mark.parametrize("shape", [(70_000,), (2, 70_000), (300, 5, 50)])
def test_long_json(tmp_path, shape):
    data = volume((1, *shape))
    found = reduce_to_json(write_npy(tmp_path / "in", data), "--stat max --axis 0")
    assert found == {"max": data[0].tolist()}


def test_table_shows_coordinates(netcdf):
    header, *rows = map(str.split, reduce(netcdf, "--stat sum --axis y --axis x").splitlines())
    assert header == ["z", "sum"]
    assert rows == [[f"{10 * z}.0", str(plane.sum())] for z, plane in enumerate(DATA)]


def test_long_table_shows_its_ends(npy):
    *table, note = reduce(npy, "--stat sum --axis 1", chunk_size="500B").splitlines()
    assert "185 rows" in note
    header, *rows = map(str.split, table)
    assert (header, rows.pop(10)) == (["axis_0", "axis_2", "sum"], ["..."] * 3)
    expected = [[*index, total] for index, total in np.ndenumerate(DATA.sum(1))]
    assert np.array(rows, int).tolist() == expected[:10] + expected[-10:]


def test_names_stay_plain_on_the_terminal(tmp_path):
    path = write_hdf5(tmp_path / "in\x1b[2J", DATA, "a\x1b[2J")
    with pytest.importorskip("h5py").File(path, "a") as file:
        file["a\x1b[2J"].dims[0].label = "\x1b]0;title\x07"
    for text in (
        reduce(path, "--axis 1 --axis 2"),
        refusal(path, "--axis q"),
        refusal(path, "--var q"),
        run("info", path).out,
    ):
        assert r"\x1b" in text
        assert text.replace("\n", "").isprintable()


def test_a_warning_is_one_line(tmp_path):
    path = write_npy(tmp_path / "in", np.full((2, 600), np.nan))
    finished = run("reduce", path, "--stat=nanmean", "--axis=0", "--json", chunk_size="1kB")
    assert (finished.status, finished.err) == (0, "mgreduce: warning: Mean of empty slice\n")


@pytest.mark.parametrize("kind", ["npy", "hdf5-gzip", "netcdf3", "tiff", "nifti-gzip", "mrc"])
def test_truncated_file(tmp_path, kind):
    path = WRITERS[kind](tmp_path / "scan", DATA)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert str(path) in refusal(path)


def test_other_bad_files(tmp_path):
    assert "absent.tif does not exist" in refusal(tmp_path / "absent.tif")
    (tmp_path / "a.npy").write_bytes(pickle.dumps(DATA))
    np.save(tmp_path / "b.npy", np.array([{}]))
    for name in ("a.npy", "b.npy"):
        assert re.search(f"{name}.*pickle", refusal(tmp_path / name))
    np.save(tmp_path / "records.npy", np.zeros(3, "i4,f4"))
    said = refusal(tmp_path / "records.npy")
    assert said.endswith("records.npy cannot be reduced: 'data' holds records, not numbers\n")
    np.save(tmp_path / "nan.npy", [np.nan])
    assert "All-NaN" in refusal(tmp_path / "nan.npy", "--stat nanargmax")


def test_too_many_chunks(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "in", shape=(10**9, 10**9), chunks=(10, 10), dtype="u1")
    assert "the limit is" in refusal(tmp_path / "in")


def test_unknown_axis_lists_the_choices(netcdf, npy):
    choices = "in.nc has no axis 'time': set --axis to one of 0 or z, 1 or y, 2 or x"
    assert choices in refusal(netcdf, "--axis time")
    assert "one of 0, 1, 2" in refusal(npy, "--axis 3")
    assert "twice" in refusal(netcdf, "--axis z --axis 0")


def test_variables(tmp_path):
    path = write_hdf5(write_hdf5(tmp_path / "in.h5", DATA, "a"), DATA + 1, "b")
    assert "in.h5 holds several variables: set --var to one of a, b" in refusal(path)
    assert "no variable 'c': set --var to one of a, b" in refusal(path, "--var c")
    assert reduce_to_json(path, "--var b --stat min") == {"min": 1}


def test_missing_extra(netcdf, npy, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "zarr", None)
    advice = 'pip install "mgreduce[files]"'
    assert advice in refusal(netcdf)
    assert advice in refusal(npy, "-o", npy.with_name("out.zarr"))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--stat mode", "nanmean"),
        ("--stat p", "such as p95"),
        ("--stat p101", "[0, 100], and p101 isn't"),
        ("--stat cov", "the command reads one"),
        ("--gpus 0", "1 or more"),
        ("--gpus 1 --scheduler x", "not allowed with"),
        ("--shape 3,-1", "not a shape"),
    ],
)
def test_usage_errors(capsys, flags, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["reduce", "in.npy", *flags.split()])
    assert complaint in capsys.readouterr().err


def test_percentiles_take_no_weights(netcdf):
    assert "p95 takes no --weights" in refusal(netcdf, "--stat mean --stat p95 --weights x")


def test_impossible_devices(npy, monkeypatch):
    monkeypatch.setattr(workers, "visible_gpus", lambda: ["0", "1"])
    assert "--gpus 3 asks for more GPUs than the 2 visible" in refusal(npy, "--gpus 3")
    assert "contradicts" in refusal(npy, "--gpus 1 --device cpu")
    monkeypatch.setattr(workers, "visible_gpus", list)
    for flag in ("--gpus 1", "--device gpu"):
        assert f"{flag} needs an NVIDIA GPU" in refusal(npy, flag)


def test_a_small_file_starts_no_cluster(npy, monkeypatch):
    monkeypatch.setattr(workers, "visible_gpus", lambda: ["0"])
    monkeypatch.setattr(distributed.Client, "__init__", None)
    monkeypatch.setattr(distributed.LocalCluster, "__init__", None)
    assert reduce_to_json(npy, "--stat sum") == {"sum": DATA.sum()}


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["--device gpu", "--gpus 1"])
def test_on_a_gpu(npy, flag):
    assert reduce_to_json(npy, f"--stat sum --axis 0 {flag}") == {"sum": DATA.sum(0).tolist()}
