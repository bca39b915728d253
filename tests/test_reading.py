"""How much of a file is read, how often, in which parts, and where packed integers are scaled."""

import platform
import resource
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import psutil
import pytest
from clusters import PATIENCE, connected
from distributed import Event
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import WRITERS, volume, write_hdf5, write_netcdf, write_npy, write_zarr

import mgreduce as mg
from mgreduce._backends import reading
from mgreduce._backends.cuda import staging
from mgreduce._compat import files, workers
from mgreduce._core import scratch, unread
from mgreduce._files import codecs
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._plan import task_sizes

VOLUME = volume((12, 20, 37))
INDICES = [
    np.s_[10:12],
    np.s_[3],
    np.s_[-1, :, None, 5:30],
    np.s_[::5],
    np.s_[9:1:-3, 7],
    np.s_[:, ::9, ::-17],
    np.s_[2, 3, 4],
    np.s_[5:5],
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "volume"


@pytest.fixture
def device(backend):
    return "cpu" if backend.name == "cpu" else "gpu"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(reading, "PART_BYTES", 700)
    monkeypatch.setattr(task_sizes, "_LEAST_TASK_BYTES", 4000)


@pytest.fixture
def decoded(monkeypatch):
    """The file of each Zarr chunk, each time that it is decoded."""
    paths, decode = [], codecs.decoded

    def noted(chunk, *rest):
        paths.append(chunk.file.path)
        return decode(chunk, *rest)

    monkeypatch.setattr(codecs, "decoded", noted)
    return paths


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_in_parts_and_slices(backend, device, path, kind, small_parts):
    array = mg.open_volume(WRITERS[kind](path, VOLUME), chunks=(7, 20, 21))
    assert_array_equal(mg.sum(array, 0, device=device).compute(), VOLUME.sum(0))
    inner = np.s_[1:, 3:, ::-2]
    assert_array_equal(mg.sum(array[inner], 0, device=device).compute(), VOLUME[inner].sum(0))
    for index in INDICES if device == "cpu" else ():
        assert_array_equal(array[index].compute(), VOLUME[index], strict=True)


@pytest.mark.parametrize("kind", ["npy", "zarr3-sharded", "tiff-tiled", "nifti1"])
def test_a_chunk_read_by_several_threads(path, kind, small_parts, monkeypatch):
    monkeypatch.setattr(files, "threads_for_reading", lambda: 3)
    array = mg.open_volume(WRITERS[kind](path, VOLUME), chunks=-1)
    for index in [..., *INDICES, np.s_[[1, 7, 2]]]:
        assert_array_equal(array[index].compute(), VOLUME[index], strict=True)


@pytest.mark.parametrize("index", [np.s_[10:12], np.s_[3], np.s_[::5], np.s_[:, 4:6]])
@pytest.mark.parametrize("use", [lambda a: a, lambda a: a + 1, lambda a: mg.sum(a, ())])
def test_a_slice_reads_only_itself(path, bytes_read, monkeypatch, index, use):
    monkeypatch.setattr(unread, "_LEAST_SKIPPED_BYTES", 1000)
    found = use(mg.open_volume(write_npy(path, VOLUME))[index]).compute()
    assert_array_equal(found, use(VOLUME[index]))
    assert sum(bytes_read) == VOLUME[index].nbytes


def test_a_slice_decodes_only_its_stored_chunks(path, decoded):
    array = mg.open_volume(write_zarr(path, VOLUME, chunks=(2, 10, 37)))
    assert_array_equal(array[10:12, :7].compute(), VOLUME[10:12, :7])
    assert len(decoded) == 1


def projections(array, **options):
    return [
        mg.max(array, 0, **options),
        mg.argmax(array, 1, **options),
        mg.stats(array, ["sum", "min"], 2, **options),
        mg.argmin(array, **options),
        mg.sum(array * 2 + 1, (0, 2), **options),
    ]


def assert_projections(found, host):
    assert_array_equal(found[0], host.max(0))
    assert_array_equal(found[1], host.argmax(1))
    assert_array_equal([found[2]["sum"], found[2]["min"]], [host.sum(2), host.min(2)])
    assert found[3] == host.argmin()
    assert_array_equal(found[4], (host * 2 + 1).sum((0, 2)))


class TestOneRead:
    @pytest.mark.parametrize("chunks", ["auto", (4, 8, 16)])
    def test_projections(self, backend, device, path, decoded, small_parts, chunks):
        array = mg.open_volume(write_zarr(path, VOLUME), chunks=chunks)
        assert_projections(mg.compute(*projections(array, device=device)), VOLUME)
        assert Counter(Counter(decoded).values()) == {1: 6 * 3 * 3}

    def test_projections_of_a_region(self, path, bytes_read):
        array, region = mg.open_volume(write_npy(path, VOLUME), chunks=5), np.s_[2:9, 4:]
        assert_projections(mg.compute(*projections(array[region])), VOLUME[region])
        assert sum(bytes_read) == VOLUME[region].nbytes

    def test_overlapping_regions_and_other_kinds(self, path, bytes_read):
        array = mg.open_volume(write_npy(path, VOLUME), chunks=(4, 20, 37))
        by = np.arange(12) % 3
        found = mg.compute(
            mg.sum(array[1:], 0),
            mg.max(array[:-1], 1),
            mg.coarsen(array, {0: 2}, "max"),
            mg.stats_by(array, by[:, None, None], ["sum"], 0),
            mg.histogram(array, 4, (0, 120))[0],
        )
        assert_array_equal(found[0], VOLUME[1:].sum(0))
        assert_array_equal(found[1], VOLUME[:-1].max(1))
        assert_array_equal(found[2], np.maximum(VOLUME[::2], VOLUME[1::2]))
        assert_array_equal(found[3]["sum"], [VOLUME[by == n].sum(0) for n in range(3)])
        assert_array_equal(found[4], np.histogram(VOLUME, 4, (0, 120))[0])
        assert sum(bytes_read) == VOLUME.nbytes

    def test_groups_beside_a_projection(self, backend, device, path, bytes_read, small_parts):
        array = mg.open_volume(write_npy(path, VOLUME), chunks=(5, 8, 37))
        counts, top = mg.compute(
            mg.histogram(array, 4, (0, 120), axis=(1, 2), device=device)[0],
            mg.max(array, 0, device=device),
        )
        assert_array_equal(counts, [np.histogram(plane, 4, (0, 120))[0] for plane in VOLUME])
        assert_array_equal(top, VOLUME.max(0))
        assert sum(bytes_read) == VOLUME.nbytes

    def test_on_a_cluster(self, path, decoded, small_parts):
        with connected(2):
            array = mg.open_volume(write_zarr(path, VOLUME), chunks=(4, 8, 16))
            assert_projections(mg.compute(*projections(array)), VOLUME)
        assert set(Counter(decoded).values()) == {1}

    def test_dask_compute_reads_for_each_reduction(self, path, bytes_read):
        """As the manual says."""
        array = mg.open_volume(write_npy(path, VOLUME))
        dask.compute(*[mg.max(array, axis) for axis in range(3)])
        assert sum(bytes_read) == 3 * VOLUME.nbytes


PACKINGS = [
    {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15), "_FillValue": 7},
    {"scale_factor": 1 / 3, "missing_value": np.array([-5, 9], "i2")},
    {"add_offset": np.float32(0.3), "_Unsigned": "true", "_FillValue": -1},
    {"scale_factor": np.float32(3e-3), "valid_range": np.array([-40, 50], "i2")},
]


