"""The one place where the parts are put together."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection

from ..candidates.delivery.cache import Cache
from ..candidates.timelines import Timelines
from ..data.settings import Settings
from ..data.store.database import Store, read_head
from ..data.store.directory import user_number
from ..models.live import Live
from ..rankers.following import Following
from ..rankers.for_you import ForYou
from ..rankers.models import Models
from ..rankers.visibility import ContentCache, Reader
from .background import Background
from .cursors import Cursors
from .experiments import Experiments
from .served import ServedLog
from .tokens import Tokens
from .worker import worker_loops

log = logging.getLogger(__name__)


@dataclass
class Services:
    settings: Settings
    store: Store
    cache: Cache
    timelines: Timelines
    following: Following
    live: Live
    models: Models
    for_you: ForYou
    contents: ContentCache
    experiments: Experiments
    cursors: Cursors
    tokens: Tokens
    served: ServedLog
    _background: Background
    _opened: ExitStack

    @contextmanager
    def reader(self, viewer_id: str | None) -> Iterator[Reader]:
        with self.store.connect() as connection:
            yield self.reader_on(connection, viewer_id)

    def reader_on(self, connection: Connection, viewer_id: str | None) -> Reader:
        head = read_head(connection)
        viewer = user_number(connection, viewer_id)
        return Reader(connection, head, self.store.now(head), viewer, self.contents)

    def start(self) -> None:
        """Start what a server needs beside its requests. Pages are right without it."""
        self._background.start(
            live=self.live.maintain, models=self.models.maintain, served=self.served.maintain
        )
        if self.settings.server.run_worker:
            self._background.start(**worker_loops(self.store, self.cache))

    def close(self) -> None:
        with self._opened:
            self._background.stop()
            try:
                self.served.flush()
            except Exception:
                log.exception("the last pages could not be written to the served log")


def wire(settings: Settings) -> Services:
    """Ready to answer: live state and models are loaded."""
    with ExitStack() as opened:
        store = opened.enter_context(closing(Store(settings)))
        tokens, experiments = Tokens(store), Experiments(store)
        cache = opened.enter_context(closing(Cache(store)))
        live = opened.enter_context(closing(Live(store)))
        live.start()
        models = Models(store, live)
        models.refresh()
        timelines = Timelines(store, cache)
        return Services(
            settings=settings,
            store=store,
            cache=cache,
            timelines=timelines,
            following=Following(timelines),
            live=live,
            models=models,
            for_you=ForYou(store, live, models, timelines, cache),
            contents=ContentCache(),
            experiments=experiments,
            cursors=Cursors(store.secret("cursors")),
            tokens=tokens,
            served=ServedLog(store),
            _background=Background(),
            _opened=opened.pop_all(),
        )
