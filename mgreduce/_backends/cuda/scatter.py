"""Configures the kernel for labels, and writes the structs of tallies.cuh.

A *tally* is a block's table of states in shared memory. A *finder* turns a label into a group.
"""

import re
import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.sum import Count
from mgreduce._backends.cuda.config import MOST_SPLITS, THREADS, WARP, Config, ceil_div, power_down
from mgreduce._backends.cuda.sizing import Workload, cheapest
from mgreduce._backends.cuda.variants import STATE_BYTES_PER_THREAD, configs_for, general_configs
from mgreduce._backends.finders import Finder, finder_of, finder_of_short_integers
from mgreduce._backends.layout import Layout, largest_of
from mgreduce._backends.templates import instance
from mgreduce._core.bins import NO_GROUP
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.expression import needed
from mgreduce._core.groups import Labels
from mgreduce._core.request import Request

LOCKS = 1 << 18  # in global memory. A state's place modulo this number picks its lock
_SHARED_LOCK_BYTES = 4 * 1024
# More copies or slots than this would leave room for fewer blocks.
_USUAL_TALLY_BYTES, _USUAL_SLOTS = 32 << 10, 1024
# On an H100, patches twice as large make a sum by label up to twice as slow, for lack of
# registers.
_PATCH_ELEMENTS, _PATCH_BYTES = 8, 128
_MOST_LIGHT_STATE_BYTES = 24  # as in scatter.cuh
_MOST_COPIES = 128
# Columns of fewer neighbours would use less than half of a sector's 32 bytes.
_LEAST_BREADTH = 4
# Clearing and delivering a state costs about as much as adding an element.
_ELEMENTS_PER_STATE = 8
# A block's hash table fills up with groups that it won't meet again.
_HASHED_ELEMENTS = 1 << 17
_MOST_BLOCK_ELEMENTS = 1 << 30  # counts in shared memory have 32 bits
_MOST_PARTIALS, _PARTIALS_SHARE = 32, 0.02
# A thread owns a few states, and adds each one's list in a batch or two.
_LISTED_STATES, _MOST_ENTRIES = 1024, 8192
# The accumulators that atomic.cuh merges a word at a time.
_BY_WORDS = re.compile(
    r"Count|IntegerSum|LongSum|(SumOfSquares<)?(Wide|Compensated)Sum<double>+|Extremum<\w+, \w+>"
)


class Lists(NamedTuple):
    """The lists of elements in lists.cuh."""

    fields: dict[int, np.dtype]  # of an entry, by the operand's number. -1 is the element's index
    patch_entries: int  # how many a block needs for one patch of each thread
    patches: int

    @property
    def capacity(self) -> int:
        return self.patches * self.patch_entries + 8  # keeps the arrays aligned, after entry 0

    def shared_bytes(self, states: int) -> int:
        """The bytes of the entries, their links, the lists' heads, and one lock per thread."""
        entry = np.dtype([("", dtype) for dtype in self.fields.values()], align=True)
        return self.capacity * (max(entry.itemsize, 1) + 2) + ceil_div(states + THREADS, 2) * 8


