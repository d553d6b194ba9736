"""A save commits only if it descends from the latest commit."""

import copy
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest
from pydantic import TypeAdapter

import leviath_persistence as lp
from leviath_persistence.store.disk import system
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    pickle_round_trip,
    posix_only,
    read_files,
    reopen_store,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
)


def mark_interrupted(store):
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR, updated_at=NOW + 9)


def cancel_run(store):
    rewrite_meta(store, "run", status="cancelled", updated_at=NOW + 9)


def save_with_other_agent(change):
    def inject_change(store):
        change(agent := load_agent(store))
        save_agent(store, agent)

    return inject_change


def edit_stage_record(agent):
    agent.ledger.records[0] = agent.ledger.records[0].model_copy(update={"runaway_warned": True})


def replace_run(store):
    store.delete("run")
    store.save(make_snapshot(now=1))


def copy_by_components(agent):
    parts = {name: copy.copy(getattr(agent, name)) for name in lp.Agent.__slots__}
    parts["ledger"] = copy.deepcopy(agent.ledger)
    return lp.Agent(**parts | {"window": agent.window.copy()})


CLONES = [copy.deepcopy, pickle_round_trip, copy_by_components]


LOCAL_CHANGES = {
    "the window": save_with_other_agent(lambda a: a.add_user_message("theirs")),
    "a call": save_with_other_agent(lambda a: a.record_call(NOW, "acme", "big", 1)),
    "the title": save_with_other_agent(lambda a: setattr(a.metadata, "title", "Theirs")),
    "the ledger": save_with_other_agent(edit_stage_record),
    "an answer": save_with_other_agent(lambda a: a.finish("theirs", NOW)),
}
CONCURRENT_CHANGES = {
    **{name: (inject_change, lp.RunTakenOver) for name, inject_change in LOCAL_CHANGES.items()},
    "a cancel": (cancel_run, lp.RunCancelled),
    "a deletion": (lambda s: shutil.rmtree(s.root / "run"), lp.RunDeleted),
    "another run": (replace_run, lp.RunIdInUse),
    "Leviath": (simulate_leviath_resume, lp.RunOwnedByLeviath),
}


@pytest.fixture(params=["has saved", "was restored"])
def agent(request, store):
    save_agent(store, agent := create_agent())
    return agent if request.param == "has saved" else load_agent(store)


def assert_rejected(store, snapshot, error):
    stored = read_files(store.root.parent)
    for _ in range(2):
        with pytest.raises(error):
            store.save(snapshot)
    assert read_files(store.root.parent) == stored


@pytest.mark.parametrize("case", CONCURRENT_CHANGES)
def test_only_take_over_overwrites_concurrent_change(store, agent, case):
    inject_change, error = CONCURRENT_CHANGES[case]
    inject_change(store)
    agent.record_call(NOW + 50, "acme", "big", 500)
    agent.finish("ours", NOW + 50)
    for saver in (store, reopen_store(store)):
        assert_rejected(saver, lp.snapshot_agent(agent, NOW + 50), error)
    store.take_over("run")
    if error is lp.RunOwnedByLeviath:
        assert_rejected(store, lp.snapshot_agent(agent, NOW + 50), error)
    else:
        assert save_agent(store, agent, NOW + 50) == store.load("run")


@pytest.mark.parametrize(
    ("hide", "status"), [(mark_interrupted, "active"), (cancel_run, "cancelled")]
)
@pytest.mark.parametrize("work", LOCAL_CHANGES)
def test_interruption_or_cancel_does_not_hide_concurrent_commit(store, agent, work, hide, status):
    LOCAL_CHANGES[work](store)
    hide(store)
    agent.state.status = status
    assert_rejected(store, lp.snapshot_agent(agent, NOW + 50), lp.RunTakenOver)


@pytest.mark.parametrize(
    ("inject_change", "status"),
    [
        (mark_interrupted, "active"),
        (cancel_run, "cancelled"),
        (save_with_other_agent(lambda a: setattr(a.state, "status", "cancelled")), "cancelled"),
    ],
)
def test_interruption_or_cancel_alone_is_not_concurrent_commit(store, agent, inject_change, status):
    inject_change(store)
    agent.add_user_message("the last turn")
    agent.state.status = status
    assert save_agent(store, agent, NOW + 50) == store.load("run")


@pytest.fixture
def without_journal(store):
    store.save(make_snapshot())
    (store.root / "run/run.lvr").unlink()
    return store


@pytest.mark.parametrize("inject_change", [mark_interrupted, cancel_run])
def test_run_without_journal_continues_when_loaded_after_leviath_rewrite(
    without_journal, inject_change
):
    store = without_journal
    inject_change(store)
    agent = load_agent(store)
    agent.resume(NOW)
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.parametrize(
    ("inject_change", "error"),
    [
        (lambda s: rewrite_meta(s, "run", title="Theirs"), lp.RunTakenOver),
        (lambda s: (s.root / "run/context.json").write_text("{}"), lp.RunTakenOver),
        (lambda s: (s.root / "run/meta.json").write_text("{"), lp.RunTakenOver),
        (LOCAL_CHANGES["the window"], lp.RunTakenOver),
        (mark_interrupted, lp.RunTakenOver),
        (cancel_run, lp.RunCancelled),
    ],
)
def test_run_without_journal_is_identified_by_content_hash(without_journal, inject_change, error):
    store, agent = without_journal, load_agent(without_journal)
    inject_change(store)
    assert_rejected(store, lp.snapshot_agent(agent, NOW), error)
    store.take_over("run")
    assert save_agent(store, agent) == store.load("run")


