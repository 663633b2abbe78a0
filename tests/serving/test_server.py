import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from feedloom.serving.api.protocol import MAX_HEAD

from support.api import follow, ids, ok, post, running
from support.engines import RedisServer, free_port, wait_for
from support.processes import feedloom, serving, started


def test_a_stopping_server_fails_readiness_finishes_its_requests_and_flushes_its_log(tmp_path):
    (tmp_path / "feedloom.toml").write_text("[server]\ndrain_seconds = 2")
    with serving(tmp_path) as (api, server):
        api.send(post("p", "ann"))
        body = json.dumps({"events": [follow("bob", "ann")]}).encode()
        head = f"POST /api/events HTTP/1.1\r\nAuthorization: Bearer {api.key}\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", api.client.base_url.port)) as slow:
            slow.sendall(f"{head}\r\nHost: x\r\n\r\n".encode() + body[:5])
            assert api.client.get("/readyz").status_code == 200
            server.process.terminate()
            wait_for(lambda: api.client.get("/readyz").status_code == 503)
            assert api.client.get("/healthz").status_code == 200
            last = api.page("ann", feed="following")["request_id"]
            wait_for(lambda: not answers(api))
            slow.sendall(body[5:])
            assert slow.recv(100).startswith(b"HTTP/1.1 200")
        assert server.process.wait(60) == 0
    with closing(sqlite3.connect(tmp_path / "feedloom.db")) as database:
        assert database.execute("SELECT request_id FROM served").fetchall() == [(last,)]
        assert database.execute("SELECT count(*) FROM relations").fetchone() == (1,)


def answers(api):
    try:
        return api.client.get("/healthz").is_success
    except httpx.TransportError:
        return False


def test_workers_share_cursors_writes_and_metrics_and_end_with_their_supervisor(tmp_path):
    (tmp_path / "feedloom.toml").write_text("[server]\naccess_log = true")
    with serving(tmp_path, "--workers", 2) as (api, server), ThreadPoolExecutor(6) as clients:
        api.send(*(post(f"p{n}", f"u{n % 2}") for n in range(8)), follow("v", "u0"), follow("v", "u1"))
        cursors = {
            feed: api.page("v", feed=feed, limit=2)["next_cursor"] for feed in ("for_you", "following")
        }
        api.send(follow("v", "u0", "block"))
        pages = set()

        def read_on(feed):
            page = api.page("v", feed=feed, cursor=cursors[feed])
            assert {item["author_id"] for item in page["items"]} == {"u1"}
            return feed, *ids(page)

        def readers():
            return [line["pid"] for line in server.log() if line.get("route") == "/api/feed"]

        while len(set(readers()[2:])) < 2:
            pages.update(clients.map(read_on, list(cursors) * 6))
        assert len(pages) == 2

        def counted():
            sample = r'feedloom_http_requests_total{method="GET",route="/api/feed",status="200"} (\d+)'
            return int(re.search(sample, api.get("/metrics").text)[1])

        wait_for(lambda: counted() == len(readers()))
        total = counted()
        os.kill(readers()[0], signal.SIGKILL)
        assert wait_for(counted, ignoring=[httpx.TransportError]) == total

        server.process.kill()
        wait_for(lambda: not answers(api), 60)


