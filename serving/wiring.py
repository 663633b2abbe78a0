"""The one place where the parts are put together."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from ..candidates.timelines.read import Timelines
from ..data.redis.client import RedisClient
from ..data.scratch import keep_sweeping, sweep_after_erasure
from ..data.settings import Settings
from ..data.store.database import Store
from ..data.store.declared_actions import declare_actions
from ..data.store.preference_queries import PREFERENCES
from ..data.store.replicas import POSITION, READS, Replicas
from ..data.store.viewer_queries import Needs, Opening, read_opening
from ..data.store.write.clock import check_clock, keep_time
from ..data.times import DAY
from ..models.state.live import LiveState
from ..rankers.feeds.following import Following
from ..rankers.feeds.for_you import FOR_YOU
from ..rankers.feeds.ranked import RankedFeed
from ..rankers.feeds.registry import TOP, Feed, all_feeds
from ..rankers.pagination.session_store import SessionStore
from ..rankers.pipeline import Pipeline
from ..rankers.reranking.slots import PromotionCounter
from ..rankers.scoring.model_manager import ModelManager
from ..rankers.visibility.content_cache import ContentCache
from ..rankers.visibility.loader import ViewerContext
from .auth.api_keys import IS_ACTIVE_KEY, inactive_key
from .auth.jwt import Tokens
from .cursors import Cursors
from .experiments import Experiments
from .observability.health import DatabaseHealth
from .observability.model_watch import keep_watching
from .process.background import Background
from .process.worker import worker_loops
from .profile_counts import ProfileCounts
from .served_log import ServedLog

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class Services:
    """Everything that a process needs to answer requests."""

    settings: Settings
    store: Store
    replicas: Replicas
    redis: RedisClient
    timelines: Timelines
    following: Following
    live: LiveState
    models: ModelManager
    feeds: dict[str, Feed]
    ranked_feeds: dict[str, RankedFeed]
    contents: ContentCache
    experiments: Experiments
    cursors: Cursors
    tokens: Tokens
    served: ServedLog
    profile_counts: ProfileCounts
    health: DatabaseHealth
    _background: Background
    _opened: ExitStack

    @property
    def for_you(self) -> RankedFeed:
        return self.ranked_feeds[FOR_YOU.name]

    @contextmanager
    def viewer_context(
        self, viewer_id: str | None, key_digest: str | None = None, needs: Needs = ()
    ) -> Iterator[ViewerContext]:
        """Open a request with one statement, which also refuses a revoked key and answers `needs`."""
        kept = self.store.kept_connections
        connection, opening = kept.take(self._opener(viewer_id, key_digest, needs))
        try:
            yield self._viewer(connection, opening, key_digest)
        finally:
            kept.give_back(connection)

    def read_page(
        self,
        work: Callable[[ViewerContext], T],
        viewer_id: str | None,
        key_digest: str | None,
        needs: Needs,
        arrived: float,
    ) -> T:
        """Call `work` in a `viewer_context`; on a replica, if one has all that was written before `arrived`.

        If the replica fails, `work` runs again on the primary. `arrived` is a reading of `time.monotonic`.
        """
        replicas = self.replicas
        if replica := replicas.choose():
            opener = self._opener(viewer_id, key_digest, (POSITION, *needs))
            with replicas.page(arrived) as required:
                try:
                    if opened := replicas.open(replica, required, opener):
                        try:
                            result = work(self._viewer(*opened, key_digest))
                        finally:
                            replica.connections.give_back(opened[0])
                        READS.labels("replica").inc()
                        return result
                except self.store.outages:
                    replicas.set_aside(replica, "does not answer")
        if replicas.all:
            READS.labels("primary").inc()
        with self.viewer_context(viewer_id, key_digest, needs) as viewer:
            return work(viewer)

    def _opener(
        self, viewer_id: str | None, key_digest: str | None, needs: Needs
    ) -> Callable[[Connection], Opening]:
        queries = (PREFERENCES, IS_ACTIVE_KEY, *needs)
        parameters = {"digest": key_digest, "window": round(self.settings.for_you.max_age_days * DAY)}
        return partial(read_opening, self.store, viewer_id=viewer_id, queries=queries, **parameters)

    def _viewer(self, connection: Connection, opening: Opening, key_digest: str | None) -> ViewerContext:
        if key_digest and not opening.answers[IS_ACTIVE_KEY]:
            raise inactive_key()
        return ViewerContext(
            connection, opening.head, opening.now, opening.viewer, self.contents, opening.answers
        )

    def start(self) -> None:
        """Start what a server needs beside its requests. Pages are right without it."""
        self._background.start(
            live=self.live.maintain,
            snapshots=self.live.keep_stored,
            models=self.models.maintain,
            watch=partial(keep_watching, self.store, self.models),
            served=self.served.maintain,
            health=self.health.maintain,
            clock=partial(keep_time, self.store),
            sweep=partial(keep_sweeping, self.settings.home),
        )
        declare_actions(self.store)
        if self.replicas.all:
            self._background.start(replicas=self.replicas.maintain)
        if self.tokens.key_set:
            self._background.start(jwks=self.tokens.key_set.maintain)
        if self.settings.server.run_worker:
            self._background.start(**worker_loops(self.store, self.redis))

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
        store = opened.enter_context(closing(Store(settings, serving=True)))
        check_clock(store)
        feeds = all_feeds(settings)
        tokens, experiments = Tokens(store), Experiments(store, feeds)
        redis = opened.enter_context(closing(RedisClient(store)))
        live = opened.enter_context(closing(LiveState(store)))
        live.start()
        models = ModelManager(store, live)
        models.refresh()
        timelines = Timelines(store, redis)
        sessions, promotions = SessionStore(store, redis), PromotionCounter()
        live.on_erasure.append(sessions.forget)
        # Another host may have taken the erasure.
        live.on_erasure.append(lambda _: sweep_after_erasure(settings.home))
        ranked_feeds = {
            name: RankedFeed(
                pipeline=Pipeline(feed.spec, None if feed.base == TOP else timelines),
                settings=feed.settings,
                live=live,
                models=models,
                sessions=sessions,
                promotions=promotions,
            )
            for name, feed in feeds.items()
            if feed.spec
        }
        return Services(
            settings=settings,
            store=store,
            replicas=opened.enter_context(closing(Replicas(store))),
            redis=redis,
            timelines=timelines,
            following=Following(timelines),
            live=live,
            models=models,
            feeds=feeds,
            ranked_feeds=ranked_feeds,
            contents=ContentCache(),
            experiments=experiments,
            cursors=Cursors(store.secret("cursors")),
            tokens=tokens,
            served=ServedLog(store),
            profile_counts=ProfileCounts(),
            health=opened.enter_context(closing(DatabaseHealth(store))),
            _background=Background(),
            _opened=opened.pop_all(),
        )
