"""A volume larger than the free memory of a card that is really full."""

import os

import dask.array as da
import pytest
from distributed import Client, wait

import mgreduce

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself"),
]

FREE, VOLUME, CHUNK = 6 << 30, 9 << 30, 64 << 20


def take_all_but(free, dask_worker):
    import cupy
    import rmm

    pool = rmm.mr.get_current_device_resource()
    held = pool.pool_size() if hasattr(pool, "pool_size") else 0
    dask_worker.ballast = cupy.cuda.Memory(cupy.cuda.Device().mem_info[0] + held - free)


def numbered_chunk(library, block_id=None):
    return __import__(library).full(CHUNK // 4, block_id[0], "f4")


@pytest.mark.parametrize("rmm_pool_size", [None, FREE * 9 // 10])
def test_spilling_on_a_full_card(rmm_pool_size):
    import cupy

    pytest.importorskip("rmm")
    count = VOLUME // CHUNK
    chunks, right = ((CHUNK // 4,) * count,), sum(range(count)) * (CHUNK // 4)
    options = {"device_memory_limit": FREE * 8 // 10, "rmm_pool_size": rmm_pool_size}
    with (
        mgreduce.local_cluster(n_workers=1, dashboard_address=":0", **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(take_all_but, FREE)
        for library in "numpy", "cupy":
            meta = cupy.empty(0, "f4") if library == "cupy" else None
            lazy = da.map_blocks(numbered_chunk, library, chunks=chunks, dtype="f4", meta=meta)
            x = lazy.persist() if library == "cupy" else mgreduce.distribute(lazy)
            wait(x)
            for dtype in "f8", "i8":
                assert mgreduce.to_host(mgreduce.sum(x, dtype=dtype)).compute() == right
            del x
