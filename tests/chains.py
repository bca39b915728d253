"""Seeded random chains of reductions, steps and views, each with the value that NumPy gives."""

import itertools
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

import mgreduce

_LARGEST = 1e5
_FINEST = 2.0**-8


class Link(NamedTuple):
    """One array of a chain."""

    lazy: Any
    value: np.ndarray
    is_exact: bool  # no step has rounded it, so that it is safe to compare, rank and bin
    text: str

    def check(self, found):
        found = np.asarray(mgreduce.to_host(found))
        tolerance = 0 if self.is_exact else 1e-7
        np.testing.assert_allclose(
            found, self.value, tolerance, tolerance, err_msg=self.text, strict=True
        )


def _unknown_step(chunk):
    return chunk


def _has_empty_chunks(link):
    """Dask's own slices and cumulative sums go wrong on those."""
    return any(0 in lengths for lengths in link.lazy.chunks)


class Chain:
    """`put(values, chunks)` makes each source. With `dask_steps`, some steps can't be fused."""

    def __init__(self, seed, put, length=4, dask_steps=False):
        self._random = random = np.random.default_rng(seed)
        self._dask_steps, self._numbers, self.lines = dask_steps, itertools.count(), []
        shape = tuple(random.integers(2, 8, random.integers(1, 4)).tolist())
        chunks = tuple(self._lengths(length) for length in shape)
        self._sources = []
        for dtype in "f8", self._one_of(["f8", "i4"]):
            values = random.integers(-9, 10, shape).astype(dtype)
            text = f"{shape} {dtype} in {chunks}"
            self._sources.append(self._link(put(values, chunks), values, True, text))
        links = [self._sources[0]]
        for _ in range(random.integers(1, length + 1)):
            links += self._grown(links)
        some = [link for link in links[1:-1] if random.random() < 0.3]
        self.results = [links[-1], *some, *some[:1] * self._chance(0.2)]
        self.results = [self._on_host(r) if self._chance(0.2) else r for r in self.results]

    def check(self, compute):
        """`compute` takes lazy arrays, and returns their values."""
        try:
            found = compute(*[link.lazy for link in self.results])
            for link, value in zip(self.results, found, strict=True):
                link.check(value)
        except Exception as error:
            error.add_note("\n".join([*self.lines, f"wanted: {[r.text for r in self.results]}"]))
            raise

    def _one_of(self, options):
        return options[self._random.integers(len(options))]

    def _chance(self, probability):
        return bool(self._random.random() < probability)

    def _lengths(self, total):
        cuts = [at for at in range(1, total) if self._chance(0.3)][:2]
        cuts += cuts[-1:] * (self._dask_steps and self._chance(0.1))  # which makes an empty chunk
        return tuple(np.diff([0, *cuts, total]).tolist())

    def _link(self, lazy, value, is_exact, text, kind="array"):
        value, name = np.asarray(value), f"{kind}{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return Link(lazy, value, is_exact and not np.any(value % _FINEST), name)

    def _applied(self, text, *links, is_exact=True):
        """`text` is an expression of `a` and `b` that NumPy and Dask both take."""
        lazy, value = (
            eval(text, {"np": np}, dict(zip("ab", arrays, strict=False)))
            for arrays in ([link.lazy for link in links], [link.value for link in links])
        )
        is_exact &= all(link.is_exact for link in links)
        return self._link(lazy, value, is_exact, f"{text} of {[link.text for link in links]}")

    def _on_host(self, link):
        # Dask's layers name their chunks' type, and only CuPy's name says that it is a GPU's.
        if type(link.lazy._meta).__name__ == "DeviceArray" and link.text.startswith("array"):
            return link
        lazy = mgreduce.to_host(link.lazy)
        return self._link(lazy, link.value, link.is_exact, f"to_host({link.text})")

    def _grown(self, links):
        """A reduction of an earlier link, and then most often a step that uses it."""
        shaped = [link for link in links if link.value.ndim]
        data = shaped[-1] if self._chance(0.6) else self._one_of(shaped + self._sources)
        data = self._viewed(data) if self._chance(0.2) else data
        if not data.value.ndim:
            return [self._reduced(data, (), False)]
        if self._chance(0.15):
            return self._anomalies(data)
        if data.is_exact and self._chance(0.12):
            return [counts := self._histogram(data), self._stepped(counts)]
        if self._chance(0.06):
            return [windows := self._coarsened(data), self._stepped(windows)]
        axes = tuple(a for a in range(data.value.ndim) if self._chance(0.5)) or (0,)
        keepdims = self._chance(0.5)
        grown = [result := self._reduced(data, axes, keepdims)]
        if self._dask_steps and self._chance(0.3):
            result = self._by_dask(result)
        if self._chance(0.1) and type(data.lazy._meta) is np.ndarray:
            result = self._on_host(result)
        if self._chance(0.3):
            grown.append(result := self._stepped(result))
        if self._chance(0.2):
            other = self._reduced(self._alike(data, links), axes, keepdims)
            grown += other, (result := self._combined(result, other))
        if self._chance(0.7):
            if not keepdims and axes != tuple(range(len(axes))):
                index = ("None" if a in axes else ":" for a in range(data.value.ndim))
                result = self._applied(f"a[{', '.join(index)}]", result)
            grown.append(self._combined(self._alike(data, links), result))
        elif self._chance(0.5):
            grown.append(self._viewed(result))
        return grown

    def _alike(self, data, links):
        """Most often the same link, and otherwise any that has its chunks."""
        others = [link for link in links + self._sources if link.lazy.chunks == data.lazy.chunks]
        return self._one_of(others) if others and self._chance(0.3) else data

    def _reduced(self, data, axes, keepdims):
        names = ["sum", "sum", "mean", "std", "var", "max", "min", "median", "quantile", "average"]
        names += ["count_nonzero", "argmax"] * (data.is_exact and len(axes) == 1)
        name = self._one_of(names) if axes else "sum"
        axis = axes[0] if len(axes) == 1 else axes
        ours, theirs, text = {}, {}, ""
        if name == "quantile":
            ours["q"] = theirs["q"] = self._one_of([0.25, 0.75])
        elif name == "average":
            weights = self._applied("abs(a) + 1", data)
            ours["weights"], theirs["weights"], text = weights.lazy, weights.value, weights.text
        elif name == "sum" and data.is_exact and axes and self._chance(0.3):
            where = self._applied("a > 0", data)
            ours["where"], theirs["where"], text = where.lazy, where.value, where.text
        if self._chance(0.1):
            ours["split_every"] = 2
        if name in ("mean", "max", "std") and self._chance(0.3):
            lazy = mgreduce.stats(data.lazy, ["min", name], axis, keepdims=keepdims, **ours)[name]
        elif name == "quantile" and self._chance(0.4):
            lazy = mgreduce.quantile(data.lazy, [0.5, ours["q"]], axis, keepdims=keepdims)[1]
        else:
            lazy = getattr(mgreduce, name)(data.lazy, axis=axis, keepdims=keepdims, **ours)
        value = getattr(np, name)(data.value, axis=axis, keepdims=keepdims, **theirs)
        is_exact = data.is_exact and name not in ("mean", "std", "var", "average")
        text = f"{name}({data.text}, {axis}, keepdims={keepdims}) {text}"
        return self._bounded(self._link(lazy, value, is_exact, text, "result"))

    def _bounded(self, link):
        """Large values would overflow integers, and magnify the errors of rounded ones."""
        if np.abs(link.value).max() <= _LARGEST:
            return link
        return self._applied("np.clip(a, -99, 99)", link)

    def _anomalies(self, data):
        """A statistic of each group, and the data less that of its own group."""
        axis, name = self._random.integers(data.value.ndim), self._one_of(["mean", "max", "median"])
        length = data.value.shape[axis]
        size = min(length, self._one_of([2, 3]))
        labels = np.arange(length) % size
        labels = self._one_of([labels, np.sort(labels), self._random.permutation(labels)])
        lazy = mgreduce.stats_by(data.lazy, labels, name, int(axis))[name]
        groups = [data.value.compress(labels == label, axis) for label in range(size)]
        value = np.stack([getattr(np, name)(group, axis) for group in groups], axis)
        text = f"{name} of {data.text} by {labels} along {axis}"
        table = self._link(lazy, value, data.is_exact and name != "mean", text, "result")
        looked_up = self._applied(f"a[{':, ' * axis}{labels.tolist()}]", table)
        return [table, self._combined(data, looked_up)]

    def _coarsened(self, data):
        shape = data.value.shape
        windows = tuple(self._one_of([n for n in (1, 2, 3) if not total % n]) for total in shape)
        split = [n for total, n in zip(shape, windows, strict=True) for n in (total // n, n)]
        value = data.value.reshape(split).max(tuple(range(1, len(split), 2)))
        lazy = mgreduce.coarsen(data.lazy, dict(enumerate(windows)), "max")
        return self._link(lazy, value, data.is_exact, f"coarsen({data.text}, {windows})", "result")

    def _histogram(self, data):
        ends = self._one_of([None, (-8, 8)])
        lazy, _ = mgreduce.histogram(data.lazy, 4, ends)
        value, _ = np.histogram(data.value, 4, ends)
        return self._link(lazy, value, True, f"histogram({data.text}, 4, {ends})", "result")

    def _stepped(self, link):
        if self._chance(0.3):
            text = self._one_of(["np.sqrt(abs(a) + 1)", "a / 3"])
            return self._applied(text, link, is_exact=False)
        steps = ["a + 1", "-a", "abs(a)", "2 * a", "a.astype('f8')", "a + np.ones_like(a)"]
        steps += ["np.clip(a, -9, 9) ** 3", "np.maximum(a, np.zeros_like(a))"]
        return self._applied(self._one_of(steps), link)

    def _combined(self, link, other):
        if self._chance(0.15):
            return self._applied("a / (abs(b) + 1)", link, other, is_exact=False)
        steps = ["a - b", "a - b", "b + a", "abs(a - b)", "np.minimum(a, b)"]
        steps += ["np.clip(a, -99, 99) * np.clip(b, -99, 99)"]
        if link.is_exact and other.is_exact:
            steps += ["np.where(a > b, b, a)", "(a > b).astype('i8')"]
        return self._applied(self._one_of(steps), link, other)

    def _viewed(self, link):
        if self._chance(0.3) or _has_empty_chunks(link):
            return self._applied(self._one_of(["a.T", "a[None]"]), link)
        cuts = [":", "::-1", "::2", "1:", ":-1", "-1"]
        index = [self._one_of(cuts if n > 1 else [":", "0"]) for n in link.value.shape]
        return self._applied(f"a[{', '.join(index)}]", link) if index else link

    def _by_dask(self, link):
        if link.value.ndim and self._chance(0.4) and not _has_empty_chunks(link):
            return self._applied("np.cumsum(a, axis=0)", link)
        if self._chance(0.3):
            lazy = link.lazy.rechunk(self._one_of([-1, 2]))
            return self._link(lazy, link.value, link.is_exact, f"rechunk({link.text})")
        lazy = da.map_blocks(_unknown_step, link.lazy, meta=link.lazy._meta)
        return self._link(lazy, link.value, link.is_exact, f"map_blocks({link.text})")


def one_by_one(*arrays):
    return [array.compute() for array in arrays]


COMPUTES = {"own": one_by_one, "mgreduce": mgreduce.compute, "dask": dask.compute}


def shrink_limits(monkeypatch, seed):
    """Makes tiny arrays take, by turns, each of the paths that only large ones would."""
    limits = {
        "_plan.portions._CLIENT_MERGE_BYTES": [0, 0, 100],
        "_plan.place._CLIENT_STAGE_BYTES": [0, 0, 50],
        "_plan.portions._LEAST_PIECE_BYTES": [32],
        "_plan.strips._LEAST_COUNTED_ELEMENTS": [0],
        "_plan.strips._LEAST_READ_BYTES": [1],
        "_plan.strips._LEAST_COSTLY_STATES": [0],
        "_plan.task_sizes._LEAST_TASK_BYTES": [100],
        "_plan.kernel_stages._MOST_HELD_CHUNKS": [0],
        "_execute.direct.itinerary._STEP_BYTES": [1, 300],
        "_execute.direct.service._REPLY_BYTES": [1, 100],
    }
    random = np.random.default_rng([seed, 1])
    for name, values in limits.items():
        if random.random() < 0.6:
            monkeypatch.setattr(f"mgreduce.{name}", int(random.choice(values)))
    if random.random() < 0.4:
        monkeypatch.setitem(dask.config.config["array"], "chunk-size", "256B")


_MONTHS = np.arange(12) % 4


def _anomalies(library, a):
    if library is np:
        monthly = np.stack([a[month == _MONTHS].mean(0) for month in range(4)])
    else:
        monthly = library.stats_by(a, _MONTHS, "mean", 0)["mean"]
    return a - monthly[_MONTHS]


def clipped(library, x, rounds):
    """Each round puts the median in place of the values that are far from it."""
    for number in range(rounds):
        centre = library.median(x)
        x = np.where(abs(x - centre) > 60 - 4 * number, centre, x)
    return library.max(x, axis=0)


# Each takes NumPy or mgreduce, and two positive 3-d arrays with 12 rows.
ANALYSES = {
    "norm": lambda m, a, b: np.sqrt(m.sum(a * a)),
    "plus one": lambda m, a, b: m.sum(a) + 1,
    "weighted mean": lambda m, a, b: m.sum(a * b, 1) / m.sum(b, 1),
    "z-score": lambda m, a, b: m.max(abs(a - m.mean(a, 0)) / m.std(a, 0), 2),
    "above the median": lambda m, a, b: m.sum(a > m.median(a), 0),
    "median deviation": lambda m, a, b: m.median(abs(a - m.median(a, 0)), 0),
    "third moment": lambda m, a, b: m.mean((a - m.mean(b, 2, keepdims=True)) ** 3, (0, 1)),
    "of a projection": lambda m, a, b: m.std(m.max(a, 0).T[1::2], 1),
    "constants": lambda m, a, b: m.sum(np.where(a > m.mean(b), np.zeros_like(a), a), 1),
    "anomalies": lambda m, a, b: m.std(_anomalies(m, a), 0),
    "histogram": lambda m, a, b: m.histogram(a - m.min(b, 0), 5)[0],
    "clipping": lambda m, a, b: clipped(m, a, 2),
    "whole array": lambda m, a, b: a / m.sum(a, 1, keepdims=True),
}
