"""The record in MLflow, through the commands. They share one training, and a real MLflow server."""

import base64
import json
import os
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from urllib.parse import quote

import httpx
import pytest

from feedloom.data.errors import FeedloomError
from feedloom.data.settings import load_settings
from feedloom.data.store.database import Store
from feedloom.models import registry
from feedloom.models.bundle import Bundle
from feedloom.training.release import publishing
from feedloom.training.tracking import relocation, runs
from feedloom.training.tracking.client import open_mlflow

from support.engines import free_port, wait_for
from support.lifecycle import SilentServer, bundle, run
from support.processes import started
from support.trained import copy_home, tiny

PASSWORD = "hunter2/é"
QUOTED = "hunter2%2F%C3%A9"


def train(home, *options, passed=True):
    """`feedloom train`, with the tiny world's models and a chosen verdict."""
    judge = publishing.judge
    with (
        patch.object(publishing, "train", lambda *_, **__: replace(tiny().trained, bundle=bundle())),
        patch.object(
            publishing, "judge", lambda *given: judge(*given) | {"passed": passed, "reason": "just so"}
        ),
    ):
        return run(home, "train", *options)


def champion(home):
    with open_mlflow(load_settings(home)) as (client, _):
        version = client.get_registered_model("feedloom").aliases.get("champion")
        return version and client.get_model_version("feedloom", version).tags["feedloom.version"]


def mlflow_runs(settings):
    with open_mlflow(settings) as (client, experiment):
        return {it.info.run_name: it for it in client.search_runs([experiment])}


def download(settings, uri):
    """As a notebook would."""
    address = f"sqlite:///{quote(str(settings.home))}/mlflow/mlflow.db"
    variables = patch.dict(os.environ, MLFLOW_TRACKING_URI=address)
    with open_mlflow(settings), variables, TemporaryDirectory() as folder:
        from mlflow.artifacts import download_artifacts

        download_artifacts(uri, dst_path=folder)
        return {path.name: path.read_bytes() for path in Path(folder).rglob("*.*")}


@pytest.fixture(scope="module")
def first_home(tmp_path_factory):
    home = copy_home(tmp_path_factory.mktemp("first"), promoted=False)
    return home, train(home, "--set", "training.seed=7", "--set", "for_you.ranker = heavy")


@pytest.fixture
def home(first_home, tmp_path):
    """It has been moved since its version 1 was recorded."""
    return shutil.copytree(first_home[0], tmp_path / "a home, 100% moved?")


def test_train_prints_each_ranker_beside_the_baselines(first_home):
    printed = first_home[1].stdout
    lines = {line.split()[0]: line for line in printed.splitlines() if line.strip()}
    for name in ("newest", "hot", "formula", "light", "heavy"):
        assert f"{tiny().trained.report['ndcg'][name]['mean']:.3f} [" in lines[name]
    assert "version 1 is promoted: just so" in printed and "warning" not in first_home[1].stderr


def test_a_run_holds_all_that_made_the_bundle_also_after_a_move(home):
    settings, report = load_settings(home), tiny().trained.report
    (recorded,) = mlflow_runs(settings).values()
    params, metrics = recorded.data.params, recorded.data.metrics
    assert (params["training.seed"], params["for_you.ranker"], params["actions.like"]) == (
        "7",
        "heavy",
        "1.0",
    )
    assert recorded.data.tags["feedloom.set"] == "training.seed=7 for_you.ranker=heavy"
    assert params["data.gate.to"] == report["parts"]["gate"]["to"] and len(params["code.digest"]) == 12
    assert metrics["ndcg.heavy"] == report["ndcg"]["heavy"]["mean"] and "gate.over_formula.low" in metrics
    assert params["training.learning_rate"] == str(settings.training.learning_rate)
    assert metrics["head_loss.like"] == report["head_loss"]["like"]
    assert metrics["importance.network.post_lift_like"] == report["importance"]["network"]["post_lift:like"]
    with open_mlflow(settings) as (client, _):
        curve = client.get_metric_history(recorded.info.run_id, "loss.heavy.validation")
    assert [(it.step, it.value) for it in curve] == [(it[0], it[2]) for it in tiny().trained.curves["heavy"]]

    assert recorded.info.artifact_uri.startswith(home.as_uri())
    files = download(settings, "models:/feedloom@champion")
    assert Bundle.from_bytes(files["bundle.zip"]).graphs == bundle().graphs
    files = download(settings, recorded.info.artifact_uri)
    assert all(
        files[f"{name}.png"].startswith(b"\x89PNG")
        for name in ("rankers", "losses", "importance", "calibration")
    )


def test_an_interrupted_move_is_finished_with_every_run_once_and_the_same_version_numbers(home, tmp_path):
    settings = load_settings(home)
    with closing(Store(settings)) as store:
        runs.log_report(store, "evaluate", {"ndcg": 0.5})
    with open_mlflow(settings) as (client, _):
        first = client.get_model_version("feedloom", "1")
        for _ in range(2):
            client.create_model_version("feedloom", first.source, first.run_id)
        client.delete_model_version("feedloom", "2")
        client.set_registered_model_alias("feedloom", "mine", "3")

    moved = load_settings(home.rename(tmp_path / "moved again"))
    with patch.object(relocation, "_register_again", side_effect=OSError), pytest.raises(FeedloomError):
        mlflow_runs(moved)
    with open_mlflow(moved) as (client, experiment):
        recorded = sorted(client.search_runs([experiment]), key=lambda it: it.info.run_name)
        assert sorted(int(it.version) for it in client.search_model_versions()) == [1, 3]
    assert [it.info.run_name for it in recorded] == ["evaluate", "version 1"]
    assert recorded[0].data.metrics == {"ndcg": 0.5}
    assert json.loads(download(moved, recorded[0].info.artifact_uri)["report.json"]) == {"ndcg": 0.5}
    assert "bundle.zip" in download(moved, "models:/feedloom@mine")
    assert mlflow_runs(moved)["evaluate"].info.run_id == recorded[0].info.run_id  # not copied once more


