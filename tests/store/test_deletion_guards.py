"""The conditions under which deletion, compaction and pruning retain data."""

import errno
import hashlib
import json
import os
import shutil
import sys
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from command_line import run_cli_json
from leviath_persistence.cli.commands import lev_runs
from leviath_persistence.store.deletion import pruning
from leviath_persistence.store.disk import system
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    dump_store,
    list_root,
    load_agent,
    make_snapshot,
    pickle_round_trip,
    posix_only,
    reopen_store,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
    update_run,
)

OLD_TIMESTAMP = 1000


def save_finished_run(store, run_id="run", at=OLD_TIMESTAMP, parent=None):
    agent = create_agent(run_id, at, parent=parent)
    agent.finish("Done.", at)
    save_agent(store, agent, at)
    return agent


def run_prune(store):
    arguments = ["prune", "--dir", str(store.root), "--older-than", "1d", "--yes"]
    return CliRunner().invoke(lev_runs, arguments, catch_exceptions=False)


def list_remaining(store):
    return list_root(store.root)


# Deletion


def test_delete_rejects_interactive_leviath_run(journal_store):
    rewrite_meta(journal_store, "complete", status="complete_interactive")
    with pytest.raises(lp.RunOwnedByLeviath):
        journal_store.delete("complete")


def test_delete_rejects_unreadable_leviath_run(journal_store):
    (journal_store.root / "complete/meta.json").write_text("damaged")
    with pytest.raises(lp.RunOwnedByLeviath):
        journal_store.delete("complete")


def test_delete_rejects_binary_format_run(store):
    (store.root / "run").mkdir(parents=True)
    (store.root / "run/run.lvr").write_bytes(b"LVR2")
    with pytest.raises(lp.UnsupportedFormat):
        store.delete("run")


def test_delete_removes_abandoned_waiter_lock(store):
    save_finished_run(store)
    (store.root / "run/.lp-next").touch()
    store.delete("run")
    assert list_remaining(store) == []


# Compaction


@pytest.mark.both_stores
def test_compaction_raises_for_directory_without_run(store):
    store.write_blob("run", b"early")
    with pytest.raises(lp.RunNotFound):
        store.forget_history("run")


def corrupt_last_commit(store):
    path = store.root / "run/run.lvr"
    path.write_bytes(path.read_bytes().replace(b"Done.", b"Dona."))


def test_compaction_of_corrupt_journal_retains_readable_views(store):
    save_finished_run(store)
    saved = store.load("run")
    corrupt_last_commit(store)
    for name in ("context.json", "stages.json"):
        with (store.root / "run" / name).open("a") as file:
            file.write("\n")
    (store.root / "run/final_output").write_text("Fine.")
    store.forget_history("run")
    loaded = store.load("run")
    assert (loaded.context, loaded.stages, loaded.answer) == (saved.context, saved.stages, "Fine.")


def test_compaction_drops_unrecoverable_answer(store):
    save_finished_run(store)
    corrupt_last_commit(store)
    (store.root / "run/final_output").unlink()
    store.forget_history("run")
    assert store.load_meta("run").final_output is None


def test_compaction_takes_meta_from_journal_despite_edit(store):
    save_finished_run(store)
    rewrite_meta(store, "run", title="By hand")
    store.forget_history("run")
    assert json.loads(dump_store(store)["run/meta.json"])["title"] is None


def test_writer_can_save_as_cancelled_after_compaction(store):
    save_agent(store, agent := create_agent())
    rewrite_meta(store, "run", status="cancelled")
    store.forget_history("run")
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)
    agent.cancel(NOW)
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.both_stores
def test_writer_does_not_duplicate_entries_after_compaction(store):
    agent = create_agent()
    agent.add_user_message("one")
    save_agent(store, agent)
    store.forget_history("run")
    store.forget_history("run")
    agent.add_user_message("two")
    save_agent(reopen_store(store), agent)
    assert [entry.content for entry in store.load_journal("run").transcript()] == ["one", "two"]


# Pruning


def test_prune_retains_run_saved_just_before_deletion(store, monkeypatch):
    save_finished_run(store)
    delete_run = pruning.delete_run

    def save_first(*arguments, **keywords):
        update_run(store, status="active")
        delete_run(*arguments, **keywords)

    monkeypatch.setattr(pruning, "delete_run", save_first)
    assert run_prune(store).exit_code == 1
    assert store.load_meta("run").status == "running"


def test_prune_continues_after_multi_run_tree(store):
    parent = create_agent("parent", OLD_TIMESTAMP)
    save_finished_run(store, "child", OLD_TIMESTAMP + 1, parent)
    parent.finish("Done.", OLD_TIMESTAMP)
    save_agent(store, parent, OLD_TIMESTAMP)
    save_finished_run(store, "later", OLD_TIMESTAMP + 2)
    assert run_prune(store).stdout.endswith("removed 3 runs\n")


