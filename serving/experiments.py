"""Who is in which variant, and what that changes."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import select

from ..data.errors import FeedloomError
from ..data.settings import Settings
from ..data.settings.serving import Variant
from ..data.store.database import Store
from ..data.store.schema.registry import bundles


class Treatment(NamedTuple):
    """All of one viewer's variants together."""

    label: str | None = None
    """`EXPERIMENT/VARIANT` for each, joined by spaces: the `variant` of pages and of the served log."""
    settings: Settings | None = None
    version: int | None = None
    newest_first: bool = False


def assign(experiment: str, variants: Mapping[str, Variant], user_id: str) -> str | None:
    """The user's variant, if any.

    Each of k variants owns a k-th of the hash's range, and fills it from its start as far as its share.
    So a wider share takes in only users who had no variant.
    """
    hashed = hashlib.blake2b(f"{experiment}/{user_id}".encode(), digest_size=6).digest()
    slot, depth = divmod(int.from_bytes(hashed) * len(variants), 1 << 48)
    name = sorted(variants)[slot]
    return name if depth < variants[name].share * len(variants) * (1 << 48) else None


def read_label(label: str | None) -> dict[str, str]:
    """The variant in each experiment that a page's `variant` names."""
    return dict(part.split("/") for part in (label or "").split())


class Experiments:
    """Experiments assign independently, so a user may be in several."""

    def __init__(self, store: Store) -> None:
        self._settings = store.settings
        self._treatment = lru_cache(1024)(self._combine)
        _check(store)

    def treatment(self, user_id: str | None) -> Treatment:
        if user_id is None:
            return Treatment()
        assigned = [
            (experiment, name)
            for experiment, variants in sorted(self._settings.experiments.items())
            if (name := assign(experiment, variants, user_id))
        ]
        return self._treatment(*assigned)

    def _combine(self, *assigned: tuple[str, str]) -> Treatment:
        settings, version, newest_first = None, None, False
        for experiment, name in assigned:
            variant = self._settings.experiments[experiment][name]
            if variant.actions or variant.rules:
                settings = changed(settings or self._settings, variant.actions, variant.rules)
            version = variant.model or version
            newest_first |= variant.newest_first
        return Treatment(" ".join(map("/".join, assigned)) or None, settings, version, newest_first)


def changed(settings: Settings, weights: Mapping[str, float], rules: Mapping[str, object]) -> Settings:
    if unknown := set(weights) - set(settings.actions):
        raise FeedloomError(f"action {min(unknown)[:80]!r} is unknown; declare it under [actions] first")
    return settings.changed({"actions": weights, "rules": rules})


def _check(store: Store) -> None:
    with store.connect() as connection:
        versions = set(connection.scalars(select(bundles.c.version)))
    changed_by: dict[str, str] = {}
    for experiment, variants in store.settings.experiments.items():
        for name, variant in variants.items():
            where = f"experiments.{experiment}.{name}"
            try:
                changed(store.settings, variant.actions, variant.rules)
            except FeedloomError as error:
                raise FeedloomError(f"{where}: {error}") from None
            if variant.model and variant.model not in versions:
                raise FeedloomError(f"{where}: there is no model {variant.model}; see `feedloom models list`")
            for key in (*variant.actions, *variant.rules, *(["model"] if variant.model else [])):
                if changed_by.setdefault(key, experiment) != experiment:
                    raise FeedloomError(
                        f"{where}: experiment {changed_by[key]} changes {key} too; run them one at a time"
                    )
