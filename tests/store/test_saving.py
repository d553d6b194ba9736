"""The conditions under which a save is rejected, and the files that it syncs."""

import os
import pickle
import shutil
from dataclasses import replace

import pytest

import leviath_persistence as lp
from leviath_persistence.codec.load import CONTEXT
from leviath_persistence.store.disk import system
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    dump_store,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    pickle_round_trip,
    reopen_store,
    rewrite_meta,
    save_agent,
)


@pytest.fixture
def agent(store):
    save_agent(store, agent := create_agent())
    return agent


def add_message(agent):
    agent.window.region("conversation").entries.append(lp.RegionEntrySnapshot(content="", tokens=0))


def change_title(agent):
    agent.metadata.title = "Another"


def change_answer(agent):
    agent.final_output.content = "other"


@pytest.mark.both_stores
@pytest.mark.parametrize("work", [add_message, change_title, change_answer])
def test_cancel_with_changes_is_not_overwritten_by_other_cancel(store, work):
    first = create_agent()
    first.final_output = lp.FinalOutput("first", "plan", NOW)
    save_agent(store, first)
    second = load_agent(store)
    work(second)
    second.cancel(NOW)
    stored = save_agent(store, second)
    first.cancel(NOW)
    with pytest.raises(lp.RunTakenOver):
        save_agent(store, first)
    assert store.load("run") == stored


@pytest.mark.both_stores
def test_cancel_only_commit_allows_writer_to_save_last_turn(store, agent):
    other = load_agent(store)
    other.cancel(NOW + 1)
    save_agent(store, other, NOW + 1)
    agent.add_user_message("last")
    agent.cancel(NOW + 2)
    save_agent(store, agent, NOW + 2)
    assert load_conversation_texts(store) == ["last"]


def test_repeated_cancel_conflicts_after_writer_has_saved(store, agent):
    rewrite_meta(store, "run", status="cancelled")
    cancelled = (store.root / "run/meta.json").read_bytes()
    agent = load_agent(store)
    agent.resume(NOW)
    save_agent(store, agent)
    (store.root / "run/meta.json").write_bytes(cancelled)
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)


@pytest.mark.parametrize("part", ["context", "stages"])
def test_only_complete_snapshot_replaces_corrupt_run(store, agent, part):
    (store.root / "run/run.lvr").unlink()
    (store.root / f"run/{part}.json").write_text("damaged")
    store.take_over("run")
    with pytest.raises(lp.InvalidDocument):
        store.save(replace(lp.snapshot_agent(agent, NOW), **{part: None}))
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.both_stores
def test_take_over_does_not_accept_later_deletion(store, agent):
    store.take_over("run")
    store.delete("run")
    with pytest.raises(lp.RunDeleted):
        save_agent(store, agent)


def test_take_over_accepts_missing_runs_directory(store, agent):
    shutil.rmtree(store.root)
    store.take_over("run")
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.both_stores
def test_take_over_applies_to_one_save(store, agent):
    store.delete("run")
    store.take_over("run")
    save_agent(store, agent)
    store.delete("run")
    with pytest.raises(lp.RunDeleted):
        save_agent(store, agent)


def test_failed_save_leaves_no_temporary_file(store, agent, monkeypatch):
    def fail(_fd):
        raise OSError("the disk is broken")

    before = dump_store(store)
    agent.finish("Done.", NOW)
    monkeypatch.setattr(system, "sync_file", fail)
    with pytest.raises(lp.StorageError):
        save_agent(store, agent)
    assert dump_store(store) == before


def test_restore_repairs_every_stale_view(store, agent):
    before = dump_store(store)
    for name in ("final_output", "context.json"):
        (store.root / "run" / name).write_text("stale")
    lp.restore_unfinished(store)
    assert dump_store(store) == before


@pytest.mark.both_stores
def test_saved_agent_releases_model_calls(store, agent):
    agent.record_call(NOW, "acme", "a model with a name", 1)
    save_agent(store, agent)
    save_agent(store, agent)
    assert b"InferenceUsage" not in pickle.dumps(agent)


@pytest.mark.both_stores
def test_reverted_change_is_still_commit_that_conflicts(store, agent):
    def retitle(title):
        loaded = store.load("run")
        store.save(replace(loaded, meta=loaded.meta.model_copy(update={"title": title})))

    retitle("A")
    behind = load_agent(store)
    retitle("B")
    retitle("A")
    with pytest.raises(lp.RunTakenOver):
        save_agent(store, behind)


def inject_during_sync(monkeypatch, inject_change):
    def inject_change_once(_fd):
        monkeypatch.undo()
        inject_change()

    monkeypatch.setattr(system, "sync_file", inject_change_once)


def test_save_succeeds_despite_concurrent_interruption(store, agent, monkeypatch):
    inject_during_sync(
        monkeypatch, lambda: rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
    )
    agent.add_user_message("more")
    assert save_agent(store, agent) == store.load("run")


