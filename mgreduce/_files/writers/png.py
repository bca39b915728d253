"""PNG: a pixel for each value of a 2-D result, a line plot of a 1-D one, or a figure."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.flat import SLAB_LENGTH, FlatArray, open_spool
from mgreduce._files.writers.layout import (
    Blocks,
    Box,
    OutputAxis,
    OutputLayout,
    Put,
    on_shared_axes,
)
from mgreduce._files.writers.plots import Panel, check_scale, colour_map, draw_images, draw_lines
from mgreduce._files.writers.rulers import direction, has_south_on_top
from mgreduce._files.writers.shading import Limits, find_limits, prevailing_shade, shades

# The image is held whole, at a few bytes a pixel.
MAX_PIXELS = 2**27
MAX_PANELS = 24
WHITE = 255
COLOURS = ("red", "green", "blue")
CHANNEL_NAMES = ("c", "s", "ch", "channel", "channels", "band", "rgb", "color", "colour")


class PictureStyle(NamedTuple):
    # The percentiles at the two ends of the scale, in place of the extremes.
    contrast: tuple[float, float] | None = None
    is_figure: bool = False
    cmap: str | None = None


@contextmanager
def write_png(path: Path, layouts: Sequence[OutputLayout], style: PictureStyle) -> Iterator[Put]:
    whole = on_shared_axes(layouts)
    if whole.is_complex:
        raise UnsuitableFormatError("PNG cannot show complex numbers: write .npz or .zarr")
    long = [number for number, length in enumerate(whole.shape) if length != 1]
    # A result with three long axes is split into planes across this one.
    split = _channel_axis(whole, long)
    if in_colour := split is not None:
        long.remove(split)
    elif len(long) == 3 and style.is_figure:
        long.remove(split := _panel_axis(whole, long))
    count = 1 if split is None else whole.shape[split]
    short = [axis for axis in whole.axes if axis.length == 1]
    shown = replace(whole, axes=[whole.axes[n] for n in long], fixed=[*whole.fixed, *short])
    _check(whole, shown, style, len(whole.variables) * (1 if in_colour else count))
    import_for(path.name, "matplotlib" if style.is_figure or len(long) == 1 else "PIL")
    cmap = colour_map(style.cmap) if style.is_figure else None
    if style.cmap and in_colour:
        raise UnsuitableFormatError("three channels are shown in colour: leave out --cmap")
    # With the split axis first, each plane is one stretch of the spool.
    order = sorted(range(len(whole.axes)), key=lambda number: number != split)
    with open_spool([replace(whole, axes=[whole.axes[n] for n in order])], path.parent) as spool:

        def put(box: Box, blocks: Blocks) -> None:
            turned = {name: block.transpose(order) for name, block in blocks.items()}
            spool.put(tuple(box[number] for number in order), turned)

        yield put
        planes = {name: array.split(shown.shape) for name, array in spool.arrays.items()}
        if len(long) == 1:
            draw_lines(path, shown, [line for [line] in planes.values()], style.is_figure)
            return
        # A photograph keeps its hues. A microscope's channels, which come first, each need a scale.
        scales_apart = split is not None and in_colour and split < long[-1]
        panels = []
        for variable, stack in zip(whole.variables, planes.values(), strict=True):
            limits = _limits(stack, style, scales_apart)
            if split is None or in_colour:
                panels.append(Panel(variable, stack, limits))
            else:
                facets = enumerate(_positions(whole.axes[split]))
                panels += [Panel(variable, [stack[n]], limits[:1], at) for n, at in facets]
        if style.is_figure:
            draw_images(path, shown, panels, cmap, is_clipped=style.contrast is not None)
        else:
            if has_south_on_top(shown.axes[0]):
                warnings.warn(
                    "the first row is on top, so north is down: try --figure", stacklevel=1
                )
            _write_pixels(path, *panels)


def _channel_axis(layout: OutputLayout, long: list[int]) -> int | None:
    """The axis of red, green and blue, if any. Its name tells it from three slices or months."""
    for number in reversed(long if len(long) == 3 else []):
        axis = layout.axes[number]
        is_unnamed = axis.name.startswith("axis_")
        if axis.length == len(COLOURS) and (is_unnamed or axis.name.lower() in CHANNEL_NAMES):
            return number
    return None


def _panel_axis(layout: OutputLayout, long: list[int]) -> int:
    """The first axis that is short enough, and doesn't cut across a map or an image."""
    axes = layout.axes
    return min(long, key=lambda n: (direction(axes[n]) in ("x", "y"), axes[n].length > MAX_PANELS))


