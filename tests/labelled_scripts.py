"""Common lines of xarray, for the tests that run them on CPU workers and on GPU workers."""

import numpy as np
import pytest
from clusters import directly

import mgreduce

xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")

SPACE = "lat", "lon"


def cosines(d):
    return np.cos(np.deg2rad(d.lat))


SCRIPTS = {
    "mean": lambda d: d.tas.mean("time"),
    "sum with min_count": lambda d: d.pr.sum("time", min_count=72),
    "count": lambda d: d.count("time"),
    "standard score": lambda d: ((d.tas - d.tas.mean("time")) / d.tas.std("time", ddof=1)).max(),
    "median": lambda d: d[["tas", "pr"]].median("time"),
    "argmax": lambda d: d.tas.argmax("time"),
    "idxmax": lambda d: d.pr.idxmax("time"),
    "masked mean": lambda d: d.tas.where(d.pr > 0.5).mean(SPACE),
    "global mean": lambda d: d.tas.weighted(cosines(d)).mean(SPACE),
    "global spread": lambda d: d[["tas", "pr"]].weighted(cosines(d)).std(SPACE),
    "resident weights": lambda d: d.pr.weighted(d.area).sum(SPACE),
    "regional mean": lambda d: d.tas.sel(lat=slice(-30, 60)).weighted(cosines(d)).mean(SPACE),
    "coarsen": lambda d: d.tas.coarsen(lat=2, lon=4).mean(),
    "coarsen with a rest": lambda d: d.pr.coarsen(time=7, boundary="trim").sum(),
    "quantiles": lambda d: d.tas.quantile([0.1, 0.9], "time"),
    "hot days": lambda d: (d.tas > d.tas.quantile(0.9, "time")).resample(time="YS").sum(),
    "correlation map": lambda d: xr.corr(d.tas, d.pr.mean(SPACE), "time"),
    "covariance": lambda d: xr.cov(d.tas, d.pr, "time"),
    "pattern correlation": lambda d: xr.corr(d.tas, d.pr, SPACE, weights=cosines(d)),
    "point correlation": lambda d: xr.corr(d.tas, d.pr[:, 2, 3], "time"),
    "correlation with an index": lambda d: xr.corr(d.tas, np.sin(d.time.dt.month), "time"),
    "correlation with resident weights": lambda d: xr.corr(d.tas, d.pr, SPACE, weights=d.area),
    "weighted anomaly": lambda d: (d.tas - d.tas.mean("time")).weighted(cosines(d)).mean(SPACE),
    "masked weights": lambda d: d.tas.weighted(d.area.where(d.area > 0.3).fillna(0)).std(SPACE),
    "sum of weights": lambda d: d.pr.weighted(cosines(d)).sum_of_weights(SPACE),
    "weights first": lambda d: xr.dot(cosines(d), d.tas),
    "projection": lambda d: xr.dot(d.tas, cosines(d)),
    "a stack of masks": lambda d: xr.dot(d.tas, d.lat > xr.DataArray([-30, 0, 30], dims="mask")),
    "trend": lambda d: d.pr.polyfit("time", 1).polyfit_coefficients * 1e17,
    "wettest five months": lambda d: d.pr.rolling(time=5).sum().resample(time="YS").max(),
    "months to half the rain": lambda d: (d.pr.cumsum("time") < d.pr.sum("time") / 2).mean(),
    "smoothed fields": lambda d: (
        d[["tas", "pr"]].rolling(time=7, center=True, min_periods=4).mean()
    ),
    "spread over more than a chunk": lambda d: d.tas.rolling(time=24).std(ddof=1).max("time"),
    "position in a window": lambda d: d.pr.rolling(time=4, min_periods=1).argmax().mean("time"),
    "box filter": lambda d: d.pr.rolling(time=3, lon=3, min_periods=5).mean().max("time"),
    "records": lambda d: (d.tas == d.tas.cumulative("time").max()).sum("time"),
}


def climate():
    """A Dataset in NumPy's arrays. Some values of `pr` are missing."""
    rng = np.random.default_rng(0)
    tas, pr = rng.random((2, 72, 6, 8), "f4")
    pr[rng.random(pr.shape) < 0.02] = np.nan
    variables = {
        "tas": (("time", *SPACE), tas, {"units": "K"}),
        "pr": (("time", *SPACE), pr),
        "area": (SPACE, rng.random((6, 8))),
    }
    times = pd.date_range("2001", periods=72, freq="MS")
    return xr.Dataset(variables, {"time": times, "lat": np.linspace(-75, 75, 6), "lon": range(8)})


def skip_if_padding_counts_in_positions():
    """An xarray that numbers a window's padding too is left to compute its positions itself."""
    if xr.DataArray([1.0, 1.0]).rolling(dim_0=2, min_periods=1).argmax()[0]:
        pytest.skip("this xarray counts a window's padding in argmax")


def assert_script_is_direct(name):
    if name == "position in a window":
        skip_if_padding_counts_in_positions()
    script, data = SCRIPTS[name], climate()
    resident = mgreduce.distribute(data.chunk(time=18))
    with mgreduce.accelerate(strict=True) as report, directly():
        found = script(resident).compute()
    assert report.left == []
    xr.testing.assert_allclose(found.as_numpy(), script(data), rtol=2e-5, atol=1e-6)
