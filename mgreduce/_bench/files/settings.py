"""What a run can be asked for. Light to import, since the command line reads it."""

from dataclasses import dataclass

SUITES = ("speed", "memory")
FORMAT_NAMES = ("zarr", "hdf5", "tiff")
DEFAULT_SIZE = "4GiB"


@dataclass(frozen=True)
class Settings:
    size: int  # The bytes of each file. The memory suite adds one of a tenth of that.
    suites: tuple[str, ...] = SUITES
    formats: tuple[str, ...] = FORMAT_NAMES
    workers: str = "gpu"
    repeats: int = 3

    @property
    def on_gpu(self) -> bool:
        return self.workers == "gpu"
