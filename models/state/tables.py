"""The live state's tables: NumPy columns, with a row for each post or user."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ...data.ids import SEQUENCE_BITS
from ...data.times import DAY, HOUR
from ..inputs import POST_TOKEN_SLOTS, TRAIT_SLOTS
from . import factor_kernels, memory
from .array_file import Arrays, Section
from .flags import Flag as Flag
from .list_column import ListColumn
from .post_index import PostIndex

NUMERIC_ATTRIBUTE_SLOTS = 8

# The widths of the ring buffers, which keep the latest values. See `arrays.ring_append`.
HISTORY_RING = 128
IMPRESSION_RING = 64
DWELL_RING = 32
OUTCOME_RING = 256
ENGAGER_RING = 16
OWN_POST_RING = 8

PRIOR = 3.0
"""The pseudo-count of smoothed rates: it takes about this many occurrences to move one."""
HALF_LIVES = {"1h": HOUR, "8h": 8 * HOUR, "3d": 3 * DAY}
DECAY_RATES = np.log(2) / np.array(list(HALF_LIVES.values()))
"""Per millisecond, for each half-life."""

EVICTED_FRACTION = 8
"""A full table evicts one row in this many at a time."""
LONG_HISTORY = 1000
"""A row with more log entries than this is costly to reload, so eviction spares it. It spares at most one
row in `EVICTED_FRACTION`: those with the most."""
_BLOCK_BITS = 10  # `PostTable.written_since` looks at this many rows, as a power of 2, or at none of them
_LATEST = np.finfo(np.float64).max

_HOT_POST_COLUMNS = np.dtype(
    [(name, np.int64) for name in ("created", "engaged_at", "expires_at", "signature", "snowflake")]
    + [(name, np.int32) for name in ("internal_id", "author", "group", "parent", "engager_count")]
    + [("flags", np.int16)],
    align=True,
)
"""What a ranking reads of every candidate. A row takes 64 bytes, which is one line of a processor's cache."""
_HOT_USER_COLUMNS = np.dtype(
    [("active_at", np.int64)]
    + [(name, np.int32) for name in ("internal_id", "followers", "post_count", "engagement_count")]
)
"""What a ranking reads of every candidate's author."""


class IdSet:
    """A set of internal ids that can be asked about many at once. It takes a byte for each id there is."""

    def __init__(self, ids: np.ndarray | None = None) -> None:
        self._has = np.zeros(1, np.bool_)  # by internal id; the last entry is always false
        if ids is not None:
            self.set(ids, True)

    def __contains__(self, id: object) -> bool:
        return isinstance(id, int) and id < len(self._has) and bool(self._has[id])

    @property
    def mask(self) -> np.ndarray:
        """By internal id, for kernels. Its last entry stands for all higher ids."""
        return self._has

    def has(self, ids: np.ndarray) -> np.ndarray:
        return self._has.take(ids, mode="clip")

    def ids(self) -> np.ndarray:
        return np.flatnonzero(self._has)

    def set(self, ids: np.ndarray | int, present: bool) -> None:
        if (needed := int(np.max(ids, initial=0)) + 2) > len(self._has):
            self._has = np.pad(self._has, (0, 2 * needed - len(self._has)))
        self._has[ids] = present

    def save(self) -> Arrays:
        return {"mask": self._has}

    def restore(self, saved: Section) -> None:
        self._has = saved.read("mask")


