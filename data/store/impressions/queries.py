"""Queries for packed impressions. They give arrays of `blocks.IMPRESSION`, in no order unless they say so.

A *pair* is a user and a post, packed as for `sql.among_pairs`.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Integer,
    ScalarSelect,
    Text,
    bindparam,
    cast,
    func,
    literal_column,
    select,
)

from ..aggregates import joined, joined_hex
from ..log import Change
from ..schema.impressions import impression_blocks
from ..sql import among, fetch, integers
from .blocks import BLOCKS, POST, SPAN, decode

BLOCKS_PER_FETCH = 2000
_NO_END = 1 << 62

_blocks = impression_blocks.c
_after = bindparam("after", type_=BigInteger)
_BY_SEQ = BLOCKS.where(among(_blocks.seq, "seqs"))
_BETWEEN = BLOCKS.where(_blocks.seq > _after, _blocks.seq < bindparam("before", type_=BigInteger))
_OF_USERS = BLOCKS.where(among(_blocks.actor, "users"))
_LATEST = (
    _BETWEEN.where(_blocks.known_at < bindparam("known_before", type_=BigInteger))
    .order_by(_blocks.seq.desc())
    .limit(bindparam("limit", type_=Integer))
)

_asked = integers("users_and_lowest").subquery()
_seq_and_size = cast(_blocks.seq, Text) + literal_column("','") + cast(func.length(_blocks.posts), Text)
_USERS_BLOCKS = select(
    _asked.c.value,
    select(joined(_seq_and_size) + literal_column("' '") + joined_hex(_blocks.posts))
    .where(_blocks.actor == _asked.c.value.bitwise_rshift(literal_column("32")))
    .where(_blocks.highest_post >= _asked.c.value.bitwise_and(literal_column("4294967295")))
    .scalar_subquery(),
)


class Search(NamedTuple):
    found: np.ndarray
    searched: dict[int, int]
    """By user: how many of their impressions had to be looked through."""


def seen_from(user: ColumnElement[int], lowest: ColumnElement[int]) -> ScalarSelect[str]:
    """A text for `posts_in`: the user's seen posts from the id `lowest` up, and maybe others."""
    blocks = select(joined_hex(_blocks.posts)).where(_blocks.actor == user, _blocks.highest_post >= lowest)
    return blocks.scalar_subquery()


def posts_in(text: str | None) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text or ""), POST)


def pairs_of(impressions: np.ndarray) -> np.ndarray:
    return impressions["actor"] << 32 | impressions["target"]


def firsts(impressions: np.ndarray) -> np.ndarray:
    """One for each action that stands."""
    return impressions[impressions["change"] == Change.FIRST]


def within(impressions: np.ndarray, *, after: int, upto: int) -> np.ndarray:
    return impressions[(impressions["seq"] > after) & (impressions["seq"] <= upto)]


def in_blocks(connection: Connection, seqs: Collection[int]) -> np.ndarray:
    return decode(fetch(connection, _BY_SEQ, seqs=seqs) if seqs else ())


def between(connection: Connection, *, after: int, upto: int) -> np.ndarray:
    """Those with `after < seq <= upto`."""
    return within(
        decode(fetch(connection, _BETWEEN, after=after, before=upto + SPAN)), after=after, upto=upto
    )


def of_users(connection: Connection, users: Collection[int]) -> np.ndarray:
    return decode(fetch(connection, _OF_USERS, users=users))


def of_pairs(connection: Connection, pairs: Collection[int]) -> np.ndarray:
    return search(connection, pairs).found


def search(connection: Connection, pairs: Collection[int]) -> Search:
    """Find the pairs' impressions. It looks through each user's since the oldest of their posts was new."""
    ascending = sorted(pairs)
    lowest_pairs = {pair >> 32: pair for pair in reversed(ascending)}.values()
    rows = fetch(connection, _USERS_BLOCKS, users_and_lowest=lowest_pairs) if ascending else ()
    listed = {pair >> 32: text.partition(" ") for pair, text in rows if text}
    if not listed:
        return Search(decode(()), {})
    searched = {user: len(posts) // (2 * POST.itemsize) for user, (_, _, posts) in listed.items()}
    users = np.repeat(list(searched), list(searched.values()))
    held = users << 32 | posts_in("".join([posts for _, _, posts in listed.values()]))
    wanted = np.array(ascending)
    hits = np.flatnonzero(_is_among(held, wanted))
    numbers = np.fromstring(",".join([numbers for numbers, _, _ in listed.values()]), np.int64, sep=",")
    seqs, ends = numbers[::2], numbers[1::2].cumsum() // POST.itemsize
    found = in_blocks(connection, set(seqs[ends.searchsorted(hits, "right")].tolist()))
    return Search(found[_is_among(pairs_of(found), wanted)], searched)


def scan(connection: Connection, *, after: int = 0, known_before: int | None = None) -> Iterator[np.ndarray]:
    """All with a `seq` over `after` that were known before a time, in parts, the last written first."""
    asked = {
        "after": after,
        "before": _NO_END,
        "known_before": _NO_END if known_before is None else known_before,
    }
    while blocks := fetch(connection, _LATEST, limit=BLOCKS_PER_FETCH, **asked):
        found = decode(blocks)
        asked["before"] = int(found["block"][-1])
        yield found[(found["seq"] > after) & (found["known_at"] < asked["known_before"])]


def in_replay_order(snapshot: Connection, *, user: int | None = None) -> Iterator[np.ndarray]:
    """All, or one user's, in the order of `known_at` and then `seq`, in parts."""
    query = (BLOCKS if user is None else BLOCKS.where(_blocks.actor == user)).order_by(_blocks.known_at)
    pending = decode(())
    with snapshot.execute(query, execution_options={"yield_per": BLOCKS_PER_FETCH}) as result:
        for blocks in result.partitions():
            found = np.concatenate([pending, decode(blocks)])
            found = found[np.lexsort([found["seq"], found["known_at"]])]
            ready, pending = np.split(found, [found["known_at"].searchsorted(blocks[-1].known_at)])
            yield ready
    yield pending


def _is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Like `np.isin`, which would sort the longer array."""
    return ascending.take(ascending.searchsorted(values), mode="clip") == values
