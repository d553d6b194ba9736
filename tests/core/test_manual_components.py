"""Files remain correct when a host modifies components directly."""

from dataclasses import fields, replace
from itertools import permutations

import pytest

import leviath_persistence as lp
from support import NOW, ROOT, create_agent, pickle_round_trip


def snapshot_totals(totals):
    agent = create_agent()
    agent.totals = totals
    return lp.snapshot_agent(agent, NOW).meta


def test_cost_is_exactly_zero_without_usage():
    meta = snapshot_totals(lp.TokenTotals())
    assert (meta.cost_usd, meta.cost_is_exact, meta.unpriced_calls) == (0, True, 0)


@pytest.mark.parametrize(
    "count", ["prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens"]
)
def test_cost_is_unknown_for_unpriced_tokens(count):
    meta = snapshot_totals(lp.TokenTotals(**{count: 1}))
    assert (meta.cost_usd, meta.cost_is_exact, meta.unpriced_calls) == (None, False, 1)


@pytest.mark.parametrize("price", [0, 0.25])
def test_manual_price_is_preserved(price):
    totals = lp.TokenTotals(prompt_tokens=1200, priced_usd=price)
    assert snapshot_totals(totals).cost_usd == price
    assert snapshot_totals(pickle_round_trip(totals)).cost_usd == price
    assert snapshot_totals(replace(totals, tool_calls=1)).cost_usd == price


def test_cost_is_unknown_for_tokens_added_after_priced_call():
    totals = lp.TokenTotals()
    totals.record_call(100, cost_usd=0.25)
    totals.prompt_tokens += 1
    meta = snapshot_totals(totals)
    assert (meta.cost_usd, meta.cost_priced_usd) == (None, 0.25)


def test_priced_call_does_not_price_earlier_manual_tokens():
    totals = lp.TokenTotals(prompt_tokens=1)
    totals.record_call(100, cost_usd=0.25)
    assert totals.cost_usd is None


def test_price_can_be_set_after_tokens():
    totals = lp.TokenTotals()
    totals.prompt_tokens += 100
    totals.priced_usd += 0.25
    assert totals.cost_usd == 0.25


def test_price_can_be_set_before_tokens():
    totals = lp.TokenTotals()
    totals.priced_usd += 0.25
    totals.prompt_tokens += 100
    assert totals.cost_usd == 0.25


def restore_from_json(agent):
    """Restore from the serialized files, as a service with its own database does."""
    snapshot = lp.snapshot_agent(agent, NOW)
    meta = lp.load_meta(lp.dump_meta(snapshot.meta))
    return lp.restore_agent(lp.Snapshot(meta, stages=snapshot.stages))


@pytest.mark.parametrize("price", [0, 0.25])
def test_cost_is_independent_of_assignment_order_and_of_restore(price):
    assignments = ("prompt_tokens", 100), ("completion_tokens", 10), ("priced_usd", price)
    for steps in permutations([*assignments, "restore"]):
        agent = create_agent()
        for step in steps:
            if step == "restore":
                agent = restore_from_json(agent)
            else:
                setattr(agent.totals, *step)
        assert agent.totals == lp.TokenTotals(100, 10, priced_usd=price), steps
        meta = lp.snapshot_agent(agent, NOW).meta
        assert (meta.cost_usd, meta.cost_is_exact, meta.unpriced_calls) == (price, True, 0)


def test_manual_tokens_stay_unpriced_after_restore():
    agent = create_agent()
    agent.totals.prompt_tokens = 100
    assert restore_from_json(agent).totals.cost_usd is None


def test_manual_tokens_are_unpriced_when_added_to_restored_calls():
    agent = create_agent()
    agent.totals.record_call(100, cost_usd=0.25)
    totals = restore_from_json(agent).totals
    assert totals.cost_usd == 0.25
    totals.prompt_tokens += 1
    assert totals.cost_usd is None


