"""Fuses the elementwise steps before a request into it, and joins several requests into one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from mgreduce._core.calls import lowered
from mgreduce._core.dtypes import native
from mgreduce._core.expression import Node, Nodes
from mgreduce._core.request import Alarm, OperandRef, Output, Request, Result, Term
from mgreduce._core.trees import Script


class _Operands:
    def __init__(self) -> None:
        self.nodes = Nodes()
        self._numbers: dict[tuple[OperandRef, np.dtype], int] = {}

    def load(self, part: OperandRef, dtype: np.dtype) -> int:
        return self.nodes.load(self._numbers.setdefault((part, dtype), len(self._numbers)), dtype)

    def run(self, script: Script, first_array: int = 0) -> dict[int, int]:
        """Adds a script's nodes, and returns each step's. Its leaves start at `first_array`."""
        nodes, values = self.nodes, dict[int, int]()
        for number, (call, inputs) in enumerate(script.steps):
            if call:
                arrays = [values[earlier] for earlier in inputs]
                step = lowered(call, tuple(map(nodes.dtype, arrays)))
                moved = nodes.include(step.nodes.items, [step.root], partial(_argument, arrays))
                values[number] = moved[step.root]
            elif not (dtype := script.dtypes[inputs[0]]).names:
                values[number] = self.load(OperandRef(first_array + inputs[0]), native(dtype))
        return values

    def into(self, request: Request, terms: Sequence[Term], masked: Sequence[int]) -> Request:
        nodes = Nodes()
        moved = nodes.include(self.nodes.items, [n for term in terms for n in term.nodes])
        return replace(
            request,
            operands=tuple(dtype for _, dtype in self._numbers),
            parts=tuple(part for part, _ in self._numbers),
            nodes=tuple(nodes.items),
            terms=tuple(term.renumbered(moved) for term in terms),
            masked=tuple(masked),
        )


@lru_cache(maxsize=1024)
def fused(request: Request, script: Script) -> Request:
    """Makes `request` read the script's leaves and compute its steps. Its outputs stay the same."""
    operands, inputs = _Operands(), len(script.roots)
    nodes, leaves = operands.nodes, [script.steps[root].inputs[0] for root in script.roots]
    masked = sorted({leaves[number] for number in request.masked})
    # Kernels follow the first operand through memory.
    first = request.parts[0]._replace(array=0) if script.dtypes[0].names else OperandRef(0)
    operands.load(first, request.operands[0] if first.record else native(script.dtypes[0]))

    values = operands.run(script)

    def load(node: Node) -> int:
        part = request.parts[node.detail]
        if part.array >= inputs:
            array = len(script.dtypes) + masked.index(leaves[request.masked[part.array - inputs]])
        elif part.record is None:
            return values[script.roots[part.array]]
        else:
            array = leaves[part.array]
        return operands.load(part._replace(array=array), node.dtype)

    moved = nodes.include(request.nodes, request.roots, load)
    return operands.into(request, [term.renumbered(moved) for term in request.terms], masked)


@lru_cache(maxsize=1024)
def unpacking(request: Request, array: int, script: Script) -> Request:
    """Makes `request` read input number `array` as it is stored, and unpack it with `script`."""
    operands, leaf = _Operands(), native(script.dtypes[0])
    loads = [
        operands.load(part, leaf if part.array == array else dtype)
        for part, dtype in zip(request.parts, request.operands, strict=True)
    ]
    nodes, value = operands.nodes, operands.run(script, array)[script.roots[0]]

    def load(node: Node) -> int:
        is_packed = request.parts[node.detail].array == array
        return nodes.cast(value, node.dtype) if is_packed else loads[node.detail]

    moved = nodes.include(request.nodes, request.roots, load)
    terms = [term.renumbered(moved) for term in request.terms]
    return operands.into(request, terms, request.masked)


def _argument(arrays: Sequence[int], load: Node) -> int:
    return arrays[load.detail]


@lru_cache(maxsize=256)
def joined(requests: tuple[Request, ...], inputs: tuple[tuple[int, ...], ...]) -> Request:
    """One request with the results of all, in order. `inputs` has each one's new input numbers."""
    operands, count = _Operands(), max(map(max, inputs)) + 1
    pairs = list(zip(requests, inputs, strict=True))
    masked = sorted({places[number] for request, places in pairs for number in request.masked})
    terms: dict[Term, int] = {}
    outputs: list[Output] = []
    results: list[Result] = []
    alarms: list[Alarm] = []
    for request, places in pairs:
        arrays = [*places, *(count + masked.index(places[number]) for number in request.masked)]
        loads = [
            operands.load(part._replace(array=arrays[part.array]), dtype)
            for part, dtype in zip(request.parts, request.operands, strict=True)
        ]
        moved = operands.nodes.include(request.nodes, request.roots, partial(_argument, loads))
        numbers = [terms.setdefault(term.renumbered(moved), len(terms)) for term in request.terms]
        shifted = len(outputs).__add__
        for formula, used, dtype in request.outputs:
            outputs.append(Output(formula, tuple([numbers[term] for term in used]), dtype))
        for values, masks, *axes in request.results:
            results.append(Result((*map(shifted, values),), (*map(shifted, masks),), *axes))
        alarms += [alarm._replace(output=shifted(alarm.output)) for alarm in request.alarms]
    strides = [request.index_strides for request in requests if request.index_strides is not None]
    return replace(
        operands.into(requests[0], list(terms), masked),
        label="map" if requests[0].maps else "stats",
        outputs=tuple(outputs),
        results=tuple(results),
        alarms=tuple(alarms),
        index_strides=strides[0] if strides else None,
    )
