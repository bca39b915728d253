"""Pairs xarray's and pandas' arrays by their names and labels, without importing either."""

from collections.abc import Hashable
from typing import Any

_BY_POSITION = "To pair them by position, pass their .data or .to_numpy()."


def has_names(value: Any) -> bool:
    """Whether it is a DataArray or a Variable of xarray."""
    return is_labelled_type(type(value)) and hasattr(type(value), "data")


def is_labelled_type(kind: type) -> bool:
    return hasattr(kind, "reindex_like") or hasattr(kind, "set_dims")


def lined_up_with(model: Any, operand: Any, role: str) -> Any:
    """`operand` with the axes of `model`, if both name their dimensions. Otherwise it is as given.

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


def require_same_labels(model: Any, operand: Any, role: str) -> None:
    if type(model) is not type(operand) or not is_labelled_type(type(model)):
        return
    ours, theirs = _indexes(model), _indexes(operand)
    if differing := [name for name in ours if not ours[name].equals(theirs.get(name, ours[name]))]:
        raise ValueError(
            f"The labels of {role} along {differing[0]!r} differ from those of the array that it "
            f"goes with. Align the two first. {_BY_POSITION}"
        )


def _indexes(array: Any) -> dict[Hashable, Any]:
    """pandas' indexes, by the name of xarray's coordinate or of pandas' axis."""
    if hasattr(type(array), "axes"):
        return dict(zip(("index", "columns"), array.axes, strict=False))
    return dict(getattr(array, "indexes", {}))
