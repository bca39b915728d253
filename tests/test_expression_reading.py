"""What is read out of Dask's graphs, what is left to Dask, and what `lazy` refuses."""

import operator
import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from backends import fetch
from dask.blockwise import Blockwise
from forms import counting
from numpy.testing import assert_allclose, assert_array_equal

import mgreduce as mg
from mgreduce._compat.graphs import Chunked
from mgreduce._core.operations import UFUNCS
from mgreduce._frontends.dask import inputs_of
from mgreduce._plan.sources import result_in

HOST = np.random.default_rng(0).integers(1, 99, (4, 6, 8)).astype("f4")
SQUARE = np.arange(16).reshape(4, 4)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def sources(result):
    return {each.array.name for each in result_in(result).stage.inputs}


RECOGNISED = [
    lambda a: (a - 1) ** 2 / -a,
    lambda a: np.exp(np.sin(a)) + np.hypot(a, 2),
    lambda a: np.where((a > 3) & ~np.isnan(a), a, 0),
    lambda a: abs(a - 50).clip(None, 7).astype("i2") % 5,
    lambda a: (a * 1j).conj().imag + a.real,
    lambda a: np.moveaxis(a, 0, -1).swapaxes(0, 1).T,
    lambda a: a[::-1, 2, None, 1:7:2],
    lambda a: a[1:] - a[:-1] * a[0],
    lambda a: np.roll(a, 1, 0),
    lambda a: np.broadcast_to(a[:, :1], (3, 4, 5, 8)),
]


@pytest.mark.parametrize("build", RECOGNISED)
def test_the_installed_dask_is_recognised(build):
    x = da.from_array(HOST, (3, 2, 5))
    result = mg.sum(build(x), 0)
    assert sources(result) == {x.name}
    assert_allclose(result.compute(), build(HOST).sum(0), rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(result)).compute(), build(HOST).sum(0), rtol=1e-5)
    assert_allclose(mg.sum(build(mg.lazy(HOST)), 0), build(HOST).sum(0), rtol=1e-5)


def test_what_xarray_builds_is_recognised():
    xr = pytest.importorskip("xarray")

    def build(data):
        a, level = xr.DataArray(data, dims=["z", "y", "x"]), xr.DataArray(np.arange(4.0), dims="z")
        anomaly = (a - a.isel(z=0)).transpose("x", ...).isel(y=slice(1, 5))
        return np.sqrt((anomaly.where(anomaly > 0).fillna(1) * level).clip(0, 40))

    result = mg.sum(build(da.from_array(HOST, 3)), 1)
    assert all(name.startswith("array") for name in sources(result))
    assert_allclose(result.compute(), build(HOST).sum("z"))


def add(a, b):
    return a - b


def _annotated(a):
    with dask.annotate(retries=1):
        return a + 1


def _reversed_chunks(a):
    graph = {
        ("turned", i, j): (operator.getitem, (a.name, 1 - i, j), ()) for i, j in np.ndindex(2, 2)
    }
    return da.Array({**a.dask, **graph}, "turned", a.chunks, a.dtype)


