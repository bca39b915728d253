"""HDF5, and NetCDF 4, which is HDF5 with named dimensions. h5py reads both."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.errors import printable, setting_aside
from mgreduce._files.formats import cf
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.formats.hdf5 import nexus
from mgreduce._files.formats.hdf5.index import encoding_of
from mgreduce._files.formats.hdf5.links import filters_of, find_datasets, virtual_sources_of
from mgreduce._files.formats.hdf5.source import Hdf5Source
from mgreduce._files.keyword_spelling import raw_keywords
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SMALLEST_USER_BLOCK = 512
NETCDF_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# NetCDF puts this before the name of a variable that is named like a dimension, but is not its
# coordinate.
NETCDF_NAME_PREFIX = "_nc4_non_coord_"


def is_hdf5(path: Path) -> bool:
    """Looks for the signature, which may follow a user block whose size is a power of two."""
    with path.open("rb") as file:
        position = 0
        while head := file.read(len(SIGNATURE)):
            if head == SIGNATURE:
                return True
            position = file.seek(max(SMALLEST_USER_BLOCK, 2 * position))
    return False


def read_hdf5(path: Path) -> Contents:
    h5py = import_for(path, "h5py")
    stamp = Stamp.of(path)
    with h5py.File(path, "r") as file:
        datasets, unreadable = find_datasets(h5py, file)
        # HDF5 shares the handle of a writer in this process, whose latest values lie in buffers
        # that a read of the file's bytes would miss.
        if file.mode == "r+":
            for written in (*datasets.values(), file):
                written.flush()
            stamp = Stamp.of(path)
        dimensions = _dimensions(h5py, datasets)
        is_netcdf = "_NCProperties" in file.attrs or any(
            "_Netcdf4Dimid" in dataset.attrs or _is_bare_dimension(dataset)
            for dataset in datasets.values()
        )
        shapes = _netcdf_shapes(datasets, dimensions) if is_netcdf else {}
        signal = None if is_netcdf else nexus.default_signal(file, datasets)
        variables, refused, seen = [], {}, set()
        for link, dataset in datasets.items():
            if _is_bare_dimension(dataset):
                continue
            name = link.replace(NETCDF_NAME_PREFIX, "")
            with setting_aside(name, unreadable):
                if reason := _refusal(dataset.dtype):
                    refused[name] = reason
                    continue
                if dataset.external:
                    unreadable[name] = (
                        f"keeps its data in raw files: open those with {raw_keywords()}"
                    )
                    continue
                source = _source(h5py, stamp, dataset, shapes.get(link, dataset.shape))
                axes = _axes(dataset, dimensions[link])
                unlimited = tuple(i for i, most in enumerate(dataset.maxshape) if most is None)
                auxiliary = dataset.id in seen or dataset.is_scale
                seen.add(dataset.id)
                attributes = {k: dataset.attrs[k] for k in dataset.attrs if cf.is_wanted(k)}
                if is_netcdf and _has_unwritten_integers(dataset, source.shape, attributes):
                    attributes["_FillValue"] = cf.DEFAULT_FILLS[source.dtype.str[1:]]
                variable = Variable(
                    name, source, axes, dataset.chunks, auxiliary=auxiliary, unlimited=unlimited
                )
                variables.append((variable, attributes))
    format_name = "NetCDF 4" if is_netcdf else "HDF5"
    contents = cf.apply_conventions(path, format_name, variables, refused, unreadable)
    has_signal = signal in datasets or signal in unreadable
    return replace(contents, marked=signal if has_signal else None)


def _refusal(dtype: np.dtype) -> str | None:
    if dtype.hasobject or dtype.shape or dtype.kind == "S":
        return "holds text or objects, not numbers"
    if dtype.kind == "V" and not dtype.names:
        return "holds opaque or pickled bytes, not numbers"
    return None


def _source(h5py: Any, stamp: Stamp, dataset: Any, shape: tuple[int, ...]) -> StoredArray:
    if Path(dataset.file.filename) != stamp.path:  # Reached through an external link.
        stamp = Stamp.of(Path(dataset.file.filename).resolve())
    dtype = dataset.dtype
    if dtype.kind in "iuf":
        dtype = np.dtype(dtype.str)  # Without h5py's notes on enumerations.
    properties = dataset.id.get_create_plist()
    # HDF5 also has numbers of odd widths, which it converts on reading.
    as_stored = dataset.id.get_type() == h5py.h5t.py_create(dtype)
    # A writer in this process keeps its later changes in HDF5's buffers, where only h5py sees them.
    as_stored = as_stored and dataset.file.mode == "r"
    is_contiguous = properties.get_layout() == h5py.h5d.CONTIGUOUS and dataset.id.get_storage_size()
    if as_stored and is_contiguous and shape == dataset.shape:
        return ContiguousSource(stamp, dataset.id.get_offset(), shape, dtype, "C")
    files, filters = (
        virtual_sources_of(h5py, dataset) if dataset.is_virtual else ([], filters_of(dataset))
    )
    encoding = encoding_of(dataset, dtype) if as_stored else None
    linked = tuple(map(Stamp.of, files))
    return Hdf5Source(
        stamp, dataset.name, shape, native(dtype), dataset.chunks, filters, encoding, linked
    )


def _has_unwritten_integers(dataset: Any, shape: tuple[int, ...], attributes: Any) -> bool:
    """Whether the layout proves that some cells hold NetCDF's default fill and are no data."""
    if dataset.dtype.kind not in "iu" or "_FillValue" in attributes or not shape or 0 in shape:
        return False
    if shape != dataset.shape:
        return True
    if dataset.fillvalue != cf.DEFAULT_FILLS[dataset.dtype.str[1:]]:
        return False
    if not dataset.chunks:
        return not (dataset.is_virtual or dataset.id.get_storage_size())
    counts = (-(-length // step) for length, step in zip(shape, dataset.chunks, strict=True))
    return dataset.id.get_num_chunks() < math.prod(counts)


def _is_bare_dimension(dataset: Any) -> bool:
    return (cf.text(dataset.attrs.get("NAME")) or "").startswith(NETCDF_BARE_DIMENSION)


def _dimensions(h5py: Any, datasets: dict[str, Any]) -> dict[str, list[str | None]]:
    """For each axis of each dataset, the full name of the dimension scale attached to it."""
    scales = [dataset for dataset in datasets.values() if dataset.is_scale]
    # To name an attached scale, HDF5 would search the whole file each time.
    names = {
        scale.id: scale.name
        for scale in scales
        if scale.file.id.links.get_info(h5py.h5i.get_name(scale.id)).type == h5py.h5l.TYPE_HARD
    }
    numbered = {
        int(scale.attrs["_Netcdf4Dimid"]): scale.name
        for scale in scales
        if "_Netcdf4Dimid" in scale.attrs
    }

    def attached(axis: Any) -> str | None:
        try:
            return names.get((scale := axis[0]).id) or scale.name if len(axis) else None
        except (KeyError, RuntimeError):  # The scale was deleted, or left behind by a copy.
            return None

    def along(dataset: Any) -> Iterable[str | None]:
        if not dataset.is_scale:
            return map(attached, dataset.dims)
        if dataset.ndim == 1:
            return [dataset.name]
        # A scale can have no scales attached, so NetCDF lists its dimensions by number.
        return map(numbered.get, dataset.attrs.get("_Netcdf4Coordinates", [-1] * dataset.ndim))

    return {link: [n and printable(n) for n in along(d)] for link, d in datasets.items()}


def _axes(dataset: Any, dimensions: list[str | None]) -> tuple[str | None, ...]:
    labels = [cf.text(label) for label in np.ravel(dataset.attrs.get("DIMENSION_LABELS", []))]
    if len(labels) != dataset.ndim:
        labels = [None] * dataset.ndim
    return tuple(
        label or (dimension and dimension.rpartition("/")[2])
        for label, dimension in zip(labels, dimensions, strict=True)
    )


def _netcdf_shapes(
    datasets: dict[str, Any], dimensions: dict[str, list[str | None]]
) -> dict[str, tuple[int, ...]]:
    """Each dataset's shape, in which an unlimited dimension is as long as its longest variable."""
    longest: dict[str | None, int] = defaultdict(int)
    for name, dataset in datasets.items():
        for dimension, length in zip(dimensions[name], dataset.shape, strict=True):
            longest[dimension] = max(longest[dimension], length)
    return {
        name: tuple(
            longest[dimension] if dimension else length
            for dimension, length in zip(dimensions[name], dataset.shape, strict=True)
        )
        for name, dataset in datasets.items()
    }
