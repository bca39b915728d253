"""Turns a back end's outputs into the results that the caller expects."""

from typing import NamedTuple

import numpy as np

from mgreduce._backends import moving
from mgreduce._core.errors import report
from mgreduce._core.request import Array, Request, Result


class Presentation(NamedTuple):
    on_gpu: bool
    keepdims: bool

    def apply(self, request: Request, outputs: list[Array], model: Array = None) -> list[Array]:
        """GPU results go beside `model`. Without it they stay put, or go to the current GPU."""
        self.raise_alarms(request, outputs)
        return [self.result(request, result, outputs, model) for result in request.results]

    @staticmethod
    def raise_alarms(request: Request, outputs: list[Array]) -> None:
        for output, category, message, _ in request.alarms:
            if moving.to_host(outputs[output]).any():
                report(category, message)

    def result(
        self, request: Request, result: Result, outputs: list[Array], model: Array = None
    ) -> Array:
        values = self._shaped(request, [outputs[i] for i in result.outputs], result)
        if self.on_gpu and not result.masks:
            return moving.to_gpu(values) if model is None else moving.beside(values, model)
        values = moving.to_host(values)
        if result.masks:
            mask = self._shaped(request, [outputs[i] for i in result.masks], result)
            values = np.ma.MaskedArray(values, moving.to_host(mask))
        return values if values.ndim else values[()]

    def _shaped(self, request: Request, parts: list[Array], result: Result) -> Array:
        if self.keepdims:
            dropped = request.dropped_axes
            index = [None if axis in dropped else slice(None) for axis in range(request.ndim)]
            parts = [part[(*index, ...)] for part in parts]
        if not (result.leading or result.trailing):
            return parts[0]
        shape = result.leading + parts[0].shape + result.trailing
        return moving.stack(parts, 0 if result.leading else -1).reshape(shape)
