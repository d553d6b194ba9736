"""An entry edited with `model_copy` appears in the transcript once, in its first saved revision."""

import copy
import pickle
from dataclasses import replace

import pytest

import leviath_persistence as lp
from support import (
    NOW,
    create_agent,
    load_agent,
    load_conversation_texts,
    pickle_round_trip,
    save_agent,
)

MESSAGES = ["q1", "a1", "q2", "a2"]


@pytest.fixture
def agent(store):
    agent = create_agent()
    for text in MESSAGES:
        agent.add_user_message(text)
    save_agent(store, agent)
    return load_agent(store)


def get_conversation(agent):
    return agent.window.region("conversation").entries


def edit_entry_text(agent, index, text):
    get_conversation(agent)[index] = get_conversation(agent)[index].model_copy(
        update={"content": text}
    )


def load_transcript(store, run_id="run"):
    return [entry.content for entry in store.load_journal(run_id).transcript()]


@pytest.mark.both_stores
@pytest.mark.parametrize("position", range(4))
def test_edit_is_saved_without_new_transcript_entry(store, agent, position):
    edit_entry_text(agent, position, "***")
    save_agent(store, agent)
    assert load_conversation_texts(store)[position] == "***"
    assert load_transcript(store) == MESSAGES


@pytest.mark.both_stores
def test_editing_every_entry_duplicates_none(store, agent):
    for index, text in enumerate(["***", "a1", "q2", "***"]):
        edit_entry_text(agent, index, text)
    agent.add_user_message("q3")
    save_agent(store, agent)
    assert load_transcript(store) == [*MESSAGES, "q3"]


@pytest.mark.both_stores
@pytest.mark.parametrize("clone", [copy.deepcopy, pickle_round_trip])
def test_edit_is_tracked_across_agent_copy(store, agent, clone):
    edit_entry_text(agent, 1, "***")
    save_agent(store, clone(agent))
    assert load_transcript(store) == MESSAGES


@pytest.mark.both_stores
def test_edit_is_tracked_across_unsaved_snapshot(store, agent):
    edit_entry_text(agent, 1, "***")
    lp.snapshot_agent(agent, NOW)
    save_agent(store, agent)
    assert load_transcript(store) == MESSAGES


@pytest.mark.both_stores
def test_rewind_to_edit_duplicates_no_entry(store, agent):
    edit_entry_text(agent, 1, "***")
    save_agent(store, agent)
    point = next(store.load_journal("run").points(reverse=True))
    get_conversation(agent).clear()
    save_agent(store, agent)
    agent.rewind(point, NOW)
    save_agent(store, agent)
    assert load_transcript(store) == MESSAGES


def test_edit_without_journal_adds_no_transcript_entry(store, agent):
    (store.root / "run/run.lvr").unlink()
    agent = load_agent(store)
    edit_entry_text(agent, 1, "***")
    save_agent(store, agent)
    assert load_transcript(store) == MESSAGES


@pytest.mark.both_stores
def test_new_journal_records_edited_revision(store, agent):
    edit_entry_text(agent, 1, "***")
    agent.metadata.run_id = "other"
    save_agent(store, agent)
    assert load_transcript(store, "other") == ["q1", "***", "q2", "a2"]


def test_edit_is_not_recorded_for_replaced_window(store, agent):
    before = store.load_context("run")
    edit_entry_text(agent, 1, "my password")
    store.save(replace(lp.snapshot_agent(agent, NOW), context=before))
    assert b"my password" not in (store.root / "run/run.lvr").read_bytes()


@pytest.mark.both_stores
def test_manually_appended_entry_is_new(store, agent):
    get_conversation(agent)[-1] = lp.RegionEntrySnapshot(
        content="again", tokens=1, kind=lp.UserMessage()
    )
    save_agent(store, agent)
    assert load_transcript(store) == [*MESSAGES, "again"]


@pytest.mark.both_stores
def test_copy_is_new_when_original_remains(store, agent):
    get_conversation(agent).insert(
        1, get_conversation(agent)[0].model_copy(update={"content": "again"})
    )
    save_agent(store, agent)
    assert load_transcript(store) == [*MESSAGES, "again"]


@pytest.mark.both_stores
def test_copy_moved_to_end_is_new(store, agent):
    get_conversation(agent).append(
        get_conversation(agent).pop(1).model_copy(update={"content": "again"})
    )
    save_agent(store, agent)
    assert load_transcript(store) == [*MESSAGES, "again"]


@pytest.mark.both_stores
def test_copies_of_one_template_are_not_edits(store):
    agent = create_agent()
    template = lp.RegionEntrySnapshot(content="", tokens=1)
    for texts in (MESSAGES[:2], MESSAGES[1:3], MESSAGES[2:]):
        get_conversation(agent)[:] = [
            template.model_copy(update={"content": text}) for text in texts
        ]
        save_agent(store, agent)
    assert load_transcript(store) == MESSAGES


@pytest.mark.both_stores
@pytest.mark.parametrize("copy_entry", [copy.copy, copy.deepcopy])
def test_edit_of_a_copied_entry_is_not_a_new_message(store, agent, copy_entry):
    get_conversation(agent)[:] = map(copy_entry, get_conversation(agent))
    for index in (0, 3):
        edit_entry_text(agent, index, "***")
    save_agent(store, agent)
    assert load_transcript(store) == MESSAGES


@pytest.mark.both_stores
def test_only_entries_have_copy_provenance(agent):
    assert b"provenance" not in pickle.dumps(lp.RunFlags().model_copy())
    assert b"provenance" in pickle.dumps(get_conversation(agent)[0].model_copy())
