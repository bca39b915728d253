"""Names the instances of the C++ templates that a GPU's kernels and the CPU's have in common."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from mgreduce._accumulators.sum import Count
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.expression import Node
from mgreduce._core.request import Output, Request, Term

# The steps that statistics add. They are so cheap that a kernel evaluates them at each use.
_CHEAP = {"load", "cast", "not_nan", "logical_not", "logical_and", "subtract", "key"}
_MOST_CHEAP_STEPS_AN_OPERAND = 3


def instance(template: str, *arguments: object) -> str:
    return f"{template}<{', '.join(map(str, arguments))}>"


def packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"={len(words)}q", *words)


def headers_of(request: Request) -> set[str]:
    """The headers that define a request's accumulators and formulas."""
    headers = {term.accumulator.header for term in request.terms}
    return headers | {output.formula.header for output in request.outputs}


def expression_type(request: Request) -> str:
    nodes, words = [], 0
    for node in request.nodes:
        result = cuda_type(node.dtype)
        if node.operation == "load":
            nodes.append(instance("Load", node.detail, result))
        elif node.operation == "number":
            nodes.append(instance("Number", words, result))
            words += len(_padded(node)) // 8
        else:
            nodes.append(instance("Step", f"op::{node.operation}", result, *node.inputs))
    few = len(nodes) <= (1 + _MOST_CHEAP_STEPS_AN_OPERAND) * len(request.operands)
    cheap = few and all(node.operation in _CHEAP for node in request.nodes)
    return instance("Expression", int(not cheap), max(words, 1), *nodes)


def expression_bytes(request: Request) -> bytes:
    """The struct of `expression_type`, which holds the numbers. It takes at least one word."""
    return b"".join(map(_padded, request.nodes)) or bytes(8)


def _padded(node: Node) -> bytes:
    return node.detail.ljust(8, b"\0") if node.operation == "number" else b""


def term_type(term: Term) -> str:
    nodes = [-1 if node is None else node for node in term[1:5]]
    return instance("Term", term.accumulator.cuda_type, *nodes)


def output_type(output: Output) -> str:
    return instance("Output", output.formula.cuda_type, cuda_type(output.dtype), *output.terms)


def without_plain_counts(request: Request) -> Request:
    """Moves counts of all elements to the term after the last, which a scan's kernel works out."""
    terms = [t for t in request.terms if not (isinstance(t.accumulator, Count) and t.valid is None)]
    if not terms:
        return request
    moved = [terms.index(term) if term in terms else len(terms) for term in request.terms]
    outputs = [o._replace(terms=tuple([moved[n] for n in o.terms])) for o in request.outputs]
    return replace(request, terms=tuple(terms), outputs=tuple(outputs))
