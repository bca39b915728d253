"""Random problems: a shape, a layout, a dtype, axes, chunks, special values and keywords.

Each follows from one seed, which a failing test names.
"""

from typing import NamedTuple

import numpy as np
from samples import DTYPES, record_field, sample, shifted

REAL_DTYPES = [dtype for dtype in DTYPES if np.dtype(dtype).kind != "c"]


class Problem(NamedTuple):
    values: np.ndarray
    axis: object
    chunks: tuple
    keywords: dict


def pick(random, choices):
    return choices[random.integers(len(choices))]


def random_chunks(random, shape):
    """Some are empty."""
    cuts = [np.sort(random.integers(0, n + 1, random.integers(3))) for n in shape]
    return tuple(
        tuple(np.diff([0, *own, n]).tolist()) if n else (0,)
        for own, n in zip(cuts, shape, strict=True)
    )


def random_layout(random, values):
    """The same values, lying in memory in some other way."""
    if not values.ndim:
        return values
    order = random.permutation(values.ndim)
    steps = tuple(slice(None, None, pick(random, [1, 1, -1, 2])) for _ in order)
    shape = [values.shape[axis] * abs(cut.step) for axis, cut in zip(order, steps, strict=True)]
    memory = np.zeros(shape, values.dtype.newbyteorder(pick(random, "===S")))
    memory = pick(random, [np.asarray, np.asarray, record_field, lambda a: shifted(a, 3)])(memory)
    view = memory[steps].transpose(np.argsort(order))
    view[...] = values
    return view


def random_values(random, shape, dtype):
    dtype, style = np.dtype(dtype), pick(random, ["plain", "ties", "far", "edges", "missing"])
    values = sample(shape, dtype, random.integers(2**32))
    if style == "ties" or dtype.kind == "b":
        few = np.append(sample(2, dtype, random.integers(2**32)), np.zeros(1, dtype))
        return np.asarray(random.choice(few[: random.integers(1, 4)], shape))
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        ends = [info.max, info.max - 1, info.max - 3] + [info.min, 0, 1] * (style == "edges")
        return (
            values if style == "plain" else np.asarray(random.choice(np.array(ends, dtype), shape))
        )

    info = np.finfo(dtype)
    if style == "far":
        values += dtype.type(2.0 ** (info.nmant - 3))
    # The squares of doubles must stay in range, as in NumPy.
    large, small = (2.0**400, 2.0**-400) if info.bits == 64 else (info.max, info.smallest_subnormal)
    specials = {
        "edges": [large, -large, small, -small, 0.0, -0.0, pick(random, [np.inf, -np.inf, 1])],
        "missing": [np.nan, np.nan, -np.nan, pick(random, [np.inf, -np.inf, np.nan])],
    }
    for part in [values.real, values.imag] if dtype.kind == "c" else [values]:
        if style in specials:
            chosen = random.random(shape) < pick(random, [0.1, 0.5, 0.9])
            np.copyto(part, random.choice(specials[style], shape), where=chosen)
    return values


def _broadcasting(random, shape):
    return tuple(pick(random, [n, n, 1]) for n in shape)


def random_problem(seed, dtypes=DTYPES, lengths=(1, 2, 3, 4, 5, 7), keywords=True):
    random = np.random.default_rng(seed)
    shape = [pick(random, lengths) for _ in range(pick(random, [0, 1, 1, 2, 2, 2, 3, 3, 3, 4]))]
    while np.prod(shape) > 4 * max(lengths) ** 1.5:
        shape[np.argmax(shape)] //= 2
    if shape and random.random() < 0.05:
        shape[random.integers(len(shape))] = 0
    shape = tuple(shape)
    axes = tuple(int(n) for n in random.permutation(len(shape)) if random.random() < 0.6)
    axis = pick(random, [None, axes, axes, axes[0] - len(shape) if axes else None])
    values = random_layout(random, random_values(random, shape, pick(random, dtypes)))

    chosen = {"keepdims": bool(random.integers(2))}
    if keywords:
        # Sums of these weights are exact, so that comparing them with ddof has one answer.
        weights = random.choice([0, 1, 1, 2, 3, 100], _broadcasting(random, shape))
        weights = np.asarray(weights * pick(random, [1, 0.25]))
        options = {
            "where": np.asarray(random.random(_broadcasting(random, shape)) < 0.7),
            "weights": random_layout(
                random, weights.astype(pick(random, ["f8", "f4", "u1", "i8"]))
            ),
            "ddof": pick(random, [1, 1.5, 3, -1]),
            "min_count": pick(random, [1, 3]),
            "fill_value": pick(random, [-1, 0, 99]),
        }
        chosen |= {key: value for key, value in options.items() if random.random() < 0.3}
        if shape and random.random() < 0.2:
            values = np.ma.MaskedArray(values, random.random(shape) < pick(random, [0, 0.3, 0.9]))
        chosen |= {
            key: False for number, key in enumerate(["bias", "fisher"]) if seed >> number & 1
        }
    return Problem(values, axis, random_chunks(random, shape), chosen)


def random_pair(seed):
    """A problem, and two real arrays that broadcast to its shape. Either or both may be smaller."""
    problem, random = random_problem(seed, REAL_DTYPES), np.random.default_rng([seed, 1])
    shape = problem.values.shape
    owners = [pick(random, ["ab", "ab", "ab", "a", "b"]) for _ in shape]
    a = problem.values[(*(slice(None if "a" in own else 1) for own in owners), ...)]
    lengths = [n if "b" in own else 1 for n, own in zip(shape, owners, strict=True)]
    while lengths[:1] == [1] and random.random() < 0.7:
        del lengths[0]
    b = random_layout(random, random_values(random, tuple(lengths), pick(random, REAL_DTYPES)))
    if b.ndim and random.random() < 0.15:
        b = np.ma.MaskedArray(b, random.random(b.shape) < 0.3)
    return problem, *((a, b) if seed % 2 else (b, a))


def hard_rows(dtype, length=100):
    """A row for each way in which a slice of this dtype trips reductions up."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        patterns = [[0], [1], [0, 1]]
        lone = [(0, 1), (1, 0)]
    elif dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        patterns = [[0], [low], [high], [high - 1, high], [low + 1, low], [low, high], [3, 1, 3]]
        lone = [(0, 1), (1, 0), (high - 1, high), (high, low)]
    else:
        info, inf, nan = np.finfo(dtype), np.inf, np.nan
        wide = info.bits == 64
        large, small = (2.0**400, 2.0**-400) if wide else (info.max, info.smallest_subnormal)
        far = 2.0 ** (info.nmant - 1)
        patterns = [
            *([x] for x in (0.0, -0.0, 291.7, far + 0.5, large, small, inf, -inf, nan)),
            [0.0, -0.0],
            [-0.0, 0.0],
            [large, -large],
            [large, large, 1 / large, 1 / large],
            [small, 3 * small],
            [far, far + 1, far + 1],
            [nan, -inf],
            [nan, inf],
            [1, inf, -inf],
            [2, 0, inf],
            [-nan, 2, 5, nan, 5, 2],
        ]
        lone = [(1, nan), (nan, 1), (0, small), (1, 0), (0.1, 1000.3), (-inf, inf)]
    rows = [np.resize(np.array(pattern, dtype), length) for pattern in patterns]
    for usual, odd in lone:
        for place in 0, length - 1:
            rows.append(np.full(length, usual, dtype))
            rows[-1][place] = odd
    values = np.concatenate([rows, sample((3, length), dtype)]).astype(dtype)
    if dtype.kind == "c":
        values.imag[::2] = np.roll(values.real, 3, axis=0)[::2]
    return values
