"""The journals that this package writes."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import leviath_persistence as lp
from support import (
    FIXTURES,
    NOW,
    SECRET,
    build_nested_list,
    create_agent,
    dump_store,
    encode_journal,
    load_agent,
    pickle_round_trip,
    posix_only,
    read_record_kinds,
    read_records,
    save_agent,
)


def get_conversation(agent):
    return agent.window.region("conversation").entries


def slide_window(store, agent, turns, size=1000, keep=10):
    for turn in range(turns):
        agent.record_call(NOW + turn, "acme", "big", turn)
        agent.add_user_message(f"{turn:0{size}}")
        del get_conversation(agent)[:-keep]
        yield save_agent(store, agent, NOW + turn)


def replay_as_leviath(store, scratch):
    records = read_records(store.root / "run/run.lvr")
    (scratch / "run").mkdir(exist_ok=True)
    known = [record for record in records if not record.startswith(b'{"Save')]
    (scratch / "run/run.lvr").write_bytes(encode_journal(known))
    return list(lp.RunStore(scratch).load_journal("run").points())


def build_entry(number):
    return lp.RegionEntrySnapshot(content=f"{number % 7:03000}", tokens=1)


EDITS = [
    lambda a, n: get_conversation(a).append(build_entry(n)),
    lambda a, n: get_conversation(a).extend(map(build_entry, range(n))),
    lambda a, n: get_conversation(a).__delitem__(slice(n % 3)),
    lambda a, n: get_conversation(a).__setitem__(slice(2, 3), [build_entry(n)]),
    lambda a, n: get_conversation(a).reverse(),
    lambda a, n: a.add_user_message("", metadata=[1, True, 1.0][n % 3]),
    lambda a, n: a.window.regions.append(lp.Region(f"extra {n % 2}", "pinned", n)),
    lambda a, n: a.window.regions.reverse(),
    lambda a, n: setattr(a.window, "regions", [r for r in a.window.regions if r.name[0] != "e"]),
    lambda a, n: setattr(a.window.region("conversation"), "description", str(n)),
    lambda a, n: a.enter_stage(n % 2, NOW + n),
    lambda a, n: a.record_call(NOW, "acme", "big", n),
    lambda a, n: a.finish(f"answer {n % 2}", NOW),
    lambda a, n: a.resume(NOW),
]
steps = st.tuples(st.sampled_from(EDITS), st.integers(0, 9), st.sampled_from("slp-"))


@settings(max_examples=30)
@given(st.lists(steps, min_size=6, max_size=16))
def test_each_point_equals_saved_state_in_both_replayers(tmp_path_factory, steps):
    store, agent = lp.RunStore(tmp_path_factory.mktemp("runs"), always_sync=False), create_agent()
    saved = [save_agent(store, agent)]
    for edit, number, how in steps:
        edit(agent, number)
        agent.state.iteration += 1
        if how != "-":
            saved.append(lp.snapshot_agent(agent, NOW))
            store.save(pickle_round_trip(saved[-1]) if how == "p" else saved[-1])
            agent = load_agent(store) if how == "l" else agent
    states = [(s.meta, lp.dump_context(s.context), s.answer) for s in saved]
    points = store.load_journal("run").points()
    assert [(p.meta, lp.dump_context(p.context), p.answer) for p in points] == states
    for _, meta, context in replay_as_leviath(store, tmp_path_factory.mktemp("theirs")):
        assert (meta, lp.dump_context(context)) in [state[:2] for state in states]
    for name in ("context.json", "stages.json", "meta.json"):
        (store.root / "run" / name).write_bytes(b"")
    (store.root / "run/final_output").unlink(missing_ok=True)
    assert store.load("run") == saved[-1]


def test_sliding_window_history_uses_linear_space(store):
    list(slide_window(store, create_agent(), 120, size=3600, keep=40))
    transcript = store.load_journal("run").transcript()
    assert [int(entry.content) for entry in transcript] == list(range(120))
    assert {"Progress", "SaveSplice", "Checkpoint"} <= set(read_record_kinds(store)[5:])
    assert (store.root / "run/run.lvr").stat().st_size < 120 * 15_000


def test_leviath_can_replay_every_step_of_resumable_run(store, tmp_path):
    saved = list(slide_window(store, create_agent(agent_path="/home/demo/agent.leviath"), 15))
    points = replay_as_leviath(store, tmp_path)
    assert [point.context for point in points] == [snapshot.context for snapshot in saved]


@posix_only
def test_no_delta_follows_step_too_deep_for_leviath(store):
    save_agent(store, agent := create_agent())
    for metadata in (build_nested_list(122), None):
        agent.add_user_message("x" * 5000, metadata=metadata)
        last = save_agent(store, agent)
    assert "Progress" not in read_record_kinds(store)
    assert list(store.load_journal("run").points())[-1].context == last.context


def test_written_records_match_schema(store):
    list(slide_window(store, agent := create_agent(), 14))
    agent.add_tool_result("c", "ls", "")
    agent.finish("done", NOW)
    save_agent(store, agent)
    schema = Draft202012Validator(lp.load_schema("journal"))
    for record in read_records(store.root / "run/run.lvr"):
        schema.validate(json.loads(record))
    assert len(set(read_record_kinds(store))) == 9


def test_events_are_recorded_once_in_order_with_timestamps(store):
    agent = create_agent()
    agent.record_call(NOW + 2, "acme", "big", 10, 3, cost_usd=0.5, cost_reported=True)
    agent.wait(lp.ToolApproval(), NOW + 3)
    lp.snapshot_agent(agent, NOW + 3)
    agent.resume(NOW + 10)
    agent.add_tool_result("c", "ls", "private")
    for now in (NOW + 15, NOW + 16):
        store.save(pickle_round_trip(lp.snapshot_agent(agent, now)))
    records = [json.loads(record) for record in read_records(store.root / "run/run.lvr")]
    events = [(kind, keys["at"] - NOW) for r in records[2:-2] for kind, keys in r.items()]
    assert events == [
        ("InferenceUsage", 2),
        ("StatusChanged", 3),
        ("StatusChanged", 10),
        ("ToolCallDone", 15),
    ]
    (call,) = store.load_journal("run").model_calls
    assert (call.stage, call.iteration, call.cost_reported_by_provider) == ("plan", 1, True)


def test_fork_works_at_written_point(store):
    agent = create_agent()
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="drop", arguments={})])
    agent.wait(lp.ToolApproval(), NOW)
    saved = [save_agent(store, agent)]
    for answer in ("first", "other"):
        agent.finish(answer, NOW)
        saved.append(save_agent(store, agent))
    for index, snapshot in enumerate(saved):
        fork = store.load(store.fork("run", at=index))
        assert (fork.meta.status, fork.answer) == (snapshot.meta.status, snapshot.answer)


def test_forget_history_retains_current_state_and_calls(store):
    agent = create_agent(callback_secret=SECRET)
    agent.add_user_message("my password")
    agent.finish("my address", NOW)
    save_agent(store, agent)
    agent.final_output = None
    *_, last = slide_window(store, agent, 12, keep=2)
    concurrent_writer, calls, earlier = (
        load_agent(store),
        store.load_journal("run").model_calls,
        store.load_journal("run"),
    )
    store.forget_history("run")
    everything = b"".join(dump_store(store).values())
    assert b"my password" not in everything and b"my address" not in everything
    journal = store.load_journal("run")
    assert [point.context for point in journal.points()] == [last.context]
    assert journal.model_calls == calls and len(calls) == 12 and store.load("run") == last
    with pytest.raises(lp.RunNotFound, match="replaced"):
        earlier.transcript()
    agent.add_user_message("and on")
    assert save_agent(store, agent) == store.load("run")
    with pytest.raises(lp.RunTakenOver):
        save_agent(store, concurrent_writer)


def test_forget_history_is_noop_without_history(recorded):
    before = dump_store(recorded)
    recorded.forget_history("complete")
    with pytest.raises(lp.RunNotFound):
        recorded.forget_history("nobody")
    assert dump_store(recorded) == before


def test_trimmed_run_from_version_0_3_0_loads(store):
    shutil.copytree(FIXTURES / "written/0.3.0", store.root)
    loaded, journal = store.load("trimmed"), store.load_journal("trimmed")
    assert {"Progress", "SaveSplice"} <= set(read_record_kinds(store, "trimmed"))
    assert [point.answer for point in journal.points()] == [f"Answer {n}." for n in range(14)]
    assert (len(journal.transcript()), len(journal.model_calls)) == (28, 14)
    for name in ("context.json", "stages.json", "final_output"):
        (store.root / "trimmed" / name).unlink()
    assert store.load("trimmed") == loaded
    assert "SIGNED13" in json.dumps(lp.providers.anthropic.request(lp.restore_agent(loaded)))
