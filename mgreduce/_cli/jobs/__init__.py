"""What `mgreduce reduce` computes of one variable, and the axes that the results lie on."""

import argparse

from mgreduce._cli.jobs.along_axes import Job, Results
from mgreduce._cli.jobs.groups import GroupJob
from mgreduce._cli.jobs.histograms import HistogramJob
from mgreduce._cli.jobs.windows import WindowJob

__all__ = ["Job", "Results", "choose_job"]


def choose_job(arguments: argparse.Namespace) -> type[Job]:
    if arguments.by is not None:
        return GroupJob
    return WindowJob if arguments.coarsen else HistogramJob if arguments.histogram else Job
