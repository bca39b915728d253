"""The accessor's ends, trends and products of CuPy arrays, and its pairs and quantiles by group."""

import dask
import numpy as np
import pytest
from labelled_scripts import climate, xr

import mgreduce.xarray  # noqa: F401

pytestmark = pytest.mark.gpu


def years(data):
    return data.resample(time="YS")


def masks_for(data):
    return data.lat > xr.DataArray([-30, 0, 30], dims="mask")


# Our call, and then xarray's if it differs. Each takes the accessor or the array, and the array.
CALLS = {
    "first": [lambda a, _: years(a).first()],
    "last with NaN": [lambda a, _: years(a).last(skipna=False)],
    "idxmax": [
        lambda a, _: years(a).idxmax(),
        lambda a, _: years(a).map(lambda g: g.idxmax("time")),
    ],
    "quantile": [lambda a, _: years(a).quantile([1 / 3, 0.9], method="lower")],
    "corr": [
        lambda a, data: years(a).corr(data.lat * data.time.dt.month),
        lambda a, data: years(a).map(xr.corr, args=(data.lat * data.time.dt.month, "time")),
    ],
    "polyfit": [lambda a, _: a.polyfit("time", 1).polyfit_coefficients],
    "dot": [lambda a, data: a.dot(masks_for(data))],
    "norm": [lambda a, _: a.norm("time"), lambda a, _: np.sqrt((a**2).sum("time"))],
}


@pytest.mark.parametrize("name", CALLS)
def test_cupy_arrays_give_xarrays_results(name):
    import cupy

    host, (ours, theirs) = climate().pr, (CALLS[name][0], CALLS[name][-1])
    eager = host.copy(data=cupy.asarray(host.data))
    with xr.set_options(use_flox=False), dask.config.set(scheduler="threads"):
        expected = theirs(host, host)
        for data in eager, eager.chunk(time=18):
            found = ours(data.mgreduce, host).compute()
            assert isinstance(found.data, np.ndarray if name == "idxmax" else cupy.ndarray)
            xr.testing.assert_allclose(found.as_numpy(), expected, rtol=2e-5, atol=0)
