"""What is peculiar to each format. The array that was written is the oracle."""

import contextlib
import gzip
import io
import json
import os
import re
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sample_files import (
    AXES,
    WRITERS,
    volume,
    write_hdf5,
    write_mrc,
    write_nifti,
    write_ome_zarr,
    write_tiff,
    write_tiff_folder,
    write_tiff_pages,
    write_zarr,
)

from mgreduce import open_volume
from mgreduce._files import UnreadableFileError, describe, open_labelled
from mgreduce._files.formats import gzipped

VOLUME = volume()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def assert_holds(path, expected, **options):
    actual = open_volume(path, **options).compute(scheduler="sync")
    native = expected.astype(expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(actual, native, strict=True)


def assert_refused(path, cause, **options):
    with pytest.raises(UnreadableFileError, match=cause) as caught:
        open_volume(path, **options).compute(scheduler="sync")
    assert str(path) in str(caught.value)


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("kind", ["zarr2", "hdf5", "hdf5-gzip", "nifti1", "nifti-gzip", "mrc"])
def test_big_endian(path, kind):
    assert_holds(WRITERS[kind](path, VOLUME.astype(">f4")), VOLUME.astype("f4"), chunks=17)


@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        *((kind, AXES) for kind in ["ome-zarr2", "ome-zarr3", "tiff-imagej", "tiff-ome"]),
        *((kind, AXES) for kind in ["tiff-folder", "mrc"]),
        ("nifti1", ("x", "y", "z")),
        ("tiff", (None, "y", "x")),
        ("hdf5", (None,) * 3),
    ],
)
def test_axis_names(path, kind, axes):
    assert open_labelled(WRITERS[kind](path, VOLUME)).axes == axes


def test_zarr_in_fortran_order(path):
    assert_holds(write_zarr(path, VOLUME, 2, order="F"), VOLUME, chunks=17)


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_with_no_axes_or_no_values(path, shape, zarr_format):
    values = np.full(shape, 2.5)
    assert_holds(write_zarr(path, values, zarr_format, chunks=(1,) * len(shape)), values)


@pytest.mark.parametrize("limit", ["100B", "500B", "2kB", "5kB", "12kB"])
def test_zarr_chunks_divide_or_join_shards(path, limit):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(path, shape=(24, 120), dtype="f8", chunks=(2, 2), shards=(12, 60))
    for length, shard in zip(open_volume(path, chunks=limit).chunksize, (12, 60), strict=True):
        assert length % 2 == 0
        assert shard % length == 0 or length % shard == 0


def test_ome_zarr_lists_every_level(path):
    described = describe(write_ome_zarr(path, VOLUME))
    assert (list(described.variables), described.default) == (["0", "1", "labels/cells/0"], "0")
    assert_holds(path, VOLUME[:, ::2, ::2], var="1")


@pytest.mark.parametrize("layout", ["zarr2", "zarr3", "shard"])
def test_truncated_blosc_chunk(path, layout):
    zarr = pytest.importorskip("zarr")
    if layout == "zarr2":
        file = write_zarr(path, VOLUME, 2, compressors={"id": "blosc"}) / "0.0.0"
    else:
        shards = {"shape": (4, 16, 32), "index_location": "start"} if layout == "shard" else None
        write_zarr(path, VOLUME, compressors=zarr.codecs.BloscCodec(), shards=shards)
        file = path / "c/0/0/0"
    assert_holds(path, VOLUME)
    file.write_bytes(file.read_bytes()[:-5])
    assert_refused(path, "truncated")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_pickle_codec_is_never_run(path, zarr_format):
    group = pytest.importorskip("zarr").open_group(path, mode="w", zarr_format=zarr_format)
    for name in ("good", "bad"):
        group.create_array(name, data=VOLUME)
    opened_before = open_volume(path, var="bad")
    file = path / "bad" / (".zarray" if zarr_format == 2 else "zarr.json")
    metadata = json.loads(file.read_text())
    if zarr_format == 2:
        metadata["compressor"] = {"id": "pickle"}
    else:
        nested = {"codecs": [{"name": "numcodecs.pickle"}]}
        metadata["codecs"] = [{"name": "sharding_indexed", "configuration": nested}]
    file.write_text(json.dumps(metadata))
    assert_holds(path, VOLUME)
    assert_refused(path, "pickled", var="bad")
    assert_refused(path / "bad", "pickled")
    with pytest.raises(UnreadableFileError, match="changed"):
        opened_before.compute()


