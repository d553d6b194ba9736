"""A lane whose writes lag behind its submissions."""

import gc
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk import system
from support import NOW, create_agent, load_agent, rewrite_meta, save_agent, update_run, wait_until

SMALL_BACKLOG_BYTES = 200_000


def submit_replacing_messages(lane, agent, texts, change=lambda snapshot: snapshot):
    for text in texts:
        agent.window.region("conversation").entries.clear()
        agent.add_user_message(text)
        agent.record_call(NOW, "acme", "big", 1, cost_usd=1)
        lane.submit(change(lp.snapshot_agent(agent, NOW)))


def drain_backlog(store, lane):
    wait_until_merged(lane)
    store.disk_available.set()
    lane.flush()


def load_transcript(store, run_id="run"):
    return [entry.content for entry in store.load_journal(run_id).transcript()]


def build_numbered_texts(count, size=1):
    return [str(number).zfill(size) for number in range(count)]


def test_every_message_is_committed_once_below_backlog_limit(faulty_store):
    errors = []
    agent = create_agent()
    with lp.WriteLane(faulty_store, errors.append) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, build_numbered_texts(30))
        drain_backlog(faulty_store, lane)
    assert load_transcript(faulty_store) == build_numbered_texts(30)
    assert errors == []


def test_newest_state_and_all_calls_are_committed_above_backlog_limit(faulty_store):
    agent = create_agent()
    texts = build_numbered_texts(30, size=40_000)
    with lp.WriteLane(
        faulty_store, lambda error: None, max_backlog_bytes=SMALL_BACKLOG_BYTES
    ) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, texts)
        drain_backlog(faulty_store, lane)
    assert load_transcript(faulty_store) == [*texts[:3], texts[-1]]
    assert len(faulty_store.load_journal("run").model_calls) == 30


def test_history_loss_is_reported_once_per_outage(faulty_store):
    errors = []
    agent = create_agent()
    with lp.WriteLane(faulty_store, errors.append, max_backlog_bytes=SMALL_BACKLOG_BYTES) as lane:
        for _ in range(2):
            faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
            submit_replacing_messages(lane, agent, build_numbered_texts(30))
            drain_backlog(faulty_store, lane)
    assert [(type(error), error.run_id) for error in errors] == [(lp.LaneFull, "run")] * 2


def test_completed_writes_free_backlog_capacity(faulty_store):
    agent = create_agent()
    with lp.WriteLane(faulty_store, max_backlog_bytes=SMALL_BACKLOG_BYTES) as lane:
        for _ in range(3):
            faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
            submit_replacing_messages(lane, agent, build_numbered_texts(10))
            drain_backlog(faulty_store, lane)
    assert load_transcript(faulty_store) == build_numbered_texts(10) * 3


def test_backlog_limit_is_shared_by_all_runs(faulty_store):
    errors = []
    agents = create_agent("first"), create_agent("second")
    with lp.WriteLane(faulty_store, errors.append, max_backlog_bytes=SMALL_BACKLOG_BYTES) as lane:
        for agent in agents:
            faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
            submit_replacing_messages(lane, agent, build_numbered_texts(10))
        drain_backlog(faulty_store, lane)
    assert [error.run_id for error in errors] == ["second"]


def test_text_redacted_from_snapshots_is_never_written(faulty_store):
    def redact_snapshot(snapshot):
        data = lp.dump_context(snapshot.context).replace(b"4111", b"****")
        return replace(snapshot, context=lp.load_context(data))

    save_agent(faulty_store, agent := create_agent())
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, ["card 4111", "thanks", "bye"], redact_snapshot)
        drain_backlog(faulty_store, lane)
    assert load_transcript(faulty_store) == ["card ****", "thanks", "bye"]
    assert b"card 4111" not in (faulty_store.root / "run/run.lvr").read_bytes()


def test_backlog_is_committed_with_one_sync(faulty_store, monkeypatch):
    save_agent(faulty_store, agent := create_agent())
    synced_descriptors = []
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, build_numbered_texts(30))
        wait_until_merged(lane)
        monkeypatch.setattr(system, "sync_file", synced_descriptors.append)
        faulty_store.disk_available.set()
    assert len(synced_descriptors) == 1
    assert load_transcript(faulty_store) == build_numbered_texts(30)
    assert [point.meta.iteration for point in faulty_store.load_journal("run").points()] == [
        *range(31)
    ]


