"""What the scans of both back ends have in common."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mgreduce._core.expression import Nodes, needed
from mgreduce._core.request import Output, Request, Term
from mgreduce._core.twins import Element, ValueOf


class Stretch(NamedTuple):
    """The part of an array's axis that a scan gives results for. The rest is only read."""

    start: int
    length: int
    first_index: int  # that of the array's first element, along the whole axis


@lru_cache(maxsize=256)
def gathering(request: Request) -> tuple[Request, Request]:
    """Splits a scan into a map that writes out what it is fed, and a scan of the map's outputs.

    The map skips a node that follows from those that it writes, such as a test for NaN.
    """
    nodes, moved, written = Nodes(), dict[int, int](), list[int]()
    is_lone = len(request.operands) == 1  # then the operand itself is the least to write
    for number in needed(request.nodes, request.roots):
        node = request.nodes[number]
        if node.operation != "load" and moved.keys() >= set(node.inputs):
            moved[number] = nodes.add(node._replace(inputs=tuple([moved[n] for n in node.inputs])))
        elif is_lone or number in request.roots:
            moved[number] = nodes.load(len(written), node.dtype)
            written.append(number)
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
    plain = replace(
        request, operands=dtypes, parts=(), masked=(), nodes=tuple(nodes.items), terms=terms
    )
    return mapping, plain
