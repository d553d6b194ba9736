"""Rendering of entries and tool calls."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json

from leviath_persistence.cli import output
from leviath_persistence.cli.output import escape_block, escape_line
from leviath_persistence.core.text import TAINT_RANK, entry_text
from leviath_persistence.models.generated import (
    AssistantTurn,
    ContextSnapshot,
    RegionEntrySnapshot,
    SerializedToolCall,
    TaintLevel,
    ToolResult,
    UserMessage,
)

# Leviath never sets `is_error`. It prefixes the result with one of these instead.
_NO_EFFECT_PREFIXES = "[error]", "[denied]", "[unavailable]", "[blocked]"
_MAIN_ARGUMENTS = "prompt", "question", "command"


class TranscriptEntry(NamedTuple):
    entry: RegionEntrySnapshot
    is_undone: bool = False

    def to_json_data(self) -> dict[str, Any]:
        keys = self.entry.model_dump(mode="json")
        return keys | {"undone": True} if self.is_undone else keys


def had_no_effect(result: RegionEntrySnapshot) -> bool:
    if not isinstance(result.kind, ToolResult):
        return False
    return result.kind.is_error or entry_text(result).startswith(_NO_EFFECT_PREFIXES)


def format_tool_call(call: SerializedToolCall) -> str:
    """Format a call without omitting any argument, because a user may approve it."""
    arguments = call.arguments
    if isinstance(arguments, dict) and len(arguments) == 1:
        ((key, value),) = arguments.items()
        if key in _MAIN_ARGUMENTS and isinstance(value, str):
            return f"{call.name}: {value}"
    return f"{call.name}: {to_json(arguments).decode()}"


def _get_heading_and_style(entry: RegionEntrySnapshot) -> tuple[str, str]:
    match entry.kind:
        case UserMessage():
            return "user", "green"
        case AssistantTurn():
            return "assistant", "cyan"
        case ToolResult(tool_name=tool, tool_call_id=call_id, is_error=True):
            return f"error from {tool} [{call_id}]", "red"
        case ToolResult(tool_name=tool, tool_call_id=call_id) if had_no_effect(entry):
            return f"result of {tool} [{call_id}] (no effect)", "red"
        case ToolResult(tool_name=tool, tool_call_id=call_id):
            return f"result of {tool} [{call_id}]", "yellow"
    return entry.kind.type.lower(), "dim"


def _render_entry(entry: RegionEntrySnapshot, is_undone: bool = False) -> Iterator[output.Line]:
    heading, style = _get_heading_and_style(entry)
    if entry.key is not None:
        heading += f" (key {entry.key})"
    if TAINT_RANK[entry.taint] > TAINT_RANK[TaintLevel.INTERNAL]:
        heading += f" ({entry.taint.lower()})"
    if is_undone:
        heading += " (undone)"
    yield [(f"  {escape_line(heading)}", style)]
    # The indent prevents a run's text from imitating a heading.
    text = entry_text(entry)
    if text:
        yield [(escape_block(text, "    "), "")]
    for call in entry.kind.tool_calls if isinstance(entry.kind, AssistantTurn) else ():
        arguments = to_json(call.arguments).decode()
        yield [
            (escape_line(f"  calls {call.name} [{call.id}] "), "yellow"),
            (escape_line(arguments), ""),
        ]


def _render_conversation(context: ContextSnapshot) -> Iterator[output.Line]:
    for region in context.regions:
        if region.entries:
            heading = f"{region.name} ({region.kind}, {region.current_tokens} tokens)"
            yield [(escape_line(heading), "bold")]
            for entry in region.entries:
                yield from _render_entry(entry)
            yield []


def print_context(context: ContextSnapshot) -> None:
    output.print_lines(output.create_console(), _render_conversation(context))


def print_transcript(transcript: Iterable[TranscriptEntry]) -> None:
    output.print_lines(
        output.create_console(),
        (line for transcript_entry in transcript for line in _render_entry(*transcript_entry)),
    )