@pytest.mark.parametrize("attributes", PACKINGS)
@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_packed_integers_travel_as_stored(backend, device, path, monkeypatch, attributes, format):
    write_netcdf(path, VOLUME - 60, format, attributes=attributes)
    array = mg.open_volume(path, chunks=(5, 20, 37), valid_range=True)
    host, widths, read = array.compute(), set(), ContiguousSource.read_into

    def noted(source, box, out):
        widths.add(out.itemsize)
        read(source, box, out)

    monkeypatch.setattr(ContiguousSource, "read_into", noted)
    assert 0 < np.isnan(host).sum() < host.size
    assert_array_equal(mg.max(array[None], 0, device=device).compute(), host, strict=True)
    total = mg.nansum(array * 2, 0, device=device).compute()
    assert_allclose(total, np.nansum(host * 2, 0, "f8"), 2e-7, 1e-12)
    assert widths == {2}


class TestDecodingInPlace:
    def stored(self, path, array, codec):
        compressor = {"id": codec} if codec else None
        return write_zarr(path, array, 2, array.shape, compressors=compressor)

    @pytest.mark.parametrize("codec", ["zstd", "lz4", "blosc", None])
    @pytest.mark.parametrize("rows", [3, 5])
    def test_a_chunk_of_another_size_is_refused(self, tmp_path, codec, rows):
        path = self.stored(tmp_path / "a", volume((4, 8, 16)), codec)
        other = self.stored(tmp_path / "b", volume((rows, 8, 16)), codec)
        (other / "0.0.0").replace(path / "0.0.0")
        with pytest.raises(OSError, match=str(path)):
            mg.sum(mg.open_volume(path)).compute()

    def test_large_chunks_need_no_copy(self, backend, device, path, monkeypatch):
        values, dense, decode = volume((8, 8, 16)), [], codecs.decoded

        def noted(chunk, data, room):
            dense.append((found := decode(chunk, data, room)) is room)
            return found

        monkeypatch.setattr(codecs, "decoded", noted)
        monkeypatch.setattr(unread, "_LARGE_CELL_BYTES", 1)
        write_zarr(path, values, 2, (2, 4, 8), compressors={"id": "zstd"})
        found = mg.sum(mg.open_volume(path, chunks=(4, 8, 16)), device=device)
        assert found.compute() == values.sum()
        assert dense == [True] * 16

    def test_large_chunks_that_are_thin_along_the_axis(self, backend, device, path, monkeypatch):
        values = volume((8, 8, 4))
        monkeypatch.setattr(unread, "_LARGE_CELL_BYTES", 1)
        write_zarr(path, values, 2, (4, 8, 1), compressors={"id": "zstd"})
        found = mg.var(mg.open_volume(path, chunks=(8, 8, 2)), 2, device=device)
        assert_allclose(found.compute(), values.var(2))

    def test_shuffled_hdf5_chunks(self, backend, device, path):
        values = volume((5, 130, 300), ">i4")
        write_hdf5(path, values, chunks=(2, 100, 128), compression="gzip", shuffle=True)
        assert_array_equal(mg.sum(mg.open_volume(path), 0, device=device).compute(), values.sum(0))


