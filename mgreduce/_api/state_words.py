"""Gives a state's own bytes as results, so that any executor can return a partial."""

from dataclasses import dataclass, replace

import numpy as np

from mgreduce._core.request import Output, Request, Result
from mgreduce._core.twins import Finished, Formula

_WORD = np.dtype(np.uint64)


@dataclass(frozen=True)
class StateWord(Formula):
    """One 8-byte word of a state. The C++ version is in state_words.cuh."""

    number: int
    header = "state_words.cuh"

    @property
    def cuda_type(self) -> str:
        return f"StateWord<{self.number}>"

    def apply(self, *states: Finished) -> np.ndarray:
        [(accumulator, fields)] = states
        records = np.empty((*fields[0].shape, 1), accumulator.state)
        for name, field in zip(records.dtype.names or (), fields, strict=True):
            records[name][..., 0] = field
        return records.view(_WORD)[..., self.number]


def giving_partial(request: Request) -> Request:
    """The request with one result in place of its own: the partial of all its data."""
    outputs = [
        Output(StateWord(word), (number,), _WORD)
        for number, term in enumerate(request.terms)
        for word in range(term.accumulator.state.itemsize // _WORD.itemsize)
    ]
    result = Result(tuple(range(len(outputs))), trailing=(len(outputs),))
    return replace(request, outputs=tuple(outputs), results=(result,), alarms=())
