"""Requests and tables of chunks, for tests that call the back ends below the public functions."""

from itertools import pairwise, product
from math import prod

import numpy as np
from samples import boxes

from mgreduce._accumulators.extremum import ArgExtremum
from mgreduce._accumulators.sum import WideSum
from mgreduce._backends import dispatch
from mgreduce._core import fusion
from mgreduce._core.expression import Node
from mgreduce._core.request import Output, Piece, Request, Term, map_request
from mgreduce._core.twins import ValueOf
from mgreduce._frontends.lazy import steps_and_sources, viewed_whole


def loads(*dtypes):
    """A request's operands, and a node for each."""
    dtypes = tuple(map(np.dtype, dtypes))
    return dtypes, tuple(Node("load", (), dtype, number) for number, dtype in enumerate(dtypes))


def float32_sum(ndim, axes):
    single = np.dtype("f4")
    term = Term(WideSum(np.dtype("f8")), 0)
    return Request("sum", ndim, axes, *loads(single), (term,), (Output(ValueOf(), (0,), single),))


def argmax_under_mask(shape, axes, dtype):
    """The operands are the values, then flags that are true where a value counts."""
    dtype = np.dtype(dtype)
    term = Term(ArgExtremum(dtype, largest=True), 0, valid=1)
    output = Output(ValueOf(), (0,), np.dtype(np.int64))
    strides = tuple(
        prod(shape[later] for later in axes if later > axis) if axis in axes else 0
        for axis in range(len(shape))
    )
    operands = loads(dtype, bool)
    return Request("argmax", len(shape), axes, *operands, (term,), (output,), index_strides=strides)


def pieces_of(chunks, *arrays):
    """Views of the arrays for every chunk, shuffled. An axis of length 1 broadcasts."""
    pieces = []
    for box in boxes(chunks):
        views = [
            array[
                tuple(
                    slice(None) if n == 1 else cut for n, cut in zip(array.shape, box, strict=True)
                )
            ]
            for array in arrays[1:]
        ]
        pieces.append(Piece((arrays[0][box], *views), tuple(cut.start for cut in box)))
    return [pieces[i] for i in np.random.default_rng(0).permutation(len(pieces))]


def map_of(expression):
    """The request that writes out a lazy expression, and the arrays that it reads."""
    script, sources = steps_and_sources([expression], exact_only=False)
    arrays = viewed_whole(sources, expression.shape)
    return fusion.fused(map_request(expression.dtype, expression.ndim), script), arrays


def cut(arrays, edges):
    """Pieces between the edges of each axis. An axis of length 1 is broadcast."""
    pieces = []
    for spans in product(*map(pairwise, edges)):
        views = []
        for array in arrays:
            axes = zip(spans, array.shape, strict=True)
            views.append(array[(*[slice(*span) if n > 1 else slice(1) for span, n in axes], ...)])
        pieces.append(Piece(tuple(views), tuple(start for start, _ in spans)))
    return pieces


def halves(shape):
    return [sorted({0, n // 2, n}) for n in shape]


def request_of(call, monkeypatch):
    """The request of the last eager reduction that `call` makes."""
    seen, reduce_whole = [], dispatch.reduce_whole

    def noted(request, arrays, device):
        seen.append(request)
        return reduce_whole(request, arrays, device)

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "reduce_whole", noted)
        call()
    return seen[-1]
