"""What one user's costly input does to everyone else: python -m benchmarks.abuse FOLDER

Each shape of input goes to a fresh server on loopback, at one size and at ten times that, while another user
reads both feeds and writes. Needs Linux, for /proc. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from itertools import count, cycle, islice
from multiprocessing import Manager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import orjson
from rich.console import Console
from rich.table import Table

from feedloom.data.events import MAX_TEXT, parse_event
from feedloom.data.settings import load_settings
from feedloom.data.store.database import Store
from feedloom.data.store.write.writer import write
from feedloom.models.state import snapshot
from feedloom.serving.api.schemas import MAX_BATCH
from feedloom.serving.auth.jwt import Tokens

from .speed import worlds

SCALES = (1, 10, 1)  # a small run is so short that one alone would mostly measure the machine's swings
MAX_COST_RATIO = 15  # linear growth is 10 and quadratic 100; the rest allows for noise
MAX_GROWTH_MB = 100
MAX_P99_MS = 200

BYSTANDER, AUTHOR, READER = "u1", "author", "reader"
BYSTANDER_PER_SECOND = 30
WARM_UP_SECONDS = 1
MIN_SECONDS = 2.5  # the bystander goes on at least this long, to meet work that the server put off
READS = 10


class Client:
    """The costly user. It counts the statuses that it gets."""

    def __init__(self, session, server, token):
        self.session, self.server, self.token = session, server, token
        self.statuses = Counter()
        self.open_sockets = ExitStack()

    async def request(self, method, path, body=None, bearer=None, **query):
        headers = {"Authorization": f"Bearer {bearer or self.server.key}"}
        async with self.session.request(method, path, data=body, params=query, headers=headers) as response:
            self.statuses[response.status] += 1
            return orjson.loads(await response.read())

    async def send(self, events):
        """In full batches, by the server key: a token's rate limit would stop after 6,000 events."""
        for batch in batches(events):
            receipt = await self.request("POST", "/api/events", orjson.dumps({"events": batch}), wait="true")
            assert not receipt["rejected"], receipt["rejected"][0]

    async def read(self, path, **query):
        for _ in range(READS):
            await self.request("GET", path, viewer=READER, **query)


def batches(events, size=MAX_BATCH):
    events = iter(events)
    while batch := list(islice(events, size)):
        yield batch


def post(post_id, **fields):
    return {"type": "post", "post_id": post_id, "author_id": AUTHOR, **fields}


def relation(kind, user_id=READER):
    return {"type": kind, "user_id": user_id, "target_id": AUTHOR}


def dwell(seconds):
    return {"type": "action", "user_id": READER, "post_id": "p1", "action": "dwell", "value": seconds}


def like_or_undo(number):
    kind = "undo_action" if number % 2 else "action"
    return {"type": kind, "user_id": READER, "post_id": "p1", "action": "like"}


def muting(words):
    return [relation("follow"), *({"type": "mute_word", "user_id": READER, "word": word} for word in words)]


def long_posts(number):
    return (post(f"long{n}", text=f"{n} ".ljust(MAX_TEXT, "x")) for n in range(number))


def deleted_long_posts(number):
    yield from long_posts(number)
    yield from ({"type": "delete_post", "post_id": f"long{n}"} for n in range(number))


def reposts(number):
    return [relation("follow"), post("own"), *(post(f"again{n}", repost_of="p1") for n in range(number))]


async def post_and_read(client, text):
    await client.send([post("costly", text=text)])
    await client.read("/api/feed", feed="following")
    await client.read("/api/feed", feed="for_you")


async def parallel_batches(client, number):
    body = orjson.dumps({"events": [dwell(n) for n in range(MAX_BATCH)]})
    await asyncio.gather(*(client.request("POST", "/api/events", body, client.token) for _ in range(number)))


async def invalid_attributes(client, number):
    entries = b",".join(b'"%d":[]' % n for n in range(number))
    for _ in range(READS):
        await client.request("POST", "/api/posts", b'{"attributes":{%s}}' % entries, viewer=AUTHOR)