def test_zarr_with_damaged_metadata(path):
    (write_zarr(path, VOLUME) / "zarr.json").write_text('{"shape": [')
    assert_refused(path, "damaged")


@pytest.mark.parametrize(("written", "stated"), [("/", None), ("/", "."), (".", "/")])
def test_zarr_chunks_under_the_other_separator(path, written, stated):
    write_zarr(path, VOLUME, 2, chunk_key_encoding={"name": "v2", "separator": written})
    assert_holds(path, VOLUME)
    metadata = json.loads((path / ".zarray").read_text())
    del metadata["dimension_separator"]
    if stated:
        metadata["dimension_separator"] = stated
    (path / ".zarray").write_text(json.dumps(metadata))
    assert_refused(path, f'"dimension_separator": "{written}"')


def test_hdf5_after_a_user_block_with_odd_attributes_and_groups(path):
    with pytest.importorskip("h5py").File(path, "w", userblock_size=1024) as file:
        file["meshes/B/r"] = VOLUME
        file["meshes/B/r"].attrs["position"] = np.zeros(3, np.longdouble)
        file.create_group("meshes/B/t").attrs["value"] = 0.0
        file["note"] = "text"
    assert list(describe(path).variables) == ["meshes/B/r"]
    assert_holds(path, VOLUME)


def test_hdf5_unwritten_boolean_and_record_datasets(path):
    records = np.array([(1, 2.5)], [("tag", "u1"), ("mass", ">f8")])
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("unwritten", (4,), "f4", fillvalue=3)
        file["mask"], file["records"] = VOLUME > 50, records
    assert_holds(path, np.full(4, 3, "f4"), var="unwritten")
    assert_holds(path, VOLUME > 50, var="mask")
    assert_holds(path, records, var="records")


def test_hdf5_links_and_virtual_datasets(path):
    h5py = pytest.importorskip("h5py")
    other = write_hdf5(path.with_name("other.h5"), VOLUME, "a")
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[...] = h5py.VirtualSource(other.name, "a", VOLUME.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["soft"], file["external"] = (
            h5py.SoftLink("/virtual"),
            h5py.ExternalLink(other.name, "a"),
        )
    for var in ("virtual", "soft", "external"):
        assert_holds(path, VOLUME, var=var)
    other.unlink()
    write_hdf5(path, VOLUME)
    assert_refused(path, "other.h5, which does not exist", var="virtual")
    assert_refused(path, "missing", var="external")


@pytest.mark.parametrize("options", [{}, {"compression": 1}, {"compression": 1, "shuffle": True}])
def test_hdf5_with_large_chunks_some_unwritten(path, options):
    values = volume((3, 150, 200), ">f4")
    values[1] = 7
    with pytest.importorskip("h5py").File(path, "w") as file:
        options = options | {"chunks": (1, 128, 128), "fillvalue": 7}
        dataset = file.create_dataset("a", values.shape, values.dtype, **options)
        dataset[0], dataset[2] = values[0], values[2]
        unfiltered = values[0, :128, :128].tobytes()
        if "compression" in options:
            dataset.id.write_direct_chunk((0, 0, 0), unfiltered, filter_mask=3)
        last = dataset.id.get_chunk_info_by_coord((2, 128, 128))
    assert_holds(path, values, chunks=(2, 100, 150))
    if "compression" in options:
        patch(path, last.byte_offset + last.size - 4, bytes(4))
        assert_refused(path, "damaged")


@pytest.mark.parametrize(
    ("zarr_format", "options"),
    [
        *((2, {"compressors": {"id": name}}) for name in ("zlib", "gzip", "lz4", "bz2")),
        (2, {"compressors": None}),
        (2, {"fill_value": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        (3, {"serializer": {"name": "bytes", "configuration": {"endian": "big"}}}),
        (3, {"compressors": {"name": "gzip", "configuration": {"level": 1}}}),
        (3, {"compressors": {"name": "crc32c"}}),
        (3, {"filters": [{"name": "transpose", "configuration": {"order": [2, 0, 1]}}]}),
    ],
)
def test_zarr_codecs(path, zarr_format, options):
    values = VOLUME.copy()
    values[:2] = 0
    assert_holds(write_zarr(path, values, zarr_format, (2, 16, 32), **options), values, chunks=17)


def test_hdf5_plugin_filter(path, monkeypatch):
    assert_holds(write_hdf5(path, VOLUME, **pytest.importorskip("hdf5plugin").Zstd()), VOLUME)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(ModuleNotFoundError, match="needs hdf5plugin"):
        open_volume(path).compute()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 20, 37, 3), {"photometric": "rgb", "tile": (16, 16)}),
        ((2, 3, 20, 37), {"photometric": "rgb", "planarconfig": "separate", "rowsperstrip": 6}),
        ((20, 20, 37), {"volumetric": True, "tile": (16, 16, 16)}),
        ((2, 1, 20, 37, 1), {"predictor": True, "byteorder": ">"}),
        ((2, 3, 2, 20, 37), {"imagej": True}),
        ((20, 37), {"compression": "lzw", "rowsperstrip": 3}),
    ],
)
def test_compressed_tiff_layouts(path, shape, options):
    pytest.importorskip("imagecodecs")
    values = volume(shape, "u2")
    write_tiff(path, values, **{"compression": "zlib"} | options)
    for chunks in ("auto", tuple(max(1, n // 2 + 1) for n in shape)):
        assert_holds(path, values, chunks=chunks)


@pytest.mark.parametrize("compression", ["lzw", "zlib", "deflate", "packbits", "lzma", "zstd"])
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 20, 37), "f8", {"byteorder": ">", "rowsperstrip": 7}),
        ((3, 20, 37, 3), "i2", {"photometric": "rgb", "predictor": True, "byteorder": ">"}),
        ((2, 3, 20, 1), "u1", {"photometric": "rgb", "planarconfig": 2, "rowsperstrip": 6}),
    ],
)
def test_tiff_strips_decode_in_place(path, monkeypatch, compression, shape, dtype, options):
    pytest.importorskip("imagecodecs")
    values = np.random.default_rng(0).integers(-999, 999, shape).astype(dtype)
    write_tiff(path, values, compression=compression, **options)
    monkeypatch.delattr("tifffile.TiffPage.decode")
    assert_holds(path, values)


