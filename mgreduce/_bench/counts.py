"""A detector's counts, compressed in each format, and the speed of decoding them alone."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends.threads import most_threads
from mgreduce._bench.oracle import WrongValueError

DTYPE = np.dtype("<u2")
_SIDE, _BLOCKS_ACROSS, _MEAN = 128, 8, 300
_DISTINCT = 7  # Drawing and compressing every block would take longer than the benchmark.


class Counts:
    """Poisson noise in cubic blocks, of which a few take turns."""

    def __init__(self, nbytes: int) -> None:
        layer = DTYPE.itemsize * _BLOCKS_ACROSS**2
        # A multiple of the blocks across, so that a block divides into a TIFF's strips.
        self.side = min(
            _SIDE, max(int(math.cbrt(nbytes / layer)) // _BLOCKS_ACROSS, 1) * _BLOCKS_ACROSS
        )
        self.grid = max(round(nbytes / (layer * self.side**3)), 1), *[_BLOCKS_ACROSS] * 2
        self.shape = tuple(count * self.side for count in self.grid)
        self.nbytes = math.prod(self.shape) * DTYPE.itemsize
        drawn = np.random.default_rng(0).poisson(_MEAN, (_DISTINCT, *[self.side] * 3))
        self.blocks = drawn.astype(DTYPE)

    def cells(self, encode: Callable[[np.ndarray], Any]) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Each block's place in the grid, and what `encode` makes of it."""
        return zip(np.ndindex(self.grid), itertools.cycle(map(encode, self.blocks)))

    @cached_property
    def _exact(self) -> dict[str, float]:
        values = np.arange(int(self.blocks.max()) + 1)
        cells = self.cells(lambda block: np.bincount(block.ravel(), minlength=len(values)))
        counts = np.sum([tally for _, tally in cells], 0)
        size, met = counts.sum(), values[counts > 0]
        mean = counts @ values / size
        middle = np.searchsorted(counts.cumsum(), [(size - 1) // 2, size // 2], side="right")
        std = math.sqrt(counts @ (values - mean) ** 2 / size)
        return {"min": met[0], "max": met[-1], "mean": mean, "std": std, "median": middle.mean()}

    def check(self, names: Sequence[str], found: Mapping[str, Any]) -> None:
        for name in names:
            if not math.isclose(found[name], self._exact[name], rel_tol=1e-12):
                raise WrongValueError(f"{name} is {found[name]}, not {self._exact[name]}")


class Written(NamedTuple):
    streams: list[tuple[Path, int, int]]  # Each one's file, offset and length.
    decode: Callable[[bytes, np.ndarray], Any]  # It may use the array, of a block's bytes.

    def decode_all(self, block_bytes: int) -> None:
        """Reads and decodes on every core, and keeps nothing."""
        waiting = iter(self.streams)

        def drain(_: int) -> None:
            room = np.empty(block_bytes, np.uint8)
            for path, offset, length in waiting:
                with path.open("rb", buffering=0) as file:
                    file.seek(offset)
                    self.decode(file.read(length), room)

        with ThreadPoolExecutor(threads := most_threads()) as pool:
            list(pool.map(drain, range(threads)))


def _write_zarr(path: Path, counts: Counts) -> Written:
    import numcodecs  # type: ignore[import-untyped]
    import zarr
    from zarr.codecs import ZstdCodec

    codec, streams = numcodecs.Zstd(1), []
    layout: dict[str, Any] = {"shape": counts.shape, "chunks": counts.blocks[0].shape}
    stored = zarr.create_array(path, **layout, dtype=DTYPE, compressors=ZstdCodec(level=1))
    for cell, data in counts.cells(codec.encode):
        file = path / stored.metadata.encode_chunk_key(cell)
        file.parent.mkdir(parents=True, exist_ok=True)
        streams.append((file, 0, file.write_bytes(data)))
    return Written(streams, codec.decode)


def _write_hdf5(path: Path, counts: Counts) -> Written:
    import h5py

    streams: list[tuple[Path, int, int]] = []
    with h5py.File(path, "w") as file:
        layout = {"chunks": counts.blocks[0].shape, "compression": "gzip"}
        dataset = file.create_dataset("volume", counts.shape, DTYPE, **layout).id
        for cell, data in counts.cells(lambda block: zlib.compress(block.data, 4)):
            dataset.write_direct_chunk([index * counts.side for index in cell], data)
        dataset.chunk_iter(lambda chunk: streams.append((path, chunk.byte_offset, chunk.size)))
    return Written(streams, lambda data, room: zlib.decompress(data, bufsize=len(room)))


def _write_tiff(path: Path, counts: Counts) -> Written:
    """A strip holds a share of a block, which moves values and changes no statistic."""
    import tifffile

    strip_size = counts.side * counts.shape[2]
    cells = counts.cells(
        lambda block: [zlib.compress(s.data) for s in block.reshape(-1, strip_size)]
    )
    strips = (strip for _, encoded in cells for strip in encoded)
    layout: dict[str, Any] = {"shape": counts.shape, "dtype": DTYPE, "rowsperstrip": counts.side}
    tifffile.imwrite(path, strips, **layout, compression="zlib", bigtiff=True, photometric=1)
    with tifffile.TiffFile(path) as tiff:
        places = [zip(page.dataoffsets, page.databytecounts, strict=True) for page in tiff.pages]
    inflate = tifffile.TIFF.DECOMPRESSORS[tifffile.COMPRESSION.ADOBE_DEFLATE]
    streams = [(path, *place) for page in places for place in page]
    return Written(streams, lambda data, room: inflate(data, out=strip_size * DTYPE.itemsize))


# By format: its compression, and its writer.
COMPRESSED: dict[str, tuple[str, Callable[[Path, Counts], Written]]] = {
    "zarr": ("Zstandard", _write_zarr),
    "hdf5": ("gzip", _write_hdf5),
    "tiff": ("deflate", _write_tiff),
}
