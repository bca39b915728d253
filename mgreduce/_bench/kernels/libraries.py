"""How mgreduce and each peer sum a CuPy array, without copying it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mgreduce
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.oracle import Axes
from mgreduce._bench.timing import Call

Peer = Callable[[Any, Axes], Call]

_XLA_ALIGNMENT = 16


class UnsupportedCaseError(Exception):
    """A peer can't take this array in place."""


def wait_for_cupy(_result: object = None) -> None:
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def our_sum(array: Any, axes: Axes) -> Call:
    return Call(partial(mgreduce.sum, array, axes), wait_for_cupy)


def cupy_sum(array: Any, axes: Axes) -> Call:
    return Call(partial(array.sum, axes), wait_for_cupy)


def load_peers(names: Sequence[str] | None = None) -> tuple[dict[str, Peer], dict[str, str]]:
    """The named peers, or all that load; and for each that was left out, the reason."""
    peers, absent = {}, {}
    for name in _LOADERS if names is None else names:
        try:
            peers[name] = _LOADERS[name]()
        except (ImportError, OSError, RuntimeError) as error:
            if names is not None:
                raise BenchmarkError(
                    f"the peer {name} can't run ({error}). "
                    "Install its CUDA build, or leave it out of --peers."
                ) from error
            absent[name] = str(error)
    return peers, absent


def _load_torch() -> Peer:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU")

    def torch_sum(array: Any, axes: Axes) -> Call:
        # Given one through DLPack, PyTorch aborts the process instead of raising.
        if min(array.strides) < 0:
            raise UnsupportedCaseError("PyTorch has no negative strides")
        tensor = torch.from_dlpack(array)
        start = tensor.sum if axes is None else partial(tensor.sum, axes)
        return Call(start, lambda _: torch.cuda.synchronize())

    return torch_sum


def _load_jax() -> Peer:
    # Otherwise JAX takes three quarters of the GPU's memory when it starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_enable_x64", True)
    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX sees no GPU")
    return _jax_sum


def _jax_sum(array: Any, axes: Axes) -> Call:
    import jax

    # JAX has no views, so it gets the axes in memory order and transposes under `jit`.
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    stored = array.transpose(order)
    if not stored.flags.c_contiguous:
        raise UnsupportedCaseError("JAX has no reversed or strided views")
    if stored.data.ptr % _XLA_ALIGNMENT:
        raise UnsupportedCaseError(f"JAX needs data aligned to {_XLA_ALIGNMENT} bytes")
    restore = tuple(order.index(axis) for axis in range(array.ndim))
    compiled = jax.jit(lambda values: values.transpose(restore).sum(axis=axes))
    start = partial(compiled, jax.numpy.from_dlpack(stored))
    return Call(start, lambda result: result.block_until_ready())


_LOADERS: dict[str, Callable[[], Peer]] = {
    "cupy": lambda: cupy_sum,
    "torch": _load_torch,
    "jax": _load_jax,
}
