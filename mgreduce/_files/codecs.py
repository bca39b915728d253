"""The CPU's decoder of stored chunks. It releases the GIL, and decodes in place where it can."""

import gzip
import struct
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from mgreduce._core.scratch import scratch_bytes
from mgreduce._core.stored import Chunk, Codec, Encoding, Stored, Unwritten, read_stored
from mgreduce._files.formats.zarr.damage import BLOSC_HEADER, blosc_size, require_size

CHECKSUMS, CHECKSUM_BYTES = ("crc32c", "fletcher32"), 4
# Chunks share a read up to this size, since a thread waits for the GIL after each system call.
_BATCH_BYTES = 8 << 20
# A Blosc header, the offset of its only block, and that block's length.
_BLOSC_START = struct.Struct("<4B5I")
_BLOSC_VERSIONS, _SHUFFLED_AND_UNSPLIT = (2, 1), 0x11

# Takes the encoded bytes, a buffer for the result, the codec and the values' dtype. Returns the
# decoded bytes, which need not be in that buffer.
_Function = Callable[[np.ndarray, np.ndarray, Codec, np.dtype], Any]
_library = cache(import_module)


def _from_imagecodecs(name: str, **options: Any) -> _Function:
    def decode(data: np.ndarray, buffer: np.ndarray, *_: Any) -> np.ndarray:
        function = getattr(_library("imagecodecs"), f"{name}_decode")
        filled = len(function(data, out=buffer, **options))
        return buffer if filled == len(buffer) else buffer[:filled]

    return decode


def _blosc_frame(size: int) -> np.ndarray:
    return scratch_bytes(_BLOSC_START.size + size, "frame")


def _unshuffle(data: np.ndarray, buffer: np.ndarray, codec: Codec, dtype: np.dtype) -> Any:
    """Unshuffles through Blosc, whose SIMD code is four times as fast as NumPy.

    Blosc offers that only as a part of decoding, so the bytes pose as an uncompressed block.
    """
    frame = _blosc_frame(size := len(data))
    sizes = size, size, len(frame), BLOSC_HEADER.size + 4, size
    _BLOSC_START.pack_into(
        frame.data, 0, *_BLOSC_VERSIONS, _SHUFFLED_AND_UNSPLIT, codec.width, *sizes
    )
    frame[_BLOSC_START.size :] = data  # NumPy skips this if they lie there already.
    return _FUNCTIONS["blosc"](frame, buffer, codec, dtype)


def _unshuffle_in_numpy(data: np.ndarray, codec: Codec) -> np.ndarray:
    whole, out = len(data) - len(data) % codec.width, data.copy()
    for place, plane in enumerate(data[:whole].reshape(codec.width, -1)):
        out[place : whole : codec.width] = plane
    return out


