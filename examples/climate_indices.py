"""Each year's warmest month of anomalies, wettest five days and longest dry spell."""

import dask.array as da
import numpy as np
import xarray as xr

import mgreduce
import mgreduce.xarray  # adds .mgreduce

# In place of xr.open_mfdataset(...): six years of daily weather, with three events planted in it.
days = xr.date_range("2015-01-01", "2020-12-31")
time = xr.DataArray(days, {"time": days})
rng, shape, chunks = da.random.default_rng(0), (len(days), 12, 24), (200, -1, -1)
dims = ("time", "lat", "lon")


def during(first, last):
    return (time >= np.datetime64(first)) & (time <= np.datetime64(last))


cycle = 285 - 10 * np.cos(2 * np.pi * (time.dt.dayofyear - 15) / 365.25)
heat_wave = 6 * during("2018-07-01", "2018-07-30")
tas = cycle + heat_wave + xr.DataArray(rng.normal(0, 2, shape, chunks=chunks), dims=dims)
showers = xr.DataArray(rng.exponential(3, shape, chunks=chunks), {"time": days}, dims)
pr = showers.where(~during("2016-05-01", "2016-06-09"), 0)  # a drought of 40 days
pr = pr.where(~during("2019-10-01", "2019-10-05"), 50)  # a storm of 250 mm

# This is plain xarray, but for run_lengths, which xarray lacks.
with mgreduce.accelerate(strict=True):
    months = tas.groupby("time.month")
    anomalies = months - months.mean()
    daily = xr.Dataset(
        {
            "warmest_30_days": anomalies.rolling(time=30, center=True).mean(),
            "wettest_5_days": pr.rolling(time=5).sum(),
            "longest_dry_spell": (pr < 1).mgreduce.run_lengths("time"),
        }
    )
    indices = daily.groupby("time.year").max().mean(["lat", "lon"]).compute()

print("year  warmest 30 days (K)  wettest 5 days (mm)  longest dry spell (days)")
for year, warm, wet, dry in indices.to_dataframe().itertuples():
    print(f"{year}  {warm:19.1f}  {wet:19.1f}  {dry:24.1f}")
