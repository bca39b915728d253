"""`Running`: its values, its devices and executors, its failures, and its files."""

import copy
import gc
import json
import pickle
import weakref
import zipfile
from pathlib import Path

import dask.array as da
import emulation
import numpy as np
import pytest
import scipy.stats
from backends import Backend
from clusters import connected, directly, lazy, persisted
from numpy.testing import assert_allclose, assert_array_equal
from references import assert_statistics

import mgreduce as mg
from mgreduce import Running
from mgreduce._api.table import STATISTICS
from mgreduce._backends import cpu, moving
from mgreduce._backends.cuda import compile as compiler

f4 = np.float32
FRAMES = np.random.default_rng(0).integers(1, 9, (7, 5, 6)).astype(f4)
NAMES = ["mean", "var", "argmax"]
ORACLES = {
    "rms": lambda a, axis: np.sqrt(np.mean(abs(a) ** 2, axis)),
    "skew": scipy.stats.skew,
    "kurtosis": scipy.stats.kurtosis,
    "count": lambda a, axis: np.sum(a == a, axis),
}


def expected(name, whole, axis=0):
    """NumPy's or SciPy's value in float64. A `nan` form must be given no NaN."""
    name = name.removeprefix("nan")
    wide = whole.astype(np.result_type(whole, "f8"))
    if name.startswith("arg") and isinstance(axis, tuple):
        wide = np.moveaxis(wide, axis, range(len(axis)))
        wide, axis = wide.reshape(-1, *wide.shape[len(axis) :]), 0
    return (ORACLES.get(name) or getattr(np, name))(wide, axis)


def check(running, whole, axis=0):
    for name, value in mg.to_host(running.result()).items():
        right = expected(name, whole, axis)
        assert value.shape == right.shape
        assert_allclose(value, right, rtol=2e-7, atol=1e-12, err_msg=name)


def fed(running, arrays, **keywords):
    for array in arrays:
        assert running.update(array, **keywords) is running
    return running


def test_frames_as_they_arrive():
    found = Running(["var"]).update(f4([1e6, 0])).update(f4([1e6 + 2, 0])).result()["var"]
    assert (found.tolist(), found.dtype) == ([1, 0], f4)


def test_two_streams_merge():
    first = Running(["argmax"], axis=0).update(np.array([1, 5]))
    second = Running(["argmax"], axis=0).update(np.array([9, 9]))
    assert first.merge(second) is first
    assert (first.result(), second.result()) == ({"argmax": 2}, {"argmax": 0})
    assert first.update(np.array([3, 10])).result() == {"argmax": 5}


@pytest.mark.parametrize("dtype", ["f4", ">f8"])
def test_every_statistic_of_stacked_frames(dtype):
    frames = FRAMES.astype(dtype)
    running = fed(Running(STATISTICS), frames)
    assert_statistics(running.result(), frames, 0)
    found, whole = running.result(), mg.stats(frames, STATISTICS, 0)
    assert [(n, v.dtype) for n, v in found.items()] == [(n, v.dtype) for n, v in whole.items()]


@pytest.mark.parametrize(
    ("axis", "axes"), [(0, (0,)), (-1, (2,)), ((2, 1), (1, 2)), (None, (0, 1, 2))]
)
@pytest.mark.parametrize("kind", ["numpy", "dask", "expression", "rolled", "merged"])
def test_arrays_are_joined_along_the_lowest_reduced_axis(axis, axes, kind, one_task_at_a_time):
    running = Running([*NAMES, "nanargmin"], axis)
    for part in np.split(FRAMES, [1, 1, 4], axes[0]):  # one of them is empty
        if kind == "merged":
            running.merge(Running([*NAMES, "nanargmin"], axis).update(part))
        elif kind == "rolled":
            running.update(np.roll(mg.lazy(np.roll(part, 1, 1)), -1, 1))
        elif kind == "expression":
            running.update(mg.lazy(part / 2) * 2)
        else:
            running.update(da.from_array(part, 3) + 0 if kind == "dask" else part)
    check(running, FRAMES, axes)


def test_a_large_stencil_is_folded_in_pieces():
    parts = np.random.default_rng(0).normal(size=(2, 1 << 15))
    running = fed(Running(NAMES, 0), [np.roll(mg.lazy(part), 5) for part in parts])
    check(running, np.roll(parts, 5, 1).ravel())


def test_numbers_and_lists():
    assert fed(Running(["sum", "argmin"]), [3, 1, 2]).result() == {"sum": 6, "argmin": 1}
    assert fed(Running("mean", None), [[1.0, 2], [6.0]]).result() == {"mean": 3}


