"""Rolls, differences, gradients and shifts fuse, and give what NumPy and xarray give."""

import re
import tracemalloc
import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from backends import fetch
from expressions import assert_same_bits, awkward
from forms import counting
from numpy.testing import assert_allclose, assert_array_equal
from stencils import Composition, central, enstrophy, laplacian

import mgreduce as mg
from mgreduce._accelerate import persisting
from mgreduce._backends import dispatch, piecewise
from mgreduce._frontends import lazy
from mgreduce._plan.sources import InProcess, Uncomputed, result_in

pytestmark = pytest.mark.usefixtures("one_task_at_a_time")
U, V, W = FLOW = np.random.default_rng(0).integers(-9, 9, (3, 12, 16, 20)).astype("f4")
CHUNKS = (6, 8, 10)


@pytest.fixture(autouse=True)
def _in_pieces_at_any_size(monkeypatch):
    monkeypatch.setattr(piecewise, "LEAST_PIECE_ELEMENTS", 0)


def stage_of(result):
    return result_in(result).stage


def fused(result):
    """The values of a result for which Dask has no step to take."""
    assert all(isinstance(each.source, InProcess) for each in stage_of(result).inputs)
    return fetch(result)


def test_a_periodic_difference_and_the_ends_of_a_gradient(backend):
    a = mg.lazy(backend.put([1, 2, 4, 9]))
    assert fetch(mg.max(abs(np.roll(a, 1) - a))) == 8
    assert fetch(mg.sum(np.gradient(mg.lazy(backend.put([1.0, 4, 9, 16])), axis=0))) == 20


@pytest.mark.parametrize("seed", range(150))
def test_compositions_on_lazy_arrays(seed, monkeypatch):
    drawn = Composition(seed, for_dask=False)
    monkeypatch.setattr(lazy, "_stepwise", lambda _: pytest.fail("a step wasn't fused"))
    if seed % 5 == 0:
        monkeypatch.setattr(piecewise, "LEAST_PIECE_ELEMENTS", 1 << 30)  # so that views are copied
        assert_same_bits(mg.distribute(drawn.lazy()).compute(), drawn.value)
    assert_same_bits(mg.max(drawn.lazy(), ()), drawn.value)
    assert mg.argmin(drawn.lazy()) == drawn.value.argmin()


@pytest.mark.parametrize("seed", range(60))
def test_compositions_on_dask_arrays(seed):
    drawn = Composition(seed, for_dask=True)
    x, right = drawn(map(da.from_array, drawn.sources, drawn.chunks)), drawn.value
    assert_same_bits(fused(mg.max(x, ())), right)
    assert_array_equal(fused(mg.argmax(x, -1)), right.argmax(-1))
    assert_allclose(fetch(mg.median(x, 0)), np.median(right, 0), rtol=1e-6)
    made = [each.map_blocks(np.copy) for each in map(da.from_array, drawn.sources, drawn.chunks)]
    assert_same_bits(mg.compute(mg.min(drawn(made), 0))[0], right.min(0))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_compositions_on_a_gpu(seed):
    import cupy

    drawn = Composition(seed, for_dask=False)
    assert_same_bits(fetch(mg.max(drawn.lazy(cupy.asarray), ())), drawn.value)


STENCILS = {
    "roll": lambda a: np.roll(a, (1, -3), (0, 2)) * a,
    "gradient": lambda a: np.gradient(a, 0.5, axis=1),
    "laplacian": laplacian,
}


@pytest.mark.parametrize("name", ["roll", "gradient"])
def test_kernels_take_all_the_pieces(kernels, name):
    build = STENCILS[name]
    x = build(chunked := kernels.chunked(U, CHUNKS))
    if kernels.name == "emulated":  # whose chunks can't be told from the gradient's NumPy meta
        x = da.Array(x.dask, x.name, x.chunks, meta=chunked)
    assert_array_equal(fused(mg.sum(x, 2)), build(U).sum(2))
    assert_array_equal(fetch(mg.sum(build(mg.lazy(kernels.put(U))), 2)), build(U).sum(2))


def test_a_lazy_stencil_is_one_launch(emulated, launches):
    found = mg.sum(STENCILS["roll"](mg.lazy(emulated.put(U))), 2)
    assert_array_equal(fetch(found), STENCILS["roll"](U).sum(2))
    assert len(launches) == 1


