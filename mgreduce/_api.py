"""Everything public, which the package hands out on first use."""

from mgreduce._files import describe as describe
from mgreduce._files import open_volume as open_volume
from mgreduce._pipeline.arrays import to_host as to_host
from mgreduce._pipeline.cluster import local_cluster as local_cluster
from mgreduce._pipeline.distribute import distribute as distribute
from mgreduce._statistics.functions import public as _public
from mgreduce._statistics.several import explain as explain
from mgreduce._statistics.several import stats as stats
from mgreduce._statistics.sums import sum_fields as sum_fields
from mgreduce._statistics.sums import sum_many as sum_many
from mgreduce._statistics.sums import sum_packed as sum_packed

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
