"""An authenticated request, and the threads and memory that its work draws on."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cachetools import LRUCache
from fastapi import Request, Response

from ...data.errors import FeedloomError
from ...data.store.viewer_queries import Needs
from ...rankers.visibility.loader import ViewerContext
from ..auth.api_keys import SCOPES, ApiKey
from ..wiring import Services
from .fair_share import ByteBudget, Turns
from .load_shedding import BoundedThreadPool, RankingQueue, Requester
from .rate_limit import InFlightLimiter, RateLimiter
from .responses import in_chunks, reply
from .write_queue import WriteQueue

T = TypeVar("T")

MAX_USER_REQUESTS = 100
"""Requests that one user's tokens may have open at once."""

_READ_THREADS = 6
_WRITE_THREADS = 4
_MAX_KNOWN_KEYS = 1024
_BUDGET_BYTES = 32 << 20
_SMALL_BODY_BYTES = 64 << 10  # uvicorn buffers this much in any case
_SMALL_RESPONSE_BYTES = 256 << 10


class ApiState:
    """What one process's requests share: the services, rate limiters, thread pools and memory budgets."""

    def __init__(self, services: Services) -> None:
        self.services = services
        limits = services.settings.limits
        self.user_rate_limiter = RateLimiter(limits.user_per_minute, "limits.user_per_minute")
        self.key_rate_limiter = RateLimiter(limits.key_per_minute, "limits.key_per_minute")
        self.user_requests = InFlightLimiter(MAX_USER_REQUESTS)
        self.token_turns = Turns(1)
        self.ranking = RankingQueue(services.settings.server.max_wait_ms)
        # Separate pools, so that writers who wait for the database's lock hold up no reader.
        self.reads = BoundedThreadPool("read", _READ_THREADS, give_way=self.ranking.give_way)
        self.writes = BoundedThreadPool("write", _WRITE_THREADS)
        self.write_turns, self.write_queue = Turns(1), WriteQueue(services.store)
        # Separate budgets, so that users who send slowly hold up none of the app's own batches.
        self.user_bodies = ByteBudget(_BUDGET_BYTES, share=min(limits.user_body_bytes, _BUDGET_BYTES // 2))
        self.key_bodies = ByteBudget(_BUDGET_BYTES, share=_BUDGET_BYTES)
        self.responses = ByteBudget(_BUDGET_BYTES, share=_BUDGET_BYTES // 2)
        self.draining = False
        """The server is stopping, so `/readyz` fails."""
        self.known_keys: LRUCache[str, ApiKey] = LRUCache(_MAX_KNOWN_KEYS)
        """By digest. It only spares a hop to a thread: `Caller.with_viewer` checks for revocation."""


@dataclass(slots=True)
class Caller:
    """An authenticated request, from a server key or a user's token."""

    api_state: ApiState
    request: Request
    viewer_id: str | None
    scope: str | None = None
    """None for a user's token."""
    key_digest: str | None = None
    held: AsyncExitStack = field(default_factory=AsyncExitStack)
    """What is given back once the response has been sent."""
    unknown_parameters: Sequence[str] = ()
    arrived: float = field(default_factory=time.monotonic)

    @property
    def services(self) -> Services:
        return self.api_state.services

    @property
    def by_user(self) -> bool:
        return self.scope is None

    @property
    def requester(self) -> Requester:
        return Requester(user_id=self.viewer_id, key_digest=self.key_digest)

    def require(self, scope: str, what: str) -> None:
        """Refuse all but a server key with at least this scope. `what` names the thing in the error."""
        if self.scope is None or SCOPES.index(self.scope) < SCOPES.index(scope):
            raise FeedloomError(f"{what} needs a server key of scope {scope}", "forbidden")

    def actor(self) -> str:
        """The id of the acting user, for a route that needs one."""
        if self.viewer_id is None:
            raise FeedloomError("viewer: name the acting user in the query, as ?viewer=ID")
        return self.viewer_id

    async def body(self) -> bytes:
        """Read the request's body, up to the caller's limit. A large one first waits for room in memory."""
        setting = "user_body_bytes" if self.by_user else "body_bytes"
        limit: int = getattr(self.services.settings.limits, setting)
        expected = int(self.request.headers.get("content-length", limit))
        if expected > limit:
            raise _too_large(limit, setting)
        budget = self.api_state.user_bodies if self.by_user else self.api_state.key_bodies
        stream, chunks, size, is_reserved = self.request.stream(), [], 0, False
        while part := await self._next_part(stream):
            chunks.append(part)
            if (size := size + len(part)) > limit:
                raise _too_large(limit, setting)
            if size >= _SMALL_BODY_BYTES and not is_reserved:
                await self.held.enter_async_context(budget.reserve(self.requester, expected))
                is_reserved = True
            if len(part) < _SMALL_BODY_BYTES:
                break
        return b"".join(chunks)

    async def _next_part(self, stream: AsyncIterator[bytes]) -> bytes:
        """At least `_SMALL_BODY_BYTES` more of the body, or all that is left. They have one deadline."""
        seconds, part = self.services.settings.server.client_timeout_seconds, bytearray()
        try:
            async with asyncio.timeout(seconds):
                while len(part) < _SMALL_BODY_BYTES and (chunk := await anext(stream, b"")):
                    part += chunk
        except TimeoutError:
            raise FeedloomError(
                f"the body stalled for {seconds:g} s (server.client_timeout_seconds); send it again",
                "timeout",
            ) from None
        return bytes(part)

    async def reply_with(self, read: Callable[[], Awaitable[Any]]) -> Response:
        """Answer with what `read` gives. A large answer holds room in memory until the client has taken it.

        If there is no room the answer is dropped, and read again once there is.
        """
        budget, response = self.api_state.responses, reply(await read())
        if (size := len(response.body)) <= _SMALL_RESPONSE_BYTES:
            return response
        if not budget.has_room(self.requester, size):
            response = None
        await self.held.enter_async_context(budget.reserve(self.requester, size))
        return in_chunks(response or reply(await read()))

    def with_viewer(self, work: Callable[[ViewerContext], T]) -> T:
        """Refuse a revoked key, and then call `work` with the viewer's context. It blocks: use a thread."""
        with self.services.viewer_context(self.viewer_id, self.key_digest) as viewer:
            return work(viewer)

    def read(self, work: Callable[[ViewerContext], T]) -> Awaitable[T]:
        """Run `work` in the pool for reads."""
        return self.api_state.reads.run(lambda: self.with_viewer(work), self.requester)

    def write(self, work: Callable[[], T]) -> Awaitable[T]:
        """Run `work` in the pool for writes. It is for `work` to refuse a revoked key."""
        return self.api_state.writes.run(work, self.requester)

    def rank(self, work: Callable[[ViewerContext, bool], T]) -> Awaitable[T]:
        """Run `work` in the ranking queue. Its second argument says to skip the heavy ranker."""
        return self.api_state.ranking.run(
            lambda light_only: self.with_viewer(lambda viewer: work(viewer, light_only)), self.requester
        )

    def page(self, work: Callable[[ViewerContext, bool], T], needs: Needs, *, ranks: bool) -> Awaitable[T]:
        """Like `rank` or `read`, for a feed's page, which may be read from a replica."""

        def read(light_only: bool = False) -> T:
            return self.services.read_page(
                lambda viewer: work(viewer, light_only), self.viewer_id, self.key_digest, needs, self.arrived
            )

        return (self.api_state.ranking if ranks else self.api_state.reads).run(read, self.requester)


def _too_large(limit: int, setting: str) -> FeedloomError:
    return FeedloomError(f"the body is over {limit:,} bytes (limits.{setting}); send less", "too_large")
