"""An ImageJ hyperstack, whose channels are the variables, or for a map a GeoTIFF."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mgreduce._core.unread import box_shape
from mgreduce._files.libraries import import_for
from mgreduce._files.spacing import Spacing
from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.flat import FlatArray
from mgreduce._files.writers.geotiff import map_axes, write_map_tags
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put, on_shared_axes

ORDER = "TZCYX"
LETTERS = {"t": "T", "time": "T", "z": "Z", "c": "C", "s": "C"}
STEP_KEYS = {"Z": "spacing", "T": "finterval"}
UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
PIXEL_TYPES = (np.uint8, np.uint16, np.int16)
# Offsets have 32 bits. Past them ImageJ expects one page of tags, followed by all the pixels.
MAX_BYTES_WITH_ALL_PAGES = 2**32 - 2**25
BYTES_OF_TAGS = 256
# ImageJ holds a plane in one Java array, and TIFF gives its length in 32 bits.
MAX_PLANE_PIXELS = 2**30 - 1
# A resolution is a fraction of two 32-bit numbers.
MAX_RESOLUTION = 2**32 - 1
# Beyond this every float64 is a whole number, whatever it measures.
MAX_EXACT_INTEGER = 2**53


@contextmanager
def write_tiff(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    layout = on_shared_axes(layouts)
    if layout.is_complex or not layout.axes or not layout.size:
        raise UnsuitableFormatError(
            "TIFF holds an image of real numbers: keep an axis with --axis if the result is "
            "a single number, or write .npz or .csv"
        )
    on_map = map_axes(layout)
    letters = _letters(layout, on_map)
    names = [variable.name for variable in layout.variables]
    lengths = {"C": len(names)} | dict(zip(letters, layout.shape, strict=True))
    shape = tuple(lengths.get(letter, 1) for letter in ORDER)
    if on_map:
        offset, dtype = write_map_tags(path, layout, shape)
    elif math.prod(shape[-2:]) > MAX_PLANE_PIXELS:
        raise UnsuitableFormatError(f"ImageJ cannot open planes of {shape[-2:]}: write .zarr")
    else:
        dtype = _pixel_type(layout)
        offset = _write_tags(path, shape, dtype, names, dict(_pixel_sizes(layout, letters)))
    with path.open("r+b") as file:
        pixels = FlatArray(file, offset, shape, dtype)

        def put(box: Box, blocks: Blocks) -> None:
            for name, block in blocks.items():
                channel = names.index(name)
                parts = {"C": slice(channel, channel + 1)} | dict(zip(letters, box, strict=True))
                where = tuple(parts.get(letter, slice(0, 1)) for letter in ORDER)
                block = _as_pixels(block, dtype, name)
                places = [ORDER.index(letter) for letter in letters]
                block = block.transpose(np.argsort(places).tolist())
                pixels.put(where, block.reshape(box_shape(where)))

        yield put


def _letters(layout: OutputLayout, on_map: list[int]) -> list[str]:
    """The place of each axis in the hyperstack."""
    named = [LETTERS.get(axis.name.lower()) for axis in layout.axes]
    has_samples = len(named) > 2 and named[-1] == "C"
    image = on_map or list(range(len(named) - has_samples))[-2:]
    letters = dict(zip(reversed(image), "XY", strict=False))
    free = ["Z", "T", "C"] if len(layout.variables) == 1 else ["Z", "T"]
    if len(named) - len(image) > len(free):
        raise UnsuitableFormatError(
            f"ImageJ allows 5 axes, of which several statistics take one, and the result has "
            f"shape {layout.shape}: reduce more axes, or write .zarr or .nc"
        )
    for number, letter in enumerate(named):
        if number not in letters and letter in free:
            letters[number] = letter
            free.remove(letter)
    others = [number for number in range(len(named)) if number not in letters]
    letters.update(zip(others, sorted(free[: len(others)], key=ORDER.index), strict=True))
    return [letters[number] for number in range(len(named))]


def _pixel_sizes(layout: OutputLayout, letters: list[str]) -> Iterator[tuple[str, Spacing]]:
    for letter, axis in zip(letters, layout.axes, strict=True):
        if (size := axis.pixel_size) is None:
            continue
        if letter in "XY" and not 1 / MAX_RESOLUTION <= size.step <= MAX_RESOLUTION:
            raise UnsuitableFormatError(
                f"TIFF cannot hold the pixel size of {axis.name}, {size.step:g}: write .nc or .zarr"
            )
        yield letter, size


def _pixel_type(layout: OutputLayout) -> np.dtype:
    for pixel_type in PIXEL_TYPES:
        if all(np.can_cast(variable.dtype, pixel_type) for variable in layout.variables):
            return np.dtype(pixel_type)
    return np.dtype(np.float32)


def _write_tags(
    path: Path, shape: tuple[int, ...], dtype: np.dtype, names: list[str], sizes: dict[str, Spacing]
) -> int:
    """Writes a hyperstack with no pixels yet, and returns their offset."""
    metadata: dict[str, object] = {"axes": ORDER} | _calibration(sizes)
    if len(names) > 1:
        metadata |= {"Labels": names * (shape[0] * shape[1]), "mode": "grayscale"}
    nbytes = math.prod(shape) * dtype.itemsize + math.prod(shape[:3]) * BYTES_OF_TAGS
    offset, _ = import_for(path.name, "tifffile").imwrite(
        path,
        shape=shape,
        dtype=dtype,
        imagej=True,
        photometric="minisblack",
        metadata=metadata,
        resolution=[1 / sizes[k].step if k in sizes else 1 for k in "XY"] if sizes else None,
        truncate=nbytes > MAX_BYTES_WITH_ALL_PAGES,
        returnoffset=True,
    )
    return offset


def _calibration(sizes: dict[str, Spacing]) -> dict[str, object]:
    """ImageJ's keys for units, and for the steps that TIFF's resolution doesn't hold."""
    metadata: dict[str, object] = {key: sizes[k].step for k, key in STEP_KEYS.items() if k in sizes}
    units = {k: (sizes[k].unit if k in sizes else None) or "pixel" for k in UNIT_KEYS}
    for letter, key in UNIT_KEYS.items():
        # Without a unit of its own, Y would take that of X.
        if letter in sizes or (letter in "XY" and sizes.keys() & {"X", "Y", "Z"}):
            # The description is ASCII, with Java's escapes.
            metadata[key] = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in units[letter])
    return metadata


def _as_pixels(block: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Casts a block to the pixels' dtype. Fractions may round, but whole numbers must not."""
    if block.dtype == dtype or dtype.kind != "f":
        return block.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        pixels = block.astype(dtype)
        is_changed = (pixels.astype(block.dtype) != block) & (block == block)
        is_whole = (np.rint(block) == block) & (abs(block) <= MAX_EXACT_INTEGER)
        if block.dtype.kind == "f" and not (is_whole | ~np.isfinite(block)).all():
            is_changed &= ~np.isclose(pixels, block, np.finfo(dtype).eps, 0)
    if is_changed.any():
        raise UnsuitableFormatError(
            f"its pixels are {dtype}, which cannot hold the {name} {block[is_changed][0]}: "
            "write .npz, .nc or .zarr"
        )
    return pixels