def _check(whole: OutputLayout, shown: OutputLayout, style: PictureStyle, panels: int) -> None:
    if len(shown.axes) not in (1, 2) or not whole.size:
        advice = f"leave {'fewer' if shown.axes else 'more'} axes with --axis or --select"
        raise UnsuitableFormatError(
            f"PNG shows a 1-D or 2-D result, or three channels, and this one has shape "
            f"{whole.shape}: {advice}, or write .npz, .zarr or .nc"
        )
    if len(shown.axes) == 1:
        if style.contrast or style.cmap:
            raise UnsuitableFormatError("a 1-D result is a line, with no --contrast or --cmap")
    elif panels > 1 and not style.is_figure:
        raise UnsuitableFormatError(
            f"a PNG image shows one statistic of one variable, not {panels} results: "
            "give one --stat and one --var, add --figure, or write .tif"
        )
    elif panels > MAX_PANELS:
        raise UnsuitableFormatError(
            f"a figure has up to {MAX_PANELS} panels, and results of shape {whole.shape} need "
            f"{panels}: leave fewer with --axis or --select, or write .tif"
        )
    elif whole.size > MAX_PIXELS:
        raise UnsuitableFormatError(
            f"a PNG image may have {MAX_PIXELS:,} pixels, not {whole.size:,}: "
            "shrink it with --coarsen, or write .tif or .zarr"
        )


def _positions(axis: OutputAxis) -> list[OutputAxis]:
    labels = axis.labels()[:, None]
    return [replace(axis, indices=range(1), coordinates=label) for label in labels]


def _limits(planes: list[FlatArray], style: PictureStyle, scales_apart: bool) -> list[Limits]:
    scales = [[plane] for plane in planes] if scales_apart else [planes]
    all_limits = [find_limits(scale, style.contrast) for scale in scales]
    if style.is_figure:
        check_scale(np.array(all_limits), "cut the extremes off with --contrast")
    for colour, scale, limits in zip(COLOURS, scales, all_limits, strict=False):
        if style.contrast is None and (shade := prevailing_shade(scale, limits)):
            subject = f"the {colour} channel" if scales_apart else "the picture"
            warnings.warn(
                f"{subject} is nearly {shade}, because a few extreme values set its scale: "
                "try --contrast 0.1,99.9",
                stacklevel=1,
            )
    return all_limits if scales_apart else all_limits * len(planes)


def _write_pixels(path: Path, panel: Panel) -> None:
    """Writes grey or colour, with an opacity beside each pixel if there is NaN."""
    from PIL import Image, PngImagePlugin

    pixels = np.full((*panel.planes[0].shape, len(panel.planes) + 1), WHITE, np.uint8)
    for channel, (plane, limits) in enumerate(zip(panel.planes, panel.limits, strict=True)):
        for number, slab in enumerate(plane.slabs()):
            levels = shades(slab, limits)
            run = pixels.reshape(-1, pixels.shape[-1])[number * SLAB_LENGTH :][:SLAB_LENGTH]
            run[:, channel] = np.rint(np.nan_to_num(levels) * WHITE)
            run[np.isnan(levels), -1] = 0
    if pixels[..., -1].all():
        pixels = pixels[..., 0] if len(panel.planes) == 1 else pixels[..., :-1]
    brightest = ("white",) if len(panel.planes) == 1 else COLOURS
    scales = [
        f"black is {low!r}, {colour} is {high!r}"
        for colour, (low, high) in zip(brightest, panel.limits, strict=True)
    ]
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", f"{panel.variable.name}: {'; '.join(scales)}")
    Image.fromarray(pixels).save(path, "PNG", pnginfo=notes)
