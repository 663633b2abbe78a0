"""Packing impressions changes how they are stored, and nothing that can be read from the store."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from sqlalchemy import func, select, text

from feedloom.data.events import PlainAction, parse_event
from feedloom.data.export import export_events
from feedloom.data.settings import load_settings
from feedloom.data.store import (
    action_queries,
    fold_queries,
    item_queries,
    retention,
    seen_queries,
    training_queries,
)
from feedloom.data.store.database import Store, lock_head
from feedloom.data.store.impressions import blocks, periods, post_index, queries
from feedloom.data.store.log import ENTRIES, Change, Entry, Kind, name_ids, read_entries
from feedloom.data.store.schema.impressions import impression_blocks, impression_index
from feedloom.data.store.write import impressions, writer
from feedloom.data.times import DAY, HOUR, LAST_TIME, MINUTE

from support.api import action, post
from support.engines import wait_for
from support.histories import START, put
from support.states import counted, features, replayed, started

USERS, POSTS = [f"u{n}" for n in range(5)], [f"p{n}" for n in range(12)]


def page(user, posts, name="seen", **fields):
    return [action(user, id, name, position=n, **fields) for n, id in enumerate(posts)]


def packed(store):
    with store.connect() as connection:
        return [entry for part in queries.scan(connection) for entry in blocks.as_entries(part)]


def whole_log(store):
    with store.connect() as connection:
        rows = [replace(entry, retired=None) for entry in read_entries(connection, ENTRIES)]
    return sorted(rows + packed(store), key=lambda entry: entry.seq)


def count(store, table):
    with store.connect() as connection:
        return connection.scalar(select(func.count()).select_from(table))


@pytest.fixture
def clock(monkeypatch):
    """The writer's wall clock, as a list of one time."""
    now = [START + DAY]
    monkeypatch.setattr(writer, "wall_clock", lambda: now[0])
    monkeypatch.setattr("feedloom.data.store.database.wall_clock", lambda: now[0])
    monkeypatch.setattr("feedloom.data.store.write.erasure.secrets.token_hex", lambda size: "ab" * size)
    return now


def traffic(rng, clock):
    """Batches that are mostly pages: repeated, resent, backdated, undone, and on reposts that come late."""
    links = {f"p{n}": {"repost_of": f"p{n - 2}"} for n in (7, 9, 10)}
    posts = [post(id, USERS[n % 5], at=START + n, **links.get(id, {})) for n, id in enumerate(POSTS)]
    late, sent = [posts.pop(n) for n in (9, 5, 2)], []
    yield posts + [{"type": "user", "user_id": user} for user in USERS] + page("u0", POSTS[:4], at=START + 99)
    for step in range(48):
        clock[0] += rng.choice([0, 1, 900])
        user, kind = rng.choice([*USERS, f"new{step}"]), rng.random()
        when = rng.choice([{}, {"at": clock[0]}, {"at": clock[0] + rng.randrange(-9000, 3000)}])
        fields = when | rng.choice([{}, {"surface": "home", "request_id": f"r{step}"}])
        batch = page(user, rng.choices(POSTS, k=4), **fields)
        batch += page(user, rng.sample(POSTS, 2), "dwell", value=rng.choice([None, 0, 2.0005, 40]), **fields)
        if kind < 0.2:
            name = rng.choice(["seen", "dwell", "like"])
            batch.insert(2, action(user, rng.choice(POSTS), name, type="undo_action", **when))
        elif kind < 0.4:
            batch.insert(2, action(user, rng.choice(POSTS), **when))
        elif kind < 0.5:
            batch += rng.choice(sent or [[]])
        elif kind < 0.6:
            batch.insert(0, {"type": "user", "user_id": user, "status": rng.choice(["active", "suspended"])})
        if step % 16 == 12:
            batch.insert(3, late.pop())
        sent.append(batch)
        yield batch
        yield page(user, rng.sample(POSTS, 1), **when)  # which may need no transaction
        if step == 36:
            yield [{"type": "erase_user", "user_id": "u2"}]


def readings(store):
    """What every reader of actions gives."""
    users, posts, last = range(1, 6), list(range(1, 13)), store.head().seq
    with store.snapshot() as connection:
        names = {id: name for name, id in name_ids(connection, ["seen", "dwell", "like"]).items()}
        labels = training_queries.action_entries(
            connection, list(names.values()), known_since=0, min_dwell_seconds=10
        )
        return [
            [set(seen_queries.acted_on(connection, user, posts[3:9])) & set(posts[3:9]) for user in users],
            [set(seen_queries.acted_on(connection, user, range(1, 300))) for user in users],
            [seen_queries.acted_on_by_then(connection, user, seq=last) for user in users],
            [item_queries.standing_actions(connection, user, posts) for user in users],
            action_queries.action_counts(connection, posts),
            action_queries.count_changes(connection, posts, [1, 2], after=last - 50, upto=last),
            fold_queries.entries_about_posts(connection, posts[:4], after=9, upto=last - 9).tolist(),
            fold_queries.entries_by_user(connection, 1, after=9, upto=last - 9).tolist(),
            [fold_queries.entry_signature(connection, seq) for seq in range(last - 8, last + 1)],
            [
                list(map(tuple, training_queries.newest_impressions(connection, known_until=until, limit=15)))
                for until in (START + DAY + 5000, LAST_TIME)
            ],
            sorted(labels.tolist()),
            {
                post: sorted(actions, key=repr)
                for post, actions in training_queries.standing_actions(connection, 1, names).items()
            },
            list(export_events(store)),
            list(export_events(store, user="u1")),
        ]


