"""`make interop`: this package's files against the real Leviath."""

import asyncio
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from leviath import ANSWER, Leviath
from loopback import SCRIPT, serve_loopback
from openai import OpenAI
from rules import check_anthropic

import leviath_persistence as lp
from leviath_persistence.check.files import check_target
from support import (
    EXAMPLES,
    SECRET,
    find_free_port,
    is_listening,
    read_record_kinds,
    run_python,
    save_agent,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.interop


@pytest.fixture
def lev():
    # Not tmp_path: the daemon's socket needs a short path.
    with tempfile.TemporaryDirectory() as home, Leviath(Path(home)) as lev:
        yield lev


@pytest.fixture
def demo(lev):
    lev.start_daemon()
    run_python(EXAMPLES / "world.py", lev.store.root, 0)
    return lev


def get_result(lev, run_id):
    return asyncio.run(lp.wait_for_run(lev.store, run_id, timeout_secs=60))


def start_run(lev):
    return re.search(r"helper-\S+", lev("run", lev.blueprint.parent, "--yolo", "--task", "Say hi"))[
        0
    ]


def is_interrupted(lev, run_id):
    return lp.was_interrupted(lp.load_meta((lev.store.root / run_id / "meta.json").read_bytes()))


def create_live_agent(lev, **options):
    workdir = str(lev.options["cwd"])
    return lp.start_agent("helper", "Name the bird", ["answer"], workdir=workdir, **options)


def test_lev_serve_returns_saved_runs(demo):
    api = demo.api()
    listed = {item["meta"]["run_id"] for item in api.get("/runs").json()["items"]}
    assert listed == {"lead", "cart", "tax", "deploy", "flaky"}
    for run_id in listed:
        local = demo.store.load(run_id)
        meta, context, stages, result = (
            api.get(f"/agents/{run_id}{part}").json()
            for part in ("", "/context", "/stages", "/result")
        )
        assert lp.load_stages(stages) == local.stages and lp.load_context(context) == local.context
        del meta["age_secs"], meta["working_secs"]
        assert meta == json.loads(lp.dump_meta(local.meta))
        assert context == json.loads(lp.dump_context(local.context))
        assert stages["stages"] == json.loads(lp.dump_stages(local.stages))
        assert (result["final_output"] or {}).get("content") == local.answer


def test_lev_dash_shows_saved_runs(demo):
    screen = demo.dashboard()
    listing = wait_until(lambda: "#lead" in (text := screen()) and text)
    for row in (
        "Deploy to.*tool approval",
        "Summarise.*ERROR",
        "Audit the s.*COMPLETE",
        "─ +Audit tax",
    ):
        assert re.search(row, listing), listing
    screen("Enter")
    wait_until(lambda: re.search(r": step 2 .*: step 3 .*: step 4", screen()))


def test_lev_dash_shows_run_exported_from_postgres(lev, database_store):
    lev.start_daemon()
    agent = create_live_agent(lev, run_id="exported")
    agent.add_user_message("It is small and red.")
    agent.finish("A robin.")
    database_store.save(agent)
    database_store.export_run("exported", lev.store)

    screen = lev.dashboard()
    wait_until(lambda: re.search("#exported +helper +answer.*COMPLETE", screen()))
    assert "A robin." in lev("result", "exported")
    assert "It is small and red." in lev.api().get("/agents/exported/context").text


def test_leviath_finishes_paused_run(lev):
    lev.start_daemon()
    agent = create_live_agent(lev)
    agent.add_user_message("It is small and red.")
    agent.record_call(int(time.time()), "scripted", "answer-1", 100, 10)
    agent.add_assistant_turn(
        "Looking.", [lp.SerializedToolCall(id="c", name="list_dir", arguments={})]
    )
    agent.add_tool_result("c", "list_dir", "robin.png")
    lp.hand_off(lev.store, agent, lev.blueprint)

    lev("resume", agent.metadata.run_id)
    meta, answer = get_result(lev, agent.metadata.run_id)
    assert (meta.status, answer) == ("complete", ANSWER) and meta.prompt_tokens > 100
    request = json.dumps(next(r for r in lev.model_requests if r["model"] == "answer-1"))
    for local in ("Name the bird", "It is small and red.", "Looking.", "robin.png"):
        assert local in request
    with pytest.raises(lp.RunOwnedByLeviath):
        lev.store.save(lp.snapshot_agent(agent, int(time.time())))


def test_python_continues_leviath_run(lev):
    lev.start_daemon()
    stored = start_run(lev)
    assert get_result(lev, stored).answer == ANSWER

    agent, now = lp.restore_agent(lev.store.load(local := lev.store.fork(stored))), int(time.time())
    agent.state.status = lp.AgentStatus.ACTIVE
    agent.add_user_message("Once more.")
    agent.enter_stage("answer", now)
    agent.record_call(now, "scripted", "answer-1", 100, 10)
    agent.finish("Python finished it.", now)
    lev.store.save(lp.snapshot_agent(agent, now))

    assert "Python finished it." in lev("result", local) and ANSWER in lev("result", stored)
    context = lev.api().get(f"/agents/{local}/context").text
    assert ANSWER in context and "Once more." in context
    for run_id in local, stored:
        assert check_target(lev.store.root / run_id, strict=True) == []


@pytest.mark.parametrize(
    "regions", [None, ["conversation"]], ids=["default window", "no task region"]
)
def test_leviath_resumes_hand_off_in_later_stage(lev, regions):
    lev.start_daemon()
    window = regions and lp.ContextWindow(
        9000, [lp.Region(name, "sliding_window", 9000) for name in regions]
    )
    agent = lp.start_agent(
        "staged",
        "Name the bird",
        ["plan", "answer"],
        workdir=str(lev.options["cwd"]),
        window=window,
    )
    agent.add_user_message("It is small and red.")
    agent.record_call(now := int(time.time()), "acme", "big", 100)
    agent.enter_stage("answer", now)
    lp.hand_off(lev.store, agent, lev.blueprint.parent.with_name("staged"))

    lev("resume", agent.metadata.run_id)
    assert get_result(lev, agent.metadata.run_id).answer == ANSWER
    requests = [request for request in lev.model_requests if request["model"] != "title-1"]
    assert {request["model"] for request in requests} == {"answer-1"}
    first = json.dumps(requests[0])
    assert "Make a plan." not in first
    assert all(text in first for text in ("Give the answer.", "Name the bird", "small and red"))
    assert lev.store.load_stages(agent.metadata.run_id)[0].prompt_tokens == 100


def test_fork_includes_pending_tool_batch(lev):
    lev.start_daemon()
    lev.first_calls += [
        {"id": "write", "name": "write_file", "arguments": {"path": "once.txt", "content": "x"}},
        {"id": "slow", "name": "shell", "arguments": {"command": "sleep 5"}},
    ]
    stored = start_run(lev)

    def has_written():
        journal = (lev.store.root / stored / "meta.json").exists() and lev.store.load_journal(
            stored
        )
        return journal and (batch := journal.pending) and batch.calls[0].result

    wait_until(has_written)
    agent = lp.restore_agent(lev.store.load(lev.store.fork(stored)))
    assert lev.store.load_context(stored).regions[1].entries == ()
    turn, result = agent.window.region("conversation").entries
    assert len(turn.kind.tool_calls) == 2 and "once.txt" in lp.entry_text(result)
    assert [call.id for call in agent.pending_tool_calls()] == ["slow"]


def test_sdk_continues_leviath_run(lev):
    lev.start_daemon()
    get_result(lev, stored := start_run(lev))
    local = lev.store.fork(stored)
    agent = lp.restore_agent(lev.store.load(local))
    agent.resume()
    agent.add_user_message("Once more.")
    with serve_loopback() as (url, requests):
        client = OpenAI(base_url=url, api_key="none", max_retries=0)
        for _ in SCRIPT:
            check_anthropic(lp.providers.anthropic.request(agent, lev.store))
            reply = client.chat.completions.create(
                model="any", **lp.providers.openai.request(agent, lev.store)
            )
            turn = lp.providers.openai.record(agent, reply)
            for call in agent.pending_tool_calls():
                agent.add_tool_result(call.id, call.name, f"saw {call.id}")
    for text in ("Say hi", "[Stage instructions: Answer.]", ANSWER, "Once more."):
        assert text in json.dumps(requests[0])
    agent.finish("The SDK said: " + turn.content)
    lev.store.save(agent)
    assert "The SDK said: Done." in lev("result", local)


def test_example_service_accepts_leviath_webhook(lev):
    lev.start_daemon()
    port, log = find_free_port(), lev.home / "service.log"
    service = sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--port", port, "service:app"
    environment = lev.options["env"] | {"WEBHOOK_SECRET": SECRET}
    with log.open("w") as output, start_process(*service, env=environment, stdout=output):
        wait_until(lambda: is_listening(port))
        hook = {"callback_url": f"http://127.0.0.1:{port}/webhook", "callback_secret": SECRET}
        order = {
            "blueprint": "helper",
            "task": "Say hi",
            "workdir": str(lev.options["cwd"]),
            **hook,
        }
        reply = lev.api().post("/agents", json=order)
        assert reply.is_success, reply.text
        wait_until(lambda: f"run {reply.json()['run_id']!r} is complete" in log.read_text())


def test_deleting_fork_retains_source_run(demo):
    fork = demo.store.fork("lead")
    demo.api().delete(f"/runs/{fork}").raise_for_status()
    assert demo.store.scan().runs.keys() == {"lead", "cart", "tax", "deploy", "flaky"}


def test_polling_never_sees_stopped_run_with_stale_files(lev):
    lev.start_daemon()
    for _ in range(12):
        run_id, seen = start_run(lev), None
        while not (seen and lp.has_stopped(seen.meta)):
            with suppress(lp.RunNotFound):
                seen = lev.store.load(run_id)
        time.sleep(0.1)
        later = lev.store.load(run_id)
        assert (seen.context, seen.stages, seen.answer) == (later.context, later.stages, ANSWER)


def test_daemon_start_does_not_run_python_agents(lev):
    now = int(time.time())
    agent, orphan = (
        create_live_agent(lev, run_id="live"),
        create_live_agent(lev, run_id="host-is-down"),
    )
    lp.RunStore(lev.store.root).save(lp.snapshot_agent(orphan, now))
    with lp.WriteLane(lev.store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
        dispatcher.tick([agent], now)
        lane.flush()
        lev.start_daemon()
        wait_until(lambda: all(is_interrupted(lev, run_id) for run_id in ("live", "host-is-down")))
        dispatcher.tick([agent], now + 1)
        lane.flush()
        assert lev.api().get("/agents/live").json()["status"] == "running"
    assert not lev.model_requests and "OwnershipChanged" not in read_record_kinds(lev.store, "live")

    restarted = lp.RunStore(lev.store.root)
    (resumed,) = (a for a in lp.restore_unfinished(restarted).agents if a.metadata.run_id != "live")
    restarted.save(lp.snapshot_agent(resumed, now + 60))
    assert restarted.load_meta("host-is-down").status == "running"


def test_lev_cancel_stops_python_agent(lev):
    lev.start_daemon()
    agent, now = create_live_agent(lev, run_id="live"), int(time.time())
    with lp.WriteLane(lev.store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
        dispatcher.tick([agent], now)
        lane.flush()
        lev("cancel", "live")
        dispatcher.tick([agent], now + 1)
        lane.flush()
        dispatcher.tick([agent], now + 2)
        assert agent.state.status == "cancelled"
    assert lev.store.load_meta("live").status == "cancelled"


def run_chat(lev, agent, turns, start):
    """Each turn spends 2 s in the model and 3 s in a tool. Return every snapshot."""
    saved = []
    for turn in range(turns):
        agent.record_call(now := start + 5 * turn + 2, "scripted", "answer-1", 100, 10)
        call = lp.SerializedToolCall(id=f"c{turn}", name="list_dir", arguments={})
        agent.add_assistant_turn(f"Turn {turn}.", [call])
        saved.append(save_agent(lev.store, agent, now))
        agent.add_tool_result(call.id, call.name, f"result {turn} " * 200)
        del agent.window.region("conversation").entries[:-12]
        saved.append(save_agent(lev.store, agent, now + 3))
    return saved


def test_leviath_reports_correct_points_and_timeline(lev):
    lev.start_daemon()
    agent = create_live_agent(lev, run_id="ours", now_secs=(start := int(time.time()) - 300))
    saved = run_chat(lev, agent, 30, start)
    agent.wait(lp.ToolApproval(), start + 150)
    saved.append(save_agent(lev.store, agent, start + 150))
    agent.resume(start + 170)
    agent.finish("Done.", start + 170)
    saved.append(save_agent(lev.store, agent, start + 170))

    true_points = [(s.meta.updated_at, s.meta.iteration, s.context) for s in saved]
    reported = json.loads(lev("context", "ours", "--json"))
    assert "SaveSplice" in read_record_kinds(lev.store, "ours") and 14 < len(reported) < len(saved)
    for point in reported:
        window = lp.load_context(point["context"])
        assert (point["at"], point["meta"]["iteration"], window) in true_points
    assert lev.api().get("/agents/ours/context/history").is_success
    (timeline,) = json.loads(lev("timeline", "ours", "--json"))
    times = {"wall": 170, "inference": 60, "tools": 90, "waiting": 20, "other": 0}
    assert timeline["totals"] == times and len(timeline["calls"]) == 30


def test_trimmed_run_resumes_from_last_turn_with_history(lev):
    lev.start_daemon()
    agent = create_live_agent(lev, run_id="ours")
    saved = run_chat(lev, agent, 9, agent.metadata.started_at)
    del agent.window.region("conversation").entries[:2]
    save_agent(lev.store, agent, agent.metadata.started_at + 50)
    assert read_record_kinds(lev.store, "ours")[-2] == "SaveSplice"
    agent.state.iteration = 0  # The stage's limit is 20 iterations.
    lp.hand_off(lev.store, agent, lev.blueprint)
    lev("resume", "ours")
    assert get_result(lev, "ours").answer == ANSWER
    request = json.dumps(next(r for r in lev.model_requests if r["model"] == "answer-1"))
    assert "result 8" in request and "Turn 4." in request and "Turn 3." not in request

    journal = lev.store.load_journal("ours")
    turns = [lp.entry_text(e) for e in journal.transcript() if e.kind.type == "AssistantTurn"]
    assert turns[:9] == [f"Turn {turn}." for turn in range(9)] and len(turns) == 11
    assert (
        sum(c.prompt_tokens for c in journal.model_calls)
        == lev.store.load_meta("ours").prompt_tokens
    )
    assert lev.store.load_context(lev.store.fork("ours", at=3)) == saved[3].context


def test_runs_finishing_during_daemon_start_retain_answers(lev):
    agents = [create_live_agent(lev, run_id=f"run-{number}") for number in range(150)]
    for agent in agents:
        save_agent(lev.store, agent, int(time.time()))
    agents[-1].wait(lp.ToolApproval(), int(time.time()))
    save_agent(lev.store, agents.pop(), int(time.time()))
    with ThreadPoolExecutor(1) as starter:
        started = starter.submit(lev.start_daemon)
        wait_until(lambda: any(is_interrupted(lev, f"run-{number}") for number in range(150)))
        for agent in agents:
            agent.finish("done", int(time.time()))
            save_agent(lev.store, agent, int(time.time()))
        started.result()
    assert {lev.store.load_answer(agent.metadata.run_id) for agent in agents} == {"done"}
    assert [run.run_id for run in lev.store.list_runs(status="waiting_input").runs] == ["run-149"]
    assert [agent.state.status for agent in lp.restore_unfinished(lev.store).agents] == ["waiting"]


GUARDS = """tool_permissions = { write_file = "deny" }
context = { hide = ["notes"] }
"""


@pytest.mark.parametrize("entry_stage", ["plan", "answer"])
def test_hand_off_never_widens_permissions(lev, entry_stage):
    lev.start_daemon()
    blueprint = lev.blueprint.parent.with_name("staged") / "agent.leviath"
    text = blueprint.read_text().replace('["submit_output"]', '["submit_output", "write_file"]')
    text = text.replace('entry_stage = "plan"', f'entry_stage = "{entry_stage}"')
    text = text.replace("[stages.answer]\n", f"[stages.answer]\n{GUARDS}")
    blueprint.write_text(text := text + 'notes = { kind = "pinned", max_tokens = 500 }\n')
    agent = create_live_agent(lev, unattended=True)
    agent.window.regions.append(lp.Region("notes", "pinned", 500))
    agent.add_user_message("The hidden note.", region="notes")
    setting = "tool_permissions" if entry_stage == "plan" else "context.hide"
    with pytest.raises(lp.InvalidArgument, match=setting):
        lp.hand_off(lev.store, agent, blueprint)

    blueprint.write_text(text.replace("[stages.plan]\n", f"[stages.plan]\n{GUARDS}"))
    arguments = {"path": "forbidden.txt", "content": "x"}
    lev.first_calls.append({"id": "write", "name": "write_file", "arguments": arguments})
    lp.hand_off(lev.store, agent, blueprint)
    lev("resume", agent.metadata.run_id)
    assert get_result(lev, agent.metadata.run_id).answer == ANSWER
    requests = json.dumps([r for r in lev.model_requests if r["model"] == "answer-1"])
    assert "[denied]" in requests and "The hidden note." not in requests
    assert not (lev.options["cwd"] / "forbidden.txt").exists()


def test_hand_off_preserves_all_messages(lev):
    lev.start_daemon()
    agent, large_blueprint = create_live_agent(lev), lev.blueprint.read_text()
    for number in range(40):
        agent.add_user_message(f"Message {number}.")
    lev.blueprint.write_text(large_blueprint.replace("max_items = 2000, ", ""))
    with pytest.raises(lp.InvalidArgument, match="max_items is 10"):
        lp.hand_off(lev.store, agent, lev.blueprint)
    lev.blueprint.write_text(large_blueprint.replace("max_items = 2000", "max_items = 40"))
    lp.hand_off(lev.store, agent, lev.blueprint)
    lev("resume", agent.metadata.run_id)
    get_result(lev, agent.metadata.run_id)
    request = json.dumps(next(r for r in lev.model_requests if r["model"] == "answer-1"))
    assert all(f"Message {number}." in request for number in range(40))


def test_hand_off_preserves_bulk_window_overflow(lev):
    lev.start_daemon()
    agent = create_live_agent(lev)
    for number in range(40):
        agent.add_user_message(f"Message {number}.")
    bulk = 'max_items = 20, strategy = "bulk", overflow = 20'
    lev.blueprint.write_text(lev.blueprint.read_text().replace("max_items = 2000", bulk))
    lp.hand_off(lev.store, agent, lev.blueprint)
    lev("resume", agent.metadata.run_id)
    get_result(lev, agent.metadata.run_id)
    request = json.dumps(next(r for r in lev.model_requests if r["model"] == "answer-1"))
    assert all(f"Message {number}." in request for number in range(40))
