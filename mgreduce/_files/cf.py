"""The CF conventions' attributes, as NetCDF, HDF5 and Zarr files carry them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.cf_placing import PLACING
from mgreduce._files.contents import Contents, ValidRange, Variable
from mgreduce._files.contiguous import ContiguousSource
from mgreduce._files.decoded import UNLIMITED, DecodedRun, DecodedSource
from mgreduce._files.errors import printable, setting_aside
from mgreduce._files.source import StoredArray

PACKING = ("scale_factor", "add_offset")
FILLS = ("_FillValue", "missing_value")
LIMITS = ("valid_range", "valid_min", "valid_max")
# Each lists the variables that serve its owner.
REFERENCES = ("bounds", "climatology", "coordinates", "grid_mapping")
# Other conventions' scales, offsets and fills, with the value that changes nothing, if any.
FOREIGN: dict[str, Any] = {
    **dict.fromkeys(("unitSI", "scaling_factor", "ScaleFactor", "Slope"), 1),
    **dict.fromkeys(("Offset", "Intercept"), 0),
    **dict.fromkeys(("FillValue", "MissingValue")),
}
# Only MINC 1 has these attributes, and only MINC 2 this path.
MINC_ATTRIBUTES, MINC_IMAGE = ("signtype", "image-max"), r"minc-2\.0/image/\d+/image"
# Text that a Variable keeps, under the same names.
LABELS = ("units", "calendar", "long_name", "standard_name", "cell_methods", "positive")
ATTRIBUTES = (
    *(*PACKING, *FILLS, *LIMITS, *REFERENCES, *FOREIGN, *MINC_ATTRIBUTES),
    *(*LABELS, *PLACING, "_Unsigned"),
)
# What NetCDF puts in a cell that was never written, if the variable has no _FillValue.
DEFAULT_FILLS = {
    **{"i1": -127, "i2": -32767, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u1": 255, "u2": 65535, "u4": 2**32 - 1, "u8": 2**64 - 2},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}

Attributes = Mapping[str, Any]
Limits = tuple[Any, Any]  # Each is a NumPy number, whose dtype matters, or None.


def apply_conventions(
    path: Path | str,
    format_name: str,
    found: Sequence[tuple[Variable, Attributes]],
    refused: Mapping[str, str],
    unreadable: Mapping[str, str] | None = None,
) -> Contents:
    serving = {
        (variable.name.rpartition("/")[0], name)
        for variable, attributes in found
        for key in REFERENCES
        for name in (text(attributes.get(key)) or "").split()
    }
    # Bounds need not repeat their coordinate's units.
    inherited = {
        (variable.name.rpartition("/")[0], text(attributes[key])): {
            label: attributes.get(label) for label in ("units", "calendar")
        }
        for variable, attributes in found
        for key in ("bounds", "climatology")
        if key in attributes
    }
    variables, failures = [], dict(unreadable or {})
    for variable, attributes in found:
        with setting_aside(variable.name, failures):
            stored, suspect = variable.source, None
            # Bytes have too few values to spare one, so NetCDF's readers assume no fill for them.
            if format_name.startswith("NetCDF") and stored.dtype.itemsize > 1:
                attributes, suspect = _with_default_fill(path, variable, attributes)
            decode = partial(decoded, stored, attributes, suspect=suspect)
            limits = " and ".join(key for key in LIMITS if key in attributes)
            place = variable.name.rpartition("/")[::2]
            stated = {**inherited.get(place, {}), **attributes}
            labels: dict[str, Any] = {key: text(stated.get(key)) for key in LABELS}
            labelled = replace(
                variable,
                source=decode(),
                **labels,
                auxiliary=variable.auxiliary or place in serving,
                referenced=place in serving,
                placing={key: attributes[key] for key in PLACING if key in attributes},
                unapplied=tuple(_unapplied(variable, attributes)),
                valid_range=ValidRange(limits, partial(decode, limited=True)) if limits else None,
            )
            variables.append(labelled)
    return Contents(path, format_name, variables, refused, failures)


def _with_default_fill(
    path: Path | str, variable: Variable, attributes: Attributes
) -> tuple[Attributes, tuple[float, str] | None]:
    """In floats it is missing. In integers it may be data, such as a saturated pixel."""
    dtype = variable.source.dtype
    if "_FillValue" in attributes or (fill := DEFAULT_FILLS.get(dtype.str[1:])) is None:
        return attributes, None
    if dtype.kind == "f":
        return {**attributes, "_FillValue": fill}, None
    warning = (
        f"{printable(path)}: variable '{variable.name}' stores {fill}, NetCDF's default fill for "
        "cells never written, which is read as data: set its _FillValue if it means missing"
    )
    return attributes, (fill, warning)


def _unapplied(variable: Variable, attributes: Attributes) -> Iterator[str]:
    is_minc = attributes.keys() & MINC_ATTRIBUTES or re.fullmatch(MINC_IMAGE, variable.name)
    if is_minc and variable.source.dtype.kind in "iu":
        yield "is a MINC image, whose sign and scaling are not applied: convert it to NIfTI"
    for key in sorted(FOREIGN.keys() & attributes.keys()):
        numbers = _numbers(attributes[key])
        harmless = _fills(attributes) if FOREIGN[key] is None else [FOREIGN[key]]
        if not (np.isin(numbers, harmless) | np.isnan(numbers)).all():
            yield f"has {key}, which is no CF attribute and is not applied"


def text(attribute: Any) -> str | None:
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    return printable(attribute) or None if isinstance(attribute, str | bytes) else None


def decoded(
    source: StoredArray,
    attributes: Attributes,
    *,
    limited: bool = False,
    suspect: tuple[float, str] | None = None,
) -> StoredArray:
    """With `limited`, values outside the valid range are missing too."""
    stored = source.dtype
    if stored.kind not in "iuf":
        return source
    packing = {key: _counted(attributes, key, 1)[0] for key in PACKING if key in attributes}
    if not np.isfinite(list(packing.values())).all():
        raise ValueError(f"its {' and '.join(packing)} must be finite")
    scale, offset = float(packing.get("scale_factor", 1)), float(packing.get("add_offset", 0))
    limits = _limits(attributes) if limited else (None, None)
    meant = _meant_dtype(stored, attributes, limits)
    valid = _valid(limits, stored, meant, packing)
    missing = tuple(sorted(set(_as_stored(_fills(attributes), stored, meant))))
    if suspect and (
        suspect[0] in missing or not valid[0] <= _recast(suspect[0], stored, meant) <= valid[1]
    ):
        suspect = None
    if scale != 1 or offset != 0:
        dtype = np.result_type(np.float32, stored, *packing.values())
    elif missing or valid != UNLIMITED:
        dtype = stored if stored.kind == "f" else np.result_type(np.float32, stored)
    elif meant != stored or suspect:
        dtype = meant
    else:
        return source
    unsigned = None if meant == stored else meant.kind == "u"
    decoding = (dtype, scale, offset, missing, unsigned, valid, suspect)
    if dtype == stored and isinstance(source, ContiguousSource):
        return DecodedRun(source, *decoding)
    return DecodedSource(source, *decoding)


def _meant_dtype(stored: np.dtype, attributes: Attributes, limits: Limits) -> np.dtype:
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
        low, high = _counted(attributes, "valid_range", 2)
    else:
        low, high = (_counted(attributes, k, 1)[0] if k in attributes else None for k in LIMITS[1:])
    return low, high


def _valid(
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
        raise ValueError(f"its valid range, from {limits[0]} to {limits[1]}, holds no value")
    return valid[0], valid[1]


def _is_unpacked(limit: np.number, packing: Mapping[str, np.number]) -> bool:
    """CF wants limits in stored units, but some files give floats in the unpacked ones."""
    if not packing or limit.dtype.kind != "f":
        return False
    return limit.dtype == np.result_type(*packing.values()) or not float(limit).is_integer()


def _fills(attributes: Attributes) -> list[float]:
    return [n for key in FILLS if key in attributes for n in _numbers(attributes[key]).tolist()]


def _counted(attributes: Attributes, key: str, count: int) -> np.ndarray:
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
    """The fill values as the file would hold them. NaN needs no replacing."""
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