def test_heartbeat_is_not_conflict_without_journal(without_journal):
    store, path = without_journal, without_journal.root / "run/meta.json"
    agent = load_agent(store)
    path.write_bytes(path.read_bytes().replace(b'"updated_at": %d' % NOW, b'"updated_at": 5'))
    assert save_agent(store, agent) == store.load("run")


def test_two_new_agents_cannot_both_create_run(store):
    store.save(make_snapshot())
    assert_rejected(store, make_snapshot(), lp.RunTakenOver)


def test_pickled_heartbeat_overwrites_no_commit(store):
    store.save(pickle_round_trip(lp.snapshot_agent(old := create_agent(), NOW)))
    LOCAL_CHANGES["the window"](store)
    assert_rejected(store, pickle_round_trip(lp.snapshot_agent(old, NOW + 30)), lp.RunTakenOver)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_agent_in_forked_process_is_separate_writer(store, agent):
    if (child := os.fork()) == 0:
        try:
            agent.add_user_message("the child's")
            save_agent(store, agent)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert load_conversation_texts(store) == ["the child's"]
    assert_rejected(store, lp.snapshot_agent(agent, NOW), lp.RunTakenOver)


@pytest.mark.both_stores
def test_late_snapshot_does_not_replace_later_heartbeat(store):
    save_agent(store, agent := create_agent())
    agent.metadata.title = "For a moment"
    late = lp.snapshot_agent(agent, NOW)
    agent.metadata.title = None
    latest = save_agent(store, agent, NOW + 1)
    store.save(late)
    assert store.load("run") == latest


def test_run_loaded_after_cancel_continues_until_next_cancel(store):
    store.save(make_snapshot())
    cancel_run(store)
    (agent := load_agent(store)).resume(NOW)
    assert save_agent(store, agent) == store.load("run")
    cancel_run(store)
    assert_rejected(store, lp.snapshot_agent(agent, NOW), lp.RunCancelled)


@pytest.mark.parametrize("marked_when_loaded", [False, True])
def test_new_host_takes_over_run_during_deploy(store, marked_when_loaded):
    save_agent(store, old := create_agent())
    if marked_when_loaded:
        mark_interrupted(store)
    new = load_agent(reopen_store(store))
    save_agent(store, old, NOW + 30)
    save_agent(store, new, NOW + 31)
    assert_rejected(store, lp.snapshot_agent(old, NOW + 60), lp.RunTakenOver)
    save_agent(store, new, NOW + 61)


@pytest.mark.both_stores
def test_alternating_workers_never_conflict(store):
    store.save(make_snapshot())
    stores = [store, reopen_store(store)]
    for number in range(6):
        agent = load_agent(stores[number % 2])
        agent.add_user_message(str(number))
        save_agent(stores[number % 2], agent)
    assert load_conversation_texts(store) == list("012345")


@pytest.mark.both_stores
def test_cancelled_run_can_be_restored_and_resumed(store):
    store.save(make_snapshot(status="cancelled"))
    agent = load_agent(store)
    agent.state.status = "active"
    assert save_agent(store, agent) == store.load("run")


@pytest.mark.both_stores
def test_older_snapshot_never_replaces_newer(store, agent):
    snapshots = []
    for number in range(30):
        agent.add_user_message(str(number))
        snapshots.append(lp.snapshot_agent(agent, NOW))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(store.save, snapshots[::2] + snapshots[::-2]))
    assert store.load("run") == snapshots[-1]
    store.take_over("run")
    store.save(snapshots[0])
    assert load_conversation_texts(store) == ["0"]


def test_take_over_applies_only_to_observed_state(store, agent):
    LOCAL_CHANGES["the title"](store)
    store.take_over("run")
    LOCAL_CHANGES["the window"](reopen_store(store))
    assert_rejected(store, lp.snapshot_agent(agent, NOW), lp.RunTakenOver)


def test_cancel_during_save_is_preserved(store, agent, monkeypatch):
    monkeypatch.setattr(system, "sync_file", lambda _: cancel_run(store))
    agent.add_user_message("ours")
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)
    assert store.load_meta("run").status == "cancelled" and load_conversation_texts(store) == []


def test_replace_preserves_lineage_of_loaded_snapshot(store):
    store.save(make_snapshot())
    loaded = store.load("run")
    retitled = replace(loaded, meta=loaded.meta.model_copy(update={"title": "New"}))
    store.save(retitled)
    store.save(retitled)
    assert_rejected(store, loaded, lp.RunTakenOver)