def _undo_differences(data: np.ndarray, buffer: np.ndarray, codec: Codec, dtype: np.dtype) -> Any:
    library, rows = _library("imagecodecs"), (-1, codec.run // codec.lag, codec.lag)
    undo = library.delta_decode if codec.name == "differences" else library.floatpred_decode
    undo(data.view(dtype).reshape(rows), axis=-2, out=buffer.view(dtype).reshape(rows))
    return buffer


def _check_fletcher32(data: np.ndarray, *_: Any) -> np.ndarray:
    values, stated = data[:-CHECKSUM_BYTES], int.from_bytes(data[-CHECKSUM_BYTES:], "little")
    if _library("imagecodecs").h5checksum_fletcher32(values) != stated:
        raise ValueError("a chunk's checksum is wrong")
    return values


def _by_numcodecs(data: np.ndarray, codec: Codec) -> Any:
    return _library("numcodecs").get_codec({"id": codec.name}).decode(data)


_FUNCTIONS: dict[str, _Function] = {
    "zlib": _from_imagecodecs("deflate"),  # libdeflate, which verifies the checksum
    "gzip": _from_imagecodecs("gzip"),
    "zstd": _from_imagecodecs("zstd"),
    "lz4": _from_imagecodecs("lz4", header=True),
    "hdf5-lz4": _from_imagecodecs("lz4h5"),
    "blosc": _from_imagecodecs("blosc", numthreads=1),
    "lzma": _from_imagecodecs("lzma"),
    "lzw": _from_imagecodecs("lzw"),
    "packbits": _from_imagecodecs("packbits"),
    "shuffle": _unshuffle,
    "differences": _undo_differences,
    "float-differences": _undo_differences,
    "fletcher32": _check_fletcher32,
    "crc32c": lambda data, *_: _library("numcodecs").CRC32C(location="end").decode(data),
}
# The decoders that Zarr and h5py use. They take over where imagecodecs fails or is missing.
_SLOWER: dict[str, Callable[[Any, Codec], Any]] = {
    "zlib": lambda data, _: zlib.decompress(data),
    "gzip": lambda data, _: gzip.decompress(data),
    "shuffle": _unshuffle_in_numpy,
    **dict.fromkeys(["zstd", "lz4", "blosc", "fletcher32"], _by_numcodecs),
}


def can_decode(encoding: Encoding) -> bool:
    return all(codec.name in _FUNCTIONS for codec in encoding.codecs)


def has_known_sizes(codecs: Iterable[Codec]) -> bool:
    """Whether each codec's output size follows from the chunk's decoded size.

    That holds if, checksums aside, only a shuffle comes after the first codec.
    """
    names = [codec.name for codec in codecs if codec.name not in CHECKSUMS]
    return names[1:] in ([], ["shuffle"])


def read_chunks(parts: Iterable[Stored], out: np.ndarray) -> None:
    """Reads and decodes the parts of a box into `out`."""
    batch, size = list[Chunk](), 0
    for part in parts:
        if isinstance(part, Unwritten):
            out[part.place] = part.value
            continue
        length = part.length if part.encoding.codecs or _bytes_in(out, part) is None else 0
        if size and size + length > _BATCH_BYTES:
            _read_batch(batch, size, out)
            batch, size = [], 0
        batch.append(part)
        size += length
    _read_batch(batch, size, out)


def _read_batch(chunks: list[Chunk], size: int, out: np.ndarray) -> None:
    rest, buffers = scratch_bytes(size, "encoded"), [_bytes_in(out, chunk) for chunk in chunks]
    targets = []
    for chunk, target in zip(chunks, buffers, strict=True):
        if target is None or chunk.encoding.codecs:
            target, rest = rest[: chunk.length], rest[chunk.length :]
        targets.append(target)
    read_stored(chunks, targets)
    for chunk, data, buffer in zip(chunks, targets, buffers, strict=True):
        if (data := decoded(chunk, data, buffer)) is not buffer:
            target = out[chunk.place or ...]
            layout = chunk.encoding.dtype, data, chunk.start, chunk.strides
            target[...] = np.ndarray(target.shape, *layout)


def _bytes_in(out: np.ndarray, chunk: Chunk) -> np.ndarray | None:
    """The bytes of `out` that the chunk can decode straight into, or None if it needs a copy."""
    target, encoding = out[chunk.place or ...], chunk.encoding
    if target.nbytes != encoding.nbytes or target.dtype != encoding.dtype:
        return None
    for length, stride, stored in zip(target.shape, target.strides, chunk.strides, strict=True):
        if length > 1 and stride != stored:
            return None
    return target.ravel("K").view(np.uint8)


def decoded(chunk: Chunk, data: np.ndarray, buffer: np.ndarray | None = None) -> np.ndarray:
    """Decodes into `buffer` if it can. Any other result lasts until this thread's next call."""
    codecs, nbytes, dtype, *_ = chunk.encoding
    size = nbytes + CHECKSUM_BYTES * sum([codec.name in CHECKSUMS for codec in codecs])
    for number, codec in enumerate(codecs):
        if codec.name in CHECKSUMS:
            size -= CHECKSUM_BYTES
        elif codec.name == "blosc":
            claimed = blosc_size(data[: BLOSC_HEADER.size].tobytes())
            require_size(chunk.file.path, claimed, len(data))
        later = codecs[number + 1 :]
        if later and later[0].name == "shuffle":
            target = _blosc_frame(size)[_BLOSC_START.size :]
        else:
            target = scratch_bytes(size, f"step {number}") if later or buffer is None else buffer
        data = (_decode_streams if codec.streams else _decode_step)(data, target, codec, dtype)
    if len(data) != nbytes:
        raise ValueError(f"a chunk holds {len(data):,} bytes, and should hold {nbytes:,}")
    return data


def _decode_streams(data: np.ndarray, out: np.ndarray, codec: Codec, dtype: np.dtype) -> np.ndarray:
    at = 0
    for offset, length, size in codec.streams:
        target = out[at : (at := at + size)]
        result = _decode_step(data[offset : offset + length], target, codec, dtype)
        if result is not target:
            target[...] = result.reshape(size)
    return out


def _decode_step(data: np.ndarray, buffer: np.ndarray, codec: Codec, dtype: np.dtype) -> np.ndarray:
    try:
        result = _FUNCTIONS[codec.name](data, buffer, codec, dtype)
    except Exception:
        if codec.name not in _SLOWER:
            raise
        result = _SLOWER[codec.name](data, codec)
    return result if result is buffer else np.frombuffer(result, np.uint8)
