"""Sums of several things at once: arrays, fields of records, and packed matrices."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike
from toolz import partition_all

from mgreduce._api.array_keywords import as_where
from mgreduce._api.axes import Axis, SplitEvery, hashable_axis, reduced_axes
from mgreduce._api.compose import Subject
from mgreduce._api.compute import to_host
from mgreduce._api.routes import aligned
from mgreduce._api.scalar_keywords import options_of
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import as_array, is_lazy, known_shape, labelled_items, meta_like
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.labelled_arrays import lined_up_with
from mgreduce._core.dtypes import field_offset, supported
from mgreduce._core.request import Array
from mgreduce._frontends.decisions import applied

# A thread holds a value, an address and a state for each sum, and has 255 registers.
MOST_SUMS_A_LAUNCH = 16
_SUM = ("sum",)


@taking_dask_array
def sum_many(
    arrays: Iterable[Any],
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> tuple[Any, ...]:
    """A tuple of the sums of several arrays of one shape, and of any dtypes.

    Up to 16 arrays share a launch, and each result lies where the first array of its launch does.
    The results are lazy if any input is.

    >>> mgreduce.sum_many([np.ones((2, 3)), np.arange(6).reshape(2, 3)], axis=1)
    (array([3., 3.]), array([ 3, 12]))
    """
    arrays = list(arrays)
    model = next(labelled_items(arrays), None)
    where = lined_up_with(model, where, "where")
    arrays = [as_array(lined_up_with(model, array, "an array")) for array in arrays]
    if not arrays:
        raise ValueError("sum_many needs at least one array")
    if len(shapes := {known_shape(array): None for array in arrays}) > 1:
        raise ValueError(
            f"sum_many needs arrays of one shape, not {' and '.join(map(str, shapes))}"
        )
    if is_lazy(arrays):
        arrays = aligned(arrays)
    options = options_of(dtype=dtype, reproducible=reproducible)
    results = []
    for batch in partition_all(MOST_SUMS_A_LAUNCH, arrays):
        subjects = tuple(map(Subject, range(len(batch))))
        call = prepare("sum_many", _SUM, subjects, batch, axis, options, further_operands(where))
        results += execute(*call, keepdims, split_every, device)
    return tuple(results)


@taking_dask_array
def sum_fields(
    a: Any,
    names: str | Iterable[str] | None = None,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> dict[str, Any]:
    """A dict of the sums of a structured array's fields, read in place. By default, of all.

    `axis` counts the axes of the array itself, and a field with a shape keeps it as its last axes.
    Up to 16 numbers of each record share one read. To put records on a GPU, use `distribute` or
    ``device="gpu"``.

    >>> particles = np.array([(2.0, [1, 0]), (3.0, [4, 2])], [("mass", "f8"), ("v", "f8", 2)])
    >>> mgreduce.sum_fields(particles)
    {'mass': np.float64(5.0), 'v': array([5., 2.])}
    """
    a, where = as_array(a), lined_up_with(a, where, "where")
    chosen = _field_names(a.dtype, names)
    axes = reduced_axes(hashable_axis(axis), a.ndim)
    options = options_of(dtype=dtype, reproducible=reproducible)
    results: dict[str, Any] = {}
    for batch in _batches(a.dtype, chosen):
        data, subjects, flags = a, tuple(Subject(0, name) for name in batch), where
        if not _is_small(field := a.dtype[batch[0]]):
            data, subjects = _field(a, batch[0]), FIRST_INPUT
            if where is not True:
                flags = as_where(where, known_shape(a))[(..., *[None] * field.ndim)]
        call = prepare("sum_fields", _SUM, subjects, [data], axes, options, further_operands(flags))
        results.update(zip(batch, execute(*call, keepdims, split_every, device), strict=True))
    return {name: results[name] for name in chosen}


@taking_dask_array
def sum_packed(
    tiles: Any,
    mapping: Any,
    axis: Axis,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """Sum packed values, then expand the last axis: ``tiles.sum(axis)[..., mapping]``.

    `mapping` holds integers of any shape. `axis` must leave the last axis out. The example adds
    symmetric matrices that are stored as their upper triangles.

    >>> mgreduce.sum_packed(np.array([[1, 2, 3], [10, 20, 30]]), [[0, 1], [1, 2]], axis=0)
    array([[11, 22],
           [22, 33]])
    """
    tiles, where = as_array(tiles), lined_up_with(tiles, where, "where")
    if not tiles.ndim or tiles.ndim - 1 in reduced_axes(hashable_axis(axis), tiles.ndim):
        raise ValueError(f"axis={axis} includes the last axis, which holds the packed values")
    indices = _checked_mapping(mapping, known_shape(tiles)[-1])
    options = options_of(dtype=dtype, reproducible=reproducible)
    call = prepare("sum_packed", _SUM, FIRST_INPUT, [tiles], axis, options, further_operands(where))
    [packed] = execute(*call, keepdims, split_every, device)
    expanded = partial(moving.take, indices=indices)
    return applied(expanded, partial(_expanded_by_chunk, indices=indices), packed)


def _expanded_by_chunk(packed: da.Array, indices: np.ndarray) -> da.Array:
    whole = packed.rechunk({-1: -1}) if packed.numblocks[-1] > 1 else packed
    chunks = (*packed.chunks[:-1], *zip(indices.shape))
    axes = {"drop_axis": -1, "new_axis": range(packed.ndim - 1, len(chunks))}
    meta = meta_like(packed, len(chunks), packed.dtype)
    return whole.map_blocks(moving.take, indices, chunks=chunks, meta=meta, **axes)


def _field_names(record: np.dtype, names: str | Iterable[str] | None) -> list[str]:
    if not record.names:
        raise TypeError(f"sum_fields needs a structured array, not one of dtype {record}")
    if record.hasobject:
        raise TypeError(
            "sum_fields can't read records that hold Python objects. Drop those fields."
        )
    listed = record.names if names is None else [names] if isinstance(names, str) else names
    if not (chosen := list(dict.fromkeys(listed))):
        raise ValueError("names is empty. Name at least one field, or pass None for all.")
    known = set(record.names)
    for name in chosen:
        if name not in known:
            raise ValueError(f"Unknown field {name!r}. Choose from: {', '.join(record.names)}.")
        supported(record[name].base, f"the field {name!r} of dtype")
    return chosen


def _is_small(field: np.dtype) -> bool:
    """Whether a field shares a read. A larger one spans whole memory sectors, so it goes alone."""
    return 0 < prod(field.shape) <= MOST_SUMS_A_LAUNCH


def _batches(record: np.dtype, names: Sequence[str]) -> Iterator[list[str]]:
    """Groups the fields by launch. Neighbours go together, so that few sectors are read twice."""
    batch: list[str] = []
    for name in sorted(names, key=lambda name: field_offset(record, name)):
        if not _is_small(record[name]):
            yield [name]
        elif sum(prod(record[field].shape) for field in [*batch, name]) > MOST_SUMS_A_LAUNCH:
            yield batch
            batch = [name]
        else:
            batch.append(name)
    if batch:
        yield batch


def _field(a: Array, name: str) -> Array:
    if not isinstance(a, da.Array):
        return moving.field_view(a, a.dtype, name)
    chunks = (*a.chunks, *zip(a.dtype[name].shape))
    added, meta = range(a.ndim, len(chunks)), meta_like(a, len(chunks), a.dtype[name].base)
    return a.map_blocks(moving.field_view, a.dtype, name, new_axis=added, chunks=chunks, meta=meta)


def _checked_mapping(mapping: Any, packed: int | None) -> np.ndarray:
    indices = np.asarray(to_host(as_array(mapping)))
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"mapping must hold integers, not {indices.dtype}")
    if packed is None:
        raise ValueError("The last axis has an unknown length. Call compute_chunk_sizes() first.")
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -packed <= index < packed:
            raise IndexError(f"mapping holds {index}, out of range for {packed} packed values")
    # Dask gives a square array and its transpose one token, unless both are in C order.
    return indices.astype(np.intp, order="C")
