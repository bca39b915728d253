"""Composes statistics into one request, in which equal accumulators are shared."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mgreduce._accumulators.order import Quantile
from mgreduce._accumulators.sum import Count
from mgreduce._api.axes import PlainAxis, reduced_axes
from mgreduce._api.formulas import Between, Filled
from mgreduce._api.positions import index_layout
from mgreduce._api.recipe_types import Check, Data, Filters, Recipe, TypedNode, Value
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.statistic import Statistic
from mgreduce._api.table import STATISTICS, UNLISTED, look_up
from mgreduce._compat.arrays import KnownShape
from mgreduce._core.dtypes import convert, mask_dtype, supported, widest
from mgreduce._core.expression import Nodes
from mgreduce._core.groups import GroupAxis, Labels, Windows
from mgreduce._core.request import Alarm, OperandRef, Output, Request, Result, Scan, Shape, Term

_Item = TypeVar("_Item")
_BOOL = np.dtype(bool)
_LOST_IMAGINARY = "Casting complex values to real discards the imaginary part"
_IRREPRODUCIBLE = {row.irreproducible: None for row in (STATISTICS | UNLISTED).values()}


class Subject(NamedTuple):
    """What is reduced: an input, or a field of its records."""

    input: int
    field: str | None = None
    weights: int | None = None  # an input that weighs this subject alone


class CallForm(NamedTuple):
    """Everything about a call but its values. Each of `names` is computed for each subject."""

    label: str  # what tasks and `explain` call it
    names: tuple[str, ...]
    subjects: tuple[Subject, ...]
    inputs: tuple[tuple[np.dtype, bool], ...]  # each one's dtype, and whether it is masked
    roles: tuple[str, ...]  # of the last inputs: "where", "weights", "mean", "partner" or "by"
    shape: KnownShape
    grid: Shape | None  # the number of chunks on each axis, where some sizes are unknown
    axis: PlainAxis
    options: Options
    may_wait: bool  # whether it may synchronise with a GPU just to give a warning
    groups: tuple[GroupAxis, ...] = ()  # the labels are the input "by", or else the first input
    is_quiet: bool = False  # whether a slice with too few values gives no warning
    scan: Scan | None = None  # along `axis`


class Composed(NamedTuple):
    request: Request
    # The category and message of each warning or error that is certain without seeing the data.
    certain_alerts: tuple[tuple[type[Exception], str], ...]


@lru_cache(maxsize=1024)
def compose(form: CallForm) -> Composed:
    composer = _Composer(form)
    for subject in form.subjects:
        for name in form.names:
            composer.add(UNLISTED.get(name) or look_up(name), subject)
    return composer.finish()


def _number(items: dict[_Item, int], item: _Item) -> int:
    """The item's number in `items`. A new item is added with the next free number."""
    return items.setdefault(item, len(items))


