"""The statistics of each window: what `coarsen` returns."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._api.array_keywords import as_where
from mgreduce._api.by_group import of_windows
from mgreduce._api.by_name import options_of
from mgreduce._api.scalar_keywords import as_count
from mgreduce._api.submit import further_operands
from mgreduce.xarray._operands import coordinates_without, dimensions
from mgreduce.xarray._other_values import alone, xarray_statistic
from mgreduce.xarray._parts import Parts, keeping_attrs
from mgreduce.xarray._reducing import Call, Statistics, values_of
from mgreduce.xarray._results import is_extreme, labelled, nan_unless, then, with_room_for_nan

_BACKWARDS = slice(None, None, -1)
_BLIND_TO_PADDING = ("count", "count_nonzero", "any", "all", "argmin", "argmax")


class _Window(NamedTuple):
    length: int
    boundary: Any
    side: Any
    rest: int  # the elements that fill no whole window

    @property
    def is_padded(self) -> bool:
        return self.boundary == "pad" and self.rest > 0

    @property
    def is_reversed(self) -> bool:
        """The core's short window is always the last."""
        return self.is_padded and self.side == "right"

    @property
    def view(self) -> slice:
        if self.is_reversed:
            return _BACKWARDS
        return slice(self.rest if self.side == "right" and self.rest else None, None)


class Coarsened(Statistics):
    """mgreduce's statistics of each window. They take no `dim`."""

    def __init__(
        self, data: Any, windows: Mapping[Hashable, int], boundary: Any, side: Any, coord_func: Any
    ) -> None:
        super().__init__(data)
        self._coord_func = coord_func
        self._windows = {
            name: _window(name, data.sizes[name], windows[name], boundary, side)
            for name in dimensions(list(windows), dict(data.sizes))
        }

    def __repr__(self) -> str:
        lengths = ", ".join(f"{name}: {own.length}" for name, own in self._windows.items())
        return f"<mgreduce windows ({lengths}) of a {type(self._data).__name__}>"

    def _chosen(self, dim: Any) -> Any:
        if dim is not None:
            raise TypeError(f"The statistics of windows take no dim, and were given {dim!r}")
        return list(self._windows)

    def _reduce(self, data: Any, call: Call) -> dict[str, Any]:
        for name, window in self._windows.items():
            if data.sizes[name] != self._data.sizes[name]:
                raise ValueError(f"weights lacks some labels of {name}, which would shift windows")
            if window.is_reversed and any("arg" in own for own in call.names):
                raise ValueError("argmin and argmax don't support boundary='pad' with side='right'")
        call = keeping_attrs(call)
        return _Windows(data, self._windows, self._coord_func, call).reduce(data, call)


def _window(name: Hashable, size: int, length: Any, boundary: Any, side: Any) -> _Window:
    length = as_count(f"The window's length along {name}", length, least=1)
    boundary = _choice("boundary", boundary, name, ("exact", "trim", "pad"))
    if size % length and boundary == "exact":
        raise ValueError(
            f"Windows of {length} don't divide {name}, of length {size}. "
            "Pass boundary='trim' or 'pad'."
        )
    return _Window(length, boundary, _choice("side", side, name, ("left", "right")), size % length)


def _choice(keyword: str, given: Any, name: Hashable, allowed: tuple[str, ...]) -> str:
    chosen = given.get(name, allowed[0]) if isinstance(given, Mapping) else given
    if chosen not in allowed:
        raise ValueError(f"{keyword} must be one of {allowed}, not {chosen!r}")
    return chosen


