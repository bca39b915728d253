"""Remembers which arrays were flattened, so that a reduction of all values can skip the reshape."""

import copy
from collections.abc import Callable
from typing import Any

import dask.array as da

from mgreduce._compat.graphs import ByIdentity, top_layer

_sources: ByIdentity[da.Array] = ByIdentity()


def noting_reshape(original: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> Any:
    """Calls Dask's `reshape`, which moves data, and notes the source of a `ravel` or `flatten`."""
    result = original(x, *arguments, **keywords)
    if result.ndim == 1 < x.ndim and (layer := top_layer(result)) is not None:
        _sources[layer] = copy.copy(x)  # Its owner may change it in place.
    return result


def unflattened(*arrays: Any) -> tuple[Any, ...]:
    """Returns the arrays that these were flattened from, if those have one shape, or else these."""
    sources = {id(array): _sources.get(top_layer(array)) for array in arrays if array is not None}
    shapes = {getattr(source, "shape", None) for source in sources.values()}
    if None in shapes or len(shapes) > 1:
        return arrays
    return tuple(sources.get(id(array)) for array in arrays)
