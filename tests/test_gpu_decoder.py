"""decode="gpu". Only the stand-in for nvCOMP ever gets a damaged file."""

import gzip
import io
import re
import struct
import sys
import zlib
from functools import cache

import dask
import emulation
import numpy as np
import pytest
from clusters import connected
from command_line import run
from distributed import Client
from emulation.nvcomp import Library

import mgreduce
from mgreduce._backends.cuda import decoder, nvcomp, staging
from mgreduce._bench.clusters import shared_gpu_cluster
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._files import codecs as cpu_decoder

h5py, imagecodecs, numcodecs, tifffile, zarr = map(
    pytest.importorskip, ["h5py", "imagecodecs", "numcodecs", "tifffile", "zarr"]
)
pytestmark = [
    pytest.mark.usefixtures("one_task_at_a_time"),
    pytest.mark.filterwarnings("ignore:Numcodecs codecs"),
]
SHAPE, CHUNKS = (3, 45, 67), (2, 45, 67)  # A chunk's elements come in no fours or eights.
ON_GPU = pytest.mark.gpu


@pytest.fixture
def stand_in(emulated, monkeypatch):
    library = Library()
    monkeypatch.setattr(nvcomp, "library", lambda: library)
    monkeypatch.setattr(decoder, "_budget", cache(decoder._Budget))
    return library


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=ON_GPU)])
def gpu(request):
    if request.param == "emulated":
        return request.getfixturevalue("stand_in")
    return real_nvcomp()


def real_nvcomp():
    pytest.importorskip("nvidia.libnvcomp")


def counts(shape=SHAPE, dtype="u2"):
    """Its low bytes don't compress, and its high ones do."""
    return np.random.default_rng(0).integers(1000, 1500, shape).astype(dtype)


def on_gpu(path, **keywords):
    return mgreduce.open_volume(path, decode="gpu", **keywords)


def assert_decodes(path, expected, index=(), **keywords):
    np.testing.assert_array_equal(mgreduce.open_volume(path, **keywords)[index].compute(), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_decoder, "_read_batch", lambda *_: pytest.fail("the CPU decoded"))
        found = on_gpu(path, **keywords)[index].compute()
    np.testing.assert_array_equal(found, expected)
    assert found.dtype == expected.dtype.newbyteorder("=")


def zarr_store(folder, data, chunks=CHUNKS, **keywords):
    keywords.setdefault("zarr_format", 2 if "compressors" in keywords else 3)
    path = folder / "a.zarr"
    zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, **keywords)[:] = data
    return path


def hdf5_file(folder, data, chunks=CHUNKS, name="a.h5", **keywords):
    with h5py.File(folder / name, "w") as file:
        file.create_dataset("a", data=data, chunks=chunks, **keywords)
    return folder / name


def blosc(name, shuffle, block=0):
    return {"compressors": numcodecs.Blosc(name, 5, shuffle, block)}


def version_3(*codecs, **keywords):
    return {"zarr_format": 3, "compressors": codecs, **keywords}


ZSTD, CRC32C = zarr.codecs.ZstdCodec(checksum=True), zarr.codecs.Crc32cCodec()
STORES = {
    "zstd": {},
    "zstd with checksums": version_3(ZSTD, CRC32C),
    "gzip": version_3(zarr.codecs.GzipCodec()),
    "shards": {"chunks": (1, 20, 30), "shards": (2, 40, 60)},
    "big-endian": version_3(ZSTD, serializer=zarr.codecs.BytesCodec(endian="big")),
    "plain": version_3(),
    "only crc32c": version_3(CRC32C),
    "zlib in Fortran's order": {"compressors": numcodecs.Zlib(), "order": "F"},
    "shuffled lz4": {"compressors": numcodecs.LZ4(), "filters": numcodecs.Shuffle(2)},
    "blosc lz4": blosc("lz4", 1),
    "blosc lz4hc, unshuffled": blosc("lz4hc", 0),
    "blosc zlib": blosc("zlib", 1),
    "blosc zstd in short blocks": blosc("zstd", 1, 200),
    "blosc bits": blosc("zstd", 2, 4096),
    "blosc, stored": {"compressors": numcodecs.Blosc("lz4", 0)},
}


@pytest.mark.parametrize("kind", STORES)
def test_zarr(gpu, tmp_path, kind):
    assert_decodes(zarr_store(tmp_path, counts(), **STORES[kind]), counts())


@pytest.mark.parametrize("fletcher32", [False, True])
@pytest.mark.parametrize("dtype", ["u2", ">f4"])
def test_shuffled_and_deflated_hdf5(gpu, tmp_path, dtype, fletcher32):
    data = counts(dtype=dtype)
    path = hdf5_file(tmp_path, data, compression="gzip", shuffle=True, fletcher32=fletcher32)
    assert_decodes(path, data)


