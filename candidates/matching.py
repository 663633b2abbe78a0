"""Applies a request's filter to the live state, so that each source looks only among the posts that pass."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..data.post_filter import Clause, PostFilter
from ..data.post_terms import HAS_MEDIA
from ..models.features.batch import ViewerBatch
from ..models.jit import typed_kernel
from ..models.state.state import State
from ..models.state.tables import Flag, IdSet
from ..models.text import names

Rows = np.ndarray | slice
"""Rows of the post table. A slice is all of them, up to the table's `size`."""

COMMON_SHARE, MIN_COMMON_POSTS = 0.15, 200_000
"""A filter that keeps this share of the newest posts, in a table of so many, is tested post by post."""

_ARRIVED = Flag.ARRIVED  # a kernel cannot read a class
_KIND_FLAGS = Flag.ARRIVED | Flag.DELETED | Flag.REPOST
_EXCLUDED_FLAGS = {"replies": Flag.REPLY, "reposts": Flag.REPOST, "quotes": Flag.QUOTE}


class Matches:
    """The posts of the window that pass a filter, less others' in groups that are closed to the viewer.

    If they are rare, a source starts from `rows`, which lists them all. If they are common, that list would
    cost more than the ranking: a source then looks where it always does, and keeps what `has` passes.
    """

    def __init__(self, viewers: ViewerBatch, where: PostFilter, oldest: int) -> None:
        self._viewers, self._state, self._where, self._oldest = viewers, viewers.state, where, oldest
        newest = self._state.newest.top()
        self.share = np.count_nonzero(self._test(where, newest)) / max(len(newest), 1)
        """Among the newest posts."""
        self.are_common = self.share >= COMMON_SHARE and self._state.posts.size >= MIN_COMMON_POSTS

    def has(self, rows: np.ndarray) -> np.ndarray:
        if self.are_common:
            return self._test(self._where, rows.ravel()).reshape(rows.shape)
        return self._listed.has(rows)

    @cached_property
    def rows(self) -> np.ndarray:
        """In no order. They are found from one part of the filter, and tested against the rest."""
        state, where = self._state, self._where
        if where.groups is not None:
            rows = state.group_index.rows_with(np.fromiter(where.groups, np.int64))
        elif where.authors is not None:
            rows = rows_among(state.posts.author[: state.posts.size], where.authors)
        elif indexed := [clause for clause in where.clauses if clause.field in ("tag", "label")]:
            index = state.tag_index if indexed[0].field == "tag" else state.label_index
            rows = index.rows_with(names.name_set(indexed[0].values))
            where = replace(where, clauses=tuple(clause for clause in where.clauses if clause != indexed[0]))
        else:
            return np.flatnonzero(self._test(where, slice(state.posts.size)))
        return rows[self._test(where, rows)]

    def by_authors(self, authors: Collection[int]) -> np.ndarray:
        return self.rows[rows_among(self._state.posts.author[self.rows], authors)]

    @cached_property
    def _listed(self) -> IdSet:
        return IdSet(self.rows)

    @cached_property
    def _open_groups(self) -> IdSet:
        return IdSet(np.concatenate([[0], self._state.public_groups.ids(), self._viewers.groups[0]]))

    def _test(self, where: PostFilter, rows: Rows) -> np.ndarray:
        posts = self._state.posts
        kept = _are_offered(
            posts.flags[rows],
            posts.created[rows],
            posts.group[rows],
            posts.author[rows],
            _KIND_FLAGS | _excluded_flags(where),
            self._oldest,
            self._open_groups.mask,
            self._viewers.internal_ids[0],
        )
        return _narrowed(kept, self._state, where, rows)


def passes(state: State, where: PostFilter, rows: Rows) -> np.ndarray:
    """Whether each post passes. The state does not tell a language's regions apart, so some pass in error."""
    return _narrowed(state.posts.flags[rows] & _excluded_flags(where) == 0, state, where, rows)


def rows_among(column: np.ndarray, ids: Collection[int]) -> np.ndarray:
    """The indices at which a column of internal ids holds one of these."""
    return _indices_in_set(column, _id_set(ids).mask)


def _excluded_flags(where: PostFilter) -> int:
    return sum(_EXCLUDED_FLAGS[kind] for kind in where.exclude)


def _narrowed(kept: np.ndarray, state: State, where: PostFilter, rows: Rows) -> np.ndarray:
    """`kept`, changed in place by every part of the filter but `exclude`."""
    for column, ids in ((state.posts.group, where.groups), (state.posts.author, where.authors)):
        if ids is not None:
            kept &= _id_set(ids).has(column[rows])
    for clause in where.clauses:
        kept &= _holds(state, clause, rows)
    return kept


def _id_set(ids: Collection[int]) -> IdSet:
    return IdSet(np.fromiter(ids, np.int64))


def _holds(state: State, clause: Clause, rows: Rows) -> np.ndarray:
    posts, (field, values) = state.posts, clause
    if field == "media":
        return (posts.flags[rows] & Flag.MEDIA > 0) == (HAS_MEDIA in values)
    if field == "lang":
        return np.isin(posts.lang[rows], [names.language_hash(value) for value in values])
    return (posts.tags if field == "tag" else posts.labels).count_shared(rows, names.name_set(values)) > 0


@typed_kernel("int16[:], int64[:], int32[:], int32[:], int64, int64, bool[::1], int64")
def _are_offered(
    flags: np.ndarray,
    created: np.ndarray,
    group: np.ndarray,
    author: np.ndarray,
    tested_flags: int,
    oldest: int,
    open_groups: np.ndarray,
    viewer: int,
) -> np.ndarray:
    """Whether each has only `ARRIVED` of these flags, is in the window, and is open to the viewer.

    The columns are views of one record, which separate NumPy passes would each read from memory again.
    """
    offered, last = np.empty(len(flags), np.bool_), len(open_groups) - 1
    for post in range(len(flags)):
        is_open = open_groups[min(group[post], last)] | (author[post] == viewer)
        offered[post] = (flags[post] & tested_flags == _ARRIVED) & (created[post] >= oldest) & is_open
    return offered


@typed_kernel("int32[:], bool[::1]")
def _indices_in_set(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`mask` is an `IdSet`'s."""
    indices, count, last = np.empty(len(values) + 1, np.int32), 0, len(mask) - 1
    for index in range(len(values)):
        indices[count] = index  # kept only if the count moves on, which needs no branch
        count += mask[min(values[index], last)]
    return indices[:count].astype(np.int64)
