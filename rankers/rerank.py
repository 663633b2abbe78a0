"""From scores to an order: multipliers, then spacing, then quotas. Spacing gives way before a page does."""

from collections.abc import Callable, Sequence

import numpy as np

from ..data.settings.ranking import Rules
from ..data.times import HOUR
from ..models.pairs import TAG_TOKENS, WORD_TOKENS, Pairs, row_sums
from ..models.state import State
from ..models.tables import turns
from .filters import labelled
from .request import Request

Multiplier = Callable[[Pairs, Request], np.ndarray]
"""Each post's factor."""
Spacing = Callable[[Pairs, Rules], np.ndarray]
"""N × N: the positions to keep between each two posts."""

_NEVER = 10_000
_THREAD_DEPTH = 32
_FEW_ENGAGERS = 3


def positive(scores: np.ndarray) -> np.ndarray:
    """The same order above zero, so that a factor below 1 always demotes."""
    margin = 1e-3 * np.abs(scores).max(initial=1e-30)
    return np.where(scores >= 0, scores + margin, margin / (1 + np.abs(scores) / margin))


def out_of_network(pairs: Pairs, request: Request) -> np.ndarray:
    return np.where(pairs.followed, 1, request.settings.rules.out_of_network_factor)


def demoted_label(pairs: Pairs, request: Request) -> np.ndarray:
    factors = np.ones(len(pairs))
    for label, factor in request.settings.rules.demote_labels.items():
        factors[labelled(pairs, [label])] *= factor
    return factors


def feedback_fatigue(pairs: Pairs, request: Request) -> np.ndarray:
    viewers, rules = pairs.viewers, request.settings.rules
    if not viewers.rejected.any():
        return np.ones(len(pairs))
    rejections = viewers.rejected * 0.5 ** (viewers.history_hours / (24 * rules.fatigue_days))
    # One rejection says little of a tag that the viewer often likes.
    in_history, _ = pairs.same_tags
    of_tags = in_history(rejections) / (1 + in_history(viewers.liked))
    mean_of_tags = row_sums(of_tags) / np.maximum(row_sums(pairs.tokens[:, TAG_TOKENS] > 0), 1)
    return rules.fatigue ** np.minimum(pairs.same_author(rejections) + mean_of_tags / 2, 3)


def author_decay(authors: np.ndarray, scores: np.ndarray, earlier: np.ndarray, rules: Rules) -> np.ndarray:
    """`earlier` holds the authors of the scroll's earlier batches."""
    order = np.argsort(-scores, kind="stable")
    turn = np.empty(len(order))
    turn[order] = turns(np.concatenate([earlier, authors[order]]))[len(earlier) :]
    return (1 - rules.author_floor) * rules.author_decay**turn + rules.author_floor


def same_thread(pairs: Pairs, rules: Rules) -> np.ndarray:
    roots = threads(pairs.state, pairs.rows)
    return (roots[:, None] == roots) * np.int16(_NEVER * rules.one_per_thread)


def same_author(pairs: Pairs, rules: Rules) -> np.ndarray:
    return (pairs.author[:, None] == pairs.author) * np.int16(min(rules.author_gap, _NEVER))


def similar_text(pairs: Pairs, rules: Rules) -> np.ndarray:
    words = pairs.tokens[:, WORD_TOKENS]
    distinct, column, counts = np.unique(words, return_inverse=True, return_counts=True)
    shared = (counts > 1) & (distinct > 0)
    has = np.zeros((len(words), shared.sum() + 1), np.float32)
    has[np.arange(len(words))[:, None], (np.cumsum(shared) * shared)[column]] = 1
    common, sizes = has[:, 1:] @ has[:, 1:].T, np.maximum(row_sums(words > 0), 1)
    return (common >= rules.similarity * np.maximum(sizes[:, None], sizes)) * np.int16(
        min(rules.similar_gap, _NEVER)
    )


