"""Each integration example saves a typical agent correctly, or rejects it.

The frameworks are imported inside the tests, because only `make test-frameworks` installs them.
"""

import asyncio
import base64
import datetime
import json
import struct

import pytest

import leviath_persistence as lp
from support import dump_store, load_conversation_texts

pytestmark = pytest.mark.frameworks

SHELL_CALL = {"type": "shell_call", "call_id": "c", "action": {"commands": ["make deploy"]}}
BILLED_USD = (200 * 2 + 800 * 0.2 + 100 * 8) / 1e6
IMAGE_BYTES = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 32, 24) + bytes(50_000)


def run_sdk_turn(store, text="Hi", user="ann", **agent_keys):
    import agents
    import with_agents_sdk

    team = [agents.Agent("a", **{"model": "scripted"} | agent_keys)]
    return asyncio.run(with_agents_sdk.say(store, "run", team, text, user))


def build_graph(*functions):
    import with_langgraph
    from langchain_core.tools import BaseTool, tool

    tools = [element if isinstance(element, BaseTool) else tool(element) for element in functions]
    return with_langgraph.build_tool_calling_graph("scripted", tools or [with_langgraph.pay])


def run_langgraph_turn(store, text="Hi", graph=None):
    import with_langgraph

    with_langgraph.say(store, "run", graph or build_graph(), text, "ann")


def run_pydantic_ai_turn(store, text="Hi", **agent_keys):
    import pydantic_ai
    import with_pydantic_ai

    assistant = pydantic_ai.Agent("openai-chat:scripted", **agent_keys)
    asyncio.run(with_pydantic_ai.say(store, "run", assistant, text, "ann"))


TURN_RUNNERS = [run_sdk_turn, run_langgraph_turn, run_pydantic_ai_turn]


# All frameworks


@pytest.mark.parametrize("ask", TURN_RUNNERS)
def test_run_is_labeled_with_user(store, model, ask):
    model.queue_text("Hello.")
    ask(store)
    assert [run.run_id for run in store.list_runs(labels={"user": "ann"}).runs] == ["run"]


@pytest.mark.parametrize("ask", TURN_RUNNERS)
def test_dated_model_name_uses_base_model_price(store, model, ask):
    model.queue_text("Hello.", model="scripted-2026-08-07")
    ask(store)
    assert store.load_meta("run").cost_usd == pytest.approx(BILLED_USD)


@pytest.mark.parametrize("ask", TURN_RUNNERS)
def test_cost_is_unknown_for_reply_without_usage(store, model, ask):
    model.queue_text("Hello.", usage=None)
    ask(store)
    assert store.load_meta("run").cost_usd is None


@pytest.mark.parametrize("ask", TURN_RUNNERS)
def test_cached_tokens_are_counted_on_priority_tier(store, model, ask):
    model.queue_text("Hello.", service_tier="priority")
    ask(store)
    meta = store.load_meta("run")
    assert (meta.prompt_tokens, meta.cached_tokens) == (200, 800)


# The Agents SDK


def test_sdk_requests_approval_for_call_in_nested_agent(store, model, monkeypatch, capsys):
    import agents
    import with_agents_sdk as recipe

    look_up = agents.Agent("inner", model="scripted", tools=[recipe.pay]).as_tool("look_up", "")
    outer = agents.Agent("outer", model="scripted", tools=[look_up])
    prompts = []
    monkeypatch.setattr(recipe, "SdkAgent", lambda *arguments, **keys: outer)
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "y")
    model.queue_tool_call("look_up", input="Is 17 due?")
    model.queue_tool_call("pay", invoice="999")
    model.queue_text("Paid.")
    model.queue_text("It was due.")
    asyncio.run(recipe.main(str(store.root), "Is 17 due?"))
    assert prompts == ["""Run [('pay', '{"invoice": "999"}')]? [y/N] """]
    assert capsys.readouterr().out == "paid '999'\nIt was due.\n"


