"""`--rolling` with no reduction after it: the statistics of each element's window."""

import argparse
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mgreduce._api.streaming import Results
from mgreduce._cli.analyses.along_axes import Analysis, stand_in
from mgreduce._cli.region import Region
from mgreduce._cli.rolling import RollingWindow
from mgreduce._files.writers.layout import OutputVariable


class RollingAnalysis(Analysis):
    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        super().__init__(arguments, region, prefix)
        self.reduced, self._window = [], RollingWindow(arguments, region)

    def reduce(self, names: Sequence[str], **keywords: Any) -> Results:
        return {n: self._window.statistic(n, self.region.array, keywords["device"]) for n in names}

    @cached_property
    def variables(self) -> list[OutputVariable]:
        window, draft = self._window, stand_in(self.region.array)
        return [
            OutputVariable(n, window.statistic(n, draft).dtype, window.attributes(n), self.prefix)
            for n in self.arguments.stat
        ]