class Tally(NamedTuple):
    """The table of groups' states that a block keeps in shared memory."""

    labels: Labels
    finder: Finder
    hashed: bool
    states: int
    copies: int  # of each group's state, unless it is hashed
    state_bytes: int
    only_counts: bool
    lists: Lists | None = None

    def cuda_type(self, team: str, state: str) -> str:
        if not self.lists:
            return instance("FirstGroups" if self.hashed else "EveryGroup", team, state)
        numbers, types = self.lists.fields, map(cuda_type, self.lists.fields.values())
        return instance("ListedGroups", team, state, instance("Sequence", *numbers), *types)

    @property
    def shared_bytes(self) -> int:
        table = self.states * (_spaced(self.state_bytes) + 8 * self.hashed) + _SHARED_LOCK_BYTES
        if self.only_counts and not self.hashed:
            table = ceil_div(self.states + THREADS, 2) * 8
        if self.lists:
            table += self.lists.shared_bytes(self.states) - _SHARED_LOCK_BYTES
        return table + self.finder.shared_bytes

    @property
    def least_blocks(self) -> int:
        """How many blocks must fit a processor, for loads to hide behind others' atomics."""
        if self.state_bytes > _MOST_LIGHT_STATE_BYTES:
            return 2
        return 3 if self.lists else 4

    def splits(self, config: Config, blocks: int, steps: int, resident_blocks: int) -> int:
        """Into how many ranges to split the work, if a thread would take `steps` patches."""
        elements = steps * config.variant.depth * config.variant.tile.width * prod(config.block)
        splits = min(resident_blocks // blocks, elements // (_ELEMENTS_PER_STATE * self.states))
        most = _HASHED_ELEMENTS if self.hashed else _MOST_BLOCK_ELEMENTS
        return max(min(max(splits, ceil_div(elements, most)), steps, MOST_SPLITS), 1)

    def adds_to_partials(self, splits: int) -> bool:
        """Whether blocks add to the partials, which must then start as zeros."""
        return self.hashed or (self.only_counts and splits > 1)

    def partials(self, splits: int, input_bytes: int, outputs: int) -> int:
        if not self.hashed:
            return 1 if self.only_counts else splits
        affordable = int(input_bytes * _PARTIALS_SHARE) // (outputs * self.state_bytes)
        return power_down(min(splits, affordable, _MOST_PARTIALS))

    def parameters(self, stride: int, partials: int, locks: int) -> bytes:
        strays = self.labels.size - 1 if self.labels.keeps_strays else NO_GROUP
        if self.hashed:
            hashing = stride, partials, 33 - self.states.bit_length(), locks, LOCKS - 1
            return struct.pack("=7q", strays, self.states, *hashing)
        words = struct.pack("=5q", strays, self.states, self.labels.size, stride, self.copies)
        lists = self.lists
        return words + struct.pack("=2i", lists.patches, lists.capacity) if lists else words


def configure_scatter(
    layouts: Sequence[Layout], work: Workload, processors: int, request: Request, shared_bytes: int
) -> tuple[Sequence[Layout], Config, Tally]:
    """Returns the layouts, config and tally for blocks that may have `shared_bytes`."""
    sizes, labels, depth = work.sizes, request.labels, work.slice_length
    assert labels is not None
    only_counts = [term.accumulator for term in request.terms] == [Count()]
    layouts, config = _walk(layouts, work, processors, only_counts)
    finder = _finder(request, labels)
    room = shared_bytes - _SHARED_LOCK_BYTES - finder.shared_bytes
    team_bytes, fewer = labels.size * (4 if only_counts else _spaced(sizes.state)), config
    while fewer.teams * team_bytes > room and (halved := _with_half_the_teams(fewer, depth)):
        fewer = halved
    if fewer.teams * team_bytes > room:
        slots = power_down(min(_USUAL_SLOTS, room // (_spaced(sizes.state) + 8)))
        tally = Tally(labels, finder, True, max(slots, 2), 1, sizes.state, only_counts)
        return layouts, config, tally
    worthwhile = depth // (_ELEMENTS_PER_STATE * labels.size)
    usual = min(_USUAL_TALLY_BYTES, room) if sizes.state <= _MOST_LIGHT_STATE_BYTES else room
    fitting = usual // (fewer.teams * team_bytes)
    most_copies = WARP if only_counts else _MOST_COPIES
    copies = power_down(min(fitting, worthwhile, fewer.lanes, most_copies))
    states = fewer.teams * labels.size * copies
    tally = Tally(labels, finder, False, states, copies, sizes.state, only_counts)
    by_words = all(_BY_WORDS.fullmatch(term.accumulator.cuda_type) for term in request.terms)
    if by_words and sizes.state <= _MOST_LIGHT_STATE_BYTES:
        return layouts, fewer, tally
    return layouts, *_with_lists(request, fewer, tally, depth, shared_bytes)


def _with_lists(
    request: Request, config: Config, tally: Tally, depth: int, shared_bytes: int
) -> tuple[Config, Tally]:
    """Makes room for lists with fewer copies and teams. If no patch fits, it changes nothing."""
    fed = [node for term in request.terms for node in term[1:5] if node is not None]
    nodes = [request.nodes[number] for number in needed(request.nodes, fed)]
    fields = {-1: np.dtype(np.int64)} if request.index_strides is not None else {}
    fields |= {node.detail: node.dtype for node in nodes if node.operation == "load"}
    most_states = min(_LISTED_STATES, shared_bytes // 2 // _spaced(tally.state_bytes))
    size, fewer = tally.labels.size, config
    while fewer.teams * size > most_states and (halved := _with_half_the_teams(fewer, depth)):
        fewer = halved
    copies = power_down(min(tally.copies, most_states // (fewer.teams * size)))
    patch = config.variant.values_per_state * THREADS
    # Short lists leave room for a third block, without which light states lose on blocky labels.
    entries = _MOST_ENTRIES // (4 if tally.state_bytes <= _MOST_LIGHT_STATE_BYTES else 1)
    for patches in range(ceil_div(min(depth * fewer.teams, entries), patch), 0, -1):
        lists = Lists(fields, patch, patches)
        listed = tally._replace(states=fewer.teams * size * copies, copies=copies, lists=lists)
        if listed.shared_bytes <= shared_bytes:
            return fewer, listed
    return config, tally


def _finder(request: Request, labels: Labels) -> Finder:
    if labels.bins and (node := request.nodes[request.terms[0].label_nodes[0]]).operation == "cast":
        dtype = request.nodes[node.inputs[0]].dtype
        is_short_integer = dtype.kind in "biu" and dtype.itemsize <= 2
        if is_short_integer and (finder := finder_of_short_integers(labels.bins)):
            return finder._replace(nodes=node.inputs)
    return finder_of(labels)


def _spaced(state_bytes: int) -> int:
    """The bytes between states in shared memory, as in tallies.cuh."""
    return state_bytes | 8


def _walk(
    layouts: Sequence[Layout], work: Workload, processors: int, is_count: bool
) -> tuple[Sequence[Layout], Config]:
    """Returns the layouts and config of a plain reduction, but with one output per thread."""
    elements = _PATCH_ELEMENTS * (2 if is_count else 1)
    sizes = work.sizes._replace(widest_tile=elements, subtotal_length=0)
    one_state = sizes._replace(state=STATE_BYTES_PER_THREAD)
    if work.is_small:
        layouts, configs = general_configs(layouts, one_state)
    else:
        layouts, configs = configs_for(layouts, one_state)
    layout = largest_of(layouts)
    # A tally splits the work in its own way, so more lanes need only fill the blocks.
    config, _ = cheapest(configs, work._replace(layout=layout, sizes=one_state), processors, 2)
    if work.is_small:
        return layouts, config
    # A thread's elements lie side by side, where they are likeliest to share a label. A count
    # looks for no runs, and reads 5% faster if neighbouring threads' elements are interleaved.
    variant, pitch = config.variant, config.pitch if is_count else 1
    element_bytes = sum(variant.tile.loaded(sizes.operands))
    deepest = power_down(min(elements, _PATCH_BYTES // element_bytes) // variant.tile.width)
    is_long = layout.reduced[variant.depth_axis].extent >= deepest * variant.reduced_width * pitch
    depth = deepest if is_long else min(variant.depth, deepest)
    return layouts, config._replace(variant=variant._replace(depth=depth), pitch=pitch)


def _with_half_the_teams(config: Config, depth: int) -> Config | None:
    """Trades half the teams for twice the lanes, or None if `depth` elements can't use them."""
    more = 2 * config.lanes <= min(depth, THREADS)
    if more and config.stacks > 1:
        return config._replace(stacks=config.stacks // 2, lanes=2 * config.lanes)
    if more and config.breadth >= 2 * _LEAST_BREADTH:
        return config._replace(breadth=config.breadth // 2, lanes=2 * config.lanes)
    return None
