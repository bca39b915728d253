"""What holds for every layout and config, however the planner is tuned."""

import re
from functools import partial
from itertools import product
from math import prod

import numpy as np
import pytest
from tables import cut, halves, map_of, request_of

import mgreduce
from mgreduce._backends import dispatch
from mgreduce._backends.cuda import describe
from mgreduce._backends.cuda.config import THREADS, Sizes
from mgreduce._backends.cuda.variants import configs_for, general_configs
from mgreduce._backends.layout import RawLayout, simplify

SMALL = [1, 2, 3, 4, 5, 8]
ANY = [*SMALL, 7, 16, 31, 32, 33, 36, 64, 100, 255, 256, 1000, 4096, 4099, 2**16, 10**6, 2**33]
MOST_SHARED_BYTES = 48 << 10


def draw_shape(random, lengths, most):
    while True:
        shape = tuple(random.choice(lengths, random.integers(1, 6)).tolist())
        if prod(shape) <= most:
            return shape


def draw_axes(random, ndim):
    return tuple(axis for axis in range(ndim) if random.random() < 0.5)


def dense_strides(shape, order, item=1):
    """`order` runs from the innermost axis. Axes that it leaves out get stride 0."""
    strides = [0] * len(shape)
    for axis in order:
        strides[axis], item = item, item * shape[axis]
    return tuple(strides)


def draw_strides(random, shape, item):
    """Dense half of the time, and otherwise permuted, padded, stepped, reversed or broadcast."""
    if random.random() < 0.5:
        return dense_strides(shape, range(len(shape))[::-1], item)
    padded = [length + int(random.choice([0, 0, 0, 1, 4])) for length in shape]
    steps = random.choice([1, 1, 1, 1, -1, -1, 2, 0], len(shape)).tolist()
    stored = [length * max(step, 1) for length, step in zip(padded, steps, strict=True)]
    strides = dense_strides(stored, random.permutation(len(shape)), item)
    return tuple(stride * step for stride, step in zip(strides, steps, strict=True))


def draw_table(random, shape, axes, items):
    """Views of one to three chunks, which differ in length, alignment and sometimes strides."""
    inner_first = range(len(shape))[::-1]
    index = dense_strides(shape, [a for a in inner_first if a in axes], int(random.random() < 0.3))
    output = dense_strides(shape, [a for a in inner_first if a not in axes])
    views = []
    for number in range(random.choice([1, 1, 2, 3])):
        if number == 0 or random.random() < 0.3:
            strides = [draw_strides(random, shape, item) for item in items]
        cut = [n if number == 0 or random.random() < 0.6 else random.integers(n + 1) for n in shape]
        phases = tuple(int(random.choice([0, 0, 0, item % 16, 1])) for item in items)
        views.append(RawLayout(tuple(map(int, cut)), (*strides, index, output), phases))
    return views


def addresses(extents, strides, starts):
    """A sorted row for each element, holding its place in every stream."""
    elements = np.indices(extents).reshape(len(extents), prod(extents)).T
    rows = elements @ np.array(strides, np.int64) + starts
    return rows[np.lexsort(rows.T)]


@pytest.mark.parametrize("seed", range(4))
def test_layout_addresses_exactly_the_same_elements(seed):
    random = np.random.default_rng(seed)
    for _ in range(250):
        shape = draw_shape(random, SMALL, 2000)
        axes = draw_axes(random, len(shape))
        views = draw_table(random, shape, axes, [4, 1][: random.integers(1, 3)])
        layouts = simplify(views, axes)
        assert len({(len(lay.kept), len(lay.reduced), lay.across) for lay in layouts}) == 1
        for view, layout in zip(views, layouts, strict=True):
            extents, strides = zip(*layout.kept, *layout.reduced, strict=True)
            np.testing.assert_array_equal(
                addresses(extents, strides, layout.shifts),
                addresses(view.shape, np.transpose(view.strides), 0),
                err_msg=f"{views} over {axes}",
            )
            assert layout.outputs == prod(n for a, n in enumerate(view.shape) if a not in axes)
            assert all(axis.strides[-1] == 0 for axis in layout.reduced if axis.extent > 1)
            moved = np.add(view.phases, layout.shifts[: len(view.phases)])
            assert list(layout.phases) == (moved % 16).tolist()


