"""How CuPy, PyTorch and JAX each reduce a CuPy array, without copying it."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

import mgreduce
from mgreduce._bench.analyses import AnalysisCall
from mgreduce._bench.machine import Call, array_module, module_of, wait_for_gpu
from mgreduce._bench.operations import ByGroup, Fused, Scanned, mean_of_windows, operation_named
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes

# A library's ways to write one case, of which the fastest counts. An only way has an empty name.
Idioms = dict[str, Call]

_XLA_ALIGNMENT = 16
_METHODS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")
_TORCH_AS_NUMPY = (
    *("sum", "nansum", "prod", "mean", "nanmean"),
    *("argmin", "argmax", "any", "all", "count_nonzero"),
)


class Cupy:
    """CuPy as a peer. The other peers override what they spell differently."""

    pools: Mapping[str, Any] = {"reshape": mean_of_windows}  # The ways to average windows.

    def __init__(self) -> None:
        xp = self.xp = array_module()

        def scatter(ufunc: Any, start: float, by: Any, values: Any, size: int) -> Any:
            totals = xp.full((size, *values.shape[1:]), start, np.float32)
            ufunc.at(totals, by, values.astype(np.float32, copy=False))
            return totals

        # The ways to add values by flat labels. The first also adds whole rows.
        self.sums: dict[str, Any] = {"add.at": partial(scatter, xp.add, 0), "bincount": xp.bincount}
        self.maximum: Any = partial(scatter, xp.maximum, -np.inf)
        self.tally: Any = lambda by, size: xp.bincount(by, minlength=size)

    def __call__(self, array: Any, axes: Axes, operation: str) -> Idioms:
        if isinstance(row := operation_named(operation), ByGroup):
            return self.grouped(row, array)
        if isinstance(row, Fused):
            return {"": self.call(partial(_unfused, self.xp, row, axes), *array)}
        if isinstance(row, AnalysisCall):
            return {"": self.call(partial(row.plain, self.xp), *row.inputs(array))}
        if isinstance(row, Scanned):
            shifts = self.call(partial(row.by_shifts, self.xp, axes), array)
            if not (axes and row.window):
                return {"": shifts}
            windows = self.call(partial(self.over_windows, row, *axes), array)
            return {"shifts": shifts, "windows": windows}
        return {"": self.statistic(array, axes, operation)}

    def call(self, function: Callable[..., Any], *arrays: Any) -> Call:
        """Binds a function of this library's arrays to CuPy arrays, without copying them."""
        return Call(partial(function, *arrays), wait_for_gpu)

    def statistic(self, array: Any, axes: Axes, name: str) -> Call:
        return self.call(_as_numpy_has_it(self.xp, name, axes), array)

    def grouped(self, row: ByGroup, array: Any) -> Idioms:
        if not row.with_peers:
            raise NotImplementedError("its atomic operations on one address would take seconds")
        (values, keywords), xp = row.inputs(array), module_of(array)
        flat = values.reshape(-1)
        if "range" in keywords:
            return {"": self.call(partial(self.histogram, **keywords), flat)}
        if "bins" in keywords:
            return {"": self.call(self.histogram, flat, xp.asarray(keywords["bins"]))}
        if "factors" in keywords:
            side = keywords["factors"][0]
            return {key: self.call(partial(f, side=side), values) for key, f in self.pools.items()}

        labels, size = xp.asarray(keywords["by"]).reshape(-1), keywords["size"]
        if row.axes is None:
            reduce, sums = partial(self.by_label, row.names, size), self.sums
            return {idiom: self.call(partial(reduce, sums[idiom]), labels, flat) for idiom in sums}
        # What depends on the labels alone is made beforehand, and isn't timed.
        one_hot = (np.arange(size)[:, None] == mgreduce.to_host(labels)).astype(np.float32)
        is_mean, counts = row.names == ("mean",), one_hot.sum(1, keepdims=True)
        rows, (idiom, add) = values.reshape(len(values), -1), next(iter(self.sums.items()))

        def scatter(labels: Any, rows: Any, counts: Any) -> Any:
            return add(labels, rows, size) / counts if is_mean else add(labels, rows, size)

        weights = xp.asarray(one_hot / counts if is_mean else one_hot)
        return {
            idiom: self.call(scatter, labels, rows, xp.asarray(counts)),
            "one-hot product": self.call(lambda left, right: left @ right, weights, rows),
        }

    def over_windows(self, row: Scanned, axis: int, array: Any) -> Any:
        """The library's own function for windows, which reads each window's values anew."""
        windows = self.xp.lib.stride_tricks.sliding_window_view(array, row.window, axis)
        return windows.max(-1) if row.name == "max" else windows.mean(-1)

    def by_label(self, names: tuple[str, ...], size: int, add: Any, by: Any, values: Any) -> Any:
        total = add(by, values, size)
        if names == ("sum",):
            return total
        count = self.tally(by, size)
        mean = total / count
        variance = add(by, values * values, size) / count - mean * mean
        return count, mean, variance**0.5, self.maximum(by, values, size)

    def histogram(self, values: Any, bins: Any, range: Any = None) -> Any:
        return self.xp.histogram(values, bins, range)[0]


