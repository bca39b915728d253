"""Compiles kernels with NVRTC, and keeps them on disk.

NVRTC is called directly because CuPy's own compile step flushes float32 subnormals to zero.
"""

from collections.abc import Sequence

from mgreduce._backends import disk_cache
from mgreduce._backends.cuda.driver import why_too_old
from mgreduce._core.errors import GpuUnavailableError

# Without fused multiply-adds the GPU rounds as NumPy does. Kernels ask for one with fma().
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--device-as-default-execution-space")


def headers() -> dict[str, str]:
    """Every CUDA header of the package, by the name that includes it."""
    return disk_cache.package_files("*.cuh")


def _target(architecture: int, supported: Sequence[int]) -> str:
    """Machine code, or for a card that NVRTC doesn't know, PTX for the driver to finish."""
    if reason := why_too_old(architecture):
        raise GpuUnavailableError(f'{reason}. Pass device="cpu".')
    if architecture < min(supported):
        raise GpuUnavailableError(
            f"The installed CUDA no longer compiles for compute capability {architecture / 10}. "
            'Uninstall cupy-cuda13x and run pip install "mgreduce[cuda12]", or pass device="cpu".'
        )
    nearest = max(number for number in supported if number <= architecture)
    return f"sm_{nearest}" if nearest == architecture else f"compute_{nearest}"


def compile_kernel(source: str, architecture: int) -> bytes:
    """Compiles to a cubin or to PTX. The driver loads either."""
    from cupy.cuda import nvrtc

    target = _target(architecture, nvrtc.getSupportedArchs())
    texts = [text.encode() for text in headers().values()]
    names = [name.encode() for name in headers()]
    program = nvrtc.createProgram(source, "mgreduce.cu", texts, names)
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={target}"])
        product = nvrtc.getCUBIN if target.startswith("sm_") else nvrtc.getPTX
        # CuPy cuts off the last byte, a zero, as if either were a C string.
        return bytes(product(program)) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"NVRTC {nvrtc.getVersion()} could not compile a kernel for {target}:\n"
            f"{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def cached_kernel(source: str, architecture: int) -> bytes:
    from cupy.cuda import nvrtc

    identity = source, architecture, OPTIONS, nvrtc.getVersion(), headers()
    path = disk_cache.path_for(identity, ".kernel")
    if (image := disk_cache.read(path)) is None:
        disk_cache.write(path, image := compile_kernel(source, architecture))
    return image
