"""The lists of stored chunks, and the CPU's decoder. The array that was written is the oracle."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sample_files import (
    WRITERS,
    volume,
    write_hdf5,
    write_netcdf,
    write_npy,
    write_tiff,
    write_zarr,
)

import mgreduce as mg
from mgreduce._backends import reading
from mgreduce._cli.flags import build_parser
from mgreduce._cli.inputs import open_variables
from mgreduce._compat.files import file_of
from mgreduce._compat.graphs import Chunked
from mgreduce._core.stored import Chunk, Codec
from mgreduce._core.unread import Unread, Viewed, box_shape
from mgreduce._core.views import Along
from mgreduce._files import UnreadableFileError, codecs, open_labelled
from mgreduce._files.formats.hdf5 import index as hdf5_index
from mgreduce._files.formats.hdf5 import source as hdf5_source

h5py, hdf5plugin, netCDF4, numcodecs, zarr, _ = map(
    pytest.importorskip, ["h5py", "hdf5plugin", "netCDF4", "numcodecs", "zarr", "imagecodecs"]
)
VOLUME, CHUNKS = volume(), (2, 8, 16)
UNLISTED = ("nifti-gzip", "mrc-gzip")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture(autouse=True)
def any_chunk_suits_threads(monkeypatch):
    monkeypatch.setattr(hdf5_source, "MIN_CHUNK_BYTES", 0)


@pytest.fixture
def no_second_try(monkeypatch):
    monkeypatch.setattr(codecs, "_SLOWER", {})


def source_of(path, **options):
    return file_of(Chunked.of(mg.open_volume(path, **options)))


def whole(source):
    return tuple(slice(0, n) for n in source.shape)


def assert_lists(source, expected):
    """The parts of each box cover it once, and decode to its values."""
    rng = np.random.default_rng(0)
    ends = [[np.sort(rng.choice(n + 1, 2, False)) for n in source.shape] for _ in range(3)]
    for box in [whole(source), *(tuple(slice(*e.tolist()) for e in each) for each in ends)]:
        parts = source.narrowed(box).chunks_in(box)
        found, covered = np.empty(box_shape(box), source.dtype), np.zeros(box_shape(box), int)
        for part in parts:
            covered[part.place] += 1
        codecs.read_chunks(parts, found)
        assert (covered == 1).all()
        assert_array_equal(found, expected[box])


@pytest.mark.parametrize("kind", sorted(WRITERS.keys() - UNLISTED))
def test_every_format_lists_its_chunks(path, kind, no_second_try):
    assert_lists(source_of(WRITERS[kind](path, VOLUME), decode="gpu"), VOLUME)


def test_views_and_joined_files(tmp_path):
    holed = VOLUME.copy()
    holed[:2] = 0
    paths = [write_zarr(tmp_path / "a", holed, 2, order="F"), write_npy(tmp_path / "b", VOLUME)]
    source, both = source_of(paths), np.stack([holed, VOLUME])
    assert_lists(source, both)
    for index in np.s_[::-1, 1::3, 19:2:-7, ::20], np.s_[1:, ::-2, 3:, 35::-17]:
        assert_lists(Unread(source, whole(source)).sliced(index).source, both[index])
    view = Along(None, 0), Along(2, 4, -1), Along(None, 9), Along(0, 1, 2)
    expected = np.broadcast_to(holed[::-1, 9, 1::2].T[:, None], (18, 3, 5))
    assert_lists(Viewed(source, view, expected.shape), expected)


def test_files_joined_along_their_records(tmp_path):
    for number in range(2):
        with netCDF4.Dataset(
            WRITERS["netcdf4-zlib"](tmp_path / f"{number}", VOLUME + number), "a"
        ) as file:
            file["z"][:] += 100 * number
    source = source_of(tmp_path / "*", decode="gpu")
    assert_lists(source, np.concatenate([VOLUME, VOLUME + 1]))


HDF5_FILTERS = {
    "none": {},
    "checked": {"compression": 1, "shuffle": True, "fletcher32": True},
    "zstd": {"shuffle": True, **hdf5plugin.Zstd()},
    "lz4": hdf5plugin.LZ4(nbytes=200),
    "blosc": hdf5plugin.Blosc(),
}


@pytest.mark.parametrize("filters", HDF5_FILTERS)
def test_hdf5_filters_after_a_user_block(path, filters, no_second_try, writable_blosc):
    values = VOLUME.astype(">f8")
    values[2:4] = 7
    with h5py.File(path, "w", userblock_size=512) as file:
        options = {"chunks": CHUNKS, "fillvalue": 7, **HDF5_FILTERS[filters]}
        dataset = file.create_dataset("a", values.shape, values.dtype, **options)
        dataset[:2], dataset[4] = values[:2], values[4]
        dataset.id.write_direct_chunk((0, 0, 0), values[:2, :8, :16].tobytes(), filter_mask=7)
    if h5py.version.hdf5_version_tuple >= hdf5_index.COUNTS_USER_BLOCK:
        assert_lists(source_of(path), values)
    assert_array_equal(mg.open_volume(path), values)


@pytest.mark.parametrize("shape", [(4, 6), (10_000, 10_000)])
def test_hdf5_with_no_chunk_written(path, shape):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", shape, "f4", chunks=(2, 2), fillvalue=3)
    [part] = source_of(path).chunks_in(np.s_[2:4, 4:6])
    assert part == (3, np.s_[0:2, 0:2])


def test_an_hdf5_chunk_that_skips_one_of_two_filters(path):
    with h5py.File(
        write_hdf5(path, VOLUME, "a", chunks=CHUNKS, compression=1, shuffle=True), "a"
    ) as file:
        planes = VOLUME[:2, :8, :16].copy().view("u1").reshape(-1, 2).T
        file["a"].id.write_direct_chunk((0, 0, 0), planes.tobytes(), filter_mask=2)
    assert_lists(source_of(path), VOLUME)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    "maxshape",
    [(9, 30, 50), (None, 30, 50), (None, None, 37), (5, None, 37), (9, 20, None), (5, 20, None)],
)
def test_each_of_hdf5s_kinds_of_chunk_index(path, libver, maxshape):
    """With one unlimited axis that is not the first, the newest format lists wrong places."""
    values = np.zeros_like(VOLUME)
    with h5py.File(path, "w", libver=libver) as file:
        dataset = file.create_dataset("a", VOLUME.shape, "i2", chunks=CHUNKS, maxshape=maxshape)
        # So few chunks that the wrong places lie within the dataset.
        dataset[:4, :8, :16] = values[:4, :8, :16] = VOLUME[:4, :8, :16]
    assert_array_equal(mg.open_volume(path), values)
    if libver == "earliest" or None not in maxshape or maxshape[0] is None:
        assert_lists(source_of(path), values)


@pytest.mark.parametrize(("cname", "name"), [("none", ""), ("lz4", "-lz4"), ("zstd", "-zstd")])
def test_bitshuffle_is_listed_and_left_to_hdf5(path, cname, name):
    values = VOLUME[:4, :16, :32]
    write_hdf5(path, values, "a", chunks=CHUNKS, **hdf5plugin.Bitshuffle(64, cname))
    [chunk] = source_of(path).chunks_in(np.s_[2:4, 0:8, 16:32])
    assert chunk.encoding.codecs == (Codec(f"bitshuffle{name}", 2, 64),)
    with h5py.File(path) as file:
        stored = file["a"].id.read_direct_chunk((2, 0, 16))[1]
    assert path.read_bytes()[chunk.offset :][: chunk.length] == stored
    assert_array_equal(mg.open_volume(path), values)


@pytest.mark.parametrize("has_imagecodecs", [True, False])
def test_netcdf_that_ends_before_its_dimensions(path, monkeypatch, has_imagecodecs):
    """Its checksum lies inside the shuffle, which leaves 4 bytes over."""
    expected = np.full((7, 30), -1.0)
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(name, None) for name in "yx"]
        options = {"zlib": True, "fletcher32": True, "chunksizes": (2, 8), "fill_value": -1}
        file.createVariable("a", "f8", axes, **options)[:3, :20] = expected[:3, :20] = VOLUME[
            0, :3, :20
        ]
        file.createVariable("b", "f8", axes)[:7, :30] = expected
    if has_imagecodecs:
        monkeypatch.setattr(codecs, "_SLOWER", {})
    else:
        monkeypatch.setitem(sys.modules, "imagecodecs", None)
        monkeypatch.setattr(codecs, "_library", cache(import_module))
    assert_lists(source_of(path, var="a", raw=True), expected)


@pytest.mark.parametrize("options", [{"compression": 1}, {"fletcher32": True}])
def test_a_wrong_checksum_in_hdf5(path, options):
    source = source_of(write_hdf5(path, VOLUME, chunks=CHUNKS, **options))
    last = source.chunks_in(whole(source))[-1]
    content = bytearray(path.read_bytes())
    content[last.offset + last.length - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(UnreadableFileError, match="damaged, and cannot be read as HDF5"):
        mg.sum(mg.open_volume(path)).compute()


def test_hdf5_is_opened_once_for_all_parts(path, monkeypatch):
    source, opened = source_of(write_hdf5(path, VOLUME, chunks=CHUNKS, compression=1)), []
    real = h5py.File.__init__

    def noted(self, name, *arguments, **options):
        opened.append(name)
        real(self, name, *arguments, **options)

    monkeypatch.setattr(h5py.File, "__init__", noted)
    boxes = reading.boxes_of(Unread(source, whole(source)), 1)
    with ThreadPoolExecutor(4) as pool:
        for box, found in zip(boxes, pool.map(source.read, boxes), strict=True):
            assert_array_equal(found, VOLUME[box])
    assert (len(boxes), [name for name in opened if name == path]) == (27, [path])


def test_old_indexes_make_way(path, monkeypatch):
    monkeypatch.setattr(hdf5_index, "_MOST_KEPT_BYTES", 1)
    monkeypatch.setattr(hdf5_source, "index_of", (indexes := hdf5_index._Indexes()).find)
    write_hdf5(path, VOLUME, chunks=CHUNKS)
    for _ in range(3):
        assert_array_equal(mg.open_volume(path), VOLUME)
    assert len(indexes._kept) == 1


@pytest.mark.parametrize(
    ("zarr_format", "options"),
    [
        *((2, {"compressors": {"id": name}}) for name in ("lz4", "blosc", "gzip")),
        (2, {"filters": [numcodecs.Shuffle(2)], "compressors": {"id": "zlib"}}),
        (3, {"compressors": [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]}),
        (3, {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))], "shards": (4, 16, 32)}),
    ],
)
def test_zarr_codecs(path, zarr_format, options, no_second_try):
    values = VOLUME.copy()
    values[:2] = 0
    assert_lists(source_of(write_zarr(path, values, zarr_format, **options)), values)


def test_a_shard_that_is_rewritten_between_reads(path):
    values = VOLUME.copy()
    values[:2] = 0
    array = mg.open_volume(write_zarr(path, values, shards=(4, 16, 32), compressors=None))
    assert_array_equal(array, values)
    zarr.open_array(path)[...] = values = np.roll(values, 2, 0)
    assert_array_equal(array, values)


@pytest.mark.parametrize("layout", [{"rowsperstrip": 7}, {"tile": (16, 16)}])
@pytest.mark.parametrize(("dtype", "planes"), [("i2", 1), ("f4", 1), ("f8", 2)])
def test_tiff_predictors(path, monkeypatch, layout, dtype, planes, no_second_try):
    values = volume((2, 2, 20, 37, 3) if planes == 1 else (2, 3, 20, 37), dtype)
    options = {"photometric": "rgb", "planarconfig": planes, "predictor": True, "byteorder": ">"}
    write_tiff(path, values, compression="zlib", **options, **layout)
    assert_lists(source := source_of(path), values)
    monkeypatch.delattr("tifffile.TiffPage.decode")
    assert_array_equal(source.read(whole(source)), values)


def test_a_file_that_changes_after_its_chunks_are_listed(path):
    source = source_of(write_hdf5(path, VOLUME, chunks=CHUNKS))
    parts = source.chunks_in(whole(source))
    os.utime(path, ns=(0, 0))
    with pytest.raises(OSError, match="has changed"):
        codecs.read_chunks(parts, VOLUME.copy())
    with pytest.raises(UnreadableFileError, match="has changed"):
        source.chunks_in(whole(source))


@pytest.mark.parametrize("change", [-1, 1])
def test_a_zarr_chunk_that_changes_its_size_after_it_is_listed(path, change):
    source = source_of(write_zarr(path, VOLUME))
    parts = source.chunks_in(whole(source))
    os.truncate(parts[0].file.path, parts[0].length + change)
    with pytest.raises(OSError, match="has changed" if change > 0 else "truncated"):
        codecs.read_chunks(parts, VOLUME.copy())


def test_more_neighbours_than_one_system_call_takes(path):
    values = np.arange(3000)
    assert_lists(source_of(write_hdf5(path, values, chunks=(2,))), values)


class TestChoiceOfDecoder:
    @pytest.mark.parametrize("value", ["cuda", None, True])
    def test_another_value(self, path, value):
        with pytest.raises(ValueError, match=f'must be "cpu" or "gpu", not {value!r}'):
            mg.open_volume(write_npy(path, VOLUME), decode=value)

    def test_what_only_a_library_reads(self, tmp_path):
        paths = [WRITERS[kind](tmp_path / kind, VOLUME) for kind in UNLISTED]
        paths.append(write_hdf5(tmp_path / "lzf", VOLUME, compression="lzf"))
        paths.append(write_zarr(tmp_path / "bz2", VOLUME, 2, compressors={"id": "bz2"}))
        paths.append(write_tiff(tmp_path / "png", VOLUME.astype("u1"), compression="png"))
        for path in paths:
            with pytest.raises(ValueError, match=f"{path} cannot be decoded on a GPU"):
                mg.open_volume(path, decode="gpu")

    def test_it_reaches_the_stored_numbers(self, path):
        values = VOLUME.astype("f4")
        write_netcdf(path, values, zlib=True, attributes={"_FillValue": 7})
        source = file_of(Chunked.of(open_labelled(path, decode="gpu").array))
        stored = source.packed(whole(source)).stored
        assert (source.decoder, stored.decoder, source_of(path).decoder) == ("gpu", "gpu", "cpu")
        assert source.chunks_in(whole(source)) is None
        assert_lists(stored, values)

    def test_a_value_in_doubt_travels_with_the_chunks(self, path):
        source = source_of(write_netcdf(path, VOLUME, zlib=True), decode="gpu")
        [chunk] = source.chunks_in(whole(source))
        assert isinstance(chunk, Chunk)
        assert chunk.encoding.suspect[0] == netCDF4.default_fillvals["i2"]

    def test_it_reaches_each_variable_of_a_command(self, path):
        with h5py.File(path, "w") as file:
            for name in "ab":
                file.create_dataset(name, data=VOLUME, compression="gzip")
        flags = ["reduce", str(path), "--var", "a", "--var", "b", "--decode", "gpu"]
        volumes = open_variables(build_parser().parse_args(flags)).values()
        assert [file_of(Chunked.of(opened.array)).decoder for opened in volumes] == ["gpu", "gpu"]

    def test_a_gpu_gets_larger_chunks(self, path):
        zarr.create_array(path, shape=(256, 1 << 20), dtype="u1", chunks=(1, 1 << 20))
        rows = [mg.open_volume(path, decode=device).chunksize[0] for device in ("cpu", "gpu")]
        assert rows == [16, 128]


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, "c/0/0/0"),
        ({"shards": (4, 8, 16)}, "c/0/0/0"),
        ({"zarr_format": 2, "compressors": {"id": "bz2"}}, "0.0.0"),  # Only Zarr decodes this.
    ],
)
def test_a_chunk_behind_a_broken_link_is_no_fill_value(path, options, key):
    """git-annex leaves such links until their content is fetched."""
    chunk, content = write_zarr(path, VOLUME, **options) / key, path.with_name("content")
    chunk.rename(content)
    chunk.symlink_to(content)
    assert_array_equal(mg.open_volume(path).compute(), VOLUME)
    content.unlink()
    with pytest.raises(UnreadableFileError, match=f"{key} is a link to a file that is missing"):
        mg.open_volume(path).compute()


def test_a_file_that_its_writer_has_not_closed(path):
    copy = path.with_name("copy")
    with h5py.File(path, "w", libver="latest") as file:
        file["data"] = VOLUME
        file.swmr_mode = True
        copy.write_bytes(path.read_bytes())
    with pytest.raises(UnreadableFileError, match="copy is marked as open for writing"):
        mg.open_volume(copy)


@pytest.mark.parametrize("layout", [{}, {"chunks": CHUNKS, "compression": "gzip"}])
@pytest.mark.parametrize("reopens", [False, True])
def test_values_in_a_writers_cache_are_not_missed(path, reopens, layout):
    with ExitStack() as files:
        file = files.enter_context(h5py.File(path, "w"))
        file.create_dataset("data", data=VOLUME, **layout)
        if reopens:
            file.close()
        opened = mg.open_volume(path)
        assert_array_equal(opened.compute(), VOLUME)
        time.sleep(0.02)  # File times are as coarse as the kernel's tick.
        dataset = (files.enter_context(h5py.File(path, "r+")) if reopens else file)["data"]
        dataset[0] = 5
        try:
            values = opened.compute()
        except UnreadableFileError as error:
            assert "has changed since it was opened" in str(error)
        else:
            assert_array_equal(values, dataset)
