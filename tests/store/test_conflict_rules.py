"""One scenario for each conflict rule."""

import shutil
from dataclasses import replace

import pytest

import leviath_persistence as lp
from leviath_persistence.commit import committer, conflict_rules
from support import (
    NOW,
    create_agent,
    dump_store,
    load_agent,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
    update_run,
)


def make_next_snapshot(agent, **state):
    agent.add_user_message("ours")
    for name, value in state.items():
        setattr(agent.state, name, value)
    return lp.snapshot_agent(agent, NOW)


# Each scenario receives a store in which `agent` has saved once, and returns the snapshot to save.


def arrange_is_owned_by_leviath(store, agent):
    simulate_leviath_resume(store)
    return make_next_snapshot(agent)


def arrange_is_new_run(store, agent):
    return make_next_snapshot(create_agent("other"))


def arrange_is_run_deleted(store, agent):
    shutil.rmtree(store.root / "run")
    (store.root / "run").mkdir()
    return make_next_snapshot(agent)


def arrange_is_state_taken_over(store, agent):
    update_run(store, iteration=9)
    store.take_over("run")
    return make_next_snapshot(agent)


def arrange_would_undo_leviath_cancel(store, agent):
    rewrite_meta(store, "run", status="cancelled")
    return make_next_snapshot(agent)


def arrange_is_superseded(store, agent):
    late = make_next_snapshot(agent)
    store.save(make_next_snapshot(agent))
    return late


def arrange_is_descendant_of_last_commit(store, agent):
    return make_next_snapshot(agent)


def arrange_has_matching_content_hash(store, agent):
    (store.root / "run/run.lvr").unlink()
    return make_next_snapshot(agent)


def arrange_is_retry_without_agent(store, agent):
    loaded = store.load("run")
    retitled = replace(loaded, meta=loaded.meta.model_copy(update={"title": "New"}))
    store.save(retitled)
    return retitled


def arrange_is_compatible_with_cancel(store, agent):
    for _ in range(2):  # The run is cancelled twice.
        canceller = load_agent(store)
        canceller.cancel(NOW)
        save_agent(store, canceller)
    return make_next_snapshot(agent, status="cancelled")


def arrange_is_unreadable_unknown_run(store, agent):
    (store.root / "run/run.lvr").unlink()
    (store.root / "run/meta.json").write_text("{")
    return make_next_snapshot(create_agent())


def arrange_is_different_run(store, agent):
    return make_next_snapshot(create_agent(now=5))


def arrange_would_undo_concurrent_cancel(store, agent):
    update_run(store, status="cancelled")
    return make_next_snapshot(agent)


def arrange_is_any_other_state(store, agent):
    update_run(store, iteration=9)
    return make_next_snapshot(agent)


COMMITS, IS_SKIPPED = "commits", "is skipped"
OUTCOMES = {
    arrange_is_owned_by_leviath: lp.RunOwnedByLeviath,
    arrange_is_new_run: COMMITS,
    arrange_is_run_deleted: lp.RunDeleted,
    arrange_is_state_taken_over: COMMITS,
    arrange_would_undo_leviath_cancel: lp.RunCancelled,
    arrange_is_superseded: IS_SKIPPED,
    arrange_is_descendant_of_last_commit: COMMITS,
    arrange_has_matching_content_hash: COMMITS,
    arrange_is_retry_without_agent: COMMITS,
    arrange_is_compatible_with_cancel: COMMITS,
    arrange_is_unreadable_unknown_run: lp.RunIdInUse,
    arrange_is_different_run: lp.RunIdInUse,
    arrange_would_undo_concurrent_cancel: lp.RunCancelled,
    arrange_is_any_other_state: lp.RunTakenOver,
}
SCENARIOS = {scenario.__name__.removeprefix("arrange"): scenario for scenario in OUTCOMES}


@pytest.mark.parametrize("rule", conflict_rules.RULES, ids=lambda rule: rule.predicate.__name__)
def test_rule_decides_its_scenario(store, monkeypatch, rule):
    save_agent(store, agent := create_agent())
    scenario = SCENARIOS[rule.predicate.__name__]
    snapshot = scenario(store, agent)
    outcome, before, deciding_rules = OUTCOMES[scenario], dump_store(store), []

    def record_and_delegate(attempt):
        deciding_rules.append(
            next(element for element in conflict_rules.RULES if element.predicate(attempt))
        )
        return conflict_rules.decide_save(attempt)

    monkeypatch.setattr(committer, "decide_save", record_and_delegate)
    if outcome in (COMMITS, IS_SKIPPED):
        store.save(snapshot)
    else:
        with pytest.raises(outcome):
            store.save(snapshot)
    assert deciding_rules == [rule]
    if outcome == COMMITS:
        assert store.load(snapshot.meta.run_id) == snapshot
    else:
        assert dump_store(store) == before
