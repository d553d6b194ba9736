"""One chat turn from load to save, in this package and in LangGraph.

Both sides load the conversation, add a question, build an OpenAI request, add the reply, evict the
oldest turn and save. Model latency is excluded.
"""

import itertools
import random
import string

from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    convert_to_openai_messages,
)
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, MessagesState, StateGraph

import leviath_persistence as lp

EARLIER_TURNS = 150
"""Enough turns to fill the window."""


_WORDS = [
    "".join(random.Random(index).choices(string.ascii_lowercase, k=2 + index % 7))
    for index in range(5_000)
]


def build_text(seed, word_count):
    """Return varied text, which compresses like prose and not like a repeated phrase."""
    return " ".join(random.Random(seed).choices(_WORDS, k=word_count))


def build_question(number):
    return build_text(-number, 32)


def build_completion(number):
    message = {"role": "assistant", "content": build_text(number, 116)}
    return {
        "id": f"chatcmpl-{number}",
        "model": "big-1",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1200, "completion_tokens": 180, "total_tokens": 1380},
    }


def create_store_chat(open_store, max_entries, workers=2):
    """Return a function that runs the next turn. Workers alternate, each with its own store."""
    stores = [open_store() for _ in range(workers)]
    numbers = itertools.count()

    def run_turn():
        number = next(numbers)
        store = stores[number % workers]
        with lp.hold(store, "run", start=lambda: lp.start_agent("chat", "", ["chat"])) as agent:
            agent.resume()
            agent.add_user_message(build_question(number))
            lp.providers.openai.request(agent, model="big-1")
            reply = lp.providers.openai.record(agent, build_completion(number), cost_usd=0.004)
            del agent.window.region("conversation").entries[:-max_entries]
            agent.finish(reply.content)

    for _ in range(EARLIER_TURNS):
        run_turn()
    return run_turn


def to_message(reply):
    text = reply["choices"][0]["message"]["content"]
    details = {"model_name": reply["model"], "token_usage": reply["usage"]}
    return AIMessage(text, id=reply["id"], response_metadata=details)


def create_graph_chat(saver, max_entries):
    """The equivalent single-node graph, with LangGraph's default settings."""
    numbers, question_numbers = itertools.count(), itertools.count()

    def answer_question(state):
        messages = state["messages"]
        convert_to_openai_messages(messages)
        too_old = messages[: -(max_entries - 1)]
        removals = [RemoveMessage(id=message.id) for message in too_old]
        return {"messages": [*removals, to_message(build_completion(next(numbers)))]}

    graph = StateGraph(MessagesState).add_node("answer", answer_question).add_edge(START, "answer")
    chat = graph.compile(checkpointer=saver)

    def run_turn():
        question = HumanMessage(build_question(next(question_numbers)))
        chat.invoke({"messages": [question]}, {"configurable": {"thread_id": "run"}})

    for _ in range(EARLIER_TURNS):
        run_turn()
    return run_turn


def create_checkpointer_chat(saver, max_entries):
    """The equivalent with only the checkpointer."""
    numbers = itertools.count()
    thread = {"configurable": {"thread_id": "run", "checkpoint_ns": ""}}

    def run_turn():
        number = next(numbers)
        saved = saver.get_tuple(thread)
        messages = saved.checkpoint["channel_values"]["messages"] if saved else []
        messages.append(HumanMessage(build_question(number)))
        convert_to_openai_messages(messages)
        messages.append(to_message(build_completion(number)))
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"messages": messages[-max_entries:]}
        saver.put(thread, checkpoint, {"source": "loop", "step": number}, {})

    for _ in range(EARLIER_TURNS):
        run_turn()
    return run_turn
