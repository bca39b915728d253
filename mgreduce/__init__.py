"""Array reductions at memory speed, on one GPU, many, or none."""

from mgreduce._files import describe, open_volume
from mgreduce._pipeline.arrays import to_host
from mgreduce._pipeline.cluster import local_cluster
from mgreduce._pipeline.distribute import distribute
from mgreduce._statistics.functions import public as _public
from mgreduce._statistics.several import explain, stats
from mgreduce._statistics.sums import sum_fields, sum_many, sum_packed

sum = _public("sum")
prod = _public("prod")
mean = _public("mean")
var = _public("var")
std = _public("std")
rms = _public("rms")
min = _public("min")
max = _public("max")
argmin = _public("argmin")
argmax = _public("argmax")
average = _public("average")
ptp = _public("ptp")
any = _public("any")
all = _public("all")
count = _public("count")
count_nonzero = _public("count_nonzero")
nansum = _public("nansum")
nanprod = _public("nanprod")
nanmean = _public("nanmean")
nanvar = _public("nanvar")
nanstd = _public("nanstd")
nanrms = _public("nanrms")
nanmin = _public("nanmin")
nanmax = _public("nanmax")
nanargmin = _public("nanargmin")
nanargmax = _public("nanargmax")

__version__ = "0.1.0"
__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "average",
    "count",
    "count_nonzero",
    "describe",
    "distribute",
    "explain",
    "local_cluster",
    "max",
    "mean",
    "min",
    "nanargmax",
    "nanargmin",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanrms",
    "nanstd",
    "nansum",
    "nanvar",
    "open_volume",
    "prod",
    "ptp",
    "rms",
    "stats",
    "std",
    "sum",
    "sum_fields",
    "sum_many",
    "sum_packed",
    "to_host",
    "var",
]
