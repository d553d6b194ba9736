"""Saving the runs of a pydantic-ai agent. Needs `pydantic-ai-slim[openai]`.

Usage: with_pydantic_ai.py RUNS_DIR MESSAGE

The run replaces your own `message_history`, and is saved before each node runs. So after a kill no
tool runs twice: the model is told that the call may have run. docs/frameworks.md lists the limits.
"""

import asyncio
import sys
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import framework_run as common
import pydantic_ai as ai
import scripted_model
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

import leviath_persistence as lp


def convert_message(message: ai.ModelMessage) -> Iterator[lp.RegionEntrySnapshot]:
    """A response is one entry, and a request is one entry for each part."""
    (dumped,) = ai.ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=str)
    if isinstance(message, ai.ModelResponse):
        calls = [
            (call.tool_call_id, call.tool_name, call.args_as_dict()) for call in message.tool_calls
        ]
        yield common.build_entry(
            message.text or "",
            common.build_turn(calls),
            {"pydantic_ai": [dumped]},
            dumped["timestamp"],
        )
        return
    for index, part in enumerate(dumped["parts"]):
        kind: lp.EntryKind = lp.UserMessage() if part["part_kind"] == "user-prompt" else lp.Text()
        if part.get("tool_name"):
            is_error = part.get("outcome") != "success"
            kind = common.build_result(part["tool_call_id"], part["tool_name"], is_error)
        metadata = {"pydantic_ai": [dumped | {"parts": [part]}], "part_index": index}
        yield common.build_entry(part.get("content", ""), kind, metadata, part.get("timestamp"))


def get_messages(run: lp.Agent) -> list[ai.ModelMessage]:
    dumped: list[Any] = []
    for metadata in common.get_metadata(run):
        if metadata.get("part_index") and dumped and dumped[-1]["kind"] == "request":
            dumped[-1]["parts"] += metadata["pydantic_ai"][0]["parts"]
        else:
            dumped += metadata["pydantic_ai"]
    return ai.ModelMessagesTypeAdapter.validate_python(dumped)


def set_messages(run: lp.Agent, messages: list[ai.ModelMessage]) -> None:
    common.set_conversation(
        run, [entry for message in messages for entry in convert_message(message)]
    )


@dataclass
class RunSaver(AbstractCapability[Any]):
    store: lp.RunStore
    run: lp.Agent
    recorded_usage: ai.RunUsage

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # It must see a response that is rejected.

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        used = response.usage
        self.recorded_usage.incr(used)
        names = response.provider_name or "", response.model_name or ""
        cache_counts = used.cache_read_tokens, used.cache_write_tokens
        common.record_usage(self.run, *names, used.input_tokens, used.output_tokens, *cache_counts)
        return response

    async def before_node_run(self, ctx: Any, *, node: Any) -> Any:
        if ai.Agent.is_model_request_node(node):  # Its request is not in the history yet.
            set_messages(self.run, [*ctx.messages, node.request])
        elif ai.Agent.is_call_tools_node(node):
            set_messages(self.run, ctx.messages)
        await asyncio.to_thread(self.store.save, self.run)
        return node


async def say(
    store: lp.RunStore,
    run_id: str,
    agent: Any,
    text: str | None,
    user: str = "local",
    **options: Any,
) -> Any:
    """Run a turn, or without `text` resume one, and return its output. `options` go to `run`."""
    start = partial(lp.start_agent, "clerk", "", ["work"], labels={"user": user})
    async with lp.hold(store, run_id, start=start) as run:
        is_waiting = run.state.status == lp.AgentStatus.WAITING
        has_results = "deferred_tool_results" in options
        if has_results and not is_waiting:
            raise ValueError(f"run {run_id!r} has no deferred calls; they may have been answered")
        if text is None and not has_results and run.state.status in ("complete", "waiting"):
            return None
        messages = get_messages(run)
        for call in () if has_results else run.pending_tool_calls():
            part = ai.ToolReturnPart(
                call.name, common.DENIED if is_waiting else common.INTERRUPTED, call.id
            )
            messages.append(ai.ModelRequest([replace(part, outcome="interrupted")]))
        run.resume()
        saver = RunSaver(store, run, deepcopy(options.setdefault("usage", ai.RunUsage())))
        options["capabilities"] = [*options.get("capabilities", ()), saver]
        old_call_count = run.totals.tool_calls
        try:
            result = await agent.run(text, message_history=messages, **options)
        except Exception as error:
            # A guardrail may have rejected the prompt or the reply, which must not be sent again.
            has_called_tools = has_results or run.totals.tool_calls > old_call_count
            if not (has_called_tools or isinstance(error, ai.ModelAPIError)):
                set_messages(run, messages)
            run.fail(error)
            raise
        finally:
            common.record_nested_usage(run, options["usage"], saver.recorded_usage)
        set_messages(run, result.all_messages())
        if isinstance(result.output, ai.DeferredToolRequests):
            run.wait(lp.ToolApproval())
        else:
            run.finish(common.format_answer(result.output))
        return result.output


def pay(invoice: str) -> str:
    """Pay an invoice."""
    print(f"paid {invoice!r}")
    return "Paid."


async def main(runs_dir: str, text: str) -> None:
    assistant = ai.Agent(f"openai-chat:{scripted_model.get_model_from_environment()}", tools=[pay])
    store = lp.RunStore(runs_dir)
    await say(store, "chat", assistant, text)
    print(store.load_answer("chat"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
