"""An opening sees every earlier write, and an older array says why it refuses a file."""

import gzip
import os
import shutil
import zipfile
from pathlib import Path

import dask
import numpy as np
import pytest
from clusters import connected, persisted
from sample_files import WRITERS, volume, write_hdf5, write_nifti, write_npy, write_zarr

import mgreduce
from mgreduce import open_volume
from mgreduce._files import UnreadableFileError, open_labelled
from mgreduce._files.formats import gzipped

# Constant values compress to the same size, so that only the bytes tell the files apart.
OLD, NEW = (np.full((5, 20, 37), value, "i2") for value in (3, 7))


@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


def files_in(path):
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def overwrite_keeping_times(path, model):
    """Gives a file or a folder the bytes of another, as a live memory map would."""
    for file, new in zip(files_in(path), files_in(model), strict=True):
        status = file.stat()
        file.write_bytes(new.read_bytes())
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def write_zipped_zarr(path, array):
    folder = write_zarr(path.with_suffix(".zarr"), array, compressors=None)
    with zipfile.ZipFile(path, "w") as archive:
        for file in files_in(folder):
            archive.write(file, file.relative_to(folder))
    return path


def write_virtual_hdf5(path, array):
    h5py = pytest.importorskip("h5py")
    write_hdf5(path.with_name("source.h5"), array, "v", chunks=(2, 8, 16))
    layout = h5py.VirtualLayout(array.shape, array.dtype)
    layout[...] = h5py.VirtualSource("source.h5", "v", array.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("v", layout)
    return path


def write_linked_hdf5(path, array):
    h5py = pytest.importorskip("h5py")
    write_hdf5(path.with_name("target.h5"), array, "v", chunks=(2, 8, 16))
    with h5py.File(path, "w") as file:
        file["v"] = h5py.ExternalLink("target.h5", "v")
    return path


def write_stack(path, array):
    return [write_npy(path.with_suffix(f".{z}.npy"), plane) for z, plane in enumerate(array)]


KINDS = WRITERS | {
    "zarr-zip": write_zipped_zarr,
    "hdf5-virtual": write_virtual_hdf5,
    "hdf5-linked": write_linked_hdf5,
    "stack": write_stack,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_keeps_size_and_time_is_seen(tmp_path, client, kind):
    (live := tmp_path / "live").mkdir()
    (model := tmp_path / "model").mkdir()
    path = KINDS[kind](live / "scan", OLD)
    KINDS[kind](model / "scan", NEW)
    old = persisted(open_volume(path))
    overwrite_keeping_times(live, model)
    new = open_volume(path)
    assert mgreduce.sum(persisted(new)).compute() == NEW.sum()
    # One graph merges equal keys, with no cluster too.
    np.testing.assert_array_equal((new - old).compute(), NEW - OLD)
    np.testing.assert_array_equal(new.compute(scheduler="sync"), NEW)


def test_a_raw_file_behind_a_live_memory_map(tmp_path, client):
    live = np.memmap(path := tmp_path / "live.raw", "u1", "w+", shape=(4, 6))
    kept = []
    for value in range(3):
        live[:] = value
        kept.append(persisted(open_volume(path, shape=live.shape, dtype="u1")))
    assert [mgreduce.sum(array).compute() for array in kept] == [0, 24, 48]


def test_a_gzip_stream_does_not_resume_from_an_earlier_openings_state(tmp_path, monkeypatch):
    monkeypatch.setattr(gzipped, "STEP_BYTES", 512)
    for name, values in (("live", OLD), ("model", NEW)):
        path = write_nifti(tmp_path / name, values)
        path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=0))
    np.testing.assert_array_equal(open_volume(tmp_path / "live").compute(scheduler="sync"), OLD)
    overwrite_keeping_times(tmp_path / "live", tmp_path / "model")
    end = open_volume(tmp_path / "live", chunks=(5, 20, 10))[..., 30:]
    np.testing.assert_array_equal(end.compute(scheduler="sync"), NEW[..., 30:])


@pytest.mark.parametrize("chunks", [None, (2, 8, 16), (16, 64, 64)])
def test_an_hdf5_file_that_this_process_is_still_writing(tmp_path, chunks):
    with pytest.importorskip("h5py").File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", data=OLD, chunks=chunks, maxshape=chunks and (None,) * 3)
        for values in (NEW, OLD):
            dataset[...] = values
            np.testing.assert_array_equal(open_volume(path).compute(scheduler="sync"), values)


def test_a_variable_that_is_taken_twice_from_one_opening_is_read_once(tmp_path):
    first = open_labelled(write_hdf5(tmp_path / "a.h5", OLD))
    assert first.sibling(None).array.name == first.array.name


@pytest.mark.parametrize("kind", WRITERS)
def test_a_copy_is_read_only_if_it_has_the_originals_time(tmp_path, kind):
    (node := tmp_path / "node").mkdir()
    values = volume()
    array = open_volume(WRITERS[kind](node / "scan", values))
    shutil.copytree(node.rename(tmp_path / "original"), node)  # It keeps times, as `cp -p` does.
    with dask.config.set(scheduler="sync"):
        np.testing.assert_array_equal(array, values)
        for file in files_in(node):
            os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))
        with pytest.raises(UnreadableFileError, match=r"scan.* another modification time.*`cp -p`"):
            array.compute()
