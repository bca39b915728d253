"""How CuPy, PyTorch and JAX each reduce a CuPy array, without copying it."""

import os
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

import mgreduce
from mgreduce._bench.groups import GROUPED, Grouped, inputs, mean_of_windows
from mgreduce._bench.kernels.operations import FUSED, Fused
from mgreduce._bench.machine import UnsupportedCaseError, array_module, module_of, wait_for_gpu
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes, plain_axis
from mgreduce._bench.timing import Call

Idioms = dict[str, Call]  # The fastest counts. A library's only idiom has an empty name.

_XLA_ALIGNMENT = 16
_METHODS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")
_TORCH_AS_NUMPY = (
    *("sum", "nansum", "prod", "mean", "nanmean"),
    *("argmin", "argmax", "any", "all", "count_nonzero"),
)


class Cupy:
    """CuPy as a peer. The other peers override what they spell differently."""

    # The methods that add values by flat labels. The first also adds whole rows.
    sums: ClassVar = {"add.at": "add_at", "bincount": "bincount"}

    def __init__(self) -> None:
        self.xp: Any = array_module()

    def __call__(self, array: Any, axes: Axes, operation: str) -> Idioms:
        if operation in GROUPED:
            return self.grouped(GROUPED[operation], array)
        if operation in FUSED:
            return {"": self.call(partial(_unfused, self.xp, FUSED[operation], axes), *array)}
        return {"": self.statistic(array, axes, operation)}

    def call(self, function: Callable[..., Any], *arrays: Any) -> Call:
        """Binds a function of this library's arrays to CuPy's arrays."""
        return Call(partial(function, *arrays), wait_for_gpu)

    def statistic(self, array: Any, axes: Axes, name: str) -> Call:
        return self.call(_as_numpy_has_it(self.xp, name, axes), array)

    def grouped(self, row: Grouped, array: Any) -> Idioms:
        if not row.with_peers:
            raise UnsupportedCaseError("its atomic operations on one address would take seconds")
        (values, keywords), xp = inputs(row, array), module_of(array)
        flat = values.reshape(-1)
        if "range" in keywords:
            return {"": self.call(lambda a: self.even_bins(a, **keywords), flat)}
        if "bins" in keywords:
            return {"": self.call(self.given_bins, flat, xp.asarray(keywords["bins"]))}
        if "factors" in keywords:
            return self.windows(values, keywords["factors"][0])

        labels, size = xp.asarray(keywords["by"]).reshape(-1), keywords["size"]
        sums = {idiom: getattr(self, method) for idiom, method in self.sums.items()}
        if row.axes is None:
            reduce = partial(self.by_label, row.names, size)
            return {idiom: self.call(partial(reduce, sums[idiom]), labels, flat) for idiom in sums}
        # What depends on the labels alone is made beforehand, and isn't timed.
        one_hot = (np.arange(size)[:, None] == mgreduce.to_host(labels)).astype(np.float32)
        is_mean, counts = row.names == ("mean",), one_hot.sum(1, keepdims=True)
        rows, (idiom, add) = values.reshape(len(values), -1), next(iter(sums.items()))

        def scatter(labels: Any, rows: Any, counts: Any) -> Any:
            return add(labels, rows, size) / counts if is_mean else add(labels, rows, size)

        weights = xp.asarray(one_hot / counts if is_mean else one_hot)
        return {
            idiom: self.call(scatter, labels, rows, xp.asarray(counts)),
            "one-hot product": self.call(lambda left, right: left @ right, weights, rows),
        }

    def by_label(self, names: tuple[str, ...], size: int, add: Any, by: Any, values: Any) -> Any:
        total = add(by, values, size)
        if names == ("sum",):
            return total
        count = self.tally(by, size)
        mean = total / count
        variance = add(by, values * values, size) / count - mean * mean
        return count, mean, variance**0.5, self.maximum(by, values, size)

    def windows(self, values: Any, side: int) -> Idioms:
        return {"reshape": self.call(partial(mean_of_windows, side=side), values)}

    def even_bins(self, values: Any, bins: int, range: tuple[float, float]) -> Any:
        return self.xp.histogram(values, bins, range)[0]

    def given_bins(self, values: Any, edges: Any) -> Any:
        return self.xp.histogram(values, edges)[0]

    def tally(self, labels: Any, size: int) -> Any:
        return self.xp.bincount(labels, minlength=size)

    def bincount(self, labels: Any, values: Any, size: int) -> Any:
        return self.xp.bincount(labels, values, size)

    def add_at(self, labels: Any, values: Any, size: int, ufunc: Any = None, start: Any = 0) -> Any:
        totals = self.xp.full((size, *values.shape[1:]), start, np.float32)
        (ufunc or self.xp.add).at(totals, labels, values.astype(np.float32, copy=False))
        return totals

    def maximum(self, labels: Any, values: Any, size: int) -> Any:
        return self.add_at(labels, values, size, self.xp.maximum, -np.inf)


