"""A visit begins when a stage is entered, and not at each turn of a chat."""

import leviath_persistence as lp
from support import NOW, create_agent


def run_turn(agent, at):
    agent.resume(at)
    agent.record_call(at + 1, "acme", "big", 10, cost_usd=1)
    agent.finish("Done.", at + 2)
    return lp.restore_agent(lp.snapshot_agent(agent, at + 2))


def test_chat_is_one_visit_excluding_time_between_turns():
    agent = create_agent()
    for turn in range(3):
        agent = run_turn(agent, NOW + 1000 * turn)
    stage = agent.ledger.records[0]
    (visit,) = stage.visits
    assert stage.visit_count == 1
    assert (visit.entered_at, visit.left_at) == (NOW, NOW + 2002)
    assert (visit.active.banked_secs, visit.prompt_tokens, visit.cost_usd) == (6, 30, 3)


def test_resume_leaves_earlier_visits_unchanged():
    agent = create_agent()
    agent.enter_stage("work", NOW + 1)
    agent.enter_stage("plan", NOW + 2)
    agent = run_turn(agent, NOW + 3)
    first = agent.ledger.records[0].visits[0]
    visits = run_turn(agent, NOW + 100).ledger.records[0].visits
    assert visits[0] == first
    assert [visit.prompt_tokens for visit in visits] == [0, 20]


def test_resume_does_not_reopen_listed_visit_beyond_limit():
    agent = create_agent()
    for _ in range(128):
        agent.enter_stage("plan", NOW)
    agent = run_turn(run_turn(agent, NOW), NOW + 100)
    stage = agent.ledger.records[0]
    assert (stage.visit_count, stage.prompt_tokens) == (129, 20)
    assert (stage.visits[-1].left_at, stage.visits[-1].prompt_tokens) == (NOW, 0)


def test_resume_opens_first_visit_for_stage_without_visits():
    agent = run_turn(create_agent(), NOW)
    records = agent.ledger.records
    records[0] = records[0].model_copy(update={"visits": [], "visit_count": 0})
    agent.resume(NOW + 100)
    assert [visit.entered_at for visit in records[0].visits] == [NOW + 100]
