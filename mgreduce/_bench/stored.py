"""A volume in a temporary file, and its reduction from there beside dask.array's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.array as da
from dask.utils import format_bytes
from distributed import Client

import mgreduce
from mgreduce._bench.comparison import Case, Comparison, compare
from mgreduce._bench.errors import BenchmarkError, one_line
from mgreduce._bench.formats import FORMATS, open_with_dask
from mgreduce._bench.report import OURS
from mgreduce._bench.volumes import Volume

_PEER_REPEATS = 3


@contextmanager
def temporary_path(format_name: str, nbytes: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mgreduce-bench-") as folder:
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise BenchmarkError(
                f"{Path(folder).parent} has {format_bytes(free)} free, and the file takes "
                f"{format_bytes(nbytes)}. Choose a smaller size, or set TMPDIR."
            )
        yield Path(folder, "volume").with_suffix(FORMATS[format_name].suffix)


@contextmanager
def temporary_file(format_name: str, volume: Volume) -> Iterator[Path]:
    """`volume` in a file that has just been written, and so is in the page cache."""
    with temporary_path(format_name, volume.nbytes) as path:
        FORMATS[format_name].write(path, volume)
        yield path


def compare_on_file(
    client: Client,
    format_name: str,
    path: Path,
    volume: Volume,
    reductions: tuple[Callable[[da.Array], Any], Callable[[da.Array], Any]],
    exact: Any,
    repeats: int,
    on_gpu: bool,
) -> Comparison:
    """Time our reduction and dask.array's, in that order in `reductions`, opening included."""
    ours, theirs = reductions
    opened = mgreduce.open_volume(path)
    return compare(
        client,
        _case(format_name, volume, opened.npartitions),
        lambda: ours(mgreduce.open_volume(path)),
        lambda: theirs(open_with_dask(FORMATS[format_name], path, opened, on_gpu)),
        exact,
        repeats,
        _PEER_REPEATS,
    )


def failed_on_file(format_name: str, volume: Volume, error: Exception) -> Comparison:
    return Comparison(_case(format_name, volume, None), errors={OURS: one_line(error)})


def _case(format_name: str, volume: Volume, chunks: int | None) -> Case:
    name = f"{format_name}, {volume}, {format_bytes(volume.nbytes)}"
    return Case(name, volume.shape, volume.nbytes, chunks)
