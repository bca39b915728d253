"""Writes the benchmarks' files, plain and compressed, and reads them with their own libraries."""

import itertools
import math
import shutil
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from dask.utils import format_bytes

from mgreduce._backends.threads import most_threads
from mgreduce._bench.machine import BenchmarkError
from mgreduce._bench.oracle import WrongValueError
from mgreduce._bench.volumes import DTYPE, Volume, statistics_of

# By format: its library and its suffix.
FORMATS = {
    "npy": ("numpy", ".npy"),
    "zarr": ("zarr", ".zarr"),
    "hdf5": ("h5py", ".h5"),
    "tiff": ("tifffile", ".tif"),
}
COMPRESSIONS = {"zarr": "Zstandard", "hdf5": "gzip", "tiff": "deflate"}


_DATASET, _SLAB_PLANES = "volume", 8
_MEAN_COUNT, _BLOCKS_ACROSS = 300, 8
_DISTINCT_BLOCKS = 7  # Drawing and compressing every block would take longer than the benchmark.

Streams = list[tuple[Path, int, int]]  # Each compressed piece's file, offset and length.
Decode = Callable[[bytes, np.ndarray], Any]  # It may use the array, of a block's bytes.


@contextmanager
def temporary_path(format_name: str, nbytes: int) -> Iterator[Path]:
    """A path with room for `nbytes`, in a folder that is removed after the block."""
    with tempfile.TemporaryDirectory(prefix="mgreduce-bench-") as folder:
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise BenchmarkError(
                f"{Path(folder).parent} has {format_bytes(free)} free, and the file takes "
                f"{format_bytes(nbytes)}. Choose a smaller size, or set TMPDIR."
            )
        yield Path(folder, "volume").with_suffix(FORMATS[format_name][1])


@dataclass(frozen=True, kw_only=True)
class StoredVolume(Volume):
    """A volume whose slices come from its file, as a user of dask.array would read them.

    An open file can't be sent to a worker, and a memory map would be copied into the graph.
    """

    format_name: str
    path: Path

    def __getitem__(self, slices: tuple[slice, ...]) -> np.ndarray:
        library = import_module(FORMATS[self.format_name][0])
        if self.format_name == "npy":
            return np.asarray(np.load(self.path, mmap_mode="r")[slices])
        if self.format_name == "zarr":
            return library.open_array(self.path, mode="r")[slices]
        if self.format_name == "hdf5":
            with library.File(self.path, "r") as file:
                return file[_DATASET][slices]
        pages = library.imread(self.path, key=range(slices[0].start, slices[0].stop))
        return pages.reshape(-1, *self.shape[1:])[:, slices[1], slices[2]]


