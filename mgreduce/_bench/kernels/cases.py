"""A case of `mgreduce bench kernels`, and a seeded draw of cases that nobody has tuned for."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from mgreduce._api.table import STATISTICS
from mgreduce._bench.arrays import ArraySpec, View
from mgreduce._bench.kernels.operations import FUSED, operation_named
from mgreduce._bench.oracle import Axes
from mgreduce._bench.table import describe_axes

DRAWN_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
DRAWN_STATISTICS = (*STATISTICS, "stats")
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

    def __str__(self) -> str:
        subject = self.array if self.operation == "sum" else f"{self.operation} of {self.array}"
        return f"{subject}, {describe_axes(self.axes)}"


def cases_of(array: ArraySpec, *names: str, axes: Sequence[Axes] = WHOLE_FIRST_LAST) -> list[Case]:
    """Each named operation, or else the sum, over each of `axes`."""
    return [Case(array, over, name) for name in names or ["sum"] for over in axes]


def expression_case(name: str, array: ArraySpec) -> Case:
    """The case of a row of `FUSED`, each of whose operands is like `array`."""
    return Case(replace(array, shape=(FUSED[name].arrays, *array.shape)), FUSED[name].axes, name)


def with_data_for(name: str, array: ArraySpec, axes: Axes) -> Case:
    """The case of a statistic, on values that suit it and with NaN if it skips that."""
    skips_nan = name in STATISTICS and STATISTICS[name].skips_nan
    has_nan = skips_nan and np.dtype(array.dtype).kind in "fc"
    values = _VALUES_FOR.get(name, "uniform")
    return Case(replace(array, values=values, has_nan=has_nan), axes, name)


def random_cases(seed: int, count: int, min_bytes: int = MIN_DRAWN_BYTES) -> list[Case]:
    """A draw in which statistics, dtypes, views and dimensions each come up equally often.

    A larger `count` extends the same draw.
    """
    rng = random.Random(seed)
    names, dtypes = _deal(DRAWN_STATISTICS, rng), _deal(DRAWN_DTYPES, rng)
    views, ndims = _deal(get_args(View), rng), _deal(range(1, 6), rng)
    cases, in_hand = [], list[str]()
    for _ in range(count):
        name, view, ndim = next(names), next(views), next(ndims)
        # A dtype that this statistic refuses waits for the next.
        while not (dtype := next((held for held in in_hand if accepts(name, held)), None)):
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
