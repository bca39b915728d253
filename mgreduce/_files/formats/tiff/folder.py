"""A folder of TIFF files, stacked along a new first axis in natural order."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from mgreduce._core.unread import Box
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
    # How to settle a slice whose values are in doubt, in the caller's spelling.
    advice: str
    raw: bool = False

    def undecoded(self) -> Self:
        shape, dtype = self.raw_layout
        return replace(self, shape=(self.shape[0], *shape), dtype=dtype, raw=True)

    @property
    def grain(self) -> tuple[int, ...]:
        """Whole slices, since every read parses its file's header."""
        return (1, *self.shape[1:])

    def narrowed(self, box: Box) -> Self:
        return replace(self, files={z: self.files[z] for z in range(box[0].start, box[0].stop)})

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        within = self.shape[1:]
        if math.prod(within) * self.dtype.itemsize > max_bytes:
            within = self.slice_chunks or (1,) * len(within)
        return join_for_decoding(self.shape, (1, *within), self.dtype.itemsize, max_bytes)

    def read_into(self, slices: Box, box: np.ndarray) -> None:
        for z, out in enumerate(box, slices[0].start):
            path = self.files[z].path
            with self.files[z].reading("TIFF"):
                contents, image = _only_image(path)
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
                place = Place.of(contents, image)
                if difference := self.first_place.difference(place, are_slices=True):
                    raise UnreadableFileError(
                        f"{path} has {difference} in the first slice, {self.first_name}. "
                        f"{PLACE_ADVICE}"
                    )
                out[...] = source.read(slices[1:])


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