def test_padding_with_a_number_on_the_gpu_fuses(kernels):
    """Dask's `pad` of CuPy chunks fills with such a number, and xarray's `shift` pads."""
    u = kernels.chunked(U, -1)
    filling = da.broadcast_to(kernels.put(U.dtype.type(3)), (2, *U.shape[1:]))
    found = mg.sum(da.concatenate([filling, u[:-2]]) * u, 0)
    assert "Not fused" not in str(mg.explain(found))
    padded = np.pad(U[:-2], ((2, 0), (0, 0), (0, 0)), constant_values=3)
    assert_array_equal(fetch(found), (padded * U).sum(0))


def test_a_repeat_plans_no_launch_and_reads_the_new_arrays(kernels, monkeypatch):
    def slope(a, b, spacing):
        return np.gradient(a, spacing, axis=1) * np.roll(b, 1, 0)

    def check(a, b, spacing=0.5):
        found = mg.sum(slope(mg.lazy(a), mg.lazy(b), spacing), 2)
        assert_array_equal(fetch(found), slope(fetch(a), fetch(b), spacing).sum(2))

    u, v, w = map(kernels.put, FLOW)
    check(u, v)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "prepare", lambda *_: pytest.fail("it was planned again"))
        check(u, v), check(w, v), check(v, u)
    check(u, v, 4), check(u, u), check(v, v)
    watched = weakref.ref(u)
    del u
    assert watched() is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["i1", "u8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_of_awkward_values(dtype, order):
    a = awkward(dtype, (9, 40), np.random.default_rng(1))
    spacings = [
        3,
        -0.1,
        np.float32(0.1),
        np.arange(9) ** 2,
        np.array([0, 1, 1, *range(4, 10)], "u1"),
    ]
    for spacing in spacings:
        slope = np.gradient(mg.lazy(a), spacing, axis=0, edge_order=order)
        right = np.gradient(a, spacing, axis=0, edge_order=order)
        assert slope.dtype == right.dtype
        if dtype != "c8":
            assert_same_bits(mg.max(slope, ()), right)
        else:
            usual = abs(right) < 1e30
            assert_allclose(mg.max(slope.imag, ())[usual], right.imag[usual], rtol=1e-5, atol=1e-4)


def test_a_gap_spreads_as_in_dask_where_only_some_chunks_are_evenly_spaced():
    a = np.array([1, np.nan, 4, 8, 2, 5, 3, np.nan, 9])
    x = da.gradient(da.from_array(a, 3), np.array([0, 1, 2, 3, 5, 6, 8, 11, 12]), axis=0)
    assert_same_bits(fused(mg.max(x, ())), x.compute())


@pytest.mark.skipif(np.longdouble().itemsize == 8, reason="a long double is a float64 here")
@pytest.mark.parametrize("spacing", [np.longdouble(0.1), np.arange(12, dtype="g") ** 2])
def test_no_kernel_takes_a_spacing_of_long_doubles(spacing):
    x = da.gradient(da.from_array(U, CHUNKS), spacing, axis=0)
    assert_same_bits(mg.max(x, ()).compute(), np.gradient(U, spacing, axis=0))
    with pytest.raises(TypeError, match="gradient with a spacing of float"):
        np.gradient(mg.lazy(U), spacing, axis=0)


def test_gradients_along_all_axes_and_differences_with_ends():
    a = mg.lazy(U)
    for found, right in zip(np.gradient(a, 2, 3, 4), np.gradient(U, 2, 3, 4), strict=True):
        assert_same_bits(mg.max(found, ()), right)
    for build in (
        lambda a: np.diff(a, axis=1, append=a[:, :1]),
        lambda a: np.diff(a, 2, 0, prepend=V[:1]),
        lambda a: np.diff(a, 0),
    ):
        assert_same_bits(mg.max(build(a), ()), build(U))
        assert_same_bits(fused(mg.max(build(da.from_array(U, CHUNKS)), ())), build(U))
    assert mg.sum(np.diff(a > 0, prepend=V > 0)) == np.diff(U > 0, prepend=V > 0).sum()
    assert mg.sum(np.diff(a, append=da.from_array(V))).compute() == np.diff(U, append=V).sum()
    assert mg.sum(np.diff(a, 25), 2).tolist() == np.zeros((12, 16)).tolist()
    assert mg.sum(np.roll(a[:0], 1, 0)) == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda a: np.roll(a, 1, 3),
        lambda a: np.roll(a, [[1]], 0),
        lambda a: np.roll(a, (1, 2), (0, 1, 2)),
        lambda a: np.diff(a, -1),
        lambda a: np.diff(a, axis=3),
        lambda a: np.diff(a[0, 0, 0, ...]),
        lambda a: np.diff(a, axis=0, append=V[:1, :5]),
        lambda a: np.diff(a, axis=0, prepend=V[0]),
        lambda a: np.gradient(a, axis=(0, 0)),
        lambda a: np.gradient(a, 1, 2),
        lambda a: np.gradient(a, np.arange(5), axis=0),
        lambda a: np.gradient(a, np.ones((12, 2)), axis=0),
        lambda a: np.gradient(a, edge_order=3),
        lambda a: np.gradient(a[:1]),
        lambda a: np.gradient(a > 0),
    ],
)
def test_errors_are_numpys(build):
    with pytest.raises((TypeError, ValueError)) as right:
        build(U)
    with pytest.raises(right.type, match=re.escape(str(right.value))):
        build(mg.lazy(U))


