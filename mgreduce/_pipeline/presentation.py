"""Turns a back end's outputs into the results that the caller expects."""

from typing import NamedTuple

import numpy as np

from mgreduce._backends import dispatch, rearrange
from mgreduce._backends.cuda import runtime
from mgreduce._core.errors import report
from mgreduce._core.request import Array, Request, Result, Shape


class Presentation(NamedTuple):
    on_gpu: bool
    keepdims: bool

    def apply(
        self, request: Request, outputs: list[Array], gpu: runtime.Gpu | None = None
    ) -> list[Array]:
        for output, category, message in request.alarms:
            if dispatch.to_host(outputs[output]).any():
                report(category, message)
        return [self._result(request, result, outputs, gpu) for result in request.results]

    def _result(
        self, request: Request, result: Result, outputs: list[Array], gpu: runtime.Gpu | None
    ) -> Array:
        values = self._shaped(request, [outputs[i] for i in result.outputs], result.trailing)
        if self.on_gpu and not result.masks:
            return dispatch.to_gpu(values, gpu)
        values = dispatch.to_host(values)
        if result.masks:
            mask = self._shaped(request, [outputs[i] for i in result.masks], result.trailing)
            values = np.ma.MaskedArray(values, dispatch.to_host(mask))
        return values if values.ndim else values[()]

    def _shaped(self, request: Request, parts: list[Array], trailing: Shape) -> Array:
        array = parts[0]
        if trailing:
            array = rearrange.stack_last(parts).reshape(array.shape + trailing)
        if self.keepdims:
            index = [None if axis in request.axes else slice(None) for axis in range(request.ndim)]
            array = array[(*index, ...)]
        return array
