"""`open_volume` on .npy files. NumPy's own loader is the oracle."""

import os
import pickle
import re
from pathlib import Path

import dask
import numpy as np
import pytest
from dask.array.core import slices_from_chunks
from dask.blockwise import Blockwise
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from mgreduce import local_cluster, open_volume
from mgreduce._files.errors import UnreadableFileError

VOLUME = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
PADDED_RECORD = np.dtype([("tag", "u1"), ("mass", ">f8"), ("speed", "<f4", (3,))], align=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "volume.npy"


def write_header(path, header, data=b""):
    text = header.encode("latin1")
    path.write_bytes(b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + data)


def header_of(descr="'<f4'", order="False", shape="(2,)"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}\n"


def assert_reads_as_numpy_does(path, **options):
    expected = np.load(path)
    volume = open_volume(path, **options)
    actual = np.asarray(volume.compute(scheduler="sync"))
    assert volume.shape == actual.shape == expected.shape
    assert volume.dtype == expected.dtype.newbyteorder("=")
    assert volume.to_delayed().flat[0].compute(scheduler="sync").dtype == volume.dtype
    np.testing.assert_array_equal(actual, expected)


def assert_refused(path, cause):
    with pytest.raises(UnreadableFileError, match=cause) as caught:
        open_volume(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


@settings(deadline=None, max_examples=60)
@given(
    shape=npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5),
    dtype=st.sampled_from(["?", "u1", ">i2", "<i8", ">f2", "<f4", ">f8", ">c8", ">M8[s]", ">U3"]),
    order=st.sampled_from("CF"),
    data=st.data(),
)
def test_any_array_in_any_chunks(tmp_path_factory, shape, dtype, order, data):
    path = tmp_path_factory.getbasetemp() / "drawn.npy"
    np.save(path, np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype, order=order))
    cuts = [sorted(data.draw(st.lists(st.integers(0, n), max_size=2))) for n in shape]
    chunks = tuple(tuple(np.diff([0, *at, n]).tolist()) for at, n in zip(cuts, shape, strict=True))
    assert_reads_as_numpy_does(path, chunks=chunks)
    with dask.config.set({"array.chunk-size": data.draw(st.integers(16, 400))}):
        assert_reads_as_numpy_does(path)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("chunks", ["auto", 2])
def test_records_under_each_header_version(path, version, chunks):
    records = np.zeros((3, 4), PADDED_RECORD)
    records["mass"] = np.arange(12).reshape(3, 4)
    records["speed"] = np.arange(36).reshape(3, 4, 3)
    with path.open("wb") as file:
        np.lib.format.write_array(file, records, version)
    assert_reads_as_numpy_does(path, chunks=chunks)


def test_unicode_field_names(path):
    with path.open("wb") as file:
        np.lib.format.write_array(file, np.ones(3, [("温度", "f4")]), (3, 0))
    assert_reads_as_numpy_does(path)


def test_header_written_by_python_2(path):
    write_header(path, header_of("'|u1'", shape="(2L, 1L)"), b"\x07\x09")
    assert open_volume(path).compute().tolist() == [[7], [9]]


@pytest.mark.parametrize("name", ["gene-lens.npy", "chessboard_RGB_U8.npy"])
@pytest.mark.parametrize("chunks", ["auto", 150])
def test_real_files(shared_data, name, chunks):
    assert_reads_as_numpy_does(shared_data / "npy" / name, chunks=chunks)


def test_format_is_told_by_content(path):
    np.save(path, VOLUME)
    assert_reads_as_numpy_does(str(path.rename(path.with_suffix(".DAT"))))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("limit", [4, 20, 100, 500, 840])
def test_auto_chunks_are_runs_of_the_file_within_the_limit(path, order, limit):
    positions = np.arange(VOLUME.size, dtype=np.int32).reshape(VOLUME.shape, order=order)
    np.save(path, positions)
    with dask.config.set({"array.chunk-size": limit}):
        volume = open_volume(path)
    assert volume.npartitions <= 2 * positions.nbytes / limit
    for slices in slices_from_chunks(volume.chunks):
        chunk = positions[slices]
        assert chunk.nbytes <= limit
        assert np.ptp(chunk) + 1 == chunk.size