def test_prune_counts_each_skipped_run_once(store):
    parent = create_agent("parent", OLD_TIMESTAMP)
    save_finished_run(store, "child", OLD_TIMESTAMP + 1, parent)
    save_agent(store, parent, OLD_TIMESTAMP)
    assert "left 2 matching runs" in run_prune(store).stdout


def test_prune_ignores_deleted_relative(store):
    save_finished_run(store, "child", parent=create_agent("never-saved"))
    run_prune(store)
    assert list_remaining(store) == []


def test_prune_retains_tree_with_unreadable_run(store):
    save_finished_run(store, "child", parent=create_agent("parent"))
    (store.root / "parent").mkdir()
    (store.root / "parent/meta.json").write_text("damaged")
    run_prune(store)
    assert list_remaining(store) == ["child", "parent"]


def test_prune_retains_and_reports_corrupt_run(store):
    save_finished_run(store)
    save_finished_run(store, "sound", OLD_TIMESTAMP + 1)
    (store.root / "run/run.lvr").unlink()
    (store.root / "run/context.json").write_text("damaged")
    assert "skipping run and its related runs" in run_prune(store).stderr
    assert list_remaining(store) == ["run"]


def test_prune_deletes_stopped_leviath_run(store):
    save_finished_run(store)
    simulate_leviath_resume(store)
    run_prune(store)
    assert list_remaining(store) == []


def test_prune_retains_interactive_leviath_run(store):
    save_finished_run(store)
    simulate_leviath_resume(store)
    rewrite_meta(store, "run", status="complete_interactive")
    assert "1 not stopped" in run_prune(store).stdout


def test_prune_retains_run_resumed_only_in_journal(store):
    save_finished_run(store)
    stopped = (store.root / "run/meta.json").read_bytes()
    agent = load_agent(store)
    agent.resume(OLD_TIMESTAMP)
    save_agent(store, agent, OLD_TIMESTAMP)
    (store.root / "run/meta.json").write_bytes(stopped)
    run_prune(store)
    assert list_remaining(store) == ["run"]


def test_prune_retains_held_run(store):
    save_finished_run(store)
    with lp.hold(store, "run"):
        assert "1 held" in run_prune(store).stdout
    assert list_remaining(store) == ["run"]


def test_prune_retains_orphan_with_foreign_subdirectory(store):
    store.write_blob("run", b"early")
    (store.root / "run/photos").mkdir()
    for path in store.root.rglob("*"):
        os.utime(path, (OLD_TIMESTAMP, OLD_TIMESTAMP))
    run_prune(store)
    assert list_remaining(store) == ["run"]


def test_prune_succeeds_when_runs_directory_is_missing(store):
    save_finished_run(store)
    shutil.rmtree(store.root)
    environment = {"LEVIATH_RUNS_DIR": str(store.root)}
    result = CliRunner().invoke(lev_runs, ["prune", "--older-than", "1d"], env=environment)
    assert (result.exit_code, result.stdout) == (0, "would remove 0 runs\n")