def test_constants_joined_to_an_array():
    x = da.from_array(U, CHUNKS)
    walled = da.concatenate([da.zeros_like(x[:2]), x, 3 * da.ones_like(x[:1])])
    right = np.concatenate([0 * V[:2], U, 3 + 0 * V[:1]])
    assert_array_equal(fused(mg.sum(da.diff(walled, axis=0), 1)), np.diff(right, axis=0).sum(1))
    assert mg.sum(da.roll(da.ones(9, chunks=4), 2) + da.gradient(da.ones(9), axis=0)).compute() == 9


def test_a_roll_of_the_flattened_array_is_refused():
    with pytest.raises(TypeError, match="roll without an axis"):
        np.roll(mg.lazy(U), 1)
    assert mg.argmax(np.roll(mg.lazy(np.arange(5)[None]), 2)) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda a: a.shift(x=2) - a,
        lambda a: a.astype("i2").shift(y=-9, z=1),
        lambda a: a.shift(x=-11, fill_value=3) + a.shift(z=7, fill_value=-1),
        lambda a: a.roll(y=-3, z=25) * a,
        lambda a: a.diff("z", 2),
        lambda a: a.differentiate("x") + a.differentiate("z", edge_order=2),
        lambda a: a.pad(x=2, y=(0, 3), mode="wrap"),
    ],
)
def test_what_xarray_builds_fuses(build):
    xr = pytest.importorskip("xarray")
    coordinates = {"x": np.arange(12) / 4, "z": np.arange(20.0) ** 2}
    x, right = (
        build(xr.DataArray(data, coordinates, ("x", "y", "z"))).data
        for data in (da.from_array(U, CHUNKS), U)
    )
    assert_same_bits(fused(mg.max(x, ())), right)


def _with_slices(u, v, w):
    def difference(a, axis):
        ahead, behind = ([slice(1, -1)] * 3 for _ in range(2))
        ahead[axis], behind[axis] = slice(2, None), slice(-2)
        return a[tuple(ahead)] - a[tuple(behind)]

    pairs = ((w, 1), (v, 2)), ((u, 2), (w, 0)), ((v, 0), (u, 1))
    return sum((difference(*one) - difference(*other)) ** 2 for one, other in pairs)


@pytest.mark.parametrize("build", [enstrophy, _with_slices])
def test_enstrophy_fuses_and_compiles(compiled, build):
    right = build(*FLOW).sum()
    assert mg.sum(build(*map(mg.lazy, FLOW))) == right
    result = mg.sum(build(*(da.from_array(each, CHUNKS) for each in FLOW)))
    assert fused(result) == right
    assert stage_of(result).whole.numblocks == (2, 2, 2)


def test_a_stencil_of_an_expression_fuses_and_a_repeated_one_does_not_multiply_the_work():
    x = da.from_array(U, (6, -1, -1))
    assert fused(mg.max(laplacian(x * 2))) == laplacian(U * 2).max()

    def smoothed(a):
        for _ in range(30):
            a = np.gradient(a, axis=0) + a / 2
        return a

    line = U.ravel()[:40]
    for a in mg.lazy(line), da.from_array(line, -1).persist():
        assert mg.explain(smoothed(a)).count(" float32") < 60  # its sources
        assert_same_bits(fetch(mg.max(smoothed(a), ())), smoothed(line))


def test_many_shifts_on_several_axes_do_not_shatter_the_chunks():
    def spread(a, rechunked):
        def rolled(a, places):
            for axis in range(3):
                a = rechunked(np.roll(a, places, axis))
            return a

        return sum(rolled(a, places) for places in range(1, 6))

    result = mg.sum(spread(da.from_array(U, CHUNKS), lambda a: a.rechunk(CHUNKS)), 0)
    assert stage_of(result).parted.npartitions == 8
    assert_array_equal(result.compute(), spread(U, lambda a: a).sum(0))


