"""A bundle that a release trained serves unchanged, on both engines."""

import pytest

from compatibility import answers, plugin
from compatibility.answers import assert_keeps
from compatibility.homes import archive_of, unpack

from support.api import running
from support.lifecycle import run


@pytest.fixture(scope="module")
def home(release, engine, tmp_path_factory, request):
    return unpack(archive_of(release, "trained", engine), tmp_path_factory.mktemp("trained"), request)


@pytest.fixture(scope="module")
def api(home, release):
    lacked = {"collaborative": 0} if release.name == "0.1.0" else {}
    with running(home.path, for_you={"sources": lacked}) as api:
        yield api


def test_the_model_list_is_the_same(home):
    assert_keeps(home.recorded["models"], answers.report(home.path, "models", "list"))


def test_the_served_log_keeps_its_predictions(home):
    assert_keeps(home.recorded["served"], answers.served_rows(home.path))


def test_the_bundle_predicts_the_same(api, home):
    recorded = home.recorded["predictions"]
    assert_keeps(recorded, answers.predictions(api, recorded))


def test_every_feature_keeps_its_name_and_its_values(release, engine, tmp_path, request):
    """With no snapshot, so that this code folds the whole log."""
    home = unpack(archive_of(release, "trained", engine), tmp_path, request)
    for snapshot in home.path.glob("state.*"):
        snapshot.unlink()
    with running(home.path, redis=False, plugins=plugin.FEATURE_READER) as api:
        for viewer, recorded in home.recorded["features"].items():
            names = list(next(iter(recorded.values())))
            assert_keeps(recorded, answers.feature_values(api, viewer, list(recorded), names))


def test_an_open_scroll_goes_on_with_the_same_page_and_never_repeats(api, home):
    request = home.recorded["cursors"]["for_you"]
    assert_keeps(request["answer"], answers.resume(api, request))
    rest = api.drain(**request["query"] | {"limit": 100})
    assert len(rest) == len(set(rest)) > 100


def test_for_you_is_in_the_same_order(api, home):
    """Better retrieval or reranking may rightly change this. No other test here depends on the order."""
    recorded = home.recorded["for_you"]
    assert_keeps(recorded, answers.for_you_pages(api, recorded))


def test_the_mlflow_folder_opens_in_a_new_place_and_takes_a_promotion(release, tmp_path):
    from mlflow import MlflowClient

    home = unpack(archive_of(release, "trained", "sqlite"), tmp_path).path
    run(home, "models", "rollback")
    run(home, "models", "promote", 1)
    url = f"sqlite:///{home}/mlflow/mlflow.db"
    client = MlflowClient(url, url)
    champion = client.get_model_version_by_alias("feedloom", "champion")
    assert champion.tags["feedloom.version"] == "1"
    assert "model/bundle.zip" in [file.path for file in client.list_artifacts(champion.run_id, "model")]