async def unread_pages(client, number):
    """By the server key, since a token may have only 100 requests open."""
    address = urlsplit(client.server.url)
    request = (
        f"GET /api/users/{AUTHOR}/posts?limit=100&viewer={READER} HTTP/1.1\r\n"
        f"Host: {address.netloc}\r\nAuthorization: Bearer {client.server.key}\r\n\r\n"
    )
    for _ in range(number):
        connection = socket.create_connection((address.hostname, address.port))
        client.open_sockets.enter_context(connection).sendall(request.encode())
    # Connections are accepted in order, and a user's reads run in order. So a request on a new connection is
    # answered once the server has worked on all of those.
    async with aiohttp.ClientSession(client.server.url) as client.session:
        while "error" in await client.request("GET", f"/api/users/{READER}/posts", viewer=READER):
            await asyncio.sleep(0.5)


class Shape(NamedTuple):
    size: int
    """At scale 1."""
    run: Callable
    """Takes a `Client` and a size. This is what is measured."""
    history: Callable | None = None
    """Takes a size, and gives the events that are stored before the server starts."""
    restarts: bool = False
    """Also time the next start, with no snapshot."""


# A text holds at most `MAX_TEXT` characters, so the two shapes of text end there.
SHAPES = {
    "combining_marks": Shape(
        MAX_TEXT // 10,
        lambda client, size: post_and_read(client, "a" + "\u0301\u0316" * (size // 2 - 1)),
        history=lambda _: muting(["spoiler"]),
    ),
    "nested_muted_words": Shape(
        MAX_TEXT // 10,
        lambda client, size: post_and_read(client, "a" * size),
        history=lambda _: muting("a" * length for length in range(1, 51)),
    ),
    "dwells": Shape(4000, lambda client, size: client.send(map(dwell, range(size)))),
    "follow_toggles": Shape(
        2000, lambda client, size: client.send(map(relation, islice(cycle(["follow", "unfollow"]), size)))
    ),
    "parallel_batches": Shape(60, parallel_batches),
    "profile_updates": Shape(
        3000,
        lambda client, size: client.send(
            {"type": "user", "user_id": READER, "interests": [f"topic{n}"]} for n in range(size)
        ),
        restarts=True,
    ),
    "post_edits": Shape(
        3000,
        lambda client, size: client.send(
            {"type": "edit_post", "post_id": "long0", "tags": [f"topic{n}"]} for n in range(size)
        ),
        history=lambda _: long_posts(1),
    ),
    "like_toggles": Shape(2000, lambda client, size: client.send(map(like_or_undo, range(size)))),
    "repeated_reposts": Shape(3000, lambda client, _: client.read("/api/feed", feed="following"), reposts),
    "deleted_long_posts": Shape(
        600, lambda client, _: client.read(f"/api/users/{AUTHOR}/posts"), deleted_long_posts
    ),
    "invalid_attributes": Shape(80_000, invalid_attributes),
    "unread_pages": Shape(60, unread_pages, history=lambda _: long_posts(100)),
}


async def bystander(url, key, stop):
    """Reads both feeds and posts, in an open loop. Gives when each request was due, its ms and its status."""

    async def request(number, due):
        method, path, body, query = [
            ("GET", "/api/feed", None, {"feed": "for_you"}),
            ("GET", "/api/feed", None, {"feed": "following"}),
            ("POST", "/api/posts", {"text": f"Note {number}"}, {}),
        ][number % 3]
        async with session.request(method, path, json=body, params={"viewer": BYSTANDER, **query}) as answer:
            await answer.read()
        return due, 1000 * (time.monotonic() - due), answer.status

    headers, began, sent = {"Authorization": f"Bearer {key}"}, time.monotonic(), []
    async with aiohttp.ClientSession(url, headers=headers) as session:
        for number in count():
            due = began + number / BYSTANDER_PER_SECOND
            await asyncio.sleep(due - time.monotonic())
            if stop.is_set():
                return await asyncio.gather(*sent)
            sent.append(asyncio.create_task(request(number, due)))


def watch(url, key, stop):
    """In a process of its own, so that the costly user's client does not hold up its clock."""
    return asyncio.run(bystander(url, key, stop))


async def attack(server, token, shape, size):
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        client = Client(session, server, token)
        while (await client.request("GET", "/api/status"))["lag_seconds"]:  # the history's fan-out
            await asyncio.sleep(0.1)
        client.statuses.clear()
        await asyncio.sleep(WARM_UP_SECONDS)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak to the present size
        before_mb, began = server.peak_mb(), time.monotonic()
        with client.open_sockets:
            await shape.run(client, size)
            seconds = time.monotonic() - began
            await asyncio.sleep(MIN_SECONDS - seconds)
        growth_mb = server.peak_mb() - before_mb
        return began, {"size": size, "seconds": seconds, "growth_mb": growth_mb, "statuses": client.statuses}


def measure(prepared, shape, size):
    with worlds.copied(prepared) as home:
        with closing(Store(load_settings(home))) as store:
            token = Tokens(store).mint(READER, 3600)
        os.sync()  # or the server's first commits would wait for the copy to reach the disk
        with worlds.serving(home) as server, Manager() as manager, ProcessPoolExecutor(1) as process:
            stop = manager.Event()
            watched = process.submit(watch, server.url, server.key, stop)
            try:
                began, result = asyncio.run(attack(server, token, shape, size))
            finally:
                stop.set()
            during = [(ms, status) for due, ms, status in watched.result() if due >= began]
        if shape.restarts:
            (home / snapshot.FILE).unlink(missing_ok=True)
            with worlds.serving(home) as server:
                result["restart_seconds"] = server.ready_seconds
    return result | {
        "p99_ms": float(np.percentile([ms for ms, _ in during], 99)),
        "requests": len(during),
        "failed": sum(status >= 400 for _, status in during),
    }


def prepare_base(folder):
    """A small simulated community with a trained model, which later runs use again."""
    home, tables = folder / "base", folder / "tables"
    if not home.exists():
        (partial := folder / "partial").mkdir(parents=True, exist_ok=True)
        (partial / "feedloom.toml").write_text('clock = "events"\n[for_you]\nranker = "heavy"\n')
        for step in (["simulate", tables, "--end=2026-06-28T12:00:00Z"], ["import", tables], ["train"]):
            subprocess.run(worlds.command(partial, *step), check=True, stdout=sys.stderr)
        partial.rename(home)
    return home


def prepare(folder, name, size):
    """The base home, with a shape's history and a snapshot of the live state."""
    base, home = prepare_base(folder), folder / f"{name}-{size}"
    if not SHAPES[name].history:
        return base
    if not home.exists():
        shutil.rmtree(partial := folder / "partial", ignore_errors=True)
        with closing(Store(load_settings(shutil.copytree(base, partial)))) as store:
            for batch in batches(SHAPES[name].history(size), 200):
                assert not write(store, list(map(parse_event, batch))).rejected
        with worlds.serving(partial):
            pass
        partial.rename(home)
    return home


def combined(first, second):
    """Two runs of one size as one: their mean time, and the worse of each other figure."""
    worst = {name: max(first[name], second[name]) for name in ("size", "growth_mb", "p99_ms", "failed")}
    return worst | {"seconds": (first["seconds"] + second["seconds"]) / 2}


def misses(small, large):
    checks = {
        "cost": large["seconds"] > MAX_COST_RATIO * small["seconds"],
        "memory": max(small["growth_mb"], large["growth_mb"]) >= MAX_GROWTH_MB,
        "p99": max(small["p99_ms"], large["p99_ms"]) >= MAX_P99_MS,
        "failed requests": small["failed"] + large["failed"],
    }
    return [name for name, missed in checks.items() if missed]


def report(results):
    table = Table("shape", "sizes", "seconds", "ratio", "peak MB", "other's p99, ms", "misses", box=None)
    for name, (small, large) in results.items():
        table.add_row(
            name,
            f"{small['size']:,}; {large['size']:,}",
            f"{small['seconds']:.2f}; {large['seconds']:.2f}",
            f"{large['seconds'] / small['seconds']:.1f}",
            f"+{small['growth_mb']}; +{large['growth_mb']}",
            f"{small['p99_ms']:.0f}; {large['p99_ms']:.0f}",
            ", ".join(misses(small, large)),
        )
    Console(width=140).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the homes between runs")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--fraction", type=float, default=1, help="of each size, for a quick trial")
    parser.add_argument("--prepare", action="store_true", help="only build the homes")
    options = parser.parse_args()

    sizes = {
        name: [round(SHAPES[name].size * options.fraction) * scale for scale in SCALES]
        for name in options.shapes
    }
    homes = {(name, size): prepare(options.folder, name, size) for name in sizes for size in sizes[name]}
    if options.prepare:
        return
    results = {}
    for name, its_sizes in sizes.items():
        before, large, after = runs = [measure(homes[name, size], SHAPES[name], size) for size in its_sizes]
        print(name, json.dumps(runs), file=sys.stderr)
        results[name] = combined(before, after), large
    report(results)
    sys.exit(any(misses(*pair) for pair in results.values()))


if __name__ == "__main__":
    main()