def test_many_small_steps_lose_no_digits():
    running = fed(Running(["sum", "var"]), f4([2**24] + [1] * 8))
    assert running.result()["sum"] == 2**24 + 8
    assert fed(Running("var"), 1e9 + np.array([0, 1.0] * 50)).result() == {"var": 0.25}


def test_the_keywords_of_stats():
    running = Running(["std", "sum"], 0, ddof=1, dtype="f8", keepdims=True, min_count=8)
    found = fed(running, np.split(FRAMES, [3])).result()
    assert_allclose(
        found["std"], FRAMES.std(0, "f8", ddof=1, keepdims=True), rtol=1e-14, strict=True
    )
    assert np.isnan(found["sum"]).all()
    assert_array_equal(running.update(FRAMES[:1]).result()["sum"][0], FRAMES.sum(0) + FRAMES[0])


def test_only_some_updates_have_a_where():
    chosen = np.ones(FRAMES.shape, bool)
    chosen[1::2] = FRAMES[1::2] < 6
    running = Running(["mean", "count", "nanargmax"], reproducible=True)
    for frame, flags in zip(FRAMES, chosen, strict=True):
        running.update(frame, where=flags.all() or flags)
    found = running.result()
    assert_allclose(found["mean"], FRAMES.mean(0, where=chosen), rtol=2e-7)
    assert_array_equal(found["count"], chosen.sum(0))
    assert_array_equal(found["nanargmax"], np.where(chosen, FRAMES, 0).argmax(0))


def test_time_steps_as_weights():
    steps, running = [1, 0.5, 2, 0, 0.25, 3, 1.5], Running(["mean", "var"])
    for frame, step in zip(FRAMES, steps, strict=True):
        running.update(frame, weights=step)
    mean = np.average(FRAMES, 0, steps)
    assert_allclose(running.result()["mean"], mean, rtol=1e-14)
    assert_allclose(running.result()["var"], np.average((FRAMES - mean) ** 2, 0, steps), rtol=1e-14)
    batches = Running("mean", 0).update(FRAMES[:3], weights=steps[:3])
    assert_allclose(batches.update(FRAMES[3:], weights=steps[3:]).result()["mean"], mean)


def test_masked_arrays(one_task_at_a_time):
    first = np.ma.masked_array([1.0, 5, 7], [False, True, True])
    running = Running(["max", "sum"]).update(first)
    running.update(np.array([2.0, 3, 4]), where=np.ma.masked_array([True] * 3, [0, 0, 1]))
    found = running.update(da.from_array(first, 2, asarray=False)).result()
    assert (found["max"].tolist(), found["sum"].tolist()) == ([2, 3, None], [4, 3, None])


def test_trouble_with_the_values_is_reported_by_result():
    running = Running(["nanmean", "var"], ddof=1).update(np.array([1, np.nan]))
    with pytest.warns(RuntimeWarning) as caught:
        running.result()
    assert [str(each.message)[:12] for each in caught] == ["Mean of empt", "Degrees of f"]
    with pytest.raises(ValueError, match="zero-size array"):
        Running("max", None).update(np.ones((3, 0))).result()
    with pytest.raises(ValueError, match="no array yet"):
        Running("sum").result()


def test_reproducible_bits_dont_depend_on_the_updates(one_task_at_a_time):
    rng = np.random.default_rng(0)
    values = rng.normal(size=300) * 10.0 ** rng.integers(-9, 9, 300)
    right = mg.stats(values, ["sum", "mean", "var"], reproducible=True)
    for cuts in [7], [100, 101, 250]:
        *early, last = np.split(rng.permutation(values), cuts)
        running = fed(Running(right, 0, reproducible=True), early)
        assert running.update(da.from_array(last, 16)).result() == right


