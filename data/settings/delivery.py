"""Settings of the write path."""

from pydantic import PositiveInt

from .section import Section


class Fanout(Section):
    celebrity_threshold: PositiveInt = 10_000
    """Authors with more followers than this are merged on read, not pushed."""
    timeline_cap: PositiveInt = 800
    """The most entries in a timeline. Older ones are read from SQL."""
