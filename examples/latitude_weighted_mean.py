"""The area-weighted mean of a climate field, in which land is NaN.

python examples/latitude_weighted_mean.py ocean.nc sst
"""

import argparse

import numpy as np
import xarray as xr

import mgreduce.xarray  # noqa: F401  (adds .mgreduce)

parser = argparse.ArgumentParser(description="Average a field over lat and lon.")
parser.add_argument("path", help="a NetCDF file")
parser.add_argument("variable")
parser.add_argument("--lat", default="lat", help="the latitude dimension")
parser.add_argument("--lon", default="lon", help="the longitude dimension")
arguments = parser.parse_args()

with xr.open_dataset(arguments.path, chunks={}) as dataset:
    field = dataset[arguments.variable]
    area = np.cos(np.deg2rad(field[arguments.lat]))  # cells shrink towards the poles
    mean = field.mgreduce.mean((arguments.lat, arguments.lon), weights=area)
    print(mean.values.tolist())
