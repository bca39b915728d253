"""The oracle for groups and windows: the exact statistic of each one's members."""

import math

import numpy as np
from references import MASKED, Expected, expect


def _of_nothing(name, dtype):
    if "arg" in name:
        return -1
    if dtype.kind in "fc":
        return [math.nan] * 2
    if name == "ptp":
        return 0
    low, high = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if "max" in name else high


def _of_members(name, values, axes, members, keywords):
    """Where the plain statistic has no value, a group has a set one."""
    own = expect(name, values, axes, **keywords | {"where": members})
    hidden = np.ma.isMaskedArray(values) and "arg" not in name
    has_none = ~(members & ~np.ma.getmaskarray(values)).any(axes).ravel()
    answers = np.empty(len(own.answers), object)
    for number, answer in enumerate(own.answers):
        if answer in (ValueError, ZeroDivisionError, MASKED) or (
            "arg" in name and has_none[number]
        ):
            answer = MASKED if hidden else _of_nothing(name, own.dtype)
        answers[number] = answer
    return own.dtype, answers.reshape(own.shape)


def assert_by_group(results, values, groups, size, axis=None, where=True, **keywords):
    """`groups` broadcasts to the values."""
    assert results
    axes = tuple(range(values.ndim)) if axis is None else tuple(sorted(np.atleast_1d(axis)))
    for name, result in results.items():
        members = [np.broadcast_to(where & (groups == own), values.shape) for own in range(size)]
        found = [_of_members(name, values, axes, own, keywords) for own in members]
        answers = np.stack([own for _, own in found], axes[0] if axes else -1)
        Expected(name, found[0][0], answers.shape, list(answers.ravel())).check(result)


def assert_windows(result, name, values, factors, boundary="exact", where=True, **keywords):
    lengths = [factors.get(axis, 1) for axis in range(values.ndim)]
    round_off = math.ceil if boundary == "pad" else math.floor
    counts = [round_off(n / length) for n, length in zip(values.shape, lengths, strict=True)]

    def windowed(array):
        whole = np.zeros(
            [n * length for n, length in zip(counts, lengths, strict=True)], array.dtype
        )
        box = tuple(slice(min(pair)) for pair in zip(whole.shape, values.shape, strict=True))
        whole[box] = np.broadcast_to(array, values.shape)[box]
        return whole.reshape([n for pair in zip(counts, lengths, strict=True) for n in pair])

    if "weights" in keywords:
        keywords = keywords | {"weights": windowed(keywords["weights"])}
    axes = tuple(range(1, 2 * values.ndim, 2))
    members = windowed(np.asarray(where))
    dtype, answers = _of_members(name, windowed(values), axes, members, keywords)
    Expected(name, dtype, answers.shape, list(answers.ravel())).check(result)
