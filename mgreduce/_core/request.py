"""What to reduce and how: the one description that the graph and both back ends share."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from mgreduce._core.dtypes import field_offset, native
from mgreduce._core.errors import UndeclaredChunkError
from mgreduce._core.expression import Node
from mgreduce._core.groups import UNKNOWN, GroupAxis, Labels
from mgreduce._core.twins import Accumulator, Element, Formula, ValueOf

Array = Any  # of NumPy or CuPy
Shape = tuple[int, ...]
Device = Literal["auto", "gpu", "cpu"]  # to a back end, "auto" reduces data where it lies


class Term(NamedTuple):
    """One accumulator, and the nodes that feed it."""

    accumulator: Accumulator
    source: int
    partner: int | None = None  # the second value of a pair
    valid: int | None = None  # elements count only where this is true
    weight: int | None = None
    # For `Labels`, with a node for each of any joint bins. All of a request's terms have the same.
    label: int | tuple[int, ...] | None = None

    @property
    def label_nodes(self) -> tuple[int, ...]:
        return (self.label,) if isinstance(self.label, int) else self.label or ()

    @property
    def nodes(self) -> list[int]:
        return [*(node for node in self[1:5] if node is not None), *self.label_nodes]

    def renumbered(self, moved: Mapping[int, int]) -> Term:
        nodes: list[Any] = [moved[node] if isinstance(node, int) else None for node in self[1:]]
        if isinstance(self.label, tuple):
            nodes[-1] = tuple([moved[node] for node in self.label])
        return Term(self.accumulator, *nodes)


class Output(NamedTuple):
    formula: Formula
    terms: tuple[int, ...]
    dtype: np.dtype

    @property
    def slice_bytes(self) -> int:
        return prod(self.formula.leading) * self.dtype.itemsize


class OperandRef(NamedTuple):
    """Where an operand lies: it is a whole array, or one number in each of its records."""

    array: int
    record: np.dtype | None = None  # the declared record type, without its other fields
    field: str = ""
    component: int = 0


class Location(NamedTuple):
    array: int
    offset: int  # bytes into each element
    dtype: np.dtype  # as stored


class Result(NamedTuple):
    """What the caller gets. Several outputs are stacked along new last or first axes."""

    outputs: tuple[int, ...]
    masks: tuple[int, ...] = ()  # for a masked array, an output for each of `outputs`
    trailing: Shape = ()
    leading: Shape = ()


class Alarm(NamedTuple):
    """An error or a warning that is given if any element of a boolean output is true."""

    output: int
    category: type[Exception]
    message: str
    of_emptiness: bool = False  # whether it is for empty slices, so that one valid value clears it


class Scan(NamedTuple):
    """Makes a request give each element a result, from the values around it along one axis."""

    axis: int
    behind: int | None = None  # how many earlier values a window holds. None takes them all
    ahead: int = 0  # how many later ones

    @property
    def window(self) -> int | None:
        return None if self.behind is None else self.behind + 1 + self.ahead


@dataclass(frozen=True)
class Request:
    label: str  # names the tasks
    ndim: int
    axes: tuple[int, ...]  # sorted
    operands: tuple[np.dtype, ...]  # as declared, in native byte order
    nodes: tuple[Node, ...]
    terms: tuple[Term, ...]
    outputs: tuple[Output, ...]
    index_strides: Shape | None = None  # on every axis, when a term needs the index
    index_spacing: int = 0  # the length that the index gives a chunk of unknown size
    parts: tuple[OperandRef, ...] = ()  # by default, each operand is an array of its own
    masked: tuple[int, ...] = ()  # masked inputs. Their masks are further arrays, after all inputs
    results: tuple[Result, ...] = ()  # by default, each output
    alarms: tuple[Alarm, ...] = ()
    reproducible: bool = False
    groups: tuple[GroupAxis, ...] = ()  # one of labels or runs, or any number of windows
    scan: Scan | None = None  # with one, `axes` is empty, as for a map

    def __post_init__(self) -> None:
        if not self.parts:
            object.__setattr__(self, "parts", tuple(map(OperandRef, range(len(self.operands)))))
        if not self.results:
            plain = tuple(Result((number,)) for number in range(len(self.outputs)))
            object.__setattr__(self, "results", plain)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the cached values behind: a hash means nothing in another process. The tasks of a
        # stage share one request on their worker, unless it has groups, which may be large.
        return (Request, self._fields) if self.groups else (_unpickled, (self._pickled,))

    @property
    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__dataclass_fields__)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self._fields)

    @cached_property
    def _hash(self) -> int:
        return hash(self._fields)

    @cached_property
    def token(self) -> str:
        """A digest of the request, which unlike its hash is the same in every process."""
        return hashlib.blake2b(repr(self).encode(), digest_size=16).hexdigest()

    @cached_property
    def kept_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.ndim) if axis not in self.axes)

    @cached_property
    def output_axes(self) -> tuple[int | GroupAxis, ...]:
        """The kept axes, with the groups' among them."""
        by_place = {group.replaces: group for group in self.groups}
        places = [a for a in range(self.ndim) if a not in self.dropped_axes]
        return (*[by_place.get(a, a) for a in places], *filter(None, [by_place.get(None)]))

    @cached_property
    def dropped_axes(self) -> tuple[int, ...]:
        """The reduced axes that no groups replace. `keepdims` puts them back."""
        replaced = [group.replaces for group in self.groups]
        return tuple([axis for axis in self.axes if axis not in replaced])

    @cached_property
    def labels(self) -> Labels | None:
        return next((group for group in self.groups if isinstance(group, Labels)), None)

    @property
    def selects(self) -> bool:
        """Whether its outputs are quantiles."""
        return self.terms[0].accumulator.selects

    @cached_property
    def maps(self) -> bool:
        """Whether its outputs are the values of its expression, element by element."""
        return isinstance(self.terms[0].accumulator, Element)

    @cached_property
    def merges(self) -> bool:
        """Whether it has partials. Maps, quantiles and scans have none."""
        return not (self.maps or self.selects or self.scan)

    @cached_property
    def stacks_outputs(self) -> bool:
        """Whether its one result is all its outputs, stacked in their order."""
        [result, *others] = self.results
        is_all = not others and result.outputs == tuple(range(len(self.outputs)))
        return is_all and bool(result.leading or result.trailing)

    @cached_property
    def for_totals(self) -> Request:
        """A scan as a reduction along its axis, whose partials carry it from chunk to chunk."""
        assert self.scan is not None
        return replace(self, axes=(self.scan.axis,), scan=None)

    @property
    def unfolds(self) -> bool:
        """Whether its groups are runs or windows."""
        return bool(self.groups) and self.labels is None

    @property
    def group_axis(self) -> int:
        """The first of the output's axes that isn't a kept one."""
        return self.output_axes.index(self.groups[0])

    @cached_property
    def for_partials(self) -> Request:
        """The request without its tables of runs and edges, which merging doesn't need."""
        bare = tuple([Labels(group.replaces, UNKNOWN) for group in self.groups])
        return replace(self, groups=bare) if bare else self

    @cached_property
    def without_numbers(self) -> Request:
        """The request with its expression's numbers blanked, for use as a cache key."""
        nodes = [n._replace(detail=None) if n.operation == "number" else n for n in self.nodes]
        return replace(self, nodes=tuple(nodes))

    @cached_property
    def state(self) -> np.dtype:
        return np.dtype([("", term.accumulator.state) for term in self.terms])

    @cached_property
    def state_words(self) -> int:
        return self.state.itemsize // 8

    @property
    def roots(self) -> list[int]:
        return [node for term in self.terms for node in term.nodes]

    def kept(self, per_axis: Any) -> tuple[Any, ...]:
        return tuple([per_axis[axis] for axis in self.kept_axes])

    def output_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([shape[a] if isinstance(a, int) else a.size for a in self.output_axes])

    def first_index(self, origin: Shape) -> int:
        if self.index_strides is None:
            return 0
        return sum(start * stride for start, stride in zip(origin, self.index_strides, strict=True))

    def locate(self, dtypes: Sequence[np.dtype]) -> tuple[Location, ...]:
        """Each operand's place in arrays that really have these dtypes."""
        locations = tuple(_locate(part, dtypes[part.array]) for part in self.parts)
        for location, declared in zip(locations, self.operands, strict=True):
            if location.dtype != declared and not np.can_cast(location.dtype, declared, "safe"):
                raise UndeclaredChunkError(_misdeclared(location.dtype, declared))
        return locations


