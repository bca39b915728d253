"""Makes an output appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mgreduce._files.writers.destination import check_replaceable
from mgreduce._files.writers.errors import OutputError
from mgreduce._files.writers.signals import uninterrupted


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
    """Some file systems report a full disk only now, and a crash must not leave a hollow file."""
    for path in draft.rglob("*") if draft.is_dir() else [draft]:
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _swap(draft: Path, target: Path) -> None:
    """No rename replaces a folder, so the old one steps aside, where no cleanup will touch it."""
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
