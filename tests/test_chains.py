"""Chains of reductions without a cluster: NumPy's values, few reads, and a true `explain`."""

import cProfile
import itertools
import pickle
import pstats
import re
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from chains import ANALYSES, COMPUTES, Chain, clipped, shrink_limits
from clusters import lazy
from dask.callbacks import Callback
from distributed import Client
from forms import counting
from sample_files import WRITERS, volume, write_npy, write_zarr

import mgreduce
from mgreduce._api.compute import planned
from mgreduce._plan import strips, task_sizes

FIELD = volume((12, 10, 16), "f8") + 1
EVERY_COMPUTE = pytest.mark.parametrize("compute", COMPUTES.values(), ids=COMPUTES)

pytestmark = pytest.mark.usefixtures("one_task_at_a_time")


@pytest.fixture
def in_file(tmp_path):
    numbers = itertools.count()

    def put(values, chunks, write=write_npy):
        path = write(tmp_path / f"{next(numbers)}.{write.__name__.split('_')[1]}", values)
        return mgreduce.open_volume(path, chunks=chunks)

    return put


def times_read(*results):
    """What `explain` says of the one source."""
    [times] = re.findall(r"^Reads: .*: (.+)$", mgreduce.explain(*results), re.MULTILINE)
    return {"once": 1, "twice": 2}.get(times) or int(times.removesuffix(" times"))


def value_and_tasks(compute, result):
    keys = []
    with Callback(pretask=lambda key, *_: keys.append(key)):
        [value] = compute(result)
    return value, len(keys)


@pytest.mark.parametrize("seed", range(60))
def test_random_chains(seed, in_file, monkeypatch):
    shrink_limits(monkeypatch, seed)
    kinds = itertools.cycle([[da.from_array], [in_file], [lazy], [in_file, lazy]][seed % 4])
    chain = Chain(seed, lambda *given: next(kinds)(*given), dask_steps=seed % 3 == 0)
    with dask.config.set(scheduler="threads" if seed % 5 else "sync"):
        for compute in COMPUTES.values():
            chain.check(compute)
    assert mgreduce.explain(*[link.lazy for link in chain.results]).startswith("A plan of")


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_on_a_gpu(kernels, seed):
    Chain(seed, kernels.chunked, length=2).check(mgreduce.compute)


@pytest.mark.parametrize("name", ["z-score", "third moment", "anomalies"])
def test_analyses_with_compiled_folds(compiled, name):
    a, b = (da.from_array(values, (4, 5, 16)) for values in (FIELD, FIELD[::-1]))
    found = ANALYSES[name](mgreduce, a, b).compute()
    np.testing.assert_allclose(found, ANALYSES[name](np, FIELD, FIELD[::-1]), 1e-11)


@pytest.mark.parametrize("name", ANALYSES)
def test_analyses_of_a_compressed_file(name, in_file):
    a, b = (in_file(values, (4, 8, 16), write_zarr) for values in (FIELD, FIELD[::-1]))
    for compute in COMPUTES.values():
        [found] = compute(ANALYSES[name](mgreduce, a, b))
        np.testing.assert_allclose(found, ANALYSES[name](np, FIELD, FIELD[::-1]), 1e-12)


