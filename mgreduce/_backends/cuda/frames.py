"""Reads the headers around a chunk's compressed streams, and lists the steps that decode it.

nvCOMP takes only bare streams, and trusts them. So every length is checked here first.
"""

from collections import defaultdict
from collections.abc import Callable
from struct import error as StructError
from struct import unpack_from
from typing import Any
from zlib import crc32

from mgreduce._backends.cuda.backend import Span
from mgreduce._backends.cuda.nvcomp import DEFLATE_ALIGNMENT
from mgreduce._backends.cuda.pipelines import (
    CHECKSUM_BYTES,
    CHECKSUMS,
    CodecPipeline,
    UnsupportedChunkError,
    pipeline_of,
    placing_of,
)
from mgreduce._backends.reading import aligned
from mgreduce._core.stored import Codec, Encoding, Stored, Unwritten
from mgreduce._core.unread import box_shape

# A step's *rank* says when it runs. This one is for the checksums of the stored bytes, which must
# pass before any later step starts.
BEFORE_ALL = -1
# Each codec has several ranks. In the first, streams are copied or lines added up.
_DECOMPRESSING, _CHECKING, _UNSHUFFLING, _RANKS = 1, 2, 3, 4
_ZSTD_MAGIC, _SKIPPABLE_MAGIC = 0xFD2FB528, 0x184D2A50
_BLOSC_COMPRESSORS = ("blosclz", "lz4", "snappy", "zlib", "zstd")

# Maps (rank, operation, number of fields) to the rows of one launch. Lower ranks run first. A row
# has a chunk's number, and then the fields that decode.cuh describes. For nvCOMP the fields are a
# stream's address and length, then its output's address, size with padding, and size without.
Steps = defaultdict[tuple[int, str, int], list[tuple[int, ...]]]


class DamagedChunkError(Exception):
    """Its message completes "the chunk ..."."""


def _require(condition: Any, trouble: str = "has a faulty header") -> None:
    if not condition:
        raise DamagedChunkError(trouble)


