"""The mean and spread of each calendar month, from one read of ten years of daily fields."""

import dask.array as da
import numpy as np
import xarray as xr

import mgreduce
import mgreduce.xarray  # adds .mgreduce

# In place of xr.open_mfdataset(...).tas: a seasonal cycle, and weather on top of it.
days = xr.date_range("2010-01-01", "2019-12-31")
cycle = 285 - 10 * np.cos(2 * np.pi * (days.day_of_year.values - 15) / 365.25)
weather = da.random.default_rng(0).normal(0, 3, (len(days), 18, 36), chunks=(365, -1, -1))
tas = xr.DataArray(cycle[:, None, None] + weather, {"time": days}, ("time", "lat", "lon"), "tas")

lazy = tas.mgreduce.groupby("time.month").stats(["mean", "std"])
[climatology] = mgreduce.compute(lazy)

months = tas.compute().groupby("time.month")
xr.testing.assert_allclose(climatology, xr.Dataset({"mean": months.mean(), "std": months.std()}))

print("month  mean   std")
for month in climatology.month.values:
    own = climatology.sel(month=month).mean()
    print(f"{month:>5}  {own['mean']:.1f}  {own['std']:.1f}")
