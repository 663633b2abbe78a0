"""PostgreSQL replicas for pages. One is read only if it has every write acknowledged before the request.

The primary says how far that is. Its answer serves all the requests that arrived before it was asked, and a
busy process lets them gather. So the busier a process is, the fewer of its statements the primary gets.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Self

from prometheus_client import Counter
from sqlalchemy import Boolean, Connection, exc, func, select

from .backend import Backend, Deadlines
from .database import Store, open_postgres
from .kept_connections import KeptConnections
from .schema import core
from .schema.serving import keys
from .viewer_queries import Opening, ViewerQuery

_TIMEOUT_SHARE = 0.2  # of `database_timeout_seconds`, so that a request has time left for the primary
_CATCH_UP_PAUSES = (0.002, 0.008, 0.02)  # seconds that a request waits for a replica that is just behind
_CHECK_SECONDS = 0.25
_GATHER_SECONDS = 0.05  # between questions to the primary, while the process has other pages to work on

log = logging.getLogger(__name__)
READS = Counter(
    "feedloom_replica_reads", "Pages, by where they were read, when there are replicas.", ["outcome"]
)


class Position(NamedTuple):
    """How far a database has come. Every write that can change a page advances one of the numbers."""

    home_id: str
    seq: int
    generation: int
    arrived_at: int
    """It tells a replica that follows a former primary, whose other numbers may be as high."""
    key_changes: int
    is_standby: bool

    def follows(self, primary: Self) -> bool:
        """Whether this is a standby of the primary's home. A promoted one may have writes of its own."""
        return self.is_standby and self.home_id == primary.home_id

    def has_reached(self, primary: Self) -> bool:
        return (
            self.follows(primary)
            and self.seq >= primary.seq
            and self.generation >= primary.generation
            and self.arrived_at >= primary.arrived_at
            and self.key_changes >= primary.key_changes
        )


_head = core.head.c
_POSITION = select(
    _head.home_id,
    _head.seq,
    _head.generation,
    _head.arrived_at,
    select(func.count() + func.count(keys.c.revoked_at)).scalar_subquery(),
    func.pg_is_in_recovery(type_=Boolean),
)
POSITION = ViewerQuery((_POSITION,), lambda rows: Position._make(rows[0]))
"""A replica's opening statement must ask it."""


class _Answer(NamedTuple):
    asked_at: float
    position: Position


@dataclass(eq=False)
class Replica:
    name: str
    """Its place in the setting, since its URL may hold a password."""
    backend: Backend
    connections: KeptConnections
    trouble: str | None = "has not been checked"
    """Why pages do not use it. A request may set it, and only `Replicas.check` clears it."""


class Replicas:
    """Those of `database_replica_urls`. It connects to none until `check`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._timeout = store.settings.database_timeout_seconds
        self.all: list[Replica] = []
        for index, url in enumerate(store.settings.database_replica_urls):
            name, timeout = f"database_replica_urls[{index}]", self._timeout * _TIMEOUT_SHARE
            backend = open_postgres(url, timeout, setting=name)
            connections = KeptConnections(backend, Deadlines.of_request(timeout), retries=False)
            self.all.append(Replica(name, backend, connections))
        self._turns = count()
        self._asking = threading.Lock()
        self._answer: _Answer | None = None
        """The primary's latest."""
        self._open_pages, self._page_ended = 0, threading.Condition()

    def choose(self) -> Replica | None:
        """Each of those in use, in turn."""
        usable = [replica for replica in self.all if not replica.trouble]
        return usable[next(self._turns) % len(usable)] if usable else None

    @contextmanager
    def page(self, arrived: float) -> Iterator[Position]:
        """Gives the position that a page requires. Make the page inside the block.

        If the primary must be asked, that waits a moment for the other open pages, which need the same GIL.
        """
        if last := self._answer:
            with self._page_ended:
                self._page_ended.wait_for(
                    lambda: not self._open_pages or self._answer_since(arrived),
                    timeout=last.asked_at + _GATHER_SECONDS - time.monotonic(),
                )
        required = self._required(arrived)
        with self._page_ended:
            self._open_pages += 1
        try:
            yield required
        finally:
            with self._page_ended:
                self._open_pages -= 1
                self._page_ended.notify_all()

    def _answer_since(self, arrived: float) -> Position | None:
        return answer.position if (answer := self._answer) and answer.asked_at > arrived else None

    def _required(self, arrived: float) -> Position:
        """The primary's position at some moment after `arrived`, a reading of `time.monotonic`."""
        if position := self._answer_since(arrived):
            return position
        if not self._asking.acquire(timeout=self._timeout):
            raise exc.TimeoutError("the primary has not answered another request")
        try:
            if position := self._answer_since(arrived):
                return position
            self._answer = _Answer(time.monotonic(), _read_position(self._store.kept_connections))
            return self._answer.position
        finally:
            self._asking.release()

    def open(
        self, replica: Replica, required: Position, read: Callable[[Connection], Opening]
    ) -> tuple[Connection, Opening] | None:
        """Open a request on a replica, or set the replica aside and return None if it stays behind."""
        for pause in (*_CATCH_UP_PAUSES, None):
            connection, opening = replica.connections.take(read)
            if opening.answers[POSITION].has_reached(required):
                return connection, opening
            replica.connections.give_back(connection)
            if pause:
                time.sleep(pause)
        self.set_aside(replica, "is behind")
        return None

    def set_aside(self, replica: Replica, trouble: str) -> None:
        if trouble != replica.trouble:
            log.warning("%s %s, so pages do without it", replica.name, trouble)
        replica.trouble = trouble

    def check(self) -> None:
        """Take into use each replica that was set aside and has caught up."""
        for replica in (each for each in self.all if each.trouble):
            required = self._required(time.monotonic())
            time.sleep(sum(_CATCH_UP_PAUSES[:-1]))
            try:
                position = _read_position(replica.connections)
            except exc.SQLAlchemyError as error:
                is_outage = isinstance(error, self._store.outages)
                self.set_aside(
                    replica, "does not answer" if is_outage else "has no database that Feedloom can read"
                )
                continue
            if position.has_reached(required):
                log.info("%s is in use", replica.name)
                replica.trouble = None
            else:
                self.set_aside(
                    replica, "is behind" if position.follows(required) else "is no standby of database_url"
                )

    def maintain(self, stop: threading.Event) -> None:
        while not stop.wait(_CHECK_SECONDS):
            with suppress(*self._store.outages):  # of the primary, which others report
                self.check()

    def close(self) -> None:
        for replica in self.all:
            replica.connections.close()
            replica.backend.close()


def _read_position(connections: KeptConnections) -> Position:
    return Position._make(connections.fetch(_POSITION)[0])
