"""Random operations have the same results on both stores."""

import copy
import random
from dataclasses import replace

import pytest

import leviath_persistence as lp
from support import NOW, pickle_round_trip

pytestmark = pytest.mark.postgres
RUN_IDS = "a", "b", "B2"
BLOBS = b"one", b"two"


class Client:
    """Two agents for each run, and a seeded sequence of operations on them."""

    def __init__(self, store, seed):
        self.store, self.rng, self.now = store, random.Random(seed), NOW
        self.agents, self.hashes = {}, ["0" * 64]

    def run_step(self):
        self.now += self.rng.randrange(3)
        run_id = self.rng.choice(RUN_IDS)
        key = run_id, self.rng.randrange(2)
        name = self.rng.choice(
            ["save"] * 8
            + [
                "start",
                "restore",
                "restore",
                "copy_agent",
                "rewind",
                "retitle",
                "read",
                "list_runs",
                "list_runs",
            ]
            + ["attach", "read_blob", "delete", "take_over", "forget_history"]
        )
        try:
            if key not in self.agents:
                self.start(key)
            if name in ("delete", "take_over", "forget_history"):
                return name, getattr(self.store, name)(run_id)
            return name, getattr(self, name)(key)
        except lp.PersistenceError as error:
            return name, type(error)

    def start(self, key):
        labels = {"user": self.rng.choice(["x", "y\0"])}
        name = self.rng.choice(["first", "second"])
        agent = lp.start_agent(name, "", ["work"], run_id=key[0], now_secs=self.now, labels=labels)
        agent.metadata.parent_run_id = self.rng.choice([None, "a"])
        self.agents[key] = agent

    def restore(self, key):
        self.agents[key] = lp.restore_agent(self.store.load(key[0]))

    def copy_agent(self, key):
        self.agents[key[0], 1 - key[1]] = copy.deepcopy(self.agents[key])

    def save(self, key):
        agent, now = self.agents[key], self.now
        change = self.rng.choice(
            [
                lambda: None,
                lambda: agent.add_user_message(str(now) * self.rng.choice([1, 600])),
                lambda: agent.record_call(now, "acme", "big", 10, cost_usd=0.5),
                lambda: agent.window.region("conversation").entries.clear(),
                lambda: agent.finish(f"answer {now}", now),
                lambda: agent.wait(lp.ToolApproval(), now),
                lambda: agent.resume(now),
                lambda: agent.cancel(now),
            ]
        )
        change()
        snapshot = lp.snapshot_agent(agent, now)
        self.store.save(pickle_round_trip(snapshot) if self.rng.random() < 0.2 else snapshot)

    def retitle(self, key):
        loaded = self.store.load(key[0])
        self.store.save(
            replace(loaded, meta=loaded.meta.model_copy(update={"title": str(self.now)}))
        )

    def rewind(self, key):
        if journal := self.store.load_journal(key[0]):
            self.agents[key].rewind(self.rng.choice(list(journal.points())), self.now)

    def attach(self, key):
        part = self.store.attach(key[0], self.rng.choice(BLOBS), "text/plain")
        self.agents[key].add_user_message([part])
        self.hashes.append(part.body.sha256)

    def read_blob(self, key):
        return self.store.read_blob(key[0], self.rng.choice(self.hashes))

    def read(self, key):
        store, run_id = self.store, key[0]
        parts = store.load_meta, store.load_context, store.load_stages, store.load_answer
        results = [store.load(run_id), *(load_part(run_id) for load_part in parts)]
        journal = store.load_journal(run_id)
        history = list(journal.points()), journal.transcript(undone=False), journal.model_calls
        return results, history

    def list_runs(self, _key):
        filters = {
            "status": self.rng.choice(["running", ["complete", "cancelled"], []]),
            "agent": "first",
            "parent": "a",
            "started_since": self.now - 20,
            "started_before": self.now - 5,
            "labels": {"user": "y\0"},
            "needs_person": self.rng.choice([True, False]),
            "idle_for": self.rng.choice([0, 5]),
            "limit": 1,
            "order": "activity",
        }
        options = {name: value for name, value in filters.items() if self.rng.random() < 0.25}
        pages = [self.store.list_runs(now_secs=self.now, **options)]
        while cursor := pages[-1].next_cursor:
            pages.append(self.store.list_runs(now_secs=self.now, after=cursor, **options))
        return pages


@pytest.mark.parametrize("seed", range(25))
def test_random_operations_have_equal_results(directory_store, database_store, seed):
    clients = Client(directory_store, seed), Client(database_store, seed)
    for step in range(150):
        expected, actual = (client.run_step() for client in clients)
        assert actual == expected, f"step {step}"
