"""Code shared by the three framework examples: message mirroring and usage recording."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from prices import compute_cost
from pydantic_core import from_json, to_json

import leviath_persistence as lp

Entry = lp.RegionEntrySnapshot

INTERRUPTED = "[error] Interrupted, and may have run."
DENIED = "[denied]"


def convert_to_json(value: object) -> Any:
    return from_json(to_json(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings"))


def format_answer(output: object) -> str:
    return output if isinstance(output, str) else to_json(output, fallback=str).decode()


def build_turn(calls: Iterable[tuple[str, str, Any]]) -> lp.AssistantTurn:
    tool_calls = [
        lp.SerializedToolCall(id=id_, name=name, arguments=args) for id_, name, args in calls
    ]
    return lp.AssistantTurn(tool_calls=tool_calls)


def build_result(call_id: str, tool_name: str, is_error: bool) -> lp.ToolResult:
    return lp.ToolResult(tool_call_id=call_id, tool_name=tool_name, is_error=is_error)


def build_entry(content: object, kind: Any, metadata: Any, key: str | None = None) -> Entry:
    """The dashboard shows `content`. The framework's message is restored from `metadata`."""
    text = format_answer(content)
    return Entry(
        content=text, tokens=lp.estimate_tokens(text), kind=kind, metadata=metadata, key=key
    )


def get_metadata(run: lp.Agent) -> list[Any]:
    """Return a mutable copy of each message's metadata."""
    return [convert_to_json(entry.metadata) for entry in run.window.region("conversation").entries]


def set_conversation(run: lp.Agent, entries: Iterable[Entry]) -> None:
    """Make the conversation equal to `entries`. An entry with an existing `key` is an edit."""
    region = run.window.region("conversation")
    old_entries = defaultdict[object, deque[Entry]](deque)
    for entry in region.entries:
        old_entries[entry.key or (entry.content, entry.kind)].append(entry)
    new_entries = []
    for entry in entries:
        if matches := old_entries[entry.key or (entry.content, entry.kind)]:
            old = matches.popleft()
            new_entries.append(old if old == entry else old.model_copy(update=dict(entry)))
        else:
            new_entries.append(entry)
            run.totals.tool_calls += len(getattr(entry.kind, "tool_calls", ()))
    region.entries = new_entries


def record_usage(run: lp.Agent, provider: str, model: str, *counts: int) -> None:
    """`counts` are the total input, output, cache read and cache write tokens."""
    inputs, outputs, cached, written = counts
    cost_usd = compute_cost(model, inputs, cached, outputs)
    uncached = inputs - cached - written
    run.record_call(None, provider, model, uncached, outputs, cached, written, cost_usd)


def record_nested_usage(run: lp.Agent, total: Any, recorded: Any) -> None:
    """Record what nested agents have added to the framework's `total`, as one unpriced call."""
    if (inputs := total.input_tokens - recorded.input_tokens) > 0:
        record_usage(run, "", "unknown", inputs, total.output_tokens - recorded.output_tokens, 0, 0)
