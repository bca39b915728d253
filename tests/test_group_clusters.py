"""Groups, bins and windows on a cluster, by the direct route and by the graph."""

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import VOLUME, connected, directly, lazy, remove_worker, scattered

import mgreduce as mg
from mgreduce._plan import cohorts, portions

OWNERS = np.random.default_rng(1).integers(0, 3, 64).tolist()
LABELS = np.random.default_rng(2).integers(-1, 6, VOLUME.shape)
MONTHS = np.array([0, 0, 0, 1, 3, 3, 0, 2])


def sums_by(labels, size, axis):
    sums = [np.where(labels == own, VOLUME, 0).sum(axis) for own in range(size)]
    return np.stack(sums, axis or 0)


CALLS = {
    "labels": (lambda a, by: mg.stats_by(a, by, "sum", size=5)["sum"], sums_by(LABELS, 5, None)),
    "labels, axis 1": (
        lambda a, by: mg.stats_by(a, by // 2, "sum", 1, size=3)["sum"],
        sums_by(LABELS // 2, 3, 1),
    ),
    "labels at hand": (
        lambda a, _: mg.stats_by(a, LABELS, "sum", 2)["sum"],
        sums_by(LABELS, 6, 2),
    ),
    "medians": (
        lambda a, by: mg.stats_by(a, by, "median", size=5)["median"],
        [np.median(VOLUME[own == LABELS]) for own in range(5)],
    ),
    "weighted quantiles": (
        lambda a, by: mg.quantile(a, [0.2, 0.7], 2, method="inverted_cdf", weights=by + 1),
        np.quantile(VOLUME, [0.2, 0.7], 2, method="inverted_cdf", weights=LABELS + 1),
    ),
    "runs": (
        lambda a, _: mg.stats_by(a, MONTHS, "sum", 0, size=6)["sum"],
        sums_by(MONTHS[:, None, None], 6, 0),
    ),
    "windows": (
        lambda a, _: mg.coarsen(a, {0: 3, 1: 2}, "max", boundary="trim"),
        VOLUME[:6].reshape(2, 3, 6, 2, 16).max((1, 3)),
    ),
    "histogram": (lambda a, _: mg.histogram(a, 9, (-50, 50)), np.histogram(VOLUME, 9, (-50, 50))),
    "two passes": (
        lambda a, _: mg.to_host(mg.histogram(a * 2, density=True)),
        np.histogram(VOLUME * 2, density=True),
    ),
    "a rule": (lambda a, _: mg.histogram(a, "rice"), np.histogram(VOLUME, "rice")),
    "bincount": (lambda _, by: mg.bincount(by[0, 0] + 1), np.bincount(LABELS[0, 0] + 1)),
}


@pytest.fixture(scope="module")
def client():
    with connected(3) as client:
        yield client


@pytest.fixture
def resident(client):
    return scattered(client, OWNERS), scattered(client, OWNERS, LABELS)


@pytest.fixture(autouse=True, params=["small", "large"])
def as_if(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(cohorts, "_LEAST_COHORT_BYTES", 0)
        monkeypatch.setattr(cohorts, "_TRIFLING_SHARE", 0)
        monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 0)
    cohorts.cohorts_of.cache_clear()


@pytest.mark.parametrize("name", CALLS)
def test_resident_chunks_go_direct(resident, name):
    call, expected = CALLS[name]
    with directly():
        np.testing.assert_equal(mg.compute(call(*resident))[0], expected)


def test_joint_bins_and_rules_go_direct(resident):
    a, by = resident
    found = mg.histogram2d(a, by, (4, 7)), mg.histogram(a, "fd")
    expected = np.histogram2d(VOLUME.ravel(), LABELS.ravel(), (4, 7)), np.histogram(VOLUME, "fd")
    with directly():
        np.testing.assert_equal(mg.compute(*found), expected)


@pytest.mark.parametrize("name", CALLS)
def test_graphs_give_the_same(client, resident, name):
    call, expected = CALLS[name]
    results = call(*resident), call(lazy(), lazy(LABELS))
    np.testing.assert_equal(dask.compute(*results), (expected, expected))


def test_a_worker_that_dies_between_the_passes():
    with connected(2) as client:
        array = lazy().persist()
        counts, edges = mg.histogram(array)
        edges = edges.persist()
        edges.compute()
        remove_worker(client, min(client.nthreads()))
        np.testing.assert_equal(mg.compute(counts, edges), np.histogram(VOLUME))


def test_sparse_partials_travel(client):
    by = da.from_array(np.arange(64) * 1000, 8).map_blocks(np.copy)
    found = mg.stats_by(da.ones(64, chunks=8), by, "count", size=10**5)["count"]
    assert np.flatnonzero(dask.compute(found)[0]).tolist() == list(range(0, 64000, 1000))
