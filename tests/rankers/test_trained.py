"""For You with trained models: retrieval, fallbacks, swaps and explanations."""

import random

import faiss
import numpy as np
import pytest

from feedloom.candidates import ann_index
from feedloom.candidates.clustered_index import ClusteredIndex
from feedloom.data.store.id_map import public_user_ids
from feedloom.models import registry
from feedloom.models.features.batch import ViewerBatch
from feedloom.models.runtime import Runtime
from feedloom.models.state import array_file
from feedloom.rankers.feeds.ranked import RankingOptions

from support.api import action, ids, ok, post, running
from support.trained import copy_home, tiny

HEAVY = {"ranker": "heavy", "candidates": 300, "heavy_candidates": 60}


@pytest.fixture
def site(tmp_path):
    with running(copy_home(tmp_path), redis=False, for_you=HEAVY) as api:
        yield api


def broken(*_):
    raise RuntimeError("out of order")


def nearest(api, user, count):
    """Post numbers, and the exact scores of the posts that the index should hold."""
    services = api.services
    model, state = services.models.get().model, services.live.state
    with services.viewer_context(user) as reader:
        viewers = ViewerBatch(state, [reader.internal_id], [reader.now], [None])
    rows = model.index.nearest(viewers, count)
    exact = (
        model.runtime.post_vectors(state, np.arange(state.posts.size))
        @ model.runtime.viewer_vector(viewers)[0]
    )
    return rows, exact


def test_pages_come_from_the_models_and_differ_between_users(site):
    pages = [site.page(f"u{n}", trace=True) for n in range(8)]
    assert all(
        page["model"] == {"version": "1", "ranker": "heavy"} and not page["degraded"] for page in pages
    )
    assert len({tuple(ids(page)) for page in pages}) == len(pages)
    assert any("embedding" in item["sources"] for page in pages for item in page["items"])
    light = next(row for row in pages[0]["trace"] if row["name"] == "light")
    assert (light["in"], light["out"]) == (300, 60)


def test_the_score_is_the_weighted_sum_of_predictions_times_the_multipliers(site):
    weights = site.services.settings.actions
    for item in site.page("u1", trace=True)["items"]:
        total = sum(weights[name] * chance for name, chance in item["predictions"].items())
        if total > 0:
            assert item["score"] == pytest.approx(total * np.prod(list(item["multipliers"].values())), 0.05)


def test_heavy_falls_back_to_light_and_light_to_the_formula(site, monkeypatch):
    for graph, stands_in in (("heavy", "light"), ("light", "formula")):
        monkeypatch.setattr(Runtime, graph, broken)
        page = site.page("u1")
        assert page["model"]["ranker"] == stands_in and graph in page["degraded"] and len(ids(page)) == 20


def test_an_overloaded_server_ranks_a_third_of_the_candidates_lightly(site):
    sizes = {}
    for overloaded in (False, True):
        with site.services.viewer_context("u1") as reader:
            page = site.services.for_you.page(reader, options=RankingOptions(light_only=overloaded))
        assert len(page.items) == 20
        sizes[page.ranked_by.ranker] = next(row.posts_in for row in page.trace if row.name == "light")
    assert sizes["heavy"] > sizes["light"] == 100


def test_a_viewers_vector_is_kept_until_their_next_event(site, monkeypatch):
    runtime, computed = site.services.models.get().model.runtime, []
    compute = runtime.viewer_vector
    monkeypatch.setattr(runtime, "viewer_vector", lambda viewers: computed.append(1) or compute(viewers))
    first = site.page("u1")["items"][0]["post_id"]
    site.page("u1")
    assert len(computed) == 1
    site.page("u2")
    assert len(computed) == 2
    site.send({"type": "action", "user_id": "u1", "post_id": first, "action": "like"})
    site.page("u1")
    assert len(computed) == 3


def test_a_new_post_is_retrievable_at_once_and_a_deleted_one_is_not(site):
    nearest(site, "u1", 10)
    site.send(post("new", "u2", text="anything"))
    row = site.services.live.state.posts.size - 1
    assert row in nearest(site, "u1", 10_000)[0]
    site.send({"type": "delete_post", "post_id": "new"})
    assert row not in nearest(site, "u1", 10_000)[0]


