"""Cursors: a few numbers, signed together with whose they are, which they do not reveal."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import Any

import orjson

from ..data.errors import FeedloomError

Owner = Sequence[str | None]
"""The feed, the viewer's id, and whatever else a cursor is good for."""


class Cursors:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def sign(self, owner: Owner, place: Sequence[Any]) -> str:
        return self._signed(owner, _text(orjson.dumps(list(place))))

    def read(self, owner: Owner, cursor: str) -> list[Any]:
        body = cursor.partition(".")[0]
        if not cursor.isascii() or not hmac.compare_digest(cursor, self._signed(owner, body)):
            raise FeedloomError(
                "the cursor is garbled, or is another viewer's or feed's; "
                "send it as it came, or leave it out for the first page",
                "invalid_cursor",
            )
        return orjson.loads(urlsafe_b64decode(body + "=="))

    def _signed(self, owner: Owner, body: str) -> str:
        return f"{body}.{_text(hmac.digest(self._secret, orjson.dumps([*owner, body]), 'sha256')[:18])}"


def _text(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()
