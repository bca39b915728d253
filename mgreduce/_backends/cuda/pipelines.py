"""What an encoding asks of the GPU: its passes over a chunk, their memory, and the last copy."""

from functools import lru_cache
from itertools import chain
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.reading import aligned
from mgreduce._core.dtypes import CUDA_TYPES, native
from mgreduce._core.errors import printable
from mgreduce._core.request import Shape
from mgreduce._core.stored import Codec, Encoding

_MOST_CHUNK_BYTES = 2**31 - 1  # nvCOMP's limit for Zstandard, and that of our kernels' indices
CHECKSUMS, CHECKSUM_BYTES = ("crc32c", "fletcher32"), 4
# How often a codec writes the whole chunk out, at most.
_FILTER_PASSES = {"shuffle": 1, "bitshuffle": 1, "differences": 1, "float-differences": 2}
_COMPRESSOR_PASSES = dict.fromkeys(["zlib", "gzip", "zstd", "lz4", "hdf5-lz4"], 1)
_COMPRESSOR_PASSES |= dict.fromkeys(["blosc", "bitshuffle-lz4", "bitshuffle-zstd"], 2)


class UnsupportedChunkError(Exception):
    """Its message says what the GPU cannot decode."""

    def naming(self, path: str) -> ValueError:
        return ValueError(
            f'The GPU cannot decode {self}, as in {printable(path)}. Pass decode="cpu".'
        )


class CodecPipeline(NamedTuple):
    """An encoding's codecs in the order of their steps, and the memory that those take."""

    checksums: tuple[str, ...]  # of the stored bytes
    compressor: Codec | None
    filters: tuple[Codec, ...]  # with any checksums of the decoded bytes
    size: int  # before the filters
    padding: int
    passes: int
    buffer_bytes: int
    may_be_deflate: bool
    may_be_zstd: bool

    def work_bytes(self, length: int) -> int:
        """The bytes of one or two buffers for the passes, and of an aligned copy for Deflate."""
        return min(self.passes, 2) * self.buffer_bytes + self.may_be_deflate * length


class Placing(NamedTuple):
    """How a decoded chunk's values reach their place in the dense box."""

    size: int
    fields: tuple[int, ...]  # of the step's row, after its addresses and size: see decode.cuh
    is_in_place: bool  # whether the last pass can write the values where they belong


@lru_cache(maxsize=256)
def pipeline_of(encoding: Encoding) -> CodecPipeline:
    if f"{encoding.dtype.kind}{encoding.dtype.itemsize}" not in CUDA_TYPES:
        raise UnsupportedChunkError(f"values of type {encoding.dtype}")
    codecs, checksums = list(encoding.codecs), []
    while codecs and codecs[0].name in CHECKSUMS:
        checksums.append(codecs.pop(0).name)
    compressor = codecs.pop(0) if codecs and codecs[0].name in _COMPRESSOR_PASSES else None
    for codec in codecs:
        if codec.name not in (*_FILTER_PASSES, *CHECKSUMS):
            where = " under another codec" if codec.name in _COMPRESSOR_PASSES else ""
            raise UnsupportedChunkError(codec.name + where)
    size = encoding.nbytes + CHECKSUM_BYTES * sum(codec.name in CHECKSUMS for codec in codecs)
    if size + encoding.padding > _MOST_CHUNK_BYTES:
        raise UnsupportedChunkError("chunks of 2 GiB or more")
    name = compressor.name if compressor else ""
    passes = _COMPRESSOR_PASSES.get(name, 0) + sum(_FILTER_PASSES.get(c.name, 0) for c in codecs)
    sizes = size, encoding.padding, passes, aligned(size + encoding.padding)
    kinds = name in ("zlib", "gzip", "blosc"), name in ("zstd", "blosc", "bitshuffle-zstd")
    return CodecPipeline(tuple(checksums), compressor, tuple(codecs), *sizes, *kinds)


@lru_cache(maxsize=256)
def placing_of(shape: Shape, stored: Shape, dense: Shape, encoding: Encoding) -> Placing:
    """Plans the copy of a chunk's part, given its strides in the chunk and in the dense box."""
    dtype = encoding.dtype
    word = gcd(dtype.itemsize // (2 if dtype.kind == "c" else 1), 8)
    axes = [(dtype.itemsize // word, word, word)]
    for to, step, length in sorted(zip(dense, stored, shape, strict=True)):
        inner, inner_step, inner_to = axes[-1]
        if (step, to) == (inner * inner_step, inner * inner_to):
            axes[-1] = inner * length, inner_step, inner_to
        elif length > 1:
            axes.append((length, step, to))
    if any(step % word for _, step, _ in axes):
        raise UnsupportedChunkError("values that are not aligned")
    suspect = encoding.suspect and np.array(encoding.suspect[0], native(dtype)).view(f"i{word}")
    checks = not dtype.isnative, suspect is not None, 0 if suspect is None else int(suspect)
    size = prod(shape) * dtype.itemsize
    is_in_place = bool(encoding.codecs) and len(axes) == 1 and not any(checks)
    if is_in_place:
        pipeline = pipeline_of(encoding)
        is_in_place = pipeline.passes > 0 and size == pipeline.size + pipeline.padding
    return Placing(size, (word, *checks, *chain(*axes)), is_in_place)
