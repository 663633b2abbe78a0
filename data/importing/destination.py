"""Where batches go: the store, or for a dry run a copy of it."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, StaticPool, create_engine, select

from ..events import EraseUser, Event
from ..store.database import Store
from ..store.schema import core
from ..store.sql import insert_rows
from ..store.writer import Receipt, write, write_within

Write = Callable[[Sequence[Event], Sequence[int | None]], Receipt]

_CACHE = "PRAGMA cache_size = -400000"  # KiB. Index pages are hit at random, and a miss is a system call.


@contextmanager
def the_store(store: Store) -> Iterator[Write]:
    def commit(events: Sequence[Event], known_at: Sequence[int | None]) -> Receipt:
        if not store.is_sqlite or any(type(event) is EraseUser for event in events):
            return write(store, events, imported=True, known_at=known_at)
        with store.transaction() as connection:
            connection.exec_driver_sql(_CACHE)
            return write_within(connection, store, events, imported=True, known_at=known_at)

    try:
        yield commit
    finally:
        store.engine.dispose()  # gives the cache back


@contextmanager
def a_copy(store: Store) -> Iterator[Write]:
    """The same writer on a nameless file, which goes when the process does. Only a read touches the store."""
    scratch = sqlite3.connect("", isolation_level=None)
    engine = create_engine(
        "sqlite://", creator=lambda: scratch, poolclass=StaticPool, isolation_level="AUTOCOMMIT"
    )
    try:
        with engine.connect() as copy:
            with store.snapshot() as original:
                _copy(original, copy)
            for statement in (_CACHE, "PRAGMA journal_mode = OFF", "BEGIN"):
                copy.exec_driver_sql(statement)
            yield lambda events, known_at: write_within(copy, store, events, imported=True, known_at=known_at)
    finally:
        engine.dispose()


def _copy(original: Connection, copy: Connection) -> None:
    if original.dialect.name == "sqlite":
        driver: Any = original.connection.driver_connection
        driver.backup(copy.connection.driver_connection)
        return
    copy.exec_driver_sql("BEGIN")
    core.metadata.create_all(copy)
    for table in (core.head, core.names, core.users, core.posts, core.relations, core.log, core.bodies):
        for rows in original.execute(select(table).execution_options(yield_per=5000)).partitions():
            insert_rows(copy, table, table.c.keys(), [tuple(row) for row in rows])
    copy.exec_driver_sql("COMMIT")
