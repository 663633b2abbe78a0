"""Pages under load while a replica is paused, delayed, frozen and killed: python -m benchmarks.replicas

Readers scroll For You and Following, while a writer blocks authors and deletes posts. A page fails the run if
it holds a post that a write had hidden before the request left. PostgreSQL's pg_stat_statements counts the
server's SELECT statements on each side, those of its background work and of the writes included.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from random import Random

import httpx
import psycopg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from feedloom.cli.output import out, table

from .speed import worlds
from support.api import Api, follow, ok, post
from support.engines import Postgres, paused

VIEWERS = [f"v{number}" for number in range(100)]
AUTHORS = [f"a{number}" for number in range(100)]
POSTS = 3000
SETTLE_SECONDS = 2
READS = r"""
    SELECT coalesce(sum(calls), 0)::int FROM pg_stat_statements
    WHERE query ~* '^\s*(select|with)' AND query !~ 'pg_stat'
"""


class Load:
    def __init__(self, connect):
        self.stop, self.tally = threading.Event(), Counter()
        self._connect = connect
        self._hidden_at = {}
        """When the write was acknowledged: for a deleted post's id, and for a viewer and a blocked author."""
        self._on_pages = [(VIEWERS[0], "p0", AUTHORS[0])]

    def read(self, seed):
        random = Random(seed)
        with self._connect() as api:
            while not self.stop.is_set():
                viewer, feed, cursor = random.choice(VIEWERS), random.choice(["for_you", "following"]), None
                for _ in range(3):
                    sent_at = time.monotonic()
                    response = api.get("/api/feed", viewer=viewer, feed=feed, cursor=cursor)
                    self.tally["pages" if response.is_success else "failed"] += 1
                    if not response.is_success:
                        break
                    for item in (page := response.json())["items"]:
                        causes = item["post_id"], (viewer, item["author_id"])
                        self.tally["leaked"] += any(
                            self._hidden_at.get(it, sent_at) < sent_at for it in causes
                        )
                    if page["items"] and cursor is None:
                        self._on_pages.append(
                            (viewer, page["items"][0]["post_id"], page["items"][-1]["author_id"])
                        )
                    cursor = page["next_cursor"]

    def write(self, per_second):
        """Hides what has just led a page, and at once reads that viewer's feed again."""
        with self._connect() as api:
            for number in count():
                if self.stop.wait(1 / per_second):
                    return
                viewer, post_id, author = self._on_pages[-1]
                events = [{"type": "delete_post", "post_id": post_id}, follow(author, viewer, "block")]
                ok(api.post("/api/events", {"events": [*events, post(f"new{number}", author, text="New")]}))
                self._hidden_at.setdefault(post_id, time.monotonic())
                self._hidden_at.setdefault((viewer, author), time.monotonic())
                response = api.get("/api/feed", viewer=viewer, feed="following")
                items = response.json()["items"] if response.is_success else []
                self.tally["leaked"] += sum(
                    post_id == it["post_id"] or author == it["author_id"] for it in items
                )
                self.tally["writes"] += 1


@contextmanager
def between(server, begin, end):
    server.execute(begin, "SELECT pg_reload_conf()")
    yield
    server.execute(end, "SELECT pg_reload_conf()")


@contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


def read_statements(server):
    try:
        return server.execute(READS)[0][0]
    except psycopg.OperationalError:
        return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10, help="of each phase")
    parser.add_argument("--readers", type=int, default=32)
    parser.add_argument("--writes", type=float, default=2, help="a second")
    options = parser.parse_args()

    with ExitStack() as opened:
        primary = opened.enter_context(Postgres())
        primary.execute("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
        primary.stop()
        primary.start()
        primary.execute("CREATE EXTENSION pg_stat_statements")
        url = primary.new_database()
        replica = opened.enter_context(Postgres(replica_of=primary))
        home = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        (home / "feedloom.toml").write_text(
            f'database_url = "{url}"\ndatabase_replica_urls = ["{replica.url(url.rpartition("/")[2])}"]\n'
            "[server]\nmax_wait_ms = 0\n"
        )
        server = opened.enter_context(worlds.serving(home))

        @contextmanager
        def connect():
            with closing(httpx.Client(base_url=server.url, timeout=60)) as client:
                yield Api(client, server.key)

        random, load = Random(0), Load(connect)
        with connect() as api:
            api.send(*(follow(viewer, author) for viewer in VIEWERS for author in random.sample(AUTHORS, 40)))
            api.send(*(post(f"p{n}", random.choice(AUTHORS), text=f"Post {n}") for n in range(POSTS)))
        threads = opened.enter_context(ThreadPoolExecutor(options.readers + 1))
        opened.callback(load.stop.set)
        running = [threads.submit(load.read, seed) for seed in range(options.readers)]
        running.append(threads.submit(load.write, options.writes))

        delay = "recovery_min_apply_delay"
        phases = {
            "healthy": nullcontext(),
            "replay paused": between(
                replica, "SELECT pg_wal_replay_pause()", "SELECT pg_wal_replay_resume()"
            ),
            "delayed by 1 s": between(
                replica, f"ALTER SYSTEM SET {delay} = 1000", f"ALTER SYSTEM RESET {delay}"
            ),
            "frozen": paused(replica),
            "killed": killed(replica),
            "healthy again": nullcontext(),
        }
        rows = table(
            "the replica", "pages", "failed", "writes", "hidden posts served", "reads on the replica"
        )
        for name, fault in phases.items():
            time.sleep(SETTLE_SECONDS)
            tally, before = load.tally.copy(), [read_statements(each) for each in (primary, replica)]
            with fault:
                time.sleep(options.seconds)
            on_primary, on_replica = (
                max(read_statements(each) - was, 0)
                for each, was in zip((primary, replica), before, strict=True)
            )
            counts = (f"{load.tally[key] - tally[key]:,}" for key in ("pages", "failed", "writes", "leaked"))
            rows.add_row(name, *counts, f"{on_replica / (on_primary + on_replica):.1%}")
        load.stop.set()
        for each in running:
            each.result()
    out.print(rows)
    if load.tally["leaked"] or load.tally["failed"]:
        sys.exit(f"{load.tally['leaked']} hidden posts were served, and {load.tally['failed']} pages failed")


if __name__ == "__main__":
    main()
