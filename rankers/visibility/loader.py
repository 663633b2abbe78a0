"""One request's view of the database. Every post that leaves Feedloom passes `ViewerContext.visible`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from sqlalchemy import Connection

from ...data.store import seen_queries
from ...data.store.database import Head
from ...data.store.preference_queries import PREFERENCES
from ...data.store.sql import Query, fetch, fetch_together
from ...data.store.viewer_queries import ViewerQuery
from ...data.store.visibility_queries import (
    BLOCKED_OR_MUTED,
    POSTS_BY_ID,
    POSTS_BY_PUBLIC_ID,
    POSTS_BY_SNOWFLAKE,
    QUOTE_DEPTH,
    StoredPost,
)
from ...models.hash_table import is_in
from .audience import Audience
from .content_cache import Content, ContentCache
from .content_reader import ContentReader
from .rules import PostGraph

T = TypeVar("T")

_UNREACHED = QUOTE_DEPTH + 1
_as_post = partial(tuple.__new__, StoredPost)  # `_make`, without its call in Python


@dataclass(slots=True)
class HydratedPost:
    """A visible feed item. A repost shows as its original, which the fields from `post` on describe."""

    viewer: "ViewerContext" = field(repr=False, compare=False)
    item: int
    item_id: str
    snowflake: int
    post: int
    post_id: str
    author: int
    author_id: str
    at: int
    audience: Audience[bool]
    reply_to: str | None
    quote_of: str | None
    reposted_by: str | None
    group_id: str | None
    reposted_at: int | None
    edited_at: int | None

    @property
    def followed(self) -> bool:
        return not self.audience.not_followed

    @property
    def content(self) -> Content:
        """In a request that has read megabytes of content already, this may read it again from SQL."""
        return self.viewer.content(self.post)


class ViewerContext:
    """A viewer, and the posts loaded for them so far. `internal_id` is 0 for a logged-out or unknown one."""

    def __init__(
        self,
        connection: Connection,
        head: Head,
        now: int,
        internal_id: int,
        contents: ContentCache,
        answers: dict[ViewerQuery[Any], Any] | None = None,
    ) -> None:
        """`answers` are what the request's opening statement has read already."""
        self.connection = connection
        self.head = head
        self.now = now
        self.internal_id = internal_id
        self._answers = answers or {}
        self.preferences = self.ask(PREFERENCES)
        self._contents = ContentReader(connection, contents, self.preferences, now)
        self._by_snowflake: dict[int, StoredPost] = {}
        self._hidden_by: dict[int, str | None] = {}
        """For each post that has been judged, the rule that hides it."""
        self._acted_on: dict[int, bool] = {}
        self._in_window: seen_queries.ActedOn | None = self._answers.get(seen_queries.ACTED_ON_IN_WINDOW)
        self._graph = PostGraph(internal_id)
        self.posts = self._graph.posts
        """The posts loaded so far, and all that they link to, whether visible or not."""
        # Strangers' visible posts that no page filter has asked about yet. The first question loads for all.
        self._replies: list[StoredPost] = []
        self._quotes: list[StoredPost] = []

    @property
    def over_budget(self) -> bool:
        """Whether the request has read so much content that a scan should end its page here."""
        return self._contents.over_budget

    def ask(self, query: ViewerQuery[T]) -> T:
        """The answer to a query about the viewer, which is read once for the request."""
        if query not in self._answers:
            self._answers[query] = query.read(self.connection, viewer=self.internal_id, now=self.now)
        return self._answers[query]

    def blocked_or_muted(self) -> frozenset[int]:
        """Up to 2,000 users blocked either way or muted, for early filters. `visible` has no such limit."""
        return self.ask(BLOCKED_OR_MUTED)

    def acted_on(self, posts: Sequence[int] | np.ndarray) -> Sequence[int] | np.ndarray:
        """Posts on which the viewer has a standing action: all such among `posts`, and possibly others."""
        known = self._acted_on
        if len(posts) <= len(known) and all(post in known for post in posts):
            return [post for post in posts if known[post]]
        if self._in_window and self._in_window.covers(posts):
            return self._in_window.posts
        is_very_active = bool(self._in_window and self._in_window.too_many)
        return seen_queries.acted_on(self.connection, self.internal_id, posts, is_very_active=is_very_active)

    def preload(self, posts: Sequence[int], *, actions_on: Sequence[int] = ()) -> None:
        """Read in one statement what `visible` needs for some posts, and `acted_on` for some."""
        missing = [id for id in posts if id not in self.posts]
        if unknown := [id for id in actions_on if id not in self._acted_on] if self.internal_id else []:
            if self._in_window and self._in_window.covers(unknown):
                acted_on = self._in_window.posts
            else:
                queries = (POSTS_BY_ID, seen_queries.ACTED_ON_AMONG)
                (rows,) = self.load_with(queries, keys=missing, posts=unknown, lowest=min(unknown))
                acted_on, missing = seen_queries.parse_among(rows), []
            self._acted_on.update(zip(unknown, is_in(np.array(unknown), acted_on).tolist(), strict=True))
        if missing:
            self._load(POSTS_BY_ID, missing)

    def load_with(self, queries: tuple[Query, ...], **parameters: Any) -> list[list[Any]]:
        """Load the posts of the first query, a `with_links`. Returns the others' rows, read along with it."""
        posts, *others = fetch_together(
            self.connection, queries, viewer=self.internal_id, now=self.now, **parameters
        )
        self._remember(posts)
        return others

    def visible(self, posts: Sequence[int]) -> dict[int, HydratedPost]:
        """Those of the posts that the viewer may see, by internal id and in the same order."""
        stored = self.posts
        found = {id: self._hydrate(stored[id]) for id in self.visible_ids(map(int, posts))}
        for each in found.values():
            if each.reply_to and not each.followed:
                self._replies.append(stored[each.post])
            if each.quote_of and not each.followed:
                self._quotes.append(stored[each.post])
        return found

    def visible_ids(self, posts: Iterable[int]) -> list[int]:
        """Like `visible`, for the ids alone. Long content is read only if the other rules allow the post."""
        ids, hidden_by, why_hidden = list(posts), self._hidden_by, self._graph.why_hidden
        if new := [id for id in ids if id not in hidden_by]:
            self._load_links(new)
            loaded = filter(None, map(self.posts.get, new))
            self._load_content(
                [post for post in loaded if _is_cheap_to_read(post) or not why_hidden(post.id)]
            )
            hidden_by.update(zip(new, map(why_hidden, new), strict=True))
        return [id for id in ids if not hidden_by[id]]

    def why_hidden(self, post: int) -> str | None:
        """The name of the first rule that hides a post; None if it is visible."""
        self._load_links([post])
        self._load_content([self.posts[post]] if post in self.posts else [])
        return self._graph.why_hidden(post)

    def involved_authors(self, post: int) -> set[int]:
        """The users with whom a block or a mute would hide the post."""
        self._load_links([post])
        involved = self._graph.involved(self.posts[post]) if post in self.posts else []
        return {each.author for each in involved if each.author}

    def for_moderator(self, post: int) -> HydratedPost | None:
        """Any undeleted post, visible or not. A repost whose original is gone shows as itself."""
        if self.why_hidden(post) and not _is_stored(self.posts.get(post)):
            return None
        item = self.posts[post]
        return self._hydrate(
            item if _is_stored(self.posts.get(item.original or post)) else item._replace(original=None)
        )

    def named(self, public_ids: Collection[str]) -> dict[str, StoredPost]:
        """By public id, those of these posts that were ever mentioned, visible or not."""
        if public_ids:
            self._load(POSTS_BY_PUBLIC_ID, public_ids)
        return {post.public_id: post for post in self.posts.values() if post.public_id in public_ids}

    def at_snowflakes(self, snowflakes: Sequence[int]) -> list[StoredPost]:
        """The posts with these Snowflakes, newest first, visible or not."""
        known = self._by_snowflake
        if missing := [snowflake for snowflake in snowflakes if snowflake not in known]:
            self._load(POSTS_BY_SNOWFLAKE, missing)
        return [known[snowflake] for snowflake in sorted(set(snowflakes), reverse=True) if snowflake in known]

    def content(self, post: int) -> Content:
        """A visible post's content."""
        if (kept := self._contents.kept.get(post)) is not None:
            return kept
        stored = self.posts[post]
        return self._contents.read_again(stored, self._graph.facts_of(stored).version)

    def sees_parent_and_root(self, post: int) -> bool:
        """Whether both are visible, for a post that `visible` gave. True if it is no reply."""
        stored = self.posts[post]
        if not stored.reply_to:
            return True
        replies, self._replies = [stored, *self._replies], []
        visible = self.visible_ids({id for reply in replies for id in (reply.reply_to, reply.root) if id})
        return stored.reply_to in visible and stored.root in visible

    def is_subscribed(self, post: StoredPost) -> bool:
        """Whether a visible post reaches the viewer through one of their groups or tags."""
        return self._graph.facts_of(post).subscribed

    def labels(self, post: int) -> Sequence[str]:
        """The labels of a post that `visible` gave."""
        return self._graph.facts_of(self.posts[post]).labels

    def quoted_labels(self, post: int) -> list[str]:
        """The labels in the chain of quotes of a post that `visible` gave."""
        graph, stored = self._graph, self.posts[post]
        if not stored.quote_of:
            return []
        quotes, self._quotes = [stored, *self._quotes], []
        self._read_facts(quoted for quote in quotes for quoted in graph.quote_chain(quote))
        return [label for quoted in graph.quote_chain(stored) for label in graph.facts_of(quoted).labels]

    def _hydrate(self, item: StoredPost) -> HydratedPost:
        posts = self.posts
        post = posts[item.original] if item.original else item
        reply_to = posts[post.reply_to].public_id if post.reply_to else None
        quote_of = posts[post.quote_of].public_id if post.quote_of else None
        reposted_by, reposted_at = (item.author_id, item.at) if item.original else (None, None)
        return HydratedPost(  # by position, which takes half the time
            self,
            item.id,
            item.public_id,
            item.snowflake,
            post.id,
            post.public_id,
            post.author or 0,
            post.author_id,
            post.at,
            self._graph.audience(post),
            reply_to,
            quote_of,
            reposted_by,
            post.group_id,
            reposted_at,
            post.edited_at,
        )

    def _load_content(self, posts: list[StoredPost]) -> None:
        """Read all the content that the rules need for these posts."""
        posts += [self.posts[post.original] for post in posts if post.original]
        if posts and self._contents.words:
            posts += [linked for post in posts for linked in self._graph.searched_for_words(post)]
        self._read_facts(posts)

    def _read_facts(self, posts: Iterable[StoredPost]) -> None:
        if unread := {post.id: post for post in posts if post.author and post.id not in self._graph.facts}:
            self._graph.facts |= self._contents.facts(unread.values())

    def _load_links(self, ids: Collection[int]) -> None:
        """Make sure that the posts, and all that the rules reach from them, are loaded.

        One statement reads them all, unless a link has changed since an earlier one.
        """
        links = dict.fromkeys(ids, 0)
        reached: dict[int, int] = {}  # for each post, the fewest quotes that lead to it
        while links:
            if missing := [id for id in links if id not in self.posts]:
                self._load(POSTS_BY_ID, missing)
            reached |= links
            further: dict[int, int] = {}
            for id, quotes in links.items():
                post = self.posts.get(id)
                if post and (post.original or post.quote_of or post.reply_to):
                    for target, depth in _links_from(post, quotes):
                        if depth < further.get(target, reached.get(target, _UNREACHED)):
                            further[target] = depth
            links = further

    def _load(self, query: Query, keys: Collection[int | str]) -> None:
        self._remember(fetch(self.connection, query, keys=keys, viewer=self.internal_id, now=self.now))

    def _remember(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """The first reading of a post holds for the whole request, so that its links stay loaded."""
        for post in map(_as_post, rows):
            self._by_snowflake[post.snowflake] = self.posts.setdefault(post.id, post)


def _is_cheap_to_read(post: StoredPost) -> bool:
    """Whether its row has all the content that the rules may need for it."""
    return bool(post.short_content) and not (post.original or post.reply_to or post.quote_of)


def _is_stored(post: StoredPost | None) -> bool:
    return bool(post and post.author and not post.deleted)


def _links_from(post: StoredPost, quotes: int) -> Iterator[tuple[int, int]]:
    """The posts that the rules reach from one that is this many quotes away, and how far away each counts."""
    if post.original:
        yield post.original, quotes
    if post.quote_of and quotes < QUOTE_DEPTH:
        yield post.quote_of, quotes + 1
    if quotes == 0:
        for ancestor in filter(None, (post.reply_to, post.root, post.answers)):
            yield ancestor, QUOTE_DEPTH  # an ancestor's own links do not count
