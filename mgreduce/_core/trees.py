"""Trees of elementwise calls and views, as the front ends find them, and their flat scripts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.calls import SYMBOLS, Elementwise, lowered, name_of
from mgreduce._core.dtypes import native
from mgreduce._core.request import Shape
from mgreduce._core.views import View, broadcasting, compact_shape, through

_MOST_PRINTED = 400  # characters. A step that is used twice is printed twice
# A step is taken again for each view of it. Fusing may multiply the work by this much.
_MOST_REPETITION = 3


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Tree:
    """A call on its branches, a view of its one branch, or a leaf whose `holder` has the values."""

    shape: Shape
    dtype: np.dtype
    call: Elementwise | None = None
    branches: Sequence[tuple[Tree, View]] = ()
    holder: Any = None  # what has the values, or can make them
    # Whether it is a step or a table inside one of the user's calls, such as a gradient. Dask has
    # no array for such a step, so fusing can't stop there.
    is_inner: bool = False


class Step(NamedTuple):
    call: Elementwise | None  # None reads the leaf whose number is its one input
    inputs: tuple[int, ...]


class Script(NamedTuple):
    """A tree as a list of steps, each after its inputs. Its views have moved to the leaves."""

    steps: tuple[Step, ...]
    roots: tuple[int, ...]  # for each input of the request
    dtypes: tuple[np.dtype, ...]  # that the leaves declare

    @classmethod
    def reading(cls, dtypes: tuple[np.dtype, ...]) -> Script:
        """A script that computes nothing: its roots are its leaves."""
        numbers = tuple(range(len(dtypes)))
        return cls(tuple([Step(None, (number,)) for number in numbers]), numbers, dtypes)

    @property
    def computed_leaves(self) -> set[int]:
        inputs = (self.steps[number] for step in self.steps if step.call for number in step.inputs)
        return {step.inputs[0] for step in inputs if not step.call}

    def dtype_of(self, step: int) -> np.dtype:
        dtypes: list[np.dtype] = []
        for call, inputs in self.steps[: step + 1]:
            given = tuple([native(dtypes[number]) for number in inputs]) if call else ()
            dtypes.append(lowered(call, given).dtype if call else self.dtypes[inputs[0]])
        return dtypes[step]

    def evaluate(self, leaves: Sequence[Any]) -> list[Any]:
        """Computes the roots unfused, by making the user's calls one at a time."""
        last = {used: at for at, step in enumerate(self.steps) if step.call for used in step.inputs}
        values: dict[int, Any] = {}
        for number, (call, inputs) in enumerate(self.steps):
            values[number] = call(*map(values.get, inputs)) if call else leaves[inputs[0]]
            for used in set(inputs).difference(self.roots) if call else ():
                if last[used] == number:
                    del values[used]
        return [values[root] for root in self.roots]

    def printed(self, leaves: Sequence[str]) -> list[str]:
        """The roots as Python would write them."""
        texts: list[str] = []
        for call, inputs in self.steps:
            text = _printed(call, [texts[step] for step in inputs]) if call else leaves[inputs[0]]
            texts.append(text if len(text) <= _MOST_PRINTED else f"(…{text[-_MOST_PRINTED // 2 :]}")
        return [texts[root][1:-1] if texts[root][0] == "(" else texts[root] for root in self.roots]


def merged(
    scripts: Sequence[Script], leaves: Sequence[Sequence[int]], dtypes: tuple[np.dtype, ...]
) -> Script:
    """One script with the roots of all. `leaves` has the new numbers of each script's leaves."""
    steps: dict[Step, int] = {}
    roots = []
    for script, numbers in zip(scripts, leaves, strict=True):
        moved: list[int] = []
        for call, inputs in script.steps:
            step = Step(call, tuple([(moved if call else numbers)[old] for old in inputs]))
            moved.append(steps.setdefault(step, len(steps)))
        roots += [moved[root] for root in script.roots]
    return Script(tuple(steps), tuple(roots), dtypes)


