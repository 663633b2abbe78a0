"""A request reads the viewer's actions before it knows the candidates, and must not miss any of theirs."""

import pytest

from feedloom.data.store import seen_queries
from feedloom.data.times import DAY

from support.api import action, follow, ids, post, running

START = 1_700_000_000_000


@pytest.mark.parametrize("engine", ["sqlite", "postgresql"])
@pytest.mark.parametrize("case", ["in order", "old posts arrive last", "too many actions"])
def test_no_post_that_was_acted_on_is_shown(engine, case, tmp_path, request):
    url = request.getfixturevalue("postgres").new_database() if engine == "postgresql" else None
    old = [post(f"old{n}", "a", text=f"old{n}") | {"at": START - 100 * DAY + n} for n in range(12)]
    new = [post(f"p{n}", "a", text=f"new{n}") | {"at": START + n} for n in range(6)]
    with running(tmp_path, database_url=url, redis=False) as api:
        api.send(follow("v", "a") | {"at": START})
        for posts in (new, old) if case == "old posts arrive last" else (old, new):
            api.send(*posts)
        if case == "too many actions":
            likes = [action("v", f"awaited{n}", "like") for n in range(seen_queries._MAX_LISTED)]
            api.send(*likes[:1000])
            api.send(*likes[1000:])
        api.send(action("v", "p0", "seen"), action("v", "p1", "like"), action("v", "p2", "like"))
        api.send(action("v", "p2", "like") | {"type": "undo_action"})
        assert sorted(ids(api.page("v", feed="for_you"))) == ["p2", "p3", "p4", "p5"]
