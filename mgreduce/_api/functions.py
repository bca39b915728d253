"""Every statistic, declared once: `stats`, the command and the xarray accessor read these rows.

Each signature is written out, for editors and type checkers.
"""

from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from mgreduce._api import recipes
from mgreduce._api.axes import Axis, SplitEvery
from mgreduce._api.signatures import with_signature_of
from mgreduce._api.statistic import OF_ONE_ARRAY, OF_TWO_ARRAYS, nan_form_of, statistic
from mgreduce._core.request import Device

# These load Dask, which the command's `--help` mustn't wait for, so the first call imports them.
_submit = cache(partial(import_module, "mgreduce._api.submit"))
_pairs = cache(partial(import_module, "mgreduce._api.pairs"))


@statistic(partial(recipes.total, multiplies=False), units="amount", cell_method="sum")
def sum(
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    initial: Any = None,
    min_count: int | None = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The sum over the given axes. Floats are added in a wider type, and rounded once.

    With `weights`, it is the sum of each value times its weight, in the dtype of
    ``(a * weights).sum()``. The products take 64 bits, so narrow dtypes don't overflow in them.

    >>> mgreduce.sum(np.array([[1, 2], [3, 4]]), axis=1)
    array([3, 7])
    >>> mgreduce.sum(np.array([[1, 2], [3, 4]]), axis=1, weights=[10, 1])
    array([12, 34])
    """
    return _submit().reduce_one("sum", **locals())


@statistic(partial(recipes.total, multiplies=True), irreproducible="products of floats")
def prod(
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    initial: Any = None,
    min_count: int | None = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The product over the given axes.

    >>> mgreduce.prod(np.array([[1, 2], [3, 4]]), axis=0)
    array([3, 8])
    """
    return _submit().reduce_one("prod", **locals())


@statistic(recipes.mean, units="value", cell_method="mean")
def mean(
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The arithmetic mean over the given axes, weighted if `weights` is given.

    >>> mgreduce.mean(np.array([[1, 2], [3, 6]]), axis=1, weights=[1, 3])
    array([1.75, 5.25])
    """
    return _submit().reduce_one("mean", **locals())


@statistic(partial(recipes.variance, root=False), units="squared", cell_method="variance")
def var(
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 0,
    correction: float | None = None,
    mean: Any = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The variance over the given axes.

    >>> mgreduce.var(np.array([1, 2, 6]), ddof=1)
    np.float64(7.0)
    """
    return _submit().reduce_one("var", **locals())


@statistic(partial(recipes.variance, root=True), units="amount", cell_method="standard_deviation")
@with_signature_of(var)
def std(arguments: dict[str, Any]) -> Any:
    """The standard deviation over the given axes.

    >>> mgreduce.std(np.array([[1, 3], [2, 8]]), axis=1)
    array([1., 3.])
    """
    return _submit().reduce_one("std", **arguments)


@statistic(recipes.root_mean_square, units="amount", cell_method="root_mean_square")
@with_signature_of(mean)
def rms(arguments: dict[str, Any]) -> Any:
    """The root of the mean squared magnitude over the given axes.

    >>> mgreduce.rms(np.array([1, -7]))
    np.float64(5.0)
    """
    return _submit().reduce_one("rms", **arguments)


@statistic(recipes.skewness, irreproducible="skew")
def skew(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    bias: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The skewness of real numbers, as in SciPy, but by default over all axes. NaN for a constant.

    >>> mgreduce.skew(np.array([0, 0, 0, 0, 5]))
    np.float64(1.5)
    """
    return _submit().reduce_one("skew", **locals())


@statistic(recipes.kurtosis, irreproducible="kurtosis")
def kurtosis(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    fisher: bool = True,
    bias: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The kurtosis of real numbers, as in SciPy, but by default over all axes. NaN for a constant.

    >>> mgreduce.kurtosis(np.array([0, 1, 0, 1]))
    np.float64(-2.0)
    """
    return _submit().reduce_one("kurtosis", **locals())


@statistic(recipes.covariance)
def cov(
    a: Any,
    b: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 1,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The covariance of two real arrays over the given axes, as in xarray, and not NumPy's matrix.

    >>> mgreduce.cov(np.array([[1, 2, 3], [6, 4, 2]]), np.array([0, 1, 2]), axis=1)
    array([ 1., -2.])
    """
    return _pairs().reduce_pair("cov", **locals())


@statistic(recipes.correlation)
def corr(
    a: Any,
    b: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """Pearson's correlation of two real arrays that broadcast, over the given axes.

    It lies within [-1, 1], and is NaN where either array is constant.

    >>> mgreduce.corr(np.array([[1, 3, 2], [6, 4, 2]]), np.array([0, 1, 2]), axis=1)
    array([ 0.5, -1. ])
    """
    return _pairs().reduce_pair("corr", **locals())


@statistic(partial(recipes.extremum, largest=False), units="value", cell_method="minimum")
def min(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    initial: Any = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The minimum over the given axes.

    >>> mgreduce.min(np.array([[4, 1], [3, 9]]), axis=0)
    array([3, 1])
    """
    return _submit().reduce_one("min", **locals())


@statistic(partial(recipes.extremum, largest=True), units="value", cell_method="maximum")
@with_signature_of(min)
def max(arguments: dict[str, Any]) -> Any:
    """The maximum over the given axes.

    >>> mgreduce.max(np.array([[4, 1], [3, 9]]), axis=0)
    array([4, 9])
    """
    return _submit().reduce_one("max", **arguments)


@statistic(partial(recipes.position, largest=False))
def argmin(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The index of the first minimum. Over several axes it is flat within them, in C order.

    >>> mgreduce.argmin(np.array([[4, 1], [3, 9]]), axis=1)
    array([1, 0])
    """
    return _submit().reduce_one("argmin", **locals())


@statistic(partial(recipes.position, largest=True))
@with_signature_of(argmin)
def argmax(arguments: dict[str, Any]) -> Any:
    """The index of the first maximum. Over several axes it is flat within them, in C order.

    >>> mgreduce.argmax(np.array([[4, 1], [9, 9]]))
    np.int64(2)
    """
    return _submit().reduce_one("argmax", **arguments)


@statistic(partial(recipes.mean, strict=True), units="value", cell_method="mean")
def average(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    weights: Any = None,
    returned: bool = False,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The weighted mean. Weights that sum to zero are an error.

    >>> mgreduce.average(np.array([1, 5]), weights=[3, 1], returned=True)
    (np.float64(2.0), np.float64(4.0))
    """
    return _submit().reduce_one("average", **locals())


@statistic(recipes.peak_to_peak, units="amount", cell_method="range")
@with_signature_of(argmin)
def ptp(arguments: dict[str, Any]) -> Any:
    """The maximum minus the minimum, in the input's dtype.

    >>> mgreduce.ptp(np.array([[4, 1], [3, 9]]), axis=1)
    array([3, 6])
    """
    return _submit().reduce_one("ptp", **arguments)


@statistic(partial(recipes.truth, of_all=False))
@with_signature_of(argmin)
def any(arguments: dict[str, Any]) -> Any:
    """Whether any value over the given axes is true.

    >>> mgreduce.any(np.array([[0, 0], [0, 2]]), axis=1)
    array([False,  True])
    """
    return _submit().reduce_one("any", **arguments)


@statistic(partial(recipes.truth, of_all=True))
@with_signature_of(argmin)
def all(arguments: dict[str, Any]) -> Any:
    """Whether every value over the given axes is true.

    >>> mgreduce.all(np.array([[1, 0], [1, 2]]), axis=1)
    array([False,  True])
    """
    return _submit().reduce_one("all", **arguments)


@statistic(partial(recipes.count, nonzero=False), skips_nan=True)
@with_signature_of(argmin)
def count(arguments: dict[str, Any]) -> Any:
    """The number of values that are neither NaN nor masked.

    >>> mgreduce.count(np.array([0, np.nan, 2]))
    np.int64(2)
    """
    return _submit().reduce_one("count", **arguments)


@statistic(partial(recipes.count, nonzero=True))
@with_signature_of(argmin)
def count_nonzero(arguments: dict[str, Any]) -> Any:
    """The number of values that are not zero.

    >>> mgreduce.count_nonzero(np.array([[0, 5], [7, 2]]), axis=1)
    array([1, 2])
    """
    return _submit().reduce_one("count_nonzero", **arguments)


@nan_form_of(sum)
def nansum(arguments: dict[str, Any]) -> Any:
    """The sum over the given axes, skipping NaN.

    >>> mgreduce.nansum(np.array([[1, 2], [3, np.nan]]), axis=1, min_count=2)
    array([ 3., nan])
    """
    return _submit().reduce_one("nansum", **arguments)


@nan_form_of(prod)
def nanprod(arguments: dict[str, Any]) -> Any:
    """The product over the given axes, skipping NaN.

    >>> mgreduce.nanprod(np.array([2, np.nan, 4]))
    np.float64(8.0)
    """
    return _submit().reduce_one("nanprod", **arguments)


@nan_form_of(mean)
def nanmean(arguments: dict[str, Any]) -> Any:
    """The arithmetic mean over the given axes, skipping NaN and its weight.

    >>> mgreduce.nanmean(np.array([2, np.nan, 4]))
    np.float64(3.0)
    """
    return _submit().reduce_one("nanmean", **arguments)


@nan_form_of(var)
def nanvar(arguments: dict[str, Any]) -> Any:
    """The variance over the given axes, skipping NaN.

    >>> mgreduce.nanvar(np.array([2, np.nan, 6]))
    np.float64(4.0)
    """
    return _submit().reduce_one("nanvar", **arguments)


@nan_form_of(std)
def nanstd(arguments: dict[str, Any]) -> Any:
    """The standard deviation over the given axes, skipping NaN.

    >>> mgreduce.nanstd(np.array([2, np.nan, 6]))
    np.float64(2.0)
    """
    return _submit().reduce_one("nanstd", **arguments)


@nan_form_of(rms)
def nanrms(arguments: dict[str, Any]) -> Any:
    """The root of the mean squared magnitude over the given axes, skipping NaN.

    >>> mgreduce.nanrms(np.array([1, np.nan, -7]))
    np.float64(5.0)
    """
    return _submit().reduce_one("nanrms", **arguments)


@nan_form_of(skew)
def nanskew(arguments: dict[str, Any]) -> Any:
    """The skewness over the given axes, skipping NaN.

    >>> mgreduce.nanskew(np.array([0, 0, np.nan, 0, 0, 5]))
    np.float64(1.5)
    """
    return _submit().reduce_one("nanskew", **arguments)


@nan_form_of(kurtosis)
def nankurtosis(arguments: dict[str, Any]) -> Any:
    """The kurtosis over the given axes, skipping NaN.

    >>> mgreduce.nankurtosis(np.array([0, np.nan, 1]), fisher=False)
    np.float64(1.0)
    """
    return _submit().reduce_one("nankurtosis", **arguments)


@nan_form_of(cov)
def nancov(arguments: dict[str, Any]) -> Any:
    """The covariance over the given axes, of the pairs in which neither value is NaN.

    >>> mgreduce.nancov(np.array([1, 2, np.nan, 6]), np.array([2, 4, 9, np.nan]))
    np.float64(1.0)
    """
    return _pairs().reduce_pair("nancov", **arguments)


@nan_form_of(corr)
def nancorr(arguments: dict[str, Any]) -> Any:
    """Pearson's correlation over the given axes, of the pairs in which neither value is NaN.

    >>> mgreduce.nancorr(np.array([1, 2, np.nan, 6]), np.array([4, 2, 9, np.nan]))
    np.float64(-1.0)
    """
    return _pairs().reduce_pair("nancorr", **arguments)


@nan_form_of(min)
def nanmin(arguments: dict[str, Any]) -> Any:
    """The minimum over the given axes, skipping NaN.

    >>> mgreduce.nanmin(np.array([np.nan, 4, 2]))
    np.float64(2.0)
    """
    return _submit().reduce_one("nanmin", **arguments)


@nan_form_of(max)
def nanmax(arguments: dict[str, Any]) -> Any:
    """The maximum over the given axes, skipping NaN.

    >>> mgreduce.nanmax(np.array([np.nan, 4, 2]))
    np.float64(4.0)
    """
    return _submit().reduce_one("nanmax", **arguments)


@statistic(partial(recipes.position, largest=False), skips_nan=True)
def nanargmin(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    fill_value: int | None = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The index of the first minimum over the given axes, skipping NaN.

    >>> mgreduce.nanargmin(np.array([np.nan, 4, 2]))
    np.int64(2)
    """
    return _submit().reduce_one("nanargmin", **locals())


@statistic(partial(recipes.position, largest=True), skips_nan=True)
@with_signature_of(nanargmin)
def nanargmax(arguments: dict[str, Any]) -> Any:
    """The index of the first maximum over the given axes, skipping NaN.

    >>> mgreduce.nanargmax(np.array([[1, 5], [np.nan, np.nan]]), axis=1, fill_value=-1)
    array([ 1, -1])
    """
    return _submit().reduce_one("nanargmax", **arguments)


if not TYPE_CHECKING:  # A type checker can't follow this, and would find no name in it.
    __all__ = [*OF_ONE_ARRAY, *OF_TWO_ARRAYS]
