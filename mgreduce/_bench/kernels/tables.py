"""The cases of `mgreduce bench kernels`: tables, and a seeded draw that nobody has tuned for."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from mgreduce._api.table import STATISTICS
from mgreduce._bench.operations import FUSED, GROUPED, REPRODUCIBLE_SUM, STENCILS, operation_named
from mgreduce._bench.oracle import FIVE_QUANTILES, Axes, can_check
from mgreduce._bench.report import describe_axes
from mgreduce._bench.volumes import ArraySpec, View

DRAWN_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_CHECKED = tuple(filter(can_check, STATISTICS))
DRAWN_STATISTICS = (*_CHECKED, "stats")
MIN_DRAWN_BYTES = 256 * 2**20  # Five times an H100's L2 cache.
WHOLE_FIRST_LAST: Sequence[Axes] = (None, (0,), (2,))

_TINY_LENGTHS = (2, 3, 7)
_ROUND_LENGTH = 32
# On uniform data these would be 0, true or the slice's length, which would leave little to check.
_VALUES_FOR = {
    **dict.fromkeys(("prod", "nanprod"), "factors"),
    **dict.fromkeys(("any", "all", "count_nonzero"), "half zeros"),
}


@dataclass(frozen=True)
class Case:
    array: ArraySpec
    axes: Axes
    operation: str = "sum"
    with_peers: bool = True
    bar: float | None = None  # As a share of the floor's speed.

    def __str__(self) -> str:
        subject = self.array if self.operation == "sum" else f"{self.operation} of {self.array}"
        return f"{subject}, {describe_axes(self.axes)}"


class Suite(NamedTuple):
    """Cases, and their bars: shares of the floor's speed, or on the CPU of the fastest peer's."""

    title: str
    cases: list[Case]
    mean: float | None = None  # The bar of the geometric mean. None is no bar.
    worst: float | None = None  # The bar of the slowest case.
    rivals: Sequence[str] = ()  # No case may lag behind the fastest of these peers.
    limits_scratch: bool = False
    must_lead: bool = False  # Whether a case that has a bar of its own must beat each peer too.
    with_peers: bool = True


def cases_of(
    array: ArraySpec, *names: str, axes: Sequence[Axes] = WHOLE_FIRST_LAST, bar: float | None = None
) -> list[Case]:
    """Each named operation, or else the sum, over each of `axes`."""
    return [Case(array, over, name, bar=bar) for name in names or ["sum"] for over in axes]


def with_data_for(name: str, array: ArraySpec, axes: Axes) -> Case:
    """The case of a statistic, on values that suit it and with NaN if it skips that."""
    skips_nan = name in STATISTICS and STATISTICS[name].skips_nan
    has_nan = skips_nan and np.dtype(array.dtype).kind in "fc"
    values = _VALUES_FOR.get(name, "uniform")
    return Case(replace(array, values=values, has_nan=has_nan), axes, name)


def expression_case(name: str, array: ArraySpec) -> Case:
    """The case of a row of `FUSED` or `STENCILS`, each of whose operands is like `array`."""
    row = (FUSED | STENCILS)[name]
    return Case(replace(array, shape=(row.arrays, *array.shape)), row.axes, name, bar=row.bar)


def random_cases(seed: int, count: int, min_bytes: int = MIN_DRAWN_BYTES) -> list[Case]:
    """A draw in which statistics, dtypes, views and dimensions each come up equally often.

    A larger `count` extends the same draw.
    """
    rng = random.Random(seed)
    names, dtypes = _deal(DRAWN_STATISTICS, rng), _deal(DRAWN_DTYPES, rng)
    views, ndims = _deal(get_args(View), rng), _deal(range(1, 6), rng)
    cases, unused = [], list[str]()
    for _ in range(count):
        name, view, ndim = next(names), next(views), next(ndims)
        # A dtype that this statistic refuses waits for the next.
        while not (dtype := next((drawn for drawn in unused if accepts(name, drawn)), None)):
            unused.append(next(dtypes))
        unused.remove(dtype)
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


def _deal(cards: Sequence[Any], rng: random.Random) -> Iterator[Any]:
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


def _array(*shape: int, dtype: str = "float32") -> ArraySpec:
    return ArraySpec(shape, dtype)


def _medians(axes: Sequence[Axes], *shape: int, dtype: str = "float32") -> list[Case]:
    return cases_of(ArraySpec(shape, dtype, values="normal"), "median", axes=axes)


_CUBE, _FLOAT64 = _array(512, 512, 512), _array(256, 512, 512, dtype="float64")
_VIDEO, _TOMOGRAM = _array(90, 1080, 1921, 3, dtype="uint8"), _array(301, 1001, 999, dtype="uint16")
_PARTS: list[Axes] = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]

# Cases of one array are neighbours, so that they can share it.
_SUMS = [
    *cases_of(_CUBE, axes=[None, *_PARTS]),
    *cases_of(_array(100, 100, 32768), axes=_PARTS),
    *cases_of(_array(511, 510, 509), axes=[None, *_PARTS]),
    *cases_of(_array(44739242, 3), axes=[(0,), (1,)]),
    *cases_of(_array(19173961, 7), axes=[(0,)]),
    *cases_of(_array(58254, 64, 36), axes=[(1,)]),
    *cases_of(_array(3, 44739242), axes=[(0,), (1,)]),
    *cases_of(_array(128, 32, 32, 32, 32), axes=[(0, 2, 4), (1, 3)]),
    *cases_of(_FLOAT64),
    *cases_of(_array(1024, 512, 512, dtype="float16")),
    *cases_of(_array(2048, 512, 512, dtype="uint8")),
    *cases_of(_array(1024, 512, 512, dtype="int16")),
]
_EVERYDAY = [
    Case(_VIDEO, (0,), "mean"),
    Case(_VIDEO, (0, 1, 2), "std"),
    Case(_VIDEO, (3,), "max"),
    *cases_of(_TOMOGRAM, "max", "argmax", axes=[(0,)]),
    *cases_of(_TOMOGRAM, "std", axes=[(1,), None]),
    with_data_for("nanstd", _array(730, 361, 721), (0,)),  # Daily fields.
    with_data_for("nanvar", _array(365, 361, 721, dtype="float64"), (1, 2)),
    Case(_array(9, 4001, 4001), (0,), "std"),  # A few exposures.
    Case(_array(91, 109, 91, 150), (3,), "std"),  # A brain scan.
    with_data_for("nanargmax", _CUBE, (0,)),
]
# Three arrays, records of seven fields, and packed tiles, each just over 512 MiB in all.
_MULTI = [
    *cases_of(_array(3, 342, 256, 512), "sum_many", bar=0.75),
    *cases_of(_array(293, 256, 256, 7), "sum_fields", bar=0.75),
    Case(_array(58255, 64, 36), (1,), "sum_packed", bar=0.75),
]
_NORMAL = replace(_CUBE, values="normal")
_WHOLE, _LAST = Case(_NORMAL, None, "median", bar=0.45), Case(_NORMAL, (2,), "median", bar=0.55)
# Each case, the median of normal data that it is held to, and how many times as long it may take.
RELATIVE_BARS = {
    Case(replace(_CUBE, values=values), base.axes, name, with_peers=False): (base, most)
    for name, values, most in [
        (FIVE_QUANTILES, "normal", 2),
        *(("median", values, 3) for values in ("sorted", "constant", "tied")),
    ]
    for base in (_WHOLE, _LAST)
}
_QUANTILES = [
    *(_WHOLE, Case(_NORMAL, (0,), "median", bar=0.45), _LAST),
    *RELATIVE_BARS,
    *_medians([None, (0,)], 1024, 512, 512, dtype="uint16"),
    Case(replace(_FLOAT64, values="normal"), None, "median", bar=0.4),
    *_medians([(0,)], 256, 512, 512, dtype="float64"),
    *_medians([(0,)], 9, 4001, 4001),
    Case(ArraySpec((14600, 96, 96), "float32", values="normal"), (0,), "median", bar=0.3),
    *_medians([(2,)], 96, 96, 14600),
]

_ALL, _JAX = ("cupy", "torch", "jax"), ("jax",)
_FAMILY = cases_of(_CUBE, "max", "argmax", "var", "nanmean", "stats")
_FUSED = [expression_case(name, _CUBE) for name in FUSED]
_GROUPED = [
    Case(replace(_CUBE, dtype=row.dtype), row.axes, name, bar=row.bar)
    for name, row in GROUPED.items()
]
_REPRODUCIBLE = [
    replace(case, bar=None if case.axes else 0.8)
    for case in cases_of(_CUBE, REPRODUCIBLE_SUM) + cases_of(_FLOAT64, REPRODUCIBLE_SUM)
]
_MEANS = [f"rolling {name}" for name in ("mean (5)", "mean (30)", "mean (32)", "nanmean (30)")]
_ALONG = [
    *cases_of(_CUBE, "cumsum", axes=[(0,), (1,)], bar=0.75),
    Case(_CUBE, (2,), "cumsum", bar=0.7),
    Case(_CUBE, None, "cumsum", bar=0.52),
    *cases_of(_CUBE, *_MEANS, axes=[(0,)], bar=0.5),
    *cases_of(_CUBE, *_MEANS, axes=[(2,)], bar=0.45),
    *cases_of(_CUBE, "rolling max (200)", "rolling mean (200)", axes=[(0,), (2,)], bar=0.3),
    *cases_of(_array(8192, 2, 8192), "rolling mean (2000)", axes=[(0,), (2,)], bar=0.3),
    *(expression_case(name, _CUBE) for name in STENCILS),
]
_TWO_CUBES = replace(_CUBE, shape=(2, *_CUBE.shape))
_ANALYSES = [
    Case(_CUBE, (1, 2), "4 masks", bar=0.7),
    Case(_CUBE, (0,), "reproducible var", bar=0.42, with_peers=False),
    Case(replace(_CUBE, has_nan=True), (0,), "nanlinregress", bar=0.7),
    Case(_TWO_CUBES, None, "vdot", bar=0.9),
    Case(_TWO_CUBES, None, "histogram2d", bar=0.7),
    Case(_array(2048, 2048), (), "running mean and var", bar=1 / 1.5, with_peers=False),
]
SUITES = {
    "sum": Suite("The listed sums", _SUMS, 0.94, 0.80, _ALL, limits_scratch=True),
    "everyday": Suite("Everyday shapes", _EVERYDAY, 0.82, 0.65, _JAX),
    # Its cases are drawn for each run.
    "random": Suite("Random statistics, dtypes, shapes and views", [], 0.82, 0.65, _JAX, True),
    "family": Suite("The family of statistics", _FAMILY, 0.88, 0.75, _ALL),
    "multi": Suite("Several sums from one read", _MULTI, with_peers=False),
    "expression": Suite("Statistics of expressions", _FUSED, rivals=_ALL, limits_scratch=True),
    "groups": Suite("Bins, labels and windows", _GROUPED, must_lead=True),
    "quantiles": Suite("Medians and quantiles", _QUANTILES),
    "along": Suite("Scans, windows and stencils", _ALONG, must_lead=True),
    "analyses": Suite("Dots, trends, joint histograms and streams", _ANALYSES),
    "reproducible": Suite("Reproducible sums", _REPRODUCIBLE, 0.70, 0.60, with_peers=False),
    "table": Suite("Every statistic", cases_of(_CUBE, *_CHECKED), with_peers=False),
}
