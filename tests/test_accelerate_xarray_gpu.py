"""Common lines of xarray on dask-cuda workers, whose chunks meet NumPy weights and labels."""

import pytest
from distributed import Client
from labelled_scripts import SCRIPTS, assert_script_is_direct

from mgreduce._bench.clusters import shared_gpu_cluster

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def client(request):
    with shared_gpu_cluster(request.param) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_on_resident_chunks_take_no_task(client, name):
    assert_script_is_direct(name)
