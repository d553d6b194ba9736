"""The effect of each `Agent` method."""

import pytest

import leviath_persistence as lp
from support import INTERRUPTED_ERROR, NOW, build_meta, create_agent, save_agent


def get_token_counts(usage):
    return (
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cached_tokens,
        usage.cache_write_tokens,
    )


def create_agent_without_stages():
    metadata = lp.RunMetadata("run", "helper", "Help", ".", NOW)
    return lp.Agent(metadata, lp.AgentState(lp.AgentStatus.ACTIVE, "plan"))


def get_visits(agent):
    return [
        [(visit.entered_at, visit.left_at) for visit in stage.visits]
        for stage in agent.ledger.records
    ]


def test_default_window_has_200_000_tokens():
    window = create_agent().window
    assert window.max_tokens == 200_000
    assert [region.max_tokens for region in window.regions] == [8_000, 192_000]


def test_agent_record_call_defaults_counts_to_zero():
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 5)
    assert get_token_counts(agent.totals) == (5, 0, 0, 0)


def test_totals_record_call_defaults_counts_to_zero():
    totals = lp.TokenTotals()
    totals.record_call(5)
    assert get_token_counts(totals) == (5, 0, 0, 0)


def test_ledger_record_call_defaults_to_zero_counts_and_estimate():
    ledger = lp.StageLedger(["plan"])
    ledger.record_call(NOW, "acme", "big", 5, cost_usd=1)
    assert get_token_counts(ledger.records[0]) == (5, 0, 0, 0)
    assert not ledger.records[0].cost_is_exact


def test_totals_count_calls_by_cost_source():
    totals = lp.TokenTotals()
    totals.record_call(1, cost_usd=1, cost_reported=True)
    totals.record_call(1, cost_usd=1)
    totals.record_call(1)
    assert (totals.reported_calls, totals.computed_calls, totals.unpriced_calls) == (1, 1, 1)


def test_snapshot_rejects_non_numeric_price():
    agent = create_agent()
    agent.totals.priced_usd = "free"
    with pytest.raises(lp.InvalidDocument, match="cost_"):
        lp.snapshot_agent(agent, NOW)


@pytest.mark.both_stores
def test_unpriced_call_has_no_cost_source(store):
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 1, cost_reported=True)
    save_agent(store, agent)
    assert store.load_journal("run").model_calls[0].cost_reported_by_provider is None


@pytest.mark.both_stores
def test_journal_records_stage_and_iteration_of_call(store):
    agent = create_agent()
    agent.record_call(NOW + 1, "acme", "big", 1)
    agent.enter_stage("work", NOW + 2)
    agent.record_call(NOW + 3, "acme", "big", 1)
    save_agent(store, agent, NOW + 4)
    calls = [
        (call.at, call.stage, call.iteration) for call in store.load_journal("run").model_calls
    ]
    assert calls == [(NOW + 1, "plan", 1), (NOW + 3, "work", 2)]


def test_invalid_timestamp_error_names_now_secs():
    with pytest.raises(lp.InvalidArgument, match=r"^now_secs"):
        create_agent().record_call(1.5, "acme", "big", 1)


def test_run_model_is_first_called_model():
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 1)
    agent.record_call(NOW, "acme", "small", 1)
    assert agent.metadata.model == "acme/big"


def test_run_model_ignores_later_stages():
    agent = create_agent()
    agent.enter_stage("work", NOW)
    agent.record_call(NOW, "acme", "big", 1)
    assert agent.metadata.model is None


def test_stage_records_peak_of_empty_region():
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 1, region_tokens={"a": 0, "b": 1, "c": 9})
    agent.record_call(NOW, "acme", "big", 1, region_tokens={"c": 2})
    assert agent.ledger.records[0].region_tokens == {"a": 0, "b": 1, "c": 9}


def test_tool_result_is_not_error_by_default():
    assert create_agent().add_tool_result("c", "ls", "a.py").kind.is_error is False


def test_string_among_parts_is_converted_to_part():
    (part,) = create_agent().add_user_message(["Look."]).content
    assert (part.mime_type, part.body) == ("text/plain", "Look.")


@pytest.mark.both_stores
def test_agent_without_stages_supports_every_transition(store):
    agent = create_agent_without_stages()
    agent.record_call(NOW, "acme", "big", 5)
    agent.finish("Done.", NOW)
    save_agent(store, agent)
    agent.resume(NOW)
    agent.state.current_stage = "other"
    agent.rewind(next(store.load_journal("run").points()), NOW)
    snapshot = lp.snapshot_agent(agent, NOW)
    assert (snapshot.meta.current_stage, snapshot.answer, snapshot.stages) == (
        "plan",
        "Done.",
        None,
    )


