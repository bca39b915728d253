"""`.mgreduce` itself."""

from collections.abc import Hashable, Mapping
from typing import Any

from xarray.groupers import BinGrouper

import mgreduce
from mgreduce.xarray import _groupers
from mgreduce.xarray._groups import Grouped
from mgreduce.xarray._histograms import histogram
from mgreduce.xarray._pairs import Pair
from mgreduce.xarray._positions import label_of_extreme
from mgreduce.xarray._quantiles import quantile
from mgreduce.xarray._reducing import Call, Statistics, over_dimensions
from mgreduce.xarray._windows import Coarsened


class Accessor(Statistics):
    """mgreduce's statistics by dimension name."""

    def _reduce(self, data: Any, call: Call) -> dict[str, Any]:
        return over_dimensions(data, call)

    def quantile(
        self,
        q: Any,
        dim: Any = None,
        *,
        method: str = "linear",
        skipna: bool | None = None,
        keep_attrs: bool | None = None,
        numeric_only: bool = False,
        **options: Any,
    ) -> Any:
        """The quantiles `q` over the named dimensions, as in xarray, for any chunking.

        `options` go to `mgreduce.quantile`.
        """
        options = options | {"method": method}
        return quantile(self._data, q, dim, skipna, keep_attrs, options, numeric_only)

    def groupby(
        self,
        group: Any = None,
        *,
        squeeze: bool = False,
        restore_coord_dims: bool = False,
        eagerly_compute_group: bool | None = None,
        **groupers: Any,
    ) -> Grouped:
        """The statistics of each group, as in xarray's `groupby`.

        `group` is a name such as "time.month", several names, a DataArray, or a mapping from
        names to xarray's groupers, which may also be keywords.
        """
        _require_off(squeeze=squeeze, eagerly_compute_group=eagerly_compute_group)
        return Grouped(self._data, _groupers.named(group, groupers))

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
        """The statistics of each bin of `group`, as in xarray's `groupby_bins`."""
        _require_off(squeeze=squeeze, eagerly_compute_group=eagerly_compute_group)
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
        """The statistics of each period, as in xarray's `resample(time="1YS")`."""
        periods = _either(indexer, indexer_kwargs, "resample", 'time="1YS"')
        chosen = _groupers.resampled(
            periods, closed=closed, label=label, offset=offset, origin=origin
        )
        return Grouped(self._data, [chosen], skipna)

    def coarsen(
        self,
        dim: Mapping[Any, int] | None = None,
        boundary: Any = "exact",
        side: Any = "left",
        coord_func: Any = "mean",
        **window_kwargs: int,
    ) -> Coarsened:
        """The statistics of each window, as in xarray's `coarsen(lat=2, lon=2)`."""
        windows = _either(dim, window_kwargs, "coarsen", "lat=2")
        return Coarsened(self._data, windows, boundary, side, coord_func)

    def histogram(
        self,
        bins: Any = 10,
        range: Any = None,
        *,
        dim: Any = None,
        weights: Any = None,
        density: bool = False,
        **options: Any,
    ) -> Any:
        """Counts over the named dimensions, along a new one, `<name>_bin`. NaN is left out.

        The bins' centres are its coordinate, beside `<name>_bin_lower` and `<name>_bin_upper`.
        For Dask data with neither edges nor `range`, those three are lazy, and so have no index.
        """
        return histogram(self._data, bins, range, dim, weights, options | {"density": density})

    def idxmin(
        self,
        dim: Hashable | None = None,
        *,
        skipna: bool | None = None,
        fill_value: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        """The coordinate of the first minimum along `dim`. `fill_value` defaults to NaN or NaT."""
        return label_of_extreme(self._data, "argmin", dim, skipna, fill_value, keep_attrs, options)

    def idxmax(
        self,
        dim: Hashable | None = None,
        *,
        skipna: bool | None = None,
        fill_value: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        """The coordinate of the first maximum along `dim`. `fill_value` defaults to NaN or NaT."""
        return label_of_extreme(self._data, "argmax", dim, skipna, fill_value, keep_attrs, options)


class ArrayAccessor(Accessor):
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
        pair = Pair(self._data, other, dim, weights, options)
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
        pair = Pair(self._data, other, dim, weights, options)
        return pair.reduce(mgreduce.corr if skipna is False else mgreduce.nancorr)


def _require_off(**options: Any) -> None:
    for keyword, value in options.items():
        if value:
            raise TypeError(f"{keyword} must be False, as in xarray, not {value!r}")


def _either(mapping: Any, keywords: dict[str, Any], method: str, example: str) -> dict[Any, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise TypeError(f"{method} takes a mapping or keywords, such as {example}, not {mapping!r}")
    if bool(mapping) == bool(keywords):
        raise ValueError(f"{method} takes either a mapping or keywords, such as {example}")
    return dict(mapping or keywords)
