"""Every table. A change here needs a migration: see docs/storage.md."""

from . import delivery, ranking, registry, serving
from .core import metadata

__all__ = ["delivery", "metadata", "ranking", "registry", "serving"]
