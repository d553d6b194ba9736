"""Watching of runs from asyncio."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import leviath_persistence as lp
from leviath_persistence.follow import poller
from leviath_persistence.store.disk import system
from support import (
    INTERRUPTED_ERROR,
    NOW,
    RECORDED_STORE,
    create_agent,
    make_snapshot,
    posix_only,
    rewrite_meta,
    save_agent,
    update_run,
    wait_until,
)


def run_async(main):
    return asyncio.run(asyncio.wait_for(main, 60))


def start_waiter(store, run_id, timeout_secs=60):
    return lp.wait_for_run(store, run_id, timeout_secs=timeout_secs, interval_secs=0)


async def assert_still_waiting(task):
    await asyncio.wait([task], timeout=0.05)
    assert not task.done()


class CountingStore(lp.RunStore):
    scans = meta_loads = 0

    def scan(self):
        self.scans += 1
        return super().scan()

    def load_meta(self, run_id):
        self.meta_loads += 1
        return super().load_meta(run_id)


def test_watch_runs_yields_each_change(store):
    async def main():
        changes = (
            (c.kind, c.run_id, c.meta.iteration)
            async for c in lp.watch_runs(store, interval_secs=0)
        )
        store.save(make_snapshot("a"))
        assert await anext(changes) == ("appeared", "a", 0)
        update_run(store, "a", iteration=1)
        assert await anext(changes) == ("changed", "a", 1)
        (store.root / "a/run.lvr").unlink()
        (store.root / "a/meta.json").write_text("{")
        store.save(make_snapshot("b"))
        assert await anext(changes) == ("appeared", "b", 0)
        store.delete("a")
        assert await anext(changes) == ("removed", "a", 1)

    run_async(main())


def test_wait_continues_through_interruption_and_late_answer(store):
    answer = store.root / "running/final_output"
    described = {"stage": "plan", "submitted_at": 1, "bytes": 5}
    steps = [
        lambda: shutil.copytree(RECORDED_STORE.root / "running", store.root / "new"),
        lambda: (store.root / "new").rename(store.root / "running"),
        lambda: rewrite_meta(store, "running", status="error", error=INTERRUPTED_ERROR),
        lambda: rewrite_meta(store, "running", status="complete", final_output=described),
        lambda: answer.write_text("an earlier answer"),
        lambda: answer.write_text("Done."),
    ]

    async def main():
        waiter = asyncio.create_task(start_waiter(store, "running"))
        for step in steps:
            await assert_still_waiting(waiter)
            step()
        return await waiter

    meta, text = run_async(main())
    assert (meta.status, text) == ("complete", "Done.")


def test_wait_detects_stop_that_is_only_in_journal(store, tmp_path):
    save_agent(store, agent := create_agent())
    shutil.copytree(store.root, (ahead := lp.RunStore(tmp_path / "ahead")).root)
    agent.finish("Done.", NOW)
    save_agent(ahead, agent)

    async def main():
        await assert_still_waiting(waiter := asyncio.create_task(start_waiter(store, "run")))
        with (store.root / "run/run.lvr").open("ab") as journal:
            journal.write((ahead.root / "run/run.lvr").read_bytes()[journal.tell() :])
        return await waiter

    assert run_async(main()).answer == "Done."


def test_wait_returns_already_stopped_run():
    assert run_async(start_waiter(RECORDED_STORE, "error")).answer is None
    assert run_async(start_waiter(RECORDED_STORE, "webhook")).answer == "Told."


@pytest.mark.slow
def test_wait_raises_timed_out():
    with pytest.raises(TimeoutError, match="has not stopped"):
        run_async(start_waiter(RECORDED_STORE, "running", timeout_secs=1))


@pytest.mark.slow
def test_wait_raises_when_answer_is_never_written(recorded):
    (recorded.root / "complete/final_output").unlink()
    with pytest.raises(lp.AnswerMissing):
        run_async(start_waiter(recorded, "complete"))


def test_wait_raises_when_run_is_deleted(store):
    store.save(make_snapshot())
    store = CountingStore(store.root)

    async def main():
        waiter = asyncio.create_task(start_waiter(store, "run"))
        while not store.meta_loads:
            await asyncio.sleep(0.01)
        await assert_still_waiting(waiter)
        store.delete("run")
        await waiter

    with pytest.raises(lp.RunNotFound):
        run_async(main())


def test_watchers_share_one_poller_and_leak_no_thread(store):
    store.save(make_snapshot())
    store, threads = CountingStore(store.root), set(threading.enumerate())

    async def main():
        asyncio.get_running_loop().set_default_executor(unusable := ThreadPoolExecutor())
        unusable.shutdown()
        watchers = [lp.watch_runs(store, interval_secs=3600) for _ in range(100)]
        firsts = await asyncio.gather(*map(anext, watchers))
        return {change.run_id for change in firsts}

    assert asyncio.run(main()) == {"run"} and store.scans == 1
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_waiters_share_thread_and_read_only_changed_runs(store):
    store.save(make_snapshot())
    store, threads = CountingStore(store.root), set(threading.enumerate())

    async def main():
        names = ["run"] * 500 + ["unborn"] * 500
        waiters = [asyncio.create_task(start_waiter(store, name)) for name in names]
        before = 0
        # This loop never ends if every poll reads the meta.
        while not before or before != store.meta_loads:
            before = store.meta_loads
            await assert_still_waiting(waiters[0])
        assert len(set(threading.enumerate()) - threads) == 1
        update_run(store, status="complete")
        store.save(make_snapshot("unborn", status="error"))
        return [result.meta.status for result in await asyncio.gather(*waiters)]

    assert run_async(main()) == ["complete"] * 500 + ["error"] * 500


def test_slow_consumer_gets_latest_change_and_blocks_no_other(store):
    async def main():
        store.save(make_snapshot("kept"))
        store.save(make_snapshot("lost"))
        slow, quick = (lp.watch_runs(store, interval_secs=0) for _ in range(2))
        for watcher in (slow, slow, quick, quick):
            await anext(watcher)
        for turn in range(1, 6):
            update_run(store, "kept", iteration=turn)
            assert (await anext(quick)).meta.iteration == turn
            store.save(make_snapshot(f"passing-{turn}"))
            assert (await anext(quick)).kind == "appeared"
            store.delete(f"passing-{turn}")
            assert (await anext(quick)).kind == "removed"
        store.delete("lost")
        await anext(quick)
        changes = [await anext(slow), await anext(slow)]
        return [(change.kind, change.run_id, change.meta.iteration) for change in changes]

    assert run_async(main()) == [("changed", "kept", 5), ("removed", "lost", 0)]


def test_wait_times_out_while_disk_is_stalled(tmp_path):
    freed = threading.Event()

    class HangingStore(lp.RunStore):
        def load_meta(self, run_id):
            freed.wait(60)
            return super().load_meta(run_id)

    with pytest.raises(lp.TimedOut, match="could not be polled"):
        run_async(start_waiter(HangingStore(tmp_path), "run", timeout_secs=0.01))
    freed.set()


def test_scan_error_propagates_to_watchers(store):
    store.root.touch()
    with pytest.raises(lp.StorageError):
        run_async(anext(lp.watch_runs(store)))


@pytest.mark.parametrize("leaves_a_mount_point", [False, pytest.param(True, marks=posix_only)])
def test_missing_root_yields_no_removals(store, leaves_a_mount_point):
    store.save(make_snapshot())

    async def main():
        await anext(changes := lp.watch_runs(store, interval_secs=0))
        away = system.retry_on_sharing_violation(
            lambda: store.root.rename(store.root.with_name("away"))
        )
        if leaves_a_mount_point:
            store.root.mkdir()
        await assert_still_waiting(change := asyncio.ensure_future(anext(changes)))
        if leaves_a_mount_point:
            store.root.rmdir()
        away.rename(store.root)
        update_run(store, iteration=1)
        return (await change).kind

    assert run_async(main()) == "changed"


def test_poller_backs_off_after_slow_polls_except_first(store, monkeypatch):
    clock, poll_secs, delays = [0], [600, 1, 5, 5], []

    class RecordingPoller(poller.Poller):
        def poll(self, subscribers, only_new_subscribers):
            clock[0] += poll_secs.pop(0)

        def _wait_for_next_poll(self, polled_at, min_delay_secs):
            delays.append(min_delay_secs)
            return ([], False) if poll_secs else None

    monkeypatch.setattr(poller, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    RecordingPoller(store)._run_thread()
    assert delays == [0, 0, 1, 1, 5]