LOOK_ALIKES = {
    "each chunk transposed": lambda a: a.map_blocks(np.transpose),
    "chunks that don't broadcast": lambda a: da.map_blocks(np.add, a, a[:2, :2], dtype=a.dtype),
    "wraps before it widens": lambda a: da.add((b := (a * 15).astype("u1")), b, dtype="i8"),
    "a function named like a ufunc": lambda a: da.map_blocks(add, a, a.T, name="add"),
    "indices swapped": lambda a: da.blockwise(np.add, "ij", a, "ij", a, "ji", dtype=a.dtype),
    "a wrong dtype declared": lambda a: a.map_blocks(np.negative, dtype="f8"),
    "a ufunc's keyword": lambda a: a.map_blocks(
        lambda c: np.add(c, 9, dtype="i1", casting="unsafe")
    ),
    "annotations": _annotated,
    "masks": lambda a: da.ma.masked_less(a, 3) + 1,
    "a list as the index": lambda a: a[[1, 0, 3, 2]],
    "chunks in another order": lambda a: a.blocks[[1, 0]],
    "chunks out of step": _reversed_chunks,
    "joined chunks": lambda a: a.rechunk(-1),
    "different arrays joined": lambda a: da.concatenate([a[:2], -a[2:]]),
    "integer powers": lambda a: a ** (a % 3),
    "unknown sizes": lambda a: a[a[:, 0] > 3] * 2,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_give_what_dask_gives(name):
    x = LOOK_ALIKES[name](da.from_array(SQUARE, 2))
    for build in (lambda own: own, lambda own: own.T * 2):
        for axis in 0, 1:
            result = mg.sum(build(x), axis)
            assert x.name in sources(result) or name in ("masks", "unknown sizes")
            assert_array_equal(result.compute(), build(x).compute().sum(axis))


@pytest.mark.parametrize("lost", ["indices", "task", "collection_annotations"])
def test_an_unknown_form_of_layer_costs_only_speed(lost, monkeypatch):
    x = (da.from_array(SQUARE, 2) + 1) * 2
    with monkeypatch.context() as patch:
        for layer in x.dask.layers.values():
            if isinstance(layer, Blockwise):
                patch.setattr(layer, lost, None)
        [source], script = inputs_of([Chunked.of(x)], exact_only=False)
    assert script is None
    assert "unknown form" in source.stop


def test_an_array_changed_in_place_is_read_as_it_was_at_the_call():
    x = da.from_array(SQUARE, 2) + 1
    before = mg.sum(x)
    x[0] = 0
    assert mg.compute(before, mg.sum(x)) == (136, 126)


@pytest.mark.parametrize("real", ["f8", "i1", ">i2"])
def test_chunks_of_another_dtype_than_declared_are_evaluated_as_dask_would(real):
    host = (SQUARE * 7.5).astype(real)
    x = da.from_array(host, 2)
    x = da.Array(x.dask, x.name, x.chunks, dtype="i2")
    for own in x, x.map_blocks(np.copy, dtype="i2"):
        expression = (own.T * 2).astype("f8") - own[::-1]
        assert_array_equal(mg.sum(expression, 0).compute(), expression.compute().sum(0))


def test_a_chunk_that_is_a_python_number_stays_weak():
    x = da.from_array(np.float32([0.1, 0.2]), 1)
    threshold = da.from_delayed(dask.delayed(0.1), (), float)
    assert mg.sum(x > threshold).compute() == (x > threshold).compute().sum() == 1


def test_undeclared_masks_and_wrong_shapes_are_refused():
    x = da.from_array(SQUARE, 2)
    with pytest.raises(TypeError, match="masked array"):
        mg.sum(x.map_blocks(np.ma.masked_less, 3, meta=SQUARE) + 1).compute()
    wrong = da.Array(x.dask, x.name, ((1, 3), (2, 2)), x.dtype)
    for expression in wrong + 1, wrong.T, wrong[1:]:
        with pytest.raises(ValueError, match="A chunk has shape"):
            mg.sum(expression).compute()


def test_inexact_functions_are_not_fused_under_reproducible():
    x = da.from_array(HOST, 3)
    inexact = np.log(x + 1)
    result = mg.sum(inexact * 2, reproducible=True)
    assert sources(result) == {inexact.name}
    right = mg.sum(np.log(HOST + 1) * 2, reproducible=True)
    assert result.compute() == right == mg.sum(np.log(mg.lazy(HOST) + 1) * 2, reproducible=True)


def test_a_slice_of_chunks_yet_to_be_computed_is_left_to_dask():
    x, calls = counting(HOST, (1, 6, 8))
    assert mg.sum(x[1] * 2).compute() == HOST[1].sum() * 2
    assert len(calls) == 1


def test_a_source_is_loaded_once_and_a_new_number_compiles_nothing(emulated, launches):
    a, b = emulated.put(HOST), emulated.put(HOST[::-1].copy())
    for threshold in 0.5, 40, -1e9:
        x = mg.lazy(a)
        found = mg.sum((x - b) * a + mg.lazy(a) > threshold, 0)
        assert_array_equal(fetch(found), ((HOST - HOST[::-1]) * HOST + HOST > threshold).sum(0))
    [source] = {each.source for each in launches}
    assert len(launches) == 3
    assert source.count("Operand<") == 2


@pytest.mark.usefixtures("one_thread")
def test_scratch_does_not_grow_with_the_input(monkeypatch):
    monkeypatch.setenv("MGREDUCE_THREADS", "1")  # each thread has its own

    def peak(rows):
        a = np.ones((rows, 2048), "f4")
        tracemalloc.start()
        try:
            for x in mg.lazy(a), da.from_array(a, -1):
                tracemalloc.reset_peak()
                before = tracemalloc.get_traced_memory()[0]
                total = mg.sum(np.where(x > 0, (x - 3) ** 2, x).astype("f8"))
                assert dask.compute(total, scheduler="sync") == (4 * a.size,)
                yield tracemalloc.get_traced_memory()[1] - before
        finally:
            tracemalloc.stop()

    max(peak(2048))  # makes this thread's working arrays
    assert max(peak(8192)) < max(peak(2048)) + 2**20 < 8192 * 2048


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.usefixtures("one_thread")
def test_a_fold_holds_chunks_of_few_sources(in_files, tmp_path):
    def member(number):
        if not in_files:
            return da.ones(2**16).map_blocks(lambda chunk: chunk * number, dtype=float)
        np.save(tmp_path / f"{number}.npy", np.full(2**16, float(number)))
        return mg.open_volume(tmp_path / f"{number}.npy")

    members = list(map(member, range(40)))
    results = mg.max(sum(members)), [mg.max(own - members[1]) for own in members]
    for result, right in zip(results, [780, list(range(-1, 39))], strict=True):
        tracemalloc.start()
        try:
            assert mg.compute(result, scheduler="sync") == (right,)
            assert tracemalloc.get_traced_memory()[1] < 20 * members[0].nbytes
        finally:
            tracemalloc.stop()


def test_a_step_on_a_broadcast_operand_is_taken_once_a_value(monkeypatch):
    def cos(values, out):
        sizes.append(values.size)
        return np.cos(values, out=out)

    sizes, latitude = [], np.linspace(-1, 1, HOST.shape[1])[:, None]
    expression = HOST * np.cos(mg.lazy(latitude))
    monkeypatch.setitem(UFUNCS, "cos", UFUNCS["cos"]._replace(function=cos))
    assert_allclose(mg.sum(expression, 0), (HOST * np.cos(latitude)).sum(0))
    assert sizes == [latitude.size]


@pytest.mark.parametrize("wrap", [mg.lazy, lambda a: da.from_array(a, -1).persist()])
def test_the_work_of_a_repeated_stencil_grows_in_step(wrap):
    def smoothed(u, v, times):
        for _ in range(times):
            u, v = u[2:] + u[:-2] - v[1:-1], v[2:] - v[:-2] + u[1:-1]
        return u

    a, b = np.random.default_rng(0).integers(-9, 9, (2, 300))
    for times in 1, 3, 40:
        expression = smoothed(wrap(a), wrap(b), times)
        assert_array_equal(fetch(mg.max(expression, ())), smoothed(a, b, times))
        assert mg.explain(expression).count(" int64") < 40  # its sources


@pytest.mark.parametrize("chunks", [((0, 2), (0, 2)), ((1, 0, 1), (2, 0))])
def test_empty_chunks_beside_a_view(chunks):
    a = np.arange(4.0).reshape(2, 2)
    x = da.from_array(a, chunks).map_blocks(lambda chunk: chunk)
    assert fetch(mg.sum(x - x[0])) == 4
    assert fetch(mg.sum(x.T * x[:, 0])) == 10


def test_an_axis_of_one_element_with_an_empty_chunk():
    x = da.from_array([5.0], ((0, 1),))
    assert fetch(mg.sum(x, where=np.array([True]))) == 5


def test_an_index_of_no_axes_shares_a_launch():
    x = da.from_array(HOST, 3)[1, 1, 1]
    assert mg.compute(mg.sum(x), mg.argmax(x)) == (HOST[1, 1, 1], 0)


@pytest.mark.parametrize(
    ("build", "share"),
    [
        (lambda a: a * a + a, 1),
        (lambda a: a[1:2].T + 1, 1 / 4),
        (lambda a: a[:, ::-1, 3] * 2, 1 / 8),
        (lambda a: a[1:] - a[:-1], 1),
    ],
)
def test_a_file_is_read_once_and_a_slice_narrows_the_read(tmp_path, bytes_read, build, share):
    np.save(tmp_path / "a.npy", HOST)
    x = mg.open_volume(tmp_path / "a.npy", chunks=(2, 3, 8))
    found = mg.compute(mg.sum(build(x), 0), mg.max(build(x) + 1, 0))
    assert_array_equal(found, (build(HOST).sum(0), build(HOST).max(0) + 1))
    assert sum(bytes_read) == HOST.nbytes * share


@pytest.mark.parametrize("order", "CF")
def test_views_of_a_file_stream_to_the_gpu(kernels, tmp_path, order):
    np.save(tmp_path / "a.npy", HOST.copy(order))
    x = mg.open_volume(tmp_path / "a.npy", chunks=(2, 3, 8))
    for build in (lambda a: a[1:, 2, None, 3:] * 2, lambda a: a[:, ::-2].T * 2):
        assert_array_equal(mg.sum(build(x), 0, device="gpu").compute(), build(HOST).sum(0))


def test_reductions_of_the_same_sources_share_a_launch(emulated, launches):
    host = np.random.default_rng(1).normal(size=(3, 4, 6, 8))
    u, v, w = fields = [emulated.chunked(own, (2, 3, 8)) for own in host]
    pairs = [(i, j) for i in range(3) for j in range(i + 1)]
    means = [mg.mean(own, (0, 2)) for own in fields]
    stresses = [mg.mean(fields[i] * fields[j], (0, 2)) for i, j in pairs]
    found = mg.compute(*mg.to_host([means, stresses, mg.argmax(u + v - w, 1)]))
    assert_allclose(found[0], host.mean((1, 3)))
    assert_allclose(found[1], [(host[i] * host[j]).mean((0, 2)) for i, j in pairs])
    assert_array_equal(found[2], (host[0] + host[1] - host[2]).argmax(1))
    reads = [each.source for each in launches if "Expression<" in each.source]
    assert [source.count("Operand<") for source in reads] == [3, 3]


def test_results_that_share_keep_their_own_form_and_warnings():
    masked = np.ma.masked_less(HOST, 50)
    x, m = da.from_array(HOST, 3), da.from_array(masked, 3)
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        total, mixed, empty, packed, *many = mg.compute(
            mg.sum(x, 0),
            mg.mean(m, 0, weights=x),
            mg.nanmax(x * np.nan, 0),
            mg.sum_packed(x, [1, 0], 0),
            *[mg.var(x + number, 0, ddof=number % 2) for number in range(30)],
        )
    assert_array_equal(total, HOST.sum(0), strict=True)
    right = np.ma.average(masked, 0, HOST)
    assert_allclose(mixed.filled(-1), right.filled(-1), rtol=1e-6)
    assert np.isnan(empty).all()
    assert_array_equal(packed, total[:, [1, 0]])
    assert_allclose(many, [HOST.var(0, ddof=number % 2) for number in range(30)], rtol=1e-5)


def test_explain_prints_the_expression_and_what_stopped_it():
    a = da.from_array(HOST, 2)
    text = mg.explain(abs(a[1:] - 0.5) * a[1:].map_blocks(add, 1) ** 2, where=a[0] > 3)
    assert "Expression:  absolute(a - 0.5) * (b ** 2)\n             c > 3\n" in text
    assert "a: a view of from_array, (4, 6, 8) float32, in this process" in text
    assert "Not fused:   what makes b, since add is not a known elementwise function" in text
    assert "Expression:  -a + 1" in mg.explain(-mg.lazy(HOST) + 1).replace("(-a)", "-a")


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda x: np.cumsum(x), "cumsum"),
        (lambda x: x.reshape(-1), "reshape"),
        (lambda x: x.sum(), "sum"),
        (lambda x: np.nextafter(x, 1), "nextafter"),
        (lambda x: np.add.reduce(x), "add.reduce"),
        (lambda x: np.add(x, 1, out=HOST), "add with out="),
        (lambda x: x @ x, "matmul"),
        (lambda x: x[[0, 1]], "index of type list"),
        (lambda x: x[x > 0], "index of type Expression"),
        (lambda x: np.sin(x * 1j), "sin of complex64"),
        (lambda x: np.where(x), "nonzero"),
        (lambda x: np.asarray(x), "conversion to an array"),
        (lambda x: x > 0 and x < 1, "truth values"),
        (lambda x: x + np.ma.masked_less(HOST, 3), "masked array"),
        (lambda x: x.astype(str), "dtype <U"),
        (mg.to_host, "expression has no values"),
    ],
)
def test_lazy_names_what_it_lacks(use, name):
    with pytest.raises(TypeError, match=name):
        use(mg.lazy(HOST))


