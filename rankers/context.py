"""What every stage of a ranked feed is given, and the wrapper that times stages and contains failures."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple, Protocol

import numpy as np
from prometheus_client import Counter, Histogram
from sqlalchemy.exc import DBAPIError

from ..data.post_filter import UNFILTERED, PostFilter
from ..data.settings import Settings
from ..data.times import DAY
from ..models.features.batch import CandidateBatch, ViewerBatch
from ..models.features.registry import Features
from ..models.state.state import State
from .scoring.model_manager import LoadedModel, ranker_name

logger = logging.getLogger(__name__)
_SECONDS = Histogram(
    "feedloom_stage_seconds",
    "Time in each stage of For You",
    ["stage"],
    buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5),
)
_seconds_of = cache(_SECONDS.labels)
_FAILURES = Counter("feedloom_stage_failures", "Stages that failed and were skipped", ["stage"])
_SQL_ERRORS = (DBAPIError, sqlite3.Error)
_OVERLOAD_CANDIDATE_DIVISOR = 3


class ViewerData(Protocol):
    """What filters need to know of the viewer. A request reads it from SQL; a replay, from the state."""

    @property
    def internal_id(self) -> int: ...

    def blocked_or_muted(self) -> frozenset[int]: ...

    def acted_on(self, posts: np.ndarray) -> Sequence[int] | np.ndarray: ...


@dataclass(slots=True)
class StageTrace:
    """One row of a page's trace."""

    name: str
    posts_in: int
    posts_out: int
    milliseconds: float = 0.0


class ViewersAt(NamedTuple):
    """The viewer's arrays, and the log entry at which they were read from the state."""

    viewers: ViewerBatch
    seq: int


@dataclass
class RankingContext:
    """One ranking for one viewer. Read `state`, and call `viewers` and `batch`, only inside `reading()`."""

    viewer: ViewerData
    settings: Settings
    state: State
    features: Features
    now: int
    reading: Callable[[], AbstractContextManager[object]] = nullcontext
    """Keeps the fold from changing `state`. Never query SQL or Redis inside it."""
    model: LoadedModel | None = None
    surface: str | None = None
    where: PostFilter = UNFILTERED
    light_only: bool = False
    """Set under overload, to skip the heavy ranker."""
    is_first_page: bool = False
    """True for a new, unfiltered feed session that is logged, whose inputs are watched for drift."""
    explore_share: float = 0.0
    """`for_you.explore_share` for a page that is logged, and 0 for a preview, an explanation or a replay."""
    guest_chances: Mapping[int, float] = field(default_factory=dict)
    """By row, for the posts that entered the first batch at random: the chance that they did."""
    blocked_or_muted: frozenset[int] = frozenset()
    acted_on: Sequence[int] | np.ndarray = ()
    """The pipeline loads these two from `viewer` before it runs the filters."""
    cached_viewers: ViewersAt | None = None
    degraded: list[str] = field(default_factory=list)
    trace: list[StageTrace] = field(default_factory=list)

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng()

    @property
    def window(self) -> int:
        """The greatest age of a candidate, in milliseconds."""
        return round(self.settings.for_you.max_age_days * DAY)

    @property
    def best_ranker(self) -> str:
        """The best ranker that the settings, the model and the load allow: heavy, light or formula."""
        best = ranker_name(self.settings, self.model)
        return "light" if best == "heavy" and self.light_only else best

    @property
    def candidate_limit(self) -> int:
        """Skipping the heavy ranker saves an overloaded server only a sixth, so it also retrieves less."""
        sizes = self.settings.for_you
        if self.light_only and self.best_ranker == "light":
            one_batch = min(sizes.candidates, sizes.heavy_candidates)
            return max(sizes.candidates // _OVERLOAD_CANDIDATE_DIVISOR, one_batch)
        return sizes.candidates

    def viewers(self) -> ViewerBatch:
        """The viewer's history as arrays, read again if the fold has moved on."""
        if self.cached_viewers is None or self.cached_viewers.seq != self.state.seq:
            viewers = ViewerBatch(self.state, [self.viewer.internal_id], [self.now], [self.surface])
            self.cached_viewers = ViewersAt(viewers, self.state.seq)
        return self.cached_viewers.viewers

    def batch(self, posts: Sequence[int] | np.ndarray) -> CandidateBatch:
        """These posts, by internal id, as candidates for the viewer."""
        batch = CandidateBatch(self.viewers(), self.state.posts.rows(np.asarray(posts, np.int64)))
        batch.weights = self.settings.actions
        return batch

    def untraced(self) -> "RankingContext":
        """A copy for side work, whose stages stay out of the page's trace."""
        return replace(self, trace=[])

    def degrade(self, reason: str) -> None:
        """Tell the client, in the page's `degraded`, that the feed did without something."""
        if reason not in self.degraded:
            self.degraded.append(reason)

    def stage(self, name: str, posts_in: int, *, optional: bool = True) -> AbstractContextManager[StageTrace]:
        """Time and trace a stage, which sets `posts_out` on what this yields. An optional stage may fail."""
        return _Stage(self, StageTrace(name, posts_in, posts_in), optional)

    def degrade_on_error(self, name: str) -> AbstractContextManager[object]:
        """Log an error in the block, name it in `degraded`, and go on."""
        return _Stage(self, StageTrace(name, 0, 0), optional=True, is_traced=False)


@dataclass(slots=True)
class _Stage:
    """A class, since a generator's context manager costs too much for the 40 stages of a page."""

    context: RankingContext
    row: StageTrace
    optional: bool
    is_traced: bool = True
    began: float = 0.0

    def __enter__(self) -> StageTrace:
        self.began = time.perf_counter()
        return self.row

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        row = self.row
        if error is not None:
            # Nothing can be shown without SQL.
            if not self.optional or not isinstance(error, Exception) or isinstance(error, _SQL_ERRORS):
                return False
            logger.error("%s failed, and was skipped", row.name, exc_info=error)
            _FAILURES.labels(row.name).inc()
            self.context.degrade(row.name)
        if self.is_traced:
            row.milliseconds = 1000 * (time.perf_counter() - self.began)
            self.context.trace.append(row)
        return True


def observe_stages(trace: Iterable[StageTrace]) -> None:
    """Add a page's stages to the metrics."""
    for row in trace:
        _seconds_of(row.name).observe(row.milliseconds / 1000)
