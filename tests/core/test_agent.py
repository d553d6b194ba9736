"""Components, snapshots and restores."""

import copy
import json
import time
from dataclasses import replace
from operator import is_
from typing import get_type_hints

import pytest

import leviath_persistence as lp
from leviath_persistence.host.agents import MetadataKeywords
from releases import normalize_document
from support import (
    INTERRUPTED_ERROR,
    NOW,
    RECORDED_STORE,
    build_meta,
    create_agent,
    dump_for_comparison,
    load_agent,
    load_full_document,
    rewrite_meta,
    save_agent,
)


def test_snapshot_reflects_run_from_start_to_finish():
    agent = lp.start_agent("fixer", "Fix it", ["plan", "edit", "rescue"], now_secs=NOW)
    agent.add_user_message("déjà vu")
    agent.record_call(NOW + 1, "acme", "big", 100, 10, cached_tokens=5, cost_usd=0.25)
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="ls", arguments={})])
    agent.add_tool_result("c", "ls", "a.py", tokens=50, taint="Private")
    agent.record_call(NOW + 2, "acme", "big", 200, 10, cost_usd=0.25)
    agent.enter_stage("edit", NOW + 3)
    agent.finish("Fixed.", NOW + 7)
    snapshot = lp.snapshot_agent(agent, NOW + 60)

    meta, (plan, edit, rescue) = snapshot.meta, snapshot.stages
    assert (meta.status, meta.current_stage, meta.stage_index) == ("complete", "edit", 1)
    assert (meta.iteration, meta.tool_calls, meta.prompt_tokens) == (2, 1, 300)
    assert (meta.cost_usd, meta.cost_is_exact, meta.model) == (0.5, False, "acme/big")
    assert (lp.working_secs(meta, NOW + 99), meta.last_progress_at) == (7, NOW + 7)
    assert (plan.status, edit.status, rescue.status) == ("complete", "complete", "skipped")
    assert (plan.active.banked_secs, edit.active.banked_secs) == (3, 4)
    assert (plan.first_call_prompt_tokens, plan.cached_tokens) == (100, 5)
    assert list(plan.region_tokens.items()) == [("conversation", 54), ("task", 2)]
    assert [e.tokens for e in snapshot.context.regions[1].entries] == [3, 1, 50]
    assert snapshot.context.regions[1].entries[2].taint is lp.TaintLevel.PRIVATE


def test_stage_visited_between_snapshots_is_marked_entered():
    agent = create_agent()
    agent.enter_stage("work", NOW)
    agent.enter_stage("plan", NOW)
    assert [s.status for s in lp.snapshot_agent(agent, NOW).stages] == ["active", "complete"]


def test_snapshot_is_unaffected_by_later_changes():
    agent, arguments = create_agent(labels={"a": "b"}), {"paths": ["x"]}
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="ls", arguments=arguments)])
    snapshot = lp.snapshot_agent(agent, NOW)
    before = repr(snapshot)
    arguments["paths"].append("y")
    agent.metadata.labels["a"] = "c"
    agent.state.children.append("kid")
    agent.flags.record_modification("a.py")
    agent.window.regions[1].entries.clear()
    agent.record_call(NOW, "acme", "big", 1)
    lp.snapshot_agent(agent, NOW + 5)
    assert repr(snapshot) == before


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda a: setattr(a.state, "status", "actve"), "actve"),
        (lambda a: setattr(a.state, "error", ValueError("boom")), "error: expected a string"),
        (lambda a: setattr(a.state, "error", "caf\udce9"), "error: .*surrogate"),
        (lambda a: setattr(a.state, "statsu", "active"), "statsu"),
        (lambda a: setattr(a.state, "waiting_on", {"reason": "usr_prompt"}), "usr_prompt"),
        (lambda a: setattr(a.flags, "serches_run", 1), "serches_run"),
        (lambda a: lp.RunOutcomeFlags(serches_run=1), "serches_run"),
        (lambda a: lp.run_status_from("runing"), "runing"),
        (lambda a: a.add_user_message("x", taitn="Private"), "taitn"),
        (lambda a: a.add_user_message("\ud800"), "content"),
        (lambda a: a.add_user_message("x", region="chat"), "chat"),
        (lambda a: a.enter_stage("wrok", NOW), "wrok"),
        (lambda a: a.enter_stage(-1, NOW), "-1"),
        (lambda a: a.enter_stage("work", 1.5), "now_secs|_at"),
        (lambda a: a.finish("done", 1.5), "submitted_at"),
        (lambda a: a.record_call(NOW, "acme", "big", -1), "prompt_tokens"),
        (lambda a: a.record_call(NOW, "acme", None, 1), "model"),
        (lambda a: a.record_call(NOW, "acme", "big", 1, cost_usd=float("nan")), "cost_usd"),
        (lambda a: lp.snapshot_agent(a, 1.5), "now_secs"),
        (lambda a: lp.start_agent("a", "t", "plan"), "list"),
        (lambda a: lp.start_agent("a", "t", []), "stage"),
    ],
)
def test_invalid_argument_raises_and_leaves_agent_unchanged(mistake, named):
    agent = create_agent()
    with pytest.raises((lp.PersistenceError, AttributeError), match=named):
        mistake(agent)
    assert agent == create_agent()