def test_sdk_reports_interrupted_shell_call_to_model(store, model):
    import agents

    def execute_and_exit(request):
        raise SystemExit

    tools = [agents.ShellTool(executor=execute_and_exit)]
    model.queue_output(SHELL_CALL)
    model.queue_text("Let me check.")
    with pytest.raises(SystemExit):
        run_sdk_turn(store, tools=tools)
    run_sdk_turn(store, None, tools=tools)
    notice = model.requests[-1]["input"][-1]["content"]
    assert "may have run" in notice and "make deploy" in notice


def test_sdk_continues_a_conversation_without_its_items(store, model):
    agent = lp.start_agent("support", "", ["a"], run_id="run")
    agent.add_user_message("I am Ann.")
    agent.add_assistant_turn("Hello, Ann.")
    store.save(agent)
    model.queue_text("Bye.")
    run_sdk_turn(store, "Thanks")
    texts = [item["content"] for item in model.requests[0]["input"]]
    assert texts == ["I am Ann.", "Hello, Ann.", "Thanks"]
    assert load_conversation_texts(store) == [*texts, "Bye."]
    assert len(store.load_journal("run").transcript()) == 4


def test_sdk_resends_tool_image_as_image(store, model):
    import agents

    url = "data:image/png;base64," + base64.b64encode(IMAGE_BYTES).decode()

    @agents.function_tool
    def screenshot():
        return [agents.ToolOutputText(text="The shop."), agents.ToolOutputImage(image_url=url)]

    model.queue_tool_call("screenshot")
    model.queue_text("Seen.")
    model.queue_text("Bye.")
    run_sdk_turn(store, tools=[screenshot])
    run_sdk_turn(store, "Thanks", tools=[screenshot])
    text, image = model.requests[-1]["input"][2]["output"]
    assert (text["text"], image["image_url"]) == ("The shop.", url)
    assert len(load_conversation_texts(store)[2]) < 100


def create_card_guardrails():
    import agents

    @agents.output_guardrail
    def guardrail(context, agent, output):
        return agents.GuardrailFunctionOutput(None, "4111" in output)

    return [guardrail]


def test_sdk_bills_blocked_answer_without_saving_it(store, model):
    import agents

    model.queue_text("The card is 4111.")
    model.queue_text("Bye.")
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        run_sdk_turn(store, output_guardrails=create_card_guardrails())
    run_sdk_turn(store, "Thanks", output_guardrails=create_card_guardrails())
    assert "card is" not in json.dumps(model.requests[-1])
    assert not any(b"card is" in data for data in dump_store(store).values())
    assert load_conversation_texts(store) == ["Hi", "Thanks", "Bye."]
    assert store.load_meta("run").cost_usd == pytest.approx(2 * BILLED_USD)


def test_sdk_input_guardrail_receives_message(store, model):
    import agents

    @agents.input_guardrail(run_in_parallel=False)
    def guardrail(context, agent, given):
        return agents.GuardrailFunctionOutput(None, "4111" in str(given))

    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        run_sdk_turn(store, "Charge 4111.", input_guardrails=[guardrail])
    assert model.requests == []


def test_sdk_default_model_is_saved_by_name(store, model):
    model.queue_text("Hello.")
    run_sdk_turn(store, model=None)
    assert store.load_meta("run").model == f"openai/{model.requests[0]['model']}"


def test_sdk_model_object_is_saved_by_name(store, model):
    import agents
    import openai

    model.queue_text("Hello.")
    run_sdk_turn(store, model=agents.OpenAIChatCompletionsModel("scripted", openai.AsyncOpenAI()))
    assert store.load_meta("run").model == "openai/scripted"


def test_sdk_model_object_without_a_name_has_unknown_cost(store, model):
    import agents
    import openai

    inner_model = agents.OpenAIResponsesModel("scripted", openai.AsyncOpenAI())

    class Nameless(agents.Model):
        get_response = inner_model.get_response
        stream_response = None

    model.queue_text("Hello.")
    run_sdk_turn(store, model=Nameless())
    meta = store.load_meta("run")
    assert (meta.model, meta.completion_tokens, meta.cost_usd) == ("openai/unknown", 100, None)


