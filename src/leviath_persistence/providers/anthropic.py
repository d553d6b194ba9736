"""The Anthropic Messages API."""

from typing import Any

from leviath_persistence.core.agent import Agent
from leviath_persistence.core.text import AssistantEntry
from leviath_persistence.providers.api import Api, CallKeys, ToolUse, Turn, sanitize_name
from leviath_persistence.providers.json_values import (
    Json,
    add_required_keys,
    is_thinking,
    make_mutable_copy,
    normalize_reply,
    reject_reply,
)
from leviath_persistence.providers.media import (
    PDF,
    Content,
    File,
    MediaLimits,
)
from leviath_persistence.providers.recording import REFUSAL, Reply, Response
from leviath_persistence.providers.requests import prepare_request
from leviath_persistence.providers.usage import parse_anthropic_usage
from leviath_persistence.store_base.store import Store

__all__ = ["record", "request"]

_REQUIRED_KEYS: dict[str, Json] = {
    "char_location": {"document_title": None},
    "page_location": {"document_title": None},
    "content_block_location": {"document_title": None},
    "web_search_result_location": {"title": None},
    "search_result_location": {"title": None},
}


def _build_block(chunk: str | File) -> Json:
    if isinstance(chunk, str):
        return {"type": "text", "text": chunk}
    source = {"type": "base64", "media_type": chunk.mime_type, "data": chunk.base64}
    return {"type": "document" if chunk.mime_type == PDF else "image", "source": source}


def _build_message(role: str, blocks: list[Json]) -> list[Json]:
    return [{"role": role, "content": blocks}] if blocks else []


class _Messages(Api):
    name = provider = "anthropic"
    limits = MediaLimits(
        max_image_bytes=3_750_000,
        max_total_bytes=18_000_000,
        files=100,
        max_side=8000,
        max_side_above_20_files=2000,
        errors_are_text=True,
    )
    must_end_with_user = True

    def normalize_call_id(self, call_id: str, is_own: bool) -> str:
        return sanitize_name(call_id)

    def get_call_keys(self, call: Json) -> CallKeys:
        return CallKeys(("id",), ("name",), ("input",))

    def build_user_messages(self, content: Content) -> list[Json]:
        return _build_message("user", [_build_block(chunk) for chunk in content])

    def build_neutral_turn(self, text: str, uses: list[ToolUse]) -> list[Json]:
        blocks = [_build_block(text)] if text else []
        for use in uses:
            arguments = make_mutable_copy(use.arguments)
            blocks.append({"type": "tool_use", "id": use.id, "name": use.name, "input": arguments})
        return _build_message("assistant", blocks)

    def build_verbatim_turn(self, reply: Json, turn: Turn) -> list[Json]:
        metadata = turn.entry.metadata if isinstance(turn.entry.metadata, dict) else {}
        citations = make_mutable_copy(metadata.get("citations", []))
        blocks = []
        for block in reply["content"]:
            if block["type"] == "text":
                count = block.get("citations")
                if type(count) is int:
                    block["citations"] = citations[:count]
                    del citations[:count]
                if not str(block.get("text", "")).strip():
                    continue
            blocks.append(block)
        while blocks and is_thinking(blocks[-1]):  # The API rejects a trailing thinking block.
            blocks.pop()
        return _build_message("assistant", blocks)

    def build_tool_results(self, uses: list[ToolUse]) -> list[Json]:
        blocks = []
        for use in uses:
            content = [_build_block(chunk) for chunk in use.result]
            block: Json = {"type": "tool_result", "tool_use_id": use.id, "content": content}
            if use.is_error:
                block["is_error"] = True
            if use.sent_call and "toolset_name" in use.sent_call:
                block["toolset_name"] = use.sent_call["toolset_name"]
            blocks.append(block)
        return _build_message("user", blocks)


_API = _Messages()


def request(
    agent: Agent, store: Store | None = None, *, model: str | None = None
) -> dict[str, Any]:
    """Return the keywords for `messages.create`: `messages`, `system` if any, and `model` if given.

    `store` supplies attachments; without it, their stand-ins are sent. A trailing assistant turn is
    followed by "Continue.", because some models reject a request that ends with one.
    """
    built_request, keywords = prepare_request(_API, agent, store, model)
    messages: list[Json] = []
    for message in built_request.messages:
        # Add these keys after the checksum, so that thinking stored by 0.3.0 still matches it.
        if message["role"] == "assistant":
            add_required_keys(message["content"], _REQUIRED_KEYS)
        if messages and messages[-1]["role"] == message["role"]:
            messages[-1]["content"] += message["content"]
        else:
            messages.append(message)
    keywords["messages"] = messages
    if built_request.system:
        keywords["system"] = built_request.system
    return keywords


def record(
    agent: Agent, response: Response, now_secs: int | None = None, *, cost_usd: float | None = None
) -> AssistantEntry:
    """Record a `Message` as one model call and one turn, and return the turn.

    A truncated or paused reply is recorded, and then raises `IncompleteReply`. Raises
    `InvalidDocument`, without modifying the agent, if `response` is not a message.
    """
    reply = Reply(_API, response)
    match reply.data:
        case {"model": str(), "content": [*blocks]}:
            reply.record_stop_reason(reply.data, "stop_reason")
        case _:
            reject_reply((), "expected a complete message, with a model and a content list")
    if reply.data.get("stop_reason") == "refusal":
        reply.metadata[REFUSAL] = reply.data.pop("stop_details", None) or True
    for index, block in enumerate(blocks):
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            reject_reply(("content", index), "expected a block with a type")
        if block["type"] == "text":
            # Adjacent text blocks are one passage that citations have split.
            reply.extract_text("content", index, "text")
            _move_citations(block, reply.metadata)
            continue
        reply.separate_texts()
        if block["type"] == "tool_use":
            reply.extract_call(agent.state.iteration, "content", index)
    return reply.record(agent, parse_anthropic_usage(reply.data.get("usage")), now_secs, cost_usd)


def _move_citations(block: Json, metadata: Json) -> None:
    """Move the block's citations to `metadata`, and leave their count in the block."""
    citations = block.get("citations")
    if isinstance(citations, list) and citations:
        metadata.setdefault("citations", []).extend(normalize_reply(citations))
        block["citations"] = len(citations)
