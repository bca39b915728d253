"""Evaluates a request's nodes on one slab with NumPy, in working arrays that are used again."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from mgreduce._backends.slabs import as_slab
from mgreduce._core.dtypes import convert, widest
from mgreduce._core.expression import Node
from mgreduce._core.operations import OPERATIONS, UFUNCS
from mgreduce._core.request import Request
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Fields, IndexGrid, Slab
from mgreduce._core.views import compact

States = list[Fields]  # for each term
# A node's number, the node, its working array's name, and the nodes that nothing needs after it.
_Step = tuple[int, Node, str, list[int]]

# These operations may return views of an input, which therefore has to last.
_VIEWS = ("real", "imag", "cast", "key")


def evaluate(request: Request, boxes: Sequence[np.ndarray], reduced: int) -> dict[int, np.ndarray]:
    """The nodes that terms read, as slabs. They are good until this thread's next call.

    `boxes` has each operand in one shape, whose first `reduced` axes are the reduced ones.
    """
    model, shape = as_slab(boxes[0], reduced), boxes[0].shape
    last = request.nodes[-1]
    if len(request.nodes) == 1 and last.detail == 0 and 0 not in boxes[0].strides:
        return {0: convert(model, last.dtype)}  # the first operand, as it is
    slabs: dict[int, np.ndarray] = {}
    # A step on broadcast operands, such as cos(latitude), is taken once for each of their values.
    small: dict[int, np.ndarray] = {}

    def slab(number: int) -> np.ndarray:
        if number not in slabs:
            slabs[number] = as_slab(np.broadcast_to(small[number], shape), reduced)
        return slabs[number]

    roots = tuple(request.roots)
    for number, node, slot, done in _schedule(request.nodes, roots):
        if node.operation == "number":
            small[number] = slabs[number] = np.frombuffer(node.detail, node.dtype).reshape(())
        elif node.operation == "load":
            box = boxes[node.detail]
            if (distinct := compact(box)) is not box:
                small[number] = convert(distinct, node.dtype)
            else:
                slabs[number] = convert(as_slab(box, reduced) if node.detail else model, node.dtype)
        elif all(source in small for source in node.inputs) and (
            np.broadcast(*(inputs := [small[source] for source in node.inputs])).size < model.size
        ):
            small[number] = _applied(node, inputs, None)
        else:
            out = scratch_like(model, node.dtype, slot) if slot else None
            slabs[number] = _applied(node, [slab(source) for source in node.inputs], out)
        for finished in done:
            slabs.pop(finished, None)
            small.pop(finished, None)
    return {number: slab(number) for number in roots}


def slabs_of_terms(
    request: Request,
    nodes: dict[int, np.ndarray],
    indices: np.ndarray | IndexGrid | None,
    present: np.ndarray | None = None,
) -> list[Slab]:
    """The slab that each term adds. With `present`, elements count only where that is true."""
    values: Any = {None: None, **nodes}
    valid: Any = values
    if present is not None:
        filters = {term.valid for term in request.terms}
        valid = {node: present if node is None else values[node] & present for node in filters}
    memo: Any = None
    for term in request.terms:
        memo = {} if term.accumulator.leaves_memo else memo
    slabs = []
    for _, source, partner, filtered, weight, _ in request.terms:
        weights = None if weight is None else convert(values[weight], widest(values[weight].dtype))
        slabs.append(Slab(values[source], valid[filtered], indices, weights, memo, values[partner]))
    return slabs


def _applied(node: Node, inputs: Sequence[np.ndarray], out: np.ndarray | None) -> np.ndarray:
    if node.operation in UFUNCS:
        return UFUNCS[node.operation].function(*inputs, out=out)
    return OPERATIONS[node.operation].function(*inputs, dtype=node.dtype)


@lru_cache(maxsize=1024)
def _schedule(nodes: tuple[Node, ...], roots: tuple[int, ...]) -> list[_Step]:
    last = dict.fromkeys(roots, len(nodes))
    for number, node in reversed(list(enumerate(nodes))):
        for source in node.inputs:
            until = last.get(number, number) if node.operation in _VIEWS else number
            last[source] = max(last.get(source, 0), until)
    schedule: list[tuple[str, list[int]]] = [("", []) for _ in nodes]
    for number, until in last.items():
        if until < len(nodes):
            schedule[until][1].append(number)
    free: list[str] = []
    fresh = map("node {}".format, count())
    for number, (node, (_, done)) in enumerate(zip(nodes, schedule, strict=True)):
        if node.operation in UFUNCS:
            schedule[number] = free.pop() if free else next(fresh), done
        free += filter(None, (schedule[finished][0] for finished in done))
    return [(number, node, *schedule[number]) for number, node in enumerate(nodes)]