def test_dense_array_in_any_order_reduces_as_one_line():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = draw_shape(random, SMALL[1:], 10**5)
        strides = dense_strides(shape, random.permutation(len(shape)), 4)
        strides = tuple((strides * random.choice([1, -1], len(shape))).tolist())
        still = (0,) * len(shape)
        [layout] = simplify([RawLayout(shape, (strides, still, still), (0,))], range(len(shape)))
        assert [(axis.extent, axis.strides[0]) for axis in layout.reduced] == [(prod(shape), 4)]


def assert_block_fits(block, shared_bytes, case):
    assert min(block) >= 1 and block[2] <= 64 and prod(block) <= THREADS <= 1024, case
    assert 0 <= shared_bytes <= MOST_SHARED_BYTES, case


@pytest.mark.parametrize("seed", range(4))
def test_plan_fits_any_gpu(seed):
    random = np.random.default_rng(seed)
    for _ in range(750):
        shape = draw_shape(random, ANY, 2**37)
        axes = draw_axes(random, len(shape))
        items = (int(random.choice([1, 2, 4, 8, 16])), 1, 8)[: random.choice([1, 1, 2, 3])]
        state, result = int(random.choice([8, 16, 24, 32, 72, 128])), 1 << int(random.integers(5))
        is_of_partials = random.random() < 0.1
        items = (state,) if is_of_partials else items
        views = draw_table(random, shape, axes, items)
        views = [v for v in views if all(n or a in axes for a, n in enumerate(v.shape))]
        given = simplify(views, axes)
        sizes = Sizes(items, state, result, int(is_of_partials), int(random.choice([0, 1 << 12])))
        is_whole = len(views) == 1 and not is_of_partials and random.random() < 0.7
        is_general = random.random() < 0.1
        layouts, configs = (
            general_configs(given, sizes) if is_general else configs_for(given, sizes, is_whole)
        )

        case = views, axes, sizes, configs
        assert [(own.size, own.outputs) for own in layouts] == [(n.size, n.outputs) for n in given]
        [variant] = {config.variant for config in configs}
        assert variant.values_per_state <= (96 if items[0] < 4 else 32), case
        for config in configs:
            assert_block_fits(config.block, config.shared_bytes(state), case)
            assert config.pitch.bit_count() == 1, case
            if variant.shuffles:
                assert config.lanes.bit_count() == 1 and prod(config.block) % 32 == 0, case
            for layout in layouts:
                assert prod(config.kept_patches(layout)) * variant.states >= layout.outputs, case
        for layout in layouts:
            assert variant.kept_width <= layout.kept[0].extent, case
            assert_runs_are_aligned(variant.tile, layout, items, case)


def assert_runs_are_aligned(tile, layout, items, case):
    for operand, item in enumerate(items):
        assert item <= 16 or tile.elements == 1, case
        if tile.accesses[operand] != "run" or not layout.size:
            continue
        line, step = layout.inner, layout.inner.strides[operand]
        assert tile.width == 1 or line.extent == 1 or step == item * tile.members, case
        assert not layout.bundle or layout.bundle.strides[operand] == item, case
        # Where tiles start at aligned addresses, a line needs only its elements' own alignment.
        alignment = tile.alignments[operand]
        alignment = min(alignment, item) if tile.edges == "both" else alignment
        outer = [a for a in layout.kept + layout.reduced if a is not line and a.extent > 1]
        starts = [*range(0, min(line.extent, 2 * tile.width), tile.width)]
        starts += [line.extent - tile.width] * layout.across
        offsets = [layout.phases[operand] + step * start for start in starts]
        for offset in [*offsets, *(axis.strides[operand] for axis in outer)]:
            assert offset % alignment == 0, case


@pytest.mark.parametrize("processors", [1, 132, 1000])
def test_launches_fit_any_gpu(dry_gpu, processors):
    dry_gpu.processors, random = processors, np.random.default_rng(processors)
    for _ in range(300):
        shape, dtype = draw_shape(random, ANY, 2**24), random.choice(["u1", "f2", "f4", "c16"])
        array = dry_gpu.empty(shape, dtype).transpose(random.permutation(len(shape)))
        axes = draw_axes(random, len(shape))
        dry_gpu.launches.clear()
        dry_gpu.shared_bytes_used.clear()
        mgreduce.sum(array, axes)

        case = array.shape, array.strides, dtype, axes
        assert 1 <= len(dry_gpu.launches) <= 2, case
        for launch, shared_bytes in zip(dry_gpu.launches, dry_gpu.shared_bytes_used, strict=True):
            assert_block_fits(launch.block, shared_bytes, case)
            assert 0 < launch.grid[0] < 2**31 and all(0 < n < 2**16 for n in launch.grid[1:]), case


