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
        """Makes the results. GPU ones go beside `model`, or else stay or go to the current GPU."""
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
        values = self._shaped(request, outputs, result.outputs, result)
        if self.on_gpu and not result.masks:
            return moving.to_gpu(values) if model is None else moving.beside(values, model)
        values = moving.to_host(values)
        if result.masks:
            mask = moving.to_host(self._shaped(request, outputs, result.masks, result))
            if mask.shape != values.shape:  # All of a slice's quantiles share one mask.
                mask = np.broadcast_to(mask, values.shape).copy()
            values = np.ma.MaskedArray(values, mask)
        return values if values.ndim else values[()]

    def _shaped(
        self, request: Request, outputs: list[Array], numbers: tuple[int, ...], result: Result
    ) -> Array:
        if request.selects or not (result.leading or result.trailing):
            return self._with_kept_dims(request, outputs, numbers[0])
        if isinstance(outputs, list):
            stack = moving.stack([outputs[i] for i in numbers], 0 if result.leading else -1)
        elif result.leading:
            stack = outputs
        else:
            stack = moving.dense_copy(outputs.transpose(*range(1, outputs.ndim), 0))
        shape = self._with_kept_dims(request, outputs, numbers[0]).shape
        return stack.reshape(result.leading + shape + result.trailing)

    def _with_kept_dims(self, request: Request, outputs: list[Array], number: int) -> Array:
        if not self.keepdims:
            return outputs[number]
        dropped, leading = request.dropped_axes, request.outputs[number].formula.leading
        index = [None if axis in dropped else slice(None) for axis in range(request.ndim)]
        return outputs[number][(*[slice(None)] * len(leading), *index, ...)]
