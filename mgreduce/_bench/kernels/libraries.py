"""How mgreduce and each peer reduce a CuPy array, without copying it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import mgreduce
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.groups import GROUPED, Grouped, inputs, module_of
from mgreduce._bench.kernels.operations import FUSED, Fused
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes
from mgreduce._bench.timing import Call

Calls = Call | dict[str, Call]  # Of several idioms, the fastest counts.
Peer = Callable[[Any, Axes, str], Calls]  # The last argument names the operation.

_XLA_ALIGNMENT = 16
_TORCH_AS_NUMPY = (
    *("sum", "nansum", "prod", "mean", "nanmean"),
    *("argmin", "argmax", "any", "all", "count_nonzero"),
)
_METHODS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")


class UnsupportedCaseError(Exception):
    """A peer can't take this array in place, or would take too long."""


class GroupForms(NamedTuple):
    """What a library has for groups. All but the histograms take flat labels and a size."""

    call: Callable[..., Call]  # Takes a function of the library's arrays, then CuPy's arrays.
    even_bins: Callable[[Any, int, tuple[float, float]], Any]
    given_bins: Callable[[Any, Any], Any]
    sums: dict[str, Callable[[Any, Any, int], Any]]  # The first also adds whole rows.
    tally: Callable[[Any, int], Any]
    maximum: Callable[[Any, Any, int], Any]
    pools: dict[str, Callable[..., Any]]  # Means of windows of some `side`.


def wait_for_cupy(_result: object = None) -> None:
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def empty_cupy_pool() -> None:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()


def our_sum(array: Any, axes: Axes) -> Call:
    return Call(partial(mgreduce.sum, array, axes), wait_for_cupy)


def cupy_call(array: Any, axes: Axes, operation: str) -> Call:
    import cupy

    if operation in FUSED:
        return Call(partial(_unfused, cupy, FUSED[operation], axes, *array), wait_for_cupy)
    return Call(partial(_as_numpy_has_it(cupy, operation, axes), array), wait_for_cupy)


def _cupy_calls(array: Any, axes: Axes, operation: str) -> Calls:
    if operation in GROUPED:
        return _grouped(_cupy_forms(module_of(array)), GROUPED[operation], array)
    return cupy_call(array, axes, operation)


DEFAULT_SUM: dict[str, Peer] = {"default sum": lambda array, axes, _: our_sum(array, axes)}


def _as_numpy_has_it(xp: ModuleType, operation: str, axes: Axes) -> Callable[[Any], Any]:
    if operation == "stats":
        forms = [_as_numpy_has_it(xp, name, axes) for name in FOUR_STATISTICS]
        return lambda array: [form(array) for form in forms]
    axis, plain_name = plain_axis(axes), operation.removeprefix("nan")
    if plain_name in _COMPOSED:
        mean = xp.mean if operation == plain_name else xp.nanmean
        return partial(_COMPOSED[plain_name], xp, partial(mean, axis=axis, keepdims=True), axis)
    if plain_name in ("argmin", "argmax") and isinstance(axis, tuple):
        return lambda array: getattr(xp, operation)(_merged_last(xp, array, axis), axis=-1)
    # CuPy's methods cost less a call than its functions.
    if operation in _METHODS:
        return methodcaller(operation, axis)
    return partial(getattr(xp, operation), axis=axis)


def _merged_last(xp: ModuleType, array: Any, axes: tuple[int, ...]) -> Any:
    moved = xp.moveaxis(array, axes, tuple(range(-len(axes), 0)))
    return moved.reshape(*moved.shape[: -len(axes)], -1)


def _standard_moment(power: int, xp: ModuleType, mean: Any, axis: Any, array: Any) -> Any:
    deviations = array - mean(array)
    moment = mean(deviations**power) / mean(deviations**2) ** (power / 2)
    return xp.squeeze(moment - 3 if power == 4 else moment, axis)


def _root_mean_square(xp: ModuleType, mean: Any, axis: Any, array: Any) -> Any:
    return xp.squeeze(xp.sqrt(mean(abs(array * 1.0) ** 2)), axis)


