"""The statistics of each group: what `groupby`, `groupby_bins` and `resample` return."""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import xarray as xr
from xarray.core.groupby import GroupBy

from mgreduce._accumulators.order import checked_method
from mgreduce._api.table import name_of_share
from mgreduce._xarray.arithmetic import combine_by_group
from mgreduce._xarray.ends import group_ends
from mgreduce._xarray.group_pairs import of_grouped_pair
from mgreduce._xarray.group_parts import GroupParts, GroupReducer, aligned_codes
from mgreduce._xarray.groupers import Choice, joint_codes, key_of
from mgreduce._xarray.operands import dim_or_axis, dimensions, is_numeric
from mgreduce._xarray.other_values import has_pandas_dtype
from mgreduce._xarray.parts import keeping_attrs
from mgreduce._xarray.positions import labels_of_extremes
from mgreduce._xarray.quantiles import QUANTILE, as_shares, join_quantiles, takes_quantile
from mgreduce._xarray.reducing import Arguments, Statistics, over_dimensions
from mgreduce._xarray.results import labelled


class Grouped(Statistics):
    """Groups from `groupby`, `groupby_bins` or `resample`, with the accessor's statistics.

    By default, `dim` is what the groups lie along. An empty group gives NaN, and so makes `any` and
    `all` float32. `argmin` and `argmax` give the index in the whole slice, and refuse seasons that
    overlap.

    Groups take every binary operator, on either side, with an operand that has the groups'
    dimension. Each element meets its group's value, or NaN if the operand lacks that group. An
    element in no group is dropped. If the groups lie along several dimensions, only whole slices
    are dropped, and other such elements are NaN. Lazy data keeps its chunks, but a lazy group
    variable is computed at once. Several group variables, and seasons that overlap, are an error.

    >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
    >>> sites = x.mgreduce.groupby("site")
    >>> (sites - sites.mean()).values
    array([-1.,  0.,  1.])
    """

    def __init__(self, data: Any, choices: Sequence[Choice], skipna: bool | None = None) -> None:
        super().__init__(data)
        self._skipna = skipna  # for the statistics that aren't given one
        self._keys = [key_of(data, group, grouper) for group, grouper in choices]
        if len(set(names := [key.name for key in self._keys])) < len(names):
            raise ValueError(f"The groups' names must differ, and are {names}")
        self._dims = list({name: None for key in self._keys for name in key.dims})
        self._by = joint_codes(self._keys)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes for a GroupBy, or xarray wouldn't leave `climatology - groups` to this class.

        A subclass would inherit methods that can't work without xarray's stacked copy of the data.
        """
        return GroupBy

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)  # pickle would go by `__class__`

    def __repr__(self) -> str:
        sizes = ", ".join(f"{key.name}: {key.size}" for key in self._keys)
        return f"<mgreduce groups ({sizes}) of a {type(self._data).__name__}>"

    def quantile(
        self,
        q: Any,
        dim: Any = None,
        *,
        method: str = "linear",
        skipna: bool | None = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        """The quantiles `q` of each group, by any of NumPy's methods, and with no weights.

        >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").quantile(0.25).values
        array([1.5, 4. ])
        """
        if "dtype" in options:
            raise ValueError("dtype was given, but quantile doesn't take it")
        shares, dims = as_shares(q), self._reduced_dims(dim, options.pop("axis", None))
        if not (names := [name_of_share(share) for share in shares.flat]):
            raise ValueError("q is empty. Ask for at least one quantile.")
        if checked_method(method) != "linear":
            options["method"] = method
        by_name = self._call(names, dims, skipna, options.pop("weights", None), keep_attrs, options)

        def join(arrays: list[Any], axis: int) -> xr.Variable:
            if method == "linear" and is_numeric(arrays[0]):
                arrays = [array.astype(float) for array in arrays]
            return join_quantiles(arrays, shares, axis)

        results = [by_name[name] for name in names]
        scalars = [name for name, labels in results[0].coords.items() if not labels.ndim]
        first = results[0].drop_vars(scalars)  # as xarray's quantile does
        frame = first.coords.to_dataset().assign_coords({QUANTILE: shares})
        if isinstance(first, xr.DataArray):
            whole = join(results, first.ndim)
            return labelled(whole.data, whole.dims, frame, first.name, first.attrs)
        reduced = {
            key: join([dataset[key] for dataset in results], self._quantile_axis(key, dims))
            for key in first.data_vars
            if takes_quantile(self._data[key], dims)
        }
        return first.assign(reduced).assign_coords(frame.coords)

    def _quantile_axis(self, key: Hashable, dims: Sequence[Hashable]) -> int:
        """Where xarray puts a Dataset variable's quantiles: after the axes that groups add."""
        if set(self._dims).isdisjoint(dims):
            return len(set(self._dims) - set(self._data[key].dims))
        return int(len(self._keys) == 1)

    def cov(self, other: Any, dim: Any = None, *, ddof: float = 1, **keywords: Any) -> Any:
        """Each group's covariance with `other`, with the keywords of the accessor's `cov`.

        >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").cov(-x, ddof=0).sel(site=7).item()
        -1.0
        """
        return self._of_pair("cov", other, dim, {"ddof": ddof}, **keywords)

    def corr(self, other: Any, dim: Any = None, **keywords: Any) -> Any:
        """Each group's correlation with `other`, with the keywords of the accessor's `corr`.

        >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").corr(x).sel(site=7).item()
        1.0
        """
        return self._of_pair("corr", other, dim, {}, **keywords)

    def _of_pair(
        self,
        name: str,
        other: Any,
        dim: Any,
        scalars: dict[str, Any],
        skipna: bool | None = None,
        weights: Any = None,
        axis: Any = None,
        **options: Any,
    ) -> Any:
        if not isinstance(self._data, xr.DataArray):
            raise TypeError(f"{name} is for the groups of a DataArray. Pick one variable first.")
        dim = self._dim_or_default(dim_or_axis(self._data, dim, axis))
        pair = self._data, other, dim, weights, options
        skipna = self._skipna if skipna is None else skipna
        return of_grouped_pair(name, self._keys, self._by, pair, skipna=skipna, **scalars)

    def first(self, skipna: bool | None = None, keep_attrs: bool | None = None) -> Any:
        """The first value of each group. Unless `skipna` is false, the first that isn't missing.

        Booleans become float32 if a group is empty, and a Dataset's categoricals are left out.
        Dates and text need labels that aren't lazy. The same goes for `last`.

        >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").first().values
        array([1., 4.])
        """
        return self._end("first", skipna, keep_attrs)

    def last(self, skipna: bool | None = None, keep_attrs: bool | None = None) -> Any:
        """The last value of each group. Unless `skipna` is false, the last that isn't missing.

        >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").last().values
        array([3., 4.])
        """
        return self._end("last", skipna, keep_attrs)

    def _end(self, name: str, skipna: bool | None, keep_attrs: bool | None) -> Any:
        call = self._with_defaults(Arguments([name], self._dims, skipna, None, keep_attrs, {}))
        return group_ends(self._data, self._keys, self._by, call)

    def idxmin(self, dim: Hashable | None = None, **keywords: Any) -> Any:
        """The label of each group's first minimum, with the keywords of the accessor's `idxmin`.

        >>> x = xr.DataArray([1.0, 4, 3], {"t": [10, 20, 30], "site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").idxmin().values
        array([10, 20])
        """
        return self._labels_of_extremes("argmin", dim, **keywords)

    def idxmax(self, dim: Hashable | None = None, **keywords: Any) -> Any:
        """The label of each group's first maximum, with the keywords of the accessor's `idxmax`.

        >>> x = xr.DataArray([1.0, 4, 3], {"t": [10, 20, 30], "site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").idxmax().values
        array([30, 20])
        """
        return self._labels_of_extremes("argmax", dim, **keywords)

    def _labels_of_extremes(
        self, name: str, dim: Any, skipna: bool | None = None, axis: Any = None, **keywords: Any
    ) -> Any:
        dim = self._reduced_dims(dim, axis)
        skipna = self._skipna if skipna is None else skipna
        labels = labels_of_extremes(name, self._data, dim, self._with_data, skipna, **keywords)
        [key, *others] = self._keys
        if isinstance(labels, xr.Dataset) and not others:
            return labels.transpose(key.name, ..., missing_dims="ignore")
        return labels

    def _with_data(self, data: Any) -> "Grouped":
        """Returns the same groups, of other data."""
        groups = copy.copy(self)
        groups._data = data
        return groups

    def _reduced_dims(self, dim: Any, axis: Any) -> list[Hashable]:
        dim = self._dim_or_default(dim_or_axis(self._data, dim, axis))
        return dimensions(dim, dict(self._data.sizes))

    def _with_defaults(self, call: Arguments) -> Arguments:
        return keeping_attrs(call._replace(skipna=self._skipna) if call.skipna is None else call)

    def _dim_or_default(self, dim: Any) -> Any:
        return self._dims if dim is None else dim

    def _has_empty_parts(self, dims: Sequence[Hashable], has_where: bool) -> bool:
        return not set(self._dims).isdisjoint(dims) and (
            has_where or GroupReducer(self._keys, self._by, dims).has_gaps
        )

    def _reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        call, by = self._with_defaults(call), self._by
        if set(self._dims).isdisjoint(call.dims):
            results = over_dimensions(data, call)
            return {name: self._along_groups(result) for name, result in results.items()}
        if call.weights is not None:  # which may have cost the data some labels
            by = aligned_codes(data, by, self._data)
        return GroupParts(data, self._keys, by, call).reduce(data, call)

    def _along_groups(self, result: Any) -> Any:
        """Repeats each variable along the grouped dimensions that it lacks, as xarray does."""
        if isinstance(result, xr.DataArray):
            return result
        sizes = {name: result.sizes[name] for name in self._dims if name in result.dims}
        for key, array in result.data_vars.items():
            lacking = {name: size for name, size in sizes.items() if name not in array.dims}
            if lacking and has_pandas_dtype(array):
                result = result.drop_vars(key)
            elif lacking:
                result = result.assign({key: array.variable.set_dims({**lacking, **array.sizes})})
        return result


class Resampled(Grouped):
    """Groups from `resample`, one for each period."""

    def _end(self, name: str, skipna: bool | None, keep_attrs: bool | None) -> Any:
        """For `first` and `last` only, xarray keeps each variable's order of dimensions."""
        ends = super()._end(name, skipna, keep_attrs)
        for key in ends if isinstance(ends, xr.Dataset) else ():
            dims = self._data[key].dims
            ends[key] = ends[key].variable.transpose(..., *dims, missing_dims="ignore")
        return ends


def _operator(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Grouped, other: Any) -> Any:
        if len(self._keys) > 1:
            raise NotImplementedError("Groups by several variables have no arithmetic")
        ordered = (lambda data, values: function(values, data)) if reflected else function
        return combine_by_group(ordered, self._data, self._keys[0], other)

    return method


_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
for _name in f"{_ARITHMETIC} lt le gt ge eq ne".split():
    setattr(Grouped, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), False))
for _name in _ARITHMETIC.split():
    setattr(Grouped, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
