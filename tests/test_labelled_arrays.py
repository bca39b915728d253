"""The functions pair labelled arrays by name, and lists keep what their items hold."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from forms import computed

import mgreduce as mg

VALUES = np.random.default_rng(0).random((2, 4, 4))
A, B = (xr.DataArray(values, {"y": range(4), "x": list("abcd")}) for values in VALUES)

# Each takes the data, and an operand that is made from B.
CALLS = {
    "cov": lambda a, b: mg.cov(a, b, 0),
    "corr's weights": lambda a, b: mg.corr(a, a * a, 0, weights=b),
    "cov's where": lambda a, b: mg.nancov(a, a * a, where=b > 0.3),
    "weights": lambda a, b: mg.sum(a, 1, weights=b),
    "where": lambda a, b: mg.max(a, 1, where=b > 0.3, initial=0),
    "mean": lambda a, b: mg.var(a, 1, mean=b),
    "stats": lambda a, b: mg.stats(a, "mean", 0, weights=b),
    "by": lambda a, b: mg.stats_by(a, b > 0.5, "sum", size=2),
    "a group's weights": lambda a, b: mg.stats_by(a, [0, 1, 0, 1], "sum", 0, weights=b),
    "coarsen": lambda a, b: mg.coarsen(a, {0: 2}, weights=b),
    "quantile": lambda a, b: mg.quantile(a, 0.4, where=b > 0.3),
    "histogram": lambda a, b: mg.histogram(a, 3, (0, 1), weights=b, where=b > 0.3)[0],
    "sum_many": lambda a, b: mg.sum_many([a, a * 2], 0, where=b > 0.3),
    "sum_packed": lambda a, b: mg.sum_packed(a, [3, 0], 0, where=b > 0.3),
}
OF_ONE_SHAPE = {
    "sum_many's arrays": lambda a, b: mg.sum_many([a, b], 0),
    "a list": lambda a, b: mg.sum([a, b], 0),
    "a nested list": lambda a, b: mg.sum([[a], (b,)], (0, 1)),
}


@pytest.mark.parametrize("name", CALLS | OF_ONE_SHAPE)
def test_operands_line_up_by_name(name):
    call = (CALLS | OF_ONE_SHAPE)[name]
    for a, b in (A, B.T), (A.chunk(2), B.T.chunk(3)), (A.variable, B.T):
        np.testing.assert_array_almost_equal(*map(bare, (call(a, b), call(*VALUES))), 13)
    with pytest.raises(ValueError, match=r"labels of .* along 'y' differ"):
        call(A, B[::-1])
    with pytest.raises(ValueError, match=r"dimensions \['z'\]"):
        call(A, B.rename(x="z"))


@pytest.mark.parametrize("name", CALLS)
def test_an_operand_with_fewer_dimensions_broadcasts_by_name(name):
    for operand, plain in (B[:, 1], VALUES[1][:, [1]]), (B[2], VALUES[1][[2]]):
        found, right = CALLS[name](A, operand), CALLS[name](VALUES[0], plain)
        np.testing.assert_array_equal(bare(found), bare(right))


def bare(result):
    result = computed(result)
    return list(result.values()) if isinstance(result, dict) else result


def test_the_array_with_more_dimensions_orders_the_axes_of_a_pair():
    np.testing.assert_allclose(mg.corr(B[:, 0], A, 0), xr.corr(B[:, 0], A, "y"), rtol=1e-13)


def test_labels_that_only_one_of_a_pair_has_still_count():
    with pytest.raises(ValueError, match="labels of weights"):
        mg.cov(A.drop_vars("y"), B, weights=B[::-1])


def test_series_with_other_labels_are_refused():
    series = pd.Series([1, 2, 4])
    assert mg.sum(series, weights=series) == 21
    for call in mg.corr, mg.bincount, lambda a, b: mg.mean(a, weights=b):
        with pytest.raises(ValueError, match="along 'index' differ"):
            call(series, series[::-1])


def test_a_series_in_another_order_than_a_table_is_refused():
    table = A.to_pandas()
    for data in table, A:
        for axis, weights in enumerate([table["a"], table.loc[2]]):
            right = np.average(VALUES[0], axis, weights)
            np.testing.assert_allclose(mg.mean(data, axis, weights=weights), right)
            with pytest.raises(ValueError, match="labels of weights"):
                mg.mean(data, axis, weights=weights[::-1])


@pytest.mark.parametrize(
    "call",
    [
        lambda b: mg.sum(VALUES[0], weights=A, where=b > 0.5),
        lambda b: mg.stats_by(VALUES[0], b > 0.5, "sum", weights=A)["sum"][1],
        lambda b: mg.sum([A * A], where=b > 0.5),
    ],
)
def test_operands_agree_with_each_other_beside_data_without_names(call):
    assert call(B) == pytest.approx((VALUES[0] ** 2)[VALUES[1] > 0.5].sum())
    with pytest.raises(ValueError, match="Transpose one"):
        call(B.T)
    with pytest.raises(ValueError, match="along 'y' differ"):
        call(B[::-1])


def test_an_expression_refuses_names():
    for call in lambda: mg.lazy(A), lambda: mg.lazy(A.chunk()), lambda: mg.lazy(A.data) - B:
        with pytest.raises(TypeError, match="by position"):
            call()
    assert mg.sum(mg.lazy(A.data) - A.mean()) == pytest.approx(0, abs=1e-14)


def test_lists_keep_their_masks():
    row, plain = np.ma.masked_equal([1, -999], -999), np.array([3, 5])
    for rows in [plain, row], [[[3, 5]], [row]], [[3, 5], [1, np.ma.masked]]:
        assert mg.mean(rows) == 3
    for rows in [plain, da.from_array(row, 1)], [da.from_array(plain, 1), row]:
        assert computed(mg.mean(rows)) == computed(mg.median(rows)) == 3
    assert mg.sum([plain, plain], weights=[row, plain]) == 3 + 9 + 25
