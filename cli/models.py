"""`feedloom models`: list, compare, import, promote and roll back versions, and serve MLflow's UI."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..data.errors import FeedloomError
from ..data.installation import missing_libraries
from .common import MAX_MODEL_VERSION, Json, open_store, parse_day_or_time
from .output import err, format_interval, out, print_json, printable, step, table, warn
from .train import print_comparison, print_training

if TYPE_CHECKING:
    from ..data.store.database import Store
    from ..models.bundle import Bundle

app = typer.Typer(no_args_is_help=True, help="List, compare, import, promote and roll back trained models.")


@app.command("list")
def list_(as_json: Json = False) -> None:
    """Show every version, and which one is promoted."""
    from ..training.release.versions import list_versions

    with closing(open_store()) as store:
        versions = list_versions(store)
    if as_json:
        print_json(versions)
    elif not versions:
        out.print("no model yet; `feedloom train` makes one")
    else:
        rows = table("version", "made (UTC)", "over the formula", "gate")
        for entry in versions:
            gate = entry["gate"]
            rows.add_row(
                f"{entry['version']} promoted" if entry["promoted"] else str(entry["version"]),
                entry["created_at"][:16].replace("T", " "),
                format_interval(gate["over_formula"] if gate else None, signed=True),
                printable(gate["reason"] if gate else "-"),
            )
        out.print(rows)
        for entry in versions:
            if entry["architecture"]:
                out.print(f"version {entry['version']} has the architecture {entry['architecture']}")


@app.command()
def compare(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="VERSION...",
            help="Versions, or baselines such as formula. 1,2,3 is one ranker under three seeds.",
        ),
    ],
    as_json: Json = False,
) -> None:
    """Score versions on the same new requests, each paired with the first; one alone, with the formula."""
    from ..training.evaluation.compare import compare_rankers
    from ..training.tracking import plots, runs

    with closing(open_store()) as store:
        rankers = dict(_load_ranker(store, name) for name in names)
        if len(rankers) == 1:
            rankers = {"formula": "formula"} | rankers
        report = compare_rankers(store, rankers, step)
        if as_json:
            print_json(report)
        else:
            print_comparison(report)
        name = f"compare {' '.join(report['ndcg'])}"
        warn(runs.try_to_log_report(store, name, report, figures=plots.comparison_figures(report)))


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A LightGBM text model, or an ONNX model.")],
    features: Annotated[
        str | None, typer.Option(metavar="A,B", help="Its features in order, if the file does not name them.")
    ] = None,
    actions: Annotated[
        list[str] | None,
        typer.Option(
            "--action", help="An action whose probability it gives, for each output. Default: a score."
        ),
    ] = None,
    trained_until: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Its newest training row. Default: the end of the validation period."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Store a ranker that was trained elsewhere as a version, to compare and promote like any other."""
    from ..training.release.external import import_ranker

    try:
        until = None if trained_until is None else parse_day_or_time(trained_until)
    except ValueError as error:
        raise FeedloomError(f"--trained-until: {error}") from None
    names = features.split(",") if features else ()
    with closing(open_store()) as store:
        report = import_ranker(store, file, step, features=names, actions=actions or (), trained_until=until)
    if as_json:
        print_json(report)
    else:
        print_training(report)
    warn(report["warnings"])


@app.command()
def promote(version: Annotated[int, typer.Argument(min=1, max=MAX_MODEL_VERSION)]) -> None:
    """Serve this version, whatever the gate said. Running servers swap to it within seconds."""
    from ..training.release import versions

    with closing(open_store()) as store:
        versions.promote(store, version)
        _announce(store)


@app.command()
def rollback() -> None:
    """Undo the last promotion. It says what will serve."""
    from ..models import registry

    with closing(open_store()) as store:
        registry.rollback(store)
        _announce(store)


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Bring MLflow up to date, and serve its pages on this machine."""
    from ..serving.process.sockets import listen
    from ..training.tracking import client, runs

    with closing(open_store()) as store:
        if not (url := client.server_url(store.settings)):
            listen("127.0.0.1", port).close()  # fails now if the port is taken
        step("recording in MLflow")
        runs.sync_registry(store)
    out.print(url or f"http://127.0.0.1:{port}", soft_wrap=True)
    if not url:
        err.print("MLflow is starting there; Ctrl-C stops it")
        client.exec_ui(store.settings, port)


def _announce(store: "Store") -> None:
    """After a promotion or a rollback, say which version serves, and move MLflow's alias to it."""
    from ..models import registry
    from ..training.release import versions
    from ..training.tracking import runs

    out.print(versions.describe_serving(store), soft_wrap=True)
    if store.settings.training.every_hours and registry.withdrawn(store):
        out.print("scheduled training promotes nothing until you do, by `models promote` or `train`")
    if store.settings.for_you.ranker == "formula":
        warn(['for_you.ranker is "formula", so servers use no model'])
    if missing_libraries():
        out.print("MLflow's alias will move at the next `feedloom train` or `feedloom models ui`")
    else:
        warn(runs.try_to_sync_registry(store))


def _load_ranker(store: "Store", name: str) -> tuple[str, "list[Bundle] | str"]:
    """For an argument of `compare`: its name in the report, and its bundles or baseline."""
    from ..rankers.scoring.formula import BASELINES
    from ..training.release.versions import load_servable

    name = name.lower()
    if name in BASELINES:
        return name, name
    numbers = [part.removeprefix("v") for part in name.split(",")]
    if not all(digits.isdecimal() and len(digits) < len(str(MAX_MODEL_VERSION)) for digits in numbers):
        raise FeedloomError(f"{name[:80]!r} is neither a version number nor one of {', '.join(BASELINES)}")
    versions = list(dict.fromkeys(map(int, numbers)))
    bundles = [load_servable(store, version, with_own_features=True) for version in versions]
    return ",".join(f"v{version}" for version in versions), bundles
