"""Spreads an array's chunks evenly over the workers, and keeps them there."""

import uuid
from collections.abc import Collection, Sequence
from functools import partial
from math import isnan
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, futures_of

from mgreduce._backends import dispatch, moving
from mgreduce._cluster.devices import DeviceChoice, choose_device, is_left_to_workers
from mgreduce._cluster.memory import explaining_exhaustion
from mgreduce._cluster.variables import with_data_distributed
from mgreduce._compat import workers
from mgreduce._compat.arrays import as_array, empty_meta, is_masked, without_expression
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.graphs import Chunked, meta_of, restricted
from mgreduce._compat.labelled_arrays import chunked_variables
from mgreduce._core.dtypes import native
from mgreduce._core.errors import GpuUnavailableError

_ATTEMPTS = 4  # as many workers as Dask lets one task kill
_WORKER_WAIT_SECONDS = 60


def distribute(a: Any, *, device: dispatch.Device = "auto") -> Any:
    """Spread an array evenly over the current client's workers, and wait until it is there.

    Each worker gets a contiguous run of chunks: in GPU memory on a dask-cuda worker, and in host
    memory on any other. An array with fewer chunks than there are workers is first cut further.
    Without a client, or under a scheduler that isn't Dask's own, it is the array's ``persist``.

    On a mixed cluster it uses only the GPU workers. If a worker leaves meanwhile it starts again,
    for up to four attempts, and it asks an adaptive cluster that has no worker for one. It needs a
    blocking client.

    Parameters
    ----------
    device
        ``"gpu"`` or ``"cpu"`` forces the kind of memory. A masked array needs ``"cpu"``.

    Returns
    -------
    A Dask array. It declares CuPy chunks if they are on GPUs and this process can use one too.
    Otherwise it declares NumPy chunks, and its reductions return NumPy.

    For a DataArray or a Dataset it is a copy, whose data variables of numbers are such arrays.
    Variables with the same chunks lie on the same workers. Coordinates, attributes, times, text
    and a Dataset's scalars are as they were.

    >>> volume = mgreduce.distribute(da.ones((4, 8), chunks=2))
    >>> float(mgreduce.sum(volume))
    32.0
    """
    dispatch.check_device(device)
    spread = partial(_distributed, workers.current_client(), device)
    return spread(a) if chunked_variables(a) is None else with_data_distributed(a, spread)


def _distributed(client: Any, device: dispatch.Device, a: Any, may_cut: bool = True) -> Any:
    return _spread(client, a, device, may_cut) if client else _unplaced(a, device).persist()


def _chunked(a: Any) -> da.Array:
    a = without_expression(as_array(a))
    return a if isinstance(a, da.Array) else da.from_array(a, name=False, asarray=False)


@taking_dask_array
def _unplaced(a: Any, device: dispatch.Device) -> da.Array:
    a = _chunked(a)
    return _moved(a, _device_for(a, device, False), must_be_local=workers.runs_on_this_machine())


@taking_dask_array
def _spread(client: Client, a: Any, device: dispatch.Device, may_cut: bool) -> da.Array:
    a = _chunked(a)
    if client.asynchronous:
        raise RuntimeError("distribute waits for the workers, which an asynchronous client can't.")
    for _ in range(_ATTEMPTS):
        _wait_for_a_worker(client)
        addresses = sorted(client.nthreads())
        facts = workers.facts(client, addresses)
        if not addresses or len(facts) < len(addresses):
            continue  # a silent worker may have a GPU, so it can't be taken for a CPU worker
        if gpu_workers := [address for address, worker in facts.items() if worker.is_cuda]:
            addresses = addresses if device == "cpu" else gpu_workers
        cut = _cut_for(a, len(addresses)) if may_cut else a
        moved = _moved(cut, _device_for(a, device, bool(gpu_workers)))
        if (placed := _place(client, moved, addresses)) is not None:
            return placed
    raise RuntimeError(
        f"distribute gave up after {_ATTEMPTS} attempts, in each of which a worker left or didn't "
        "answer. See the workers' logs: they need mgreduce installed, and room for their chunks."
    )


