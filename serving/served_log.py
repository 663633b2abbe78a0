"""The served log: which pages went out. It is written off the request path, in batches."""

import threading
from collections import deque
from typing import Any, NamedTuple

from prometheus_client import Counter

from ..data.store.database import Store
from ..data.store.served_items import ServedItem
from ..data.store.served_queries import insert_pages, item_columns

MAX_WAITING_PAGES = 10_000
BATCH_SIZE = 200
FLUSH_SECONDS = 0.5

_dropped = Counter("feedloom_served_dropped", "Pages left out of the served log, because its queue was full.")


class Served(NamedTuple):
    """One page that was sent: a row of the `served` table, whose definition describes the fields."""

    request_id: str
    viewer: int
    at: int
    feed: str
    surface: str | None
    items: list[ServedItem]
    ranked_seq: int | None = None
    ranked_at: int | None = None
    model: str | None = None
    ranker: str | None = None
    variant: str | None = None
    filters: str | None = None


class ServedLog:
    """A bounded queue of pages, which `maintain` writes to the database."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: deque[dict[str, Any]] = deque()
        self._flushing = threading.Lock()

    def add(self, page: Served) -> None:
        """Queue a page, or drop it if the queue is full."""
        if len(self._waiting) >= MAX_WAITING_PAGES:
            _dropped.inc()
        else:
            self._waiting.append(page._asdict() | item_columns(page.items))

    def flush(self) -> None:
        """Pages leave the queue only once they are stored, so a short outage loses none."""
        with self._flushing:
            left = len(self._waiting)  # later pages wait, or a busy server would commit them a few at a time
            while count := min(left, BATCH_SIZE):
                with self._store.transaction() as connection:
                    insert_pages(connection, [self._waiting[index] for index in range(count)])
                for _ in range(count):
                    self._waiting.popleft()
                left -= count

    def maintain(self, stop: threading.Event) -> None:
        while not stop.wait(FLUSH_SECONDS):
            self.flush()
