"""The first storage format."""

from alembic import op

from feedloom.data.store.schema import metadata

revision = "1"
down_revision = None


def upgrade() -> None:
    metadata.create_all(op.get_bind())
