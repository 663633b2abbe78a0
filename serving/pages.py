"""The pages of feeds, as plain JSON values. The routes and the commands share them."""

import operator
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import starmap
from typing import Any, NamedTuple

from prometheus_client import Counter, Histogram

from ..data.errors import FeedloomError
from ..data.settings.feeds import NO_FILTERS
from ..data.store.id_map import internal_post_ids
from ..data.store.seen_queries import ACTED_ON_IN_WINDOW
from ..data.store.served_items import ServedItem
from ..data.store.viewer_queries import Needs
from ..data.store.visibility_queries import BLOCKED_OR_MUTED
from ..rankers.context import StageTrace, observe_stages
from ..rankers.feeds.explain import explain_chronological
from ..rankers.feeds.following_rules import FollowingRules
from ..rankers.feeds.latest import LatestCursor, latest_page, select_latest
from ..rankers.feeds.ranked import DEFAULT_LIMIT, RankingOptions
from ..rankers.feeds.registry import FOLLOWING, TOP, find_feed
from ..rankers.feeds.scan import ChronologicalItem
from ..rankers.pagination.session import PageItem, RankedBy
from ..rankers.visibility.loader import ViewerContext
from .experiments import Treatment, changed
from .feed_request import ChosenFeed, FeedChoice, FeedRequest, ignored_parameters, resolve
from .items import ItemBuilder, Json
from .served_log import Served
from .wiring import Services

DEGRADED = Counter("feedloom_degraded_pages", "Pages served by a fallback.", ["reason"])
_seconds_of = cache(
    Histogram(
        "feedloom_page_seconds",
        "Time to make a page of each feed.",
        ["feed"],
        buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1),
    ).labels
)


class _Serving(NamedTuple):
    """What is recorded of a page beside its body."""

    items: Iterable[tuple[PageItem, int]]
    """Each with its position."""
    ranked_by: RankedBy | None = None
    trace: Sequence[StageTrace] = ()


def feed_page(
    services: Services,
    viewer: ViewerContext,
    request: FeedRequest,
    light_only: bool = False,
    schedule: Callable[[Callable[[], None]], None] = operator.call,
) -> Json:
    """A page of any feed. With `light_only`, a ranked feed skips its heavy ranker.

    `schedule` is given what adds the page to the served log and the metrics, which no reader need wait for.
    """
    began, chosen = time.perf_counter(), resolve(services.feeds, viewer.connection, request.choice)
    if chosen.feed.spec:
        page, served = _ranked_page(services, viewer, request, chosen, light_only)
    elif chosen.feed.base == FOLLOWING:
        page, served = _following_page(services, viewer, request, chosen)
    else:
        page, served = _latest_page(services, viewer, request, chosen)
    page["feed"] = chosen.feed.name
    page["warnings"] += ignored_parameters(request, chosen.feed)
    seconds = time.perf_counter() - began
    if request.trace:
        page["trace"] = list(map(_trace_row, served.trace))

    def record() -> None:
        _seconds_of(chosen.feed.name).observe(seconds)
        observe_stages(served.trace)
        if not request.preview:
            services.served.add(_log_row(viewer, request, page, served))

    schedule(record)
    return page


def needs_of(services: Services, request: FeedRequest) -> Needs:
    """What the page will ask about its viewer, so that the request's opening statement can read it."""
    feed = find_feed(services.feeds, request.choice.feed)
    if feed.base == FOLLOWING:
        return services.timelines.queries
    if feed.spec and request.cursor is None:
        if feed.base == TOP:
            return (BLOCKED_OR_MUTED,)
        return (BLOCKED_OR_MUTED, ACTED_ON_IN_WINDOW, *services.timelines.queries)
    return ()


def new_count(
    services: Services, viewer: ViewerContext, viewer_id: str | None, since: str, choice: FeedChoice
) -> Json:
    chosen = resolve(services.feeds, viewer.connection, choice)
    if chosen.feed.base != FOLLOWING:
        raise FeedloomError(f"feed: only {FOLLOWING}, and the feeds based on it, count new posts")
    (seq,) = services.cursors.read(chosen.head_owner(viewer_id), since)
    return {"count": services.following.count_new(viewer, seq, chosen.where, chosen.feed.oldest(viewer.now))}


