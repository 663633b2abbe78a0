"""From a file's rows to events as they would be sent."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from ..errors import FeedloomError
from . import cells
from .columns import ATTRIBUTE, EVENTS, SHAPES, Columns
from .delimited import delimited_rows, find_header
from .files import Row, Source, json_rows, parquet_rows
from .options import Options

_TIMES = ("at", "until", "known_at")
_RETYPED_ID = re.compile(r"\d+\.0|\d\.\d+[eE]\+\d\d")
_LEADING_ZERO = re.compile(r"0\d")

Plan = list[tuple[int, str, str, cells.Reader]]
"""For each column that counts: its position, its name, its field and its reader."""


class Table:
    """Checks a file's columns when it is made, so that a wrong file stops an import before it stores."""

    def __init__(
        self, source: Source, columns: Columns, options: Options, note: Callable[[str], None]
    ) -> None:
        self.source = source
        self.attribute_types: Mapping[str, str] = {}
        self._kind, self._types = source.kind, SHAPES[source.kind].types
        self._columns = columns
        self._decimal = options.decimal
        self._readers = cells.readers(options)
        self._note = lambda message: note(f"{source.path}: {message}")
        self._fields = lru_cache(256)(lambda names: columns.fields(source.kind, names))
        self._plan = lru_cache(256)(self._new_plan)
        self._header = None
        if source.format == "delimited":
            self._header = find_header(source, lambda name: columns.field(source.kind, name))
            if self._header:
                columns.check(source.kind, self._header.names)
        elif source.format == "parquet":
            next(self._rows(), None)
        elif source.kind != "events":
            rows = [list(row) for *_, row in islice(self._rows(), 100) if type(row) is dict]
            if rows and not any("type" in names for names in rows):
                columns.check(
                    source.kind,
                    list(
                        {
                            columns.field(source.kind, name) or name: name for names in rows for name in names
                        }.values()
                    ),
                )

    def events(self) -> Iterator[Row]:
        plan = self._plan(tuple(self._header.names)) if self._header else []
        sample = 1000
        for line, size, row in self._rows():
            try:
                if type(row) is list:
                    row = self._from_cells(row, plan)
                    if (sample := sample - 1) > 0:
                        self._doubt(row)
                elif type(row) is dict:
                    row = self._from_object(row)
            except FeedloomError as error:
                row = error
            yield line, size, row

    def attribute_values(self) -> Iterator[tuple[str, str]]:
        """Each attribute column's name, with the type that each of its values suggests."""
        names = tuple(self._header.names) if self._header else ()
        if "attributes" not in SHAPES[self._kind].fields or (self.source.format, self._kind) == (
            "json",
            "events",
        ):
            return
        if self._header and not any(field.startswith(ATTRIBUTE) for field in self._fields(names)):
            return
        with suppress(FeedloomError):  # `events` will meet it too
            for *_, row in self._rows():
                if isinstance(row, FeedloomError):
                    continue
                fields, values = (
                    (self._fields(names), row) if names else (self._fields(tuple(row)), row.values())
                )
                for field, value in zip(fields, values, strict=False):
                    if field.startswith(ATTRIBUTE) and (type := self._suggested(value)):
                        yield field.removeprefix(ATTRIBUTE), type

    def _suggested(self, value: Any) -> str | None:
        value = value.strip() if isinstance(value, str) else value
        if value is None or cells.is_missing(value):
            return None
        if str(value).lower() in ("true", "false"):
            return "boolean"
        if isinstance(value, str) and (not self._header or _LEADING_ZERO.match(value)):
            return "category"
        try:
            return (
                "number" if isinstance(cells.read_number(value, self._decimal), int | float) else "category"
            )
        except ValueError as error:
            return "number" if isinstance(error, cells.AmbiguousNumber) else "category"

    def _rows(self) -> Iterator[Row]:
        if self.source.format == "json":
            return json_rows(self.source)
        if self.source.format == "parquet":
            return parquet_rows(self.source, self._wanted)
        return delimited_rows(self.source, self._header) if self._header else iter(())

    def _wanted(self, names: list[str]) -> list[str]:
        self._columns.check(self._kind, names)
        return [name for _, name, *_ in self._new_plan(names)]

    def _new_plan(self, names: Sequence[str]) -> Plan:
        plan = []
        for position, (name, field) in enumerate(zip(names, self._fields(tuple(names)), strict=True)):
            if field:
                type = self.attribute_types.get(field.removeprefix(ATTRIBUTE), "category")
                plan.append((position, name, field, self._readers[type if "." in field else field]))
            elif name:
                self._note(f"ignored column {name[:80]!r}")
        return plan

    def _from_object(self, row: dict[str, Any]) -> dict[str, Any]:
        type = row.get("type")
        if self.source.format != "json" or (self._kind != "events" and type not in EVENTS.types):
            return self._from_cells(list(row.values()), self._plan(tuple(row)))
        if self._kind != "events" and type in self._types:
            cleared = {name: None for name in row.keys() & SHAPES[self._kind].fields if row[name] is None}
            return cleared | self._from_cells(list(row.values()), self._plan(tuple(row)))
        for name in _TIMES:  # an event is as strict as the API, but for the spelling of times
            if row.get(name) is not None:
                try:
                    row[name] = self._readers[name](row[name])
                except ValueError as error:
                    raise FeedloomError(f"{name}: {error}") from None
        return row

    def _from_cells(self, row: list[Any], plan: Plan) -> dict[str, Any]:
        event: dict[str, Any] = {}
        attributes = {}
        padded, width = self._header is not None, len(row)
        for position, name, field, read in plan:
            cell = row[position] if position < width else None
            if padded and cell:
                cell = cell.strip()
            if cell is None or cell == "":
                continue
            try:
                value = read(cell)
            except ValueError as error:
                raise FeedloomError(f"column {name}: {error}") from None
            if value is None:
                continue
            if "." in field:
                attributes[field.removeprefix(ATTRIBUTE)] = value
            else:
                event[field] = value
        if attributes:
            event["attributes"] = event.get("attributes", {}) | attributes
        if "type" not in event and self._kind != "events":
            event["type"] = "mute_word" if "word" in event else self._types[0]
        elif event.get("type") not in self._types:
            raise FeedloomError(
                f"column type: expected one of {', '.join(self._types)}; "
                "if the column means something else, ignore it with --map type="
            )
        return event

    def _doubt(self, event: dict[str, Any]) -> None:
        """What is valid, but more often the work of a spreadsheet."""
        for field, value in event.items():
            if field.endswith(("_id", "_to", "_of")) and _RETYPED_ID.fullmatch(value):
                self._note(f"some ids in {field} look like floating-point numbers; they are kept as written")
            elif field == "at" and 25_569_000 <= value < 73_000_000:
                self._note(
                    "some times look like spreadsheet day numbers; they are read as epoch seconds, in 1970"
                )


def type_attributes(
    tables: Sequence[Table], declared: Mapping[str, str], note: Callable[[str], None]
) -> None:
    """One type for each attribute, from all its values in all the tables, unless it is declared."""
    suggested: dict[str, set[str]] = {}
    for table in tables:
        for name, type in table.attribute_values():
            if name not in declared and (name in suggested or len(suggested) < 10_000):
                suggested.setdefault(name, set()).add(type)
    types = {name: found.pop() if len(found) == 1 else "category" for name, found in suggested.items()}
    for name, type in types.items():
        note(f"attributes.{name[:80]} is read as a {type}")
    for table in tables:
        table.attribute_types = {**types, **declared}