def test_invalid_snapshot_does_not_discard_its_group(faulty_store):
    errors = []
    save_agent(faulty_store, agent := create_agent())
    with lp.WriteLane(faulty_store, errors.append) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, ["before"])
        submit_replacing_messages(
            lane, agent, ["invalid"], lambda snapshot: replace(snapshot, answer="?")
        )
        submit_replacing_messages(lane, agent, ["after"])
        drain_backlog(faulty_store, lane)
    assert load_transcript(faulty_store) == ["before", "after"]
    assert [type(error) for error in errors] == [lp.InvalidDocument]


def slide_window(agent, index):
    agent.add_user_message(f"{index} " + "x" * 50_000)
    del agent.window.region("conversation").entries[:-10]


def edit_entry(agent, index):
    entries = agent.window.region("task").entries
    entries[0] = entries[0].model_copy(update={"content": f"{index} " + "x" * 50_000})


def replace_answer(agent, index):
    agent.window.region("conversation").entries.clear()
    agent.add_user_message("Again.")
    agent.finish(f"{index} " + "x" * 50_000, NOW)


@pytest.mark.parametrize("change_agent", [slide_window, edit_entry, replace_answer])
def test_retained_memory_stays_near_max_backlog_bytes(faulty_store, change_agent):
    max_bytes = 2_000_000
    agent = create_agent()
    with lp.WriteLane(faulty_store, lambda error: None, max_backlog_bytes=max_bytes) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        tracemalloc.start()
        for index in range(300):
            change_agent(agent, index)
            lane.submit(lp.snapshot_agent(agent, NOW))
        wait_until_merged(lane)
        gc.collect()
        retained_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        faulty_store.disk_available.set()
    assert retained_bytes < 1.5 * max_bytes


def wait_until_merged(lane):
    """The scheduler handles messages in order, so a write to another run follows all merging."""
    lane.append_line(run_id := lp.new_run_id("marker"), 0, "")
    wait_until((lane.store.root / run_id / "stages/0/output.log").exists)


def cancel_by_hold(store):
    with lp.hold(store, "run") as agent:
        agent.cancel()


def cancel_by_leviath(store):
    rewrite_meta(store, "run", status="cancelled")


@pytest.mark.parametrize("cancel_run", [cancel_by_hold, cancel_by_leviath])
def test_backlog_is_saved_as_cancelled_after_cancel(faulty_store, cancel_run):
    save_agent(faulty_store, agent := create_agent())
    with pytest.raises(lp.RunCancelled), lp.WriteLane(faulty_store, lambda error: None) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, build_numbered_texts(10))
        cancel_run(lp.RunStore(faulty_store.root))
        faulty_store.disk_available.set()
    meta = faulty_store.load_meta("run")
    assert (meta.status, meta.cost_usd) == ("cancelled", 10)
    assert load_transcript(faulty_store) == build_numbered_texts(10)
    assert len(faulty_store.load_journal("run").model_calls) == 10


def test_only_a_cancelled_snapshot_follows_one_that_was_saved_as_cancelled(store):
    save_agent(store, agent := create_agent())
    cancel_by_leviath(store)
    with pytest.raises(lp.RunCancelled), lp.WriteLane(store, lambda error: None) as lane:
        submit_replacing_messages(lane, agent, ["queued"])
    agent.add_user_message("later")
    with pytest.raises(lp.RunCancelled):
        save_agent(store, agent)
    agent.cancel(NOW)
    save_agent(store, agent)
    assert load_transcript(store) == ["queued", "later"]
    assert len(store.load_journal("run").model_calls) == 1


def test_close_raises_when_backlog_cannot_be_saved_after_cancel(store):
    errors = []
    save_agent(store, agent := create_agent())
    update_run(store, status="cancelled", iteration=9)
    with pytest.raises(lp.RunTakenOver):
        with lp.WriteLane(store, errors.append) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
            agent.add_user_message("lost")
            dispatcher.tick([agent], NOW)
    assert type(errors[0]) is lp.RunTakenOver


