"""What commands share. They import heavy libraries inside their bodies, so that each starts quickly."""

from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer
from rich.console import Console

if TYPE_CHECKING:
    from ..data.store.database import Store

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

# With markup off, users' text stays text.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def open_store() -> "Store":
    from ..data.settings import load_settings
    from ..data.store.database import Store

    return Store(load_settings())


def print_json(report: Any) -> None:
    typer.echo(orjson.dumps(report, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS))


def printable(text: str) -> str:
    """One line that cannot steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)