def test_snapshot_error_names_invalid_component_value():
    agent = create_agent()
    agent.totals.priced_usd, agent.totals.unpriced_calls = float("nan"), 1
    with pytest.raises(lp.InvalidDocument, match="/cost_priced_usd"):
        lp.snapshot_agent(agent, NOW)
    agent = create_agent()
    lp.snapshot_agent(agent, NOW)
    agent.window.regions[0].entries.append("text")
    with pytest.raises(lp.InvalidDocument, match="/entries/1"):
        lp.snapshot_agent(agent, NOW)


@pytest.mark.parametrize(
    ("step", "status", "reason", "error"),
    [
        (lambda a, t: a.wait(lp.UserPrompt(), t), "waiting_input", "user_prompt", None),
        (
            lambda a, t: a.wait(lp.NeedsSetup(blocker="forbidden", remedy=""), t),
            "paused",
            "needs_setup",
            None,
        ),
        (lp.Agent.pause, "paused", None, None),
        (lp.Agent.resume, "running", None, None),
        (lp.Agent.cancel, "cancelled", None, None),
        (lambda a, t: a.fail(KeyError("k"), t), "error", None, "KeyError: 'k'"),
        (lambda a, t: a.fail(TimeoutError(), t), "error", None, "TimeoutError"),
        (lambda a, t: a.fail("caf\udce9.txt", t), "error", None, "caf\\udce9.txt"),
        (lambda a, t: a.fail(INTERRUPTED_ERROR, t), "error", None, f"error: {INTERRUPTED_ERROR}"),
    ],
)
def test_transition_sets_status_and_wait_reason_together(step, status, reason, error):
    agent = create_agent()
    agent.wait(lp.Children(outstanding=1), NOW)
    before = copy.deepcopy(agent)
    with pytest.raises(lp.InvalidArgument):
        step(agent, 1.5)
    assert agent == before
    step(agent, NOW + 5)
    meta = lp.snapshot_agent(agent, NOW + 9).meta
    assert (meta.status, meta.waiting_on and meta.waiting_on.reason, meta.error) == (
        status,
        reason,
        error,
    )
    assert lp.working_secs(meta, NOW + 9) == (9 if status == "running" else 5)


@pytest.mark.both_stores
def test_resume_reopens_finished_run(store):
    agent = create_agent()
    agent.finish("first", NOW + 2)
    save_agent(store, agent, NOW + 2)
    (agent := load_agent(store)).resume(NOW + 100)
    plan, work = save_agent(store, agent, NOW + 101).stages
    assert (plan.status, plan.visit_count, work.status) == ("active", 1, "pending")
    agent.finish("second", NOW + 103)
    assert lp.working_secs(save_agent(store, agent, NOW + 103).meta, NOW) == 5
    assert store.load_answer("run") == "second"


def test_pending_tool_calls_returns_calls_without_result():
    agent = create_agent()

    def turn(*ids):
        agent.add_assistant_turn(
            "", [lp.SerializedToolCall(id=i, name="ls", arguments=len(ids)) for i in ids]
        )

    agent.add_tool_result("a", "ls", "its call was evicted")
    turn("a", "b", "c")
    agent.add_tool_result("b", "ls", "")
    agent.add_tool_result("c", "ls", "kept in another region", region="task")
    turn("b")
    assert [(call.id, call.arguments) for call in agent.pending_tool_calls()] == [
        ("a", 3),
        ("b", 1),
    ]


