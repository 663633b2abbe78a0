"""One caller cannot spend more than its share, nor make others wait behind it."""

import asyncio
import json
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from feedloom.data.errors import FeedloomError
from feedloom.data.events import MAX_LIST, MAX_TEXT, parse_event
from feedloom.serving import pages
from feedloom.serving.api import fair_share, load_shedding
from feedloom.serving.api.fair_share import ByteBudget
from feedloom.serving.api.json_body import parse
from feedloom.serving.api.load_shedding import BoundedThreadPool, Requester
from feedloom.serving.api.routes import events
from feedloom.serving.api.schemas import MAX_BATCH, Events

from support.api import action, ok, post, refused, running
from support.engines import wait_for

MB = 1 << 20


def state_of(api):
    return api.client.app.state.api_state


def test_parallel_batches_are_charged_before_they_are_stored(tmp_path):
    with (
        running(tmp_path, redis=False, limits={"user_per_minute": 60}) as api,
        ThreadPoolExecutor(30) as pool,
    ):
        token, batch = api.token("bob"), {"events": [action("bob", "p")] * MAX_BATCH}
        responses = list(pool.map(lambda _: api.post("/api/events", batch, key=token), range(30)))
    assert Counter(response.status_code for response in responses) == {200: 1, 429: 29}


@pytest.mark.parametrize("by_token", [True, False], ids=["token", "key"])
@pytest.mark.parametrize("kind", ["for_you", "following", "write"])
def test_a_users_flood_waits_in_a_queue_of_its_own(tmp_path, monkeypatch, kind, by_token):
    """Each of the flood's requests blocks in its thread, unless it is on the one thread that ranks."""
    release, reached = threading.Event(), []
    feed_page, authorize = pages.feed_page, events._authorize_one

    def hold(user):
        reached.append(user)
        assert user != "flood" or release.wait(30)

    monkeypatch.setattr(pages, "feed_page", lambda *given: hold(given[2].viewer_id) or feed_page(*given))
    monkeypatch.setattr(
        events, "_authorize_one", lambda *given: hold(given[0].viewer_id) or authorize(*given)
    )

    with running(tmp_path, redis=False, server={"max_wait_ms": 0}) as api, ThreadPoolExecutor(13) as pool:
        state = state_of(api)
        turns = {"for_you": state.ranking._turns, "following": state.reads._user_turns}
        pending = turns.get(kind, state.write_turns).pending

        def send(user):
            caller = {"key": api.token(user)} if by_token else {"viewer": user}
            return (
                ok(api.post("/api/posts", {}, **caller))
                if kind == "write"
                else api.page(caller.get("viewer"), key=caller.get("key"), feed=kind)
            )

        flood = [pool.submit(send, "flood") for _ in range(12)]
        wait_for(lambda: pending.total() == 12 and reached)
        other = pool.submit(send, "ann")
        wait_for(lambda: other.done() or state.ranking._shedder.pending == 2)
        release.set()
        assert all(request.result() for request in [*flood, other])
        assert reached.index("ann") == 1 and not pending


def test_a_token_may_have_only_so_many_requests_open(api, monkeypatch):
    release, limiter = threading.Event(), state_of(api).user_requests
    monkeypatch.setattr(limiter, "_most", 2)
    monkeypatch.setattr(pages, "feed_page", lambda *_: release.wait(30) and {})
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(api.get, "/api/feed", key=api.token("bob")) for _ in range(2)]
        wait_for(lambda: limiter._open["bob"] == 2)
        assert refused(api.get("/api/feed", key=api.token("bob"))) == (429, "rate_limited")
        ok(api.post("/api/posts", {}, key=api.token("ann")))
        release.set()
        assert [request.result().status_code for request in held] == [200, 200]
    assert not limiter._open


