"""Reconstruction of a reply from its entry.

The entry holds the text and the tool calls. Its `reasoning` holds the *reply template*: the rest of
the reply, with numeric placeholders for those values.
"""

import json
from typing import Any, NamedTuple

from pydantic_core import from_json

from leviath_persistence.core.text import entry_text
from leviath_persistence.models.generated import AssistantTurn, KeptReply, RegionEntrySnapshot
from leviath_persistence.providers.api import Api, ToolUse, Turn
from leviath_persistence.providers.json_values import (
    Json,
    JsonPath,
    get_at_path,
    is_reasoning,
    make_mutable_copy,
    set_at_path,
)

JSON_STYLES = tuple(
    json.JSONEncoder(ensure_ascii=is_ascii, **layout).encode
    for layout in ({"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 4})
    for is_ascii in (False, True)
)
"""The JSON formats that models use for arguments. Files store the index, so only append."""


class ReplyTemplate(NamedTuple):
    layout: KeptReply
    """The locations of the placeholders."""
    reply: Json


class TemplateParser:
    """Parses the reply templates of one request."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._plain_templates: dict[tuple[str, str | None], ReplyTemplate] = {}

    def parse(self, entry: RegionEntrySnapshot) -> ReplyTemplate | None:
        """Return the entry's reply template, or None unless `record` stored one for this API."""
        if not entry.reasoning:
            return None
        api = self._api
        try:
            match from_json(entry.reasoning):
                case {"api": api.name, "is_plain": True, "model": str(model)} as layout:
                    return self._get_plain_template(model, layout.get("asked_model"))
                case {"api": api.name, "reply": dict(reply), **rest}:
                    return ReplyTemplate(KeptReply.model_validate(rest | {"api": api.name}), reply)
                case {"anthropic": list(blocks)} if api.name == "anthropic":
                    return _convert_block_list(blocks)
                case {"openai": dict(keys)} if api.name == "openai":
                    return _convert_reasoning_keys(keys, entry)
        except (ValueError, TypeError):
            pass  # It is another program's token, in another format.
        return None

    def _get_plain_template(self, model: str, asked_model: str | None) -> ReplyTemplate:
        """A plain turn needs only its model's names, so all such turns share one layout."""
        key = model, asked_model
        if key not in self._plain_templates:
            api_name = self._api.name
            layout = KeptReply(api=api_name, model=model, asked_model=asked_model, is_plain=True)
            self._plain_templates[key] = ReplyTemplate(layout, {})
        return self._plain_templates[key]


def fill_placeholders(template: ReplyTemplate, turn: Turn, api: Api) -> bool:
    """Fill `template.reply` in place. Return False if the entry was edited and no longer fits."""
    layout, reply = template
    text = entry_text(turn.entry)
    text_length = layout.texts[-1][1] if layout.texts else 0
    # The calls of a refused or incomplete reply are not in its entry.
    uses = turn.uses or [None] * len(layout.calls)
    if len(text) != text_length or len(uses) != len(layout.calls):
        return False
    try:
        for start, end, *path in layout.texts:
            set_at_path(reply, tuple(path), text[int(start) : int(end)])
        _fill_calls(reply, [tuple(path) for path in layout.calls], uses, api)
    except (LookupError, TypeError, ValueError, AttributeError):
        return False
    return True


def _fill_calls(reply: Json, paths: list[JsonPath], uses: list[ToolUse | None], api: Api) -> None:
    sent = set()
    omitted = set()
    for path, use in zip(paths, uses, strict=True):
        if use is None:
            omitted.add(path[-1])
        else:
            sent.add(path[-1])
            _fill_call(get_at_path(reply, path), use, api)
    if omitted:
        items = get_at_path(
            reply, paths[0][:-1]
        )  # Every API has all of a reply's calls in one list.
        items[:] = _remove_calls(items, omitted, sent)


def _remove_calls(items: list[Any], omitted: set[str | int], sent: set[str | int]) -> list[Any]:
    """Remove omitted calls, and the reasoning before them unless an adjacent call is sent."""
    remaining = []
    calls = omitted | sent
    for item_index, item in enumerate(items):
        if item_index not in omitted:
            remaining.append(item)
        elif item_index + 1 not in calls:
            while remaining and is_reasoning(remaining[-1]):
                remaining.pop()
    return remaining


def _fill_call(call: Json, use: ToolUse, api: Api) -> None:
    keys = api.get_call_keys(call)
    set_at_path(call, keys.id, use.id)
    set_at_path(call, keys.name, use.name)
    if keys.signature:
        set_at_path(call, keys.signature, use.call.thought_signature)
    if keys.is_free_text:
        set_at_path(call, keys.arguments, use.call.arguments)
    elif keys.is_json_text:
        set_at_path(call, keys.arguments, _format_arguments(use, get_at_path(call, keys.arguments)))
    else:
        set_at_path(call, keys.arguments, make_mutable_copy(use.arguments))
    use.sent_call = call


def _format_arguments(use: ToolUse, style: object) -> str:
    """Format the arguments.

    `style` is an index into `JSON_STYLES`, or the model's verbatim text.
    """
    if isinstance(style, str) and from_json(style) == use.arguments:
        return style
    return JSON_STYLES[style if type(style) is int else 0](use.arguments)


# Converters for the two formats of `reasoning` that version 0.2.0 wrote.


def _convert_block_list(blocks: list[Any]) -> ReplyTemplate:
    texts = []
    calls = []
    start = 0
    for index, block in enumerate(blocks):
        match block:
            case {"type": "text", "length": int(length)}:
                texts.append((start, start + length, "content", index, "text"))
                start += length
                del block["length"]
            case {"type": "tool_use"}:
                calls.append(("content", index))
                block |= {"name": 0, "input": 0}
    return ReplyTemplate(KeptReply(api="anthropic", texts=texts, calls=calls), {"content": blocks})


def _convert_reasoning_keys(keys: Json, entry: RegionEntrySnapshot) -> ReplyTemplate:
    calls = []
    for tool_call in entry.kind.tool_calls if isinstance(entry.kind, AssistantTurn) else ():
        call: Json = {"id": 0, "type": "function", "function": {"name": 0, "arguments": 0}}
        if tool_call.thought_signature:
            call["extra_content"] = {"google": {"thought_signature": 0}}
        calls.append(call)
    message = {"role": "assistant", **keys, "tool_calls": calls}
    path = "choices", 0, "message"
    length = len(entry_text(entry))
    layout = KeptReply(
        api="openai",
        texts=[(0, length, *path, "content")] if length else [],
        calls=[(*path, "tool_calls", index) for index in range(len(calls))],
    )
    return ReplyTemplate(layout, {"choices": [{"message": message}]})
