"""Tables, pools, unusual values and errors of the PostgreSQL store."""

import asyncio
import logging
import os
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

import leviath_persistence as lp
from leviath_persistence.postgres.store import PostgresRunStore
from leviath_persistence.postgres.writing import RunWriter
from support import (
    NOW,
    SECRET,
    create_agent,
    dump_store,
    load_conversation_texts,
    run_python,
    run_sql,
    save_agent,
)

pytestmark = pytest.mark.postgres


@pytest.fixture
def store(database_store):
    return database_store


def test_create_tables_is_safe_concurrently_and_repeatedly(server):
    def create_tables(_):
        with PostgresRunStore(server.url, schema="concurrent") as store:
            store.create_tables()
            return store.list_runs().runs

    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(create_tables, range(12))) == [[]] * 12


def test_schema_name_is_quoted(server):
    with PostgresRunStore(server.url, schema="""a"; DROP %s {x} $$ '\\""") as store:
        store.create_tables()
        with lp.hold(store, "run", start=create_agent) as agent:
            agent.add_user_message("Hello")
        store.forget_history("run")
        assert load_conversation_texts(store) == ["Hello"]


CALLS = [
    lambda store: store.load("run"),
    lambda store: store.list_runs(),
    lambda store: store.save(create_agent("other")),
    lambda store: store.write_blob("other", b"data"),
    lambda store: store.delete("run"),
]


@pytest.mark.parametrize("call", CALLS)
def test_missing_tables_error_names_create_tables(server, call):
    with PostgresRunStore(server.url, schema="missing") as store:
        with pytest.raises(lp.StorageError, match="create_tables"):
            call(store)


@pytest.mark.parametrize("call", [*CALLS, PostgresRunStore.create_tables])
def test_newer_format_is_rejected(store, call):
    save_agent(store, create_agent())
    run_sql(store, "UPDATE format SET version = 2")
    with pytest.raises(lp.UnsupportedFormat, match="version 2"):
        call(store)


def test_newer_format_rejects_save_of_live_agent(store):
    save_agent(store, agent := create_agent())
    run_sql(store, "UPDATE format SET version = 2")
    with pytest.raises(lp.UnsupportedFormat):
        save_agent(store, agent)


def test_nul_and_long_text_round_trip_and_filter(store):
    text = "a\0b'\\" + os.urandom(5000).hex()
    agent = lp.start_agent(text, text, [text], run_id="run", title=text, labels={text: text})
    agent.add_user_message(text)
    agent.record_call(2**62, text, text, 2**64 - 1)
    snapshot = save_agent(store, agent)
    assert store.load("run") == snapshot
    assert store.list_runs(agent=text, labels={text: text}).runs == [snapshot.meta]
    assert store.list_runs(agent=text.replace("\0", "\ufffd0000")).runs == []


def test_max_file_bytes_applies_to_reads_and_writes(store):
    agent = create_agent()
    agent.add_user_message("x" * 9000)
    small_store = store.reopen(max_file_bytes=5000)
    with pytest.raises(lp.FileTooLarge):
        save_agent(small_store, agent)
    save_agent(store, agent)
    sha256 = store.write_blob("run", bytes(9000))
    for read in (lambda: small_store.load("run"), lambda: small_store.read_blob("run", sha256)):
        with pytest.raises(lp.FileTooLarge):
            read()


def test_delete_empties_every_table(store):
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 10)
    agent.add_user_message([store.attach("run", b"data", "text/plain")])
    save_agent(store, agent)
    assert len(dump_store(store)) == 4
    store.delete("run")
    assert dump_store(store) == {}


def test_only_documents_contain_webhook_secret(store):
    save_agent(store, create_agent(callback_url=f"https://h/{SECRET}", callback_secret=SECRET))
    ((row,),) = run_sql(store, "SELECT to_jsonb(runs) - 'meta' FROM runs")
    assert SECRET not in str(row)


def test_listing_reports_corrupt_meta_as_problem(store):
    save_agent(store, create_agent())
    run_sql(store, "UPDATE runs SET meta = '{'")
    listing = store.list_runs()
    assert listing.runs == [] and isinstance(listing.problems[0].cause, lp.InvalidDocument)