def test_start_fills_empty_task_region():
    def get_task_texts(*entries):
        window = lp.ContextWindow(9, [lp.Region("task", "pinned", 9, entries=list(entries))])
        return [entry.content for entry in create_agent(window=window).window.regions[0].entries]

    assert get_task_texts() == ["Help"]
    assert get_task_texts(lp.RegionEntrySnapshot(content="Ours", tokens=1)) == ["Ours"]


def test_record_modification_counts_and_lists_files():
    flags = lp.RunOutcomeFlags()
    for number in [0, *range(250)]:
        flags.record_modification(f"{number}.py")
    flags.searches_run += 2
    assert flags.modified_files == tuple(f"{number}.py" for number in range(200))
    assert (flags.modified_file_count, flags.searches_run) == (251, 2)


def test_answer_is_truncated_at_character_boundary():
    answer = lp.FinalOutput("€" * 100_000, "work", NOW)
    assert (answer.content, answer.bytes, answer.truncated) == ("€" * 87_381, 262_143, True)
    answer.content = "a" * 262_144
    assert (answer.bytes, answer.truncated) == (262_144, False)


def restore_with_keys(**keys):
    return lp.restore_agent(lp.Snapshot(build_meta(**keys)))


def test_restore_preserves_declared_and_unknown_keys():
    meta, context, extra = load_full_document("meta"), load_full_document("context"), {"later": [1]}
    for holder in (meta, meta["flags"], meta["active"], meta["final_output"], meta["waiting_on"]):
        holder.update(extra)
    for holder in (meta["stage_models"][0], context, context["regions"][0]):
        holder.update(extra)
    meta |= {"pid": 7, "depth": 2, "max_child_depth": 3, "error": None}
    meta["active"]["since"], context["stage_name"] = None, meta["current_stage"]
    documents = map(json.dumps, (meta, context, load_full_document("stages")))
    loads = lp.load_meta, lp.load_context, lp.load_stages
    saved = lp.Snapshot(
        *(load(text) for load, text in zip(loads, documents, strict=True)), "x" * 62
    )
    reloaded = lp.snapshot_agent(lp.restore_agent(saved), meta["updated_at"])
    assert dump_for_comparison("meta", reloaded.meta) == normalize_document("meta", meta)
    assert dump_for_comparison("context", reloaded.context) == normalize_document(
        "context", context
    )


def test_restore_and_reads_do_not_modify_snapshot():
    saved = RECORDED_STORE.load("complete")
    kinds = [entry.kind for region in saved.context.regions for entry in region.entries]
    agent = lp.restore_agent(saved)
    origins = [region.origin for region in agent.window.regions]
    agent.add_user_message("more")
    assert all(region.current_tokens >= 0 for region in agent.window.regions)
    lp.snapshot_agent(agent, NOW)
    assert all(map(is_, origins, (region.origin for region in agent.window.regions)))
    assert all(
        map(is_, kinds, (e.kind for region in saved.context.regions for e in region.entries))
    )


def test_outcome_flags_behave_as_run_flags_model():
    flags = lp.RunOutcomeFlags(searches_run=1)
    flags.searches_run += 1
    assert isinstance(flags, lp.RunFlags) and flags.model_dump()["searches_run"] == 2
    with pytest.raises(lp.InvalidDocument, match="searches_run"):
        flags.searches_run = -1


def test_start_agent_declares_type_of_every_forwarded_keyword():
    filled = {
        "run_id",
        "agent_name",
        "task",
        "workdir",
        "started_at",
        "num_stages",
        "origin",
        "writer",
        "unsaved",
    }
    assert get_type_hints(MetadataKeywords) == {
        name: hint
        for name, hint in get_type_hints(lp.RunMetadata).items()
        if name not in {*filled, "_"}
    }


@pytest.mark.both_stores
def test_unrestored_parts_are_not_overwritten(recorded):
    before = recorded.load("complete")
    agent = lp.restore_agent(replace(before, context=None, stages=None, answer=None))
    recorded.save(lp.snapshot_agent(agent, before.meta.updated_at))
    assert recorded.load("complete") == before


def test_working_time_excludes_downtime():
    saved = RECORDED_STORE.load("running")
    meta = saved.meta.model_copy(update={"updated_at": saved.meta.updated_at + 20})
    agent, later = lp.restore_agent(lp.Snapshot(meta, saved.context, saved.stages)), NOW
    reloaded = lp.snapshot_agent(agent, later)
    clock = lp.ActiveClock(banked_secs=20, since=later)
    assert (
        reloaded.meta.active
        == reloaded.stages[0].active
        == reloaded.stages[0].visits[0].active
        == clock
    )


