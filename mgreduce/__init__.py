"""Array reductions at memory speed, on one GPU, many, or none."""

from mgreduce._files import open_volume
from mgreduce._pipeline.arrays import to_host
from mgreduce._pipeline.cluster import local_cluster
from mgreduce._statistics.sums import sum

__version__ = "0.1.0"
__all__ = ["local_cluster", "open_volume", "sum", "to_host"]
