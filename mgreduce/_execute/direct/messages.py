"""What a client and a worker say to each other.

A call has one turn, unless the client must decide something on the way. In a turn the client names
a program, and the worker asks for the program or its jobs if it lacks them. It then runs the
program, with its peers, and replies: several times if the results are large. What it holds for
later stages goes with the call's last turn, or when the client says `RELEASE` or hangs up.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mgreduce._core.request import Request, Shape
from mgreduce._plan.portions import Finisher

RELEASE = None

# An output chunk: its stage's number in the call, and its own among that stage's.
Slot = tuple[int, int]
# An array that a worker holds for a call: a slot, an output's number, and which share of it.
Key = tuple[Slot, int, int]
# In place of an output's number, for the arrays that are no outputs.
PARTIAL, CARRY, HALO = -1, -2, -3
# A chunk of an earlier result: that result's number in the call, and the chunk's start and shape.
Box = tuple[int, Shape, Shape]


class HeldChunk(NamedTuple):
    """An output chunk of an earlier stage, which workers hold whole or in shares."""

    shares: Sequence[Key]
    start: Shape
    shape: Shape


class Operand(NamedTuple):
    """A box of an earlier stage's result, or a halo, as a fold reads it."""

    box: Box
    # Its place in that stage's output, and the output chunks that reach into it. With none, its
    # values come from the client.
    start: Shape = ()
    extent: Shape = ()
    chunks: Sequence[HeldChunk] = ()
    is_kept: bool = True  # once it is put together, for other folds that read it


class Order(NamedTuple):
    token: str  # names the job
    finisher: Finisher | None  # None only looks for the chunks
    slot: Slot
    sent: Sequence[int] = ()  # the request's outputs that the client wants
    held: Sequence[int] = ()  # and those that later stages read on the workers
    peers: tuple[str, ...] = ()  # the workers that have a part of the output chunk's input
    operands: Sequence[Operand] = ()
    earlier: Sequence[Key] = ()  # partials that are merged with its own, or into a scan's carry
    kept_as: Key | None = None  # with one, its partial only waits there for a later order

    @property
    def makes(self) -> Sequence[Key]:
        return [self.kept_as] if self.kept_as else [(self.slot, output, 0) for output in self.held]

    @property
    def needs(self) -> Sequence[Key]:
        chunks = (chunk for operand in self.operands for chunk in operand.chunks)
        return [*self.earlier, *(share for chunk in chunks for share in chunk.shares)]


class Cutting(NamedTuple):
    """Copies a halo out of a chunk, so that it can travel alone."""

    source: Any  # the chunk's key
    is_held: bool  # whether the chunk is held for the call, and not in the worker's store
    declared: Shape  # the chunk's
    start: Shape
    shape: Shape
    makes: tuple[Key, ...] = ()

    @property
    def needs(self) -> Sequence[Key]:
        return [self.source] if self.is_held else []


class Merging(NamedTuple):
    """Merges the totals of earlier chunks into a carry."""

    key: Key
    needs: Sequence[Key]
    request: Request

    @property
    def makes(self) -> Sequence[Key]:
        return [self.key]


class Dropping(NamedTuple):
    keys: Sequence[Key]
    makes: Sequence[Key] = ()
    needs: Sequence[Key] = ()


Action = Order | Cutting | Merging | Dropping


class Step(NamedTuple):
    """What a worker does in turn, with no word from its peers until it combines partials."""

    orders: Sequence[Action]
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

    @property
    def folds(self) -> list[Order]:
        return [order for step in self.steps for order in step.orders if type(order) is Order]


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
