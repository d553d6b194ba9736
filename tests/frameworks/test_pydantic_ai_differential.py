"""The pydantic-ai example against `message_history`."""

import asyncio
import json
from dataclasses import replace

import pytest
from differential import Scenario, assert_same_as_native
from pydantic import BaseModel

pytestmark = pytest.mark.frameworks

ADD_CALL = "add", {"left": 3, "right": 4}


class Blocked(Exception):
    pass


def add(left: int, right: int) -> int:
    """Add two numbers."""
    return left + right


def create_agent(**options):
    import pydantic_ai

    return pydantic_ai.Agent("openai-chat:scripted", **options)


def build_quick_start():
    agent = create_agent(system_prompt="Be brief.", instructions="Use tools.", tools=[add])
    return Scenario(agent, ["Add."] * 3, [ADD_CALL, "7", ADD_CALL, "7", "Still 7."])


def build_retrying_validator():
    from pydantic_ai import ModelRetry

    agent = create_agent()

    @agent.output_validator
    def require_no_card(output: str) -> str:
        if "4111" in output:
            raise ModelRetry("Omit the card.")
        return output

    return Scenario(agent, ["Card?", "Thanks."], ["card 4111", "Hidden.", "Bye."])


def build_output_guardrail():
    agent = create_agent()

    @agent.output_validator
    def block_cards(output: str) -> str:
        if "4111" in output:
            raise Blocked
        return output

    replies = ["Hello.", "card 4111", "Bye."]
    return Scenario(agent, ["Hi.", "Card?", "Thanks."], replies, expected_error=Blocked)


def build_input_guardrail():
    from pydantic_ai.capabilities import AbstractCapability

    class BlockHomework(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            if "homework" in str(request_context.messages):
                raise Blocked
            return request_context

    agent = create_agent(capabilities=[BlockHomework()])
    return Scenario(agent, ["Hi.", "Do my homework.", "Thanks."], ["Hello.", "Bye."], {}, Blocked)


def build_redaction():
    from pydantic_ai.capabilities import AbstractCapability

    class RedactCards(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            (part,) = response.parts
            redacted_part = replace(part, content=part.content.replace("4111", "****"))
            return replace(response, parts=[redacted_part])

    options = {"capabilities": [RedactCards()]}
    return Scenario(create_agent(), ["Card?", "Thanks."], ["card 4111", "Bye."], options)


def build_trimming():
    from pydantic_ai.capabilities import ProcessHistory

    agent = create_agent(capabilities=[ProcessHistory(lambda messages: messages[-3:])])
    return Scenario(agent, [f"q{n}" for n in range(4)], [f"a{n}" for n in range(4)])


def build_summarization():
    from pydantic_ai import ModelRequest, RunContext, UserPromptPart
    from pydantic_ai.capabilities import ProcessHistory

    async def summarize(context: RunContext, messages):
        if len(messages) < 5:
            return messages
        history = messages[:-1]
        result = await create_agent().run("Sum up.", message_history=history, usage=context.usage)
        return [ModelRequest([UserPromptPart(f"Summary: {result.output}")]), messages[-1]]

    agent = create_agent(capabilities=[ProcessHistory(summarize)])
    return Scenario(agent, [f"q{n}" for n in range(4)], [f"a{n}" for n in range(5)])


def build_delegation():
    from pydantic_ai import RunContext

    async def ask_billing(context: RunContext) -> str:
        return (await create_agent().run("Refund?", usage=context.usage)).output

    replies = [("ask_billing", {}), "Approved.", "Done.", "Bye."]
    return Scenario(create_agent(tools=[ask_billing]), ["Refund?", "Thanks."], replies)


def build_structured_output():
    class Total(BaseModel):
        value: int

    replies = [("final_result", {"value": 7}), ("final_result", {"value": 8})]
    return Scenario(create_agent(output_type=Total), ["Add.", "Again."], replies)


def build_dependencies():
    agent = create_agent(deps_type=str)
    agent.instructions(describe_customer)
    return Scenario(agent, ["Hi.", "Thanks."], ["Hello.", "Bye."], {"deps": "gold"})


def describe_customer(context):
    return f"The tier is {context.deps}."


@pytest.mark.parametrize(
    ("build_scenario", "expected_text", "unexpected_text"),
    [
        (build_quick_start, "Be brief.", "may have run"),
        (build_retrying_validator, "Omit the card.", "may have run"),
        (build_output_guardrail, "Hello.", "4111"),
        (build_input_guardrail, "Hello.", "homework"),
        (build_redaction, "card ****", "4111"),
        (build_trimming, "q2", "q1"),
        (build_summarization, "Summary: a2", "q0"),
        (build_delegation, "Approved.", "may have run"),
        (build_structured_output, "final_result", "may have run"),
        (build_dependencies, "The tier is gold.", "may have run"),
    ],
)
def test_example_matches_message_history(
    store, model, build_scenario, expected_text, unexpected_text
):
    from with_pydantic_ai import say

    scenario = build_scenario()
    history = []

    def run_native_turn(prompt):
        turn = scenario.agent.run(prompt, message_history=history, **scenario.options)
        result = asyncio.run(turn)
        history[:] = result.all_messages()
        return result.output if isinstance(result.output, str) else result.output.model_dump_json()

    def run_example_turn(store, prompt):
        asyncio.run(say(store, "run", scenario.agent, prompt, **scenario.options))

    requests = assert_same_as_native(store, scenario, run_native_turn, run_example_turn)
    assert expected_text in json.dumps(requests[-1])
    assert unexpected_text not in json.dumps(requests[-1])