def bitshuffled(chunk, compress, block=1024):
    """As HDF5's filter 32008 writes it, by NumPy's own bit functions."""
    flat = chunk.ravel()
    stream = struct.pack(">QI", flat.nbytes, block * flat.itemsize) if compress else b""
    whole = len(flat) // 8 * 8
    for at in range(0, whole, block):
        rows = flat[:whole][at : at + block].view("u1").reshape(-1, flat.itemsize)
        bits = np.unpackbits(rows, axis=1, bitorder="little")
        data = np.packbits(bits.T, bitorder="little").tobytes()
        stream += struct.pack(">I", len(data := compress(data))) + data if compress else data
    return stream + flat[whole:].tobytes()


def gzip_with_a_name(chunk):
    with gzip.GzipFile("odd", "wb", fileobj=(stream := io.BytesIO())) as file:
        file.write(chunk.tobytes())
    return stream.getvalue()


def two_frames(chunk):
    first, second = (numcodecs.Zstd(checksum=True).encode(a) for a in np.split(chunk.ravel(), [7]))
    return first + struct.pack("<2I", 0x184D2A53, 1) + b"?" + second


def hdf5_streams(folder, data, code, settings, encode):
    """A file with a filter that this HDF5 needn't have."""
    with h5py.File(path := folder / "a.h5", "w") as file:
        filters = {"compression": code, "compression_opts": settings, "allow_unknown_filter": True}
        dataset = file.create_dataset("a", data.shape, data.dtype, chunks=CHUNKS, **filters)
        for at in range(0, len(data), CHUNKS[0]):
            dataset.id.write_direct_chunk((at, 0, 0), encode(data[at : at + CHUNKS[0]]))
    return path


def bitshuffle(method, compress):
    # Where the plugin is installed, it puts the first three settings in front by itself.
    def settings(width):
        return (1024, method) if h5py.h5z.filter_avail(32008) else (0, 4, width, 1024, method)

    return 32008, settings, lambda chunk: bitshuffled(chunk, compress)


PLUGINS = {
    "lz4": (32004, lambda _: (0,), lambda a: imagecodecs.lz4h5_encode(a, blocksize=5000)),
    "zstd": (32015, lambda _: (3,), imagecodecs.zstd_encode),
    "blosc": (32001, lambda _: (), numcodecs.Blosc("lz4").encode),
    "bits": bitshuffle(0, None),
    "bits and lz4": bitshuffle(2, imagecodecs.lz4_encode),
    "bits and zstd": bitshuffle(3, imagecodecs.zstd_encode),
}


@pytest.mark.parametrize("kind", PLUGINS)
def test_hdf5_plugins(gpu, tmp_path, kind, writable_blosc):
    data, (code, settings, encode) = counts((4, *SHAPE[1:]), "f4") // 99, PLUGINS[kind]
    found = on_gpu(hdf5_streams(tmp_path, data, code, settings(4), encode)).compute()
    np.testing.assert_array_equal(found, data)


@pytest.mark.parametrize("method", ["none", "lz4", "zstd"])
def test_bitshuffle_as_its_own_plugin_writes_it(stand_in, tmp_path, method):
    plugin = pytest.importorskip("hdf5plugin").Bitshuffle(cname=method)
    assert_decodes(hdf5_file(tmp_path, counts()[:2], **plugin), counts()[:2])


@pytest.mark.parametrize(
    ("codec", "encode"), [(numcodecs.GZip(), gzip_with_a_name), (numcodecs.Zstd(), two_frames)]
)
def test_unusual_frames(gpu, tmp_path, codec, encode):
    path = zarr_store(tmp_path, counts(), compressors=codec)
    (path / "0.0.0").write_bytes(encode(counts()[:2]))
    assert_decodes(path, counts())


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        ("u2", {"compression": "zlib", "rowsperstrip": 20}),
        ("u2", {"compression": "zstd", "predictor": 2, "byteorder": ">", "tile": (32, 48)}),
        ("u2", {"compression": "zlib", "predictor": 2, "photometric": "rgb"}),
        ("f4", {"compression": "zlib", "predictor": 3, "rowsperstrip": 20}),
        ("f4", {"compression": "zstd", "predictor": 3, "byteorder": ">", "photometric": "rgb"}),
    ],
)
def test_tiff(gpu, tmp_path, dtype, keywords):
    data = counts((45, 67, 3) if "photometric" in keywords else (2, 45, 67), dtype)
    tifffile.imwrite(tmp_path / "a.tif", data, **{"photometric": "minisblack", **keywords})
    assert_decodes(tmp_path / "a.tif", data)


