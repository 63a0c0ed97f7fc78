"""The version of the database's tables: checking it, and upgrading it with Alembic."""

import threading

from fleet.errors import UnavailableError
from fleet.store.database import Database, lock

SCHEMA_VERSION = "0005"
"""The newest migration. It is stated here because importing Alembic would slow every command."""

_VERSION_TABLE = "SELECT to_regclass('tokenmill_version')"
_STORED_VERSION = "SELECT max(version_num) FROM tokenmill_version"

# Alembic keeps the migration in progress in global variables, so a process can run only one at a time.
_alembic_lock = threading.Lock()


def read_schema_version(db: Database) -> str | None:
    """The database's version, or None if it has no tables yet. A version from a newer Tokenmill is an error."""
    (version_table,) = db.column(_VERSION_TABLE)
    if not version_table:
        return None
    stored: list[str | None] = db.column(_STORED_VERSION)
    (version,) = stored
    if version and version > SCHEMA_VERSION:
        message = "The database belongs to a newer version of Tokenmill. Upgrade this installation."
        raise UnavailableError(message, code="schema_too_new")
    return version


def require_current_schema(db: Database) -> None:
    if read_schema_version(db) != SCHEMA_VERSION:
        message = "The database lacks the tables that this version of Tokenmill needs. Run `fleet migrate`."
        raise UnavailableError(message, code="schema_outdated")


def migrate_schema(db: Database, version: str = SCHEMA_VERSION) -> None:
    """Create the tables, or upgrade them. If several processes try at once, one does it and the others wait."""
    with _alembic_lock:
        from importlib import resources

        from alembic import command
        from alembic.config import Config

        folder = str(resources.files("migrations"))
        config = Config()
        config.set_main_option("script_location", folder.replace("%", "%%"))
        with db.transaction() as connection:
            lock(connection, "migrate")
            read_schema_version(db)  # This refuses a newer schema.
            config.attributes["connection"] = connection
            command.upgrade(config, version)