def test_lazy_takes_cupys_functions():
    cupy, x = pytest.importorskip("cupy"), mg.lazy(HOST)
    found = cupy.where(x > 9, cupy.maximum(cupy.sqrt(x), 5), cupy.clip(x, 2, 4))
    expected = np.where(HOST > 9, np.maximum(np.sqrt(HOST), 5), HOST.clip(2, 4))
    assert_array_equal(mg.max(found, ()), expected, strict=True)
    with pytest.raises(TypeError, match="sinc"):
        cupy.sinc(x)


def test_lazy_raises_numpys_own_errors():
    x = mg.lazy(HOST)
    with pytest.raises(ValueError, match="broadcast"):
        x + HOST.T
    with pytest.raises(IndexError, match="out of bounds"):
        x[9]
    with pytest.raises(TypeError, match="bitwise_and"):
        x & 1


def test_lazy_goes_wherever_an_array_does():
    x, chunked = mg.lazy(HOST), da.from_array(HOST, 3)
    assert mg.lazy(chunked) is chunked
    assert mg.lazy(x) is x
    for mixed in (x[0] + 1) * chunked, chunked * (x[0] + 1), HOST * (x[0] + 1):
        assert fetch(mg.sum(mixed)) == (HOST * (HOST[0] + 1)).sum()
    assert mg.sum(chunked, where=x[0] > 9).compute() == HOST.sum(where=HOST[0] > 9)
    assert mg.sum(np.ma.masked_less(HOST, 50), where=x < 70) == HOST[abs(HOST - 59.5) < 10].sum()
    assert mg.sum_many([x * 2, HOST, x > 9]) == (HOST.sum() * 2, HOST.sum(), (HOST > 9).sum())
    pair = [own.ravel() for own in np.broadcast_arrays(HOST[:, :1], HOST[0] + 1)]
    assert_allclose(mg.corr(x[:, :1], x[0] + 1), np.corrcoef(*pair)[0, 1], rtol=1e-5)
    assert_allclose(mg.cov(x + 1, -x, 0), -HOST.var(0, ddof=1), rtol=1e-5)
    assert_array_equal(mg.sum(x[:0] + 1, 0), np.zeros((6, 8)))
    assert mg.sum(x[0, 0, 0] + 1) == HOST[0, 0, 0] + 1
    records = np.ones(4, [("a", "i1"), ("b", "f8")])
    assert mg.sum_fields(records, where=mg.lazy(np.arange(4)) > 0) == {"a": 3, "b": 3}


@pytest.mark.usefixtures("one_thread")
def test_the_accessors_weighted_sum_makes_no_temporary(monkeypatch):
    monkeypatch.setenv("MGREDUCE_THREADS", "1")  # each thread has its own scratch
    xr = pytest.importorskip("xarray")
    pytest.importorskip("mgreduce.xarray")
    data = xr.DataArray(np.ones((4096, 2048), "f4"), dims=["y", "x"])
    weights = xr.DataArray(np.full(4096, 2.0), dims="y")
    tracemalloc.start()
    try:
        total = data.mgreduce.sum(weights=weights)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 2 * data.size
    assert peak < data.nbytes / 2
