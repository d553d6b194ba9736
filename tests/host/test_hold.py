"""Mutual exclusion with `hold`."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from leviath_persistence.cli.commands import lev_runs
from support import (
    NOW,
    create_agent,
    dump_store,
    list_root,
    load_agent,
    load_conversation_texts,
    make_snapshot,
    posix_only,
    reopen_store,
    rewrite_meta,
    simulate_leviath_resume,
    start_process,
    update_run,
    wait_until,
)

HOLDER_PROGRAM = """
import sys, time, leviath_persistence as lp
for number in range(int(sys.argv[2])):
    start = lambda: lp.start_agent("helper", "Help", ["work"])
    with lp.hold(lp.RunStore(sys.argv[1]), "run", start=start, timeout_secs=60) as agent:
        agent.add_user_message(str(len(agent.window.region("conversation").entries)))
        print(flush=True)
        time.sleep(float(sys.argv[3]))
"""


def increment_counter(agent):
    agent.add_user_message(str(len(agent.window.region("conversation").entries)))


def test_hold_excludes_threads_tasks_and_processes_from_run_creation_on(store):
    def run_in_thread(_):
        with lp.hold(store, "run", start=create_agent, timeout_secs=60) as agent:
            increment_counter(agent)

    async def run_in_task():
        async with lp.hold(store, "run", start=create_agent, timeout_secs=60) as agent:
            await asyncio.sleep(0)
            increment_counter(agent)

    async def tasks():
        await asyncio.gather(*(run_in_task() for _ in range(20)))

    with start_process(
        sys.executable, "-c", HOLDER_PROGRAM, store.root, 20, 0, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(5) as pool:
            threads = pool.map(run_in_thread, range(20))
            asyncio.run(tasks())
            list(threads)
        assert other.wait(60) == 0
    assert (
        load_conversation_texts(store) == list(map(str, range(60))) and len(dump_store(store)) == 4
    )


def test_hold_is_released_when_owner_is_killed(store):
    with start_process(
        sys.executable, "-c", HOLDER_PROGRAM, store.root, 1, 600, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with (
            pytest.raises(lp.TimedOut, match="still held"),
            lp.hold(store, "run", timeout_secs=0.05),
        ):
            pass
    with lp.hold(store, "run", start=create_agent, timeout_secs=60) as agent:
        increment_counter(agent)
    assert load_conversation_texts(store) == ["0"]


def test_held_run_allows_load_and_save_but_not_restore_or_prune(store):
    store.save(make_snapshot(now=1000))
    store.save(make_snapshot("old", 1000, status="complete"))
    prune = ["prune", "--dir", str(store.root), "--older-than", "1d", "--yes"]
    with lp.hold(store, "run") as agent, lp.hold(store, "old"):
        increment_counter(agent)
        store.save(agent)
        assert load_conversation_texts(store) == ["0"] and lp.restore_unfinished(store) == ([], [])
        output_text = CliRunner().invoke(lev_runs, prune).stdout
        assert output_text == "removed 0 runs\nleft 1 matching run: 1 held\n"
    assert len(lp.restore_unfinished(store).agents) == 1
    assert "removed 1 run" in CliRunner().invoke(lev_runs, prune).stdout


@pytest.mark.both_stores
def test_hold_saves_only_when_agent_changed(store):
    store.save(make_snapshot())
    before = dump_store(store)
    with lp.hold(store, "run"):
        pass
    assert dump_store(store) == before


def test_hold_saves_on_exception_and_propagates_it(store):
    with pytest.raises(KeyError), lp.hold(store, "run", start=create_agent) as agent:
        increment_counter(agent)
        raise KeyError
    assert load_conversation_texts(store) == ["0"]
    with pytest.raises(KeyError) as caught, lp.hold(store, "run") as agent:
        increment_counter(agent)
        store.delete("run")
        raise KeyError
    assert "was deleted" in caught.value.__notes__[0] and not list_root(store.root)


@pytest.mark.parametrize(
    ("start", "error"),
    [
        (None, lp.RunNotFound),
        (lambda: create_agent("other"), lp.InvalidArgument),
        (lambda: 1 / 0, ZeroDivisionError),
    ],
)
def test_failed_hold_leaves_no_files(store, start, error):
    for _ in range(2):
        with pytest.raises(error), lp.hold(store, "run", start=start, timeout_secs=0):
            pass
    assert not list(store.root.glob("*"))


def test_hold_rejects_leviath_run_before_entering_block(store):
    store.save(make_snapshot())
    simulate_leviath_resume(store)
    with pytest.raises(lp.RunOwnedByLeviath):
        lp.hold(store, "run").__enter__()


@pytest.mark.both_stores
def test_async_waiters_are_fifo_and_block_neither_loop_nor_executor(store):
    async def wait_and_append(number):
        async with lp.hold(store, "run", timeout_secs=60) as agent:
            agent.add_user_message(str(number))

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with lp.hold(store, "run", start=create_agent):
            waiters = [asyncio.create_task(wait_and_append(number)) for number in range(40)]
            await asyncio.sleep(0)
            assert await asyncio.to_thread(threading.get_ident) != threading.get_ident()
            for cancelled in waiters[::2]:
                cancelled.cancel()
            with pytest.raises(lp.TimedOut):
                await lp.hold(store, "run", timeout_secs=0.01).__aenter__()
        await asyncio.gather(*waiters[1::2])

    asyncio.run(main())
    assert load_conversation_texts(store) == list(map(str, range(1, 40, 2)))


@pytest.mark.parametrize("steps_before_the_cancel", [1, 2, None])
def test_task_cancellation_saves_and_releases_run(faulty_store, steps_before_the_cancel):
    faulty_store.save(make_snapshot())
    inside = asyncio.Event()

    async def run_holder():
        async with lp.hold(faulty_store, "run") as agent:
            increment_counter(agent)
            inside.set()
            await asyncio.sleep(600)

    async def main():
        task = asyncio.create_task(run_holder())
        for _ in range(steps_before_the_cancel or 0):
            await asyncio.sleep(0)
        if steps_before_the_cancel is None:
            await inside.wait()
        while not task.done():
            task.cancel()
            await asyncio.sleep(0.001)
        assert task.cancelled()

    asyncio.run(main())
    with lp.hold(faulty_store, "run", timeout_secs=0):
        assert load_conversation_texts(faulty_store) == ["0"] * inside.is_set()


def test_reacquiring_owner_queues_behind_waiter(store):
    def wait_in_other_store():
        with lp.hold(reopen_store(store), "run", timeout_secs=60) as agent:
            agent.add_user_message("waited")

    with ThreadPoolExecutor(1) as pool:
        with lp.hold(store, "run", start=create_agent):
            waiting = pool.submit(wait_in_other_store)
            # The waiter also has a lock file.
            wait_until(lambda: len(list(store.root.glob("run/*"))) == 2)
            time.sleep(0.05)
        with lp.hold(store, "run", timeout_secs=60) as agent:
            agent.add_user_message("came back")
        waiting.result()
    assert load_conversation_texts(store) == ["waited", "came back"]


@pytest.mark.both_stores
def test_hold_saves_entry_replaced_by_equal_one(store):
    agent = create_agent()
    agent.add_user_message("x", metadata={"done": 1})
    store.save(agent)
    with lp.hold(store, "run") as held:
        held.window.regions[-1].entries.pop()
        held.add_user_message("x", metadata={"done": True})
    assert store.load_context("run").regions[-1].entries[0].metadata["done"] is True


def cancel_run(store):
    canceller = load_agent(store)
    canceller.cancel()
    store.save(canceller)


@pytest.mark.parametrize("stop", [cancel_run, lambda s: rewrite_meta(s, "run", status="cancelled")])
@pytest.mark.parametrize("saves_inside", [False, True])
def test_cancelled_turn_is_saved_with_its_cost(store, stop, saves_inside):
    store.save(make_snapshot())
    with pytest.raises(lp.RunCancelled) as caught, lp.hold(store, "run") as agent:
        stop(store)
        agent.record_call(provider="acme", model="big", prompt_tokens=1000, cost_usd=2)
        agent.add_assistant_turn("paid for")
        agent.finish("paid for")
        if saves_inside:
            store.save(agent)
    meta = store.load_meta("run")
    assert (meta.status, meta.cost_usd, load_conversation_texts(store)) == (
        "cancelled",
        2,
        ["paid for"],
    )
    assert [call.cost_usd for call in store.load_journal("run").model_calls] == [2]
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.both_stores
def test_cancel_masks_no_exception_and_overwrites_no_commit(store):
    store.save(make_snapshot())
    with pytest.raises(KeyError) as caught, lp.hold(store, "run") as agent:
        cancel_run(store)
        increment_counter(agent)
        raise KeyError
    assert "was cancelled" in caught.value.__notes__[0] and load_conversation_texts(store) == ["0"]

    with pytest.raises(lp.RunCancelled) as caught, lp.hold(store, "run") as agent:
        agent.resume()
        update_run(store, iteration=9)
        increment_counter(agent)
    assert "not saved" in caught.value.__notes__[0] and store.load_meta("run").iteration == 9


FORKING_HOLDER_PROGRAM = """
import os, sys, time, leviath_persistence as lp
with lp.hold(lp.RunStore(sys.argv[1]), "run"):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    time.sleep(600)
"""


@posix_only
def test_forked_child_neither_releases_nor_retains_lock(store):
    store.save(make_snapshot())
    with start_process(
        sys.executable, "-c", FORKING_HOLDER_PROGRAM, store.root, stdout=subprocess.PIPE
    ) as run_holder:
        worker = int(run_holder.stdout.readline())
        while_alive = lp.restore_unfinished(store).agents
    try:
        assert while_alive == [] and len(lp.restore_unfinished(store).agents) == 1
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.both_stores
def test_saturated_executor_delays_neither_acquire_nor_release(store):
    def wait_in_executor():
        with lp.hold(store, "run", timeout_secs=60) as agent:
            increment_counter(agent)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with lp.hold(store, "run", start=create_agent):
            waiter = asyncio.create_task(asyncio.to_thread(wait_in_executor))
            await asyncio.sleep(0)
            async with lp.hold(store, "other", start=lambda: create_agent("other")):
                pass
        await waiter

    asyncio.run(main())
    assert load_conversation_texts(store) == ["0"]


@pytest.mark.both_stores
def test_start_runs_with_caller_context_variables(store):
    user = ContextVar("user", default="nobody")

    async def main():
        user.set("caller")
        async with lp.hold(store, "run", start=lambda: create_agent(title=user.get())):
            pass

    asyncio.run(main())
    assert store.load_meta("run").title == "caller"


def test_next_hold_has_no_unsaved_state(store):
    with lp.hold(store, "run", start=create_agent) as agent:
        agent.add_user_message("saved")
    agent.add_user_message("too late")
    agent.metadata.title = "too late"
    rewrite_meta(store, "run", status="cancelled")
    with lp.hold(store, "run") as reloaded:
        assert reloaded == load_agent(reopen_store(store))
        assert reloaded.state.status is lp.AgentStatus.CANCELLED


@pytest.mark.both_stores
def test_store_retains_no_run_text_after_hold(store):
    with lp.hold(store, "run", start=create_agent) as agent:
        entry = weakref.ref(agent.add_user_message("private"))
    del agent
    gc.collect()
    assert entry() is None


@pytest.mark.parametrize(("status", "expected_secs"), [("active", 6), ("paused", 0)])
def test_time_inside_hold_is_working_time_of_a_running_agent(
    store, monkeypatch, status, expected_secs
):
    store.save(make_snapshot(status=status))
    for entered_at in (NOW + 100, NOW + 200, NOW + 300):
        monkeypatch.setattr(time, "time", lambda now=entered_at: now)
        with lp.hold(store, "run") as agent:
            monkeypatch.setattr(time, "time", lambda now=entered_at: now + 2)
            agent.record_call(provider="acme", model="big", prompt_tokens=1)
    assert lp.working_secs(store.load_meta("run"), NOW + 302) == expected_secs
    assert store.load_stages("run")[0].active.banked_secs == expected_secs * 2 // 3


@pytest.mark.both_stores
def test_hold_saves_a_change_to_the_clock_alone(store):
    store.save(make_snapshot(status="paused"))
    with lp.hold(store, "run") as agent:
        agent.clock.active = lp.ActiveClock(banked_secs=999)
    assert store.load_meta("run").active.banked_secs == 999


class SoftTimeLimit(Exception):
    pass


@pytest.mark.parametrize("exception", [SoftTimeLimit(), TimeoutError("alarm")], ids=repr)
def test_foreign_exception_propagates_unchanged(store, monkeypatch, exception):
    def raise_exception(*_arguments):
        raise exception

    def save_by_hold():
        with lp.hold(store, "run") as agent:
            agent.add_user_message("Hello.")

    def tick_dispatcher():
        with lp.WriteLane(store) as lane:
            lp.SnapshotDispatcher(lane).tick([create_agent("other")])

    store.save(make_snapshot())
    monkeypatch.setattr(os, "fsync", raise_exception)
    monkeypatch.setattr("leviath_persistence.host.dispatcher.snapshot_agent", raise_exception)
    monkeypatch.setattr("leviath_persistence.store.reading.scan.read_file", raise_exception)
    for operation in (save_by_hold, tick_dispatcher, store.list_runs):
        with pytest.raises(type(exception)) as caught:
            operation()
        assert caught.value is exception
