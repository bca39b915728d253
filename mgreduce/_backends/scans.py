"""What the scans of both back ends have in common."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mgreduce._core.expression import Nodes, needed
from mgreduce._core.request import Output, Request, Term
from mgreduce._core.twins import Element, ValueOf


class Stretch(NamedTuple):
    """The part of an array's axis that a scan gives results for. The rest is halo."""

    start: int
    length: int
    first_index: int  # the index of the array's first element along the whole axis, for argmax


@lru_cache(maxsize=256)
def as_map_and_scan(request: Request) -> tuple[Request, Request]:
    """Splits a scan in two, for when its kernel can't read the operands where they are.

    The map evaluates the expression into whole arrays, and the scan that is returned reads those.
    A node that follows from these arrays, such as a test for NaN, is left to the scan.
    """
    nodes, moved, written = Nodes(), dict[int, int](), list[int]()
    has_one_operand = len(request.operands) == 1  # Then the map only copies that operand.
    for number in needed(request.nodes, request.roots):
        node = request.nodes[number]
        if node.operation != "load" and moved.keys() >= set(node.inputs):
            moved[number] = nodes.add(node._replace(inputs=tuple([moved[n] for n in node.inputs])))
        elif has_one_operand or number in request.roots:
            moved[number] = nodes.load(len(written), node.dtype)
            written.append(number)
    # Even a scan that reads no values, such as a count, takes its shape from an array.
    written = written or [next(n for n, node in enumerate(request.nodes) if not node.inputs)]
    dtypes = tuple([request.nodes[number].dtype for number in written])
    mapping = replace(
        request,
        terms=tuple(map(Term, map(Element, dtypes), written)),
        outputs=tuple([Output(ValueOf(), (n,), dtype) for n, dtype in enumerate(dtypes)]),
        index_strides=None,
        results=(),
        alarms=(),
        scan=None,
    )
    terms = tuple([term.renumbered(moved) for term in request.terms])
    scanning = replace(
        request, operands=dtypes, parts=(), masked=(), nodes=tuple(nodes.items), terms=terms
    )
    return mapping, scanning
