"""The one vocabulary of the API and of imports."""

import unicodedata
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from .errors import FeedloomError, describe
from .ids import MAX_ID_BYTES, parse_id
from .times import parse_time

MAX_TEXT = 100_000
MAX_LIST = 100
MAX_NAME = 200
MAX_EMBEDDING = 4096


def _not_blank(word: str) -> str:
    if not fold_case(word):
        raise ValueError("a muted word cannot be blank")
    return word


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _one_complaint(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("expected a finite number, text of up to 1,000 characters, true or false") from None


def _digits(value: object) -> object:
    return str(value) if type(value) is int else value


def fold_case(text: str) -> str:
    """One spelling for all letter cases, widths and spacings."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


Id = Annotated[
    str,
    PlainValidator(parse_id),
    WithJsonSchema(
        {"anyOf": [{"type": "string", "minLength": 1, "maxLength": MAX_ID_BYTES}, {"type": "integer"}]}
    ),
]
Time = Annotated[
    int,
    PlainValidator(parse_time),
    WithJsonSchema({"anyOf": [{"type": "string", "format": "date-time"}, {"type": "number", "minimum": 0}]}),
]
Name = Annotated[
    str, Field(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00-\x1f]*$"), BeforeValidator(_digits)
]
Names = Annotated[list[Name], Field(max_length=MAX_LIST)]
Number = Annotated[float, Field(strict=True, ge=-1e30, le=1e30)]
Attribute = Annotated[
    StrictBool | Number | Annotated[str, Field(max_length=1000)] | None, WrapValidator(_one_complaint)
]
Attributes = Annotated[dict[Name, Attribute], Field(max_length=MAX_LIST)]


class _Event(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    at: Time | None = None


class Content(_Event):
    text: Annotated[str, Field(max_length=MAX_TEXT)] | None = None
    media_ids: Annotated[list[Id], Field(max_length=MAX_LIST)] | None = None
    tags: Names | None = None
    lang: Name | None = None
    labels: Names | None = None
    visibility: Literal["public", "unlisted", "followers"] | None = None
    hidden: StrictBool | None = None
    attributes: Attributes | None = None
    embedding: Annotated[list[Number], Field(max_length=MAX_EMBEDDING)] | None = None


class NewPost(Content):
    """A post as its author sends it. With no `post_id`, the writer mints one."""

    post_id: Id | None = None
    reply_to: Id | None = None
    quote_of: Id | None = None
    repost_of: Id | None = None

    @model_validator(mode="after")
    def _links_elsewhere(self) -> Self:
        if self.post_id is not None and self.post_id in (self.reply_to, self.quote_of, self.repost_of):
            raise ValueError("a post cannot reply to, quote or repost itself")
        return self


class AuthoredPost(NewPost):
    type: Literal["post"] = "post"
    author_id: Id


class Post(AuthoredPost):
    post_id: Id  # pyright: ignore[reportGeneralTypeIssues, reportIncompatibleVariableOverride]


class EditPost(Content):
    type: Literal["edit_post"] = "edit_post"
    post_id: Id


class DeletePost(_Event):
    type: Literal["delete_post"] = "delete_post"
    post_id: Id


class Relation(_Event):
    type: Literal["follow", "unfollow", "block", "unblock", "unmute"]
    user_id: Id
    target_id: Id


class Mute(_Event):
    type: Literal["mute"] = "mute"
    user_id: Id
    target_id: Id
    until: Time | None = None


class UnmuteWord(_Event):
    type: Literal["unmute_word"] = "unmute_word"
    user_id: Id
    word: Annotated[Name, AfterValidator(_not_blank)]


class MuteWord(_Event):
    type: Literal["mute_word"] = "mute_word"
    user_id: Id
    word: Annotated[Name, AfterValidator(_not_blank)]
    until: Time | None = None


class Action(_Event):
    type: Literal["action", "undo_action"] = "action"
    user_id: Id
    post_id: Id
    action: Name
    value: Number | None = None
    surface: Name | None = None
    request_id: Name | None = None
    position: Annotated[int, Field(ge=0, le=1_000_000), BeforeValidator(_no_bool)] | None = None


class User(_Event):
    type: Literal["user"] = "user"
    user_id: Id
    status: Literal["active", "suspended"] | None = None
    private: StrictBool | None = None
    discoverable: StrictBool | None = None
    langs: Names | None = None
    interests: Names | None = None
    attributes: Attributes | None = None


class EraseUser(_Event):
    type: Literal["erase_user"] = "erase_user"
    user_id: Id


_Others = EditPost | DeletePost | Relation | Mute | MuteWord | UnmuteWord | Action | User | EraseUser
Event = AuthoredPost | _Others
"""What the writer takes."""
SentEvent = Annotated[Post | _Others, Field(discriminator="type")]
"""What clients and files send: a post has its id."""

CONTENT_FIELDS = frozenset(Content.model_fields) - {"at"}
PROFILE_FIELDS = frozenset(User.model_fields) - {"at", "type", "user_id"}

_validate = TypeAdapter(SentEvent).validator.validate_python


def parse_event(raw: Any) -> Event:
    try:
        return _validate(raw)
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False)
        if errors[0]["type"] == "union_tag_not_found":
            raise FeedloomError("type: an event needs one, such as post, follow or action") from None
        if errors[0]["type"] == "union_tag_invalid":
            types = errors[0].get("ctx", {})["expected_tags"].replace("'", "")
            raise FeedloomError(f"type: give one of {types}. A like or a click has the type action") from None
        raise FeedloomError(describe(errors, skip=1)) from None
