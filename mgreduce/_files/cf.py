"""The CF conventions' attributes, as NetCDF, HDF5 and Zarr files carry them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.errors import printable, setting_aside
from mgreduce._files.source import Source

PACKING = ("scale_factor", "add_offset")
FILLS = ("_FillValue", "missing_value")
# Each lists the variables that serve its owner.
REFERENCES = ("bounds", "climatology", "coordinates", "grid_mapping")
ATTRIBUTES = (*PACKING, *FILLS, *REFERENCES, "_Unsigned", "units", "calendar")

Attributes = Mapping[str, Any]


def apply_conventions(
    path: Path,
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
    variables, failures = [], dict(unreadable or {})
    for variable, attributes in found:
        with setting_aside(variable.name, failures):
            labelled = replace(
                variable,
                source=decoded(variable.source, attributes),
                units=text(attributes.get("units")),
                calendar=text(attributes.get("calendar")),
                auxiliary=variable.auxiliary or variable.name.rpartition("/")[::2] in serving,
            )
            variables.append(labelled)
    return Contents(path, format_name, variables, refused, failures)


def text(attribute: Any) -> str | None:
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    return printable(attribute) or None if isinstance(attribute, str | bytes) else None


def decoded(source: Source, attributes: Attributes) -> Source:
    stored = source.dtype
    if stored.kind not in "iuf":
        return source
    unsigned = stored.kind == "i" and (text(attributes.get("_Unsigned")) or "").lower() == "true"
    packing = {key: _numbers(attributes[key]) for key in PACKING if key in attributes}
    for key, numbers in packing.items():
        if numbers.size != 1 or not np.isfinite(numbers).all():
            raise ValueError(f"{key} is {attributes[key]!r}, and not one finite number")
    scale = float(packing["scale_factor"][0]) if "scale_factor" in packing else 1
    offset = float(packing["add_offset"][0]) if "add_offset" in packing else 0
    fills = [n for key in FILLS if key in attributes for n in _numbers(attributes[key]).tolist()]
    missing = tuple(sorted(set(_as_stored(fills, stored, unsigned))))
    if scale != 1 or offset != 0:
        dtype = np.result_type(np.float32, stored, *(n.dtype for n in packing.values()))
    elif missing:
        dtype = stored if stored.kind == "f" else np.result_type(np.float32, stored)
    elif unsigned:
        dtype = np.dtype(f"u{stored.itemsize}")
    else:
        return source
    return DecodedSource(source, dtype, scale, offset, missing, unsigned)


def _numbers(attribute: Any) -> np.ndarray:
    """An attribute's numbers. Some writers give them as text, or give a word such as "N/A"."""
    numbers = np.ravel(attribute)
    if numbers.dtype.kind in "iuf":
        return numbers
    try:
        return np.empty(0) if attribute is None else numbers.astype(np.float64)
    except (TypeError, ValueError):
        return np.empty(0)


def _as_stored(fills: list[float], stored: np.dtype, unsigned: bool) -> Iterable[float]:
    """The fill values as the file would hold them. NaN needs no replacing."""
    for fill in fills:
        if stored.kind == "f":
            with np.errstate(over="ignore"):
                rounded = float(stored.type(fill))
            if np.isfinite(rounded) or np.isinf(fill):
                yield rounded
        elif float(fill).is_integer():
            limits = np.iinfo(stored)
            if unsigned and limits.max < fill < 2**limits.bits:
                fill -= 2**limits.bits
            if limits.min <= fill <= limits.max:
                yield int(fill)