def uncrowd(order: np.ndarray, pairs: Pairs, rules: Rules, batch: int) -> np.ndarray:
    """Spacing can only vary what a batch holds, so an author's or a thread's surplus waits for a later one."""
    rounds = np.zeros(len(order), np.int64)
    if rules.author_gap:
        rounds = turns(pairs.author[order]) // max(batch // 10, 1)
    if rules.one_per_thread:
        rounds = np.maximum(rounds, turns(threads(pairs.state, pairs.rows[order])))
    return order[np.argsort(rounds, kind="stable")]


def leave_room(order: np.ndarray, authors: np.ndarray, gap: int) -> np.ndarray:
    """Decay sinks an author's posts together. Lift them just enough that their gaps fit before the end."""
    before, after = turns(authors[order]), turns(authors[order[::-1]])[::-1]
    latest = len(order) - (before + after) - 2 * gap * after
    wanted = np.arange(len(order))
    return order[np.argsort(np.minimum(wanted, np.maximum(latest, wanted / 2)), kind="stable")]


def spread(order: np.ndarray, gaps: Sequence[np.ndarray], held: np.ndarray) -> np.ndarray:
    """Take the best post that keeps its gaps; if none does, the best that breaks the last rules only.

    `held` posts start as if they broke the first rule.
    """
    size = len(order)
    # needs[post, rule, other]: the positions until `other` may follow `post`.
    needs = np.stack(gaps, axis=1).astype(np.int32)
    needs[np.arange(size), :, np.arange(size)] = 0
    binds = needs.reshape(size, -1).any(1).tolist()
    free_at = np.zeros((len(gaps), size), np.int32)
    free_at[0] = held * _NEVER
    any_at, weights = free_at[0].tolist(), 2 ** np.arange(len(gaps))[::-1]
    left, placed = order.tolist(), []
    for position in range(size):
        index = next((index for index, post in enumerate(left) if any_at[post] <= position), None)
        post = left.pop(int((weights @ (free_at[:, left] > position)).argmin()) if index is None else index)
        placed.append(post)
        if binds[post]:
            np.maximum(free_at, needs[post] + (position + 1), out=free_at)
            any_at = free_at.max(0).tolist()
    return np.array(placed)


def share_network(order: np.ndarray, followed: np.ndarray, share: float) -> np.ndarray:
    """Delay strangers' posts until they are at most `share` of each prefix, while followees' last."""
    if share >= 1:
        return order
    inside = followed[order]
    # The k-th stranger needs this many followees' posts before it.
    needed = np.ceil(np.cumsum(~inside) * (1 - share) / max(share, 1e-9) - 1e-9)
    after = np.where(inside, np.cumsum(inside) - 0.5, np.maximum(np.cumsum(inside), needed))
    return order[np.argsort(after, kind="stable")]


def is_fresh(pairs: Pairs, rules: Rules) -> np.ndarray:
    """Posts that have had no chance yet: just written, or a new author's of the last day."""
    hours = (pairs.now - pairs.created) / HOUR
    new_author = (pairs.users.posted[pairs.author_rows] <= 2) & (hours < 24)
    return ((hours < rules.fresh_hours) | new_author) & (pairs.posts.engaged[pairs.rows] < _FEW_ENGAGERS)


def reserve(order: np.ndarray, eligible: np.ndarray, position: int) -> np.ndarray:
    """Move the best eligible post up to `position` (from 1), unless it stands there or higher."""
    best = int(eligible[order].argmax())
    if not position or best < position:
        return order
    return np.concatenate(
        [order[: position - 1], order[best : best + 1], order[position - 1 : best], order[best + 1 :]]
    )


def threads(state: State, rows: np.ndarray) -> np.ndarray:
    """The post that each one's chain of replies starts from."""
    roots = state.posts.number[rows]
    for _ in range(_THREAD_DEPTH):
        parents = state.posts.parent[state.posts.rows(roots)]
        if not parents.any():
            break
        roots = np.where(parents > 0, parents, roots)
    return roots
