"""Straight lines by least squares: `linregress` and `nanlinregress`."""

from typing import Any

from mgreduce._api.axes import Axis, SplitEvery
from mgreduce._api.formulas import LINE_PARTS
from mgreduce._api.pairs import reduce_pair
from mgreduce._api.signatures import with_signature_of
from mgreduce._backends.dispatch import Device


def linregress(
    x: Any,
    y: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    weights: Any = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> dict[str, Any]:
    """SciPy's `slope`, `intercept`, `rvalue` and `stderr` of `y` against `x`, as a dict.

    The arrays broadcast, and are read once if you compute lazy results together, with
    `mgreduce.compute`. All four results are NaN where `x` is constant, and `rvalue` is NaN where
    `y` is. A weight counts as that many repeats of its point, and `stderr` is NaN for two points or
    fewer.

    >>> line = mgreduce.linregress(np.arange(3), np.array([[1, 3, 5], [4, 4, 1]]), axis=1)
    >>> line["slope"], line["intercept"]
    (array([ 2. , -1.5]), array([1. , 4.5]))
    """
    return _fitted("linregress", **locals())


@with_signature_of(linregress)
def nanlinregress(arguments: dict[str, Any]) -> dict[str, Any]:
    """The least-squares line of `linregress`, through the pairs in which neither value is NaN.

    >>> mgreduce.nanlinregress(np.arange(4), np.array([1, 3, 5, np.nan]))["slope"]
    np.float64(2.0)
    """
    return _fitted("nanlinregress", **arguments)


def _fitted(name: str, x: Any, y: Any, **keywords: Any) -> dict[str, Any]:
    results = reduce_pair(name, x, y, out=None, returned=True, **keywords)
    return dict(zip(LINE_PARTS, results, strict=True))
