"""`feedloom demo`: a simulated community, trained and served."""

import os
import shlex
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..data.errors import FeedloomError
from .feed import print_page
from .output import out, step, warn
from .serve import use_one_thread
from .train import print_training

if TYPE_CHECKING:
    from ..data.settings import Settings
    from ..data.store.database import Store

app = typer.Typer()

_HOME, _HOST, _PORT = ".feedloom-demo", "127.0.0.1", 8000
_SETTINGS = 'clock = "events"\n\n[for_you]\nranker = "heavy"  # the console breaks down its predictions\n'
_GROUPS = 24
_VIEWER_ACTIVITY_RANK = 50  # the very busiest users have seen nearly everything
_MARKER_FILE = "demo"
"""A file in the home folder. It holds the simulation's end time, so that a second run repeats it."""


@app.command()
def demo(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"Default: {_PORT}, or a free one if that is taken.")
    ] = None,
) -> None:
    """Simulate a community, train on it, and serve it. The home folder is ./.feedloom-demo unless given."""
    use_one_thread()
    step("loading; the first start after an install compiles kernels, for about half a minute")
    from ..data.store.database import Store
    from ..models import registry
    from ..serving import pages
    from ..serving.auth.api_keys import create_key
    from ..serving.feed_request import FeedRequest
    from ..serving.process import server
    from ..serving.wiring import wire

    _free_port(port or 0)  # fails now if the port is taken, not after a minute's work
    settings = _demo_settings(Path(os.environ.get("FEEDLOOM_HOME") or _HOME))
    with closing(Store(settings)) as store:
        if not registry.newest(store):
            _simulate_and_train(store)
        viewer, key = _active_user(store), create_key(store, "admin", "demo")
    with closing(wire(settings)) as services, services.viewer_context(viewer) as context:
        out.print(f"\nFor You, as {viewer} gets it (every post and person is simulated)", style="bold")
        print_page(pages.feed_page(services, context, FeedRequest(viewer, limit=10, preview=True)))

    try:
        port = _free_port(_PORT if port is None else port)
    except FeedloomError:
        port = _free_port(port or 0)
    url = f"http://{_HOST}:{port}"
    invitation = (
        f"\nRead a feed:\n  curl -H 'Authorization: Bearer {key}' '{url}/api/feed?viewer={viewer}&limit=3'\n"
        f"Open the console:\n  {url}/#key={key}&viewer={viewer}\n"
        f"Try another command:\n  feedloom --home {shlex.quote(str(settings.home))} evaluate\n"
        "Ctrl-C stops the server."
    )
    server.serve(settings, _HOST, port, on_ready=lambda: typer.echo(invitation))


def _demo_settings(home: Path) -> "Settings":
    """The demo's own home and embedded engines, so that simulated data never reaches real data."""
    from ..data.settings import load_settings
    from ..data.times import wall_clock

    if not (home / _MARKER_FILE).exists():
        if home.exists() and any(home.iterdir()):
            raise FeedloomError(f"{home} holds other files; give the demo an empty folder with --home")
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "feedloom.toml").write_text(_SETTINGS)
        (home / _MARKER_FILE).write_text(str(wall_clock()))
    embedded = {"database_url": None, "database_replica_urls": [], "redis_url": None, "redis_cluster": False}
    return load_settings(home, **embedded, fanout={"queue": "redis"}, tracking={"url": None})


def _simulate_and_train(store: "Store") -> None:
    from ..data.importing.importer import import_paths
    from ..data.simulator import simulate
    from ..training.release.publishing import train_and_release

    home = store.settings.home
    simulate(home / "tables", groups=_GROUPS, end=int((home / _MARKER_FILE).read_text()), progress=step)
    step("importing")
    import_paths(store, [home / "tables"])
    report = train_and_release(store, step)
    print_training(report)
    warn(report["warnings"])


def _active_user(store: "Store") -> str:
    from ..data.store.training_queries import user_by_activity

    with store.connect() as connection:
        return user_by_activity(connection, _VIEWER_ACTIVITY_RANK)


def _free_port(port: int) -> int:
    """The port if it is free, or any free one for 0. Raises a `FeedloomError` if it is taken."""
    from ..serving.process.sockets import listen

    with listen(_HOST, port) as listener:
        return listener.getsockname()[1]