# What NumPy has no function for.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "rms": _root_mean_square,
    "skew": partial(_standard_moment, 3),
    "kurtosis": partial(_standard_moment, 4),
    "count": lambda xp, _, axis, array: xp.sum(array == array, axis),
}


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


def _grouped(forms: GroupForms, row: Grouped, array: Any) -> Calls:
    if not row.with_peers:
        raise UnsupportedCaseError("its atomic operations on one address would take seconds")
    (values, keywords), xp = inputs(row, array), module_of(array)
    flat = values.reshape(-1)
    if "range" in keywords:
        return forms.call(lambda a: forms.even_bins(a, keywords["bins"], keywords["range"]), flat)
    if "bins" in keywords:
        return forms.call(forms.given_bins, flat, xp.asarray(keywords["bins"]))
    if "factors" in keywords:
        side, pools = keywords["factors"][0], {"reshape": mean_of_windows, **forms.pools}
        return {name: forms.call(partial(own, side=side), values) for name, own in pools.items()}

    labels, size = xp.asarray(keywords["by"]).reshape(-1), keywords["size"]
    if row.axes is None:
        reduce = partial(_by_label, forms, row.names, size)
        return {
            name: forms.call(partial(reduce, add), labels, flat) for name, add in forms.sums.items()
        }
    # What depends on the labels alone is made beforehand, and isn't timed.
    one_hot = (np.arange(size)[:, None] == mgreduce.to_host(labels)).astype(np.float32)
    is_mean, counts = row.names == ("mean",), one_hot.sum(1, keepdims=True)
    rows, (name, add) = values.reshape(len(values), -1), next(iter(forms.sums.items()))

    def scatter(labels: Any, rows: Any, counts: Any) -> Any:
        return add(labels, rows, size) / counts if is_mean else add(labels, rows, size)

    weights = xp.asarray(one_hot / counts if is_mean else one_hot)
    return {
        name: forms.call(scatter, labels, rows, xp.asarray(counts)),
        "one-hot product": forms.call(lambda left, right: left @ right, weights, rows),
    }


def _by_label(
    forms: GroupForms, names: tuple[str, ...], size: int, add: Any, labels: Any, values: Any
) -> Any:
    total = add(labels, values, size)
    if names == ("sum",):
        return total
    count = forms.tally(labels, size)
    mean = total / count
    variance = add(labels, values * values, size) / count - mean * mean
    return count, mean, variance**0.5, forms.maximum(labels, values, size)


