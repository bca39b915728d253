"""Importing this module adds `.mgreduce` to xarray's DataArray and Dataset."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._pipeline.arrays import is_lazy, is_masked
from mgreduce._pipeline.dask_internals import meta_of
from mgreduce._statistics.table import STATISTICS, look_up

try:
    import xarray as xr
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'mgreduce.xarray needs xarray: run pip install "mgreduce[xarray]"',
        name=error.name,
    ) from error

__all__: list[str] = []

_MOMENT_KEYWORDS = ("ddof", "correction", "bias", "fisher")
_OWN_KEYWORDS = (*_MOMENT_KEYWORDS, "min_count", "fill_value")
_NAN_WEIGHTS = "weights cannot contain missing values. Replace them, with weights.fillna(0)."


class _Accessor:
    """mgreduce's statistics by dimension name."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def stats(
        self,
        names: str | Iterable[str],
        dim: Any = None,
        *,
        skipna: bool | None = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        """Several statistics from one read: a Dataset of them, or for a Dataset, a dict of those.

        `options` go to `mgreduce.stats`.
        """
        names = [names] if isinstance(names, str) else list(names)
        results = self._reduce(names, dim, skipna, weights, keep_attrs, options)
        return results if isinstance(self._data, xr.Dataset) else xr.Dataset(results)

    def _reduce(
        self,
        names: Sequence[str],
        dim: Any,
        skipna: bool | None,
        weights: Any,
        keep_attrs: bool | None,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        data = self._data
        if weights is not None:
            if not any(map(_is_weighted, names)):
                raise ValueError(f"weights was given, but none of {', '.join(names)} takes it")
            data, weights = xr.align(data, _checked_weights(weights), join="inner", copy=False)
        if isinstance(where := options.get("where"), xr.DataArray):
            xr.align(self._data, where, join="exact", copy=False)
            options = options | {"where": xr.align(data, where, join="left", copy=False)[1]}
        dims = _dimensions(dim, {**data.sizes, **({} if weights is None else weights.sizes)})
        if isinstance(data, xr.DataArray):
            return _reduce_array(data, names, dims, skipna, weights, keep_attrs, options)

        gone = [key for key, own in data.variables.items() if not set(own.dims).isdisjoint(dims)]
        frame = data.drop_vars(gone)
        # With no variables to reduce, this only treats the attributes as xarray would.
        frame.attrs = xr.Dataset(attrs=data.attrs).reduce(np.sum, keep_attrs=keep_attrs).attrs
        reduced = {
            key: _reduce_array(array, names, dims, skipna, weights, keep_attrs, options)
            for key, array in data.data_vars.items()
            if array.dtype.kind in "biufc"
        }
        return {
            name: frame.assign({key: own[name] for key, own in reduced.items()}) for name in names
        }


class _ArrayAccessor(_Accessor):
    """mgreduce's statistics by dimension name, with those of two arrays."""

    def cov(
        self,
        other: Any,
        dim: Any = None,
        *,
        ddof: float = 1,
        skipna: bool | None = None,
        weights: Any = None,
        **options: Any,
    ) -> Any:
        """The covariance with `other` over the named dimensions, as `xarray.cov` gives it."""
        pair = _Pair(self._data, other, dim, weights, options)
        function = mgreduce.cov if skipna is False else mgreduce.nancov
        if weights is None or ddof == 0:
            return pair.reduce(function, ddof=ddof)
        # xarray takes ddof from the number of pairs, and not from the sum of their weights.
        biased, count = pair.reduce(function, ddof=0), pair.count()
        factor = count / (count - ddof).where(count > ddof)
        return biased.copy(data=(biased * factor.astype(biased.dtype)).data)

    def corr(
        self,
        other: Any,
        dim: Any = None,
        *,
        skipna: bool | None = None,
        weights: Any = None,
        **options: Any,
    ) -> Any:
        """The correlation with `other` over the named dimensions, as `xarray.corr` gives it."""
        pair = _Pair(self._data, other, dim, weights, options)
        return pair.reduce(mgreduce.corr if skipna is False else mgreduce.nancorr)


class _Pair:
    """Two DataArrays and their weights, aligned by label and broadcast by name."""

    def __init__(self, a: Any, b: Any, dim: Any, weights: Any, options: dict[str, Any]) -> None:
        if not isinstance(b, xr.DataArray):
            raise TypeError(f"other must be a DataArray, not {type(b).__name__}")
        if isinstance(where := options.get("where"), xr.DataArray):
            xr.align(a, where, join="exact", copy=False)
        a, b = (own.copy(deep=False, data=_plain(own.data)) for own in (a, b))
        a, b = self._unweighted = xr.align(a, b, join="inner", copy=False)
        # Arithmetic on stand-ins settles the dimensions, coordinates, name and attributes.
        self._frame = _stand_in(a) & _stand_in(b)
        if weights is not None:
            a, b, weights = xr.align(a, b, _checked_weights(weights), join="inner", copy=False)
            if not set(weights.dims) <= set(self._frame.dims):
                a = xr.broadcast(a, weights)[0]
            self._frame = self._frame & _stand_in(weights).drop_attrs().rename(self._frame.name)
        self._arrays, self._weights, self._options = (a, b), weights, options
        self._dims = _dimensions(dim, dict(self._frame.sizes))

    def reduce(self, function: Callable[..., Any], **own: Any) -> Any:
        frame, options = self._frame, self._options_for(self._frame) | own
        if isinstance(options.get("where"), xr.DataArray):
            options["where"] = _lined_up(options["where"], frame)
        if self._weights is not None:
            options["weights"] = _lined_up(self._weights, frame)
        keepdims = options.pop("keepdims", False)
        a, b = (_lined_up(array, frame) for array in self._arrays)
        with _allowing_empty_slices():
            values = function(a, b, frame.get_axis_num(self._dims), **options)
        return frame.reduce(lambda *_, **__: values, self._dims, keepdims=keepdims)

    def count(self) -> Any:
        """The complete pairs, whether or not they have a weight."""
        complete = self._unweighted[0].notnull() & self._unweighted[1].notnull()
        dims = [name for name in self._dims if name in complete.dims]
        return complete.mgreduce.count_nonzero(dims, **self._options_for(complete))

    def _options_for(self, array: Any) -> dict[str, Any]:
        if not isinstance(where := self._options.get("where"), xr.DataArray):
            return self._options
        return self._options | {"where": xr.align(array, where, join="left", copy=False)[1]}


def _stand_in(array: Any) -> Any:
    return array.copy(deep=False, data=da.empty(array.shape, dtype=bool, chunks=-1))


@contextmanager
def _allowing_empty_slices() -> Iterator[None]:
    """To xarray, a slice with no values is ordinary."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mean of empty|All-NaN|Degrees of", RuntimeWarning)
        yield


def _takes(keyword: str, name: str) -> bool:
    return ("ddof" if keyword == "correction" else keyword) in look_up(name).keywords


def _is_weighted(name: str) -> bool:
    return name in ("sum", "nansum") or _takes("weights", name)


def _dimensions(dim: Any, sizes: dict[Hashable, int]) -> list[Hashable]:
    if dim is None or dim is ...:
        return list(sizes)
    dims = [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)
    if unknown := [name for name in dims if name not in sizes]:
        raise ValueError(f"Dimensions {unknown} not found. Choose from: {list(sizes)}.")
    return dims


def _checked_weights(weights: Any) -> Any:
    if not isinstance(weights, xr.DataArray):
        raise ValueError("weights must be a DataArray, so that its dimensions have names")
    values = _plain(weights.data)
    if isinstance(values, da.Array):
        return weights.copy(data=values.map_blocks(_without_nan, meta=meta_of(values)))
    return weights.copy(data=_without_nan(values))


def _without_nan(weights: Any) -> Any:
    if mgreduce.count(weights) < weights.size:
        raise ValueError(_NAN_WEIGHTS)
    return weights


def _reduce_array(
    array: Any,
    names: Sequence[str],
    dims: Sequence[Hashable],
    skipna: bool | None,
    weights: Any,
    keep_attrs: bool | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    if weights is not None and not set(weights.dims) <= set(array.dims):
        # Repeating the data along the weights' own dimensions would multiply a count.
        if plain := [name for name in names if not _is_weighted(name)]:
            own = {k: v for k, v in options.items() if k not in _MOMENT_KEYWORDS}
            found = _reduce_array(array, plain, dims, skipna, None, keep_attrs, own)
            rest = [name for name in names if name not in plain]
            own = {k: v for k, v in options.items() if k != "fill_value"}
            found |= _reduce_array(array, rest, dims, skipna, weights, keep_attrs, own)
            return {name: found[name] for name in names}
        array = xr.broadcast(array.copy(deep=False, data=_plain(array.data)), weights)[0]
    lined_up = None if weights is None else _lined_up(weights, array)
    if isinstance(options.get("where"), xr.DataArray):
        options = options | {"where": _lined_up(options["where"], array)}
    dims = [name for name in dims if name in array.dims]
    # xarray leaves NaN as it is in an array that has none of the dimensions.
    untouched = array.ndim > 0 and not dims and weights is None
    data, axes = _plain(array.data), array.get_axis_num(dims)
    skips = skipna is not False and data.dtype.kind in "fc" and not untouched
    if untouched and options.get("min_count"):
        options = options | {"min_count": 0}
    # xarray puts the dimensions back itself.
    labels = {"keep_attrs": keep_attrs, "keepdims": options.get("keepdims", False)}
    options = options | {"keepdims": False}
    with _allowing_empty_slices():
        values = _compute(data, names, axes, skips, lined_up, options)
    if _is_nullable(array) and (truths := [n for n in names if n in ("any", "count_nonzero")]):
        # NaN is true, and a missing value is not.
        values |= _stats(np.nan_to_num(data), truths, axes, options)
    return {
        name: array.reduce(lambda *_, own=own, **__: own, dims, **labels)
        for name, own in values.items()
    }


def _is_nullable(data: Any) -> bool:
    return hasattr(data.dtype, "numpy_dtype")


def _plain(data: Any) -> Any:
    """pandas' nullable numbers as NumPy's, with NaN for a missing value."""
    if not _is_nullable(data):
        return data
    if not data.isna().any():
        return data.to_numpy(data.dtype.numpy_dtype)
    floats = data.dtype.numpy_dtype if data.dtype.kind == "f" else np.float64
    return data.to_numpy(floats, na_value=np.nan)


def _lined_up(operand: Any, array: Any) -> Any:
    if extra := [name for name in operand.dims if name not in array.dims]:
        raise ValueError(f"where has dimensions {extra}, which {array.name or 'the data'} lacks")
    return operand.variable.copy(data=_plain(operand.data)).set_dims(array.dims).data


def _compute(
    data: Any,
    names: Sequence[str],
    axes: tuple[int, ...],
    skips: bool,
    weights: Any,
    options: dict[str, Any],
) -> dict[str, Any]:
    forms = {name: _forms(name, skips) for name in names}
    needed = [form for own in forms.values() for form in own]
    for keyword in options.keys() & set(_OWN_KEYWORDS):
        if not any(_takes(keyword, form) for name in names for form in _forms(name, True)):
            raise ValueError(f"{keyword} was given, but none of {', '.join(names)} takes it")

    # xarray weighs a sum too, where NumPy doesn't.
    weighed = [form for form in needed if weights is not None and form in ("sum", "nansum")]
    found = _stats(_product(data, weights), weighed, axes, options) if weighed else {}
    if others := [form for form in needed if form not in weighed]:
        found |= _stats(data, others, axes, options | {"weights": weights})
    return {
        name: found[own[0]] if len(own) == 1 else found[own[0]] - found[own[1]]
        for name, own in forms.items()
    }


def _product(data: Any, weights: Any) -> Any:
    """Integers are multiplied in 64 bits, as they are summed, so that 200 * 2 is not 144."""
    kind = np.result_type(data.dtype, weights.dtype).kind
    if not (is_masked(data) or is_masked(weights) or is_lazy([data, weights])):
        data, weights = mgreduce.lazy(data), mgreduce.lazy(weights)
    return data * (weights.astype(f"{kind}8") if kind in "iu" else weights)


def _forms(name: str, skips: bool) -> list[str]:
    """The statistic to compute, or two to subtract."""
    if skips and name == "ptp":
        return ["nanmax", "nanmin"]
    name = "mean" if name == "average" else name
    return [f"nan{name}" if skips and f"nan{name}" in STATISTICS else look_up(name).name]


def _stats(
    data: Any, names: Sequence[str], axes: tuple[int, ...], options: dict[str, Any]
) -> dict[str, Any]:
    taken = {
        keyword: value
        for keyword, value in options.items()
        if keyword not in (*_OWN_KEYWORDS, "weights") or any(_takes(keyword, n) for n in names)
    }
    return mgreduce.stats(data, names, axes, **taken)


def _method(name: str) -> Callable[..., Any]:
    def method(
        self: _Accessor,
        dim: Any = None,
        *,
        skipna: bool | None = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        return self._reduce([name], dim, skipna, weights, keep_attrs, options)[name]

    method.__name__ = name
    method.__doc__ = f"{STATISTICS[name].summary}, over the named dimensions."
    return method


for _name in STATISTICS:
    if not _name.startswith("nan"):
        setattr(_Accessor, _name, _method(_name))
xr.register_dataarray_accessor("mgreduce")(_ArrayAccessor)
xr.register_dataset_accessor("mgreduce")(_Accessor)