@pytest.mark.parametrize("method", ["zlib", "zstd"])
def test_a_last_strip_that_is_padded(gpu, tmp_path, method):
    padded, encode = counts((2, 60, 67)), getattr(imagecodecs, f"{method}_encode")
    strips = (encode(strip) for strip in padded.reshape(6, 20, 67))
    how = {"compression": method, "rowsperstrip": 20, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "a.tif", strips, shape=(2, 45, 67), dtype="u2", **how)
    assert_decodes(tmp_path / "a.tif", padded[:, :45])


def test_unwritten_chunks_and_views(gpu, tmp_path):
    data = counts()
    data[2:, :20] = 7
    path = zarr_store(tmp_path, data, (2, 20, 30), fill_value=7)
    assert not (path / "c/1/0/0").exists()
    assert_decodes(path, data[:, ::-3, 5::7], np.s_[:, ::-3, 5::7], chunks=(3, 33, 67))


def test_chunks_larger_than_a_slot(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "SLOT_BYTES", 2048)
    monkeypatch.setattr(staging, "_ring", cache(staging._Ring))
    assert_decodes(zarr_store(tmp_path, counts(), **STORES["zstd with checksums"]), counts())


def netcdf_file(path, values, time=0, **attributes):
    with pytest.importorskip("netCDF4").Dataset(path, "w") as file:
        for name, length in zip(("time", "y", "x"), values.shape, strict=True):
            file.createDimension(name, None if name == "time" else length)
        file.createVariable("time", "f8", ["time"])[:] = time + np.arange(len(values))
        how = {"zlib": True, "fletcher32": True, "fill_value": attributes.pop("fill", None)}
        variable = file.createVariable("a", values.dtype, ["time", "y", "x"], **how)
        variable[:] = values
        variable.setncatts(attributes)
    return path


def test_netcdf_files_with_their_own_scales(gpu, tmp_path):
    data = counts()
    for n in range(3):
        scale = np.float32(2**n)
        netcdf_file(tmp_path / f"{n}.nc", data, 3 * n, scale_factor=scale, fill=1200)
    expected = np.concatenate([np.where(data == 1200, np.nan, data * 2.0**n) for n in range(3)])
    found = mgreduce.nansum(on_gpu(tmp_path / "*.nc", chunks=-1), 0).compute()
    np.testing.assert_array_equal(found, np.nansum(expected, 0))
    assert gpu is None or gpu.calls == [("Deflate", 9)]


def test_a_value_that_may_be_a_fill_raises_as_on_the_cpu(gpu, tmp_path):
    data = counts()
    assert_decodes(netcdf_file(tmp_path / "good.nc", data), data)
    data[2, 44, 66] = 65535
    with pytest.raises(OSError) as on_cpu:
        mgreduce.open_volume(netcdf_file(tmp_path / "a.nc", data)).compute()
    with pytest.raises(OSError, match=re.escape(str(on_cpu.value))):
        on_gpu(tmp_path / "a.nc").compute()


def test_a_batch_spans_dasks_chunks_and_files(stand_in, tmp_path):
    data, weights = counts(), np.arange(67.0)
    first = on_gpu(zarr_store(tmp_path, data, (1, 15, 67)), chunks=(1, 15, 67))
    second = on_gpu(hdf5_file(tmp_path, data, (1, 15, 67), compression="gzip"), chunks=(1, 15, 67))
    total = mgreduce.sum(first * weights + second)
    assert total.compute() == (data * weights + data).sum()
    assert sorted(stand_in.calls) == [("Deflate", 9), ("Zstd", 9)]


def test_tasks_share_a_quarter_of_the_free_memory(stand_in, tmp_path, monkeypatch):
    data, gpu = counts((24, 45, 67)), emulation.GPUS[0]
    volume = on_gpu(zarr_store(tmp_path, data, (1, 45, 67)), chunks=(6, 45, 67))
    budget, taken, room = decoder._budget(gpu), [], 4 << 20
    monkeypatch.setattr(gpu, "free_memory", lambda: taken.append(budget._taken) or room - taken[-1])
    np.testing.assert_array_equal(volume.compute(scheduler="threads", num_workers=4), data)
    assert room / 8 < max(taken) <= room / 4 and budget._taken == 0
    room = 1 << 20
    with pytest.raises(MemoryError, match="a quarter of what is free"):
        volume.compute()