def test_direct_save_commits_the_backlog_first(faulty_store):
    errors = []
    save_agent(faulty_store, agent := create_agent())
    with lp.WriteLane(faulty_store, errors.append) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, build_numbered_texts(10))
        agent.window.region("conversation").entries.clear()
        lp.RunStore.save(faulty_store, agent)  # This bypasses the stall.
        assert load_transcript(faulty_store) == build_numbered_texts(10)
        faulty_store.disk_available.set()
    assert load_transcript(faulty_store) == build_numbered_texts(10)
    assert errors == []


def test_direct_save_succeeds_despite_invalid_queued_snapshot(faulty_store):
    save_agent(faulty_store, agent := create_agent())
    with pytest.raises(lp.InvalidDocument), lp.WriteLane(faulty_store, lambda error: None) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(
            lane, agent, ["one"], lambda snapshot: replace(snapshot, answer="?")
        )
        lp.RunStore.save(faulty_store, agent)
        faulty_store.disk_available.set()
    assert load_transcript(faulty_store) == ["one"]


def test_direct_save_of_cancelled_agent_succeeds_despite_queued_running_snapshot(faulty_store):
    save_agent(faulty_store, agent := create_agent())
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, ["one"])
        cancel_by_leviath(faulty_store)
        agent.cancel(NOW)
        lp.RunStore.save(faulty_store, agent)
        faulty_store.disk_available.set()
    assert load_transcript(faulty_store) == ["one"]


def test_close_raises_when_another_store_supersedes_the_backlog(faulty_store):
    errors = []
    save_agent(faulty_store, agent := create_agent())
    with pytest.raises(lp.LaneFull, match="a later snapshot was saved first"):
        with lp.WriteLane(faulty_store, errors.append) as lane:
            faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
            submit_replacing_messages(lane, agent, build_numbered_texts(10))
            wait_until_merged(lane)
            lp.RunStore(faulty_store.root).save(agent)
            submit_replacing_messages(lane, agent, ["later"])
            faulty_store.disk_available.set()
    assert load_transcript(faulty_store) == ["9", "later"]
    assert [type(error) for error in errors] == [lp.LaneFull]


def test_lagging_lane_saves_events_that_another_store_has_released(faulty_store, tmp_path):
    other_store = lp.RunStore(tmp_path / "other")
    agent = create_agent()
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        for _ in range(5):
            agent.record_call(NOW, "acme", "big", 1)
            lane.submit(save_agent(other_store, agent))
        drain_backlog(faulty_store, lane)
    assert len(faulty_store.load_journal("run").model_calls) == 5


def build_torn_group(store):
    """Return the journal's size before a group commit whose views were never renamed."""
    save_agent(store, agent := create_agent())
    views = {path: path.read_bytes() for path in (store.root / "run").glob("*.json")}
    group_offset = (store.root / "run/run.lvr").stat().st_size
    with lp.WriteLane(store) as lane:
        store.stall(lane, lp.snapshot_agent(agent, NOW))
        submit_replacing_messages(lane, agent, build_numbered_texts(6))
        drain_backlog(store, lane)
    for path, data in views.items():
        path.write_bytes(data)
    return group_offset


@pytest.mark.parametrize("hole_size", [512, 4096])
def test_load_returns_complete_prefix_when_power_cut_tears_a_group(faulty_store, hole_size):
    group_offset = build_torn_group(faulty_store)
    files = {path: path.read_bytes() for path in (faulty_store.root / "run").iterdir()}
    journal_path = faulty_store.root / "run/run.lvr"
    store = lp.RunStore(faulty_store.root)
    iterations = set()
    for offset in range(group_offset, len(files[journal_path]) - hole_size, 397):
        for path, data in files.items():
            path.write_bytes(data)
        with journal_path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes(hole_size))
        agent = load_agent(store)
        iterations.add(agent.state.iteration)
        assert load_transcript(store) == build_numbered_texts(agent.state.iteration)
        submit_replacing_messages(SimpleNamespace(submit=store.save), agent, ["next"])
        assert load_transcript(store) == [*build_numbered_texts(agent.state.iteration - 1), "next"]
    assert iterations >= {0, 1, 2, 3, 4}
