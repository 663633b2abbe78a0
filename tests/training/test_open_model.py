"""An app's own models: sweeps, its own architecture and features, and rankers trained elsewhere.

The documented examples are run as they are written.
"""

import json
import re
import runpy
import shlex
from contextlib import closing
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper

from feedloom.data.errors import FeedloomError
from feedloom.data.settings import load_settings
from feedloom.data.store.database import Store
from feedloom.models import registry
from feedloom.training.evaluation.holdout import held_out
from feedloom.training.evaluation.intervals import with_seed_variance
from feedloom.training.tracking import runs

from support.api import running
from support.lifecycle import run
from support.trained import copy_home, tiny

DOCS = Path(__file__).parents[2] / "docs"
SOMETIMES_MISSING = """
import numpy as np

def age_if_quiet(posts):
    return np.where(posts.feature("engagers") > 0, np.nan, posts.feature("age"))
"""


def examples(page, heading):
    """The code blocks under a heading, by language."""
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))


def stored(home, version):
    with closing(Store(load_settings(home))) as store:
        return registry.load(store, version)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With version 1, and a small row budget. MLflow, which has its own tests, is left out."""
    monkeypatch.setattr(runs, "sync_registry", lambda *_: None)
    monkeypatch.setattr(runs, "log_report", lambda *_: None)
    monkeypatch.setenv("FEEDLOOM_TRAINING__ROWS", "4000")
    monkeypatch.chdir(tmp_path)
    return copy_home(tmp_path / "home")


@pytest.mark.slow
def test_the_documented_trial_of_an_architecture_promotes_nothing(home):
    architecture = examples("training.md", "Your own architecture")
    (home / "my_ranker.py").write_text(architecture["python"])
    _, *command = shlex.split(architecture["sh"])
    report = json.loads(run(home, *command, "--set", "training.epochs=1", "--json").stdout)
    assert (report["version"], report["promoted"]) == (2, False)
    assert b"architecture.layers" in stored(home, 2).graphs["heavy"]
    listed = json.loads(run(home, "models", "list", "--json").stdout)
    assert [bool(each["architecture"]) for each in listed] == [False, True]


@pytest.mark.slow
def test_the_documented_sweep_and_architecture_run_on_shared_rows_with_a_plugin_feature(home):
    architecture = examples("training.md", "Your own architecture")
    (home / "my_ranker.py").write_text(architecture["python"])
    (home / "quiet_feature.py").write_text(SOMETIMES_MISSING)
    with (home / "feedloom.toml").open("a") as file:
        file.write(f"{architecture['toml']}epochs = 1\nretrieval_width = 0\nlight_trees = 5\n")
    _, *command = shlex.split(examples("models.md", "Sweeps")["sh"])
    result = run(home, *command, "--set", 'plugins.features=["quiet_feature:age_if_quiet"]', "--json")

    report = json.loads(result.stdout)
    assert report["versions"] == {"training.bins=0": [2, 3], "training.bins=8": [4, 5]}
    assert result.stderr.count("reading the log") == 1 and not (home / "training").exists()
    assert all(len(set(by_seed)) == 2 for by_seed in report["comparison"]["seeds"].values())
    last = stored(home, 5)
    assert last.manifest.report["settings"]["training"]["seed"] == 1
    assert "age_if_quiet" in last.manifest.features and b"architecture.layers" in last.graphs["heavy"]

    compared = json.loads(run(home, "models", "compare", "2,3", "4,5", 1, "--json").stdout)
    assert list(compared["difference"]) == ["v4,v5", "v1"] and len(compared["seeds"]["v2,v3"]) == 2
    with pytest.raises(FeedloomError, match=r"lack \(age_if_quiet"):
        run(home, "models", "promote", 5)
    (home / "my_ranker.py").unlink()
    plugins = {"features": ["quiet_feature:age_if_quiet"]}
    with running(home, redis=False, plugins=plugins, for_you={"ranker": "heavy"}) as api:
        registry.promote(api.services.store, 5)
        api.services.models.refresh()
        page = api.page("u1")
    assert page["model"] == {"version": "5", "ranker": "heavy"} and not page["degraded"]


def test_an_architecture_that_cannot_be_used_is_named(home):
    with pytest.raises(FeedloomError, match=r"training\.architecture: cannot use absent:Net: ModuleNotFound"):
        run(home, "train", "--set", "training.architecture=absent:Net", "--set", "training.rows=1000")


def test_seeds_that_disagree_widen_an_interval():
    interval = {"mean": 0.02, "low": 0.01, "high": 0.03}
    assert with_seed_variance(interval, [np.array([0.5])]) == interval
    assert with_seed_variance(interval, [np.array([0.48, 0.5, 0.52])])["low"] < 0


def test_the_documented_lightgbm_ranker_is_imported_compared_and_served(home):
    example = examples("models.md", "Importing a ranker")
    Path("fit_likes.py").write_text(example["python"])
    for program, *arguments in map(shlex.split, example["sh"].splitlines()):
        printed = run(home, *arguments).stdout if program == "feedloom" else runpy.run_path(*arguments)
    assert "minus v1" in printed and "v2" in printed

    with closing(Store(load_settings(home))) as store:
        assert registry.promoted(store) == [1]
        bundle = registry.load(store, 2)
        rows = held_out(store, bundle.manifest.trained_until)
    expected = lightgbm.Booster(model_file="likes.txt").predict(rows.rows.matrix(bundle.manifest.features))
    np.testing.assert_allclose(rows.probabilities(bundle)[:, 0], expected, atol=1e-5)
    run(home, "models", "promote", 2)
    with running(home, redis=False) as api:
        page = api.page("u1", trace=True)
    assert page["model"] == {"version": "2", "ranker": "heavy"} and not page["degraded"]
    assert list(page["items"][0]["predictions"]) == ["like"]


def save_onnx(weights, *, features=None, last="Identity"):
    """A linear model, whose input has a name of its own."""
    weights = np.array(weights, np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["raw"]), helper.make_node(last, ["raw"], ["y"])],
        name="linear",
        inputs=[helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, len(weights)])],
        outputs=[helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, *weights.shape[1:]])],
        initializer=[numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, {"features": features} if features else {})
    onnx.save(model, "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize(
    ("weights", "last"), [([-0.5, 0], "Exp"), ([[0, -0.5], [0, 0]], "Softmax")], ids=["score", "two classes"]
)
def test_an_onnx_ranker_orders_by_its_score(home, weights, last):
    path = save_onnx(weights, features="feature_age,post_lift:like", last=last)
    result = run(home, "models", "import", path, "--json")
    report = json.loads(result.stdout)
    assert report["ndcg"]["heavy"] == report["ndcg"]["newest"] and not report["promoted"]
    assert "--trained-until" in result.stderr
    run(home, "models", "promote", 2)
    with running(home, redis=False) as api:
        page = api.page("u1")
    assert page["model"] == {"version": "2", "ranker": "heavy"} and not page["degraded"]


def save_lightgbm(*, categorical=(), cut=False, **options):
    features = pd.DataFrame({"age": np.arange(200) % 5})
    data = lightgbm.Dataset(features, features["age"] == 2, categorical_feature=list(categorical))
    text = lightgbm.train({"verbose": -1, "min_data_per_group": 5, **options}, data, 3).model_to_string()
    Path("model.txt").write_text(text[: text.index("end of trees") - 50] if cut else text)
    return "model.txt"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: ["absent.txt"], "cannot read absent.txt"),
        (lambda: [tiny().tables / "posts.csv"], "neither a LightGBM text model"),
        (lambda: [save_lightgbm(cut=True)], "cut short"),
        (lambda: [save_lightgbm(categorical=["age"])], "categorical features"),
        (lambda: [save_lightgbm(objective="multiclass", num_class=2)], "several classes"),
        (lambda: [save_lightgbm(), "--action", "like"], "regression gives no probability"),
        (lambda: [save_onnx([1]), "--action", "swoon"], "no such action"),
        (lambda: [save_onnx([1])], "give their names, in order, with --features"),
        (lambda: [save_onnx([1]), "--features", "moon_phase"], "moon_phase, which Feedloom does not compute"),
        (lambda: [save_onnx([1]), "--features", "age,idle"], "takes 1 features, but 2 are named"),
        (lambda: [save_onnx([9], features="age"), "--action", "like"], "no probabilities"),
        (lambda: [save_onnx([[1, 2, 3]], features="age")], "must give 1 value"),
    ],
)
def test_a_ranker_that_cannot_be_imported_is_explained_and_not_stored(home, monkeypatch, arguments, cause):
    monkeypatch.setenv("FEEDLOOM_TRAINING__ROWS", "1000")
    with pytest.raises(FeedloomError, match=cause):
        run(home, "models", "import", *arguments())
    with closing(Store(load_settings(home))) as store:
        assert registry.newest(store) == 1
