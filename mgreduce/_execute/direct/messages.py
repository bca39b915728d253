"""What a client and a worker say to each other.

A *turn* is one round trip. A call has one, unless the client must decide something on the way. In a
turn the client names a program, and the worker asks for the program or its jobs if it lacks them.
It then runs the program, with its peers, and replies: several times if the results are large. It
frees what it holds for later stages after the call's last turn, or when the client says `RELEASE`
or hangs up.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mgreduce._core.request import Request, Shape
from mgreduce._plan.portions import Finisher

RELEASE = None

# Names an output chunk: its stage's number in the call, and its number within that stage.
Slot = tuple[int, int]
# Names an array that a worker holds for a call: a slot, an output's number, and which share of it.
HeldKey = tuple[Slot, int, int]
# In place of an output's number, for the arrays that are no outputs.
PARTIAL, CARRY, HALO = -1, -2, -3
# Names a box of an earlier result: that result's number in the call, and the box's start and shape.
BoxKey = tuple[int, Shape, Shape]


class HeldChunk(NamedTuple):
    """An output chunk of an earlier stage, which workers hold whole or in shares."""

    shares: Sequence[HeldKey]
    start: Shape
    shape: Shape


class OperandBox(NamedTuple):
    """A box of an earlier stage's result, or a halo, as a fold reads it."""

    box: BoxKey
    # Its place in that stage's output, and the output chunks that reach into it. With none, its
    # values come from the client.
    start: Shape = ()
    extent: Shape = ()
    chunks: Sequence[HeldChunk] = ()
    is_kept: bool = True  # whether it stays, once put together, for other folds to read


class Order(NamedTuple):
    """Tells a worker to run one job, and what to do with the result."""

    token: str  # names the job
    finisher: Finisher | None  # with None, the worker only checks that it has the chunks
    slot: Slot
    sent: Sequence[int] = ()  # the request's outputs that the client wants
    held: Sequence[int] = ()  # and those that later stages read on the workers
    peers: tuple[str, ...] = ()  # the workers that have a part of the output chunk's input
    operands: Sequence[OperandBox] = ()
    earlier: Sequence[HeldKey] = ()  # partials that are merged with its own, or into a scan's carry
    kept_as: HeldKey | None = None  # if set, the partial waits there for a later order

    @property
    def makes(self) -> Sequence[HeldKey]:
        return [self.kept_as] if self.kept_as else [(self.slot, output, 0) for output in self.held]

    @property
    def needs(self) -> Sequence[HeldKey]:
        chunks = (chunk for operand in self.operands for chunk in operand.chunks)
        return [*self.earlier, *(share for chunk in chunks for share in chunk.shares)]


class Cutting(NamedTuple):
    """Copies a halo out of a chunk, so that it can travel alone."""

    source: Any  # the chunk's key
    is_held: bool  # whether the chunk is held for the call, and not in the worker's store
    declared: Shape  # the chunk's
    start: Shape
    shape: Shape
    makes: tuple[HeldKey, ...] = ()

    @property
    def needs(self) -> Sequence[HeldKey]:
        return [self.source] if self.is_held else []


class Merging(NamedTuple):
    """Merges the totals of earlier chunks into a carry."""

    key: HeldKey
    needs: Sequence[HeldKey]
    request: Request

    @property
    def makes(self) -> Sequence[HeldKey]:
        return [self.key]


class Dropping(NamedTuple):
    keys: Sequence[HeldKey]
    makes: Sequence[HeldKey] = ()
    needs: Sequence[HeldKey] = ()


Action = Order | Cutting | Merging | Dropping


class WorkerStep(NamedTuple):
    """Actions that a worker takes in order, with no word from its peers until partials combine."""

    actions: Sequence[Action]
    relaying: tuple[str, ...] = ()  # the workers that first pass on held arrays for this step
    readers: Mapping[HeldKey, Sequence[int]] = {}  # the ranks among them that need each array


class WorkerProgram(NamedTuple):
    """All that one worker does in a turn. It holds no values, so a repeat can use it again."""

    address: str  # the worker's, as the client knows it
    steps: Sequence[WorkerStep]
    takes_gpu: bool = False  # whether the client wants any result on its GPU
    has_peers: bool = False

    @property
    def folds(self) -> list[Order]:
        return [order for step in self.steps for order in step.actions if type(order) is Order]


class Turn(NamedTuple):
    """The client's message. It travels as a plain tuple, for speed, with the arrays of `given`."""

    name: str
    program: str  # its token
    is_last: bool
    given: Sequence[BoxKey] = ()
    constants: Mapping[int, bytes] = {}  # of each stage's expression, by the stage's number


class Reply(NamedTuple):
    """A worker's answer. It travels as a plain tuple too, with the arrays of `slots`."""

    slots: Sequence[Slot] = ()
    # Only in the last reply of a turn: for each order, its stage's number and its chunks' numbers.
    folded: Sequence[tuple[int, bytes]] | None = None
    lacking: Sequence[str] = ()  # tokens. The client answers with a list of pickles
    obstacle: str = ""
    error: dict[str, Any] | None = None  # as Dask sends a task's
