"""Simulated reading: who opens the app when, what an unpersonalised feed shows, and what they do."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..times import DAY, HOUR, MINUTE, SECOND
from .people import Floats, Ints, Lottery
from .posts import REPLY, REPOST, with_responses
from .world import REACTIONS, RESPONSES, World, dwell_seconds

ACTIONS = ("seen", *REACTIONS)
SURFACES = ("home", "explore")

_FROM_FOLLOWEES = np.array([0.6, 0.1])  # on each surface
_MEAN_SESSION, _LONGEST_SESSION = 12, 50
_PACE = 6 * SECOND
_VIEWS_PER_RESPONSE = 10


class Views(NamedTuple):
    """Impressions, session by session."""

    user: Ints
    at: Ints
    surface: Ints
    position: Ints

    def where(self, chosen: NDArray[np.bool_] | Ints | slice) -> Self:
        return type(self)(*(column[chosen] for column in self))


class Actions(NamedTuple):
    views: Views
    """For each action, its impression, but with the action's own time."""
    post: Ints
    action: Ints
    value: Floats


def read(rng: np.random.Generator, world: World, rows: int, responses: int) -> Actions:
    """Add `responses` replies, quotes and reposts to the world, and give up to `rows` actions by time."""
    spare = 1000 + min(rows // 2, 500_000)  # for repeats, which are common in a small world
    views = _sessions(rng, world, max(rows + spare, responses * _VIEWS_PER_RESPONSE))
    shown = _show(rng, world, views)
    views, shown = _without_repeats(world, views, shown, np.zeros(len(shown), bool))
    appeal = world.appeal(views.user, shown, views.at, views.position)
    expected = np.cumsum(1 + sum(world.chance(action, appeal) for action in REACTIONS))
    enough = slice(max(int(np.searchsorted(expected, rows * 1.1 + 100)), responses * _VIEWS_PER_RESPONSE))
    views = views.where(enough)
    answered, shown = _respond(rng, world, views, shown[enough], appeal[enough], responses)
    # Responses are posts too, so a second deal from all the posts gives them their share of the views.
    again = _show(rng, world, views)
    shown = np.where((world.posts.parent[again] >= 0) & ~answered, again, shown)
    return _act(rng, world, *_without_repeats(world, views, shown, answered), rows)


def _sessions(rng: np.random.Generator, world: World, count: int) -> Views:
    people = world.people
    lengths = np.minimum(
        2 + rng.geometric(1 / (_MEAN_SESSION - 2), count // _MEAN_SESSION + 5), _LONGEST_SESSION
    )
    users = people.pick(rng, people.activity, len(lengths))
    opened = people.moments(rng, users, world.start, world.end)
    surfaces = (rng.random(len(lengths)) < 0.3).astype(np.int64)
    session = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(len(session)) - (np.cumsum(lengths) - lengths)[session]
    views = Views(users[session], opened[session] + position * _PACE, surfaces[session], position)
    return views.where((views.at > world.posts.at[0]) & (views.at < world.end - MINUTE))


def _show(rng: np.random.Generator, world: World, views: Views) -> Ints:
    """A post from before each view: a followee's, a popular one, a recent one, or now and then any."""
    posts, people, count = world.posts, world.people, len(views.at)
    ended = np.searchsorted(posts.at, views.at)
    reach = np.where(rng.random(count) < 0.12, world.end - world.start, rng.exponential(DAY, count))
    begun = np.minimum(np.searchsorted(posts.at, views.at - reach.astype(np.int64)), ended - 1)
    shown = rng.integers(begun, ended)
    popular = np.flatnonzero(rng.random(count) < 0.4)
    buzz = Lottery(np.exp(posts.quality) * people.fame[posts.author] ** 0.5)
    shown[popular] = buzz.draw(rng, begun[popular], ended[popular])

    bounds = np.searchsorted(people.follower, np.arange(people.count + 1))
    social = np.flatnonzero(
        (rng.random(count) < _FROM_FOLLOWEES[views.surface]) & (np.diff(bounds) > 0)[views.user]
    )
    users, before = (
        views.user[social],
        views.at[social] - rng.exponential(3 * HOUR, len(social)).astype(np.int64),
    )
    followees = Lottery(people.output[people.followee])
    by_author = np.sort(posts.author * len(posts.at) + np.arange(len(posts.at)))
    limit, newest = np.searchsorted(posts.at, before), np.full(len(social), -1)
    for _ in range(2):  # the newer of two followees' latest posts
        authors = people.followee[followees.draw(rng, bounds[users], bounds[users + 1])]
        found = np.searchsorted(by_author, authors * len(posts.at) + limit) - 1
        author, post = np.divmod(by_author[found], len(posts.at))
        newest = np.maximum(newest, np.where((found >= 0) & (author == authors), post, -1))
    shown[social] = np.where(newest < 0, shown[social], newest)
    return np.where(posts.form[shown] == REPOST, posts.parent[shown], shown)


def _without_repeats(
    world: World, views: Views, shown: Ints, favoured: NDArray[np.bool_]
) -> tuple[Views, Ints]:
    """Nobody is shown a post twice, or their own."""
    keys = views.user * len(world.posts.at) + shown
    order = np.argsort(keys * 2 + ~favoured, kind="stable")
    kept = np.zeros(len(keys), bool)
    kept[order] = np.diff(keys[order], prepend=-1) > 0
    kept &= views.user != world.posts.author[shown]
    return views.where(kept), shown[kept]


def _respond(
    rng: np.random.Generator, world: World, views: Views, shown: Ints, appeal: Floats, count: int
) -> tuple[NDArray[np.bool_], Ints]:
    """Let `count` views draw a response. Gives which did, and the shown posts' new numbers."""
    chances = np.cumsum([world.chance(action, appeal) for action in RESPONSES], axis=0)
    # A view draws one if its luck is under `talk`, which is set to let just enough through.
    luck = rng.random(len(shown)) / chances[-1]
    chosen = np.argsort(luck)[:count]
    forms = REPLY + (chances[:, chosen] < rng.random(len(chosen)) * chances[-1, chosen]).sum(axis=0)
    at = views.at[chosen] + rng.integers(5 * SECOND, MINUTE, size=len(chosen))
    world.talk = float(luck[chosen].max(initial=0))
    world.posts, numbers = with_responses(
        rng, world.people, world.posts, at, views.user[chosen], forms, shown[chosen]
    )
    answered = np.zeros(len(shown), bool)
    answered[chosen] = True
    return answered, numbers[shown]


def _act(rng: np.random.Generator, world: World, views: Views, shown: Ints, rows: int) -> Actions:
    appeal = world.appeal(views.user, shown, views.at, views.position)
    done = [
        np.ones(len(shown), bool),
        *(rng.random(len(shown)) < world.chance(name, appeal) for name in REACTIONS),
    ]
    view, action = (index[:rows] for index in np.nonzero(np.column_stack(done)))
    at = views.at[view] + (action > 0) * rng.integers(SECOND, _PACE, size=len(view))
    order = np.argsort(at, kind="stable")
    view, action = view[order], action[order]
    value = np.where(action == ACTIONS.index("dwell"), dwell_seconds(rng, len(view)), np.nan)
    return Actions(views.where(view)._replace(at=at[order]), shown[view], action, value)
