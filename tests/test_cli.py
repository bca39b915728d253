"""The `mgreduce` command and its demo."""

import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import mgreduce
from mgreduce._bench.volumes import Volume
from mgreduce._cli import demo, main


def run_command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "mgreduce", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def verdicts(output):
    return dict(re.findall(r"^ *(all|\d) +[\d.]+ +[\d.]+ +(\w+)$", output, re.MULTILINE))


@pytest.fixture
def threaded_cluster(monkeypatch):
    monkeypatch.setattr(mgreduce, "local_cluster", partial(mgreduce.local_cluster, processes=False))


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mgreduce {mgreduce.__version__}\n"


@pytest.mark.parametrize("arguments", [["--help"], ["reduce", "--help"]])
def test_help_waits_for_no_dask_array(arguments):
    finished = run_command(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\S+)$", finished.stderr, re.MULTILINE))
    assert finished.stdout.startswith("usage: mgreduce")
    assert "argparse" in imported
    assert not imported & {"dask.array.core", "distributed"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required: COMMAND"),
        (["add"], "demo.*bench"),
        (["demo", "--size", "0"], "from 1 to 8192"),
        (["demo", "--size", "big"], "from 1 to 8192"),
        (["demo", "--device", "tpu"], "invalid choice"),
    ],
)
def test_usage_errors(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.search(complaint, capsys.readouterr().err)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_demo(device):
    finished = run_command("demo", "--size", "45", "--device", device)
    assert finished.returncode == 0, finished.stderr
    assert ("Device: CPU" in finished.stdout) == (device == "cpu")
    assert "GB/s" in finished.stdout
    assert verdicts(finished.stdout) == {"all": "ok", "0": "ok", "1": "ok", "2": "ok"}


def test_demo_fails_on_a_wrong_sum(threaded_cluster, monkeypatch, capsys):
    right_sum = mgreduce.sum

    def wrong_on_axis_1(volume, axis):
        return right_sum(volume, axis=axis) * np.float32(1.000001 if axis == 1 else 1)

    monkeypatch.setattr(mgreduce, "sum", wrong_on_axis_1)
    assert main(["demo", "--size", "9", "--device", "cpu"]) == 1
    output = capsys.readouterr()
    assert verdicts(output.out) == {"all": "ok", "0": "ok", "1": "WRONG", "2": "ok"}
    assert "from the exact value" in output.err


def test_demo_refuses_a_volume_beyond_memory(threaded_cluster, monkeypatch, capsys):
    monkeypatch.setattr(
        mgreduce, "local_cluster", partial(mgreduce.local_cluster, memory_limit="100GB")
    )
    assert main(["demo", "--size", "8192", "--device", "cpu"]) == 1
    assert "choose a smaller --size" in capsys.readouterr().err


@pytest.mark.parametrize("axis", demo.AXES)
def test_closed_form_matches_summing_the_volume(axis):
    volume = Volume((5, 5, 5))
    values = volume[(slice(None),) * 3].astype(np.int64)
    exact = volume.exact_sum(None if axis is None else (axis,))
    np.testing.assert_array_equal(exact, values.sum(axis))


def test_missing_gpu_is_one_line():
    finished = run_command("demo", "--device", "gpu", CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 1
    assert re.fullmatch(r"mgreduce: error: .*GPU.*\n", finished.stderr)


def test_interrupt_is_one_line(monkeypatch, capsys):
    def interrupted(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "run", interrupted)
    assert main(["demo"]) == 130
    assert capsys.readouterr().err == "mgreduce: interrupted\n"
