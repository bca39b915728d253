"""Which paths an output may take."""

from collections.abc import Collection
from pathlib import Path

from mgreduce._files.formats.tiff.folder import SUFFIXES as TIFF_SUFFIXES
from mgreduce._files.formats.zarr.reader import is_zarr
from mgreduce._files.writers.errors import OutputError


def check_not_an_input(target: Path, inputs: Collection[Path]) -> None:
    """Files are compared by identity, since links and letter case give one file many names."""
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
