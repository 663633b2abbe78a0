"""Queries for the facts that the visibility rules need about one viewer and some posts."""

from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Integer,
    Select,
    bindparam,
    case,
    cast,
    exists,
    false,
    func,
    literal,
    or_,
    select,
    true,
    union_all,
)

from .log import Kind
from .schema import core
from .sql import among, among_rows, byte_length
from .viewer_queries import ViewerQuery

QUOTE_DEPTH = 4
"""How many links of a chain of quotes count."""
SHORT_CONTENT_BYTES = 2000
"""Content up to this size comes with its post's row. Longer content is read only when it is needed."""

_MAX_BLOCKED_OR_MUTED = 2000

_posts, _users, _relations = core.posts.c, core.users.c, core.relations.c
_groups = core.groups.c
_viewer = bindparam("viewer")
_in_force = or_(_relations.until.is_(None), _relations.until > bindparam("now"))


class StoredPost(NamedTuple):
    """A post, its author, and their relations with the viewer. A post yet to arrive has no author."""

    id: int
    public_id: str
    snowflake: int
    author: int | None
    at: int
    version: int
    reply_to: int | None
    quote_of: int | None
    original: int | None
    """For a repost, the post at the end of its chain of reposts."""
    root: int | None
    """For a reply, the top of its thread."""
    answers: int | None
    """For a reply, its nearest ancestor that is not the author's own."""
    in_group: int | None
    edited_at: int | None
    deleted: bool
    author_id: str
    author_suspended: bool
    author_private: bool
    author_discoverable: bool
    followed: bool
    muted: bool
    blocked: bool
    """In either direction."""
    reposts_muted: bool
    """It is a repost, and the viewer mutes its author's reposts."""
    group_id: str | None
    group_closed: bool
    """It is in a private group, of which the viewer is not a member."""
    short_content: str | None
    """As JSON, unless it is over `SHORT_CONTENT_BYTES`."""


def _probe_by_viewer(other_end: ColumnElement[int], value: ColumnElement[int]) -> ColumnElement[bool]:
    """`other_end = value`, written as a range.

    The planner then takes the index that starts with the viewer's end, where all of a page's probes fall on
    one leaf. The other index would cost a cold page for each post.
    """
    return other_end.between(value, value)


def _viewer_to_author(kind: int) -> ColumnElement[bool]:
    # A scalar is a probe for each post. PostgreSQL may turn EXISTS into a hash of all the viewer's rows.
    probe = select(_relations.kind).where(_relations.actor == _viewer, _relations.kind == kind, _in_force)
    probe = probe.where(_probe_by_viewer(_relations.target, _posts.author))
    return probe.scalar_subquery().is_not(None)


def _if_any(end: str, kind: int, condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """The condition, which is not evaluated unless the viewer is at this end of some relation of the kind."""
    other = core.relations.alias().c
    return case((exists().where(other[end] == _viewer, other.kind == kind), condition), else_=false())


def is_closed(group: ColumnElement[int]) -> ColumnElement[bool]:
    """Whether a group is private, and the parameter `viewer` is not in it. False for NULL."""
    member = (
        select(_relations.kind)
        .where(_relations.actor == _viewer, _relations.kind == Kind.JOIN)
        .where(_probe_by_viewer(_relations.target, group))
        .correlate_except(core.relations)
    )
    private = select(_groups.private).where(_groups.id == group).correlate_except(core.groups)
    return case(
        (group.is_(None), false()),
        (private.scalar_subquery(), member.scalar_subquery().is_(None)),
        else_=false(),
    )


_author_blocks_viewer = (
    select(_relations.kind)
    .where(_relations.target == _viewer, _relations.kind == Kind.BLOCK)
    .where(_probe_by_viewer(_relations.actor, _posts.author))
    .scalar_subquery()
    .is_not(None)
)
_COLUMNS = {
    **{column.name: column for column in _posts},
    "author_id": _users.public_id,
    "author_suspended": _users.suspended,
    "author_private": _users.private,
    "author_discoverable": _users.discoverable,
    "followed": _viewer_to_author(Kind.FOLLOW),
    "muted": _if_any("actor", Kind.MUTE, _viewer_to_author(Kind.MUTE)),
    "blocked": _if_any("actor", Kind.BLOCK, _viewer_to_author(Kind.BLOCK))
    | _if_any("target", Kind.BLOCK, _author_blocks_viewer),
    "reposts_muted": case((_posts.original.is_(None), false()), else_=_viewer_to_author(Kind.MUTE_REPOSTS)),
    "group_id": select(_groups.public_id).where(_groups.id == _posts.in_group).scalar_subquery(),
    "group_closed": is_closed(_posts.in_group),
    "short_content": case((byte_length(_posts.content) <= SHORT_CONTENT_BYTES, _posts.content)),
}
_POSTS = select(*(_COLUMNS[field].label(field) for field in StoredPost._fields)).outerjoin_from(
    core.posts, core.users, _users.id == _posts.author
)
_BLOCKED_OR_MUTED = union_all(
    *(
        select(_relations.target).where(_relations.actor == _viewer, _relations.kind == kind, _in_force)
        for kind in (Kind.BLOCK, Kind.MUTE)
    ),
    select(_relations.actor).where(_relations.target == _viewer, _relations.kind == Kind.BLOCK),
).limit(_MAX_BLOCKED_OR_MUTED)
BLOCKED_OR_MUTED = ViewerQuery((_BLOCKED_OR_MUTED,), lambda rows: frozenset(user for (user,) in rows))
"""Up to 2,000 of the users whom the viewer blocks or mutes, and of those who block the viewer."""


def with_links(condition: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    """Selects, as `StoredPost`s, the posts that meet a condition and all that the rules reach from them.

    It takes the parameters `viewer` and `now`, and follows the links that `loader._links_from` does.
    """
    has_links = func.coalesce(_posts.original, _posts.quote_of, _posts.reply_to).is_not(None)
    first = select(_posts.id, cast(literal(0), Integer).label("quotes"), has_links.label("goes_on"))
    reached = first.where(condition).cte("reached", recursive=True)
    quotes, is_shown = reached.c.quotes, reached.c.quotes == 0
    steps = [  # each link, and how many quotes away its target counts
        (_posts.original, quotes),
        (case((quotes < QUOTE_DEPTH, _posts.quote_of)), quotes + 1),
        *((case((is_shown, _posts[name])), QUOTE_DEPTH) for name in ("reply_to", "root", "answers")),
    ]
    # PostgreSQL allows one recursive reference, so each post is joined with the steps' numbers.
    numbers = union_all(*(select(literal(number).label("step")) for number in range(len(steps)))).subquery()
    target, depth = (case(dict(enumerate(each)), value=numbers.c.step) for each in zip(*steps, strict=True))
    further = (
        select(target, depth, true())
        .join_from(reached, core.posts, _posts.id == reached.c.id)
        .join(numbers, true())
        .where(reached.c.goes_on, has_links, target.is_not(None))
    )
    return _POSTS.where(among_rows(_posts.id, select(reached.union(further).c.id)))


POSTS_BY_ID = with_links(among(_posts.id, "keys"))
POSTS_BY_PUBLIC_ID = with_links(among(_posts.public_id, "keys"))
POSTS_BY_SNOWFLAKE = with_links(among(_posts.snowflake, "keys"))
