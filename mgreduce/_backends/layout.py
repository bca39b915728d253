"""Brings any strided array down to a few kept and reduced axes, in memory order."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

from mgreduce._core.request import Shape


class RawLayout(NamedTuple):
    """A chunk's axes as given. Its streams are the operands, then the index, then the output."""

    shape: Shape
    strides: tuple[Shape, ...]  # for each stream, on each axis
    phases: Shape  # each operand's address modulo 16


class Dimension(NamedTuple):
    extent: int
    strides: Shape  # for each stream


class Layout(NamedTuple):
    """A chunk's axes once merged, from the innermost outwards. Each kind has at least one."""

    kept: tuple[Dimension, ...]
    reduced: tuple[Dimension, ...]
    across: bool  # whether the innermost axis of all is kept
    shifts: Shape  # how far reversing axes moved each stream's start
    phases: Shape
    # A short axis further in than all of those, and of the other kind than `inner`.
    bundle: Dimension | None = None

    @property
    def members(self) -> int:
        return self.bundle.extent if self.bundle else 1

    @property
    def inner(self) -> Dimension:
        return self.kept[0] if self.across else self.reduced[0]

    @property
    def outputs(self) -> int:
        return prod(axis.extent for axis in self.kept) * (1 if self.across else self.members)

    @property
    def size(self) -> int:
        return prod(axis.extent for axis in self.kept + self.reduced) * self.members


def memory_order(shape: Shape, strides: Shape) -> list[int]:
    """Axes from the innermost outwards. Those that don't move through memory come last."""
    return sorted(
        range(len(shape)), key=lambda axis: ((shape[axis] > 1 and abs(strides[axis])) or inf, -axis)
    )


def byte_range(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Where the bytes of an array that isn't empty begin and end, from its first element."""
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum([min(span, 0) for span in spans]), sum([max(span, 0) for span in spans]) + itemsize


def broadcast_strides(shape: Shape, strides: Shape, full_shape: Shape) -> Shape:
    """An array's strides, with 0 on the axes along which it is broadcast to `full_shape`."""
    axes = zip(shape, strides, full_shape, strict=True)
    return tuple([stride if length == full else 0 for length, stride, full in axes])


def simplify(
    raws: Sequence[RawLayout], reduced_axes: Sequence[int], leader: int = 0
) -> tuple[Layout, ...]:
    """Returns a layout for each chunk, all with the same axes, so that one kernel reads them all.

    The axes follow the stream `leader` through memory.
    """
    largest = max(raws, key=lambda raw: prod(raw.shape))
    streams = len(largest.strides)
    shifts = [[0] * streams for _ in raws]
    kept: list[list[Dimension]] = []
    reduced: list[list[Dimension]] = []
    across = None

    for number in memory_order(largest.shape, largest.strides[leader]):
        axes = [Dimension(raw.shape[number], tuple(s[number] for s in raw.strides)) for raw in raws]
        if all(axis.extent == 1 for axis in axes):
            continue
        if largest.strides[leader][number] < 0:
            axes = [_reverse(axis, shift) for axis, shift in zip(axes, shifts, strict=True)]
        group = reduced if number in reduced_axes else kept
        across = group is kept if across is None else across
        joined = [_join(*pair) for pair in zip(group[-1], axes, strict=True)] if group else [None]
        if all(joined):
            group[-1] = [axis for axis in joined if axis]
        else:
            group.append(axes)

    kept, reduced = [*map(_with_common_strides, kept)], [*map(_with_common_strides, reduced)]
    unit = (Dimension(1, (0,) * streams),)
    return tuple(
        Layout(
            kept=tuple(axes[i] for axes in kept) or unit,
            reduced=tuple(axes[i] for axes in reduced) or unit,
            across=bool(across),
            shifts=tuple(shifts[i]),
            phases=tuple((p + s) % 16 for p, s in zip(raw.phases, shifts[i], strict=False)),
        )
        for i, raw in enumerate(raws)
    )


def largest_of(layouts: Sequence[Layout]) -> Layout:
    return max(layouts, key=lambda layout: layout.size)


def bundled(layout: Layout) -> Layout:
    """The same layout, with its innermost axis taken out as the bundle."""
    side = "kept" if layout.across else "reduced"
    bundle, *rest = getattr(layout, side)
    axes: dict[str, Any] = {side: tuple(rest) or (_unit(layout),)}
    return layout._replace(across=not layout.across, bundle=bundle, **axes)


def with_ranks(layout: Layout, rank: int) -> Layout:
    units = (_unit(layout),) * rank
    return layout._replace(
        kept=(layout.kept + units)[:rank], reduced=(layout.reduced + units)[:rank]
    )


def _unit(layout: Layout) -> Dimension:
    return Dimension(1, (0,) * len(layout.shifts))


def _with_common_strides(axes: list[Dimension]) -> list[Dimension]:
    """Gives an axis of length 1 the strides of the longest, for a tile that must step back."""
    longest = max(axes, key=lambda axis: axis.extent)
    return [axis if axis.extent > 1 else longest._replace(extent=axis.extent) for axis in axes]


def _reverse(axis: Dimension, shifts: list[int]) -> Dimension:
    for stream, stride in enumerate(axis.strides):
        shifts[stream] += stride * max(axis.extent - 1, 0)
    return Dimension(axis.extent, tuple(-stride for stride in axis.strides))


def _join(inner: Dimension, outer: Dimension) -> Dimension | None:
    if inner.extent == 1:
        return outer
    if outer.extent == 1 or outer.strides == tuple(s * inner.extent for s in inner.strides):
        return Dimension(inner.extent * outer.extent, inner.strides)
    return None
