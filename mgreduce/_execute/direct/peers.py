"""The channels between workers. Each leads one way, so that two workers can send at once.

A thread at the far end puts what arrives into an inbox, from which the turn takes it.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self
from weakref import WeakValueDictionary

from distributed import Worker

from mgreduce._backends import moving
from mgreduce._compat.workers import is_cuda_worker
from mgreduce._execute.direct.channel import WATCH_SECONDS, Channel, close_ended
from mgreduce._execute.direct.collectives import Group, Parcel
from mgreduce._execute.direct.opening import start_opening
from mgreduce._plan.place import Obstacle

# A worker remembers this many failed turns, so as to drop their parcels when they arrive.
_REMEMBERED_FAILURES = 256


class _Inbox(defaultdict[str, SimpleQueue[Parcel | None]]):
    """One turn's parcels, by sender. None says that the sender has hung up."""


class Peers:
    """A worker's idle channels to other workers, and the inboxes of its turns."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.idle: defaultdict[str, list[Channel]] = defaultdict(list)
        # An inbox lives while its turn runs, or while a channel's latest parcel was for it.
        self._inboxes: WeakValueDictionary[str, _Inbox] = WeakValueDictionary()
        self._failed: deque[str] = deque(maxlen=_REMEMBERED_FAILURES)
        self._lock = threading.Lock()

    def inbox(self, turn: str) -> _Inbox:
        with self._lock:
            return self._inboxes.setdefault(turn, _Inbox(SimpleQueue))

    def fail(self, turn: str) -> None:
        with self._lock:
            self._failed.append(turn)
            self._inboxes.get(turn, _Inbox()).clear()

    def has_failed(self, turn: str) -> bool:
        with self._lock:
            return turn in self._failed

    def collect(self, channel: Channel) -> None:
        """Receives a peer's parcels until it hangs up."""
        inbox, sender, has_gpu = _Inbox(SimpleQueue), "", is_cuda_worker(self.worker)
        channel.spins = False  # Polling would keep the GIL from the turn's thread.
        try:
            while True:
                turn, sender, labels, on_gpu = channel.receive()
                inbox = self.inbox(turn)
                try:
                    arrays = [*map(moving.for_another_thread, channel.arrays(on_gpu and has_gpu))]
                except Exception:  # The turn may not have begun, and its inbox would be lost.
                    self.fail(turn)
                    raise
                with self._lock:
                    if turn not in self._failed:
                        inbox[sender].put(Parcel(arrays, labels))
                del arrays
        finally:
            inbox[sender].put(None)


class Exchanges:
    """What one turn of a worker swaps with its peers. It gives up if the client hangs up."""

    def __init__(self, peers: Peers, turn: str, address: str, client: Channel) -> None:
        self._peers, self._turn, self._address, self._client = peers, turn, address, client
        self._inbox = peers.inbox(turn)
        self._channels: dict[str, Channel] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error:
            self._peers.fail(self._turn)
        for address, channel in self._channels.items():
            channel.watch = None
            if error:
                channel.close()
            else:
                self._peers.idle[address].append(channel)

    def group(self, members: Sequence[str]) -> Group:
        return Group(members.index(self._address), len(members), partial(self._swap, members))

    def _swap(self, members: Sequence[str], parcels: Mapping[int, Parcel]) -> list[Parcel]:
        for rank, (arrays, labels) in parcels.items():
            channel = self._channel_to(members[rank])
            leaving = [moving.for_sending(array, channel.carries_gpu_arrays) for array in arrays]
            note = self._turn, self._address, labels, any(map(moving.is_on_gpu, arrays))
            channel.send(note, [ready() for ready in leaving])
            self._peers.worker.transfer_outgoing_bytes_total += sum(a.nbytes for a in arrays)
        return [self._parcel_from(members[rank]) for rank in parcels]

    def _parcel_from(self, sender: str) -> Parcel:
        while True:
            with suppress(Empty):
                if (parcel := self._inbox[sender].get(timeout=WATCH_SECONDS)) is None:
                    raise Obstacle(f"{sender} has given up")
                return parcel
            self._watch()

    def _watch(self) -> None:
        if self._peers.has_failed(self._turn):
            raise Obstacle(f"{self._address} could not take in a peer's arrays")
        if any(channel.has_ended() for channel in (self._client, *self._channels.values())):
            raise Obstacle("the client or a peer has hung up")

    def _channel_to(self, address: str) -> Channel:
        while address not in self._channels:
            try:
                channel = self._peers.idle[address].pop()
            except IndexError:
                close_ended(self._peers.idle)
                channel = _opened(self._peers.worker, address, self._watch)
            if channel.has_ended():  # A parcel would be lost without an error.
                channel.close()
            else:
                channel.watch, self._channels[address] = self._watch, channel
        return self._channels[address]


def _opened(worker: Worker, address: str, watch: Callable[[], None]) -> Channel:
    opening = start_opening(worker, address, None)
    try:
        while not wait([opening], WATCH_SECONDS).done:
            watch()
    except BaseException:
        opening.add_done_callback(_close_unwanted)
        raise
    if opening.cancelled() or opening.exception():
        raise Obstacle(f"{worker.address} can't reach {address}")
    return opening.result()


def _close_unwanted(opening: Future[Channel]) -> None:
    if not (opening.cancelled() or opening.exception()):
        opening.result().close()
