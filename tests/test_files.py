"""What holds for every format: values, chunks, tokens, errors and `describe`."""

import dataclasses
import os
import pickle
import subprocess
import sys

import dask
import numpy as np
import pytest
from sample_files import WRITERS, volume, write_hdf5, write_netcdf, write_zarr

import mgreduce
from mgreduce import open_volume
from mgreduce._files import UnreadableFileError, describe, open_labelled
from mgreduce._files.formats.choice import read_file
from mgreduce._files.formats.contiguous import ContiguousSource

VOLUME = volume()
every_format = pytest.mark.parametrize("kind", WRITERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "misleading.NPY"


def source_of(path):
    return read_file(path, None, None, 0).select(None).source


def data_file(path):
    """The file itself, or the one in a folder that holds the first values."""
    if path.is_file():
        return path
    patterns = ("0.0.0", "c/0/0/0", "0/0.0.0", "0/c/0/0/0", "slice8.tif")
    return next(path / name for name in patterns if (path / name).is_file())


@every_format
def test_values_in_any_chunks(path, kind):
    WRITERS[kind](path, VOLUME)
    described = describe(path)
    variable = described.variables[described.default]
    assert (variable.shape, variable.dtype) == (VOLUME.shape, VOLUME.dtype)
    for chunks in ["2kB", ((1, 0, 4), (3, 17), 30)]:
        array = open_volume(path, var=described.default, chunks=chunks)
        assert array.blocks[0, 0, 0].compute(scheduler="sync").dtype == array.dtype == VOLUME.dtype
        np.testing.assert_array_equal(array.compute(scheduler="threads", num_workers=8), VOLUME)
    assert mgreduce.sum(open_volume(path), device="cpu").compute() == VOLUME.sum()


@every_format
def test_an_odd_name_means_only_itself(tmp_path, kind):
    (tmp_path / "a").mkdir()
    WRITERS[kind](tmp_path / "a/b", VOLUME + 1)
    path = WRITERS[kind](tmp_path / "plain", VOLUME)
    for name in ("a\\b", "\udce9%d#mode=zarr?[*]@1"):
        path = path.rename(tmp_path / name)
        np.testing.assert_array_equal(open_volume(path), VOLUME)


@every_format
def test_source_travels_without_data_or_handles(path, kind):
    pickled = pickle.dumps(source_of(WRITERS[kind](path, VOLUME)))
    assert len(pickled) < VOLUME.nbytes / 4
    box = (slice(1, 4), slice(5, 19), slice(15, 35))
    np.testing.assert_array_equal(pickle.loads(pickled).read(box), VOLUME[box])


@pytest.mark.parametrize(
    "kind", ["npy", "hdf5", "netcdf3", "netcdf4", "tiff", "tiff-imagej", "nifti1", "nifti2", "mrc"]
)
def test_one_plain_run_goes_straight_into_a_buffer(path, kind):
    assert source_of(WRITERS[kind](path, VOLUME)).is_streamable


@pytest.mark.parametrize("kind", ["zarr2", "hdf5-gzip", "netcdf4-zlib", "tiff-tiled", "tiff-ome"])
def test_automatic_chunks_join_stored_ones(path, kind):
    described = describe(WRITERS[kind](path, VOLUME))
    stored = described.variables[described.default].chunks
    for limit in [1, 600, 1300, 3000]:
        with dask.config.set({"array.chunk-size": limit}):
            array = open_volume(path)
        assert np.prod(array.chunksize) <= max(limit / array.itemsize, np.prod(stored))
        for lengths, step in zip(array.chunks, stored, strict=True):
            assert not any(np.cumsum(lengths[:-1]) % step)
    assert open_volume(path).npartitions == 1


@every_format
def test_truncated_file_gives_one_error_or_the_right_values(path, kind, caplog):
    file = data_file(WRITERS[kind](path, VOLUME))
    whole = file.read_bytes()
    for length in [0, 5, 100, 400, *(len(whole) * n // 5 for n in range(1, 5)), len(whole) - 3]:
        file.write_bytes(whole[:length])
        try:
            values = source_of(path).read(tuple(slice(0, n) for n in VOLUME.shape))
        except UnreadableFileError as error:
            assert str(path) in str(error)
            assert "\n" not in str(error)
        else:  # Only padding was lost.
            assert length >= len(whole) - 3
            np.testing.assert_array_equal(values, VOLUME)
    assert not caplog.records


@pytest.mark.parametrize("kind", ["hdf5-gzip", "tiff-tiled", "nifti-gzip", "zarr3"])
def test_damage_found_on_reading_names_the_file(path, kind):
    file = data_file(WRITERS[kind](path, volume((5, 200, 37))))
    content = bytearray(file.read_bytes())
    start = 0 if kind == "zarr3" else len(content) * 9 // 10
    content[start : start + 40] = bytes(40)
    file.write_bytes(content)
    array = open_volume(path)
    with pytest.raises(UnreadableFileError, match="damaged") as caught:
        array.compute(scheduler="sync")
    assert str(path) in str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(
    ("kind", "library"),
    [
        ("zarr3", "zarr"),
        ("hdf5", "h5py"),
        ("tiff", "tifffile"),
        ("tiff-folder", "tifffile"),
        ("nifti1", "nibabel"),
        ("mrc", "mrcfile"),
    ],
)
def test_missing_library(path, monkeypatch, kind, library):
    WRITERS[kind](path, VOLUME)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "mgreduce\[files\]"') as caught:
        open_volume(path)
    assert str(path) in str(caught.value)


def test_hdf5_loads_no_library_but_its_own(path):
    write_hdf5(path, VOLUME, chunks=True, compression="gzip")
    script = (
        "import sys, mgreduce; mgreduce.open_volume(sys.argv[1]).compute(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    others = {"zarr", "netCDF4", "tifffile", "nibabel", "mrcfile", "hdf5plugin", "scipy.io"}
    assert not others & set(loaded)


def test_paths_that_hold_no_array(path):
    with pytest.raises(UnreadableFileError, match="does not exist"):
        describe(path)
    path.write_text("time,value\n")
    with pytest.raises(UnreadableFileError, match=r"unknown format.*Zarr.*shape and dtype"):
        describe(path)
    np.savez(path.with_name("a.npz"), VOLUME)
    with pytest.raises(UnreadableFileError, match="zip archive"):
        describe(path.with_name("a.npz"))
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(UnreadableFileError, match="neither a regular file nor a folder"):
        describe(path.with_name("pipe"))


@pytest.mark.parametrize(("var", "cause"), [(None, "several variables"), ("c", "no variable 'c'")])
def test_choice_of_variable(path, var, cause):
    write_hdf5(write_hdf5(path, VOLUME, "a"), VOLUME + 1, "group/b")
    assert describe(path).default is None
    np.testing.assert_array_equal(open_volume(path, var="/group/b"), VOLUME + 1)
    with pytest.raises(ValueError, match=f"{cause}.* a, group/b$") as caught:
        open_volume(path, var=var)
    assert str(path) in str(caught.value)
    assert not isinstance(caught.value, OSError)


def test_description(path):
    write_netcdf(path, VOLUME, chunksizes=(2, 8, 16), attributes={"scale_factor": 0.5})
    described = describe(path)
    assert str(described).splitlines() == [
        "format: NetCDF 4",
        "variable         shape        dtype    axes     stored chunks",
        "field (default)  (5, 20, 37)  float64  z, y, x  (2, 8, 16)",
        "x                (37,)        float64  x        -",
        "y                (20,)        float64  y        -",
        "z                (5,)         float64  z        -",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        described.default = "x"


def test_control_characters_never_leave_a_file(path):
    hostile = "a\x1b[2J\n\x9b\u202eé"
    write_hdf5(path, VOLUME, hostile, {"units": hostile, "DIMENSION_LABELS": [hostile] * 3})
    write_hdf5(path, VOLUME, "other")
    escaped = r"a\x1b[2J\n\x9b\u202eé"
    assert list(describe(path).variables) == [escaped, "other"]
    for var in (hostile, escaped):
        labelled = open_labelled(path, var=var)
        assert (labelled.name, labelled.units, labelled.axes[0]) == (escaped,) * 3
    with pytest.raises(ValueError) as caught:
        open_volume(path, var="\x07")
    assert str(caught.value).isprintable()


@pytest.mark.timeout(10)
@pytest.mark.parametrize("chunks", [1, (1, "auto", -1), {0: 1, 1: 1}, "8B"])
def test_too_many_chunks_are_refused_at_once(path, chunks):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("a", (10**10, 10, 10), "u1")
    with pytest.raises(ValueError, match="chunks, and the limit is 1,000,000"):
        open_volume(path, chunks=chunks)


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    ("chunks", "cause"), [((1, 1), "stored chunks, and the limit"), ((10**6, 10**6), "bytes each")]
)
def test_absurd_stored_chunks_are_refused_at_once(path, chunks, cause):
    pytest.importorskip("zarr").create_array(path, shape=(10**6, 10**6), dtype="u1", chunks=chunks)
    with pytest.raises(UnreadableFileError, match=cause):
        open_volume(path)


@pytest.mark.parametrize("chunks", [0, -2, (1, 2), {3: 1}, "fast"])
def test_wrong_chunks(path, chunks):
    with pytest.raises(ValueError):
        open_volume(write_zarr(path, VOLUME), chunks=chunks)


@pytest.mark.parametrize("offset", [0, 7])
def test_raw(path, offset):
    path.write_bytes(bytes(offset) + VOLUME.astype(">f4").tobytes())
    layout = {"shape": VOLUME.shape, "dtype": ">f4", "offset": offset}
    assert describe(path, **layout).variables["data"].dtype == np.float32
    assert isinstance(read_file(path, **layout).default.source, ContiguousSource)
    np.testing.assert_array_equal(open_volume(path, chunks=9, **layout), VOLUME)
    with pytest.raises(UnreadableFileError, match=r"7,400 bytes after.*check shape.*raw=True"):
        open_volume(path, **layout | {"dtype": "i2"})
    start = open_volume(path, raw=True, **layout | {"shape": VOLUME[:2].shape})
    np.testing.assert_array_equal(start, VOLUME[:2])
    with pytest.raises(UnreadableFileError, match="truncated"):
        open_volume(path, **layout | {"shape": (10**6,) * 3})


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (2,)},
        {"offset": 1},
        {"shape": (-2,), "dtype": "u1"},
        {"shape": (2.5,), "dtype": "u1"},
        {"shape": (2,), "dtype": "nonsense"},
        {"shape": (2,), "dtype": object},
        {"shape": (2,), "dtype": "u1", "offset": -1},
    ],
)
def test_wrong_raw_layout(path, layout):
    path.write_bytes(bytes(16))
    with pytest.raises(ValueError, match=path.name) as caught:
        open_volume(path, **layout)
    assert not isinstance(caught.value, OSError)
