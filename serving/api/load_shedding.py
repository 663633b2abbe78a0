"""Load shedding. Requests' work runs in threads, off the event loop, behind bounded queues."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median_low
from typing import NamedTuple, TypeVar

from ...data.errors import FeedloomError
from .fair_share import MAX_WAITING, Turns
from .responses import SHED, overloaded
from .threads import Threads

T = TypeVar("T")

STALL_SECONDS = 3
_GIVE_WAY_SECONDS = 0.1


class Requester(NamedTuple):
    """Who takes turns with whom: a user's tokens, a server key acting for one user, or a key for none."""

    user_id: str | None = None
    key_digest: str | None = None


class BoundedThreadPool:
    """A thread pool that gives a user one thread at a time, and any other requester half of them.

    It refuses work once `MAX_WAITING` calls have had their turn and are unfinished. It also refuses a call
    that has waited `STALL_SECONDS` with none succeeding, or each call in a queue would wait out a frozen
    database's deadline in turn. Use it on the event loop.
    """

    def __init__(self, name: str, threads: int, *, give_way: Callable[[], object] | None = None) -> None:
        """Each call in one user's flood first runs `give_way`, which may block."""
        self._threads, self._give_way = Threads(name), give_way
        # Calls wait here and not for the threads, so that results cannot pile up ahead of the event loop.
        self._free_threads = asyncio.Semaphore(threads)
        self._user_turns, self._other_turns = Turns(1), Turns(max(threads // 2, 1))
        self._waiting = 0
        self._succeeded_at = 0.0

    async def run(self, work: Callable[[], T], requester: Requester | None = None) -> T:
        """With no `requester`, the call does not wait for a turn."""
        arrived = time.monotonic()
        turns = self._user_turns if requester and requester.user_id else self._other_turns
        async with turns.take(requester) if requester else nullcontext():
            if self._waiting >= MAX_WAITING:
                raise overloaded()
            self._waiting += 1
            try:
                async with self._free_threads:
                    if self._give_way and self._user_turns.is_flooded_by(requester):
                        await self._threads.run(self._give_way)
                    return await self.run_unless_stalled(work, arrived)
            finally:
                self._waiting -= 1

    async def run_unless_stalled(self, work: Callable[[], T], arrived: float) -> T:
        """For a caller with a queue of its own, which the work joined at the time `arrived`."""
        if time.monotonic() - max(arrived, self._succeeded_at) > STALL_SECONDS:
            raise FeedloomError("the database is not answering; try again shortly", "unavailable")
        try:
            result = await self._threads.run(work)
        except FeedloomError as error:
            if error.code != "unavailable":  # the request's fault, and no sign of a stall
                self._succeeded_at = time.monotonic()
            raise
        self._succeeded_at = time.monotonic()
        return result


class LoadShedder:
    """Decides which requests in a single-server queue are ranked in full, ranked lightly, or refused.

    A burst and the start of an overload look alike on arrival, so both are let in. They differ by the time
    that someone has waited too long: in an overload, requests are still coming faster than they can be
    served. From then on a request that would wait too long is refused at once, until none has been for a
    while. Times are in seconds.
    """

    MIN_OVERLOAD_REQUESTS = 8  # up to this many pending requests are never an overload, however slow
    OVERLOAD_UTILIZATION = 1.5  # arrivals per departure
    MAX_WAIT_FACTOR = 15  # a wait of this many times `max_wait` is an overload at any utilization
    COOLDOWN_SECONDS = 1.0  # an overload lasts until this long after the last refusal
    SERVICE_TIME_SAMPLES = 9
    LIGHT_WAIT_SHARE = 0.5  # of `max_wait`; a longer wait or backlog skips the heavy ranker
    ARRIVAL_WINDOW_SHARE = 0.75  # of `max_wait`; short enough that a burst has left the window

    def __init__(self, max_wait: float) -> None:
        self.pending = 0
        """Requests that are waiting or being served. The queue keeps this count."""
        self._max_wait = max_wait
        self._arrivals: deque[float] = deque(maxlen=MAX_WAITING)
        self._service_times = deque([0.0], maxlen=self.SERVICE_TIME_SAMPLES)
        self._service_time = 0.0  # their median, which a slow one-off does not move
        self._refusing_until = 0.0

    def arrive(self, now: float) -> None:
        """Record a request's arrival, and raise if it is refused at once."""
        self._arrivals.append(now)
        would_wait_too_long = (
            now < self._refusing_until and self.pending * self._service_time > self._max_wait
        )
        if would_wait_too_long or self.pending >= MAX_WAITING:
            raise self._refuse(now)

    def begin(self, arrived: float, now: float) -> bool:
        """At a request's turn: raise if it is refused, or else return whether to rank it lightly."""
        waited = now - arrived
        if waited > self._max_wait and (now < self._refusing_until or self._is_overloaded(waited, now)):
            raise self._refuse(now)
        backlog = (self.pending - 1) * self._service_time
        return max(waited, backlog) > self._max_wait * self.LIGHT_WAIT_SHARE

    def finish(self, service_time: float) -> None:
        self._service_times.append(service_time)
        self._service_time = median_low(self._service_times)

    def _is_overloaded(self, waited: float, now: float) -> bool:
        window = self._max_wait * self.ARRIVAL_WINDOW_SHARE
        utilization = sum(at > now - window for at in self._arrivals) * self._service_time / window
        return self.pending > self.MIN_OVERLOAD_REQUESTS and (
            utilization > self.OVERLOAD_UTILIZATION or waited > self.MAX_WAIT_FACTOR * self._max_wait
        )

    def _refuse(self, now: float) -> FeedloomError:
        self._refusing_until = now + self.COOLDOWN_SECONDS
        return overloaded()


class RankingQueue:
    """Ranks first pages one at a time: on one core, running several at once only makes each one later.

    A user has one request in the queue, so that the rest of a flood neither delays nor sheds anyone else's.
    """

    def __init__(self, max_wait_ms: int) -> None:
        max_wait = max_wait_ms / 1000 or float("inf")
        self._shedder = LoadShedder(max_wait)
        self._longest_turn_wait = LoadShedder.MAX_WAIT_FACTOR * max_wait
        self._turns = Turns(1)
        self._thread = BoundedThreadPool("rank", 1)
        self._lock = asyncio.Lock()
        self._idle = threading.Event()
        self._idle.set()

    def give_way(self) -> None:
        """Block a thread of bulk work until the queue is empty, or for a moment at most.

        A ranking lets go of the GIL hundreds of times, and beside a busy thread must wait for it each time.
        """
        self._idle.wait(_GIVE_WAY_SECONDS)

    async def run(self, work: Callable[[bool], T], requester: Requester) -> T:
        """`work` is told whether to rank lightly."""
        arrived = time.monotonic()
        if requester.user_id is None:
            return await self._queue(work, arrived)
        async with self._turns.take(requester):
            is_flood = self._turns.pending[requester] > LoadShedder.MIN_OVERLOAD_REQUESTS
            if is_flood and time.monotonic() - arrived > self._longest_turn_wait:
                raise overloaded()
            return await self._queue(work, arrived)

    async def _queue(self, work: Callable[[bool], T], arrived: float) -> T:
        shedder = self._shedder
        shedder.arrive(time.monotonic())
        shedder.pending += 1
        self._idle.clear()
        try:
            async with self._lock:
                began = time.monotonic()
                if light_only := shedder.begin(arrived, began):
                    SHED.labels("light").inc()
                result = await self._thread.run_unless_stalled(lambda: work(light_only), arrived)
                shedder.finish(time.monotonic() - began)
                return result
        finally:
            shedder.pending -= 1
            if not shedder.pending:
                self._idle.set()
