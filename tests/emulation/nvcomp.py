"""A stand-in for nvCOMP's library. It takes the same arguments, and decompresses on the CPU.

Like nvCOMP, it looks at no checksum. Unlike it, it is harmless on a damaged stream.
"""

import ctypes
import re
import zlib
from functools import partial

import numpy as np

from emulation import _allocations, _one_grid_at_a_time

CANNOT_DECOMPRESS = 12


def _at(address, count, dtype=np.uint8):
    size = count * np.dtype(dtype).itemsize
    with _one_grid_at_a_time:
        bounds = [memory.bounds for memory in _allocations.values()]
    assert any(start <= address <= end - size for start, end in bounds), "outside GPU memory"
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


def _decompressed(method, stream, room):
    import imagecodecs

    if method == "Deflate":
        return zlib.decompress(stream, -15)
    if method == "LZ4":
        return imagecodecs.lz4_decode(stream, out=room)
    if stream[4] & 4:
        stream = stream[:4] + bytes([stream[4] - 4]) + stream[5:-4]
    return imagecodecs.zstd_decode(stream, out=room)


class Library:
    def __init__(self):
        self.calls = []  # the method, and its number of streams

    def __getattr__(self, name):
        method, verb = re.fullmatch("nvcompBatched(Deflate|LZ4|Zstd)Decompress(.+)", name).groups()
        return partial({"GetTempSize": self._scratch, "Async": self._decompress}[verb], method)

    @staticmethod
    def _needs(method, count, total):
        return 3 * total + 7000 * count if method == "Zstd" else 0

    def _scratch(self, method, count, largest, options, needed, total, stream):
        needed._obj.value = self._needs(method, count.value, total.value)
        return 0

    def _decompress(self, method, sources, lengths, sizes, found, count, *rest):
        scratch, scratch_bytes, targets, options, statuses, _ = rest
        assert ctypes.sizeof(options) == 64 and scratch.value % 8 == 0
        columns = [
            _at(a.value, count.value, "i8") for a in (sources, lengths, targets, sizes, found)
        ]
        *columns, found = columns
        statuses = _at(statuses.value, count.value, "i4")
        assert scratch_bytes.value >= self._needs(method, count.value, columns[-1].sum())
        _at(scratch.value, scratch_bytes.value)[...] = 0xA5
        self.calls.append((method, count.value))
        for row, (source, length, target, size) in enumerate(np.transpose(columns).tolist()):
            assert method != "Deflate" or source % 4 == 0
            stream, room = _at(source, length).tobytes(), _at(target, size)
            try:
                data = np.frombuffer(_decompressed(method, stream, size), np.uint8)
                room[: len(data)] = data
            except (RuntimeError, ValueError, zlib.error):
                statuses[row] = CANNOT_DECOMPRESS
            else:
                found[row], statuses[row] = len(data), 0
        return 0