def test_journal_is_read_across_several_fetches(store):
    agent = create_agent()
    texts = [os.urandom(20_000).hex() for _ in range(40)]
    for text in texts:
        agent.window.region("conversation").entries.clear()
        agent.add_user_message(text)
        save_agent(store, agent)
    journal = store.load_journal("run")
    assert list(map(lp.entry_text, journal.transcript())) == texts
    assert list(journal.points(reverse=True)) == list(journal.points())[::-1]


def test_store_uses_callers_pool_and_leaves_it_open(server, store):
    with ConnectionPool(server.url, kwargs={"row_factory": dict_row}, min_size=1) as pool:
        with PostgresRunStore(pool, schema=store.schema) as pooled_store:
            with lp.hold(pooled_store, "run", start=create_agent) as agent:
                agent.add_user_message("Hello")
        assert not pool.closed
    assert load_conversation_texts(store) == ["Hello"]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:{secret}@/missing?host={directory}",
        "postgresql://user:{secret}@/postgres?host={directory}/missing",
        "postgresql://user:a/{secret}@/postgres?host={directory}",
        "host={directory} password=a {secret}",
    ],
)
def test_connection_error_shows_no_password(server, template, caplog):
    url = template.format(secret=SECRET, directory=server.directory)
    with (
        caplog.at_level(logging.DEBUG),
        pytest.raises((lp.StorageError, lp.InvalidArgument)) as caught,
    ):
        with PostgresRunStore(url) as store:
            store.list_runs()
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_save_times_out_while_row_is_locked(server, store):
    short_store = store.reopen(timeout_secs=0.3)
    save_agent(short_store, agent := create_agent())
    agent.add_user_message("Hello")
    with psycopg.connect(server.url) as connection:
        connection.execute(f"SELECT FROM {store.schema}.runs FOR UPDATE")
        with pytest.raises(lp.TimedOut):
            save_agent(short_store, agent)
    save_agent(store, agent)
    assert load_conversation_texts(store) == ["Hello"]


def test_call_times_out_while_server_is_frozen(server, store):
    with ConnectionPool(server.url, min_size=1) as pool:
        with pool.connection() as connection:
            backend_id = connection.info.backend_pid
        os.kill(backend_id, signal.SIGSTOP)
        try:
            with PostgresRunStore(pool, schema=store.schema, timeout_secs=0.3) as frozen_store:
                with pytest.raises(lp.TimedOut):
                    frozen_store.list_runs()
        finally:
            os.kill(backend_id, signal.SIGCONT)


def test_save_overrides_asynchronous_commit(server, store):
    options = {"options": "-c synchronous_commit=off"}
    run_sql(store, "CREATE TABLE observed (value text)")
    run_sql(
        store,
        "CREATE FUNCTION observe() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO"
        f" {store.schema}.observed VALUES (current_setting('synchronous_commit')); RETURN NULL;"
        " END $$; CREATE CONSTRAINT TRIGGER observe AFTER INSERT ON runs INITIALLY DEFERRED"
        " FOR EACH ROW EXECUTE FUNCTION observe()",
    )
    with ConnectionPool(server.url, kwargs=options, min_size=1) as pool:
        with PostgresRunStore(pool, schema=store.schema) as pooled_store:
            save_agent(pooled_store, create_agent())
    assert run_sql(store, "SELECT value FROM observed") == [("on",)]


@pytest.mark.parametrize("is_first_save", [True, False])
def test_retry_after_lost_acknowledgement_adds_nothing(store, monkeypatch, is_first_save):
    agent = create_agent()
    if not is_first_save:
        save_agent(store, agent)
    agent.add_user_message("Hello")
    agent.record_call(NOW, "acme", "big", 10)
    commit = RunWriter.commit

    def commit_and_fail(*arguments):
        commit(*arguments)
        raise lp.StorageError("the acknowledgement was lost")

    with monkeypatch.context() as patch, pytest.raises(lp.StorageError):
        patch.setattr(RunWriter, "commit", commit_and_fail)
        save_agent(store, agent)
    save_agent(store, agent)
    assert len(store.load_journal("run").transcript()) == 1
    assert run_sql(store, "SELECT count(*) FROM model_calls") == [(1,)]


