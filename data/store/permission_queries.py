"""The queries behind the rules for what a user's token may write."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, select

from .log import Kind
from .schema import core
from .sql import among

_users, _groups, _relations = core.users.c, core.groups.c, core.relations.c
_PRIVATE_USERS = select(_users.public_id).where(among(_users.public_id, "ids"), _users.private)
_NAMED_GROUPS = select(_groups.public_id).where(among(_groups.public_id, "ids"))
_PUBLIC_GROUPS = _NAMED_GROUPS.where(~_groups.private)
_JOINED_GROUPS = _NAMED_GROUPS.where(
    _relations.actor == bindparam("user"), _relations.kind == Kind.JOIN, _relations.target == _groups.id
)


def public_groups(connection: Connection, group_ids: Collection[str]) -> set[str]:
    """Those of these public ids whose groups are public."""
    return set(connection.scalars(_PUBLIC_GROUPS, {"ids": group_ids})) if group_ids else set()


def joined_groups(connection: Connection, user: int, group_ids: Collection[str]) -> set[str]:
    """Those of these public ids of whose groups the user is a member."""
    return set(connection.scalars(_JOINED_GROUPS, {"ids": group_ids, "user": user})) if group_ids else set()


def private_users(connection: Connection, user_ids: Collection[str]) -> set[str]:
    """Those of these public ids whose accounts are private."""
    return set(connection.scalars(_PRIVATE_USERS, {"ids": user_ids})) if user_ids else set()
