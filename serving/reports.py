"""Experiment reports, which training writes and the console shows."""

from collections.abc import Mapping
from typing import Any

import orjson
from sqlalchemy import Connection, select

from ..data.store.database import Store
from ..data.store.schema.serving import reports
from ..data.store.sql import upsert
from ..data.times import format_time, wall_clock


def save_report(store: Store, name: str, report: Mapping[str, Any]) -> None:
    """It replaces the last one of that name."""
    encoded = orjson.dumps(report, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    row = {"created_at": wall_clock(), "report": encoded}
    with store.transaction() as connection:
        new = upsert(connection, reports).values(name=name, **row)
        connection.execute(new.on_conflict_do_update(index_elements=["name"], set_=row))


def load_reports(connection: Connection, limit: int = 20) -> list[dict[str, Any]]:
    """Newest first."""
    rows = connection.execute(select(reports).order_by(reports.c.created_at.desc()).limit(limit))
    return [
        {"name": name, "created_at": format_time(created_at), "report": orjson.loads(report)}
        for name, created_at, report in rows
    ]