def _printed(call: Elementwise, arrays: list[str]) -> str:
    name = str(name_of(call.function))
    texts = [arrays.pop(0) if given is None else str(given.value) for given in call.arguments]
    if symbol := SYMBOLS.get(name):
        return f"({symbol}{texts[0]})" if len(texts) == 1 else f"({texts[0]} {symbol} {texts[1]})"
    return f"{name}({', '.join(text[1:-1] if text[0] == '(' else text for text in texts)})"


class Leaf(NamedTuple):
    tree: Tree
    view: View


def in_order(roots: Sequence[Tree]) -> list[Tree]:
    """Lists each tree once, after its branches."""
    done: dict[Tree, None] = {}
    waiting = list(roots)  # no recursion: a loop can build a tree of any depth
    while waiting:
        if (tree := waiting.pop()) not in done:
            if missing := [branch for branch, _ in tree.branches if branch not in done]:
                waiting += tree, *missing
            else:
                done[tree] = None
    return list(done)


def _too_often_viewed(starts: Sequence[Leaf], shape: Shape) -> set[Tree]:
    """The trees at which fusing must stop, or nested stencils would multiply their work."""
    views: dict[Tree, set[View]] = defaultdict(set)
    for tree, view in starts:
        views[tree].add(view)
    ends, fused, stepwise = set(), 0, 0
    for tree in reversed(in_order(list(views))):
        if tree.call and views[tree]:
            work = sum(prod(compact_shape(view, shape)) for view in views[tree])
            once = min(work, prod(tree.shape))
            if fused + work > _MOST_REPETITION * (stepwise + once) and not tree.is_inner:
                ends.add(tree)
                continue
            fused, stepwise = fused + work, stepwise + once
        for branch, link in tree.branches:
            views[branch].update(through(view, link, shape) for view in views[tree])
    return ends


def flatten(
    roots: Sequence[Tree],
    rank: Callable[[Leaf], Any],
    is_leaf: Callable[[Tree, int], bool],
    ends: set[Tree] | None = None,
) -> tuple[Script, list[Leaf]]:
    """Turns trees that broadcast to the first one's shape into a script and its leaves.

    The leaf of the highest `rank` comes first. `is_leaf` can make a leaf of a tree with branches,
    and is told how many trees have been opened so far. Only the function itself passes `ends`, when
    it starts again on finding that a step is read through several views.
    """
    shape = roots[0].shape
    starts = [Leaf(root, broadcasting(root.shape, shape)) for root in roots]
    steps: list[Step] = []
    leaves: list[Leaf] = []
    numbers: dict[Leaf, int] = {}
    opened: dict[Leaf, list[Leaf]] = {}
    first_views: dict[Tree, View] = {}
    waiting = starts[::-1]
    while waiting:
        tree, view = current = waiting.pop()
        if current in numbers:
            continue
        if current in opened:
            inputs = tuple([numbers[branch] for branch in opened[current]])
            if tree.call is None:
                numbers[current] = inputs[0]
                continue
            steps.append(Step(tree.call, inputs))
        elif tree.branches and not (is_leaf(tree, len(opened)) or tree in (ends or ())):
            if ends is None and tree.call and first_views.setdefault(tree, view) != view:
                return flatten(roots, rank, is_leaf, _too_often_viewed(starts, shape))
            opened[current] = [
                Leaf(branch, through(view, link, shape)) for branch, link in tree.branches
            ]
            waiting += current, *opened[current][::-1]
            continue
        else:
            steps.append(Step(None, (len(leaves),)))
            leaves.append(current)
        numbers[current] = len(steps) - 1

    if len(leaves) > 1 and (best := leaves.index(max(leaves, key=rank))):
        leaves[0], leaves[best] = leaves[best], leaves[0]
        one, other = numbers[leaves[0]], numbers[leaves[best]]
        steps[one], steps[other] = steps[other], steps[one]
    dtypes = tuple([leaf.tree.dtype for leaf in leaves])
    return Script(tuple(steps), tuple([numbers[start] for start in starts]), dtypes), leaves
