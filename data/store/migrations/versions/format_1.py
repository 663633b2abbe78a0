"""The first storage format. A released migration never changes: add another."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

_ROW_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "authors",
        sa.Column("author", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("pulled", sa.Boolean, nullable=False),
        sa.Column("unpushed_seq", sa.BigInteger, nullable=False),
        sa.Column("followers", sa.Integer, nullable=False),
        sa.Column("active_share", sa.Double, nullable=False),
        sa.Column("daily_posts", sa.Double, nullable=False),
        sa.Column("posted_at", sa.BigInteger, nullable=False),
        sa.Column("busy_until", sa.BigInteger, nullable=False),
        sa.Column("posts", sa.BigInteger, nullable=False),
        sa.Column("writes", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("author"),
    )
    op.create_table(
        "bodies",
        sa.Column("seq", _ROW_KEY, autoincrement=False, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_table(
        "buckets",
        sa.Column("bucket", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("stamp", sa.BigInteger, nullable=False),
        sa.Column("misses", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("bucket"),
    )
    op.create_table(
        "bundles",
        sa.Column("version", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("manifest", sa.Text, nullable=False),
        sa.Column("archive", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("version"),
    )
    op.create_table(
        "census",
        sa.Column("generation", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("threshold", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("generation"),
    )
    op.create_table(
        "chores",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("due_at", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "head",
        sa.Column("id", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("home_id", sa.Text, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("users", sa.Integer, nullable=False),
        sa.Column("posts", sa.Integer, nullable=False),
        sa.Column("newest_at", sa.BigInteger, nullable=False),
        sa.Column("arrived_at", sa.BigInteger, nullable=False),
        sa.Column("erasure_keys", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "keys",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("scope", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("revoked_at", sa.BigInteger),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
    )
    op.create_table(
        "log",
        sa.Column("seq", _ROW_KEY, autoincrement=False, nullable=False),
        sa.Column("kind", sa.SmallInteger, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("known_at", sa.BigInteger, nullable=False),
        sa.Column("actor", sa.Integer, nullable=False),
        sa.Column("target", sa.Integer, nullable=False),
        sa.Column("undo", sa.SmallInteger, nullable=False),
        sa.Column("action", sa.Integer, nullable=False),
        sa.Column("change", sa.SmallInteger, nullable=False),
        sa.Column("live_change", sa.SmallInteger, nullable=False),
        sa.Column("via", sa.Integer, nullable=False),
        sa.Column("surface", sa.Integer, nullable=False),
        sa.Column("value", sa.Double),
        sa.Column("position", sa.Integer),
        sa.Column("request_id", sa.Text),
        sa.Column("until", sa.BigInteger),
        sa.Column("sent_at", sa.BigInteger),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index("log_by_actor", "log", ["actor", "target", "kind", "change"])
    op.create_index("log_by_target", "log", ["target", "kind"])
    op.create_table(
        "names",
        sa.Column("id", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "outbox",
        sa.Column("seq", sa.BigInteger, autoincrement=False, nullable=False),
        sa.Column("first_reader", sa.Integer, server_default="0", autoincrement=False, nullable=False),
        sa.Column("last_reader", sa.Integer, server_default="2147483647", nullable=False),
        sa.Column("author", sa.Integer, nullable=False),
        sa.Column("post", sa.Integer),
        sa.Column("snowflake", sa.BigInteger),
        sa.Column("committed_at", sa.BigInteger, nullable=False),
        sa.Column("due_at", sa.BigInteger, server_default="0"),
        sa.Column("failures", sa.Integer, server_default="0", nullable=False),
        sa.Column("error", sa.Text),
        sa.PrimaryKeyConstraint("seq", "first_reader"),
        sqlite_with_rowid=False,
    )
    op.create_index("outbox_by_author", "outbox", ["author"])
    op.create_index("outbox_by_due", "outbox", ["due_at", "seq"])
    op.create_table(
        "posts",
        sa.Column("id", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("public_id", sa.Text, nullable=False),
        sa.Column("snowflake", sa.BigInteger),
        sa.Column("author", sa.Integer),
        sa.Column("at", sa.BigInteger),
        sa.Column("seq", sa.BigInteger),
        sa.Column("version", sa.BigInteger),
        sa.Column("reply_to", sa.Integer),
        sa.Column("quote_of", sa.Integer),
        sa.Column("repost_of", sa.Integer),
        sa.Column("original", sa.Integer),
        sa.Column("deleted", sa.Boolean, nullable=False),
        sa.Column("content", sa.Text),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("public_id"),
        sa.UniqueConstraint("snowflake"),
    )
    op.create_index("posts_by_arrival", "posts", ["author", "seq"])
    op.create_index("posts_by_author", "posts", ["author", "snowflake"])
    op.create_index(
        "posts_by_original",
        "posts",
        ["original", "author"],
        sqlite_where=sa.text("original IS NOT NULL"),
        postgresql_where=sa.text("original IS NOT NULL"),
    )
    op.create_table(
        "promotions",
        sa.Column("id", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "relations",
        sa.Column("actor", sa.Integer, nullable=False),
        sa.Column("kind", sa.SmallInteger, nullable=False),
        sa.Column("target", sa.Integer, nullable=False),
        sa.Column("until", sa.BigInteger),
        sa.Column("word", sa.Text),
        sa.PrimaryKeyConstraint("actor", "kind", "target"),
        sqlite_with_rowid=False,
    )
    op.create_index("relations_by_target", "relations", ["target", "kind", "actor"])
    op.create_table(
        "reports",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("report", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "scrolls",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("part", sa.Text, nullable=False),
        sa.Column("viewer", sa.Integer, nullable=False),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
        sa.Column("value", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("id", "part"),
    )
    op.create_index("scrolls_by_expiry", "scrolls", ["expires_at"])
    op.create_index("scrolls_by_viewer", "scrolls", ["viewer", "part", "expires_at"])
    op.create_table(
        "secrets",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "served",
        sa.Column("request_id", sa.Text, nullable=False),
        sa.Column("viewer", sa.Integer, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("feed", sa.Text, nullable=False),
        sa.Column("surface", sa.Text),
        sa.Column("ranked_seq", sa.BigInteger),
        sa.Column("ranked_at", sa.BigInteger),
        sa.Column("model", sa.Text),
        sa.Column("ranker", sa.Text),
        sa.Column("variant", sa.Text),
        sa.Column("items", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("request_id"),
    )
    op.create_index("served_by_time", "served", ["at"])
    op.create_index("served_by_viewer", "served", ["viewer", "at"])
    op.create_table(
        "users",
        sa.Column("id", sa.Integer, autoincrement=False, nullable=False),
        sa.Column("public_id", sa.Text, nullable=False),
        sa.Column("suspended", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("private", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("discoverable", sa.Boolean, server_default=sa.text("true"), nullable=False),
        sa.Column("follows_seq", sa.BigInteger, server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("public_id"),
    )
    op.create_table(
        "vectors",
        sa.Column("seq", sa.BigInteger, autoincrement=False, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("vector", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("seq", "model"),
    )
