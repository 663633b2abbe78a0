"""Which posts a user has a standing action on, `seen` included. Feeds leave those out.

Each answer has two parts: the actions in the `log` table, and the packed impressions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import BigInteger, ColumnElement, Connection, Select, Text, bindparam, cast, func, select

from ..event_types import ACTION_KINDS
from ..ids import SEQUENCE_BITS
from .action_queries import STANDS
from .aggregates import joined
from .impressions import queries as impressions
from .log import kind_in
from .schema import core
from .sql import among, fetch
from .viewer_queries import ViewerQuery

_FEW_POSTS = 200
_MAX_LISTED = 2000  # actions that are read without asking about each post
_POSTS_BEFORE_WINDOW = 8  # the lowest of their ids allows for a few that arrived late

_log, _posts = core.log.c, core.posts.c
_viewer, _lowest = bindparam("viewer"), bindparam("lowest")

_IN_LOG = (
    select(_log.target)
    .where(_log.actor == _viewer, kind_in(_log.kind + 0, ACTION_KINDS))  # + 0: use the actor's index
    .group_by(_log.target)
    .having(STANDS)
)


def _with_impressions(in_log: Select[Any], lowest: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
    """One row of two texts: the posts that `in_log` selects, and the packed ones from the id `lowest` up."""
    listed = select(joined(cast(in_log.subquery().c.target, Text))).scalar_subquery()
    return select(listed.label("listed"), impressions.seen_from(_viewer, lowest).label("packed"))


def _all_from(lowest: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
    in_log = _IN_LOG.where(_log.target >= lowest).limit(_MAX_LISTED)
    return _with_impressions(in_log, lowest).add_columns(cast(lowest, BigInteger).label("lowest"))


class ActedOn(NamedTuple):
    """Unless there were `too_many` to list, it is whole for the posts from the internal id `lowest` up."""

    posts: np.ndarray
    lowest: int
    too_many: bool

    def covers(self, posts: Sequence[int] | np.ndarray) -> bool:
        return not self.too_many and (not len(posts) or np.min(posts) >= self.lowest)


def _parse_all_from(rows: Sequence[Any]) -> ActedOn:
    ((listed, packed, lowest),) = rows
    in_log = _numbers(listed)
    return ActedOn(np.concatenate([in_log, impressions.posts_in(packed)]), lowest, len(in_log) == _MAX_LISTED)


_window_start = bindparam("now", type_=BigInteger) - bindparam("window", type_=BigInteger)
_before_window = (
    select(_posts.id)
    .where(_posts.snowflake < _window_start * (1 << SEQUENCE_BITS))
    .order_by(_posts.snowflake.desc())
    .limit(_POSTS_BEFORE_WINDOW)
    .subquery()
)
_first_in_window = select(func.coalesce(func.min(_before_window.c.id), 0).label("id")).cte("first_in_window")
_ALL_IN_WINDOW = _all_from(select(_first_in_window).scalar_subquery())
ACTED_ON_IN_WINDOW = ViewerQuery((_ALL_IN_WINDOW,), _parse_all_from)
"""For an opening statement, with the parameter `window` in milliseconds.

Ids grow as posts arrive, so this usually covers every candidate, before the candidates are known.
"""

_ALL_FROM = _all_from(_lowest)
ACTED_ON_AMONG = _with_impressions(_IN_LOG.where(among(_log.target, "posts")), _lowest)
"""For `parse_among`. It takes `viewer`, `posts` and the `lowest` of them."""


def acted_on(
    connection: Connection, user: int, posts: Sequence[int] | np.ndarray, *, is_very_active: bool = False
) -> np.ndarray:
    """Posts on which the user has a standing action: all such among `posts`, and possibly others."""
    posts = np.asarray(posts, np.int64)
    if not user or not len(posts):
        return posts[:0]
    asked = {"viewer": user, "lowest": int(posts.min())}
    if len(posts) > _FEW_POSTS and not is_very_active:  # then it is quicker to read all of the user's
        found = _parse_all_from(fetch(connection, _ALL_FROM, **asked))
        if not found.too_many:
            return found.posts
    return parse_among(fetch(connection, ACTED_ON_AMONG, posts=posts.tolist(), **asked))


def parse_among(rows: Sequence[Any]) -> np.ndarray:
    """The posts in the rows of `ACTED_ON_AMONG`, which may include some that were not asked about."""
    ((listed, packed),) = rows
    return np.concatenate([_numbers(listed), impressions.posts_in(packed)])


def acted_on_by_then(connection: Connection, user: int, *, seq: int) -> list[int]:
    """Posts on which the user had a standing action when this entry was the log's last."""
    packed = impressions.within(impressions.of_users(connection, [user]), after=0, upto=seq)
    listed = connection.scalars(_IN_LOG.where(_log.seq + 0 <= seq), {"viewer": user})
    return sorted({*listed, *packed["target"].tolist()})


def _numbers(listed: str | None) -> np.ndarray:
    return np.fromstring(listed or "", np.int64, sep=",")
