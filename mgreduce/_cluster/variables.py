"""`distribute` for xarray's objects, a variable at a time."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


def with_data_distributed(labelled: Any, distribute: Callable[[Any, bool], Any]) -> Any:
    """A copy in which `distribute(data, may_cut)` has replaced each array of numbers.

    The largest goes first, and the others are cut as it was along the dimensions that they share
    with it. Equal chunks then lie on the same workers, and a Dataset's chunks stay consistent.
    """
    xarray, copied = sys.modules["xarray"], labelled.copy(deep=False)
    if isinstance(copied, xarray.Dataset):
        variables = [copied.variables[name] for name in copied.data_vars if copied[name].ndim]
    else:
        variables = [getattr(copied, "variable", copied)]
    cuts: dict[Hashable, tuple[Any, Any]] = {}  # by dimension, the chunks before and after
    for variable in sorted(variables, key=lambda v: v.size, reverse=True):
        is_numeric = isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufcV"
        if not is_numeric or isinstance(variable, xarray.IndexVariable):
            continue
        given = {dim: (size,) for dim, size in variable.sizes.items()} | dict(variable.chunksizes)
        followed = {
            dim: after
            for dim, (before, after) in cuts.items()
            if dim in given and (given[dim] == before or variable.chunks is None)
        }
        variable.data = distribute(
            (variable.chunk(followed) if followed else variable).data, not followed
        )
        cuts = {dim: (given[dim], after) for dim, after in variable.chunksizes.items()} | cuts
    return copied
