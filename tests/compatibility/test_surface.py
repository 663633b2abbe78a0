"""The public surface has all that each release had. It may have more."""

import json
from functools import cache

import pytest

from compatibility import surface
from compatibility.homes import RELEASES, archive_of, unpack
from compatibility.schemas import fields, input_breaks, output_breaks


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    """Reads a part of today's surface, once for all the releases."""

    @cache
    def read(part):
        home = unpack(archive_of(RELEASES[-1], "trained", "sqlite"), tmp_path_factory.mktemp(part))
        return surface.PARTS[part](home.path)

    return read


@pytest.fixture
def recorded(release):
    return json.loads((release / "surface.json").read_text())


def assert_none(breaks):
    breaks = list(breaks)
    assert not breaks, "programs written for the release would break:\n" + "\n".join(breaks)


@pytest.mark.parametrize("part", surface.INPUTS)
def test_what_the_release_took_is_still_taken_with_the_same_defaults(part, current, recorded):
    assert_none(input_breaks(recorded[part], current(part)))


@pytest.mark.parametrize("part", surface.OUTPUTS)
def test_what_the_release_gave_is_still_given_with_the_same_types(part, current, recorded):
    assert_none(output_breaks(recorded[part], current(part)))


@pytest.mark.parametrize("part", surface.NAMES)
def test_every_released_name_is_still_there(part, current, recorded):
    assert_none(f"{name} is missing" for name in recorded[part] if name not in current(part))


def body(required=(), **properties):
    return fields({"type": "object", "properties": properties, "required": required}, {}, "body")


SIZE = {"type": "integer", "maximum": 10}
KIND = {"type": "string", "enum": ["a", "b"]}


@pytest.mark.parametrize(
    ("current", "breaks"),
    [
        (body(size={"type": "number", "maximum": 20}, kind={"type": "string"}, more=SIZE), []),
        (body(size=SIZE), ["body.kind is missing"]),
        (body(size=SIZE | {"maximum": 5}, kind=KIND), ["body.size had the maximum 10, and has 5"]),
        (body(size=SIZE | {"minimum": 1}, kind=KIND), ["body.size had the minimum None, and has 1"]),
        (body(size=SIZE, kind=KIND | {"enum": ["a"]}), ["body.kind no longer takes ['b']"]),
        (body(size={"type": "string"}, kind=KIND), ["body.size no longer takes ['integer']"]),
        (body(["size"], size=SIZE, kind=KIND), ["body.size has become required"]),
        (body(["more"], size=SIZE, kind=KIND, more=SIZE), ["body.more is new, and required"]),
    ],
)
def test_an_input_may_widen_but_not_narrow(current, breaks):
    assert list(input_breaks(body(size=SIZE, kind=KIND), current)) == breaks


@pytest.mark.parametrize(
    ("current", "breaks"),
    [
        (body(["size", "kind"], size=SIZE, kind=KIND), []),
        (body(), ["body.size is missing"]),
        (body(size=SIZE), ["body.size may now be absent"]),
        (body(["size"], size={"anyOf": [SIZE, {"type": "null"}]}), ["body.size may now be ['null']"]),
    ],
)
def test_an_output_may_gain_fields_but_not_promise_less(current, breaks):
    assert list(output_breaks(body(["size"], size=SIZE), current)) == breaks
