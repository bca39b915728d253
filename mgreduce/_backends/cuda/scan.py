"""Plans and launches the scans of arrays that are on a GPU."""

from collections.abc import Sequence

from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.scans import Stretch
from mgreduce._core.request import Array, Request


def suits_kernel(request: Request) -> bool:
    return len(request.operands) <= 4 and len(request.nodes) <= 16


def scan_whole(
    gpu: Gpu, request: Request, arrays: Sequence[Array], stretch: Stretch, carry: Array | None
) -> list[Array]:
    raise NotImplementedError
