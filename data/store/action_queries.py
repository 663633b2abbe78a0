"""Queries about the actions that users took on posts.

An action *stands* while it has been done and not undone. Each log entry records whether it turned its
action on or off, so an action stands when those changes add up to more than zero. A packed one always stands.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from sqlalchemy import Connection, bindparam, case, func, select

from ..actions import PASSIVE
from ..event_types import ACTION_KINDS, Kind
from .impressions import post_index
from .impressions import queries as impressions
from .log import kind_in, read_names
from .schema import core
from .sql import among, among_pairs, fetch

_log, _users = core.log.c, core.users.c

IS_ACTION = kind_in(_log.kind, ACTION_KINDS)
"""Selects the entries that count towards actions: explicit, implied by a post, or removed by an erasure."""
STANDING_COUNT = func.sum(func.sign(_log.change))
"""Over a group of action entries, the number of actions that stand."""
STANDS = STANDING_COUNT > 0
"""For HAVING: some action in the group stands."""
ENTRY_STANDS = STANDING_COUNT.over(partition_by=(_log.actor, _log.target, _log.action)) > 0
"""For each selected entry, whether its action stands by the selected entries."""

_SUSPENDED = select(_users.id).where(among(_users.id, "users"), _users.suspended)
_IN_RANGE = (_log.seq > bindparam("after")) & (_log.seq <= bindparam("upto"))
_AMONG_IN_RANGE = _IN_RANGE & among(_log.target + 0, "posts")  # + 0: scan the range, not each post's history
_LIVE_STEP = func.sign(_log.live_change)
_ON_POSTS = (
    select(_log.target, _log.action)
    .join_from(core.log, core.users, _users.id == _log.actor + 0)  # + 0: start from the log
    .where(IS_ACTION)
    .group_by(_log.target, _log.action)
)
_COUNTS = _ON_POSTS.add_columns(STANDING_COUNT).where(among(_log.target, "posts"), ~_users.suspended)
_NEW_ACTIONS = _ON_POSTS.add_columns(func.sum(_LIVE_STEP)).where(_AMONG_IN_RANGE, ~_users.suspended)
_REVISED_ACTIONS = _ON_POSTS.add_columns(
    func.sum(case((_users.suspended, -_LIVE_STEP), else_=_LIVE_STEP))
).where(among_pairs(_log.actor, _log.target, "pairs"), _log.seq + 0 <= bindparam("after"))
_RECOUNTED = select(_log.target).where(_AMONG_IN_RANGE, _log.kind + 0 == Kind.RECOUNT)
_STANDINGS = select(_users.id, _users.suspended).where(
    _users.id.in_(select(_log.actor).where(_IN_RANGE, _log.kind + 0 == Kind.USER))
)

CountsByPost = dict[int, Counter[str]]


def action_counts(
    connection: Connection, posts: Collection[int], actions: Collection[str] = PASSIVE
) -> CountsByPost:
    """For each post, how many users' actions of each name stand. Suspended users are left out.

    `seen` and `dwell` take longer, and are right only if they are among `actions`.
    """
    rows = [*fetch(connection, _COUNTS, posts=posts)]
    if _has_passive(actions):
        rows += _count_packed(connection, post_index.of_posts(connection, posts), if_suspended=0)
    return _by_post(connection, rows)


def count_changes(
    connection: Connection,
    posts: Collection[int],
    changed_users: Collection[int],
    *,
    after: int,
    upto: int,
    actions: Collection[str] = PASSIVE,
) -> CountsByPost:
    """How those counts changed between two log entries.

    `changed_users` are those who were suspended or reinstated meanwhile.
    """
    rows = [*fetch(connection, _NEW_ACTIONS, posts=posts, after=after, upto=upto)]
    if pairs := [user << 32 | post for user in changed_users for post in posts]:
        rows += fetch(connection, _REVISED_ACTIONS, pairs=pairs, after=after)
    if _has_passive(actions):
        new = impressions.between(connection, after=after, upto=upto)
        rows += _count_packed(connection, new[np.isin(new["target"], list(posts))], if_suspended=0)
        revised = impressions.within(impressions.of_pairs(connection, pairs), after=0, upto=after)
        rows += _count_packed(connection, revised, if_suspended=-1)
    return _by_post(connection, rows)


def recounted(connection: Connection, posts: Collection[int], *, after: int, upto: int) -> list[int]:
    """Those of the posts that lost an erased user's actions between two log entries."""
    return [post for (post,) in fetch(connection, _RECOUNTED, posts=posts, after=after, upto=upto)]


def standings(connection: Connection, *, after: int, upto: int) -> dict[int, bool]:
    """Whether each user whose profile changed between two log entries is suspended now."""
    return {
        user: bool(suspended) for user, suspended in fetch(connection, _STANDINGS, after=after, upto=upto)
    }


def _has_passive(actions: Collection[str]) -> bool:
    return any(name in actions for name in PASSIVE)


def _count_packed(
    connection: Connection, packed: np.ndarray, *, if_suspended: int
) -> list[tuple[int, int, int]]:
    """Rows of a post, an action and its count. A suspended user's action counts as `if_suspended`."""
    if not len(packed := impressions.firsts(packed)):
        return []
    suspended = [user for (user,) in fetch(connection, _SUSPENDED, users=set(packed["actor"].tolist()))]
    keys, inverse = np.unique(packed["target"] << 32 | packed["action"], return_inverse=True)
    counts = np.bincount(inverse, np.where(np.isin(packed["actor"], suspended), if_suspended, 1))
    return [
        (key >> 32, key & 0xFFFFFFFF, int(count)) for key, count in zip(keys.tolist(), counts, strict=True)
    ]


def _by_post(connection: Connection, rows: Sequence[tuple[int, int, int]]) -> CountsByPost:
    names = read_names(connection, {action for _, action, _ in rows}) if rows else {}
    counts: CountsByPost = defaultdict(Counter)
    for post, action, count in rows:
        counts[post][names[action]] += int(count)
    return counts
