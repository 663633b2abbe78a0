import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.api import action, follow, post, refused, running
from support.engines import Postgres, RedisServer, wait_for
from support.processes import feedloom

from feedloom.serving.retention import trim


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as postgres:
        yield postgres


def test_a_database_outage_is_a_503_and_passes(tmp_path, postgres):
    with running(tmp_path, database_url=postgres.new_database()) as api:
        api.send(post("p", "ann"), follow("bob", "ann"))
        token = api.token("bob")
        assert api.drain("bob") == api.drain("bob", feed="following") == ["p"]
        postgres.process.send_signal(signal.SIGQUIT)
        postgres.process.wait()
        failures = [
            api.get("/api/feed", key=token),
            api.get("/api/feed", viewer="bob", feed="following"),
            api.get("/api/posts/p"),
            api.post("/api/events", {"events": [post("lost", "ann")]}),
            api.client.get("/readyz"),
        ]
        assert {refused(response) for response in failures} == {(503, "unavailable")}
        assert all("retry-after" in response.headers for response in failures)
        assert api.client.get("/healthz").status_code == 200
        postgres.start()
        assert api.drain("bob", feed="following") == ["p"]


def test_the_served_log_and_retention_work_on_postgresql(tmp_path, postgres):
    with running(
        tmp_path, redis=False, database_url=postgres.new_database(), retention={"impression_days": 1}
    ) as api:
        api.send(post("p", "ann", at=1e9), action("bob", "p", "seen"), action("cy", "p"))
        api.page("bob")
        api.page("cy")
        api.send({"type": "erase_user", "user_id": "cy"}, post("later", "ann", at=1.1e9))
        api.services.served.flush()
        assert sum(trim(api.services.store)) == 2


def test_pg_dump_and_pg_restore_bring_back_the_feed_though_redis_ran_ahead(tmp_path, postgres):
    programs = Path(shutil.which("pg_dump") or postgres.process.args[0]).parent
    url, restored, dump = postgres.new_database(), postgres.new_database(), tmp_path / "feedloom.dump"
    with RedisServer() as redis:
        with running(tmp_path, background=True, database_url=url, redis_url=redis.url) as api:
            api.send(post("kept", "ann"), follow("bob", "ann"), post("other", "cy"))
            subprocess.run([programs / "pg_dump", "--format=custom", f"--file={dump}", url], check=True)
            api.send(follow("bob", "ann", "unfollow"), follow("bob", "cy"), post("lost", "cy"))
            wait_for(lambda: api.get("/api/status").json()["lag_seconds"] == 0)
            assert api.drain("bob", feed="following") == ["lost", "other"]
            key, prefix = api.key, api.services.cache.prefix

        subprocess.run([programs / "pg_restore", "--no-owner", f"--dbname={restored}", dump], check=True)
        assert feedloom(tmp_path, "restore", "--done", FEEDLOOM_DATABASE_URL=restored).returncode == 0
        with running(tmp_path, database_url=restored, redis_url=redis.url) as api:
            assert api.services.cache.prefix != prefix
            assert api.drain("bob", feed="following", key=key) == ["kept"]
