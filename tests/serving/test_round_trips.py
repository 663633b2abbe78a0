"""How often a warm page goes to SQL and to Redis, counted at the drivers."""

import pytest
from psycopg._cursor_base import BaseCursor
from redis.connection import AbstractConnection

from feedloom.candidates.fanout.queues import Lane
from feedloom.candidates.fanout.worker import Worker

from support.api import action, follow, group, ids, member, post, running

START = 1_700_000_000_000


def community():
    """Every kind of link, a group, a tag, a muted word, copies and the viewer's own post."""
    events = [follow("v", f"a{n}") for n in range(10)]
    events += [group("g"), member("v", "g"), {"type": "follow_tag", "user_id": "v", "tag": "t"}]
    events += [{"type": "mute_word", "user_id": "v", "word": "cat"}, post("x", "stranger", text="far away")]
    for n in range(120):
        links = [
            {"text": f"word{n} " * 5},
            {"text": "the very same words that many others have posted too"},
            {"text": f"reply{n}", "reply_to": f"p{n - 2}"},
            {"text": f"quote{n}", "quote_of": f"p{n - 1}"},
            {"repost_of": f"p{n - 1}"} if n % 4 == 0 else {"text": f"other{n}"},
            {"text": f"group{n}", "group_id": "g", "tags": ["t"]},
        ][n % 6]
        events.append(post(f"p{n}", f"a{n % 10}" if n % 6 < 5 else f"m{n}", **links))
    events += [post("again", "a1", repost_of="x"), action("v", "p0", "seen"), post("own", "v", text="mine")]
    return [each | {"at": START + 1000 * index} for index, each in enumerate(events)]


@pytest.mark.parametrize("engine", ["sqlite", "postgresql"])
def test_a_warm_page_takes_three_statements_and_two_redis_calls(engine, tmp_path, request, monkeypatch):
    url = request.getfixturevalue("postgres").new_database() if engine == "postgresql" else None
    statements, calls = [], []

    def count(owner, method, counted):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, **k: counted.append(a[1]) or original(*a, **k))

    with running(tmp_path, database_url=url) as api:
        api.send(*community())
        services = api.services
        while Worker(services.store, services.redis, Lane.ORDINARY).step():
            pass
        if url:
            count(BaseCursor, "_execute_gen", statements)
        else:
            with services.viewer_context("v") as viewer:  # requests in turn use this one connection
                viewer.connection.connection.driver_connection.set_trace_callback(statements.append)
        count(AbstractConnection, "send_packed_command", calls)

        for is_warm in (False, True):
            for feed in ("for_you", "following"):
                cursor = None
                for _ in range(3):
                    statements.clear()
                    calls.clear()
                    page = api.page("v", feed=feed, cursor=cursor)
                    cursor = page["next_cursor"]
                    assert len(ids(page)) == 20 and not page["degraded"]
                    if is_warm:
                        assert 2 <= len(statements) <= {"for_you": 2, "following": 3}[feed], (
                            feed,
                            statements,
                        )
                        assert 1 <= len(calls) <= 2, (feed, calls)
