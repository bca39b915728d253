"""Runs the steps that decode a batch of chunks, and finds the first chunk that fails one."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda import nvcomp
from mgreduce._backends.cuda.config import THREADS, ceil_div
from mgreduce._backends.cuda.frames import Steps
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.source import instance_source

KERNEL_SOURCE = instance_source(["decode.cuh"], "Decode", blocks=4)
_CHECKSUMS = ("adler32", "fletcher32", "crc32", "crc32c", "xxh64")
_OPERATIONS = ("unshuffle", "unshuffle_bits", "add_up", "place", *_CHECKSUMS)  # as in decode.cuh
_SHARED_BYTES = 4096  # for a CRC's tables
_BYTES_A_BLOCK, _MOST_BLOCKS_A_ROW = 64 << 10, 1024
_WARP = 32


class Failure(NamedTuple):
    chunk: int
    trouble: str | None  # completes "the chunk ...". None if it holds its file's suspect value


class _StepLaunch(NamedTuple):
    operation: str
    chunks: np.ndarray
    fields: np.ndarray  # a row for each field. In the table, decoded sizes and statuses follow
    start: int  # in the table, in words


def queue(
    gpu: Gpu, steps: Steps, scratch: tuple[int, int], stream: int
) -> Callable[[], Failure | None]:
    """Queues the steps on the current stream. The function that it returns waits for them."""
    launches, words = [], 0
    for (_, operation, _), rows in sorted(steps.items()):
        columns = np.array(rows, np.int64).T
        is_nvcomp = operation in nvcomp.METHODS
        calls = _fitting(operation, columns, scratch[1], stream) if is_nvcomp else [columns]
        for call in calls:
            launches.append(_StepLaunch(operation, call[0], call[1:], words))
            words += call.size + len(call[0])
    host = gpu.pinned((words,), np.dtype(np.int64))
    host[...] = 0
    for _, _, fields, start in launches:
        host[start : start + fields.size].reshape(fields.shape)[...] = fields
    gpu.write_later(table := gpu.empty((words,), np.int64), host)
    for operation, chunks, fields, start in launches:
        count, first = len(chunks), gpu.address(table) + 8 * start
        addresses = [first + 8 * count * column for column in range(len(fields) + 2)]
        if operation in nvcomp.METHODS:
            nvcomp.decompress(operation, count, addresses[:4] + addresses[-2:], scratch, stream)
            continue
        blocks = min(ceil_div(int(fields[1].max()), _BYTES_A_BLOCK), _MOST_BLOCKS_A_ROW)
        grid = count, 1 if operation in _CHECKSUMS else blocks, 1
        block = _WARP if operation == "xxh64" else THREADS, 1, 1
        arguments = _OPERATIONS.index(operation), first, count, len(fields), addresses[-1]
        gpu.kernel(KERNEL_SOURCE).launch(grid, block, _SHARED_BYTES, struct.pack("5q", *arguments))
    downloaded = gpu.download_later(table)
    return lambda: _first_failure(launches, downloaded())


def _fitting(method: str, columns: np.ndarray, room: int, stream: int) -> Iterator[np.ndarray]:
    """Halves a call until its scratch memory fits. Many short streams need more than a few long."""
    sizes = columns[-2]
    needed = nvcomp.scratch_bytes(method, len(sizes), int(sizes.max()), int(sizes.sum()), stream)
    if needed <= room:
        yield columns
    elif len(sizes) == 1:
        raise MemoryError(f"nvCOMP wants {needed:,} bytes of scratch for a stream of {sizes[0]:,}")
    else:
        for half in np.array_split(columns, 2, axis=1):
            yield from _fitting(method, half, room, stream)


def _first_failure(launches: list[_StepLaunch], table: np.ndarray) -> Failure | None:
    for operation, chunks, fields, start in launches:
        sizes, packed = table[start + fields.size :][: 2 * len(chunks)].reshape(2, -1)
        statuses = packed.view(np.int32)[: len(chunks)]
        is_nvcomp = operation in nvcomp.METHODS
        is_missized = is_nvcomp and (sizes != fields[-2:]).all(axis=0)
        if not (failed := (statuses != 0) | is_missized).any():
            continue
        row = failed.argmax()
        if not is_nvcomp:
            trouble = f"fails its {operation} checksum" if operation in _CHECKSUMS else None
        elif statuses[row]:
            trouble = f"fails to decompress, with nvCOMP's status {statuses[row]}"
        else:
            trouble = f"gives {sizes[row]:,} bytes, where {fields[-1, row]:,} are expected"
        return Failure(int(chunks[row]), trouble)
    return None
