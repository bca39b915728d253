"""`mgreduce reduce`: computes statistics of a file, and prints or writes them as they arrive."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from mgreduce._api.streaming import Results, as_planned, gathered
from mgreduce._api.table import selects
from mgreduce._cli.analyses.along_axes import UNWEIGHTED, Analysis
from mgreduce._cli.analyses.groups import GroupAnalysis
from mgreduce._cli.analyses.histograms import HistogramAnalysis
from mgreduce._cli.analyses.rolling import RollingAnalysis
from mgreduce._cli.analyses.windows import WindowAnalysis
from mgreduce._cli.errors import CommandError, reducing
from mgreduce._cli.flags import DEFAULT_STATISTICS
from mgreduce._cli.inputs import input_title, open_variables
from mgreduce._cli.progress import ProgressBar
from mgreduce._cli.region import Region
from mgreduce._cli.table import tables_to_stream
from mgreduce._cli.workers import choose_device, choose_workers
from mgreduce._core.unread import Box, box_shape
from mgreduce._execute import sinks
from mgreduce._files.writers.dataset import MAX_LENGTH
from mgreduce._files.writers.formats import open_output, rehearse
from mgreduce._files.writers.json import json_to_stream
from mgreduce._files.writers.layout import Blocks, OutputLayout, Put
from mgreduce._files.writers.png import PictureStyle
from mgreduce._files.writers.signals import raising_on_signals

GOES_WITH = {"by_var": "by", "boundary": "coarsen", "range": "histogram", "cmap": "figure"}
GOES_WITH |= dict.fromkeys(("center", "min_count", "rolling_stat"), "rolling")


@raising_on_signals()
def run(arguments: argparse.Namespace) -> None:
    _check_combination(arguments)
    is_windowed = arguments.coarsen or _only_rolls(arguments)
    names = arguments.stat or (["nanmean"] if is_windowed else DEFAULT_STATISTICS)
    arguments.stat = list(dict.fromkeys(names))
    analyses, title = _open_analyses(arguments), input_title(arguments)
    with reducing(title):
        drafts = [analysis.layout() for analysis in analyses]
    arrays = [analysis.region.array for analysis in analyses]
    arguments.device = choose_device(arguments, sum(int(array.size) for array in arrays))
    workers = choose_workers(arguments, sum(int(array.nbytes) for array in arrays))
    if arguments.output:
        # An impossible output must fail now, before a cluster starts or any data is read.
        rehearse(_output(arguments, drafts, analyses))

    # These close in reverse: the bar goes, the file appears, and only then is anything printed.
    with ExitStack() as outputs, ProgressBar() as bar, workers as client, reducing(title):
        fill = partial(sinks.fill, client=client, report=bar.update if bar.is_shown else None)
        unknowns = gathered([analysis.unknowns() for analysis in analyses], fill)
        for analysis, values in zip(analyses, unknowns, strict=True):
            analysis.learn(values)
        results = as_planned([analysis.results() for analysis in analyses])
        puts: list[Put] = []
        feeds = [_Feed(*pair, puts) for pair in zip(analyses, results, strict=True)]
        layouts = [feed.layout for feed in feeds]
        if arguments.json:
            puts.append(outputs.enter_context(json_to_stream(sys.stdout, layouts)))
        elif not arguments.output:
            puts.append(outputs.enter_context(tables_to_stream(sys.stdout, layouts, analyses)))
        if arguments.output:
            puts.append(outputs.enter_context(_output(arguments, layouts, analyses)))
        fill([sinks.Sink(feed.results, feed.put) for feed in feeds])
        for analysis, feed in zip(analyses, feeds, strict=True):
            if count := feed.unweighted:
                raise CommandError(
                    f"--weights {arguments.weights} is missing for {count:,} of the values of "
                    f"{analysis.region.title}: give those a weight, such as 0, or --select others"
                )


def _check_combination(arguments: argparse.Namespace) -> None:
    given = {
        key for key, value in vars(arguments).items() if value is not None and value is not False
    }
    for key, needed in GOES_WITH.items():
        if key in given and needed not in given:
            raise CommandError(f"--{key.replace('_', '-')} goes with --{needed}")
    is_png = arguments.output and arguments.output.suffix.lower() == ".png"
    for key in ("figure", "contrast"):
        if key in given and not is_png:
            raise CommandError(f"--{key} is for a picture: add -o with a name that ends in .png")
    if arguments.histogram and (given & {"stat", "fill_value"} or arguments.ddof):
        raise CommandError("--histogram gives counts, and takes no --stat, --ddof or --fill-value")
    unweighable = (name for name in arguments.stat or () if selects(name) or name.endswith("prod"))
    if "weights" in given and (name := next(unweighable, None)):
        raise CommandError(f"{name} takes no --weights: compute it in a command of its own")
    if arguments.rolling:
        _check_rolling(arguments, given)


def _only_rolls(arguments: argparse.Namespace) -> bool:
    return bool(arguments.rolling) and not arguments.rolling_stat


def _check_rolling(arguments: argparse.Namespace, given: set[str]) -> None:
    for key in ("axis", "by", "coarsen", "histogram", "weights", "fill_value"):
        if key in given and _only_rolls(arguments):
            raise CommandError(
                f"--{key.replace('_', '-')} is for a reduction after --rolling: name the windows' "
                "own statistic too, as in --rolling-stat nanmean"
            )
    for name in [arguments.rolling_stat] if arguments.rolling_stat else arguments.stat or ():
        if selects(name) or "arg" in name:
            raise CommandError(
                f"--rolling has no {name}: its windows take any statistic but a median, "
                "a percentile or a position"
            )


def _open_analyses(arguments: argparse.Namespace) -> list[Analysis]:
    kinds = {"by": GroupAnalysis, "coarsen": WindowAnalysis, "histogram": HistogramAnalysis}
    kind = next((kinds[flag] for flag in kinds if getattr(arguments, flag) is not None), Analysis)
    kind = RollingAnalysis if _only_rolls(arguments) else kind
    volumes = open_variables(arguments)
    analyses: list[Analysis] = []
    for name, volume in volumes.items():
        title, prefix = input_title(arguments), ""
        if len(volumes) > 1:
            title, prefix = f"'{name}' of {title}", re.sub(r"\W", "_", name[-MAX_LENGTH:]) + "_"
            while any(analysis.prefix == prefix for analysis in analyses):
                prefix += "_"
        analyses.append(kind(arguments, Region(title, volume, arguments.select or ()), prefix))
    return analyses


def _output(
    arguments: argparse.Namespace, layouts: Sequence[OutputLayout], analyses: Sequence[Analysis]
) -> AbstractContextManager[Put]:
    inputs = {file for analysis in analyses for file in analysis.files}
    style = PictureStyle(arguments.contrast, arguments.figure, arguments.cmap)
    return open_output(arguments.output, layouts, inputs, arguments.force, style)


class _Feed:
    """Passes one variable's results on to the outputs, with its layout's names, dtypes and axes."""

    def __init__(self, analysis: Analysis, results: Results, puts: Sequence[Put]) -> None:
        self.results, self._puts, self.unweighted = results, puts, 0
        self._shape, self.layout = next(iter(results.values())).shape, analysis.layout()
        variables = [
            replace(variable, box_shape=self._on_layout(results[variable.statistic].chunksize, 1))
            for variable in self.layout.variables
        ]
        self.layout = replace(self.layout, variables=variables)

    def put(self, box: Box, blocks: Blocks) -> None:
        self.unweighted += int(blocks[UNWEIGHTED].sum()) if UNWEIGHTED in blocks else 0
        box = self._on_layout(box, slice(0, 1))
        named = {
            variable.name: blocks[variable.statistic]
            .astype(variable.dtype, copy=False)
            .reshape(box_shape(box))
            for variable in self.layout.variables
            if variable.statistic in blocks
        }
        for put in self._puts:
            put(box, named)

    def _on_layout(self, items: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        """Moves items from the arrays' axes to the layout's. Only axes of length 1 differ."""
        long = (item for item, length in zip(items, self._shape, strict=True) if length != 1)
        return tuple(filler if length == 1 else next(long) for length in self.layout.shape)
