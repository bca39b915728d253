"""A folder of TIFF files, stacked along a new first axis in natural order."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from mgreduce._core.stored import Stored, stacked_at
from mgreduce._core.unread import Box, Grid
from mgreduce._files.chunking import join_for_decoding
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.decoding import as_stored, raw_advice
from mgreduce._files.errors import UnreadableFileError, blamed_on
from mgreduce._files.formats.tiff.reader import is_tiff, read_tiff
from mgreduce._files.joining.join import PLACE_ADVICE, axis_of_tiff_stack, joined
from mgreduce._files.joining.order_of_names import in_natural_order
from mgreduce._files.places import Place
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

SUFFIXES = (".tif", ".tiff")
# GDAL keeps an image's mask and overviews in TIFF files beside it.
SIDECARS = (".msk", ".ovr")


@dataclass(frozen=True)
class TiffFolderSource(StoredArray):
    files: dict[int, Stamp]
    shape: tuple[int, ...]
    dtype: np.dtype
    # The first file's own stored chunks.
    slice_chunks: tuple[int, ...] | None
    first_name: str
    first_place: Place
    # The shape and dtype of the first slice as it is stored.
    raw_layout: tuple[tuple[int, ...], np.dtype]
    # What to tell the user of a slice with ambiguous values. It names a keyword or a flag.
    advice: str
    raw: bool = False

    def undecoded(self) -> Self:
        shape, dtype = self.raw_layout
        return replace(self, shape=(self.shape[0], *shape), dtype=dtype, raw=True)

    def grid(self, box: Box) -> Grid:
        """Whole slices, since every read parses its file's header."""
        return Grid.of((1, *self.shape[1:]))

    def narrowed(self, box: Box) -> Self:
        return replace(self, files={z: self.files[z] for z in range(box[0].start, box[0].stop)})

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        within = self.shape[1:]
        if math.prod(within) * self.dtype.itemsize > max_bytes:
            within = self.slice_chunks or (1,) * len(within)
        return join_for_decoding(self, (1, *within), max_bytes)

    def chunks_in(self, box: Box) -> list[Stored] | None:
        chunks: list[Stored] = []
        for z in range(box[0].start, box[0].stop):
            with self.files[z].reading("TIFF"):
                if (parts := self._slice(z).chunks_in(box[1:])) is None:
                    return None
            chunks += stacked_at(parts, z - box[0].start)
        return chunks

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        for z, plane in enumerate(out, slices[0].start):
            with self.files[z].reading("TIFF"):
                plane[...] = self._slice(z).read(slices[1:])

    def _slice(self, z: int) -> StoredArray:
        contents, image = _only_image(path := self.files[z].path)
        if self.raw:
            image = as_stored(image)
        elif image.doubt:
            raise UnreadableFileError(f"{path} {image.doubt}. {self.advice}")
        source = image.source
        if (source.shape, source.dtype) != (self.shape[1:], self.dtype):
            raise UnreadableFileError(
                f"{path} has shape {source.shape} and dtype {source.dtype}, but the "
                f"first slice, {self.first_name}, has {self.shape[1:]} and {self.dtype}"
            )
        if difference := self.first_place.difference(Place.of(contents, image), are_slices=True):
            raise UnreadableFileError(
                f"{path} has {difference} in the first slice, {self.first_name}. {PLACE_ADVICE}"
            )
        return source


def read_tiff_folder(folder: Path) -> Contents:
    paths = in_natural_order(filter(_is_slice, folder.iterdir()))
    if not paths:
        raise UnreadableFileError(f"{folder} is a folder with neither Zarr metadata nor TIFF files")
    files = dict(enumerate(map(Stamp.of, paths)))
    (contents, first), name = _only_image(paths[0]), paths[0].name
    axis = axis_of_tiff_stack(first.axes)
    if axis is None:
        # Files of many frames are few, and may be the parts of one recording.
        parts = [contents, *(_only_image(path)[0] for path in paths[1:])]
        if len({part.select(None).source.shape for part in parts}) > 1:
            return replace(joined(parts, range(len(parts))), path=folder, format="TIFF files")
    stored = as_stored(first).source
    source = TiffFolderSource(
        files,
        (len(paths), *first.source.shape),
        first.source.dtype,
        first.stored_chunks,
        name,
        Place.of(contents, first),
        (stored.shape, stored.dtype),
        raw_advice(),
    )
    doubt = first.doubt and f"starts with {name}, which {first.doubt}"
    variable = replace(first.with_first_axis(axis, source), name=UNNAMED, doubt=doubt)
    return Contents(folder, "TIFF slices", [variable])


def _is_slice(path: Path) -> bool:
    # macOS leaves a ._name.tif beside each file.
    if path.name.startswith(".") or path.suffix.lower() in SIDECARS:
        return False
    # The name is enough, so that a damaged slice is reported and not left out.
    if path.suffix.lower() in SUFFIXES:
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_tiff(file.read(4))


def _only_image(path: Path) -> tuple[Contents, Variable]:
    with blamed_on(path, "TIFF"):
        # Only its own pages, even if its OME metadata names other files.
        contents = read_tiff(path, path, is_ome=False)
    if contents.default is None:
        raise UnreadableFileError(f"{path} holds several series, so it cannot be one slice")
    return contents, contents.default
