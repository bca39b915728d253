"""Evaluates a request's nodes on one slab with NumPy, in working arrays that are used again."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count

import numpy as np

from mgreduce._core.expression import Node
from mgreduce._core.operations import OPERATIONS, UFUNCS
from mgreduce._core.request import Request
from mgreduce._core.scratch import scratch_like

# Their results may be views of an input, which therefore has to last.
_VIEWS = ("real", "imag", "cast")


def evaluate(request: Request, operands: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """The nodes that terms read. They are good until this thread's next call."""
    values: dict[int, np.ndarray] = {}
    plan = _plan(request.nodes, tuple(request.roots))
    for number, (node, (slot, done)) in enumerate(zip(request.nodes, plan, strict=True)):
        inputs = [values[own] for own in node.inputs]
        if node.operation == "load":
            value = operands[node.detail]
        elif node.operation == "number":
            value = np.frombuffer(node.detail, node.dtype).reshape(())
        elif node.operation in UFUNCS:
            out = scratch_like(operands[0], node.dtype, slot)
            value = UFUNCS[node.operation].function(*inputs, out=out)
        else:
            value = OPERATIONS[node.operation].function(*inputs, dtype=node.dtype)
        values[number] = value
        for own in done:
            del values[own]
    return values


@lru_cache(maxsize=1024)
def _plan(nodes: tuple[Node, ...], roots: tuple[int, ...]) -> list[tuple[str, list[int]]]:
    """For each node, its working array's name, and the nodes that nothing needs after it."""
    last = dict.fromkeys(roots, len(nodes))
    for number, node in reversed(list(enumerate(nodes))):
        for own in node.inputs:
            until = last.get(number, number) if node.operation in _VIEWS else number
            last[own] = max(last.get(own, 0), until)
    plan: list[tuple[str, list[int]]] = [("", []) for _ in nodes]
    for number, until in last.items():
        if until < len(nodes):
            plan[until][1].append(number)
    free: list[str] = []
    fresh = map("node {}".format, count())
    for number, (node, (_, done)) in enumerate(zip(nodes, plan, strict=True)):
        if node.operation in UFUNCS:
            plan[number] = free.pop() if free else next(fresh), done
        free += filter(None, (plan[own][0] for own in done))
    return plan
