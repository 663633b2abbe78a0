"""Every table. A change here needs a migration: see docs/storage.md."""

from . import delivery, registry, serving
from .core import metadata

__all__ = ["delivery", "metadata", "registry", "serving"]
