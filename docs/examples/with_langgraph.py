"""Saving the runs of a LangGraph graph of messages. Needs `langgraph` and `langchain-openai`.

Usage: with_langgraph.py RUNS_DIR MESSAGE

The run replaces the graph's checkpointer. The state is saved after each step, before the next one
runs. So after a kill no tool runs twice: the model is told that the step's calls may have run.
docs/frameworks.md lists the limits.
"""

import sys
import threading
from functools import partial
from typing import Any

import framework_run as common
import scripted_model
from langchain_core import messages as lc
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import leviath_persistence as lp


def convert_message(message: lc.BaseMessage) -> lp.RegionEntrySnapshot:
    kind: lp.EntryKind = lp.UserMessage()
    if isinstance(message, lc.AIMessage):
        calls = common.convert_to_json(message.tool_calls)
        kind = common.build_turn((call["id"] or "", call["name"], call["args"]) for call in calls)
    elif isinstance(message, lc.ToolMessage):
        is_error = message.status == "error"
        kind = common.build_result(message.tool_call_id, message.name or "", is_error)
    metadata = {"langchain": common.convert_to_json(lc.message_to_dict(message))}
    return common.build_entry(str(message.text), kind, metadata, message.id)


def set_state(run: lp.Agent, state: dict[str, Any]) -> None:
    common.set_conversation(run, map(convert_message, lc.convert_to_messages(state["messages"])))
    # The pinned task's metadata holds the rest of the state, as a checkpointer serializes it.
    other_state = {
        key: state[key] for key in state if key not in ("messages", "structured_response")
    }
    encoding, data = JsonPlusSerializer().dumps_typed(other_state)
    entries = run.window.region("task").entries
    entries[0] = entries[0].model_copy(update={"metadata": [encoding, data.hex()]})


def get_state(run: lp.Agent) -> dict[str, Any]:
    dumped_messages = [metadata["langchain"] for metadata in common.get_metadata(run)]
    state = {"messages": lc.messages_from_dict(dumped_messages)}
    if serialized := run.window.region("task").entries[0].metadata:
        state |= JsonPlusSerializer().loads_typed((serialized[0], bytes.fromhex(serialized[1])))
    return state


class UsageCallback(BaseCallbackHandler):
    raise_error = True

    def __init__(self, run: lp.Agent) -> None:
        self.run = run
        self.lock = threading.Lock()  # Parallel nodes call from several threads.

    def on_llm_end(self, response: Any, **options: Any) -> None:
        reply = response.generations[0][0].message
        usage = reply.usage_metadata or {"input_tokens": 0, "output_tokens": 0}
        counts = [usage["input_tokens"], usage["output_tokens"]]
        details = usage.get("input_token_details", {})
        for suffix in ("cache_read", "cache_creation"):  # A service tier adds a prefix.
            counts.append(sum(details[key] for key in details if key.endswith(suffix)))
        names = [reply.response_metadata.get(key, "") for key in ("model_provider", "model_name")]
        with self.lock:
            common.record_usage(self.run, names[0], names[1], *counts)


def say(
    store: lp.RunStore,
    run_id: str,
    graph: Any,
    text: str | None,
    user: str = "local",
    **options: Any,
) -> None:
    """Run a turn, or without `text` resume one. `options` go to `graph.stream`."""
    # A subgraph's tools would run before their calls are saved.
    if any(graph.get_subgraphs()) or graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise NotImplementedError("this example supports neither subgraphs nor interrupts")
    start = partial(lp.start_agent, "graph", "", ["work"], labels={"user": user})
    with lp.hold(store, run_id, start=start) as run:
        if text is None and run.state.status == lp.AgentStatus.COMPLETE:
            return
        run.resume()
        state = get_state(run)
        for call in run.pending_tool_calls():
            keys: Any = {"tool_call_id": call.id, "name": call.name, "status": "error"}
            state["messages"].append(lc.ToolMessage(common.INTERRUPTED, **keys))
        if text is not None:
            state["messages"].append(lc.HumanMessage(text))
        config = merge_configs(options.pop("config", None), {"callbacks": [UsageCallback(run)]})
        try:
            # The stream runs each step only when the next state is requested.
            states = graph.stream(state, config, stream_mode="values", **options)
            for state in states:
                if "__interrupt__" in state:
                    raise NotImplementedError("this example does not support interrupts")
                set_state(run, state)
                store.save(run)
        except Exception as error:
            run.fail(error)
            raise
        set_state(run, state)  # A node that edits a message in place causes no new state.
        last_text = lp.entry_text(run.window.region("conversation").entries[-1])
        run.finish(common.format_answer(state.get("structured_response", last_text)))


def build_tool_calling_graph(model: str, tools: list[BaseTool]) -> Any:
    chat_model = ChatOpenAI(model=model).bind_tools(tools)

    def call_model(state: MessagesState) -> dict[str, Any]:
        return {"messages": [chat_model.invoke(state["messages"])]}

    builder = StateGraph(MessagesState)
    builder.add_node("ask", call_model)
    builder.add_node("tools", ToolNode(tools))
    builder.add_edge(START, "ask")
    builder.add_conditional_edges("ask", tools_condition)
    builder.add_edge("tools", "ask")
    return builder.compile()


@tool
def pay(invoice: str) -> str:
    """Pay an invoice."""
    print(f"paid {invoice!r}")
    return "Paid."


def main(runs_dir: str, text: str) -> None:
    store = lp.RunStore(runs_dir)
    say(
        store,
        "chat",
        build_tool_calling_graph(scripted_model.get_model_from_environment(), [pay]),
        text,
    )
    print(store.load_answer("chat"))


if __name__ == "__main__":
    main(*sys.argv[1:])