def test_store_recovers_after_server_restart(server, store):
    with lp.hold(store, "run", start=create_agent) as agent:
        server.restart()
        agent.add_user_message("Hello")
    with lp.hold(store, "run") as agent:
        agent.add_user_message("Again")
    assert load_conversation_texts(store) == ["Hello", "Again"]


def test_conflict_check_rejects_stale_holder_after_lost_lock(server, store):
    save_agent(store, create_agent())
    with pytest.raises(lp.RunTakenOver), lp.hold(store, "run") as first:
        server.restart()
        with lp.hold(store.reopen(), "run") as second:
            second.add_user_message("second")
        first.add_user_message("first")
    assert load_conversation_texts(store) == ["second"]


def test_hold_excludes_other_store_and_releases_on_timeout(store):
    with lp.hold(store, "run", start=create_agent):
        with pytest.raises(lp.TimedOut), lp.hold(store.reopen(), "run", timeout_secs=0.05):
            pass
    assert run_sql(store, "SELECT FROM pg_locks WHERE locktype = 'advisory'") == []


def test_200_concurrent_holders_work_with_default_pool(store):
    async def run_turn(index, barrier):
        run_id = f"run-{index}"
        async with lp.hold(
            store, run_id, start=lambda: create_agent(run_id), timeout_secs=60
        ) as agent:
            await barrier.wait()
            agent.add_user_message("Hello")

    async def run_turns():
        barrier = asyncio.Barrier(200)
        await asyncio.gather(*(run_turn(index, barrier) for index in range(200)))

    asyncio.run(run_turns())
    assert len(store.list_runs().runs) == 200


FORKING_HOLDER = """
import os, signal, sys, time
import leviath_persistence as lp
from leviath_persistence.postgres import PostgresRunStore

store = PostgresRunStore(sys.argv[1], schema=sys.argv[2])
with lp.hold(store, "run"):
    read_fd, write_fd = os.pipe()
    if (child := os.fork()) == 0:
        store.save(lp.start_agent("child", "", ["work"], run_id="child"))
        os.closerange(0, 3)
        os.write(write_fd, b"saved")
        time.sleep(60)
        os._exit(0)
    os.read(read_fd, 5)
    store.load("child")
    print(child, flush=True)
    os._exit(0)
"""


def test_killed_holder_releases_run_despite_forked_child(server, store):
    save_agent(store, create_agent())
    child_id = int(run_python("-c", FORKING_HOLDER, server.url, store.schema))
    try:
        with lp.hold(store, "run", timeout_secs=20) as agent:
            assert agent.metadata.run_id == "run"
    finally:
        os.kill(child_id, signal.SIGKILL)


def test_forked_child_rejects_callers_pool(server, store, monkeypatch):
    with ConnectionPool(server.url, min_size=1) as pool, monkeypatch.context() as patch:
        pooled_store = PostgresRunStore(pool, schema=store.schema)
        patch.setattr(os, "getpid", lambda: 0)
        with pytest.raises(lp.StorageError, match="forked"):
            pooled_store.list_runs()


def test_closed_store_raises_storage_error(store):
    store.close()
    with pytest.raises(lp.StorageError, match="closed"):
        store.list_runs()


@pytest.mark.parametrize(
    "call",
    [
        lp.WriteLane,
        lp.restore_unfinished,
        lambda store: lp.hand_off(store, create_agent(), "agent.leviath"),
        lambda store: asyncio.run(lp.wait_for_run(store, "run", timeout_secs=0)),
        lambda store: anext(lp.watch_runs(store)).send(None),
        lambda store: store.fork("run"),
        lambda store: store.append_lines("run", 0, ["line"]),
        lambda store: store.export_run("run", store),
    ],
)
def test_directory_only_function_raises_invalid_argument(store, call):
    with pytest.raises(lp.InvalidArgument, match="needs a runs directory"):
        call(store)


def test_import_error_names_extra():
    program = (
        "import sys; sys.modules['psycopg'] = None\n"
        "try: import leviath_persistence.postgres\n"
        "except ImportError as error: print(error)"
    )
    assert "leviath-persistence[postgres]" in run_python("-c", program)