@pytest.mark.parametrize("by", ["wall", "events"])
def test_a_store_that_packs_reads_like_one_that_does_not(new_store, monkeypatch, clock, by):
    for module, name, small in [
        (queries, "BLOCKS_PER_FETCH", 7),
        (post_index, "SEGMENT", 64),
        (post_index, "BUCKET", 4),
    ]:
        monkeypatch.setattr(module, name, small)
    packing, plain = stores = new_store(clock=by), new_store(clock=by)
    plan = writer.plan_impressions
    monkeypatch.setattr(
        writer, "plan_impressions", lambda *given: plan(*given) if given[0] is packing else None
    )
    lives = [started(store) for store in stores]
    for number, batch in enumerate(traffic(random.Random(by), clock)):
        receipt = put(packing, *batch)
        assert receipt == put(plain, *batch)
        if number % 5 == 0:
            post_index.index_next_segment(packing)
            for live in lives:
                live.catch_up(receipt.seq - 3)  # so that a fold stops inside a block
    assert len(packed(packing)) > 60 and count(packing, impression_index) and not packed(plain)
    assert whole_log(packing) == whole_log(plain)
    assert readings(packing) == readings(plain)
    users = [user for user in USERS if user != "u2"]
    posts = [id for id in POSTS if id not in ("p2", "p7")]
    for states in ([live.state for live in lives], map(replayed, stores)):
        ours, theirs = (
            features(store, state, users, posts) for store, state in zip(stores, states, strict=True)
        )
        assert ours == theirs and counted(ours)


def test_a_page_is_one_row_and_stays_one_when_it_is_sent_or_imported_again(new_store):
    store, seen = new_store(), page("v", POSTS, surface="home", request_id="r", at=START + 1)
    put(store, *(post(id, "a", at=START) for id in POSTS))
    assert put(store, *seen).stored == put(store, *seen).duplicate == len(POSTS)
    assert put(store, *seen, imported=True).duplicate == len(POSTS)
    assert count(store, impression_blocks) == 1 and len(packed(store)) == len(POSTS)
    put(store, {"type": "erase_user", "user_id": "v"})
    assert {each.code for each in put(store, *seen).rejected} == {"erased"} and not packed(store)


def test_a_block_gives_back_the_most_extreme_fields():
    def entry(seq, **fields):
        return Entry(seq=seq, kind=Kind.ACTION, actor=2**31 - 1, target=2**31 - 1, action=1, **fields)

    entries = [
        entry(1, at=0, known_at=LAST_TIME, value=-1e30, position=0, via=2**31 - 1, sent_at=0, order_at=0),
        entry(2, at=LAST_TIME, known_at=0, value=0.0, position=10**6, sent_at=5, order_at=LAST_TIME + 1),
        entry(blocks.SPAN, at=7, known_at=7, value=5e-324, change=Change.FIRST, live_change=Change.FIRST),
        entry(blocks.SPAN + 1, at=7, known_at=135),
    ]
    rows = list(blocks.pack(entries, period=1))
    assert len(rows) == 2 and blocks.as_entries(blocks.decode(rows)) == entries


@pytest.mark.parametrize(
    "rival",
    [
        action("v", "p0", "seen", at=START + 5),
        action("v", "p0", "seen", at=START + 9, type="undo_action"),
        {"type": "erase_user", "user_id": "v"},
    ],
    ids=["twin", "undo", "erasure"],
)
def test_a_write_that_comes_between_the_plan_and_the_lock_is_taken_into_account(
    new_store, monkeypatch, rival
):
    raced, in_turn, seen = new_store(), new_store(), action("v", "p0", "seen", at=START + 5)
    for store in (raced, in_turn):
        put(store, post("p0", "a", at=START), post("p1", "a", at=START))
        put(store, action("v", "p1", "seen", at=START))
    put(in_turn, rival)
    expected, plan = put(in_turn, seen), writer.plan_impressions

    def overtaken(*given):
        monkeypatch.setattr(writer, "plan_impressions", plan)
        made = plan(*given)
        put(raced, rival)
        return made

    monkeypatch.setattr(writer, "plan_impressions", overtaken)
    assert put(raced, seen) == expected and whole_log(raced) == whole_log(in_turn)


