"""The write lane."""

import asyncio
import errno
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk import runs_directory, system
from support import (
    NOW,
    RECORDED_STORE,
    create_agent,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    pickle_round_trip,
    posix_only,
    run_python,
    save_agent,
    wait_until,
)

COMPLETE = RECORDED_STORE.load("complete")


def read_output_log(store, run_id="run"):
    return (store.root / run_id / "stages/0/output.log").read_text().splitlines()


def test_coalescing_preserves_older_parts_and_all_lines(faulty_store):
    agent = lp.restore_agent(COMPLETE)
    complete_snapshot = lp.snapshot_agent(agent, NOW)
    agent.metadata.title = "New"
    retitled = lp.snapshot_agent(agent, NOW)
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, complete_snapshot)
        lane.append_line("complete", 0, "one")
        lane.submit(complete_snapshot)
        lane.append_line("complete", 0, "two")
        lane.submit(replace(retitled, context=None, stages=None, answer=None))
        faulty_store.disk_available.set()
    assert faulty_store.saved == [complete_snapshot, retitled]
    assert read_output_log(faulty_store, "complete") == ["one", "two"]


@pytest.mark.parametrize("sent", [lambda snapshot: snapshot, pickle_round_trip])
def test_coalescing_preserves_all_model_calls(faulty_store, sent):
    agent = create_agent()
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, sent(lp.snapshot_agent(agent, NOW)))
        for tokens in range(30):
            agent.record_call(NOW + tokens, "acme", "big", tokens)
            lane.submit(sent(lp.snapshot_agent(agent, NOW + tokens)))
        with pytest.raises(lp.TimedOut):
            lane.flush(0.05)
        faulty_store.disk_available.set()
    journal = faulty_store.load_journal("run")
    assert len(list(journal.points())) < 10
    assert [(c.prompt_tokens, c.at - NOW) for c in journal.model_calls] == [
        (n, n) for n in range(30)
    ]


def test_different_run_does_not_replace_queued_run(faulty_store):
    agent = create_agent()
    with pytest.raises(lp.RunIdInUse), lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        agent.state.iteration = 1
        lane.submit(lp.snapshot_agent(agent, NOW))
        lane.submit(make_snapshot(now=5))
        faulty_store.disk_available.set()
    assert faulty_store.load("run") == make_snapshot(iteration=1)


def test_older_snapshot_does_not_replace_newer_one(faulty_store):
    agent = create_agent()
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
        older = lp.snapshot_agent(agent, NOW)
        agent.metadata.title = "New"
        lane.submit(lp.snapshot_agent(agent, NOW))
        lane.submit(older)
        faulty_store.disk_available.set()
    assert [snapshot.meta.title for snapshot in faulty_store.saved] == [None, "New"]


def test_two_agents_of_one_run_are_checked_separately(faulty_store):
    faulty_store.save(make_snapshot())
    first, second = load_agent(faulty_store), load_agent(faulty_store)
    with pytest.raises(lp.RunTakenOver), lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, lp.snapshot_agent(first, NOW))
        for agent, text in (first, "one"), (second, "rival"), (first, "two"):
            agent.add_user_message(text)
            lane.submit(lp.snapshot_agent(agent, NOW))
        faulty_store.disk_available.set()
    assert load_conversation_texts(faulty_store) == ["one", "two"]


def test_slow_runs_do_not_block_other_runs(faulty_store):
    with lp.WriteLane(faulty_store) as lane:
        for number in range(4):
            faulty_store.stall(lane, make_snapshot(f"slow-{number}"))
        lane.submit(make_snapshot())
        assert wait_until(lambda: faulty_store.saved) == [make_snapshot()]
        faulty_store.disk_available.set()
    assert len(faulty_store.saved) == 5


def test_locked_runs_block_no_other_run_and_commit_later(store, monkeypatch):
    monkeypatch.setattr(runs_directory, "LOCK_TIMEOUT_SECS", 600)
    agents = [create_agent(f"locked-{number}") for number in range(20)]
    for agent in agents:
        save_agent(store, agent)
        agent.finish("done", NOW)

    def run_with_locks(locked):
        if locked:
            directory = str(store.root / locked[0].metadata.run_id)
            return system.try_with_lock(directory, lambda: run_with_locks(locked[1:]))[0]
        for agent in agents:
            lane.submit(lp.snapshot_agent(agent, NOW))
        lane.submit(make_snapshot())
        wait_until((store.root / "run/meta.json").exists)
        return len(store.list_runs(status="complete").runs)

    with lp.WriteLane(store, (errors := []).append) as lane:
        assert run_with_locks(agents) == 0
    assert len(store.list_runs(status="complete").runs) == 20 and not errors


@pytest.mark.slow
@posix_only
def test_lane_works_with_slow_disk_and_256_descriptors(store):
    program = f"""
import os, resource, threading, time, leviath_persistence as lp
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.fsync = lambda fd: time.sleep(0.2)
with lp.WriteLane(lp.{store!r}) as lane:
    threads = threading.active_count()
    for number in range(300):
        (agent := lp.start_agent("helper", "Help", ["work"])).finish("done", 5)
        lane.submit(lp.snapshot_agent(agent, 5))
    time.sleep(0.7)
    assert threading.active_count() == threads
    os.fsync = lambda fd: None
"""
    run_python("-c", program)
    assert len(store.list_runs(status="complete").runs) == 300