def assert_refused_whole_and_in_parts(path):
    for chunks in ("auto", 9):
        with pytest.raises(UnreadableFileError, match="truncated or damaged"):
            open_volume(path, chunks=chunks).compute(scheduler="sync")


def halve_first_segment(path):
    with pytest.importorskip("tifffile").TiffFile(path, mode="r+") as tiff:
        page = tiff.pages[0]
        sizes = page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"]
        sizes.overwrite([sizes.value[0] // 2, *sizes.value[1:]])


STREAM_CODECS = [None, "lzw", "zlib", "packbits", "lzma", "zstd"]


@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 16}, {"tile": (16, 32)}])
@pytest.mark.parametrize(
    "compression", [*STREAM_CODECS, "jpeg", "jpeg2000", "jpegxr", "png", "lerc"]
)
def test_tiff_strips_or_tiles_that_end_early_are_refused(path, compression, layout):
    pytest.importorskip("imagecodecs")
    write_tiff(path, volume((40, 64), "u1"), compression=compression, metadata=None, **layout)
    halve_first_segment(path)
    assert_refused_whole_and_in_parts(path)


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt"])
def test_faxes_that_end_early_are_refused(path, compression):
    pytest.importorskip("imagecodecs")
    bits = VOLUME[0] > 60
    pytest.importorskip("PIL.Image").fromarray(bits).save(path, "TIFF", compression=compression)
    assert_holds(path, bits)
    halve_first_segment(path)
    assert_refused_whole_and_in_parts(path)


FILL_ORDER, GROUP_3_OPTIONS = 266, 292  # TIFF tags


@pytest.mark.parametrize("fill_order", [1, 2])
@pytest.mark.parametrize(
    ("compression", "options"),
    [*(("group3", n) for n in (0, 1, 4, 5)), ("group4", None), ("tiff_ccitt", None)],
)
def test_a_fax_that_ends_at_any_byte_is_refused_or_right(path, compression, options, fill_order):
    pytest.importorskip("imagecodecs")
    tifffile, bits = pytest.importorskip("tifffile"), np.random.default_rng(0).random((9, 21)) > 0.7
    tags = {FILL_ORDER: fill_order} | ({} if options is None else {GROUP_3_OPTIONS: options})
    image = pytest.importorskip("PIL.Image").fromarray(bits)
    image.save(path, "TIFF", compression=compression, tiffinfo=tags)
    assert_holds(path, bits)
    with tifffile.TiffFile(path) as tiff:
        [whole] = tiff.pages[0].databytecounts
    for size in range(1, whole):
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages[0].tags["StripByteCounts"].overwrite(size)
        with contextlib.suppress(UnreadableFileError):
            np.testing.assert_array_equal(open_volume(path).compute(scheduler="sync"), bits)


