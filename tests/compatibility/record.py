"""Makes a release's fixtures. Run it once, on the released code, and never edit what it wrote:

    PYTHONPATH=tests python -P -m compatibility.record

It writes `releases/VERSION/`, and needs `pg_dump`. To record another checkout, put that checkout's parent
folder and its `tests` first in PYTHONPATH. Version 0.1.0 is commit d8ef986.

Each engine gets two homes. `community` is a scripted history. `trained` is a simulated one with a bundle.
"""

import csv
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from contextlib import chdir, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet

import feedloom

from . import answers, community, plugin, surface
from .answers import LOGGED_OUT, PAGE_SIZE
from .homes import ENGINES, YEAR_2100, archive_of, unpack, use_database
from support.api import action, ok, post, running
from support.engines import Postgres, wait_for
from support.lifecycle import run

MADE_AT = datetime(2024, 6, 1, 12, tzinfo=UTC)
"""The homes are made as if at this time, so that they lie in the past wherever the tests run."""

EXPERIMENT = """
[experiments.june.control]
share = 0.5

[experiments.june.talkative]
share = 0.4
actions = { reply = 6.0 }
"""
TRAINED_SETTINGS = 'clock = "events"\n\n[for_you]\nranker = "heavy"\n' + EXPERIMENT
SIMULATED_VIEWERS = [f"u{number}" for number in range(6)]
RANKED_POSTS = tuple(f"p{number}" for number in range(0, 300, 15))


@contextmanager
def clock_from(seconds):
    """In this process, the wall clock runs on from these epoch seconds."""
    real = time.time_ns
    offset = int(seconds * 1e9) - real()
    with patch("time.time_ns", lambda: real() + offset), patch("time.time", lambda: (real() + offset) / 1e9):
        yield


def make_community(home):
    history = community.history(int(time.time() * 1000))
    with running(home, clock="wall", background=True) as api:
        for event in history:
            api.send(event)
        wait_for(lambda: ok(api.get("/api/status"))["lag_seconds"] == 0)
    keys = {
        scope: run(home, "keys", "create", "--scope", scope, "--name", f"old {scope}").stdout.strip()
        for scope in ("read", "write", "admin")
    }
    keys["revoked"] = run(home, "keys", "create", "--scope", "admin").stdout.strip()
    run(home, "keys", "revoke", keys["revoked"])
    with clock_from(YEAR_2100 / 1000):
        token = run(home, "token", "ann").stdout.strip()
    # Without Redis, scrolls are kept in SQL, and new posts stay in the outbox.
    with running(home, clock="wall", redis=False) as api:
        serve_pages(api, ["ann", "dan"])
        cursors = {
            "following": second_page(api, "/api/feed", viewer="ann", feed="following", preview=True),
            "profile": second_page(api, "/api/users/bob/posts", viewer="ann"),
            "for_you": second_page(api, "/api/feed", viewer="cat", preview=True),
        }
        since = api.page("ann", feed="following", preview=True)["head_cursor"]
        cursors["head"] = {"path": "/api/feed/new", "query": {"viewer": "ann", "since": since}}
        api.send(post("undelivered-post", "cat", text="Still in the outbox"))
    run(home, "experiments", "report")
    return {
        "keys": keys,
        "token": token,
        "cursors": cursors,
        "key_list": answers.report(home, "keys", "list"),
    }


def ask_community(home):
    events = answers.export(home)
    post_ids = [event["post_id"] for event in events if event["type"] == "post"]
    post_ids += [community.ERASED_POST, "awaited-post"]
    viewers, authors = ["ann", "cat", "hal", LOGGED_OUT], [*community.USERS, community.ERASED_USER]
    with running(home) as api:
        return {
            "following": answers.following_feeds(api, [*authors, LOGGED_OUT]),
            "profiles": answers.profiles(api, dict.fromkeys(viewers, authors)),
            "posts": answers.single_posts(api, dict.fromkeys(viewers, post_ids)),
            "rules": answers.filtering_rules(api, community.FILTERED),
            "variants": answers.variants(api, community.USERS),
            "reports": ok(api.get("/api/status"))["reports"],
            "export": events,
            "export_of_ann": answers.export(home, "--user", "ann"),
        }


def make_trained(home):
    tables = home.parent / "tables"
    sizes = ["--users", 120, "--posts", 300, "--follows", 900, "--actions", 7000, "--days", 3]
    run(home, "simulate", tables, *sizes, "--end", MADE_AT.isoformat())
    adjust_tables(tables)
    run(home, "import", tables)
    run(home, "train", "--no-promote")
    run(home, "models", "promote", 1)
    with running(home, redis=False) as api:
        serve_pages(api, SIMULATED_VIEWERS[:2])
        return {"cursors": {"for_you": second_page(api, "/api/feed", viewer="u2", preview=True)}}


