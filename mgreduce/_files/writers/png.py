"""PNG: a grey image of a 2-D result, or a line plot of a 1-D one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.flat import SLAB_LENGTH, FlatArray
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put
from mgreduce._files.writers.line_plot import write_line_plot
from mgreduce._files.writers.spool import open_spool

# The image is held whole, at a few bytes a pixel.
MAX_PIXELS = 2**27
WHITE = 255


@contextmanager
def write_png(path: Path, layout: OutputLayout) -> Iterator[Put]:
    long_axes = [axis for axis in layout.axes if axis.length != 1]
    if layout.is_complex:
        raise UnsuitableFormatError("PNG cannot show complex numbers: write .npz or .zarr")
    if len(long_axes) not in (1, 2) or not layout.size:
        raise UnsuitableFormatError(
            f"PNG shows a 1-D or 2-D result, and this one has shape {layout.shape}: "
            "choose the axes to reduce with --axis, or write .npz, .zarr or .nc"
        )
    write = write_line_plot if len(long_axes) == 1 else _write_image
    with write(path, OutputLayout(long_axes, layout.variables)) as put:

        def put_without_short_axes(box: Box, blocks: Blocks) -> None:
            short = tuple(number for number, length in enumerate(layout.shape) if length == 1)
            kept = tuple(part for number, part in enumerate(box) if number not in short)
            put(kept, {name: block.squeeze(short) for name, block in blocks.items()})

        yield put_without_short_axes


@contextmanager
def _write_image(path: Path, layout: OutputLayout) -> Iterator[Put]:
    if len(layout.variables) > 1:
        raise UnsuitableFormatError(
            f"a PNG image shows one statistic, not {len(layout.variables)}: "
            "give one --stat, or write .tif"
        )
    if layout.size > MAX_PIXELS:
        raise UnsuitableFormatError(
            f"a PNG image may have {MAX_PIXELS:,} pixels, not {layout.size:,}: write .tif or .zarr"
        )
    images = import_for(Path(path.name), "PIL.Image")
    notes = import_for(Path(path.name), "PIL.PngImagePlugin").PngInfo()
    with open_spool(layout, path.parent) as spool:
        yield spool.put
        [(name, array)] = spool.arrays.items()
        low, high = _finite_range(array)
        notes.add_text("Comment", f"{name}: black is {low!r}, white is {high!r}")
        images.fromarray(_shaded(array, low, high)).save(path, "PNG", pnginfo=notes)


def _finite_range(array: FlatArray) -> tuple[float, float]:
    finite = (slab[np.isfinite(slab)] for slab in array.slabs())
    ends = [float(end) for slab in finite if slab.size for end in (slab.min(), slab.max())]
    return min(ends, default=0.0), max(ends, default=0.0)


def _shaded(array: FlatArray, low: float, high: float) -> np.ndarray:
    """Grey levels, with an opacity beside each if there is NaN."""
    pixels = np.empty((*array.shape, 2), np.uint8)
    # Halves, because the whole range of float64 overflows.
    half_range = high / 2 - low / 2 or 1
    for number, slab in enumerate(array.slabs()):
        shades = (slab.astype(np.float64) / 2 - low / 2) / half_range
        grey, opacity = pixels.reshape(-1, 2)[number * SLAB_LENGTH :][:SLAB_LENGTH].T
        grey[:] = np.rint(np.nan_to_num(shades).clip(0, 1) * WHITE)
        opacity[:] = np.where(np.isnan(shades), 0, WHITE)
    return pixels[..., 0] if pixels[..., 1].all() else pixels
