"""Erased data is unrecoverable, and every leftover file is visible in a listing."""

import os
import random
import shutil
import time

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from leviath_persistence.cli.commands import lev_runs
from leviath_persistence.store.disk.directory import Directory
from support import (
    NOW,
    create_agent,
    dump_store,
    list_root,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    posix_only,
    read_files,
    reopen_store,
    rewrite_meta,
    save_agent,
)


@pytest.fixture
def store(tmp_path):
    return lp.RunStore(tmp_path / "runs", always_sync=False)


def has_text(store, text):
    return any(text in data for data in dump_store(store).values())


def save_chat_with_secret(store):
    """Each of its saves has one call, and the last has removed the secret."""
    agent = create_agent()
    for number in range(6):
        agent.record_call(NOW, "acme", "big", number, cost_usd=1.25)
        agent.add_user_message("SECRET" if number == 0 else f"message {number}")
        if number == 5:
            del agent.window.region("conversation").entries[0]
        save_agent(store, agent)
    return agent


@pytest.mark.both_stores
def test_compaction_retains_valid_calls_with_any_bit_corrupt(store):
    save_chat_with_secret(store)
    present, original = store.load("run"), read_files(store.root / "run")
    journal, rng = original["run.lvr"], random.Random(0)
    for at in [*range(14), *rng.sample(range(len(journal)), 60), *range(-384, 0, 23)]:
        corrupted = bytearray(journal)
        corrupted[at] ^= 1 << rng.randrange(8)
        (store.root / "run/run.lvr").write_bytes(corrupted)
        store.forget_history("run")
        calls = store.load_journal("run").model_calls
        assert store.load("run") == present and not has_text(store, b"SECRET")
        assert len(calls) >= 5 and {call.cost_usd for call in calls} == {1.25}
        assert len({call.prompt_tokens for call in calls}) == len(calls)


@pytest.mark.both_stores
def test_compaction_succeeds_with_corrupt_view(store):
    save_chat_with_secret(store)
    path = store.root / "run/run.lvr"
    path.write_bytes(path.read_bytes().replace(b"message 2", b"massage 2"))
    (store.root / "run/stages.json").write_text("SECRET")
    store.forget_history("run")
    assert load_conversation_texts(store)[1] == "message 2" and not has_text(store, b"SECRET")


@pytest.mark.both_stores
def test_compaction_rewrites_stale_view_and_preserves_cancel(store):
    agent = create_agent()
    agent.add_user_message("SECRET")
    save_agent(store, agent)
    stale = (store.root / "run/context.json").read_bytes()
    agent.window.region("conversation").entries.clear()
    save_agent(store, agent)
    (store.root / "run/context.json").write_bytes(stale)
    rewrite_meta(store, "run", status="cancelled")
    store.forget_history("run")
    assert not has_text(store, b"SECRET") and store.load_meta("run").status == "cancelled"
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)
    agent.cancel(NOW)
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.both_stores
def test_compaction_removes_only_history_only_blobs(store):
    agent = create_agent()
    names = ["unnamed", "in metadata", "in an artifact", "twice", "gone from metadata", "gone"]
    hashes = {name: store.write_blob("run", name.encode()) for name in names}
    twice = store.attach("run", b"twice", "text/plain")
    agent.add_user_message([twice], metadata=f"\x1f{hashes['in metadata']}a")
    deleted = store.attach("run", b"gone", "text/plain")
    agent.add_user_message([twice, deleted], metadata={"state": hashes["gone from metadata"]})
    artifact = lp.Artifact(name="a", path="a", mime_type="a/b", sha256=hashes["in an artifact"])
    agent.final_output = lp.FinalOutput("done", "plan", NOW, artifacts=[artifact])
    save_agent(store, agent)
    agent.window.region("conversation").entries.pop()
    save_agent(store, agent)
    store.forget_history("run")
    left = read_files(store.root / "run/blobs").values()
    assert sorted(data.decode() for data in left) == sorted(names[:4])


LATE_WRITES = [
    lambda store: store.attach("run", b"SECRET", "text/plain"),
    lambda store: store.append_lines("run", 0, ["SECRET"]),
]


@pytest.mark.both_stores
@pytest.mark.parametrize("write", LATE_WRITES)
@pytest.mark.parametrize("has_saved", [False, True])
@pytest.mark.parametrize("deleter", ["the same store", "another store", "Leviath"])
def test_write_after_deletion_is_rejected_while_agent_exists(store, write, has_saved, deleter):
    store.save(make_snapshot())
    agent = load_agent(store)
    if has_saved:
        save_agent(store, agent)
    if deleter == "Leviath":
        shutil.rmtree(store.root / "run")
    else:
        (store if deleter == "the same store" else reopen_store(store)).delete("run")
    with pytest.raises(lp.RunDeleted):
        write(store)
    assert not list_root(store.root)


