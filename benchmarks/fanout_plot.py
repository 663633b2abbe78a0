"""The picture that fanout.py draws."""

import numpy as np
from matplotlib.figure import Figure

DARK, LIGHT = "#1f5fa8", "#a9c7ea"


def draw(path, strategies, delays, engine):
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    figure.suptitle(f"Fan-out on simulated graphs ({engine})", fontweight="bold")
    (writes, reads), (memory, lanes) = figure.subplots(2, 2)
    _bars(
        writes, "Timeline writes a post", strategies, "{:,.0f}", writes="mean", most_writes="costliest author"
    )
    _bars(reads, "A first page of 20, ms", strategies, "{:.1f}", p50="p50", p99="p99")
    _bars(memory, "Redis memory, MB", strategies, "{:.1f}", megabytes="")
    lanes.set_title("Commit to timeline, seconds", loc="left")
    lanes.ecdf(delays["ordinary"], color=DARK, label="ordinary posts")
    lanes.ecdf(delays["star"], color=LIGHT, label="to 100,000 followers, meanwhile")
    lanes.set(xlim=(0, None), ylabel="share of posts")
    lanes.legend(frameon=False, loc="center")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _bars(axes, title, strategies, number_format, **series):
    places, width = np.arange(len(strategies)), 0.38
    for i, (name, label) in enumerate(series.items()):
        heights = [figures[name] for figures in strategies.values()]
        shift = (i - (len(series) - 1) / 2) * width
        bars = axes.bar(places + shift, heights, width, color=(DARK, LIGHT)[i], label=label)
        axes.bar_label(bars, fmt=number_format)
    axes.set_title(title, loc="left")
    axes.set_xticks(places, strategies)
    axes.margins(y=0.25)
    if len(series) > 1:
        axes.legend(frameon=False, loc="upper left", ncols=2)
