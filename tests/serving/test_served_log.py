import json

import numpy as np
import pytest
from sqlalchemy import select

from feedloom.data.actions import DEFAULT_WEIGHTS
from feedloom.data.store.id_map import internal_post_ids
from feedloom.data.store.schema.serving import served
from feedloom.data.store.served_items import pack_items, unpack_items
from feedloom.data.store.served_queries import explored_pages, items_of, times_promoted
from feedloom.serving import served_log as served_module
from feedloom.serving.served_log import Served, ServedLog

from support.api import follow, ids, post


def item(post, **fields):
    return {"post": post, "position": 0, "sources": [], "score": None, "predictions": {}} | fields


def rows(api):
    api.services.served.flush()
    with api.services.store.connect() as connection:
        return {row.request_id: row for row in connection.execute(select(served))}


@pytest.mark.parametrize("feed", ["for_you", "following"])
def test_each_page_is_logged_with_its_places_in_the_scroll(api, feed):
    api.send(*(post(f"p{n}", "ann") for n in range(5)), follow("bob", "ann"))
    api.page("bob", feed=feed, preview=True)
    pages = list(api.pages("bob", feed=feed, limit=3, surface="home"))
    logged = rows(api)
    assert set(logged) == {page["request_id"] for page in pages}
    assert {(row.feed, row.surface) for row in logged.values()} == {(feed, "home")}
    with api.services.store.connect() as connection:
        numbers = internal_post_ids(connection, [f"p{n}" for n in range(5)])
    items = [item for page in pages for item in items_of(logged[page["request_id"]])]
    assert [item["position"] for item in items] == [0, 1, 2, 3, 4]
    assert [item["post"] for item in items] == [numbers[id] for page in pages for id in ids(page)]


def test_a_viewer_erased_before_the_flush_is_not_logged(api):
    api.send(post("p", "ann"), follow("bob", "ann"), {"type": "user", "user_id": "cy", "status": "suspended"})
    api.page("bob")
    kept = api.page("cy")["request_id"]
    api.send({"type": "erase_user", "user_id": "bob"})
    assert list(rows(api)) == [kept]


def test_the_queue_is_bounded_and_survives_a_failed_write(api, monkeypatch):
    monkeypatch.setattr(served_module, "MAX_WAITING_PAGES", 3)
    sent = [api.page(feed="following")["request_id"] for _ in range(5)]
    with monkeypatch.context() as outage, pytest.raises(ZeroDivisionError):
        outage.setattr(api.services.store, "transaction", lambda: 1 / 0)
        api.services.served.flush()
    assert set(rows(api)) == set(sent[:3])


def test_a_page_that_arrives_during_a_flush_waits_for_the_next(api, monkeypatch):
    log, insert = api.services.served, served_module.insert_pages
    late = Served(request_id="late", viewer=0, at=1, feed="following", surface=None, items=[])
    batches = []

    def insert_while_serving(connection, pages):
        batches.append([page["request_id"] for page in pages])
        if len(batches) == 1:
            log.add(late)
        insert(connection, pages)

    monkeypatch.setattr(served_module, "insert_pages", insert_while_serving)
    first = api.page(feed="following")["request_id"]
    log.flush()
    assert batches == [[first]]
    log.flush()
    assert batches == [[first], ["late"]]


def test_promotions_are_counted_by_viewer_source_and_time(store):
    def page(request_id, viewer, at, **source_by_post):
        items = [item(int(post[1:]), sources=[source]) for post, source in source_by_post.items()]
        return Served(request_id=request_id, viewer=viewer, at=at, feed="for_you", surface=None, items=items)

    served_log = ServedLog(store)
    served_log.add(page("too old", 1, 100, p7="promoted"))
    served_log.add(page("first", 1, 101, p7="promoted", p8="trending"))
    served_log.add(page("second", 1, 102, p7="promoted", p9="promoted"))
    served_log.add(page("another viewer", 2, 102, p7="promoted"))
    served_log.add(page("logged out", 0, 102, p7="promoted"))
    served_log.flush()
    with store.connect() as connection:
        assert times_promoted(connection, 1, since=100) == {7: 2, 9: 1}
        assert times_promoted(connection, 0, since=100) == {}


def test_a_page_of_twenty_packs_into_under_800_bytes_and_keeps_its_numbers():
    rng, sources = np.random.default_rng(0), ["timeline", "embedding", "graph", "trending"]
    items = [
        item(
            int(rng.integers(2**20)),
            position=40 + index + (index > 7),
            sources=sources[index % 4 :],
            score=float(np.float32(rng.random())),
            predictions=dict(zip(list(DEFAULT_WEIGHTS)[1:], 10 ** rng.uniform(-4, 0, 13), strict=True)),
        )
        for index in range(20)
    ]
    items[3] = item(7, position=43, sources=["promoted"])
    items[5] |= {"probability": 1 / 3, "predictions": {"like": 1.0, "été\n": 0.0}}
    packed = pack_items(items)
    assert len(packed) < 800
    for before, after in zip(items, unpack_items(packed), strict=True):
        assert after == before | {"predictions": pytest.approx(before["predictions"], rel=2**-12, abs=0)}


@pytest.mark.parametrize("items", [[], [item(1, predictions={"seconds": 12.5, "gain": -0.25})]])
def test_an_empty_page_and_predictions_that_are_no_probabilities_pack_exactly(items):
    assert unpack_items(pack_items(items)) == items


def test_rows_of_the_first_format_are_found_beside_packed_ones(new_store):
    store, items = new_store(), [item(7, sources=["promoted"]), item(8, probability=0.5)]
    served_log = ServedLog(store)
    served_log.add(Served(request_id="new", viewer=1, at=2, feed="for_you", surface=None, items=items))
    served_log.add(Served(request_id="plain", viewer=1, at=3, feed="for_you", surface=None, items=[item(7)]))
    served_log.flush()
    with store.transaction() as connection:
        old = {"request_id": "old", "viewer": 1, "at": 1, "feed": "for_you", "items": json.dumps(items)}
        connection.execute(served.insert(), old)
        assert times_promoted(connection, 1, since=0) == {7: 2}
        assert list(map(items_of, explored_pages(connection, since=0, until=9, limit=9))) == [items, items]
