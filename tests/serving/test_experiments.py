from collections import Counter

import pytest
from sqlalchemy import select

from feedloom.data.errors import FeedloomError
from feedloom.data.settings.serving import Variant
from feedloom.data.store.schema.serving import served
from feedloom.serving.experiments import assign, read_label
from feedloom.serving.reports import save_report

from support.api import action, ids, ok, post, running

USERS = [f"u{n}" for n in range(6000)]


def assigned(experiment="e", **shares):
    variants = {name: Variant(share=share) for name, share in shares.items()}
    return {user: assign(experiment, variants, user) for user in USERS}


def test_variants_get_their_shares():
    counts = Counter(assigned(control=0.3, a=0.1, b=0.0).values())
    assert counts["control"] == pytest.approx(1800, abs=110) and counts["a"] == pytest.approx(600, abs=70)
    assert counts["b"] == 0
    assert None not in assigned(control=0.5, a=0.5).values()


def test_widening_a_share_or_reordering_the_file_moves_nobody():
    before, after = assigned(control=0.1, a=0.05, b=0.2), assigned(b=0.2, a=0.3, control=0.33)
    assert all(after[user] == variant for user, variant in before.items() if variant)


def test_experiments_assign_independently():
    first, second = (assigned(name, control=0.5, a=0.5) for name in "xy")
    assert sum(first[user] == second[user] for user in USERS) == pytest.approx(3000, abs=120)


def test_a_variant_changes_the_page_and_is_logged(tmp_path):
    experiments = {
        "order": {"control": {"share": 0.5}, "holdout": {"share": 0.5, "newest_first": True}},
        "labels": {"control": {"share": 0.5}, "strict": {"share": 0.5, "rules": {"drop_labels": ["meme"]}}},
    }
    with running(tmp_path, redis=False, experiments=experiments) as api:
        api.send(post("liked", "ann"), post("meme", "bob", labels=["meme"]), post("newest", "cy"))
        api.send(*(action(f"fan{n}", "liked") for n in range(30)))
        pages = {page["variant"]: page for page in map(api.page, USERS[:24])}
        assert ids(pages["labels/control order/holdout"]) == ["newest", "meme", "liked"]
        assert ids(pages["labels/strict order/holdout"]) == ["newest", "liked"]
        assert ids(pages["labels/strict order/control"]) == ["liked", "newest"]
        assert pages["labels/strict order/holdout"]["model"] is None
        assert api.page()["variant"] is None

        api.services.served.flush()
        with api.services.store.connect() as connection:
            logged = dict(connection.execute(select(served.c.request_id, served.c.variant)).all())
        assert all(logged[page["request_id"]] == label for label, page in pages.items())
    assert read_label("labels/strict order/control") == {"labels": "strict", "order": "control"}


def variants(**changes):
    return {"control": {"share": 0.1}, "b": {"share": 0.1, **changes}}


@pytest.mark.parametrize(
    ("experiments", "cause"),
    [
        ({"e": {"a": {"share": 0.1}, "b": {"share": 0.1}}}, "control"),
        ({"e": variants(share=0.6)}, "over 1/2"),
        ({"two words": variants()}, "lower-case"),
        ({"e": variants(model=9)}, "experiments.e.b: there is no model 9"),
        ({"e": variants(actions={"liek": 2})}, "liek"),
        ({"e": variants(rules={"author_decay": 7})}, "author_decay"),
        ({"e": variants(actions={"like": 2}), "f": variants(actions={"like": 3})}, "one at a time"),
    ],
)
def test_a_bad_experiment_stops_the_start(tmp_path, experiments, cause):
    with pytest.raises(FeedloomError, match=cause), running(tmp_path, experiments=experiments):
        pass


def test_the_status_has_each_experiments_latest_report(api):
    for users in (1, 2):
        save_report(api.services.store, "order", {"users": users})
    (report,) = ok(api.get("/api/status"))["reports"]
    assert (report["name"], report["report"]) == ("order", {"users": 2})
