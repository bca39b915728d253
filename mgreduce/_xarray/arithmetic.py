"""Combines each element with its group's value, as in `groups - climatology`."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr

from mgreduce._backends import moving
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.graphs import meta_of
from mgreduce._compat.table_rows import in_one_chunk, take_rows
from mgreduce._core.bins import NO_GROUP
from mgreduce._xarray.groupers import Key
from mgreduce._xarray.operands import is_numeric
from mgreduce._xarray.other_values import has_pandas_dtype
from mgreduce._xarray.results import placed_like


@taking_dask_array
def combine_by_group(function: Callable[[Any, Any], Any], data: Any, key: Key, table: Any) -> Any:
    """Returns `function(data, values)`, where `values` has each element's row of `table`."""
    if not isinstance(table, xr.DataArray | xr.Dataset):
        raise TypeError(f"Groups combine with a DataArray or a Dataset, not {type(table).__name__}")
    if key.name not in table.dims:
        raise ValueError(
            f"The groups' name {key.name!r} is not a dimension of the other operand, which has "
            f"{tuple(table.dims)}. To combine the two element by element, leave out the groups."
        )
    if key.codes.dims != key.dims:
        raise ValueError("Groups that overlap have no arithmetic: an element would have two values")
    for name, labels in table.coords.items():  # xarray gives each group the scalar coordinates
        if not labels.ndim:
            repeated = labels.variable.set_dims({key.name: table.sizes[key.name]})
            table = table.assign_coords({name: repeated})
    data, codes = _only_members(data, key.codes.compute())
    result = function(data, _looked_up(*_rows_for(table, key, codes), key.name, data))
    # What follows only gives the result the form that xarray gives it.
    for name, coordinate in data.coords.items():
        if name not in data.xindexes and set(coordinate.dims) < set(key.dims) and codes.ndim > 1:
            result.coords[name] = coordinate.variable.set_dims(codes.sizes)
    for name in result if isinstance(data, xr.Dataset) else ():
        gained = [dim for dim in reversed(key.dims) if dim not in data[name].dims]
        result[name] = result[name].transpose(*gained, ...)
    return result


def _only_members(data: Any, codes: xr.Variable) -> tuple[Any, xr.Variable]:
    """Returns the data and codes with elements of no group as NaN, or dropped as whole slices."""
    if (is_member := codes != NO_GROUP).all():
        return data, codes
    kept: dict[Hashable, Any] = {}
    for dim in codes.dims:
        kept[dim] = indices = np.flatnonzero(is_member.any(set(codes.dims) - {dim}))
        if len(indices) and np.ptp(indices) == len(indices) - 1:  # A slice fuses, unlike a list.
            kept[dim] = slice(indices[0], indices[-1] + 1)
    data, codes, is_member = data.isel(kept), codes.isel(kept), is_member.isel(kept)

    def masked(array: Any) -> Any:
        return array.where(is_member.copy(data=placed_like(array.data, is_member.data)))

    data = data.map(masked, keep_attrs=True) if isinstance(data, xr.Dataset) else masked(data)
    return data, codes.where(is_member, codes.values.max(initial=0))


def _rows_for(table: Any, key: Key, codes: xr.Variable) -> tuple[Any, xr.Variable]:
    """Returns the table, with a row of NaN for each group that it lacks, and each element's row."""
    if key.name not in table.indexes or key.name not in key.coordinates.indexes:
        if table.sizes[key.name] != key.size:
            raise ValueError(f"There are {key.size} groups, and {table.sizes[key.name]} values")
        return table.assign_coords(key.coordinates.coords), codes
    if table.xindexes[key.name].equals(key.coordinates.xindexes[key.name]):
        return table, codes
    rows = xr.Dataset({"row": (key.name, range(table.sizes[key.name]))}, table[key.name].coords)
    by_group = rows.reindex_like(key.coordinates, fill_value={"row": -1})["row"].values
    if ((row_numbers := by_group[codes.values]) < 0).any():
        return table.reindex_like(key.coordinates), codes
    return table, codes.copy(data=row_numbers)


def _looked_up(table: Any, rows: xr.Variable, dim: Hashable, data: Any) -> Any:
    """`table.isel({dim: rows})`, with the chunks and the device of `data`."""
    coordinates = table.coords.to_dataset().isel({dim: rows}, missing_dims="ignore")
    if dim in rows.dims:  # as after resample, where the data keeps its times
        coordinates = coordinates.drop_vars([dim], errors="ignore")

    def taken(array: Any) -> Any:
        model = data.get(array.name, data) if isinstance(data, xr.Dataset) else data
        return _take_variable(array.variable, dim, rows, model)

    if isinstance(table, xr.DataArray):
        return xr.DataArray(taken(table), coordinates.coords).rename(table.name)
    variables = {name: taken(array) for name, array in table.data_vars.items()}
    return xr.Dataset(variables, coordinates.coords, table.attrs)


def _take_variable(table: xr.Variable, dim: Hashable, rows: xr.Variable, data: Any) -> xr.Variable:
    if dim not in table.dims or has_pandas_dtype(table) or set(rows.dims) & set(table.dims) - {dim}:
        return table.isel({dim: rows}, missing_dims="ignore")
    arrays = [*data.data_vars.values()] if isinstance(data, xr.Dataset) else [data]
    values, axis = table.data, table.get_axis_num(dim)
    dims = (*table.dims[:axis], *rows.dims, *table.dims[axis + 1 :])
    if table.chunks is None and is_numeric(table) and arrays:
        values = moving.beside(values, meta_of(max(arrays, key=np.size).data))
    chunks, sizes = dict(table.chunksizes), {**table.sizes, **rows.sizes}
    for array in arrays:
        chunks |= {d: lengths for d, lengths in array.variable.chunksizes.items() if d in dims}
    if not chunks:
        return xr.Variable(dims, moving.take(values, rows.values, axis), table.attrs)
    if table.chunks is None:
        values = in_one_chunk(values)
    wanted = [chunks[d] if sum(chunks.get(d, ())) == sizes[d] > 0 else -1 for d in dims]
    return xr.Variable(dims, take_rows(values, rows.values, axis, tuple(wanted)), table.attrs)
