import subprocess
import sys
from importlib import resources

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from fleet.errors import UnavailableError
from fleet.store.database import SCHEMA_VERSION
from fleet.store.schema import metadata


def test_the_migrations_produce_the_declared_schema(fleet):
    with fleet.db.transaction() as connection:
        options = {"version_table": "tokenmill_version", "compare_server_default": True}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []


def test_the_stated_version_is_the_newest_migration():
    assert ScriptDirectory(str(resources.files("migrations"))).get_current_head() == SCHEMA_VERSION


def test_a_newer_schema_is_refused(fleet, idle):
    idle.sql("UPDATE tokenmill_version SET version_num = '9999'")
    try:
        with pytest.raises(UnavailableError, match="newer"):
            fleet.db.migrate()
    finally:
        idle.sql("UPDATE tokenmill_version SET version_num = %s", SCHEMA_VERSION)


def test_the_producer_starts_without_its_slow_imports():
    script = "import sys, producer.cli; print(*{'alembic', 'celery', 'pydantic', 'redis', 'torch'} & set(sys.modules))"
    script += "; print(*{'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