def test_an_interrupted_clean_up_frees_every_batch(stand_in, tmp_path, monkeypatch):
    """Or a later call would wait for ever for the streams and memory that they kept."""
    data = counts()
    volume = on_gpu(zarr_store(tmp_path, data, (1, 45, 67)), chunks=SHAPE)
    monkeypatch.setattr(decoder, "BATCH_BYTES", data[0].nbytes)
    waits = []

    def interrupted(stream):
        waits.append(stream)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(emulation.SideStream, "wait", interrupted)
        volume.compute(scheduler="sync")
    budget = decoder._budget(emulation.GPUS[0])
    assert len(waits) == 3 and budget._taken == 0
    assert len(budget._streams) == decoder._MOST_BATCHES
    np.testing.assert_array_equal(volume.compute(), data)


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def other_size(encode, change):
    return lambda _: encode(np.resize(counts()[2:], np.prod(CHUNKS) + change))


ZLIB, LZ4 = {"compressors": numcodecs.Zlib(0)}, {"compressors": numcodecs.LZ4()}
DAMAGE = {
    "fails its adler32": (ZLIB, flipped(99)),
    "fails its crc32 ": (version_3(zarr.codecs.GzipCodec(level=0)), flipped(99)),
    "fails its xxh64": (version_3(ZSTD), flipped(-1)),
    "fails to decompress, with nvCOMP's status 12": (ZLIB, flipped(3)),
    "gives 12,058 bytes, where 12,060": (ZLIB, other_size(zlib.compress, -1)),
    "fails to decompress": (ZLIB, other_size(zlib.compress, 1)),
}
# These are found before nvCOMP sees anything.
EARLY_DAMAGE = {
    "fails its crc32c": (version_3(ZSTD, CRC32C), flipped(40)),
    "has a faulty header": (ZLIB, flipped(0)),
    "is cut short": (version_3(ZSTD), lambda data: data[:-5]),
    "is cut": (blosc("lz4", 1), lambda data: data[:-1]),
    "holds 12,062 bytes, where 12,060": ({}, other_size(imagecodecs.zstd_encode, 1)),
    "holds 12,061 bytes": (LZ4, flipped(0)),
}


@pytest.mark.parametrize("message", DAMAGE | EARLY_DAMAGE)
def test_damage_names_the_chunk(stand_in, tmp_path, message):
    keywords, damage = (DAMAGE | EARLY_DAMAGE)[message]
    path = zarr_store(tmp_path, counts(), **keywords)
    chunk = path / ("c/1/0/0" if (path / "c").exists() else "1.0.0")
    chunk.write_bytes(damage(intact := chunk.read_bytes()))
    with pytest.raises(OSError, match=f"{chunk} is truncated or damaged: .* at byte 0 {message}"):
        on_gpu(path).compute()
    assert bool(stand_in.calls) == (message in DAMAGE)
    chunk.write_bytes(intact)
    assert_decodes(path, counts())
    assert decoder._budget(emulation.GPUS[0])._taken == 0


def test_fletcher32_is_checked_before_nvcomp(stand_in, tmp_path):
    path = hdf5_file(tmp_path, counts(), compression="gzip", fletcher32=True)
    with h5py.File(path) as file:
        at = file["a"].id.get_chunk_info(1).byte_offset
    path.write_bytes(flipped(at + 50)(path.read_bytes()))
    with pytest.raises(OSError, match=f"a.h5 .* at byte {at:,} fails its fletcher32"):
        on_gpu(path).compute()
    assert not stand_in.calls