def test_repeated_finish_does_not_reopen_visit():
    agent = create_agent()
    agent.finish("Done.", NOW + 1)
    agent.cancel(NOW + 9)
    assert get_visits(agent) == [[(NOW, NOW + 1)], []]


@pytest.mark.both_stores
def test_rewind_within_stage_opens_no_visit(store):
    save_agent(store, agent := create_agent())
    agent.rewind(next(store.load_journal("run").points()), NOW + 5)
    assert get_visits(agent) == [[(NOW, None)], []]


@pytest.mark.both_stores
def test_rewind_enters_stage_of_point(store):
    save_agent(store, agent := create_agent())
    agent.enter_stage("work", NOW + 1)
    agent.rewind(next(store.load_journal("run").points()), NOW + 5)
    assert get_visits(agent) == [[(NOW, NOW + 1), (NOW + 5, None)], [(NOW + 1, NOW + 5)]]


def test_region_snapshot_is_reused_until_region_changes():
    region = lp.Region("notes", "pinned", 10)
    first = region.snapshot()
    assert region.snapshot() is first
    region.max_tokens = 20
    assert region.snapshot().max_tokens == 20


@pytest.mark.both_stores
def test_point_is_sequence_of_three_items(store):
    snapshot = save_agent(store, create_agent())
    (point,) = store.load_journal("run").points()
    assert list(reversed(point)) == [snapshot.context, snapshot.meta, NOW]


@pytest.mark.parametrize(("updated_at", "secs"), [(130, 30), (100, 0), (90, 0)])
def test_working_secs_uses_last_update_without_clock(updated_at, secs):
    meta = build_meta(status="running", active=None, started_at=100, updated_at=updated_at)
    assert lp.working_secs(meta, 999) == secs


def test_idle_secs_is_zero_after_progress():
    assert lp.idle_secs(build_meta(last_progress_at=100), 100) == 0


def test_interrupted_run_was_alive_at_clock_start():
    times = {"started_at": 100, "last_progress_at": 110, "updated_at": 900}
    clock = {"banked_secs": 0, "since": 120}
    meta = build_meta(status="error", error=INTERRUPTED_ERROR, active=clock, **times)
    stage = lp.StageLedger(["plan"]).records[0]
    stage = stage.model_copy(update={"active": lp.ActiveClock(since=100)})
    restored = lp.restore_agent(lp.Snapshot(meta, stages=[stage]))
    assert restored.ledger.records[0].active.banked_secs == 20


def test_first_snapshot_enters_assigned_stage():
    agent = create_agent_without_stages()
    agent.ledger = lp.StageLedger(["survey", "plan"])
    assert lp.snapshot_agent(agent, NOW).meta.stage_index == 1


def test_enter_stage_works_when_index_exceeds_ledger():
    snapshot = lp.snapshot_agent(create_agent(), NOW)
    meta = snapshot.meta.model_copy(update={"stage_index": 2, "current_stage": "gone"})
    agent = lp.restore_agent(lp.Snapshot(meta, stages=snapshot.stages))
    assert lp.snapshot_agent(agent, NOW + 1).stages[0].visits[0].left_at == NOW + 1
    agent.enter_stage("work", NOW + 2)
    assert lp.snapshot_agent(agent, NOW + 2).meta.stage_index == 1


def test_enter_stage_rejects_index_after_last_stage():
    with pytest.raises(lp.InvalidArgument, match="stage 2 does not exist"):
        create_agent().enter_stage(2, NOW)


@pytest.mark.parametrize(
    "window", [lp.ContextWindow(10), lp.ContextWindow(0, [lp.Region("a", "pinned", 0)])]
)
def test_window_is_saved_with_only_budget_or_only_regions(window):
    agent = create_agent_without_stages()
    agent.window = window
    assert lp.snapshot_agent(agent, NOW).context is not None


def test_error_is_saved_only_with_error_status():
    agent = create_agent()
    agent.state.error = "an old one"
    assert lp.snapshot_agent(agent, NOW).meta.error is None


def test_one_modified_file_counts_as_output():
    flags = lp.RunOutcomeFlags()
    flags.record_modification("a.py")
    assert not lp.is_empty_output(lp.AgentStatus.COMPLETE, flags)


def test_flag_added_by_subclass_is_saved():
    class Flags(lp.RunOutcomeFlags):
        retries: int = 0

    agent = create_agent()
    agent.flags = Flags(retries=2)
    assert lp.snapshot_agent(agent, NOW).meta.flags.model_extra == {"retries": 2}
