"""Common lines of xarray on dask-cuda workers, whose chunks meet NumPy weights and labels."""

import dask
import pytest
from distributed import Client
from labelled_scripts import (
    SCRIPTS,
    assert_script_is_direct,
    climate,
    skip_if_padding_counts_in_positions,
    xr,
)

import mgreduce
import mgreduce.xarray
from mgreduce._bench.clusters import shared_gpu_cluster

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def client(request):
    with shared_gpu_cluster(request.param) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_on_resident_chunks_take_no_task(client, name):
    assert_script_is_direct(name)


SCANS = {
    "sum": lambda d: d.rolling(time=5).sum(),
    "std": lambda d: d.rolling(lon=4, center=True, min_periods=2).std(),
    "argmax": lambda d: d.rolling(time=30, min_periods=1).argmax(),
    "box": lambda d: d.rolling(time=3, lat=2, min_periods=3).mean(),
    "cumulative": lambda d: d.cumulative("time").max(),
    "cumsum": lambda d: d.cumsum("time"),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_of_cupy_arrays_stay_on_the_gpu(name):
    import cupy

    if name == "argmax":
        skip_if_padding_counts_in_positions()
    host, scan = climate().pr, SCANS[name]
    eager = host.copy(data=cupy.asarray(host.data))
    with mgreduce.accelerate(strict=True), dask.config.set(scheduler="threads"):
        accelerated = scan(eager.chunk(time=18)).compute()
    for found in accelerated, scan(eager.mgreduce):
        assert isinstance(found.data, cupy.ndarray)
        xr.testing.assert_allclose(found.as_numpy(), scan(host), rtol=2e-5, atol=1e-6)
