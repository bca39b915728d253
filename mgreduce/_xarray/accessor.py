"""The `.mgreduce` accessor of DataArrays and Datasets."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from typing import Any

from xarray.groupers import BinGrouper

from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._xarray.groupers import groupby_choices, resample_choice
from mgreduce._xarray.groups import Grouped, Resampled
from mgreduce._xarray.histograms import histogram
from mgreduce._xarray.operands import dim_or_axis, dimensions
from mgreduce._xarray.pairs import corr, cov
from mgreduce._xarray.positions import label_finder
from mgreduce._xarray.products import dot, norm, vdot
from mgreduce._xarray.quantiles import quantile
from mgreduce._xarray.reducing import OverDimensions
from mgreduce._xarray.scans import Rolled, run_lengths, running_total
from mgreduce._xarray.trends import polyfit
from mgreduce._xarray.weighted import Weighted
from mgreduce._xarray.windows import Coarsened


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls `function` with the accessor's DataArray or Dataset first.

    It takes `axis` in place of the function's `dim`.
    """
    translating = taking_dask_array(function)

    @wraps(function)
    def method(self: Any, *arguments: Any, axis: Any = None, **keywords: Any) -> Any:
        if axis is not None:
            given = signature(function).bind_partial(self._data, *arguments, **keywords).arguments
            keywords["dim"] = dim_or_axis(self._data, given.get("dim"), axis)
        return translating(self._data, *arguments, **keywords)

    return method


