"""Concatenations and gradients, as trees of elementwise calls on piecewise views.

Kernels know no positions. So a value that depends on the position, such as the divisor at the ends
of an axis, comes from a small table, through a view that gives each position its entry.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.calls import Elementwise, Literal, astype, either, lowered
from mgreduce._core.dtypes import native
from mgreduce._core.request import Shape
from mgreduce._core.trees import Leaf, Tree
from mgreduce._core.views import Along, Run, View, broadcasting, through

# Makes a leaf of a small array on the host. Each front end has its own kind of leaf.
TableMaker = Callable[[np.ndarray], Tree]


class Gradient(NamedTuple):
    """The arguments of `np.gradient` for one axis."""

    axis: int
    spacing: Any  # a real number, or a NumPy array with a coordinate for each element
    edge_order: int
    chunks: tuple[int, ...]  # Dask decides for each chunk whether the coordinates are even


def is_usable_spacing(spacing: Any) -> bool:
    """Whether a spacing is of a real type that kernels have. They have no long double."""
    dtype = np.asarray(spacing).dtype
    return dtype.kind in "iuf" and dtype.itemsize <= 8


def taking(shape: Shape, axis: int, runs: Sequence[Run]) -> View:
    """The view of an array of `shape` that takes these indices along one axis."""
    view = broadcasting(shape, shape)
    return *view[:axis], Along.of(axis, runs), *view[axis + 1 :]


def behind_views(tree: Tree) -> Leaf:
    """Skips the views at the top of a tree. Returns the tree below, and those views as one."""
    shape, view = tree.shape, broadcasting(tree.shape, tree.shape)
    while tree.branches and not tree.call:
        [(tree, link)] = tree.branches
        view = through(view, link, shape)
    return Leaf(tree, view)


def concatenation(parts: Sequence[Tree], axis: int, table: TableMaker) -> Tree:
    """Concatenates trees of one dtype.

    Parts that are views of the same tree form a family, and become one piecewise view of it. Each
    family's view spans the whole result, and a table of flags chooses between the families.
    """
    lengths = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(lengths), *parts[0].shape[axis + 1 :])
    families: list[tuple[Tree, dict[int, View]]] = []
    for number, (tree, view) in enumerate(map(behind_views, parts)):
        for base, views in families:
            if base is tree and _joined(views | {number: view}, lengths, axis) is not None:
                views[number] = view
                break
        else:
            families.append((tree, {number: view}))

    def joined(base: Tree, views: dict[int, View]) -> Leaf:
        return Leaf(base, _joined(views, lengths, axis) or ())

    whole = joined(*families[0])
    for base, views in families[1:]:
        runs = [Run(int(number in views), 0, length) for number, length in enumerate(lengths)]
        is_inside = Leaf(table(np.array([False, True])), (Along.of(axis, runs),))
        whole = _step(either, shape, is_inside, joined(base, views), whole)
    return _as_users_step(whole, shape)


def _joined(views: dict[int, View], lengths: Sequence[int], axis: int) -> View | None:
    """One view that equals `views[n]` in part n of a concatenation, or None if there is none.

    In the parts that `views` lacks it repeats a nearby element, which is loaded and not used.
    """
    joined = []
    for alongs in zip(*views.values(), strict=True):
        if len(set(alongs)) == 1 and alongs[0].axis != axis:
            joined.append(alongs[0])
            continue
        if any(along.axis not in (axis, None) for along in alongs):
            return None
        given, runs, end = dict(zip(views, alongs, strict=True)), list[Run](), alongs[0].start
        for number, length in enumerate(lengths):
            runs += given[number].runs(length) if number in given else [Run(end, 0, length)]
            end = runs[-1].start + runs[-1].step * (runs[-1].length - 1)
        joined.append(Along.of(axis, runs))
    return tuple(joined) if sum(along.axis == axis for along in joined) <= 1 else None


def gradient(tree: Tree, how: Gradient, table: TableMaker) -> Tree:
    """The gradient of floats or complex numbers, by NumPy's steps and so with its rounding."""
    shape, axis, length = tree.shape, how.axis, tree.shape[how.axis]
    with np.errstate(all="ignore"):
        terms, columns = _terms(how, native(tree.dtype))
    is_quotient = terms[0] != 0
    divisor, *weights = terms[1:]

    def by_position(values: np.ndarray) -> Leaf:
        return Leaf(table(values), (Along.of(axis, columns),))

    def neighbours(first: int, offset: int, last: int) -> Leaf:
        """The elements `offset` away. The two ends take those `first` and `last` further in."""
        runs = Run(first, 0, 1), Run(1 + offset, 1, length - 2), Run(length - 1 - last, 0, 1)
        return Leaf(tree, taking(shape, axis, runs))

    # At an end, the formulas reach this far into the axis.
    reach = how.edge_order
    points = neighbours(0, -1, reach), neighbours(reach - 1, 0, reach - 1), neighbours(reach, 1, 0)
    choices = []
    if is_quotient.any():
        rise = _step(operator.sub, shape, points[2], points[0])
        choices.append(_step(operator.truediv, shape, rise, by_position(divisor)))
    if not is_quotient.all():
        pairs = zip(weights, points, strict=True)
        a, b, c = (_step(operator.mul, shape, by_position(row), point) for row, point in pairs)
        choices.append(_step(operator.add, shape, _step(operator.add, shape, a, b), c))
    slope = choices[0]
    if len(choices) == 2:
        slope = _step(either, shape, by_position(is_quotient), *choices)
    if slope.tree.dtype != native(tree.dtype):
        slope = _step(astype, shape, slope, Literal.of(native(tree.dtype)))
    return _as_users_step(slope, shape)