def mean_of_windows(array: Any, side: int, mean: Any = None) -> Any:
    split = [own for length in array.shape for own in (length // side, side)]
    windows = array.reshape(split)
    return mean(windows, axis=(1, 3, 5)) if mean else windows.mean((1, 3, 5))


def _cupy_forms(xp: ModuleType) -> GroupForms:
    def scatter(ufunc: Any, start: float, labels: Any, values: Any, size: int) -> Any:
        totals = xp.full((size, *values.shape[1:]), start, np.float32)
        ufunc.at(totals, labels, values.astype(np.float32, copy=False))
        return totals

    return GroupForms(
        lambda function, *arrays: Call(partial(function, *arrays), wait_for_cupy),
        lambda values, bins, ends: xp.histogram(values, bins, ends)[0],
        lambda values, edges: xp.histogram(values, edges)[0],
        {"add.at": partial(scatter, xp.add, 0), "bincount": xp.bincount},
        lambda labels, size: xp.bincount(labels, minlength=size),
        partial(scatter, xp.maximum, -np.inf),
        {},
    )


def _torch_forms(torch: ModuleType) -> GroupForms:
    def call(function: Any, *arrays: Any) -> Call:
        start = partial(function, *map(torch.from_dlpack, arrays))
        return Call(start, lambda _: torch.cuda.synchronize())

    def given_bins(values: Any, edges: Any) -> Any:
        places = torch.bucketize(values, edges[1:-1], out_int32=True, right=True)
        return torch.bincount(places, minlength=len(edges) - 1)

    def index_add(labels: Any, values: Any, size: int) -> Any:
        values = values.float()
        return values.new_zeros((size, *values.shape[1:])).index_add_(0, labels, values)

    def maximum(labels: Any, values: Any, size: int) -> Any:
        return values.new_full((size,), -np.inf).index_reduce_(0, labels, values, "amax")

    return GroupForms(
        call,
        lambda values, bins, ends: torch.histc(values.float(), bins, *ends),
        given_bins,
        {
            "index_add_": index_add,
            "bincount": lambda labels, values, size: torch.bincount(labels, values.float(), size),
        },
        lambda labels, size: torch.bincount(labels, minlength=size),
        maximum,
        {"avg_pool3d": lambda values, side: torch.nn.functional.avg_pool3d(values[None], side)},
    )


def _jax_forms(jax: ModuleType) -> GroupForms:
    def call(function: Any, *arrays: Any) -> Call:
        start = partial(jax.jit(function), *map(jax.numpy.from_dlpack, arrays))
        return Call(start, jax.block_until_ready)

    def segment_sum(labels: Any, values: Any, size: int) -> Any:
        return jax.ops.segment_sum(values.astype(np.float32), labels, size)

    return GroupForms(
        call,
        lambda values, bins, ends: jax.numpy.histogram(values, bins, ends)[0],
        lambda values, edges: jax.numpy.histogram(values, edges)[0],
        {"segment_sum": segment_sum},
        lambda labels, size: jax.numpy.bincount(labels, length=size),
        lambda labels, values, size: jax.ops.segment_max(values, labels, size),
        {},
    )


def plain_axis(axes: Axes) -> int | Axes:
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

    def by_dim(function: Any, tensor: Any, dim: Any) -> Any:
        return function(tensor) if dim is None else function(tensor, dim=dim)

    forms: dict[str, Callable[[Any, Any], Any]] = {
        # max with a dimension finds the indices too.
        "max": lambda tensor, dim: tensor.max() if dim is None else tensor.amax(dim),
        "min": lambda tensor, dim: tensor.min() if dim is None else tensor.amin(dim),
        "var": lambda tensor, dim: torch.var(tensor, dim=dim, correction=0),
        "std": lambda tensor, dim: torch.std(tensor, dim=dim, correction=0),
        **{name: partial(by_dim, getattr(torch, name)) for name in _TORCH_AS_NUMPY},
        # The lower of the middle two, which is less work. torch.quantile refuses large inputs.
        "median": lambda tensor, dim: tensor.median() if dim is None else tensor.median(dim).values,
        "stats": lambda tensor, dim: (
            torch.aminmax(tensor, dim=dim),
            torch.std_mean(tensor, dim=dim, correction=0),
        ),
    }

    def torch_call(array: Any, axes: Axes, operation: str) -> Calls:
        torch.cuda.empty_cache()  # No other library can use what earlier cases left there.
        if operation in GROUPED:
            return _grouped(_torch_forms(torch), GROUPED[operation], array)
        # Given one through DLPack, PyTorch aborts the process instead of raising.
        if min(array.strides) < 0:
            raise UnsupportedCaseError("PyTorch has no negative strides")
        if operation in FUSED:
            start = partial(_unfused, torch, FUSED[operation], axes, *torch.from_dlpack(array))
        elif operation in forms:
            start = partial(forms[operation], torch.from_dlpack(array), plain_axis(axes))
        else:
            raise UnsupportedCaseError(f"PyTorch has no {operation}")
        return Call(start, lambda _: torch.cuda.synchronize())

    return torch_call


def _load_jax() -> Peer:
    # Otherwise JAX takes three quarters of the GPU's memory when it starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_enable_x64", True)
    # Otherwise a matrix product rounds float32 to 11 bits.
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX sees no GPU")
    return _jax_call


def _jax_call(array: Any, axes: Axes, operation: str) -> Calls:
    import jax

    if operation in GROUPED:
        return _grouped(_jax_forms(jax), GROUPED[operation], array)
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
    "cupy": lambda: _cupy_calls,
    "torch": _load_torch,
    "jax": _load_jax,
}
