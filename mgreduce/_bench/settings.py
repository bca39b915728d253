"""What each benchmark can be asked for. Light to import, since the command line reads it.

A field is filled from the option of the same name, and recorded under that name in the JSON.
"""

import os
from dataclasses import dataclass

PEERS = ("cupy", "torch", "jax")
KERNELS_SUITES = (
    "sum",
    "everyday",
    "random",
    "family",
    "multi",
    "expression",
    "groups",
    "quantiles",
    "reproducible",
    "table",
    "overhead",
    "cpu",
)

# The largest volume takes 32 GiB at full size, and 512 MiB at a quarter of each length.
DASK_SHRINK = {"gpu": 1, "cpu": 4}
FILES_SIZE = "4GiB"


@dataclass(frozen=True)
class KernelsSettings:
    suites: tuple[str, ...] = KERNELS_SUITES
    peers: tuple[str, ...] | None = None  # None is every peer that is installed.
    random_peers: bool = False  # Off by default: the peers compile anew for most drawn cases.
    seed: int = 0
    count: int = 36  # Enough for every statistic to come up.
    match: tuple[str, ...] = ()  # Keeps the cases whose name has one of these.


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    suites: tuple[str, ...] = ()
    workers: str = "gpu"
    protocol: str = "tcp"
    repeats: int = 5

    @property
    def on_gpu(self) -> bool:
        return self.workers != "cpu"


@dataclass(frozen=True, kw_only=True)
class DaskSettings(ClusterSettings):
    suites: tuple[str, ...] = (
        "resident",
        "growth",
        "file",
        "stats",
        "pipelines",
        "groups",
        "quantiles",
    )
    shrink: int  # Divides every length. The numbers of chunks stay.
    max_chunks: int | None = None


@dataclass(frozen=True, kw_only=True)
class ScalingSettings(ClusterSettings):
    suites: tuple[str, ...] = ("strong", "weak")
    size: int  # The bytes of the strong-scaling volume.
    weak_size: int  # Those of each worker's part in weak scaling.
    gpus: tuple[int, ...] = (1,)  # In rising order.

    def devices(self, workers: int) -> int:
        """How many read side by side."""
        return {"gpu": workers, "shared": 1, "cpu": min(workers, os.cpu_count() or 1)}[self.workers]


@dataclass(frozen=True, kw_only=True)
class FilesSettings(ClusterSettings):
    suites: tuple[str, ...] = ("speed", "memory", "decoding", "command")
    repeats: int = 3
    size: int  # The bytes of each file. The memory suite adds one of a tenth of that.
    formats: tuple[str, ...] = ("zarr", "hdf5", "tiff", "npy")
