"""Ids: the app's own outside, integers inside.

Users and posts are numbered from 1 at their first mention; 0 is nobody. A post also gets a
Snowflake when it arrives, which orders it: 43 bits of milliseconds, then its number's low 20 bits.
"""

import hmac
import re

MAX_ID_BYTES = 512
SEQUENCE_BITS = 20
SEQUENCE_MASK = (1 << SEQUENCE_BITS) - 1
LAST_SNOWFLAKE = (1 << 63) - 1

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_TOMBSTONE = re.compile(r"erased:([0-9a-f]{32}):[0-9a-f]{32}")


def parse_id(value: object) -> str:
    if type(value) is int:
        value = str(value)
    if not isinstance(value, str):
        raise ValueError("an id is a string or an integer")
    if not value:
        raise ValueError("an id cannot be empty")
    if not value.isprintable() and _CONTROL.search(value):
        raise ValueError("an id cannot hold control characters")
    if len(value) > MAX_ID_BYTES // 4 and len(value.encode()) > MAX_ID_BYTES:
        raise ValueError(f"an id is at most {MAX_ID_BYTES} bytes")
    return value


def snowflake(at: int, post: int = 0) -> int:
    """With no `post`, the lowest Snowflake of that millisecond."""
    return max(at, 0) << SEQUENCE_BITS | post & SEQUENCE_MASK


def tombstone(public_id: str, key: str) -> str:
    """What replaces an erased id. It names its key, so it still refuses a resend after an export."""
    return f"erased:{key}:{hmac.digest(key.encode(), public_id.encode(), 'sha256')[:16].hex()}"


def tombstone_key(public_id: str) -> str | None:
    """The key of a tombstone; None for any other id."""
    match = _TOMBSTONE.fullmatch(public_id)
    return match[1] if match else None
