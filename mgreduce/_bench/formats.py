"""Writes a volume in each file format, and reads pieces of it with the format's own library."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from mgreduce._bench.machine import BenchmarkError, array_module
from mgreduce._bench.volumes import DTYPE, Volume, as_dask_array

Slices = tuple[slice, ...]

_DATASET = "volume"
_SLAB_PLANES = 8
_WRITING_THREADS = min(8, os.cpu_count() or 1)


class FileKind(NamedTuple):
    """Files are uncompressed, so that reading doesn't hide all else, and stored plane by plane."""

    library: str
    suffix: str
    write: Callable[[Path, Volume], None]
    read: Callable[[Path, Slices], np.ndarray]


@dataclass(frozen=True)
class _OpenedByWorkers:
    """An open file can't be sent to a worker, and a memory map would be copied into the graph."""

    read: Callable[[Path, Slices], np.ndarray]
    path: Path
    shape: tuple[int, ...]

    dtype = DTYPE
    ndim = 3

    def __getitem__(self, slices: Slices) -> np.ndarray:
        return self.read(self.path, slices)


@contextmanager
def temporary_path(format_name: str, nbytes: int) -> Iterator[Path]:
    """A path with room for `nbytes`, in a folder that is removed after the block."""
    with tempfile.TemporaryDirectory(prefix="mgreduce-bench-") as folder:
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise BenchmarkError(
                f"{Path(folder).parent} has {format_bytes(free)} free, and the file takes "
                f"{format_bytes(nbytes)}. Choose a smaller size, or set TMPDIR."
            )
        yield Path(folder, "volume").with_suffix(FORMATS[format_name].suffix)


def open_with_dask(format_name: str, path: Path, like: da.Array, on_gpu: bool) -> da.Array:
    """The file as a user of dask.array would open it, in the chunks of `like`."""
    source = _OpenedByWorkers(FORMATS[format_name].read, path, like.shape)
    array = as_dask_array(source, like.chunks)
    if not on_gpu:
        return array
    cupy = array_module(on_gpu)
    return array.map_blocks(cupy.asarray, meta=cupy.empty((0,) * array.ndim, DTYPE))


def _slabs(volume: Volume) -> Iterator[Slices]:
    depth = volume.shape[0]
    for start in range(0, depth, _SLAB_PLANES):
        yield slice(start, min(start + _SLAB_PLANES, depth)), slice(None), slice(None)


def _fill(target: Any, volume: Volume) -> None:
    def write_slab(slab: Slices) -> None:
        target[slab] = volume[slab]

    with ThreadPoolExecutor(_WRITING_THREADS) as pool:
        list(pool.map(write_slab, _slabs(volume)))


def _write_npy(path: Path, volume: Volume) -> None:
    header = {"descr": DTYPE.str, "fortran_order": False, "shape": volume.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for slab in _slabs(volume):
            file.write(volume[slab].data)


def _read_npy(path: Path, slices: Slices) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r")[slices])


def _write_zarr(path: Path, volume: Volume) -> None:
    import zarr

    plane = (1, *volume.shape[1:])
    stored = zarr.create_array(
        str(path), shape=volume.shape, chunks=plane, dtype=DTYPE, compressors=None
    )
    _fill(stored, volume)


def _read_zarr(path: Path, slices: Slices) -> np.ndarray:
    import zarr

    return np.asarray(zarr.open_array(str(path), mode="r")[slices])


def _write_hdf5(path: Path, volume: Volume) -> None:
    import h5py

    plane = (1, *volume.shape[1:])
    with h5py.File(path, "w") as file:
        _fill(file.create_dataset(_DATASET, volume.shape, DTYPE, chunks=plane), volume)


def _read_hdf5(path: Path, slices: Slices) -> np.ndarray:
    import h5py

    with h5py.File(path, "r") as file:
        return file[_DATASET][slices]


def _write_tiff(path: Path, volume: Volume) -> None:
    import tifffile

    planes = (plane for slab in _slabs(volume) for plane in volume[slab])
    tifffile.imwrite(
        path, planes, shape=volume.shape, dtype=DTYPE, bigtiff=True, photometric="minisblack"
    )


def _read_tiff(path: Path, slices: Slices) -> np.ndarray:
    import tifffile

    pages = tifffile.imread(path, key=range(slices[0].start, slices[0].stop))
    return pages.reshape(-1, *pages.shape[-2:])[:, slices[1], slices[2]]


def _write_npy_snapshots(path: Path, values: np.ndarray) -> Path:
    for index, snapshot in enumerate(values):
        np.save(path.with_stem(str(index)), snapshot)
    return path.with_stem("*")


def _write_zarr_snapshots(path: Path, values: np.ndarray) -> Path:
    import zarr

    zarr.create_array(path, data=values, chunks=(1, *values.shape[1:]))  # Zstandard by default.
    return path


FORMATS = {
    "npy": FileKind("numpy", ".npy", _write_npy, _read_npy),
    "zarr": FileKind("zarr", ".zarr", _write_zarr, _read_zarr),
    "hdf5": FileKind("h5py", ".h5", _write_hdf5, _read_hdf5),
    "tiff": FileKind("tifffile", ".tif", _write_tiff, _read_tiff),
}
# By format: the case's name, and a writer of snapshots that returns what to open.
SNAPSHOTS = {
    "npy": ("npy, a file for each", _write_npy_snapshots),
    "zarr": ("zarr, Zstandard, a chunk for each", _write_zarr_snapshots),
}