@cache
def map_request(dtype: np.dtype, ndim: int) -> Request:
    """Copies one array. Fusing a script into it gives the map that writes out the script's root."""
    dtype = native(np.dtype(dtype))
    nodes, terms = (Node("load", (), dtype, 0),), (Term(Element(dtype), 0),)
    return Request("map", ndim, (), (dtype,), nodes, terms, (Output(ValueOf(), (0,), dtype),))


def box_at(start: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    """The index of a box in an array. It gives a view, even where the array has no axes."""
    return (*[slice(at, at + length) for at, length in zip(start, shape, strict=True)], ...)


class Piece(NamedTuple):
    """A chunk of each array. They have as many axes as the first, and broadcast to its shape.

    `origin` counts from the start of the whole array on reduced axes, and from the start of the
    output being made on kept ones.
    """

    arrays: tuple[Array, ...]
    origin: Shape

    @property
    def box(self) -> tuple[Any, ...]:
        """The index of its part of a map's output."""
        return box_at(self.origin, self.arrays[0].shape)


class Consumer(NamedTuple):
    """One of the requests that some pieces feed in one read."""

    request: Request
    shape: Shape  # of its output
    shift: Shape  # from the pieces' origins to its own


def _locate(part: OperandRef, dtype: np.dtype) -> Location:
    if part.record is None:
        return Location(part.array, 0, dtype)
    # A CuPy array loses its field names when Dask spills it or sends it to another worker.
    record = part.record if dtype == np.dtype((np.void, part.record.itemsize)) else dtype
    if part.field not in (record.fields or ()):
        raise UndeclaredChunkError(_misdeclared(dtype, part.record))
    if record[part.field].shape != part.record[part.field].shape:
        raise UndeclaredChunkError(_misdeclared(dtype, part.record))
    number, offset = record[part.field].base, field_offset(record, part.field)
    return Location(part.array, offset + part.component * number.itemsize, number)


def _misdeclared(stored: np.dtype, declared: np.dtype) -> str:
    return (
        f"A chunk has dtype {stored}, which doesn't fit the {declared} that its Dask array "
        "declares. Declare the dtype that the chunks really have, for instance with .astype()."
    )


@lru_cache(maxsize=256)
def _unpickled(fields: bytes) -> Request:
    return Request(*pickle.loads(fields))