@pytest.mark.both_stores
def test_new_run_can_reuse_deleted_id_while_old_agent_exists(store):
    save_agent(store, old := create_agent())
    store.delete("run")
    with lp.hold(store, "run", start=lambda: create_agent(now=NOW + 5)):
        first = store.write_blob("run", b"first")
    assert store.read_blob("run", first) == b"first"
    with pytest.raises(lp.RunIdInUse):
        save_agent(store, old)

    loaded = store.load("run")
    store.delete("run")
    store.take_over("run")
    second = store.write_blob("run", b"second")
    store.save(loaded)
    assert store.read_blob("run", second) == b"second"


def set_file_age(directory, days):
    then = time.time() - days * 86400
    for path in (directory, *directory.rglob("*")):
        os.utime(path, (then, then))


def run_prune(store, *options):
    arguments = ["prune", "--dir", str(store.root), "--older-than", "2d", *options]
    result = CliRunner().invoke(lev_runs, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.both_stores
@pytest.mark.parametrize("write", LATE_WRITES)
def test_orphaned_directory_is_listed_when_old_and_pruned_by_age(store, write):
    write(store)
    assert store.scan() == ({}, [])
    set_file_age(store.root / "run", days=1)
    (problem,) = store.list_runs().problems
    assert problem.path == store.root / "run" and "never saved" in str(problem)
    run_prune(store, "--yes")
    set_file_age(store.root / "run", days=3)
    run_prune(store, "--yes", "--label", "user=ann")
    assert "would remove run (no run, " in run_prune(store) and has_text(store, b"SECRET")
    with lp.hold(store, "run", start=create_agent):
        assert run_prune(store, "--yes") == "removed 0 runs\n"
    for name in ("run.lvr", "meta.json", "context.json", "stages.json"):
        (store.root / "run" / name).unlink()
    assert "removed 0 runs and 1 folder without a run" in run_prune(store, "--yes")
    assert not list_root(store.root)


@pytest.mark.both_stores
@pytest.mark.parametrize(
    "foreign",
    ["notes.txt", "context.json", "blobs/photo.png", "stages/0/mine.log", "stages/x/logs.log"],
)
def test_prune_retains_directory_with_foreign_entry(store, foreign):
    store.save(make_snapshot("source"))
    store.write_blob("run", b"ours")
    (store.root / "run" / foreign).parent.mkdir(parents=True, exist_ok=True)
    (store.root / "run" / foreign).write_text("theirs")
    (store.root / "empty").mkdir()
    set_file_age(store.root, days=3)
    before = dump_store(store)
    run_prune(store, "--yes")
    with pytest.raises(lp.RunIdInUse):
        store.fork("source", "run")
    if foreign != "context.json":  # That could be a run whose other files were lost.
        with pytest.raises(lp.RunNotFound):
            store.delete("run")
    assert dump_store(store) == before and (store.root / "empty").exists()
    assert ["unrelated files" in str(problem) for problem in store.list_runs().problems] == [True]


@pytest.mark.both_stores
@posix_only
def test_symbolic_link_counts_as_foreign_entry(store, tmp_path):
    store.append_lines("run", 0, ["ours"])
    (tmp_path / "elsewhere").mkdir()
    (store.root / "run/blobs").symlink_to(tmp_path / "elsewhere")
    set_file_age(store.root, days=3)
    run_prune(store, "--yes")
    assert (store.root / "run/blobs").is_symlink()


@pytest.mark.both_stores
def test_fork_can_be_retried_after_killed_fork(store):
    store.save(make_snapshot())
    expected = store.write_blob("run", b"wanted")
    store.write_blob("fork", b"SECRET of another run")
    for name in (".lp-held", ".lp-tmp-run.lvr", "blobs/.lp-tmp-0"):
        (store.root / "fork" / name).write_text("")
    assert store.fork("run", "fork") == "fork"
    assert store.read_blob("fork", expected) == b"wanted" and not has_text(store, b"SECRET")


def test_running_fork_is_protected_from_prune_and_other_forks(store, monkeypatch):
    store.save(make_snapshot())
    expected = store.write_blob("run", b"wanted")
    copy_subfolder = Directory.copy_subdirectory

    def interrupt_after_blobs(*arguments):
        monkeypatch.undo()
        copy_subfolder(*arguments)
        set_file_age(store.root / "fork", days=3)
        run_prune(store, "--yes")
        with pytest.raises(lp.RunIdInUse):
            store.fork("run", "fork")

    monkeypatch.setattr(Directory, "copy_subdirectory", interrupt_after_blobs)
    assert store.read_blob(store.fork("run", "fork"), expected) == b"wanted"