def test_the_alias_follows_the_gate_and_the_overrides(home):
    printed = train(home, passed=False).stdout
    assert "version 2 is not promoted: just so" in printed and champion(home) == "1"
    assert "version 2 will" in run(home, "models", "promote", 2).stdout and champion(home) == "2"
    listed = json.loads(run(home, "models", "list", "--json").stdout)
    assert [(it["version"], it["promoted"], it["gate"]["passed"]) for it in listed] == [
        (1, False, True),
        (2, True, False),
    ]
    assert "2 promoted" in run(home, "models", "list").stdout
    assert "version 1 will" in run(home, "models", "rollback").stdout and champion(home) == "1"
    assert "the formula" in run(home, "models", "rollback").stdout and champion(home) is None
    with pytest.raises(FeedloomError, match="nothing to roll back"):
        run(home, "models", "rollback")
    assert set(mlflow_runs(load_settings(home))) == {"version 1", "version 2"}


def test_an_outage_costs_one_timeout_and_is_made_up_later(home, monkeypatch):
    with SilentServer() as server, monkeypatch.context() as patched:
        patched.setenv("FEEDLOOM_TRACKING__URL", server.url)
        patched.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        result = train(home, "--json", "--no-promote")
        server.accept()[0].close()
        assert not server.was_called()
    report = json.loads(result.stdout)
    assert (report["version"], report["promoted"], report["serving"]) == (2, False, 1)
    assert "tracking.url" in result.stderr and "timed out" in result.stderr
    run(home, "models", "promote", 2)
    assert champion(home) == "2"


def test_compare_prints_and_records_paired_intervals(home):
    printed = run(home, "models", "compare", 1).stdout
    difference = mlflow_runs(load_settings(home))["compare formula v1"].data.metrics["difference.v1"]
    assert "minus formula, paired" in printed and f"{difference:+.3f} [" in printed


@pytest.mark.slow
def test_the_ui_serves_the_home_and_another_home_can_track_there_with_no_password_shown(home, tmp_path):
    port, other = free_port(), copy_home(tmp_path / "other", promoted=False)
    (other / "feedloom.toml").write_text(
        f'clock = "events"\nredis_url = "redis://:{QUOTED}@127.0.0.1:{port}"\n'
        f'[auth]\njwt_secret = "{PASSWORD * 4}"\n'
        f'[tracking]\nurl = "http://ann:{QUOTED}@127.0.0.1:{port}"\nname = "other"\n'
    )
    with started(home, "models", "ui", "--port", port):
        page = wait_for(
            lambda: httpx.get(f"http://127.0.0.1:{port}", trust_env=False), 120, [httpx.HTTPError]
        )
        assert "MLflow" in page.text
        with pytest.raises(FeedloomError, match=f"port {port} is taken"):
            run(home, "models", "ui", "--port", port)
        printed = train(other).output + run(other, "models", "ui").output
    assert f"http://127.0.0.1:{port}" in printed and "warning" not in printed and "hunter2" not in printed
    assert not (other / "mlflow").exists()
    files = download(load_settings(home), "models:/other/1")
    record = [Bundle.from_bytes(files["bundle.zip"]).manifest.model_dump_json().encode()]
    record += [path.read_bytes() for path in (home / "mlflow").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in record)


def test_a_login_reaches_the_server_and_no_message(tmp_path, caplog):
    logins = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server, caplog.at_level("DEBUG"):
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://ann:{QUOTED}@127.0.0.1:{server.server_port}"
        with closing(Store(load_settings(tmp_path, tracking={"url": url}))) as store:
            (warning,) = runs.try_to_sync_registry(store)
    assert logins == [f"ann:{PASSWORD}"]
    assert "401" in warning and "tracking.url" in warning and "hunter2" not in warning + caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "--set", "training.seed"], "give KEY=VALUE"),
        (["train", "--set", "training.sede=1"], "training.sede: unknown name"),
        (["train", "--set", "training.seed=soon"], "training.seed: .*integer"),
        (["train", "--set", "training=1", "--set", "training.seed=1"], "already given"),
        (["train", "--set", "redis_url=redis://:hunter2@127.0.0.1"], "with a key under"),
        (["train", "--sweep", "training.bins=many"], "give a TOML list"),
        (["train", "--sweep", "training.bins=[4,-1]"], "training.bins"),
        (["train", "--sweep", "redis_url=['hunter2']"], "with a key under"),
        (["train", "--seeds", 2, "--resume"], "leave out --sweep and --seeds"),
        (["models", "compare", "1,x"], "neither a version number nor"),
        (["models", "promote", 4], "no model version 4"),
        (["models", "compare", "latest"], "neither a version number nor"),
        (["models", "compare", "9" * 30], "neither a version number nor"),
        (["models", "compare", "hot", "newest"], "at least one version"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(store, arguments, cause):
    with pytest.raises(FeedloomError, match=cause) as refused:
        run(store.settings.home, *arguments)
    assert "hunter2" not in str(refused.value) and registry.listing(store) == []


@pytest.mark.parametrize("url", ["mlflow:5000", "sqlite:///runs.db", "http://ann:hunter2/x@127.0.0.1"])
def test_a_bad_url_is_refused_without_being_shown(tmp_path, url):
    with pytest.raises(FeedloomError, match=r"tracking\.url: not a URL") as refused:
        load_settings(tmp_path, tracking={"url": url})
    assert "hunter2" not in str(refused.value)