def test_calls_queued_behind_one_that_timed_out_are_refused_without_running(monkeypatch):
    now, ran = [1000.0], []
    monkeypatch.setattr(load_shedding, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def slow(error):
        ran.append(error)
        now[0] += 2 * load_shedding.STALL_SECONDS
        raise error

    async def queue_five(error):
        pool, start = BoundedThreadPool("test", 1), threading.Event()
        calls = [pool.run(lambda: start.wait(30) and slow(error), Requester("ann")) for _ in range(5)]
        results = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
        start.set()
        return await results

    _, *queued = asyncio.run(queue_five(TimeoutError()))
    assert len(ran) == 1 and [error.code for error in queued] == ["unavailable"] * 4
    assert [error.code for error in asyncio.run(queue_five(FeedloomError("bad")))] == ["invalid"] * 5


def test_only_a_users_flood_gives_way_and_only_until_its_queue_has_drained():
    steps = []

    async def scenario():
        pool = BoundedThreadPool("test", 2, give_way=lambda: steps.append("gave way"))
        await asyncio.gather(*(pool.run(lambda: steps.append("ann"), Requester("ann")) for _ in range(20)))
        await asyncio.gather(
            *(pool.run(lambda: steps.append("key"), Requester(None, "k")) for _ in range(20))
        )

    asyncio.run(scenario())
    assert steps == ["ann"] + ["gave way", "ann"] * 3 + ["ann"] * 16 + ["key"] * 20


def test_a_budget_keeps_room_for_others_and_refuses_those_who_wait_too_long(monkeypatch):
    monkeypatch.setattr(fair_share, "_MAX_BUDGET_WAIT_SECONDS", 0.01)

    async def scenario():
        budget = ByteBudget(total=10, share=5)
        async with budget.reserve("ann", 1000), budget.reserve("bob", 3):
            room = [budget.has_room(*asked) for asked in (("ann", 1), ("cy", 2), ("cy", 3))]
            assert room == [False, True, False]
            with pytest.raises(FeedloomError, match="overloaded"):
                await budget.reserve("ann", 1).__aenter__()
        assert budget.has_room("ann", 1000) and not budget._held

    asyncio.run(scenario())


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def call(api, method, path, query, key, receive, send):
    """A request straight to the application, whose client is `receive` and `send`."""
    scope = {"type": "http", "method": method, "path": path, "raw_path": path.encode()}
    scope |= {"query_string": query.encode(), "headers": [(b"authorization", f"Bearer {key}".encode())]}
    await api.client.app(scope, receive, send)


def test_pages_that_nobody_reads_hold_bounded_memory(api):
    api.send(*(post(f"p{n}", "ann", text="x" * MAX_TEXT) for n in range(40)))
    sizes = Counter()

    async def scenario():
        reading = asyncio.Event()

        async def request(number):
            async def send(message):
                await reading.wait()
                sizes[number] += len(message.get("body", b""))

            await call(
                api, "GET", "/api/users/ann/posts", "limit=40&viewer=v", api.key, asyncio.Event().wait, send
            )

        pending, requests = state_of(api).reads._user_turns.pending, asyncio.gather(*map(request, range(30)))
        while not state_of(api).responses._held or pending:
            await asyncio.sleep(0.01)
        reading.set()
        await requests

    assert peak_bytes(lambda: api.client.portal.call(scenario)) < 50 * MB
    assert len(sizes) == 30 and min(sizes.values()) > 40 * MAX_TEXT


def test_parallel_large_bodies_are_not_read_until_there_is_room(api):
    statuses, token = [], api.token("bob")

    async def request():
        parts = [b'{"events": []}', *[b" " * (MB // 16)] * 15, b""]

        async def receive():
            await asyncio.sleep(0)
            return {"type": "http.request", "body": parts.pop(0), "more_body": bool(parts)}

        async def send(message):
            statuses.append(message.get("status"))

        await call(api, "POST", "/api/events", "", token, receive, send)

    async def scenario():
        await asyncio.gather(*(request() for _ in range(60)))

    assert peak_bytes(lambda: api.client.portal.call(scenario)) < 25 * MB
    assert statuses.count(200) == 60


MANY = range(80_000)
BAD_EVENTS = {
    "attributes": lambda: post("p", "ann", attributes={f"{n}": [] if n < 999 else "\0" for n in MANY}),
    "invalid attributes": lambda: post("p", "ann", attributes={f"\t{n}": 1e99 for n in MANY}),
    "fields": lambda: post("p", "ann") | {f"{n}": 0 for n in MANY},
    "tags": lambda: post("p", "ann", tags=[None] * 200_000),
    "embedding": lambda: post("p", "ann", embedding=[None] * 200_000),
    "a long id": lambda: post(10**4000, "ann"),
    "a long time": lambda: post("p", "ann", at=10**4000),
    "a long value": lambda: action("ann", "p", value=10**4000, position=10**4000),
    "a long type": lambda: {"type": "x" * MB},
}


@pytest.fixture(scope="module")
def shared_api(tmp_path_factory):
    with running(tmp_path_factory.mktemp("home"), redis=False) as api:
        yield api


@pytest.mark.parametrize("make", BAD_EVENTS.values(), ids=BAD_EVENTS)
def test_a_huge_bad_event_is_rejected_alone_before_its_parts_are_validated(shared_api, make):
    event = make()

    def validate():
        with suppress(FeedloomError):
            parse_event(event)

    assert peak_bytes(validate) < 3 * MB
    receipt = ok(shared_api.post("/api/events", {"events": [event, post("good", "ann")]}))
    assert [each["index"] for each in receipt["rejected"]] == [0]
    assert receipt["stored"] + receipt["duplicate"] == 1


BAD_BODIES = {
    "lists": b'{"events": [' + b"[]," * 300_000 + b"[]]}",
    "nesting": b"[" * MB,
    "shallower nesting": b"[" * 9000,
    "fields": b"{" + b"".join(b'"%d":0,' % n for n in range(200_000)) + b'"":0}',
    "strings": b'{"events": [' + b'"ab",' * 700_000 + b"0]}",
    "a long number": b'{"events": [' + b"9" * MB + b"]}",
    "open strings": b'"' + b'\\"' * MB,
}


@pytest.mark.parametrize("body", BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_body_of_many_tiny_parts_is_refused_before_it_is_parsed(body):
    def refuse():
        with pytest.raises(FeedloomError):
            parse(Events, body)

    assert peak_bytes(refuse) < 5 * len(body) + MB


def test_the_fullest_valid_batch_is_taken_whatever_its_text_holds():
    names = [str(n) for n in range(MAX_LIST)]
    lists = {"tags": names, "labels": names, "media_ids": names, "attributes": dict.fromkeys(names, "x")}
    event = post("p", "ann", text='\\"[{:\\' * 200, lang="en", at="2026-01-01T00:00:00Z", **lists)
    batch = parse(Events, json.dumps({"events": [event] * MAX_BATCH}).encode()).events
    assert len(batch) == MAX_BATCH and parse_event(batch[0]).text == event["text"]
