"""On a case-insensitive file system, "Alice" resolves to the directory "alice"."""

import asyncio
import hashlib
import os
import shutil

import pytest

import leviath_persistence as lp
from support import NOW, create_agent, dump_store, reopen_store, save_agent

BLOB = hashlib.sha256(b"passport").hexdigest()


@pytest.fixture
def store(store):
    agent = create_agent("alice")
    agent.finish("Done.", NOW)
    save_agent(store, agent)
    store.write_blob("alice", b"passport")
    store.append_lines("alice", 0, ["private"])
    save_agent(store, create_agent("bob"))
    if not (store.root / "Alice").exists():  # Imitate a case-insensitive file system.
        (store.root / "alice").rename(store.root / "Alice")
    return reopen_store(store)


def run_turn(store, run_id):
    with lp.hold(store, run_id, start=lambda: create_agent(run_id)):
        pytest.fail("hold gave an agent")


def take_over_and_save(store, run_id):
    store.take_over(run_id)
    save_agent(store, create_agent(run_id))


CALLS = {
    "load": lp.RunStore.load,
    "load_meta": lp.RunStore.load_meta,
    "load_context": lp.RunStore.load_context,
    "load_stages": lp.RunStore.load_stages,
    "load_answer": lp.RunStore.load_answer,
    "load_journal": lp.RunStore.load_journal,
    "read_blob": lambda store, run_id: store.read_blob(run_id, BLOB),
    "read_lines": lambda store, run_id: store.read_lines(run_id, 0),
    "wait": lambda store, run_id: asyncio.run(lp.wait_for_run(store, run_id, timeout_secs=5)),
    "fork from": lp.RunStore.fork,
    "fork to": lambda store, run_id: store.fork("bob", run_id),
    "save": lambda store, run_id: save_agent(store, create_agent(run_id)),
    "take_over": take_over_and_save,
    "hold": run_turn,
    "write_blob": lambda store, run_id: store.write_blob(run_id, b"other"),
    "append_lines": lambda store, run_id: store.append_lines(run_id, 0, ["other"]),
    "forget_history": lp.RunStore.forget_history,
    "delete": lp.RunStore.delete,
}


@pytest.mark.parametrize("call", CALLS)
def test_id_in_other_case_is_rejected_without_changes(store, call):
    before = dump_store(store)
    with pytest.raises(lp.RunIdInUse):
        CALLS[call](store, "Alice")
    assert dump_store(store) == before


def test_hold_rejects_directory_copied_from_other_run(store):
    shutil.copytree(store.root / "bob", store.root / "copy")
    with pytest.raises(lp.RunIdInUse, match="copy of run 'bob'"):
        run_turn(store, "copy")


@pytest.mark.parametrize("call", ["save", "hold", "write_blob", "read_blob", "read_lines"])
def test_id_in_another_case_is_rejected_before_the_first_save(tmp_path, monkeypatch, call):
    store = lp.RunStore(tmp_path / "uploads")
    store.write_blob("Alice", b"passport")
    if not (store.root / "alice").exists():
        # Imitate a case-insensitive lookup. test_file_systems.py uses a real one.
        lstat = os.lstat
        real_path = str(store.root / "Alice")

        def lstat_ignoring_case(path):
            return lstat(real_path if str(path).lower() == real_path.lower() else path)

        monkeypatch.setattr(os, "lstat", lstat_ignoring_case)
    with pytest.raises(lp.RunIdInUse, match="differs only in case"):
        CALLS[call](store, "alice")
    assert store.read_blob("Alice", BLOB) == b"passport"
