"""The Agents SDK example against `SQLiteSession`."""

import asyncio
import json

import pytest
from differential import Scenario, assert_same_as_native, run_scenario
from pydantic import BaseModel

import leviath_persistence as lp

pytestmark = pytest.mark.frameworks

LOOK_UP_CALL = "look_up", {}
HANDOFF_CALL = "transfer_to_billing", {}


def create_agent(name="triage", **options):
    import agents

    return agents.Agent(name, model="scripted", **{"instructions": f"You are {name}."} | options)


def create_tool(**options):
    import agents

    @agents.function_tool(**options)
    def look_up(context: agents.RunContextWrapper) -> str:
        return f"card 4111, tier {context.context}"

    return look_up


def build_quick_start():
    """The triage agent is passed alone, and its guardrail runs an agent of its own."""
    import agents

    @agents.input_guardrail(run_in_parallel=False)
    async def classify(context, agent, items):
        result = await agents.Runner.run(create_agent("classifier"), items)
        context.usage.add(result.context_wrapper.usage)
        return agents.GuardrailFunctionOutput(None, result.final_output == "off topic")

    billing = create_agent("billing", tools=[create_tool()], input_guardrails=[classify])
    agent = create_agent(handoffs=[billing], input_guardrails=[classify])
    replies = ["fine", HANDOFF_CALL, LOOK_UP_CALL, "Found.", "off topic", "fine", "Bye."]
    error = agents.InputGuardrailTripwireTriggered
    return Scenario(agent, ["Refund?", "Poem?", "Thanks."], replies, expected_error=error)


def build_parallel_input_guardrail():
    import agents

    class ReplyListener(agents.AgentHooks):
        async def on_start(self, context, agent):
            self.has_reply = False

        async def on_llm_end(self, context, agent, response):
            self.has_reply = True

    listener = ReplyListener()

    @agents.input_guardrail
    async def block_homework(context, agent, items):
        is_blocked = "homework" in str(items[-1] if isinstance(items, list) else items)
        while is_blocked and not getattr(listener, "has_reply", False):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2 * is_blocked)  # Let the agent's step finish first.
        return agents.GuardrailFunctionOutput(None, is_blocked)

    agent = create_agent(input_guardrails=[block_homework], hooks=listener)
    error = agents.InputGuardrailTripwireTriggered
    return Scenario(agent, ["Do my homework.", "Thanks."], ["BLOCKED", "Bye."], {}, error)


def create_output_guardrail():
    import agents

    @agents.output_guardrail
    def block_cards(context, agent, output):
        return agents.GuardrailFunctionOutput(None, "4111" in output)

    return block_cards


def build_output_guardrail():
    import agents

    agent = create_agent(output_guardrails=[create_output_guardrail()])
    error = agents.OutputGuardrailTripwireTriggered
    return Scenario(agent, ["Card?", "Thanks."], ["card 4111", "Bye."], expected_error=error)


def build_guardrail_on_tool_answer():
    import agents

    options = {"tools": [create_tool()], "tool_use_behavior": "stop_on_first_tool"}
    agent = create_agent(output_guardrails=[create_output_guardrail()], **options)
    error = agents.OutputGuardrailTripwireTriggered
    return Scenario(agent, ["Card?", "Thanks."], [LOOK_UP_CALL, "Bye."], expected_error=error)


