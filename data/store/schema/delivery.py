"""What fan-out has yet to do, and what it has done."""

from sqlalchemy import BigInteger, Column, Integer, Table

from .core import metadata

# A row from the commit of a post until its fan-out is done. With no `post`, `author` was erased.
outbox = Table(
    "outbox",
    metadata,
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("author", Integer, nullable=False),
    Column("post", Integer),
    Column("snowflake", BigInteger),
    Column("committed_at", BigInteger, nullable=False),  # by the wall clock
)
