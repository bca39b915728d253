"""Fusing never changes a value. The oracle is NumPy, a step at a time."""

import operator
from itertools import product

import dask.array as da
import numpy as np
import pytest
from backends import Backend, fetch
from expressions import DTYPES, NUMBERS, Program, assert_same_bits, awkward
from forms import in_memory, lazy
from numpy import float32 as f4
from numpy import nan
from tables import map_of

import mgreduce as mg
from mgreduce._backends import dispatch
from mgreduce._backends.cuda import splitting
from mgreduce._core.operations import UFUNCS
from mgreduce._plan.sources import result_in

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def parts(expression):
    return [expression.real, expression.imag] if expression.dtype.kind == "c" else [expression]


def as_lazy(backend, values, chunks=None):
    return mg.lazy(backend.put(values))


def check_program(backend, form, seed):
    program = Program(seed)
    expression = program(map(form, [backend] * 3, program.sources, program.chunks))
    assert (expression.dtype, expression.shape) == (program.value.dtype, program.value.shape)
    for part, expected in zip(parts(expression), parts(program.value), strict=True):
        if backend.name == "cpu" or seed % 2:
            assert_same_bits(fetch(mg.max(part, ())), expected)
        if backend.name == "cpu" or not seed % 2:
            axis = seed % expected.ndim if expected.ndim and seed % 3 else None
            found = fetch(mg.stats(part, ["min", "max", "argmax"], axis)[name := _pick(seed)])
            np.testing.assert_array_equal(found, getattr(expected, name)(axis), strict=True)