@EVERY_COMPUTE
def test_passes_over_steps_of_dasks_own_that_need_an_earlier_result(compute, monkeypatch):
    monkeypatch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", 0)
    x = lazy(FIELD, (4, 5, 8))
    floors = (x - mgreduce.mean(x, 0)).map_blocks(lambda chunk: chunk // 1)
    assert compute(mgreduce.median(floors))[0] == np.median((FIELD - FIELD.mean(0)) // 1)


def test_results_share_no_memory_with_each_other_or_with_their_source():
    values = FIELD.copy()
    total = mgreduce.sum(x := da.from_array(values, -1), 0)
    results = mgreduce.compute(total.T, total[::-1], total + 0, x - total)
    for one, other in itertools.combinations([*results, values], 2):
        assert not np.shares_memory(one, other)


def centre_of_mass(library, x):
    places = np.arange(x.shape[2])
    return library.sum(x * places, axis=(1, 2)) / library.sum(x, axis=(1, 2))


def normalised_frames(library, x):
    return library.max(x / library.mean(x, axis=(1, 2), keepdims=True), axis=0)


def z_score(library, x):
    return library.max(abs(x - library.mean(x)) / library.std(x), axis=0)


READS = pytest.mark.parametrize(
    ("analysis", "reads"), [(centre_of_mass, 1), (normalised_frames, 1), (z_score, 2)]
)


class TestReads:
    @READS
    @pytest.mark.parametrize("chunks", [(1, -1, -1), (5, -1, -1), (3, 5, 8)])
    def test_of_a_file(self, in_file, bytes_read, analysis, reads, chunks):
        result = analysis(mgreduce, in_file(FIELD, chunks))
        assert (times_read(result), sum(bytes_read)) == (reads, 0)
        np.testing.assert_allclose(result.compute(), analysis(np, FIELD), 1e-12)
        assert sum(bytes_read) == reads * FIELD.nbytes

    @READS
    def test_memory_stays_flat(self, in_file, one_thread, analysis, reads):
        def peak(frames):
            result = analysis(mgreduce, in_file(np.ones((frames, 128, 256)), (2, -1, -1)))
            tracemalloc.start()
            try:
                result.compute()
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        frame_bytes = 128 * 256 * 8
        with dask.config.set({"array.chunk-size": 2 * frame_bytes}):
            peak(4)  # which imports, and makes the buffers that a thread keeps
            assert peak(128) - peak(32) < 96 * frame_bytes / 4

    @pytest.mark.parametrize("seed", range(24))
    def test_explain_counts_those_of_random_chains(self, in_file, bytes_read, monkeypatch, seed):
        """Each stage reads all of the file here, so that the bytes are a multiple of its size."""
        shrink_limits(monkeypatch, seed)
        random = np.random.default_rng(seed)
        x = changed = in_file(FIELD, tuple(random.choice([2, 5, -1], 3).tolist()))
        results = []
        for _ in range(random.integers(1, 4)):
            reduce = getattr(mgreduce, random.choice(["mean", "max", "median"]))
            axes = tuple(axis for axis in range(3) if random.random() < 0.6) or (0,)
            results.append(reduce(changed, axis=axes, keepdims=True))
            changed = (changed if random.random() < 0.5 else x) - results[-1]
        results = [mgreduce.sum(changed, 1), *results[: random.integers(2)]]
        said = times_read(*results)
        mgreduce.compute(*results)
        assert sum(bytes_read) == said * FIELD.nbytes

    @EVERY_COMPUTE
    def test_random_chunks_are_drawn_once_for_a_z_score(self, compute):
        def draw(chunk):
            drawn.append(random.normal(size=chunk.shape))
            return drawn[-1]

        random, drawn = np.random.default_rng(0), []
        x = da.zeros((40, 6), chunks=(5, 6)).map_blocks(draw, meta=FIELD[0], name="drawn")
        scores = (x - mgreduce.mean(x, 0)) / mgreduce.std(x, 0)
        result = mgreduce.rms(scores, 0)
        assert times_read(result) == 1
        np.testing.assert_allclose(compute(result)[0], np.ones(6), 1e-12)
        assert len(drawn) == x.npartitions


@pytest.mark.parametrize("in_passes", [False, True], ids=["whole", "passes"])
class TestRoundsOfClipping:
    VALUES = np.random.default_rng(0).normal(0, 30, (8, 50)).astype("f4")

    @pytest.fixture(autouse=True)
    def passes(self, monkeypatch, in_passes):
        if in_passes:
            monkeypatch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", 0)

    def costs(self, compute, put, count_reads):
        for rounds in 2, 4, 6:
            result, before = clipped(mgreduce, put(), rounds), count_reads()
            found, tasks = value_and_tasks(compute, result)
            np.testing.assert_array_equal(found, clipped(np, self.VALUES, rounds))
            yield count_reads() - before, tasks

    def assert_linear(self, costs):
        (_, few), (_, more), (_, most) = costs = list(costs)
        assert np.diff([reads for reads, _ in costs], 2) == 0
        assert most - more <= 1.25 * (more - few)
        return costs[-1][0]

    @pytest.mark.parametrize("compute", ["own", "dask"])
    def test_lazy_chunks(self, compute, in_passes):
        x, calls = counting(self.VALUES, (2, 25))
        computed = self.assert_linear(self.costs(COMPUTES[compute], lambda: x, calls.__len__))
        assert computed == x.npartitions * (6 * 3 + 1 if in_passes else 1)

    @pytest.mark.parametrize("compute", ["own", "dask"])
    def test_a_file(self, compute, in_file, bytes_read, in_passes):
        x = in_file(self.VALUES, (2, 25))
        read = self.assert_linear(self.costs(COMPUTES[compute], lambda: x, lambda: sum(bytes_read)))
        assert read <= self.VALUES.nbytes * (6 * (3 if in_passes else 1) + 1)

    def test_the_same_chain_has_the_same_name_each_time(self):
        x = lazy(self.VALUES, (2, 25))
        assert clipped(mgreduce, x, 2).name == clipped(mgreduce, x, 2).name

    def test_planning_is_at_worst_as_dear_as_dasks_own_graphs(self):
        """Dask copies the table of layers for each step, which is quadratic. Calls are counted."""

        def calls(rounds):
            with cProfile.Profile() as profile:
                planned([clipped(mgreduce, lazy(self.VALUES, (2, 25)), rounds)])
            return pstats.Stats(profile).total_calls

        calls(1)
        assert calls(12) < 4 * calls(6)


class TestThePlanIsData:
    @pytest.fixture
    def build(self, in_file, monkeypatch):
        monkeypatch.setattr(strips, "_LEAST_COUNTED_ELEMENTS", 0)
        x, months = in_file(FIELD.astype("f4"), (4, 5, 8)), np.arange(12) % 3

        def build(limit=3):
            anomalies = x - mgreduce.stats_by(x, months, "mean", 0)["mean"][months]
            outliers = mgreduce.sum(anomalies > limit * mgreduce.median(anomalies), 0)
            return mgreduce.histogram(outliers, 4)[0] + 1

        return build

    def test_it_can_be_hashed_pickled_and_printed(self, build):
        plan, again = planned([build()])[0], planned([build()])[0]
        twin = pickle.loads(pickle.dumps(plan))
        assert plan == again == twin and len({plan, again, twin}) == 1
        assert plan != planned([build()[1:]])[0]
        assert str(twin) == str(plan) and len(str(plan).splitlines()) == len(plan.stages)
        assert {"Reduce", "Decide", "Map"} <= set(re.findall(r"= (\w+)\(", str(plan)))

    def test_a_pickled_result_gives_the_same_values(self, build):
        twin = pickle.loads(pickle.dumps(result := build()))
        np.testing.assert_array_equal(twin.compute(), result.compute())


class TestExplain:
    @pytest.mark.parametrize(
        ("step", "named"),
        [
            (lambda a: a.cumsum(axis=0), "cumsum"),
            (lambda a: a.map_blocks(np.round), "round"),
            (lambda a: a.map_overlap(np.copy, depth=1, boundary="reflect"), "map_overlap"),
            (lambda a: da.concatenate([a, a + 1]), "concatenate"),
            (lambda a: a.mean(axis=0), "mean"),
            (lambda a: a.reshape(-1), "reshape"),
            (lambda a: a.rechunk(-1), "rechunk"),
            (lambda a: da.stack([a, a + 1]), "stack"),
        ],
    )
    def test_it_names_the_step_that_is_not_fused(self, step, named):
        x = da.from_array(FIELD, (4, 5, 8))
        centred = step(x - mgreduce.mean(x, 0))
        for result in centred, mgreduce.sum(centred):
            lines = re.findall(r"^Not fused: (.*)$", mgreduce.explain(result), re.MULTILINE)
            assert any(named in line for line in lines), lines

    def test_it_finds_nothing_amiss_where_all_is_fused(self):
        x = da.from_array(FIELD, (4, 5, 8))
        centred = da.where(x > 9, da.zeros_like(x), x - mgreduce.mean(x, 0))
        assert "Not fused" not in mgreduce.explain(mgreduce.sum(centred**3, 1).T[::2] + 1)

    @pytest.mark.parametrize("bins", [4, "sturges"])
    def test_of_a_histogram_whose_range_is_yet_to_be_found(self, in_file, bytes_read, bins):
        counts, edges = mgreduce.histogram(in_file(FIELD, 5), bins)
        assert times_read(counts, edges) == 2
        np.testing.assert_equal(mgreduce.compute(counts, edges), np.histogram(FIELD, bins))
        assert sum(bytes_read) == 2 * FIELD.nbytes


class TestMeanOverSnapshots:
    SNAPSHOTS = volume((6, 8, 24, 32), "f4")

    @pytest.fixture(autouse=True)
    def small_tasks(self, monkeypatch):
        monkeypatch.setattr(strips, "_LEAST_READ_BYTES", 1)
        monkeypatch.setattr(strips, "_LEAST_COSTLY_STATES", 0)
        monkeypatch.setattr(task_sizes, "_LEAST_TASK_BYTES", 4000)

    def opened(self, folder, kind, **options):
        suffix = {"npy": "npy", "zar": "zarr", "hdf": "h5", "net": "nc", "tif": "tif"}[kind[:3]]
        paths = [
            WRITERS[kind](folder / f"snapshot{number}.{suffix}", snapshot)
            for number, snapshot in enumerate(self.SNAPSHOTS)
        ]
        return mgreduce.open_volume(paths, **options)

    @pytest.mark.parametrize("kind", ["npy", "hdf5", "hdf5-gzip", "zarr3", "netcdf4", "tiff"])
    def test_makes_no_partials(self, tmp_path, kind):
        result = mgreduce.mean(self.opened(tmp_path, kind, chunks=(1, -1, -1, -1)), 0)
        text = mgreduce.explain(result)
        assert (
            result.npartitions > 1 and "to combine" not in text and "0 B of partial results" in text
        )
        assert value_and_tasks(mgreduce.compute, result)[1] <= 2 * result.npartitions + 1

    @pytest.mark.parametrize("kind", ["npy", "hdf5-gzip", "zarr3-sharded", "netcdf3", "tiff"])
    def test_is_right_for_any_chunks_and_views(self, tmp_path, kind):
        self.opened(tmp_path, kind)
        for chunks in "auto", (1, -1, -1, -1), (2, 3, 10, -1), (1, 8, 7, 5):
            x = mgreduce.open_volume(sorted(tmp_path.iterdir()), chunks=chunks)
            for index in (...,), np.s_[1:, 1::3, ::-1, 3:]:
                values = self.SNAPSHOTS[index].astype("f8")
                mean = mgreduce.mean(x[index], 0)
                found = mgreduce.compute(mean, mgreduce.max(x[index] - mean, (1, 2)))
                np.testing.assert_array_equal(found[0], values.mean(0).astype("f4"), strict=True)
                np.testing.assert_allclose(found[1], (values - found[0]).max((1, 2)), 1e-6)
                np.testing.assert_array_equal(dask.compute(mean)[0], found[0])

    def test_a_client_that_is_not_the_scheduler_changes_nothing(self, tmp_path):
        zarr = pytest.importorskip("zarr")
        path, cells = tmp_path / "whole.zarr", (1, *self.SNAPSHOTS.shape[1:])
        zarr.create_array(path, data=self.SNAPSHOTS, chunks=cells)
        with Client(processes=False, dashboard_address=None), dask.config.set(scheduler="sync"):
            result = mgreduce.mean(mgreduce.open_volume(path, chunks=cells), 0)
            assert "0 B of partial results" in mgreduce.explain(result) and result.npartitions > 1
            expected = self.SNAPSHOTS.mean(0, "f8").astype("f4")
            np.testing.assert_array_equal(result.compute(), expected, strict=True)