def test_gradients_on_many_axes_do_not_shatter_the_chunks():
    a = U.reshape(6, 4, 4, 4, 10)
    result = mg.sum(sum(slope**2 for slope in da.gradient(da.from_array(a, (3, -1, -1, -1, -1)))))
    assert stage_of(result).parted.npartitions == 2
    assert result.compute() == sum(slope**2 for slope in np.gradient(a)).sum()


@pytest.mark.parametrize("name", STENCILS)
@pytest.mark.parametrize("wrap", [mg.lazy, lambda a: da.from_array(a, CHUNKS)])
def test_every_kind_of_statistic(name, wrap):
    x, right = STENCILS[name](wrap(U)), STENCILS[name](U)
    assert fetch(mg.argmax(x)) == right.argmax()
    assert_allclose(fetch(mg.var(x, (0, 2))), right.astype("f8").var((0, 2)), rtol=1e-6)
    assert_allclose(fetch(mg.quantile(x, 0.3, 1)), np.quantile(right, 0.3, 1), atol=1e-4)
    assert_array_equal(fetch(mg.sum(x, 0, where=V > 0)), right.sum(0, where=V > 0))
    assert_array_equal(fetch(mg.histogram(x, 7)[0]), np.histogram(right, 7)[0])
    assert_array_equal(fetch(mg.cumsum(x, 1)), right.cumsum(1))
    months, cells = np.arange(12) // 5, (V > 0) + (W > 0) * 2
    found = fetch(mg.stats_by(x, months, "max", axis=0)["max"])
    assert_array_equal(found, [right[months == month].max(0) for month in range(3)])
    found = fetch(mg.stats_by(x, cells, "sum", size=4)["sum"])
    assert_array_equal(found, np.bincount(cells.ravel(), right.ravel()))


def test_stencils_of_results_and_of_lookups():
    x, months = da.from_array(U, CHUNKS), np.arange(12) % 4
    means = mg.max(x, 0)
    found = mg.compute(
        mg.sum(central(means, 0) * x), da.gradient(means, axis=1), da.roll(means, 3, 1)
    )
    right = U.max(0)
    assert found[0] == (central(right, 0) * U).sum()
    assert_array_equal(found[1:], [np.gradient(right, axis=1), np.roll(right, 3, 1)])
    table = mg.stats_by(x, months, "max", axis=0)["max"]
    anomaly = U - np.array([U[months == month].max(0) for month in range(4)])[months]
    for build in (lambda a: central(a, 0)), (lambda a: np.pad(a, 3, "edge")):
        assert_array_equal(mg.sum(build(x - table[months]), 1).compute(), build(anomaly).sum(1))


@pytest.mark.parametrize("name", STENCILS)
def test_each_chunk_is_made_or_read_once(name, tmp_path, bytes_read):
    build, (x, calls) = STENCILS[name], counting(U, CHUNKS)
    result = mg.sum(build(x), 0)
    made = {a.array.name for a in stage_of(result).inputs if isinstance(a.source, Uncomputed)}
    assert made == {x.name}
    np.save(tmp_path / "u.npy", U)
    from_file = mg.sum(build(mg.open_volume(tmp_path / "u.npy", chunks=CHUNKS)), 0)
    for compute in mg.compute, dask.compute:
        calls.clear(), bytes_read.clear()
        assert_array_equal(compute(result, from_file), [build(U).sum(0)] * 2)
        assert (len(calls), sum(bytes_read)) == (x.npartitions, U.nbytes)


def test_a_roll_alone_and_a_few_of_its_elements(tmp_path, bytes_read):
    np.save(tmp_path / "u.npy", U)
    x = mg.open_volume(tmp_path / "u.npy", chunks=CHUNKS)
    assert_array_equal(mg.argmax(da.roll(x, 7, 0), 0).compute(), np.roll(U, 7, 0).argmax(0))
    assert sum(bytes_read) == U.nbytes
    x, calls = counting(U, (2, -1, -1))
    assert mg.sum(central(x, 0)[2]).compute() == central(U, 0)[2].sum()
    assert len(calls) == 2


