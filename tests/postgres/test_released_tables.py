"""Database dumps from each release load completely, and continue."""

import subprocess

import pytest

import leviath_persistence as lp
from leviath_persistence.postgres import PostgresRunStore
from support import FIXTURES

pytestmark = pytest.mark.postgres


@pytest.mark.parametrize(
    "dump", sorted(FIXTURES.glob("postgres/*.sql")), ids=lambda path: path.stem
)
def test_dump_matches_directory_of_same_release_and_continues(server, dump):
    psql = server.binary_directory / "psql"
    subprocess.run([psql, "-q", "-v", "ON_ERROR_STOP=1", "-f", dump, server.url], check=True)
    expected = lp.RunStore(FIXTURES / "written" / dump.stem)
    with PostgresRunStore(server.url, schema="release_" + dump.stem.replace(".", "_")) as store:
        store.create_tables()
        assert store.list_runs() == expected.list_runs()
        for run_id in expected.scan().runs:
            points = list(expected.load_journal(run_id).points())
            assert store.load(run_id) == expected.load(run_id)
            assert list(store.load_journal(run_id).points()) == points
        with lp.hold(store, "chat") as chat:
            assert "tea,2" in str(lp.providers.openai.request(chat, store))
            chat.add_user_message("More.")
        assert len(store.load_journal("chat").transcript()) == 7
