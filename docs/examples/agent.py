"""A tool-calling agent on the openai SDK. If it is killed, the next start resumes the run.

Usage: agent.py RUNS_DIR [BASE_URL MODEL]

A real endpoint may need OPENAI_API_KEY. Without an endpoint, a scripted model runs on loopback.
"""

import os
import sys

import scripted_model
from openai import OpenAI
from openai.types.chat import ChatCompletionToolParam
from prices import compute_completion_cost

import leviath_persistence as lp
from leviath_persistence.providers.openai import record, request

NUMBERS = {"a": {"type": "number"}, "b": {"type": "number"}}
MULTIPLY: ChatCompletionToolParam = {
    "type": "function",
    "function": {"name": "multiply", "parameters": {"type": "object", "properties": NUMBERS}},
}
MAX_TURNS = 20


def create_agent() -> lp.Agent:
    task = "How many seconds are there in a week?"
    return lp.start_agent("counter", task, ["work"], system="Use the tool.")


def run_tool(call: lp.SerializedToolCall) -> str:
    """After a crash, a call can run twice. For at-most-once tools, see chat.py."""
    match call.name, call.arguments:
        case "multiply", {"a": int() | float() as a, "b": int() | float() as b}:
            return str(a * b)
    return "[error] the only tool is multiply(a, b), for two numbers"


def call_model(client: OpenAI, model: str, agent: lp.Agent) -> None:
    reply = client.chat.completions.create(tools=[MULTIPLY], **request(agent, model=model))
    try:
        turn = record(agent, reply, cost_usd=compute_completion_cost(model, reply.usage))
    except lp.IncompleteReply as incomplete_reply:
        agent.add_user_message(
            f"Your reply was cut off ({incomplete_reply.reason}). Give it again, shorter."
        )
        return
    if not turn.kind.tool_calls:
        agent.finish(lp.entry_text(turn))


def main(runs_dir: str, base_url: str | None = None, model: str = "scripted") -> None:
    if base_url is None:
        client = OpenAI(base_url=scripted_model.start_server(), api_key="none")
    else:
        client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
    store = lp.RunStore(runs_dir)
    with lp.hold(store, "seconds", start=create_agent) as agent:
        while agent.state.status == lp.AgentStatus.ACTIVE:
            calls = agent.pending_tool_calls()
            if calls:
                agent.add_tool_result(calls[0].id, calls[0].name, run_tool(calls[0]))
            elif agent.state.iteration >= MAX_TURNS:
                agent.fail(f"the model did not finish within {MAX_TURNS} turns")
            else:
                call_model(client, model, agent)
            store.save(agent)


if __name__ == "__main__":
    main(*sys.argv[1:])
