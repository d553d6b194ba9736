"""The release of an agent's events, and its effect on a second store."""

import copy
import pickle
from dataclasses import replace

import pytest

import leviath_persistence as lp
from support import NOW, create_agent, load_agent, pickle_round_trip, save_agent


@pytest.fixture
def mirror(tmp_path):
    return lp.RunStore(tmp_path / "mirror")


def record_call(agent):
    agent.record_call(NOW, "acme", "big", 1, cost_usd=1)


def count_calls(store, run_id="run"):
    return len(store.load_journal(run_id).model_calls)


@pytest.mark.parametrize("transfer", [lambda snapshot: snapshot, pickle_round_trip])
def test_mark_saved_bounds_the_size_of_snapshots(transfer):
    agent = create_agent()
    sizes = []
    for _ in range(300):
        agent = copy.deepcopy(agent)
        record_call(agent)
        snapshot = lp.snapshot_agent(agent, NOW)
        sizes.append(len(pickle.dumps(snapshot)))
        agent.mark_saved(transfer(snapshot))
    assert sizes[-1] < sizes[150] + 100


@pytest.mark.both_stores
def test_mark_saved_retains_events_from_after_the_snapshot(store):
    agent = create_agent()
    for _ in range(3):
        record_call(agent)
        snapshot = lp.snapshot_agent(agent, NOW)
        record_call(agent)
        store.save(pickle_round_trip(snapshot))
        agent.mark_saved(snapshot)
    save_agent(store, agent)
    assert count_calls(store) == 6


@pytest.mark.both_stores
def test_mark_saved_rejects_a_snapshot_of_another_origin(store):
    save_agent(store, agent := create_agent())
    for snapshot in (store.load("run"), lp.snapshot_agent(create_agent(), NOW)):
        with pytest.raises(lp.InvalidArgument, match="expected a snapshot of this agent"):
            agent.mark_saved(snapshot)


@pytest.mark.both_stores
def test_store_releases_the_events_that_it_saves(store):
    agent = create_agent()
    sizes = []
    for _ in range(20):
        record_call(agent)
        sizes.append(len(pickle.dumps(save_agent(store, agent))))
    assert sizes[-1] < sizes[2] + 100


def test_pickle_lacks_the_text_of_an_edited_and_removed_entry():
    agent = create_agent()
    entry = agent.add_user_message("card 4111")
    entries = agent.window.region("conversation").entries
    lp.snapshot_agent(agent, NOW)
    entries[0] = entry.model_copy(update={"metadata": {"rating": 1}})
    lp.snapshot_agent(agent, NOW)
    entries.clear()
    assert b"card 4111" not in pickle.dumps(lp.snapshot_agent(agent, NOW))


@pytest.mark.both_stores
def test_one_snapshot_gives_two_stores_the_same_history(store, mirror):
    agent = create_agent()
    for _ in range(3):
        record_call(agent)
        mirror.save(save_agent(store, agent))
    assert count_calls(store) == count_calls(mirror) == 3


@pytest.mark.both_stores
@pytest.mark.parametrize("is_in_mirror", [True, False])
def test_save_raises_when_it_would_leave_a_gap(store, mirror, is_in_mirror):
    agent = create_agent()
    if is_in_mirror:
        save_agent(mirror, agent)
    record_call(agent)
    save_agent(store, agent)
    with pytest.raises(lp.InvalidArgument, match="take one snapshot with snapshot_agent"):
        save_agent(mirror, agent)
    assert [meta.iteration for meta in mirror.list_runs().runs] == [0] * is_in_mirror


@pytest.mark.both_stores
def test_take_over_accepts_a_gap(store, mirror):
    record_call(agent := create_agent())
    save_agent(store, agent)
    mirror.take_over("run")
    for _ in range(2):
        record_call(agent)
        save_agent(mirror, agent)
    assert count_calls(mirror) == 2


@pytest.mark.both_stores
def test_run_continues_in_another_store_after_restore(store, mirror):
    record_call(agent := create_agent())
    save_agent(store, agent)
    agent = load_agent(store)
    for _ in range(2):
        record_call(agent)
        save_agent(mirror, agent)
    assert (mirror.load_meta("run").cost_usd, count_calls(mirror)) == (3, 2)


@pytest.mark.both_stores
def test_new_run_id_starts_a_new_history(store):
    record_call(agent := create_agent())
    save_agent(store, agent)
    agent.metadata.run_id = "other"
    record_call(agent)
    save_agent(store, agent)
    assert count_calls(store, "other") == 1


def test_lost_journal_is_not_a_gap(store):
    record_call(agent := create_agent())
    save_agent(store, agent)
    (store.root / "run/run.lvr").unlink()
    record_call(agent)
    save_agent(store, agent)
    assert count_calls(store) == 1


def test_metadata_copy_has_separate_appended_entries():
    agent = create_agent()
    metadata_copy = replace(agent.metadata)
    agent.add_user_message("Hello")
    assert metadata_copy.unsaved.count == agent.metadata.unsaved.count - 1
