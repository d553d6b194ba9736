"""Transcripts, and reverse iteration over a history."""

import copy
import json
import random
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from leviath_persistence.cli.commands import lev_runs
from leviath_persistence.journal.frames import FrameReader
from support import FIXTURES, JOURNALS, NOW, create_agent, load_agent, pickle_round_trip, save_agent


@pytest.fixture
def store(tmp_path):
    return lp.RunStore(tmp_path / "runs", always_sync=False)


def get_conversation(agent):
    return agent.window.region("conversation").entries


def get_texts(entries):
    return [entry.content for entry in entries]


def load_transcript(store, run_id="run", **options):
    return get_texts(store.load_journal(run_id).transcript(**options))


def build_manual_entry(text):
    return lp.RegionEntrySnapshot(content=text, tokens=1)


@dataclass
class Chat:
    """An agent, and a reference model of its expected transcript."""

    store: lp.RunStore
    rng: random.Random
    agent: lp.Agent = field(default_factory=create_agent)
    messages: list = field(default_factory=list)
    current_branch: list = field(default_factory=list)
    unsaved: list = field(default_factory=list)
    branches_by_iteration: dict = field(default_factory=dict)

    def add_message(self):
        # Long texts trigger splice records and checkpoints.
        text = self.rng.choice(["continue", "continue", "yes", "no" * 1500])
        self.unsaved.append(self.agent.add_user_message(text))

    def replace_entry(self):
        if get_conversation(self.agent):
            self.add_message()
            entry = get_conversation(self.agent).pop()
            get_conversation(self.agent)[self.rng.randrange(len(get_conversation(self.agent)))] = (
                entry
            )

    def trim(self):
        del get_conversation(self.agent)[: -self.rng.randint(1, 6)]

    def drop_last(self):
        del get_conversation(self.agent)[-1:]

    def shuffle(self):
        self.rng.shuffle(get_conversation(self.agent))

    def replace_metadata(self):
        self.agent.metadata = replace(self.agent.metadata)

    def rewind(self):
        points = list(self.store.load_journal("run").points(reverse=True))[::-1]
        point = self.rng.choice(points)
        self.agent.rewind(point, NOW)
        self.current_branch = self.branches_by_iteration[point.meta.iteration].copy()
        self.unsaved = []

    def save(self):
        present = set(map(id, get_conversation(self.agent)))
        new = [entry.content for entry in self.unsaved if id(entry) in present]
        self.messages += new
        self.current_branch += new
        self.unsaved = []
        self.agent.state.iteration += 1
        self.branches_by_iteration[self.agent.state.iteration] = self.current_branch.copy()
        snapshot = lp.snapshot_agent(self.agent, NOW)
        self.send(self.rng.choice([snapshot, pickle_round_trip(snapshot)]))

    def send(self, snapshot):
        self.store.save(snapshot)

    def flush_saves(self):
        self.save()

    def rate_entry(self):
        self.save()
        if get_conversation(self.agent):
            index = self.rng.randrange(len(get_conversation(self.agent)))
            rating = {"metadata": {"rating": self.rng.random()}}
            get_conversation(self.agent)[index] = get_conversation(self.agent)[index].model_copy(
                update=rating
            )
            self.rng.choice([self.add_message, self.clone, self.trim])()
            self.save()

    def reload(self):
        self.flush_saves()
        self.agent = load_agent(self.rng.choice([self.store, lp.RunStore(self.store.root)]))

    def clone(self):
        self.agent, self.unsaved = self.rng.choice([copy.deepcopy, pickle_round_trip])(
            (self.agent, self.unsaved)
        )


@dataclass
class LaneChat(Chat):
    lane: lp.WriteLane = None

    def send(self, snapshot):
        self.lane.submit(snapshot)

    def flush_saves(self):
        self.save()
        self.repair_disk()
        self.lane.flush()

    def stall_disk(self):
        self.store.stalled_run_ids.add("run")
        self.store.disk_available.clear()

    def fill_disk(self):
        self.store.full_disk_run_ids.add("run")

    def repair_disk(self):
        self.store.full_disk_run_ids.clear()
        self.store.disk_available.set()

    def wait_for_lane(self):
        with suppress(lp.TimedOut, lp.StorageError):
            self.lane.flush(0.005)


STEPS = [
    *[Chat.add_message] * 6,
    *[Chat.save] * 4,
    *[Chat.trim] * 2,
    *[Chat.replace_entry, Chat.drop_last, Chat.shuffle, Chat.replace_metadata],
    *[Chat.rewind, Chat.reload, Chat.clone, Chat.rate_entry],
]
DISK_STEPS = [
    *[LaneChat.stall_disk, LaneChat.fill_disk],
    *[LaneChat.repair_disk, LaneChat.wait_for_lane],
]


