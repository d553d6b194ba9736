"""What OpenRouter and Gemini need beyond OpenAI's own protocol."""

import pytest

from leviath_persistence.providers import openai
from support import NOW, create_agent

SKIP = "skip_thought_signature_validator"


def build_reply(model, *calls, **usage):
    message = {"role": "assistant", "content": "Looking.", "tool_calls": list(calls)}
    counts = {"prompt_tokens": 10, "completion_tokens": 1}
    return {"model": model, "choices": [{"message": message}], "usage": counts | usage}


@pytest.mark.parametrize(
    ("usage", "cost_usd"),
    [
        ({"is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}, 0.75),
        ({"is_byok": True, "cost_details": {"upstream_inference_cost": None}}, None),
        ({"is_byok": True}, None),
        ({"is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.25),
    ],
)
def test_byok_cost_includes_upstream_cost(usage, cost_usd):
    agent = create_agent()
    openai.record(agent, build_reply("big", cost=0.25, **usage), NOW)
    assert agent.totals.cost_usd == cost_usd


def run_step(agent, model, *signatures):
    calls = []
    for number, signature in enumerate(signatures):
        call = {"id": f"c{number}", "function": {"name": "look", "arguments": "{}"}}
        if signature:
            call["extra_content"] = {"google": {"thought_signature": signature}}
        calls.append(call)
    for call in openai.record(agent, build_reply(model, *calls), NOW).kind.tool_calls:
        agent.add_tool_result(call.id, call.name, "seen")


def get_request_signatures(agent, model):
    messages = openai.request(agent, model=model)["messages"]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return [
        call.get("extra_content", {}).get("google", {}).get("thought_signature") for call in calls
    ]


@pytest.mark.parametrize("model", ["gemini-3-flash-preview", "google/gemini-flash-latest"])
def test_gemini_gets_placeholder_signature_for_other_model_call(model):
    agent = create_agent()
    run_step(agent, "gpt-5", None)
    run_step(agent, "gemini-3-pro-preview", "S")
    assert get_request_signatures(agent, model) == [SKIP, SKIP]


@pytest.mark.parametrize("model", ["gemini-2.5-pro", "gpt-5-mini"])
def test_other_models_get_no_placeholder_signature(model):
    agent = create_agent()
    run_step(agent, "gpt-5", None)
    assert get_request_signatures(agent, model) == [None]


def test_calls_before_last_user_message_get_no_placeholder_signature():
    agent = create_agent()
    run_step(agent, "gpt-5", None)
    agent.add_user_message("Again.")
    run_step(agent, "gpt-5", None)
    assert get_request_signatures(agent, "gemini-3-pro") == [None, SKIP]


@pytest.mark.parametrize("is_kept_whole", [True, False])
def test_gemini_turn_retains_its_signature(is_kept_whole):
    agent = create_agent()
    run_step(agent, "gemini-3-pro", "S", None)
    if not is_kept_whole:
        entries = agent.window.region("conversation").entries
        entries[0] = entries[0].model_copy(update={"content": "Edited."})
    assert get_request_signatures(agent, "gemini-3-pro") == ["S", None]
