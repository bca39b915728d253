"""Four statistics of each plane of a volume, from one pass over its chunks."""

import dask.array as da

import mgreduce

volume = da.arange(4 * 100 * 100, dtype="f4").reshape(4, 100, 100).rechunk((2, 50, 50))
lazy = mgreduce.stats(volume, ["min", "max", "mean", "std"], axis=(1, 2))

# Computed together, the four share their tasks.
[summary] = mgreduce.compute(lazy)
for name, values in summary.items():
    print(name, values.tolist())
