"""`feedloom train`."""

import json
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import product
from math import prod
from typing import Annotated, Any

import typer

from ..data.errors import FeedloomError
from ..training.reports import ComparisonReport, ReleaseReport
from .common import Json, open_store
from .output import describe_promoted, format_interval, out, print_json, printable, step, table, warn

app = typer.Typer()

_MAX_RUNS = 1000  # in a sweep


@app.command()
def train(
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting for this run: training.seed=1."),
    ] = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option(
            "--sweep",
            metavar="KEY=[A,B]",
            help="Train with each value, on shared rows, and compare. Promotes nothing.",
        ),
    ] = None,
    seeds: Annotated[
        int,
        typer.Option(
            min=1, max=_MAX_RUNS, help="Train each variation with this many seeds. Promotes nothing."
        ),
    ] = 1,
    promote: Annotated[bool, typer.Option(help="Promote the bundle if it passes the gate.")] = True,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from an interrupted run.")] = False,
    as_json: Json = False,
) -> None:
    """Train retrieval, light and heavy models from the log, and promote them if they pass the gate."""
    from ..training.release.publishing import train_and_release

    if sweeps or seeds > 1:
        if resume:
            raise FeedloomError("--resume goes on from one run; leave out --sweep and --seeds")
        return _sweep(_parse_variations(assignments or (), sweeps or (), seeds=seeds), seeds, as_json=as_json)
    changes = parse_assignments(assignments or ())
    with closing(open_store()) as store:
        report = train_and_release(store, step, changes=changes, resume=resume, promote=promote)
    if as_json:
        print_json(report)
    else:
        print_training(report)
    warn(report["warnings"])


def _sweep(variations: dict[str, dict[str, Any]], seeds: int, *, as_json: bool) -> None:
    from ..training.release.sweep import sweep
    from ..training.tracking import plots, runs

    with closing(open_store()) as store:
        report = sweep(store, variations, seeds=seeds, progress=step)
        comparison = report["comparison"]
        figures = plots.comparison_figures(comparison)
        report["warnings"] += runs.try_to_log_report(store, "sweep", report, comparison, figures)
    if as_json:
        print_json(report)
    else:
        print_comparison(comparison)
        for name, versions in report["versions"].items():
            out.print(printable(f"{name}: versions {', '.join(map(str, versions))}"), soft_wrap=True)
        out.print("none is promoted; `feedloom models promote N` serves one")
    warn(report["warnings"])


def print_comparison(report: ComparisonReport) -> None:
    out.print(f"{report['lists']:,} lists from {report['from']} to {report['to']}", soft_wrap=True)
    by_seed = ["by seed"] if report["seeds"] else []
    rows = table(
        "ranker", "NDCG@10 [95% interval]", printable(f"minus {report['reference']}, paired"), *by_seed
    )
    for name, interval in report["ndcg"].items():
        seeds = [" ".join(f"{value:.3f}" for value in report["seeds"].get(name, ()))] if by_seed else []
        difference = format_interval(report["difference"].get(name), signed=True)
        rows.add_row(printable(name), format_interval(interval), difference, *seeds)
    out.print(rows)


def print_training(report: ReleaseReport) -> None:
    """Print the splits, each ranker's NDCG, and the gate's verdict."""
    parts = table("period", "rows", "from", "to")
    for name, part in report["parts"].items():
        parts.add_row(name, f"{part['rows']:,}", part["from"], part["to"])
    title = f"On the gate's {report['lists']:,} lists"
    rankers = table("ranker", "NDCG@10 [95% interval]", "", title=title)
    for name, interval in report["ndcg"].items():
        rankers.add_row(
            name,
            format_interval(interval),
            "chosen by ranker = auto" if name == report["best"] else "",
        )
    out.print(parts, rankers)

    gate, version = report["gate"], report["version"]
    lines = [
        f"negatives: {report['negatives']}",
        f"heads: {', '.join(report['heads']) or 'none, but one score'}",
    ]
    if blend := [f"{head} ({it['trees']} trees, {it['share']:.0%})" for head, it in report["blend"].items()]:
        lines.append(f"trees are blended into: {', '.join(blend)}")
    lines.append(
        f"the light ranker keeps {format_interval(report['light_recall'])} of the heavy one's top 20"
    )
    skipped: dict[str, list[str]] = {}
    for name, why in report["skipped"].items():
        skipped.setdefault(why, []).append(name)
    lines += [f"skipped {', '.join(names)}: {why}" for why, names in skipped.items()]
    differences = {
        f"{gate['baseline']}, the best trivial baseline": gate["over_baseline"],
        "the formula": gate["over_formula"],
        f"version {gate['incumbent']}": gate["over_incumbent"],
    }
    for other, difference in differences.items():
        if difference:
            lines.append(f"against {other}: {format_interval(difference, signed=True)}")
    if report["promoted"]:
        lines.append(f"version {version} is promoted: {gate['reason']}")
    else:
        passed = "passed the gate" if gate["passed"] else "is not promoted"
        lines.append(f"version {version} {passed}: {gate['reason']}")
        anyway = "" if gate["passed"] else " anyway"
        command = f"`feedloom models promote {version}` serves version {version}{anyway}"
        lines.append(f"{describe_promoted(report['serving'])}; {command}")
    out.print("\n".join(map(printable, lines)), soft_wrap=True)


def _parse_variations(
    assignments: Sequence[str], sweeps: Sequence[str], *, seeds: int
) -> dict[str, dict[str, Any]]:
    """For each combination of the `--sweep` values: its name, and its changes with those of `--set`."""
    choices = []
    for option in sweeps:
        key, _, text = (part.strip() for part in option.partition("="))
        try:
            values = tomllib.loads(f"values = {text if text.startswith('[') else f'[{text}]'}")["values"]
        except tomllib.TOMLDecodeError:
            values = []
        if not values:
            raise FeedloomError(
                f"--sweep {printable(key[:80])}: give a TOML list of values, such as 'training.bins=[0,8]'"
            )
        choices.append([(key, value) for value in values])
    if prod(map(len, choices)) * seeds > _MAX_RUNS:
        raise FeedloomError(f"that sweep has over {_MAX_RUNS:,} runs; give fewer values or seeds")
    variations = {}
    for combination in product(*choices):
        changes = parse_assignments(assignments)
        for key, value in combination:
            _assign(changes, key, value, option="--sweep")
        name = " ".join(f"{key}={json.dumps(value, default=str)}" for key, value in combination)
        variations[name or "trained"] = changes
    return variations


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The `--set` options as nested settings. A value is read as TOML, or else is a string."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        _assign(changes, key, value if equals else None, option="--set")
    return changes


def _assign(changes: dict[str, Any], key: str, value: Any, *, option: str) -> None:
    """Put a value under a dotted key. None is no value."""
    from ..training.tracking.runs import RECORDED_SETTINGS

    *sections, name = path = key.split(".")
    if value is None or path[0] not in RECORDED_SETTINGS:
        # The value is left out, since it may be a password.
        raise FeedloomError(
            f"{option} {printable(key[:80])}: give KEY=VALUE, such as actions.reply=5, with a key under "
            f"{', '.join(RECORDED_SETTINGS)}"
        )
    section = changes
    for part in sections:
        section = section.setdefault(part, {})
        if not isinstance(section, dict):
            raise FeedloomError(f"{option} {printable(key[:80])}: {part} was already given a value")
    section[name] = value
