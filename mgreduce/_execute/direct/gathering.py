"""Puts a stage's results together on the client, as the workers' replies arrive."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from math import prod

import numpy as np

from mgreduce._backends import dispatch, moving
from mgreduce._core.request import Array, box_at
from mgreduce._execute.direct.channel import Channel
from mgreduce._execute.direct.collectives import share_of
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.place import Obstacle
from mgreduce._plan.portions import Portion


class Gathering:
    """Collects what the client gets of one stage that runs on the workers."""

    def __init__(
        self,
        stage: KernelStage,
        portions: list[Portion],
        fetched: Mapping[str, bool],
        held: Collection[str],
        is_deferred: bool,
    ) -> None:
        """`fetched` has the results that the client needs, and whether it needs each on its GPU."""
        self.stage, self.portions, self.is_deferred = stage, portions, is_deferred
        results = dict(zip(stage.results, stage.request.results, strict=True))
        self._fetched = [
            (name, results[name], fetched[name]) for name in results if name in fetched
        ]
        self.held = {name: results[name].outputs[0] for name in results if name in held}
        # The numbers of the outputs that the client needs, and whether it needs each on its GPU.
        self.on_gpu = {alarm.output: False for alarm in stage.request.alarms}
        for _, result, on_gpu in self._fetched:
            self.on_gpu |= dict.fromkeys(result.outputs + result.masks, on_gpu)
        self.folded: list[bytes] = []
        self._arrays: list[Array] = [None] * len(stage.request.outputs)
        # By a portion's number: its partials so far, or the shares of each output that has gaps.
        self._unfinished: defaultdict[int, dict[int, list[Array]]] = defaultdict(dict)

    def take_in(self, number: int, position: int, finisher: str, channel: Channel) -> None:
        """Receives a worker's arrays for a portion. `position` is its place among the workers."""
        portion = self.portions[number]
        if finisher == "client":
            arrived = self._unfinished[number]
            arrived[position] = [channel.array()]
            if len(arrived) == len(portion.parts):
                partials = [arrived.pop(at)[0] for at in range(len(arrived))]
                finished = dispatch.finalize(self.stage.request, partials)
                for output in self.on_gpu:
                    self._put(output, portion, finished[output])
        elif finisher == "peers":
            self._take_shares(number, position, channel)
        else:
            for output, on_gpu in self.on_gpu.items():
                place = self._place(output, portion) if len(self.portions) > 1 else None
                if place is not None and place.flags.c_contiguous:
                    channel.array(into=place)
                else:
                    self._put(output, portion, channel.array(on_gpu))

    def results(self) -> dict[str, Array]:
        if self.is_deferred:  # Its chunks are made as often as they are needed, and none is sent.
            return {}
        request, presentation = self.stage.request, self.stage.called.presentation
        numbers = np.frombuffer(b"".join(self.folded), np.int64)
        count = self.stage.parted.npartitions
        if len(numbers) != count or not np.bincount(numbers, minlength=count)[:count].all():
            raise Obstacle("the workers didn't fold each chunk exactly once")
        presentation.raise_alarms(request, self._arrays)
        return {
            name: presentation._replace(on_gpu=on_gpu).result(request, result, self._arrays)
            for name, result, on_gpu in self._fetched
        }

    def _take_shares(self, number: int, position: int, channel: Channel) -> None:
        """Receives a stretch of the flattened chunk, by way of a copy if its place isn't dense."""
        portion, arrived = self.portions[number], self._unfinished[number]
        size, count = prod(portion.output.shape), len(portion.parts)
        places = [self._place(output, portion) for output in self.on_gpu]
        dense = next(iter(arrived.values()), None) or [
            place if place.flags.c_contiguous else moving.empty_beside(place, place.shape)
            for place in places
        ]
        share = share_of(size, range(position, position + 1), count)
        for array in dense:
            channel.array(into=array.reshape(-1)[share])
        arrived[position] = dense
        if len(arrived) == count:
            arrived.clear()
            for place, array in zip(places, dense, strict=True):
                if not place.flags.c_contiguous:
                    moving.assign(place, array)

    def _put(self, output: int, portion: Portion, values: Array) -> None:
        if len(self.portions) == 1:
            self._arrays[output] = values
        else:
            moving.assign(self._place(output, portion), values)

    def _place(self, output: int, portion: Portion) -> Array:
        """Where a portion lies in the whole of an output."""
        formula, _, dtype = self.stage.request.outputs[output]
        if self._arrays[output] is None:
            shape = formula.leading + self.stage.request.output_shape(self.stage.whole.shape)
            self._arrays[output] = moving.empty(shape, dtype, self.on_gpu[output])
        start = (0,) * len(formula.leading) + portion.output.start
        return self._arrays[output][box_at(start, formula.leading + portion.output.shape)]
