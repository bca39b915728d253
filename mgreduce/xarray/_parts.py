"""What groups and windows share: the checks, and how a Dataset is put together."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import xarray as xr

from mgreduce.xarray._operands import is_numeric
from mgreduce.xarray._reducing import OWN_KEYWORDS, Call, reduce_array

EXTREMES = ("min", "max", "ptp")
TRUTHS = ("any", "all")
_KEYWORDS = ("where", *OWN_KEYWORDS, "device", "reproducible", "split_every")
_ALONE = "__alone__"
_REFUSALS = (KeyError, NotImplementedError, TypeError, ValueError)
_OF_ANY_DTYPE = ("count", "min", "max", "mean")


class Parts(ABC):
    """One way to divide an object, and its statistics."""

    reduces_every_variable = True  # even one that has none of the dimensions

    def __init__(self, coordinates: xr.Dataset) -> None:
        self.coordinates = coordinates  # of the result

    @abstractmethod
    def reduce_array(self, array: Any, call: Call) -> dict[str, Any]:
        """By statistic, DataArrays with only the coordinates that stay as they were."""

    @abstractmethod
    def repeated(self, array: Any) -> Any:
        """For each part, an array that has none of the reduced dimensions."""

    @abstractmethod
    def by_xarray(self, variable: xr.Variable, name: str, call: Call) -> xr.Variable:
        """One statistic of values that aren't numbers."""

    def reduce(self, data: Any, call: Call) -> dict[str, Any]:
        if unknown := [keyword for keyword in call.options if keyword not in _KEYWORDS]:
            raise TypeError(
                f"Groups and windows take no keyword {unknown[0]!r}. "
                f"Choose from: skipna, weights, keep_attrs, {', '.join(_KEYWORDS)}."
            )
        if isinstance(data, xr.DataArray):
            found = reduce_array(data, call, self.reduce_array)
            return {name: self._labelled(own) for name, own in found.items()}
        reduced = {
            key: reduce_array(array, call, self.reduce_array)
            if is_numeric(array)
            else self._of_other_values(array, call)
            for key, array in data.data_vars.items()
            if key not in self.coordinates.dims or key not in self.coordinates.coords
        }
        frame = self.coordinates.copy()
        frame.attrs = data.attrs if call.keep_attrs else {}
        return {
            name: frame.assign({key: own[name] for key, own in reduced.items() if name in own})
            for name in call.names
        }

    def _labelled(self, array: Any) -> Any:
        foreign = [name for name in self.coordinates.dims if name not in array.dims]
        return array.assign_coords(self.coordinates.drop_dims(foreign).coords)

    def _of_other_values(self, array: Any, call: Call) -> dict[str, Any]:
        """Times and strings are left to xarray, and left out where it has no such statistic."""
        found = {}
        if set(array.dims).isdisjoint(call.dims):
            found = dict.fromkeys(call.names, self.repeated(array))
            if not self.reduces_every_variable:
                return found
        if truths := [name for name in call.names if name in TRUTHS]:
            options = {k: v for k, v in call.options.items() if k not in OWN_KEYWORDS}
            own = call._replace(names=truths, weights=None, options=options)
            with suppress(*_REFUSALS):
                found |= self.reduce_array(array.astype(bool), own)
        if call.weights is None and "where" not in call.options:
            for name in set(call.names).intersection(_OF_ANY_DTYPE):
                with suppress(*_REFUSALS), xr.set_options(use_flox=False):
                    found[name] = self.by_xarray(array.variable, name, call)
        return found


def keeping_attrs(call: Call) -> Call:
    """For groups and windows, every version of xarray keeps attributes by default."""
    if call.keep_attrs is not None:
        return call
    return call._replace(keep_attrs=xr.get_options()["keep_attrs"] is not False)


def alone(variable: xr.Variable) -> xr.Dataset:
    """In a Dataset, xarray leaves out what a statistic doesn't suit."""
    return xr.Dataset({_ALONE: variable})


def xarray_statistic(parts: Any, name: str, call: Call, *dim: Any) -> xr.DataArray:
    """`parts` are those of `alone(variable)`."""
    skipna = {} if call.skipna is None or name == "count" else {"skipna": call.skipna}
    return getattr(parts, name)(*dim, keep_attrs=call.keep_attrs, **skipna)[_ALONE]
