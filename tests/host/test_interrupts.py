"""Ctrl-C, signal handlers and forks, injected at every executed line of the package."""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from glob import glob
from itertools import count

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk import system
from pages import extract_python
from support import (
    INTERRUPTED_ERROR,
    NOW,
    ROOT,
    create_agent,
    load_conversation_texts,
    make_snapshot,
    pickle_round_trip,
    posix_only,
    rewrite_meta,
    save_agent,
)

PACKAGE = os.path.dirname(lp.__file__)
LAYERS = tuple(os.path.join(PACKAGE, layer) for layer in ("store", "host"))


def run_interrupted(work, at_line, by):
    """Call `work`, and inject `by` at the given line count.

    Return whether that line was reached.
    """
    lines, before = count(), sys.gettrace()

    def trace(frame, kind, _argument):
        if not frame.f_code.co_filename.startswith(LAYERS):
            return None
        if kind == "line" and next(lines) == at_line:
            by()
        return trace

    # A generator prevents a partly exited `except` block from outliving the call.
    def run_traced():
        sys.settrace(trace)
        try:
            with suppress(KeyboardInterrupt, lp.LaneClosed):
                work()
        finally:
            sys.settrace(before)
        yield next(lines) > at_line

    return next(run_traced())


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def store(store, monkeypatch):
    # Skip syncs, because hundreds of saves follow.
    monkeypatch.setattr(system, "sync_file", lambda _: None)
    return store


@pytest.mark.slow
def test_save_is_consistent_after_keyboard_interrupt_at_any_line(store):
    save_agent(store, agent := create_agent())
    for number in count():
        agent.window.regions[1].entries.clear()
        agent.add_user_message(str(number))
        agent.record_call(NOW, "acme", "big", 1)
        snapshot = lp.snapshot_agent(agent, NOW)
        snapshot = pickle_round_trip(snapshot) if number % 2 else snapshot
        happened = run_interrupted(partial(store.save, snapshot), number, raise_keyboard_interrupt)
        if number % 3 == 0:
            rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR)
        turns = store.load("run").meta.iteration
        assert load_conversation_texts(store) == ([str(turns - 1)] if turns else [])
        assert save_agent(store, agent) == store.load("run")
        if not happened:
            break
    assert number > 100 and len(os.listdir(store.root / "run")) == 4
    assert len(store.load_journal("run").model_calls) == number + 1
    if sys.platform == "linux":  # On Windows, a leaked open file would have blocked a save.
        assert not [fd for fd in glob("/proc/self/fd/*") if "meta.json" in os.path.realpath(fd)]


def create_host_with_unsaved_answer(store, run_id):
    lane, agent = lp.WriteLane(store), create_agent(run_id)
    dispatcher = lp.SnapshotDispatcher(lane)
    dispatcher.tick([agent], NOW)
    agent.finish("done", NOW)
    return lane, dispatcher, agent


def use_lane(lane, dispatcher, agent):
    lane.append_line(agent.metadata.run_id, 0, "line")
    dispatcher.tick([agent], NOW)
    lane.flush()
    dispatcher.close()
    lane.close()


@pytest.mark.slow
def test_host_is_consistent_after_keyboard_interrupt_at_any_line(store):
    for number in count():
        lane, dispatcher, agent = create_host_with_unsaved_answer(store, f"run-{number}")
        happened = run_interrupted(
            partial(use_lane, lane, dispatcher, agent), number, raise_keyboard_interrupt
        )
        dispatcher.close()
        lane.flush(60)
        lane.close()
        assert store.load_answer(f"run-{number}") == "done"
        if not happened:
            break
    assert number > 50


def close_both(dispatcher, lane):
    dispatcher.close()
    lane.close()


@pytest.mark.slow
def test_signal_handler_can_close_lane_at_any_line(store):
    for number in count():
        lane, dispatcher, agent = create_host_with_unsaved_answer(store, f"run-{number}")
        work = partial(use_lane, lane, dispatcher, agent)
        happened = run_interrupted(work, number, partial(close_both, dispatcher, lane))
        assert store.load_answer(f"run-{number}") == "done"
        if not happened:
            break


@pytest.mark.slow
def test_save_in_signal_handler_commits_or_raises_immediately(store):
    save_agent(store, agent := create_agent())
    outcomes = set()

    def handle_signal():
        agent.add_user_message("handler")
        try:
            save_agent(store, agent)
            outcomes.add("committed")
            expected.append("handler")
        except lp.InvalidArgument:
            outcomes.add("rejected")

    for number in count():
        agent.window.regions[1].entries.clear()
        agent.add_user_message(*(expected := [str(number)]))
        snapshot = lp.snapshot_agent(agent, NOW)
        happened = run_interrupted(partial(store.save, snapshot), number, handle_signal)
        assert load_conversation_texts(store) == expected
        if not happened:
            break
    assert outcomes == {"committed", "rejected"}


def test_signal_handler_can_list_runs_during_listing(store):
    store.save(make_snapshot())
    for number in count():
        actual = []
        if not run_interrupted(store.scan, number, lambda f=actual: f.extend(store.scan().runs)):
            break
        assert actual == list(store.scan().runs) == ["run"]


@pytest.mark.slow
def test_close_does_not_deadlock_on_logging_lock(store):
    handle_signal = logging.Handler()
    handle_signal.emit = lambda record: None
    lane = lp.WriteLane(store, lambda error: handle_signal.handle(logging.makeLogRecord({})))
    store.save(make_snapshot(iteration=1))
    with handle_signal.lock, pytest.raises(lp.RunTakenOver):
        lane.submit(make_snapshot())
        lane.flush()
    lane.close()


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_can_use_store_but_not_lane(store, monkeypatch):
    store.save(make_snapshot())
    scanning, forked, real = threading.Event(), threading.Event(), os.scandir

    def scan_slowly(path):
        monkeypatch.setattr(os, "scandir", real)
        scanning.set()
        forked.wait(60)
        return real(path)

    def run_in_child():
        for call in (
            lambda: lane.submit(make_snapshot("lost")),
            lane.flush,
            lambda: dispatcher.tick([create_agent()]),
        ):
            with pytest.raises(lp.LaneClosed, match="forked"):
                call()
        lane.close()
        store.save(make_snapshot("child"))
        return len(store.list_runs().runs)

    monkeypatch.setattr(os, "scandir", scan_slowly)
    threading.Thread(target=store.scan).start()
    assert scanning.wait(60)
    with lp.WriteLane(store) as lane:
        dispatcher, code = lp.SnapshotDispatcher(lane), 99
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                code = run_in_child()
            finally:
                os._exit(code)
        forked.set()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


@posix_only
def test_documented_sigterm_handler_drains_lane(store):
    program = extract_python(ROOT / "docs/hosting.md").partition("import signal")[2]
    host = f"""
import signal, time, leviath_persistence as lp
store = lp.{store!r}
agents = [lp.start_agent("helper", "Help", ["work"], run_id="run")]
def step(agents):
    agents[0].add_user_message("turn")
    print(flush=True)
    time.sleep(0.001)
{program}
serve(agents, step)
"""
    with subprocess.Popen([sys.executable, "-c", host], stdout=subprocess.PIPE) as process:
        process.stdout.read(20)
        process.terminate()
        turns = 20 + len(process.stdout.read())
    assert process.returncode == 0 and len(load_conversation_texts(store)) == turns