def _wait_for_a_worker(client: Client) -> None:
    if not client.nthreads():
        # An adaptive cluster starts a worker only for a task.
        demand = client.submit(int, pure=False)
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        finally:
            demand.release()


def _device_for(a: da.Array, device: dispatch.Device, has_gpu_workers: bool) -> dispatch.Device:
    if device == "auto":
        device = "gpu" if has_gpu_workers or moving.is_on_gpu(meta_of(a)) else "cpu"
    if device == "gpu" and is_masked(a):
        raise TypeError(
            "GPU memory can't hold a masked array. Fill it with dask.array.ma.filled, or pass "
            'device="cpu": its chunks then go to the GPU for each reduction.'
        )
    return device


def _cut_for(a: da.Array, count: int) -> da.Array:
    if a.npartitions >= count or not a.ndim or isnan(a.size) or not a.size:
        return a
    axis = next((i for i, n in enumerate(a.shape) if n >= count), int(np.argmax(a.shape)))
    edges = np.linspace(0, a.shape[axis], min(count, a.shape[axis]) + 1).astype(int)
    return a.rechunk({axis: tuple(np.diff(edges).tolist())})


def _moved(a: da.Array, device: dispatch.Device, must_be_local: bool = False) -> da.Array:
    choice, meta = choose_device(device, a), empty_meta(a.ndim, a.dtype, False)
    if is_masked(a):
        meta = meta_of(a)
    elif device == "gpu":
        try:
            if not is_left_to_workers(choice.home):
                with moving.using_gpu(choice.home):
                    meta = empty_meta(a.ndim, a.dtype if a.dtype.names else native(a.dtype), True)
        except GpuUnavailableError:
            if must_be_local:
                raise
    # A name of its own, or the scheduler would reuse chunks wherever an earlier call put them.
    return a.map_blocks(_move, choice, meta=meta, name=f"distribute-{uuid.uuid4().hex}")


def _move(chunk: Any, device: DeviceChoice) -> Any:
    chunk = as_array(chunk)
    if device.asked == "cpu":
        return moving.to_host(chunk)
    if is_masked(chunk):
        raise TypeError("GPU memory can't hold a masked chunk. Fill it with dask.array.ma.filled.")
    with device.entered(workers.this_worker()), explaining_exhaustion([chunk]):
        return moving.to_gpu(chunk)


def _place(client: Client, a: da.Array, addresses: Sequence[str]) -> da.Array | None:
    """Persists the array on these workers. Returns None if one of them left meanwhile.

    Idle workers steal tasks that are only loosely restricted. Strict restrictions hang once their
    worker dies, so they are watched here and lifted afterwards.
    """
    chunked = Chunked.of(a)
    keys, sizes = chunked.keys, chunked.chunk_elements.ravel() + 1
    owners = ((np.cumsum(sizes) - sizes / 2) * len(addresses) // sizes.sum()).astype(int)
    targets = {key: [addresses[owner]] for key, owner in zip(keys, owners, strict=True)}
    bound, bound_keys = restricted(a, targets)
    placed = client.persist(bound, optimize_graph=False)

    futures, kept = futures_of(placed), False
    try:
        if workers.await_futures(futures, partial(_all_present, client, addresses)):
            client.run_on_scheduler(_lift_restrictions, bound_keys)
            kept = _all_present(client, addresses)
        for future in futures:
            if future.status in ("error", "cancelled"):
                future.result()
    finally:
        if not kept:
            client.cancel(futures)  # or a traceback would hold on to the workers' memory
    return placed if kept else None


def _all_present(client: Client, addresses: Sequence[str]) -> bool:
    return client.nthreads().keys() >= set(addresses)


def _lift_restrictions(keys: Collection[Any], dask_scheduler: Any) -> None:
    dask_scheduler.set_restrictions({key: None for key in keys if key in dask_scheduler.tasks})