@contextmanager
def stored(format_name: str, volume: Volume) -> Iterator[StoredVolume]:
    """Writes `volume` plane by plane, uncompressed so that reading doesn't hide all else."""
    library, shape = import_module(FORMATS[format_name][0]), volume.shape
    layout = {"shape": shape, "dtype": DTYPE, "chunks": (1, *shape[1:])}
    fill = partial(volume.to_dask((_SLAB_PLANES, -1, -1)).store, lock=False, scheduler="threads")
    planes = (volume[index : index + 1, :, :][0] for index in range(shape[0]))
    with temporary_path(format_name, volume.nbytes) as path:
        if format_name == "npy":
            with path.open("wb") as file:
                header = {"descr": DTYPE.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(planes)
        elif format_name == "zarr":
            fill(library.create_array(path, **layout, compressors=None))
        elif format_name == "hdf5":
            with library.File(path, "w") as file:
                fill(file.create_dataset(_DATASET, **layout))
        else:
            library.imwrite(path, planes, shape=shape, dtype=DTYPE, bigtiff=True, photometric=1)
        yield StoredVolume(shape, format_name=format_name, path=path)


class Blocks(ABC):
    """A volume of cubic blocks, which repeat a few distinct ones in turn."""

    dtype: np.dtype
    longest_side: int
    tolerance: float
    is_shuffled = False  # In HDF5.

    @abstractmethod
    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        """The values of one block."""

    def __init__(self, nbytes: int) -> None:
        layer = self.dtype.itemsize * _BLOCKS_ACROSS**2
        # A multiple of the blocks across, so that a block divides into a TIFF's strips.
        multiples = max(int(math.cbrt(nbytes / layer)) // _BLOCKS_ACROSS, 1)
        self.side = min(self.longest_side, multiples * _BLOCKS_ACROSS)
        self.grid = max(round(nbytes / (layer * self.side**3)), 1), *[_BLOCKS_ACROSS] * 2
        shape = tuple(count * self.side for count in self.grid)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        rng = np.random.default_rng(0)
        self._blocks = [self._draw(rng).astype(self.dtype) for _ in range(_DISTINCT_BLOCKS)]
        self._layout: dict[str, Any] = {"shape": shape, "dtype": self.dtype}
        repeats = np.bincount(np.arange(math.prod(self.grid)) % _DISTINCT_BLOCKS)
        tallies = [np.unique(block, return_counts=True) for block in self._blocks]
        weighted = [
            (values, counts * n) for (values, counts), n in zip(tallies, repeats, strict=False)
        ]
        self._exact = statistics_of(*np.hstack(weighted))

    def check(self, names: Sequence[str], results: Mapping[str, Any]) -> None:
        for name in names:
            if not math.isclose(results[name], self._exact[name], rel_tol=self.tolerance):
                raise WrongValueError(f"{name} is {results[name]}, not {self._exact[name]}")

    def write(self, format_name: str, path: Path) -> Callable[[], object]:
        """Returns a function that reads and decodes the file on every core, and keeps nothing."""
        write = getattr(self, f"_write_{format_name}")
        streams, decode = write(import_module(FORMATS[format_name][0]), path)

        def drain(waiting: Iterator[tuple[Path, int, int]]) -> None:
            room = np.empty(self._blocks[0].nbytes, np.uint8)
            for piece, offset, length in waiting:
                with piece.open("rb", buffering=0) as file:
                    file.seek(offset)
                    decode(file.read(length), room)

        def decode_all() -> object:
            with ThreadPoolExecutor(threads := most_threads()) as pool:
                return list(pool.map(drain, [iter(streams)] * threads))

        return decode_all

    def _cells(self, encode: Callable[[np.ndarray], Any]) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Each block's place in the grid, and what `encode` makes of it."""
        return zip(np.ndindex(self.grid), itertools.cycle(map(encode, self._blocks)))

    def _write_zarr(self, zarr: Any, path: Path) -> tuple[Streams, Decode]:
        codec, streams = import_module("numcodecs").Zstd(1), []
        layout = self._layout | {"chunks": self._blocks[0].shape}
        array = zarr.create_array(path, **layout, compressors=zarr.codecs.ZstdCodec(level=1))
        for cell, data in self._cells(codec.encode):
            file = path / array.metadata.encode_chunk_key(cell)
            file.parent.mkdir(parents=True, exist_ok=True)
            streams.append((file, 0, file.write_bytes(data)))
        return streams, codec.decode

    def _write_hdf5(self, h5py: Any, path: Path) -> tuple[Streams, Decode]:
        streams, layout = Streams(), self._layout | {"chunks": self._blocks[0].shape}
        layout |= {"compression": "gzip", "shuffle": self.is_shuffled}
        width = self.dtype.itemsize if self.is_shuffled else 1

        def encode(block: np.ndarray) -> bytes:
            return zlib.compress(block.view(np.uint8).reshape(-1, width).T.tobytes(), 4)

        with h5py.File(path, "w") as file:
            dataset = file.create_dataset(_DATASET, **layout).id
            for cell, data in self._cells(encode):
                dataset.write_direct_chunk([index * self.side for index in cell], data)
            dataset.chunk_iter(lambda chunk: streams.append((path, chunk.byte_offset, chunk.size)))
        return streams, lambda data, room: zlib.decompress(data, bufsize=len(room))

    def _write_tiff(self, tifffile: Any, path: Path) -> tuple[Streams, Decode]:
        """A strip holds a share of a block, which moves values and changes no statistic."""
        size, layout = _BLOCKS_ACROSS * self.side**2, self._layout | {"rowsperstrip": self.side}
        cells = self._cells(lambda block: [zlib.compress(s.data) for s in block.reshape(-1, size)])
        strips = (strip for _, encoded in cells for strip in encoded)
        tifffile.imwrite(path, strips, **layout, compression="zlib", bigtiff=True, photometric=1)
        with tifffile.TiffFile(path) as tiff:
            pages = [zip(page.dataoffsets, page.databytecounts, strict=True) for page in tiff.pages]
        inflate = tifffile.TIFF.DECOMPRESSORS[tifffile.COMPRESSION.ADOBE_DEFLATE]
        streams = [(path, *place) for page in pages for place in page]
        return streams, lambda data, room: inflate(data, out=size * self.dtype.itemsize)


class Counts(Blocks):
    """A detector's Poisson noise, in blocks of 4 MiB."""

    dtype, longest_side, tolerance = np.dtype("<u2"), 128, 1e-12

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(_MEAN_COUNT, [self.side] * 3)


class Field(Blocks):
    """Smooth waves around a temperature in kelvins, in blocks of 1 MiB."""

    dtype, longest_side, tolerance, is_shuffled = np.dtype("<f4"), 64, 2**-23, True

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        places = np.moveaxis(np.indices([self.side] * 3), 0, -1)
        phases = places @ rng.normal(0, 0.05, (3, 8)) + rng.uniform(0, 2 * np.pi, 8)
        return 280 + np.sin(phases).sum(-1)
