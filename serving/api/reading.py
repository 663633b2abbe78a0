"""The routes that return posts."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Response
from pydantic import TypeAdapter, ValidationError

from ...data.errors import FeedloomError
from ...data.events import Name, Number
from ...rankers.visibility import Reader
from .. import pages
from ..pages import Ask
from . import shapes
from .calls import Admin, Reads, ServerReads, parse
from .openapi import takes
from .replies import reply
from .shapes import Cursor, Limit, PathId, TextId

router = APIRouter(prefix="/api", tags=["reading"])

_WEIGHTS = TypeAdapter(dict[str, Number])


@router.get("/feed", response_model=shapes.Page)
async def read_feed(
    call: Reads,
    feed: Literal["for_you", "following"] = "for_you",
    limit: Limit = 20,
    cursor: Cursor | None = None,
    surface: Name | None = None,
    preview: Annotated[bool, Query(description="Log nothing.")] = False,
    trace: Annotated[bool, Query(description="Add stages, predictions and multipliers. Admin only.")] = False,
    weights: Annotated[
        str | None, Query(max_length=4000, description="Action weights to preview, as JSON. Admin only.")
    ] = None,
) -> Response:
    """A page of For You or Following."""
    if trace or weights is not None:
        call.require("admin", "trace" if trace else "weights")
    services, scores = call.services, not call.by_user
    ask = Ask(call.viewer_id, limit, cursor, surface, preview, trace, scores, _weights(weights, preview))
    if feed == "following":
        return reply(await call.read(lambda reader: pages.following_page(services, reader, ask)))
    if cursor is not None:
        return reply(await call.read(lambda reader: pages.for_you_page(services, reader, ask)))
    return reply(await call.rank(lambda reader, light: pages.for_you_page(services, reader, ask, light)))


@router.get("/feed/new", response_model=shapes.NewCount)
async def count_new(call: Reads, since: Cursor) -> Response:
    """How many entries have come to Following since a page's `head_cursor`, up to 99."""
    return reply(
        await call.read(lambda reader: pages.new_count(call.services, reader, call.viewer_id, since))
    )


@router.get("/users/{id}/posts", response_model=shapes.Page)
async def read_user_posts(
    call: Reads, id: Annotated[PathId, Path()], limit: Limit = 20, cursor: Cursor | None = None
) -> Response:
    """A user's posts, newest first."""
    ask = Ask(call.viewer_id, limit, cursor)
    return reply(await call.read(lambda reader: pages.profile_page(call.services, reader, ask, id)))


@router.get("/posts/{id}", response_model=shapes.Item)
async def read_post(call: Reads, id: Annotated[PathId, Path()]) -> Response:
    """One post, if the viewer may see it."""
    return reply(await call.read(lambda reader: pages.single_post(call.services, reader, id)))


@router.post("/rank", response_model=shapes.Ranking, openapi_extra=takes(shapes.RankRequest))
async def rank_posts(call: ServerReads) -> Response:
    """Score the app's own candidates: the visible ones, best first, not reranked."""
    body = await call.body()

    def rank(reader: Reader) -> pages.Json:
        asked = parse(shapes.RankRequest, body)
        return pages.ranking(call.services, reader, asked.post_ids, asked.surface)

    return reply(await call.read(rank))


@router.get("/explain", response_model=shapes.Explanation)
async def explain(call: Admin, post_id: TextId) -> Response:
    """Why a post is on the viewer's first For You page, or why not."""
    services, viewer_id = call.services, call.viewer_id
    return reply(await call.read(lambda reader: pages.explanation(services, reader, viewer_id, post_id)))


def _weights(text: str | None, preview: bool) -> dict[str, float] | None:
    if text is None:
        return None
    if not preview:
        raise FeedloomError("weights are for trying things; add preview=true")
    try:
        return _WEIGHTS.validate_json(text)
    except ValidationError:
        raise FeedloomError('weights: give a JSON object of numbers, such as {"like": 2}') from None