def test_a_codec_that_the_gpu_lacks(stand_in, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", counts()[0], compression="lzw")
    store = zarr_store(tmp_path, counts() // 99, **blosc("blosclz", 1))
    records = hdf5_file(tmp_path, np.zeros(SHAPE, "u1,f4"), compression="gzip")
    with pytest.raises(ValueError, match="cannot decode values of type"):
        on_gpu(records).compute()
    for path, codec in (tmp_path / "a.tif", "lzw"), (store, "Blosc's blosclz"):
        with pytest.raises(ValueError, match=f'decode {codec}, as in {path}.* decode="cpu"'):
            mgreduce.sum(on_gpu(path)).compute()


def test_without_nvcomp(emulated, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.libnvcomp", None)
    monkeypatch.setattr(nvcomp, "library", nvcomp.library.__wrapped__)
    with pytest.raises(GpuUnavailableError, match=r'not installed.*"mgreduce\[nvcomp1[23]\]"'):
        mgreduce.sum(on_gpu(zarr_store(tmp_path, counts()))).compute()
    assert_decodes(hdf5_file(tmp_path, counts()), counts())


def test_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    volume = on_gpu(path := zarr_store(tmp_path, counts()))
    for lazy in mgreduce.sum(volume), mgreduce.median(volume, 0), volume.sum():
        with pytest.raises(GpuUnavailableError, match='Pass decode="cpu"'):
            lazy.compute()
    with pytest.raises(ValueError, match="contradicts"):
        mgreduce.sum(volume, device="cpu")
    assert "contradicts" in run("reduce", path, "--decode", "gpu", "--device", "cpu").err
    refused = run("reduce", path, "--decode", "gpu")
    assert refused.status == 1 and re.search("--decode (gpu needs|cpu)", refused.err)


def test_only_those_who_ask_get_nvcomp(stand_in, tmp_path):
    volume = mgreduce.open_volume(path := zarr_store(tmp_path, counts()))
    assert re.search("Decoder: +the CPU's\n", mgreduce.explain(volume, device="gpu"))
    assert mgreduce.sum(volume, device="gpu").compute() == counts().sum()
    assert not stand_in.calls
    for lazy in on_gpu(path), on_gpu(path).map_blocks(np.copy):
        assert re.search("Decoder: +the GPU's, with nvCOMP\n", mgreduce.explain(lazy))
    assert re.search("Device: +a GPU", mgreduce.explain(on_gpu(path)))


def statistics(library, a):
    months = np.arange(len(a)) % 2
    yield library.median(a, 0)
    yield library.cumsum(a, 1)
    yield from dask.compute(library.max(a, 0), library.argmin(a, 2))
    yield library.sum(a[::-1, 3::2].T, 1)
    yield library.sum(np.diff(a, axis=0) * a[1:], 1)
    yield library.sum(a * a[0], 2)
    yield library.sum(a * np.arange(2)[months][:, None, None])
    yield library.histogram(a, 5)[0]


@ON_GPU
@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_every_kind_of_stage(tmp_path, monkeypatch, scheduler):
    real_nvcomp()
    data = counts((6, 45, 67), "i4")
    volume = on_gpu(zarr_store(tmp_path, data, (2, 20, 30)), chunks=(2, 40, 67))
    monkeypatch.setattr(cpu_decoder, "_read_batch", lambda *_: pytest.fail("the CPU decoded"))
    with dask.config.set(scheduler=scheduler):
        for found, expected in zip(statistics(mgreduce, volume), statistics(np, data), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_workers_and_labelled_arrays(gpu, tmp_path, monkeypatch):
    xr, data = pytest.importorskip("xarray"), counts()
    pytest.importorskip("mgreduce.xarray")
    labelled = xr.DataArray(on_gpu(zarr_store(tmp_path, data), chunks=CHUNKS), dims=[*"tyx"])
    monkeypatch.setattr(cpu_decoder, "_read_batch", lambda *_: pytest.fail("the CPU decoded"))
    with connected(2) as client:
        assert labelled.mgreduce.sum().compute(scheduler=client) == data.sum()


@ON_GPU
def test_workers_that_share_a_gpu(tmp_path):
    real_nvcomp()
    pytest.importorskip("dask_cuda")
    data = counts((64, 512, 512))
    volume = on_gpu(zarr_store(tmp_path, data, (1, 512, 512)), chunks="2MiB")
    with shared_gpu_cluster(2) as cluster, Client(cluster) as client:
        np.testing.assert_array_equal(
            mgreduce.sum(volume, 0).compute(scheduler=client), data.sum(0)
        )


def test_quantiles_and_the_command(gpu, tmp_path, monkeypatch):
    path = zarr_store(tmp_path, data := counts())
    monkeypatch.setattr(cpu_decoder, "_read_batch", lambda *_: pytest.fail("the CPU decoded"))
    monkeypatch.setattr("mgreduce._cli.workers.visible_gpus", lambda: ["0"])
    np.testing.assert_array_equal(mgreduce.median(on_gpu(path), 0).compute(), np.median(data, 0))
    assert f"{data.sum()}" in run("reduce", path, "--decode", "gpu", "--stat", "sum").out


@ON_GPU
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", ">f8", "c8", "c16"])
def test_large_chunks_of_each_width(tmp_path, dtype):
    real_nvcomp()
    data = counts((3, 700, 1001), dtype)
    kinds = ["zstd with checksums", "gzip", "blosc lz4", "blosc zlib"]
    for number, keywords in enumerate([*map(STORES.get, kinds), blosc("lz4", 2)]):
        assert_decodes(zarr_store(tmp_path / str(number), data, (2, 700, 1001), **keywords), data)
    how = {"compression": "gzip", "compression_opts": 1, "shuffle": True, "fletcher32": True}
    assert_decodes(hdf5_file(tmp_path, data, (2, 300, 1001), **how), data)
