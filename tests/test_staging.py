"""Host data on its way to the GPU, through a ring whose slots are shrunk so that it wraps."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import dask.array as da
import emulation
import numpy as np
import pytest
from backends import fetch

import mgreduce
from mgreduce._backends import moving, reading
from mgreduce._backends.cuda import runtime, staging
from mgreduce._compat.files import from_file
from mgreduce._core.unread import Readable
from mgreduce._files.formats.contiguous import ContiguousSource

SLOT_BYTES = 1024
HOST = np.random.default_rng(0).integers(-99, 99, (23, 7, 31)).astype("f4")
LAYOUTS = {
    "C": HOST,
    "F": np.asfortranarray(HOST),
    "big-endian": HOST.astype(">f4"),
    "strided": np.repeat(HOST, 2, 1)[::-1, ::2],
    "broadcast": np.broadcast_to(HOST[:, :1], HOST.shape),
}


@pytest.fixture(autouse=True)
def slots(kernels, monkeypatch):
    """The slots that a new ring has allocated."""
    made, gpu = [], runtime.current_gpu()
    allocate = gpu.slot
    monkeypatch.setattr(staging, "SLOT_BYTES", SLOT_BYTES)
    monkeypatch.setattr(staging, "_ring", cache(staging._Ring))
    monkeypatch.setattr(gpu, "slot", lambda size: made.append(size) or allocate(size))
    return made


def assert_staged_sums(array, host, axes=(None, 0, 2)):
    for axis in axes:
        result = fetch(mgreduce.sum(array, axis, device="gpu"))
        np.testing.assert_array_equal(result, host.sum(axis), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_passes_through_a_few_slots(slots, layout, monkeypatch):
    monkeypatch.setenv("MGREDUCE_THREADS", "4")  # The ring may grow by a slot for each.
    host = LAYOUTS[layout]
    assert_staged_sums(host, host)
    assert set(slots) == {SLOT_BYTES}
    assert sum(slots) < host.nbytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_upload(slots, layout):
    copy = moving.to_gpu(LAYOUTS[layout])
    assert slots and copy.dtype == np.float32
    assert copy.flags.f_contiguous == (layout == "F")
    np.testing.assert_array_equal(moving.to_host(copy), LAYOUTS[layout])


def test_rows_longer_than_a_slot_and_empty_chunks():
    host = HOST.reshape(1, 7, -1)
    assert_staged_sums(da.from_array(host, (1, (0, 3, 0, 4), 400)), host)


def test_places_count_from_the_start_of_the_array():
    host = np.asfortranarray(HOST)
    for array in host, da.from_array(host, 12):
        assert fetch(mgreduce.argmax(array, device="gpu")) == HOST.argmax()


def test_masks_and_weights_travel_with_their_values():
    weights = np.arange(1, 8, dtype="f4")[:, None]
    masked = np.ma.masked_less(LAYOUTS["F"], -50)
    found = mgreduce.average(masked, (0, 1), weights=weights[None], device="gpu")
    used = ~masked.mask * weights.astype("f8")
    np.testing.assert_allclose(found, (HOST * used).sum((0, 1)) / used.sum((0, 1)), rtol=2e-7)


def test_records():
    records = np.zeros(HOST.size, [("flag", "u1"), ("value", ">f4")])
    records["value"] = HOST.ravel()
    assert mgreduce.sum_fields(records, ["value"], device="gpu") == {"value": HOST.sum()}
    assert moving.to_host(moving.to_gpu(records)).tobytes() == records.tobytes()


@pytest.mark.parametrize("layout", ["C", "F", "big-endian"])
def test_a_file_is_read_straight_into_the_slots(layout, tmp_path, monkeypatch):
    np.save(tmp_path / "volume.npy", LAYOUTS[layout])
    monkeypatch.delattr(ContiguousSource, "read")
    assert_staged_sums(mgreduce.open_volume(tmp_path / "volume.npy", chunks=(9, 7, 20)), HOST)


class Encoded(Readable):
    """A source that only its own library can read."""

    shape, dtype, ndim = HOST.shape, HOST.dtype, HOST.ndim

    def __init__(self, damaged_from=None):
        self.damaged_from = damaged_from

    def read(self, slices):
        if slices[0].start == self.damaged_from:
            raise OSError("bad sector")
        return HOST[slices]


def test_a_source_that_needs_decoding():
    with pytest.raises(OSError, match="bad sector"):
        fetch(mgreduce.sum(from_file(Encoded(14), (2, 7, 31)), device="gpu"))
    assert_staged_sums(from_file(Encoded(), (2, 7, 31)), HOST)


def test_a_failed_read_leaves_the_ring_usable(tmp_path, monkeypatch):
    def read_into(source, slices, out):
        with lock:
            reading.append(slices)
        try:
            if slices[0].start == 11:
                raise OSError("bad sector")
            real(source, slices, out)
        finally:
            with lock:
                reading.remove(slices)

    real, reading, lock = ContiguousSource.read_into, [], threading.Lock()
    np.save(tmp_path / "volume.npy", HOST)
    x = mgreduce.open_volume(tmp_path / "volume.npy")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="bad sector"):
        patch.setattr(ContiguousSource, "read_into", read_into)
        fetch(mgreduce.sum(x, device="gpu"))
    assert not reading
    assert_staged_sums(x, HOST)


def test_threads_take_turns():
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda n: mgreduce.sum(HOST + n, device="gpu"), range(4))
    assert list(totals) == [(HOST + n).sum() for n in range(4)]


@pytest.mark.parametrize("kernels", ["emulated"], indirect=True)
def test_each_gpu_has_a_ring_and_kernels_of_its_own():
    first, second = emulation.GPUS
    assert_staged_sums(HOST, HOST, [0])
    launched = len(first.launches)
    with second.current():
        assert_staged_sums(HOST, HOST, [0])
    assert len(first.launches) == len(second.launches) == launched > 0


@pytest.mark.parametrize("room", [0, 1, 2])
def test_a_ring_that_cannot_grow_makes_do(monkeypatch, room):
    gpu, left = runtime.current_gpu(), iter(range(room))
    allocate = gpu.slot

    def scarce(size):
        if next(left, None) is None:
            raise MemoryError("full")
        return allocate(size)

    monkeypatch.setattr(gpu, "slot", scarce)
    if room:
        assert_staged_sums(HOST, HOST)
    else:
        with pytest.raises(MemoryError):
            assert_staged_sums(HOST, HOST)


def test_the_ring_is_as_large_for_a_tenth_of_the_data(slots, monkeypatch):
    monkeypatch.setenv("MGREDUCE_THREADS", "2")
    assert_staged_sums(HOST, HOST, [None])
    before, larger = len(slots), np.tile(HOST, (10, 1, 1))
    assert_staged_sums(larger, larger, [None])
    assert len(slots) == before


@pytest.mark.parametrize(("cores", "fillers"), [(1, 1), (8, 8), (16, 15)])
def test_many_cores_leave_one_to_the_thread_that_sends(cores, fillers):
    together, names = threading.Barrier(fillers), set()

    def fill(pinned):
        names.add(threading.current_thread().name)
        together.wait(10)
        time.sleep(0.05)  # so that any further thread takes a job

    segments = [staging.Segment(SLOT_BYTES, fill, lambda address: None)] * 2 * fillers
    staging._Ring(runtime.current_gpu()).stream(segments, cores)
    assert len(names) == fillers


def test_calls_of_one_load_keep_the_ring_short(slots):
    for _ in range(12):
        assert_staged_sums(HOST[:1], HOST[:1], [None])
    assert len(slots) == staging._SPARE_SLOTS


@pytest.mark.parametrize("threads", [1, 3])
def test_the_end_is_announced_while_each_thread_has_a_part_to_come(monkeypatch, threads):
    events, part_of = [], reading.part_of
    monkeypatch.setattr(reading, "part_of", lambda *own: events.append("part") or part_of(*own))
    host = np.arange(10 * SLOT_BYTES // 8).reshape(10, -1)
    with staging.paced(staging.Pace(threads, lambda: events.append("notice"))):
        assert_staged_sums(host, host, [0])
    assert events == ["part"] * (9 - threads) + ["part", "notice"] * (threads + 1)


def test_a_call_fills_the_slots_that_the_one_before_frees():
    ring, size = staging._Ring(runtime.current_gpu()), SLOT_BYTES
    draining, go_on, overtaken = (threading.Event() for _ in range(3))

    def segment(fill):
        return staging.Segment(size, lambda pinned: fill(), lambda address: None)

    def earlier():
        yield from [segment(go_on.wait)] * (2 + staging._EXTRA_FILLING)
        draining.set()

    def later():
        yield segment(lambda: waits.append(overtaken.wait(10)))
        yield from [segment(int)] * staging._SPARE_SLOTS
        threading.Timer(0.1, go_on.set).start()  # by then it has no slot left
        yield segment(overtaken.set)

    waits = []
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ring.stream, earlier(), 2)
        assert draining.wait(10)
        ring.stream(later(), 2)
        first.result()
    assert waits == [True]


@pytest.mark.parametrize("twice", [False, True])
def test_the_ring_outlives_ctrl_c(monkeypatch, twice):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("MGREDUCE_THREADS", "2")
    assert_staged_sums(HOST, HOST, [None])
    ring = staging._ring(runtime.current_gpu())
    with monkeypatch.context() as patch:
        patch.setattr(type(ring._free[0]), "send" if twice else "wait", interrupted)
        if twice:
            patch.setattr(staging, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            mgreduce.sum(HOST, device="gpu")
    assert len(ring._free) == ring._count  # or a later call would wait for a slot for ever
    assert_staged_sums(HOST, HOST)