def adjust_tables(tables):
    """Add attributes and media. Leave no equal texts, and nobody who engages with their own post."""
    posts, author_of, texts = [], {}, set()
    for number, row in enumerate(sorted(_read(tables / "posts.csv"), key=lambda row: row["at"])):
        target = row["reply_to"] or row["quote_of"] or row["repost_of"]
        if target and author_of.get(target, row["author_id"]) == row["author_id"]:
            continue
        author_of[row["post_id"]] = author_of[target] if row["repost_of"] else row["author_id"]
        if not row["repost_of"]:
            row["text"] += f" Take {number}." * (row["text"] in texts)
            texts.add(row["text"])
            row |= {"attributes.price": number % 17, "attributes.kind": "abc"[number % 3]}
            row["media_ids"] = "" if number % 5 else f"m{number}"
        posts.append(row)
    _write(tables / "posts.csv", posts)
    actions = _read(tables / "actions.csv")
    by_others = [row for row in actions if author_of.get(row["post_id"], row["user_id"]) != row["user_id"]]
    _write(tables / "actions.csv", by_others)
    users = _read(tables / "users.csv")
    _write(tables / "users.csv", [row | {"attributes.age": 20 + number} for number, row in enumerate(users)])


def _read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)


def ask_trained(home):
    viewers = [*SIMULATED_VIEWERS, LOGGED_OUT]
    with running(home) as api:
        pages = answers.for_you_pages(api, viewers)
        ranked = answers.predictions(api, dict.fromkeys(viewers, RANKED_POSTS))
    post_ids = [item["post_id"] for item in pages["u0"][::4]]
    with running(home, plugins=plugin.FEATURE_READER) as api:
        features = answers.feature_values(api, "u0", post_ids, feature_names(home))
    return {"for_you": pages, "predictions": ranked, "features": {"u0": features}}


def feature_names(home):
    """Those of the training rows, which spell out each family, and the rest of the documented ones."""
    run(home, "dataset", "rows", rows := home.parent / "rows.parquet")
    columns = pyarrow.parquet.read_schema(rows).names
    names = {column.removeprefix("feature_") for column in columns if column.startswith("feature_")}
    manual = (Path(feedloom.__file__).parent / "docs" / "features.md").read_text(encoding="utf-8")
    return sorted(names | set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)))


def serve_pages(api, viewers):
    """Fill the served log, and have each viewer act on their For You page."""
    api.page(None, limit=PAGE_SIZE)
    for viewer in viewers:
        api.page(viewer, feed="following", limit=PAGE_SIZE)
        page = api.page(viewer, limit=PAGE_SIZE, surface="home")
        first, second, *_ = [item["post_id"] for item in page["items"] if item["author_id"] != viewer]
        api.send(
            action(viewer, first, "seen", request_id=page["request_id"], position=0),
            action(viewer, first, "dwell", request_id=page["request_id"], value=20),
            action(viewer, second, "like"),
        )


def second_page(api, path, **query):
    """The request for it."""
    query["limit"] = PAGE_SIZE
    return {"path": path, "query": query | {"cursor": ok(api.get(path, **query))["next_cursor"]}}


def record_home(archive, settings, make, ask, database_url):
    with tempfile.TemporaryDirectory() as scratch:
        home, kept = Path(scratch, "home"), Path(scratch, "kept")
        home.mkdir()
        (home / "feedloom.toml").write_text(settings)
        if database_url:
            use_database(home, database_url)
        recorded = make(home)

        # The questions come after the copy, so that they leave nothing in it.
        # To keep archives small, MLflow's plots are left out, and so is its folder on PostgreSQL.
        left_out = ["redis*", "*.lock", "*.png", *(["mlflow"] if database_url else [])]
        shutil.copytree(home, kept / "home", ignore=shutil.ignore_patterns(*left_out))
        (kept / "home" / "feedloom.toml").write_text(settings)
        if database_url:
            (kept / "database.sql").write_text(dump(database_url), encoding="utf-8")

        with running(home) as api:
            for request in recorded["cursors"].values():
                request["answer"] = answers.resume(api, request)
        recorded |= ask(home) | {"served": answers.served_rows(home)}
        recorded["models"] = answers.report(home, "models", "list")
        (kept / "answers.json").write_text(json.dumps(recorded, indent=1))
        with tarfile.open(archive, "w:xz") as files:
            for path in sorted(kept.iterdir()):
                files.add(path, path.name)


def dump(database_url):
    """Plain SQL for any server version: without psql's own commands, or the session's time limits."""
    command = ["pg_dump", "--no-owner", "--rows-per-insert=1000", database_url]
    text = subprocess.check_output(command, encoding="utf-8")
    return re.sub(r"^(\\(un)?restrict |SET \w+_timeout ).*\n", "", text, flags=re.MULTILINE)


def main():
    homes = {
        "community": (community.SETTINGS + EXPERIMENT, make_community, ask_community),
        "trained": (TRAINED_SETTINGS, make_trained, ask_trained),
    }
    # MLflow stores the working directory's path, which should not be this machine's checkout.
    with tempfile.TemporaryDirectory() as scratch, Postgres() as postgres, chdir(scratch):
        release = Path(__file__).parent / "releases" / run(scratch, "--version").stdout.strip()
        release.mkdir(parents=True)
        with clock_from(MADE_AT.timestamp()):
            for name, steps in homes.items():
                for engine in ENGINES:
                    database_url = postgres.new_database() if engine == "postgresql" else None
                    record_home(archive_of(release, name, engine), *steps, database_url)
        home = unpack(archive_of(release, "trained", "sqlite"), Path(scratch)).path
        surface.save({name: read(home) for name, read in surface.PARTS.items()}, release / "surface.json")


if __name__ == "__main__":
    main()