def test_lock_wait_times_out_and_is_retried(store, monkeypatch):
    monkeypatch.setattr(runs_directory, "LOCK_TIMEOUT_SECS", 0.05)
    save_agent(store, agent := create_agent())
    agent.finish("done", NOW)

    def run_while_locked():
        lane.submit(lp.snapshot_agent(agent, NOW))
        lane.submit(make_snapshot("other"))
        with pytest.raises(lp.TimedOut, match="locked"):
            lane.flush()
        return store.load_meta("other").status, store.load_answer("run")

    with lp.WriteLane(store) as lane:
        assert system.try_with_lock(str(store.root / "run"), run_while_locked) == (
            ("running", None),
        )
    assert store.load_answer("run") == "done"


def test_close_leaks_no_thread(store):
    before = set(threading.enumerate())
    with lp.WriteLane(store) as lane:
        for number in range(20):
            lane.submit(make_snapshot(f"run-{number}"))
    wait_until(lambda: set(threading.enumerate()) <= before)
    lane.flush()
    lane.close()
    assert len(store.list_runs().runs) == 20


def test_lane_accepts_submissions_from_many_threads(store):
    def run_turns(run_id):
        agent = create_agent(run_id)
        for turn in range(50):
            agent.state.iteration = turn
            lane.submit(lp.snapshot_agent(agent, NOW))
            lane.append_line(run_id, 0, str(turn))
        lane.flush()
        return store.load_meta(run_id).iteration, read_output_log(store, run_id)

    with lp.WriteLane(store) as lane, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_turns, "abcdef")) == [(49, list(map(str, range(50))))] * 6


def test_append_line_raises_when_backlog_is_full(faulty_store):
    with lp.WriteLane(faulty_store, max_backlog_bytes=1000) as lane:
        faulty_store.stall(lane, make_snapshot())
        lane.append_line("run", 0, "a" * 600)
        with pytest.raises(lp.LaneFull):
            lane.append_line("run", 0, "b" * 600)
        with pytest.raises(lp.TimedOut):
            lane.flush(timeout_secs=0)
        faulty_store.disk_available.set()
        lane.flush()
        lane.append_line("run", 0, "c" * 600)
    assert read_output_log(faulty_store) == ["a" * 600, "c" * 600]


@pytest.mark.slow
def test_full_disk_error_is_reported_raised_and_retried(faulty_store):
    errors, faulty_store.full_disk_run_ids, agent = [], {"run"}, create_agent()
    with lp.WriteLane(faulty_store, errors.append) as lane:
        lane.submit(lp.snapshot_agent(agent, NOW))
        lane.append_line("run", 0, "one")
        lane.submit(make_snapshot("other"))
        wait_until(lambda: errors and faulty_store.saved)
        assert (errors[0].run_id, errors[0].errno) == ("run", errno.ENOSPC)
        for _ in range(2):
            with pytest.raises(lp.StorageError):
                lane.flush()
        agent.state.iteration = 2
        lane.submit(replace(lp.snapshot_agent(agent, NOW), context=None))
        lane.append_line("run", 0, "two")
        faulty_store.full_disk_run_ids = set()
        wait_until(lambda: len(faulty_store.saved) == 2)  # The retry happens without a flush.
    assert faulty_store.load("run") == make_snapshot(iteration=2) and read_output_log(
        faulty_store
    ) == ["one", "two"]


def test_rejected_save_is_logged_and_raised_once(store, caplog):
    with lp.WriteLane(store) as lane:
        lane.submit(replace(COMPLETE, answer="short"))
        with pytest.raises(lp.InvalidDocument):
            lane.flush()
        lane.flush()
    assert "run 'complete' was not saved: InvalidDocument" in caplog.text
    with pytest.raises(lp.LaneClosed):
        lane.submit(make_snapshot())


def test_close_raises_for_uncommitted_snapshot(faulty_store):
    faulty_store.full_disk_run_ids = {"run"}
    with pytest.raises(lp.StorageError), lp.WriteLane(faulty_store, lambda _: sys.exit()) as lane:
        lane.submit(make_snapshot())
        lane.submit(make_snapshot("other"))
    assert faulty_store.saved == [make_snapshot("other")]


def test_exit_drains_lane_and_propagates_exception(faulty_store):
    faulty_store.full_disk_run_ids = {"other"}
    with pytest.raises(KeyError) as caught, lp.WriteLane(faulty_store) as lane:
        lane.submit(make_snapshot("other"))
        lane.submit(make_snapshot())
        raise KeyError
    assert faulty_store.saved == [make_snapshot()] and "'other'" in caught.value.__notes__[0]


def test_task_cancellation_drains_lane(faulty_store):
    async def run_host():
        async with lp.WriteLane(faulty_store) as lane:
            await lane.aflush()
            faulty_store.stall(lane, lp.snapshot_agent(agent := create_agent(), NOW))
            agent.finish("done", NOW)
            lane.submit(lp.snapshot_agent(agent, NOW))
            await lane.aflush()

    async def main():
        task = asyncio.create_task(run_host())
        await asyncio.to_thread(faulty_store.stall_started.wait)
        for _ in range(5):
            task.cancel()
            await asyncio.sleep(0)
        assert not task.done()
        faulty_store.disk_available.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert faulty_store.load_meta("run").status == "complete"

    asyncio.run(main())


def test_open_lane_drains_at_process_exit(store):
    program = f"""
import leviath_persistence as lp
lp.WriteLane(lp.{store!r}).submit(lp.{RECORDED_STORE!r}.load("long"))
"""
    run_python("-c", program)
    assert store.load("long") == RECORDED_STORE.load("long")
