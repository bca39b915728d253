"""The command on several files, on patterns, and on a server at loopback."""

import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from command_line import reduce, reduce_to_json, refusal, run
from numpy.testing import assert_allclose
from sample_files import volume, write_npy, write_zarr

xarray = pytest.importorskip("xarray")

DATA = volume((6, 8, 10))
KEY = '--storage-option=headers={"Key": "a=secret"}'


@pytest.fixture
def years(tmp_path):
    """A file for each, with its own epoch, and names that are out of order."""
    times = xarray.date_range("2001-01-15", periods=36, freq="30D")
    values = np.random.default_rng(4).random((36, 2))
    field = xarray.DataArray(values, {"time": times, "lat": [0.0, 60]}, name="rain")
    for name, (year, part) in zip("cab", field.groupby("time.year"), strict=True):
        encoding = {"time": {"units": f"days since {year}-01-01"}}
        part.to_netcdf(tmp_path / f"{name}.nc", encoding=encoding)
    return field


class Guarded(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Key"] != "a=secret":
            self.send_error(403)
        elif self.path.startswith("/failing.zarr/c/"):
            self.send_error(500)
        else:
            super().do_GET()

    def log_message(self, *details):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("aiohttp")
    folder = tmp_path_factory.mktemp("served")
    for name, values in {"in": DATA, "failing": DATA, "labels": DATA[0] % 2}.items():
        write_zarr(folder / f"{name}.zarr", values, chunks=(4,) * values.ndim)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=folder)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_climatology_of_files_with_their_own_epochs(years, tmp_path):
    flags, out = (
        "--by time.month --axis time,lat --weights cos(lat) --stat mean",
        tmp_path / "o.zarr",
    )
    reduce(tmp_path / "*.nc", flags, "-o", out)
    expected = years.weighted(np.cos(np.radians(years.lat))).mean("lat").groupby("time.month")
    xarray.testing.assert_allclose(xarray.load_dataset(out)["mean"], expected.mean())


def test_several_names_give_dates_in_order(years, tmp_path):
    names = sorted(tmp_path.iterdir())
    printed = run("reduce", *names, "--stat=max", "--axis=lat", "--select=time=10:").out
    dates, maxima = zip(*map(str.split, printed.splitlines()[1:]), strict=True)
    assert list(dates) == years.time[10:].dt.strftime("%Y-%m-%d").values.tolist()
    assert_allclose(np.array(maxima, float), years[10:].max("lat"))
    assert "(36, 2)" in run("info", *names).out


def test_slices_and_their_labels_stack(tmp_path):
    for number, plane in enumerate(DATA, 7):
        write_npy(tmp_path / f"slice{number}.npy", plane)
        write_npy(tmp_path / f"label{number}.npy", plane % 2)
    flags = "--stat sum --select 0=2: --by"
    found = reduce_to_json(tmp_path / "slice*.npy", flags, tmp_path / "label*.npy")
    assert found["sum"] == [DATA[2:][DATA[2:] % 2 == own].sum() for own in (0, 1)]


def test_no_joined_file_is_replaced(years, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        assert "the input" in refusal(tmp_path / "*.nc", "--select time=0 --force -o", path)
    assert "matches no file" in refusal(tmp_path / "*.h5", "--force -o", tmp_path / "a.nc")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_storage_options_reach_the_input_and_its_labels(server):
    found = reduce_to_json(f"{server}/in.zarr", "--stat sum", KEY, f"--by={server}/labels.zarr")
    assert found["sum"] == [DATA[:, DATA[0] % 2 == own].sum() for own in (0, 1)]
    assert str(DATA.shape) in run("info", f"{server}/in.zarr", KEY).out


def test_remote_failures_show_no_secret_and_replace_nothing(server, tmp_path):
    (out := tmp_path / "out.csv").write_text("old")
    address = f"{server}/in.zarr?token=secret"
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        for complaint, name, *flags in [
            ("refused", f"http://me:secret@127.0.0.1:{held.getsockname()[1]}/in.zarr"),
            ("403", address),
            ("500", f"{server}/failing.zarr", KEY),
            ("selects nothing", address, KEY, "--select=0=6"),
            ("is no file", address, KEY, f"--by={server}/absent.zarr?token=secret"),
            ("reduced axis", address, KEY, f"--by={server}/labels.zarr?token=secret", "--axis=0"),
        ]:
            said = refusal(name, "--force -o", out, *flags)
            assert complaint in said and "secret" not in said, said
    assert (out.read_text(), list(tmp_path.iterdir())) == ("old", [out])
