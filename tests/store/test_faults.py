"""Killed writers, concurrent writers and failing disks. KILLS is the number of killed writers."""

import errno
import gc
import multiprocessing
import os
import random
import selectors
import tempfile
import time
import tracemalloc
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import pytest

import leviath_persistence as lp
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    dump_store,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    pickle_round_trip,
    posix_only,
    read_files,
    reopen_store,
    rewrite_meta,
    save_agent,
    wait_until,
)

processes = multiprocessing.get_context("spawn" if os.name == "nt" else "fork")
FILES = {"meta.json", "context.json", "stages.json", "final_output", "run.lvr"}


def run_turn(number, agent=None):
    """Return a snapshot in which every file identifies its turn."""
    agent = agent or create_agent()
    agent.record_call(NOW, "acme", "big", number - agent.totals.prompt_tokens)
    agent.add_user_message(f"{number} " * 10_000, tokens=number)
    del agent.window.region("conversation").entries[:-3]
    agent.final_output = lp.FinalOutput(f"{number} " * (1 + number % 50), "plan", NOW)
    return lp.snapshot_agent(agent, NOW)


def get_stored_turn(store):
    saved = store.load("run")
    number = saved.meta.prompt_tokens
    assert saved.answer == f"{number} " * (1 + number % 50)
    assert saved.context.regions[1].entries[-1].tokens == saved.stages[0].prompt_tokens == number
    return number


def write_until_killed(root, returned):
    writer = lp.RunStore(root)
    agent = load_agent(writer)
    for number in count(agent.totals.prompt_tokens + 1):
        writer.save(
            pickle_round_trip(run_turn(number, agent)) if number % 3 else run_turn(number, agent)
        )
        returned.value = number


def test_reader_sees_consistent_state_while_writers_are_killed(store):
    store.save(run_turn(0))
    rng = random.Random(0)
    for _ in range(int(os.environ.get("KILLS", 6))):
        stale = (store.root / "run/meta.json").read_bytes()
        returned = processes.RawValue("q", 0)
        writer = processes.Process(target=write_until_killed, args=[store.root, returned])
        writer.start()
        try:
            wait_until(lambda returned=returned: returned.value)
            kill_at = time.monotonic() + rng.uniform(0, 0.04)
            while time.monotonic() < kill_at:
                assert returned.value <= get_stored_turn(store)
        finally:
            writer.kill()
            writer.join()
        if rng.random() < 0.5:
            (store.root / "run/meta.json").write_bytes(stale)
            rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
        assert get_stored_turn(store) - returned.value in (0, 1)
    (store.root / "run/.lp-tmp-0123-context.json").touch()
    last = save_agent(store, load_agent(store)).meta.prompt_tokens
    assert read_files(store.root / "run").keys() == FILES
    assert [entry.tokens for entry in store.load_journal("run").transcript()] == [*range(last + 1)]
    assert len(store.load_journal("run").model_calls) == last + 1


def add_turns(root, name):
    store = lp.RunStore(root)
    for number in range(15):
        while True:
            agent = load_agent(store)
            agent.add_user_message(f"{name}{number}")
            with suppress(lp.RunTakenOver):
                save_agent(store, agent)
                break


def test_racing_processes_lose_no_turn(store):
    store.save(make_snapshot())
    writers = [processes.Process(target=add_turns, args=[store.root, name]) for name in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(load_conversation_texts(store)) == sorted(
        f"{name}{n}" for name in "abc" for n in range(15)
    )


@contextmanager
def limit_file_size(size):
    """Make the kernel truncate and then fail writes, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix_only
def test_full_disk_preserves_last_commit(store):
    store.save(run_turn(1))
    store.append_lines("run", 0, ["one"])
    before = dump_store(store)
    with pytest.raises(lp.StorageError), limit_file_size(10_000):
        store.save(run_turn(2, load_agent(store)))
    with pytest.raises(lp.StorageError), limit_file_size(10_000):
        store.append_lines("run", 0, ["x" * 20_000])
    assert dump_store(store) == before
    store.save(run_turn(2, load_agent(store)))
    assert get_stored_turn(store) == 2


@pytest.fixture
def shared_store():
    """A store outside pytest's directory, which is accessible to only one user."""
    with tempfile.TemporaryDirectory() as directory:
        yield lp.RunStore(directory)


@posix_only
def test_save_raises_for_read_only_directory(shared_store):
    store = shared_store

    def save_as_an_ordinary_user(results):
        if os.geteuid() == 0:  # Permissions do not apply to root.
            os.setuid(65534)
        writer = reopen_store(store)
        os.chmod(store.root / "run", 0o500)
        with lp.WriteLane(writer, lambda error: results.put(error.errno)) as lane:
            lane.submit(run_turn(2, load_agent(store)))
            with pytest.raises(lp.StorageError):
                lane.flush()
            os.chmod(store.root / "run", 0o700)

    store.save(run_turn(1))
    if os.geteuid() == 0:
        for path in (store.root, *store.root.rglob("*")):
            os.chown(path, 65534, -1)
    writer = processes.Process(
        target=save_as_an_ordinary_user, args=[results := processes.SimpleQueue()]
    )
    writer.start()
    writer.join()
    assert writer.exitcode == 0 and results.get() == errno.EACCES
    assert get_stored_turn(store) == 2 and read_files(store.root / "run").keys() == FILES


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="it needs root")
def test_files_written_by_root_belong_to_directory_owner(store):
    store.save(run_turn(1))
    for path in (store.root, *store.root.rglob("*")):
        os.chown(path, 65534, 65533)
    store.save(run_turn(2, load_agent(store)))
    store.write_blob("run", b"x")
    store.append_lines("run", 0, ["line"])
    store.fork("run")
    assert {(p.stat().st_uid, p.stat().st_gid) for p in store.root.rglob("*")} == {(65534, 65533)}


@pytest.mark.slow
def test_memory_is_bounded_with_stalled_disk_and_100_000_submits(faulty_store):
    agents = [create_agent(f"run-{number}") for number in range(5)]
    snapshots = [lp.snapshot_agent(agent, NOW) for agent in agents]
    with lp.WriteLane(faulty_store) as lane:
        for snapshot in snapshots:
            faulty_store.stall(lane, snapshot)
        tracemalloc.start()
        for number in range(100_000):
            lane.submit(replace(snapshots[number % 5]))
        with pytest.raises(lp.TimedOut):
            lane.flush(0.1)
        gc.collect()
        # Another test's server may be waiting in select(), which on Windows takes 150 kB.
        foreign_files = tracemalloc.Filter(False, selectors.__file__)
        held = tracemalloc.take_snapshot().filter_traces([foreign_files]).statistics("lineno")
        tracemalloc.stop()
        agents[3].finish("done", NOW)
        lane.submit(lp.snapshot_agent(agents[3], NOW))
        faulty_store.disk_available.set()
    assert sum(line.size for line in held) < 100_000, held[:3]
    assert len(faulty_store.saved) == 10
    assert faulty_store.load_meta("run-3").status == "complete"
