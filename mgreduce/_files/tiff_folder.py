"""A folder of TIFF files, stacked along a new first axis in natural order."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mgreduce._core.unread import box_shape
from mgreduce._files.chunking import join_for_decoding
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.contiguous import FileVersion
from mgreduce._files.errors import UnreadableFileError, blamed_on
from mgreduce._files.stamp import Stamp
from mgreduce._files.tiff import is_tiff, read_tiff

SUFFIXES = (".tif", ".tiff")


@dataclass(frozen=True)
class TiffFolderSource:
    folder: Path
    # Each file's name, size and time. Plain tuples, since thousands travel with every task.
    files: tuple[tuple[str, int, int], ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    # The first file's own stored chunks.
    slice_chunks: tuple[int, ...] | None

    def __dask_tokenize__(self) -> object:
        return repr(self)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        within = self.shape[1:]
        if math.prod(within) * self.dtype.itemsize > max_bytes:
            within = self.slice_chunks or (1,) * len(within)
        return join_for_decoding(self.shape, (1, *within), self.dtype.itemsize, max_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        box = np.empty(box_shape(slices), self.dtype)
        for (name, *version), out in zip(self.files[slices[0]], box, strict=True):
            path = self.folder / name
            with Stamp(path, FileVersion(*version)).reading("TIFF"):
                source = _only_image(path).source
                if (source.shape, source.dtype) != (self.shape[1:], self.dtype):
                    raise UnreadableFileError(
                        f"{path} has shape {source.shape} and dtype {source.dtype}, but the "
                        f"first slice, {self.files[0][0]}, has {self.shape[1:]} and {self.dtype}"
                    )
                out[...] = source.read(slices[1:])
        return box


def read_tiff_folder(folder: Path) -> Contents:
    paths = sorted(filter(_is_slice, folder.iterdir()), key=_natural_order)
    if not paths:
        raise UnreadableFileError(f"{folder} is a folder with neither Zarr metadata nor TIFF files")
    files = tuple((path.name, *Stamp.of(path).version) for path in paths)
    first = _only_image(paths[0])
    shape, dtype = (len(paths), *first.source.shape), first.source.dtype
    source = TiffFolderSource(folder, files, shape, dtype, first.stored_chunks)
    axes = ("z" if set(first.axes) <= set("yxsc") else None, *first.axes)
    stored = first.stored_chunks and (1, *first.stored_chunks)
    return Contents(folder, "TIFF slices", [Variable(UNNAMED, source, axes, stored)])


def _is_slice(path: Path) -> bool:
    if path.name.startswith("."):  # macOS leaves a ._name.tif beside each file.
        return False
    # The name is enough, so that a damaged slice is reported and not left out.
    if path.suffix.lower() in SUFFIXES:
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_tiff(file.read(4))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Runs of digits compare as numbers, so that 2 comes before 10."""
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name


def _only_image(path: Path) -> Variable:
    with blamed_on(path, "TIFF"):
        image = read_tiff(path, use_ome=False).default
    if image is None:
        raise UnreadableFileError(f"{path} holds several series, so it cannot be one slice")
    return image
