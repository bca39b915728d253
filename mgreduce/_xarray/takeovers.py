"""The methods and functions of xarray that `accelerate` takes over.

A name that a version of xarray lacks is skipped, and Dask's reductions below it are still taken.
"""

import importlib
from functools import partial

import xarray as xr
from xarray.core import duck_array_ops

from mgreduce._accelerate.takeover import Takeover
from mgreduce._xarray import group_takeovers, joint_takeovers, rolling_takeovers, single_takeovers
from mgreduce._xarray.trends import polyfit_takeover

# The methods that `Weighted` applies to each variable, by the public method that chooses them.
_OF_WEIGHTED = {
    **{name: f"_weighted_{name}" for name in ("sum", "mean", "var", "std")},
    **{name: f"_{name}" for name in ("sum_of_weights", "sum_of_squares")},
}


def takeovers() -> list[Takeover]:
    rows = [
        *group_takeovers.takeovers(),
        Takeover(duck_array_ops, "count", "count", single_takeovers.count),
        Takeover(xr.Variable, "quantile", "quantile", single_takeovers.quantile),
        Takeover(xr.Variable, "coarsen", "coarsen", single_takeovers.coarsen),
        Takeover(xr, "dot", "dot", joint_takeovers.dot),
    ]
    for name in "cov", "corr":
        rows.append(Takeover(xr, name, name, partial(joint_takeovers.of_pair, name)))
    for extreme in "min", "max":
        name, function = f"idx{extreme}", partial(single_takeovers.label_of_extreme, extreme)
        rows.append(Takeover(xr.DataArray, name, name, function))
    # xarray has moved this module, but always keeps it beside that of `dot`.
    nanops = importlib.import_module(xr.dot.__module__.rpartition(".")[0] + ".nanops")
    rows.append(Takeover(nanops, "nansum", "nansum", single_takeovers.nansum))

    # The classes of `weighted` and `rolling` aren't public, so we take them from samples.
    array = xr.DataArray([0], dims="x", name="sample")
    for sample in array, array.to_dataset():
        weighted, rolling = type(sample.weighted(array)), type(sample.rolling(x=1))
        for name, method in _OF_WEIGHTED.items():
            function = partial(joint_takeovers.weighted, name)
            rows.append(Takeover(weighted, method, f"weighted.{name}", function))
        quantile = joint_takeovers.weighted_quantile
        rows.append(Takeover(weighted, "_weighted_quantile", "weighted.quantile", quantile))
        rows += rolling_takeovers.takeovers(rolling)
        rows.append(Takeover(type(sample), "polyfit", "polyfit", polyfit_takeover))
        rows += [Takeover.never(type(sample), n, n) for n in ("curvefit", "rank")]
    return rows
