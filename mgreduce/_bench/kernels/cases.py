"""The cases that speed is judged on: a fixed list, and a seeded draw that nobody has tuned for."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args

import numpy as np

from mgreduce._bench.arrays import ArraySpec, View
from mgreduce._bench.groups import GROUPED
from mgreduce._bench.kernels.operations import (
    FIVE_QUANTILES,
    FUSED,
    RECORD_FIELDS,
    REPRODUCIBLE_SUM,
    operation_named,
)
from mgreduce._bench.oracle import Axes
from mgreduce._bench.table import describe_axes
from mgreduce._statistics.table import STATISTICS

DRAWN_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
DRAWN_STATISTICS = (*STATISTICS, "stats")
MIN_DRAWN_BYTES = 256 * 2**20  # Five times an H100's L2 cache.

_CUBE = ArraySpec((512, 512, 512), "float32")
WHOLE_FIRST_LAST: list[Axes] = [None, (0,), (2,)]
_TINY_LENGTHS = (2, 3, 7)
_ROUND_LENGTH = 32
# On uniform data these would be 0, true or the slice's length, which would leave little to check.
_VALUES_FOR = {
    **dict.fromkeys(("prod", "nanprod"), "factors"),
    **dict.fromkeys(("any", "all", "count_nonzero"), "half zeros"),
}

_Card = TypeVar("_Card")


@dataclass(frozen=True)
class Case:
    array: ArraySpec
    axes: Axes
    operation: str = "sum"
    with_peers: bool = True

    def __str__(self) -> str:
        subject = self.array if self.operation == "sum" else f"{self.operation} of {self.array}"
        return f"{subject}, {describe_axes(self.axes)}"


def _median(axes: Axes, values: str = "normal", **changes: Any) -> Case:
    return Case(replace(_CUBE, values=values, **changes), axes, "median")


# Shares of the floor's speed.
MEDIAN_BARS = {_median(None): 0.25, _median((0,)): 0.45, _median((2,)): 0.55}
# Each case, the median of normal data that it is held to, and how many times as long it may take.
RELATIVE_BARS = {
    replace(_median(axes, values), operation=name, with_peers=False): (_median(axes), most)
    for name, values, most in [
        (FIVE_QUANTILES, "normal", 2),
        ("median", "sorted", 3),
        ("median", "constant", 3),
        ("median", "tied", 3),
    ]
    for axes in (None, (2,))
}


def quantile_cases() -> list[Case]:
    reported: list[tuple[tuple[int, ...], str, list[Axes]]] = [
        ((1024, 512, 512), "uint16", [None, (0,)]),
        ((256, 512, 512), "float64", [None, (0,)]),
        ((9, 4001, 4001), "float32", [(0,)]),
        ((14600, 96, 96), "float32", [(0,)]),
        ((96, 96, 14600), "float32", [(2,)]),
    ]
    others = [_median(axes, shape=s, dtype=dtype) for s, dtype, sets in reported for axes in sets]
    return [*MEDIAN_BARS, *RELATIVE_BARS, *others]


def sum_cases() -> list[Case]:
    """The 40 listed cases. Those of one array are neighbours, so that they can share it."""
    partial: list[Axes] = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]
    table: list[tuple[tuple[int, ...], str, list[Axes]]] = [
        ((512, 512, 512), "float32", [None, *partial]),
        ((100, 100, 32768), "float32", partial),
        ((511, 510, 509), "float32", [None, *partial]),
        ((44739242, 3), "float32", [(0,), (1,)]),
        ((19173961, 7), "float32", [(0,)]),
        ((58254, 64, 36), "float32", [(1,)]),
        ((3, 44739242), "float32", [(0,), (1,)]),
        ((128, 32, 32, 32, 32), "float32", [(0, 2, 4), (1, 3)]),
        ((256, 512, 512), "float64", WHOLE_FIRST_LAST),
        ((1024, 512, 512), "float16", WHOLE_FIRST_LAST),
        ((2048, 512, 512), "uint8", WHOLE_FIRST_LAST),
        ((1024, 512, 512), "int16", WHOLE_FIRST_LAST),
    ]
    return [Case(ArraySpec(shape, dtype), axes) for shape, dtype, sets in table for axes in sets]


def everyday_cases() -> list[Case]:
    """Colour video, a tomogram, daily fields, a few exposures, a brain scan and a volume."""
    table: list[tuple[tuple[int, ...], str, list[tuple[str, Axes]]]] = [
        ((90, 1080, 1921, 3), "uint8", [("mean", (0,)), ("std", (0, 1, 2)), ("max", (3,))]),
        ((301, 1001, 999), "uint16", [("max", (0,)), ("argmax", (0,))]),
        ((301, 1001, 999), "uint16", [("std", (1,)), ("std", None)]),
        ((730, 361, 721), "float32", [("nanstd", (0,))]),
        ((365, 361, 721), "float64", [("nanvar", (1, 2))]),
        ((9, 4001, 4001), "float32", [("std", (0,))]),
        ((91, 109, 91, 150), "float32", [("std", (3,))]),
        ((512, 512, 512), "float32", [("nanargmax", (0,))]),
    ]
    return [
        with_data_for(name, ArraySpec(shape, dtype), axes)
        for shape, dtype, calls in table
        for name, axes in calls
    ]


def with_data_for(name: str, array: ArraySpec, axes: Axes) -> Case:
    skips_nan = name in STATISTICS and STATISTICS[name].skips_nan
    has_nan = skips_nan and np.dtype(array.dtype).kind in "fc"
    return Case(
        replace(array, values=_VALUES_FOR.get(name, "uniform"), has_nan=has_nan), axes, name
    )


def family_cases() -> list[Case]:
    return _on_three_axes(_CUBE, ["max", "argmax", "var", "nanmean", "stats"])


def table_cases() -> list[Case]:
    return _on_three_axes(_CUBE, STATISTICS)


def reproducible_cases() -> list[Case]:
    arrays = [_CUBE, ArraySpec((256, 512, 512), "float64")]
    return [case for array in arrays for case in _on_three_axes(array, [REPRODUCIBLE_SUM])]


def multi_cases() -> list[Case]:
    """Three arrays, records of seven fields, and packed tiles, each just over 512 MiB in all."""
    return [
        *_on_three_axes(ArraySpec((3, 342, 256, 512), "float32"), ["sum_many"]),
        *_on_three_axes(ArraySpec((293, 256, 256, len(RECORD_FIELDS)), "float32"), ["sum_fields"]),
        Case(ArraySpec((58255, 64, 36), "float32"), (1,), "sum_packed"),
    ]


def expression_cases() -> list[Case]:
    return [
        Case(replace(_CUBE, shape=(fused.arrays, *_CUBE.shape)), fused.axes, name)
        for name, fused in FUSED.items()
    ]


def group_cases() -> list[Case]:
    return [Case(replace(_CUBE, dtype=row.dtype), row.axes, name) for name, row in GROUPED.items()]


def _on_three_axes(array: ArraySpec, operations: Iterable[str]) -> list[Case]:
    return [Case(array, axes, name) for name in operations for axes in WHOLE_FIRST_LAST]


def random_cases(seed: int, count: int, min_bytes: int = MIN_DRAWN_BYTES) -> list[Case]:
    """A draw in which statistics, dtypes, views and dimensions each come up equally often.

    A larger `count` extends the same draw.
    """
    rng = random.Random(seed)
    names, dtypes = _deal(DRAWN_STATISTICS, rng), _deal(DRAWN_DTYPES, rng)
    views: Iterator[View] = _deal(get_args(View), rng)
    ndims = _deal(range(1, 6), rng)
    cases, in_hand = [], list[str]()
    for _ in range(count):
        name, view, ndim = next(names), next(views), next(ndims)
        # A dtype that this statistic refuses waits for the next.
        while not (dtype := next((own for own in in_hand if accepts(name, own)), None)):
            in_hand.append(next(dtypes))
        in_hand.remove(dtype)
        if view in ("transposed", "fortran"):
            ndim = max(ndim, 2)
        size = math.ceil(min_bytes * 2 ** rng.random() / np.dtype(dtype).itemsize)
        array = _draw_layout(ArraySpec(_draw_shape(size, ndim, rng), dtype, view), rng)
        cases.append(with_data_for(name, array, _draw_axes(ndim, rng)))
    return cases


def accepts(name: str, dtype: str) -> bool:
    try:
        operation_named(name).bind(np.arange(2).astype(dtype), None)()
    except TypeError:
        return False
    return True


def _deal(cards: Sequence[_Card], rng: random.Random) -> Iterator[_Card]:
    while True:
        yield from rng.sample(cards, len(cards))


def _draw_shape(size: int, ndim: int, rng: random.Random) -> tuple[int, ...]:
    """A shape of at least `size` elements: tiny, round and arbitrary lengths in any order."""
    lengths = []
    for axes_left in range(ndim, 0, -1):
        if axes_left == 1:
            length = size
        elif rng.random() < 1 / 3:
            length = rng.choice(_TINY_LENGTHS)
        else:
            length = round(size ** (rng.uniform(0.3, 1.5) / axes_left))
        if length > 4 * _ROUND_LENGTH and rng.random() < 1 / 3:
            length += -length % _ROUND_LENGTH
        lengths.append(max(length, 2))
        size = math.ceil(size / lengths[-1])
    rng.shuffle(lengths)
    return tuple(lengths)


def _draw_axes(ndim: int, rng: random.Random) -> Axes:
    chosen = rng.randrange(1, 2**ndim)
    axes = tuple(axis for axis in range(ndim) if chosen >> axis & 1)
    return None if len(axes) == ndim else axes


def _draw_layout(array: ArraySpec, rng: random.Random) -> ArraySpec:
    ndim = len(array.shape)
    match array.view:
        case "transposed":
            order = list(range(ndim))
            while order == sorted(order):
                rng.shuffle(order)
            return replace(array, order=tuple(order))
        case "fortran":
            return replace(array, order=tuple(reversed(range(ndim))))
        case "reversed":
            return replace(array, sliced_axis=rng.randrange(ndim), step=-1)
        case "offset":
            return replace(array, offset=rng.choice((1, 2, 3, 5)))
        case "sliced":
            axis = rng.randrange(ndim)
            # Padding after the first axis would leave no gap inside the array.
            if axis > 0 and rng.random() < 0.5:
                return replace(array, sliced_axis=axis, padding=rng.randint(1, 3))
            return replace(array, sliced_axis=axis, step=rng.choice((2, 3)))
    return array