class Torch(Cupy):
    sums: ClassVar = {"index_add_": "index_add", "bincount": "bincount"}

    def __init__(self) -> None:
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch sees no GPU")

        def by_dim(function: Any, tensor: Any, dim: Any) -> Any:
            return function(tensor) if dim is None else function(tensor, dim=dim)

        self.xp = torch
        self.forms: dict[str, Callable[[Any, Any], Any]] = {
            # max with a dimension finds the indices too.
            "max": lambda a, dim: a.max() if dim is None else a.amax(dim),
            "min": lambda a, dim: a.min() if dim is None else a.amin(dim),
            "var": lambda a, dim: torch.var(a, dim=dim, correction=0),
            "std": lambda a, dim: torch.std(a, dim=dim, correction=0),
            **{name: partial(by_dim, getattr(torch, name)) for name in _TORCH_AS_NUMPY},
            # The lower of the middle two, which is less work. torch.quantile refuses large inputs.
            "median": lambda a, dim: a.median() if dim is None else a.median(dim).values,
            "stats": lambda a, dim: (
                torch.aminmax(a, dim=dim),
                torch.std_mean(a, dim=dim, correction=0),
            ),
        }

    def __call__(self, array: Any, axes: Axes, operation: str) -> Idioms:
        self.xp.cuda.empty_cache()  # No other library can use what earlier cases left there.
        if min(array.strides) < 0:  # Given one through DLPack, PyTorch aborts the process.
            raise UnsupportedCaseError("PyTorch has no negative strides")
        return super().__call__(array, axes, operation)

    def call(self, function: Callable[..., Any], *arrays: Any) -> Call:
        start = partial(function, *map(self.xp.from_dlpack, arrays))
        return Call(start, lambda _: self.xp.cuda.synchronize())

    def statistic(self, array: Any, axes: Axes, name: str) -> Call:
        if name not in self.forms:
            raise UnsupportedCaseError(f"PyTorch has no {name}")
        form, dim = self.forms[name], plain_axis(axes)
        return self.call(lambda tensor: form(tensor, dim), array)

    def windows(self, values: Any, side: int) -> Idioms:
        pool = self.call(lambda a: self.xp.nn.functional.avg_pool3d(a[None], side), values)
        return super().windows(values, side) | {"avg_pool3d": pool}

    def even_bins(self, values: Any, bins: int, range: tuple[float, float]) -> Any:
        return self.xp.histc(values.float(), bins, *range)

    def given_bins(self, values: Any, edges: Any) -> Any:
        places = self.xp.bucketize(values, edges[1:-1], out_int32=True, right=True)
        return self.tally(places, len(edges) - 1)

    def bincount(self, labels: Any, values: Any, size: int) -> Any:
        return self.xp.bincount(labels, values.float(), size)

    def index_add(self, labels: Any, values: Any, size: int) -> Any:
        values = values.float()
        return values.new_zeros((size, *values.shape[1:])).index_add_(0, labels, values)

    def maximum(self, labels: Any, values: Any, size: int) -> Any:
        return values.new_full((size,), -np.inf).index_reduce_(0, labels, values, "amax")