class Accessor(OverDimensions):
    """mgreduce's statistics by dimension name, as ``.mgreduce`` of a DataArray or a Dataset.

    There is a method for each statistic of one array that isn't a `nan` form, and for `median`.
    `dim`, `skipna`, `weights` and `keep_attrs` mean what they do in xarray, and further keywords go
    to `mgreduce.stats`. A DataArray's methods also take `axis` in place of `dim`.

    >>> xr.DataArray([1.0, np.nan, 4], dims="t").mgreduce.mean("t").item()
    2.5
    """

    quantile = _as_method(quantile)
    histogram = _as_method(histogram)
    polyfit = _as_method(polyfit)
    norm = _as_method(norm)
    idxmin = _as_method(label_finder("min"))
    idxmax = _as_method(label_finder("max"))
    cumsum = _as_method(running_total("cumsum"))
    cumprod = _as_method(running_total("cumprod"))
    run_lengths = _as_method(run_lengths)

    def weighted(self, weights: Any) -> Weighted:
        """Statistics under `weights`, a DataArray with no NaN, as in xarray's `weighted`.

        >>> x = xr.DataArray([1.0, 4, 1, 8], dims="t")
        >>> x.mgreduce.weighted(1 / x).sum().item()
        4.0
        """
        return Weighted(self._data, weights)

    def groupby(
        self,
        group: Any = None,
        *,
        squeeze: bool = False,
        restore_coord_dims: bool = False,
        eagerly_compute_group: bool | None = None,
        **groupers: Any,
    ) -> Grouped:
        """The groups of a variable, for their statistics, as in xarray's `groupby`.

        `group` is a name such as "time.month", several names, a DataArray, or a mapping from names
        to xarray's groupers, which may also be keywords. A group variable in Dask needs
        ``UniqueGrouper(labels=...)`` or edges, and gives floats. `restore_coord_dims` has no
        effect. xarray loops in Python over labels that are in memory, so for a large volume of them
        call `mgreduce.stats_by`.

        >>> x = xr.DataArray([1.0, 4, 3], {"site": ("t", [7, 9, 7])}, "t")
        >>> x.mgreduce.groupby("site").mean().values
        array([2., 4.])
        """
        _require_false(squeeze=squeeze, eagerly_compute_group=eagerly_compute_group)
        return Grouped(self._data, groupby_choices(group, groupers))

    def groupby_bins(
        self,
        group: Any,
        bins: Any,
        right: bool = True,
        labels: Any = None,
        precision: int = 3,
        include_lowest: bool = False,
        *,
        duplicates: Any = "raise",
        squeeze: bool = False,
        restore_coord_dims: bool = False,
        eagerly_compute_group: bool | None = None,
    ) -> Grouped:
        """The bins of the variable `group`, for their statistics, as in xarray's `groupby_bins`.

        >>> x = xr.DataArray([1.0, 4, 3], {"lat": [-45, 30, 60]})
        >>> x.mgreduce.groupby_bins("lat", [-90, 0, 90]).mean().values
        array([1. , 3.5])
        """
        _require_false(squeeze=squeeze, eagerly_compute_group=eagerly_compute_group)
        grouper = BinGrouper(bins, right, labels, precision, include_lowest, duplicates)
        return Grouped(self._data, [(group, grouper)])

    def resample(
        self,
        indexer: Mapping[Any, Any] | None = None,
        *,
        skipna: bool | None = None,
        closed: Any = None,
        label: Any = None,
        offset: Any = None,
        origin: Any = "start_day",
        restore_coord_dims: bool | None = None,
        **indexer_kwargs: Any,
    ) -> Grouped:
        """The periods of a time coordinate, for their statistics, as in xarray's `resample`.

        `skipna` is the default for those statistics, where xarray ignores it.

        >>> x = xr.DataArray([1.0, 4, 3], {"time": xr.date_range("2000-12-31", periods=3)})
        >>> x.mgreduce.resample(time="1YS").sum().values
        array([1., 7.])
        """
        periods = _as_dict(indexer, indexer_kwargs, "resample", 'time="1YS"')
        choice = resample_choice(periods, closed=closed, label=label, offset=offset, origin=origin)
        return Resampled(self._data, [choice], skipna)

    def coarsen(
        self,
        dim: Mapping[Any, int] | None = None,
        boundary: Any = "exact",
        side: Any = "left",
        coord_func: Any = "mean",
        **window_kwargs: int,
    ) -> Coarsened:
        """Adjoining windows, for their statistics, as in xarray's `coarsen`.

        >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.coarsen(t=2).mean().values
        array([2.5, 4.5])
        """
        windows = _as_dict(dim, window_kwargs, "coarsen", "lat=2")
        return Coarsened(self._data, windows, boundary, side, coord_func)

    def rolling(
        self,
        dim: Mapping[Any, int] | None = None,
        min_periods: int | None = None,
        center: bool | Mapping[Any, bool] = False,
        **window_kwargs: int,
    ) -> Rolled:
        """The window at each element, for its statistics, as in xarray's `rolling`.

        >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.rolling(t=2).sum().values
        array([nan,  5.,  5.,  9.])
        """
        windows = _as_dict(dim, window_kwargs, "rolling", "time=5")
        return Rolled(self._data, windows, min_periods, center)

    def cumulative(self, dim: Any, min_periods: int = 1) -> Rolled:
        """All values so far at each element, for their statistics, as in xarray's `cumulative`.

        >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.cumulative("t").max().values
        array([1., 4., 4., 8.])
        """
        sizes = dict(self._data.sizes)
        windows = {name: max(sizes[name], 1) for name in dimensions(dim, sizes)}
        return self.rolling(windows, min_periods)


class ArrayAccessor(Accessor):
    """``.mgreduce`` of a DataArray, which also has the statistics of two arrays.

    >>> x = xr.DataArray([1.0, 2, 3], dims="t")
    >>> x.mgreduce.cov(2 * x).item()
    2.0
    """

    cov = _as_method(cov)
    corr = _as_method(corr)
    dot = _as_method(dot)
    vdot = _as_method(vdot)


def _require_false(**options: Any) -> None:
    for keyword, value in options.items():
        if value:
            raise TypeError(f"{keyword} must be False, as in xarray, not {value!r}")


def _as_dict(mapping: Any, keywords: dict[str, Any], method: str, example: str) -> dict[Any, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise TypeError(f"{method} takes a mapping or keywords, such as {example}, not {mapping!r}")
    if bool(mapping) == bool(keywords):
        raise ValueError(f"{method} takes either a mapping or keywords, such as {example}")
    return dict(mapping or keywords)
