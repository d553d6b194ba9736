"""The OpenAI Responses API, used statelessly: each request contains the entire input."""

from typing import Any

from leviath_persistence.core.agent import Agent
from leviath_persistence.core.text import AssistantEntry
from leviath_persistence.providers.api import Api, CallKeys, ToolUse, Turn
from leviath_persistence.providers.json_values import (
    Json,
    add_required_keys,
    is_reasoning,
    normalize_reply,
    reject_reply,
)
from leviath_persistence.providers.media import (
    OPENAI_LIMITS,
    PDF,
    Content,
    File,
    to_text,
)
from leviath_persistence.providers.recording import REFUSAL, Reply, Response, is_successful_stop
from leviath_persistence.providers.requests import INCOMPLETE, prepare_request
from leviath_persistence.providers.usage import parse_openai_usage
from leviath_persistence.store_base.store import Store

__all__ = ["record", "request"]

_MAX_ID_LENGTH = 64
_CALLS = "function_call", "custom_tool_call"
_ECHOED_REQUEST_KEYS = "instructions", "tools"
_REQUIRED_KEYS: dict[str, Json] = {
    "code_interpreter_call": {"code": None, "outputs": None},
    "double_click": {"keys": None},
    "function": {"parameters": None, "strict": None},
    "image_generation_call": {"result": None},
    "image_result": {"caption": None, "thumbnail_url": None},
    "output_text": {"annotations": []},
    "reasoning": {"summary": []},
}


def _build_part(chunk: str | File) -> Json:
    if isinstance(chunk, str):
        return {"type": "input_text", "text": chunk}
    if chunk.mime_type == PDF:
        return {"type": "input_file", "filename": chunk.name, "file_data": chunk.data_url}
    return {"type": "input_image", "image_url": chunk.data_url, "detail": "auto"}


def _build_content(content: Content) -> str | list[Json]:
    if all(isinstance(chunk, str) for chunk in content):
        return to_text(content)
    return [_build_part(chunk) for chunk in content]


def _is_replayable(items: list[Json]) -> bool:
    answered = [item.get("call_id") for item in items if item["type"].endswith("_output")]
    for item in items:
        kind = item["type"]
        if kind == "reasoning" and not (item.get("encrypted_content") or item.get("content")):
            return False  # It only references server-side state.
        if kind.endswith("_call") and kind not in _CALLS:
            if item.get("call_id") not in (None, *answered):
                return False  # A computer or shell call requires a special output type.
    return True


class _Responses(Api):
    name = "responses"
    provider = "openai"
    limits = OPENAI_LIMITS

    def normalize_call_id(self, call_id: str, is_own: bool) -> str:
        return call_id if is_own or len(call_id) <= _MAX_ID_LENGTH else ""

    def get_call_keys(self, call: Json) -> CallKeys:
        if call["type"] == "custom_tool_call":
            return CallKeys(("call_id",), ("name",), ("input",), is_free_text=True)
        return CallKeys(("call_id",), ("name",), ("arguments",), is_json_text=True)

    def build_user_messages(self, content: Content) -> list[Json]:
        return [{"role": "user", "content": _build_content(content)}]

    def build_neutral_turn(self, text: str, uses: list[ToolUse]) -> list[Json]:
        items = [{"role": "assistant", "content": text}] if text else []
        for use in uses:
            call = {"call_id": use.id, "name": use.name, "arguments": use.arguments_text}
            items.append({"type": "function_call", **call})
        return items

    def build_verbatim_turn(self, reply: Json, turn: Turn) -> list[Json] | None:
        items: list[Json] = reply["output"]
        if not _is_replayable(items):
            return None
        while items and is_reasoning(items[-1]):  # The API rejects a trailing reasoning item.
            items.pop()
        for item in items:
            item.pop("created_by", None)
            if item["type"] == "message":
                item["role"] = "assistant"
            if item["type"] == "image_generation_call" and isinstance(item.get("error"), dict):
                item["error"] = {"code": None, "param": None} | item["error"]
        add_required_keys(items, _REQUIRED_KEYS)
        return items

    def build_tool_results(self, uses: list[ToolUse]) -> list[Json]:
        outputs = []
        for use in uses:
            call = use.sent_call or {"type": "function_call"}
            output = _build_content(use.result)
            outputs.append({"type": f"{call['type']}_output", "call_id": use.id, "output": output})
            if "caller" in call:  # The API routes the output to the program that made the call.
                outputs[-1]["caller"] = call["caller"]
        return outputs


