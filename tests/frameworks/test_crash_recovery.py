"""`make test-frameworks`: crash recovery of the integration examples, on the real frameworks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import scripted_model

import leviath_persistence as lp
from support import EXAMPLES, MODEL_SETTINGS, load_conversation_texts, run_python

pytestmark = pytest.mark.frameworks

FRAMEWORKS = ["agents_sdk", "langgraph", "pydantic_ai"]
NO_TRACING = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


class BillingModel(scripted_model.Handler):
    """Takes any handoff first, rejects the message "Fail", and records its requests and usage."""

    requests, bills = [], []

    def build_choice(self, request):
        name = request["tools"][0]["function"]["name"]
        if name.startswith("transfer_to"):
            message = {
                "role": "assistant",
                "tool_calls": [scripted_model.build_tool_call("h", name)],
            }
            return {"finish_reason": "tool_calls", "message": message}
        messages = [m for m in request["messages"] if '"assistant":' not in str(m.get("content"))]
        return super().build_choice(request | {"messages": messages})

    def complete(self, request):
        self.requests.append(request["messages"])
        if request["messages"][-1]["content"] == "Fail":
            self.send_error(400)
            raise ConnectionAbortedError
        completion = super().complete(request)
        self.bills.append(completion["usage"])
        return completion


@pytest.fixture
def app(store):
    BillingModel.requests.clear()
    BillingModel.bills.clear()
    environment = os.environ | NO_TRACING | {"OPENAI_API_KEY": "none"}
    environment["PYTHONPATH"] = os.pathsep.join([str(EXAMPLES), os.environ["PYTHONPATH"]])
    environment["OPENAI_BASE_URL"] = scripted_model.start_server(BillingModel)

    def run(framework, *arguments, code=0):
        """Returns the invoices that were paid."""
        program = Path(__file__).with_name("crashing_app.py")
        command = [sys.executable, program, framework, store.root, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return sorted(result.stdout.replace("paid", " ").split())

    return run


def assert_usage_matches_bills(store):
    bills, meta = BillingModel.bills, store.load_meta("run")
    cached = sum(bill["prompt_tokens_details"]["cached_tokens"] for bill in bills)
    fresh = sum(bill["prompt_tokens"] for bill in bills) - cached
    output = sum(bill["completion_tokens"] for bill in bills)
    assert (meta.prompt_tokens, meta.cached_tokens, meta.completion_tokens) == (
        fresh,
        cached,
        output,
    )
    assert meta.cost_usd == pytest.approx((2 * fresh + 0.2 * cached + 8 * output) / 1e6)
    assert meta.iteration == len(bills) == len(store.load_journal("run").model_calls)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_run_resumes_after_kill_in_tool_without_repeating_it(app, store, framework):
    assert app(framework, "Pay 1 and 2") == ["1", "2"]
    assert app(framework, "Pay fatal and 3", code=9) == ["3", "fatal"]
    assert_usage_matches_bills(store)
    assert app(framework, "") == []

    last_request = [str(message.get("content")) for message in BillingModel.requests[-1]]
    for text in ("Pay 1 and 2", "Paid 1.", "Paid 2.", "Pay fatal and 3"):
        assert last_request.count(text) == load_conversation_texts(store).count(text) == 1
    # Only the Agents SDK reports each tool result separately.
    assert sum("may have run" in text for text in last_request) == 1 + (framework != "agents_sdk")
    agent = lp.restore_agent(store.load("run"))
    assert agent.state.status == "complete" and not agent.pending_tool_calls()
    assert agent.state.current_stage == ("billing" if framework == "agents_sdk" else "work")
    assert_usage_matches_bills(store)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_failed_turn_saves_message_and_error(app, store, framework):
    app(framework, "Fail", code=1)
    assert load_conversation_texts(store) == ["Fail"] and "400" in store.load_meta("run").error


def test_agents_sdk_approval_is_single_use(app, store):
    framework = "agents_sdk with approval"

    def approval_id():
        assert store.load_meta("run").waiting_on == lp.ToolApproval()
        return store.load_meta("run").metadata["approval"]

    assert app(framework, "Pay 1") == []
    skipped_approval_id = approval_id()
    assert app(framework, "Pay fatal") == [] and "[denied]" in load_conversation_texts(store)
    usage = approval_id()
    assert app(framework, "", skipped_approval_id, "yes", code=1) == []
    assert app(framework, "", usage, "yes", code=9) == ["fatal"]
    assert app(framework, "", usage, "yes", code=1) == []
    assert app(framework, "Pay 2") == []
    assert app(framework, "", approval_id(), "no") == []
    assert store.load_meta("run").status == "complete"
    assert sum("may have run" in text for text in load_conversation_texts(store)) == 1
    assert not lp.restore_agent(store.load("run")).pending_tool_calls()
    assert_usage_matches_bills(store)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_example_runs_with_documented_usage(store, framework):
    environment = {
        key: value for key, value in os.environ.items() if key not in MODEL_SETTINGS
    } | NO_TRACING
    example = EXAMPLES / f"with_{framework}.py"
    output_text = run_python(example, store.root, "Pay 17", env=environment, input="y\n")
    assert output_text.endswith("paid '17'\nThe tool said: Paid.\n")
