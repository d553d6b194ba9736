"""A chat service that can run in any number of workers. It has no authentication: add your own.

Usage: LEVIATH_RUNS_DIR=runs uvicorn --app-dir docs/examples --workers 2 chat:app

Set DATABASE_URL to store the chats in PostgreSQL, so that several machines can serve them.

Set MODEL, OPENAI_API_KEY and optionally OPENAI_BASE_URL for a real model; the default is a scripted
one. A turn streams JSON Lines: `saved`, then `text` or `approve`, and finally `done`.
"""

import asyncio
import json
import logging
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import dropwhile
from typing import TYPE_CHECKING, Annotated, Any

import scripted_model
from fastapi import FastAPI, HTTPException, Path, Request
from fastapi.responses import JSONResponse, StreamingResponse
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionToolParam
from prices import compute_completion_cost
from pydantic import BaseModel, Field

import leviath_persistence as lp
from leviath_persistence.providers.openai import record, request

if TYPE_CHECKING:
    from leviath_persistence.postgres import PostgresRunStore

Name = Annotated[str, Path(pattern=r"^[a-z0-9]{1,40}$")]
Event = dict[str, Any]
Send = Callable[[Event], None]

INVOICE = {"invoice": {"type": "string"}}
PAY: ChatCompletionToolParam = {
    "type": "function",
    "function": {"name": "pay", "parameters": {"type": "object", "properties": INVOICE}},
}
MODEL = scripted_model.get_model_from_environment()
MAX_ENTRIES = 20
HOLD_TIMEOUT_SECS = 60


def open_store() -> "lp.RunStore | PostgresRunStore":
    if not os.environ.get("DATABASE_URL"):
        return lp.RunStore(lp.default_runs_dir())
    from leviath_persistence.postgres import PostgresRunStore  # Needs the `postgres` extra.

    database_store = PostgresRunStore(os.environ["DATABASE_URL"])
    database_store.create_tables()
    return database_store


app = FastAPI()
client = AsyncOpenAI()
store = open_store()
running_turns: set[asyncio.Task[None]] = set()


class Message(BaseModel):
    text: str = Field(min_length=1)
    id: str | None = Field(default=None, min_length=1, max_length=100)
    """An idempotency key. A retry with the same id adds the message only once."""


class Approval(BaseModel):
    id: str
    """The id from the `approve` event, which binds the decision to the displayed calls."""
    approves: bool


@app.exception_handler(lp.RunNotFound)
def handle_missing_chat(_request: Request, _error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "the chat does not exist"}, 404)


@app.exception_handler(lp.TimedOut)
def handle_busy_chat(_request: Request, _error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "the chat is busy; try again"}, 503)


# Turns


def run_tool(call: lp.SerializedToolCall) -> str:
    match call.name, call.arguments:
        case "pay", {"invoice": str(invoice)}:
            print(f"paid {invoice!r}", flush=True)
            return "Paid."
    return "[error] the only tool is pay(invoice)"


async def save_chat(agent: lp.Agent) -> None:
    await asyncio.to_thread(store.save, agent)


def wait_for_approval(agent: lp.Agent) -> None:
    agent.wait(lp.ToolApproval())
    agent.metadata.labels["approval"] = uuid.uuid4().hex


def get_pending_approval(agent: lp.Agent) -> Event | None:
    """An approval is pending only while the run is waiting, so `resume` consumes it."""
    if agent.state.status != lp.AgentStatus.WAITING:
        return None
    calls = [
        {"name": call.name, "arguments": call.arguments} for call in agent.pending_tool_calls()
    ]
    return {"approve": calls, "id": agent.metadata.labels["approval"]}


def close_pending_calls(agent: lp.Agent) -> None:
    """Add an error result for each call that the user skipped, or that a crash interrupted."""
    was_approval_skipped = get_pending_approval(agent) is not None
    for index, call in enumerate(agent.pending_tool_calls()):
        if was_approval_skipped:
            result = "[denied]"
        elif index == 0:  # Calls run one at a time, and each result is saved.
            result = "[error] This was interrupted, and may have run."
        else:
            result = "[error] This was not run."
        agent.add_tool_result(call.id, call.name, result, is_error=True)


