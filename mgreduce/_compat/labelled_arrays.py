"""Pairs xarray's and pandas' arrays by their names and labels, without importing either."""

import sys
from collections.abc import Hashable
from itertools import combinations
from typing import Any

_BY_POSITION = "To pair them by position, pass their .data or .to_numpy()."


def has_names(value: Any) -> bool:
    """Whether it is a DataArray or a Variable of xarray."""
    return is_labelled_type(type(value)) and hasattr(type(value), "data")


def is_labelled_type(kind: type) -> bool:
    return hasattr(kind, "reindex_like") or hasattr(kind, "set_dims")


def chunked_variables(thing: Any) -> list[Any] | None:
    """The variables of an xarray object that hold Dask arrays. None for anything else."""
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(thing, xarray.Variable | xarray.DataArray | xarray.Dataset):
        return None
    if isinstance(thing, xarray.DataArray):
        variables = [thing.variable, *thing.coords.variables.values()]
    else:
        variables = list(thing.variables.values()) if isinstance(thing, xarray.Dataset) else [thing]
    return [variable for variable in variables if variable.chunks is not None]


def lined_up_with(model: Any, operand: Any, role: str) -> Any:
    """Gives `operand` the axes of `model`, if both name their dimensions.

    Dimensions that it lacks get length 1. Labels that differ are refused, since a statistic
    returns a bare array, which couldn't say what labels it kept.
    """
    require_same_labels(model, operand, role)
    if not (has_names(model) and has_names(operand)):
        return operand
    if extra := [name for name in operand.dims if name not in model.dims]:
        raise ValueError(
            f"{role} has the dimensions {extra}, which are not among {model.dims}. Rename them, "
            f"or broadcast the arrays with xarray.broadcast. {_BY_POSITION}"
        )
    return getattr(operand, "variable", operand).set_dims(model.dims)


def all_lined_up(data: Any, operands: dict[str, Any]) -> dict[str, Any]:
    """The operands, by role, each lined up with `data`.

    Data without names pairs with them by position, so they must then agree with each other.
    """
    labelled = [(role, value) for role, value in operands.items() if is_labelled_type(type(value))]
    if not labelled:
        return operands
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    for (_, model), (role, operand) in combinations([("a", first), *labelled], 2):
        require_same_labels(model, operand, role)
        if has_names(model) and has_names(operand) and not has_names(data):
            shared = [name for name in model.dims if name in operand.dims]
            if shared != [name for name in operand.dims if name in shared]:
                raise ValueError(
                    f"{role} has the dimensions {operand.dims}, and another array of the call has "
                    f"{model.dims}. Transpose one, or pass the data as a DataArray. {_BY_POSITION}"
                )
    return {role: lined_up_with(data, operand, role) for role, operand in operands.items()}


def require_same_labels(model: Any, operand: Any, role: str) -> None:
    if not (is_labelled_type(type(model)) and is_labelled_type(type(operand))):
        return
    indexes = _indexes(model)
    for name, labels in _indexes(operand).items():
        if type(model) is type(operand):
            differs = not labels.equals(indexes.get(name, labels))
        else:  # No name says which axis of a DataFrame a Series goes with, but its labels may.
            alike = [index for index in indexes.values() if len(index) == len(labels)]
            differs = not any(map(labels.equals, alike)) and any(
                labels.isin(index).all() for index in alike if index.nlevels == labels.nlevels
            )
        if differs:
            raise ValueError(
                f"The labels of {role} along {name!r} differ from those of the array that it "
                f"goes with. Align the two first. {_BY_POSITION}"
            )


def _indexes(array: Any) -> dict[Hashable, Any]:
    """pandas' indexes, by the name of xarray's coordinate or of pandas' axis."""
    if hasattr(type(array), "axes"):
        return dict(zip(("index", "columns"), array.axes, strict=False))
    return dict(getattr(array, "indexes", {}))