def test_manual_price_does_not_cover_unpriced_call_after_restore():
    agent = create_agent()
    agent.totals.record_call(100)
    totals = restore_from_json(agent).totals
    totals.priced_usd += 0.25
    assert totals.cost_usd is None


def test_totals_differ_when_only_one_has_a_price():
    assert lp.TokenTotals(prompt_tokens=1) != lp.TokenTotals(prompt_tokens=1, priced_usd=0)
    assert type(lp.TokenTotals(priced_usd=0.25).priced_usd) is float


def test_replace_prices_tokens_only_when_it_changes_the_price():
    totals = lp.TokenTotals(prompt_tokens=1)
    assert replace(totals, tool_calls=1).cost_usd is None
    assert replace(totals, priced_usd=0.25).cost_usd == 0.25


def test_meta_has_only_leviath_keys_when_all_calls_are_recorded():
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 100, cost_usd=0.25)
    agent.record_call(NOW, "acme", "big", 100)
    assert b"manual_tokens_priced" not in lp.dump_meta(lp.snapshot_agent(agent, NOW).meta)


def test_ledger_follows_assigned_current_stage():
    agent = create_agent()
    agent.state.current_stage = "work"
    snapshot = lp.snapshot_agent(agent, NOW + 5)
    assert (snapshot.meta.stage_index, snapshot.meta.num_stages) == (1, 2)
    assert [stage.status for stage in snapshot.stages] == ["complete", "active"]


def test_call_is_attributed_to_assigned_current_stage():
    agent = create_agent()
    agent.state.current_stage = "work"
    agent.record_call(NOW, "acme", "big", 100)
    assert [stage.prompt_tokens for stage in agent.ledger.records] == [0, 100]


def test_assigned_stage_is_rejected_when_not_in_ledger():
    agent = create_agent()
    agent.state.current_stage = "wrok"
    with pytest.raises(lp.InvalidArgument, match="stage 'wrok' does not exist"):
        lp.snapshot_agent(agent, NOW)


def test_ledger_index_is_rejected_when_it_differs_from_state():
    agent = create_agent()
    agent.ledger.enter("work", NOW)
    with pytest.raises(lp.InvalidArgument, match="call enter_stage"):
        lp.snapshot_agent(agent, NOW)


def test_num_stages_is_taken_from_ledger():
    metadata = lp.RunMetadata("run", "helper", "Help", ".", NOW)
    state = lp.AgentState(lp.AgentStatus.ACTIVE, "a")
    agent = lp.Agent(metadata, state, ledger=lp.StageLedger(["a", "b", "c"]))
    assert lp.snapshot_agent(agent, NOW).meta.num_stages == 3


@pytest.mark.both_stores
def test_transcript_has_each_message_once_after_manual_window_refill(store):
    agent = create_agent()
    messages = []
    for number in range(30):
        messages.append(f"message {number % 3}")
        agent.window.region("conversation").entries = [
            lp.RegionEntrySnapshot(content=text, tokens=1, key=str(index))
            for index, text in enumerate(messages)
        ][-10:]
        store.save(agent)
    assert [entry.content for entry in store.load_journal("run").transcript()] == messages


INTERNAL_FIELDS = {
    "origin",
    "writer",
    "unsaved",
    "missing_records",
    "last_request",
    "_last_snapshot",
    "_recorded",
}


@pytest.mark.parametrize(
    "component",
    [
        lp.RunMetadata,
        lp.AgentState,
        lp.ContextWindow,
        lp.Region,
        lp.TokenTotals,
        lp.StageLedger,
        lp.FinalOutput,
        lp.TreePosition,
        lp.RunMetaSources,
        lp.RunPosition,
    ],
)
def test_api_reference_lists_every_component_field(component):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.split(f"\n### {component.__name__}\n")[1].split("\n### ")[0]
    names = {field.name for field in fields(component)} - INTERNAL_FIELDS
    assert [name for name in names if name not in section] == []
