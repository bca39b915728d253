"""Behaviour of Dask and CuPy that the code leans on. A failure here explains one elsewhere."""

import ast
import pickle
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, default_client, get_worker, wait

import mgreduce
from mgreduce._backends.cuda import compile as compiler

ROOT = Path(__file__).parents[1]


class TestVersions:
    @pytest.fixture
    def project(self):
        return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def test_dask_has_a_floor_and_is_left_for_dask_cuda_to_pin(self, project):
        wanted = [r for r in project["dependencies"] if r.startswith(("dask", "distributed"))]
        assert re.fullmatch(r"dask\[array\]>=([\d.]+) distributed>=\1", " ".join(wanted))

    @pytest.mark.parametrize("cuda", [12, 13])
    def test_gpu_extra_is_complete(self, project, cuda):
        names = {re.split("[<=>]", r)[0] for r in project["optional-dependencies"][f"cuda{cuda}"]}
        assert names >= {f"cupy-cuda{cuda}x[ctk]", f"dask-cuda[cu{cuda}]", f"numba-cuda[cu{cuda}]"}

    def test_only_compat_touches_dasks_internals(self):
        private = {"_meta", "_chunks", "layers", "__dask_optimize__", "__dask_layers__"}

        def touches(node, its_attributes):
            if isinstance(node, ast.ImportFrom):
                return re.match(r"(dask|distributed|dask_cuda)(\.\w+)*\._", node.module)
            if isinstance(node, ast.Attribute):
                return node.attr in private - its_attributes

        def is_user(path):
            nodes = [*ast.walk(ast.parse(path.read_text()))]
            attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
            of_self = {node.attr for node in attributes if getattr(node.value, "id", "") == "self"}
            return any(touches(node, of_self) for node in nodes)

        paths = Path(mgreduce.__file__).parent.rglob("*.py")
        assert {path.parent.name for path in paths if is_user(path)} == {"_compat"}


class TestNvrtc:
    SOURCE = 'extern "C" __global__ void scale(float* x) { x[0] = x[1] * x[2] + x[3]; }'

    @pytest.fixture
    def nvrtc(self):
        nvrtc = pytest.importorskip("cupy").cuda.nvrtc
        try:
            nvrtc.getVersion()
        except (ImportError, OSError, RuntimeError):
            pytest.skip("needs the NVRTC library")
        return nvrtc

    def build(self, nvrtc, options, product):
        program = nvrtc.createProgram(self.SOURCE, "scale.cu", [], [])
        try:
            nvrtc.compileProgram(program, [*options, "--gpu-architecture=sm_75"])
            return bytes(product(program))
        finally:
            nvrtc.destroyProgram(program)

    def test_direct_call_keeps_subnormals_and_rounds_each_step(self, nvrtc):
        ours = self.build(nvrtc, compiler.OPTIONS, nvrtc.getPTX)
        flushing = self.build(nvrtc, ["--ftz=true"], nvrtc.getPTX)
        assert b".ftz" in flushing and b"fma." in flushing
        assert b".ftz" not in ours and b"fma." not in ours

    def test_sm_70_is_refused_from_cuda_13_on(self, nvrtc):
        assert (70 in nvrtc.getSupportedArchs()) == (nvrtc.getVersion() < (13, 0))


class TestDaskArrays:
    @pytest.mark.parametrize("meta", [None, np.empty(0)], ids=["without meta", "with meta"])
    def test_chunk_function_runs_on_the_client_unless_given_meta(self, meta):
        seen = []
        da.ones(4, chunks=2).map_blocks(lambda chunk: seen.append(chunk) or chunk, meta=meta)
        assert bool(seen) == (meta is None)

    def test_selection_gives_unknown_sizes_and_empty_chunks(self):
        values = da.arange(6, chunks=3)
        chosen = values[values > 3]
        assert np.isnan(chosen.chunks).all()
        assert [len(chunk) for chunk in dask.compute(*chosen.to_delayed())] == [0, 2]

    def test_compute_keeps_the_order_of_kinds_that_are_side_by_side(self):
        values = da.arange(5)
        assert dask.compute(values.max(), values.sum(), dask.delayed(abs)(-1)) == (4, 10, 1)

    def test_declared_dtype_is_not_checked(self):
        array = da.from_delayed(dask.delayed(np.full)(2, 0.5), (2,), "i2")
        assert (array.dtype, array.compute().dtype) == ("i2", "f8")

    def test_memory_map_travels_in_the_graph_and_a_volume_does_not(self, tmp_path):
        path = tmp_path / "line.npy"
        np.save(path, np.arange(10**5))
        mapped, opened = da.from_array(np.load(path, mmap_mode="r")), mgreduce.open_volume(path)
        assert len(pickle.dumps(mapped.dask)) > mapped.nbytes > 10 * len(pickle.dumps(opened.dask))

    @pytest.mark.parametrize("find", [get_worker, default_client])
    def test_no_cluster_is_a_value_error(self, find):
        with pytest.raises(ValueError):
            find()


class TestDistributed:
    @pytest.fixture
    def client(self):
        options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
        with (
            mgreduce.local_cluster(
                device="cpu", processes=False, preload=["colorsys"], **options
            ) as cluster,
            Client(cluster) as client,
        ):
            yield client

    def test_worker_names_its_preloads(self, client):
        names = client.submit(lambda: [preload.name for preload in get_worker().preloads])
        assert "colorsys" in names.result(30)

    def test_live_key_is_reused_whatever_its_task(self, client):
        first = client.submit(abs, -1, key="same")
        wait(first, 30)
        assert client.submit(abs, -2, key="same").result(30) == 1

    def test_lost_worker_takes_scattered_data_and_stalls_only_strict_tasks(self, client):
        lost = client.cluster.workers[0]
        only = [lost.address]
        scattered = client.scatter(np.arange(3), workers=only)
        client.sync(lost.close)
        deadline = time.monotonic() + 30
        while scattered.status == "finished" and time.monotonic() < deadline:
            time.sleep(0.01)
        assert scattered.status in ("lost", "cancelled")

        strict = client.submit(abs, -1, workers=only)
        assert client.submit(abs, -2, workers=only, allow_other_workers=True).result(30) == 2
        assert client.cluster.scheduler.tasks[strict.key].state == "no-worker"


def test_a_worker_that_has_only_read_a_file_can_receive_small_masked_integers(tmp_path):
    """Dask alone can't: NumPy's default fill value doesn't fit 8 or 16 bits."""
    np.save(tmp_path / "a.npy", np.ones(3))
    tasks = pickle.dumps(dict(mgreduce.open_volume(tmp_path / "a.npy").dask))
    script = """
import pickle, sys, numpy as np
from distributed.protocol import deserialize, serialize
pickle.load(sys.stdin.buffer)
print(deserialize(*serialize(np.ma.masked_array(np.uint8([1, 2]), [0, 1]))).sum())
"""
    done = subprocess.run([sys.executable, "-c", script], input=tasks, capture_output=True)
    assert done.stdout.split() == [b"1"], done.stderr
