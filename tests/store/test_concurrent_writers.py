"""Several stores and agents write one run in any order, and no acknowledged save is lost."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import leviath_persistence as lp
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    load_agent,
    pickle_round_trip,
    read_files,
    rewrite_meta,
)

picks = st.sampled_from(range(12))
work_kinds = st.sampled_from(["nothing", "say", "say", "say", "label", "label", "call", "finish"])
failures = st.sampled_from([None, None, "pickle", "pickle", "kill", "stale mark"])
saves = st.tuples(picks, picks, st.booleans(), work_kinds, failures)


def get_stored_facts(snapshot):
    """Each operation leaves a unique value in the window, the labels or the totals."""
    meta = snapshot.meta
    return {
        *(entry.content for entry in snapshot.context.regions[1].entries),
        *meta.metadata,
        *(f"call {bit}" for bit in range(64) if meta.prompt_tokens >> bit & 1),
        *([snapshot.answer, "finished"] if meta.status == "complete" else []),
    }


@dataclass
class Writer:
    agent: lp.Agent
    is_current: bool
    """No other writer has changed the run since the last load or save, so saves must commit."""
    unsaved: list = field(default_factory=list)


class ConcurrentWriters(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.stores = [lp.RunStore(self.directory.name, always_sync=False) for _ in range(3)]
        self.disk = self.stores[0]
        self.now, self.numbers = NOW, count()
        self.writers = [Writer(create_agent(), True)]
        self.disk.save(lp.snapshot_agent(self.writers[0].agent, NOW))
        self.acknowledged, self.exists, self.cancelled = set(), True, False
        self.restore(0)
        self.restore(1)

    def teardown(self):
        self.directory.cleanup()

    def writer(self, pick):
        return self.writers[pick % len(self.writers)]

    def invalidate_other_writers(self, writer):
        for other in self.writers:
            other.is_current = other is writer

    def is_live(self):
        return self.exists and self.disk.load_meta("run").status == "running"

    @rule()
    def advance_time(self):
        self.now += 1

    @precondition(lambda self: self.exists and not self.cancelled)
    @rule(store=picks)
    def restore(self, store):
        self.writers = [*self.writers[-3:], Writer(load_agent(self.stores[store % 3]), True)]

    def do_work(self, pick, what):
        agent, number = self.writer(pick).agent, next(self.numbers)
        if agent.state.status != "active":
            return
        if what == "say":
            agent.add_user_message(f"said {number}")
        elif what == "label":
            agent.metadata.labels[f"label {number}"] = ""
        elif what == "call" and number < 64:
            agent.record_call(self.now, "acme", "big", 1 << number)
        elif what == "finish":
            agent.finish(f"answer {number}", self.now)

    @rule(pick=picks, what=work_kinds)
    def queue_snapshot(self, pick, what):
        self.do_work(pick, what)
        writer = self.writer(pick)
        writer.unsaved.append(lp.snapshot_agent(writer.agent, self.now))

    @rule(saves=st.lists(saves, min_size=1, max_size=4), marks=st.booleans())
    def run_several_saves(self, saves, marks):
        for save in saves:
            if marks and self.is_live():
                self.mark_interrupted()
            self.save(*save)
            self.check_no_commit_is_lost()

    @rule(pick=picks)
    def copy(self, pick):
        writer = self.writer(pick)
        self.writers = [
            *self.writers[-3:],
            Writer(pickle_round_trip(writer.agent), writer.is_current),
        ]

    def save_until_killed(self, store, snapshot, renames):
        """The saving process is killed between renames, and another process retries."""
        before, left, real = self.exists and self.disk.load("run"), count(renames, -1), os.replace

        def replace(old, new):
            if not next(left):
                raise KeyboardInterrupt
            real(old, new)

        with suppress(KeyboardInterrupt), patch.object(os, "replace", replace):
            store.save(pickle_round_trip(snapshot))
        if self.exists and not self.cancelled:
            assert self.disk.load("run") in (before, snapshot)

    def save(self, pick, store, late, what, mishap):
        writer, before = self.writer(pick), read_files(self.disk.root)
        self.do_work(pick, what)
        if self.cancelled and pick < 8:
            writer.agent.state.status = "cancelled"
        late = late and bool(writer.unsaved)
        snapshot = writer.unsaved.pop() if late else lp.snapshot_agent(writer.agent, self.now)
        stale = self.is_live() and (self.disk.root / "run/meta.json").read_bytes()
        # A pickled writer may have no version token for its run.
        mishap = mishap if self.exists else None
        try:
            if mishap == "kill":
                self.save_until_killed(self.stores[store % 3], snapshot, pick % 3)
            self.stores[store % 3].save(
                pickle_round_trip(snapshot) if mishap == "pickle" else snapshot
            )
        except lp.RunConflict:
            assert not writer.is_current and read_files(self.disk.root) == before
        else:
            assert self.exists
            # A snapshot superseded by the agent's later one acknowledges nothing new.
            self.acknowledged |= (
                get_stored_facts(snapshot)
                if not late or self.disk.load("run") == snapshot
                else set()
            )
            self.cancelled |= snapshot.meta.status == "cancelled"
            if read_files(self.disk.root) != before:
                self.invalidate_other_writers(writer)
            if mishap == "stale mark" and stale:
                (self.disk.root / "run/meta.json").write_bytes(stale)
                self.mark_interrupted()

    @rule(pick=picks, store=picks)
    def take_over(self, pick, store):
        writer = self.writer(pick)
        self.stores[store % 3].take_over("run")
        self.stores[store % 3].save(snapshot := lp.snapshot_agent(writer.agent, self.now))
        self.acknowledged, self.exists = get_stored_facts(snapshot), True
        self.cancelled = snapshot.meta.status == "cancelled"
        self.invalidate_other_writers(writer)

    @precondition(is_live)
    @rule()
    def mark_interrupted(self):
        rewrite_meta(self.disk, "run", status="error", error=INTERRUPTED_ERROR, updated_at=self.now)

    def has_pending_work(self):
        """Without this precondition, most runs would end before any conflict occurs."""
        return self.exists and len(self.acknowledged) >= 2

    @precondition(lambda self: self.has_pending_work() and self.is_live())
    @rule()
    def cancel(self):
        rewrite_meta(self.disk, "run", status="cancelled", updated_at=self.now)
        self.cancelled = True
        self.invalidate_other_writers(None)

    @precondition(has_pending_work)
    @rule()
    def delete(self):
        self.disk.delete("run")
        self.exists = False
        self.invalidate_other_writers(None)

    @invariant()
    def check_no_commit_is_lost(self):
        assert (self.disk.root / "run").exists() == self.exists
        if self.exists:
            saved = self.disk.load("run")
            assert self.acknowledged <= get_stored_facts(saved)
            assert (saved.meta.status == "cancelled") == self.cancelled


TestConcurrentWriters = pytest.mark.slow(ConcurrentWriters.TestCase)
# File operations are about 50 times slower under Wine.
TestConcurrentWriters.settings = settings(
    max_examples=10 if os.name == "nt" else 200, stateful_step_count=30
)