_API = _Responses()


def request(
    agent: Agent, store: Store | None = None, *, model: str | None = None
) -> dict[str, Any]:
    """Return the `responses.create` keywords: `input`, and `instructions` and `model` if set.

    Also pass `store=False` and `include=["reasoning.encrypted_content"]` to the API. This
    function's `store` supplies attachments; without it, their stand-ins are sent.
    """
    built_request, keywords = prepare_request(_API, agent, store, model)
    keywords["input"] = built_request.messages
    if built_request.system:
        keywords["instructions"] = built_request.system
    return keywords


def record(
    agent: Agent, response: Response, now_secs: int | None = None, *, cost_usd: float | None = None
) -> AssistantEntry:
    """Record a `Response` as one model call and one turn, and return the turn.

    A truncated reply is recorded, and then raises `IncompleteReply`. Raises `InvalidDocument`,
    without modifying the agent, if `response` is not a response.
    """
    reply = Reply(_API, response)
    match reply.data:
        case {"model": str(), "output": [*items]}:
            for key in _ECHOED_REQUEST_KEYS:
                reply.data.pop(key, None)
        case _:
            reject_reply((), "expected a complete response, with a model and an output list")
    for index, item in enumerate(items):
        if not isinstance(item, dict) or not isinstance(item.get("type"), str):
            reject_reply(("output", index), "expected an item with a type")
    _record_stop_reason(reply, items)
    _extract_texts(reply, items)
    for index, item in enumerate(items):
        if item["type"] in _CALLS:
            reply.extract_call(agent.state.iteration, "output", index)
    usage = parse_openai_usage(reply.data.get("usage"), "input_tokens", "output_tokens")
    return reply.record(agent, usage, now_secs, cost_usd)


def _record_stop_reason(reply: Reply, items: list[Json]) -> None:
    status = reply.data.get("status") or ""
    if not is_successful_stop(status):
        details = reply.data.get("incomplete_details") or {}
        reply.metadata[INCOMPLETE] = details.get("reason") or status
    for item in items:
        if item["type"] in _CALLS and item.get("status") in ("in_progress", "incomplete"):
            reply.metadata.setdefault(INCOMPLETE, item["status"])


def _extract_texts(reply: Reply, items: list[Json]) -> None:
    """Extract the final answer if there is one, leaving commentary messages in the template."""
    messages = {
        index: item
        for index, item in enumerate(items)
        if item["type"] == "message" and isinstance(item.get("content"), list)
    }
    answers = {index: item for index, item in messages.items() if _is_final_answer(item)}
    for index, message in (answers or messages).items():
        reply.separate_texts()
        for item_index, part in enumerate(message["content"]):
            path = "output", index, "content", item_index
            match part:
                case {"type": "output_text"}:
                    reply.extract_text(*path, "text")
                    _copy_annotations(part, reply)
                case {"type": "refusal"}:
                    reply.separate_texts("\n")
                    reply.extract_text(*path, "refusal")
                    reply.metadata[REFUSAL] = True


def _copy_annotations(part: Json, reply: Reply) -> None:
    annotations = part.get("annotations")
    if isinstance(annotations, list) and annotations:
        reply.metadata.setdefault("annotations", []).extend(normalize_reply(annotations))


def _is_final_answer(message: Json) -> bool:
    parts = (part for part in message["content"] if isinstance(part, dict))
    has_text = any(part.get("text") or part.get("refusal") for part in parts)
    return message.get("phase") == "final_answer" and has_text