async def add_call_result(agent: lp.Agent, call: lp.SerializedToolCall) -> None:
    try:
        agent.add_tool_result(call.id, call.name, await asyncio.to_thread(run_tool, call))
    except Exception:
        logging.exception("a tool failed")
        agent.add_tool_result(
            call.id, call.name, "[error] This failed, and may have run.", is_error=True
        )


def trim_conversation(agent: lp.Agent) -> None:
    """Evict old entries, but never the last user message. The journal retains all entries."""
    entries = agent.window.region("conversation").entries
    user_indexes = [
        at for at, entry in enumerate(entries) if isinstance(entry.kind, lp.UserMessage)
    ]
    del entries[: min(user_indexes[-1], max(0, len(entries) - MAX_ENTRIES))]


async def call_model(agent: lp.Agent, send: Send) -> None:
    keywords = request(agent, model=MODEL)
    keywords.update(tools=[PAY], stream_options={"include_usage": True})
    try:
        async with client.chat.completions.stream(**keywords) as stream:
            async for event in stream:
                if event.type == "content.delta":
                    send({"text": event.delta})
        reply = stream.current_completion_snapshot
        turn = record(agent, reply, cost_usd=compute_completion_cost(MODEL, reply.usage))
    except Exception as error:
        agent.fail(error)
        raise
    if turn.kind.tool_calls:
        wait_for_approval(agent)
    else:
        agent.finish(lp.entry_text(turn))
    trim_conversation(agent)


async def stream_turn(run_turn: Callable[[Send], Awaitable[Event | None]]) -> StreamingResponse:
    """Run a turn in its own task, so that a client disconnect does not cancel it.

    `run_turn` returns any pending approval, so the client receives it only after it is saved.
    """
    events = asyncio.Queue[Event | None]()

    async def run() -> None:
        try:
            approval = await run_turn(events.put_nowait)
            if approval:
                events.put_nowait(approval)
        finally:
            events.put_nowait(None)

    async def stream_lines(event: Event | None) -> AsyncIterator[str]:
        while event is not None:
            yield json.dumps(event) + "\n"
            event = await events.get()
        await asyncio.wait([task])
        if task.exception():
            logging.error("a turn failed", exc_info=task.exception())
        yield json.dumps({"done": task.exception() is None}) + "\n"

    task = asyncio.create_task(run())
    running_turns.add(task)
    task.add_done_callback(running_turns.discard)
    first_event = await events.get()
    if first_event is None:
        await task  # The turn failed before its first save, so its error becomes the HTTP status.
    return StreamingResponse(stream_lines(first_event), media_type="application/x-ndjson")


def get_message_ids(entries: list[lp.RegionEntrySnapshot]) -> list[str]:
    return [entry.metadata["id"] for entry in entries if isinstance(entry.kind, lp.UserMessage)]


def get_last_message_id(agent: lp.Agent) -> str | None:
    ids = get_message_ids(agent.window.region("conversation").entries)
    return ids[-1] if ids else None


def load_chat_journal(run_id: str) -> lp.Journal:
    journal = store.load_journal(run_id)
    if journal is None:
        raise lp.RunNotFound(run_id)
    return journal


def was_received(run_id: str, message: Message) -> bool:
    """Search the history, because the first attempt may have been evicted from the window."""
    return message.id is not None and message.id in get_message_ids(
        load_chat_journal(run_id).transcript()
    )


