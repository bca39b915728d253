"""Makes an output appear whole or not at all, and only where it destroys nothing unasked."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mgreduce._files.formats.tiff.folder import SUFFIXES as TIFF_SUFFIXES
from mgreduce._files.formats.zarr.reader import is_zarr
from mgreduce._files.writers.errors import OutputError
from mgreduce._files.writers.signals import uninterrupted


def check_not_an_input(target: Path, inputs: Collection[Path]) -> None:
    """Raises if the target would replace or join an input, under any link or letter case."""
    folders = {folder for source in inputs for folder in source.parents}
    if target.exists() and any(map(target.samefile, [*inputs, *folders])):
        raise OutputError(f"{target} holds the input, which is never replaced: write elsewhere")
    above = [folder for folder in target.parents if folder.exists()]
    for source in filter(Path.is_dir, inputs):
        if is_zarr(source) and any(map(source.samefile, above)):
            raise OutputError(f"{target} lies inside the input: write elsewhere")
        if target.suffix.lower() in TIFF_SUFFIXES and source.samefile(above[0]):
            raise OutputError(f"{target} would become a slice of the input: write elsewhere")


def check_replaceable(target: Path, is_folder: bool, force: bool) -> None:
    if not target.exists():
        return
    if target.is_dir():
        if not is_folder or not (is_zarr(target) or not any(target.iterdir())):
            raise OutputError(
                f"{target} is a folder, and even --force replaces only a Zarr folder, "
                "with another: write elsewhere"
            )
    elif not target.is_file():
        raise OutputError(f"{target} is not a regular file: write elsewhere")
    if not force:
        raise OutputError(f"{target} exists: add --force to replace it")


@contextmanager
def staged(target: Path, force: bool) -> Iterator[Path]:
    """A path to write a file or a folder at, which moves to `target` if the block succeeds."""
    with ExitStack() as cleanup:
        with uninterrupted():
            # Beside the target, because a rename cannot cross file systems.
            folder = Path(tempfile.mkdtemp(prefix=".mgreduce-partial-", dir=target.parent))
            cleanup.callback(_remove, folder)
        draft = folder / target.name
        yield draft
        _flush(draft)
        with uninterrupted():
            # Something may have appeared there in the meantime.
            check_replaceable(target, draft.is_dir(), force)
            if target.exists() and target.is_dir() == draft.is_dir():
                with suppress(OSError):  # Some file systems have no permissions.
                    shutil.copymode(target, draft)
            if draft.is_dir() and target.exists():
                _swap(draft, target)
            else:
                draft.replace(target)


def _flush(draft: Path) -> None:
    """Syncs the draft, since a full disk may show only now, and a crash could leave it empty."""
    for path in draft.rglob("*") if draft.is_dir() else [draft]:
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _swap(draft: Path, target: Path) -> None:
    """Replaces a folder, which no rename can. The old one first moves out of cleanup's reach."""
    aside = Path(tempfile.mkdtemp(prefix=".mgreduce-replaced-", dir=target.parent))
    old = aside / target.name
    try:
        target.rename(old)
        draft.rename(target)
    except OSError:
        if old.exists():
            try:
                old.rename(target)
            except OSError as error:
                raise OutputError(f"{target} cannot be replaced, and is now at {old}") from error
        with suppress(OSError):
            aside.rmdir()
        raise
    _remove(aside)


def _remove(folder: Path) -> None:
    with uninterrupted():
        shutil.rmtree(folder, ignore_errors=True)
