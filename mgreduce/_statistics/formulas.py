"""Formulas turn finished states into results. The twins are in formulas.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._core.request import Finished, Formula


@dataclass(frozen=True)
class ValueOf(Formula):
    header = "formulas.cuh"

    def apply(self, *states: Finished) -> np.ndarray:
        return states[0].value()