def test_cancelled_save_succeeds_despite_concurrent_cancel(store, agent, monkeypatch):
    inject_during_sync(monkeypatch, lambda: rewrite_meta(store, "run", status="cancelled"))
    agent.cancel(NOW)
    assert save_agent(store, agent) == store.load("run")


def test_cancel_just_before_meta_rename_is_preserved(store, agent, monkeypatch):
    rename = os.replace

    def cancel_after(old, new):
        rename(old, new)
        monkeypatch.undo()
        rewrite_meta(store, "run", status="cancelled")

    monkeypatch.setattr(os, "replace", cancel_after)
    agent.add_user_message("more")
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)
    assert store.load_meta("run").status == "cancelled"


def test_next_save_does_not_reparse_window(store, agent, monkeypatch):
    monkeypatch.setattr(CONTEXT, "load", None)
    agent.add_user_message("more")
    save_agent(store, agent)
    monkeypatch.undo()
    assert load_conversation_texts(store) == ["more"]


# Syncs


@pytest.fixture
def syncs(store, monkeypatch):
    """Records each file of the run as it is synced or renamed. The directory is "."."""
    log = []
    rename = os.replace

    def record_sync(fd):
        inode = os.fstat(fd).st_ino
        names = [path.name for path in store.root.glob("run/**/*") if path.stat().st_ino == inode]
        log.extend(name.removeprefix(".lp-tmp-") for name in names)

    def record_rename(old, new):
        rename(old, new)
        log.append(f"renamed {os.path.basename(new)}")

    def record_directory_sync(path):
        log.append(os.path.relpath(path, store.root / "run"))

    monkeypatch.setattr(system, "sync_file", record_sync)
    monkeypatch.setattr(system, "sync_directory", record_directory_sync)
    monkeypatch.setattr(os, "replace", record_rename)
    return log


ALL_FILES = {"run.lvr", "meta.json", "context.json", "stages.json", "."}


def get_synced_names(log):
    return {name for name in log if not name.startswith("renamed")}


def test_retry_from_other_process_syncs_all_files(store, agent, syncs):
    reopen_store(store).save(pickle_round_trip(lp.snapshot_agent(agent, NOW)))
    assert get_synced_names(syncs) == ALL_FILES


def test_save_syncs_all_files_when_view_is_stale(store, agent, syncs):
    (store.root / "run/stages.json").write_text("stale")
    agent.add_user_message("more")
    save_agent(store, agent)
    assert get_synced_names(syncs) == ALL_FILES


def test_answer_of_working_run_is_synced(store, agent, syncs):
    agent.final_output = lp.FinalOutput("So far.", "plan", NOW)
    save_agent(store, agent)
    assert get_synced_names(syncs) == {"run.lvr", "final_output"}


def test_answer_is_synced_without_always_sync(store, agent, syncs):
    agent.final_output = lp.FinalOutput("So far.", "plan", NOW)
    save_agent(reopen_store(store, always_sync=False), agent)
    assert get_synced_names(syncs) == {"final_output"}


def test_heartbeat_of_paused_run_syncs_only_meta(store, agent, syncs):
    agent.pause(NOW)
    save_agent(store, agent)
    syncs.clear()
    save_agent(store, agent, NOW + 30)
    assert get_synced_names(syncs) == {"meta.json", "."}


def test_resumed_run_syncs_every_view(store, agent, syncs):
    agent.pause(NOW)
    save_agent(store, agent)
    syncs.clear()
    agent.resume(NOW)
    save_agent(store, agent)
    assert get_synced_names(syncs) == ALL_FILES


def test_first_journal_is_durable_before_views_change(store, agent, syncs):
    (store.root / "run/run.lvr").unlink()
    agent.add_user_message("more")
    save_agent(store, agent)
    assert syncs[:4] == ["run.lvr", "renamed run.lvr", ".", "renamed context.json"]


def test_new_run_syncs_root_regardless_of_directory_creator(store, syncs):
    (store.root / "run").mkdir(parents=True)
    store.save(make_snapshot())
    assert ".." in syncs


def test_compaction_syncs_journal_before_rename(store, agent, syncs):
    store.forget_history("run")
    assert syncs[-3:] == ["run.lvr", "renamed run.lvr", "."]


def test_compaction_syncs_every_view_first(store, agent, syncs):
    store.forget_history("run")
    assert set(syncs[:-3]) >= {"meta.json", "context.json", "stages.json"}


def test_compaction_syncs_blob_removal(store, agent, syncs):
    agent.add_user_message([store.attach("run", b"doc", "text/plain")])
    save_agent(store, agent)
    agent.window.region("conversation").entries.clear()
    save_agent(store, agent)
    syncs.clear()
    store.forget_history("run")
    assert "blobs" in syncs


def test_repaired_view_is_synced(store, agent, syncs):
    (store.root / "run/stages.json").write_text("stale")
    lp.restore_unfinished(store)
    assert syncs == ["stages.json", "renamed stages.json", "."]


def test_deletion_marker_is_synced(store, agent, syncs):
    store.delete("run")
    assert syncs[-3:] == [os.path.join("..", ".lp+tombstones"), "renamed .lp-deleted", "."]
