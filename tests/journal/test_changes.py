"""Each kind of change is replayed from the journal, with content matching where needed."""

from dataclasses import replace

import pytest

import leviath_persistence as lp
from support import (
    NOW,
    build_nested_list,
    create_agent,
    dump_store,
    posix_only,
    read_record_kinds,
    save_agent,
)


@pytest.fixture
def store(tmp_path):
    return lp.RunStore(tmp_path / "runs", always_sync=False)


def load_from_journal(store):
    for name in ("context.json", "stages.json", "final_output"):
        (store.root / "run" / name).write_text("stale")
    return store.load("run")


def build_entry(text, **keys):
    return lp.RegionEntrySnapshot(content=text, tokens=1, **keys)


def build_region(name, *texts):
    return lp.Region(name, "pinned", 10, entries=list(map(build_entry, texts)))


@pytest.mark.both_stores
@pytest.mark.parametrize(
    ("before", "after"),
    [("ab", "ba"), ("ab", "aab"), ("aab", "ab"), ("ab", "cab"), ("ab", "abc"), ("abc", "ac")],
)
def test_replay_handles_reordered_and_duplicate_region_names(store, before, after):
    agent = create_agent()
    for names in (before, after):
        agent.window.regions = [
            build_region(name, f"{names} {at}") for at, name in enumerate(names)
        ]
        snapshot = save_agent(store, agent)
    assert load_from_journal(store) == snapshot


@pytest.mark.both_stores
def test_replay_handles_token_count_only_change(store):
    save_agent(store, create_agent())
    loaded = store.load("run")
    task, conversation = loaded.context.regions
    regions = [task.model_copy(update={"current_tokens": 99}), conversation]
    store.save(replace(loaded, context=loaded.context.model_copy(update={"regions": regions})))
    assert load_from_journal(store).context.regions[0].current_tokens == 99


@pytest.mark.both_stores
@pytest.mark.parametrize("visit_count", [2, 3])
@pytest.mark.parametrize("position", [0, -1])
def test_replay_handles_edited_visit(store, visit_count, position):
    agent = create_agent()
    for _ in range(visit_count - 1):
        agent.enter_stage("plan", NOW)
    save_agent(store, agent)
    stage = agent.ledger.records[0]
    visits = list(stage.visits)
    visits[position] = visits[position].model_copy(update={"id": "edited"})
    agent.ledger.records[0] = stage.model_copy(update={"visits": visits})
    snapshot = save_agent(store, agent)
    assert load_from_journal(store) == snapshot


@pytest.mark.both_stores
def test_transaction_repeats_only_last_visit(store):
    agent = create_agent()
    agent.enter_stage("plan", NOW, visit_id="the closed one")
    agent.enter_stage("plan", NOW)
    save_agent(store, agent)
    agent.record_call(NOW, "acme", "big", 1)
    save_agent(store, agent)
    assert dump_store(store)["run/run.lvr"].count(b"the closed one") == 1


@pytest.mark.both_stores
def test_view_file_is_ignored_for_absent_part(store):
    store.save(lp.Snapshot(lp.snapshot_agent(create_agent(), NOW).meta))
    loaded = load_from_journal(store)
    assert (loaded.context, loaded.stages, loaded.answer) == (None, None, None)


@pytest.mark.both_stores
def test_trim_does_not_rewrite_retained_entries(store):
    agent = create_agent()
    texts = [str(number) * 2000 for number in range(7)]
    for text in texts:
        agent.add_user_message(text)
    save_agent(store, agent)
    del agent.window.region("conversation").entries[3]
    snapshot = save_agent(store, agent)
    journal = dump_store(store)["run/run.lvr"]
    assert read_record_kinds(store)[-2] == "SaveSplice"
    assert [journal.count(text.encode()) for text in texts] == [1] * 7
    assert journal.count(b"old_position") == 2
    assert load_from_journal(store) == snapshot


