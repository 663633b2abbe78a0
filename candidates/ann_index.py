"""Approximate nearest-neighbour retrieval: the window's posts in FAISS, searched by the viewer's vector."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import faiss
import numpy as np
from cachetools import TTLCache

from ..data.times import DAY, MINUTE, SECOND
from ..models.features.batch import ViewerBatch
from ..models.runtime import Runtime
from ..models.state.state import State
from ..models.state.tables import Flag
from .clustered_index import ClusteredIndex, Origin
from .matching import Matches

_EXACT = 50_000
"""A scan of so many vectors takes about a millisecond. A larger index is clustered, and scans as many."""
_CLUSTERS, _MIN_PROBES = 256, 48
_GROWTH_ALLOWED = 1.25  # of an index that is not clustered
_MAX_RECENT = 10_000  # posts beside a clustered one
_BUILDS_PER_WINDOW = 25  # of a clustered one at least, since expired posts take places in its results
_EXPIRIES_PER_WINDOW = 50
_EMBED_BATCH = 1024
_MAX_KEPT_VIEWERS = 4096


class IndexFile(NamedTuple):
    """Where a host's processes share a clustered index."""

    path: Path
    home_id: str


def embed_posts(runtime: Runtime, state: State, rows: np.ndarray) -> np.ndarray:
    """The post tower's vector for each row."""
    padded = np.append(rows, 0)  # the blank row gives the width even when there are no posts
    first = runtime.post_vectors(state, padded[:_EMBED_BATCH])
    vectors = np.empty((len(padded), first.shape[1]), np.float32)
    vectors[: len(first)] = first
    for start in range(_EMBED_BATCH, len(padded), _EMBED_BATCH):
        vectors[start : start + _EMBED_BATCH] = runtime.post_vectors(
            state, padded[start : start + _EMBED_BATCH]
        )
    return vectors[:-1]


