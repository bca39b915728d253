"""What the tests of `mgreduce bench` share: the command, and NumPy in the place of CuPy."""

import json
from types import SimpleNamespace

import numpy as np

from mgreduce._bench import machine
from mgreduce._cli import main


def run_command(*arguments):
    return main(["bench", *map(str, arguments)])


def suites_of(capsys):
    return json.loads(capsys.readouterr().out)["suites"]


def verdicts_of(suite):
    return [target["met"] for target in suite["targets"]]


class _NumpyAsCupy:
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            getDeviceCount=lambda: 2, getDeviceProperties=lambda _: {"name": b"a stand-in"}
        ),
        Device=lambda: SimpleNamespace(id=0, mem_info=(0, 2**30)),
    )

    def get_default_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: None, total_bytes=lambda: 1000)

    def __getattr__(self, name):
        return getattr(np, name)


def pretend_to_have_gpus(monkeypatch):
    """The benchmarks then see two GPUs, whose arrays are NumPy's. The library sees none."""
    modules = {"numpy": np, "cupy": _NumpyAsCupy()}
    monkeypatch.setattr(machine, "importlib", SimpleNamespace(import_module=modules.get))
