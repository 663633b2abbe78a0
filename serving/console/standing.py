"""What the console needs to draw a page's buttons and scores. It is no part of the public API."""

from typing import Any

from fastapi import Response
from sqlalchemy import func, select

from ...data.store.directory import post_numbers
from ...data.store.log import Kind, name_numbers
from ...data.store.schema import core
from ...data.times import format_time
from ...rankers.visibility import Reader
from ..api.calls import Admin, parse
from ..api.replies import reply
from ..api.shapes import RankRequest


async def read_standing(call: Admin) -> Response:
    """How the viewer stands with some posts."""
    body, services = await call.body(), call.services

    def standing(reader: Reader) -> dict[str, Any]:
        numbers = post_numbers(reader.connection, parse(RankRequest, body).post_ids)
        shown = reader.visible(list(numbers.values()))
        settings = services.experiments.treatment(call.viewer_id).settings or services.settings
        return {
            "known": bool(reader.viewer),
            "now": format_time(reader.now),
            "weights": settings.actions,
            "followed": sorted({post.author_id for post in shown.values() if post.followed}),
            "liked": [shown[post].post_id for post in _liked(reader, list(shown))],
        }

    return reply(await call.read(standing))


def _liked(reader: Reader, posts: list[int]) -> list[int]:
    log, like = core.log.c, name_numbers(reader.connection, ["like"]).values()
    standing = (
        select(log.target)
        .where(log.actor == reader.viewer, log.target.in_(posts))
        .where(log.kind >= Kind.ACTION, log.action.in_(like))
        .group_by(log.target)
        .having(func.sum(func.sign(log.change)) > 0)
    )
    return list(reader.connection.scalars(standing))
