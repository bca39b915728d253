"""Draws compositions of rolls, differences, gradients, padding and slices."""

import random
import warnings
from itertools import pairwise

import dask.array as da
import numpy as np

import mgreduce as mg


def central(a, axis):
    return np.roll(a, -1, axis) - np.roll(a, 1, axis)


def enstrophy(u, v, w):
    """Four times the squared vorticity of a periodic flow."""
    curl = (
        central(w, 1) - central(v, 2),
        central(u, 2) - central(w, 0),
        central(v, 0) - central(u, 1),
    )
    return sum(each**2 for each in curl)


def laplacian(a):
    return sum(np.roll(a, shift, axis) for axis in range(3) for shift in (1, -1)) - 6 * a


class Composition:
    """Steps that run alike on NumPy, Dask and lazy arrays, and give the same bits.

    Only one takes differences, since mgreduce rather computes a stencil than repeats it often.
    """

    def __init__(self, seed, for_dask):
        self._draw = draw = random.Random(seed)
        shape = [draw.choice([1, 3, 5, 8, 13]) for _ in range(draw.randint(1, 3))]
        values = np.random.default_rng(seed).uniform(1, 99, (2, *shape))
        self.sources = list(values.astype(draw.choice(["f4", "f8", "f8", "i2", "u1"])))
        self.chunks = [tuple(map(self._cut, shape))] * 2
        if draw.random() < 0.3:
            self.chunks[1] = tuple(map(self._cut, shape))
        self._steps, self.value = [], self.sources[0] * self.sources[1]
        models = list(map(da.from_array, self.sources, self.chunks))
        kinds = [self._roll, self._roll, self._slice, self._turn, *[self._pad] * for_dask]
        kinds = draw.choices(kinds, k=draw.randint(1, 4))
        kinds.insert(draw.randint(0, 2), draw.choice([self._gradient] * 2 + [self._diff]))
        for kind in kinds:
            for _ in range(6):
                self._steps.append(step := kind(self.value, draw.randrange(self.value.ndim)))
                try:
                    value = step(self.value)
                    # Dask refuses gradients of short chunks, and misplaces some empty ones.
                    if value.ndim and value.size and (not for_dask or _agree(self(models), value)):
                        self.value = value
                        break
                except (ValueError, IndexError, ZeroDivisionError):
                    pass
                self._steps.pop()

    def __call__(self, sources):
        first, second = sources
        value = first * second
        for step in self._steps:
            value = step(value)
        return value

    def lazy(self, put=np.asarray):
        return self([mg.lazy(put(source)) for source in self.sources])

    def _cut(self, length):
        draw = self._draw
        edges = [draw.randint(0, length) for _ in range(draw.choice([0, 1, 3]))]
        edges = draw.choice([sorted(edges), range(4, length - 2, 4)]) if length > 1 else []
        return tuple(b - a for a, b in pairwise([0, *edges, length]))

    def _roll(self, value, axis):
        draw = self._draw
        axes = [axis - value.ndim, *draw.choices(range(value.ndim), k=draw.randint(0, 2))]
        shifts = [draw.choice([1, -1, draw.randint(-30, 30)]) for _ in axes]
        return lambda a: np.roll(a, shifts, axes)

    def _slice(self, value, axis):
        draw, length = self._draw, value.shape[axis]
        ends = (draw.choice([None, draw.randint(-length, length)]) for _ in range(2))
        cut = slice(*ends, draw.choice([1, 1, -1, 2, -2, 3]))
        index = (*[slice(None)] * axis, draw.choice([cut] * 5 + [draw.randrange(length), None]))
        return lambda a: a[index]

    def _turn(self, value, axis):
        return lambda a: np.swapaxes(a, 0, axis) + 1

    def _pad(self, value, axis):
        draw = self._draw
        mode = draw.choice(["constant", "constant", "edge", "wrap", "reflect", "symmetric"])
        widths = [(0, 0)] * value.ndim
        widths[axis] = draw.randint(0, 3), draw.randint(0, 2)
        return lambda a: np.pad(a, widths, mode)

    def _diff(self, value, axis):
        draw = self._draw
        ends = draw.choice([{}, {}, {"prepend": 7}, {"append": 0.5}, {"prepend": 1, "append": 2}])
        ends = ends if value.shape[axis] > 1 else {}  # which would only stack flat arrays
        order = 1 if ends else draw.choice([1, 2])
        return lambda a: np.diff(a, order, axis, **ends)

    def _gradient(self, value, axis):
        draw, length = self._draw, value.shape[axis]
        uneven = np.cumsum([draw.uniform(1, 3) for _ in range(length)])
        even = np.arange(length) * -3
        spacing = draw.choice([1, 0.3, np.float64(0.7), even, uneven, uneven.astype("f4")])
        order = draw.choice([1, 2])
        return lambda a: np.gradient(a, spacing, axis=axis, edge_order=order)


def _agree(array, value):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return array.shape == value.shape and np.array_equal(array.compute(scheduler="sync"), value)
