"""Traffic over HTTP. Open loop: a request leaves when it is due, and is timed from then."""

import asyncio
import secrets
import time
from itertools import count
from typing import NamedTuple

import aiohttp
import numpy as np
import orjson

READS_PER_WRITE = 50
UNKNOWN = 0.02
"""The share of viewers whom no event names."""


class Answer(NamedTuple):
    status: int
    ms: float
    body: dict
    retry_after: str | None


class Traffic:
    def __init__(self, server, users, actions, active):
        self._without_timeline = set(active)
        self._users, self._weights = users, (actions + 1) / (actions + 1).sum()
        self._run, self._serial = secrets.token_hex(4), count()
        self._reads, self._shown = count(1), ["p0"]
        self.rng = np.random.default_rng(0)
        self.session = aiohttp.ClientSession(
            server.url,
            headers={"Authorization": f"Bearer {server.key}"},
            connector=aiohttp.TCPConnector(limit=0),
        )

    def new_id(self):
        return f"{self._run}-{next(self._serial)}"

    def viewers(self, size):
        """Drawn by activity. Some have never acted, and some are unknown."""
        drawn = self.rng.choice(len(self._users), size, p=self._weights)
        return [self.new_id() if self.rng.random() < UNKNOWN else self._users[index] for index in drawn]

    async def readers(self, size):
        """Viewers as a running site has them: those active lately have a timeline, and the others none."""
        viewers = self.viewers(size)
        for viewer in self._without_timeline.intersection(viewers):
            self._without_timeline.remove(viewer)
            await self.read({"viewer": viewer, "feed": "following", "limit": 1, "preview": "true"})
        return viewers

    def anyone(self, size):
        return [self._users[index] for index in self.rng.choice(len(self._users), size, replace=False)]

    def events(self, size):
        """An app's mix: mostly impressions and likes, with a post and a follow in every twenty."""
        made = []
        for user, other in zip(self.viewers(size), self.viewers(size), strict=True):
            kind, post = self.rng.integers(20), self._shown[self.rng.integers(len(self._shown))]
            if kind == 0:
                made.append(
                    {"type": "post", "post_id": self.new_id(), "author_id": user, "text": "A new post"}
                )
            elif kind == 1 and user != other:
                made.append({"type": "follow", "user_id": user, "target_id": other})
            else:
                action = "like" if kind < 6 else "seen"
                made.append({"type": "action", "user_id": user, "post_id": post, "action": action})
        return made

    async def send(self, events):
        async with self.session.post("/api/events", data=orjson.dumps({"events": events})) as response:
            receipt = await response.json()
        assert not receipt["rejected"], receipt
        return receipt["stored"]

    async def read(self, query, due=None):
        due = due or time.perf_counter()
        async with self.session.get("/api/feed", params=query) as response:
            raw = await response.read()
        ms, body = 1000 * (time.perf_counter() - due), orjson.loads(raw)
        assert response.status in (200, 503), body
        if body.get("items") and len(self._shown) < 20_000:
            self._shown += [item["post_id"] for item in body["items"]]
        if next(self._reads) % READS_PER_WRITE == 0:
            await self._write(query["viewer"])
        return Answer(response.status, ms, body, response.headers.get("Retry-After"))

    async def open_loop(self, queries, rate):
        """Poisson arrivals, at `rate` a second."""
        began, tasks = time.perf_counter(), []
        for query, offset in zip(queries, self.rng.exponential(1 / rate, len(queries)).cumsum(), strict=True):
            await asyncio.sleep(began + offset - time.perf_counter())
            # The event loop's timers are up to a millisecond late, which is no delay of the server's.
            due = min(time.perf_counter(), began + offset + 0.002)
            tasks.append(asyncio.create_task(self.read(query, due)))
        return await asyncio.gather(*tasks)

    async def closed_loop(self, work, items, clients):
        """Returns the results, and the seconds that they took."""
        left, results, began = iter(items), [], time.perf_counter()

        async def client():
            for item in left:
                results.append(await work(item))

        await asyncio.gather(*(client() for _ in range(clients)))
        return results, time.perf_counter() - began

    async def in_turn(self, queries):
        """One client, back to back."""
        return (await self.closed_loop(self.read, queries, 1))[0]

    async def _write(self, user):
        """A post and a like in turn."""
        post = {"type": "post", "post_id": self.new_id(), "author_id": user, "text": "A new post"}
        like = {"type": "action", "user_id": user, "post_id": self._shown[-1], "action": "like"}
        await self.send([post if self.rng.random() < 0.5 else like])