@pytest.mark.both_stores
def test_snapshot_equality_ignores_lineage(store):
    store.save(make_snapshot())
    loaded, parts = store.load("run"), ["meta", "context", "stages", "answer"]
    assert (
        list(asdict(loaded))
        == list(json.loads(TypeAdapter(lp.Snapshot).dump_json(loaded)))
        == parts
    )


@pytest.mark.parametrize("clone", CLONES)
def test_agent_copy_is_separate_writer(store, agent, clone):
    twin = clone(agent)
    for text in ("one", "two"):
        twin.add_user_message(text)
        save_agent(store, twin)
    assert_rejected(store, lp.snapshot_agent(agent, NOW), lp.RunTakenOver)


@pytest.mark.both_stores
def test_pickled_snapshots_can_be_saved_by_other_process(store, agent):
    for text in ("one", "two"):
        agent.add_user_message(text)
        store.save(pickle_round_trip(lp.snapshot_agent(agent, NOW)))
    assert load_conversation_texts(store) == ["one", "two"]


def test_agent_can_be_saved_to_several_directories(store, agent, tmp_path):
    mirror = lp.RunStore(tmp_path / "mirror")
    for text in ("one", "two"):
        agent.add_user_message(text)
        mirror.save(save_agent(store, agent))
    moved = lp.RunStore(store.root.rename(tmp_path / "moved"))
    assert save_agent(moved, agent, NOW + 1) == moved.load("run") and load_conversation_texts(
        mirror
    ) == ["one", "two"]


def build_manual_snapshot(snapshot, **keys):
    return lp.Snapshot(snapshot.meta.model_copy(update=keys), snapshot.context, snapshot.stages)


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"iteration": 9, "updated_at": NOW + 9}, lp.RunTakenOver),
        ({"started_at": 1}, lp.RunIdInUse),
        ({"agent_name": "other"}, lp.RunIdInUse),
        ({"task": "other"}, lp.RunIdInUse),
    ],
)
def test_manual_snapshot_can_only_create_run(store, keys, error):
    store.save(first := build_manual_snapshot(make_snapshot()))
    store.save(first)
    assert_rejected(store, later := build_manual_snapshot(first, **keys), error)
    assert_rejected(store, lp.snapshot_agent(lp.restore_agent(later), NOW), error)
    store.take_over("run")
    store.save(later)
    assert store.load("run") == later


@pytest.mark.parametrize("leaves_a_mount_point", [False, True])
def test_missing_root_is_not_treated_as_deletion(store, agent, leaves_a_mount_point):
    away = store.root.rename(store.root.with_name("away"))
    if leaves_a_mount_point:
        store.root.mkdir()
    assert_rejected(store, lp.snapshot_agent(agent, NOW), lp.StorageError)
    if leaves_a_mount_point:
        store.root.rmdir()
    away.rename(store.root)
    assert save_agent(store, agent, NOW + 1) == store.load("run")


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("first", ["the original", "the copy"])
@pytest.mark.parametrize("forgets", [False, True])
def test_copy_that_takes_over_records_no_event_twice(store, agent, clone, first, forgets):
    agent.record_call(NOW, "acme", "before the copy", 1)
    agent.add_user_message("before the copy")
    winner, loser = agent, clone(agent)
    if first == "the copy":
        winner, loser = loser, winner
    for element, name in (winner, "first"), (loser, "second"):
        element.record_call(NOW, "acme", name, 1)
        element.add_user_message(name)
    save_agent(store, winner)
    if forgets:
        store.forget_history("run")
    assert_rejected(store, lp.snapshot_agent(loser, NOW), lp.RunTakenOver)
    store.take_over("run")
    save_agent(store, loser)
    journal, expected = store.load_journal("run"), ["before the copy", "first", "second"]
    assert [call.model for call in journal.model_calls] == expected
    assert [entry.content for entry in journal.transcript()] == expected


@pytest.mark.both_stores
def test_agents_from_one_template_have_separate_calls(store):
    template = create_agent("template")
    template.record_call(NOW, "acme", "the template's", 1)
    save_agent(store, template)
    agents = [lp.Agent.start(replace(template.metadata, run_id=name), ["work"]) for name in "ab"]
    for agent in agents:
        agent.record_call(NOW, "acme", agent.metadata.run_id, 1)
    for name, agent in zip("ab", agents, strict=True):
        save_agent(store, agent)
        assert [call.model for call in store.load_journal(name).model_calls] == [name]


def test_host_can_replace_metadata_on_every_step(store, agent):
    with lp.WriteLane(store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
        for step in range(150):
            agent.record_call(NOW, "acme", "big", step)
            agent.metadata = replace(agent.metadata, title=str(step))
            dispatcher.tick([agent], NOW)
    assert [call.prompt_tokens for call in store.load_journal("run").model_calls] == [*range(150)]


@pytest.mark.both_stores
def test_snapshot_from_before_metadata_replacement_is_skipped(store, agent):
    late = lp.snapshot_agent(agent, NOW)
    agent.metadata = replace(agent.metadata, title="New")
    latest = save_agent(store, agent)
    store.save(late)
    assert store.load("run") == latest