def _terms(how: Gradient, dtype: np.dtype) -> tuple[np.ndarray, list[Run]]:
    """A table of the gradient's coefficients, and which of its columns each position takes.

    Row 0 flags the slopes that are a difference over a divisor, and row 1 has that divisor. The
    other slopes are weighted sums of three neighbours, whose weights are in rows 2 to 4.
    """
    spacing, order, length = how.spacing, how.edge_order, sum(how.chunks)
    if np.ndim(spacing):
        if spacing.dtype.kind in "iu":  # their differences may overflow their own type
            gaps = np.diff(spacing.astype(np.longdouble)).astype(np.float64)
        else:
            gaps = np.diff(spacing)
        if not (gaps == gaps[0]).all():
            blocks = []
            for start, stop in pairwise(accumulate(how.chunks, initial=0)):
                first = max(start - 1, 0)
                blocks.append(_for_gaps(gaps[first:stop], order)[:, start - first : stop - first])
            terms = np.concatenate(blocks, 1).astype(np.result_type(dtype, gaps))
            return terms, [Run(0, 1, length)]
        spacing = gaps[0]
    terms = np.array(_for_even_gaps(spacing, order), np.result_type(dtype, 2.0 * spacing))
    return terms, [Run(0, 0, 1), Run(1, 0, length - 2), Run(2, 0, 1)]


def _for_even_gaps(gap: Any, order: int) -> list[list[Any]]:
    """The table of `_terms`, with columns for the first position, the inner ones and the last."""
    weights = [[0, 0, 0]] * 3
    if order == 2:
        weights = [[a / gap, 0, b / gap] for a, b in ((-1.5, 0.5), (2.0, -2.0), (-0.5, 1.5))]
    return [[order == 1, True, order == 1], [gap, 2.0 * gap, gap], *weights]


def _for_gaps(gaps: np.ndarray, order: int) -> np.ndarray:
    """The table of `_terms`, with a column for each position. Weights fit a parabola."""
    if (gaps == gaps[0]).all():
        even = np.array(_for_even_gaps(gaps[0], order), gaps.dtype)
        return even.repeat([1, len(gaps) - 1, 1], axis=1)
    left, right = gaps[:-1], gaps[1:]
    both = left + right
    scales = np.array([left * both, left * right, right * both])
    terms = np.zeros((5, len(gaps) + 1), gaps.dtype)
    terms[1] = 1  # an unused quotient must not warn of a division by zero
    terms[2:, 1:-1] = np.array([-right, right - left, left]) / scales
    if order == 1:
        terms[0, [0, -1]], terms[1, [0, -1]] = 1, gaps[[0, -1]]
    else:
        terms[2:, 0] = np.array([-(2 * left[0] + right[0]), both[0], -left[0]]) / scales[:, 0]
        terms[2:, -1] = np.array([right[-1], -both[-1], 2 * right[-1] + left[-1]]) / scales[:, -1]
    return terms


def _step(function: Callable[..., Any], shape: Shape, *arguments: Leaf | Literal | None) -> Leaf:
    branches = [argument for argument in arguments if isinstance(argument, Leaf)]
    call = Elementwise(function, tuple([a if isinstance(a, Literal) else None for a in arguments]))
    dtype = lowered(call, tuple([native(tree.dtype) for tree, _ in branches])).dtype
    return Leaf(Tree(shape, dtype, call, branches, is_inner=True), broadcasting(shape, shape))


def _as_users_step(top: Leaf, shape: Shape) -> Tree:
    """The top of a stencil as a tree that isn't `is_inner`, so that fusing may stop at it."""
    tree = top.tree
    if tree.is_inner and tree.call:
        return Tree(shape, tree.dtype, tree.call, tree.branches)
    return Tree(shape, tree.dtype, None, [top])
