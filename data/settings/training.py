"""Settings of training and its record."""

from .section import Section


class Training(Section):
    seed: int = 0
    """The same seed and log give the same models."""
