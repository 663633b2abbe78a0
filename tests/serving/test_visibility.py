"""No route returns a post that the plain statement of the rules forbids."""

import random

import pytest
from support.api import action, follow, ids, ok, post, running
from support.reference import Reference

USERS = [f"u{n}" for n in range(7)]
WORDS = ["cat", "dog", "education", "剧透"]
START = 1_700_000_000_000


def random_event(rng, posts):
    user, other, old = rng.choice(USERS), rng.choice(USERS), rng.choice(posts or ["none"])
    content = {
        "text": " ".join(rng.sample(WORDS, 1)),
        "visibility": rng.choice(["public"] * 4 + ["unlisted", "followers"]),
        "hidden": rng.random() < 0.1,
    }
    kind = rng.choices(range(8), [12, 8, 4, 1, 1, 1, 2, 1.5])[0]
    if kind == 0:
        posts.append(f"p{len(posts)}")
        link = rng.choice([None, None, "reply_to", "quote_of", "repost_of"])
        return post(
            posts[-1], user, **({} if link == "repost_of" else content), **({link: old} if link else {})
        )
    profile = {"private": rng.random() < 0.3, "status": rng.choice(["active"] * 3 + ["suspended"])}
    return [
        action(user, old, rng.choice(["like", "click", "share"])),
        follow(user, other, rng.choice(["follow", "follow", "unfollow"])),
        {"type": "delete_post", "post_id": old},
        {"type": "edit_post", "post_id": old, **content},
        {"type": rng.choice(["mute_word", "unmute_word"]), "user_id": user, "word": rng.choice(WORDS)},
        follow(
            user, rng.choice([id for id in USERS if id != user]), rng.choice(["block", "unblock", "mute"])
        ),
        {"type": "user", "user_id": user, **profile},
    ][kind - 1]


def check_every_route(api, seed, start=START):
    """Returns the rankers that served."""
    rng, events, posts, open_scrolls, rankers, shown = random.Random(seed), [], [], [], set(), 0
    for turn in range(4):
        batch = [random_event(rng, posts) for _ in range(50)]
        if turn == 3:
            batch.append({"type": "erase_user", "user_id": USERS[-1]})
        batch = [{**event, "at": start + 1000 * n} for n, event in enumerate(batch, len(events))]
        api.send(*batch)
        events += batch
        reference = Reference(events)

        def check(viewer, returned, reference=reference):
            assert [id for id in returned if not reference.visible(viewer, id)] == [], viewer
            return len(returned)

        for viewer, cursor, query in open_scrolls:  # begun before this batch
            shown += check(viewer, api.drain(viewer, cursor=cursor, **query))
        open_scrolls = []
        for viewer in [*rng.sample(USERS[:-1], 3), None]:
            visible = {id for id in posts if reference.visible(viewer, id)}
            author = rng.choice(USERS)
            for query in ({}, {"feed": "following"}, {"path": f"/api/users/{author}/posts"}):
                page = api.page(viewer, limit=3, **query)
                shown += check(viewer, ids(page))
                rankers.add(page["model"] and page["model"]["ranker"])
                if page["next_cursor"]:
                    open_scrolls.append((viewer, page["next_cursor"], query))
            assert api.drain(viewer, feed="following") == reference.following(viewer)
            ranking = ok(api.post("/api/rank", {"post_ids": posts}, viewer=viewer))
            assert {item["post_id"] for item in ranking["items"]} == visible
            for id in rng.sample(posts, 8):
                assert api.get(f"/api/posts/{id}", viewer=viewer).status_code == (
                    200 if id in visible else 404
                )
    assert shown > 100
    return rankers - {None}


@pytest.mark.parametrize(("seed", "redis"), [(1, True), (2, True), (3, False), (4, False)])
def test_no_route_returns_a_forbidden_post(tmp_path, seed, redis):
    small = {"fanout": {"timeline_cap": 6, "celebrity_threshold": 3}, "for_you": {"heavy_candidates": 8}}
    with running(tmp_path, redis=redis, background=redis, **small) as api:
        assert check_every_route(api, seed) == {"formula"}
