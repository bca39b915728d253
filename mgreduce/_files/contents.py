"""What a reader finds in a file, and the choice of one variable."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mgreduce._files.affine import Affine
from mgreduce._files.errors import UnknownVariableError, UnreadableFileError, printable
from mgreduce._files.keyword_spelling import spelled
from mgreduce._files.source import StoredArray
from mgreduce._files.spacing import Spacing

# The variable's name in formats that give it none.
UNNAMED = "data"
MAX_CHOICES_SHOWN = 40


@dataclass(frozen=True)
class Variable:
    """One array in a file. Its text has been through `printable`."""

    name: str
    source: StoredArray
    axes: tuple[str | None, ...]
    stored_chunks: tuple[int, ...] | None = None
    units: str | None = None
    calendar: str | None = None
    long_name: str | None = None
    standard_name: str | None = None
    cell_methods: str | None = None
    positive: str | None = None
    # A spacing for each axis, or an empty tuple.
    spacings: tuple[Spacing | None, ...] = ()
    # Where an image's header says that its cells lie.
    affine: Affine | None = None
    # Its CF attributes that name its coordinates and bounds, or that define a map projection.
    placing: Mapping[str, Any] = field(default_factory=dict)
    # Whether it only serves another variable, as coordinates, labels or a smaller copy do.
    auxiliary: bool = False
    # Whether another variable's CF attributes name it, as its coordinates, bounds or grid mapping.
    referenced: bool = False
    # The axes along which the file can grow.
    unlimited: tuple[int, ...] = ()
    # Why `source` may not give the values that the file means, as the end of a sentence about the
    # variable. It is still listed, but opening it is an error unless the caller asks for `raw`.
    doubt: str | None = None
    # Makes the source with NaN outside the valid range. A faulty range raises ValueError.
    within_valid_range: Callable[[], StoredArray] | None = None
    # A costly check, which raises on failure. It runs only if the variable is opened.
    verify: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        if len(self.axes) != len(self.source.shape):
            raise ValueError(f"{len(self.axes)} axis names for shape {self.source.shape}")
        if min(self.source.shape, default=0) < 0 or min(self.stored_chunks or [1]) < 1:
            raise ValueError(f"shape {self.source.shape} in chunks of {self.stored_chunks}")

    @property
    def is_coordinate(self) -> bool:
        return self.axes == (self.name.rpartition("/")[2],)

    @property
    def is_main(self) -> bool:
        return not (self.auxiliary or self.is_coordinate)

    def with_first_axis(self, name: str | None, source: StoredArray) -> Self:
        """The same labels for a source that has one more axis, before the others."""
        ndim = len(source.shape)
        return replace(
            self,
            source=source,
            axes=(name, *self.axes),
            stored_chunks=self.stored_chunks and (1, *self.stored_chunks),
            spacings=self.spacings and (None, *self.spacings),
            affine=self.affine and self.affine.along(range(1, ndim), ndim),
        )


@dataclass(frozen=True)
class Contents:
    # A remote address or several files have a text here, which messages show.
    path: Path | str
    format: str
    variables: Sequence[Variable]
    # Arrays that hold no numbers, each with the end of a sentence that says so.
    refused: Mapping[str, str] = field(default_factory=dict)
    # Arrays that fail to open, and why. If there are any, the main array may be among them, so no
    # other becomes the default.
    unreadable: Mapping[str, str] = field(default_factory=dict)
    # The variable that the file itself marks as its main one.
    marked: str | None = None
    # Every local file that was joined, whether or not a given variable is read from it.
    joined: frozenset[Path] = frozenset()

    def __post_init__(self) -> None:
        if not self.variables:
            for name in (*self.unreadable, *self.refused):
                raise self.refusal(name)
            raise UnreadableFileError(f"{self.path} is {self.format}, but holds no array")

    @cached_property
    def named(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self.variables}

    @cached_property
    def referenced(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.referenced]

    @property
    def default(self) -> Variable | None:
        if self.marked:
            return self.named.get(self.marked)
        main = [v for v in self.variables if v.is_main]
        candidates = [v for v in main if v.source.shape] or main or self.variables
        return candidates[0] if len(candidates) == 1 and not self.unreadable else None

    def select(self, var: str | None) -> Variable:
        if var is None and self.marked:
            var = self.marked
        if var is None:
            if self.default is None:
                failures = [f". '{name}' {why}" for name, why in self.unreadable.items()]
                raise ValueError(
                    f"{printable(self.path)} holds several variables: "
                    f"set {spelled('var')} to one of {self._choices()}"
                    + printable("".join(failures[:1]))
                )
            return self.default
        name = printable(var).strip("/")
        if name in self.named:
            return self.named[name]
        if name in self.refused or name in self.unreadable:
            raise self.refusal(name)
        error = UnknownVariableError(
            f"{printable(self.path)} has no variable '{printable(var)}': "
            f"set {spelled('var')} to one of {self._choices()}"
        )
        error.choices = self._choices()
        raise error

    def coordinate(self, variable: Variable, axis: int) -> Variable | None:
        """The 1-D variable named after the axis, in the variable's group or the nearest above."""
        groups, length = variable.name.split("/")[:-1], variable.source.shape[axis]
        for depth in range(len(groups), -1, -1):
            candidate = self.named.get("/".join([*groups[:depth], variable.axes[axis] or ""]))
            if candidate and candidate.is_coordinate and candidate.source.shape == (length,):
                return None if candidate.doubt else candidate
        return None

    def refusal(self, name: str) -> UnreadableFileError:
        why = self.unreadable.get(name) or self.refused[name]
        return UnreadableFileError(f"{self.path}: variable '{name}' {why}")

    def _choices(self) -> str:
        main_first = sorted(self.variables, key=lambda v: not v.is_main)
        shown = ", ".join(variable.name for variable in main_first[:MAX_CHOICES_SHOWN])
        hidden = len(main_first) - MAX_CHOICES_SHOWN
        return f"{shown} and {hidden:,} more" if hidden > 0 else shown
