"""TIFF, MRC and NIfTI as other programs write them. The values written are the oracle."""

import bz2
import gzip
import json
import lzma
import pickle
import struct

import numpy as np
import pytest
from sample_files import (
    volume,
    write_mrc,
    write_nifti,
    write_tiff,
    write_tiff_folder,
    write_tiff_pages,
)

import mgreduce
from mgreduce import describe, open_volume
from mgreduce._files import UnreadableFileError, open_labelled

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")
# A file that is read rightly gives no warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STACK = volume((12, 20, 37), "u2")
PAGE = STACK[0]
BANDS = volume((20, 37, 3))
PLAIN = {"metadata": None, "photometric": "minisblack"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.tif"


def assert_holds(path, expected, **options):
    """Whole, and in chunks that cut every axis."""
    for chunks in ("auto", tuple(n // 2 + 1 for n in expected.shape)):
        actual = open_volume(path, chunks=chunks, **options).compute(scheduler="sync")
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_refused_unless_raw(path, cause, stored, **options):
    with pytest.raises(UnreadableFileError, match=f"{cause}.*raw=True") as caught:
        open_volume(path, **options)
    assert str(path) in str(caught.value)
    assert_holds(path, stored, raw=True, **options)


def write_pages(path, pages, bigtiff=False, **options):
    with tifffile.TiffWriter(path, bigtiff=bigtiff) as tiff:
        for page in pages:
            tiff.write(page, **PLAIN | options)
    return path


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def gdal_tags(nodata=None, scales=(), offsets=()):
    items = "".join(
        f'<Item name="{role.upper()}" sample="{band}" role="{role}">{value}</Item>'
        for role, values in (("scale", scales), ("offset", offsets))
        for band, value in enumerate(values)
        if value is not None
    )
    tags = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    return tags if nodata is None else [*tags, (42113, "s", 0, nodata)]


class TestSeries:
    @pytest.mark.parametrize(
        "options",
        [
            {"software": "SI.LINE_FORMAT_VERSION = 1", "bigtiff": True},
            {"software": "SI.LINE_FORMAT_VERSION = 1", "bigtiff": True, "compression": "zlib"},
            {"description": "state.configPath = ''"},
            {"extratags": [(43314, "B", 256, bytes(256))]},
        ],
        ids=["ScanImage", "compressed ScanImage", "old ScanImage", "NIH"],
    )
    def test_stack_of_a_vendor(self, path, options):
        assert_holds(write_pages(path, STACK, **options), STACK)

    def test_aperio_slide_with_a_thumbnail(self, path):
        slide = volume((48, 64, 3), "u1")
        options = {"description": "Aperio Image Library", "metadata": None, "compression": "zlib"}
        with tifffile.TiffWriter(path) as tiff:
            tiff.write(slide, tile=(16, 16), **options)
            tiff.write(slide[::4, ::4], **options)
        assert_holds(path, slide, var="0")
        assert_holds(path, slide[::4, ::4], var="1")

    def test_lsm_whose_tags_give_the_sizes_before_compression(self, path):
        info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
        info["MagicNumber"], info["StructureSize"] = 50350412, info.nbytes
        info["DimensionZ"], info["DimensionY"], info["DimensionX"] = STACK.shape
        info["DimensionChannels"] = info["DimensionTime"] = 1
        tags = [(34412, "B", info.nbytes, info.tobytes())]
        with tifffile.TiffWriter(path) as tiff:
            for page in STACK:
                tiff.write(page, compression="lzw", extratags=tags, **PLAIN)
                tiff.write(page[::4, ::4], subfiletype=1, **PLAIN)
        with tifffile.TiffFile(path, mode="r+", is_lsm=False) as tiff:
            for page in tiff.pages[::2]:
                page.tags["StripByteCounts"].overwrite(PAGE.nbytes)
        assert_holds(path, STACK)

    def test_ndtiff_whose_index_finds_the_pages_of_two_files(self, tmp_path):
        index = b""
        for name, times in {"a.tif": range(6), "b.tif": range(6, 12)}.items():
            path, summary = tmp_path / name, b"{}"
            with tifffile.TiffWriter(path) as tiff:
                tiff.filehandle.write(struct.pack("<5I", 483729, 3, 0, 2355492, 2) + summary)
                tiff.filehandle.write(bytes(2))
                for t in times:
                    tags = [(51123, "s", 0, '{"frame": 0}')]
                    at, _ = tiff.write(STACK[t], extratags=tags, returnoffset=True, **PLAIN)
                    for text in (json.dumps({"time": t}), name):
                        index += struct.pack("<I", len(text)) + text.encode()
                    index += struct.pack("<8I", at, 37, 20, 1, 0, 0, 0, 0)
            with tifffile.TiffFile(path) as tiff:
                assert tiff.is_micromanager
        (tmp_path / "NDTiff.index").write_bytes(index)
        assert_holds(tmp_path / "a.tif", STACK)
        with pytest.raises(UnreadableFileError, match=r"a\.tif reads as its whole set of files"):
            open_volume(tmp_path)

    @pytest.mark.parametrize("compression", [None, "zlib"])
    @pytest.mark.parametrize("shape", [(3, 20, 37), (3, 2, 20, 37), (3, 1, 20, 37), (3, 1, 7)])
    def test_appended_writes_are_one_stack(self, path, shape, compression):
        values = volume(shape)
        for frame in values:
            write_tiff(path, frame, append=True, compression=compression)
        assert_holds(path, values)
        assert_holds(path, values[2], var="2")

    def test_series_with_their_own_names_are_not_stacked(self, path):
        for name in ("cells", "labels"):
            write_tiff(path, PAGE, append=True, metadata={"name": name})
        assert (list(describe(path).variables), describe(path).default) == (["0", "1"], None)

    @pytest.mark.parametrize("options", [{}, {"contiguous": True}, {"metadata": None}])
    def test_frames_from_one_writer_are_one_stack(self, path, options):
        with tifffile.TiffWriter(path) as tiff:
            for frame in STACK:
                tiff.write(frame, **options)
        assert_holds(path, STACK)

    def test_pages_that_the_metadata_leaves_out(self, path):
        write_tiff(path, STACK, ome=True)
        write_tiff(path, PAGE[::4, ::4], append="force", metadata=None, subfiletype=1)
        assert_holds(path, STACK)
        write_tiff(path, PAGE, append="force", metadata=None)
        assert_refused_unless_raw(path, r"1 page\(s\) that its metadata leaves out", STACK)


class TestOmeSet:
    START = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">'

    def write(self, folder, holder):
        """Two images of three planes, and a file for each plane."""
        images = ""
        for image in range(2):
            images += (
                f'<Image ID="Image:{image}"><Pixels Type="uint16" DimensionOrder="XYZCT" '
                'SizeX="37" SizeY="20" SizeZ="3" SizeC="1" SizeT="1">'
            )
            for z, n in enumerate(range(3 * image, 3 * image + 3)):
                name = f"{n}.ome.tif"
                images += (
                    f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
                    f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
                )
                stub = f'{self.START.format(name)}<BinaryOnly MetadataFile="{holder}"/></OME>'
                write_tiff(folder / name, STACK[n], description=stub, metadata=None)
            images += "</Pixels></Image>"
        xml = f"{self.START.format(holder)}{images}</OME>"
        if holder.endswith(".tif"):
            write_tiff(folder / holder, STACK[0], description=xml, metadata=None)
        else:
            (folder / holder).write_text(xml)

    @pytest.mark.parametrize("holder", ["set.companion.ome", "0.ome.tif"])
    def test_a_file_opens_the_image_that_it_belongs_to(self, tmp_path, holder):
        self.write(tmp_path, holder)
        assert_holds(tmp_path / "1.ome.tif", STACK[:3])
        assert_holds(tmp_path / "5.ome.tif", STACK[3:6], var="data")
        assert_holds(tmp_path, STACK[:6])

    @pytest.mark.parametrize("lost", ["set.companion.ome", "2.ome.tif"])
    def test_an_incomplete_set_is_named(self, tmp_path, lost):
        self.write(tmp_path, "set.companion.ome")
        (tmp_path / lost).unlink()
        assert_refused_unless_raw(
            tmp_path / "1.ome.tif", "OME metadata.*set.companion.ome", STACK[1]
        )

    def test_damaged_metadata_is_named(self, path):
        write_pages(path, STACK, description="<OME><Image></OME>")
        assert_refused_unless_raw(path, "cannot be read by its OME metadata", STACK)


class TestSegments:
    @pytest.mark.parametrize("layout", [{"tile": (16, 16)}, {"rowsperstrip": 16}])
    @pytest.mark.parametrize(
        "compression", ["jpeg", "jpeg2000", "png", "webp", "lerc", "zstd", "packbits"]
    )
    def test_page_cut_into_chunks(self, path, compression, layout):
        pages = volume((2, 40, 50, 3), "u1")
        write_tiff(path, pages, photometric="rgb", compression=compression, **layout)
        # A lossy codec's oracle is the library, reading whole pages.
        assert_holds(path, tifffile.imread(path) if compression == "jpeg" else pages)

    @pytest.mark.parametrize("bands", [1, 3])
    def test_nan_in_the_masks_of_lerc(self, path, bands):
        values = volume((bands, 16, 32), "f4")
        values[values < 30] = np.nan
        values = values.squeeze()
        planar = {"planar": True} if bands > 1 else {}
        tile = imagecodecs.lerc_encode(np.nan_to_num(values), masks=~np.isnan(values), **planar)
        values = np.moveaxis(values, 0, -1) if bands > 1 else values
        layout = {"shape": values.shape, "dtype": "f4", "tile": (16, 32), "compression": "lerc"}
        write_tiff(path, iter([tile]), **layout, planarconfig="contig" if bands > 1 else None)
        assert_holds(path, values)

    @pytest.mark.parametrize(
        ("dtype", "nodata", "delivered"),
        [
            ("f4", "-3.4028234663852886e+38", "f4"),
            ("f4", "nan", "f4"),
            ("f4", "-9999,9", "f4"),
            ("f8", "-1.79769e+308", "f8"),
            ("i1", "127", "f4"),
            ("i2", "32767", "f4"),
            ("i2", "-9999.0", "f4"),
            ("i8", "9223372036854775807", "f8"),
            ("u1", "-9999", "u1"),
            ("u1", None, "u1"),
        ],
    )
    def test_absent_tiles(self, path, dtype, nodata, delivered):
        tile = np.full((16, 16), 7, dtype)
        options = {"shape": (32, 32), "dtype": dtype, "tile": (16, 16), "compression": "zlib"}
        write_tiff(path, iter([tile, None, None, tile]), extratags=gdal_tags(nodata), **options)
        expected = np.full((32, 32), 0 if delivered == "u1" else np.nan, delivered)
        expected[:16, :16] = expected[16:, 16:] = 7
        assert_holds(path, expected)

    def test_the_only_strip_is_absent(self, path):
        write_tiff(path, PAGE, extratags=gdal_tags("9"), metadata=None)
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for tag in ("StripOffsets", "StripByteCounts"):
                tiff.pages[0].tags[tag].overwrite(0)
        assert_holds(path, np.full(PAGE.shape, np.nan, "f4"))


class TestValues:
    @pytest.mark.parametrize("compression", [None, "zlib"])
    @pytest.mark.parametrize(("planarconfig", "axis"), [("contig", 2), ("separate", 0)])
    def test_a_scale_and_an_offset_for_each_band(self, path, planarconfig, axis, compression):
        tags = gdal_tags("5", scales=[0.5, None, 4], offsets=[None, -3, 10])
        options = {"planarconfig": planarconfig, "compression": compression, "extratags": tags}
        write_tiff(path, np.moveaxis(BANDS, 2, axis), **options, **PLAIN)
        expected = np.where(BANDS == 5, np.nan, BANDS * [0.5, 1, 4] + [0, -3, 10])
        assert_holds(path, np.moveaxis(expected, 2, axis))

    def test_each_slice_of_a_folder_has_its_own_scale(self, tmp_path):
        for scale in (2, 3):
            write_tiff(tmp_path / f"{scale}.tif", PAGE, extratags=gdal_tags(scales=[scale]))
        assert_holds(tmp_path, np.stack([PAGE * 2.0, PAGE * 3.0]))
        for files in (tmp_path, tmp_path / "*.tif"):
            assert_holds(files, np.stack([PAGE, PAGE]), raw=True)

    @pytest.mark.parametrize(
        ("dtype", "stored", "nodata"),
        [("f4", np.finfo("f4").min, "-3.40282e+38"), ("u8", 2**64 - 1, str(2**64 - 1))],
    )
    def test_nodata_at_the_end_of_the_range(self, path, dtype, stored, nodata):
        write_tiff(path, np.array([[stored, 2]], dtype), extratags=gdal_tags(nodata))
        assert_holds(path, np.array([[np.nan, 2]], np.result_type("f4", dtype)))

    @pytest.mark.parametrize(("planarconfig", "axis"), [("contig", 2), ("separate", 0), (None, 2)])
    def test_internal_mask(self, path, planarconfig, axis):
        valid, image = PAGE > 40, BANDS if planarconfig else BANDS[..., :1]
        expected = np.where(valid[..., None], image, np.nan).astype("f4")
        image, expected = (np.moveaxis(a, 2, axis).squeeze() for a in (image, expected))
        with tifffile.TiffWriter(path) as tiff:
            tiff.write(image, planarconfig=planarconfig, **PLAIN)
            tiff.write(valid, photometric="mask", subfiletype=4, tile=(16, 16), metadata=None)
        assert_holds(path, expected)
        assert_holds(path, valid, var="1")
        assert mgreduce.count(open_volume(path, chunks=15)).compute() == (expected >= 0).sum()

    def test_mask_that_fits_no_image(self, path):
        with tifffile.TiffWriter(path) as tiff:
            tiff.write(STACK[:2], **PLAIN)
            tiff.write(PAGE > 40, photometric="mask", subfiletype=4, metadata=None)
        assert_refused_unless_raw(path, "mask .* fits no single image", STACK[:2])

    @pytest.mark.parametrize(
        ("options", "caveat"),
        [
            ({"imagej": True, "metadata": {"cf": 1, "c0": 1, "c2": 3}}, "calibration curve 1"),
            ({"imagej": True, "metadata": {"cf": 0, "zeroclip": "true"}}, "clips at zero"),
            ({"extratags": gdal_tags("none")}, "nodata 'none'"),
            ({"extratags": gdal_tags(scales=["<"])}, "damaged GDAL metadata"),
            ({"extratags": [(42112, "s", 0, '<a><Item name="NODATA_VALUES"/></a>')]}, "colour"),
        ],
    )
    def test_what_is_not_read_is_refused(self, path, options, caveat):
        assert_refused_unless_raw(write_tiff(path, PAGE, **options), caveat, PAGE)

    def test_pages_that_differ_in_scale(self, path):
        for scale in (2, 3):
            write_tiff(path, PAGE, append=True, extratags=gdal_tags(scales=[scale]), **PLAIN)
        assert_refused_unless_raw(path, "pages that differ", np.stack([PAGE] * 2))

    def test_a_series_in_doubt_leaves_the_others_readable(self, path):
        write_tiff(path, PAGE, extratags=gdal_tags("none"))
        write_tiff(path, PAGE[:2], append=True)
        assert_refused_unless_raw(path, "variable '0' has GDAL nodata 'none'", PAGE, var="0")
        assert_holds(path, PAGE[:2], var="1")

    @pytest.mark.parametrize(
        ("element", "matters"),
        [
            ("<Histograms/>", False),
            ("<NoDataValue>5.0E+00</NoDataValue><Scale>2</Scale><Offset>0</Offset>", False),
            ("<NoDataValue>-9999</NoDataValue>", False),
            ("<NoDataValue>6</NoDataValue>", True),
            ("<Scale>1</Scale>", True),
            ("<Offset>1</Offset>", True),
            ("<Scale>", True),
        ],
    )
    def test_aux_xml_is_refused_if_it_changes_values(self, path, element, matters):
        write_tiff(path, PAGE, extratags=gdal_tags("5", scales=[2]))
        xml = f'<PAMDataset><PAMRasterBand band="1">{element}</PAMRasterBand></PAMDataset>'
        path.with_suffix(".tif.aux.xml").write_text(xml)
        if matters:
            assert_refused_unless_raw(path, "file.tif.aux.xml", PAGE)
        else:
            assert_holds(path, np.where(PAGE == 5, np.nan, PAGE * 2.0))

    @pytest.mark.parametrize("each_band", [False, True])
    @pytest.mark.parametrize("compression", [None, "zlib"])
    def test_mask_in_a_side_file(self, path, each_band, compression):
        write_tiff(path, BANDS, planarconfig="contig", **PLAIN)
        valid = BANDS > 40 if each_band else PAGE > 40
        beside, layout = path.with_suffix(".tif.msk"), "contig" if each_band else None
        write_tiff(beside, np.uint8(valid) * 255, compression=compression, planarconfig=layout)
        expected = np.where(np.atleast_3d(valid), BANDS, np.nan).astype("f4")
        assert_holds(path, expected)
        assert_holds(path.parent, expected[None])
        assert_holds(path, BANDS, raw=True)
        write_tiff(beside, np.uint8(PAGE[:5]))
        assert_refused_unless_raw(path, "mask in file.tif.msk", BANDS)

    @pytest.mark.parametrize(("planarconfig", "axis"), [("contig", 2), ("separate", 0)])
    @pytest.mark.parametrize(("photometric", "bands"), [("minisblack", 2), ("rgb", 4)])
    @pytest.mark.parametrize("dtype", ["u1", "f4"])
    def test_alpha_hides_pixels_of_a_map_only(
        self, path, planarconfig, axis, photometric, bands, dtype
    ):
        stored = volume((20, 37, bands), dtype)
        stored[..., -1] = np.where(PAGE < 40, 0, 255)
        expected = stored[..., :-1].astype("f4")
        expected[PAGE < 40] = np.nan
        stored, expected = (np.moveaxis(image, 2, axis) for image in (stored, expected))
        options = {"photometric": photometric, "planarconfig": planarconfig, "extrasamples": [2]}
        assert_holds(write_tiff(path, stored, **options), stored)
        on_a_map = [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 5, 5, 0))]
        assert_holds(write_tiff(path, stored, extratags=on_a_map, **options), expected)
        assert_holds(path, stored, raw=True)
        assert mgreduce.nansum(open_volume(path)).compute() == np.nansum(expected)
        for many in (path.parent, path.parent / "*"):
            assert_holds(many, expected[None])
            assert_holds(many, stored[None], raw=True)

    def test_a_band_of_data_is_not_taken_for_an_alpha(self, path):
        stored = volume((20, 37, 4), "u1")
        write_tiff(path, stored, photometric="rgb", extrasamples=[2], extratags=gdal_tags("255"))
        with pytest.raises(UnreadableFileError, match=r"alpha band.*band of data.*raw=True"):
            open_volume(path).compute()
        assert_holds(path, stored, raw=True)

    @pytest.mark.parametrize("beside", ["file.tif", "objects/3f9a"])
    def test_side_files_of_a_link(self, path, beside):
        (path.parent / "objects").mkdir()
        path.symlink_to(write_tiff(path.parent / "objects/3f9a", PAGE))
        write_tiff(path.parent / f"{beside}.msk", np.uint8(PAGE > 40))
        expected = np.where(PAGE > 40, PAGE, np.nan).astype("f4")
        assert_holds(path, expected)
        assert_holds(path.parent, expected[None])
        scaled = '<PAMDataset><PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand></PAMDataset>'
        (path.parent / f"{beside}.aux.xml").write_text(scaled)
        with pytest.raises(UnreadableFileError, match=r"scale or offset in .*aux\.xml"):
            open_volume(path)

    def test_a_later_slice_in_doubt_is_refused_when_it_is_read(self, tmp_path):
        write_tiff(tmp_path / "1.tif", PAGE)
        write_tiff(tmp_path / "2.tif", PAGE, imagej=True, metadata={"cf": 4})
        with pytest.raises(UnreadableFileError, match=r"2\.tif has an ImageJ calibration curve 4"):
            open_volume(tmp_path).compute(scheduler="sync")
        assert_holds(tmp_path, np.stack([PAGE, PAGE]), raw=True)


class TestTasks:
    @pytest.mark.parametrize(
        "write",
        [
            write_tiff_folder,
            write_tiff_pages,
            lambda path, pages: write_pages(path, pages, extratags=gdal_tags("5")),
        ],
    )
    def test_a_task_does_not_grow_with_the_stack(self, tmp_path, monkeypatch, write):
        monkeypatch.setattr("mgreduce._plan.task_sizes._MOST_FILE_TASK_BYTES", 1)

        def largest_tasks(count):
            values = volume((count, 2, 2))
            array = open_volume(write(tmp_path / f"{count:03}", values), chunks=(1, 2, 2))
            folded = mgreduce.max(array, axis=(1, 2))
            return [max(len(pickle.dumps(t)) for t in a.dask.values()) for a in (array, folded)]

        np.testing.assert_allclose(largest_tasks(100), largest_tasks(4), atol=32)

    def test_folds_find_their_slices(self, tmp_path, monkeypatch):
        monkeypatch.setattr("mgreduce._plan.task_sizes._MOST_FILE_TASK_BYTES", 3000)
        array = open_volume(write_tiff_folder(tmp_path / "a", STACK), chunks=(2, 10, -1))
        weights = open_volume(write_tiff_folder(tmp_path / "w", STACK[:1] + 1), chunks=(1, 10, -1))
        expected = np.average(STACK, (0, 2), np.broadcast_to(PAGE + 1.0, STACK.shape))
        np.testing.assert_allclose(mgreduce.nanmean(array, (0, 2), weights=weights), expected)

    def test_two_files_with_the_same_chunks_stay_apart_when_fused(self, tmp_path):
        a, b = (open_volume(write_tiff(tmp_path / f"{n}", STACK * n), chunks=9) for n in (3, 1))
        np.testing.assert_array_equal((a - b).compute(), STACK * 2)

    def test_every_slice_counts_as_an_input(self, tmp_path):
        write_tiff_folder(tmp_path, STACK)
        assert open_labelled(tmp_path).files == {tmp_path, *tmp_path.iterdir()}


class TestMrc:
    BYTES = np.array([[[100, 200], [50, 250]]] * 2, "u1")
    IMOD = 1146047817

    @pytest.mark.parametrize(
        ("stamp", "flags", "limits", "dtype"),
        [
            (IMOD, 0, (0, 0), "u1"),
            (IMOD, 12, (0, 0), "u1"),
            (IMOD, 1, (50, 250), "i1"),
            (0, 0, (50, 250), "u1"),
            (0, 0, (-56, 100), "i1"),
            (0, 0, (0, 0), "i1"),
        ],
    )
    def test_sign_of_bytes(self, path, stamp, flags, limits, dtype):
        patch(write_mrc(path, self.BYTES.view("i1")), 152, struct.pack("<2i", stamp, flags))
        patch(path, 76, struct.pack("<2f", *limits))
        assert_holds(path, self.BYTES.view(dtype))

    def test_packed_bytes_are_named(self, path):
        patch(write_mrc(path, self.BYTES.view("i1")), 152, struct.pack("<2i", self.IMOD, 16))
        assert_refused_unless_raw(path, "4-bit", self.BYTES)
        patch(path, 12, struct.pack("<i", 101))
        with pytest.raises(UnreadableFileError, match="is MRC of mode 101, 4-bit values"):
            describe(path)

    @pytest.mark.parametrize("compress", [bytes, gzip.compress])
    @pytest.mark.parametrize("dtype", ["<i2", ">f4"])
    def test_without_its_mark(self, path, dtype, compress):
        patch(write_mrc(path, STACK.astype(dtype), extended_bytes=80), 208, bytes(8))
        path.write_bytes(compress(path.read_bytes()))
        assert_holds(path, STACK.astype(dtype[1:]))

    def test_raw_labels_are_not_taken_for_it(self, path):
        labels = np.resize(np.int32([3, 1, 2]), 999)
        labels.tofile(path)
        assert_holds(path, labels, shape=labels.shape, dtype="i4")

    @pytest.mark.parametrize(("compress", "kind"), [(bz2.compress, "bzip2"), (lzma.compress, "xz")])
    def test_other_archives_are_named(self, path, compress, kind):
        path.write_bytes(compress(write_mrc(path, STACK).read_bytes()))
        with pytest.raises(UnreadableFileError, match=f"{kind} archive: unpack it"):
            describe(path)


class TestNifti:
    def test_raw_leaves_out_the_slope(self, path):
        assert_holds(write_nifti(path, STACK, scaling=(2, 5)), STACK, raw=True)

    @pytest.mark.parametrize(("fields", "name"), [("RGB", "a.nii"), ("RGBA", "a.nii.gz")])
    def test_colours(self, tmp_path, fields, name):
        nibabel = pytest.importorskip("nibabel")
        samples = volume((4, 5, 6, len(fields)), "u1")
        records = samples.view([(field, "u1") for field in fields])[..., 0]
        nibabel.save(nibabel.Nifti1Image(records, np.eye(4)), tmp_path / name)
        assert_holds(tmp_path / name, np.moveaxis(samples, 3, 0), var="rgb")
        assert open_labelled(tmp_path / name, var="rgb").axes == ("s", "x", "y", "z")
        opened = mgreduce.open_volume(tmp_path / name)
        assert mgreduce.sum_fields(opened)["G"].compute() == samples[..., 1].sum()
        with pytest.raises(TypeError, match=r"records.*sum_fields"):
            mgreduce.mean(opened)

    def test_a_pair_is_named(self, tmp_path):
        nibabel = pytest.importorskip("nibabel")
        nibabel.save(nibabel.Nifti1Pair(STACK, np.eye(4)), tmp_path / "a.img")
        with pytest.raises(UnreadableFileError, match="header of a NIfTI pair"):
            describe(tmp_path / "a.hdr")
