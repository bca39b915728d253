"""Each format's library, imported only when a file needs it."""

import importlib
from pathlib import Path
from typing import Any

from mgreduce._files.errors import printable


def import_for(path: Path | str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{printable(path)} needs {module.partition('.')[0]}, which is not installed: "
            'run pip install "mgreduce[files]"',
            name=error.name,
        ) from error