class AnnIndex:
    """A post's vector comes from its content and author alone, so only a post, edit or delete changes it.

    A small window is one flat index. A large one is a clustered index, whose outdated posts are dropped from
    its results, and a flat one of the posts that were written since.
    """

    def __init__(self, runtime: Runtime, state: State, now: int, file: IndexFile | None = None) -> None:
        """It may be built while the state changes. Only one process at a time may give the same `file`."""
        faiss.omp_set_num_threads(1)
        self._runtime = runtime
        self._viewer_vectors = TTLCache[tuple[int, ...], np.ndarray](_MAX_KEPT_VIEWERS, ttl=MINUTE / SECOND)
        self._cap = state.settings.for_you.indexed_posts
        self._window = round(state.settings.for_you.max_age_days * DAY)
        self._oldest, self._highest_id = now - self._window, 0
        blank = runtime.post_vectors(state, np.zeros(1, np.int64))
        self._flat: Any = faiss.index_factory(blank.shape[1], "IDMap,SQfp16", faiss.METRIC_INNER_PRODUCT)
        key = repr((file and file.home_id, crc32(blank.tobytes()), self._cap, self._window))
        origin = Origin(key, _settled_seq(state, after=0), state.erasure_seq, self._oldest)

        self._clustered = self._load(state, file.path, origin) if file else None
        if not self._clustered:
            self._clustered = self._build(state, origin)
            if file and self._clustered:
                self._clustered = self._clustered.saved(file.path)
            elif file:
                with suppress(OSError):
                    file.path.unlink()
        self._synced_seq = self._clustered.origin.seq if self._clustered else origin.seq
        self._update(state)

    def is_outdated(self, state: State) -> bool:
        """Whether it should be made again: it has grown too far, or its file may hold an erased user."""
        if not self._clustered:
            return self._flat.ntotal > _GROWTH_ALLOWED * min(self._cap, _EXACT)
        origin = self._clustered.origin
        return origin.erasure_seq < state.erasure_seq or self._is_outgrown(origin, self._flat.ntotal)

    def nearest(self, viewers: ViewerBatch, count: int, among: Matches | None = None) -> np.ndarray:
        """Rows of the post table, nearest first. It first brings the index up to the state."""
        vector = self._viewer_vector(viewers)
        return self._search(viewers.state, vector, count, now=int(viewers.now[0]), among=among)

    def nearest_to_post(self, state: State, row: int, count: int, *, now: int) -> np.ndarray:
        """Like `nearest`, for a post's own vector."""
        return self._search(state, self._runtime.post_vectors(state, np.array([row])), count, now=now)

    def eligible(self, state: State, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that belong in the index; past its cap, the most recently active."""
        posts = state.posts
        flags = posts.flags[rows] & (Flag.ARRIVED | Flag.DELETED | Flag.HIDDEN | Flag.REPOST)
        rows = rows[(flags == Flag.ARRIVED) & (posts.created[rows] >= self._oldest)]
        if len(rows) > self._cap:
            active_at = np.maximum(posts.created[rows], posts.engaged_at[rows])
            rows = np.sort(rows[np.argpartition(active_at, -self._cap)[-self._cap :]])
        return rows

    def _viewer_vector(self, viewers: ViewerBatch) -> np.ndarray:
        """Kept until the viewer's next event, and for a minute at most, since their events age."""
        events = viewers.state.users.entry_count[viewers.rows[0]]
        key = int(viewers.internal_ids[0]), int(events), int(viewers.now[0]) // MINUTE
        if (vector := self._viewer_vectors.get(key)) is None:
            vector = self._viewer_vectors[key] = self._runtime.viewer_vector(viewers)
        return vector

    def _build(self, state: State, origin: Origin) -> ClusteredIndex | None:
        """None if the posts are so few that the flat index has taken them."""
        rows = self.eligible(state, np.arange(state.posts.size))
        ids, vectors = state.posts.internal_id[rows], embed_posts(self._runtime, state, rows)
        if len(rows) <= _EXACT:
            self._add(ids, vectors)
            return None
        probes = max(_CLUSTERS * _EXACT // len(rows), _MIN_PROBES)
        return ClusteredIndex.build(ids, vectors, origin, clusters=_CLUSTERS, probes=probes)

    def _load(self, state: State, path: Path, wanted: Origin) -> ClusteredIndex | None:
        posts, saved = state.posts, ClusteredIndex.load(path, wanted.key)
        if not saved:
            return None
        if self._is_outgrown(saved.origin, len(self.eligible(state, posts.written_since(saved.origin.seq)))):
            return None
        if saved.origin.erasure_seq >= wanted.erasure_seq:
            return saved
        rows = posts.rows(saved.ids)
        is_outdated = (rows == 0) | (posts.version[rows] > saved.origin.seq)
        return saved.without(is_outdated, erasure_seq=wanted.erasure_seq).saved(path)

    def _is_outgrown(self, origin: Origin, recent_posts: int) -> bool:
        return (
            recent_posts > _MAX_RECENT
            or abs(self._oldest - origin.oldest) > self._window // _BUILDS_PER_WINDOW
        )

    def _search(
        self, state: State, vector: np.ndarray, count: int, *, now: int, among: Matches | None = None
    ) -> np.ndarray:
        faiss.omp_set_num_threads(1)  # the setting is per thread
        self._expire(state, now)
        self._update(state)
        posts, count = state.posts, max(count, 1)
        only = _selector(posts.internal_id[among.rows]) if among else None
        scores, rows = np.zeros(0, np.float32), np.zeros(0, np.int32)
        if self._flat.ntotal:
            options: Any = faiss.SearchParameters
            scores, rows = _found(state, self._flat, vector, count, options(sel=only) if only else None)
        if not self._clustered:
            return rows

        index, options = self._clustered.faiss, None
        if among:  # the fewer posts match, the more clusters are probed, to compare about as many vectors
            probes = min(round(index.nprobe * posts.size / max(len(among.rows), 1)), _CLUSTERS)
            options = faiss.SearchParametersIVF
            options = options(sel=only, nprobe=probes)
        old_scores, old = _found(state, index, vector, count, options)
        is_current = (posts.version[old] <= self._clustered.origin.seq) & (posts.created[old] >= self._oldest)
        order = np.argsort(-np.concatenate([old_scores[is_current], scores]), kind="stable")
        return np.concatenate([old[is_current], rows])[order[:count]]

    def _expire(self, state: State, now: int) -> None:
        """Remove the posts that have left the window. It scans the table, so it runs only now and then."""
        oldest = now - self._window
        if oldest > self._oldest + self._window // _EXPIRIES_PER_WINDOW:
            created = state.posts.created[: state.posts.size]
            self._remove(
                state.posts.internal_id[np.flatnonzero((created >= self._oldest) & (created < oldest))]
            )
            self._oldest = oldest

    def _update(self, state: State) -> None:
        """Index again the posts that were written, edited or deleted since the last search."""
        if state.content_seq <= self._synced_seq:
            return
        posts, settled_seq = state.posts, _settled_seq(state, after=self._synced_seq)
        changed = posts.written_since(self._synced_seq)
        self._remove(posts.internal_id[changed])
        rows = self.eligible(state, changed)
        self._add(posts.internal_id[rows], embed_posts(self._runtime, state, rows))
        self._synced_seq = settled_seq

    def _add(self, ids: np.ndarray, vectors: np.ndarray) -> None:
        self._flat.add_with_ids(vectors, ids.astype(np.int64))
        self._highest_id = max(self._highest_id, int(ids.max(initial=0)))

    def _remove(self, ids: np.ndarray) -> None:
        indexed = ids[ids <= self._highest_id]  # a removal scans the index, and new posts need none
        if len(indexed):
            self._flat.remove_ids(indexed.astype(np.int64))


def _settled_seq(state: State, *, after: int) -> int:
    """The last entry up to which all content is whole: folded to its end, and encoded by the transformer."""
    seq = min(state.seq, state.content_seq)
    waiting = state.posts.version[state.posts.rows(list(state.unencoded))]
    return int(waiting[waiting > after].min(initial=seq + 1)) - 1


def _selector(ids: np.ndarray) -> Any:
    """What makes a FAISS search skip all other ids."""
    wanted = np.zeros(ids.max(initial=0) + 1, bool)
    wanted[ids] = True
    selector: Any = faiss.IDSelectorBitmap  # its stub lacks the constructor that takes an array
    return selector(np.packbits(wanted, bitorder="little"))


def _found(
    state: State, index: Any, vector: np.ndarray, count: int, options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the rows of the nearest posts that the state holds."""
    scores, ids = index.search(vector, count, params=options)
    rows = state.posts.rows(ids[0])  # FAISS pads with -1, which has the row 0
    return scores[0][rows > 0], rows[rows > 0]