def test_nothing_is_shared_with_inputs_results_or_other_streams():
    frame = FRAMES[0].copy()
    running, alive = Running(["sum", "max"]).update(frame), weakref.ref(frame)
    others = Running(["sum", "max"]).merge(running), copy.copy(running)
    others += (pickle.loads(pickle.dumps(running)),)
    frame[...] = running.result()["sum"][...] = -1
    del frame
    gc.collect()
    assert alive() is None
    check(running.update(FRAMES[1]).merge(Running(["sum", "max"])), FRAMES[:2])
    for other in others:
        check(other, FRAMES[:1])
    check(running.merge(running), FRAMES[[0, 1, 0, 1]])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((["mean", "median"],), {}, "can't give median"),
        (("nanp95",), {}, "can't give nanp95"),
        (("meen",), {}, "Unknown statistic"),
        (("mean",), {"ddof": 1}, "ddof was given"),
        (("mean",), {"device": "tpu"}, "device must be"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        Running(*arguments, **keywords)


def _broken(chunk):
    raise OSError("the disk is gone")


FAILURES = {
    r"shape \(n, 5, 5\), and the earlier updates have \(n, 5, 6\)": lambda r: r.update(
        FRAMES[..., 1:]
    ),
    r"shape \(n, 6\)": lambda r: r.update(FRAMES[0]),
    "float64 values, and the earlier updates have float32": lambda r: r.update(FRAMES.astype("f8")),
    "<U": lambda r: r.update(FRAMES.astype(str)),
    "masked float32 values": lambda r: r.update(np.ma.masked_less(FRAMES, 3)),
    "every update has weights": lambda r: r.update(FRAMES, weights=2),
    "where has shape": lambda r: r.update(FRAMES, where=np.ones(4, bool)),
    "compute_chunk_sizes": lambda r: r.update(da.from_array(FRAMES)[da.ones(7, dtype=bool)]),
    "the disk is gone": lambda r: r.update(da.from_array(FRAMES).map_blocks(_broken, meta=FRAMES)),
    "Can't merge ddof=1.0 into ddof=0.0": lambda r: r.merge(Running(NAMES, 0, ddof=1)),
    "Can't merge names": lambda r: r.merge(Running("sum", 0)),
    "other Running has shape": lambda r: r.merge(Running(NAMES, 0).update(FRAMES.T)),
    "merge takes a Running": lambda r: r.merge(FRAMES),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_changes_nothing(message, one_task_at_a_time):
    running = Running(NAMES, 0).update(FRAMES[:2])
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        FAILURES[message](running)
    check(running.update(FRAMES[2:]), FRAMES)


def test_a_failed_first_update_fixes_nothing():
    running = Running("skew")
    with pytest.raises(TypeError, match="real numbers"):
        running.update(np.ones(3, complex))
    check(fed(running, FRAMES), FRAMES)


def test_ctrl_c_in_the_middle_of_an_update_changes_nothing(monkeypatch):
    running, merge_into = fed(Running(NAMES), FRAMES), cpu._merge_into

    def interrupted(*arguments):
        merge_into(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(cpu, "_merge_into", interrupted)
    with pytest.raises(KeyboardInterrupt):
        running.update(FRAMES[0])
    check(running, FRAMES)


def test_unknown_chunk_sizes_on_the_joined_axis(one_task_at_a_time):
    values = da.arange(10.0, chunks=3)
    assert fed(Running("mean", 0), [values[values > 6], np.zeros(1)]).result() == {"mean": 6}


def test_on_a_cluster():
    running = Running(NAMES, (0, 2))
    with connected(2):
        running.update(lazy(FRAMES[:3], 2))
        resident = persisted(lazy(FRAMES[3:] / 2, 2))
        with directly():
            running.update(resident * 2)
            stacked = fed(Running(NAMES), [resident, resident * 2])
    check(stacked, np.stack([FRAMES[3:] / 2, FRAMES[3:]]))
    check(running, FRAMES, (0, 2))


def test_with_compiled_kernels(compiled, one_task_at_a_time):
    running = fed(Running(NAMES, 0), np.split(FRAMES[:4], 2))
    check(running.update(da.from_array(FRAMES[4:], (3, 2, 6))), FRAMES)


def test_a_frame_is_one_launch_into_the_same_state(kernels, as_if_large, monkeypatch):
    # Warps overhang the rows and the end, and the later frames are strided and transposed.
    frames = np.random.default_rng(0).normal(1e4, 1, (5, 9, 70)).astype(f4)
    running = Running(NAMES).update(kernels.put(frames[0]))
    later = [*map(kernels.put, frames[1:3]), kernels.put(frames[3, ::-1, ::-1].copy()[::-1, ::-1])]
    state, gpu = running._partial, moving.runtime.current_gpu()
    with monkeypatch.context() as patch:
        for name in "synchronize", "download", "empty", "zeros":
            patch.setattr(gpu, name, None)
        fed(running, later)
    assert running._partial is state
    if kernels.name == "emulated":
        assert ["MergeInPlace" in each.source for each in gpu.launches] == [True] * 4
    running.update(kernels.put(np.asfortranarray(frames[4])))
    assert kernels.holds(running.result()["var"])
    check(running, frames)


def test_batches_with_gaps_in_place(kernels, as_if_large):
    # Each thread has several of these small states, and the last ones overhang.
    batches = np.random.default_rng(0).integers(0, 60000, (2, 3, 1001), np.uint16)
    running = Running("sum", 0)
    for batch in batches:
        running.update(kernels.put(batch), where=kernels.put(batch % 3 > 0))
    right = batches.sum((0, 1), where=batches % 3 > 0)
    assert_array_equal(mg.to_host(running.result())["sum"], right, strict=True)


def test_a_state_passes_between_devices(kernels, tmp_path, one_task_at_a_time):
    parts = np.split(np.random.default_rng(0).normal(size=(14, 5)).astype(f4), 7)
    running = Running(NAMES, 0).update(parts[0]).update(kernels.put(parts[1])).update(parts[2])
    running.update(kernels.chunked(parts[3], (2, 5)))
    assert kernels.holds(running.result()["mean"])
    running.save(tmp_path / "state")
    running = Running.load(tmp_path / "state").update(parts[4])
    assert not kernels.holds(running.result()["mean"])
    later = Running(NAMES, 0, device="gpu").update(parts[5])
    assert kernels.holds(later._partial) and not kernels.holds(later.result()["mean"])
    twin = copy.copy(later)
    check(running.merge(later.update(kernels.put(parts[6]))), np.concatenate(parts))
    check(twin, parts[5])
    on_host = Running(NAMES, 0, device="cpu").update(kernels.put(parts[5])).merge(twin)
    assert not kernels.holds(on_host._partial)
    check(on_host, np.concatenate([parts[5]] * 2))


def test_the_state_follows_the_data_to_another_gpu(emulated):
    running = Running(NAMES, 0).update(emulated.put(FRAMES[:2, 0]))
    running.update(moving.to_gpu(FRAMES[2:, 0], emulation.GPUS[1]))
    assert running.result()["mean"].number == 1
    check(running, FRAMES[:, 0])


def test_the_kernel_for_frames_compiles(dry_gpu):
    pytest.importorskip("cupy")
    Running(["mean", "var"]).update(dry_gpu.empty((1024, 1024), "f4"))
    [launch] = dry_gpu.launches
    assert "MergeInPlace" in launch.source
    assert compiler.compile_kernel(launch.source, 75).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_large_frames_and_batches_on_a_gpu():
    frames = np.random.default_rng(0).normal(1e4, 1, (43, 700, 1001)).astype(f4)
    on_gpu = Backend("gpu").put(frames)
    check(fed(Running(["mean", "var"]), on_gpu[:4]), frames[:4])
    check(fed(Running(["mean", "var"], 0), [on_gpu[:3], on_gpu[3:]]), frames)
    check(fed(Running(["mean", "var"], None), on_gpu[:3]), frames[:3], None)


# These files were written in version 1 of the format, and must never be written again. Between
# them they hold every accumulator. Each has seen the first four of its frames.
STORED = Path(__file__).parent / "running_v1"
STORED_FRAMES = (np.arange(14).reshape(7, 2) * 5 % 11 + 1).astype("f8")
STORED_NAMES = """sum prod mean var std rms skew kurtosis min max argmin argmax average ptp any all
count count_nonzero nansum nanprod nanmean nanvar nanstd nanrms nanskew nankurtosis nanmin nanmax
nanargmin nanargmax""".split()  # noqa: SIM905
STORED_STREAMS = {
    "float32": (STORED_FRAMES.astype(f4), STORED_NAMES, {}),
    "float64": (STORED_FRAMES, STORED_NAMES, {}),
    "int16": (STORED_FRAMES.astype("i2"), STORED_NAMES, {}),
    "complex": (STORED_FRAMES * (1 - 2j), ["sum", "mean", "argmax"], {"reproducible": True}),
    "reproducible": (STORED_FRAMES.astype(f4), ["sum", "mean"], {"reproducible": True}),
    "exact_products": (STORED_FRAMES, ["var", "rms"], {"reproducible": True}),
    "weighted": (np.ma.masked_array(STORED_FRAMES), ["mean", "std", "rms", "skew", "max"], {}),
}


@pytest.mark.parametrize("name", STORED_STREAMS)
def test_files_of_version_1_load_and_go_on(name):
    frames, names, _ = STORED_STREAMS[name]
    running = Running.load(STORED / f"{name}.npz")
    fed(running, frames[4:], weights=2 if name == "weighted" else None)
    assert [*running.result()] == names
    check(running, np.asarray(frames))


def test_a_file_keeps_the_arguments(tmp_path):
    path, keywords = tmp_path / "state.npz", {"ddof": 1, "dtype": "f8", "keepdims": True}
    Running(["var", "argmin"], (2, 0), **keywords).save(path)
    Running.load(path).update(FRAMES[:3]).save(str(path))
    found = Running.load(path).update(FRAMES[3:]).result()
    assert_allclose(found["var"], FRAMES.var((0, 2), **keywords), rtol=1e-14, strict=True)
    assert_array_equal(found["argmin"].ravel(), expected("argmin", FRAMES, (0, 2)))
    assert [*tmp_path.iterdir()] == [path]


def test_a_file_describes_itself(tmp_path):
    fed(Running("nanmean"), FRAMES).save(tmp_path / "state.npz")
    with np.load(tmp_path / "state.npz", allow_pickle=False) as archive:
        described = json.loads(archive["header"].item())["accumulators"]
        totals = {each["accumulator"]: archive[name]["total"] for name, each in described.items()}
    assert_array_equal(totals["WideSum(wide=float64)"], FRAMES.sum(0))
    assert (totals["Count()"] == len(FRAMES)).all()
    assert described["state0"]["only_if"] == ["not_nan(values)", "where"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    running, path = Running(NAMES).update(FRAMES[0]), tmp_path / "state.npz"
    running.save(path)

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        running.update(FRAMES[1]).save(path)
    with pytest.raises(FileExistsError, match="not a regular file"):
        running.save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        running.save(tmp_path / "absent" / "state.npz")
    assert [*tmp_path.iterdir()] == [path]
    check(Running.load(path), FRAMES[:1])


def test_a_truncated_or_damaged_file_never_gives_wrong_values(tmp_path):
    path = tmp_path / "state.npz"
    fed(Running(NAMES), FRAMES).save(path)
    whole = path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"state\.npz is truncated or damaged"):
            Running.load(path)
    at = whole.index(FRAMES.sum(0, "f8").tobytes())
    path.write_bytes(whole[:at] + b"\x01" + whole[at + 1 :])
    with pytest.raises(ValueError, match="damaged"):
        Running.load(path)


def test_foreign_newer_and_changed_files(tmp_path):
    path = tmp_path / "state.npz"
    with np.load(STORED / "float32.npz") as archive:
        members = dict(archive)
    header = members["header"].item()
    for message, changed in {
        "Running.save didn't write": {"header": np.array(b'{"format": "other"}')},
        "Running.save didn't write it": {"header": np.array({}, object)},
        "version 2 of the format": {"header": header.replace(b'"version": 1', b'"version": 2')},
        "-4 can't be a length": {"header": header.replace(b'"length": 4', b'"length": -4')},
        "lacks a state .* Moments": {"header": header.replace(b'"Moments', b'"Cumulants')},
        "lacks a state .* shape": {"state0": members["state0"][:1]},
        "lacks a state .* fields": {"state0": members["state0"].view([("other", "f8")])},
    }.items():
        np.savez(path, **members | changed)
        with pytest.raises(ValueError, match=message):
            Running.load(path)
    np.savez(path, FRAMES)
    np.save(tmp_path / "array.npy", FRAMES)
    for foreign in path, tmp_path / "array.npy":
        with pytest.raises(ValueError, match=r"Running\.save didn't write"):
            Running.load(foreign)


@pytest.mark.parametrize("length", [10**15, 10**30])
def test_an_absurd_shape_is_a_damaged_file_and_no_lack_of_memory(tmp_path, length):
    path = tmp_path / "state.npz"
    Running(NAMES).update(FRAMES[0]).save(path)
    with np.load(path) as archive:
        members = dict(archive)
    header = members["header"].item().replace(b"[5, 6]", b"[5, %d]" % length)
    np.savez(path, **members | {"header": header})
    with pytest.raises(ValueError, match=r"state\.npz lacks a state .* It was changed"):
        Running.load(path)

    del members["state0"]
    np.savez(path, **members)
    with zipfile.ZipFile(path, "a") as archive, archive.open("state0.npy", "w") as file:
        described = {"descr": "<f8", "fortran_order": False, "shape": (length,)}
        np.lib.format.write_array_header_1_0(file, described)
    with pytest.raises(ValueError, match=r"state\.npz is truncated or damaged"):
        Running.load(path)


def test_the_repr_names_the_statistics_and_the_axes():
    assert repr(Running(["mean", "max"], 0)) == "mgreduce.Running(['mean', 'max'], axis=(0,))"


def test_a_transposed_data_array_is_refused():
    frame = pytest.importorskip("xarray").DataArray([[1, 2], [4, 8]], dims=("y", "x"))
    running = mg.Running("sum").update(frame).update(frame.data)
    with pytest.raises(ValueError, match="Transpose"):
        running.update(frame.T)
    with pytest.raises(ValueError, match="Transpose"):
        running.merge(mg.Running("sum").update(frame.T))
    assert running.result()["sum"].tolist() == [[2, 4], [8, 16]]
