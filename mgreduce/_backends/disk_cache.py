"""Keeps compiled code on disk. A cache that is damaged or can't be written costs only time."""

import contextlib
import hashlib
import os
import uuid
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def package_files(pattern: str) -> dict[str, str]:
    """The text of each of the package's files that match `pattern`, by its bare name."""
    return {path.name: path.read_text("utf-8") for path in sorted(_PACKAGE.rglob(pattern))}


def folder() -> Path:
    if chosen := os.environ.get("MGREDUCE_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mgreduce"
    except RuntimeError:  # a user without a home, as in some containers
        return Path(os.devnull)


def path_for(identity: object, suffix: str) -> Path:
    """The file for some code. The `repr` of `identity` must show all that the code depends on."""
    return folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}{suffix}"


def read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        image, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        if hashlib.sha256(image).digest() == digest:
            return image
    return None


def write(path: Path, image: bytes) -> None:
    """Writes `image` and then its digest, which a loader ignores. A rename prevents races."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not from tempfile, whose files only their owner can read, whatever the umask.
        draft = path.with_name(f"draft-{uuid.uuid4().hex}")
        try:
            draft.write_bytes(image + hashlib.sha256(image).digest())
            draft.replace(path)
        finally:  # or every process would leave one on a full disk
            draft.unlink(missing_ok=True)