def test_a_worker_delivers_what_a_server_without_one_stored(tmp_path):
    with RedisServer() as redis:
        (tmp_path / "feedloom.toml").write_text(f'redis_url = "{redis.url}"\n[server]\nrun_worker = false')
        with running(tmp_path, background=True) as api:
            api.send(post("p", "ann"))
            assert 'feedloom_queue_depth{lane="ordinary"} 1.0' in api.get("/metrics").text
            port = free_port()
            with started(tmp_path, "worker", "--metrics-port", port) as worker:
                wait_for(lambda: ok(api.get("/api/status"))["lag_seconds"] == 0, 60)
                metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False)
                assert "feedloom_fanout_posts_total" in metrics.text
                assert worker.stop() == 0


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A server whose only post is old."""
    home = tmp_path_factory.mktemp("home")
    with running(home, redis=False) as api:
        api.send(post("p", "ann", at="2014-05-06T00:00:00Z"))
    with serving(home) as (api, server):
        yield api, server


def test_serve_says_when_every_post_is_older_than_the_window(archive):
    warning = archive[1].wait_for_line("every post is older")
    assert 'clock = "events"' in warning and "2014-05-06" in warning


@pytest.mark.parametrize(
    ("sent", "status", "code"),
    [
        (b"GET /healthz HTTP/1.1\r\nCookie: ".ljust(MAX_HEAD + 1, b"x"), 413, "too_large"),
        ("GET /api/posts/café au lait HTTP/1.1\r\n\r\n".encode(), 400, "invalid"),
    ],
    ids=["an endless header", "an id that is not encoded"],
)
def test_what_never_reaches_a_route_is_refused_in_the_same_shape(archive, sent, status, code):
    api, _ = archive
    with socket.create_connection(("127.0.0.1", api.client.base_url.port), 60) as connection:
        connection.sendall(sent)
        head, body = connection.makefile("rb").read().split(b"\r\n\r\n")
    assert (int(head.split()[1]), json.loads(body)["error"]["code"]) == (status, code)
    ok(api.post("/api/events", content=b'{"events": []}'.ljust(20 * MAX_HEAD)))


def test_a_taken_port_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = feedloom(tmp_path, "serve", "--port", taken.getsockname()[1])
    assert result.returncode == 1 and re.fullmatch(r"error: port \d+ is taken.*--port\n", result.stderr)


@pytest.fixture
def closed_port():
    """Ours, and refusing every connection."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.mark.parametrize("command", [["serve", "--port", 0], ["worker"]], ids=["serve", "worker"])
def test_an_unreachable_database_is_an_error_that_names_the_setting_only(tmp_path, closed_port, command):
    url = f"postgresql://feedloom:hunter2@127.0.0.1:{closed_port}/feedloom?sslpassword=hunter2"
    result = feedloom(tmp_path, *command, FEEDLOOM_DATABASE_URL=url)
    assert result.returncode == 1 and re.fullmatch(r"error: .*database_url.*refused.*\n", result.stderr)
    assert "hunter2" not in result.stderr


def test_a_wrong_redis_password_stops_the_start_and_is_not_repeated(tmp_path):
    with RedisServer(password="right") as redis:
        url = redis.url.replace("right", "hunter2")
        result = feedloom(tmp_path, "serve", "--port", 0, FEEDLOOM_REDIS_URL=url)
    assert result.returncode == 1 and re.fullmatch(r"error: .*password in redis_url\n", result.stderr)
    assert "hunter2" not in result.stderr


def test_an_unreachable_redis_is_named_and_the_server_goes_on_without_it(tmp_path, closed_port):
    (tmp_path / "feedloom.toml").write_text(f'redis_url = "redis://:hunter2@127.0.0.1:{closed_port}"')
    with serving(tmp_path) as (api, server):
        api.send(post("p", "ann"), follow("bob", "ann"))
        page = api.page("bob", feed="following")
        assert (ids(page), page["degraded"]) == (["p"], ["redis"])
        assert api.client.get("/readyz").is_success
        told = api.get("/api/status").text + api.get("/metrics").text
        server.stop()
        log = json.dumps(server.log())
    assert "redis_url" in log and "hunter2" not in log + told


def test_a_serving_process_gives_each_numeric_library_one_thread():
    program = (
        "from feedloom.cli.main import serve; serve.use_one_thread(); import faiss, threadpoolctl; "
        "print({pool['num_threads'] for pool in threadpoolctl.threadpool_info()})"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "4"}
    assert subprocess.check_output([sys.executable, "-P", "-c", program], env=environment) == b"{1}\n"
