"""What groups and windows, the *parts* of an object, share: checks, and assembling a Dataset."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any

import xarray as xr

from mgreduce._api.table import is_share
from mgreduce._xarray.operands import is_numeric
from mgreduce._xarray.other_values import statistics_of_other_values
from mgreduce._xarray.reducing import STATISTIC_KEYWORDS, Arguments, dataset_of, reduce_array

_KEYWORDS = ("where", *STATISTIC_KEYWORDS, "device", "reproducible", "split_every")


class Parts(ABC):
    """Divides a DataArray or a Dataset into groups or windows, and reduces each of them."""

    def __init__(self, coordinates: xr.Dataset) -> None:
        self.coordinates = coordinates  # of the result

    @abstractmethod
    def reduce_array(self, array: Any, call: Arguments) -> dict[str, Any]:
        """Returns a DataArray for each statistic, with only the coordinates that don't change."""

    @abstractmethod
    def by_xarray(self, variable: xr.Variable, name: str, call: Arguments) -> xr.Variable:
        """Has xarray compute one statistic of values that aren't numbers."""

    @abstractmethod
    def without_dimensions(self, array: Any, call: Arguments) -> dict[str, Any]:
        """Returns the statistics of a non-numeric variable that has no reduced dimension."""

    def reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        check_keywords(call)
        if isinstance(data, xr.DataArray):
            results = self._of_any_values(data, call)
            return {name: self._labelled(result, data.name) for name, result in results.items()}
        reduced = {
            key: self._of_any_values(array, call)
            for key, array in data.data_vars.items()
            if key not in self.coordinates.dims or key not in self.coordinates.coords
        }
        frame = self.coordinates.copy()
        frame.attrs = data.attrs if call.keep_attrs else {}
        return {name: dataset_of(frame, reduced, name) for name in call.names}

    def _labelled(self, result: Any, name: Hashable) -> Any:
        foreign = [dim for dim in self.coordinates.dims if dim not in result.dims]
        array = xr.DataArray(result).assign_coords(self.coordinates.drop_dims(foreign).coords)
        return array.rename(name)

    def _of_any_values(self, array: Any, call: Arguments) -> dict[str, Any]:
        reduce = partial(reduce_array, reduce=self.reduce_array)
        if is_numeric(array):
            return reduce(array, call)
        if not set(array.dims).isdisjoint(call.dims):
            return statistics_of_other_values(array, call, reduce, self.by_xarray)
        return self.without_dimensions(array, call)


def check_keywords(call: Arguments, unsuited: Collection[str] = ()) -> None:
    known = [keyword for keyword in _KEYWORDS if keyword not in unsuited]
    if all(map(is_share, call.names)):
        known.append("method")
    if unknown := [keyword for keyword in call.options if keyword not in known]:
        raise TypeError(
            f"Groups and windows take no keyword {unknown[0]!r}. "
            f"Choose from: skipna, weights, keep_attrs, {', '.join(known)}."
        )


def keeping_attrs(call: Arguments) -> Arguments:
    """Fills in `keep_attrs`. For groups and windows, every xarray keeps them by default."""
    if call.keep_attrs is not None:
        return call
    return call._replace(keep_attrs=xr.get_options()["keep_attrs"] is not False)
