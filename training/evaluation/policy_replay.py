"""Ranking served pages again, on the state of their moment, under other settings or another model."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from sqlalchemy import Connection

from ...candidates.ann_index import AnnIndex
from ...data.settings import Settings
from ...data.store.block_history import BlockHistory
from ...data.store.database import Store
from ...data.store.seen_queries import acted_on_by_then
from ...data.store.served_queries import Page
from ...models import registry
from ...models.features import plugins
from ...models.runtime import Runtime
from ...rankers.context import RankingContext
from ...rankers.feeds.for_you import FOR_YOU
from ...rankers.pipeline import Pipeline
from ...rankers.scoring.model_manager import LoadedModel
from ...rankers.scoring.weights import weight_warnings
from ..dataset.negative_sampling import ReplayedViewer
from ..dataset.replay import Replay

_LOADED_MODELS = 8


class Policy(NamedTuple):
    settings: Settings
    version: int | None = None
    """None for whichever model ranked the page."""


class Ranking(NamedTuple):
    posts: np.ndarray
    """Internal ids: the first batch, in its final order."""
    warnings: list[str]


def rank_again(
    store: Store, snapshot: Connection, pages: Sequence[Page], policies: Sequence[Policy]
) -> Iterator[tuple[Page, list[Ranking]]]:
    """Each page with each policy's ranking for it. No position is explored, and no plug-in stage runs."""
    pages = sorted(pages, key=lambda page: page.ranked_at)
    moments = [(page.ranked_at + 1, page.ranked_seq, False) for page in pages]
    replay = Replay(store, snapshot, pd.DataFrame(moments, columns=["at", "ranked_seq", "sampled"]))
    state, features = replay.state, plugins.features(store.settings, store.connect)
    pipeline, blocks = Pipeline(FOR_YOU), BlockHistory(snapshot)

    @lru_cache(_LOADED_MODELS)
    def load(version: int) -> LoadedModel:
        runtime = Runtime(registry.load(store, version), store.settings, features)
        return LoadedModel(version, runtime, AnnIndex(runtime, state, now) if runtime.retrieves else None)

    for due in replay:
        for page in (pages[index] for index in due.indices):
            now, rankings = page.ranked_at, []
            acted_on = acted_on_by_then(snapshot, page.viewer, seq=page.ranked_seq)
            viewer = ReplayedViewer(page.viewer, acted_on, blocks.at(page.viewer, now))
            for policy in policies:
                version = policy.version or int(page.model or 0)
                context = RankingContext(
                    viewer=viewer,
                    settings=policy.settings,
                    state=state,
                    features=features,
                    now=now,
                    model=load(version) if version else None,
                    surface=page.surface,
                )
                candidates, batch = pipeline.run(context)
                warnings = weight_warnings(context, batch.ranked_by.ranker)
                rankings.append(Ranking(candidates.posts[batch.indices], warnings))
            yield page, rankings
