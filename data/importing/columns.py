"""Which field each column of a table holds."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from .. import events
from ..errors import FeedloomError
from .options import TableKind

ATTRIBUTE = "attributes."


class Shape(NamedTuple):
    types: tuple[str, ...]
    """The events that its rows may be. The first is that of a row with no `type`."""
    fields: frozenset[str]
    needed: tuple[str, ...]


def _shape(types: str, needed: str, *models: type[BaseModel]) -> Shape:
    fields = frozenset(name for model in models for name in model.model_fields) | {"known_at"}
    return Shape(tuple(types.split()), fields, tuple(needed.split()))


_TABLES: dict[TableKind, Shape] = {
    "users": _shape("user erase_user", "user_id", events.User),
    "posts": _shape("post edit_post delete_post", "post_id author_id at", events.Post),
    "follows": _shape("follow unfollow", "user_id target_id", events.Relation),
    "blocks": _shape("block unblock", "user_id target_id", events.Relation),
    "mutes": _shape("mute unmute mute_word unmute_word", "user_id", events.Mute, events.MuteWord),
    "actions": _shape("action undo_action", "user_id post_id action at", events.Action),
}
EVENTS = Shape(
    tuple(type for shape in _TABLES.values() for type in shape.types),
    frozenset().union(*(shape.fields for shape in _TABLES.values())),
    ("type",),
)
SHAPES: dict[TableKind, Shape] = {**_TABLES, "events": EVENTS}
"""In the order of import. Any order gives the same state, and this one the least work."""


def _key(name: str) -> str:
    """One spelling for `post_id`, `Post ID` and `postId`."""
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


_FIELDS = {_key(field): field for field in EVENTS.fields}


class Columns:
    """Names columns after fields, by their own names and by `--map`."""

    def __init__(self, renames: Iterable[str], declared: Mapping[str, str]) -> None:
        self._declared = {_key(name): name for name in declared}
        self._renames: dict[str, list[str]] = {}
        for rename in renames:
            theirs, equals, ours = rename.rpartition("=")
            field = self._own(ours)
            if not (theirs and equals) or (ours and not field):
                raise FeedloomError(
                    f"--map {rename!r} is not THEIRS=OURS, where OURS is attributes.NAME or one of "
                    + ", ".join(sorted(EVENTS.fields))
                )
            self._renames.setdefault(_key(theirs), []).append(field)

    def field(self, kind: TableKind, column: str) -> str:
        """Empty if the column is ignored. A rename holds in the tables that have the field it names."""
        known = SHAPES[kind].fields
        renamed = [*self._renames.get(_key(f"{kind}.{column}"), ()), *self._renames.get(_key(column), ())]
        choices = (*renamed, self._own(column))
        return next((field for field in choices if not field or field.partition(".")[0] in known), "")

    def fields(self, kind: TableKind, header: Sequence[str]) -> list[str]:
        fields = [self.field(kind, column) for column in header]
        firsts: dict[str, str] = {}
        for column, field in zip(header, fields, strict=True):
            if field and field in firsts:
                raise FeedloomError(
                    f"columns {firsts[field]!r} and {column!r} would both be {field}; remove one, or "
                    f"ignore it with --map '{kind}.{firsts[field]}='"
                )
            firsts[field] = column
        return fields

    def check(self, kind: TableKind, header: Sequence[str]) -> None:
        fields = self.fields(kind, header)
        needed = [*SHAPES[kind].needed, *(["target_id"] if kind == "mutes" and "word" not in fields else [])]
        if missing := [field for field in needed if field not in fields]:
            raise FeedloomError(
                f"a table of {kind} needs a column for {', '.join(missing)}, and has "
                f"{', '.join(repr(column[:40]) for column in header[:20])}; "
                f"name yours with --map YOURS={missing[0]}"
            )

    def _own(self, column: str) -> str:
        prefix, dot, name = column.strip().partition(".")
        if not (dot and _key(prefix) == "attributes" and name.strip()):
            return _FIELDS.get(_key(column), "")
        # An attribute keeps its spelling, to match the API's, unless the whole header was restyled.
        name = name.strip() if prefix == "attributes" else name.strip().lower()
        return ATTRIBUTE + self._declared.get(_key(name), re.sub(r"\s+", "_", name))
