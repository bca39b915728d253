"""Writes the small, made-up files that the guide uses into the current folder.

python examples/make_sample_data.py
"""

from pathlib import Path

import numpy as np
import tifffile
import xarray as xr

YEARS = (2016, 2017, 2018)
CELL_CENTRES = [(8, 12, 12), (10, 46, 20), (16, 32, 48)]
random = np.random.default_rng(0)


def write_weather() -> None:
    """Three years of days, with a drought in 2016, a storm in 2017 and a heat wave in 2018."""
    days = xr.date_range(f"{YEARS[0]}-01-01", f"{YEARS[-1]}-12-31")
    grid = {"time": days, "lat": [0.0, 60.0], "lon": np.arange(0.0, 360, 30)}
    shape = tuple(map(len, grid.values()))
    tas = xr.DataArray(random.normal(0, 1, shape), grid, attrs={"units": "K"})
    tas += 295 - tas.lat / 2 - 10 * np.cos(2 * np.pi * (tas.time.dt.dayofyear - 15) / 365.25)
    tas.loc["2018-07-01":"2018-07-30"] += 6
    pr = xr.DataArray(1 + random.exponential(2, shape), grid, attrs={"units": "mm"})
    pr.loc["2016-05-01":"2016-06-09"] = 0
    pr.loc["2017-10-01":"2017-10-05"] = 50
    weather = xr.Dataset({"tas": tas, "pr": pr}).astype("f4")
    weather.loc[{"lat": 60, "lon": 0}] = np.nan  # one cell has no data
    for year in YEARS:
        weather.sel(time=str(year)).to_netcdf(f"weather_{year}.nc")


def write_stack() -> None:
    """Three round cells, each brighter than the last, with shot noise and a few hot pixels."""
    labels = np.zeros((24, 64, 64), np.uint16)
    for label, centre in enumerate(CELL_CENTRES, 1):
        offsets = np.moveaxis(np.indices(labels.shape), 0, -1) - centre
        labels[np.linalg.norm(offsets, axis=-1) <= 6] = label
    image = random.poisson(20 + 100 * labels).astype(np.uint16)
    image[0, 5, ::16] = 65535
    for name, values in {"stack.tif": image, "cells.tif": labels}.items():
        tifffile.imwrite(name, values, imagej=True, metadata={"axes": "ZYX"})


def write_frames() -> None:
    """Diffraction frames of 10,000 electrons. A particle in frames 40 to 59 scatters a quarter."""
    radius = np.hypot(*np.indices((48, 48)) - 24)
    beam, ring = radius < 8, (radius >= 14) & (radius < 22)
    scattered = np.zeros((100, 1, 1))
    scattered[40:60] = 0.25
    shares = (1 - scattered) * beam / beam.sum() + scattered * ring / ring.sum()
    frames = random.poisson(10_000 * shares).astype(np.uint16)
    frames[:, 3, 40] = 900  # a stuck pixel
    np.save("frames.npy", frames)


for name in "stack.tif", "cells.tif", "frames.npy", *(f"weather_{year}.nc" for year in YEARS):
    if Path(name).exists():
        raise SystemExit(f"{name} exists already. Run this in an empty folder.")
write_weather()
write_stack()
write_frames()