@pytest.mark.parametrize("compression", STREAM_CODECS)
def test_tiff_strips_too_short_for_their_width_are_refused(path, compression):
    pytest.importorskip("imagecodecs")
    write_tiff(path, VOLUME[0], compression=compression, metadata=None)
    with pytest.importorskip("tifffile").TiffFile(path, mode="r+") as tiff:
        width = tiff.pages[0].tags["ImageWidth"]
        width.overwrite(width.value + 1)
    assert_refused_whole_and_in_parts(path)


@pytest.mark.parametrize("layout", [{"rowsperstrip": 7}, {"tile": (16, 16)}])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("?", {}),
        ("u2", {"bitspersample": 12}),
        ("f4", {"compression": "lzw", "predictor": True, "byteorder": ">"}),
    ],
)
def test_tiff_samples_that_tifffile_unpacks(path, dtype, options, layout):
    pytest.importorskip("imagecodecs")
    values = (VOLUME - 20).clip(0).astype(dtype)
    assert_holds(write_tiff(path, values, **options, **layout), values)


@pytest.mark.parametrize("compressor", ["zstd", "gzip"])
def test_zarr_chunks_that_grow_when_compressed(path, compressor):
    codecs = pytest.importorskip("zarr.codecs")
    values = np.random.default_rng(0).integers(0, 256, (3, 40), "u1")
    codec = codecs.ZstdCodec() if compressor == "zstd" else codecs.GzipCodec()
    assert_holds(write_zarr(path, values, 3, (1, 40), compressors=codec), values)
    assert (path / "c/0/0").stat().st_size > 45


class ShortReads(io.FileIO):
    """As on Lustre or FUSE, where a read may stop before the file does."""

    read, readall = io.RawIOBase.read, io.RawIOBase.readall

    def readinto(self, room):
        return super().readinto(memoryview(room)[:50])


@pytest.mark.parametrize("shards", [None, (4, 16, 16)])
@pytest.mark.parametrize("compressor", [None, "blosc", "gzip", "zstd"])
def test_zarr_on_a_file_system_with_short_reads(path, monkeypatch, compressor, shards):
    def short_read(descriptor, buffers, offset):
        return real(descriptor, [buffers[0][:50]], offset)

    codec = compressor and getattr(pytest.importorskip("zarr.codecs"), f"{compressor.title()}Codec")
    write_zarr(path, VOLUME, compressors=codec and codec(), shards=shards)
    real = os.preadv
    monkeypatch.setattr(os, "preadv", short_read)
    assert_holds(path, VOLUME)


def test_zarr_on_a_system_without_preadv(path, monkeypatch):
    write_zarr(path, VOLUME, shards=(4, 16, 16))
    monkeypatch.delattr(os, "preadv")
    assert_holds(path, VOLUME)


def test_a_plain_run_on_a_file_system_with_short_reads(tmp_path, monkeypatch):
    np.save(path := tmp_path / "volume.npy", VOLUME)
    array = open_volume(path)
    monkeypatch.setattr(Path, "open", lambda file, *_, **options: ShortReads(file))
    np.testing.assert_array_equal(array.compute(scheduler="sync"), VOLUME, strict=True)


def test_imagej_stack_with_tags_for_its_first_page_only(path):
    assert_holds(write_tiff(path, VOLUME, imagej=True, truncate=True), VOLUME)
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(path, "fewer images than its description claims")


def test_tiff_series_and_thumbnails(path):
    with pytest.importorskip("tifffile").TiffWriter(path) as tiff:
        tiff.write(VOLUME)
        tiff.write(VOLUME[0, ::2], subfiletype=1)
    assert_holds(path, VOLUME)
    write_tiff(path, VOLUME[1], append=True)
    assert describe(path).default is None
    assert_holds(path, VOLUME[1], var="2")


def ome_xml(planes, files):
    entries = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z, name in enumerate(files)
    )
    return (
        '<?xml version="1.0"?><OME UUID="urn:uuid:0"><Image ID="Image:0"><Pixels Type="int16" '
        f'DimensionOrder="XYZCT" SizeX="37" SizeY="20" SizeZ="{planes}" SizeC="1" SizeT="1">'
        f"{entries}</Pixels></Image></OME>"
    )


