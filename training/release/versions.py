"""The stored model versions: listing them, promoting one, and finding the one that serves.

This module imports nothing that trains, so the commands that use it start quickly.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ...data.errors import FeedloomError
from ...data.settings import Settings
from ...data.store.database import Store
from ...data.times import format_time
from ...models import registry
from ...models.bundle import Bundle
from ...models.features import plugins
from ...models.runtime import Runtime
from ...rankers.scoring.model_manager import preferred_versions
from ..reports import VersionSummary


class ServingModel(NamedTuple):
    version: int
    bundle: Bundle


def list_versions(store: Store) -> list[VersionSummary]:
    """Oldest first."""
    promoted = registry.promoted(store)[:1]
    return [
        VersionSummary(
            version=entry["version"],
            promoted=entry["version"] in promoted,
            created_at=format_time(entry["created_at"]),
            trained_until=format_time(entry["trained_until"]),
            best=entry["best"],
            architecture=entry["report"].get("settings", {}).get("training", {}).get("architecture"),
            changes=entry["report"].get("changes"),
            ndcg=entry["report"].get("ndcg"),
            gate=entry["report"].get("gate"),
        )
        for entry in registry.listing(store)
    ]


def promote(store: Store, version: int) -> None:
    """Promote a version whatever the gate said of it, unless servers would refuse its bundle."""
    load_servable(store, version)
    registry.promote(store, version)


def check_servable(store: Store, bundle: Bundle, settings: Settings | None = None) -> None:
    """Raise a `bad_bundle` error if servers with these settings, or else the home's, would refuse it."""
    settings = settings or store.settings
    Runtime(bundle, settings, plugins.features(settings, store.connect))


def settings_for(settings: Settings, bundles: Iterable[Bundle]) -> Settings:
    """The settings, with the plug-in features that these bundles were trained with added."""
    specs = {spec.rpartition(":")[2]: spec for spec in settings.plugins.features}
    for bundle in bundles:
        recorded = bundle.manifest.report.get("settings", {}).get("plugins", {}).get("features", [])
        for spec in recorded:
            if (name := spec.rpartition(":")[2]) not in bundle.manifest.features:
                continue
            # The home's own function of that name is what servers would give the bundle.
            if specs.setdefault(name, spec) not in (spec, *settings.plugins.features):
                raise FeedloomError(
                    f"{specs[name]} and {spec} are both the feature {name!r}, so their versions cannot be "
                    "scored on the same rows; rename one, and train again"
                )
    return settings.changed({"plugins": {"features": list(specs.values())}})


def load_servable(store: Store, version: int, *, with_own_features: bool = False) -> Bundle:
    """A version's bundle, once it has passed `check_servable`.

    `with_own_features`, it may use plug-in features that it was trained with and that the settings lack.
    """
    try:
        bundle = registry.load(store, version)
        check_servable(store, bundle, settings_for(store.settings, [bundle]) if with_own_features else None)
    except FeedloomError as error:
        if error.code != "bad_bundle":
            raise
        raise FeedloomError(f"version {version} is refused: {error}", error.code) from None
    return bundle


def serving_model(store: Store, versions: Iterable[int] | None = None) -> ServingModel | None:
    """The first of these versions that servers can run; by default, the last promoted one that they can."""
    for version in registry.promoted(store) if versions is None else versions:
        try:
            return ServingModel(version, load_servable(store, version))
        except FeedloomError as error:
            if error.code != "bad_bundle":
                raise
    return None


def serving_version(store: Store) -> int | None:
    model = serving_model(store)
    return model.version if model else None


def describe_serving(store: Store) -> str:
    """What servers with the home's settings will rank by, and why if that is not the promoted version."""
    ranker = store.settings.for_you.ranker
    if ranker == "formula":
        return 'the formula will serve, since for_you.ranker is "formula"'
    if not (model := serving_model(store, preferred_versions(store))):
        return "the formula will serve"
    if registry.promoted(store):
        return f"version {model.version} will serve"
    return (
        f'version {model.version} will serve, since for_you.ranker = "{ranker}" takes the newest when none '
        'is promoted; set it to "auto" for the formula'
    )
