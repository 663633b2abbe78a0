"""Simulated posts, as columns in order of time."""

from typing import NamedTuple

import numpy as np

from .people import Floats, Ints, People
from .prose import FORMS

POST, REPLY, QUOTE, REPOST = range(len(FORMS))


class Posts(NamedTuple):
    at: Ints
    author: Ints
    form: Ints
    parent: Ints
    """The post that it replies to, quotes or reposts; -1 for none."""
    topic: Ints
    subject: Ints
    quality: Floats


def originals(rng: np.random.Generator, people: People, count: int, start: int, end: int) -> Posts:
    """People write about what they like, and about as well as they usually do."""
    authors = people.pick(rng, people.output, count)
    at = people.moments(rng, authors, start, end)
    order = np.argsort(at)
    at, authors = at[order], authors[order]
    leanings = np.cumsum(people.taste**2, axis=1)[authors]
    topics = (leanings < rng.random((count, 1)) * leanings[:, -1:]).sum(axis=1)
    quality = people.skill[authors] + rng.normal(0, 0.7, count)
    return Posts(
        at, authors, np.full(count, POST), np.full(count, -1), topics, rng.integers(56, size=count), quality
    )


def with_responses(
    rng: np.random.Generator,
    people: People,
    posts: Posts,
    at: Ints,
    authors: Ints,
    forms: Ints,
    parents: Ints,
) -> tuple[Posts, Ints]:
    """Add replies, quotes and reposts. Also gives each earlier post's new number."""
    quality = people.skill[authors] + rng.normal(0, 0.7, len(at)) - 0.6 * (forms == REPLY)
    responses = Posts(at, authors, forms, parents, posts.topic[parents], posts.subject[parents], quality)
    order = np.argsort(np.concatenate([posts.at, at]), kind="stable")
    numbers = np.argsort(order)
    merged = Posts._make(np.concatenate(pair)[order] for pair in zip(posts, responses, strict=True))
    return merged._replace(parent=np.where(merged.parent < 0, -1, numbers[merged.parent])), numbers
