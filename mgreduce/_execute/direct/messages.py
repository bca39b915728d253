"""What a client and a worker say to each other.

A call has one turn, unless the client must decide something on the way. In a turn the client names
a program, and the worker asks for the program or its jobs if it lacks them. It then runs the
program, with its peers, and replies: several times if the results are large. What it holds for
later stages goes with the call's last turn, or when the client says `RELEASE` or hangs up.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mgreduce._core.request import Shape
from mgreduce._plan.place import Finisher

RELEASE = None

# An output chunk: its stage's number in the call, and its own among that stage's.
Slot = tuple[int, int]
# An array that a worker holds for a call: a slot, an output's number, and which share of it.
Key = tuple[Slot, int, int]
# A chunk of an earlier result: that result's number in the call, and the chunk's start and shape.
Box = tuple[int, Shape, Shape]


class HeldChunk(NamedTuple):
    """An output chunk of an earlier stage, which workers hold whole or in shares."""

    shares: Sequence[Key]
    start: Shape
    shape: Shape


class Operand(NamedTuple):
    """A chunk of an earlier stage's result, as a later one reads it."""

    box: Box
    # Its place in that stage's output, and the output chunks that reach into it. With none, its
    # values come from the client.
    start: Shape = ()
    extent: Shape = ()
    chunks: Sequence[HeldChunk] = ()


class Order(NamedTuple):
    token: str  # names the job
    finisher: Finisher | None  # None only looks for the chunks
    slot: Slot
    sent: Sequence[int] = ()  # the request's outputs that the client wants
    held: Sequence[int] = ()  # and those that later stages read on the workers
    peers: tuple[str, ...] = ()  # the workers that have a part of the output chunk's input
    operands: Sequence[Operand] = ()


class Step(NamedTuple):
    """Orders of which none reads what another makes."""

    orders: Sequence[Order]
    # The workers that first pass on results for this step, and the ranks among those that are to
    # get each of the arrays that this one holds.
    relaying: tuple[str, ...] = ()
    readers: Mapping[Key, Sequence[int]] = {}


class Program(NamedTuple):
    """All that one worker does in a turn. It holds no values, so a repeat can use it again."""

    address: str  # the worker's, as the client knows it
    steps: Sequence[Step]
    takes_gpu: bool = False  # whether the client wants any result on its GPU
    has_peers: bool = False


class Turn(NamedTuple):
    """It travels as a plain tuple, which is quicker. The values of `given` come with it."""

    name: str
    program: str  # its token
    is_last: bool
    given: Sequence[Box] = ()
    numbers: Mapping[int, bytes] = {}  # of each stage's expression, by the stage's number


class Reply(NamedTuple):
    """It travels as a plain tuple too, with the arrays of `slots`."""

    slots: Sequence[Slot] = ()
    # Only in the last reply of a turn: for each order, its stage's number and its chunks' numbers.
    folded: Sequence[tuple[int, bytes]] | None = None
    lacking: Sequence[str] = ()  # tokens. The client answers with a list of pickles
    obstacle: str = ""
    error: dict[str, Any] | None = None  # as Dask sends a task's
