"""Sharing a database with other applications."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from fleet.errors import UnavailableError
from fleet.store.database import Database
from fleet.store.runs import find_run
from fleet.store.schema_version import migrate_schema, require_current_schema
from tests.harness import Site
from tests.worker.scripted import store_chunks

THEIR_TABLES = """
    CREATE TABLE jobs AS SELECT 'theirs' AS what; CREATE TABLE runs AS TABLE jobs; CREATE TABLE workers AS TABLE jobs;
    CREATE TABLE alembic_version AS SELECT 'f00d' AS version_num
"""
_numbers = itertools.count()


class SharedDatabase:
    """A new database, and a new role that at first may only connect to it."""

    def __init__(self, pair, options=""):
        self.name = f"app{next(_numbers)}"
        pair.sql(f"CREATE ROLE {self.name} LOGIN")
        pair.sql(f"CREATE DATABASE {self.name} {options}")
        self._owner_url = pair.url.replace("/postgres", f"/{self.name}")
        self.url = self._owner_url.replace("tokenmill@", f"{self.name}@")

    def sql(self, statement):
        """Run a statement as the superuser, with {name} for the name of the database and of the role."""
        with psycopg.connect(self._owner_url, autocommit=True, options="-csearch_path=public") as connection:
            cursor = connection.execute(statement.format(name=self.name))
            return cursor.fetchall() if cursor.description else None

    def migrate(self, query="", **version):
        with closing(Database(self.url + query)) as db:
            migrate_schema(db, **version)

    def schemas_with_our_tables(self):
        return [name for (name,) in self.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'chunks' ORDER BY 1")]

    def check_that_it_stores_a_run(self, query=""):
        with closing(Database(self.url + query)) as db:
            require_current_schema(db)
            assert store_chunks(db, "ab") == find_run(db, "run")


IN_PUBLIC = "GRANT CREATE ON SCHEMA public TO {name};"
NEW_SCHEMAS = "GRANT CREATE ON DATABASE {name} TO {name};"


@pytest.fixture
def shared(postgres_pair):
    return SharedDatabase(postgres_pair)


@pytest.mark.parametrize(
    ("setup", "schema"),
    [
        (IN_PUBLIC + NEW_SCHEMAS, "public"),
        (IN_PUBLIC + NEW_SCHEMAS + "CREATE TABLE invoices ()", "tokenmill"),
        (IN_PUBLIC + "CREATE TABLE invoices ()", "public"),
        (NEW_SCHEMAS, "tokenmill"),
        ("CREATE SCHEMA tokenmill AUTHORIZATION {name};" + THEIR_TABLES, "tokenmill"),
    ],
)
def test_new_tables_go_where_the_role_may_create_them_and_others_are_not_disturbed(shared, setup, schema):
    shared.sql(setup)
    shared.migrate()
    assert shared.schemas_with_our_tables() == [schema]
    shared.check_that_it_stores_a_run()


def test_another_applications_tables_of_the_same_names_are_left_alone(shared, tmp_path):
    shared.sql(IN_PUBLIC + NEW_SCHEMAS + THEIR_TABLES)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: shared.migrate(version="0001"), range(2)))
    site = Site(tmp_path, DATABASE_URL=shared.url, REDIS_URL=f"unix://{tmp_path}/unused")
    assert "in the schema tokenmill" in site.run("fleet", "migrate").stderr
    shared.check_that_it_stores_a_run()
    assert shared.sql("TABLE jobs UNION ALL TABLE runs UNION ALL TABLE workers") == [("theirs",)] * 3
    assert shared.sql("TABLE alembic_version") == [("f00d",)]


def test_tables_in_the_default_schema_stay_there_when_others_have_moved_in(shared):
    shared.sql(IN_PUBLIC + NEW_SCHEMAS)
    shared.migrate(version="0001")
    shared.sql("CREATE TABLE invoices (); CREATE SCHEMA tokenmill AUTHORIZATION {name}")
    shared.migrate()
    assert shared.schemas_with_our_tables() == ["public"]
    shared.check_that_it_stores_a_run()


def test_a_search_path_in_the_url_chooses_the_schema_even_beside_another_fleet(shared):
    shared.sql(NEW_SCHEMAS + "CREATE SCHEMA second AUTHORIZATION {name}")
    shared.migrate()
    shared.migrate("?options=-csearch_path%3Dsecond")
    assert shared.schemas_with_our_tables() == ["second", "tokenmill"]
    shared.check_that_it_stores_a_run("?options=-csearch_path%3Dsecond")
    assert not shared.sql("TABLE tokenmill.runs")


@pytest.mark.parametrize("setup", ["SELECT", IN_PUBLIC + THEIR_TABLES, "CREATE SCHEMA tokenmill"])
def test_a_role_without_the_right_is_told_a_statement_that_helps(shared, setup):
    shared.sql(setup)
    with pytest.raises(UnavailableError) as raised:
        shared.migrate()
    assert raised.value.code == "database_permission_denied"
    _, remedy, *_ = str(raised.value).split("`")
    shared.sql(remedy)
    shared.migrate()
    shared.check_that_it_stores_a_run()


def test_a_missing_right_on_a_table_is_named(shared):
    shared.sql(NEW_SCHEMAS)
    shared.migrate()
    shared.sql("REVOKE ALL ON tokenmill.tokenmill_version FROM {name}")
    with pytest.raises(UnavailableError, match="tokenmill_version") as raised:
        shared.check_that_it_stores_a_run()
    assert raised.value.code == "database_permission_denied"


def test_a_taken_name_that_cannot_be_avoided_is_named_and_nothing_is_created(shared):
    shared.sql("CREATE SCHEMA tokenmill AUTHORIZATION {name}; CREATE TABLE tokenmill.workers ()")
    with pytest.raises(UnavailableError, match='"workers"') as raised:
        shared.migrate()
    assert raised.value.code == "table_name_taken"
    assert not shared.schemas_with_our_tables()


def test_a_database_that_cannot_store_all_text_is_refused(postgres_pair):
    latin = SharedDatabase(postgres_pair, "ENCODING 'LATIN1' TEMPLATE template0")
    latin.sql(IN_PUBLIC)
    with pytest.raises(UnavailableError, match="LATIN1") as raised:
        latin.migrate()
    assert raised.value.code == "database_encoding"