@app.post("/{user}/{chat}/messages")
async def send_message(user: Name, chat: Name, message: Message) -> StreamingResponse:
    run_id = f"{user}.{chat}"

    def start() -> lp.Agent:
        return lp.start_agent("chat", "", ["chat"], system="Be brief.", labels={"user": user})

    async def run_turn(send: Send) -> Event | None:
        async with lp.hold(store, run_id, start=start, timeout_secs=HOLD_TIMEOUT_SECS) as agent:
            if "message" not in agent.metadata.labels:
                await save_chat(agent)  # Give a new chat a point to undo to.
            if await asyncio.to_thread(was_received, run_id, message):
                send({"saved": True})
                if message.id != get_last_message_id(agent):
                    return None
                if agent.final_output:
                    send({"text": agent.final_output.content})
                if agent.final_output or get_pending_approval(agent):
                    return get_pending_approval(agent)
                # The first attempt got no reply, so this one continues it.
                close_pending_calls(agent)
                agent.resume()
            else:
                message_id = message.id or uuid.uuid4().hex
                close_pending_calls(agent)
                agent.resume()
                agent.add_user_message(message.text, metadata={"id": message_id})
                # `undo_turn` searches for this label.
                agent.metadata.labels["message"] = message_id
                await save_chat(agent)
                send({"saved": True})
            await call_model(agent, send)
            return get_pending_approval(agent)

    return await stream_turn(run_turn)


@app.post("/{user}/{chat}/approval")
async def approve_calls(user: Name, chat: Name, approval: Approval) -> StreamingResponse:
    async def run_turn(send: Send) -> Event | None:
        async with lp.hold(store, f"{user}.{chat}", timeout_secs=HOLD_TIMEOUT_SECS) as agent:
            pending_approval = get_pending_approval(agent)
            if pending_approval is None or pending_approval["id"] != approval.id:
                raise HTTPException(409, "the approval is no longer pending")
            if not approval.approves:
                close_pending_calls(agent)
            agent.resume()
            await save_chat(agent)  # Consume the approval first, so that no tool runs twice.
            send({"saved": True})
            for call in agent.pending_tool_calls():
                await add_call_result(agent, call)
                await save_chat(agent)
            await call_model(agent, send)
            return get_pending_approval(agent)

    return await stream_turn(run_turn)


# Store calls block, so the remaining endpoints are plain functions, run in FastAPI's thread pool.


@app.post("/{user}/{chat}/undo", status_code=204)
def undo_turn(user: Name, chat: Name) -> None:
    """Rewind to just before the last user message. Costs are not reverted."""
    run_id = f"{user}.{chat}"
    with lp.hold(store, run_id, timeout_secs=HOLD_TIMEOUT_SECS) as agent:
        undone_id = get_last_message_id(agent)
        if undone_id is None:
            raise HTTPException(409, "there is nothing to undo")

        def is_after_message(point: lp.Point) -> bool:
            return point.meta.metadata.get("message") == undone_id

        points = load_chat_journal(run_id).points(reverse=True)
        later_points = dropwhile(lambda point: not is_after_message(point), points)
        before = next(dropwhile(is_after_message, later_points), None)
        if before is None:
            raise HTTPException(409, "the history before that message has been erased")
        agent.rewind(before)
        if agent.state.status == lp.AgentStatus.WAITING:
            wait_for_approval(agent)  # The old approval must remain consumed.


@app.get("/{user}/{chat}")
def get_conversation(user: Name, chat: Name) -> dict[str, Any]:
    """Return the current branch of the conversation, including evicted entries."""
    run_id = f"{user}.{chat}"
    agent = lp.restore_agent(store.load(run_id))
    entries = load_chat_journal(run_id).transcript(undone=False)
    return {
        "messages": [{"kind": entry.kind.type, "text": lp.entry_text(entry)} for entry in entries],
        "approval": get_pending_approval(agent),
        "cost_usd": agent.totals.cost_usd,
    }


@app.get("/{user}")
def list_chats(user: Name, after: str | None = None) -> dict[str, Any]:
    page = store.list_runs(labels={"user": user}, order="activity", limit=20, after=after)
    chats = [{"chat": run.run_id.partition(".")[2], "status": run.status} for run in page.runs]
    return {"chats": chats, "next": page.next_cursor}
