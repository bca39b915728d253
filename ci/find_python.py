"""Prints the path of this machine's oldest or newest Python among those that mgreduce allows."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
# Pre-releases and other implementations lack the dependencies' wheels.
PRINT_VERSION = """
import ensurepip, sys, sysconfig
assert sys.implementation.name == "cpython" and sys.version_info.releaselevel == "final"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(*sys.version_info[:3])
"""


def candidates() -> list[Path]:
    """pyenv's shims on the PATH run only the selected version, so its folders are searched too."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*sorted(pyenv.glob("versions/*/bin")), *map(Path, os.get_exec_path())]
    paths = [path for folder in folders for path in sorted(folder.glob("python3*"))]
    return [path for path in paths if re.fullmatch(r"python3(\.\d+)?", path.name)]


def version_of(python: Path) -> tuple[int, ...]:
    """Empty if it doesn't run, or can't make a virtual environment for the tests."""
    try:
        printed = subprocess.check_output([python, "-c", PRINT_VERSION], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ()
    return tuple(map(int, printed.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["oldest", "newest"])
    choose = min if parser.parse_args().which == "oldest" else max
    [floor] = re.findall(r'requires-python = ">=([\d.]+)"', PROJECT.read_text("utf-8"))
    least = tuple(map(int, floor.split(".")))
    versions = {path: version_of(path) for path in candidates()}
    if not (allowed := [path for path, version in versions.items() if version >= least]):
        sys.exit(f"No Python {floor} or later was found on the PATH or in pyenv.")
    print(choose(allowed, key=versions.__getitem__))


if __name__ == "__main__":
    main()
