"""How `restore_agent` restores costs, and isolates restored agents from each other."""

from dataclasses import replace

import pytest

import leviath_persistence as lp
from support import NOW, build_meta, create_agent, save_agent


def restore_with_newer_ledger(*, is_first_reported, is_second_reported, **second_call):
    """A crash between two files has left the meta one call behind the stages."""
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 10, cost_usd=1, cost_reported=is_first_reported)
    meta = lp.snapshot_agent(agent, NOW).meta
    call = {"prompt_tokens": 1, "cost_usd": 0.5} | second_call
    agent.record_call(NOW, "acme", "big", cost_reported=is_second_reported, **call)
    return replace(lp.snapshot_agent(agent, NOW), meta=meta)


def test_restore_raises_totals_to_newer_ledger():
    totals = lp.restore_agent(
        restore_with_newer_ledger(is_first_reported=True, is_second_reported=True)
    ).totals
    assert (totals.prompt_tokens, totals.cost_usd, totals.cost_is_exact) == (11, 1.5, True)


def test_cost_is_inexact_when_only_ledger_has_estimate():
    snapshot = restore_with_newer_ledger(is_first_reported=True, is_second_reported=False)
    assert snapshot.meta.cost_is_exact
    assert not lp.restore_agent(snapshot).totals.cost_is_exact


def test_cost_is_unknown_when_only_ledger_has_unpriced_call():
    snapshot = restore_with_newer_ledger(
        is_first_reported=True, is_second_reported=True, cost_usd=None
    )
    assert lp.restore_agent(snapshot).totals.cost_usd is None


def test_cost_is_inexact_when_only_meta_has_estimate():
    snapshot = restore_with_newer_ledger(is_first_reported=True, is_second_reported=True)
    meta = snapshot.meta.model_copy(update={"cost_is_exact": False})
    assert not lp.restore_agent(replace(snapshot, meta=meta)).totals.cost_is_exact


def test_restore_uses_meta_totals_when_ledger_is_not_newer():
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 10, cost_usd=0.1)
    agent.record_call(NOW, "acme", "big", 10, cost_usd=0.2)
    snapshot = lp.snapshot_agent(agent, NOW)
    keys = {"cost_usd": 0.3, "cost_priced_usd": 0.3, "cost_is_exact": True}
    totals = lp.restore_agent(replace(snapshot, meta=snapshot.meta.model_copy(update=keys))).totals
    assert (totals.cost_usd, totals.cost_is_exact) == (0.3, True)


@pytest.mark.parametrize(
    ("iteration", "in_the_file", "restored"), [(0, 0, 1), (1, 0, 1), (5, 0, 5), (5, 2, 2)]
)
def test_restore_counts_unpriced_call_per_turn_without_cost_keys(iteration, in_the_file, restored):
    meta = build_meta(cost_usd=None, iteration=iteration, unpriced_calls=in_the_file)
    assert lp.restore_agent(lp.Snapshot(meta)).totals.unpriced_calls == restored


def test_restored_agents_have_separate_version_tokens(store):
    save_agent(store, create_agent())
    loaded = store.load("run")
    first, second = lp.restore_agent(loaded), lp.restore_agent(loaded)
    first.add_user_message("Mine.")
    save_agent(store, first)
    # Without a journal, only a version token identifies the writer.
    (store.root / "run/run.lvr").unlink()
    with pytest.raises(lp.RunTakenOver):
        save_agent(store, second)


@pytest.mark.both_stores
def test_restored_agent_records_unsaved_calls(store):
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 7)
    save_agent(store, lp.restore_agent(lp.snapshot_agent(agent, NOW)))
    assert [call.prompt_tokens for call in store.load_journal("run").model_calls] == [7]


def test_ledger_excludes_host_downtime():
    agent = lp.restore_agent(lp.snapshot_agent(create_agent(), NOW + 5))
    lp.snapshot_agent(agent, NOW + 1000)
    stage = agent.ledger.records[0]
    assert (stage.active.banked_secs, stage.visits[0].active.banked_secs) == (5, 5)


@pytest.mark.both_stores
def test_restored_agent_continues_event_numbering(store):
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 1)
    restored = lp.restore_agent(save_agent(store, agent))
    restored.record_call(NOW, "acme", "big", 2)
    save_agent(store, restored)
    assert [call.prompt_tokens for call in store.load_journal("run").model_calls] == [1, 2]


@pytest.mark.both_stores
def test_restored_agent_treats_unsaved_repeat_as_new_entry(store):
    agent = create_agent()
    agent.add_user_message("again")
    save_agent(store, agent)
    agent.add_user_message("again")
    save_agent(store, lp.restore_agent(lp.snapshot_agent(agent, NOW)))
    assert len(store.load_journal("run").transcript()) == 2