@posix_only
def test_prune_creates_no_file_in_a_run(store, monkeypatch):
    save_finished_run(store)
    (store.root / "run/.lp-held").touch()
    save_finished_run(store, "other")
    open_descriptor = os.open

    def fail_to_create(path, flags, *arguments, **options):
        if flags & os.O_CREAT and not os.path.exists(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_descriptor(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", fail_to_create)
    assert run_prune(store).exit_code == 0
    assert list_remaining(store) == []


def test_prune_retains_run_held_just_before_deletion(store, monkeypatch):
    save_finished_run(store)
    delete_run = pruning.delete_run

    def delete_while_held(*arguments, **keywords):
        with lp.hold(store, "run"):
            delete_run(*arguments, **keywords)

    monkeypatch.setattr(pruning, "delete_run", delete_while_held)
    assert run_prune(store).exit_code == 1
    assert list_remaining(store) == ["run"]


def test_hold_waits_for_a_prune_that_has_the_write_lock(store):
    def try_hold():
        with pytest.raises(lp.TimedOut), lp.hold(store, "run", timeout_secs=0):
            pytest.fail("hold was entered")

    save_finished_run(store)
    assert system.try_with_lock(str(store.root / "run"), try_hold)


# Further conditions in `store/deletion/`


def test_interrupted_leviath_run_is_deleted(journal_store):
    rewrite_meta(journal_store, "complete", status="error", error=INTERRUPTED_ERROR)
    journal_store.delete("complete")
    assert "complete" not in list_remaining(journal_store)


def test_run_with_unreadable_meta_is_deleted(store):
    (store.root / "run").mkdir(parents=True)
    (store.root / "run/meta.json").write_text("corrupt")
    store.delete("run")
    assert list_remaining(store) == []


def test_directory_with_only_uploads_is_deleted(store):
    store.write_blob("run", b"early")
    store.delete("run")
    assert list_remaining(store) == []


def test_interrupted_deletion_of_a_run_without_meta_json_is_finished(store, monkeypatch):
    def interrupt(_path):
        raise KeyboardInterrupt

    save_finished_run(store)
    (store.root / "run/meta.json").unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", interrupt)
        store.delete("run")
    assert store.scan() == ({}, [])
    run_prune(store)
    assert list_remaining(store) == []


def test_stale_deletion_marker_does_not_delete_a_run(store):
    save_finished_run(store, at=NOW)
    (store.root / "run/.lp-deleted").touch()
    store.write_blob("run", b"late")
    assert store.load_answer("run") == "Done."


def test_compaction_raises_when_no_copy_of_the_meta_is_readable(store):
    save_finished_run(store)
    corrupt_last_commit(store)
    (store.root / "run/meta.json").write_text("corrupt")
    with pytest.raises(lp.InvalidDocument):
        store.forget_history("run")


def test_compaction_uses_meta_json_when_the_last_commit_is_corrupt(store):
    save_finished_run(store)
    corrupt_last_commit(store)
    rewrite_meta(store, "run", title="Edited")
    store.forget_history("run")
    assert store.load_meta("run").title == "Edited"


def test_compaction_omits_leviath_cancel_from_journal(store):
    save_agent(store, create_agent())
    rewrite_meta(store, "run", status="cancelled")
    store.forget_history("run")
    assert [point.meta.status for point in store.load_journal("run").points()] == ["running"]


@pytest.mark.both_stores
def test_compaction_retains_the_event_ids_for_a_copied_agent(store):
    save_agent(store, agent := create_agent())
    agent.record_call(NOW, "acme", "big", 1)
    save_agent(store, pickle_round_trip(agent))
    store.forget_history("run")
    store.take_over("run")
    save_agent(store, agent)
    assert len(store.load_journal("run").model_calls) == 1


def create_orphan(store):
    store.write_blob("run", b"early")
    backdate_files(store)


def backdate_files(store):
    for path in store.root.rglob("*"):
        os.utime(path, (OLD_TIMESTAMP, OLD_TIMESTAMP), follow_symlinks=sys.platform == "win32")


def list_prunable(store):
    return [row["run_id"] for row in run_cli_json("prune", "--older-than", "1d", store=store)]


@pytest.mark.parametrize(
    "foreign_path", ["blobs/7/", "blobs/stages/", "stages/output.log", "notes.txt"]
)
def test_orphan_with_a_foreign_entry_is_not_prunable(store, foreign_path):
    store.write_blob("run", b"early")
    path = store.root / "run" / foreign_path
    path.parent.mkdir(exist_ok=True)
    path.mkdir() if foreign_path.endswith("/") else path.touch()
    backdate_files(store)
    assert list_prunable(store) == []


@posix_only
def test_orphan_with_a_link_is_not_prunable(store):
    store.write_blob("run", b"early")
    (store.root / "run/blobs" / ("a" * 64)).symlink_to(store.root)
    backdate_files(store)
    assert list_prunable(store) == []


def test_orphan_is_prunable_only_when_old_and_not_held(store):
    store.write_blob("run", b"early")
    assert list_prunable(store) == []
    backdate_files(store)
    assert list_prunable(store) == ["run"]
    with lp.hold(store, "run", start=lambda: create_agent()):
        assert list_prunable(store) == []


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "new upload"])
def test_orphan_that_is_used_after_the_listing_is_retained(store, is_held):
    create_orphan(store)
    pruner = pruning.Pruner(store, lambda meta: True)
    (orphan,) = pruner.find_orphans(OLD_TIMESTAMP)
    with ExitStack() as cleanup:
        if is_held:
            cleanup.enter_context(lp.hold(store, "run", start=lambda: create_agent()))
        else:
            store.write_blob("run", b"new")
        assert not pruner.remove_orphan(orphan, OLD_TIMESTAMP)
    assert store.read_blob("run", hashlib.sha256(b"early").hexdigest()) == b"early"


def test_run_that_resumes_after_the_listing_is_skipped(store):
    save_finished_run(store)
    pruner = pruning.Pruner(store, lambda meta: True)
    update_run(store, status="active")
    assert list(pruner.iterate_trees()) == [pruning.Tree([], [pruning.SkipReason.NOT_STOPPED])]


def test_tree_is_retained_when_its_parent_is_held_after_the_listing(store):
    parent = create_agent("parent", OLD_TIMESTAMP)
    save_finished_run(store, "child", OLD_TIMESTAMP + 1, parent)
    parent.finish("Done.", OLD_TIMESTAMP)
    save_agent(store, parent, OLD_TIMESTAMP)
    pruner = pruning.Pruner(store, lambda meta: True)
    (tree,) = pruner.iterate_trees()
    with lp.hold(store, "parent"), pytest.raises(lp.RunTakenOver):
        list(pruner.remove(tree.runs))
    assert list_remaining(store) == ["child", "parent"]


def test_prune_removes_an_interactive_run_that_leviath_does_not_own(store):
    meta = make_snapshot(now=OLD_TIMESTAMP).meta.model_copy(
        update={"status": "complete_interactive"}
    )
    store.save(lp.Snapshot(meta))
    assert list_prunable(store) == ["run"]
