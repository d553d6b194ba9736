"""The programs in docs/examples."""

import json
import os
import re
import sys

import httpx
import jsonschema
import openapi_spec_validator
import pytest
import scripted_model

import leviath_persistence as lp
from support import (
    EXAMPLES,
    FIXTURES,
    NOW,
    RECORDED_STORE,
    SECRET,
    create_agent,
    find_free_port,
    is_listening,
    load_full_document,
    rewrite_meta,
    run_python,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.slow


def test_example_continues_recorded_run(store):
    output_text = run_python(
        EXAMPLES / "continue_run.py", RECORDED_STORE.root, "running", store.root
    )
    assert output_text.count("valid against") == 3
    assert store.load_meta("running").iteration == RECORDED_STORE.load_meta("running").iteration + 1


def test_agent_example_finishes_and_resumes_from_any_point(store):
    run_python(EXAMPLES / "agent.py", store.root)
    complete_run = store.load("seconds")
    assert (
        complete_run.answer == "A week has 604,800 seconds." and complete_run.meta.tool_calls == 3
    )

    agent = lp.restore_agent(complete_run)
    del agent.window.region("conversation").entries[3:]  # Simulate a kill before the second result.
    agent.resume(now := complete_run.meta.updated_at)
    store.save(lp.snapshot_agent(agent, now))
    run_python(EXAMPLES / "agent.py", store.root)
    assert store.load_context("seconds") == complete_run.context


class UnreliableModel(scripted_model.Handler):
    """Its first replies are truncated or malformed, and it rejects non-object arguments."""

    def build_choice(self, request):
        calls = [call for m in request["messages"] for call in m.get("tool_calls", ())]
        assert all(type(json.loads(call["function"]["arguments"])) is dict for call in calls)
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        if turn == 0:
            return {"finish_reason": "length", "message": {"content": "A week has 6"}}
        if turn > 3:
            return super().build_choice(request)
        function = {"name": "multiply", "arguments": ['{"a": 7, "b', "", '{"a": []}'][turn - 1]}
        call = {"id": "bad", "type": "function", "function": function}
        return {"finish_reason": "tool_calls", "message": {"tool_calls": [call]}}


def test_agent_example_handles_truncated_reply_and_malformed_arguments(store):
    url = scripted_model.start_server(UnreliableModel)
    run_python(EXAMPLES / "agent.py", store.root, url, env=os.environ | {"OPENAI_API_KEY": "none"})
    saved = store.load("seconds")
    assert (saved.answer, saved.meta.iteration) == ("A week has 604,800 seconds.", 8)


def test_world_example_resumes_after_kill(store):
    def is_halfway():
        runs = store.list_runs().runs
        return len(runs) == 5 and all(run.iteration >= 2 for run in runs)

    with start_process(sys.executable, EXAMPLES / "world.py", store.root, 1):
        wait_until(is_halfway)
    assert not any(map(lp.has_stopped, store.list_runs().runs))

    assert "restored 5 unfinished runs" in run_python(EXAMPLES / "world.py", store.root, 0)
    runs = {run.run_id: run for run in store.list_runs().runs}
    assert {name: run.status for name, run in runs.items()} == {
        "lead": "complete",
        "cart": "complete",
        "tax": "complete",
        "deploy": "waiting_input",
        "flaky": "error",
    }
    assert {(run.iteration, run.prompt_tokens) for run in runs.values()} == {(4, 3600)}
    assert runs["lead"].children == ("cart", "tax") and runs["tax"].depth == 1
    assert store.load_answer("lead") == "Audit the shop: nothing wrong."


@pytest.fixture
def client(recorded):
    port = find_free_port()
    command = sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--port", port, "service:app"
    with start_process(
        *command,
        env=os.environ | {"LEVIATH_RUNS_DIR": str(recorded.root), "WEBHOOK_SECRET": SECRET},
    ):
        wait_until(lambda: is_listening(port))
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
        ) as client:
            yield client


def test_service_matches_openapi_document_and_schemas(client, recorded):
    newer = {"run_id": "paused", "status": "sleeping", "waiting_on": {"reason": "moon"}, "new": 1}
    rewrite_meta(recorded, "paused", **load_full_document("meta") | newer)
    api = client.get("/openapi.json").json()
    openapi_spec_validator.validate(api)
    named = api["components"]["schemas"]
    assert {"RunMeta", "RunStatus", "ToolResult"} <= named.keys()
    assert all(name.isalpha() for name in named)
    for name in named.keys() & set(lp.__all__):
        assert named[name]["description"]
        if name in lp.models.__all__:
            assert all(key["description"] for key in named[name].get("properties", {}).values())

    for run_id in recorded.scan().runs:
        for kind, model, path in (
            ("meta", "RunMeta", ""),
            ("context", "ContextSnapshot", "/context"),
        ):
            body = client.get(f"/runs/{run_id}{path}").json()
            jsonschema.Draft202012Validator(lp.load_schema(kind)).validate(body)
            described = {"$ref": f"#/components/schemas/{model}", "components": api["components"]}
            jsonschema.Draft202012Validator(described).validate(body)
            on_disk = json.loads((recorded.root / run_id / f"{kind}.json").read_bytes())
            if kind == "meta":
                url = on_disk["callback_url"]
                hidden = url and "hidden:" + re.match(r"\w+://[\w.]+", url)[0]
                on_disk |= {"callback_secret": None, "callback_url": hidden}
            assert body == on_disk
    assert SECRET not in client.get("/runs").text
    assert [client.get(p).status_code for p in ("/runs/nobody", "/runs?status=x")] == [404, 400]


def test_service_accepts_only_signed_webhooks(client):
    delivery = json.loads((FIXTURES / "api-replies/webhook.json").read_bytes())
    body, headers = delivery["body"], delivery["headers"]
    assert client.post("/webhook", content=body, headers=headers).status_code == 204
    assert client.post("/webhook", content=body + " ", headers=headers).status_code == 401
    assert client.post("/webhook", content=body).status_code == 401


def test_service_streams_changes_of_writer(client, recorded):
    agent = create_agent("live")
    with lp.WriteLane(recorded) as lane, client.stream("GET", "/events") as stream:
        lines = (line for line in stream.iter_lines() if line.startswith("data: "))
        runs = (json.loads(line.removeprefix("data: ")) for line in lines)
        for status, word in ("active", "running"), ("complete", "complete"):
            agent.state.status = status
            lane.submit(lp.snapshot_agent(agent, NOW))
            assert next(run for run in runs if run["run_id"] == "live")["status"] == word
            page = client.get("/runs", params={"status": word, "limit": 1}).json()
            assert [run["run_id"] for run in page["runs"]] == ["live"] and page["next_cursor"]
