"""Runs with data that only version 0.4.0 wrote."""

import shutil

import pytest

import leviath_persistence as lp
from support import FIXTURES, NOW, load_agent, save_agent


@pytest.fixture
def store(store):
    shutil.copytree(FIXTURES / "written/0.4.0", store.root)
    return store


def test_transcript_includes_entries_carried_by_old_lane(store):
    transcript = store.load_journal("skipped").transcript()
    assert [entry.content for entry in transcript] == ["m0", "m1", "m2", "m3", "m4", "m5"]


def test_old_chat_retains_visits_and_continues_last_one(store):
    (before,) = store.load_stages("chat")
    agent = load_agent(store, "chat")
    agent.resume(NOW + 1000)
    agent.record_call(NOW + 1001, "acme", "big", 10, cost_usd=0.25)
    (after,) = save_agent(store, agent, NOW + 1001).stages
    assert after.visits[:2] == before.visits[:2]
    assert [visit.prompt_tokens for visit in after.visits] == [10, 10, 20]


def test_old_chat_retains_attachments(store):
    entries = store.load_journal("chat").transcript()
    blobs = [entry.content[1].body for entry in entries if isinstance(entry.kind, lp.UserMessage)]
    files = [store.read_blob("chat", blob.sha256) for blob in blobs]
    assert files == [b"file 0", b"file 1", b"file 2"]
