"""Compiles kernels with NVRTC, and keeps the cubins on disk.

NVRTC is called directly because CuPy's own compile step flushes float32 subnormals to zero.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_DIGEST_BYTES = hashlib.sha256().digest_size
# Without fused multiply-adds the GPU rounds as NumPy does. Kernels ask for one with fma().
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--device-as-default-execution-space")


@cache
def headers() -> dict[str, str]:
    """Every CUDA header of the package, by the name that includes it."""
    return {path.name: path.read_text() for path in sorted(_PACKAGE.rglob("*.cuh"))}


def compile_cubin(source: str, architecture: int) -> bytes:
    from cupy.cuda import nvrtc

    texts = [text.encode() for text in headers().values()]
    names = [name.encode() for name in headers()]
    program = nvrtc.createProgram(source, "mgreduce.cu", texts, names)
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture=sm_{architecture}"])
        # CuPy cuts off the last byte, a zero, as if the cubin were a C string.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"NVRTC {nvrtc.getVersion()} could not compile a kernel for sm_{architecture}:\n"
            f"{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def cached_cubin(source: str, architecture: int) -> bytes:
    from cupy.cuda import nvrtc

    identity = repr((source, architecture, OPTIONS, nvrtc.getVersion(), headers()))
    path = _cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest:
            return cubin

    cubin = compile_cubin(source, architecture)
    # A cache that can't be written costs only time. The rename keeps workers from racing.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(cubin).digest() + cubin)
        Path(draft.name).replace(path)
    return cubin


def _cache_folder() -> Path:
    if chosen := os.environ.get("MGREDUCE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mgreduce"
