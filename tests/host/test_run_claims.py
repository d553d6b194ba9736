"""`restore_unfinished` skips the runs of a live dispatcher."""

import errno
import os
import subprocess
import sys

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk.run_claims import RunClaims
from support import (
    NOW,
    create_agent,
    list_root,
    load_agent,
    posix_only,
    reopen_store,
    save_agent,
    start_process,
)


def restore_run_ids(store):
    recovery = lp.restore_unfinished(reopen_store(store))
    assert recovery.problems == []
    return sorted(agent.metadata.run_id for agent in recovery.agents)


@pytest.fixture
def lane(faulty_store):
    with lp.WriteLane(faulty_store) as lane:
        yield lane
        faulty_store.disk_available.set()


def test_run_is_skipped_until_its_agent_leaves_the_dispatcher(lane):
    agents = [create_agent("first"), create_agent("second")]
    save_agent(lane.store, create_agent("unclaimed"))
    dispatcher = lp.SnapshotDispatcher(lane)
    dispatcher.tick(agents, NOW)
    lane.flush()
    assert restore_run_ids(lane.store) == ["unclaimed"]
    dispatcher.tick(agents[:1], NOW)
    lane.flush()
    assert restore_run_ids(lane.store) == ["second", "unclaimed"]


def test_run_is_skipped_until_its_last_snapshot_is_written(lane, faulty_store):
    save_agent(faulty_store, agent := create_agent())
    faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
    with lp.SnapshotDispatcher(lane) as dispatcher:
        dispatcher.tick([agent], NOW)
    assert restore_run_ids(faulty_store) == []
    faulty_store.disk_available.set()
    lane.flush()
    assert restore_run_ids(faulty_store) == ["run"]


def test_run_stays_claimed_when_its_agent_returns_before_the_release(lane, faulty_store):
    save_agent(faulty_store, agent := create_agent())
    faulty_store.stall(lane, lp.snapshot_agent(agent, NOW))
    dispatcher = lp.SnapshotDispatcher(lane)
    for agents in ([agent], [], [agent]):
        dispatcher.tick(agents, NOW)
    faulty_store.disk_available.set()
    lane.flush()
    assert restore_run_ids(faulty_store) == []


def test_stopped_agent_releases_its_run(lane, store):
    dispatcher = lp.SnapshotDispatcher(lane)
    dispatcher.tick([agent := create_agent()], NOW)
    agent.finish("Done.", NOW)
    dispatcher.tick([agent], NOW)
    lane.flush()
    with lp.hold(store, "run") as reopened:
        reopened.resume()
    assert restore_run_ids(store) == ["run"]


def test_closing_the_lane_releases_every_run(lane):
    lp.SnapshotDispatcher(lane).tick([create_agent()], NOW)
    lane.close()
    assert list_root(lane.store.root) == ["run"]
    assert restore_run_ids(lane.store) == ["run"]


def test_claim_blocks_neither_hold_nor_deliberate_restore(lane, store):
    lp.SnapshotDispatcher(lane).tick([create_agent()], NOW)
    lane.flush()
    save_agent(store, load_agent(store))
    with lp.hold(store, "run", timeout_secs=0) as agent:
        agent.cancel()
    assert store.load_meta("run").status == "cancelled"


def test_failed_claim_is_reported_and_does_not_block_the_save(store, monkeypatch):
    def fail(*_arguments):
        raise lp.StorageError(errno.ENOSPC, "No space left on device")

    errors = []
    monkeypatch.setattr(RunClaims, "add", fail)
    with lp.WriteLane(store, errors.append) as lane:
        lp.SnapshotDispatcher(lane).tick([create_agent()], NOW)
    assert store.load_meta("run").status == "running"
    assert [(error.run_id, error.errno) for error in errors] == [("run", errno.ENOSPC)]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_dispatcher_uses_one_descriptor_for_all_agents(lane):
    descriptor_count = len(os.listdir("/proc/self/fd"))
    lp.SnapshotDispatcher(lane).tick([create_agent(f"run-{index}") for index in range(20)], NOW)
    lane.flush()
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count + 1


HOST_WITH_FORKED_CHILD = """
import os, sys, time, leviath_persistence as lp
lane = lp.WriteLane(lp.RunStore(sys.argv[1]))
lp.SnapshotDispatcher(lane).tick([lp.start_agent("helper", "Help", ["plan"], run_id="run")])
lane.flush()
if os.fork() == 0:
    print(os.getpid(), flush=True)
time.sleep(60)
"""


@pytest.mark.slow
@posix_only
def test_run_is_returned_once_its_host_is_killed_despite_a_forked_child(store):
    command = sys.executable, "-c", HOST_WITH_FORKED_CHILD, store.root
    with start_process(*command, stdout=subprocess.PIPE) as host, host.stdout:
        child_id = int(host.stdout.readline())
        try:
            assert restore_run_ids(store) == []
            host.kill()
            host.wait()
            assert restore_run_ids(store) == ["run"]
            assert list_root(store.root) == ["run"]
        finally:
            os.kill(child_id, 9)
