"""Runs a delivery on a Dask cluster."""

from collections import Counter, deque
from collections.abc import Collection
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dask.optimization import cull
from dask.order import order

from mgreduce._cli.delivery import Delivery, Key, step_of
from mgreduce._cli.errors import CommandError
from mgreduce._cli.progress import Progress
from mgreduce._files.errors import MissingFileError

if TYPE_CHECKING:
    from distributed import Client, Future

PARCELS_PER_THREAD = 2
POLL_SECONDS = 0.5
UNFINISHED_STATES = ("waiting", "queued", "no-worker", "processing")


def deliver(client: "Client", delivery: Delivery, progress: Progress) -> None:
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        _deliver(client, delivery, progress)
    except KilledWorker as error:
        raise CommandError(
            "workers died on the same task again and again, most likely for lack of memory: "
            "see their logs, or make chunks smaller with DASK_ARRAY__CHUNK_SIZE=32MiB"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise CommandError("the scheduler was lost, or cancelled the work: see its log") from error
    except MissingFileError as error:
        raise CommandError(f"on a worker, {error}: workers must see it at that path") from error


def _deliver(client: "Client", delivery: Delivery, progress: Progress) -> None:
    """Asks for a few parcels at a time, or workers would pile them up faster than they are written.

    Groups and windows that cross chunks make parcels share tasks. Such parcels are asked for one
    after the other, and what they share is held in between, so that no task runs twice.
    """
    from distributed import wait

    waiting = deque(sorted(delivery.parcels, key=order(delivery.graph).__getitem__))
    unsent = cull(delivery.graph, delivery.parcels)[1]
    unsent_users = Counter(key for needs in unsent.values() for key in needs)
    held: dict[Key, Future] = {}
    running: dict[Future, int] = {}  # The work in each.
    total, done = delivery.count_work(unsent), 0
    while waiting or running:
        room = PARCELS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        while waiting and len(running) < room:
            key = waiting.popleft()
            graph, _ = cull(delivery.graph, [key])
            new = [own for own in graph if own in unsent]
            unsent_users.subtract(need for own in new for need in unsent.pop(own))
            shared = [own for own in new if unsent_users[own]]
            future, *kept = client.get(graph, [key, *shared], sync=False)
            held.update(zip(shared, kept, strict=True))
            for own in [own for own in graph if own in held and not unsent_users[own]]:
                held.pop(own).release()
            running[future] = delivery.count_work(new)
        with suppress(TimeoutError):
            wait(list(running), POLL_SECONDS, "FIRST_COMPLETED")
        for future in [future for future in running if future.done()]:
            delivery.unpack(future.key, list(future.result()))
            done += running.pop(future)
            future.release()
        if progress.is_shown:
            work = {future.key: count for future, count in running.items()}
            partly = client.run_on_scheduler(_count_finished, work, delivery.instant_steps)
            progress.fraction = min(max((done + partly) / total, progress.fraction), 1)


def _count_finished(work: dict[Key, int], uncounted: Collection[str], dask_scheduler: Any) -> int:
    """The finished tasks behind the parcels in `work`, which says how many each has."""
    finished = 0
    for key in work.keys() & dask_scheduler.tasks.keys():
        unfinished, frontier = set(), [dask_scheduler.tasks[key]]
        while frontier:
            task = frontier.pop()
            if task.state in UNFINISHED_STATES and task.key not in unfinished:
                unfinished.add(task.key)
                frontier.extend(task.dependencies)
        finished += work[key] - sum(step_of(key) not in uncounted for key in unfinished)
    return finished
