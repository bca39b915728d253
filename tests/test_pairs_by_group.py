"""`cov` and `corr` by group, against NumPy on each group's members."""

import numpy as np
import pytest
from backends import Backend, fetch

import mgreduce as mg

RNG = np.random.default_rng(27)
A, B = RNG.normal(size=(2, 90, 4))
SCATTERED = RNG.integers(0, 3, 90)


def expected(function, labels, kept):
    members = [[(labels == group) & kept[:, n] for n in range(4)] for group in range(3)]
    return [[function(A[m, n], B[m, n], m) for n, m in enumerate(row)] for row in members]


@pytest.mark.parametrize("chunks", [None, (40, 3)])
@pytest.mark.parametrize("labels", [SCATTERED, np.sort(SCATTERED)], ids=["scattered", "runs"])
def test_pairs_leave_out_gaps_that_the_other_statistics_keep(labels, chunks):
    has_gap = B > 1
    a, b = A, np.where(has_gap, np.nan, B)
    if chunks:
        a, b = (Backend("cpu").chunked(each, chunks) for each in (a, b))
    names = ["nancov", "nanvar", "nancorr", "cov"]
    found = mg.stats_by(a, labels, names, 0, other=b, size=4, ddof=1)
    assert list(found) == names
    everything = np.ones(A.shape, bool)
    for name, function, kept in [
        ("nancov", lambda a, b, _: np.cov(a, b)[0, 1], ~has_gap),
        ("nancorr", lambda a, b, _: np.corrcoef(a, b)[0, 1], ~has_gap),
        ("nanvar", lambda a, b, _: a.var(ddof=1), everything),
        ("cov", lambda a, b, _: np.nan if b.max() > 1 else np.cov(a, b)[0, 1], everything),
    ]:
        wanted = [*expected(function, labels, kept), [np.nan] * 4]
        np.testing.assert_allclose(fetch(found[name]), wanted, rtol=1e-12)


def test_weights_and_ddof(backend):
    weights = RNG.integers(1, 5, 90)
    a, b, by = map(backend.put, (A, B, np.tile(SCATTERED[:, None], 4)))
    found = mg.stats_by(a, by, "cov", 0, other=b, weights=weights, size=3)["cov"]
    wanted = expected(
        lambda a, b, m: np.cov(a, b, ddof=0, fweights=weights[m])[0, 1], SCATTERED, A == A
    )
    np.testing.assert_allclose(fetch(found), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    "names, keywords, message",
    [
        ("cov", {}, "Pass the second as other"),
        ("mean", {"other": B}, "other was given"),
        ("cov", {"other": B[:5]}, "other has shape"),
        ("corr", {"other": B, "ddof": 1}, "ddof was given"),
        ("mean", {"method": "lower"}, "method was given"),
        ("median", {"method": "best"}, "not a valid method"),
    ],
)
def test_bad_arguments(names, keywords, message):
    with pytest.raises(ValueError, match=message):
        mg.stats_by(A, SCATTERED, names, 0, **keywords)