class _Composer:
    def __init__(self, form: CallForm) -> None:
        self._form = form
        self._axes = reduced_axes(form.axis, len(form.shape))
        windows = {group.axis: group.length for group in form.groups if isinstance(group, Windows)}
        self._slice_shape = tuple([windows.get(axis, n) for axis, n in enumerate(form.shape)])
        lengths = [self._slice_shape[axis] for axis in self._axes]
        known = [length for length in lengths if length is not None]
        self._longest = prod(known) if known == lengths or 0 in known else None
        self._length = None if form.groups or form.scan else self._longest
        self._masked = tuple(number for number, (_, masked) in enumerate(form.inputs) if masked)
        self._roles = dict(zip(form.roles[::-1], range(len(form.inputs))[::-1], strict=False))
        self._operands: dict[tuple[OperandRef, np.dtype], int] = {}
        self._nodes = Nodes()
        self._terms: dict[Term, int] = {}
        self._outputs: list[Output] = []
        self._results: list[Result] = []
        self._checks: dict[Check, None] = {}
        self._certain_alerts: dict[tuple[type[Exception], str], None] = {}

    def add(self, statistic: Statistic, subject: Subject) -> None:
        record = self._form.inputs[subject.input][0]
        trailing = () if subject.field is None else record[subject.field].shape
        made = [self._make(statistic, subject, component) for component in range(prod(trailing))]
        for pairs in zip(*made, strict=True):
            masks = tuple(self._output(mask) for _, mask in pairs if mask)
            self._results.append(Result(tuple(self._output(v) for v, _ in pairs), masks, trailing))

    def finish(self) -> Composed:
        form, alarms = self._form, []
        for term, limits, category, message, _ in self._checks:
            counts_all = isinstance(term.accumulator, Count) and term.valid is None
            if form.options.empty is not None and limits.low <= 0 <= limits.high:
                continue
            if form.is_quiet and category is RuntimeWarning:
                continue
            if counts_all and self._longest is not None and self._longest < limits.low:
                continue
            if counts_all and self._length is not None:
                if limits.low <= self._length <= limits.high:
                    self._certain_alerts[category, message] = None
            elif form.may_wait or not issubclass(category, Warning):
                output = self._output(Value(limits, (term,), _BOOL))
                is_found = isinstance(term.accumulator, Count) or term.accumulator.needs_index
                alarms.append(Alarm(output, category, message, is_found and limits.high <= 0))
        indexed = any(term.accumulator.needs_index for term in self._terms)
        strides, spacing = (
            index_layout(self._slice_shape, form.grid, self._axes) if indexed else (None, 0)
        )
        if spacing and any("arg" in name for name, _ in form.options.empty or ()):
            raise ValueError(
                "empty can give argmin or argmax a value only if the chunks' sizes are known. "
                "Call compute_chunk_sizes()."
            )
        label = self._label()
        terms = [term._replace(label=label) for term in self._terms]
        nodes = Nodes()
        moved = nodes.include(self._nodes.items, (n for term in terms for n in term.nodes))
        request = Request(
            form.label,
            len(form.shape),
            () if form.scan else self._axes,
            tuple(dtype for _, dtype in self._operands),
            tuple(nodes.items),
            tuple(term.renumbered(moved) for term in terms),
            tuple(self._outputs),
            strides,
            spacing,
            tuple(part for part, _ in self._operands),
            self._masked,
            tuple(self._results),
            tuple(alarms),
            form.options.reproducible,
            form.groups,
            form.scan,
        )
        return Composed(request, tuple(self._certain_alerts))

    def _label(self) -> int | None:
        """The node that gives each element's label, if the call groups by labels."""
        labels = next((group for group in self._form.groups if isinstance(group, Labels)), None)
        if labels is None:
            return None
        number = self._roles.get("by", 0)
        node = self._operand(number, self._form.inputs[number][0], Subject(number)).number
        return self._nodes.cast(node, labels.bins.dtype) if labels.bins else node

    def _make(
        self, statistic: Statistic, subject: Subject, component: int
    ) -> list[tuple[Value, Value | None]]:
        """The statistic's values, each with the value that masks it."""
        data = self._data(statistic, subject, component)
        recipe = statistic.recipe(data)
        if data.options.reproducible and statistic.irreproducible and not recipe.reproducible:
            *cases, last = filter(None, _IRREPRODUCIBLE)
            raise ValueError(
                f"reproducible=True doesn't support {statistic.name} of {data.dtype}. "
                f"It supports every statistic but {', '.join(cases)}, and {last}."
            )
        if recipe.loses_imaginary:
            self._certain_alerts[np.exceptions.ComplexWarning, _LOST_IMAGINARY] = None
        mask = _mask(data, recipe) if data.unmasked and recipe.maskable else None
        self._checks |= {check: None for check in recipe.checks if not (mask and check.undefined)}
        first, *others = recipe.values
        out = data.options.out
        if out is not None and data.options.dtype is None and first.dtype.kind == out.kind:
            first = first._replace(dtype=out)  # CuPy's own cast would flush subnormals
        for_empty = dict(data.options.empty or ()).get(statistic.name)
        if for_empty or (data.options.empty is not None and recipe.empty is not None):
            first = _or_if_empty(first, data, for_empty.value if for_empty else recipe.empty)
        if self._form.options.least is not None:
            first = _or_nan_if_few(first, data, self._form.options.least, recipe)
        return [(value, None if for_empty else mask) for value in (first, *others)]

    def _data(self, statistic: Statistic, subject: Subject, component: int) -> Data:
        source = self._operand(
            subject.input, self._form.inputs[subject.input][0], subject, component
        )
        unmasked = self._unmasked(subject, component)
        further, weighted = {}, {} if subject.weights is None else {"weights": subject.weights}
        for role, number in (self._roles | weighted).items():
            if role in ("where", "partner") or role in statistic.keywords:
                further[role] = self._operand(number, self._form.inputs[number][0], Subject(number))
                unmasked += self._unmasked(Subject(number))
        selected: Filters = (further["where"].number,) if "where" in further else ()
        if "by" in self._roles:
            selected += self._unmasked(Subject(self._roles["by"]))
        given = self._form.options._asdict()
        taken = {"out", "reproducible", "empty", "is_reversed", *statistic.keywords} & given.keys()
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
        array = len(self._form.inputs) + self._masked.index(subject.input)
        dtype = mask_dtype(self._form.inputs[subject.input][0])
        return (self._nodes.is_false(self._operand(array, dtype, subject, component).number),)

    def _operand(
        self, array: int, dtype: np.dtype, subject: Subject, component: int = 0
    ) -> TypedNode:
        if subject.field is None:
            part, declared = OperandRef(array), supported(dtype)
        else:
            part = OperandRef(array, dtype[[subject.field]], subject.field, component)
            declared = supported(dtype[subject.field].base, f"the field {subject.field!r} of dtype")
        return TypedNode(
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


def _or_nan_if_few(value: Value, data: Data, least: int, recipe: Recipe) -> Value:
    """Makes `value` NaN where fewer than `least` values count, or none if it needs one."""
    dtype, narrow = value.dtype, None
    if dtype.kind in "biu":
        if data.options.dtype is not None:
            raise ValueError(f"Too few values give NaN, which the dtype {dtype} can't hold")
        dtype, narrow = np.dtype(np.float64), dtype
    if any(check.range.low <= 0 <= check.range.high for check in recipe.checks):
        least = max(least, 1)
    formula = Filled.below(least, np.array(np.nan, widest(dtype)), value.formula, narrow)
    return Value(formula, (data.count(), *value.terms), dtype)


def _or_if_empty(value: Value, data: Data, number: Any) -> Value:
    """Makes `value` give `number` for an empty slice. Its dtype widens if it can't hold that."""
    if isinstance(value.formula, Quantile):
        if isinstance(number, complex):
            raise TypeError(f"A quantile is real, and empty gives it the value {number}")
        return value._replace(formula=replace(value.formula, empty=repr(float(number))))
    dtype = value.dtype
    with np.errstate(all="ignore"):
        fits = np.array(number.real).astype(dtype).item() == number
    if not fits:
        is_integer = dtype.kind in "biu" and isinstance(number, int)
        dtype = np.result_type(dtype, np.min_scalar_type(number) if is_integer else number)
    wide = widest(dtype) if dtype.kind in "fc" else np.dtype("u8" if dtype.kind == "u" else "i8")
    formula = Filled.below(1, convert(np.array(number), wide), value.formula, value.dtype)
    return Value(formula, (data.count(data.selected + data.unmasked), *value.terms), dtype)
