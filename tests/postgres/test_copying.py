"""`import_run` and `export_run`."""

import pytest

import leviath_persistence as lp
from command_line import run_cli
from support import (
    ALL_RUNS,
    FIXTURES,
    JOURNALS,
    NOW,
    create_agent,
    dump_store,
    get_run_name,
    load_agent,
    read_files,
    rewrite_meta,
    run_sql,
    save_agent,
    simulate_leviath_resume,
    update_run,
)

pytestmark = pytest.mark.postgres
RECORDINGS = [*ALL_RUNS, *sorted(JOURNALS.glob("0.*/*")), *sorted(FIXTURES.glob("written/*/*"))]
COPIED_FILES = "meta.json", "context.json", "stages.json", "final_output", "run.lvr", "blobs/"


def test_every_recorded_run_round_trips_byte_for_byte(database_store, tmp_path):
    for index, directory in enumerate(filter(lambda path: path.is_dir(), RECORDINGS)):
        source, target = lp.RunStore(directory.parent), lp.RunStore(tmp_path / str(index))
        run_id = directory.name
        database_store.import_run(run_id, source)
        assert database_store.load(run_id) == source.load(run_id), get_run_name(directory)
        database_store.export_run(run_id, target)
        files = read_files(directory)
        expected = {name: files[name] for name in files if name.startswith(COPIED_FILES)}
        assert read_files(target.root / run_id) == expected, get_run_name(directory)
        database_store.delete(run_id)


def test_imported_run_continues_with_its_history_and_calls(database_store, directory_store):
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 10, cost_usd=2)
    agent.add_user_message("first")
    save_agent(directory_store, agent)
    database_store.import_run("run", directory_store)
    with lp.hold(database_store, "run") as agent:
        agent.add_user_message("second")
    transcript = database_store.load_journal("run").transcript()
    assert list(map(lp.entry_text, transcript)) == ["first", "second"]
    assert run_sql(database_store, "SELECT model, cost_usd FROM model_calls") == [("big", 2)]


def test_repeated_import_updates_run_without_duplicating_calls(database_store, directory_store):
    agent = create_agent()
    for _ in range(2):
        agent.record_call(NOW, "acme", "big", 10)
        save_agent(directory_store, agent)
        database_store.import_run("run", directory_store)
    assert database_store.load("run") == directory_store.load("run")
    assert run_sql(database_store, "SELECT count(*) FROM model_calls") == [(2,)]


def test_import_conflicts_with_later_save_in_database(database_store, directory_store):
    save_agent(directory_store, create_agent())
    database_store.import_run("run", directory_store)
    update_run(database_store, iteration=3)
    with pytest.raises(lp.RunTakenOver):
        database_store.import_run("run", directory_store)
    assert database_store.load_meta("run").iteration == 3


def test_import_takes_stale_view_and_cancel_from_directory(database_store, directory_store):
    agent = create_agent()
    agent.add_user_message("first")
    save_agent(directory_store, agent)
    (directory_store.root / "run/context.json").write_text("corrupt")
    rewrite_meta(directory_store, "run", status="cancelled")
    database_store.import_run("run", directory_store)
    assert database_store.load("run") == directory_store.load("run")
    assert database_store.list_runs(status="cancelled").runs == [directory_store.load_meta("run")]


@pytest.fixture
def exported(database_store, directory_store):
    """An agent whose run has an attachment, and has been exported."""
    agent = create_agent()
    agent.add_user_message(["SECRET", database_store.attach("run", b"SECRET", "text/plain")])
    save_agent(database_store, agent)
    database_store.export_run("run", directory_store)
    return agent


@pytest.mark.usefixtures("exported")
def test_exported_run_passes_check(directory_store):
    assert run_cli("check", "--strict", directory_store.root).stdout == "1 checked, 0 faults\n"


def test_repeated_export_updates_copy(database_store, directory_store, exported):
    exported.finish("Done.", NOW)
    save_agent(database_store, exported)
    rewrite_meta(directory_store, "run", status="error", error="the daemon exited")
    database_store.export_run("run", directory_store)
    assert directory_store.load("run") == database_store.load("run")
    assert run_cli("check", directory_store.root).stdout == "1 checked, 0 faults\n"


def test_export_after_forget_history_erases_copy(database_store, directory_store, exported):
    exported.window.region("conversation").entries.clear()
    save_agent(database_store, exported)
    database_store.forget_history("run")
    database_store.export_run("run", directory_store)
    for store in (database_store, directory_store):
        assert not any(b"SECRET" in data for data in dump_store(store).values())


@pytest.mark.parametrize(
    ("change_copy", "error"),
    [
        (lambda store: update_run(store, iteration=9), lp.RunTakenOver),
        (lambda store: rewrite_meta(store, "run", status="cancelled"), lp.RunCancelled),
        (simulate_leviath_resume, lp.RunOwnedByLeviath),
    ],
)
def test_export_conflicts_with_changed_copy(
    database_store, directory_store, exported, change_copy, error
):
    change_copy(directory_store)
    before = dump_store(directory_store)
    exported.add_user_message("later")
    save_agent(database_store, exported)
    with pytest.raises(error):
        database_store.export_run("run", directory_store)
    assert dump_store(directory_store) == before


def test_export_does_not_undo_forget_history_in_copy(database_store, directory_store, exported):
    exported.window.region("conversation").entries.clear()
    save_agent(database_store, exported)
    database_store.export_run("run", directory_store)
    directory_store.forget_history("run")
    with pytest.raises(lp.RunTakenOver):
        database_store.export_run("run", directory_store)


def test_export_rejects_different_run_with_same_id(database_store, directory_store):
    save_agent(database_store, create_agent())
    save_agent(directory_store, create_agent(now=5))
    with pytest.raises(lp.RunIdInUse):
        database_store.export_run("run", directory_store)


def test_export_updates_source_directory_without_journal(database_store, recorded):
    database_store.import_run("running", recorded)
    agent = load_agent(database_store, "running")
    agent.add_user_message("more")
    database_store.save(agent)
    database_store.export_run("running", recorded)
    assert recorded.load("running") == database_store.load("running")
