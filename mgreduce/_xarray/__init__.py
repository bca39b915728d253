"""Statistics of xarray's objects, for the accessor and for `accelerate`.

A *frame* has the coordinates and attributes of a result, and none of its values. *Codes* are each
element's group number. *Shares* are a quantile's `q`, from 0 to 1.
"""

# Under `accelerate`, importing xarray imports our modules, so it must come before any of them.
import xarray  # noqa: F401
