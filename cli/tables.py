"""Tables of estimates and their intervals."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

Estimate = Mapping[str, Any] | None


def table(*headings: str, title: str | None = None) -> Table:
    made = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        made.add_column(heading, overflow="fold")
    return made


def estimate(found: Estimate, sign: str = "") -> str:
    """`0.412 [0.398, 0.427]`; a difference takes `sign="+"`."""
    if not found or found["mean"] is None:
        return "-"
    mean = f"{found['mean']:{sign}.3f}"
    return mean if found["low"] is None else f"{mean} [{found['low']:{sign}.3f}, {found['high']:{sign}.3f}]"
