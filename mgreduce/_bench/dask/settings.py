"""What a run can be asked for. Light to import, since the command line reads it."""

from dataclasses import dataclass

SUITES = ("resident", "growth", "file", "stats")
# The largest volume takes 32 GiB at full size, and 512 MiB at a quarter of each length.
DEFAULT_SHRINK = {"gpu": 1, "cpu": 4}


@dataclass(frozen=True)
class Settings:
    suites: tuple[str, ...] = SUITES
    workers: str = "gpu"
    shrink: int = 1  # Divides every length. The numbers of chunks stay.
    repeats: int = 5
    max_chunks: int | None = None

    @property
    def on_gpu(self) -> bool:
        return self.workers == "gpu"
