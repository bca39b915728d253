"""dask.array's sum changes with the chunking. A reproducible one doesn't."""

import dask.array as da
import numpy as np

import mgreduce

random = np.random.default_rng(0)
values = random.normal(size=100_000) * 10.0 ** random.integers(-6, 6, 100_000)

print(f"{'chunk':>8}  {'dask.array':<22}  mgreduce")
for chunk in (100_000, 30_000, 7_000, 999):
    array = da.from_array(values, chunk)
    theirs, ours = array.sum().compute(), mgreduce.sum(array, reproducible=True).compute()
    print(f"{chunk:>8}  {float(theirs)!r:<22}  {float(ours)!r}")
