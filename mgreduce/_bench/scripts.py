"""Analyses as people write them in plain dask.array and xarray. None of them uses mgreduce.

`python scripts.py NAME FILES OUTPUT` runs one on stored weather, and pickles its result.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np


class Sample(NamedTuple):
    run: Callable[[Any], Any]  # Returns a computed result, or a tuple of them.
    # "flow" has the cubes u, v and w. "weather" is a Dataset of daily temp and rain.
    data: str


def _tails(flow: Any) -> Any:
    score = (flow.w - flow.w.mean()) / flow.w.std()
    return ((score < -1.25) | (score > 1.75)).mean(axis=2).compute()


def _fluxes(flow: Any) -> Any:
    u, v, w = (part - part.mean(axis=(1, 2))[:, None, None] for part in (flow.u, flow.v, flow.w))
    energy = (u**2 + v**2 + w**2) / 2
    return dask.compute(*(field.mean(axis=(1, 2)) for field in (u * w, v * w, energy)))


def _power_iteration(flow: Any) -> Any:
    """Four steps towards the largest eigenvalue of the diagonal matrix v."""
    vector = flow.u
    for _ in range(4):
        image = flow.v * vector
        [vector] = dask.persist(image / da.sqrt((image**2).sum()))
        estimate = (vector * flow.v * vector).sum().compute()
    return estimate, vector.max().compute()


def _weighted_mean(weather: Any) -> Any:
    area = np.cos(np.radians(weather.lat))
    return weather.rain.weighted(area).mean(["lon", "lat"]).compute()


def _largest_anomaly(weather: Any) -> Any:
    normal = weather.temp.groupby("time.month").mean("time")
    return abs(weather.temp.groupby("time.month") - normal).max("time").compute()


def _correlation_map(weather: Any) -> Any:
    import xarray as xr

    index = weather.temp.sel(lat=slice(0, None)).mean(["lat", "lon"])
    return xr.corr(weather.rain, index, dim="time").compute()


def _heavy_rain(weather: Any) -> Any:
    is_heavy = weather.rain > weather.rain.quantile(0.95, dim="time")
    return weather.rain.where(is_heavy).groupby("time.year").sum().compute()


SCRIPTS = {
    "projection": Sample(lambda f: f.v.mean(axis=0).compute(), "flow"),
    "overview": Sample(lambda f: dask.compute(f.w.sum(), f.w.var(), f.w.min(), f.w.max()), "flow"),
    "norm ratio": Sample(lambda f: (abs(f.w - f.u).sum() / abs(f.u).sum()).compute(), "flow"),
    "z-scores": Sample(_tails, "flow"),
    "fluxes": Sample(_fluxes, "flow"),
    "power iteration": Sample(_power_iteration, "flow"),
    "weighted mean": Sample(_weighted_mean, "weather"),
    "climatology": Sample(lambda w: w.rain.groupby("time.season").mean().compute(), "weather"),
    "anomalies": Sample(_largest_anomaly, "weather"),
    "quarterly means": Sample(lambda w: w.resample(time="QS").mean().compute(), "weather"),
    "correlation map": Sample(_correlation_map, "weather"),
    "heavy rain": Sample(_heavy_rain, "weather"),
    "roughness": Sample(lambda f: abs(da.diff(f.w, axis=1)).mean(axis=0).compute(), "flow"),
    "warmest week": Sample(
        lambda w: w.temp.rolling(time=7).mean().max("time").compute(), "weather"
    ),
    "water balance": Sample(
        lambda w: (w.rain - w.temp / 8).cumsum("time").max("time").compute(), "weather"
    ),
}


if __name__ == "__main__":
    import xarray as xr

    name, files, output = sys.argv[1:]
    stored = xr.open_zarr(files) if files.endswith(".zarr") else xr.open_mfdataset(files)
    Path(output).write_bytes(pickle.dumps(SCRIPTS[name].run(stored)))