@pytest.mark.both_stores
@pytest.mark.parametrize("seed", range(25))
def test_transcript_matches_reference_model_after_random_operations(store, seed):
    chat = Chat(store, random.Random(seed))
    chat.save()
    for step in chat.rng.choices(STEPS, k=80):
        step(chat)
    chat.save()
    assert load_transcript(store) == chat.messages
    assert load_transcript(store, undone=False) == chat.current_branch
    journal = store.load_journal("run")
    assert list(journal.points(reverse=True)) == list(journal.points())[::-1]


@pytest.mark.parametrize("seed", range(15))
def test_transcript_matches_reference_model_through_failing_lane(faulty_store, seed):
    faulty_store.always_sync = False
    with lp.WriteLane(faulty_store, lambda error: None) as lane:
        chat = LaneChat(faulty_store, random.Random(seed), lane=lane)
        chat.flush_saves()
        for step in chat.rng.choices(STEPS + DISK_STEPS, k=120):
            step(chat)
        chat.flush_saves()
    assert load_transcript(faulty_store) == chat.messages
    assert load_transcript(faulty_store, undone=False) == chat.current_branch


@pytest.mark.both_stores
def test_manual_entries_are_new_unless_copies(store):
    agent = create_agent()
    for _ in range(8):
        get_conversation(agent).append(build_manual_entry("continue"))
        agent.add_assistant_turn("working")
        del get_conversation(agent)[:-4]
        save_agent(store, agent)
    get_conversation(agent)[1] = get_conversation(agent)[1].model_copy(update={"taint": "Private"})
    save_agent(store, agent)
    agent.window = copy.deepcopy(agent.window)
    save_agent(store, agent)
    get_conversation(agent)[1] = build_manual_entry("[elided]")
    save_agent(store, agent)
    assert load_transcript(store) == ["continue", "working"] * 8 + ["[elided]"]


@pytest.mark.both_stores
def test_repeatedly_recorded_reply_appears_each_time(store):
    agent = create_agent()
    reply = {"model": "m", "choices": [{"message": {"content": "Still running."}}]}
    for _ in range(5):
        lp.providers.openai.record(agent, reply, NOW)
        del get_conversation(agent)[:-1]
        save_agent(store, agent)
    assert load_transcript(store) == ["Still running."] * 5


@pytest.mark.both_stores
def test_entry_absent_from_all_snapshots_is_never_stored(store):
    agent = create_agent()
    agent.add_user_message("my password")
    get_conversation(agent).pop()
    save_agent(store, agent)
    assert b"my password" not in (store.root / "run/run.lvr").read_bytes()


@pytest.mark.both_stores
def test_snapshot_without_window_loses_no_entry(store):
    save_agent(store, agent := create_agent())
    agent.add_user_message("one")
    store.save(replace(lp.snapshot_agent(agent, NOW), context=None))
    agent.add_user_message("two")
    save_agent(store, agent)
    assert load_transcript(store) == ["one", "two"]


@pytest.mark.parametrize("sent", [lambda snapshot: snapshot, pickle_round_trip])
def test_coalesced_snapshots_lose_no_entry(faulty_store, sent):
    save_agent(faulty_store, agent := create_agent())
    (first,) = faulty_store.load_journal("run").points()
    with lp.WriteLane(faulty_store) as lane:
        faulty_store.stall(lane, sent(lp.snapshot_agent(agent, NOW)))
        for number in range(30):
            if number == 10:
                agent.rewind(first, NOW)
            agent.add_user_message(str(number))
            del get_conversation(agent)[:-3]
            lane.submit(sent(lp.snapshot_agent(agent, NOW)))
        with pytest.raises(lp.TimedOut):
            lane.flush(0.05)
        faulty_store.disk_available.set()
    assert len(faulty_store.saved) < 15
    assert load_transcript(faulty_store) == list(map(str, range(30)))
    assert load_transcript(faulty_store, undone=False) == list(map(str, range(10, 30)))


