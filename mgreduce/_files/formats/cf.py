"""The CF conventions' attributes, as NetCDF, HDF5 and Zarr files carry them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.decoded import UNLIMITED, DecodedSource
from mgreduce._files.decoding import raw_advice
from mgreduce._files.errors import printable, setting_aside
from mgreduce._files.source import StoredArray

PACKING = ("scale_factor", "add_offset")
FILLS = ("_FillValue", "missing_value")
LIMITS = ("valid_range", "valid_min", "valid_max")
# These attributes name the variables that describe a variable, such as its coordinates.
REFERENCES = ("bounds", "climatology", "coordinates", "grid_mapping")
# For each CF attribute, other conventions' names for it, in lower case and with only their
# letters. Their formulas differ, as in whether the offset comes before the scale.
FOREIGN = {
    "scale_factor": (
        *("scale", "scalefactor", "scalingfactor", "slope"),
        *("bscale", "rescaleslope", "sclslope", "unitsi"),
    ),
    "add_offset": ("offset", "addoffset", "intercept", "bzero", "rescaleintercept", "sclinter"),
    "missing_value": ("fillvalue", "missingvalue", "nodata", "nodatavalue", "nodatavals"),
}
CF_NAME_OF = {foreign: name for name, group in FOREIGN.items() for foreign in group}
# Only MINC 1 has these attributes, and only MINC 2 this path.
MINC_ATTRIBUTES, MINC_IMAGE = ("signtype", "image-max"), r"minc-2\.0/image/\d+/image"
# The attributes of a grid mapping variable, which define a coordinate reference system.
PROJECTION = (
    "grid_mapping_name",
    "false_easting",
    "false_northing",
    "grid_north_pole_latitude",
    "grid_north_pole_longitude",
    "latitude_of_projection_origin",
    "longitude_of_central_meridian",
    "longitude_of_projection_origin",
    "standard_parallel",
    "straight_vertical_longitude_from_pole",
)
PLACING = ("axis", "bounds", "coordinates", "grid_mapping", "crs_wkt", *PROJECTION)
# Text that a Variable keeps, under the same names.
LABELS = ("units", "calendar", "long_name", "standard_name", "cell_methods", "positive")
ATTRIBUTES = (
    *(*PACKING, *FILLS, *LIMITS, *REFERENCES, *MINC_ATTRIBUTES),
    *(*LABELS, *PLACING, "_Unsigned"),
)
# No file has this attribute. The Zarr reader sets it where a fill value of 0 may mean missing.
ZERO_MAY_BE_MISSING = "zero may be missing"
# What NetCDF puts in a cell that was never written, if the variable has no _FillValue.
DEFAULT_FILLS = {
    **{"i1": -127, "i2": -32767, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u1": 255, "u2": 65535, "u4": 2**32 - 1, "u8": 2**64 - 2},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}

Attributes = Mapping[str, Any]
Limits = tuple[Any, Any]  # Each is a NumPy number, whose dtype matters, or None.


class UnmarkedFill(NamedTuple):
    """What a format leaves in unwritten cells, where no attribute calls it missing."""

    value: float
    # What to raise on reading it, if it does not become NaN.
    error: str
    # NetCDF's lies at the end of the dtype's range, so it becomes NaN if values are floats anyway.
    is_netcdf: bool


def is_wanted(key: str) -> bool:
    """Whether a reader should pass an attribute of this name to `apply_conventions`."""
    return key in ATTRIBUTES or _cf_name_of(key) is not None


def apply_conventions(
    path: Path | str,
    format_name: str,
    with_attributes: Sequence[tuple[Variable, Attributes]],
    refused: Mapping[str, str],
    unreadable: Mapping[str, str] | None = None,
) -> Contents:
    referenced = {
        (variable.name.rpartition("/")[0], name)
        for variable, attributes in with_attributes
        for key in REFERENCES
        for name in (text(attributes.get(key)) or "").split()
    }
    # Bounds need not repeat their coordinate's units.
    inherited = {
        (variable.name.rpartition("/")[0], text(attributes[key])): {
            label: attributes.get(label) for label in ("units", "calendar")
        }
        for variable, attributes in with_attributes
        for key in ("bounds", "climatology")
        if key in attributes
    }
    variables, failures = [], dict(unreadable or {})
    for variable, attributes in with_attributes:
        with setting_aside(variable.name, failures):
            group_and_name = variable.name.rpartition("/")[::2]
            stated = {**inherited.get(group_and_name, {}), **attributes}
            labels: dict[str, Any] = {key: text(stated.get(key)) for key in LABELS}
            labelled = replace(
                variable,
                **labels,
                auxiliary=variable.auxiliary or group_and_name in referenced,
                referenced=group_and_name in referenced,
                placing={key: attributes[key] for key in PLACING if key in attributes},
            )
            fill = _unmarked_fill(path, format_name, labelled, attributes)
            variables.append(_with_values(labelled, attributes, fill))
    return Contents(path, format_name, variables, refused, failures)


def _with_values(variable: Variable, attributes: Attributes, fill: UnmarkedFill | None) -> Variable:
    decode = partial(_decoded, variable.source, attributes, fill)
    try:
        source = decode(limited=False)
    except ValueError as error:
        return replace(variable, doubt=f"cannot be decoded: {error}")
    # CF allows a coordinate no missing values, and its range often lags behind appended records.
    is_limited = attributes.keys() & LIMITS and not variable.is_coordinate
    return replace(
        variable,
        source=source,
        doubt=next(_doubts(variable, attributes), None),
        within_valid_range=partial(decode, limited=True) if is_limited else None,
    )


def _unmarked_fill(
    path: Path | str, format_name: str, variable: Variable, attributes: Attributes
) -> UnmarkedFill | None:
    def error(meaning: str) -> str:
        return (
            f"{path}: variable '{variable.name}' holds {meaning}, which may also be data. If it "
            f"means missing, add it as the attribute missing_value. {raw_advice()}"
        )

    if ZERO_MAY_BE_MISSING in attributes and not (variable.is_coordinate or variable.referenced):
        return UnmarkedFill(0, error("0, its Zarr fill_value"), is_netcdf=False)
    dtype = variable.source.dtype
    fill = DEFAULT_FILLS.get(dtype.str[1:])
    if not format_name.startswith("NetCDF") or "_FillValue" in attributes or fill is None:
        return None
    # Bytes have too few values to spare one, so the NetCDF User's Guide assumes no fill for them.
    # A grid mapping is an integer that only carries attributes, and is seldom written.
    if dtype.itemsize == 1 or (dtype.kind != "f" and variable.referenced and not variable.axes):
        return None
    return UnmarkedFill(fill, error(f"{fill}, NetCDF's fill for unwritten cells"), is_netcdf=True)


def _doubts(variable: Variable, attributes: Attributes) -> Iterator[str]:
    is_minc = attributes.keys() & MINC_ATTRIBUTES or re.fullmatch(MINC_IMAGE, variable.name)
    if is_minc and variable.source.dtype.kind in "iu":
        yield "is a MINC image, whose sign and scaling are not read: convert it to NIfTI"
    for key in sorted(attributes.keys() - ATTRIBUTES):
        if not (cf_name := _cf_name_of(key)):
            continue
        numbers = _numbers(attributes[key])
        if cf_name == "missing_value":
            harmless = numbers if variable.is_coordinate else _fills(attributes)
        elif key in ("scale", "offset") and numbers.size > 1:
            continue  # Microscopy stores give a voxel's size and place under these names.
        else:
            harmless = [int(cf_name == "scale_factor"), *_numbers(attributes.get(cf_name))]
        # One of two equal attributes may be a float32.
        is_same = np.isclose(numbers[:, None], harmless, rtol=1e-7, atol=0).any(axis=1)
        if not (is_same | np.isnan(numbers)).all():
            yield (
                f"has {key}, which is no CF attribute, so its meaning is unknown: "
                f"if it means CF's {cf_name}, add that with the same value"
            )


def _cf_name_of(key: str) -> str | None:
    return CF_NAME_OF.get(re.sub("[^a-z]", "", str(key).lower()))


def text(attribute: Any) -> str | None:
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    return printable(attribute) or None if isinstance(attribute, str | bytes) else None


def _decoded(
    source: StoredArray, attributes: Attributes, fill: UnmarkedFill | None, *, limited: bool
) -> StoredArray:
    """The source with its attributes applied. The valid range is applied only if `limited`."""
    stored = source.dtype
    if stored.kind not in "iuf":
        return source
    packing = {key: _exactly(attributes, key, 1)[0] for key in PACKING if key in attributes}
    if not np.isfinite(list(packing.values())).all():
        raise ValueError(f"its {' and '.join(packing)} must be finite")
    scale, offset = float(packing.get("scale_factor", 1)), float(packing.get("add_offset", 0))
    limits = _limits(attributes) if limited else (None, None)
    meant = _intended_dtype(stored, attributes, limits)
    valid = _valid_range(limits, stored, meant, packing)
    missing = tuple(sorted(set(_as_stored(_fills(attributes), stored, meant))))
    is_scaled, suspect = scale != 1 or offset != 0, None
    is_float = is_scaled or missing or valid != UNLIMITED or stored.kind == "f"
    # With the other sign, a default fill is an ordinary number in the middle of the range.
    if fill and fill.value not in missing and meant == stored:
        if fill.is_netcdf and is_float:
            missing = (*missing, *_as_stored([fill.value], stored, meant))
        elif valid[0] <= fill.value <= valid[1]:
            suspect = (fill.value, fill.error)
    if is_scaled:
        dtype = np.result_type(np.float32, stored, *packing.values())
    elif missing or valid != UNLIMITED:
        dtype = stored if stored.kind == "f" else np.result_type(np.float32, stored)
    elif meant != stored or suspect:
        dtype = meant
    else:
        return source
    unsigned = None if meant == stored else meant.kind == "u"
    return DecodedSource(source, dtype, scale, offset, missing, unsigned, valid, suspect)


def _intended_dtype(stored: np.dtype, attributes: Attributes, limits: Limits) -> np.dtype:
    """The stored dtype, with the sign that the attributes give it."""
    said = str(text(mark := attributes.get("_Unsigned")) or mark).lower()
    kind = {"true": "u", "false": "i"}.get(said)
    low, high = limits
    # Before _Unsigned, a range such as 0 to 255 marked bytes as unsigned.
    if kind is None and stored == "i1" and low is not None and high is not None:
        is_packed = any(key in attributes for key in PACKING) and high.dtype.kind == "f"
        kind = "u" if low >= 0 and 127 < high <= 255 and not is_packed else None
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind != "f" else stored


def _limits(attributes: Attributes) -> Limits:
    if "valid_range" in attributes:
        low, high = _exactly(attributes, "valid_range", 2)
    else:
        low, high = (_exactly(attributes, k, 1)[0] if k in attributes else None for k in LIMITS[1:])
    return low, high


def _valid_range(
    limits: Limits, stored: np.dtype, meant: np.dtype, packing: Mapping[str, np.number]
) -> tuple[float, float]:
    """The limits as numbers to compare with the stored ones, once those have their sign."""
    valid = list(UNLIMITED)
    for end, limit in enumerate(limits):
        if limit is None or np.isnan(limit):
            continue
        with np.errstate(all="ignore"):
            if stored.kind == "f":
                valid[end] = float(stored.type(limit))
            elif _is_unpacked(limit, packing):
                scale, offset = packing.get("scale_factor", 1), packing.get("add_offset", 0)
                # Rounded as the values were, so that one on the limit stays valid.
                valid[end ^ int(scale < 0)] = float(np.rint((np.float64(limit) - offset) / scale))
            else:
                valid[end] = _recast(limit.item(), stored, meant)
    if valid[0] > valid[1]:
        raise ValueError(f"it runs from {limits[0]} to {limits[1]}, and so holds no value")
    if meant.kind != "f" and valid[0] <= np.iinfo(meant).min and valid[1] >= np.iinfo(meant).max:
        return UNLIMITED  # Nothing can lie outside, so integers stay integers.
    return valid[0], valid[1]


def _is_unpacked(limit: np.number, packing: Mapping[str, np.number]) -> bool:
    """CF wants limits in stored units, but some files give floats in the unpacked ones."""
    if not packing or limit.dtype.kind != "f":
        return False
    return limit.dtype == np.result_type(*packing.values()) or not float(limit).is_integer()


def _fills(attributes: Attributes) -> list[float]:
    return [n for key in FILLS if key in attributes for n in _numbers(attributes[key]).tolist()]


def _exactly(attributes: Attributes, key: str, count: int) -> np.ndarray:
    if (numbers := _numbers(attributes[key])).size != count:
        wanted = "one number" if count == 1 else f"{count} numbers"
        raise ValueError(f"{key} is {attributes[key]!r}, and not {wanted}")
    return numbers


def _numbers(attribute: Any) -> np.ndarray:
    """An attribute's numbers. Some writers give them as text, or give a word such as "N/A"."""
    numbers = np.ravel(attribute)
    if numbers.dtype.kind in "iuf":
        return numbers
    try:
        return np.empty(0) if attribute is None else numbers.astype(np.float64)
    except (TypeError, ValueError):
        return np.empty(0)


def _as_stored(fills: list[float], stored: np.dtype, meant: np.dtype) -> Iterable[float]:
    """The fill values as the file would hold them. NaN and what cannot be held are left out."""
    for fill in fills:
        if stored.kind == "f":
            with np.errstate(over="ignore"):
                rounded = float(stored.type(fill))
            if np.isfinite(rounded) or np.isinf(fill):
                yield rounded
        elif float(fill).is_integer():
            whole = _recast(int(fill), meant, stored)
            if np.iinfo(stored).min <= whole <= np.iinfo(stored).max:
                yield whole


def _recast(number: float, given: np.dtype, wanted: np.dtype) -> float:
    """The same bits as an integer of another sign. A number that `given` cannot hold stays."""
    if float(number).is_integer() and np.iinfo(given).min <= number <= np.iinfo(given).max:
        return np.array(number, given).view(wanted).item()
    return number
