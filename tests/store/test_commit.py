"""Saves are atomic, and a stale view is recovered from the journal."""

import errno
import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk import system
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    dump_store,
    encode_journal,
    list_root,
    load_agent,
    load_conversation_texts,
    read_files,
    read_record_kinds,
    read_records,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
)

VIEWS = ["final_output", "context.json", "stages.json", "meta.json"]


def request_approval(agent, answer="second"):
    """A turn that changes every view."""
    agent.record_call(NOW + 1, "acme", "big", 10)
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="drop", arguments={})])
    agent.final_output = lp.FinalOutput(answer, "plan", NOW + 1)
    agent.wait(lp.ToolApproval(), NOW + 1)
    return lp.snapshot_agent(agent, NOW + 1)


@pytest.fixture
def agent(store):
    agent = create_agent()
    agent.final_output = lp.FinalOutput("first", "plan", NOW)
    save_agent(store, agent)
    return agent


def remove_journal(store):
    (store.root / "run/run.lvr").unlink()


def edit_view(store):
    path = store.root / "run/context.json"
    path.write_bytes(path.read_bytes().replace(b"Help", b"Edit"))
    rewrite_meta(store, "run", title="By hand")


@pytest.mark.parametrize("goes_on", ["retry", "restored"])
@pytest.mark.parametrize("prepare", [id, remove_journal, edit_view])
def test_failure_at_any_write_leaves_old_or_new_state(store, agent, prepare, goes_on):
    prepare(store)
    pristine = shutil.copytree(store.root, store.root.with_name("pristine"))
    outcomes = set()
    for failing in count():
        shutil.rmtree(store.root / "run")
        shutil.copytree(pristine / "run", store.root / "run")
        old = store.load("run")
        new, calls = request_approval(lp.restore_agent(old)), count()

        def fail_once(real, failing=failing, calls=calls):
            def call(*arguments):
                if next(calls) == failing:
                    raise OSError(errno.EIO, "Input/output error")
                return real(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", fail_once(os.replace))
            patch.setattr(os, "fsync", fail_once(lambda fd: None))
            with suppress(lp.StorageError):
                store.save(new)
        if next(calls) <= failing:
            break  # The save has no more writes to fail.
        outcomes.add([old, new].index(store.load("run")))
        if goes_on == "retry":
            store.save(new)
            assert len(store.load_journal("run").model_calls) == 1
        else:
            new = save_agent(store, load_agent(store))
        remove_journal(store)
        assert store.load("run") == new
    assert outcomes == {0, 1}


def test_transaction_truncated_at_any_byte_is_ignored(store, agent):
    old, before = store.load("run"), read_files(store.root / "run")
    store.save(request_approval(agent))
    original = (store.root / "run/run.lvr").read_bytes()
    start = len(before["run.lvr"])
    for cut in (
        *range(start, start + 30),
        *range(start + 30, len(original), 97),
        len(original) - 1,
    ):
        for name, data in (before | {"run.lvr": original[:cut] + bytes(cut % 2 * 50)}).items():
            (store.root / "run" / name).write_bytes(data)
        assert store.load("run") == old and len(list(store.load_journal("run").points())) == 1
        new = request_approval(load_agent(store))
        store.save(new)
        assert (
            read_record_kinds(store).count("SaveOpening")
            == read_record_kinds(store).count("SaveSeal")
            == 2
        )


def test_load_returns_previous_commit_when_last_transaction_is_torn(store, agent):
    old, before = store.load("run"), read_files(store.root / "run")
    store.save(request_approval(agent))
    journal = bytearray((store.root / "run/run.lvr").read_bytes())
    journal[len(before["run.lvr"]) : -400] = bytes(len(journal) - 400 - len(before["run.lvr"]))
    for name, data in (before | {"run.lvr": journal}).items():
        (store.root / "run" / name).write_bytes(data)
    assert store.load("run") == old
    assert save_agent(store, load_agent(store)) == store.load("run")
    assert len(list(store.load_journal("run").points())) == 2


@pytest.mark.parametrize("harm", ["earlier", "missing", "empty", "zeros"])
@pytest.mark.parametrize("name", VIEWS)
def test_stale_view_is_recovered_from_journal_and_rewritten(store, agent, name, harm):
    path = store.root / "run" / name
    earlier = path.read_bytes()
    request_approval(agent, "between")
    save_agent(store, agent)
    store.save(new := request_approval(agent))
    right = dump_store(store)
    path.write_bytes({"earlier": earlier, "zeros": bytes(99)}.get(harm, b""))
    if harm == "missing":
        path.unlink()
    assert store.load("run") == new and store.list_runs().runs == [new.meta]
    parts = store.load_meta, store.load_context, store.load_stages, store.load_answer
    assert lp.Snapshot(*(load("run") for load in parts)) == new
    (restored,) = lp.restore_unfinished(store).agents
    assert restored.state.status == "waiting" and dump_store(store) == right


def test_manual_edit_is_ignored_and_overwritten_by_next_save(store, agent):
    saved, right = store.load("run"), dump_store(store)
    edit_view(store)
    (store.root / "run/final_output").write_text("An edited answer")
    assert store.load("run") == saved and store.list_runs().runs == [saved.meta]
    save_agent(store, agent)
    assert dump_store(store) == right


@pytest.mark.parametrize("ends", [False, True])
def test_interrupted_status_in_stale_view_is_ignored(store, agent, ends):
    stale = json.loads((store.root / "run/meta.json").read_bytes())
    new = request_approval(agent)
    if ends:
        agent.finish("done", NOW + 1)
        new = lp.snapshot_agent(agent, NOW + 1)
    store.save(new)
    (store.root / "run/meta.json").write_text(
        json.dumps(stale | {"status": "error", "error": INTERRUPTED_ERROR})
    )
    assert store.load("run") == new and store.list_runs().runs == [new.meta]
    assert len(lp.restore_unfinished(store).agents) == (not ends)
    assert (store.root / "run/meta.json").read_bytes() == lp.dump_meta(new.meta)


def test_cancel_in_stale_view_sets_only_status(store, agent):
    stale = json.loads((store.root / "run/meta.json").read_bytes())
    store.save(new := request_approval(agent))
    (store.root / "run/meta.json").write_text(json.dumps(stale | {"status": "cancelled"}))
    meta = new.meta.model_copy(update={"status": "cancelled", "waiting_on": None})
    assert store.load("run") == replace(new, meta=meta) and store.list_runs().runs == [meta]
    assert not lp.restore_unfinished(store).agents


def test_restore_unfinished_finds_run_resumed_only_in_journal(store, agent):
    agent.cancel(NOW)
    stopped = lp.dump_meta(save_agent(store, agent).meta)
    agent.resume(NOW + 1)
    save_agent(store, agent, NOW + 1)
    (store.root / "run/meta.json").write_bytes(stopped)
    assert [element.state.status for element in lp.restore_unfinished(store).agents] == ["active"]


@pytest.mark.parametrize("record", range(7))
def test_corrupt_record_affects_only_history(store, agent, record):
    agent.add_user_message("kept")
    new = save_agent(store, agent)
    records = read_records(path := store.root / "run/run.lvr")
    assert len(records) == 7
    records[record] = records[record][:-60] + b"\xff" * 20 + records[record][-40:]
    path.write_bytes(encode_journal(records))
    assert (
        store.load("run")
        == new
        == replace(store.load(store.fork("run")), meta=new.meta, stages=new.stages)
    )
    reloaded = load_agent(store)
    reloaded.add_user_message("more")
    assert save_agent(store, reloaded) == store.load("run") and load_conversation_texts(store) == [
        "kept",
        "more",
    ]


def test_checksum_detects_changed_byte(store, agent):
    agent.add_user_message("pay 100")
    save_agent(store, agent)
    path = store.root / "run/run.lvr"
    path.write_bytes(path.read_bytes().replace(b"pay 100", b"pay 900"))
    with pytest.raises(lp.InvalidDocument, match="does not match"):
        store.load_journal("run").transcript()
    (store.root / "run/context.json").write_bytes(b"")
    with pytest.raises(lp.InvalidDocument, match="does not match"):
        store.load("run")
    agent.state.iteration += 1
    repaired = save_agent(store, agent)
    (store.root / "run/context.json").write_bytes(b"")
    assert store.load("run") == repaired


@pytest.mark.parametrize("lost", [["meta.json"], VIEWS])
def test_directory_with_only_journal_commit_is_run(store, agent, lost):
    saved = store.load("run")
    for name in lost:
        (store.root / "run" / name).unlink()
    assert store.load("run") == saved and store.list_runs().runs == [saved.meta]
    with pytest.raises(lp.RunIdInUse):
        save_agent(store, create_agent(now=5))
    with lp.hold(store, "run", start=lambda: create_agent(now=5)) as held:
        held.add_user_message("more")
    assert store.load_answer("run") == "first" and read_files(store.root / "run").keys() >= set(
        VIEWS
    )
    store.delete("run")
    assert not list_root(store.root)


def flip_bit(path, original, at, bit=0):
    path.write_bytes(original[:at] + bytes([original[at] ^ 1 << bit]) + original[at + 1 :])


COMMIT_RECORD_BYTES = 384


@pytest.mark.parametrize("views", ["old", "gone"])
def test_corrupt_last_commit_record_yields_its_state_or_error(store, agent, views):
    before = read_files(store.root / "run")
    store.save(new := request_approval(agent))
    path = store.root / "run/run.lvr"
    original = path.read_bytes()
    for name in VIEWS:
        view = store.root / "run" / name
        view.write_bytes(before[name]) if views == "old" else view.unlink()
    outcomes = set()
    for at in range(len(original) - COMMIT_RECORD_BYTES, len(original)):
        flip_bit(path, original, at, bit=at % 5)
        try:
            assert store.load("run") == new
            outcomes.add("its save")
        except lp.InvalidDocument:
            outcomes.add("an error")
    assert outcomes == {"its save", "an error"}


@pytest.mark.parametrize("is_first_save", [False, True])
def test_corrupt_last_commit_record_affects_only_history_with_valid_views(store, is_first_save):
    agent = create_agent()
    if not is_first_save:
        save_agent(store, agent)
    store.save(new := request_approval(agent))
    right = read_files(store.root / "run")
    path, original = store.root / "run/run.lvr", right["run.lvr"]
    for at in range(len(original) - COMMIT_RECORD_BYTES, len(original), 7):
        for name, data in right.items():
            (store.root / "run" / name).write_bytes(data)
        flip_bit(path, original, at, bit=at % 8)
        assert store.load("run") == new
        reloaded = load_agent(store)
        reloaded.add_user_message("more")
        saved = save_agent(store, reloaded)
        assert store.load("run") == saved
        assert next(store.load_journal("run").points(reverse=True)).context == saved.context


def test_live_writer_continues_after_commit_record_is_zeroed(store, agent):
    store.save(new := request_approval(agent))
    path = store.root / "run/run.lvr"
    path.write_bytes(path.read_bytes()[:-COMMIT_RECORD_BYTES] + bytes(COMMIT_RECORD_BYTES))
    assert store.load("run") == new
    agent.add_user_message("more")
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.parametrize("after_a_cut_save", [False, True])
def test_records_appended_by_leviath_are_never_truncated(store, agent, after_a_cut_save):
    if after_a_cut_save:
        store.save(request_approval(agent))
        (path := store.root / "run/run.lvr").write_bytes(encode_journal(read_records(path)[:-2]))
    simulate_leviath_resume(store)
    before = dump_store(store)
    for write in (lambda: save_agent(store, agent), lambda: store.forget_history("run")):
        with pytest.raises(lp.RunOwnedByLeviath):
            write()
    assert dump_store(store) == before and not lp.restore_unfinished(store).agents


def test_leviath_retains_run_when_it_resumes_during_save(store, agent, monkeypatch):
    monkeypatch.setattr(system, "sync_file", lambda _: simulate_leviath_resume(store))
    with pytest.raises(lp.RunOwnedByLeviath):
        store.save(request_approval(agent))
    assert (
        read_record_kinds(store)[-1] == "OwnershipChanged"
        and read_record_kinds(store).count("SaveSeal") == 1
    )


@pytest.mark.parametrize("left", [None, 0, 3, 6, 40, 900, 2000])
def test_missing_or_torn_journal_affects_only_history(store, agent, left):
    path, old = store.root / "run/run.lvr", store.load("run")
    path.unlink() if left is None else path.write_bytes(path.read_bytes()[:left])
    assert store.load("run") == old
    store.save(new := request_approval(agent))
    assert store.load("run") == new
    assert [point.meta for point in store.load_journal("run").points()] == [old.meta, new.meta]


def test_load_is_consistent_during_concurrent_save_and_compaction(store, agent, monkeypatch):
    real, saved = system.open_file, []

    def save_concurrently(path, *arguments):
        if path.endswith("context.json"):
            monkeypatch.setattr(system, "open_file", real)
            saved.append(request_approval(agent))
            store.save(saved[0])
            store.forget_history("run")
        return real(path, *arguments)

    monkeypatch.setattr(system, "open_file", save_concurrently)
    assert [store.load("run")] == saved
