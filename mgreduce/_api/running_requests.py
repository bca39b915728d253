"""The requests of a `Running`, which all share one layout of the state."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._api.by_name import checked_batches
from mgreduce._api.compose import CallForm, Composed, compose
from mgreduce._api.positions import index_layout
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.state_words import giving_partial
from mgreduce._api.submit import FIRST_INPUT
from mgreduce._compat.arrays import KnownShape
from mgreduce._core.expression import BOOL
from mgreduce._core.request import Request, Shape, Term
from mgreduce._core.twins import Accumulator


class Settings(NamedTuple):
    """What a `Running` was asked for."""

    names: tuple[str, ...]
    axis: Shape | None
    keepdims: bool
    options: Options

    @property
    def arguments(self) -> dict[str, Any]:
        fields = self._asdict()
        options = fields.pop("options")
        return fields | options._asdict()


class Operand(NamedTuple):
    dtype: np.dtype
    is_masked: bool

    def __str__(self) -> str:
        return f"masked {self.dtype}" if self.is_masked else str(self.dtype)


class Stream(NamedTuple):
    """What all the updates have in common. The first one decides it."""

    shape: KnownShape  # of an update, with None on the axis that they are joined along
    axes: Shape  # the reduced ones. With none, updates are stacked along a new first axis
    values: Operand
    weights: Operand | None


class Meaning(NamedTuple):
    """What one accumulator of the state holds, in words that depend on no request's numbering."""

    accumulator: str
    of: str
    paired_with: str | None
    weighted_by: str | None
    only_if: tuple[str, ...]


def for_results(settings: Settings, stream: Stream) -> Composed:
    """The request whose terms are the state. It has a `where`, since any update may bring one."""
    return _composed(settings, stream, has_where=True)


@lru_cache(maxsize=256)
def for_updates(settings: Settings, stream: Stream, has_where: bool) -> Request:
    """The request that folds values, then any weights and any `where`, into a partial."""
    request = _composed(settings, stream, has_where).request
    if not has_where:
        # Without `where`, some terms have become one. Repeat those, to keep the state's layout.
        terms = dict(zip(_meanings(request, stream, has_where), request.terms, strict=True))
        wanted = [
            meaning._replace(only_if=tuple([text for text in meaning.only_if if text != "where"]))
            for meaning in meanings(settings, stream)
        ]
        request = replace(request, terms=tuple([terms[meaning] for meaning in wanted]))
    return giving_partial(request)


def meanings(settings: Settings, stream: Stream) -> list[Meaning]:
    """What each accumulator of the state holds, in order."""
    return _meanings(for_results(settings, stream).request, stream, has_where=True)


def _composed(settings: Settings, stream: Stream, has_where: bool) -> Composed:
    names, options = settings.names, settings.options
    checked_batches(names, options, stream.weights is not None)
    shape, axes = (stream.shape, stream.axes) if stream.axes else ((None, *stream.shape), (0,))
    further = {"weights": stream.weights, "where": Operand(BOOL, False) if has_where else None}
    inputs = stream.values, *filter(None, further.values())
    roles = tuple([role for role, operand in further.items() if operand])
    # With unknown lengths, whether a slice has too few values is decided from its state's count.
    unknown = tuple([None if axis in axes else length for axis, length in enumerate(shape)])
    request, certain_alerts = compose(
        CallForm("running", names, FIRST_INPUT, inputs, roles, unknown, None, axes, options, True)
    )
    if request.index_strides:
        # The joined axis is the outermost of the index, so no stride depends on its length.
        strides, _ = index_layout(tuple([length or 1 for length in shape]), None, axes)
        request = replace(request, index_strides=strides, index_spacing=0)
    return Composed(request, certain_alerts)


def _meanings(request: Request, stream: Stream, has_where: bool) -> list[Meaning]:
    inputs = ["values"] + ["weights"] * bool(stream.weights) + ["where"] * has_where
    roles = inputs + [f"mask of {inputs[number]}" for number in request.masked]

    def text(number: int) -> str:
        operation, arguments, dtype, detail = request.nodes[number]
        if operation == "load":
            return roles[request.parts[detail].array]
        if operation == "number":
            return repr(np.frombuffer(detail, dtype).item())
        return f"{dtype if operation == 'cast' else operation}({', '.join(map(text, arguments))})"

    def conditions(number: int) -> list[str]:
        operation, arguments, *_ = request.nodes[number]
        if operation != "logical_and":
            return [text(number)]
        return [condition for argument in arguments for condition in conditions(argument)]

    def meaning(term: Term) -> Meaning:
        partner, weights = (None if n is None else text(n) for n in (term.partner, term.weight))
        only_if = () if term.valid is None else tuple(sorted(conditions(term.valid)))
        return Meaning(_spelled(term.accumulator), text(term.source), partner, weights, only_if)

    return [*map(meaning, request.terms)]


def _spelled(value: object) -> str:
    """An accumulator as its class and parameters, such as "WideSum(wide=float64)"."""
    if not isinstance(value, Accumulator):
        return str(value)
    parameters = [f"{name}={_spelled(parameter)}" for name, parameter in vars(value).items()]
    return f"{type(value).__name__}({', '.join(parameters)})"
