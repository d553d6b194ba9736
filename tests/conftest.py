import ctypes
import os
import runpy
import shutil
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

import leviath_persistence as lp

if sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"):
    os.environ["UNDER_WINE"] = "1"
    repairs = Path(__file__).parent / "wine"
    runpy.run_path(str(repairs / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = f"{repairs};{os.environ.get('PYTHONPATH', '')}"

from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "support", "releases", "rules", "pages", "command_line", "checkout", "differential"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_stores"):
        kinds = ["directory", pytest.param("postgres", marks=pytest.mark.postgres)]
        metafunc.parametrize("store", kinds, indirect=True)


@pytest.fixture
def store(request, tmp_path):
    if getattr(request, "param", None) == "postgres":
        return request.getfixturevalue("database_store")
    return lp.RunStore(tmp_path / "runs")


@pytest.fixture(scope="session")
def server():
    from postgres_server import PostgresServer

    with PostgresServer() as server:
        yield server


@pytest.fixture
def database_store(server):
    """A store in a new schema. `reopen(**options)` returns another store on that schema."""
    from leviath_persistence.postgres.store import PostgresRunStore

    schema = f"test_{uuid.uuid4().hex}"
    with ExitStack() as cleanup:

        def open_store(**options):
            store = cleanup.enter_context(PostgresRunStore(server.url, schema=schema, **options))
            store.reopen, store.schema, store.url = open_store, schema, server.url
            return store

        store = open_store()
        store.create_tables()
        yield store


def copy_runs(root, store):
    if isinstance(store, lp.RunStore):
        shutil.copytree(root, store.root)
    else:
        for directory in root.iterdir():
            store.import_run(directory.name, lp.RunStore(root))


@pytest.fixture
def recorded(store):
    """A store with its own copy of the 0.6.4 recordings."""
    from support import RECORDED_STORE

    copy_runs(RECORDED_STORE.root, store)
    return store


@pytest.fixture
def journal_store(store):
    """A store with its own copy of the 0.6.4 runs that have journals."""
    from support import JOURNALS

    copy_runs(JOURNALS / "0.6.4", store)
    return store


@pytest.fixture
def faulty_store(store):
    from fakes import FaultyStore

    faulty_store = FaultyStore(store.root)
    yield faulty_store
    faulty_store.disk_available.set()


@pytest.fixture
def directory_store(tmp_path):
    return lp.RunStore(tmp_path / "directory")