@pytest.mark.parametrize(
    "build",
    [
        lambda a: np.pad(a[:, 3], 1),
        lambda a: np.pad(a[:-1, 3], ((1, 0), (0, 0)), constant_values=7),
        lambda a: np.diff(a[:, 3], axis=0, prepend=0),
        lambda a: np.roll(a[:, 3], 6, 0),
        lambda a: np.gradient(a[:, 3], axis=0),
    ],
)
@pytest.mark.parametrize("is_opened_by_dask", [False, True])
def test_a_stencil_of_a_small_slice_reads_only_that(build, is_opened_by_dask, tmp_path, bytes_read):
    class Store:
        shape, dtype, ndim = U.shape, U.dtype, U.ndim

        def __getitem__(self, index):
            bytes_read.append(U[index].nbytes)
            return U[index]

    np.save(tmp_path / "u.npy", U)
    if is_opened_by_dask:
        x = da.from_array(Store(), (6, -1, -1), name=False, meta=U)
    else:
        x = mg.open_volume(tmp_path / "u.npy", chunks=(6, -1, -1))
    assert_array_equal(mg.sum(build(x), 1).compute(), build(U).sum(1))
    assert 0 < sum(bytes_read) <= U[:, 3].nbytes


def test_a_lazy_stencil_makes_no_temporary(one_thread):
    def peak(length):
        a = mg.lazy(np.ones(length, "f4"))
        tracemalloc.start()
        try:
            assert mg.sum(np.gradient(np.roll(a, 5)) + np.diff(a, prepend=np.float32(0))) == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1 << 21)  # makes this thread's working arrays
    assert peak(1 << 23) < peak(1 << 21) + (1 << 20)


@pytest.mark.parametrize("name", STENCILS)
def test_accelerate_takes_stencils_over(name, monkeypatch):
    monkeypatch.setattr(persisting, "_LEAST_FUSED_BYTES", 0)
    x, right = STENCILS[name](da.from_array(U, CHUNKS)) + 1, STENCILS[name](U) + 1
    with mg.accelerate() as report:
        assert_array_equal((x**2).sum(1).compute(), (right**2).sum(1))
        assert_same_bits(x.compute(), right)
        kept = x.persist()
    assert not report.left
    assert kept.chunks == x.chunks
    assert_same_bits(kept.compute(), right)
    assert_same_bits(kept.blocks[1, 1, 1].compute(), x.blocks[1, 1, 1].compute())


def test_dissipation_runs_no_step_of_dasks():
    u, keys = da.from_array(U, CHUNKS), Counter()
    note = dask.callbacks.Callback(pretask=lambda key, *_: keys.update([dask.utils.key_split(key)]))
    with mg.accelerate() as report, note:
        found = sum((da.diff(u, axis=axis) ** 2).mean() for axis in range(3)).compute()
    assert found == pytest.approx(sum((np.diff(U, axis=axis) ** 2).mean() for axis in range(3)))
    assert not report.left
    assert keys
    assert not any(re.search("getitem|sub|pow|rechunk", key) for key in keys)


def test_chunks_that_are_not_as_declared_are_treated_as_dask_would(monkeypatch):
    monkeypatch.setattr(persisting, "_LEAST_FUSED_BYTES", 0)
    x = da.from_array(U / 3, CHUNKS)
    x = da.Array(x.dask, x.name, x.chunks, dtype="f8")
    y = da.roll(x, 1, 0).rechunk(CHUNKS) * 3 + x
    assert_same_bits(mg.max(y, ()).compute().astype("f4"), np.roll(U / 3, 1, 0) * 3 + U / 3)
    with mg.accelerate():
        kept = y.persist()
    assert_array_equal(kept.compute(), y.compute())
    masked = da.from_array(U, CHUNKS).map_blocks(np.ma.masked_less, 0, meta=U)
    with pytest.raises(TypeError, match="masked array"):
        mg.sum(da.pad(masked, 1)).compute()


def _gradient_kernel(x):
    return x * 2


@pytest.mark.parametrize(
    "build",
    [
        lambda a: a.map_overlap(_gradient_kernel, depth={0: 1}, boundary="none"),
        lambda a: a.map_overlap(np.gradient, depth=0, boundary="none", axis=0, dtype=a.dtype),
        lambda a: da.concatenate([a, a + 1], 1),
        lambda a: da.roll(a, 1, 0).rechunk(-1),
    ],
)
def test_look_alikes_are_left_to_dask(build):
    x = build(da.from_array(U, (3, 8, 10)))
    result = mg.sum(x, 1)
    assert [each.array.name for each in stage_of(result).inputs] == [x.name]
    assert_array_equal(result.compute(), x.compute().sum(1))