def test_kernels_do_not_multiply_with_lengths(dry_gpu):
    random = np.random.default_rng(0)
    for _ in range(500):
        array = dry_gpu.empty(tuple(random.integers(500, 5000, 2).tolist()), "f4")
        mgreduce.sum(array, int(random.integers(2)))
    # A kernel that held a length would give hundreds.
    assert 0 < len({launch.source for launch in dry_gpu.launches}) < 50


def test_small_arrays_share_a_few_kernels(dry_gpu):
    random = np.random.default_rng(0)
    shapes = [draw_shape(random, ANY, 2**18) for _ in range(600)] + [(2,) * 18] * 20
    for shape in shapes:
        array = dry_gpu.empty(shape, "f4").transpose(random.permutation(len(shape)))
        steps = tuple(slice(None, None, random.choice([1, 1, -1, 2])) for _ in shape[:5])
        mgreduce.sum(array[steps], draw_axes(random, len(shape)))
    assert 0 < len({launch.source for launch in dry_gpu.launches}) <= 4


def clipped(x, centres, spreads):
    for centre, spread in zip(centres, spreads, strict=True):
        x = np.where(abs(x - centre) > 3 * spread, np.nan, x)
    return x


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
@pytest.mark.parametrize("each_slice", [False, True])
def test_operands_that_a_slice_shares_leave_the_patch_as_it_is(dry_gpu, axis, each_slice):
    x = mgreduce.lazy(dry_gpu.empty((256, 512, 512), "f4"))
    shape = ()
    if each_slice:
        shape = [1 if axis is None or a in np.ravel(axis) else n for a, n in enumerate(x.shape)]
    rounds = 1 if each_slice else 12
    arrays = [[mgreduce.lazy(dry_gpu.empty(shape, "f4")) for _ in range(rounds)] for _ in range(2)]

    def patches(expression):
        dry_gpu.launches.clear()
        mgreduce.nansum(expression, axis)
        return [re.findall("PatchShape<.*?>", launch.source) for launch in dry_gpu.launches]

    assert patches(clipped(x, *arrays)) == patches(clipped(x, [0.5], [2.0]))


def _long_sum(x):
    for number in range(60):
        x = abs(x) * number + 1
    return x


COUNTED = {
    "sum": lambda x, axis: mgreduce.sum(x, axis),
    "stats": lambda x, axis: mgreduce.stats(x, ["var", "max"], axis),
    "nanargmax": lambda x, axis: mgreduce.nanargmax(x, axis),
    "median": lambda x, axis: mgreduce.median(x, axis),
    "histogram": lambda x, axis: mgreduce.histogram(x, 50, (0, 1), axis=axis),
    "split": lambda x, axis: mgreduce.sum(_long_sum(x), axis),
    "map": lambda x, axis: x + 1,
    "split map": lambda x, axis: _long_sum(x),
}


@pytest.mark.parametrize("name", COUNTED)
def test_launches_are_counted_truly(dry_gpu, monkeypatch, name):
    monkeypatch.setattr(describe, "USUAL_BLOCKS_PER_PROCESSOR", 8)  # as on this GPU
    monkeypatch.setattr(dry_gpu, "download", lambda array: np.zeros(array.shape, array.dtype))

    def launched(call):
        dry_gpu.launches.clear()
        call()
        return len(dry_gpu.launches)

    for shape, axis in product([(40, 30), (3, 2**22), (2**19, 40)], [None, 0, 1]):
        array = dry_gpu.empty(shape, "f4")
        build = partial(COUNTED[name], mgreduce.lazy(array), axis)
        request = map_of(build())[0] if "map" in name else request_of(build, monkeypatch)
        assert ("a map" in describe.describe_whole(request, [array])[0]) == request.maps

        pieces, outputs = cut([array], halves(shape)), request.output_shape(shape)
        pieces = [
            piece._replace(arrays=(dry_gpu.empty(piece.arrays[0].shape, "f4"),)) for piece in pieces
        ]
        chunks = [piece.arrays[0].shape for piece in pieces], [piece.origin for piece in pieces]
        count = partial(describe.count_launches, request, [(shape, array.dtype)], *chunks, outputs)
        prepared = dispatch.prepare(request, pieces, outputs, "auto")
        assert count() == launched(prepared.results)
        assert not request.merges or count(partial=True) == launched(prepared.partial)
