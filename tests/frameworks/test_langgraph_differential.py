"""The LangGraph example against a checkpointer."""

import json
import operator
from dataclasses import dataclass
from typing import Annotated, NotRequired, TypedDict

import pytest
from differential import Scenario, assert_same_as_native
from pydantic import BaseModel

from support import dump_store, load_conversation_texts

pytestmark = pytest.mark.frameworks

ADD_CALL = "add", {"left": 3, "right": 4}


def add(left: int, right: int) -> int:
    """Add two numbers."""
    return left + right


def create_agent(tools=(), **options):
    import langchain.agents

    return langchain.agents.create_agent(create_model(), tools, **options)


def create_model():
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="scripted", max_retries=0)


def build_quick_start():
    """`operator.add` assigns no message ids, and the state has a second key."""
    from langchain_core.messages import SystemMessage, ToolMessage
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        messages: Annotated[list, operator.add]
        call_count: int

    def call_model(state):
        call_count = state.get("call_count", 0) + 1
        messages = [SystemMessage(f"This is call {call_count}."), *state["messages"]]
        reply = create_model().bind_tools([add]).invoke(messages)
        return {"messages": [reply], "call_count": call_count}

    def call_tools(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(add(**c["args"]), tool_call_id=c["id"]) for c in calls]}

    builder = StateGraph(State).add_node(call_model).add_node(call_tools)
    builder.add_edge(START, "call_model").add_edge("call_tools", "call_model")
    builder.add_conditional_edges(
        "call_model", lambda state: "call_tools" if state["messages"][-1].tool_calls else END
    )
    return Scenario(builder.compile(), ["Add."] * 3, [ADD_CALL, "7", ADD_CALL, "7", "Still 7."])


def build_output_guardrail():
    from langchain.agents.middleware import after_agent

    @after_agent
    def block_cards(state, runtime):
        reply = state["messages"][-1]
        if "card 4111" in reply.content:
            return {"messages": [reply.model_copy(update={"content": "Blocked."})]}

    agent = create_agent(middleware=[block_cards])
    return Scenario(agent, ["Card?", "Thanks."], ["It is card 4111.", "Bye."])


def build_input_guardrail():
    from langchain.agents.middleware import before_agent

    @before_agent(can_jump_to=["end"])
    def block_homework(state, runtime):
        if "homework" in state["messages"][-1].content:
            return {"messages": [{"role": "assistant", "content": "No."}], "jump_to": "end"}

    agent = create_agent(middleware=[block_homework])
    return Scenario(agent, ["Hi.", "Do my homework.", "Thanks."], ["Hello.", "Bye."])


def build_redaction():
    from langchain.agents.middleware import PIIMiddleware

    agent = create_agent(middleware=[PIIMiddleware("email", apply_to_output=True)])
    return Scenario(agent, ["I am a@example.com.", "Thanks."], ["Hello, a@example.com.", "Bye."])


def build_summarization():
    from langchain.agents.middleware import SummarizationMiddleware

    limits = {"trigger": ("messages", 6), "keep": ("messages", 2)}
    agent = create_agent(middleware=[SummarizationMiddleware(create_model(), **limits)])
    return Scenario(agent, [f"q{n}" for n in range(6)], [f"a{n}" for n in range(8)])


def build_trimming():
    from langchain.agents.middleware import before_model
    from langchain_core.messages import RemoveMessage

    @before_model
    def trim(state, runtime):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-3]]}

    return Scenario(create_agent(middleware=[trim]), ["Again."] * 4, ["Yes."] * 4)


def build_handoff():
    from langchain.agents import AgentState
    from langchain.agents.middleware import dynamic_prompt
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage
    from langgraph.types import Command

    class State(AgentState):
        department: NotRequired[str]

    def transfer(runtime: ToolRuntime) -> Command:
        """Transfer to billing."""
        result = ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)
        return Command(update={"department": "billing", "messages": [result]})

    @dynamic_prompt
    def choose_prompt(request):
        return f"You are {request.state.get('department', 'triage')}."

    agent = create_agent([transfer], state_schema=State, middleware=[choose_prompt])
    return Scenario(agent, ["Refund?", "Thanks."], [("transfer", {}), "Done.", "Bye."])


def build_structured_output():
    from langchain.agents.structured_output import ToolStrategy

    class Total(BaseModel):
        value: int

    agent = create_agent(response_format=ToolStrategy(Total))
    return Scenario(agent, ["Add.", "Again."], [("Total", {"value": 7}), ("Total", {"value": 8})])


def build_dependencies():
    from langchain.agents.middleware import dynamic_prompt

    @dataclass
    class Customer:
        tier: str

    @dynamic_prompt
    def describe_customer(request):
        return f"The tier is {request.runtime.context.tier}."

    agent = create_agent(context_schema=Customer, middleware=[describe_customer])
    return Scenario(agent, ["Hi.", "Thanks."], ["Hello.", "Bye."], {"context": Customer("gold")})


def compare_with_checkpointer(store, scenario):
    import with_langgraph
    from langchain_core.messages import HumanMessage
    from langgraph.checkpoint.memory import InMemorySaver

    native_graph = scenario.agent.copy({"checkpointer": InMemorySaver()})
    config = {"configurable": {"thread_id": "run"}}

    def run_native_turn(prompt):
        state = native_graph.invoke(
            {"messages": [HumanMessage(prompt)]}, config, **scenario.options
        )
        structured = state.get("structured_response")
        return structured.model_dump_json() if structured else state["messages"][-1].text

    def run_example_turn(store, prompt):
        with_langgraph.say(store, "run", scenario.agent, prompt, **scenario.options)

    requests = assert_same_as_native(store, scenario, run_native_turn, run_example_turn)
    native_messages = native_graph.get_state(config).values["messages"]
    assert load_conversation_texts(store) == [message.text for message in native_messages]
    return requests


@pytest.mark.parametrize(
    ("build_scenario", "expected_in_last_request"),
    [
        (build_quick_start, "This is call 5."),
        (build_output_guardrail, "Blocked."),
        (build_input_guardrail, "No."),
        (build_redaction, "Hello, [REDACTED_EMAIL]"),
        (build_summarization, "summary"),
        (build_trimming, "Again."),
        (build_handoff, "You are billing."),
        (build_structured_output, "value=7"),
        (build_dependencies, "The tier is gold."),
    ],
)
def test_example_matches_checkpointer(store, model, build_scenario, expected_in_last_request):
    requests = compare_with_checkpointer(store, build_scenario())
    assert expected_in_last_request in json.dumps(requests[-1])


def test_transcript_has_each_trimmed_message_once(store, model):
    compare_with_checkpointer(store, build_trimming())
    texts = [entry.content for entry in store.load_journal("run").transcript()]
    assert texts == ["Again.", "Yes."] * 4


def test_blocked_text_is_in_the_journal_until_forget_history(store, model):
    compare_with_checkpointer(store, build_output_guardrail())

    def find_files_with_card():
        return [name for name, data in dump_store(store).items() if b"card 4111" in data]

    assert find_files_with_card() == ["run/run.lvr"]
    store.forget_history("run")
    assert find_files_with_card() == []
