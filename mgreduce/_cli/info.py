"""`mgreduce info`: what this machine has and lacks, or what a file holds."""

import argparse
import os
import platform
from importlib import metadata

from dask.system import CPU_COUNT
from dask.utils import format_bytes

import mgreduce
from mgreduce._backends.compiled.describe import describe_path
from mgreduce._backends.cuda.driver import (
    Card,
    Driver,
    find_driver,
    install_advice,
    installed_cards,
    visible_gpus,
)
from mgreduce._cli.errors import CommandError, opening_file
from mgreduce._cli.inputs import input_options
from mgreduce._files.writers.text import aligned

PACKAGES = {
    "core": ("numpy", "dask", "distributed"),
    "cuda": ("cupy", "dask-cuda", "numba-cuda"),
    "nvcomp": ("libnvcomp",),
    "files": (
        *("h5py", "hdf5plugin", "imagecodecs", "matplotlib", "mrcfile", "netCDF4"),
        *("nibabel", "numcodecs", "pillow", "tenacity", "tifffile", "zarr"),
    ),
    "xarray": ("xarray",),
}
OTHER_NAMES = {"cupy": ("cupy-cuda13x", "cupy-cuda12x")}
OTHER_NAMES["libnvcomp"] = ("nvidia-libnvcomp-cu13", "nvidia-libnvcomp-cu12")


def run(arguments: argparse.Namespace) -> None:
    if arguments.files:
        with opening_file():
            description = mgreduce.describe(arguments.files, **input_options(arguments))
        print(description)
    elif any(input_options(arguments).values()):
        raise CommandError("these flags say how to read a FILE, and none is given")
    else:
        print(_describe_machine(), end="")


def _describe_machine() -> str:
    """A table of the GPUs and packages. No package is imported, so a broken one is harmless."""
    driver = find_driver()
    versions = {name: _version(name) for names in PACKAGES.values() for name in names}
    rows = [
        ("mgreduce", mgreduce.__version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("CPU cores", str(CPU_COUNT)),
        ("CPU path", describe_path()),
        *_gpu_rows(driver),
        ("", ""),
        *((name, version or "missing") for name, version in versions.items()),
    ]
    advice = []
    for group, names in PACKAGES.items():
        if missing := [name for name in names if not versions[name]]:
            advice.append(f"Missing {', '.join(missing)}: {_remedy(group, driver)}\n")
    return aligned(rows) + "\n" + ("".join(advice) or "No package is missing.\n")


def _gpu_rows(driver: Driver | str) -> list[tuple[str, str]]:
    if isinstance(driver, str):
        return [("GPUs", f"none: {driver}")]
    cuda = ", for CUDA up to {}.{}".format(*driver.cuda) if driver.cuda else ""
    rows = [("Driver", f"{driver.version or 'unknown'}{cuda}")]
    rows += [(f"GPU {index}", _gpu_text(gpu)) for index, gpu in enumerate(installed_cards())]
    if not driver.cards:
        rows.append(("GPUs", "none"))
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        rows.append(
            ("Visible GPUs", f"{', '.join(visible_gpus()) or 'none'} (CUDA_VISIBLE_DEVICES)")
        )
    return rows


def _gpu_text(gpu: Card) -> str:
    facts = [gpu.name or "unknown"]
    if gpu.memory:
        facts.append(format_bytes(gpu.memory))
    if gpu.architecture:
        facts.append(f"compute capability {gpu.architecture / 10}")
    return ", ".join(facts)


def _version(name: str) -> str | None:
    for candidate in (name, *OTHER_NAMES.get(name, ())):
        try:
            version = metadata.version(candidate)
        except metadata.PackageNotFoundError:
            continue
        return version if candidate == name else f"{version} ({candidate})"
    return None


def _remedy(group: str, driver: Driver | str) -> str:
    if group == "core":
        return "run pip install mgreduce"
    if group not in ("cuda", "nvcomp"):
        return f'run pip install "mgreduce[{group}]"'
    if isinstance(driver, str) or not driver.cards:
        return "not needed without a GPU"
    purpose = "only --decode gpu needs it: " if group == "nvcomp" else ""
    return purpose + install_advice(group)
