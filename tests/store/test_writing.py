"""Saving, validation, conflict detection and forking."""

import errno
import os
import re
import shutil
import stat
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk import system
from releases import VECTORS_RELEASE, dump_normalized, normalize_file
from support import (
    DUMP,
    FIXTURES,
    INTERRUPTED_ERROR,
    NOW,
    RECORDED_STORE,
    build_meta,
    create_agent,
    list_root,
    load_agent,
    make_snapshot,
    posix_only,
    read_files,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
)

COMPLETE = RECORDED_STORE.load("complete")


@pytest.fixture
def renames(monkeypatch):
    names, real = [], os.replace

    def replace(old, new):
        real(old, new)
        names.append(os.path.basename(new))

    monkeypatch.setattr(os, "replace", replace)
    return names


@pytest.fixture
def synced(monkeypatch):
    inodes = []
    monkeypatch.setattr(system, "sync_file", lambda fd: inodes.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(system, "sync_directory", lambda path: inodes.append(os.stat(path).st_ino))
    return inodes


def get_inodes(directory):
    return {path.stat().st_ino for path in (directory, *directory.rglob("*"))}


def test_save_writes_journal_first_and_meta_last(store, renames):
    store.save(COMPLETE)
    assert renames == ["run.lvr", "final_output", "context.json", "stages.json", "meta.json"]


def test_saving_recorded_run_reproduces_its_files(store):
    store.save(COMPLETE)
    local, stored = (
        read_files(store.root / "complete"),
        read_files(RECORDED_STORE.root / "complete"),
    )
    assert local["final_output"] == stored["final_output"]
    for kind in DUMP:
        expected = normalize_file(VECTORS_RELEASE, kind, stored[f"{kind}.json"])
        assert normalize_file(VECTORS_RELEASE, kind, local[f"{kind}.json"]) == expected


@posix_only
def test_files_are_private_by_default(tmp_path):
    store, umask = lp.RunStore(tmp_path / "a/b"), os.umask(0)
    try:
        store.save(COMPLETE)
        store.write_blob("complete", b"x")
        store.append_lines("complete", 0, ["line"])
        store.fork("complete")
    finally:
        os.umask(umask)
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_save_skips_unchanged_views_unless_modified_externally(store, renames):
    long = RECORDED_STORE.load("long")
    store.save(long)
    renames.clear()
    store.save(long)
    assert renames == ["meta.json"]
    path = store.root / "long/context.json"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    (store.root / "long/stages.json").unlink()
    store.save(long)
    assert store.load("long") == long


def test_first_save_syncs_every_file_and_new_directory(tmp_path, synced):
    store = lp.RunStore(tmp_path / "home/runs")
    store.write_blob("run", b"x")
    save_agent(store, create_agent())
    assert set(synced) == get_inodes(tmp_path)


@pytest.mark.parametrize("is_loaded_afresh", [False, True])
def test_working_run_syncs_once_and_heartbeat_never(store, synced, is_loaded_afresh):
    save_agent(store, agent := create_agent())
    agent = load_agent(store) if is_loaded_afresh else agent
    agent.record_call(NOW, "acme", "big", 1)
    agent.add_user_message("more")
    synced.clear()
    save_agent(store, agent)
    save_agent(store, agent, NOW + 30)
    assert synced == [(store.root / "run/run.lvr").stat().st_ino]


@pytest.mark.parametrize("always_sync", [False, True])
@pytest.mark.parametrize("status", ["waiting", "paused", "complete", "error", "cancelled"])
def test_save_syncs_every_view_when_run_stops_working(tmp_path, synced, status, always_sync):
    store, agent = lp.RunStore(tmp_path, always_sync=always_sync), create_agent()
    save_agent(store, agent)
    synced.clear()
    agent.add_user_message("more")
    save_agent(store, agent)
    assert len(synced) == always_sync
    agent.state.status = status
    save_agent(store, agent)
    assert set(synced) >= get_inodes(tmp_path / "run")
    synced.clear()
    save_agent(store, agent, NOW + 30)
    assert (store.root / "run/meta.json").stat().st_ino in synced


@posix_only
def test_macos_sync_uses_full_fsync(store, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(system.fcntl, "fcntl", lambda fd, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", calls.append)
    store.save(make_snapshot())
    assert set(calls) == {51}


def test_save_succeeds_while_reader_has_files_open(store):
    save_agent(store, agent := create_agent())
    agent.add_user_message("one\ntwo")
    agent.finish("a\nb\r\n", NOW)
    with (store.root / "run/meta.json").open("rb") as reader:
        threading.Timer(0.05, reader.close).start()
        save_agent(store, agent)
    assert (store.root / "run/final_output").read_bytes() == b"a\nb\r\n"
    assert b"\r" not in (store.root / "run/meta.json").read_bytes()


def test_save_rejects_unreadable_content(tmp_path):
    store, agent = lp.RunStore(tmp_path, max_file_bytes=3000), create_agent()
    save_agent(store, agent)
    store.append_lines("run", 0, ["x" * 2000])
    before = read_files(tmp_path)
    agent.add_user_message("x" * 3000)
    for write in (
        lambda: save_agent(store, agent),
        lambda: store.write_blob("run", bytes(3001)),
        lambda: store.append_lines("run", 0, ["x" * 2000]),
    ):
        with pytest.raises(lp.FileTooLarge):
            write()
    assert read_files(tmp_path) == before


@pytest.mark.skipif(sys.platform != "win32", reason="these names are fine elsewhere")
@pytest.mark.parametrize("run_id", ["...", "run.", "NUL", "con.txt"])
def test_windows_reserved_names_are_rejected_as_ids(store, run_id):
    with pytest.raises(lp.InvalidRunId):
        store.load(run_id)


@pytest.mark.parametrize(
    ("snapshot", "error"),
    [
        *(
            (lp.Snapshot(build_meta(run_id=run_id, final_output=None)), lp.InvalidRunId)
            for run_id in ("", ".", "..", "../x", "a/b", "a\n", "é", "a" * 256)
        ),
        (lp.Snapshot(build_meta(status="sleeping", final_output=None)), lp.UnsupportedFormat),
        (
            replace(
                COMPLETE,
                stages=lp.load_stages(lp.dump_stages(COMPLETE.stages).replace(b"skipped", b"x")),
            ),
            lp.UnsupportedFormat,
        ),
        (replace(COMPLETE, answer="short"), lp.InvalidDocument),
        (replace(COMPLETE, answer="\ud800"), lp.InvalidDocument),
        (replace(COMPLETE, answer=None), lp.AnswerMissing),
        (replace(make_snapshot(), answer="undescribed"), lp.InvalidDocument),
    ],
)
def test_invalid_snapshot_is_rejected_before_any_write(store, snapshot, error):
    with pytest.raises(error):
        store.save(snapshot)
    assert not store.root.exists()


def test_fork_copies_run(recorded):
    rewrite_meta(recorded, "complete", callback_url="u", callback_secret="s", yolo_profile="p")
    recorded.append_lines("complete", 1, ["a line"])
    for name in ("run.lvr", "blueprint.leviath", "stages/1/other.json"):
        (recorded.root / "complete" / name).write_text("Leviath's")
    before = read_files(recorded.root / "complete")

    new_id = recorded.fork("complete")
    assert re.fullmatch(r"fixer-\d+-[0-9a-f]{12}", new_id)
    fork = recorded.load(new_id)
    meta = fork.meta
    assert (meta.agent_path, meta.yolo, meta.yolo_profile) == ("", False, None)
    assert (meta.callback_url, meta.callback_secret) == (None, None)
    assert (fork.context, fork.answer, meta.status) == (
        COMPLETE.context,
        COMPLETE.answer,
        "complete",
    )
    assert [stage.name for stage in fork.stages] == [stage.name for stage in COMPLETE.stages]
    copied = read_files(recorded.root / new_id)
    assert before.keys() - copied.keys() == {"blueprint.leviath", "stages/1/other.json"}
    changed = {name for name in copied if copied[name] != before[name]}
    assert changed <= {"meta.json", "context.json", "stages.json", "run.lvr"}
    assert read_files(recorded.root / "complete") == before
    with pytest.raises(lp.RunIdInUse):
        recorded.fork("complete", "long")
    assert recorded.load("long") == RECORDED_STORE.load("long")


@pytest.mark.parametrize(
    ("run_id", "status"),
    [
        ("running", "paused"),
        ("waiting-workers", "paused"),
        ("waiting-children", "paused"),
        ("waiting-question", "waiting_input"),
        ("fan-out", "complete"),
        ("fan-out-child-1", "complete"),
        ("long", "complete"),
    ],
)
def test_fork_resets_usage_and_links(recorded, monkeypatch, run_id, status):
    monkeypatch.setattr(time, "time", lambda: NOW)
    before = lp.total_runs(recorded.list_runs().runs)
    fork = recorded.load(recorded.fork(run_id))
    meta = fork.meta
    assert (meta.status, meta.started_at, meta.metadata["forked_from"]) == (status, NOW, run_id)
    assert (meta.parent_run_id, meta.children, meta.depth) == (None, (), 0)
    assert (meta.waiting_on is None) == (status != "waiting_input")
    assert lp.working_secs(meta, NOW + 99) == 0
    assert lp.total_runs(recorded.list_runs().runs) == replace(before, runs=before.runs + 1)
    assert {(stage.prompt_tokens, stage.cost_usd) for stage in fork.stages} == {(0, 0)}


def test_fork_of_interrupted_run_is_paused(recorded):
    rewrite_meta(recorded, "running", status="error", error=INTERRUPTED_ERROR)
    meta = recorded.load_meta(recorded.fork("running"))
    assert (meta.status, meta.error) == ("paused", None)


@pytest.mark.parametrize("release", sorted(p.name for p in (FIXTURES / "written").iterdir()))
@pytest.mark.parametrize("run_id", ["running", "waiting", "complete"])
def test_runs_from_each_release_load_and_continue(store, release, run_id):
    shutil.copytree(FIXTURES / "written" / release, store.root)
    before, loaded = read_files(store.root / run_id), store.load(run_id)
    for kind in DUMP:
        expected = normalize_file(VECTORS_RELEASE, kind, before[f"{kind}.json"])
        assert dump_normalized(VECTORS_RELEASE, kind, getattr(loaded, kind)) == expected
    assert loaded.answer == (before["final_output"].decode() if run_id == "complete" else None)
    agent = lp.restore_agent(loaded)
    agent.window.region("conversation").entries.clear()
    agent.add_user_message("More.")
    assert save_agent(store, agent) == store.load(run_id)
    first, *_, last = store.load_journal(run_id).transcript()
    assert (first.content, last.content) == ("It is in cart.py. Déjà vu?", "More.")


def test_blobs_and_lines_round_trip(store):
    sha256 = store.write_blob("run", b"abc")
    assert sha256.startswith("ba7816bf") and store.read_blob("run", sha256) == b"abc"
    store.append_lines("run", 2, ["one", "twö"])
    store.append_lines("run", 2, "three", "logs")
    expected = {"output.log": "one\ntwö\n".encode(), "logs.log": b"three\n"}
    assert read_files(store.root / "run/stages/2") == expected
    with pytest.raises(lp.InvalidArgument):
        store.append_lines("run", "../..", ["x"])
    store.append_lines("run", 2, ["", "a\rb\x0c"])
    assert store.read_lines("run", 2) == ["one", "twö", "", "a\rb\x0c"]
    assert (store.read_lines("run", 2, "logs"), store.read_lines("run", 0)) == (["three"], [])
    with pytest.raises(lp.RunNotFound):
        store.read_lines("nobody", 0)


def test_delete_removes_run(journal_store, monkeypatch):
    save_agent(journal_store, agent := create_agent())
    journal_store.write_blob("run", b"x")
    seen, unlink = [], os.unlink

    def record_and_delegate(*arguments, **options):
        unlink(*arguments, **options)
        seen.append("run" in lp.RunStore(journal_store.root).scan().runs)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", record_and_delegate)
        journal_store.delete("run")
    assert len(seen) >= 4 and not any(seen) and not (journal_store.root / "run").exists()
    with pytest.raises(lp.RunDeleted):
        save_agent(journal_store, agent)
    with pytest.raises(lp.RunNotFound):
        journal_store.delete("run")

    before = read_files(journal_store.root)
    for run_id in ("running", "paused", "waiting-question"):
        with pytest.raises(lp.RunOwnedByLeviath):
            journal_store.delete(run_id)
    journal_store.delete("fan-out")
    assert {
        name.partition("/")[0] for name in before.keys() - read_files(journal_store.root).keys()
    } == {"fan-out"}


@posix_only
def test_delete_follows_no_link(store, tmp_path):
    store.save(make_snapshot())
    (outside := tmp_path / "outside").mkdir()
    (outside / "meta.json").touch()
    (store.root / "run/blobs").symlink_to(outside)
    (store.root / "link").symlink_to(outside)
    store.delete("run")
    with pytest.raises(lp.StorageError, match="symbolic link"):
        store.delete("link")
    assert (outside / "meta.json").exists()


def test_writes_are_rejected_for_run_that_leviath_owns(recorded):
    simulate_leviath_resume(recorded, "running")
    before = read_files(recorded.root / "running")
    with pytest.raises(lp.RunOwnedByLeviath):
        recorded.write_blob("running", b"x")
    with pytest.raises(lp.RunOwnedByLeviath):
        recorded.append_lines("running", 0, ["x"])
    assert read_files(recorded.root / "running") == before


def test_run_ids_and_default_directory_follow_leviath(monkeypatch):
    assert re.fullmatch(r"caf--a-b-5-[0-9a-f]{12}", lp.new_run_id("café a_b", 5))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, "/home/demo")
    for name in ("LEVIATH_HOME", "LEVIATH_RUNS_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert lp.default_runs_dir().as_posix() == "/home/demo/.leviath/runs"
    monkeypatch.setenv("LEVIATH_HOME", "/lev")
    assert lp.default_runs_dir().as_posix() == "/lev/.leviath/runs"
    monkeypatch.setenv("LEVIATH_RUNS_DIR", "/runs")
    assert lp.default_runs_dir().as_posix() == "/runs"


@pytest.mark.parametrize("moment", ["listdir", "replace"])
def test_fork_is_complete_or_fails_during_concurrent_deletion(store, monkeypatch, moment):
    store.save(make_snapshot())
    for data in (b"one", b"two"):
        store.write_blob("run", data)
    real = getattr(os, moment)

    def delete_first(*arguments):
        monkeypatch.setattr(os, moment, real)
        store.delete("run")
        return real(*arguments)

    monkeypatch.setattr(os, moment, delete_first)
    with pytest.raises(lp.RunNotFound):
        store.fork("run", "fork")
    assert not list_root(store.root)


@posix_only
@pytest.mark.parametrize("code", [errno.EBADF, errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_save_ignores_unsupported_directory_sync_but_not_io_error(store, monkeypatch, code):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(lp.StorageError) if code == errno.EIO else nullcontext():
        assert save_agent(store, create_agent()) == store.load("run")
