"""The stage ledger."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import leviath_persistence as lp
from support import NOW, create_agent

STAGES = ["plan", "work", "check"]
MAX_COUNT = 2**64 - 1


class Price(float):
    """Imitates numpy's floats, whose sums preserve their type."""

    def __radd__(self, other):
        return Price(float(self) + other)


def overwrite(ledger, _now, index, keys):
    ledger.records[index] = ledger.records[index].model_copy(update=keys)


indexes = st.integers(0, len(STAGES) - 1)
steps = st.one_of(
    st.tuples(st.just(lambda ledger, now, index: ledger.enter(index, now)), indexes),
    st.tuples(st.just(lambda ledger, _, index: setattr(ledger, "current_index", index)), indexes),
    st.tuples(st.just(lp.StageLedger.stop_clocks)),
    st.tuples(
        st.just(overwrite),
        indexes,
        st.sampled_from([{"status": "error"}, {"started_at": None}, {"visits": []}]),
    ),
    st.tuples(
        st.just(lambda ledger, now, *call: ledger.record_call(now, "acme", *call)),
        st.sampled_from(["big", "small"]),
        *[st.integers(0, 9)] * 4,
        st.sampled_from([None, 0, 2, 0.25, Price(0.5)]),
        st.sampled_from([False, True, 0, 1]),
    ),
)
run_states = st.sampled_from([("active", True)] * 4 + [("paused", False), ("complete", False)])


@given(st.lists(st.tuples(st.lists(steps, max_size=3), run_states), min_size=8, max_size=20))
def test_incrementally_updated_ledger_matches_rebuilt_ledger(turns):
    ledger = lp.StageLedger(STAGES)
    for now, (changes, (status, clock_runs)) in enumerate(turns, NOW):
        for change, *arguments in changes:
            change(ledger, now, *arguments)
        fresh = lp.StageLedger()
        fresh.records = list(lp.load_stages(lp.dump_stages(ledger.records)))
        fresh.current_index = ledger.current_index
        for element in (ledger, fresh):
            element.reconcile(lp.AgentStatus(status), now, clock_runs)
        assert lp.dump_stages(ledger.records) == lp.dump_stages(fresh.records)
        assert {type(record.cost_priced_usd) for record in ledger.records} == {float}


def test_stage_with_usage_between_snapshots_is_marked_entered():
    ledger = lp.StageLedger(STAGES)
    ledger.enter("work", NOW)
    for prompt_tokens in (0, 5):
        ledger.current_index = 1
        ledger.record_call(NOW, "acme", "big", prompt_tokens)
        ledger.current_index = 0
        ledger.reconcile(lp.AgentStatus.ACTIVE, NOW, True)
        assert ledger.records[1].entered == bool(prompt_tokens)


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("prompt_tokens", MAX_COUNT),
        ("completion_tokens", MAX_COUNT),
        ("cached_tokens", MAX_COUNT),
        ("cache_write_tokens", MAX_COUNT),
        ("cost_usd", 1.7e308),
    ],
)
def test_ledger_rejects_overflowing_sum(key, most):
    agent, call = create_agent(), {"prompt_tokens": 1, key: most}
    agent.record_call(NOW, "acme", "big", **call)
    before = lp.snapshot_agent(agent, NOW)
    assert getattr(before.stages[0], key) == most
    with pytest.raises(lp.InvalidDocument, match=key):
        agent.record_call(NOW, "acme", "big", **call)
    assert lp.snapshot_agent(agent, NOW) == before


@pytest.mark.parametrize("cost", [True, "0.1", float("inf"), 2**1024])
def test_ledger_rejects_non_finite_cost(cost):
    with pytest.raises(lp.InvalidArgument, match="cost_usd"):
        create_agent().record_call(NOW, "acme", "big", 1, cost_usd=cost)
