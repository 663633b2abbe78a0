"""Timelines read from SQL: for rebuilds, outages, deep scrolls and profiles.

A viewer's *network* is the viewer and those whom they follow. Users are given by internal id.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import (
    BigInteger,
    Connection,
    Integer,
    bindparam,
    cast,
    or_,
    select,
    true,
    union_all,
)

from ...data.ids import LAST_SNOWFLAKE
from ...data.store.filter_queries import has_term
from ...data.store.log import Kind
from ...data.store.schema import core
from ...data.store.sql import Query, among, among_rows, fetch
from ...data.store.visibility_queries import with_links

Snowflakes = NDArray[np.int64]
"""Posts, by the 64-bit ids that sort them by time."""

_posts, _relations = core.posts.c, core.relations.c
_viewer, _limit = bindparam("viewer", type_=Integer), bindparam("limit", type_=Integer)
_earlier = _posts.snowflake < bindparam("before", type_=BigInteger)

NETWORK = union_all(
    select(_relations.target.label("author")).where(
        _relations.actor == _viewer, _relations.kind == Kind.FOLLOW, _relations.target != _viewer
    ),
    select(cast(_viewer, Integer)),
)
"""Selects the network of the parameter `viewer`, as the column `author`."""

_network = NETWORK.subquery("network")
_newest = select(_posts.snowflake).where(_earlier).order_by(_posts.snowflake.desc()).limit(_limit)
_newest_of_each = _newest.where(_posts.author == _network.c.author).lateral()
_OF_NETWORK = {
    # SQLite stops scanning an author's posts once they are too old; PostgreSQL needs a lateral join.
    "sqlite": _newest.where(_posts.author.in_(NETWORK)),
    "postgresql": select(_newest_of_each.c.snowflake)
    .join_from(_network, _newest_of_each, true())
    .order_by(_newest_of_each.c.snowflake.desc())
    .limit(_limit),
}
_OF_AUTHOR = _newest.where(_posts.author == bindparam("author"))
_ARRIVED = (
    select(_posts.snowflake).where(_posts.author.in_(NETWORK), _posts.seq > bindparam("since")).limit(_limit)
)
_reposts = (  # + 0: start from the originals, and not from all of the site's posts between the two times
    select(_posts.id)
    .where(among(_posts.original, "originals"), _posts.original.is_not(None), _posts.author.in_(NETWORK))
    .where(_posts.snowflake + 0 >= bindparam("oldest", type_=BigInteger), ~_posts.deleted)
    .where(_posts.snowflake + 0 < bindparam("before", type_=BigInteger))
    .limit(_limit)
    .cte("reposts")
)
NETWORK_REPOSTS = with_links(among_rows(_posts.id, select(_reposts))), select(_reposts)
"""The network's undeleted reposts of `originals` between the Snowflakes `oldest` and `before`, up to
`limit`: first their posts, and then their ids."""
_listed = core.posts.alias("listed").c
# + 0: start from the listed posts, and not from all of the network's.
_REACHING = union_all(
    select(_posts.snowflake).where(
        among(_posts.snowflake, "listed"),
        or_((_posts.author + 0).in_(NETWORK), has_term(_posts.seq, "terms")),
    ),
    select(_posts.snowflake).where(
        _posts.original.in_(select(_listed.id).where(among(_listed.snowflake, "listed"))),
        _posts.original.is_not(None),
        (_posts.author + 0).in_(NETWORK),
    ),
)


def of_network(connection: Connection, viewer: int, limit: int, before: int = LAST_SNOWFLAKE) -> Snowflakes:
    """The network's newest posts before a Snowflake, newest first."""
    return _fetch_snowflakes(
        connection, _OF_NETWORK[connection.dialect.name], viewer=viewer, limit=limit, before=before
    )


def of_author(connection: Connection, author: int, limit: int, before: int = LAST_SNOWFLAKE) -> Snowflakes:
    """One author's newest posts before a Snowflake, newest first."""
    return _fetch_snowflakes(connection, _OF_AUTHOR, author=author, limit=limit, before=before)


def arrived_since(connection: Connection, viewer: int, seq: int, limit: int) -> Snowflakes:
    """The network's posts that the log holds after entry `seq`, whatever their dates, in no order."""
    return _fetch_snowflakes(connection, _ARRIVED, viewer=viewer, since=seq, limit=limit)


def reaching(
    connection: Connection, viewer: int, listed: Collection[int], terms: Collection[int]
) -> Snowflakes:
    """Those of the listed posts that are the network's or have one of the terms; and its reposts of any."""
    return _fetch_snowflakes(connection, _REACHING, viewer=viewer, listed=listed, terms=terms)


def _fetch_snowflakes(connection: Connection, query: Query, **parameters: Any) -> Snowflakes:
    return np.array([snowflake for (snowflake,) in fetch(connection, query, **parameters)], np.int64)
