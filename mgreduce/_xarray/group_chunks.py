"""Predicts the chunks that xarray, flox and Dask give grouped results, without building graphs."""

from functools import lru_cache

import dask
import dask.array as da
import numpy as np
import pandas as pd

Lengths = tuple[int, ...]


def after_take(chunks: Lengths, indices: np.ndarray) -> Lengths:
    """An axis's chunks after `array[indices]`, where Dask aims for their mean length."""
    if np.array_equal(indices, np.arange(sum(chunks))):
        return chunks
    mean, tolerance = sum(chunks) / len(chunks), dask.config.get("array.chunk-size-tolerance")
    piece, most = int(mean), int(mean * tolerance)
    # A chunk takes pieces until it is long enough, or until the next would make it too long.
    enough = most / tolerance
    length = piece * max(min(most // piece, int(enough // piece) + 1), 1)
    count, rest = divmod(len(indices), length)
    if count and length <= enough and length + rest <= most:
        return (length,) * (count - 1) + (length + rest,)
    return (length,) * count + (rest,) * (rest > 0)


def unified_chunks(first: Lengths, second: Lengths) -> Lengths:
    """An axis's chunks after an elementwise step on two arrays that are cut in these two ways."""
    if first == second:
        return first
    lengths = np.diff(np.sort(np.append(np.cumsum(first), np.cumsum(second))), prepend=0)
    return tuple(lengths[lengths > 0].tolist())


def flox_plan(codes: np.ndarray, chunks: tuple[Lengths, ...], size: int) -> tuple[str, Lengths]:
    """The method that flox chooses, and the groups' chunks if the codes are 1-d and have no gap."""
    from flox.options import OPTIONS

    settings = *OPTIONS.values(), dask.config.get("array.chunk-size-tolerance")
    return _flox_plan(codes.astype(np.int64).tobytes(), codes.shape, chunks, size, settings)


@lru_cache(maxsize=16)  # flox takes 3 ms or more, and each variable of a Dataset would ask again
def _flox_plan(
    content: bytes, shape: Lengths, chunks: tuple[Lengths, ...], size: int, settings: object
) -> tuple[str, Lengths]:
    from flox import rechunk_for_blockwise
    from flox.core import find_group_cohorts

    codes, method = np.frombuffer(content, np.int64).reshape(shape), None
    if codes.ndim == 1 and (np.diff(codes) >= 0).all():
        method, cut = rechunk_for_blockwise(da.empty(shape, chunks=chunks), 0, codes, force=False)
        chunks = cut.chunks
    if method is None:
        method, cohorts = find_group_cohorts(codes, chunks, pd.RangeIndex(size))
    if method == "map-reduce" or codes.ndim > 1:
        return method, (size,)
    if method == "cohorts":
        parts = list(cohorts.values())
    else:
        parts = list(map(np.unique, np.split(codes, np.cumsum(chunks[0])[:-1])))
    return method, after_take(tuple(map(len, parts)), np.argsort(np.concatenate(parts)))
