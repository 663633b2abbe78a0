from sqlalchemy import func, select
from support.api import action, follow, post, running

from feedloom.data.store.log import Kind, read_names
from feedloom.data.store.schema import core
from feedloom.data.store.schema.serving import served
from feedloom.data.times import DAY
from feedloom.serving import retention


def day(number):
    return 1_700_000_000_000 + number * DAY


def actions(store):
    """Each action's occurrences, and the sum of their changes."""
    log = core.log.c
    query = select(core.users.c.public_id, log.action, func.count(), func.sum(func.sign(log.change)))
    query = query.join(core.log, log.actor == core.users.c.id).where(log.kind == Kind.ACTION)
    with store.connect() as connection:
        rows = connection.execute(query.group_by(core.users.c.public_id, log.action)).all()
        names = read_names(connection, [row[1] for row in rows])
    return {(user, names[action]): (count, standing) for user, action, count, standing in rows}


def served_count(api):
    api.services.served.flush()
    with api.services.store.connect() as connection:
        return connection.scalar(select(func.count()).select_from(served))


def history(api):
    api.send(
        post("p", "ann", at=day(0)),
        follow("old", "ann", at=day(0)),
        *(action("old", "p", name, at=day(n)) for name in ("seen", "dwell", "like") for n in (1, 2)),
        *(action(f"crowd{n}", "p", "seen", at=day(3)) for n in range(50)),
        action("back", "p", "seen", at=day(1)),
        action("back", "p", "dwell", at=day(1)),
    )
    for _ in range(5):
        api.page("old")
    api.send(action("in-window", "p", "seen", at=day(75)), action("back", "p", "seen", at=day(100)))
    api.page("old")
    assert served_count(api) == 6


def test_only_wholly_old_impressions_and_old_pages_go(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    with running(tmp_path, redis=False, retention={"impression_days": 10, "served_days": 10}) as api:
        history(api)
        removed = list(retention.trim(api.services.store))
        assert sum(removed) == 5 + 4 + 50 + 1 and max(removed) <= 5
        assert actions(api.services.store) == {
            ("old", "like"): (2, 1),
            ("back", "seen"): (2, 1),
            ("in-window", "seen"): (1, 1),
        }
        assert served_count(api) == 1 and api.drain("old", feed="following") == ["p"]


def test_by_default_every_event_is_kept(api):
    history(api)
    before = actions(api.services.store)
    assert sum(retention.trim(api.services.store)) == 5
    assert actions(api.services.store) == before


def test_one_process_takes_each_turn(store):
    assert [retention._take_turn(store) for _ in range(2)] == [True, False]
