"""Saving the runs of the OpenAI Agents SDK, with handoffs and approvals. Needs `openai-agents`.

Usage: with_agents_sdk.py RUNS_DIR MESSAGE

The run is the SDK's `Session`, and each of its agents is a stage. A reply with calls is also saved
before its tools run. So after a kill no tool runs twice: the model is told that the call may have
run. docs/frameworks.md lists the limits.
"""

import asyncio
import json
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

import agents
import framework_run as common
import scripted_model
from agents.models import get_default_model

import leviath_persistence as lp
from leviath_persistence.providers.responses import request

SdkAgent = agents.Agent[Any]
Team = list[SdkAgent]


def convert_item(item: Any, tool_names: dict[str, str]) -> lp.RegionEntrySnapshot:
    kind: lp.EntryKind = lp.UserMessage() if item.get("role") == "user" else common.build_turn([])
    call_id = item.get("call_id")
    if call_id and item["type"].endswith("_output"):
        is_error = item.get("output") in (common.DENIED, common.INTERRUPTED)
        kind = common.build_result(call_id, tool_names.get(call_id, ""), is_error)
    elif call_id and item["type"].endswith("_call"):
        tool_names[call_id] = item.get("name", item["type"])
        arguments = item.get("arguments", item.get("action"))
        with suppress(TypeError, ValueError):
            arguments = json.loads(arguments)
        kind = common.build_turn([(call_id, tool_names[call_id], arguments)])
    content = item.get("content") or item.get("output") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if "text" in part)
    return common.build_entry(content, kind, {"agents_sdk": item})


class RunSession(agents.RunHooks[Any]):
    """Both the SDK's `Session` and its hooks, for one turn."""

    session_settings: agents.SessionSettings | None = None

    def __init__(self, store: lp.RunStore, run: lp.Agent, options: dict[str, Any]) -> None:
        self.store = store
        self.run = run
        self.options = options
        self.session_id = run.metadata.run_id
        self.recorded_usage = agents.Usage()
        self.total_usage = agents.Usage()
        self.items: list[Any] = [
            (keys or {}).get("agents_sdk") for keys in common.get_metadata(run)
        ]
        if None in self.items:  # Another program has written the conversation.
            self.items = request(run, store)["input"]
        self.in_flight: list[Any] = []
        """The current step's calls and results, until the SDK adds them to the session."""

    async def save(self) -> None:
        tool_names: dict[str, str] = {}
        items = common.convert_to_json(self.items + self.in_flight)
        common.set_conversation(self.run, [convert_item(item, tool_names) for item in items])
        # The snapshot is taken here, since other tools may change the run while it is written.
        snapshot = lp.snapshot_agent(self.run, int(time.time()))
        await asyncio.to_thread(self.store.save, snapshot)

    def close_pending_calls(self, output: str) -> None:
        for call in self.run.pending_tool_calls():
            index = [item.get("call_id") for item in self.items].index(call.id)
            item = self.items[index]
            if item["type"] == "function_call":
                result = {"type": "function_call_output", "call_id": call.id, "output": output}
                self.items.append(result)
            else:  # A shell or computer call has no error output type.
                self.items[index] = {"role": "developer", "content": f"{output} {item}"}

    async def get_items(self, limit: int | None = None) -> list[Any]:
        return self.items[0 if limit is None else max(0, len(self.items) - limit) :]

    async def add_items(self, items: list[Any]) -> None:
        self.items += common.convert_to_json(items)
        if any("call_id" in item for item in items):
            self.in_flight = []
        await self.save()

    async def pop_item(self) -> Any:
        return self.items.pop() if self.items else None

    async def clear_session(self) -> None:
        self.items = []

    async def on_agent_start(self, context: Any, agent: SdkAgent) -> None:
        names = [record.name for record in self.run.ledger.records]
        if agent.name not in names:
            self.run.ledger.records.append(lp.StageLedger([*names, agent.name]).records[-1])
        if agent.name != self.run.state.current_stage:
            self.run.enter_stage(agent.name)

    async def on_llm_end(self, context: Any, agent: SdkAgent, response: Any) -> None:
        self.total_usage = context.usage
        self.recorded_usage.add(used := response.usage)
        model = getattr(self.options.get("run_config"), "model", None) or agent.model
        name = getattr(model, "model", model or get_default_model())
        counts = used.input_tokens, used.output_tokens, used.input_tokens_details.cached_tokens, 0
        common.record_usage(
            self.run, "openai", name if isinstance(name, str) else "unknown", *counts
        )
        items = response.to_input_items()
        self.in_flight = items if any("call_id" in item for item in items) else []
        await self.save()

    async def on_tool_end(self, context: Any, agent: SdkAgent, tool: Any, result: object) -> None:
        if call := getattr(context, "tool_call", None):
            self.in_flight.append(agents.ItemHelpers.tool_call_output_item(call, result))
            await self.save()

    async def run_turn(self, agent: SdkAgent, run_input: Any) -> None:
        self.run.resume()
        await self.save()  # Consume an approval before its tool runs.
        try:
            result = await agents.Runner.run(
                agent, run_input, session=self, hooks=self, **self.options
            )
            self.total_usage = result.context_wrapper.usage
            self.in_flight = []
            if result.interruptions:
                state = result.to_state().to_string().encode()
                self.run.metadata.labels["approval"] = self.store.write_blob(self.session_id, state)
                self.run.wait(lp.ToolApproval())
            else:
                self.run.finish(common.format_answer(result.final_output))
        except Exception as error:
            if run_data := getattr(error, "run_data", None):
                self.total_usage = run_data.context_wrapper.usage
            if type(error).__name__.endswith("GuardrailTripwireTriggered"):
                self.in_flight = []
            self.run.fail(error)
            raise
        finally:
            common.record_nested_usage(self.run, self.total_usage, self.recorded_usage)
            await self.save()


