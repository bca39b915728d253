"""`Running`, which keeps statistics of arrays that arrive one after another."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import add
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from mgreduce._api import running_file
from mgreduce._api.array_keywords import along_axes, as_where, broadcastable, false_where_masked
from mgreduce._api.axes import Axis, hashable_axis, reduced_axes
from mgreduce._api.by_name import checked_batches, chosen_names
from mgreduce._api.compute import compute
from mgreduce._api.routes import Eager
from mgreduce._api.running_requests import Operand, Settings, Stream, for_results, for_updates
from mgreduce._api.scalar_keywords import options_of
from mgreduce._api.submit import evaluated, execute, further_operands
from mgreduce._api.table import selects
from mgreduce._backends import dispatch, moving
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import (
    KnownShape,
    as_array,
    is_lazy,
    is_masked,
    known_shape,
    with_masks,
)
from mgreduce._compat.labelled_arrays import has_names
from mgreduce._compat.workers import this_worker
from mgreduce._core.dtypes import supported
from mgreduce._core.errors import report
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._frontends.lazy import lazy
from mgreduce._plan.presentation import Presentation

_UNKNOWN_SIZES = "Running needs the sizes of these chunks. Call compute_chunk_sizes() first."


class Running:
    """Keeps statistics of arrays that arrive one after another, and holds none of the arrays.

    By default the arrays count as stacked, so each element gets its own statistics. With `axis`
    they count as joined along the lowest reduced axis, where their lengths may differ. The results
    are those of `stats` for that whole array, and so are the indices, and the bits under
    `reproducible`. `names` and the keywords are those of `stats`, without medians and percentiles.
    `min_count` makes a sum of integers float64.

    The state moves to the GPU of a CuPy array, and stays there. ``device="cpu"`` keeps it on the
    host, and ``device="gpu"`` sends host arrays to the GPU. There is no lock, so give each thread
    or GPU its own `Running`, and merge them.

    >>> running = mgreduce.Running(["mean", "argmax"])
    >>> running.update(np.array([1.0, 8])).update(np.array([3.0, 2])).result()
    {'mean': array([2., 5.]), 'argmax': array([1, 0])}
    """

    def __init__(
        self,
        names: str | Iterable[str],
        axis: Axis = (),
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        ddof: float = 0,
        correction: float | None = None,
        min_count: int | None = None,
        fill_value: int | None = None,
        bias: bool = True,
        fisher: bool = True,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> None:
        names, axis = chosen_names(names), hashable_axis(axis)
        if refused := [*filter(selects, names)]:
            raise ValueError(
                f"Running can't give {refused[0]}, since a median or a percentile needs all the "
                "values at once. Keep the arrays and call stats, or add up their histograms."
            )
        options = options_of(
            ddof, dtype, None, correction, min_count, fill_value, False, reproducible, bias, fisher
        )
        checked_batches(names, options, False)
        dispatch.check_device(device)
        axes = (axis,) if isinstance(axis, int) else axis
        self._settings, self._device = Settings(names, axes, bool(keepdims), options), device
        self._stream: Stream | None = None
        self._partial: Array = None
        self._length = 0  # of the joined axis so far, where the next update's indices start
        self._results_on_gpu = False
        self._dims: tuple[Any, ...] | None = None  # of the DataArrays so far

    def update(self, a: Any, *, where: Any = True, weights: Any = None) -> Self:
        """Adds an array at once, even a Dask array, and returns this `Running`.

        Every update needs the first one's dtype, and its shape but for the joined axis. DataArrays
        need the same dimensions in the same order. Either all updates have `weights`, in one dtype,
        or none has, and a Python number counts as float64. An array may be masked only if the first
        was. Chunk sizes may be unknown only on the joined axis, and not for indices.

        If it raises, nothing was added. A CuPy array is added on the current stream, with no wait
        for the GPU.

        >>> running = mgreduce.Running("mean").update(np.array([1.0]), weights=0.75)
        >>> running.update(np.array([5.0]), weights=0.25).result()
        {'mean': array([2.])}
        """
        dims = self._agreed_dims(a.dims if has_names(a) else None)
        further = further_operands(where, weights, beside=a)
        values = as_array(a)
        arrays, shape = [values], known_shape(values)
        if "weights" in further:
            arrays.append(self._lined_up_weights(further["weights"], shape))
        operands = [Operand(supported(array.dtype), is_masked(array)) for array in arrays]
        given = _stream_of(self._settings.axis, shape, *operands)
        if "where" in further:
            arrays.append(false_where_masked(as_where(further["where"], shape)))
        stream = self._stream or given
        if given != stream:
            _check_continues(stream, given, "This update", may_lack_masks=True)
        request = for_updates(self._settings, stream, "where" in further)
        if not stream.axes:
            arrays = [array[None] for array in arrays]
        length = shape[stream.axes[0]] if stream.axes else 1
        if length is None and request.index_strides:
            raise ValueError(_UNKNOWN_SIZES)

        if is_lazy(arrays):
            [added] = compute(*execute(request, arrays, False, None, self._device))
            partial, on_gpu = self._followed_by(request, added), moving.is_on_gpu(added)
        else:
            partial, on_gpu = self._with_arrays(request, arrays)
        self._keep(stream, partial, length or 0, on_gpu, dims)
        return self

    def merge(self, other: "Running") -> Self:
        """Adds all that `other` has seen, as if it came later, and returns this `Running`.

        `other` needs the same names, axes and keywords, and is left as it is.

        >>> first, second = (mgreduce.Running("argmax", 0).update(x) for x in ([1, 5], [2, 9]))
        >>> first.merge(second).result()
        {'argmax': np.int64(3)}
        """
        if not isinstance(other, Running):
            raise TypeError(f"merge takes a Running, not {type(other).__name__}. Call update.")
        earlier, later = self._settings.arguments, other._settings.arguments
        for name in earlier:
            if earlier[name] != later[name]:
                raise ValueError(f"Can't merge {name}={later[name]} into {name}={earlier[name]}")
        if (stream := other._stream) is None:
            return self
        _check_continues(self._stream or stream, stream, "The other Running", may_lack_masks=False)
        dims = self._agreed_dims(other._dims)
        partial = self._followed_by(for_results(self._settings, stream).request, other._partial)
        self._keep(stream, partial, other._length, other._results_on_gpu, dims)
        return self

    def result(self) -> dict[str, Any]:
        """The statistics so far, by name. They are CuPy arrays once any update was on a GPU.

        Errors and warnings that depend on the values, such as a negative weight for a variance,
        come from here. Updates can go on afterwards.

        >>> mgreduce.Running("max", axis=0).update(np.array([1, 5])).result()
        {'max': np.int64(5)}
        """
        if self._stream is None:
            raise ValueError("This Running has seen no array yet. Call update first.")
        request, certain_alerts = for_results(self._settings, self._stream)
        for category, message in certain_alerts:
            report(category, message)
        keepdims = self._settings.keepdims and bool(self._stream.axes)
        outputs = dispatch.finalize(request, [self._partial])
        results = Presentation(self._results_on_gpu, keepdims).apply(request, outputs)
        return dict(zip(self._settings.names, results, strict=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .npz file at exactly `path`. An old one is replaced whole, or not at all.

        Later releases will read the file. It doesn't keep the names of a DataArray's dimensions.

        >>> mgreduce.Running("sum").update(np.array([1, 5])).save("checkpoint.npz")
        """
        state = self._stream, self._length, moving.to_host(self._partial)
        running_file.write(Path(path), running_file.Saved(self._settings, *state))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device = "auto") -> Self:
        """Reads what `save` wrote on any machine. The state is on the host until it is updated.

        A file that is truncated, damaged, foreign or of a newer version is a `ValueError`.

        >>> mgreduce.Running("sum").update(np.array([1, 5])).save("checkpoint.npz")
        >>> mgreduce.Running.load("checkpoint.npz").update(np.array([2, 2])).result()
        {'sum': array([3, 7])}
        """
        saved = running_file.read(Path(path))
        running = cls(saved.settings.names, device=device)
        running._settings, running._stream, running._length, running._partial = saved
        return running

    def __repr__(self) -> str:
        return f"mgreduce.Running({list(self._settings.names)}, axis={self._settings.axis})"

    def __copy__(self) -> Self:
        """A copy has a state of its own, since updates change a state in place."""
        copy = type(self)(self._settings.names, device=self._device)
        copy._settings = self._settings
        return copy.merge(self)

    def _keep(self, stream: Stream, partial: Array, length: int, on_gpu: bool, dims: Any) -> None:
        self._stream, self._partial, self._length = stream, partial, self._length + length
        self._results_on_gpu, self._dims = self._results_on_gpu or on_gpu, dims

    def _agreed_dims(self, dims: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        """Checks the dimensions' names, since a transposed square frame has the right shape."""
        if dims and self._dims and dims != self._dims:
            raise ValueError(
                f"The earlier arrays have the dimensions {self._dims}, and these have {dims}. "
                "Transpose them, or pass .data to pair them by position."
            )
        return dims or self._dims

    def _lined_up_weights(self, weights: Any, shape: KnownShape) -> Array:
        if type(weights) is int:  # A time step of 1 may be followed by one of 0.5.
            weights = float(weights)
        if self._settings.axis == ():
            return broadcastable("weights", as_array(weights), shape)
        return along_axes("weights", weights, shape, self._settings.axis)

    def _with_arrays(self, request: Request, arrays: Sequence[Array]) -> tuple[Array, bool]:
        """Adds arrays that aren't lazy. Returns the partial, and whether results go on a GPU."""
        shape, joined = request.kept(arrays[0].shape), request.axes[0]
        start = (0,) * joined + (self._length,) + (0,) * (request.ndim - joined - 1)
        if all(map(moving.is_on_gpu, arrays)) and not request.masked:
            # Frames may come thousands a second, so they skip the general way's Python.
            pieces = [Piece(tuple(arrays), start)]
            return dispatch.fold_into(self._partial, request, pieces, shape, self._device), True
        request, arrays, _, choice, _, piecewise = Eager.of(request, arrays, False, self._device)
        if piecewise:
            pieces = [Piece(p.arrays, tuple(map(add, p.origin, start))) for p in piecewise.pieces()]
        else:
            pieces = [Piece(tuple(with_masks(request, arrays)), start)]
        with choice.entered(this_worker()) as device:
            partial = dispatch.fold_into(self._partial, request, pieces, shape, device)
        return partial, choice.results_on_gpu

    def _followed_by(self, request: Request, later: Array) -> Array:
        """A new partial: this state merged with `later`, whose indices count from 0."""
        # A computed result may be in any order, and another Running's state may change in place.
        later = moving.dense_copy(moving.to_host(later) if self._device == "cpu" else later)
        if self._partial is None:
            return later
        if request.index_strides:
            later = _shifted(request, later, self._length * request.index_strides[request.axes[0]])
        return dispatch.merge(request, [self._partial, later])


@lru_cache(maxsize=256)
def _stream_of(
    axis: Shape | None, shape: KnownShape, values: Operand, weights: Operand | None = None
) -> Stream:
    """The stream that an update would start."""
    axes = reduced_axes(axis, len(shape))
    joined = axes[0] if axes else None
    if any(length is None and number != joined for number, length in enumerate(shape)):
        raise ValueError(_UNKNOWN_SIZES)
    shape = tuple([None if number == joined else length for number, length in enumerate(shape)])
    return Stream(shape, axes, values, weights)


def _check_continues(stream: Stream, given: Stream, subject: str, may_lack_masks: bool) -> None:
    """Raises unless what is `given` can follow the stream. `subject` starts the message."""
    if given.shape != stream.shape:
        later, earlier = (str(side.shape).replace("None", "n") for side in (given, stream))
        raise ValueError(f"{subject} has shape {later}, and the earlier updates have {earlier}")
    if (given.weights is None) != (stream.weights is None):
        raise ValueError("Either every update has weights, or none has. Pass weights=1.")
    for role in "values", "weights":
        new, old = getattr(given, role), getattr(stream, role)
        if new != old and not (may_lack_masks and new == Operand(old.dtype, False)):
            advice = "Convert them with astype."
            if new.dtype == old.dtype:
                advice = "To mix them, make each Running's first update a masked array."
            raise TypeError(
                f"{subject} has {new} {role}, and the earlier updates have {old}. {advice}"
            )


def _shifted(request: Request, partial: Array, shift: int) -> Array:
    """A new partial, in which every index of an extremum is higher by `shift`."""
    # An index is its state's last word. It is stored inverted, so it is lowered, and 0 means none.
    shifts = np.zeros(request.state_words, np.uint64)
    ends = np.cumsum([term.accumulator.state.itemsize // 8 for term in request.terms])
    shifts[ends - 1] = [shift * term.accumulator.needs_index for term in request.terms]
    words = lazy(partial)
    return evaluated(words - (words != 0) * shifts)
