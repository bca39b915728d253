"""How one of Dask's or xarray's functions is taken over, and how a call of it is handed back."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from math import isnan
from typing import Any, NamedTuple

import dask
import dask.array as da
from dask.utils import typename

from mgreduce._accelerate.report import note_left, note_taken
from mgreduce._api.compute import arrays_in
from mgreduce._compat.dask_array_calls import translated
from mgreduce._compat.graphs import ByIdentity, Chunked, has_layers, meta_of, top_layer
from mgreduce._compat.rebinding import is_rebound, originals
from mgreduce._core.dtypes import supported

# For the layer of each result that was taken over, a function that builds Dask's own array.
dask_alternatives: ByIdentity[Callable[[], da.Array]] = ByIdentity()
# The layers of the results that were left to Dask, and that the report has already.
declined_layers: ByIdentity[bool] = ByIdentity()

_LACKING = "mgreduce has no such reduction"


class Declined(Exception):
    """The call is left to Dask or xarray. Its text says why, in words that follow "since"."""


class Takeover(NamedTuple):
    """A function of Dask's or a method of xarray's, and what `accelerate` runs in its place.

    `replacement` gets those of the original's arguments that its own signature names, with their
    defaults. A call that sets any other is declined. It returns `NotImplemented` to run the
    original unreported, as when nothing is lazy. It raises `Declined` wherever mgreduce's result
    might differ, and for bad arguments, so that the errors stay the original's. While it runs, no
    function is taken over.
    """

    owner: Any  # a module or a class
    name: str
    operation: str  # as the report names it
    replacement: Callable[..., Any]

    @classmethod
    def never(cls, owner: Any, name: str, operation: str, reason: str = _LACKING) -> "Takeover":
        """A reduction that is always left to Dask. It is only reported."""

        def decline() -> Any:
            raise Declined(reason)

        return cls(owner, name, operation, decline)

    def stand_in(self) -> Callable[..., Any]:
        original = getattr(self.owner, self.name)
        signature = inspect.signature(original)
        known = inspect.signature(self.replacement).parameters

        def attempt(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if not any(map(_is_lazy, (*arguments, *keywords.values()))):
                return NotImplemented
            try:
                bound = signature.bind(*arguments, **keywords)
            except TypeError:
                return NotImplemented
            # A replacement that names no argument gives its own reason for every call.
            for name, value in bound.arguments.items() if known else ():
                if name not in known and value is not signature.parameters[name].default:
                    raise Declined(f"it was given {name}")
            bound.apply_defaults()
            return self.replacement(**{k: v for k, v in bound.arguments.items() if k in known})

        def take_over(_: Any, /, *arguments: Any, **keywords: Any) -> Any:
            reason = None
            with originals():
                try:
                    result = attempt(arguments, keywords)
                except Declined as declined:
                    reason = str(declined)
                if reason is not None:  # Out here, the original's errors aren't chained to ours.
                    result = original(*arguments, **keywords)
                    note_left(self.operation, reason)
                    for layer in _layers_of(result).values():
                        declined_layers[layer] = True
                    return result
            if result is NotImplemented:
                return original(*arguments, **keywords)
            note_taken(self.operation)
            _note_alternatives(result, original, arguments, keywords)
            return result

        return hooked(original, take_over)


def hooked(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `original`, so that a call under `accelerate` goes to `hook(original, ...)`."""

    @wraps(original)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        if not is_rebound():
            return original(*arguments, **keywords)
        return hook(original, *arguments, **keywords)

    return stand_in


# The attributes in which xarray's GroupBy, Weighted, Coarsen and Rolling keep their data.
_HOLDING = ("obj", "_obj", "_original_obj", "weights")


def _is_lazy(argument: Any) -> bool:
    if type(argument) in (list, tuple):
        return any(map(_is_lazy, argument))
    # Asking about an xarray object itself imports dask-array, which changes Dask's settings.
    return any(map(dask.is_dask_collection, arrays_in([argument, *_held_by(argument).values()])))


def _held_by(argument: Any) -> dict[str, Any]:
    names = [name for name in _HOLDING if hasattr(type(argument), name)]
    return {name: getattr(argument, name, None) for name in names}


def _snapshot(argument: Any) -> Any:
    """A copy that shares its data, since Dask's and xarray's objects can be changed in place."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_snapshot, argument))
    if not _is_lazy(argument):
        return argument
    copied = copy.copy(argument)
    for name, held in _held_by(argument).items():
        setattr(copied, name, copy.copy(held))
    return copied


def _note_alternatives(
    result: Any, original: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> None:
    arguments = _snapshot(arguments)
    keywords = {name: _snapshot(value) for name, value in keywords.items() if name != "out"}

    def as_dask_builds(number: int) -> da.Array:
        with originals():
            return _arrays_of(original(*arguments, **keywords))[number]

    given = set(map(id, _layers_of(arguments).values()))
    for number, layer in _layers_of(result).items():
        if id(layer) not in given:
            dask_alternatives[layer] = partial(as_dask_builds, number)


def _layers_of(result: Any) -> dict[int, Any]:
    """The top layer of each Dask array, by its place in `_arrays_of`."""
    arrays = {n: item for n, item in enumerate(_arrays_of(result)) if isinstance(item, da.Array)}
    return {n: layer for n, array in arrays.items() if (layer := top_layer(array)) is not None}


def _arrays_of(result: Any) -> list[Any]:
    return translated(arrays_in(result if isinstance(result, tuple | list) else [result]))


def require_plain(*arrays: Any) -> None:
    """Declines all but Dask arrays of numbers, in NumPy or CuPy chunks whose sizes are known."""
    for array in arrays:
        if type(array) is not da.Array or not has_layers(array):
            raise Declined(f"it was given a {typename(type(array), short=True)}")
        chunked = Chunked.of(array)
        if not (chunked.on_gpu or chunked.kind == "numpy.ndarray"):
            raise Declined(f"the chunks are of type {type(meta_of(array)).__name__}")
        try:
            supported(array.dtype)
        except TypeError:
            raise Declined(f"the values are of type {array.dtype}") from None
        if isnan(array.size):
            raise Declined("the sizes of the chunks are unknown")
        if not array.size:
            raise Declined("the array is empty")
        if any(len(sizes) > 1 == sum(sizes) for sizes in array.chunks):
            raise Declined("an axis of length 1 has empty chunks, which Dask can't broadcast")
