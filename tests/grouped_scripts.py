"""What people write with groups, for the tests of `accelerate` on CPU and GPU workers."""

import numpy as np


def weather(chunked, calendar="standard"):
    """Two years of days. `chunked` makes each variable's array from its values and chunks."""
    import xarray as xr

    rng, dims = np.random.default_rng(0), ("time", "lat", "lon")
    values = {name: rng.random((730, 4, 6), "f4") for name in ("tas", "pr")}
    values["pr"][::7, 0] = np.nan
    times = xr.date_range("2001-01-01", periods=730, calendar=calendar)
    variables = {name: (dims, chunked(each, (100, 4, 6))) for name, each in values.items()}
    return xr.Dataset(variables, {"time": times, "lat": [-45.0, -15, 15, 45]})


def anomalies(data, key="time.month"):
    groups = data.groupby(key)
    return groups - groups.mean()


def standardized(data):
    return anomalies(data).groupby("time.month") / data.groupby("time.month").std()


def against_a_computed_baseline(data):
    baseline = data.sel(time="2001").groupby("time.month").mean().compute()
    return data.groupby("time.month") - baseline


SCRIPTS = {
    "climatology": lambda d: d.tas.groupby("time.month").mean(),
    "seasons": lambda d: d.pr.groupby("time.season").std(),
    "days of the year": lambda d: d.pr.groupby("time.dayofyear").max(),
    "zones": lambda d: d.pr.groupby_bins("lat", [-90, -60, 0, 90]).mean(),
    "years": lambda d: d.resample(time="YS").mean(),
    "months": lambda d: d.pr.resample(time="MS").sum().groupby("time.month").mean(),
    "medians": lambda d: d.pr.resample(time="QS").median(),
    "first readings": lambda d: d.pr.resample(time="MS").first(),
    "hot days": lambda d: (d.tas > d.tas.quantile(0.9, "time")).resample(time="YS").sum(),
    "anomalies": lambda d: anomalies(d.tas).std("time"),
    "series of anomalies": lambda d: anomalies(d, "time.season").mean(("lat", "lon")),
    "standardized": lambda d: standardized(d.tas).max("time"),
    "baseline": lambda d: against_a_computed_baseline(d.tas).resample(time="YS").mean(),
}
