"""`explain` says what the reduction then does."""

import re

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import VOLUME, added_tasks, connected, lazy, persisted, scattered
from dask.utils import parse_bytes

import mgreduce


def explained(*arguments, **options):
    _, *lines = mgreduce.explain(*arguments, **options).splitlines()
    return {name: text.strip() for name, text in (line.split(":", 1) for line in lines)}


def first_number(text):
    return int(re.search(r"\d[\d,]*", text)[0].replace(",", ""))


def sizes(text):
    return [parse_bytes(size) for size in re.findall(r"[\d.]+ (?:[kMG]i)?B", text)]


def test_a_numpy_array():
    lines = explained(VOLUME, 1)
    assert lines["Device"] == "the CPU"
    assert lines["Tasks"].startswith("none")
    assert sizes(lines["Bytes read"]) == [VOLUME.nbytes]


@pytest.mark.parametrize("axis", [None, 0, (1, 2)])
@pytest.mark.parametrize("names", [["sum"], ["min", "mean"]], ids=str)
def test_it_counts_the_tasks_that_the_graph_has(axis, names):
    x = lazy()
    results = mgreduce.stats(x, names, axis, split_every=3).values()
    keys = set().union(*[result.dask for result in results]) - set(x.dask)
    text = mgreduce.explain(x, axis, names=names, split_every=3)
    assert first_number(text.split("Through dask.compute, ")[1]) == len(keys)


def test_it_computes_nothing():
    x = lazy().map_blocks(lambda chunk: 1 / 0, meta=VOLUME)
    assert explained(x)["Chunks"] == "64, reduced as they appear"


def test_where_the_chunks_are(tmp_path):
    np.save(tmp_path / "volume.npy", VOLUME)
    for chunks in 4, -1:
        x = mgreduce.open_volume(tmp_path / "volume.npy", chunks=chunks)
        assert "in a file" in explained(x)["Chunks"]
        assert "in this process" in explained(x.persist())["Chunks"]


def test_unknown_sizes_and_empty_arrays():
    x = lazy()
    lines = explained(x[x > 0], device="gpu")
    assert lines["Bytes read"].startswith("an unknown amount")
    assert "sizes are known" in lines["Kernel"]
    assert explained(da.ones((0, 3)), 1, device="gpu")["Launch size"] == "no launch"


def test_the_bytes_of_a_result_count_its_groups():
    result = mgreduce.stats_by(lazy(), np.arange(len(VOLUME)) % 3, "sum", 0)["sum"]
    [sent] = re.findall(r"^Bytes sent: (.*)$", mgreduce.explain(result), re.MULTILINE)
    assert sizes(sent)[-1] == result.nbytes


def test_resident_chunks():
    with connected(2) as client:
        x = scattered(client, [0] * 32 + [1] * 32)
        for axis, partial_bytes in (0, 12 * 16 * 8), (1, 0):
            lines = explained(x, axis)
            assert lines["Route"].startswith("direct") and lines["Tasks"].startswith("none")
            assert sizes(lines["Bytes sent"]) == [0, 2 * partial_bytes or VOLUME.sum(axis).nbytes]
            with dask.config.set({"mgreduce.direct": False}):
                lines = explained(x, axis)
            assert lines["Route"].startswith("graph")
            assert lines["Chunks"] == "64, resident on 2 worker(s)"
            assert first_number(lines["Tasks"]) == added_tasks(mgreduce.sum(x, axis), x).total()
            assert sizes(lines["Bytes sent"]) == [partial_bytes, VOLUME.sum(axis).nbytes]
        for one in scattered(client, [1], chunks=-1), persisted(mgreduce.sum(x)):
            assert explained(one)["Chunks"] == "1, resident on 1 worker(s)"


@pytest.mark.parametrize(
    ("shape", "axis", "method"),
    [
        ((64, 64), None, "everything reduced"),
        ((64, 4096), 1, "long rows"),
        ((4096, 3), 1, "short rows"),
        ((8, 4096), 0, "columns"),
        ((16, 64, 256), (0, 2), "alternating axes"),
    ],
)
def test_it_names_the_kernel_and_the_launch(dry_gpu, shape, axis, method):
    x = dry_gpu.empty(shape, "f4")
    lines = explained(x, axis)
    assert not dry_gpu.launches
    assert lines["Device"] == "the GPU that holds the data"
    assert lines["Kernel"].startswith(method)
    mgreduce.sum(x, axis)
    assert f"of {np.prod(dry_gpu.launches[0].block)} threads" in lines["Launch size"]
    if not lines["Launch size"].startswith("about"):
        assert first_number(lines["Launch size"]) == np.prod(dry_gpu.launches[0].grid)


def test_host_data_bound_for_a_gpu_needs_none_to_be_explained():
    for x in VOLUME, lazy():
        assert "pinned buffers" in explained(x, 0, device="gpu")["Device"]
    with pytest.raises(ValueError, match="not 'cuda'"):
        mgreduce.explain(VOLUME, device="cuda")
