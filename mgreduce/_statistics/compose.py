"""Composes statistics into one request, in which equal accumulators are shared."""

from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from mgreduce._accumulators.sum import Count
from mgreduce._core.dtypes import mask_dtype, supported
from mgreduce._core.expression import Nodes
from mgreduce._core.request import Alarm, Output, Part, Request, Result, Shape, Term
from mgreduce._pipeline.arrays import KnownShape
from mgreduce._pipeline.positions import index_layout
from mgreduce._statistics.axes import PlainAxis, reduced_axes
from mgreduce._statistics.formulas import Between
from mgreduce._statistics.recipe_types import Check, Data, Filters, Operand, Recipe, Value
from mgreduce._statistics.scalar_keywords import Options
from mgreduce._statistics.table import PAIR_STATISTICS, Statistic, look_up

_Item = TypeVar("_Item")
_BOOL = np.dtype(bool)
_LOST_IMAGINARY = "Casting complex values to real discards the imaginary part"
_REPRODUCIBLE = (
    "sum, nansum, mean and nanmean without weights, sum_many, sum_fields and sum_packed, and the "
    "statistics that are exact already: integer sums and products, min, max, ptp, argmin, argmax "
    "and their nan forms, any, all, count and count_nonzero"
)


class Subject(NamedTuple):
    """What is reduced: an input, or a field of its records."""

    input: int
    field: str | None = None


class Job(NamedTuple):
    """A call, less its data. Each of `names` is computed for each subject."""

    label: str
    names: tuple[str, ...]
    subjects: tuple[Subject, ...]
    inputs: tuple[tuple[np.dtype, bool], ...]  # each one's dtype, and whether it is masked
    roles: tuple[str, ...]  # of the last inputs: "where", "weights", "mean" or "partner"
    shape: KnownShape
    grid: Shape | None  # the number of chunks on each axis, where some sizes are unknown
    axis: PlainAxis
    options: Options
    may_wait: bool  # whether it may synchronise with a GPU just to give a warning


class Composed(NamedTuple):
    request: Request
    troubles: tuple[tuple[type[Exception], str], ...]  # that are certain without seeing the data


@lru_cache(maxsize=1024)
def compose(job: Job) -> Composed:
    composer = _Composer(job)
    for subject in job.subjects:
        for name in job.names:
            composer.add(PAIR_STATISTICS.get(name) or look_up(name), subject)
    return composer.finish()


def _number(items: dict[_Item, int], item: _Item) -> int:
    return items.setdefault(item, len(items))