def _pick(seed):
    return ["min", "max", "argmax"][seed // 2 % 3]


@pytest.mark.parametrize("form", [as_lazy, in_memory, lazy])
@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_programs_on_the_cpu(form, first):

    for seed in range(first, first + (100 if form is as_lazy else 40)):
        check_program(Backend("cpu"), form, seed)


@pytest.mark.parametrize("form", [as_lazy, in_memory])
@pytest.mark.parametrize("first", [1000, 2000])
def test_random_programs_in_kernels(kernels, form, first):
    for seed in range(first, first + (20 if kernels.name == "gpu" else 4)):
        check_program(kernels, form, seed + 500 * (form is as_lazy))


def assert_close(found, expected):
    """Within 4 ulp, of the magnitude for a complex number."""
    finite = np.isfinite(expected)
    if expected.dtype.kind == "f":
        assert_same_bits(found[~finite], expected[~finite])
    room = 4 * np.spacing(np.minimum(abs(expected[finite]), np.finfo(expected.dtype).max / 2))
    assert (abs(found[finite] - expected[finite]) <= room).all()


def elementwise(expressions):
    """Their values. Those of one size share a launch."""
    results = [[mg.to_host(mg.max(part, ())) for part in parts(own)] for own in expressions]
    assert all(result_in(each).stage.called.script for own in results for each in own)
    for expression, own in zip(expressions, *mg.compute(results, scheduler="sync"), strict=True):
        yield np.stack(own, -1).view(expression.dtype)[..., 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation(backend, dtype):
    if backend.name == "emulated" and dtype not in ("i1", "u8", "f4", "c16"):
        pytest.skip("a few dtypes are enough to compile here")
    rng = np.random.default_rng(0)
    host = [awkward(dtype, 2000, rng) for _ in range(2)]
    if np.dtype(dtype).kind == "c":  # NumPy's own products are inexact where they overflow
        host = [np.where(abs(own) < 1e6, own, 3 - 4j).astype(dtype) for own in host]
    a, b = (backend.chunked(own, -1) for own in host)
    cases = []
    for name, (function, *_) in UFUNCS.items():
        try:
            function(*[mg.lazy(own) for own in host[: function.nin]])
        except TypeError:
            continue
        # dask.array lacks some, and names others differently.
        expected = function(*host[: function.nin])
        own = da.map_blocks(function, *(a, b)[: function.nin], meta=backend.put(expected[:0]))
        cases.append((name, own, expected))
    assert len(cases) >= 18
    values = elementwise([own for _, own, _ in cases])
    for (name, _, expected), found in zip(cases, values, strict=True):
        print(name)
        if expected.dtype.kind in UFUNCS[name].inexact or (name, dtype[0]) == ("absolute", "c"):
            assert_close(found, expected)
        elif name in ("fmin", "fmax"):  # of two zeros, NumPy's pick depends on the array's length
            np.testing.assert_array_equal(found, expected, strict=True)
        else:
            for own, right in zip(parts(found), parts(expected), strict=True):
                assert_same_bits(own, right)


@pytest.mark.parametrize("function", [operator.add, operator.lt, operator.eq, operator.floordiv])
def test_every_pair_of_dtypes_and_every_number(function):
    rng = np.random.default_rng(1)
    arrays = [awkward(dtype, 60, rng) for dtype in DTYPES[:-2]]
    for a, b in product(arrays, [*(own[::-1] for own in arrays), *NUMBERS, 2**64, -(2**70)]):
        try:
            expected = function(a, b)
        except OverflowError:
            with pytest.raises(OverflowError):
                function(mg.lazy(a), b)
        else:
            assert_same_bits(mg.max(function(mg.lazy(a), b), ()), expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_powers_keep_numpys_short_cuts(dtype):
    a = awkward(dtype, 200, np.random.default_rng(2))
    for function, exponent in product([operator.pow, np.power], [2, 2.0, -1, 0.5, 0, 1]):
        assert_same_bits(mg.max(function(mg.lazy(a), exponent), ()), function(a, exponent))


def _bases(dtype, exponent):
    """Any floats, and the neighbours of those whose power is at an end of the dtype's range."""
    info, rng = np.finfo(dtype), np.random.default_rng(7)
    ends = np.array([info.max, info.smallest_normal, info.smallest_subnormal], np.longdouble)
    bits = (ends ** (np.longdouble(1) / exponent)).astype(dtype).view(f"i{info.bits // 8}")
    near = (bits[:, None] + np.arange(-40, 40)).astype(bits.dtype).view(dtype).ravel()
    scattered = np.exp2(rng.uniform(-1.1, 1.1, 20_000) * info.maxexp / exponent).astype(dtype)
    bases = np.concatenate([near, scattered, awkward(dtype, 200, rng)])
    return np.concatenate([bases, -bases])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_small_whole_powers_are_products(backend, dtype):
    for exponent in 3, 4.0, -2, -3:
        bases = _bases(dtype, exponent)
        request, arrays = map_of(as_lazy(backend, bases) ** exponent)
        assert "power" not in {node.operation for node in request.nodes}
        found, expected = fetch(*dispatch.reduce_whole(request, arrays, "auto")), bases**exponent
        assert_close(found, expected)
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8"])
def test_whole_powers_of_integers_wrap(dtype):
    a = awkward(dtype, 200, np.random.default_rng(8))
    for exponent in range(10):
        assert_same_bits(mg.max(mg.lazy(a) ** exponent, ()), a**exponent)


def test_clip_with_any_bounds():
    rng = np.random.default_rng(3)
    for dtype in "u1", "i4", "f2", "f4":
        a, other = awkward(dtype, 90, rng), awkward(dtype, 90, rng)
        for low, high in product([None, -300, 2, nan, other], [None, 300, 1.5, other[::-1]]):
            found = mg.max(np.clip(mg.lazy(a), low, high), ())
            np.testing.assert_array_equal(found, np.clip(a, low, high), strict=True)


def _where_picks(a):
    return mg.sum(np.where(a > 0, 1 / a, 0))


CASES = {
    "wrap-around": (lambda A: mg.sum(A(np.full(4, 200, "u1"), 2) + np.uint8(100)), 176),
    "each step rounds": (lambda A: mg.sum((A(f4([2**24] * 3), 2) + 1) - 2**24), 0),
    "no fused multiply-add": (
        lambda A: mg.max(A(f4([1 + 2**-12] * 2), 1) * f4(1 + 2**-12) - f4(1 + 2**-11)),
        0,
    ),
    "Python numbers are weak": (lambda A: mg.sum(A(f4([0.1, 0.2]), 1) > 0.1), 1),
    "floor division": (lambda A: mg.sum(A(np.array([-7, 7]), 1) // 2), -1),
    "remainder": (lambda A: mg.sum(A(np.array([-7, 7]), 1) % 3), 3),
    "NaN in maximum": (lambda A: mg.count(np.maximum(A(np.array([nan, 1.0]), 1), 0)), 1),
    "where picks": (lambda A: _where_picks(A(np.array([0, 2.0, 4]), 2)), 0.75),
    "views": (lambda A: mg.argmax(A(np.array([[1, 9, 2], [8, 3, 4]]), 2).T[::-1]), 2),
    "two views": (lambda A: mg.max((a := A(np.array([1, 2, 7, 8, 20]), 2))[1:] - a[:-1]), 12),
    "an outer product": (lambda A: mg.sum((a := A(np.arange(5), 2))[:, None] * a), 100),
    "subnormals": (lambda A: mg.max(A(f4([2**-100] * 2), 1) * 2**-45), 2.0**-145),
}


@pytest.mark.parametrize("form", [as_lazy, in_memory])
@pytest.mark.parametrize("name", CASES)
def test_small_cases(backend, form, name):
    build, right = CASES[name]
    assert fetch(build(lambda values, chunks: form(backend, values, chunks))) == right


@pytest.mark.parametrize("form", [as_lazy, in_memory])
def test_where_weights_and_mean_are_expressions_too(backend, form):
    a, b = np.random.default_rng(4).integers(1, 9, (2, 6, 10)).astype("f8")
    x, y = form(backend, a, (4, 3)), form(backend, b, (4, 3))
    found = mg.mean(x * y, 1, where=x + y > 5, weights=y[0] + 1)
    np.testing.assert_allclose(fetch(found), np.average(a * b, 1, (b[0] + 1) * (a + b > 5)))
    found = mg.var(x - 1, 0, mean=y[:1] / 2)
    np.testing.assert_allclose(fetch(found), np.var(a - 1, 0, mean=b[:1] / 2))


def long_chain(arrays):
    total = arrays[0]
    for number in range(60):
        total = (total * 3 + arrays[number % len(arrays)]) ^ number
    return total


@pytest.mark.parametrize("form", [as_lazy, in_memory])
def test_a_large_expression_is_split(backend, form, monkeypatch):
    monkeypatch.setattr(splitting, "BOX_ELEMENTS", 16)
    host = list(np.random.default_rng(5).integers(-99, 99, (20, 6, 8)).astype("i4"))
    host[3] = host[3][:1]
    expression = long_chain([form(backend, own, (6, 4)) for own in host])
    found = mg.stats(expression, ["sum", "argmin"], 0)
    np.testing.assert_array_equal(fetch(found["sum"]), long_chain(host).sum(0))
    np.testing.assert_array_equal(fetch(found["argmin"]), long_chain(host).argmin(0))
    assert ("parts of the expression" in mg.explain(expression)) == (backend.name != "cpu")


@pytest.mark.parametrize("wrap", [mg.lazy, lambda a: da.from_array(a, 2)])
def test_depth_is_no_limit(wrap):
    total = x = wrap(np.arange(4))
    for _ in range(1200 if wrap is mg.lazy else 600):
        total = total + x
    assert fetch(mg.sum(total)) == 6 * (1201 if wrap is mg.lazy else 601)


@pytest.mark.gpu
def test_a_cupy_array_on_the_left_joins_the_expression():
    import cupy

    host = np.arange(6, dtype="f4")
    a, x = cupy.asarray(host), mg.lazy(cupy.asarray(host[::-1]))
    found = cupy.where(a > x, a - x, np.maximum(a, x) * cupy.sqrt(x))
    right = np.where(host > 2, host - host[::-1], host[::-1] * np.sqrt(host[::-1]))
    assert_same_bits(fetch(mg.max(found, ())), right)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        pytest.param("f4", (9, 5, 70), 0, id="columns"),
        pytest.param("u1", (3, 4, 301), 2, id="rows with edges"),
        pytest.param("i2", (2, 200, 3), 1, id="few columns"),
        pytest.param("f8", (7, 40, 3), 2, id="short rows"),
        pytest.param("f4", (6, 0, 16), 1, id="empty slices"),
    ],
)
def test_operands_that_are_broadcast(kernels, as_if_large, dtype, shape, axis):
    rng = np.random.default_rng(6)
    per_slice = (*shape[:axis], 1, *shape[axis + 1 :])
    shapes = shape, per_slice, (), (1, *shape[1:]) if axis else shape[2:]
    host = [rng.integers(0, 5, each).astype(dtype) for each in shapes]

    def combined(data, centre, factor, offset):
        return (data + centre) * factor + offset

    whole = combined(*[as_lazy(kernels, array) for array in host])
    expected = combined(*host)
    np.testing.assert_array_equal(fetch(mg.sum(whole, axis)), expected.sum(axis))
    if expected.size:
        np.testing.assert_array_equal(fetch(mg.median(whole, axis)), np.median(expected, axis))
        uneven = [tuple(n * 2 // 3 + 1 for n in array.shape) for array in host]
        chunked = combined(*map(in_memory, [kernels] * 4, host, uneven))
        np.testing.assert_array_equal(fetch(mg.sum(chunked, axis)), expected.sum(axis))
