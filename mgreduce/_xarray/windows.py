"""The statistics of each window: what `coarsen` returns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._api.array_keywords import as_where
from mgreduce._api.by_group import stats_of_windows
from mgreduce._api.scalar_keywords import as_count
from mgreduce._xarray.operands import coordinates_without, dimensions, keeps_nan
from mgreduce._xarray.other_values import as_dataset, xarray_statistic
from mgreduce._xarray.parts import Parts, keeping_attrs
from mgreduce._xarray.reducing import Arguments, Statistics, bare_stats
from mgreduce._xarray.results import is_extreme, labelled, nan_unless, with_room_for_nan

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
        """Whether the short window comes first. The kernels put it last, and so go backwards."""
        return self.is_padded and self.side == "right"

    @property
    def view(self) -> slice:
        if self.is_reversed:
            return _BACKWARDS
        return slice(self.rest if self.side == "right" and self.rest else None, None)


class Coarsened(Statistics):
    """Windows from `coarsen`, with the accessor's statistics, which here take no `dim`.

    `argmin` and `argmax` give the flat index within a full window, and are refused for
    ``boundary="pad", side="right"``.

    >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.coarsen(t=2).argmax().values
    array([1, 1])
    """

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
        lengths = ", ".join(f"{name}: {window.length}" for name, window in self._windows.items())
        return f"<mgreduce windows ({lengths}) of a {type(self._data).__name__}>"

    def _dim_or_default(self, dim: Any) -> Any:
        if dim is not None:
            raise TypeError(f"The statistics of windows take no dim, and were given {dim!r}")
        return list(self._windows)

    def _reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        for name, window in self._windows.items():
            if data.sizes[name] != self._data.sizes[name]:
                raise ValueError(f"weights lacks some labels of {name}, which would shift windows")
            if window.is_reversed and any("arg" in statistic for statistic in call.names):
                raise ValueError("argmin and argmax don't support boundary='pad' with side='right'")
        call = keeping_attrs(call)
        return _WindowParts(data, self._windows, self._coord_func, call).reduce(data, call)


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


class _WindowParts(Parts):
    def __init__(
        self, data: Any, windows: dict[Hashable, _Window], coord_func: Any, call: Arguments
    ) -> None:
        self._windows = windows
        coordinates = data.coords.to_dataset()
        if not set(coordinates.dims).isdisjoint(windows):
            coordinates = self._coarsened(coordinates, coord_func, call)
        if isinstance(data, xr.DataArray):  # Its other coordinates keep their attributes.
            coordinates = coordinates.assign_coords(coordinates_without(data, windows).coords)
        super().__init__(coordinates)

    def _coarsened(self, coordinates: xr.Dataset, coord_func: Any, call: Arguments) -> xr.Dataset:
        given = coord_func
        if not isinstance(given, Mapping):
            given = dict.fromkeys(coordinates.dims, coord_func)
        functions = dict(given)  # xarray adds its defaults to a mapping that it is given.
        keywords = {"keep_attrs": call.keep_attrs}
        if keeps_nan(call.skipna):  # xarray passes this on, so the padding makes a label NaN too.
            keywords["skipna"] = False
            functions |= {name: _without_skipna(f) for name, f in given.items() if callable(f)}
        try:
            return self._of_xarray(coordinates, functions).mean(**keywords)
        except TypeError as error:
            suspects = [
                name
                for name, labels in coordinates.coords.items()
                if labels.dtype.kind in "OSTU" and not set(labels.dims).isdisjoint(self._windows)
            ]
            if not suspects:
                raise
            raise TypeError(
                f"The coordinates {suspects} aren't numbers, and can't be coarsened this way. "
                f"Drop them, or pass coord_func={dict.fromkeys(suspects, 'min')}."
            ) from error

    def _of_xarray(self, dataset: Any, coord_func: Any = "mean") -> Any:
        names = [name for name in self._windows if name in dataset.dims]
        lengths, boundaries, sides = (
            {name: getattr(self._windows[name], field) for name in names}
            for field in ("length", "boundary", "side")
        )
        return dataset.coarsen(lengths, boundaries, sides, coord_func)

    def reduce_array(self, array: Any, call: Arguments) -> dict[str, Any]:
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
        results = {}
        for name, values in bare_stats(array, call, partial(_stats, windows)).items():
            results[name] = labelled(values, array.dims, coordinates, array.name, attrs)
            if keeps_nan(call.skipna) and name not in _BLIND_TO_PADDING:
                results[name] = nan_unless(results[name], self._are_whole(results[name]))
        return results

    def _are_whole(self, result: Any) -> xr.Variable:
        """Flags the windows that need no padding. xarray pads the others with NaN."""
        flags = xr.Variable((), True)
        for name, size in result.sizes.items():
            if (window := self._windows.get(name)) and window.is_padded:
                short = 0 if window.is_reversed else size - 1
                flags = flags & xr.Variable(name, np.arange(size) != short)
        return flags

    def without_dimensions(self, array: Any, call: Arguments) -> dict[str, Any]:
        return dict.fromkeys(call.names, array.variable)

    def by_xarray(self, variable: xr.Variable, name: str, call: Arguments) -> xr.Variable:
        return xarray_statistic(self._of_xarray(as_dataset(variable)), name, call).variable


def _without_skipna(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of the user's, such as `np.mean`, which needn't know that keyword."""
    return lambda values, axis, skipna: function(values, axis=axis)


def _stats(
    windows: dict[int, _Window], data: Any, names: Sequence[str], axes: Any, **options: Any
) -> dict[str, Any]:
    if "where" in options:
        options["where"] = _viewed(as_where(options["where"], data.shape), windows, data.shape)
    if options.get("weights") is not None:
        options["weights"] = _viewed(options["weights"], windows, data.shape)
    data = _viewed(data, windows, data.shape)
    # As in xarray, integers become floats where NaN pads them, or is an empty window's extreme.
    may_be_nan = "where" in options and any(map(is_extreme, names))
    may_be_nan |= any(window.is_padded for window in windows.values())
    if data.dtype.kind in "iu" and may_be_nan:
        data = mgreduce.lazy(data).astype(with_room_for_nan(data.dtype))
    lengths = {axis: window.length for axis, window in windows.items()}
    boundaries = {axis: window.boundary for axis, window in windows.items()}
    stats = stats_of_windows(data, lengths, names, boundaries, **options)
    flipped = tuple(axis for axis, window in windows.items() if window.is_reversed)
    return {name: np.flip(values, flipped) if flipped else values for name, values in stats.items()}


def _viewed(array: Any, windows: dict[int, _Window], shape: tuple[int, ...]) -> Any:
    """A view whose windows start at its first element. Axes that broadcast stay as they are."""
    index = [
        windows[axis].view if axis in windows and length == shape[axis] else slice(None)
        for axis, length in enumerate(array.shape)
    ]
    return array if all(part == slice(None) for part in index) else array[tuple(index)]
