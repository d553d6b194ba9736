"""The dispatcher. The tests pass timestamps explicitly, and do not sleep."""

import copy
import shutil
from contextlib import suppress
from dataclasses import fields
from itertools import permutations
from types import SimpleNamespace

import pytest

import leviath_persistence as lp
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    load_agent,
    load_conversation_texts,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
    update_run,
)


@pytest.fixture
def world(faulty_store):
    """One agent that has been saved once. `tick` returns the saved metas."""
    errors, agent = [], create_agent()
    with lp.WriteLane(faulty_store, errors.append) as lane:
        dispatcher = lp.SnapshotDispatcher(lane)

        def tick(secs, agents=(agent,)):
            faulty_store.saved.clear()
            dispatcher.tick(iter(agents), NOW + secs)
            lane.flush()
            return [snapshot.meta for snapshot in faulty_store.saved]

        assert len(tick(0)) == 1
        yield SimpleNamespace(
            agent=agent, tick=tick, errors=errors, dispatcher=dispatcher, lane=lane
        )


@pytest.mark.parametrize(
    ("change", "is_progress"),
    [
        (lambda a: setattr(a.state, "iteration", 1), True),
        (lambda a: a.enter_stage("work", NOW + 2), True),
        (lambda a: setattr(a.state, "status", "paused"), True),
        (lambda a: setattr(a.metadata, "title", "New"), False),
        (lambda a: a.metadata.labels.update(a="b"), False),
        (lambda a: setattr(a.state, "waiting_on", lp.UserPrompt()), False),
        (lambda a: setattr(a, "final_output", lp.FinalOutput("x", "plan", NOW)), False),
        (lambda a: a.totals.record_call(5), False),
        (lambda a: setattr(a.metadata, "workdir", "elsewhere"), False),
        (lambda a: setattr(a.tree, "max_child_depth", 2), False),
        (lambda a: setattr(a.window.regions[0], "max_tokens", 9), False),
        (lambda a: a.state.children.append("kid"), False),
        (lambda a: a.flags.record_modification("a.py"), False),
        (lambda a: a.add_user_message("x"), False),
        (lambda a: a.window.regions[0].entries.clear(), False),
        (
            lambda a: a.window.regions[0].entries.__setitem__(
                0, lp.RegionEntrySnapshot(content="", tokens=1)
            ),
            False,
        ),
    ],
)
def test_tick_saves_change_once(world, change, is_progress):
    assert world.tick(1) == []
    change(world.agent)
    (meta,) = world.tick(2)
    assert meta.last_progress_at == NOW + 2 * is_progress
    assert world.tick(3) == []


@pytest.mark.parametrize(
    ("component", "key"),
    [("state", field.name) for field in fields(lp.AgentState)]
    + [("totals", field.name) for field in fields(lp.TokenTotals) if field.name != "_recorded"],
)
def test_tick_detects_change_of_every_state_and_totals_field(world, component, key):
    words = {"status": "idle", "current_stage": "work", "error": "no", "children": ["kid"]}
    new = (words | {"waiting_on": lp.UserPrompt()}).get(key, 7)
    setattr(getattr(world.agent, component), key, new)
    assert len(world.tick(1)) == 1


def test_tick_accepts_agents_in_any_order(world):
    agents = [world.agent, create_agent("b"), create_agent("c")]
    world.tick(1, agents)
    for order in permutations(agents):
        order[1].state.iteration += 1
        assert [meta.run_id for meta in world.tick(2, order)] == [order[1].metadata.run_id]


def test_only_one_agent_replaces_halted_agent(world, store):
    other = create_agent("other")
    world.tick(1, agents=[])
    world.tick(1, [other, world.agent])
    rewrite_meta(store, "run", status="cancelled")
    for secs in (40, 41):
        world.tick(secs, [other, world.agent])
    world.lane.store.take_over("run")
    with pytest.raises(lp.RunIdInUse):
        world.tick(42, [create_agent(title="First"), create_agent(title="Second")])
    assert store.load_meta("run").title == "First"


def test_interrupted_status_is_cleared_within_one_second(world, store):
    before = store.load("run")
    rewrite_meta(store, "run", status="error", error=INTERRUPTED_ERROR, updated_at=NOW + 1)
    world.tick(1)
    assert store.load("run") == before and world.tick(2) == []


@pytest.mark.parametrize(
    "inject_change",
    [lambda s: rewrite_meta(s, "run", status="cancelled"), lambda s: shutil.rmtree(s.root / "run")],
)
def test_cancel_or_deletion_is_detected_within_two_seconds(world, store, inject_change):
    inject_change(store)
    world.tick(1)
    world.tick(2)
    assert world.agent.state.status == "cancelled"