class Jax(Cupy):
    sums: ClassVar = {"segment_sum": "segment_sum"}

    def __init__(self) -> None:
        # Otherwise JAX takes three quarters of the GPU's memory when it starts.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        jax.config.update("jax_enable_x64", True)
        # Otherwise a matrix product rounds float32 to 11 bits.
        jax.config.update("jax_default_matmul_precision", "highest")
        if jax.default_backend() != "gpu":
            raise RuntimeError("JAX sees no GPU")
        self.jax, self.xp = jax, jax.numpy

    def call(self, function: Callable[..., Any], *arrays: Any) -> Call:
        start = partial(self.jax.jit(function), *map(self.xp.from_dlpack, arrays))
        return Call(start, self.jax.block_until_ready)

    def statistic(self, array: Any, axes: Axes, name: str) -> Call:
        # JAX has no views, so it gets the axes in memory order and transposes under `jit`.
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        stored = array.transpose(order)
        if not stored.flags.c_contiguous:
            raise UnsupportedCaseError("JAX has no reversed or strided views")
        if stored.data.ptr % _XLA_ALIGNMENT:
            raise UnsupportedCaseError(f"JAX needs data aligned to {_XLA_ALIGNMENT} bytes")
        restore = tuple(order.index(axis) for axis in range(array.ndim))
        # Under one `jit`, XLA is free to fuse several statistics into one read.
        form = _as_numpy_has_it(self.xp, name, axes)
        return self.call(lambda values: form(values.transpose(restore)), stored)

    def tally(self, labels: Any, size: int) -> Any:
        return self.xp.bincount(labels, length=size)

    def segment_sum(self, labels: Any, values: Any, size: int) -> Any:
        return self.jax.ops.segment_sum(values.astype(np.float32), labels, size)

    def maximum(self, labels: Any, values: Any, size: int) -> Any:
        return self.jax.ops.segment_max(values, labels, size)


PEERS = {"cupy": Cupy, "torch": Torch, "jax": Jax}


def default_sum(array: Any, axes: Axes, _operation: str = "") -> Idioms:
    """Our own plain sum, as a peer."""
    return {"": Call(partial(mgreduce.sum, array, axes), wait_for_gpu)}


def _as_numpy_has_it(xp: Any, name: str, axes: Axes) -> Callable[[Any], Any]:
    """A statistic as a function of an array, for a library with NumPy's interface."""
    if name == "stats":
        forms = [_as_numpy_has_it(xp, part, axes) for part in FOUR_STATISTICS]
        return lambda array: [form(array) for form in forms]
    axis, plain_name = plain_axis(axes), name.removeprefix("nan")
    mean = partial(xp.mean if name == plain_name else xp.nanmean, axis=axis, keepdims=True)

    def standard_moment(power: int, array: Any) -> Any:
        deviations = array - mean(array)
        moment = mean(deviations**power) / mean(deviations**2) ** (power / 2)
        return xp.squeeze(moment - 3 if power == 4 else moment, axis)

    def over_merged_axes(axes: tuple[int, ...], array: Any) -> Any:
        moved = xp.moveaxis(array, axes, tuple(range(-len(axes), 0)))
        return getattr(xp, name)(moved.reshape(*moved.shape[: -len(axes)], -1), axis=-1)

    composed: dict[str, Callable[[Any], Any]] = {  # NumPy has no function for these.
        "rms": lambda array: xp.squeeze(xp.sqrt(mean(abs(array * 1.0) ** 2)), axis),
        "skew": partial(standard_moment, 3),
        "kurtosis": partial(standard_moment, 4),
        "count": lambda array: xp.sum(array == array, axis),
    }
    if plain_name in composed:
        return composed[plain_name]
    if plain_name in ("argmin", "argmax") and isinstance(axis, tuple):
        return partial(over_merged_axes, axis)
    # CuPy's methods cost less a call than its functions.
    return methodcaller(name, axis) if name in _METHODS else partial(getattr(xp, name), axis=axis)


def _unfused(xp: Any, fused: Fused, axes: Axes, *arrays: Any) -> Any:
    """An expression as all three peers spell it. None has corr or kurtosis along axes."""
    values, axis = fused.values(xp, *arrays), tuple(range(arrays[0].ndim)) if axes is None else axes
    if fused.statistic not in ("corr", "kurtosis"):
        return getattr(xp, {"max": "amax"}.get(fused.statistic, fused.statistic))(values[0], axis)
    a, *others = (value - value.mean(axis, keepdims=True) for value in values)
    if not others:
        return ((a * a) ** 2).mean(axis) / (a * a).mean(axis) ** 2 - 3
    [b] = others
    return (a * b).sum(axis) / xp.sqrt((a * a).sum(axis) * (b * b).sum(axis))