async def say(
    store: lp.RunStore,
    run_id: str,
    team: Team,
    text: str | None,
    user: str = "local",
    **options: Any,
) -> lp.Agent:
    """Run a turn, or without `text` resume one. `options` go to `Runner.run`."""
    start = partial(lp.start_agent, "support", "", [team[0].name], labels={"user": user})
    async with lp.hold(store, run_id, start=start) as run:
        if text is not None or run.state.status not in ("complete", "waiting"):
            session = RunSession(store, run, options)
            was_waiting = run.metadata.labels.pop("approval", None)
            session.close_pending_calls(common.DENIED if was_waiting else common.INTERRUPTED)
            targets = [target for member in team for target in member.handoffs]
            by_name = {
                agent.name: agent for agent in (*targets, *team) if isinstance(agent, agents.Agent)
            }
            await session.run_turn(by_name.get(run.state.current_stage, team[0]), text or [])
    return run


async def load_paused_state(store: lp.RunStore, run: lp.Agent, team: Team) -> Any:
    """Return the paused state. Its interruptions may be inside an agent that is used as a tool."""
    saved_state = store.read_blob(run.metadata.run_id, run.metadata.labels["approval"])
    return await agents.RunState.from_string(team[0], saved_state.decode())


async def approve(
    store: lp.RunStore, run_id: str, team: Team, approval_id: str, approves: bool, **options: Any
) -> lp.Agent:
    """`approval_id` is the label `approval` of the run, as it was shown to the user."""
    async with lp.hold(store, run_id) as run:
        if run.metadata.labels.get("approval") != approval_id:
            raise ValueError("approval_id is no longer pending")
        state = await load_paused_state(store, run, team)
        session = RunSession(store, run, options)
        paused_usage = state.to_json()["context"]["usage"]  # The SDK's total continues from this.
        session.recorded_usage.input_tokens = paused_usage["input_tokens"]
        session.recorded_usage.output_tokens = paused_usage["output_tokens"]
        for call in state.get_interruptions():
            if approves:
                state.approve(call)
            else:
                state.reject(call)
            if not run.pending_tool_calls():  # The SDK withholds calls from a guarded session.
                session.in_flight.append(call.raw_item.model_dump(exclude_unset=True))
        del run.metadata.labels["approval"]
        await session.run_turn(team[0], state)
    return run


@agents.function_tool(needs_approval=True)
def pay(invoice: str) -> str:
    """Pay an invoice."""
    print(f"paid {invoice!r}")
    return "Paid."


async def main(runs_dir: str, text: str) -> None:
    agents.set_tracing_disabled(True)
    team = [SdkAgent("billing", model=scripted_model.get_model_from_environment(), tools=[pay])]
    store = lp.RunStore(runs_dir)
    run = await say(store, "chat", team, text)
    while run.state.status == lp.AgentStatus.WAITING:
        state = await load_paused_state(store, run, team)
        calls = [(call.name, call.arguments) for call in state.get_interruptions()]
        approves = input(f"Run {calls}? [y/N] ") == "y"
        run = await approve(store, "chat", team, run.metadata.labels["approval"], approves)
    print(store.load_answer("chat"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
