"""`--rolling`: a window that slides along axes, and gives a result for each element."""

import argparse
from collections.abc import Sequence
from math import prod

import dask.array as da

from mgreduce._api.rolling_axes import Side, rolling_along
from mgreduce._api.table import look_up
from mgreduce._cli.analyses.meanings import result_attributes
from mgreduce._cli.errors import CommandError
from mgreduce._cli.region import Region, attributes_of


class RollingWindow:
    def __init__(self, arguments: argparse.Namespace, region: Region) -> None:
        self._arguments, self._region = arguments, region
        self._sides: dict[int, Side] = {}  # by the file's number for the axis
        for number, length in region.window_lengths("--rolling", arguments.rolling, "5"):
            flag, size = f"--rolling {region.name(number)}={length}", len(region.indices(number))
            if length > size and arguments.min_count is None:
                raise CommandError(
                    f"{flag} is longer than that axis, of length {size:,}, so no window is full: "
                    "shorten it, or give --min-count"
                )
            self._sides[number] = Side(length, arguments.center)
        size = prod(side.length for side in self._sides.values())
        self._min_count = arguments.min_count or size
        if self._min_count > size:
            raise CommandError(
                f"--min-count is {self._min_count}, and a window holds only {size:,}"
            )

    def statistic(self, name: str, array: da.Array, device: str = "auto") -> da.Array:
        """The statistic of each window of `array`, which is the region's or a stand-in for it."""
        sides = {self._region.numbers.index(n): side for n, side in self._sides.items()}
        ddof, reproducible = ddof_for(self._arguments, [name]), self._arguments.reproducible
        options = {"ddof": ddof, "reproducible": reproducible, "device": device}
        return rolling_along(array, name, sides, self._min_count, **options)

    def attributes(self, name: str) -> dict[str, str]:
        region, lengths = self._region, " by ".join(str(s.length) for s in self._sides.values())
        remark = f"{'centred' if self._arguments.center else 'trailing'} window of {lengths}"
        over = [region.name(number) for number in self._sides]
        given = attributes_of(region.volume)
        attributes = result_attributes(name, region.volume.name, given, over, [remark])
        return attributes | {"long_name": f"rolling {attributes['long_name']}"}


def ddof_for(arguments: argparse.Namespace, names: Sequence[str]) -> int:
    """The `ddof` to compute `names` with, which is 0 if `--ddof` is meant for other statistics.

    If none of the command's statistics takes it, it is passed on, so that the call refuses it.
    """
    every = filter(None, [*arguments.stat, arguments.rolling_stat])
    takers = {name for name in every if "ddof" in look_up(name).keywords}
    return 0 if takers and takers.isdisjoint(names) else arguments.ddof