def ranking(services: Services, viewer: ViewerContext, post_ids: Sequence[str], surface: str | None) -> Json:
    known = internal_post_ids(viewer.connection, post_ids)
    ranked = services.for_you.rank(
        viewer, [known[id] for id in dict.fromkeys(post_ids) if id in known], surface
    )
    return {
        "items": [
            {
                "post_id": item.post.item_id,
                "score": item.ranking.score,
                "predictions": item.ranking.predictions,
            }
            for item in ranked.items
        ],
        "model": {"version": ranked.ranked_by.version, "ranker": ranked.ranked_by.ranker},
    }


def explanation(
    services: Services, viewer: ViewerContext, viewer_id: str | None, post_id: str, choice: FeedChoice
) -> Json:
    chosen = resolve(services.feeds, viewer.connection, choice)
    feed, where, oldest = chosen.feed, chosen.where, chosen.feed.oldest(viewer.now)
    treatment = services.experiments.treatment(viewer_id, feed.name)
    post = internal_post_ids(viewer.connection, [post_id]).get(post_id, 0)
    explain = partial(explain_chronological, viewer, post=post, where=where, oldest=oldest)
    if feed.spec:
        explained = services.ranked_feeds[feed.name].explain(viewer, post, _options(chosen, treatment))
    elif feed.base == FOLLOWING:
        items = services.following.page(viewer, DEFAULT_LIMIT, None, where, oldest).items
        explained = explain(items, FollowingRules(viewer, where).select, of_all_posts=False)
    else:
        items = latest_page(viewer, DEFAULT_LIMIT, None, where, oldest).items
        explained = explain(items, partial(select_latest, viewer, where, ()), of_all_posts=True)
    return {"feed": feed.name, **explained, "variant": treatment.label}


def _options(chosen: ChosenFeed, treatment: Treatment, **others: Any) -> RankingOptions:
    return RankingOptions(
        where=chosen.where,
        settings=treatment.settings or chosen.settings,
        model_version=treatment.version,
        newest_first=treatment.newest_first,
        **others,
    )


def _ranked_page(
    services: Services, viewer: ViewerContext, request: FeedRequest, chosen: ChosenFeed, light_only: bool
) -> tuple[Json, _Serving]:
    owner, cursors = chosen.owner(request.viewer_id), services.cursors
    treatment = services.experiments.treatment(request.viewer_id, chosen.feed.name)
    options = _options(
        chosen, treatment, surface=request.surface, light_only=light_only, preview=request.preview
    )
    if request.weights is not None:
        options = replace(options, settings=changed(options.settings or chosen.settings, request.weights, {}))
    cursor = cursors.read_state(owner, request.cursor)
    ranked = services.ranked_feeds[chosen.feed.name].page(viewer, request.limit, cursor, options)
    ranked_by = ranked.ranked_by

    items = ItemBuilder(services.live, viewer, request.items).build(
        [item.post for item in ranked.items],
        [item.ranking.sources for item in ranked.items],
        otherwise="popular" if chosen.feed.base == TOP else "recommended",
    )
    for item, (_, ranking, _) in zip(items, ranked.items, strict=True):
        item["score"] = ranking.score if request.items.for_server else None
        if request.trace:
            item |= {"predictions": ranking.predictions, "multipliers": ranking.multipliers}
            item["probability"] = ranking.probability
    shed_load = light_only and ranked_by.ranker == "light"
    page = new_page(
        items,
        next_cursor=cursors.sign_state(owner, ranked.next),
        degraded=[*ranked.degraded, "overload"] if shed_load else ranked.degraded,
    )
    page["variant"], page["warnings"] = treatment.label, ranked.warnings
    if not options.newest_first:
        page["model"] = {"version": ranked_by.version, "ranker": ranked_by.ranker}
    return page, _Serving(((item.ranking, item.position) for item in ranked.items), ranked_by, ranked.trace)


