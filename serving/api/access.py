"""Who may call a route. Authenticates a request, and applies its caller's rate limit."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from ...data.errors import FeedloomError
from ..auth.api_keys import PREFIX, ApiKey, digest, require_active_key
from .caller import ApiState, Caller
from .load_shedding import Requester
from .schemas import TextId

_PACE_SECONDS = 0.004  # the requests in a token's flood start this far apart

ViewerParameter = Annotated[TextId | None, Query(description="The acting user, for a server key.")]


@dataclass(frozen=True)
class Access:
    """A route takes a server key with at least this scope, and if `allow_users`, a user's JWT."""

    scope: str
    allow_users: bool


async def authenticate(request: Request, viewer_id: str | None, access: Access) -> Caller:
    """Check the bearer and its rate limit."""
    api_state: ApiState = request.app.state.api_state
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    bearer = bearer.strip()
    if scheme.lower() != "bearer" or not bearer:
        raise FeedloomError(
            "send the header Authorization: Bearer KEY; `feedloom keys create` makes a key", "unauthorized"
        )
    if not bearer.startswith(PREFIX):
        # One token's burst starts a request at a time, so that the event loop serves others in between.
        async with api_state.token_turns.take(bearer):
            await asyncio.sleep(_PACE_SECONDS if api_state.token_turns.is_flooded_by(bearer) else 0)
        await api_state.services.tokens.fetch_key(bearer)
        subject = api_state.services.tokens.subject(bearer)
        api_state.user_rate_limiter.admit(subject)
        if not access.allow_users:
            raise FeedloomError(f"this route needs a server key of scope {access.scope}", "forbidden")
        if viewer_id not in (None, subject):
            raise FeedloomError("a user's token acts only as its subject; leave out viewer", "forbidden")
        return Caller(api_state, request, viewer_id=subject)
    key_digest = digest(bearer)
    key = api_state.known_keys.get(key_digest) or await _look_up_key(api_state, key_digest)
    api_state.key_rate_limiter.admit(key.id)
    caller = Caller(api_state, request, viewer_id=viewer_id, scope=key.scope, key_digest=key_digest)
    caller.require(access.scope, "this route")
    return caller


async def _look_up_key(api_state: ApiState, key_digest: str) -> ApiKey:
    def look_up() -> ApiKey:
        with api_state.services.store.connect() as connection:
            return require_active_key(connection, key_digest)

    # All who are not yet known take turns as one, so that wrong keys cannot fill the pool.
    key = api_state.known_keys[key_digest] = await api_state.reads.run(look_up, Requester())
    return key


def _declare_viewer(viewer: ViewerParameter = None) -> None:
    """Puts `viewer` in each route's OpenAPI description."""


# An endpoint of a `CallerRoute` declares who may call it by giving its `caller` one of these types.
Reads = Annotated[Caller, Access("read", allow_users=True), Depends(_declare_viewer)]
Writes = Annotated[Caller, Access("write", allow_users=True), Depends(_declare_viewer)]
ServerReads = Annotated[Caller, Access("read", allow_users=False), Depends(_declare_viewer)]
Admin = Annotated[Caller, Access("admin", allow_users=False), Depends(_declare_viewer)]
