"""Latest, Top, filters and named feeds."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from feedloom.candidates import ann_index, matching
from feedloom.data.errors import FeedloomError
from feedloom.data.settings import load_settings
from feedloom.data.store.schema.serving import served
from feedloom.data.times import DAY
from feedloom.serving.wiring import wire

from support.api import action, follow, group, ids, member, ok, post, refused, running
from support.following import START, metric
from support.processes import feedloom
from support.trained import END, copy_home

GUIDE = (Path(__file__).parents[2] / "docs" / "feeds.md").read_text()


def likes(post_id, count):
    return [action(f"fan{n}", post_id) for n in range(count)]


def test_pins_lead_one_groups_or_one_authors_latest_and_do_not_come_again(api):
    api.send(
        group("g", private=False), *(post(f"p{n}", "a", group_id="g", pinned=n in (0, 2)) for n in range(5))
    )
    for query in ({"group": "g"}, {"author": "a"}):
        assert api.drain(feed="latest", limit=1, **query) == ["p2", "p0", "p4", "p3", "p1"]
    first = api.page(feed="latest", group="g", limit=3)
    assert [item["sources"] for item in first["items"]] == [["pinned"], ["pinned"], ["latest"]]
    api.send({"type": "edit_post", "post_id": "p0", "pinned": False})
    assert api.drain(cursor=first["next_cursor"], feed="latest", group="g") == ["p3", "p1"]
    assert api.drain(feed="latest", group=["g", "h"]) == ["p4", "p3", "p2", "p1", "p0"]


def test_top_goes_by_distinct_engagers_in_its_days_and_holds_its_order(api):
    api.send(
        post("old", "a", at=START - 8 * DAY), *(post(name, "a", at=START) for name in ("one", "two", "three"))
    )
    api.send(*likes("old", 9), *likes("one", 1), *likes("two", 2), *likes("three", 3), post("none", "b"))
    api.send(*(action("fan0", "one", name) for name in ("share", "click", "bookmark")), action("a", "one"))
    first = api.page("fan0", feed="top", limit=1)
    api.send(*likes("none", 7))
    assert ids(first) + api.drain("fan0", first["next_cursor"], feed="top") == ["three", "two", "one", "none"]
    assert api.drain(feed="top", days=9) == ["old", "none", "three", "two", "one"]
    assert refused(api.get("/api/feed", viewer="fan0", feed="top", days=9, cursor=first["next_cursor"])) == (
        400,
        "invalid_cursor",
    )


def test_every_match_of_a_rare_filter_is_ranked_and_no_slot_escapes_it(tmp_path):
    with running(tmp_path, redis=False, for_you={"candidates": 120}) as api:
        tags = [f"filler{n}" for n in range(40)]
        api.send(*(post(f"rare{n}", f"a{n}", tags=[*tags, "#Rare"]) for n in range(100)))
        api.send(*(post(f"p{n}", f"b{n % 50}", tags=["common"]) for n in range(4000)))
        api.send(post("own", "v"), post("advert", "c", labels=["promoted"]))
        assert {"own", "advert"} <= set(ids(api.page("v")))
        items = [item for page in api.pages("v", tag="rare") for item in page["items"]]
        assert sorted(item["item_id"] for item in items) == sorted(f"rare{n}" for n in range(100))
        assert all(item["score"] is not None for item in items)


@pytest.mark.parametrize("exact_up_to", [10**6, 100], ids=["flat", "clustered"])
def test_a_filter_narrows_the_search_of_faiss(tmp_path, monkeypatch, exact_up_to):
    monkeypatch.setattr(ann_index, "_EXACT", exact_up_to)
    monkeypatch.setattr(ann_index, "_CLUSTERS", 2)
    settings = {"for_you": {"ranker": "heavy", "candidates": 20}}
    with running(copy_home(tmp_path), redis=False, **settings) as api:
        api.send(*(post(f"rare{n}", f"u{n}", text=f"Odd {n}", tags=["rare"], at=END - DAY) for n in range(3)))
        items = api.page("u9", tag="rare")["items"]
        assert len(items) == 3 and all("embedding" in item["sources"] for item in items)


def test_a_common_filter_on_a_large_site_narrows_every_source_too(tmp_path, monkeypatch):
    def sources_by_post(api):
        return {
            item["item_id"]: set(item["sources"])
            for page in api.pages("u9", lang="de")
            for item in page["items"]
        }

    with running(copy_home(tmp_path), redis=False, for_you={"ranker": "heavy"}) as api:
        api.send(
            *(
                post(f"new{n}", f"u{n % 9}", lang="de", text=f"Neu {n}", tags=[f"t{n % 7}"], group_id="g")
                for n in range(400)
            )
        )
        api.send(member("u9", "g"), follow("u9", "u1"), {"type": "follow_tag", "user_id": "u9", "tag": "t1"})
        api.send(*likes("new3", 2))
        listed = sources_by_post(api)
        monkeypatch.setattr(matching, "MIN_COMMON_POSTS", 0)
        monkeypatch.setattr(
            matching.Matches, "rows", property(lambda _: pytest.fail("the table was scanned"))
        )
        tested = sources_by_post(api)
    assert tested.keys() == listed.keys() and len(tested) == 400
    assert set().union(*tested.values()) >= {
        "timeline",
        "joined_group",
        "followed_tag",
        "embedding",
        "trending",
        "fresh",
    }


def test_a_cursor_is_for_its_own_feed_and_filters_however_they_are_spelt(api):
    api.send(follow("v", "a"), *(post(f"p{n}", "a", tags=["x", "y"]) for n in range(4)))
    for feed in ("following", "latest", "for_you", "top"):
        cursor = api.page("v", feed=feed, tag=["x", "y"], limit=2)["next_cursor"]
        assert len(api.drain("v", cursor, feed=feed, tag=["#Y", "X"])) == 2
        for other in (
            {"feed": feed},
            {"feed": feed, "tag": "x"},
            {"feed": "top" if feed != "top" else "latest", "tag": ["x", "y"]},
        ):
            assert refused(api.get("/api/feed", viewer="v", cursor=cursor, **other)) == (
                400,
                "invalid_cursor",
            )


def test_new_posts_are_counted_under_the_pages_filter(api):
    api.send(follow("v", "a"))
    head = api.page("v", feed="following", media=True)["head_cursor"]
    api.send(post("picture", "a", media_ids=["m"]), post("words", "a"))
    assert ok(api.get("/api/feed/new", viewer="v", since=head, media=True)) == {"count": 1}
    assert refused(api.get("/api/feed/new", viewer="v", since=head)) == (400, "invalid_cursor")


def test_a_page_names_what_it_ignored_and_refuses_what_it_cannot_read(api):
    warnings = api.page("v", feed="latest", tags="x", days=3, _cache=1)["warnings"]
    assert [warning.partition(":")[0] for warning in warnings] == ["tags", "days"]
    for query in (
        {"feed": "videos"},
        {"exclude": "likes"},
        {"tag": " "},
        {"media": "some"},
        {"tag": ["x"] * 101},
    ):
        assert refused(api.get("/api/feed", viewer="v", **query)) == (400, "invalid"), query
    assert refused(api.get("/api/feed", label="spam", key=api.token("v"))) == (403, "forbidden")
    assert api.page("v", exclude="replies,quotes", media=[True, False])["warnings"] == []


def test_the_guides_named_feeds_filter_rank_and_report_under_their_own_names(tmp_path):
    (tmp_path / "feedloom.toml").write_text("\n".join(re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)))
    with running(tmp_path, redis=False) as api:
        api.send(post("old", "a", tags=["pets"], at=START - 8 * DAY), post("text", "a", at=START))
        api.send(post("clip", "b", tags=["pets"]), post("german", "c", tags=["pets"], lang="de"))
        before = metric("page_seconds_count", feed="pets")
        assert set(api.drain("v", feed="pets")) == {"clip", "german"}
        page = api.page("v", feed="pets", lang="de", trace=True)
        assert (page["feed"], ids(page)) == ("pets", ["german"])
        assert "graph" not in [stage["name"] for stage in page["trace"]]
        assert page["variant"].startswith("gap/") and api.page("v")["variant"] is None
        assert metric("page_seconds_count", feed="pets") == before + 2
        why = ok(api.get("/api/explain", viewer="v", feed="pets", post_id="text"))
        assert (why["feed"], why["outcome"], why["rule"]) == ("pets", "filtered", "not_matching")
        api.services.served.flush()
        with api.services.store.connect() as connection:
            logged = connection.execute(select(served.c.feed, served.c.filters)).all()
        assert set(logged) == {("pets", None), ("pets", '{"lang":["de"]}'), ("for_you", None)}
    printed = feedloom(tmp_path, "feed", "v", "--feed=pets", "--lang=de", "--json", FEEDLOOM_CLOCK="events")
    assert ids(json.loads(printed.stdout)) == ["german"]
    printed = feedloom(
        tmp_path, "why", "v", "clip", "--feed=latest", "--no-media", "--json", FEEDLOOM_CLOCK="events"
    )
    assert json.loads(printed.stdout)["outcome"] == "served"


@pytest.mark.parametrize(
    ("declared", "key"),
    [
        ({"base": "newest"}, "feeds.tab.base"),
        ({"where": {"tags": ["x"]}}, "feeds.tab.where.tags"),
        ({"sources": {"trendy": 1}}, "feeds.tab.sources.trendy"),
        ({"actions": {"wave": 1}}, "feeds.tab.actions.wave"),
        ({"rules": {"author_gap": -1}}, "feeds.tab.rules.author_gap"),
        ({"base": "latest", "actions": {"like": 2}}, "feeds.tab: actions"),
    ],
)
def test_a_mistake_in_a_named_feed_stops_the_start_and_names_the_key(tmp_path, declared, key):
    with (
        pytest.raises(FeedloomError, match=key),
        closing(wire(load_settings(tmp_path, feeds={"tab": declared}))),
    ):
        pass
