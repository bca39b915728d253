"""How mgreduce and each peer reduce a CuPy array, without copying it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from types import ModuleType
from typing import Any

import mgreduce
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.kernels.operations import FUSED, Fused
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes
from mgreduce._bench.timing import Call

Peer = Callable[[Any, Axes, str], Call]  # The last argument names the operation.

_XLA_ALIGNMENT = 16


class UnsupportedCaseError(Exception):
    """A peer can't take this array in place."""


def wait_for_cupy(_result: object = None) -> None:
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def our_sum(array: Any, axes: Axes) -> Call:
    return Call(partial(mgreduce.sum, array, axes), wait_for_cupy)


def cupy_call(array: Any, axes: Axes, operation: str) -> Call:
    import cupy

    if operation in FUSED:
        return Call(partial(_unfused, cupy, FUSED[operation], axes, *array), wait_for_cupy)
    return Call(partial(_as_numpy_has_it(cupy, operation, axes), array), wait_for_cupy)


DEFAULT_SUM: dict[str, Peer] = {"default sum": lambda array, axes, _: our_sum(array, axes)}


def _as_numpy_has_it(xp: ModuleType, operation: str, axes: Axes) -> Callable[[Any], Any]:
    if operation == "stats":
        forms = [_as_numpy_has_it(xp, name, axes) for name in FOUR_STATISTICS]
        return lambda array: [form(array) for form in forms]
    axis = _plain(axes)
    # CuPy's methods cost less a call than its functions.
    if operation.startswith("nan"):
        return partial(getattr(xp, operation), axis=axis)
    return methodcaller(operation, axis)


def _unfused(xp: Any, fused: Fused, axes: Axes, *arrays: Any) -> Any:
    """As CuPy, PyTorch and JAX all spell it. None of them has corr or kurtosis along axes."""
    values, axis = fused.values(xp, *arrays), tuple(range(arrays[0].ndim)) if axes is None else axes
    if fused.statistic not in ("corr", "kurtosis"):
        return getattr(xp, {"max": "amax"}.get(fused.statistic, fused.statistic))(values[0], axis)
    a, *others = (own - own.mean(axis, keepdims=True) for own in values)
    if not others:
        return ((a * a) ** 2).mean(axis) / (a * a).mean(axis) ** 2 - 3
    [b] = others
    return (a * b).sum(axis) / xp.sqrt((a * a).sum(axis) * (b * b).sum(axis))


def _plain(axes: Axes) -> int | Axes:
    """The peers' argmax takes no tuple."""
    return axes[0] if axes and len(axes) == 1 else axes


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

    forms: dict[str, Callable[[Any, Any], Any]] = {
        "sum": lambda tensor, dim: tensor.sum() if dim is None else tensor.sum(dim),
        # max with a dimension finds the indices too.
        "max": lambda tensor, dim: tensor.max() if dim is None else tensor.amax(dim),
        "argmax": lambda tensor, dim: torch.argmax(tensor, dim=dim),
        "var": lambda tensor, dim: torch.var(tensor, dim=dim, correction=0),
        "nanmean": lambda tensor, dim: torch.nanmean(tensor, dim=dim),
        "stats": lambda tensor, dim: (
            torch.aminmax(tensor, dim=dim),
            torch.std_mean(tensor, dim=dim, correction=0),
        ),
    }

    def torch_call(array: Any, axes: Axes, operation: str) -> Call:
        # Given one through DLPack, PyTorch aborts the process instead of raising.
        if min(array.strides) < 0:
            raise UnsupportedCaseError("PyTorch has no negative strides")
        if operation in FUSED:
            start = partial(_unfused, torch, FUSED[operation], axes, *torch.from_dlpack(array))
        else:
            start = partial(forms[operation], torch.from_dlpack(array), _plain(axes))
        return Call(start, lambda _: torch.cuda.synchronize())

    return torch_call


def _load_jax() -> Peer:
    # Otherwise JAX takes three quarters of the GPU's memory when it starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_enable_x64", True)
    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX sees no GPU")
    return _jax_call


def _jax_call(array: Any, axes: Axes, operation: str) -> Call:
    import jax

    if operation in FUSED:
        fused = jax.jit(partial(_unfused, jax.numpy, FUSED[operation], axes))
        return Call(partial(fused, *map(jax.numpy.from_dlpack, array)), jax.block_until_ready)
    # JAX has no views, so it gets the axes in memory order and transposes under `jit`.
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    stored = array.transpose(order)
    if not stored.flags.c_contiguous:
        raise UnsupportedCaseError("JAX has no reversed or strided views")
    if stored.data.ptr % _XLA_ALIGNMENT:
        raise UnsupportedCaseError(f"JAX needs data aligned to {_XLA_ALIGNMENT} bytes")
    restore = tuple(order.index(axis) for axis in range(array.ndim))
    # Under one `jit`, XLA is free to fuse several statistics into one read.
    form = _as_numpy_has_it(jax.numpy, operation, axes)
    compiled = jax.jit(lambda values: form(values.transpose(restore)))
    start = partial(compiled, jax.numpy.from_dlpack(stored))
    return Call(start, jax.block_until_ready)


_LOADERS: dict[str, Callable[[], Peer]] = {
    "cupy": lambda: cupy_call,
    "torch": _load_torch,
    "jax": _load_jax,
}
