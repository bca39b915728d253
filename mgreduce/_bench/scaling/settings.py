"""What a run can be asked for. Light to import, since the command line reads it."""

from dataclasses import dataclass

SUITES = ("strong", "weak")
# Workers that share a GPU must fit the whole of the largest weak-scaling volume into it.
DEFAULT_SIZE = {"gpu": "8GiB", "shared": "4GiB", "cpu": "16MiB"}


@dataclass(frozen=True)
class Settings:
    size: int  # The bytes of the strong-scaling volume, and of each worker's in weak scaling.
    gpus: tuple[int, ...] = (1,)  # In rising order.
    suites: tuple[str, ...] = SUITES
    workers: str = "gpu"
    repeats: int = 5

    @property
    def on_gpu(self) -> bool:
        return self.workers != "cpu"