def _following_page(
    services: Services, viewer: ViewerContext, request: FeedRequest, chosen: ChosenFeed
) -> tuple[Json, _Serving]:
    owner, cursors = chosen.owner(request.viewer_id), services.cursors
    before, position, first_page_seq = None, 0, viewer.head.seq
    if request.cursor is not None:
        before, position, first_page_seq = cursors.read(owner, request.cursor)
    found = services.following.page(
        viewer, request.limit, before, chosen.where, chosen.feed.oldest(viewer.now)
    )
    onward = [found.before, position + len(found.items), first_page_seq]
    next_cursor = None if found.before is None else cursors.sign(owner, onward)
    page = new_page(sourced_items(services, viewer, request, found.items), next_cursor, found.degraded)
    page["head_cursor"] = cursors.sign(chosen.head_owner(request.viewer_id), [first_page_seq])
    return page, _unranked(found.items, position)


def _latest_page(
    services: Services, viewer: ViewerContext, request: FeedRequest, chosen: ChosenFeed
) -> tuple[Json, _Serving]:
    owner, cursors = chosen.owner(request.viewer_id), services.cursors
    cursor, position = None, 0
    if request.cursor is not None:
        position, *place = cursors.read(owner, request.cursor)
        cursor = LatestCursor(*place)
    found = latest_page(viewer, request.limit, cursor, chosen.where, chosen.feed.oldest(viewer.now))
    next_cursor = found.next and cursors.sign(owner, [position + len(found.items), *found.next])
    page = new_page(sourced_items(services, viewer, request, found.items), next_cursor, degraded=[])
    return page, _unranked(found.items, position)


def _unranked(items: Sequence[ChronologicalItem], position: int) -> _Serving:
    """The first item is at `position` in its scroll."""
    return _Serving((PageItem(it.post.post, [it.source]), place) for place, it in enumerate(items, position))


def sourced_items(
    services: Services, viewer: ViewerContext, request: FeedRequest, found: Sequence[ChronologicalItem]
) -> list[Json]:
    builder = ItemBuilder(services.live, viewer, request.items)
    return builder.build([item.post for item in found], [[item.source] for item in found], otherwise="recent")


def new_page(items: list[Json], next_cursor: str | None, degraded: list[str]) -> Json:
    for reason in degraded:
        DEGRADED.labels(reason).inc()
    return {
        "feed": None,
        "items": items,
        "next_cursor": next_cursor,
        "head_cursor": None,
        "request_id": secrets.token_hex(12),
        "model": None,
        "variant": None,
        "degraded": degraded,
        "warnings": [],
    }


def _trace_row(stage: StageTrace) -> Json:
    return {
        "name": stage.name,
        "in": stage.posts_in,
        "out": stage.posts_out,
        "ms": round(stage.milliseconds, 3),
    }


def _log_row(viewer: ViewerContext, request: FeedRequest, page: Json, served: _Serving) -> Served:
    row = Served(
        request_id=page["request_id"],
        viewer=viewer.internal_id,
        at=viewer.now,
        feed=request.choice.feed,
        filters=_filters_json(request.choice),
        surface=request.surface,
        variant=page["variant"],
        items=list(starmap(_logged, served.items)),
    )
    if by := served.ranked_by:
        return row._replace(ranked_seq=by.seq, ranked_at=by.at, model=by.version, ranker=by.ranker)
    return row


def _filters_json(choice: FeedChoice) -> str | None:
    return (
        None
        if choice.where is NO_FILTERS or choice.where == NO_FILTERS
        else choice.where.model_dump_json(exclude_defaults=True)
    )


def _logged(item: PageItem, position: int) -> ServedItem:
    logged: ServedItem = {
        "post": item.post,
        "position": position,
        "sources": item.sources,
        "score": item.score,
        "predictions": item.predictions,
    }
    if item.probability is not None:
        logged["probability"] = item.probability
    return logged