def load_content_transcript(store, *windows):
    """These are manual snapshots, so they do not list their new entries."""
    save_agent(store, create_agent())
    for entries in windows:
        loaded = store.load("run")
        window = lp.ContextWindow(
            10, [lp.Region("conversation", "sliding_window", 10, None, entries)]
        )
        store.save(replace(loaded, context=lp.build_context_snapshot(window, "plan")))
    return "".join(element.content for element in store.load_journal("run").transcript())


@pytest.mark.both_stores
@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("abc", "bcd", "abcd"),
        ("abc", "acd", "abcd"),
        ("abc", "aac", "abca"),
        ("abc", "cb", "abcb"),
        ("abc", "axb", "abcxb"),
        ("abcd", "abxc", "abcdxc"),
        ("abc", "xa", "abcxa"),
        ("abc", "axc", "abcx"),
    ],
)
def test_content_matching_identifies_new_entries(store, before, after, said):
    assert load_content_transcript(store, map(build_entry, before), map(build_entry, after)) == said


@pytest.mark.both_stores
@pytest.mark.parametrize("keys", [{"key": "k"}, {"metadata": {"id": 1}}])
def test_entry_with_key_or_metadata_is_never_treated_as_repeat(store, keys):
    marked = build_entry("a", **keys)
    assert (
        load_content_transcript(store, [marked, build_entry("b")], [build_entry("x"), marked])
        == "abx"
    )


@pytest.mark.both_stores
def test_repeat_is_new_entry_in_replaced_window(store):
    agent = create_agent()
    for _ in range(2):
        agent.add_user_message("again")
        snapshot = lp.snapshot_agent(agent, NOW)
        store.save(replace(snapshot, context=lp.load_context(lp.dump_context(snapshot.context))))
    assert len(store.load_journal("run").transcript()) == 2


@pytest.mark.both_stores
def test_equal_manual_entries_replace_unsaved_entries_in_order(store):
    agent = create_agent()
    conversation = agent.window.region("conversation")
    conversation.entries = list(map(build_entry, "abc"))
    lp.snapshot_agent(agent, NOW)
    conversation.entries = list(map(build_entry, "abc"))
    save_agent(store, agent)
    assert [element.content for element in store.load_journal("run").transcript()] == list("abc")


@pytest.mark.both_stores
def test_regions_with_same_name_share_transcript(store):
    agent = create_agent()
    agent.window.regions = [build_region("notes", "a"), build_region("notes", "b")]
    save_agent(store, agent)
    assert [element.content for element in store.load_journal("run").transcript("notes")] == [
        "a",
        "b",
    ]


@pytest.mark.both_stores
def test_transaction_omits_unchanged_answer_and_stages(store):
    agent = create_agent()
    agent.final_output = lp.FinalOutput("The answer.", "plan", NOW)
    save_agent(store, agent)
    agent.record_call(NOW, "acme", "big", 1)
    save_agent(store, agent)
    journal = dump_store(store)["run/run.lvr"]
    assert journal.count(b"The answer.") == 1
    assert journal.count(b'"name":"work"') == 1


@pytest.mark.both_stores
def test_append_only_turns_are_readable_by_leviath(store):
    agent = create_agent()
    for text in "abcd":
        agent.add_user_message(text)
        save_agent(store, agent)
    assert read_record_kinds(store).count("Progress") == 3


@pytest.mark.both_stores
def test_unchanged_status_is_recorded_once(store):
    agent = create_agent()
    agent.pause(NOW)
    for text in "ab":
        agent.add_user_message(text)
        save_agent(store, agent)
    assert read_record_kinds(store).count("StatusChanged") == 1


@pytest.mark.both_stores
@posix_only  # On Windows, pydantic has a lower nesting limit.
@pytest.mark.parametrize(("levels", "is_read"), [(1, True), (118, True), (119, False)])
def test_step_uses_leviath_record_only_within_nesting_limit(store, levels, is_read):
    save_agent(store, agent := create_agent())
    wide = [[] for _ in range(200)]
    agent.add_user_message("", metadata=[build_nested_list(levels), *wide])
    save_agent(store, agent)
    assert ("Progress" in read_record_kinds(store)) == is_read
