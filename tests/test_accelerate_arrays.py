"""dask.array's reductions and routines under `accelerate`, against plain Dask and wide NumPy."""

import dask
import dask.array as da
import drawn_calls
import numpy as np
import pytest
from clusters import VOLUME, connected, directly, lazy, persisted
from drawn_calls import COMMON_CALLS

import mgreduce

pytestmark = pytest.mark.filterwarnings("ignore")


def outcome(function, *arguments):
    """Its results as a tuple, or the error that it raised."""
    try:
        results = function(*arguments)
    except Exception as error:
        return error
    return results if isinstance(results, tuple) else (results,)


def described(results):
    if isinstance(results, Exception):
        return type(results), str(results)
    return [(type(x), x.dtype, repr(x.shape), repr(getattr(x, "chunks", None))) for x in results]


def assert_close(found, right):
    with np.errstate(all="ignore"):
        right = np.asarray(right).astype(found.dtype)
    assert found.shape == right.shape
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, right)
    elif found.dtype.kind == "c" and not np.isfinite(right).all():
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(right))
    else:
        error = max(2 * np.finfo(found.dtype).eps, 1e-12)
        np.testing.assert_allclose(found, right, error, error)


def is_taken_and_right(call):
    """Whether the call was taken over. It asserts all that must hold either way."""
    arrays = [operand.lazy() for operand in call.operands]
    theirs = outcome(call.lazily, *arrays)
    with mgreduce.accelerate() as report:
        ours = outcome(call.lazily, *arrays)
        assert described(ours) == described(theirs)
        if isinstance(ours, Exception) or report.left or not report.taken:
            return False
        found = outcome(dask.compute, *ours)
    by_dask = outcome(dask.compute, *theirs)
    right = outcome(call.exactly, *[operand.wide() for operand in call.operands])
    if isinstance(found, Exception):
        assert type(found) is type(by_dask), found
        return True
    if isinstance(right, Exception):  # NumPy refuses more, such as weights that add up to zero
        assert not isinstance(by_dask, Exception), by_dask
        right = by_dask
    if not isinstance(by_dask, Exception):
        for value, model in zip(found, by_dask, strict=True):
            # Some of Dask's results with no dimensions are arrays, by an accident of their chunks.
            assert isinstance(model, np.ndarray) or not isinstance(value, np.ndarray)
    for value, expected, declared in zip(found, right, ours, strict=True):
        assert value.dtype.newbyteorder("=") == declared.dtype.newbyteorder("=")
        assert_close(value, expected)
    return True


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        (drawn_calls.reduction, 300),
        (drawn_calls.composed, 60),
        (drawn_calls.running, 100),
        (drawn_calls.quantile, 150),
        (drawn_calls.average, 80),
        (drawn_calls.histogram, 120),
        (drawn_calls.joint_histogram, 80),
        (drawn_calls.bincount, 40),
        (drawn_calls.coarsen, 80),
        (drawn_calls.product, 150),
        (drawn_calls.flattened, 60),
    ],
)
def test_random_calls_have_dasks_form_and_exact_values(kind, count, one_task_at_a_time):
    taken = 0
    for seed in range(count):
        call = drawn_calls.drawn(kind, seed)
        try:
            taken += is_taken_and_right(call)
        except AssertionError as error:
            error.add_note(f"Seed {seed}: {call.text} of {call.operands}")
            raise
    assert taken > count / 8


@pytest.fixture(scope="module")
def resident():
    with connected(2):
        yield persisted(lazy())


@pytest.mark.parametrize("name", COMMON_CALLS)
def test_common_calls_need_no_graph(resident, name):
    if name == "percentiles" and isinstance(outcome(COMMON_CALLS[name], resident), Exception):
        pytest.skip("an old Dask's quantiles fail with a new NumPy")
    with mgreduce.accelerate(strict=True) as report, directly():
        found = COMMON_CALLS[name](resident).compute()
    assert report.taken and not report.left
    np.testing.assert_allclose(found, COMMON_CALLS[name](VOLUME.astype(float)), 1e-6)


@pytest.mark.parametrize(
    ("call", "operation", "reason"),
    [
        (lambda x: da.percentile(x[0, 0], [50]), "percentile", "approximate"),
        (lambda x: x.reshape(-1, 16) @ x.reshape(-1, 16).T, "matmul", "matrix product"),
        (lambda x: da.einsum("ii", x[0, :, :12]), "einsum", "diagonal"),
        (
            lambda x: da.einsum("ijk,ij->ij", x.rechunk((8, 1, 2)), x[..., 0].rechunk((1, 12))),
            "einsum",
            "outgrow",
        ),
        (lambda x: da.coarsen(np.std, x, {0: 2}, ddof=1), "coarsen", "kwargs"),
        (lambda x: da.coarsen(np.ptp, x, {0: 2}), "coarsen", "unknown"),
        (lambda x: da.histogram(x, da.arange(5)[4], (0, 1))[0], "histogram", "neither a number"),
        (lambda x: x.moment(5), "moment", "order"),
        (lambda x: da.ma.masked_less(x, 0).mean(), "mean", "MaskedArray"),
    ],
)
def test_what_is_declined_is_dasks_own_and_is_reported(call, operation, reason):
    x = lazy()
    with mgreduce.accelerate() as report:
        ours = call(x)
    assert ours.name == call(x).name
    [(name, why)] = report.left
    assert name == operation and reason in why


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["nanmean", "nanstd", "nanvar", "nanmin", "nanmax"])
def test_a_slice_of_nans_gives_no_warning(name, one_task_at_a_time):
    host = np.array([[np.nan, 1], [np.nan, 3]])
    with mgreduce.accelerate(strict=True):
        found = getattr(da, name)(da.from_array(host, 1), axis=0).compute()
    np.testing.assert_array_equal(found, [np.nan, getattr(np, name)(host[:, 1])])


@pytest.mark.filterwarnings("error")
def test_a_quantile_of_nans_gives_no_warning(one_task_at_a_time):
    x = da.from_array(np.array([[np.nan, 1], [np.nan, 3]]), 1)
    with mgreduce.accelerate(strict=True):
        np.testing.assert_array_equal(da.nanquantile(x, 0.5, axis=0).compute(), [np.nan, 2])


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("name", ["nanargmin", "nanargmax"])
def test_the_index_in_a_slice_of_nans_is_dasks_error(name, axis, one_task_at_a_time):
    def index():
        return getattr(da, name)(da.full((3, 2), np.nan, chunks=2), axis).compute()

    with mgreduce.accelerate(strict=True):
        ours = outcome(index)
    assert isinstance(ours, ValueError) and described(ours) == described(outcome(index))


def test_a_flattened_array_keeps_its_values_when_either_is_changed(one_task_at_a_time):
    with mgreduce.accelerate():
        x = lazy()
        flat, changed = x.ravel(), x.ravel()
        x[0] = changed[0] = 1000
        assert dask.compute(flat.max(), changed.max()) == (VOLUME.max(), 1000)


def test_skewness_and_kurtosis_come_from_the_moments(one_task_at_a_time):
    exact = pytest.importorskip("scipy.stats")
    from dask.array import stats

    host = VOLUME**2 + 2**20
    with mgreduce.accelerate(strict=True):
        found = dask.compute(stats.skew(lazy(host), 2), stats.kurtosis(lazy(host), 2))
    right = exact.skew(host.astype(float), 2), exact.kurtosis(host.astype(float), 2)
    np.testing.assert_allclose(found, right, atol=1e-5)