def build_redaction():
    import agents

    @agents.tool_output_guardrail
    def redact(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("[redacted]")

    agent = create_agent(tools=[create_tool(tool_output_guardrails=[redact])])
    return Scenario(agent, ["Card?", "Thanks."], [LOOK_UP_CALL, "Hidden.", "Bye."])


def build_trimming():
    import agents

    options = {"run_config": agents.RunConfig(session_settings=agents.SessionSettings(limit=2))}
    return Scenario(create_agent(), ["q0", "q1", "q2"], ["a0", "a1", "a2"], options)


def build_filtered_handoff():
    import agents
    from agents.extensions.handoff_filters import remove_all_tools

    agent = create_agent(
        handoffs=[agents.handoff(create_agent("billing"), input_filter=remove_all_tools)]
    )
    replies = [HANDOFF_CALL, "Done.", HANDOFF_CALL, "Bye."]
    return Scenario(agent, ["Refund?", "Thanks."], replies)


def build_agent_as_tool():
    tool = create_agent("translator").as_tool("translate", "Translate.")
    replies = [("translate", {"input": "Tea"}), "Tee", "It is Tee.", "Bye."]
    return Scenario(create_agent(tools=[tool]), ["Translate.", "Thanks."], replies)


def build_structured_output():
    class Total(BaseModel):
        value: int

    replies = ['{"value": 7}', '{"value": 8}']
    return Scenario(create_agent(output_type=Total), ["Add.", "Again."], replies)


def build_dependencies():
    agent = create_agent(tools=[create_tool()])
    replies = [LOOK_UP_CALL, "Gold.", "Bye."]
    return Scenario(agent, ["Tier?", "Thanks."], replies, {"context": "gold"})


def create_native_runner(scenario, stays_with_specialist):
    import agents

    session = agents.SQLiteSession("run")
    current_agent = scenario.agent

    def run_turn(prompt):
        nonlocal current_agent
        turn = agents.Runner.run(current_agent, prompt, session=session, **scenario.options)
        result = asyncio.run(turn)
        if stays_with_specialist:
            current_agent = result.last_agent
        output = result.final_output
        return output if isinstance(output, str) else output.model_dump_json()

    return run_turn


def create_example_runner(scenario):
    from with_agents_sdk import say

    def run_turn(store, prompt):
        asyncio.run(say(store, "run", [scenario.agent], prompt, **scenario.options))

    return run_turn


@pytest.mark.parametrize(
    ("build_scenario", "expected_text", "unexpected_text"),
    [
        (build_quick_start, "You are billing.", "may have run"),
        (build_parallel_input_guardrail, "homework", "BLOCKED"),
        (build_output_guardrail, "Card?", "4111"),
        (build_guardrail_on_tool_answer, "Card?", "4111"),
        (build_redaction, "[redacted]", "4111"),
        (build_trimming, "q1", "q0"),
        (build_filtered_handoff, "Done.", "may have run"),
        (build_agent_as_tool, "It is Tee.", "You are translator."),
        (build_structured_output, "7", "may have run"),
        (build_dependencies, "tier gold", "may have run"),
    ],
)
def test_example_matches_sqlite_session(
    store, model, build_scenario, expected_text, unexpected_text
):
    scenario = build_scenario()
    # The target of a `handoff(...)` object is not in the team, so the next turn starts at triage.
    run_native_turn = create_native_runner(scenario, build_scenario is not build_filtered_handoff)
    requests = assert_same_as_native(
        store, scenario, run_native_turn, create_example_runner(scenario)
    )
    assert expected_text in json.dumps(requests[-1])
    assert unexpected_text not in json.dumps(requests[-1])


def test_example_stays_with_the_specialist_unlike_a_plain_session(store, model):
    agent = create_agent(handoffs=[create_agent("billing")])
    scenario = Scenario(agent, ["Refund?", "Thanks."], [HANDOFF_CALL, "Done.", "Bye."])
    native_requests, _ = run_scenario(scenario, create_native_runner(scenario, False))
    run_example_turn = create_example_runner(scenario)
    requests, _ = run_scenario(scenario, lambda prompt: run_example_turn(store, prompt))
    assert native_requests[-1]["instructions"] == "You are triage."
    assert requests[-1]["instructions"] == "You are billing."
    assert [stage.name for stage in store.load_stages("run")] == ["triage", "billing"]


def test_approval_forwards_context_and_counts_each_call_once(store, model):
    from with_agents_sdk import approve, say

    guardrails = [create_output_guardrail()]
    team = [create_agent(tools=[create_tool(needs_approval=True)], output_guardrails=guardrails)]
    model.queue_tool_call("look_up")
    model.queue_text("Gold.")
    run = asyncio.run(say(store, "run", team, "Tier?", context={"tier": "old"}))
    approval_id = run.metadata.labels["approval"]
    asyncio.run(approve(store, "run", team, approval_id, True, context="gold"))
    assert model.requests[-1]["input"][-1]["output"] == "card 4111, tier gold"
    kinds = [type(entry.kind) for entry in store.load_context("run").regions[1].entries]
    assert kinds == [lp.UserMessage, lp.AssistantTurn, lp.ToolResult, lp.AssistantTurn]
    assert store.load_meta("run").completion_tokens == 200
