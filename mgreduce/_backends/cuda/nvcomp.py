"""nvCOMP's batched C interface, which decompresses many streams at once.

What it does with a damaged stream is undefined, so only ``decode="gpu"`` leads here.
"""

from ctypes import Structure, byref, c_int, c_size_t, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

from mgreduce._backends.cuda.driver import install_advice
from mgreduce._core.errors import GpuUnavailableError

METHODS = ("Deflate", "LZ4", "Zstd")  # as its functions name them
# A Deflate stream's address must be a multiple of this. All others may start anywhere.
DEFLATE_ALIGNMENT = 4
_MAJOR_VERSION = "6"  # Its functions' arguments change from one to the next.


class _Options(Structure):
    """Each method's options are 64 bytes that start with the backend. Zero suits the others."""

    _fields_ = (("backend", c_int), ("others", c_int * 15))


# CUDA's kernels, since the hardware engine of newer GPUs needs special memory and gives no status.
_OPTIONS = _Options(backend=2)


@cache
def library() -> Any:
    try:
        package = import_module("nvidia.libnvcomp")
        is_known = package.__version__.split(".")[0] == _MAJOR_VERSION
        if is_known and (loaded := package.load_library()):
            return loaded
        trouble = "its library doesn't load" if is_known else f"{package.__version__} is installed"
    except ImportError:
        trouble = "it is not installed"
    raise GpuUnavailableError(
        f'decode="gpu" needs nvCOMP {_MAJOR_VERSION}, and {trouble}. '
        f'Pass decode="cpu", or {install_advice("nvcomp")}.'
    )


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"nvCOMP's {name} failed with status {status}")


def scratch_bytes(method: str, count: int, largest: int, total: int, stream: int) -> int:
    """The scratch memory for `count` streams, given their largest and total decompressed sizes."""
    needed = c_size_t()
    arguments = c_size_t(count), c_size_t(largest), _OPTIONS, byref(needed), c_size_t(total)
    _call(f"nvcompBatched{method}DecompressGetTempSize", *arguments, c_void_p(stream))
    return needed.value


def decompress(
    method: str, count: int, columns: list[int], scratch: tuple[int, int], stream: int
) -> None:
    """Queues the work on a CUDA stream. `scratch` is an address and a size.

    `columns` has the addresses of six arrays on the GPU: the streams' addresses and lengths, their
    outputs' addresses and sizes, and then for its results, the sizes found and 32-bit statuses.
    """
    sources, lengths, targets, sizes, found, statuses = map(c_void_p, columns)
    _call(
        f"nvcompBatched{method}DecompressAsync",
        *(sources, lengths, sizes, found, c_size_t(count)),
        *(c_void_p(scratch[0]), c_size_t(scratch[1])),
        *(targets, _OPTIONS, statuses, c_void_p(stream)),
    )