def test_a_page_of_a_known_user_takes_no_transaction_unless_the_head_is_locked(new_store, monkeypatch):
    store = new_store()
    put(store, *(post(id, "a") for id in POSTS))
    put(store, *page("v", POSTS[:2]))
    transaction, begun = store.transaction, []
    monkeypatch.setattr(store, "transaction", lambda **how: begun.append(how) or transaction(**how))
    assert put(store, *page("v", POSTS[:6])).seq == store.head().seq == 18 and not begun
    with ThreadPoolExecutor() as pool:
        with transaction() as connection:
            lock_head(connection)
            waiting = pool.submit(put, store, *page("v", POSTS))
            wait_for(lambda: begun)
        assert waiting.result().stored == 6 and len(packed(store)) == 12


ODD_FIELDS = {
    "user_id": ["", " ", 7, 7.0, True, None, "a\n", "é", "x" * 512, "x" * 513],
    "surface": ["", 7, None, "\x7f", "x" * 200, "x" * 201],
    "position": [0, -1, 10**6, 10**6 + 1, 1.0, "1", True, None],
    "value": [1, 1.5, "1", True, 1e31, None],
    "at": [1, START, START / 1000, "2026-01-01T00:00:00Z", "2026-01-01", True, -1, 10**20, None],
    "type": ["undo_action", "follow", None],
    "colour": ["red"],
}


def test_the_quick_parser_takes_nothing_that_the_full_one_reads_otherwise():
    taken = 0
    for event in (
        action("v", "p") | {name: value} for name, values in ODD_FIELDS.items() for value in values
    ):
        with suppress(ValidationError):
            quick = PlainAction.model_validate_json(json.dumps(event))
            assert vars(quick) == vars(parse_event(event))
            taken += 1
    assert taken == 16


def test_a_user_with_very_many_impressions_gets_rows(store, monkeypatch):
    monkeypatch.setattr(impressions, "MAX_SEARCHED", 4)
    put(store, *(post(id, "a") for id in POSTS))
    for posts in (POSTS[7:], POSTS[:7], POSTS):
        put(store, *page("v", posts, at=START))
    firsts = [entry.target for entry in whole_log(store) if entry.change == Change.FIRST]
    assert sorted(firsts) == list(range(1, 13)) and len(packed(store)) <= 5


def test_impressions_stamped_by_a_clock_that_was_ahead_are_dated_again(new_store, clock):
    store = new_store(clock="wall")
    put(store, post("p", "a"), post("q", "a"))
    put(store, action("v", "p", "seen"))
    clock[0] += 365 * DAY
    put(store, *page("v", ["q", "p"], request_id="ahead"))
    clock[0] -= 365 * DAY - MINUTE
    put(store, action("w", "p", "seen"))
    assert len(whole_log(store)) == 6 and max(entry.known_at for entry in whole_log(store)) <= clock[0]


def test_retention_drops_whole_periods_and_keeps_what_was_seen_again(new_store, monkeypatch):
    monkeypatch.setattr(post_index, "SEGMENT", 8)
    monkeypatch.setattr(periods, "SEGMENT", 8)
    store = new_store(retention={"impression_days": 8}, for_you={"max_age_days": 1})
    put(store, *(post(id, "a", at=START) for id in POSTS))
    for day in range(12):
        put(store, *page(f"day{day}", POSTS, at=START + day * DAY + HOUR))
        if day in (0, 11):
            put(store, action("back", "p0", "seen", at=START + day * DAY + 2 * HOUR))
    while post_index.index_next_segment(store):
        pass
    indexed = count(store, impression_index)
    list(retention.trim(store))
    kept = [
        event["user_id"]
        for event in export_events(store)
        if event.get("post_id") == "p0" and "action" in event
    ]
    assert kept == ["back", *(f"day{day}" for day in range(4, 12)), "back"]
    assert 0 < count(store, impression_index) < indexed
    with store.connect() as connection:
        assert action_queries.action_counts(connection, [1])[1] == {"seen": 9}
        if not store.is_sqlite:
            assert (
                connection.scalar(
                    text("SELECT count(*) FROM pg_partition_tree('impression_blocks') WHERE isleaf")
                )
                == 8
            )


def test_a_long_reader_neither_holds_up_a_new_partition_nor_loses_an_old_one(postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(periods, "_DROP_ATTEMPTS", 1)
    settings = {"clock": "events", "retention": {"impression_days": 30}, "database_timeout_seconds": 1}
    with closing(Store(load_settings(tmp_path, database_url=postgres.new_database(), **settings))) as store:
        put(store, post("p", "a", at=START))
        put(store, action("early", "p", "seen", at=START))
        with store.snapshot() as training:
            assert len(np.concatenate(list(queries.scan(training)))) == 1
            put(store, action("late", "p", "seen", at=START + 99 * DAY))
            list(retention.trim(store))
            assert len(packed(store)) == 2
        list(retention.trim(store))
        assert len(packed(store)) == 1