def test_working_time_excludes_downtime_before_interruption(store):
    agent, days_later = create_agent(), NOW + 3 * 86400
    agent.record_call(NOW + 60, "acme", "big", 1)
    save_agent(store, agent, NOW + 60)
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR, updated_at=days_later)
    reloaded = save_agent(store, load_agent(store), days_later)
    clock = lp.ActiveClock(banked_secs=60, since=days_later)
    assert (
        reloaded.meta.active
        == reloaded.stages[0].active
        == reloaded.stages[0].visits[0].active
        == clock
    )


def test_estimated_cost_remains_inexact_after_restore():
    meta = lp.snapshot_agent(restore_with_keys(cost_is_exact=False), NOW).meta
    assert (meta.cost_usd, meta.cost_is_exact) == (0.051315, False)


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({"status": "starting"}, "idle"),
        ({"status": "complete_interactive"}, "complete"),
        ({"status": "error"}, "error"),
        ({"error": INTERRUPTED_ERROR}, "paused"),
        ({"error": INTERRUPTED_ERROR, "waiting_on": {"reason": "user_prompt"}}, "waiting"),
        ({"error": INTERRUPTED_ERROR, "waiting_on": None}, "active"),
        ({"error": INTERRUPTED_ERROR, "waiting_on": None, "active": {"banked_secs": 3}}, "paused"),
        ({"error": INTERRUPTED_ERROR, "waiting_on": None, "active": None}, "paused"),
    ],
)
def test_restore_maps_run_status_to_agent_status(keys, status):
    state = restore_with_keys(**{"status": "error"} | keys).state
    assert state.status == status and state.error != INTERRUPTED_ERROR


@pytest.mark.parametrize(
    "keys",
    [
        {"status": "moon"},
        {"waiting_on": {"reason": "moon"}},
        {"waiting_on": {"reason": "needs_setup", "blocker": "moon", "remedy": ""}},
    ],
)
def test_restore_rejects_undeclared_enum_value(keys):
    with pytest.raises(lp.UnsupportedFormat, match="'moon'"):
        restore_with_keys(**keys)


@pytest.mark.parametrize(
    "reopen", [lambda a: a.resume(NOW), lambda a: setattr(a.state, "status", "active")]
)
@pytest.mark.parametrize("restored_with", ["its own agent", "the answer", "no answer"])
def test_resume_clears_answer_and_history_retains_it(store, reopen, restored_with):
    (agent := create_agent()).finish("$5", NOW)
    save_agent(store, agent)
    if restored_with != "its own agent":
        loaded = store.load("run")
        agent = lp.restore_agent(
            loaded if restored_with == "the answer" else replace(loaded, answer=None)
        )
    reopen(agent)
    agent.fail("the model timed out", NOW)
    assert not save_agent(store, agent).meta.flags.produced_output
    assert store.load_answer("run") is None and not (store.root / "run/final_output").exists()
    assert [point.answer for point in store.load_journal("run").points()] == ["$5", None]


def test_answer_set_during_resume_is_retained():
    (agent := create_agent()).finish("old", NOW)
    agent.state.status, agent.final_output = "active", lp.FinalOutput("new", "plan", NOW)
    assert lp.snapshot_agent(agent, NOW).answer == "new"


def read(path):
    return [lp.SerializedToolCall(id="call_0", name="read", arguments={"path": path})]


@pytest.mark.parametrize("evicted", [0, 1])
def test_results_in_other_region_pair_with_reused_ids_in_order(evicted):
    agent = create_agent()
    agent.window.regions.append(lp.Region("results", "temporary", 99))
    for path in "abc":
        agent.add_assistant_turn("", read(path))
        assert agent.pending_tool_calls() == read(path)
        agent.add_tool_result("call_0", "read", path, region="results")
    del agent.window.region("conversation").entries[:evicted]
    messages = lp.providers.openai.request(agent)["messages"]
    assert [m["content"] for m in messages if m["role"] == "tool"] == list("abc")[evicted:]