class _Windows(Parts):
    def __init__(
        self, data: Any, windows: dict[Hashable, _Window], coord_func: Any, call: Call
    ) -> None:
        self._windows = windows
        coordinates = data.coords.to_dataset()
        if not set(coordinates.dims).isdisjoint(windows):
            coordinates = self._coarsened(coordinates, coord_func, call.keep_attrs)
        if isinstance(data, xr.DataArray):  # which leaves these their attributes
            coordinates = coordinates.assign_coords(coordinates_without(data, windows).coords)
        super().__init__(coordinates)

    def _coarsened(self, coordinates: xr.Dataset, coord_func: Any, keep_attrs: Any) -> xr.Dataset:
        # xarray adds its defaults to a mapping that it is given.
        function = dict(coord_func) if isinstance(coord_func, Mapping) else coord_func
        try:
            return self._of_xarray(coordinates, function).mean(keep_attrs=keep_attrs)
        except TypeError as error:
            suspects = [
                name
                for name, own in coordinates.coords.items()
                if own.dtype.kind in "OSTU" and not set(own.dims).isdisjoint(self._windows)
            ]
            if not suspects:
                raise
            raise TypeError(
                f"The coordinates {suspects} aren't numbers, and can't be coarsened this way. "
                f"Drop them, or pass coord_func={dict.fromkeys(suspects, 'min')}."
            ) from error

    def _of_xarray(self, dataset: xr.Dataset, coord_func: Any = "mean") -> Any:
        windows = {name: own for name, own in self._windows.items() if name in dataset.dims}
        fields: list[Any] = [
            {name: getattr(own, field) for name, own in windows.items()}
            for field in ("length", "boundary", "side")
        ]
        return dataset.coarsen(fields[0], fields[1], fields[2], coord_func)

    def reduce_array(self, array: Any, call: Call) -> dict[str, Any]:
        attrs = array.attrs if call.keep_attrs else None
        coordinates = coordinates_without(array, self._windows)
        if call.keep_attrs is False:
            coordinates = coordinates.drop_attrs()
        windows = {
            axis: self._windows[name]
            for axis, name in enumerate(array.dims)
            if name in self._windows
        }
        if not windows:
            same = labelled(array.data, array.dims, coordinates, array.name, attrs)
            return dict.fromkeys(call.names, same)
        found = {}
        for name, values in values_of(array, call, partial(_stats, windows)).items():
            found[name] = labelled(values, array.dims, coordinates, array.name, attrs)
            if call.skipna is False and name not in _BLIND_TO_PADDING:
                found[name] = nan_unless(found[name], self._are_whole(found[name]))
        return found

    def _are_whole(self, result: Any) -> xr.Variable:
        """xarray pads with NaN."""
        flags = xr.Variable((), True)
        for name, size in result.sizes.items():
            if (window := self._windows.get(name)) and window.is_padded:
                short = 0 if window.is_reversed else size - 1
                flags = flags & xr.Variable(name, np.arange(size) != short)
        return flags

    def without_dimensions(self, array: Any, call: Call) -> dict[str, Any]:
        return dict.fromkeys(call.names, array.variable)

    def by_xarray(self, variable: xr.Variable, name: str, call: Call) -> xr.Variable:
        return xarray_statistic(self._of_xarray(alone(variable)), name, call).variable


def _stats(
    windows: dict[int, _Window],
    data: Any,
    names: Sequence[str],
    axes: tuple[int, ...],
    *,
    where: Any = True,
    weights: Any = None,
    split_every: Any = None,
    device: Any = "auto",
    **options: Any,
) -> dict[str, Any]:
    further = further_operands(where if where is True else as_where(where, data.shape), weights)
    further = {role: _viewed(own, windows, data.shape) for role, own in further.items()}
    data = _viewed(data, windows, data.shape)
    # As in xarray, integers become floats where NaN pads them, or is an empty window's extreme.
    may_be_nan = where is not True and any(map(is_extreme, names))
    if data.dtype.kind in "iu" and (may_be_nan or any(own.is_padded for own in windows.values())):
        data = mgreduce.lazy(data).astype(with_room_for_nan(data.dtype))
    lengths = {axis: own.length for axis, own in windows.items()}
    boundaries = {axis: own.boundary for axis, own in windows.items()}
    names = list(dict.fromkeys(names))
    keywords = options_of(**options), further, split_every, device
    results = of_windows(data, lengths, names, boundaries, *keywords)
    if turned := [axis for axis, own in windows.items() if own.is_reversed]:
        index = tuple(_BACKWARDS if axis in turned else slice(None) for axis in range(data.ndim))
        results = [then(own, itemgetter(index)) for own in results]
    return dict(zip(names, results, strict=True))


def _viewed(array: Any, windows: dict[int, _Window], shape: tuple[int, ...]) -> Any:
    """With windows that start at the first element. Axes that broadcast stay as they are."""
    index = [
        windows[axis].view if axis in windows and length == shape[axis] else slice(None)
        for axis, length in enumerate(array.shape)
    ]
    return array if all(own == slice(None) for own in index) else array[tuple(index)]
