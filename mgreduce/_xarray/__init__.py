"""Statistics of xarray's objects, for the accessor and for `accelerate`."""

# Under `accelerate`, importing xarray imports this package's modules, so none may be half-way then.
import xarray  # noqa: F401