def test_pending_calls_with_reused_ids_can_all_be_answered():
    agent = create_agent()
    for path in "ab":
        agent.add_assistant_turn("", read(path))
    agent.add_tool_result("call_0", "read", "b")
    assert agent.pending_tool_calls() == read("a")
    agent.add_tool_result("call_0", "read", "a")
    assert agent.pending_tool_calls() == []


def test_components_copy_containers_from_caller():
    labels, children, entries = {"host": "a"}, [], []
    regions = [lp.Region("conversation", "sliding_window", 9, entries=entries)]
    window = lp.ContextWindow(9, regions)
    agent, other = (
        create_agent(labels=labels, window=window, system="Be brief.") for _ in range(2)
    )
    agent.state = lp.AgentState("active", "plan", children=children)
    agent.metadata.labels["user"] = "ann"
    agent.add_user_message("private")
    create_agent("child", parent=agent)
    assert other == create_agent(labels={"host": "a"}, window=window, system="Be brief.")
    assert (labels, children, entries, len(regions)) == ({"host": "a"}, [], [], 1)


@pytest.mark.both_stores
def test_copy_of_truncated_answer_remains_truncated(store):
    (agent := create_agent()).finish("x" * 300_000, NOW)
    save_agent(store, agent)
    for answer in (agent.final_output, load_agent(store).final_output):
        assert replace(answer, format="text").truncated and copy.deepcopy(answer).truncated
        assert not replace(answer, content="short").truncated


def test_turn_token_estimate_includes_arguments():
    assert create_agent().add_assistant_turn("", read("x" * 1_000_000)).tokens > 250_000


@pytest.mark.parametrize(
    "step",
    [
        lambda a: a.finish("done"),
        lambda a: a.wait(lp.NeedsSetup(blocker="forbidden", remedy="")),
        lambda a: a.fail("no"),
        lambda a: a.enter_stage("work"),
        lp.Agent.resume,
        lp.Agent.pause,
        lp.Agent.cancel,
        lambda a: a.record_call(provider="acme", model="big", prompt_tokens=1),
    ],
)
def test_now_secs_defaults_to_current_time(store, monkeypatch, step):
    monkeypatch.setattr(time, "time", lambda: NOW + 7.5)
    (agent := create_agent()).wait(lp.Children(outstanding=1), NOW)
    step(agent)
    store.save(agent)
    meta = store.load_meta("run")
    assert meta.last_progress_at == meta.updated_at == NOW + 7


def test_record_call_error_names_invalid_argument():
    with pytest.raises(TypeError, match=r"Agent.record_call.*cost"):
        create_agent().record_call(NOW, "acme", "big", 1, cost=1)
    with pytest.raises(lp.InvalidArgument, match="prompt_tokens"):
        create_agent().record_call(provider="acme", model="big")


def test_child_inherits_parent_labels_by_default():
    parent = create_agent(labels={"user": "ann", "forked_from": "old"})
    assert create_agent("a", parent=parent).metadata.labels == {"user": "ann"}
    assert create_agent("b", parent=parent, labels={}).metadata.labels == {}


@pytest.mark.both_stores
def test_rewind_preserves_usage_and_history(store):
    agent, saved = create_agent(), []

    def reopen_in_another_stage():
        agent.resume(NOW)
        agent.enter_stage("work", NOW)

    for step in (
        lambda: agent.wait(lp.UserPrompt(), NOW),
        lambda: agent.finish("first", NOW),
        reopen_in_another_stage,
        lambda: agent.finish("second", NOW),
        lambda: agent.fail("no", NOW),
    ):
        agent.record_call(NOW, "acme", "big", 10, cost_usd=1)
        agent.add_user_message(str(len(saved)))
        step()
        saved.append(save_agent(store, agent))

    def position(snapshot):
        keys = {"status", "waiting_on", "error", "current_stage", "stage_index", "final_output"}
        return snapshot.meta.model_dump(include=keys), snapshot.context, snapshot.answer

    points = list(store.load_journal("run").points())
    for index in (1, 3, 0, 4, 2, 1):
        (agent := load_agent(store)).rewind(points[index], NOW)
        save_agent(store, agent)
        now = store.load("run")
        assert position(now) == position(saved[index])
        assert now.meta.cost_usd == sum(stage.cost_usd for stage in now.stages) == 5
    assert list(store.load_journal("run").points())[:5] == points
    with pytest.raises(lp.InvalidArgument, match="point belongs to run 'run'"):
        create_agent("other").rewind(points[0])
