"""Serving, import and training speed on simulated worlds: python -m benchmarks.speed FOLDER"""

import argparse
import asyncio
import json
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

from . import worlds
from .fidelity import fidelity
from .measures import measure
from .plots import plot_load, plot_stages


def figures(found):
    def latency(ms):
        return f"{ms:.1f} ms = {ms / found['yardstick']:.2f}"

    def shedding(point):
        return f"p99 {point['p99']:.0f} ms; {point['light']:.0%} light, {point['refused']:.0%} refused"

    def cost(step):
        return f"{step['seconds']:.0f} s ({step['cpu_seconds']:.0f} of CPU), {step['peak_mb']:,} MB"

    half, imported, stages = found["curve"][0.5], found["import"], found["stages"]
    return {
        "yardstick": f"{found['yardstick']:.1f} ms",
        "into the light and heavy rankers": f"{stages['light']['in']:.0f}, {stages['heavy']['in']:.0f}",
        "heavy's top 20 that the light ranker keeps": f"{found['kept']:.1%}",
        "FAISS recall@300": f"{found['faiss_recall']:.3f}",
        "saturation": f"{found['saturation']:.0f} first pages/s",
        "first page at a quarter of it, p50": latency(found["curve"][0.25]["p50"]),
        "first page at half of it, p50": latency(half["p50"]),
        "first page at half of it, p99": f"{latency(half['p99'])}; {half['light']:.0%} light",
        **{f"{name}, p50": latency(each["p50"]) for name, each in found["cheap"].items()},
        **{
            f"{feed}, {name}, {key}": latency(found[name][feed][key])
            for name in ("5,000 followees", "timeline rebuilt")
            for feed, key in (("for_you", "p50"), ("for_you", "p99"), ("following", "p99"))
        },
        "3 × saturation": shedding(found["curve"][3.0]),
        "2 s later, at half": shedding(found["recovered"]),
        **{f"events, {size} a call": f"{rate:,.0f}/s" for size, rate in found["events_per_second"].items()},
        "server": f"ready in {found['ready_seconds']:.1f} s, {found['peak_mb']:,} MB",
        "import": f"{imported['report']['rows'] / imported['seconds']:,.0f} rows/s; {cost(imported)}",
        "training": cost(found["train"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the worlds between runs, and gets the plots")
    parser.add_argument("--worlds", nargs="+", choices=worlds.SCALES, default=["usual", "large"])
    parser.add_argument("--seconds", type=int, default=10, help="the length of one step of load")
    options = parser.parse_args()

    results = {}
    for name in options.worlds:
        print(f"the {name} world", file=sys.stderr)
        home, costs = worlds.prepare(options.folder, name)
        activity = worlds.activity(home)
        costs |= fidelity(home, *activity[:2])
        with worlds.copied(home) as copy, worlds.serving(copy) as server:
            results[name] = costs | asyncio.run(measure(server, activity, options.seconds))

    table = Table("simulated; latency in ms = yardsticks", *results, box=None)
    columns = [figures(found) for found in results.values()]
    for row in columns[0]:
        table.add_row(row, *(column[row] for column in columns))
    Console(width=140).print(table)
    (options.folder / "speed.json").write_text(json.dumps(results, indent=1))
    plot_stages(results, options.folder / "stages.png")
    plot_load(results[options.worlds[-1]], options.folder / "load.png")


main()
