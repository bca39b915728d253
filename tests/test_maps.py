"""Maps write out an expression, and prepared work follows its operands to new addresses."""

from functools import partial

import numpy as np
import pytest
from backends import fetch
from expressions import DTYPES, Program, assert_same_bits, awkward
from tables import cut, halves, map_of, request_of

import mgreduce as mg
from mgreduce._backends import cpu, dispatch, moving, reading, threads
from mgreduce._backends.cuda import selection, splitting, staging
from mgreduce._backends.cuda.selection import Holding
from mgreduce._backends.cuda.sieving import Sieving
from mgreduce._core import fusion
from mgreduce._core.request import Piece, map_request
from mgreduce._core.unread import Grid, Readable, Unread

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(found, expected):
    assert found.flags.c_contiguous
    found = fetch(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    for part in np.real, np.imag:
        assert_same_bits(part(found), part(expected.astype(found.dtype)))


def test_only_reductions_merge():
    request = map_request(np.dtype(">i2"), 2)
    assert (request.maps, request.merges, request.label) == (True, False, "map")
    assert request.outputs[0].dtype == "i2" and request.state.itemsize > 0


@pytest.mark.parametrize("dtype", [*DTYPES, ">f4", ">c16"])
def test_a_copy_keeps_every_bit(backend, as_if_large, dtype):
    if backend.name == "emulated" and dtype not in ("u1", "f2", ">f4", "c16"):
        pytest.skip("a few dtypes are enough to compile here")
    raw = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 9 * 4096, "u1")
    raw[:64] = raw.max()  # NaN with a sign and a payload
    host = raw.view(dtype).reshape(3, -1)
    [found] = dispatch.reduce_whole(map_request(host.dtype, 2), [backend.put(host)], "auto")
    native = host if host.dtype.isnative else host.byteswap()
    assert backend.holds(found) and fetch(found).tobytes() == native.tobytes()


@pytest.mark.parametrize("large", [False, True])
def test_random_programs(backend, request, large):
    if large:
        request.getfixturevalue("as_if_large")
    for seed in range(100 * large, 100 * large + {"cpu": 100, "gpu": 12}.get(backend.name, 3)):
        program = Program(seed)
        mapping, arrays = map_of(program([mg.lazy(backend.put(a)) for a in program.sources]))
        shape = program.value.shape
        check(*dispatch.reduce_whole(mapping, arrays, "auto"), program.value)
        prepared = dispatch.prepare(mapping, cut(arrays, halves(shape)), shape, "auto")
        check(*prepared.results(), program.value)


