"""Limits on what one caller holds at once, so that others do not wait for it. Use them on the event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from .responses import overloaded

MAX_WAITING = 500
"""The most requests in any one queue."""

_MAX_BUDGET_WAIT_SECONDS = 30
_FLOOD_REQUESTS = 16


class Turns:
    """A queue for each caller, which lets `at_once` of its requests go on, in order of arrival."""

    def __init__(self, at_once: int) -> None:
        self.pending: Counter[Hashable] = Counter()
        """Each caller's requests that wait for a turn or have one."""
        self._at_once = at_once
        self._queues: dict[Hashable, asyncio.Semaphore] = {}

    def is_flooded_by(self, caller: Hashable) -> bool:
        """Whether the caller has more requests pending than one person's app would make."""
        return self.pending[caller] > _FLOOD_REQUESTS

    @asynccontextmanager
    async def take(self, caller: Hashable) -> AsyncIterator[None]:
        if self.pending[caller] >= MAX_WAITING:
            raise overloaded()
        self.pending[caller] += 1
        try:
            async with self._queues.setdefault(caller, asyncio.Semaphore(self._at_once)):
                yield
        finally:
            self.pending[caller] -= 1
            if not self.pending[caller]:
                del self.pending[caller], self._queues[caller]


class ByteBudget:
    """Memory for large bodies: `total` bytes, of which one caller holds at most `share`.

    A body that is larger than `share` counts as `share`, so that it can still be sent.
    """

    def __init__(self, total: int, share: int) -> None:
        self._free, self._share = total, share
        self._held: Counter[Hashable] = Counter()
        self._released = asyncio.Event()

    def has_room(self, caller: Hashable, size: int) -> bool:
        return min(size, self._share) <= min(self._free, self._share - self._held[caller])

    @asynccontextmanager
    async def reserve(self, caller: Hashable, size: int) -> AsyncIterator[None]:
        """Hold `size` bytes. Waits for room, and raises `overloaded` if none comes."""
        size = min(size, self._share)
        try:
            async with asyncio.timeout(_MAX_BUDGET_WAIT_SECONDS):
                while not self.has_room(caller, size):
                    await self._released.wait()
        except TimeoutError:
            raise overloaded() from None
        self._free -= size
        self._held[caller] += size
        try:
            yield
        finally:
            self._free += size
            self._held -= Counter({caller: size})  # which also forgets a caller who holds nothing
            self._released.set()
            self._released.clear()