class Torch(Cupy):
    def __init__(self) -> None:
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch sees no GPU")

        def index_add(by: Any, values: Any, size: int) -> Any:
            values = values.float()
            return values.new_zeros((size, *values.shape[1:])).index_add_(0, by, values)

        self.xp, self.sums = torch, {"index_add_": index_add}
        self.sums["bincount"] = lambda by, values, size: torch.bincount(by, values.float(), size)
        self.maximum = lambda by, a, n: a.new_full((n,), -np.inf).index_reduce_(0, by, a, "amax")
        self.tally = lambda by, size: torch.bincount(by, minlength=size)
        pool = torch.nn.functional.avg_pool3d
        self.pools = {**self.pools, "avg_pool3d": lambda a, side: pool(a[None], side)}

    def __call__(self, array: Any, axes: Axes, operation: str) -> Idioms:
        self.xp.cuda.empty_cache()  # No other library can use what earlier cases left there.
        if min(array.strides) < 0:  # Given one through DLPack, PyTorch aborts the process.
            raise NotImplementedError("PyTorch has no negative strides")
        return super().__call__(array, axes, operation)

    def call(self, function: Callable[..., Any], *arrays: Any) -> Call:
        start = partial(function, *map(self.xp.from_dlpack, arrays))
        return Call(start, lambda _: self.xp.cuda.synchronize())

    def statistic(self, array: Any, axes: Axes, name: str) -> Call:
        torch, dim = self.xp, plain_axis(axes)
        over = {} if dim is None else {"dim": dim}
        forms: dict[str, Callable[[Any], Any]] = {
            **{name: partial(getattr(torch, name), **over) for name in _TORCH_AS_NUMPY},
            # max with a dimension finds the indices too.
            "max": methodcaller("amax" if over else "max", **over),
            "min": methodcaller("amin" if over else "min", **over),
            "var": partial(torch.var, dim=dim, correction=0),
            "std": partial(torch.std, dim=dim, correction=0),
            # The lower of the middle two, which is less work. torch.quantile refuses large inputs.
            "median": methodcaller("median", **over),
            "stats": lambda a: (a.aminmax(dim=dim), torch.std_mean(a, dim=dim, correction=0)),
        }
        if name not in forms:
            raise NotImplementedError(f"PyTorch has no {name}")
        return self.call(forms[name], array)

    def over_windows(self, row: Scanned, axis: int, array: Any) -> Any:
        windows = array.unfold(axis, row.window, 1)
        return windows.amax(-1) if row.name == "max" else windows.mean(-1)

    def histogram(self, values: Any, bins: Any, range: Any = None) -> Any:
        if range:
            return self.xp.histc(values.float(), bins, *range)
        places = self.xp.bucketize(values, bins[1:-1], out_int32=True, right=True)
        return self.tally(places, len(bins) - 1)


class Jax(Cupy):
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
        self.sums = {"segment_sum": lambda by, a, n: jax.ops.segment_sum(a.astype("f4"), by, n)}
        self.maximum = lambda by, values, size: jax.ops.segment_max(values, by, size)
        self.tally = lambda by, size: jax.numpy.bincount(by, length=size)

    def call(self, function: Callable[..., Any], *arrays: Any) -> Call:
        start = partial(self.jax.jit(function), *map(self.xp.from_dlpack, arrays))
        return Call(start, self.jax.block_until_ready)

    def over_windows(self, row: Scanned, axis: int, array: Any) -> Any:
        lax, sides = self.jax.lax, [row.window if n == axis else 1 for n in range(array.ndim)]
        start, combine = (-np.inf, lax.max) if row.name == "max" else (0.0, lax.add)
        combined = lax.reduce_window(array, start, combine, sides, [1] * array.ndim, "VALID")
        return combined if row.name == "max" else combined / row.window

    def statistic(self, array: Any, axes: Axes, name: str) -> Call:
        # JAX has no views, so it gets the axes in memory order and transposes under `jit`.
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        stored = array.transpose(order)
        if not stored.flags.c_contiguous:
            raise NotImplementedError("JAX has no reversed or strided views")
        if stored.data.ptr % _XLA_ALIGNMENT:
            raise NotImplementedError(f"JAX needs data aligned to {_XLA_ALIGNMENT} bytes")
        restore = tuple(order.index(axis) for axis in range(array.ndim))
        # Under one `jit`, XLA is free to fuse several statistics into one read.
        form = _as_numpy_has_it(self.xp, name, axes)
        return self.call(lambda values: form(values.transpose(restore)), stored)


PEERS = {"cupy": Cupy, "torch": Torch, "jax": Jax}


def default_sum(array: Any, axes: Axes, _operation: str = "") -> Idioms:
    """Our own plain sum, as a peer."""
    return {"": Call(partial(mgreduce.sum, array, axes), wait_for_gpu)}


def plain_axis(axes: Axes) -> int | Axes:
    """One axis as a number, since the peers' argmax takes no tuple."""
    return axes[0] if axes and len(axes) == 1 else axes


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