def test_ome_tiff_over_several_files(tmp_path):
    names = [f"z{z}.ome.tif" for z in range(len(VOLUME))]
    for name, page in zip(names, VOLUME, strict=True):
        write_tiff(tmp_path / name, page, description=ome_xml(5, names), metadata=None)
    assert_holds(tmp_path / names[0], VOLUME, chunks=(2, 15, -1))
    assert_holds(tmp_path, VOLUME)
    (tmp_path / names[2]).unlink()
    assert_refused(tmp_path / names[0], "planes or files .* are missing")
    assert_holds(tmp_path / names[1], VOLUME[1], raw=True)


@pytest.mark.timeout(10)
def test_tiff_that_claims_too_much(path):
    write_tiff(path, VOLUME[0], description=ome_xml(10**10, [path.name]), metadata=None)
    assert_refused(path, "planes, and the limit")
    write_tiff(path, VOLUME[0], metadata=None)
    with pytest.importorskip("tifffile").TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(2**31)
    assert_refused(path, "truncated")


@pytest.mark.timeout(10)
def test_tiff_whose_pages_form_a_loop(path):
    with pytest.importorskip("tifffile").TiffFile(write_tiff_pages(path, VOLUME)) as tiff:
        last_link, second = tiff.pages.next_page_offset, tiff.pages[1].offset
    patch(path, last_link, struct.pack("<I", second))
    assert_refused(path, "loop")


def test_tiff_folder_takes_slices_only_and_refuses_odd_ones(path):
    write_tiff_folder(path, VOLUME, compression="zlib")
    (path / "slice9.tif").rename(path / "SLICE9.TIFF")
    (path / "slice10.tif").rename(path / "slice10")
    (path / "notes.txt").write_text("notes")
    (path / "._slice8.tif").write_bytes(b"resource fork")
    assert_holds(path, VOLUME)
    write_tiff(path / "slice13.tif", VOLUME[0].astype("f4"))
    assert_refused(path, "slice13.tif has shape .* float32")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_scaled_nifti_agrees_with_nibabel(path, suffix):
    path = path.with_suffix(suffix)
    write_nifti(path, volume((4, 5, 3, 6)), scaling=(0.0754, 3100.76), gzipped="gz" in suffix)
    assert_holds(path, pytest.importorskip("nibabel").load(path).get_fdata(), chunks=3)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("length", "cause"), [(30_000, "truncated"), (-4, "damaged")])
def test_nifti_that_claims_too_much(path, compress, length, cause):
    patch(write_nifti(path, VOLUME), 42, struct.pack("<3h", length, 30_000, 30_000))
    path.write_bytes(compress(path.read_bytes()))
    with pytest.raises(UnreadableFileError, match=cause):
        describe(path)


def test_gzip_in_several_streams(path):
    content = write_nifti(path, VOLUME).read_bytes()
    path.write_bytes(b"".join(map(gzip.compress, re.findall(b"(?s).{1,999}", content))))
    assert_holds(path, VOLUME, chunks=(2, 9, 20))


