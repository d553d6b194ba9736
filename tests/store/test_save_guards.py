"""Each test fails without one condition in `store/saving/`."""

import json
import os
import shutil
from dataclasses import replace

import pytest

import leviath_persistence as lp
from leviath_persistence.core.snapshot import get_lineage
from leviath_persistence.store.disk import system
from leviath_persistence.store.saving import saver
from leviath_persistence.store.saving.queued import QueuedSave
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    pickle_round_trip,
    read_record_kinds,
    reopen_store,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
)


@pytest.fixture
def agent(store):
    save_agent(store, agent := create_agent())
    return agent


def take_snapshot(agent, title):
    agent.metadata.title = title
    return lp.snapshot_agent(agent, NOW)


def inject_at_first_sync(monkeypatch, inject_change):
    def sync_file(_descriptor):
        monkeypatch.undo()
        inject_change()

    monkeypatch.setattr(system, "sync_file", sync_file)


# Conflict rules


def test_cancel_is_detected_without_a_version_token(store):
    store.save(pickle_round_trip(take_snapshot(agent := create_agent(), "first")))
    rewrite_meta(store, "run", status="cancelled")
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)


@pytest.mark.both_stores
def test_older_snapshot_is_skipped_without_a_version_token(store):
    agent = create_agent()
    older, newer = take_snapshot(agent, "older"), take_snapshot(agent, "newer")
    store.save(pickle_round_trip(newer))
    store.save(older)
    assert store.load_meta("run").title == "newer"


@pytest.mark.both_stores
def test_direct_save_of_superseded_snapshot_does_not_raise(store, agent):
    agent.add_user_message("evicted")
    older = take_snapshot(agent, "older")
    agent.window.region("conversation").entries.clear()
    store.save(take_snapshot(agent, "newer"))
    store.save(older)
    assert store.load_meta("run").title == "newer"


@pytest.mark.parametrize("status", ["active", "cancelled"])
def test_manual_snapshot_conflicts_with_run_without_journal(store, agent, status):
    (store.root / "run/run.lvr").unlink()
    with pytest.raises(lp.RunTakenOver):
        store.save(lp.Snapshot(make_snapshot(status=status, iteration=1).meta))


@pytest.mark.both_stores
def test_snapshot_that_take_over_restores_supersedes_those_before_the_replaced_one(store, agent):
    first, second, third = (take_snapshot(agent, title) for title in ("1", "2", "3"))
    store.save(third)
    store.take_over("run")
    store.save(first)
    store.save(second)
    assert store.load_meta("run").title == "1"


def test_loaded_copy_of_a_deleted_run_recreates_it(store, agent):
    shutil.copytree(store.root / "run", store.root / "backup")
    store.delete("run")
    store.save(store.load("backup"))
    assert store.load("run") == store.load("backup")


@pytest.mark.both_stores
def test_save_of_loaded_snapshot_leaves_its_lineage_unchanged(store, agent):
    loaded = store.load("run")
    version_tokens = get_lineage(loaded).version_tokens.copy()
    store.save(loaded)
    assert get_lineage(loaded).version_tokens == version_tokens


def test_load_with_stale_view_identifies_the_committed_files(store, agent):
    path = store.root / "run/context.json"
    committed_data = path.read_bytes()
    path.write_bytes(b"stale")
    agent = load_agent(store)
    path.write_bytes(committed_data)
    (store.root / "run/run.lvr").unlink()
    assert save_agent(store, agent) == store.load("run")


# Planning


@pytest.mark.both_stores
def test_missing_parts_are_taken_from_the_stored_run(store, agent):
    agent.finish("Done.", NOW)
    complete = save_agent(store, agent)
    store.save(replace(take_snapshot(agent, "new"), context=None, stages=None, answer=None))
    assert replace(store.load("run"), meta=complete.meta) == complete


def test_first_window_is_saved_for_a_run_that_had_none(store):
    agent = lp.Agent(lp.RunMetadata("run", "a", "", ".", NOW), lp.AgentState("active", "work"))
    assert save_agent(store, agent).context is None
    agent.window = create_agent().window
    agent.add_user_message("first")
    snapshot = save_agent(store, agent)
    (store.root / "run/context.json").unlink()
    assert store.load_context("run") == snapshot.context


def test_answer_after_rewind_is_recovered_from_the_journal(store, agent):
    for answer in ("first", "other"):
        agent.finish(answer, NOW)
        save_agent(store, agent)
    agent.rewind(list(store.load_journal("run").points())[1], NOW)
    save_agent(store, agent)
    assert store.load_answer("run") == "first"
    (store.root / "run/final_output").unlink()
    assert store.load_answer("run") == "first"


def test_run_with_a_blueprint_file_gets_no_splice(store, agent):
    for index in range(10):
        agent.add_user_message(f"{index}" * 1000)
    save_agent(store, agent)
    (store.root / "run/blueprint.leviath").touch()
    del agent.window.region("conversation").entries[0]
    save_agent(store, agent)
    assert "SaveSplice" not in read_record_kinds(store)


def test_cache_is_ignored_after_a_commit_with_the_same_views(store, agent):
    agent.add_tool_result("call", "ls", "")
    agent.window.region("conversation").entries.clear()
    store.save(pickle_round_trip(lp.snapshot_agent(agent, NOW)))
    store.save(take_snapshot(agent, "new"))
    assert read_record_kinds(store).count("ToolCallDone") == 1


def test_cache_is_ignored_after_compaction_has_dropped_the_answer(store, agent):
    agent.finish("Done.", NOW)
    save_agent(store, agent)
    journal_path = store.root / "run/run.lvr"
    journal_path.write_bytes(journal_path.read_bytes().replace(b"Done.", b"Dona."))
    (store.root / "run/final_output").unlink()
    store.forget_history("run")
    store.save(take_snapshot(agent, "new"))
    (store.root / "run/final_output").unlink()
    assert store.load_answer("run") == "Done."


