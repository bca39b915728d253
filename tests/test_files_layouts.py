"""Rare ways in which Zarr lays out its shards, and HDF5 the sources of a virtual dataset."""

import shutil

import numpy as np
import pytest
from sample_files import volume, write_hdf5

import mgreduce
from mgreduce import open_volume
from mgreduce._files import UnreadableFileError

zarr = pytest.importorskip("zarr")
h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")

DATA = volume((12, 8))


def write_shards(path, location, before=(), after=(), **sharding):
    shards = zarr.codecs.ShardingCodec(chunk_shape=(2, 2), index_location=location, **sharding)
    options = {"chunk_shape": (6, 4), "dtype": DATA.dtype, "codecs": [*before, shards, *after]}
    zarr.create(DATA.shape, store=path, **options)[...] = DATA
    return path


TRANSPOSE = zarr.codecs.TransposeCodec(order=(1, 0))
SHARDS = {
    "transposed": {"before": [TRANSPOSE]},
    "transposed inside": {"codecs": [TRANSPOSE, zarr.codecs.BytesCodec()]},
    "compressed whole": {"before": [TRANSPOSE], "after": [zarr.codecs.GzipCodec()]},
    "big-endian index": {"index_codecs": [zarr.codecs.BytesCodec(endian="big")]},
}


@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize("layout", SHARDS)
def test_shards_with_other_codecs(tmp_path, layout, location):
    folder = write_shards(tmp_path / "a", location, **SHARDS[layout])
    for name in (folder, shutil.make_archive(folder, "zip", folder)):
        np.testing.assert_array_equal(open_volume(name), DATA)
        assert mgreduce.sum(open_volume(name)[1:3, 5:]).compute() == DATA[1:3, 5:].sum()


@pytest.mark.parametrize("held", [20, -1])
def test_a_truncated_shard_behind_a_transpose(tmp_path, held):
    shard = write_shards(tmp_path / "a", "start", [TRANSPOSE]) / "c/0/0"
    shard.write_bytes(shard.read_bytes()[:held])
    with pytest.raises(UnreadableFileError, match="c/0/0 is truncated"):
        open_volume(tmp_path / "a").compute()


def write_numbered(path, patterns):
    """A virtual dataset whose patterns, each for a file and a dataset, take turns by two rows."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space = h5py.h5s.create_simple((0, 8), (h5py.h5s.UNLIMITED, 8))
    for turn, names in enumerate(patterns):
        stride = (2 * len(patterns), 1)
        space.select_hyperslab((2 * turn, 0), (h5py.h5s.UNLIMITED, 1), stride, (2, 8))
        properties.set_virtual(space, *map(str.encode, names), h5py.h5s.create_simple((2, 8)))
    with h5py.File(path, "a") as file:
        h5py.h5d.create(file.id, b"all", h5py.h5t.NATIVE_INT16, space, dcpl=properties)
    return path


@pytest.mark.parametrize(
    ("patterns", "sources"),
    [
        ([("p%b.h5", "v")], [("p0.h5", "v"), ("p1.h5", "v"), ("p2.h5", "v")]),
        ([("p.h5", "v%b")], [("p.h5", "v0"), ("p.h5", "v1")]),
        ([(".", "v%b")], [("all.h5", "v0"), ("all.h5", "v1")]),
        ([("%%b%b.h5", "5%%_%b")], [("%b0.h5", "5%_0"), ("%b1.h5", "5%_1")]),
        ([("a%b.h5", "v"), ("b%b.h5", "v")], [("a0.h5", "v"), ("b0.h5", "v"), ("a1.h5", "v")]),
    ],
)
def test_a_virtual_dataset_with_numbered_sources(tmp_path, patterns, sources):
    for number, (file_name, name) in enumerate(sources):
        write_hdf5(tmp_path / file_name, DATA[2 * number : 2 * number + 2], name)
    array = open_volume(write_numbered(tmp_path / "all.h5", patterns), var="all")
    np.testing.assert_array_equal(array, DATA[: 2 * len(sources)])
    (tmp_path / sources[-1][0]).unlink()
    with pytest.raises(UnreadableFileError, match=f"{sources[-1][0]} does not exist"):
        array.compute()


@pytest.mark.parametrize(("present", "missing"), [(["a0", "b0", "a1", "a2"], "b1"), ([], "a0")])
def test_a_missing_numbered_source_is_not_the_fill_value(tmp_path, present, missing):
    for name in present:
        write_hdf5(tmp_path / name, DATA[:2], "v")
    path = write_numbered(tmp_path / "all.h5", [("a%b", "v"), ("b%b", "v")])
    with pytest.raises(UnreadableFileError, match=f"{missing}, which does not exist"):
        open_volume(path)
