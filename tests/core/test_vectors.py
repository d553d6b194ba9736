"""Results that Leviath 0.6.4's own functions computed."""

import pytest

import leviath_persistence as lp
from releases import normalize_document
from support import dump_for_comparison, load_vectors


def approximate_floats(value):
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, rel=1e-12) if isinstance(value, float) else value


def get_expected_result(vector, kind):
    expected = vector["expect"]
    return expected | {kind: normalize_document(kind, expected[kind])}


@pytest.mark.parametrize("vector", load_vectors("meta"))
def test_meta_matches_vector(vector):
    given = vector["given"]
    state, flags = lp.AgentState(**given["state"]), lp.RunOutcomeFlags(**given["flags"])
    sources = lp.RunMetaSources(
        metadata=lp.RunMetadata(**given["metadata"]),
        state=state,
        totals=lp.TokenTotals(**given["totals"]),
        flags=flags,
        final_output=given["final_output"] and lp.FinalOutput(**given["final_output"]),
        stage_models=given["stage_models"],
    )
    assert {
        "meta": dump_for_comparison(
            "meta", lp.build_run_meta(sources, lp.RunPosition(**given["position"]))
        ),
        "run_status": lp.run_status_from(state.status),
        "stage_status": lp.stage_status_from(state.status),
        "is_empty_output": lp.is_empty_output(state.status, flags),
        "clock_runs": lp.clock_runs(state.status, state.waiting_on),
    } == approximate_floats(get_expected_result(vector, "meta"))


@pytest.mark.parametrize("vector", load_vectors("context"))
def test_context_matches_vector(vector):
    given = vector["given"]
    regions = [
        lp.Region(**region | {"entries": [lp.RegionEntrySnapshot(**e) for e in region["entries"]]})
        for region in given["regions"]
    ]
    window = lp.ContextWindow(given["max_tokens"], regions)
    snapshot = lp.build_context_snapshot(window, given["stage_name"])
    assert dump_for_comparison("context", snapshot) == normalize_document(
        "context", vector["expect"]
    )


@pytest.mark.parametrize("vector", load_vectors("ledger"))
def test_ledger_matches_vector(vector):
    ledger = lp.StageLedger(vector["given"]["stages"])
    methods = {"enter": ledger.enter, "call": ledger.record_call, "tick": ledger.reconcile}
    for event in vector["given"]["events"]:
        methods[event["event"]](**{key: value for key, value in event.items() if key != "event"})
    assert {
        "stages": dump_for_comparison("stages", ledger.records),
        "stage_models": [use.model_dump() for use in ledger.stage_models],
    } == approximate_floats(get_expected_result(vector, "stages"))