def test_dispatcher_detects_repeat_that_leaves_window_equal(store):
    agent = create_agent()
    with lp.WriteLane(store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
        for _ in range(5):
            agent.add_user_message("continue")
            del get_conversation(agent)[:-2]
            dispatcher.tick([agent], NOW)
    assert load_transcript(store) == ["continue"] * 5


def save_trimmed_chat(store, count, size=1, agent=None):
    agent = agent or create_agent()
    for number in range(count):
        agent.record_call(NOW, "acme", "big", 1, cost_usd=1.25)
        agent.add_user_message(str(number).zfill(size))
        del get_conversation(agent)[:-10]
        save_agent(store, agent)
    return agent


@pytest.mark.both_stores
def test_transcript_handles_rewind_to_missing_point(store):
    save_trimmed_chat(store, 15)
    point = list(store.load_journal("run").points())[11]
    agent = load_agent(store, store.fork("run", "fork"))
    agent.rewind(point, NOW)
    agent.add_user_message("again")
    save_agent(store, agent)
    assert load_transcript(store, "fork", undone=False) == [*map(str, range(2, 12)), "again"]
    assert sorted(load_transcript(store, "fork")) == sorted([*map(str, range(2, 15)), "again"])


@pytest.mark.both_stores
def test_show_marks_undone_entries(store):
    agent = save_trimmed_chat(store, 3)
    agent.rewind(list(store.load_journal("run").points())[1], NOW)
    save_agent(store, agent)
    command = ["show", "run", "--history", "--dir", str(store.root)]
    output_text = CliRunner().invoke(lev_runs, command).stdout
    assert output_text.endswith("  user\n    1\n  user (undone)\n    2\n")
    lines = CliRunner().invoke(lev_runs, [*command, "--json"]).stdout.splitlines()
    assert [json.loads(line).get("undone") for line in lines] == [None, None, None, True]


@pytest.mark.parametrize("size", [1, 1000])
def test_reverse_iteration_cost_is_independent_of_history_length(store, monkeypatch, size):
    save_trimmed_chat(store, 200, size)
    parsed, parse = [], FrameReader.parse
    monkeypatch.setattr(FrameReader, "parse", lambda *args: parsed.append(1) or parse(*args))
    latest = islice(store.load_journal("run").points(reverse=True), 2)
    assert [point.meta.iteration for point in latest] == [200, 199]
    assert len(parsed) < 100


@pytest.mark.both_stores
def test_old_corruption_hides_no_later_point_and_yields_no_wrong_cost(store):
    save_trimmed_chat(store, 100)
    path = store.root / "run/run.lvr"
    data = path.read_bytes()
    at = data.index(b'"cost_usd":1.25', data.index(b'{"InferenceUsage"'))
    path.write_bytes(data[:at] + data[at:].replace(b"1.25", b"9.25", 1))
    journal, actual = store.load_journal("run"), []
    with pytest.raises(lp.InvalidDocument):
        actual.extend(point.meta.iteration for point in journal.points(reverse=True))
    assert len(actual) > 80 and actual == list(range(100, 100 - len(actual), -1))
    with pytest.raises(lp.InvalidDocument, match="does not match"):
        _ = journal.model_calls


def test_leviath_journal_iterates_in_reverse():
    journal = lp.RunStore(JOURNALS / "0.6.4").load_journal("restarted")
    assert list(journal.points(reverse=True)) == list(journal.points())[::-1]
    assert journal.transcript(undone=False) == journal.transcript()


@pytest.mark.both_stores
def test_history_from_version_0_4_0_loads(store):
    shutil.copytree(FIXTURES / "written/0.4.0", store.root)
    messages = ["Yes.", "Yes.", "Oops.", "No."]
    assert load_transcript(store, "rewound") == messages
    assert load_transcript(store, "rewound", undone=False) == ["Yes.", "Yes.", "No."]
    assert len(store.load_journal("rewound").model_calls) == len(messages)
    assert load_transcript(store, "forgotten") == ["No."]
    assert len(store.load_journal("forgotten").model_calls) == len(messages)


@pytest.mark.both_stores
@pytest.mark.parametrize(
    ("run_id", "said", "points", "calls"),
    [
        ("rewound", "Q0 A0 Q1 A1 Q2 A2 Q4 A4", 5, 4),
        ("forgotten", "Q2 A2 Q3 A3", 2, 4),
        ("edited", "Q0 A0 Ed Q1 A1", 3, 2),
    ],
)
def test_histories_from_version_0_3_0_load(store, run_id, said, points, calls):
    shutil.copytree(FIXTURES / "written/0.3.0", store.root)

    def initials(**options):
        return " ".join(text[0] + text[-2] for text in load_transcript(store, run_id, **options))

    journal = store.load_journal(run_id)
    assert (initials(), len(journal.model_calls)) == (said, calls)
    latest_first = list(journal.points(reverse=True))
    assert latest_first == list(journal.points())[::-1] and len(latest_first) == points
    assert latest_first[0].context == store.load_context(run_id)

    agent = load_agent(store, run_id)
    agent.rewind(latest_first[-1], NOW)
    agent.add_user_message("Question 9?")
    save_agent(store, agent)
    assert initials() == f"{said} Q9"
    assert initials(undone=False) == f"{said[:5]} Q9"