VIEWS = {
    "dense": lambda a: a,
    "odd lines": lambda a: a[:, 1:, 3:-2],
    "backwards": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "broadcast": lambda a: np.broadcast_to(a[:, :, :1], a.shape),
    "one number": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
}


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("view", VIEWS)
def test_views_in_uneven_pieces(backend, as_if_large, view, dtype):
    if backend.name == "emulated" and dtype == "u1" and view != "odd lines":
        pytest.skip("one dtype is enough to compile here")
    host = VIEWS[view](awkward(dtype, (4, 5, 608), np.random.default_rng(1)))
    array, request = backend.put(host), map_request(host.dtype, host.ndim)
    check(*dispatch.reduce_whole(request, [array], "auto"), host)
    edges = [[0, n // 3, n // 3, n] if n > 1 else [0, n] for n in host.shape]
    check(*dispatch.prepare(request, cut([array], edges), host.shape, "auto").results(), host)


def test_all_pieces_and_outputs_share_one_launch_of_vectors(emulated, launches, as_if_large):
    a, b = np.random.default_rng(2).normal(size=(2, 6, 512)).astype("f4")
    x, y = mg.lazy(emulated.put(a)), mg.lazy(emulated.put(b))
    (product_map, arrays), (test_map, _) = map_of(x * y), map_of(x > y)
    request = fusion.joined((product_map, test_map, product_map), ((0, 1), (0, 1), (1, 0)))
    prepared = dispatch.prepare(request, cut(arrays, halves(a.shape)), a.shape, "auto")
    assert prepared.let_go()
    for found, expected in zip(prepared.results(), [a * b, a > b, a * b], strict=True):
        check(found, expected)
    assert len(launches) == 1 and launches[0].source.count("Access::run, 16") == 2


class Stored(Readable):
    """A file that can be read in any box."""

    def __init__(self, values):
        self.shape, self.dtype = values.shape, values.dtype
        self.grid = lambda box: Grid.of((1,) * values.ndim)
        self.read = values.__getitem__


@pytest.mark.parametrize("unread", [False, True])
def test_host_data_and_files(backend, monkeypatch, unread):
    monkeypatch.setattr(reading, "PART_BYTES", 512)
    monkeypatch.setattr(staging, "_room", lambda piece: 512)
    monkeypatch.setattr(threads, "THREAD_ELEMENTS", 16)
    monkeypatch.setattr(cpu, "_MAP_ELEMENTS", 50)
    a = np.random.default_rng(3).integers(-99, 99, (12, 40)).astype(">i4")
    request, arrays = map_of(mg.lazy(a) - mg.lazy(a[:1] * 2))
    pieces, device = cut(arrays, [[0, 5, 12], [0, 40]]), "cpu" if backend.name == "cpu" else "gpu"
    if unread:
        pieces = [
            Piece((Unread(Stored(a), piece.box[:-1]), piece.arrays[1]), piece.origin)
            for piece in pieces
        ]
    prepared = dispatch.prepare(request, pieces, a.shape, device, threads=3)
    assert not prepared.let_go()
    [found] = prepared.results()
    assert backend.holds(found)
    check(found, a - a[:1] * 2)


def test_pieces_that_lie_apart_or_have_yet_to_be_made(backend):
    host = np.arange(24.0).reshape(4, 6)
    request, edges = map_request(host.dtype, 2), halves(host.shape)
    pieces = cut([backend.put(host)], edges)[:2] + cut([host], edges)[2:]
    check(*dispatch.prepare(request, pieces, host.shape, "auto").results(), host)
    makers = [partial(Piece, *piece) for piece in pieces]
    check(*dispatch.PieceByPiece(request, makers, host.shape, "auto").results(), host)


def long_chain(a, b):
    for number in range(50):
        a = (a * 3 + b) ^ number
    return a


def test_a_large_expression_is_split(kernels, monkeypatch):
    monkeypatch.setattr(splitting, "BOX_ELEMENTS", 16)
    a = np.random.default_rng(4).integers(-99, 99, (8, 6)).astype("i4").T
    for device, put in ("auto", kernels.put), ("gpu", np.asarray):
        request, arrays = map_of(long_chain(mg.lazy(put(a)), mg.lazy(put(a[:1]))))
        assert splitting.subkernels_of(request)
        check(*dispatch.reduce_whole(request, arrays, device), long_chain(a, a[:1]))


# Each gives a lazy expression or a reduction of one, and what NumPy gives for the same.
MOVED = {
    "map": (lambda a, b: a - b, lambda a, b: a - b),
    "split map": (long_chain, long_chain),
    "fold": (lambda a, b: mg.sum(a - b, 0), lambda a, b: np.sum(a - b, 0)),
    "split fold": (
        lambda a, b: mg.sum(long_chain(a, b), 0),
        lambda a, b: np.sum(long_chain(a, b), 0),
    ),
    "selection": (lambda a, b: mg.median(a - b, 0), lambda a, b: np.median(a - b, 0)),
    "labels": (
        lambda a, b: mg.stats_by(a, b & 1, "sum", size=2),
        lambda a, b: [a[np.broadcast_to(b & 1, a.shape) == label].sum() for label in range(2)],
    ),
    "windows": (
        lambda a, b: mg.coarsen(a - b, {0: 3}, "sum"),
        lambda a, b: (a - b).reshape(4, 3, -1).sum(1),
    ),
}


@pytest.mark.parametrize("pieces", ["one", "views of one array", "an array each"])
@pytest.mark.parametrize("name", [*MOVED, "selection by digits", "selection by a sample"])
def test_launches_follow_an_operand(kernels, monkeypatch, name, pieces):
    build, oracle = MOVED[name if name in MOVED else "selection"]
    rng = np.random.default_rng(5)
    a = rng.integers(-99, 99, (12, 8)).astype("i4")
    planes = rng.integers(-99, 99, (3, 1, 8)).astype("i4")[..., ::-1]
    lazy = mg.lazy(a), mg.lazy(planes[0])
    if name.endswith("map"):
        request, _ = map_of(build(*lazy))
    else:
        request = request_of(lambda: build(*lazy), monkeypatch)
    data = kernels.put(a)
    if name.endswith("digits"):
        monkeypatch.setattr(Holding, "of", lambda *_: Holding(12, 3, 1 << 30, 0))
    if name.endswith("sample"):
        monkeypatch.setattr(selection, "way_to_select", lambda *_: Sieving(8, 2.0, 1.0, 256))
    edges = [[0, 12], [0, 8]] if pieces == "one" else halves(a.shape)

    def allocated(plane):
        """The arrays that hold a plane, and the pieces that read them."""
        if pieces != "an array each":
            return (held := [kernels.put(plane)]), cut([data, *held], edges)
        held = [kernels.put(piece.arrays[1]) for piece in cut([a, plane], edges)]
        pairs = zip(cut([data], edges), held, strict=True)
        return held, [Piece((*arrays, part), origin) for (arrays, origin), part in pairs]

    held, given = zip(*map(allocated, planes), strict=True)
    prints = [[*map(moving.footprint, arrays)] for arrays in held]
    first = dispatch.prepare(request, given[0], request.output_shape(a.shape), "auto")
    assert first.let_go()
    second = first.moved(prints[0], prints[1])
    third = second.moved(prints[1], prints[2])
    for prepared, plane in zip([first, second, third], planes, strict=True):
        np.testing.assert_array_equal(fetch(prepared.results()[0]), oracle(a, plane))


def test_another_layout_needs_preparing_again(kernels):
    memory = kernels.put(np.arange(64, dtype="f4"))
    old = [moving.footprint(memory[:8])]
    prepared = dispatch.prepare(
        map_request(memory.dtype, 1), [Piece((memory[:8],), (0,))], (8,), "auto"
    )
    assert prepared.let_go()
    for other in memory[1:9], memory[:16:2], memory[:4], memory[:8].view("i4"):
        assert prepared.moved(old, [moving.footprint(other)]) is None
    overlapping, apart = (
        [moving.footprint(memory[start : start + 8]) for start in starts]
        for starts in ((0, 4), (16, 32))
    )
    assert prepared.moved(overlapping, apart) is None
    check(*prepared.moved(old, apart[1:]).results(), np.arange(32, 40, dtype="f4"))
