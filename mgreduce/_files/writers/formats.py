"""Pick an output's writer by its name, and guard the writing."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dask.utils import format_bytes

from mgreduce._files.formats.choice import resolved
from mgreduce._files.writers import csv, json, netcdf, npy, png, tiff, zarr
from mgreduce._files.writers.errors import OutputError, UnsuitableFormatError
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put
from mgreduce._files.writers.staging import check_not_an_input, check_replaceable, staged


class OutputFormat(NamedTuple):
    # Takes a path and the layouts, and for PNG a style.
    # Entering refuses what the format cannot hold. Leaving without an error completes the file.
    write: Callable[..., AbstractContextManager[Put]]
    # The least room on disk that writing takes, as a multiple of the result's bytes.
    room: float
    is_folder: bool = False


FORMATS = {
    ".npy": OutputFormat(npy.write_npy, 1),
    ".npz": OutputFormat(npy.write_npz, 2),
    ".zarr": OutputFormat(zarr.write_zarr, 0, is_folder=True),
    ".nc": OutputFormat(netcdf.write_netcdf, 1),
    ".tif": OutputFormat(tiff.write_tiff, 0.5),
    ".tiff": OutputFormat(tiff.write_tiff, 0.5),
    ".csv": OutputFormat(csv.write_csv, 1),
    ".json": OutputFormat(json.write_json, 1),
    ".png": OutputFormat(png.write_png, 1),
}
SUFFIXES = tuple(FORMATS)


@contextmanager
def open_output(
    path: Path,
    layouts: Sequence[OutputLayout],
    inputs: Collection[Path],
    force: bool,
    style: png.PictureStyle,
) -> Iterator[Put]:
    """Opens an output, or raises if it is impossible. The file appears only on a clean exit."""
    if (format := FORMATS.get(path.suffix.lower())) is None:
        raise OutputError(f"{path} names no format: end it with one of {', '.join(SUFFIXES)}")
    target = resolved(path)
    with ExitStack() as stack:
        with _blamed_on(target):
            if not target.parent.is_dir():
                raise OutputError(f"{target} cannot be written: there is no folder {target.parent}")
            check_not_an_input(target, inputs)
            check_replaceable(target, format.is_folder, force)
            draft = stack.enter_context(staged(target, force))
            _check_room(target, int(format.room * sum(layout.nbytes for layout in layouts)))
            options = [style] if format.write is png.write_png else []
            write = stack.enter_context(format.write(draft, layouts, *options))

        def put(box: Box, blocks: Blocks) -> None:
            with _blamed_on(target):
                write(box, blocks)

        try:
            yield put
        except BaseException as error:
            # Closing the draft may fail too, which must not hide the first cause.
            with suppress(OSError):
                stack.__exit__(type(error), error, error.__traceback__)
            raise
        with _blamed_on(target):
            stack.close()


class _Rehearsal(Exception):
    """Raised inside an output, so that the output is discarded."""


def rehearse(output: AbstractContextManager[Put]) -> None:
    """Raises what opening the output would, and leaves nothing."""
    with suppress(_Rehearsal), output:
        raise _Rehearsal


def _check_room(target: Path, needed: int) -> None:
    disk = shutil.disk_usage(target.parent)
    # Some network file systems give 0 for everything.
    if disk.total and needed > disk.free:
        free = format_bytes(disk.free)
        raise OutputError(f"{target} needs {format_bytes(needed)}, and its disk has {free} free")


@contextmanager
def _blamed_on(target: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except (OSError, UnsuitableFormatError) as error:
        # The error's own text would name the hidden draft.
        cause = getattr(error, "strerror", None) or error
        raise OutputError(f"{target} cannot be written: {cause}") from error