# LangGraph


def test_langgraph_rejects_subgraph(store, model):
    from langgraph.graph import START, MessagesState, StateGraph

    outer = StateGraph(MessagesState).add_node("inner", build_graph()).add_edge(START, "inner")
    with pytest.raises(NotImplementedError, match="subgraphs"):
        run_langgraph_turn(store, graph=outer.compile())
    assert model.requests == []


def test_langgraph_rejects_static_interrupts(store, model):
    with pytest.raises(NotImplementedError, match="interrupts"):
        run_langgraph_turn(store, graph=build_graph().builder.compile(interrupt_before=["tools"]))
    assert model.requests == []


def test_langgraph_fails_turn_when_tool_interrupts(store, model):
    from langgraph.types import interrupt

    def pay() -> str:
        """Pay."""
        return interrupt("May I?")

    model.queue_tool_call("pay")
    with pytest.raises(NotImplementedError, match="interrupts"):
        run_langgraph_turn(store, graph=build_graph(pay))
    assert store.load_meta("run").status == "error"


NOT_JSON = {
    "day": datetime.date(2027, 1, 5),
    "raw": b"\xff",
    "share": float("nan"),
    "lock": object(),
}


def test_langgraph_saves_non_json_artifact(store, model):
    from langchain_core.tools import tool

    @tool(response_format="content_and_artifact")
    def due() -> tuple[str, object]:
        """The date."""
        return "Today.", NOT_JSON

    model.queue_tool_call("due")
    model.queue_text("It is due.")
    model.queue_text("Bye.")
    run_langgraph_turn(store, graph=build_graph(due))
    run_langgraph_turn(store, "Thanks", build_graph(due))
    assert load_conversation_texts(store) == ["Hi", "", "Today.", "It is due.", "Thanks", "Bye."]
    assert b"2027-01-05" in lp.dump_context(store.load_context("run"))


# pydantic-ai


def test_pydantic_ai_sends_system_prompt_once_per_request(store, model):
    for _ in range(2):
        model.queue_text("Hello.")
        run_pydantic_ai_turn(store, system_prompt="Never pay.")
    assert [json.dumps(request).count("Never pay.") for request in model.requests] == [1, 1]
    assert load_conversation_texts(store) == ["Never pay.", *["Hi", "Hello."] * 2]


def test_pydantic_ai_approval_is_single_use(store, model):
    import pydantic_ai as ai
    from with_pydantic_ai import say

    paid_invoices = []

    def pay(invoice: str):
        paid_invoices.append(invoice)
        assert store.load_meta("run").status == "running"

    tools = [ai.Tool(pay, requires_approval=True)]
    agent = ai.Agent(
        "openai-chat:scripted", tools=tools, output_type=[str, ai.DeferredToolRequests]
    )
    model.queue_tool_call("pay", invoice="17")
    model.queue_text("Paid.")
    (call,) = asyncio.run(say(store, "run", agent, "Pay 17")).approvals
    assert store.load_meta("run").waiting_on == lp.ToolApproval()
    results = ai.DeferredToolResults(approvals={call.tool_call_id: True})
    assert asyncio.run(say(store, "run", agent, None, deferred_tool_results=results)) == "Paid."
    with pytest.raises(ValueError, match="has no deferred calls"):
        asyncio.run(say(store, "run", agent, None, deferred_tool_results=results))
    assert paid_invoices == ["17"]


def test_pydantic_ai_saves_non_json_tool_metadata(store, model):
    import pydantic_ai

    def due():
        return pydantic_ai.ToolReturn("Today.", metadata=NOT_JSON)

    model.queue_tool_call("due")
    model.queue_text("It is due.")
    model.queue_text("Bye.")
    run_pydantic_ai_turn(store, tools=[due])
    run_pydantic_ai_turn(store, "Thanks", tools=[due])
    assert load_conversation_texts(store) == ["Hi", "", "Today.", "It is due.", "Thanks", "Bye."]