class _Composer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._axes = reduced_axes(job.axis, len(job.shape))
        lengths = [job.shape[axis] for axis in self._axes]
        known = [length for length in lengths if length is not None]
        self._length = prod(known) if known == lengths or 0 in known else None
        self._masked = tuple(number for number, (_, masked) in enumerate(job.inputs) if masked)
        self._roles = dict(zip(job.roles[::-1], range(len(job.inputs))[::-1], strict=False))
        self._operands: dict[tuple[Part, np.dtype], int] = {}
        self._nodes = Nodes()
        self._terms: dict[Term, int] = {}
        self._outputs: list[Output] = []
        self._results: list[Result] = []
        self._checks: dict[Check, None] = {}
        self._troubles: dict[tuple[type[Exception], str], None] = {}

    def add(self, statistic: Statistic, subject: Subject) -> None:
        record = self._job.inputs[subject.input][0]
        trailing = () if subject.field is None else record[subject.field].shape
        made = [self._make(statistic, subject, component) for component in range(prod(trailing))]
        for pairs in zip(*made, strict=True):
            masks = tuple(self._output(mask) for _, mask in pairs if mask)
            self._results.append(Result(tuple(self._output(v) for v, _ in pairs), masks, trailing))

    def finish(self) -> Composed:
        job, alarms = self._job, []
        for term, limits, category, message, _ in self._checks:
            if (
                isinstance(term.accumulator, Count)
                and term.valid is None
                and self._length is not None
            ):
                if limits.low <= self._length <= limits.high:
                    self._troubles[category, message] = None
            elif job.may_wait or not issubclass(category, Warning):
                alarms.append(Alarm(self._output(Value(limits, (term,), _BOOL)), category, message))
        indexed = any(term.accumulator.needs_index for term in self._terms)
        strides, spacing = index_layout(job.shape, job.grid, self._axes) if indexed else (None, 0)
        nodes = Nodes()
        moved = nodes.include(self._nodes.items, (n for term in self._terms for n in term.nodes))
        request = Request(
            job.label,
            len(job.shape),
            self._axes,
            tuple(dtype for _, dtype in self._operands),
            tuple(nodes.items),
            tuple(term.renumbered(moved) for term in self._terms),
            tuple(self._outputs),
            strides,
            spacing,
            tuple(part for part, _ in self._operands),
            self._masked,
            tuple(self._results),
            tuple(alarms),
            job.options.reproducible,
        )
        return Composed(request, tuple(self._troubles))

    def _make(
        self, statistic: Statistic, subject: Subject, component: int
    ) -> list[tuple[Value, Value | None]]:
        """The statistic's values, each with the value that masks it."""
        data = self._data(statistic, subject, component)
        recipe = statistic.recipe(data)
        if data.options.reproducible and not recipe.reproducible:
            what = f"{statistic.name}{' with weights' if data.weights else ''} of {data.dtype}"
            raise ValueError(
                f"reproducible=True doesn't support {what}. It supports {_REPRODUCIBLE}."
            )
        if recipe.loses_imaginary:
            self._troubles[np.exceptions.ComplexWarning, _LOST_IMAGINARY] = None
        mask = _mask(data, recipe) if data.unmasked and recipe.maskable else None
        self._checks |= {check: None for check in recipe.checks if not (mask and check.undefined)}
        first, *others = recipe.values
        out = data.options.out
        if out is not None and data.options.dtype is None and first.dtype.kind == out.kind:
            first = first._replace(dtype=out)  # CuPy's own cast would flush subnormals
        return [(value, mask) for value in (first, *others)]

    def _data(self, statistic: Statistic, subject: Subject, component: int) -> Data:
        source = self._operand(
            subject.input, self._job.inputs[subject.input][0], subject, component
        )
        unmasked = self._unmasked(subject, component)
        further = {}
        for role, number in self._roles.items():
            if role in ("where", "partner") or role in statistic.keywords:
                further[role] = self._operand(number, self._job.inputs[number][0], Subject(number))
                unmasked += self._unmasked(Subject(number))
        selected = (further["where"].number,) if "where" in further else ()
        given = self._job.options._asdict()
        taken = {"out", "reproducible", *statistic.keywords} & given.keys()
        return Data(
            self._nodes,
            source,
            Options(**{name: given[name] for name in taken}),
            self._length,
            selected,
            unmasked,
            statistic.skips_nan,
            further.get("weights"),
            further.get("mean"),
            further.get("partner"),
        )

    def _unmasked(self, subject: Subject, component: int = 0) -> Filters:
        if subject.input not in self._masked:
            return ()
        array = len(self._job.inputs) + self._masked.index(subject.input)
        dtype = mask_dtype(self._job.inputs[subject.input][0])
        return (self._nodes.is_false(self._operand(array, dtype, subject, component).number),)

    def _operand(
        self, array: int, dtype: np.dtype, subject: Subject, component: int = 0
    ) -> Operand:
        if subject.field is None:
            part, declared = Part(array), supported(dtype)
        else:
            part = Part(array, dtype[[subject.field]], subject.field, component)
            declared = supported(dtype[subject.field].base, f"the field {subject.field!r} of dtype")
        return Operand(
            self._nodes.load(_number(self._operands, (part, declared)), declared), declared
        )

    def _output(self, value: Value) -> int:
        terms = tuple(_number(self._terms, term) for term in value.terms)
        self._outputs.append(Output(value.formula, terms, value.dtype))
        return len(self._outputs) - 1


def _mask(data: Data, recipe: Recipe) -> Value:
    for check in recipe.checks:
        if check.undefined:
            return Value(check.range, (check.term,), _BOOL)
    return Value(Between(0, 0), (data.count(data.selected + data.unmasked),), _BOOL)
