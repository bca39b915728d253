"""Runs the `mgreduce` command inside the test's process."""

import contextlib
import io
import json
import re
from typing import NamedTuple

import dask

from mgreduce._cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments, chunk_size="128MiB"):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        dask.config.set({"array.chunk-size": chunk_size}),
    ):
        status = main(list(map(str, arguments)))
    return Finished(status, out.getvalue(), err.getvalue())


def reduce(path, flags="", *more, **options):
    """What a command that must succeed prints."""
    finished = run("reduce", path, *flags.split(), *more, **options)
    assert finished.status == 0, finished.err
    return finished.out


def reduce_to_json(path, flags="", *more, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(reduce(path, flags, *more, "--json", **options), parse_constant=refuse)


def refusal(path, flags="", *more, **options):
    """The one line of a command that must fail."""
    finished = run("reduce", path, *flags.split(), *more, **options)
    assert (finished.status, finished.out) == (1, "")
    assert re.fullmatch(r"mgreduce: error: [^\n\x1b]+\n", finished.err)
    return finished.err