def test_only_queued_ancestors_of_the_same_run_are_predecessors(store, agent):
    older, current, newer = (take_snapshot(agent, title) for title in ("1", "2", "3"))
    other_run = replace(older, meta=older.meta.model_copy(update={"run_id": "other"}))
    queued_saves = [
        QueuedSave(element, None) for element in (older, current, newer, other_run, make_snapshot())
    ]
    for queued_save in queued_saves:
        store.saver.queued_saves.add(queued_save)
    assert store.saver.queued_saves.find_predecessors(current) == [older]


# Repeating a snapshot for a dispatcher


def test_no_snapshot_is_repeated_before_a_save_or_after_take_over(store, agent):
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
    assert store.saver.get_snapshot_to_repeat(make_snapshot()) is None
    assert store.saver.get_snapshot_to_repeat(lp.snapshot_agent(load_agent(store), NOW)) is None
    latest = lp.snapshot_agent(agent, NOW)
    assert store.saver.get_snapshot_to_repeat(latest) == latest
    store.take_over("run")
    assert store.saver.get_snapshot_to_repeat(latest) is None


def test_repeat_retains_the_number_of_saved_events(store, agent):
    agent.record_call(NOW, "acme", "big", 1)
    latest = save_agent(store, agent)
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
    store.save(store.saver.get_snapshot_to_repeat(latest))
    (store.root / "run/run.lvr").unlink()
    assert save_agent(store, agent) == store.load("run")


def test_lane_skips_a_superseded_repeat(store, agent):
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
    repeat = store.saver.get_snapshot_to_repeat(lp.snapshot_agent(agent, NOW))
    store.save(take_snapshot(agent, "new"))
    with lp.WriteLane(store) as lane:
        lane.submit(repeat)
    assert store.load_meta("run").title == "new"


# Races with writers that take no lock


def test_upload_that_races_a_deletion_raises_run_deleted(store, agent):
    for path in (store.root / "run").iterdir():
        path.unlink()
    with pytest.raises(lp.RunDeleted):
        store.write_blob("run", b"late")
    assert os.listdir(store.root / "run") == []


@pytest.mark.parametrize("run_id", ["run", "new"])
def test_missing_file_in_an_existing_directory_is_a_storage_error(
    store, agent, monkeypatch, run_id
):
    def fail(*_arguments):
        raise FileNotFoundError(2, "No such file or directory")

    monkeypatch.setattr(saver, "write_save", fail)
    with pytest.raises(lp.StorageError):
        save_agent(store, agent if run_id == "run" else create_agent(run_id))


def test_new_run_whose_directory_vanishes_is_a_storage_error(store, monkeypatch):
    monkeypatch.setattr(system, "sync_file", lambda _: shutil.rmtree(store.root / "run", True))
    monkeypatch.setattr(system, "sync_directory", lambda _: None)
    with pytest.raises(lp.StorageError):
        store.save(make_snapshot())


def test_save_raises_run_deleted_when_meta_vanishes_during_the_sync(store, agent, monkeypatch):
    inject_at_first_sync(monkeypatch, (store.root / "run/meta.json").unlink)
    with pytest.raises(lp.RunDeleted):
        store.save(take_snapshot(agent, "new"))


def test_records_that_leviath_appends_during_the_sync_are_retained(store, agent, monkeypatch):
    def resume_in_leviath():
        with (store.root / "run/run.lvr").open("ab") as journal:
            record = json.dumps({"OwnershipChanged": {"at": NOW}}).encode()
            journal.write(len(record).to_bytes(8) + record)
        rewrite_meta(store, "run", pid=1)

    inject_at_first_sync(monkeypatch, resume_in_leviath)
    with pytest.raises(lp.RunOwnedByLeviath):
        store.save(take_snapshot(agent, "new"))
    assert read_record_kinds(store)[-1] == "OwnershipChanged"


def test_journal_that_leviath_creates_during_the_sync_is_not_replaced(store, agent, monkeypatch):
    (store.root / "run/run.lvr").unlink()
    inject_at_first_sync(monkeypatch, lambda: simulate_leviath_resume(store))
    with pytest.raises(lp.RunOwnedByLeviath):
        store.save(take_snapshot(agent, "new"))
    assert read_record_kinds(store) == ["OwnershipChanged"]


def test_save_replaces_meta_that_is_corrupted_during_the_sync(store, agent, monkeypatch):
    (store.root / "run/run.lvr").unlink()
    inject_at_first_sync(monkeypatch, lambda: (store.root / "run/meta.json").write_text("{"))
    agent.add_user_message("new")
    save_agent(store, agent)
    assert load_conversation_texts(store) == ["new"]


def test_repair_retains_a_cancel_that_arrives_during_its_sync(store, agent, monkeypatch):
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
    inject_at_first_sync(monkeypatch, lambda: rewrite_meta(store, "run", status="cancelled"))
    assert lp.restore_unfinished(store).agents == []
    assert store.load_meta("run").status == "cancelled"


def test_working_run_syncs_no_directory_without_always_sync(store, agent, monkeypatch):
    store.write_blob("new", b"early")
    (store.root / "run/run.lvr").unlink()
    synced_paths = []
    monkeypatch.setattr(system, "sync_directory", synced_paths.append)
    unsynced_store = reopen_store(store, always_sync=False)
    unsynced_store.save(take_snapshot(agent, "new"))
    unsynced_store.save(make_snapshot("new"))
    assert synced_paths == []
