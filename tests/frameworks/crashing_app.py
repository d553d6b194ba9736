"""An app on one of the frameworks, whose tool prints each payment and may then kill the process.

Usage: crashing_app.py FRAMEWORK RUNS_DIR TEXT [APPROVAL_ID yes|no]

An empty TEXT resumes an interrupted turn. The invoice "fatal" kills the process.
"""

import asyncio
import os
import sys
import time

import leviath_persistence as lp

framework, root, text, *approval = sys.argv[1:]


class SlowStore(lp.RunStore):
    """Delays each save, to expose a framework that does not wait for it."""

    def save(self, snapshot):
        time.sleep(0.05)
        super().save(snapshot)


store = SlowStore(root)


def pay(invoice: str) -> str:
    """Pay an invoice."""
    saved = lp.restore_agent(store.load("run"))
    is_saved = {"invoice": invoice} in [call.arguments for call in saved.pending_tool_calls()]
    print(f"paid {invoice}" if is_saved and saved.state.status == "active" else "early", flush=True)
    if invoice == "fatal":
        time.sleep(1)  # Let the other call of the same reply finish.
        os._exit(9)
    return f"Paid {invoice}."


if framework in ("agents_sdk", "agents_sdk with approval"):
    import agents
    import with_agents_sdk

    agents.set_tracing_disabled(True)
    tool = agents.function_tool(pay, needs_approval=framework != "agents_sdk")
    billing = agents.Agent("billing", model="scripted", tools=[tool])
    team = [agents.Agent("triage", model="scripted", handoffs=[billing]), billing]
    if approval:
        asyncio.run(with_agents_sdk.approve(store, "run", team, approval[0], approval[1] == "yes"))
    else:
        asyncio.run(with_agents_sdk.say(store, "run", team, text or None))
elif framework == "langgraph":
    import with_langgraph
    from langchain_core.tools import tool

    graph = with_langgraph.build_tool_calling_graph("scripted", [tool(pay)])
    with_langgraph.say(store, "run", graph, text or None)
else:
    import pydantic_ai
    import with_pydantic_ai

    assistant = pydantic_ai.Agent("openai-chat:scripted", tools=[pay], instructions="Be brief.")
    asyncio.run(with_pydantic_ai.say(store, "run", assistant, text or None))
