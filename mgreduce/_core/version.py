"""The version number, and a digest that tells apart two sources with the same number."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.1.0"


@cache
def exact_version() -> str:
    root, digest = Path(__file__).parents[1], hashlib.blake2b(digest_size=4)
    for path in sorted(root.glob("_*/**/[a-z]*.*"), key=Path.as_posix):
        if path.suffix in (".py", ".cuh", ".h"):
            digest.update(path.read_text("utf-8").encode())  # as text, for any line endings
    return f"{__version__}+{digest.hexdigest()}"
