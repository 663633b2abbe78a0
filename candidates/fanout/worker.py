"""Fan-out workers. Each lane's loop relays outbox rows to the queue, and does the jobs that it takes."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from prometheus_client import Counter

from ...data.errors import FeedloomError
from ...data.redis.client import RedisClient, RedisDown
from ...data.store.database import Store
from ...data.times import MINUTE, SECOND, wall_clock
from . import outbox, push_pull
from .fanout import Deliverer
from .queues import Job, JobQueue, Lane, QueueDown, StreamQueue

GIVE_UP_AFTER = 5 * MINUTE
"""How long posts wait in the outbox for a Redis that is down."""

_BATCH_SIZE = {Lane.ORDINARY: 500, Lane.LARGE: 8}
_LEASE_RETRIES = 3  # a lease outlasts a takeover, so a job is queued twice only if the queue has lost it
_IDLE_SECONDS = 0.05
_LONG_IDLE_SECONDS = 0.25  # each poll takes the GIL from a request, so an idle lane backs off to this
_BACKOFF_SECONDS = 0.5
_UPKEEP_SECONDS = 3
_GIVE_UP_SECONDS = 1
_WARNING_SECONDS = 20  # between the warnings of one loop
_END_OF_TIME = 2**63 - 1

_log = logging.getLogger(__name__)
_failures = Counter("feedloom_fanout_failures", "Jobs that failed for a cause other than an outage.")


class Worker:
    """Relays and delivers the jobs of one lane. It is for one thread."""

    def __init__(self, store: Store, redis: RedisClient, lane: Lane) -> None:
        self.queue = _open_queue(store, redis, lane)
        self._store = store
        self._lane = lane
        self._deliverer = Deliverer(store, redis)
        self._retry_ms = round(store.settings.fanout.retry_seconds * SECOND)
        # Both outlast an outage, after which the work goes on where it stopped.
        self._claimed: list[Job] = []
        self._taken: list[Job] = []
        self._queue_is_down = False

    def step(self) -> bool:
        """Relay and do one batch. False if there was nothing to do."""
        try:
            relayed = self.relay()
            return self.work() or relayed
        except (RedisDown, QueueDown) as error:
            self._queue_is_down |= isinstance(error, QueueDown)
            outbox.give_up(self._store, wall_clock() - GIVE_UP_AFTER)
            if self._claimed:  # the queue may be down while timelines are not, so do without it
                self._deliver(self._claimed)
                self._claimed = []
            raise

    def relay(self) -> bool:
        """Put one batch of due outbox rows on the queue. False if there were none.

        If the queue is down, or has had its chance, the batch is delivered here instead.
        """
        overdue = False
        if not self._claimed:
            self._claimed, overdue = outbox.claim(
                self._store, self._lane, limit=_BATCH_SIZE[self._lane], lease_ms=_lease_ms(self._store)
            )
        if not self._claimed:
            return False
        if overdue or self._queue_is_down:
            self._deliver(self._claimed)
        else:
            self.queue.put(self._claimed)
        self._claimed = []
        return True

    def work(self) -> bool:
        """Deliver one batch of jobs from the queue. False if there were none."""
        jobs = self._taken = self._taken or self.queue.take(_BATCH_SIZE[self._lane])
        self._queue_is_down = False
        if jobs:
            self._deliver(jobs)
        self._taken = []
        self.queue.acknowledge()
        return bool(jobs)

    def close(self) -> None:
        self.queue.close()

    def _deliver(self, jobs: Sequence[Job]) -> None:
        """Deliver a batch. If it fails, bisect it, so that only the failing job is retried."""
        try:
            self._deliverer.deliver(jobs)
        except (RedisDown, *self._store.outages):
            raise
        except Exception as error:
            if half := len(jobs) // 2:
                self._deliver(jobs[:half])
                self._deliver(jobs[half:])
            else:
                _failures.inc()
                _log.exception("fan-out failed for log entry %d", jobs[0].seq)
                outbox.record_failure(self._store, jobs[0], repr(error), retry_ms=self._retry_ms)


def run_delivery(store: Store, redis: RedisClient, stop: threading.Event) -> None:
    """Deliver until stopped, through any outage. Any number of threads and processes may run this."""
    if not redis.present:
        _repeat(store, lambda: outbox.give_up(store, _END_OF_TIME), stop, _GIVE_UP_SECONDS)
        return
    last_generation = None

    def upkeep() -> None:
        nonlocal last_generation
        outbox.reschedule_far_rows(store, lease_ms=_lease_ms(store))
        generation = store.head().generation
        if last_generation in (None, generation):  # not in the middle of an import
            push_pull.classify_authors(store, generation)
        last_generation = generation

    with ExitStack() as stack:
        workers = {lane: stack.enter_context(closing(Worker(store, redis, lane))) for lane in Lane}
        for lane, worker in workers.items():
            thread = threading.Thread(
                target=_repeat,
                args=(store, worker.step, stop, _IDLE_SECONDS),
                name=f"fanout-{lane}",
                daemon=True,
            )
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        _repeat(store, upkeep, stop, _UPKEEP_SECONDS)


def _lease_ms(store: Store) -> int:
    return round(_LEASE_RETRIES * store.settings.fanout.retry_seconds * SECOND)


def _repeat(store: Store, step: Callable[[], Any], stop: threading.Event, idle_seconds: float) -> None:
    """Run a step until stopped, pausing when it returns a false value. Failures are logged now and then."""
    warned_at = busy_at = -math.inf
    while not stop.is_set():
        try:
            busy = step()
        except RedisDown:  # the RedisClient logs those itself
            stop.wait(_BACKOFF_SECONDS)
        except Exception as error:
            if time.monotonic() - warned_at > _WARNING_SECONDS:
                warned_at = time.monotonic()
                is_outage = isinstance(error, (QueueDown, *store.outages))
                _log.warning("fan-out: %s", str(error).partition("\n")[0], exc_info=not is_outage)
            stop.wait(_BACKOFF_SECONDS)
        else:
            if busy:
                busy_at = time.monotonic()
            else:
                stop.wait(max(idle_seconds, min(time.monotonic() - busy_at, _LONG_IDLE_SECONDS)))


def _open_queue(store: Store, redis: RedisClient, lane: Lane) -> JobQueue:
    settings = store.settings.fanout
    if settings.queue == "redis":
        return StreamQueue(redis, lane, settings.retry_seconds)
    try:
        from .kafka import KafkaQueue
    except ImportError:
        raise FeedloomError('fanout.queue is "kafka": install Feedloom with its kafka extra') from None
    topic = f"{redis.prefix.replace(':', '-')}{lane}"
    # A copy of the home shares the topic. In a group of its own, it takes no jobs away from this one.
    return KafkaQueue(settings, topic, group=f"{topic}-{store.identity.copy}")
