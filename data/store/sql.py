"""The few things that SQLite and PostgreSQL spell differently."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import orjson
from sqlalchemy import Boolean, ColumnElement, CompoundSelect, Connection, Dialect, Select, Table, bindparam
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType, TypeDecorator

_ROWS_A_STATEMENT = 100

Query = Select[*tuple[Any, ...]] | CompoundSelect[*tuple[Any, ...]]


class _List(TypeDecorator[Sequence[Any]]):
    impl = NullType
    cache_ok = True

    def process_bind_param(self, value: Sequence[Any] | None, dialect: Dialect) -> Any:
        values = list(value or ())
        return orjson.dumps(values).decode() if dialect.name == "sqlite" else values


class _Among(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True
    _is_implicitly_boolean = True  # or SQLite would be sent `(…) = 1`, and use no index


class _AmongPairs(_Among):
    inherit_cache = True


def among(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """`column IN :name`, for a Python list of any length: one parameter, so one cached statement."""
    return _Among(column, bindparam(name, type_=_List()))


def among_pairs(first: ColumnElement[int], second: ColumnElement[int], name: str) -> ColumnElement[bool]:
    """Like `among`, for pairs packed as `first << 32 | second`."""
    return _AmongPairs(first, second, bindparam(name, type_=_List()))


@compiles(_Among)
def _among(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"


@compiles(_AmongPairs)
def _among_pairs(element: _AmongPairs, compiler: SQLCompiler, **options: Any) -> str:
    first, second, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        # The casts give both columns an affinity, without which SQLite seeks by the first alone.
        parts = "CAST(value >> 32 AS INTEGER), CAST(value & 4294967295 AS INTEGER)"
        return f"({first}, {second}) IN (SELECT {parts} FROM json_each({values}))"
    parts = "(value >> 32)::int, (value & 4294967295)::int"
    return f"({first}, {second}) IN (SELECT {parts} FROM unnest({values}::bigint[]) AS value)"


def fetch(connection: Connection, query: Query, **parameters: Any) -> Sequence[Any]:
    """The rows of a module's constant query, as tuples in which a boolean may be 0 or 1.

    For the request path: on SQLite, SQLAlchemy's own work would cost more than the query's.
    """
    if connection.dialect.name != "sqlite":
        return connection.execute(query, parameters).all()
    text, constants, lists = _for_sqlite(query)
    for name in lists:
        parameters[name] = orjson.dumps(list(parameters[name])).decode()
    driver: Any = connection.connection.driver_connection
    return driver.execute(text, constants | parameters).fetchall()


@cache
def _for_sqlite(query: Query) -> tuple[str, dict[str, Any], list[str]]:
    compiled = query.compile(dialect=sqlite.dialect(paramstyle="named"))
    binds = compiled.bind_names.items()
    constants = {name: bind.value for bind, name in binds if not bind.required}
    return str(compiled), constants, [name for bind, name in binds if isinstance(bind.type, _List)]


def upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def insert_rows(
    connection: Connection, table: Table, columns: Sequence[str], rows: Sequence[Sequence[Any]]
) -> None:
    """Insert tuples by the engine's fastest way, which on PostgreSQL is COPY. Call it in a transaction."""
    if not rows:
        return
    target = f"{table.name} ({', '.join(columns)})"
    if connection.dialect.name != "sqlite":
        driver: Any = connection.connection.driver_connection
        with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        return
    whole = len(rows) - len(rows) % _ROWS_A_STATEMENT
    if whole:
        _insert_packed(connection, target, rows[:whole])
    if rest := rows[whole:]:
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({', '.join('?' * len(columns))})", rest)  # pyright: ignore[reportArgumentType]


def _insert_packed(connection: Connection, target: str, rows: Sequence[Sequence[Any]]) -> None:
    """SQLite's driver pays for each statement and each value, so rows share one, which spells constants."""
    marks, bound = [], []
    for column in zip(*rows, strict=True):
        first = column[0]
        if bound and isinstance(first, int | None) and column.count(first) == len(column):
            marks.append("NULL" if first is None else f"{first:d}")
        else:
            marks.append("?")
            bound.append(column)
    values = ", ".join([f"({', '.join(marks)})"] * _ROWS_A_STATEMENT)
    cells = chain.from_iterable(zip(*bound, strict=True))
    packs = list(zip(*[cells] * (_ROWS_A_STATEMENT * len(bound)), strict=True))
    # Without OR FAIL, SQLite would copy each page that a statement touches, to undo that statement alone.
    connection.exec_driver_sql(f"INSERT OR FAIL INTO {target} VALUES {values}", packs)
