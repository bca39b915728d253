"""Importing this module adds `.mgreduce` to xarray's DataArray and Dataset."""

try:
    import xarray as xr
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'mgreduce.xarray needs xarray: run pip install "mgreduce[xarray]"',
        name=error.name,
    ) from error

from mgreduce._xarray.accessor import Accessor, ArrayAccessor

__all__: list[str] = []

xr.register_dataarray_accessor("mgreduce")(ArrayAccessor)
xr.register_dataset_accessor("mgreduce")(Accessor)
