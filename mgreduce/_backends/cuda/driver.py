"""The installed driver and cards, and which of mgreduce's extras suits them.

NVML comes with the driver, so it sees cards that no Python package is installed for. Unlike
cuInit, it neither freezes CUDA_VISIBLE_DEVICES nor makes a later fork unsafe.

NVML numbers cards by their bus, and CUDA by default puts the fastest first. Users mean CUDA's.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

# Kernels take their arguments as __grid_constant__, which older cards lack.
OLDEST_ARCHITECTURE = 70
_OLDEST_IN_CUDA_13 = 75
_TEXT_BYTES = 96
_PATIENCE_SECONDS = 60
_PRINT_CUDAS_ORDER = """
import ctypes, os, uuid
cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
count, device, identity = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0)
cuda.cuDeviceGetCount(ctypes.byref(count))
for number in range(count.value):
    cuda.cuDeviceGet(ctypes.byref(device), number)
    cuda.cuDeviceGetUuid(identity, device)
    print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
"""


class Card(NamedTuple):
    """One GPU. A field is None if the driver won't tell it, as in some containers."""

    name: str | None = None
    memory: int | None = None
    architecture: int | None = None  # 90 for compute capability 9.0
    uuid: str | None = None


class Driver(NamedTuple):
    version: str | None
    cuda: tuple[int, int] | None  # the newest that it supports
    cards: list[Card]  # in NVML's order


def find_driver() -> Driver | str:
    """The driver, or why there is none."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    if status := nvml.nvmlInit_v2():
        return f"the NVIDIA driver doesn't start (NVML error {status}): check nvidia-smi"
    try:
        cuda = _number(nvml.nvmlSystemGetCudaDriverVersion)
        return Driver(
            _text(nvml.nvmlSystemGetDriverVersion),
            (cuda // 1000, cuda % 1000 // 10) if cuda else None,
            [_card(nvml, index) for index in range(_number(nvml.nvmlDeviceGetCount_v2) or 0)],
        )
    finally:
        nvml.nvmlShutdown()


def installed_cards() -> list[Card]:
    """The cards in CUDA's order, which the numbers in ``CUDA_VISIBLE_DEVICES`` follow."""
    driver = find_driver()
    cards = [] if isinstance(driver, str) else driver.cards
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.name for c in cards}) < 2:
        return cards
    places: dict[str | None, int] = {uuid: n for n, uuid in enumerate(_uuids_in_cudas_order())}
    # Where CUDA doesn't answer, the newest card is the best guess at the fastest.
    return sorted(cards, key=lambda c: (places.get(c.uuid, len(places)), -(c.architecture or 0)))


@cache
def _uuids_in_cudas_order() -> list[str]:
    """Asks CUDA from another process, so that it stays uninitialised in this one."""
    unmasked = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _PRINT_CUDAS_ORDER]
    try:
        return subprocess.check_output(
            command, env=unmasked, stderr=subprocess.DEVNULL, text=True, timeout=_PATIENCE_SECONDS
        ).split()
    except (OSError, subprocess.SubprocessError):
        return []


def card_named(gpu: str) -> Card:
    """The card that one of `visible_gpus` stands for. CUDA takes any start of a UUID."""
    cards = installed_cards()
    if gpu.isdecimal():
        return cards[int(gpu)]
    return next((card for card in cards if (card.uuid or "").startswith(gpu)), Card())


def numberings_agree() -> bool:
    """Whether CUDA and NVML give each card the same number."""
    driver = find_driver()
    return isinstance(driver, str) or driver.cards == installed_cards()


def visible_gpus(selection: str | Sequence[int | str] | None = None) -> list[str]:
    """The indices or UUIDs of the GPUs in `selection`, by default ``CUDA_VISIBLE_DEVICES``."""
    installed = [str(index) for index in range(len(installed_cards()))]
    if selection is None:
        selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not installed:
        return installed
    entries = selection.split(",") if isinstance(selection, str) else selection
    visible: list[str] = []
    for entry in (str(entry).strip() for entry in entries):
        # CUDA ignores everything from the first entry that names no device, such as -1.
        if entry not in installed and not entry.startswith(("GPU-", "MIG-")):
            break
        if entry not in visible:
            visible.append(entry)
    return visible


def why_too_old(architecture: int | None) -> str | None:
    if architecture is None or architecture >= OLDEST_ARCHITECTURE:
        return None
    return (
        f"mgreduce needs a GPU of compute capability {OLDEST_ARCHITECTURE / 10} or more, and this "
        f"one has {architecture / 10}"
    )


def install_advice(extra: str = "cuda") -> str:
    """How to get the version of an extra that works with this machine's driver and cards."""
    driver = find_driver()
    if isinstance(driver, str):
        driver = Driver(None, None, [])
    known = [card.architecture for card in driver.cards if card.architecture]
    if known and (reason := why_too_old(max(known))):
        return f"no package helps: {reason}"
    cuda = driver.cuda[0] if driver.cuda else 13
    if cuda < 12:
        return "first update the driver, to one for CUDA 12 or later"
    dropped = any(OLDEST_ARCHITECTURE <= number < _OLDEST_IN_CUDA_13 for number in known)
    return f'run pip install "mgreduce[{extra}{12 if cuda == 12 or dropped else 13}]"'


def _card(nvml: ctypes.CDLL, index: int) -> Card:
    handle = ctypes.c_void_p()
    if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle)):
        return Card()
    memory = (ctypes.c_ulonglong * 3)()  # Total, free and used.
    no_memory = nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    major, minor = ctypes.c_int(), ctypes.c_int()
    no_capability = nvml.nvmlDeviceGetCudaComputeCapability(
        handle, ctypes.pointer(major), ctypes.pointer(minor)
    )
    return Card(
        _text(nvml.nvmlDeviceGetName, handle),
        None if no_memory else memory[0],
        None if no_capability else 10 * major.value + minor.value,
        _text(nvml.nvmlDeviceGetUUID, handle),
    )


def _text(query: Callable[..., int], *arguments: Any) -> str | None:
    buffer = ctypes.create_string_buffer(_TEXT_BYTES)
    return None if query(*arguments, buffer, _TEXT_BYTES) else buffer.value.decode(errors="replace")


def _number(query: Callable[..., int]) -> int | None:
    number = ctypes.c_int()
    return None if query(ctypes.pointer(number)) else number.value
