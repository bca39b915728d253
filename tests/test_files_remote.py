"""Zarr in a zip, and on a web server that the tests start on loopback."""

import json
import pickle
import shutil
import socket
import struct
import threading
import time
import traceback
import zipfile
from base64 import b64encode
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from sample_files import WRITERS, volume, write_npy, write_zarr

import mgreduce
from mgreduce import describe, open_volume
from mgreduce._files import UnreadableFileError, addresses, open_labelled

zarr = pytest.importorskip("zarr")
xarray = pytest.importorskip("xarray")
pytest.importorskip("aiohttp")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DATA = volume()
KINDS = [kind for kind in WRITERS if "zarr" in kind]
SECRET = "hunter2"


class Handler(SimpleHTTPRequestHandler):
    """Serves byte ranges too, and does what the server's `faults` say for a path's ending.

    A list of faults gives one for each request, until it is empty.
    """

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.asked.append(path)
        fault = next((kind for end, kind in server.faults.items() if str(path).endswith(end)), None)
        if isinstance(fault, list):
            fault = fault.pop(0) if fault else None
        if server.password and server.password not in f"{self.path} {self.headers}":
            return self.send_error(401)
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "dropped":
            return None
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.connection.close()
        if not path.is_file():
            return super().do_GET() if server.lists else self.send_error(404)
        body, status = path.read_bytes(), 200
        if (wanted := self.headers["Range"]) and fault != "no ranges":
            first, last = wanted.removeprefix("bytes=").split("-")
            if first and fault == "gone after its index":
                return self.send_error(404)
            body, status = body[int(first) : int(last) + 1] if first else body[-int(last) :], 206
        self.send_response(status)
        if fault not in ("cut with no length", "empty"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        kept = {"cut": len(body) - 9, "cut with no length": len(body) - 9, "empty": 0}
        self.wfile.write(body[: kept.get(fault)])


class S3Handler(Handler):
    """The server's folders are buckets. Only downloads meet its faults."""

    def do_HEAD(self):
        path = Path(self.translate_path(self.path))
        self.answer(
            200 if path.is_file() else 404, b"", path.stat().st_size if path.exists() else 0
        )

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        if "list-type" not in query:
            return super().do_GET()
        [prefix] = query.get("prefix", [""])
        entries = []
        for path in Path(self.translate_path(self.path), prefix).glob("*"):
            key, size = prefix + path.name, path.stat().st_size
            if path.is_dir():
                entries.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
            else:
                entries.append(f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>")
        body = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()
        return self.answer(200, body, len(body))

    def send_error(self, code):
        body = f"<Error><Code>{'NoSuchKey' if code == 404 else code}</Code></Error>".encode()
        self.answer(code, body, len(body))

    def answer(self, status, body, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(handler, folder):
    with Server(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.faults, server.lists, server.password, server.asked = {}, False, None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(tmp_path):
    with serving(Handler, tmp_path) as server:
        yield server


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A server whose `options` keep s3fs from asking any other address, for credentials either."""
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(S3Handler, tmp_path) as server:
        server.options = {"anon": True, "endpoint_url": server.url}
        yield server


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(addresses, "FIRST_WAIT_SECONDS", 0)


def zipped(folder, with_folder=False):
    inside = {"root_dir": folder.parent, "base_dir": folder.name}
    return Path(
        shutil.make_archive(folder, "zip", **inside if with_folder else {"root_dir": folder})
    )


def write_dataset(path, start=0, **options):
    days = xarray.Variable("time", np.arange(start, start + 5), {"units": "days since 2000-01-01"})
    values = np.where(DATA == 7, np.nan, DATA / 2 + start)
    dataset = xarray.Dataset({"sea #1": (("time", "y", "x"), values)}, {"time": days})
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": (2, 20, 37)}
    dataset.to_zarr(path, encoding={"sea #1": packing}, **options)
    return values


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_reads_the_same_in_a_zip_and_from_a_server(tmp_path, server, kind):
    folder = WRITERS[kind](tmp_path / "scan.zarr", DATA)
    if "ome" in kind:
        assert list(describe(f"{server.url}/scan.zarr").variables) == ["0", "1"]
        zarr.open_group(folder / "labels").attrs["labels"] = ["cells"]
    for name in (zipped(folder, with_folder="2" in kind), f"{server.url}/scan.zarr"):
        assert describe(name) == describe(folder)
        array = pickle.loads(pickle.dumps(open_volume(name)))
        np.testing.assert_array_equal(array, DATA)
        np.testing.assert_array_equal(mgreduce.sum(array[1:, 3:], axis=0), DATA[1:, 3:].sum(axis=0))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("consolidated", [True, False])
def test_groups_keep_their_conventions(tmp_path, server, zarr_format, consolidated):
    values = write_dataset(tmp_path / "a.zarr", zarr_format=zarr_format, consolidated=consolidated)
    if not consolidated:
        with pytest.raises(UnreadableFileError, match=r"cannot be listed.*address of one array"):
            describe(f"{server.url}/a.zarr")
        np.testing.assert_array_equal(open_volume(f"{server.url}/a.zarr/time"), range(5))
        server.lists = True
    for name in (Path(f"{server.url}/a.zarr/"), zipped(tmp_path / "a.zarr")):
        found = open_labelled(name)
        np.testing.assert_array_equal(found.array, values)
        np.testing.assert_array_equal(found.coordinates[0].values, range(5))
        assert found.files == ({name} if name.suffix == ".zip" else set())


def test_remote_zipped_and_local_stores_join(tmp_path, server):
    values = [write_dataset(tmp_path / name, 5 * n) for n, name in enumerate("cba")]
    names = [f"{server.url}/a", zipped(tmp_path / "b"), (tmp_path / "c").as_uri()]
    np.testing.assert_array_equal(open_volume(names), np.concatenate(values))


def test_any_protocol_of_fsspec(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    values = write_dataset(tmp_path / "a.zarr", consolidated=False)
    memory.put(str(tmp_path / "a.zarr"), "/mgreduce-test", recursive=True)
    try:
        np.testing.assert_array_equal(open_volume("memory://mgreduce-test"), values)
    finally:
        memory.rm("/mgreduce-test", recursive=True)


@pytest.mark.parametrize("index", [None, "start", "end"])
def test_an_absent_chunk_or_shard_is_the_fill_value(tmp_path, server, index):
    shards = index and {"shape": (4, 16, 32), "index_location": index}
    folder = write_zarr(tmp_path / "a", DATA, fill_value=-5, shards=shards)
    (folder / "c/0/0/0").unlink()
    expected = zarr.open_array(folder)[...]
    assert (expected[:2, :8, :16] == -5).all()
    for name in (f"{server.url}/a", zipped(folder)):
        for chunks in ("auto", (2, 20, 37)):
            np.testing.assert_array_equal(open_volume(name, chunks=chunks), expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_that_has_gone_is_not_all_fill(tmp_path, server, zarr_format):
    write_dataset(tmp_path / "a", zarr_format=zarr_format)
    array = open_volume(f"{server.url}/a")
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(UnreadableFileError, match="the array has gone"):
        mgreduce.nansum(array).compute()


@pytest.mark.parametrize(("written", "stated"), ["/.", "./"])
@pytest.mark.parametrize("inside", ["", "scan.v1"])
def test_chunks_under_the_other_separator_are_not_fill(tmp_path, server, written, stated, inside):
    zarr.open_group(tmp_path / "a", mode="w", zarr_format=2)
    encoding = {"name": "v2", "separator": written}
    folder = write_zarr(tmp_path / "a" / inside, DATA, 2, chunk_key_encoding=encoding)
    (folder / written.join("000")).unlink()
    server.lists = True
    for name in (f"{server.url}/a", zipped(tmp_path / "a")):
        assert mgreduce.sum(open_volume(name)[:2, :8, :16]).compute() == 0
    metadata = json.loads((folder / ".zarray").read_text()) | {"dimension_separator": stated}
    (folder / ".zarray").write_text(json.dumps(metadata))
    for name in (f"{server.url}/a", zipped(tmp_path / "a")):
        with pytest.raises(UnreadableFileError, match=f'"dimension_separator": "{written}"'):
            open_volume(name).compute()


def test_a_failure_ends_the_downloads(tmp_path, server):
    write_zarr(tmp_path / "a", DATA, chunks=(1, 1, 20))
    array, server.faults = open_volume(f"{server.url}/a"), {"c/0/0/0": 403}
    with pytest.raises(UnreadableFileError, match="403"):
        array.compute()
    asked = len(server.asked)
    time.sleep(0.3)
    assert len(server.asked) <= asked + zarr.config.get("async.concurrency")


def test_steps_pass_over_chunks(tmp_path, server):
    write_zarr(tmp_path / "a", values := volume((9, 200, 200)), chunks=(1, 200, 200))
    array = open_volume(f"{server.url}/a")
    server.asked.clear()
    assert mgreduce.sum(array[::4]).compute() == values[::4].sum()
    assert sorted(server.asked) == [tmp_path / f"a/c/{z}/0/0" for z in (0, 4, 8)]


def write_zip(folder, prefix="", separator="/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path := folder.with_suffix(".zip"), "w", compression) as archive:
        for file in filter(Path.is_file, folder.rglob("*")):
            name = prefix + separator.join(file.relative_to(folder).parts)
            archive.writestr(name, file.read_bytes())
    return path


@pytest.mark.parametrize(("prefix", "separator"), [("", "\\"), ("a\\", "\\"), ("/", "/")])
def test_spellings_of_names_in_a_zip(tmp_path, prefix, separator):
    path = write_zip(write_zarr(tmp_path / "a", DATA), prefix, separator)
    np.testing.assert_array_equal(open_volume(path), DATA)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zipped_shard_is_not_read_again_for_each_chunk(tmp_path, monkeypatch, compression):
    folder = write_zarr(tmp_path / "a", DATA, shards=(6, 24, 48))
    array, opened, read = (
        open_volume(write_zip(folder, compression=compression)),
        [],
        zipfile.ZipFile.open,
    )
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *a: opened.append(a) or read(*a))
    np.testing.assert_array_equal(array[1:4, 3:], DATA[1:4, 3:])
    assert len(opened) == (compression == zipfile.ZIP_DEFLATED)


def test_references_to_chunks(tmp_path):
    folder = write_zarr(tmp_path / "a", DATA, zarr_format=2)
    options = {"fo": {file.name: [str(file)] for file in folder.iterdir()}}
    np.testing.assert_array_equal(
        array := open_volume("reference://", storage_options=options), DATA
    )
    (folder / "0.0.0").unlink()
    with pytest.raises(UnreadableFileError, match=r"0.0.0 cannot be read"):
        array.compute()


ENCODINGS = {
    "zstd": {},
    "blosc": {"compressors": zarr.codecs.BloscCodec()},
    "plain": {"compressors": None},
    "shards": {"shards": (4, 16, 32)},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_failed_download_is_never_the_fill_value(tmp_path, server, encoding):
    write_zarr(tmp_path / "a", DATA[:4, :16, :32], **ENCODINGS[encoding])
    array = open_volume(f"{server.url}/a")
    for fault in (500, 403, "dropped", "cut", "cut with no length", "empty"):
        server.faults = {"c/0/0/0": fault}
        said = f"/a/c/0/0/0 cannot be read: .* {fault} " if isinstance(fault, int) else "/a"
        for part in (array, array[:1, :8, :8]):
            with pytest.raises(UnreadableFileError, match=server.url + said):
                mgreduce.sum(part).compute()
    server.faults = {}
    assert mgreduce.sum(array).compute() == DATA[:4, :16, :32].sum()


@pytest.mark.parametrize(
    ("fault", "message"), [("no ranges", "ignores byte ranges"), ("gone after its index", "gone")]
)
def test_a_part_of_a_shard_that_fails(tmp_path, server, fault, message):
    write_zarr(tmp_path / "a", DATA, **ENCODINGS["shards"])
    server.faults = {"c/0/0/0": fault}
    with pytest.raises(UnreadableFileError, match=message):
        mgreduce.sum(open_volume(f"{server.url}/a")[:2, :8, :16]).compute()


@pytest.mark.parametrize("fault", [429, 500, 503, "dropped", "reset", "cut"])
@pytest.mark.parametrize("encoding", ["zstd", "shards"])
def test_a_passing_failure_is_tried_again(tmp_path, server, encoding, fault):
    write_zarr(tmp_path / "a", DATA, **ENCODINGS[encoding])
    # In a shard, the index fails first, and then the chunk.
    in_chunk = [fault] * 3 + [None, fault, fault] * (encoding == "shards")
    server.faults = {"zarr.json": [fault] * 3, "c/0/0/0": in_chunk}
    total = mgreduce.sum(open_volume(f"{server.url}/a")[:2, :8, :16])
    assert total.compute() == DATA[:2, :8, :16].sum()
    assert not any(server.faults.values())


@pytest.mark.parametrize(("status", "requests"), [(503, 5), (429, 5), (403, 1), (400, 1)])
def test_attempts_are_few_and_ever_further_apart(tmp_path, server, monkeypatch, status, requests):
    monkeypatch.undo()
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    server.faults = {"zarr.json": status}
    with pytest.raises(UnreadableFileError, match=f"the server answers {status}"):
        open_volume(f"{server.url}/a")
    assert len(server.asked) == requests == len(waits) + 1
    assert waits == sorted(set(waits)) and sum(waits) < 5


def test_an_error_for_a_chunk_inside_a_shard_is_named(tmp_path, server):
    write_zarr(tmp_path / "a", DATA, **ENCODINGS["shards"])
    server.faults = {"c/0/0/0": [None, 403]}
    with pytest.raises(UnreadableFileError, match=r"c/0/0/0 cannot be read: .* 403") as raised:
        mgreduce.sum(open_volume(f"{server.url}/a")[:2, :8, :16]).compute()
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize("index", [None, "start", "end"])
def test_chunks_and_shards_on_s3(tmp_path, s3, index):
    shards = index and {"shape": (4, 16, 32), "index_location": index}
    folder = write_zarr(tmp_path / "bucket/a", DATA, fill_value=-5, shards=shards)
    (folder / "c/1/0/0").unlink()
    expected = zarr.open_array(folder)[...]
    array = open_volume("s3://bucket/a", storage_options=s3.options)
    np.testing.assert_array_equal(array, expected)
    assert mgreduce.sum(array[1:, 9:12]).compute() == expected[1:, 9:12].sum()


def test_a_failure_on_s3_is_retried_or_named(tmp_path, s3):
    write_zarr(tmp_path / "bucket/a", DATA, chunks=DATA.shape)
    array = open_volume("s3://bucket/a", storage_options=s3.options)
    s3.faults = {"c/0/0/0": [503, None, 400]}
    np.testing.assert_array_equal(array, DATA)
    with pytest.raises(UnreadableFileError, match=r"c/0/0/0 cannot be read: .* 400 Bad Request"):
        array.compute()


def test_an_old_listing_of_s3_hides_nothing(tmp_path, s3):
    group = zarr.open_group(tmp_path / "bucket/a", mode="w", zarr_format=2)
    stored = group.create_array("first", shape=DATA.shape, dtype=DATA.dtype)
    assert list(describe("s3://bucket/a", storage_options=s3.options).variables) == ["first"]
    pytest.importorskip("fsspec").filesystem("s3", **s3.options).ls("bucket/a/first")
    stored[...] = DATA
    group.create_array("second", data=DATA + 1)
    for name, values in (("first", DATA), ("second", DATA + 1)):
        array = open_volume("s3://bucket/a", var=name, storage_options=s3.options)
        np.testing.assert_array_equal(array, values)


def test_metadata_that_fails_to_download_is_an_error(tmp_path, server):
    write_dataset(tmp_path / "a", zarr_format=2, consolidated=False)
    server.lists, server.faults = True, {"#1/.zattrs": 503}
    with pytest.raises(UnreadableFileError, match=r"#1/.zattrs cannot be read: .* 503"):
        describe(f"{server.url}/a")


def test_addresses_that_hold_no_store(tmp_path, server):
    write_npy(tmp_path / "a.npy", DATA)
    for name in ("absent.zarr", "a.npy"):
        with pytest.raises(FileNotFoundError, match=f"{name} does not exist, or is no Zarr folder"):
            open_volume(f"{server.url}/{name}")
    with pytest.raises(ValueError, match="only Zarr is read: leave out shape, dtype"):
        open_volume(f"{server.url}/a.npy", shape=(3,), dtype="u1")
    with pytest.raises(UnreadableFileError, match="chains several addresses"):
        open_volume(f"simplecache::{server.url}/a.zarr")
    for name in (server.url.replace("http", "ftp"), f"simplecache://{server.url}"):
        with pytest.raises(UnreadableFileError, match="takes a failed download for an absent"):
            open_volume(name)
    with pytest.raises(UnreadableFileError, match="does not offer HTTPS"):
        open_volume(server.url.replace("http", "https"))
    with pytest.raises(UnreadableFileError, match="Protocol not known: htp"):
        open_volume(server.url.replace("http", "htp"))
    with pytest.raises(UnreadableFileError, match="storage options are not those of its protocol"):
        open_volume(server.url, storage_options={"anon": True})


def test_an_unreachable_address(monkeypatch):
    monkeypatch.setattr(addresses, "SILENT_SECONDS", 0.2)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}/a.zarr"
        with pytest.raises(UnreadableFileError, match=f"{url}.* (Connection refused|in time)"):
            open_volume(url)
        held.listen()
        with pytest.raises(UnreadableFileError, match=f"{url}.* does not answer in time"):
            open_volume(url)
        monkeypatch.undo()
        started = time.monotonic()
        with pytest.raises(UnreadableFileError, match="does not answer in time"):
            open_volume(url, storage_options={"timeout": 0.2})
        assert time.monotonic() - started < addresses.SILENT_SECONDS


@pytest.mark.parametrize("place", ["options", "user", "query"])
def test_credentials_are_used_and_never_shown(tmp_path, server, place):
    write_zarr(tmp_path / "a", DATA)
    url, options, server.password = f"{server.url}/a", None, SECRET
    if place == "options":
        options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    elif place == "user":
        url = url.replace("//", f"//me:{SECRET}@")
        server.password = b64encode(f"me:{SECRET}".encode()).decode()
    else:
        url += f"?signature={SECRET}"
    with pytest.raises(UnreadableFileError, match="401 Unauthorized"):
        open_volume(f"{server.url}/a")
    found = open_labelled(url, storage_options=options)
    total = mgreduce.sum(found.array)
    assert total.compute() == DATA.sum()
    shown = list(map(repr, (found, found.contents, dict(total.dask), dict(found.array.dask))))
    for fault in (500, "dropped"):
        server.faults = {"c/0/0/0": fault, "zarr.json": fault}
        for fail in (total.compute, partial(describe, url, storage_options=options)):
            with pytest.raises(UnreadableFileError) as raised:
                fail()
            assert raised.value.__context__ is None
            shown += traceback.format_exception(raised.value)
    assert SECRET not in "".join(shown)


def test_pickles_are_refused_everywhere(tmp_path, server):
    folder = write_zarr(tmp_path / "a", DATA, zarr_format=2)
    metadata = json.loads((folder / ".zarray").read_text()) | {"filters": [{"id": "pickle"}]}
    (folder / ".zarray").write_text(json.dumps(metadata))
    for name in (f"{server.url}/a", zipped(folder)):
        with pytest.raises(UnreadableFileError, match="pickled"):
            open_volume(name)


def test_a_damaged_changed_or_deleted_zip(tmp_path):
    with zarr.storage.ZipStore(path := tmp_path / "a.zip", mode="w") as store:
        write_zarr(store, DATA, compressors=None)
    array, whole = open_volume(path), path.read_bytes()
    np.testing.assert_array_equal(array, DATA)
    at = whole.index(DATA[:2, :8, :16].tobytes())
    path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :] + b"\0")
    with pytest.raises(UnreadableFileError, match=r"a.zip is truncated or damaged.*CRC"):
        open_volume(path).compute()
    with pytest.raises(UnreadableFileError, match=r"a.zip has changed"):
        array.compute()
    path.write_bytes(whole[:-100])
    with pytest.raises(UnreadableFileError, match="zip archive that is truncated"):
        open_volume(path)
    path.unlink()
    with pytest.raises(UnreadableFileError, match=r"a.zip does not exist"):
        array.compute()