class Table:
    """At most `cap` rows, found by internal id. A blank cell is 0 or empty, and row 0 stays blank.

    Every public array or `ListColumn` is a column. Columns are allocated whole, but the operating system
    backs only the pages that are written.
    """

    def __init__(self, cap: int, hot_columns: np.dtype) -> None:
        self.cap = cap
        self.hot = memory.zeros(cap + 1, hot_columns)
        """A record for each row, of the columns that are read together. Those columns are views of it."""
        self.size = 1
        """Rows from here on have never been used."""
        self.evictions = 0
        self.evicted = IdSet()
        """The ids whose row was evicted and has not been reloaded. Any row that they have lacks its past."""
        self.spans: set[int] = set()
        """The values of `internal_id >> SEQUENCE_BITS` in use: the bits that a Snowflake leaves out."""
        self.internal_id = self.hot["internal_id"]
        self.entry_count = self._column(np.int32)  # how many log entries a reload would read
        self._row_of = np.zeros(1024, np.int32)  # by internal id; the last entry is always 0
        self._free_rows = np.zeros(0, np.int32)

    def _column(self, dtype: type, *width: int) -> np.ndarray:
        return memory.zeros((self.cap + 1, *width), dtype)

    def _list_column(self, dtype: type) -> ListColumn:
        return ListColumn(self.cap + 1, dtype)

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and not name.startswith("_") and value is not self.hot
        }

    @cached_property
    def _storage(self) -> dict[str, np.ndarray]:
        """The arrays that hold the columns."""
        return {"hot": self.hot} | {name: it for name, it in self.columns.items() if it.base is not self.hot}

    @cached_property
    def list_columns(self) -> dict[str, ListColumn]:
        return {name: value for name, value in vars(self).items() if isinstance(value, ListColumn)}

    @property
    def row_index(self) -> np.ndarray:
        """The rows by internal id, for kernels. Its last entry stands for all higher ids."""
        return self._row_of

    def rows(self, internal_ids: np.ndarray | list[int]) -> np.ndarray:
        """Each id's row, or 0 if it has none."""
        return self._row_of.take(internal_ids, mode="clip")

    def ever_had(self, internal_ids: np.ndarray) -> np.ndarray:
        """Whether each id has a row, or once did."""
        return (self.rows(internal_ids) > 0) | self.evicted.has(internal_ids)

    def ensure(self, internal_ids: np.ndarray, last_active: Callable[[], np.ndarray]) -> np.ndarray:
        """Each id's row, made if it has none. A full table first evicts its least recently active rows."""
        rows = self.rows(internal_ids)
        if rows.all():
            return rows
        new_ids = np.sort(internal_ids[rows == 0])
        new_ids = new_ids[np.diff(new_ids, prepend=0) > 0]
        if len(new_ids) > len(self._free_rows) + self.cap + 1 - self.size:
            self._evict(max(len(new_ids), self.cap // EVICTED_FRACTION), last_active(), keep=rows)
        reused, self._free_rows = self._free_rows[: len(new_ids)], self._free_rows[len(new_ids) :]
        added = np.arange(self.size, self.size + len(new_ids) - len(reused))
        self.size += len(added)
        self._assign(np.concatenate([reused, added]), new_ids)
        return self.rows(internal_ids)

    def blank(self, rows: np.ndarray, keep: Sequence[np.ndarray] = ()) -> None:
        """Clear every column but `internal_id` and those of `keep`."""
        self.copy(rows, self, np.zeros(len(rows), np.intp), keep)

    def copy(
        self, rows: np.ndarray, other: "Table", its_rows: np.ndarray, keep: Sequence[np.ndarray] = ()
    ) -> None:
        """Overwrite `rows` with `its_rows` of another table, except in `internal_id` and `keep`'s columns."""
        for name, column in self.columns.items():
            if not any(column is kept for kept in (self.internal_id, *keep)):
                column[rows] = other.columns[name][its_rows]
        for name, lists in self.list_columns.items():
            lists.assign(rows, *other.list_columns[name].flatten(its_rows))

    def save(self) -> Arrays:
        return {
            **{name: column[: self.size] for name, column in self._storage.items()},
            **{name: lists.save() for name, lists in self.list_columns.items()},
            "evictions": np.array(self.evictions),
            "evicted": self.evicted.save(),
            "spans": np.array(sorted(self.spans), np.int64),
            "row_of": self._row_of,
            "free_rows": self._free_rows,
        }

    def restore(self, saved: Section) -> None:
        for name, column in self._storage.items():
            saved.fill(name, column)
        for name, part in (*self.list_columns.items(), ("evicted", self.evicted)):
            part.restore(saved.section(name))
        self.size, self.evictions = saved.length("hot"), int(saved.read("evictions"))
        self.spans = set(saved.read("spans").tolist())
        self._row_of, self._free_rows = saved.read("row_of"), saved.read("free_rows")

    def _evict(self, count: int, last_active: np.ndarray, keep: np.ndarray) -> None:
        times = last_active[: self.size].astype(np.float64)
        costly = np.flatnonzero(self.entry_count[: self.size] > LONG_HISTORY)
        times[costly[np.argsort(-self.entry_count[costly])[: self.cap // EVICTED_FRACTION]]] = _LATEST
        times[keep] = times[self._free_rows] = times[0] = np.inf
        evicted = np.argsort(times, kind="stable")[:count]
        self._row_of[self.internal_id[evicted]] = 0
        self.evicted.set(self.internal_id[evicted], True)
        self.blank(evicted)
        self.internal_id[evicted] = 0
        self._free_rows = np.concatenate([self._free_rows, evicted])
        self.evictions += 1

    def _assign(self, rows: np.ndarray, internal_ids: np.ndarray) -> None:
        if (needed := int(internal_ids.max(initial=0)) + 2) > len(self._row_of):
            grown = np.zeros(2 * needed, np.int32)
            grown[: len(self._row_of)] = self._row_of
            self._row_of = grown
        self._row_of[internal_ids] = rows
        self.internal_id[rows] = internal_ids
        self.spans.update(np.flatnonzero(np.bincount(internal_ids >> SEQUENCE_BITS)).tolist())


class PostTable(Table):
    """Users and posts in its columns are internal ids, and times are epoch milliseconds."""

    def __init__(self, cap: int, *, actions: int, embedding_size: int) -> None:
        super().__init__(cap, _HOT_POST_COLUMNS)
        self.author = self.hot["author"]
        self.parent = self.hot["parent"]  # the post that it replies to
        self.group = self.hot["group"]
        self.flags = self.hot["flags"]
        self.created = self.hot["created"]
        self.known_at = self._column(np.int64)  # when it arrived
        self.snowflake = self.hot["snowflake"]
        self.version = self._column(np.int64)  # the last entry that changed its content, or removed it

        # Its content.
        self.tokens = self._column(np.int32, POST_TOKEN_SLOTS)  # laid out as `inputs` says
        self.numeric_attributes = self._column(np.float32, NUMERIC_ATTRIBUTE_SLOTS)  # on a log scale
        self.embedding = self._column(np.float16, embedding_size)  # a unit vector, or 0
        self.tags = self._list_column(np.int64)  # a set of `text.names`, as `labels` is
        self.labels = self._list_column(np.int64)
        self.lang = self._column(np.int64)  # a `names.language_hash`
        self.signature = self.hot["signature"]  # see `text.copies`
        self.length = self._column(np.int32)  # in characters
        self.expires_at = self.hot["expires_at"]  # 0 for never

        # Its weight: what other users did with it, while they are not suspended.
        self.counts = self._column(np.int32, actions)  # distinct users, for each action
        self.own_counts = self._column(np.int8, actions)  # its author's: shown in counts, but never ranked by
        self.log_dwell_sum = self._column(np.float32)  # Σ log(1 + seconds), once a user
        self.engagers = self._column(np.int32, ENGAGER_RING)
        self.engager_at = self._column(np.uint32, ENGAGER_RING)  # epoch seconds
        self.engager_count = self.hot["engager_count"]
        self.engaged_at = self.hot["engaged_at"]  # when it last gained an engager
        # Σ over those who saw it of their smoothed engagement rate at the time, in two terms: the part from
        # their own record, and the weight of the site's rate, which is applied when the column is read.
        self.audience = self._column(np.float32, 2)
        # log Σ exp(decay rate × time) over engagers: a decayed count that needs no update as time passes.
        self.heat = self._column(np.float64, len(HALF_LIVES))
        self.weight = (
            *(self.counts, self.own_counts, self.log_dwell_sum, self.audience, self.heat),
            *(self.engagers, self.engager_at, self.engager_count, self.engaged_at),
        )

        # See `factors`.
        self.factors = self._column(np.float32, factor_kernels.WIDTH)
        self.last_outcome = self._column(np.int64)  # a serial number in `Factors.log`
        self.refit_in = self._column(np.int16)  # outcomes that may change before it is fitted again
        self.collaborative = (self.factors, self.last_outcome, self.refit_in)

        self.indexes = {
            name: PostIndex(column, snowflake=self.snowflake, flags=self.flags)
            for name, column in (("by_tag", self.tags), ("by_label", self.labels), ("by_group", self.group))
        }
        self._block_versions = memory.zeros((cap >> _BLOCK_BITS) + 1, np.int64)  # no `version` is higher

    def touch(self) -> None:
        """Map the columns that rankings read; see `memory.touch`. The others take no memory until a write."""
        of_the_fold = (self.entry_count, self.known_at, self.engager_at, self.refit_in)
        for column in self._storage.values():
            if not any(column is each for each in of_the_fold):
                memory.touch(column[: self.size])

    def note_written(self, rows: np.ndarray) -> None:
        """Call it once these rows have a new `version`."""
        np.maximum.at(self._block_versions, rows >> _BLOCK_BITS, self.version[rows])
        for index in self.indexes.values():
            index.update(rows)

    def written_since(self, seq: int) -> np.ndarray:
        """The rows whose content a later entry has changed or removed."""
        starts = np.flatnonzero(self._block_versions > seq) << _BLOCK_BITS
        rows = (starts[:, None] + np.arange(1 << _BLOCK_BITS)).ravel()
        rows = rows[rows < self.size]
        return rows[self.version[rows] > seq]

    def copy(
        self, rows: np.ndarray, other: Table, its_rows: np.ndarray, keep: Sequence[np.ndarray] = ()
    ) -> None:
        super().copy(rows, other, its_rows, keep)
        self.note_written(rows)

    def save(self) -> Arrays:
        indexes = {name: index.save() for name, index in self.indexes.items()}
        return {**super().save(), **indexes, "block_versions": self._block_versions}

    def restore(self, saved: Section) -> None:
        super().restore(saved)
        saved.fill("block_versions", self._block_versions)
        for name, index in self.indexes.items():
            index.restore(saved.section(name))


class UserTable(Table):
    """Posts in its columns are internal ids."""

    def __init__(self, cap: int, *, actions: int) -> None:
        super().__init__(cap, _HOT_USER_COLUMNS)
        self.active_at = self.hot["active_at"]  # their last post or action, in epoch milliseconds

        # Their profile.
        self.flags = self._column(np.int8)
        self.langs = self._list_column(np.int64)  # a set of `text.names`, as the interests and tags are
        self.interests = self._list_column(np.int64)
        self.traits = self._column(np.int32, TRAIT_SLOTS)  # tokens of interests and categories
        self.numeric_attributes = self._column(np.float32, NUMERIC_ATTRIBUTE_SLOTS)  # on a log scale

        # As a viewer.
        self.follow_count = self._column(np.int32)  # `followees` may hold fewer
        self.followees = self._list_column(np.int32)  # by internal id, oldest first
        self.groups = self._list_column(np.int64)  # those joined, by internal id
        self.followed_tags = self._list_column(np.int64)
        self.action_counts = self._column(np.int32, actions)
        self.log_dwell_sum = self._column(np.float32)  # Σ log(1 + seconds), once a post
        self.engagement_count = self.hot["engagement_count"]  # distinct posts
        self.prior_engagers_log_sum = self._column(np.float32)  # Σ log(1 + a post's engagers before them)
        self.history = self._column(np.int32, HISTORY_RING)  # posts engaged with or rejected
        self.history_action = self._column(np.int8, HISTORY_RING)  # 1 + its index; negative while undone
        self.history_at = self._column(np.uint32, HISTORY_RING)  # epoch seconds
        self.history_count = self._column(np.int32)
        self.impressions = self._column(np.int32, IMPRESSION_RING)
        self.impression_at = self._column(np.uint32, IMPRESSION_RING)  # epoch seconds
        self.impression_count = self._column(np.int32)
        self.dwells = self._column(np.int32, DWELL_RING)
        self.dwell_at = self._column(np.uint32, DWELL_RING)  # epoch seconds
        self.dwell_log_seconds = self._column(np.float16, DWELL_RING)  # log(1 + seconds)
        self.dwell_count = self._column(np.int32)

        # See `factors`.
        self.factors = self._column(np.float32, factor_kernels.WIDTH)
        self.outcome_posts = self._column(np.int32, OUTCOME_RING)
        self.outcome_codes = self._column(np.uint16, OUTCOME_RING)
        self.outcome_count = self._column(np.int32)
        self.refit_in = self._column(np.int16)  # actions that may come before they are fitted again

        # As an author. Only other users count, while they are not suspended.
        self.received_counts = self._column(np.int32, actions)  # actions on their posts
        self.followers = self.hot["followers"]
        self.own_posts = self._column(np.int32, OWN_POST_RING)  # reposts are left out
        self.post_count = self.hot["post_count"]
        self.as_author = (self.received_counts, self.followers, self.own_posts, self.post_count)
        """The columns that a user's own profile, follows and actions cannot rebuild."""