def test_cancel_is_detected_during_log_writes(world, faulty_store):
    faulty_store.stalled_run_ids.add("run")
    faulty_store.disk_available.clear()
    world.lane.append_line("run", 0, "line")
    rewrite_meta(faulty_store, "run", status="cancelled")
    world.dispatcher.tick([world.agent], NOW + 1)
    with pytest.raises(lp.TimedOut):
        world.lane.flush(0.05)
    faulty_store.disk_available.set()
    world.lane.flush()
    world.tick(1)
    assert world.agent.state.status == "cancelled"


def test_heartbeat_saves_unchanged_agent(world):
    assert world.tick(29) == []
    (meta,) = world.tick(30)
    assert (meta.updated_at, meta.last_progress_at) == (NOW + 30, NOW)


def test_missing_root_cancels_no_agent(world, store):
    away = store.root.rename(store.root.with_name("away"))
    world.agent.add_user_message("meanwhile")
    agents = [world.agent, create_agent("new")]
    for secs in (1, 2, 3):
        with pytest.raises(lp.StorageError, match="runs directory was removed"):
            world.tick(secs, agents)
    away.rename(store.root)
    world.tick(4)
    assert world.agent.state.status == "active" and load_conversation_texts(store) == ["meanwhile"]


@pytest.mark.parametrize("ticks_while_halted", [0, 2])
@pytest.mark.parametrize(
    "inject_change",
    [
        lambda s: rewrite_meta(s, "run", status="cancelled"),
        lambda s: shutil.rmtree(s.root / "run"),
        lambda s: update_run(s, iteration=9),
    ],
)
def test_take_over_resumes_halted_agent(world, store, inject_change, ticks_while_halted):
    inject_change(store)
    with suppress(lp.RunTakenOver):
        world.tick(1)
    for _ in range(ticks_while_halted):
        world.tick(2)
    world.lane.store.take_over("run")
    world.agent.state.status = "active"
    world.tick(3)
    world.tick(4)
    assert world.agent.state.status == "active" and store.load_meta("run").status == "running"
    world.agent.finish("done", NOW)
    world.tick(5)
    assert store.load_answer("run") == "done"


def test_takeover_conflict_is_raised_only_if_changes_are_lost(world, store):
    agent = load_agent(store)
    world.agent.finish("done", NOW)
    world.tick(1)
    world.tick(2, [agent])
    world.tick(3, [agent])
    assert agent.state.status == "paused" and type(world.errors[0]) is lp.RunTakenOver
    agent.finish("again", NOW)
    with pytest.raises(lp.RunTakenOver):
        world.tick(4, [agent])
    assert store.load_answer("run") == "done"


def test_snapshot_error_is_raised_until_state_is_fixed(world, store):
    world.agent.metadata.labels["attempt"] = 2
    world.agent.finish("done", NOW)
    for secs in (1, 2):
        with pytest.raises(lp.InvalidDocument, match="attempt"):
            world.tick(secs)
    world.agent.metadata.labels["attempt"] = "2"
    world.tick(3)
    assert store.load_answer("run") == "done" and len(world.errors) == 1


