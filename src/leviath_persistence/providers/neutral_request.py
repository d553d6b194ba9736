"""The provider-neutral form of a request.

As in Leviath, sliding windows become the messages, other regions become the system text, and an
unpaired tool call or result is omitted. The task is the first message.
"""

from collections.abc import Iterable
from typing import NamedTuple

from leviath_persistence.core.agent import CONVERSATION, SYSTEM, Agent
from leviath_persistence.core.tool_calls import ToolCallPair, pair_calls
from leviath_persistence.models.generated import (
    AssistantTurn,
    RegionEntrySnapshot,
    RegionSnapshot,
    Text,
    ToolResult,
    UserMessage,
)
from leviath_persistence.providers.api import ToolUse, Turn, sanitize_name
from leviath_persistence.providers.media import Content, File, Media, to_text

_MAX_TOOL_NAME_LENGTH = 64

IS_SENT_AS_USER_MESSAGE: dict[type, bool] = {
    Text: True,
    UserMessage: True,
    AssistantTurn: False,
    ToolResult: False,
}
"""Whether each entry kind in the conversation is sent as a user message."""


class NeutralRequest(NamedTuple):
    system: str
    messages: list[Content | Turn]
    """Each item is an assistant `Turn` or the content of a user message."""


def build_neutral_request(agent: Agent, media: Media) -> NeutralRequest:
    task = agent.metadata.task
    regions = [region.snapshot() for region in agent.window.regions]
    pairs = pair_calls(region.entries for region in regions)
    # A result is sent with its call, whichever region it is stored in.
    result_ids = {id(pair.result) for turn in pairs.values() for pair in turn}
    system_regions = (region for region in regions if not _is_message_region(region))
    system, system_files = _build_system_text(system_regions, task, result_ids, media)

    messages: list[Content | Turn] = []
    for region_index, region in enumerate(regions):
        if not _is_message_region(region):
            continue
        for entry_index, entry in enumerate(region.entries):
            if isinstance(entry.kind, AssistantTurn):
                turn_pairs = pairs.get((region_index, entry_index), [])
                messages.append(Turn(entry, [_build_tool_use(pair, media) for pair in turn_pairs]))
            elif IS_SENT_AS_USER_MESSAGE[type(entry.kind)]:
                content = media.get_content(entry)
                is_task_repeat = content == [task] and not messages
                if content and not is_task_repeat:
                    messages.append(content)

    # System text cannot contain files, so they are sent with the task.
    first_message: Content = [task, *system_files] if task.strip() else [*system_files]
    if not first_message and (not messages or isinstance(messages[0], Turn)):
        first_message = ["Begin."]
    return NeutralRequest(system, [first_message, *messages] if first_message else messages)


def _is_message_region(region: RegionSnapshot) -> bool:
    return region.kind == "sliding_window" or region.name == CONVERSATION


def _build_system_text(
    regions: Iterable[RegionSnapshot], task: str, result_ids: set[int], media: Media
) -> tuple[str, list[File]]:
    sections = []
    files = []
    for region in regions:
        lines = []
        for entry in region.entries:
            if id(entry) in result_ids:
                continue
            content = media.get_content(entry)
            files += [chunk for chunk in content if isinstance(chunk, File)]
            text = to_text(content)
            if text and (text != task or region.name == SYSTEM):
                lines.append(_format_label(entry) + text)
        if lines and region.name != SYSTEM:
            lines.insert(0, f"## {region.name}")
        if lines:
            sections.append("\n".join(lines))
    return "\n\n".join(sections), files


def _format_label(entry: RegionEntrySnapshot) -> str:
    match entry.metadata:
        case {"checklist_id": item, **keys}:
            mark = "x" if keys.get("checklist_done") else " "
            return f"[{mark}] {item}. "
    return "" if entry.key is None else f"{entry.key}: "


def _build_tool_use(pair: ToolCallPair, media: Media) -> ToolUse | None:
    result = pair.result
    if result is None or not isinstance(result.kind, ToolResult):
        return None
    content = media.get_content(result, result.kind.is_error) or ["(no output)"]
    name = sanitize_name(pair.call.name)[:_MAX_TOOL_NAME_LENGTH] or "unnamed"
    return ToolUse(pair.call.id, name, pair.call, content, result.kind.is_error)
