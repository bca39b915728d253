"""What a run can be asked for. Light to import, since the command line reads it."""

from dataclasses import dataclass

SUITES = ("sum", "random", "family", "multi", "reproducible", "table", "overhead", "cpu")
PEERS = ("cupy", "torch", "jax")


@dataclass(frozen=True)
class Settings:
    suites: tuple[str, ...] = SUITES
    peers: tuple[str, ...] | None = None  # None is every peer that is installed.
    random_peers: bool = False  # Off by default: the peers compile anew for most drawn cases.
    seed: int = 0
    count: int = 30
    match: tuple[str, ...] = ()  # Keeps the large cases whose name has one of these.