def test_a_read_that_fails_leaves_the_ring_whole(kernels, path, monkeypatch, small_parts):
    monkeypatch.setattr(staging, "SLOT_BYTES", 1024)
    array = mg.open_volume(write_zarr(path, VOLUME))
    kept = (chunk := path / "c/3/1/1").read_bytes()
    chunk.write_bytes(kept[:9])
    for _ in range(9):  # more than the ring has slots
        with pytest.raises(OSError, match="damaged"):
            mg.sum(array, device="gpu").compute()
    chunk.write_bytes(kept)
    assert mg.sum(array, device="gpu").compute() == VOLUME.sum()


def test_a_task_that_makes_way_lets_only_the_next_one_start():
    def work(number):
        workers.make_way(workers.this_worker())
        Event(f"started {number}").set()
        return Event("end").wait(PATIENCE)

    with connected(1) as client:
        tasks = [client.submit(work, number, priority=-number) for number in range(3)]
        assert all(Event(f"started {number}").wait(PATIENCE) for number in range(2))
        assert not Event("started 2").wait(0.3)
        Event("end").set()
        assert client.gather(tasks) == [True] * 3


def test_tasks_are_sized_for_the_scheduler_in_force(path, monkeypatch):
    monkeypatch.setattr(task_sizes, "_LEAST_TASK_BYTES", 1)
    array = mg.open_volume(write_npy(path, np.ones((64, 4))), chunks=(1, 4))
    with connected(1, threads_per_worker=1):
        assert " 4 to reduce" in mg.explain(array)
        with dask.config.set(scheduler="threads", num_workers=8):
            assert " 32 to reduce" in mg.explain(array)


@pytest.mark.parametrize("is_small", [True, False])
def test_a_thread_keeps_its_buffers_unless_they_are_large(path, monkeypatch, is_small):
    values = np.random.default_rng(0).integers(0, 256, (16, 512, 512), np.uint8)
    write_zarr(path, np.tile(values, (2, 1, 1)), chunks=values.shape)
    monkeypatch.setattr(scratch, "_MOST_KEPT_BYTES", values.nbytes * 2 if is_small else 1 << 20)
    array = mg.open_volume(path, chunks=values.shape)

    def kept_and_taken():
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        assert mg.max(array).compute(scheduler="sync") == values.max()
        return [(own - before) // values.nbytes for own in tracemalloc.get_traced_memory()]

    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as fresh:
            first, second = (fresh.submit(kept_and_taken).result() for _ in range(2))
    finally:
        tracemalloc.stop()
    assert (first[0], second[1]) == ((2, 0) if is_small else (0, 2))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator")
def test_a_worker_reuses_freed_buffers_only_while_it_reads(path):
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def kept_of_a_freed_buffer(size):
        before = psutil.Process().memory_info().rss
        np.ones(size, "u1")
        return psutil.Process().memory_info().rss - before

    values = np.random.default_rng(0).integers(0, 100, (64, 1 << 20), "u1")
    array = mg.open_volume(write_zarr(path, values, chunks=(1, 1 << 20)))
    pages = values.nbytes // resource.getpagesize()
    with connected(1, processes=True) as client:
        assert mg.max(array).compute() == 99
        [before] = client.run(faults).values()
        assert mg.min(array).compute() == 0
        [after] = client.run(faults).values()
        assert after - before < pages / 2
        [kept] = client.run(kept_of_a_freed_buffer, 24 << 20).values()
        assert kept < 12 << 20