@pytest.mark.usefixtures("one_thread")
def test_gzip_is_read_in_linear_time_and_little_memory(path, monkeypatch):
    values = volume((64, 64, 512))
    write_nifti(path, values, gzipped=True)
    sizes, decompress = [], gzipped._Stream._decompress

    def counted(stream, most):
        sizes.append(len(data := decompress(stream, most)))
        return data

    monkeypatch.setattr(gzipped._Stream, "_decompress", counted)
    monkeypatch.setattr(gzipped, "STEP_BYTES", 2**12)
    monkeypatch.setattr(gzipped, "MAX_CHECKPOINTS", 32)
    source = gzipped.GzipSource(gzipped.Stamp.of(path), 352, values.shape, values.dtype, "F")
    for start in range(480, -1, -32):
        box = (slice(0, 64), slice(0, 64), slice(start, start + 32))
        np.testing.assert_array_equal(source.read(box), values[box])
    assert sum(sizes) < 2.5 * values.nbytes
    tracemalloc.start()
    needle = source.read((slice(3, 4), slice(5, 6), slice(0, 512)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 8
    np.testing.assert_array_equal(needle.ravel(), values[3, 5])


def test_mrc_with_permuted_axes_an_extended_header_and_no_machine_stamp(path):
    patch(write_mrc(path, VOLUME.astype(">f4"), (3, 1, 2), extended_bytes=160), 212, bytes(4))
    assert_holds(path, VOLUME.astype("f4"))
    assert open_labelled(path).axes == ("y", "x", "z")


@pytest.mark.parametrize(("offset", "value"), [(0, 2**30), (4, -1), (12, 99), (92, 2**31 - 1)])
def test_mrc_with_a_wrong_size_mode_or_extended_header(path, offset, value):
    patch(write_mrc(path, VOLUME), offset, struct.pack("<i", value))
    assert_refused(path, "truncated")


def test_hdf5_links_to_groups(path):
    h5py = pytest.importorskip("h5py")
    other = path.with_name("other.h5")
    with h5py.File(other, "w") as file:
        file.create_dataset("g/a", data=VOLUME, chunks=True)
        file["g/back"] = h5py.ExternalLink(path.name, "/")
    with h5py.File(path, "w") as file:
        file["external"] = h5py.ExternalLink(other.name, "g")
        file.create_dataset("real/a", data=VOLUME + 1, chunks=True)
        file["alias"], file["twin"] = h5py.SoftLink("/real"), file["real"]
        file["real/loop"] = h5py.SoftLink("/")
    assert describe(path).default is None
    assert_holds(path, VOLUME, var="external/a")
    for var in ("real/a", "alias/a", "twin/a"):
        assert_holds(path, VOLUME + 1, var=var)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (("other.h5", "gone"), "'gone' in .*other.h5, which does not exist"),
        ((".", "gone"), "'gone' in .*file, which does not exist"),
        (("other.h5", "virtual"), "lost.h5, which does not exist"),
        ((".", "virtual"), "draws on itself"),
    ],
)
def test_hdf5_virtual_dataset_with_a_missing_source(path, source, cause):
    h5py = pytest.importorskip("h5py")
    for holder, drawn in {path.with_name("other.h5"): ("lost.h5", "a"), path: source}.items():
        layout = h5py.VirtualLayout((3,), "f8")
        layout[...] = h5py.VirtualSource(*drawn, (3,))
        with h5py.File(holder, "w") as file:
            file.create_virtual_dataset("virtual", layout)
            file["exposure"] = [1.0, 2.0]
    assert_refused(path, cause, var="virtual")
    with pytest.raises(ValueError, match=f"one of exposure.*{cause}"):
        open_volume(path)


def test_hdf5_virtual_dataset_with_a_short_source(path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file.create_dataset("frames", data=np.arange(3.0), maxshape=(None,))
        source = h5py.VirtualSource(".", "frames", (9,), maxshape=(None,))
        for name, part in {"whole": 3, "long": 4, "growing": h5py.h5s.UNLIMITED}.items():
            layout = h5py.VirtualLayout((min(part, 4),), "f8", maxshape=(None,))
            layout[:part] = source[:part]
            file.create_virtual_dataset(name, layout)
    assert_holds(path, np.arange(3.0), var="whole")
    assert_holds(path, np.arange(3.0), var="growing")
    assert_refused(path, "more of 'frames'", var="long")


def test_hdf5_odd_variables_leave_the_others_readable(path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file["a"], file["bands"], file["scale"] = VOLUME, VOLUME, np.arange(len(VOLUME))
        file["bands"].attrs["scale_factor"] = [1.0, 2.0]
        file["a"].dims[0].attach_scale(file["scale"])
        int24 = h5py.h5t.STD_I32LE.copy()
        int24.set_size(3)
        h5py.h5d.create(file.id, b"int24", int24, h5py.h5s.create_simple((3,)))
        del file["scale"]
    assert_holds(path, VOLUME, var="a")
    assert_refused(path, "scale_factor", var="bands")
    with pytest.warns(UserWarning, match="'int24' is damaged or not supported"):
        assert list(describe(path).variables) == ["a", "bands"]
    assert_holds(path, VOLUME, var="bands", raw=True)


def test_zarr_unknown_codec_leaves_the_others_readable(path):
    group = pytest.importorskip("zarr").open_group(path, mode="w")
    for name in "ab":
        group.create_array(name, data=VOLUME)
    metadata = path / "b" / "zarr.json"
    metadata.write_text(metadata.read_text().replace("zstd", "novel"))
    assert_holds(path, VOLUME, var="a")
    assert_refused(path, "novel", var="b")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_calibration_and_missing_pixels(path, compression):
    stored = np.array([[31768, 32768], [0, 65535]], "u2")
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0}
    write = pytest.importorskip("tifffile").imwrite
    write(path, stored, compression=compression, imagej=True, metadata=calibration)
    assert_holds(path, stored - 32768.0)
    write(path, stored, compression=compression, extratags=[(42113, "s", 0, "65535", True)])
    assert_holds(path, np.where(stored == 65535, np.nan, stored).astype("f4"))