class ChunkSteps:
    """Lists the steps for chunks whose stored bytes follow one another on the GPU, from `address`.

    Their buffers follow one another from `work`, and their values go to their places in `span`.
    """

    def __init__(self, address: int, work: int, span: Span) -> None:
        self.steps: Steps = defaultdict(list)
        self._address, self._work, self._span = address, work, span

    def add_chunk(self, number: int, chunk: Stored, data: memoryview) -> None:
        self._number, self._data, self._rank = number, data, 0
        address, _, strides, dtype = self._span
        target = address + sum([cut.start * n for cut, n in zip(chunk.place, strides, strict=True)])
        shape, length = box_shape(chunk.place), aligned(len(data))
        if isinstance(chunk, Unwritten):
            filling = placing_of(shape, (0,) * len(shape), strides, Encoding((), 0, dtype))
            self.add("place", self._address, filling.size, target, *filling.fields)
        else:
            pipeline = pipeline_of(chunk.encoding)
            size, fields, is_in_place = placing_of(shape, chunk.strides, strides, chunk.encoding)
            self._spare = self._work + min(pipeline.passes, 2) * pipeline.buffer_bytes
            # Passes write to the two buffers in turn, so that the last one writes to the first.
            self._buffers = (
                target if is_in_place else self._work,
                self._work + pipeline.buffer_bytes,
            )
            decoded = self._decode(pipeline, chunk.encoding.dtype.str[0] == ">")
            if not is_in_place:
                self.add("place", decoded + chunk.start, size, target, *fields)
            self._work += pipeline.work_bytes(length)
        self._address += length

    def _decode(self, pipeline: CodecPipeline, is_big_endian: bool) -> int:
        """Returns the address at which the steps leave the decoded bytes."""
        self._rank, self._passes_left, self._padding = BEFORE_ALL, pipeline.passes, pipeline.padding
        at, size = self._address, len(self._data)
        for name in pipeline.checksums:
            _require((size := size - CHECKSUM_BYTES) >= 0, "is cut short")
            self.add(name, at, size, at + size, size)
        self._rank = 0
        if pipeline.compressor:
            try:
                at = self._decompress(pipeline.compressor, size, pipeline.size)
            except (IndexError, StructError):
                raise DamagedChunkError("is cut short") from None
        else:
            self._require_size(size, pipeline.size)
        size = pipeline.size
        for name, width, run, lag, _ in pipeline.filters:
            self._rank += _RANKS
            if name in CHECKSUMS:
                size -= CHECKSUM_BYTES
                self.add(name, at, size, at + size, size)
                continue
            source, at = at, self._next_buffer()
            if name == "shuffle":
                self._unshuffle("unshuffle", source, size, at, width, size)
            elif name == "bitshuffle":
                self._unshuffle("unshuffle_bits", source, size, at, width, _bit_block(run, width))
            elif name == "differences":
                self.add("add_up", source, size, at, width, run, lag, is_big_endian)
            else:  # Each line is shuffled, with the highest bytes first, and differs byte by byte.
                self.add("add_up", source, size, at, 1, run * width, lag, False)
                source, at = at, self._next_buffer()
                fields = source, size, at, width, run * width, not is_big_endian
                self.add("unshuffle", *fields, later=_UNSHUFFLING)
        self._rank += _RANKS
        return at

    def add(self, operation: str, *fields: int, later: int = 0) -> None:
        self.steps[self._rank + later, operation, len(fields)].append((self._number, *fields))

    def _next_buffer(self) -> int:
        self._passes_left -= 1
        return self._buffers[self._passes_left % 2]

    @staticmethod
    def _require_size(size: int, expected: int) -> None:
        if size != expected:
            raise DamagedChunkError(f"holds {size:,} bytes, where {expected:,} are expected")

    def _unshuffle(
        self, operation: str, source: int, size: int, target: int, width: int, block: int
    ) -> None:
        """Adds a step for the whole blocks, and another for a shorter last one."""
        whole = size - size % block
        for at, length in (0, whole), (whole, size - whole):
            if length:
                fields = source + at, length, target + at, width, min(block, length), False
                self.add(operation, *fields, later=_UNSHUFFLING)

    def _decompress(self, codec: Codec, end: int, size: int) -> int:
        if codec.name == "blosc":
            return self._blosc(end, size)
        target = self._next_buffer()
        if codec.name.startswith("bitshuffle"):
            return self._bitshuffled(codec, end, target, size)
        if codec.name == "lz4":
            self._require_size(unpack_from("<I", self._data)[0], size)
            self._lz4(4, end, target, size)
        else:
            methods = {"zlib": self._zlib, "gzip": self._gzip, "zstd": self._zstd}
            methods.get(codec.name, self._hdf5_lz4)(0, end, target, size)
        return target

    def _check(self, checksum: str, at: int, target: int, size: int) -> None:
        self.add(checksum, target, size, self._address + at, size + self._padding, later=_CHECKING)

    # The next methods take a stream's start and end in the stored bytes, and its output's address
    # and size.

    def _copy(self, at: int, end: int, target: int, size: int) -> None:
        self.add("unshuffle", self._address + at, size, target, 1, size, False)

    def _lz4(self, at: int, end: int, target: int, size: int) -> None:
        _require(at < end, "is cut short")
        self.add("LZ4", self._address + at, end - at, target, size, size, later=_DECOMPRESSING)

    def _deflate(self, at: int, end: int, target: int, size: int) -> None:
        _require(at < end, "is cut short")
        moved = self._spare + at - at % DEFLATE_ALIGNMENT  # Headers keep the streams apart.
        self._copy(at, end, moved, end - at)
        sizes = size + self._padding, size
        self.add("Deflate", moved, end - at, target, *sizes, later=_DECOMPRESSING)

    def _zlib(self, at: int, end: int, target: int, size: int) -> None:
        [header] = unpack_from(">H", self._data, at)
        _require(header & 0x8F20 == 0x0800 and header % 31 == 0)  # Deflate, with no dictionary
        self._deflate(at + 2, end - 4, target, size)
        self._check("adler32", end - 4, target, size)

    def _gzip(self, at: int, end: int, target: int, size: int) -> None:
        data = self._data
        magic, flags = unpack_from("3sB", data, at)
        _require(magic == b"\x1f\x8b\x08" and flags < 32)
        at += 10
        if flags & 4:  # extra fields
            at += 2 + unpack_from("<H", data, at)[0]
        for _ in range((flags & 24).bit_count()):  # a name and a comment, which each end in a zero
            while data[(at := at + 1) - 1]:
                pass
        if flags & 2:  # the header's own checksum
            _require(unpack_from("<H", data, at)[0] == crc32(data[:at]) & 0xFFFF)
        self._deflate(at + (flags & 2), end - 8, target, size)
        self._require_size(unpack_from("<I", data, end - 4)[0], size)
        self._check("crc32", end - 8, target, size)

    def _zstd(self, at: int, end: int, target: int, size: int) -> None:
        """Follows the blocks of each frame, which shows if the stream is cut short."""
        data, done = self._data, 0
        while at < end:
            start, (magic, flags) = at, unpack_from("<IB", data, at)
            if magic & ~15 == _SKIPPABLE_MAGIC:
                at += 8 + unpack_from("<I", data, at + 4)[0]
                continue
            _require(magic == _ZSTD_MAGIC and not flags & 8)
            if flags & 3:
                raise UnsupportedChunkError("Zstandard with a dictionary")
            is_single = flags >> 5 & 1
            at, digits = at + 6 - is_single, (is_single, 2, 4, 8)[flags >> 6]
            claimed = int.from_bytes(data[at : at + digits], "little") + 256 * (digits == 2)
            at, block = at + digits, 0
            while not block & 1:
                block = data[at] | data[at + 1] << 8 | data[at + 2] << 16
                at += 4 if block & 6 == 2 else 3 + (block >> 3)  # A repeated byte is stored once.
            at += flags & 4  # the checksum
            if not digits and at < end:
                raise UnsupportedChunkError("several Zstandard frames that don't give their sizes")
            if held := claimed if digits else size - done:
                _require(held > 0, "holds too many bytes")
                fields = at - start, target + done, held if digits else held + self._padding, held
                self.add("Zstd", self._address + start, *fields, later=_DECOMPRESSING)
                if flags & 4:
                    self._check("xxh64", at - 4, target + done, held)
            done += held
        _require(at == end, "is cut short")
        self._require_size(size if done == size + self._padding else done, size)

    def _hdf5_lz4(self, at: int, end: int, target: int, size: int) -> None:
        claimed, block = unpack_from(">QI", self._data)
        self._require_size(claimed, size)
        _require(block)
        at += 12
        for done in range(0, size, block):
            start, at = self._after_length(">I", at, end)
            held = min(block, size - done)
            (self._copy if at - start == held else self._lz4)(start, at, target + done, held)

    def _after_length(self, form: str, at: int, end: int) -> tuple[int, int]:
        """The start and end of a stream that follows its length."""
        stop = at + 4 + unpack_from(form, self._data, at)[0]
        _require(stop <= end, "is cut short")
        return at + 4, stop

    def _bitshuffled(self, codec: Codec, end: int, shuffled: int, size: int) -> int:
        claimed, block = unpack_from(">QI", self._data)
        self._require_size(claimed, size)
        width, at = codec.width, 12
        _require(block % (8 * width) == 0)
        block, rest = _bit_block(block // width, width), size % (8 * width)
        stream = self._lz4 if codec.name.endswith("lz4") else self._zstd
        for done in range(0, size - rest, block):
            start, at = self._after_length(">I", at, end)
            stream(start, at, shuffled + done, min(block, size - rest - done))
        if rest:
            _require(at + rest <= end, "is cut short")
            self._copy(at, end, shuffled + size - rest, rest)
        self._unshuffle("unshuffle_bits", shuffled, size, to := self._next_buffer(), width, block)
        return to

    def _blosc(self, end: int, size: int) -> int:
        version, _, flags, width, claimed, block, length = unpack_from("<4B3I", self._data)
        if version > 2:
            raise UnsupportedChunkError("Blosc 2")
        _require(version == 2 and width and block and flags >> 5 < len(_BLOSC_COMPRESSORS))
        _require(length <= end, "is cut short")
        self._require_size(claimed, size)
        shuffled, target = self._next_buffer(), self._next_buffer()
        if flags & 2:  # stored as it was
            _require(16 + size <= end, "is cut short")
            self._copy(16, end, target, size)
            return target
        name = _BLOSC_COMPRESSORS[flags >> 5]
        methods: dict[str, Callable[[int, int, int, int], None]]
        methods = {"lz4": self._lz4, "zlib": self._zlib, "zstd": self._zstd}
        if not (stream := methods.get(name)):
            raise UnsupportedChunkError(f"Blosc's {name}")
        shuffles_bytes = flags & 1 and width > 1
        shuffled = shuffled if shuffles_bytes or flags & 4 else target
        # A whole block may have a stream for each byte of its elements.
        is_split = not flags & 16 and width <= 16 and block // width >= 128
        _require(not is_split or block % width == 0)
        for number, at in enumerate(unpack_from(f"<{-(-size // block)}I", self._data, 16)):
            first, whole = number * block, min(block, size - number * block)
            held = whole // width if is_split and whole == block else whole
            for done in range(first, first + whole, held):
                start, at = self._after_length("<I", at, end)
                (self._copy if at - start == held else stream)(start, at, shuffled + done, held)
        if shuffles_bytes:
            self._unshuffle("unshuffle", shuffled, size, target, width, block)
        elif flags & 4:
            rest = size % block
            for at, length, step in (0, size - rest, block), (size - rest, rest, rest or 1):
                # Blosc shuffles a block's bits only if its elements come in whole eights.
                how = ("unshuffle", 1) if step // width % 8 else ("unshuffle_bits", width)
                self._unshuffle(how[0], shuffled + at, length, target + at, how[1], step)
        return target


def _bit_block(elements: int, width: int) -> int:
    """The bytes in a block of HDF5's bitshuffle filter, which has a default for 0 elements."""
    return (elements or max(8192 // width // 8 * 8, 128)) * width
