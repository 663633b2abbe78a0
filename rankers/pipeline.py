"""Runs a `FeedSpec`. Pages, explanations, evaluation and negative sampling all go through this class."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..candidates.factor_index import FactorIndex
from ..candidates.quotas import fill_quotas, likely_depths, merge, split_by_share
from ..candidates.sources import Source, SourceQuery
from ..candidates.timelines.read import Timelines
from ..models.features.batch import CandidateBatch
from . import filters
from .context import RankingContext
from .feed_spec import FeedSpec, Ranker, Rerank, ScoredBatch, Scores, best_first
from .page_filters import left_out
from .pagination.session import Candidates, RankedBatch, RankedBy
from .reranking.multipliers import make_positive
from .visibility.loader import HydratedPost, ViewerContext


class PipelineResult(NamedTuple):
    candidates: Candidates
    """In the order in which batches are cut from them."""
    first_batch: RankedBatch


class FilterResult(NamedTuple):
    batch: CandidateBatch
    kept: np.ndarray
    removed_by: dict[str, np.ndarray]
    """For each filter that ran, in order, the candidates that it removes."""
    relaxed: list[str]
    """The relaxable filters that were dropped."""


class Pipeline:
    """Without `timelines`, as in a replay, the in-network sources read only the live state."""

    def __init__(self, spec: FeedSpec, timelines: Timelines | None = None) -> None:
        self.spec = spec
        self._timelines = timelines
        self._factor_index = FactorIndex()

    def run(self, context: RankingContext) -> PipelineResult:
        """Start a session. The pager calls `rank_batch` for each later batch, and adds slots and the tail."""
        candidates, batch = self._retrieve(context)  # sources, filters, quotas
        with context.reading():
            if batch.viewers is not context.viewers():  # the fold has moved on since the filters ran
                batch = context.batch(candidates.posts)
            order = self.light_rank(context, batch)  # light rankers, light reranks
            candidates = candidates.take(order)
            first = batch.take(order[: context.settings.for_you.heavy_candidates])
            ranked = self.rank_batch(context, first, candidates, start=0)  # rankers, multipliers, reranks
        return PipelineResult(candidates, ranked)

    def retrieve(self, context: RankingContext) -> Candidates:
        """Ask every source, filter all that they found, and fill each source's quota from what is left."""
        return self._retrieve(context)[0]

    def _retrieve(self, context: RankingContext) -> tuple[Candidates, CandidateBatch]:
        with context.reading():
            sources = [
                each for each in self.spec.sources if not each.applies or each.applies(context.viewers())
            ]
        by_name = self.spec.source_shares(context.settings)
        shares = [by_name[source.name] for source in sources]
        quotas = split_by_share(shares, context.candidate_limit)
        found = self._ask_sources(context, sources, quotas, shares)
        counts, first_filter = list(map(len, found)), len(context.trace)
        # The ends of long lists are seldom needed, so they are filtered only if a source runs out without.
        depths = likely_depths(counts, quotas)
        while True:
            merged = merge([rows[:depth] for rows, depth in zip(found, depths, strict=True)])
            with context.reading():
                posts = context.state.posts.internal_id[merged.rows]
            batch, kept, _, relaxed = self.apply_filters(context, posts, may_relax=depths == counts)
            with context.stage("quotas", int(np.count_nonzero(kept)), optional=False) as stage:
                source_bits, ran_out = fill_quotas(merged, quotas, kept)
                chosen = np.flatnonzero(source_bits)
                stage.posts_out = len(chosen)
            if not (ran_out & (np.array(depths) < counts)).any():
                break
            depths = counts
            del context.trace[first_filter:]
        names = [source.name for source in sources]
        offered = dict(zip(names, depths, strict=True))
        for row in context.trace[:first_filter]:
            row.posts_out = offered.get(row.name, row.posts_out)
        candidates = Candidates(
            posts[chosen], source_bits[chosen], source_names=names, relaxed_filters=relaxed
        )
        return candidates, batch.take(chosen)

    def apply_filters(
        self, context: RankingContext, posts: np.ndarray, skip: Collection[str] = (), may_relax: bool = False
    ) -> FilterResult:
        """Run the filters, less those named in `skip`. Call it outside `reading()`: it queries SQL first."""
        context.blocked_or_muted = context.viewer.blocked_or_muted()
        context.acted_on = context.viewer.acted_on(self._not_too_old(context, posts, skip))
        with context.reading():
            batch = context.batch(posts)
            result = self._filter(context, batch, skip)
            if may_relax and not result.kept.any():
                removing = {name for name, removed in result.removed_by.items() if removed.any()}
                relaxed = [rule.__name__ for rule in self.spec.relaxable_filters if rule.__name__ in removing]
                if relaxed:
                    return self._filter(context, batch, [*skip, *relaxed])._replace(relaxed=relaxed)
        return result

    def light_rank(self, context: RankingContext, batch: CandidateBatch) -> np.ndarray:
        """The order in which the candidates are cut into batches."""
        with context.stage("light", len(batch), optional=False) as stage:
            _, scores = self._first_that_works(context, batch, self.spec.light_rankers)
            stage.posts_out = min(len(batch), context.settings.for_you.heavy_candidates)
        scored = ScoredBatch(batch, scores.total, best_first(scores.total))
        return self._rerank(context, scored, self.spec.light_reranks).order

    def rank_batch(
        self, context: RankingContext, batch: CandidateBatch, candidates: Candidates, start: int
    ) -> RankedBatch:
        """Score and rerank the batch that begins at index `start` of a session's candidates."""
        ranked_by, scores = self.score(context, batch)
        totals = make_positive(scores.total)
        scored = ScoredBatch(
            batch,
            totals,
            best_first(totals),
            earlier_rows=context.state.posts.rows(candidates.posts[:start]),
            is_last=start + len(batch) == len(candidates.posts),
        )
        scored = self._multiply(context, scored)
        scored = self._rerank(context, scored, self.spec.reranks)
        order = scored.order
        return RankedBatch(
            ranked_by=ranked_by,
            indices=start + order,
            scores=scored.scores[order],
            predictions={action: values[order] for action, values in scores.predictions.items()},
            multipliers={name: factors[order] for name, factors in scored.multipliers.items()},
            probabilities={start + index: chance for index, chance in scored.probabilities.items()},
        )

    def score(self, context: RankingContext, batch: CandidateBatch) -> tuple[RankedBy, Scores]:
        """Scores from the feed's main rankers, before any multiplier."""
        with context.stage("heavy", len(batch), optional=False):
            ranker, scores = self._first_that_works(context, batch, self.spec.rankers)
        return self.ranked_by(context, ranker), scores

    def ranked_by(self, context: RankingContext, ranker: Ranker | None = None) -> RankedBy:
        """What to report of a ranking made now. The ranker defaults to the first that is available."""
        ranker = ranker or next(each for each in self.spec.rankers if each.is_available(context))
        version = str(context.model.version) if context.model and ranker.uses_model else None
        return RankedBy(version=version, ranker=ranker.name, seq=context.state.seq, at=context.now)

    def ineligible_reason(self, context: RankingContext, post: HydratedPost) -> str | None:
        """The first rule that keeps a visible post off the page. Page filters spare the viewer's own."""
        if (rule := left_out(post, context.where)) or post.author == context.viewer.internal_id:
            return rule
        return next((rule.__name__ for rule in self.spec.page_filters if rule(post, context)), None)

    def _ask_sources(
        self,
        context: RankingContext,
        sources: Sequence[Source],
        quotas: Sequence[int],
        shares: Sequence[float],
    ) -> list[np.ndarray]:
        """Each source's rows of the state, best first. A source with no share is not asked."""
        viewer, network = context.viewer, {}
        if self._timelines and isinstance(viewer, ViewerContext) and viewer.internal_id:
            with context.stage("network", 0) as stage:
                recent = self._timelines.recent_for(viewer)
                network = {"pushed": recent.pushed, "pulled": recent.pulled}
                stage.posts_out = len(recent.pushed) + len(recent.pulled)
                if recent.degraded:
                    context.degrade("redis")
        found = [np.zeros(0, np.int32)] * len(quotas)
        with context.reading():
            query = SourceQuery(
                settings=context.settings,
                viewers=context.viewers(),
                where=context.where,
                index=context.model.index if context.model else None,
                factor_index=self._factor_index,
                connection=viewer.connection if isinstance(viewer, ViewerContext) else None,
                **network,
            )
            for index, (source, quota) in enumerate(zip(sources, quotas, strict=True)):
                if not shares[index] and not (context.where and source.completes_filter):
                    continue
                with context.stage(source.name, 0) as stage:
                    found[index] = source.find(query, quota)[: sum(quotas)]
                    stage.posts_out = len(found[index])
        return found

    def _not_too_old(self, context: RankingContext, posts: np.ndarray, skip: Collection[str]) -> np.ndarray:
        """The posts that `too_old` will leave. To ask about the others could cost a query of its own."""
        if filters.too_old not in self.spec.filters or filters.too_old.__name__ in skip:
            return posts
        with context.reading():
            table = context.state.posts
            return posts[table.created[table.rows(posts)] >= context.now - context.window]

    def _filter(self, context: RankingContext, batch: CandidateBatch, skip: Collection[str]) -> FilterResult:
        kept, count, removed_by = np.ones(len(batch), bool), len(batch), {}
        for rule in (filters.not_matching, *self.spec.filters) if context.where else self.spec.filters:
            if rule.__name__ not in skip:
                with context.stage(rule.__name__, count) as stage:
                    removed = np.asarray(rule(batch, context), bool)
                    kept &= ~removed
                    removed_by[rule.__name__] = removed
                    stage.posts_out = count = int(np.count_nonzero(kept))
        return FilterResult(batch, kept, removed_by, relaxed=[])

    def _first_that_works(
        self, context: RankingContext, batch: CandidateBatch, rankers: Sequence[Ranker]
    ) -> tuple[Ranker, Scores]:
        """A ranker that fails gives way to the next. If the last one fails, so does the request."""
        available = [ranker for ranker in rankers if ranker.is_available(context)]
        if not len(batch):
            return available[0], Scores(np.zeros(0), predictions={})
        for ranker in available[:-1]:
            with context.degrade_on_error(ranker.name):
                return ranker, ranker.score(batch, context)
        return available[-1], available[-1].score(batch, context)

    def _multiply(self, context: RankingContext, scored: ScoredBatch) -> ScoredBatch:
        size = len(scored.batch)
        for multiplier in self.spec.multipliers if size else ():
            with context.stage(multiplier.__name__, size):
                factors = multiplier(scored.batch, context)
                if isinstance(factors, float) and factors == 1:
                    continue
                factors = np.broadcast_to(np.asarray(factors, float), size)
                if not (np.isfinite(factors) & (factors >= 0)).all():
                    raise ValueError("a factor must be a number from 0 up")
                scored = scored.multiplied(multiplier.__name__, factors)
        return scored

    def _rerank(self, context: RankingContext, scored: ScoredBatch, reranks: Sequence[Rerank]) -> ScoredBatch:
        for rerank in reranks if len(scored.batch) else ():
            with context.stage(rerank.__name__, len(scored.order)) as stage:
                scored = rerank(scored, context)
                stage.posts_out = len(scored.order)
        return scored