def test_a_clustered_index_finds_what_a_full_scan_does(tmp_path, monkeypatch):
    monkeypatch.setattr(ann_index, "_EXACT", 100)
    monkeypatch.setattr(ann_index, "_CLUSTERS", 8)
    with running(copy_home(tmp_path), redis=False, for_you=HEAVY) as api:
        everything, exact = nearest(api, "u1", 10_000)
        best = everything[np.argsort(-exact[everything])[:50]]
        assert len(np.intersect1d(nearest(api, "u1", 50)[0], best)) >= 45


def test_a_saved_index_is_shared_follows_changes_and_loses_an_erased_user(tmp_path, monkeypatch):
    def saved_ids():
        with array_file.opened(tmp_path / "index-1.snapshot") as saved:
            index = faiss.deserialize_index(saved.read("faiss"))
        return set(index.search(np.ones((1, index.d), np.float32), 10_000)[1][0].tolist()) - {-1}

    monkeypatch.setattr(ann_index, "_EXACT", 100)
    monkeypatch.setattr(ann_index, "_CLUSTERS", 8)
    with running(copy_home(tmp_path), redis=False, for_you=HEAVY) as api:
        api.send(post("new", "u2", text="anything"), {"type": "edit_post", "post_id": "p5", "text": "other"})
        rows, exact = nearest(api, "u1", 10_000)
        posts = api.services.live.state.posts
        found, theirs = posts.internal_id[rows], posts.internal_id[posts.author == posts.author[rows[0]]]
        assert posts.size - 1 in rows and len(set(rows)) == len(rows) and (np.diff(exact[rows]) < 0.02).all()
        with api.services.store.connect() as connection:
            [author] = public_user_ids(connection, [int(posts.author[rows[0]])]).values()

    monkeypatch.setattr(ClusteredIndex, "build", broken)
    with running(tmp_path, redis=False, for_you=HEAVY) as api:
        rows = nearest(api, "u1", 10_000)[0]
        assert set(api.services.live.state.posts.internal_id[rows]) == set(found)
        assert saved_ids() & set(theirs)
        api.send({"type": "erase_user", "user_id": author})
        api.services.models.refresh()
        assert len(saved_ids()) > 100 and not saved_ids() & set(theirs)


def test_a_like_moves_the_next_requests_predictions(site):
    asked = {"post_ids": ids(site.page("u1"))}
    before = ok(site.post("/api/rank", asked, viewer="u1"))["items"]
    site.send(action("u1", ids(site.page("u1", limit=40))[-1]))
    assert ok(site.post("/api/rank", asked, viewer="u1"))["items"] != before


def test_a_scroll_survives_a_model_swap(tmp_path):
    with running(copy_home(tmp_path, promoted=False), for_you={**HEAVY, "ranker": "auto"}) as api:
        eligible, first = api.drain("u3"), api.page("u3")
        second = api.page("u3", cursor=first["next_cursor"])
        registry.promote(api.services.store, registry.publish(api.services.store, tiny().trained.bundle))
        api.services.models.refresh()
        rest = list(api.pages("u3", first["next_cursor"]))
        assert ids(rest[0]) == ids(second) and {page["model"]["version"] for page in rest} == {None, "1"}
        assert sorted(ids(first) + [id for page in rest for id in ids(page)]) == sorted(eligible)


@pytest.mark.slow
def test_explanations_agree_with_the_feed_for_a_thousand_pairs(site):
    rng, outcomes = random.Random(0), set()
    for viewer in rng.sample([f"u{n}" for n in range(120)], 25):
        scroll = [item for page in site.pages(viewer, preview=True, limit=100) for item in page["items"]]
        first, order = ids(site.page(viewer, preview=True)), [item["post_id"] for item in scroll]
        for id in [*rng.sample(first, 4), *(f"p{rng.randrange(700)}" for _ in range(36))]:
            why = ok(site.get("/api/explain", viewer=viewer, post_id=id))
            outcomes.add(why["outcome"])
            if id in first:
                assert (why["outcome"], why["rank"]) == ("served", first.index(id) + 1)
            elif id not in order:
                assert why["outcome"] == "filtered" and why["rule"]
            elif (item := scroll[order.index(id)])["score"] is None:
                assert why["outcome"] == "not_retrieved", why
            else:
                assert (why["outcome"], why["sources"]) == ("outranked", item["sources"])
                assert (
                    why["score"] == pytest.approx(item["score"], 1e-4) and why["rank"] >= order.index(id) + 1
                )
    assert outcomes == {"served", "outranked", "filtered", "not_retrieved"}