def test_graph_is_small_and_offsets_pass_32_bits(path):
    shape = (2**11, 2**10, 2**10)
    write_header(path, header_of(shape=repr(shape)))
    with path.open("r+b") as file:  # Sparse: 8 GiB long, with one value at the end.
        file.seek(4 * (2**31 - 1), os.SEEK_END)
        file.write(np.array(2.5, "<f4").tobytes())
    volume = open_volume(path, chunks=(1, 256, -1))
    assert [type(layer) for layer in volume.dask.layers.values()] == [Blockwise]
    assert len(pickle.dumps(volume.dask)) < 50_000
    assert volume[-1, -1, -2:].compute(scheduler="sync").tolist() == [0, 2.5]


def test_workers_read_a_relative_path_from_elsewhere(path, monkeypatch):
    np.save(path, VOLUME)
    with (
        local_cluster(device="cpu", n_workers=1, dashboard_address=":0") as cluster,
        Client(cluster),
    ):
        monkeypatch.chdir(path.parent)
        np.testing.assert_array_equal(open_volume(path.name, chunks=3).compute(), VOLUME)


@pytest.mark.parametrize("chunks", ["auto", 2])
def test_file_changed_after_opening(path, chunks):
    np.save(path, VOLUME)
    volume = open_volume(path, chunks=chunks)
    np.save(path, VOLUME[:1])
    with pytest.raises(UnreadableFileError, match="changed since it was opened"):
        volume.compute(scheduler="sync")


def test_missing_file(path):
    with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
        open_volume(path)


def test_other_formats(path):
    assert_refused(path.parent, "neither Zarr metadata nor TIFF files")
    path.write_bytes(pickle.dumps(VOLUME))
    assert_refused(path, "pickled")


def test_file_cut_anywhere(path):
    np.save(path, np.arange(3.0))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated" if length else "empty")


def test_header_that_claims_petabytes(path):
    write_header(path, header_of(shape="(1000000, 1000000, 1000)"), bytes(8))
    assert_refused(path, "takes 4,000,000,000,000,000 bytes, and it holds 8")


@pytest.mark.parametrize(
    "header",
    [
        "",
        "{'descr': '<f4'",
        "[1, 2]",
        "{'descr': '<f4', 'shape': (2,)}",
        "{[]: 1}",
        "(" * 5000,
        header_of(descr="'<q9'"),
        header_of(descr="'f4,('"),
        header_of(descr="7"),
        header_of(descr="()"),
        header_of(descr="('<f4', (2,))"),
        header_of(order="1"),
        header_of(shape="(-2,)"),
        header_of(shape="(2.0,)"),
        header_of(shape="2"),
        header_of(shape=repr((1,) * 65)),
        header_of(shape=repr((0, 2**70))),
    ],
    ids=lambda header: header[:70].strip(),
)
def test_damaged_header(path, header):
    write_header(path, header, bytes(64))
    assert_refused(path, "damaged .npy header")


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [(b"\x04\x00\x00\x00", "version 4.0"), (b"\x02\x00\xff\xff\xff\xff", "the limit is")],
)
def test_damaged_prelude(path, prelude, cause):
    path.write_bytes(b"\x93NUMPY" + prelude)
    assert_refused(path, cause)


class TouchesWhenUnpickled:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize("dtype", [object, [("field", object)]])
def test_pickles_are_never_loaded(path, dtype):
    marker = path.with_name("unpickled")
    array = np.empty(1, dtype)
    array[0] = (TouchesWhenUnpickled(marker),)
    np.save(path, array)
    assert_refused(path, "pickled")
    assert not marker.exists()


@pytest.mark.parametrize("option", [{"shape": ()}, {"dtype": np.dtype("f4")}, {"offset": 128}])
def test_arguments_that_npy_has_no_use_for(path, option):
    np.save(path, VOLUME)
    with pytest.raises(ValueError, match=f"leave out {next(iter(option))}$"):
        open_volume(path, **option)


def test_records_of_no_bytes_make_one_chunk(tmp_path):
    np.save(tmp_path / "empty.npy", np.zeros(3, []))
    assert open_volume(tmp_path / "empty.npy").chunks == ((3,),)
