from alembic import context

# Alembic loads this file by its path, outside the package, so the import cannot be relative.
from feedloom.data.store.schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
context.run_migrations()
