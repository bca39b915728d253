"""`--rolling`: a window that slides along axes, and gives a result for each element."""

import argparse
from collections.abc import Sequence
from math import prod

import dask.array as da

from mgreduce._api.rolling_axes import Span, rolling_along
from mgreduce._api.table import look_up
from mgreduce._cli.analyses.meanings import result_attributes
from mgreduce._cli.errors import CommandError
from mgreduce._cli.region import Region, attributes_of


class RollingWindow:
    def __init__(self, arguments: argparse.Namespace, region: Region) -> None:
        self._arguments, self._region = arguments, region
        self._spans: dict[int, Span] = {}  # by the file's number for the axis
        for number, length in region.window_lengths("--rolling", arguments.rolling, "5"):
            flag, size = f"--rolling {region.name(number)}={length}", len(region.indices(number))
            if length > size and arguments.min_count is None:
                raise CommandError(
                    f"{flag} is longer than that axis, of length {size:,}, so no window is full: "
                    "shorten it, or give --min-count"
                )
            self._spans[number] = Span(length, arguments.center)
        size = prod(span.length for span in self._spans.values())
        self._least = arguments.min_count or size
        if self._least > size:
            raise CommandError(f"--min-count is {self._least}, and a window holds only {size:,}")

    def statistic(self, name: str, array: da.Array, device: str = "auto") -> da.Array:
        """The statistic of each window of `array`, which is the region's or a stand-in for it."""
        spans = {self._region.numbers.index(n): span for n, span in self._spans.items()}
        options = {"ddof": ddof_for(self._arguments, [name]), "device": device}
        reproducible = self._arguments.reproducible
        return rolling_along(array, name, spans, self._least, reproducible=reproducible, **options)

    def attributes(self, name: str) -> dict[str, str]:
        region, lengths = self._region, " by ".join(str(s.length) for s in self._spans.values())
        remark = f"{'centred' if self._arguments.center else 'trailing'} window of {lengths}"
        over = [region.name(number) for number in self._spans]
        given = attributes_of(region.volume)
        found = result_attributes(name, region.volume.name, given, over, [remark])
        return found | {"long_name": f"rolling {found['long_name']}"}


def ddof_for(arguments: argparse.Namespace, names: Sequence[str]) -> int:
    """`--ddof` for one call with these statistics, or 0 if it is meant for another call's.

    If none of the command's statistics takes it, the call gets it, and says so.
    """
    every = filter(None, [*arguments.stat, arguments.rolling_stat])
    takers = {name for name in every if "ddof" in look_up(name).keywords}
    return 0 if takers and takers.isdisjoint(names) else arguments.ddof