def test_close_raises_error_of_final_snapshot(store):
    with pytest.raises(lp.InvalidDocument, match="iteration"):
        with lp.WriteLane(store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
            dispatcher.tick([agent := create_agent()], NOW)
            agent.state.iteration = -1


def test_tick_raises_when_lane_is_closed(world):
    world.lane.close()
    with pytest.raises(lp.LaneClosed):
        world.tick(30)


def test_stopped_run_gets_no_heartbeat(world):
    world.agent.finish("done", NOW)
    assert len(world.tick(1)) == 1
    assert world.tick(100) == world.tick(200, agents=[]) == []


def test_run_that_ends_between_ticks_is_saved(world, store):
    world.agent.finish("done", NOW)
    assert [meta.status for meta in world.tick(1, agents=[])] == ["complete"]
    assert world.tick(100, agents=[]) == []

    world.tick(101, agents=[other := create_agent("other")])
    other.state.status = lp.AgentStatus.ERROR
    world.dispatcher.close()
    world.lane.flush()
    assert (store.load_meta("other").status, store.load_meta("other").updated_at) == (
        "error",
        NOW + 101,
    )


def test_cancel_permanently_cancels_agent(world, store):
    rewrite_meta(store, "run", status="cancelled")
    world.agent.add_user_message("the last turn")
    world.tick(30)
    world.tick(30)
    assert world.agent.state.status == "cancelled"
    world.agent.finish("too late", NOW)
    world.tick(31)
    saved = store.load("run")
    assert saved.meta.status == "cancelled" and saved.context.regions[1].entries


def test_deletion_cancels_agent(world, store):
    shutil.rmtree(store.root / "run")
    world.tick(30)
    world.tick(30)
    world.tick(90, agents=[])
    assert world.agent.state.status == "cancelled" and not (store.root / "run").exists()
    assert [type(error) for error in world.errors] == [lp.RunDeleted]


def test_log_lines_for_deleted_run_do_not_raise(world, store):
    shutil.rmtree(store.root / "run")
    for secs in (1, 2):
        world.lane.append_line("run", 0, "still talking")
        world.tick(secs)
    assert world.agent.state.status == "cancelled" and not (store.root / "run").exists()


def test_concurrent_writer_pauses_agent(world, store):
    stored = update_run(store, iteration=9)
    with pytest.raises(lp.RunTakenOver):
        world.tick(30)
    assert world.tick(60) == []
    assert world.agent.state.status == "paused" and store.load("run") == stored


def test_invalid_agent_does_not_block_others(world, store):
    broken, twin = create_agent("broken"), create_agent()
    broken.state.iteration = -1
    with pytest.raises(lp.PersistenceError):
        world.tick(1, [broken, None, world.agent, twin, create_agent("fine")])
    assert store.scan().runs.keys() == {"run", "fine"}
    assert [error.run_id for error in world.errors] == ["broken", None, "run"]
    with pytest.raises(lp.InvalidDocument):
        world.tick(2, agents=[])
    assert world.tick(3, agents=[]) == []


@pytest.mark.parametrize("component", lp.Agent.__slots__)
def test_agent_with_wrong_component_type_does_not_block_others(world, store, component):
    setattr(world.agent, component, 5)
    with pytest.raises(lp.PersistenceError):
        world.tick(30, [world.agent, create_agent("fine")])
    assert store.load_meta("fine").status == "running"
    with suppress(lp.PersistenceError):
        world.tick(31, agents=[])


def test_tick_accepts_agent_reassembled_on_each_tick(world):
    parts = {name: getattr(world.agent, name) for name in lp.Agent.__slots__}
    assert world.tick(1, [lp.Agent(**parts)]) == []
    assert lp.working_secs(world.tick(40, [lp.Agent(**parts)])[0], NOW + 40) == 40


def test_tick_accepts_successive_copies_of_agent(world, store):
    agent = world.agent
    for turn in range(20):
        agent.record_call(NOW, "acme", "big", 1)
        agent = copy.deepcopy(agent)
        world.dispatcher.tick([agent], NOW + turn)
    world.lane.flush()
    assert len(store.load_journal("run").model_calls) == store.load_meta("run").iteration == 20


def test_direct_save_after_take_over_resumes_agent(world, store):
    rewrite_meta(store, "run", status="cancelled")
    world.tick(1)
    world.tick(2)
    store.take_over("run")
    world.agent.resume(NOW + 3)
    save_agent(store, world.agent, NOW + 3)
    world.tick(4)
    assert (world.agent.state.status, store.load_meta("run").status) == ("active", "running")


def test_live_writer_overwrites_manual_edit(world, store):
    rewrite_meta(store, "run", title="By hand")
    world.tick(1)
    assert store.load_meta("run").title is None and world.agent.state.status == "active"


def test_restore_unfinished_returns_unfinished_runs(recorded):
    rewrite_meta(
        recorded, "running", status="error", error=INTERRUPTED_ERROR, metadata={"host": "a"}
    )
    rewrite_meta(recorded, "waiting-question", status="sleeping")
    simulate_leviath_resume(recorded, "paused")
    shutil.copytree(recorded.root / "out-of-credits", recorded.root / "backup")
    agents, problems = lp.restore_unfinished(recorded)
    statuses = {agent.metadata.run_id: agent.state.status for agent in agents}
    assert len(agents) == 10 and statuses["running"] == "active" and "paused" not in statuses
    assert {problem.path.name for problem in problems} == {"waiting-question", "backup"}
    assert len(lp.restore_unfinished(recorded, labels={"host": "a"}).agents) == 1


def test_close_saves_equal_replacement_entry_of_stopped_agent(world, faulty_store):
    world.agent.add_user_message("x", metadata={"done": 1})
    world.agent.finish("done", NOW)
    world.tick(1)
    world.agent.window.regions[-1].entries.pop()
    world.agent.add_user_message("x", metadata={"done": True})
    world.tick(2, ())
    assert faulty_store.load_context("run").regions[-1].entries[0].metadata["done"] is True
