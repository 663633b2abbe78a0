"""Keeping a process's state in step with the event log."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import orjson
from prometheus_client import Gauge
from sqlalchemy import Connection

from ...data.event_types import POST_TARGET_KINDS
from ...data.store import action_queries
from ...data.store.database import Head, Store, read_head
from ...data.store.log import Kind, kind_mask
from ...data.store.post_queries import read_contents
from . import forking, snapshot, stored_snapshot
from .host_snapshot import HostSnapshot
from .lock import StateLock
from .log_reader import Entries, LogReader
from .revisions import PastTooLongError
from .state import State
from .tables import Flag

logger = logging.getLogger(__name__)
_LAG = Gauge(
    "feedloom_state_lag_events",
    "Log entries that the live state has yet to fold",
    multiprocess_mode="livemax",
)
COUNTED_ACTIONS = ("like", "reply", "repost")
"""The actions whose counts an item shows."""

_POLL_SECONDS = 0.1
_FOLD_STEP = 2000  # entries folded at once; requests take their turn between steps
_MAX_REQUEST_LAG = 10 * _FOLD_STEP  # a request does not catch up from further behind
_MAX_ENTRIES_PER_POLL = 50 * _FOLD_STEP
_SNAPSHOT_SECONDS = 600  # a process that takes longer to make one is taken for frozen
_CLOSING_SECONDS = 10
_IMPORT_QUIET_SECONDS = 2
_LONG_LOG = 1_000_000
_ENCODE_BATCH = 32
_RELOAD_ATTEMPTS = 3
_MAX_RECOUNTED_POSTS = 500  # at once
_MAX_REQUEST_RECOUNT = 5000  # entries that a request reads to recount posts; the rest is left to `maintain`
_RELOAD_LIMITS = {"max_posts": 4096, "max_users": 32_768}


class LiveState:
    """Owns `state`. Read that inside `reading()`, and call every other method outside it.

    No lock here is held over SQL, Redis or a plug-in: each change is read from SQL first, and is then
    applied under the locks. `state` is replaced now and then by one from a newer snapshot, whose rows may
    differ. So keep internal ids from one request to the next, and neither rows nor the state itself.
    """

    def __init__(self, store: Store) -> None:
        self.state = State(store.settings)
        self.on_erasure: list[Callable[[int], None]] = []
        self._store, self._log = store, LogReader(store)
        self.snapshot = HostSnapshot(store)
        # A change takes both locks, in this order. Each kind of reader takes only its own, so a ranking
        # holds up no Following page.
        self._ranking_lock = StateLock()
        self._counts_lock = threading.Lock()
        self._built_at: Head | None = None
        self._folded_during_move: list[Entries] | None = None

    @contextmanager
    def reading(self) -> Iterator[State]:
        """The state, which does not change until the block ends. Blocks may nest."""
        with self._ranking_lock:
            yield self.state

    def start(self) -> None:
        """Load the host's snapshot, or the database's, or else fold the whole log; and then catch up."""
        self._build()
        self.catch_up(self._store.head().seq)

    def catch_up(self, seq: int, connection: Connection | None = None) -> None:
        """Fold the log up to the entry `seq`."""
        if connection is None:
            with self._store.connect() as connection:
                return self.catch_up(seq, connection)
        self._fold_up_to(seq, connection)
        self._recount(connection, _MAX_REQUEST_RECOUNT)

    def try_catch_up(self, seq: int, connection: Connection) -> bool:
        """`catch_up` for a request. It gives up, and returns False, where it would take long.

        That is during an import, and at the suspension of a user with a very long history.
        """
        if seq - self.state.seq > _MAX_REQUEST_LAG:
            return False
        try:
            self._fold_up_to(seq, connection, past_limit=_MAX_REQUEST_LAG)
            self._recount(connection, _MAX_REQUEST_RECOUNT)
        except PastTooLongError:
            return False
        return True

    def counts(
        self, connection: Connection, seq: int, posts: Sequence[int], actions: Sequence[str] = COUNTED_ACTIONS
    ) -> dict[int, dict[str, int]]:
        """Each post's count of each action as of the entry `seq`.

        It folds nothing, so it never waits for a ranking. SQL supplies what the state has yet to fold.
        """
        if not posts:
            return {}
        is_behind = 0 < seq - (lagging_seq := self.state.seq) <= _MAX_REQUEST_LAG
        standings = action_queries.standings(connection, after=lagging_seq, upto=seq) if is_behind else {}
        with self._counts_lock:
            state = self.state
            folded_seq, rows = state.seq, state.posts.rows(list(posts))
            unknown = state.stale.keys() & posts if state.stale else set[int]()
            if state.posts.evictions:
                unknown.update(post for post in posts if post in state.posts.evicted)
            columns = [state.actions.index(action) for action in actions]
            folded = (
                (state.posts.counts.take(rows, 0) + state.posts.own_counts.take(rows, 0))
                .take(columns, 1)
                .tolist()
            )
            changed = {
                user for user, suspended in standings.items() if suspended != (user in state.suspended)
            }
        as_folded: dict[int, dict[str, int]] = {
            post: dict(zip(actions, row, strict=True)) for post, row in zip(posts, folded, strict=True)
        }
        if folded_seq == seq and not unknown:
            return as_folded
        counts: dict[int, Counter[str]] = {post: Counter(by_action) for post, by_action in as_folded.items()}
        if is_behind and folded_seq < seq:
            unknown.update(action_queries.recounted(connection, posts, after=folded_seq, upto=seq))
            changes = action_queries.count_changes(
                connection, posts, changed, after=folded_seq, upto=seq, actions=actions
            )
            for post, change in changes.items():
                counts[post].update(change)
        elif folded_seq < seq:
            unknown.update(np.compress(rows == 0, posts).tolist())
        if unknown:
            stored = action_queries.action_counts(connection, unknown, actions)
            counts |= {post: stored[post] for post in unknown}
        return {post: {name: max(counts[post][name], 0) for name in actions} for post in posts}

    def reload_posts(self, connection: Connection, posts: Sequence[int]) -> None:
        """Bring back from SQL those of these posts that were evicted."""
        if not (absent := [post for post in posts if post in self.state.posts.evicted]):
            return
        with self._folded_apart(connection, partial(self._read_posts, posts=absent)) as (state, apart):
            ids = np.array(absent[: state.posts.cap // 2])
            table = state.posts  # factors fitted in the other state would mean nothing in this one
            table.copy(state.post_rows(ids), apart.posts, apart.posts.rows(ids), keep=table.collaborative)
            table.evicted.set(ids, False)

    def reload_user(self, connection: Connection, user: int) -> None:
        """Bring back a user's past from SQL, if they were evicted."""
        if user not in self.state.users.evicted:
            return
        with self._folded_apart(connection, partial(self._log.by_user, user=user)) as (state, apart):
            users, rows = state.users, state.user_rows(np.array([user]))
            users.copy(rows, apart.users, apart.users.rows([user]), keep=users.as_author)
            users.factors[rows] = state.factors.fit_users(rows)
            users.evicted.set(user, False)

    def recount(self) -> None:
        """Fold again some of the posts on which an erased user had acted, however long that takes."""
        if self.state.stale:
            with self._store.connect() as connection:
                self._recount(connection, max_entries=None)

    def encode(self) -> bool:
        """Give some new posts their transformer vectors, off the request path. False if none waited."""
        if not self._log.transformer:
            return False
        with self.reading() as state:
            waiting = sorted(state.unencoded, reverse=True)[:_ENCODE_BATCH]
        if not waiting:
            return False
        with self._store.connect() as connection:
            contents = read_contents(connection, waiting)
        texts = {content.version: orjson.loads(content.json).get("text", "") for content in contents}
        vectors = self._log.transformer.vectors(texts)
        with self._changing() as state:
            state.unencoded.difference_update(waiting)
            for content in contents:
                row = state.posts.rows([content.post])[0]
                if row and not state.posts.flags[row] & Flag.DELETED:
                    state.posts.embedding[row] = vectors[content.version]
                    if state.posts.version[row] > content.version:  # edited meanwhile
                        state.unencoded.add(content.post)
        return True

    def maintain(self, stop: threading.Event) -> None:
        """Tail the log, rebuild once an import has gone quiet, and keep the snapshot fresh."""
        generation, generation_since = None, time.monotonic()
        self.state.posts.touch()
        while not stop.wait(_POLL_SECONDS):
            try:
                head = self._store.head()
                _LAG.set(max(head.seq - self.state.seq, 0))
                if head.generation != generation:
                    generation, generation_since = head.generation, time.monotonic()
                if self._is_outdated(head) and time.monotonic() - generation_since > _IMPORT_QUIET_SECONDS:
                    self._build(stop)
                self.catch_up(min(head.seq, self.state.seq + _MAX_ENTRIES_PER_POLL))
                self.recount()
                self.encode()
                self.share(head)
            except Exception:
                logger.exception("the live state could not follow the log; trying again")
                stop.wait(1)

    def keep_stored(self, stop: threading.Event) -> None:
        """Keep a copy of the snapshot in the database, for hosts that have none."""
        stored_snapshot.keep_stored(self._store, stop)

    def share(self, head: Head) -> None:
        """Write the host's snapshot if one is due, and move to a new one, whoever wrote it."""
        if self.snapshot.is_due(self.state) and (
            not self._is_outdated(head) or self.snapshot.holds_erased_user(self.state)
        ):
            with self.snapshot.turn(seconds=0) as is_ours:
                if is_ours and not self.snapshot.has_changed:
                    self.snapshot.replace(self.state, self._write_snapshot)
        if not self.snapshot.has_changed or self._is_outdated(head := self._store.head()):
            return
        if saved := self.snapshot.load(head):
            self._move_to(saved)
            saved.posts.touch()

    def close(self) -> None:
        """Replace a snapshot that still holds an erased user."""
        if self._built_at and self.snapshot.holds_erased_user(self.state):
            with self.snapshot.turn(_CLOSING_SECONDS):
                if self.snapshot.has_changed:  # another process may have done so
                    self.snapshot.load(self._store.head())
                if self.snapshot.holds_erased_user(self.state):
                    self.snapshot.replace(self.state, self._write_snapshot)

    @contextmanager
    def _changing(self) -> Iterator[State]:
        """The state, with every reader kept out."""
        with self._ranking_lock, self._counts_lock:
            yield self.state

    def _fold_up_to(self, seq: int, connection: Connection, past_limit: int | None = None) -> None:
        while (after := (read_for := self.state).seq) < seq:
            upto = min(seq, after + _FOLD_STEP)
            entries = self._read_tail(connection, read_for, after, upto, past_limit)
            with self._changing() as state:
                if state is not read_for or state.seq != after:
                    continue  # another thread was first
                state.fold(entries)
                state.seq = upto
                if self._folded_during_move is not None:
                    self._folded_during_move.append(entries)
            for user in entries.rows["actor"][entries.rows["kind"] == Kind.ERASE].tolist():
                for forget in self.on_erasure:
                    forget(user)

    def _read_tail(
        self, connection: Connection, state: State, after: int, upto: int, past_limit: int | None = None
    ) -> Entries:
        return self._log.tail(
            connection,
            after,
            upto,
            suspended=state.suspended,
            past_limit=past_limit,
            is_known=state.posts.ever_had,
        )

    def _recount(self, connection: Connection, max_entries: int | None) -> None:
        """Fold again as many of the stale posts as have at most `max_entries` in all."""
        if not self.state.stale:
            return
        with self._counts_lock:
            state = self.state
            stale = dict(islice(reversed(state.stale.items()), _MAX_RECOUNTED_POSTS))
            posts = np.array(list(stale), np.int64)
            costs = state.posts.entry_count[state.posts.rows(posts)]
        if max_entries:
            posts = posts[np.argsort(costs)][np.cumsum(np.sort(costs)) <= max_entries]
        if not len(posts):
            return
        with self._folded_apart(connection, partial(self._read_posts, posts=posts.tolist())) as (
            state,
            apart,
        ):
            if apart.seq == state.seq:
                done = [post for post in posts.tolist() if state.stale.get(post) == stale[post]]
                state.replace_weight(np.array(done, np.int64), apart)
                for post in done:
                    del state.stale[post]

    def _read_posts(self, connection: Connection, posts: Sequence[int], after: int, upto: int) -> Entries:
        if not after:
            return self._log.about_posts(connection, posts, upto=upto)
        entries = self._log.tail(connection, after, upto)  # a short range, unlike the posts' histories
        rows = entries.rows
        entries.rows = rows[kind_mask(rows["kind"], POST_TARGET_KINDS) & np.isin(rows["target"], posts)]
        return entries

    @contextmanager
    def _folded_apart(
        self, connection: Connection, read: Callable[..., Entries]
    ) -> Iterator[tuple[State, State]]:
        """The live state, ready to change, and a small one that is folded to the same entry.

        `read` is given a connection, `after` and `upto`. If the live state keeps moving on, the small one
        may lack the last few entries.
        """
        apart, suspended = None, np.zeros(0)
        for attempts_left in reversed(range(_RELOAD_ATTEMPTS)):
            with self._counts_lock:
                live, upto, suspended_now = self.state, self.state.seq, self.state.suspended.ids()
            if apart is None or not np.array_equal(suspended, suspended_now):
                apart, suspended = _small_state(live, suspended_now), suspended_now
            with self._store.primary(connection) as primary:  # a replica may be behind the state
                entries = read(primary, after=apart.seq, upto=upto)
            apart.fold(entries)
            apart.seq = upto
            with self._changing() as state:
                if state.seq == upto or not attempts_left:
                    yield state, apart
                    return

    def _is_outdated(self, head: Head) -> bool:
        """Whether an import or a restore may have changed history since the state was built."""
        built = self._built_at
        return not built or built.home_id != head.home_id or built.generation != head.generation

    def _build(self, stop: threading.Event | None = None) -> None:
        """One process of a host fetches or folds the state, and the others wait to map what it saves."""
        state = self.snapshot.load(head := self._store.head())
        if not state or stored_snapshot.is_worth_fetching(head, local_seq=state.seq):
            with self.snapshot.turn(_SNAPSHOT_SECONDS, stop):
                head = self._store.head()
                if self.snapshot.has_changed:
                    state = self.snapshot.load(head)
                if stored_snapshot.download(self._store, head, local_seq=state.seq if state else 0):
                    state = self.snapshot.load(head) or state
                if not state:
                    state, head = self._fold_whole_log(stop)
        if state:
            with self._changing():
                self.state, self._built_at = state, head

    def _fold_whole_log(self, stop: threading.Event | None) -> tuple[State | None, Head]:
        """And save the result. None if it was stopped."""
        state = State(self._store.settings)
        with self._store.snapshot() as connection:
            head = read_head(connection)
            if head.seq > _LONG_LOG:
                logger.warning("folding %s log entries; later starts will use a snapshot", f"{head.seq:,}")
            for entries in self._log.replay(connection):
                if stop and stop.is_set():
                    return None, head
                state.fold(entries)
        state.seq = head.seq
        if not head.seq:
            return state, head
        fingerprint = snapshot.fingerprint(self._store, head, head.seq)
        self.snapshot.replace(state, partial(snapshot.write_file, state, fingerprint))
        return self.snapshot.load(head) or state, head

    def _write_snapshot(self, path: Path) -> None:
        """A child process writes it, so that requests and the fold wait only for the fork."""
        assert self._built_at
        while True:
            fingerprint = snapshot.fingerprint(self._store, self._built_at, self.state.seq)
            with self._changing() as state:
                if state.seq == fingerprint.seq:  # or else the fold has moved on meanwhile
                    child = forking.start(partial(snapshot.write_file, state, fingerprint, path))
                    break
        forking.finish(child, _SNAPSHOT_SECONDS)

    def _move_to(self, saved: State) -> None:
        """Bring a snapshot up to the live state, and put it in its place. The state never goes back."""

        def advance(connection: Connection, seq: int) -> None:
            while saved.seq < seq:
                upto = min(seq, saved.seq + _FOLD_STEP)
                saved.fold(self._read_tail(connection, saved, saved.seq, upto))
                saved.seq = upto

        try:
            with self._store.connect() as connection:
                self._fold_up_to(saved.seq, connection)
                advance(connection, self.state.seq)
                with self._changing() as state:
                    seq, self._folded_during_move = state.seq, (missed := [])
                advance(connection, seq)
            with self._changing() as state:  # `state` keeps the old one from being unmapped under the locks
                for entries in missed:
                    saved.fold(entries)
                saved.seq, self.state = state.seq, saved
        finally:
            self._folded_during_move = None


def _small_state(live: State, suspended: np.ndarray) -> State:
    """An empty state in which to fold a few posts or one user, so that its rows will fit `live`."""
    small = State(live.settings.changed({"state": _RELOAD_LIMITS}))
    small.post_attribute_names = list(live.post_attribute_names)
    small.user_attribute_names = list(live.user_attribute_names)
    small.suspended.set(suspended, True)
    return small
