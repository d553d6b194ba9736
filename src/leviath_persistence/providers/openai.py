"""The OpenAI Chat Completions API, which local servers and gateways also implement."""

from typing import Any

from leviath_persistence.core.agent import Agent
from leviath_persistence.core.text import AssistantEntry
from leviath_persistence.models.generated import AssistantTurn
from leviath_persistence.providers.api import Api, CallKeys, ToolUse, Turn
from leviath_persistence.providers.json_values import (
    Json,
    reject_reply,
)
from leviath_persistence.providers.media import (
    OPENAI_LIMITS,
    PDF,
    Content,
    File,
    to_text,
)
from leviath_persistence.providers.recording import REFUSAL, Reply, Response
from leviath_persistence.providers.requests import prepare_request
from leviath_persistence.providers.usage import parse_openai_usage
from leviath_persistence.store_base.store import Store

__all__ = ["record", "request"]

_MAX_ID_LENGTH = 40
_MESSAGE = "choices", 0, "message"


def _build_part(chunk: str | File) -> Json:
    if isinstance(chunk, str):
        return {"type": "text", "text": chunk}
    if chunk.mime_type == PDF:
        return {"type": "file", "file": {"filename": chunk.name, "file_data": chunk.data_url}}
    return {"type": "image_url", "image_url": {"url": chunk.data_url}}


def _has_content(message: Json) -> bool:
    for key, value in message.items():
        is_blank = not (value.strip() if isinstance(value, str) else value)
        if not is_blank and not key.startswith(("role", "reason", "think")):
            return True
    return False


def _drop_omitted_call_reasoning(message: Json, turn: Turn) -> None:
    """Drop the reasoning of omitted calls, which OpenRouter stores separately by call id."""
    details = message.get("reasoning_details")
    if isinstance(details, list) and isinstance(turn.entry.kind, AssistantTurn):
        calls = zip(turn.entry.kind.tool_calls, turn.uses, strict=True)
        omitted = [call.id for call, use in calls if use is None]
        details[:] = [
            detail
            for detail in details
            if not (isinstance(detail, dict) and detail.get("id") in omitted)
        ]


class _ChatCompletions(Api):
    name = provider = "openai"
    limits = OPENAI_LIMITS

    def normalize_call_id(self, call_id: str, is_own: bool) -> str:
        return call_id if is_own or len(call_id) <= _MAX_ID_LENGTH else ""

    def get_call_keys(self, call: Json) -> CallKeys:
        if call.get("type") == "custom":
            return CallKeys(("id",), ("custom", "name"), ("custom", "input"), is_free_text=True)
        keys = CallKeys(("id",), ("function", "name"), ("function", "arguments"), is_json_text=True)
        match call:
            case {"extra_content": {"google": {"thought_signature": str() | 0}}}:
                return keys._replace(signature=("extra_content", "google", "thought_signature"))
        return keys

    def build_user_messages(self, content: Content) -> list[Json]:
        if len(content) == 1 and isinstance(content[0], str):
            return [{"role": "user", "content": content[0]}]
        return [{"role": "user", "content": [_build_part(chunk) for chunk in content]}]

    def build_neutral_turn(self, text: str, uses: list[ToolUse]) -> list[Json]:
        calls = []
        for use in uses:
            function = {"name": use.name, "arguments": use.arguments_text}
            call: Json = {"id": use.id, "type": "function", "function": function}
            if use.signature:
                call["extra_content"] = {"google": {"thought_signature": use.signature}}
            calls.append(call)
        if calls:
            return [{"role": "assistant", "content": text or None, "tool_calls": calls}]
        return [{"role": "assistant", "content": text}] if text else []

    def build_verbatim_turn(self, reply: Json, turn: Turn) -> list[Json]:
        message: Json = {"role": "", **reply["choices"][0]["message"]}
        # Set the keys that the protocol fixes. A server may omit one, or repeat it in each stream
        # chunk, in which case the SDK concatenates the copies.
        message["role"] = "assistant"
        calls = message.get("tool_calls", [])
        for call in calls:
            call.pop("index", None)
            if call.get("type") != "custom":
                call["type"] = "function"
        _drop_omitted_call_reasoning(message, turn)
        for key in ("tool_calls", "thinking_blocks"):
            if message.get(key) == []:
                del message[key]
        if isinstance(message.get("audio"), dict):
            message["audio"] = {"id": message["audio"].get("id")}
        if not _has_content(message):
            return []
        if not calls and not message.keys() & {"content", "refusal", "audio"}:
            message["content"] = ""
        return [message]

    def build_tool_results(self, uses: list[ToolUse]) -> list[Json]:
        messages = []
        files: Content = []
        for use in uses:
            messages.append(
                {"role": "tool", "tool_call_id": use.id, "content": to_text(use.result)}
            )
            for chunk in use.result:
                if isinstance(chunk, File):
                    files += [f"From {use.name}: {chunk.stand_in}", chunk]
        # A tool message can contain only text, so its files follow in a user message.
        return messages + self.build_user_messages(files) if files else messages


_API = _ChatCompletions()


def request(
    agent: Agent, store: Store | None = None, *, model: str | None = None
) -> dict[str, Any]:
    """Return the keywords for `chat.completions.create`: `messages`, and `model` if given.

    `store` supplies attachments; without it, their stand-ins are sent.
    """
    built_request, keywords = prepare_request(_API, agent, store, model)
    system = [{"role": "system", "content": built_request.system}] if built_request.system else []
    return keywords | {"messages": system + built_request.messages}


def record(
    agent: Agent, response: Response, now_secs: int | None = None, *, cost_usd: float | None = None
) -> AssistantEntry:
    """Record a `ChatCompletion` as one model call and one turn, and return the turn.

    A truncated reply is recorded, and then raises `IncompleteReply`. `cost_usd` overrides any cost
    that the server reports. Raises `InvalidDocument`, without modifying the agent, if `response` is
    not a completion with one choice.
    """
    reply = Reply(_API, response)
    match reply.data:
        case {"model": str(), "choices": [{"message": dict(message)} as choice]}:
            reply.record_stop_reason(choice, "finish_reason")
        case {"choices": [_, _, *_]}:
            reject_reply(
                ("choices",),
                "expected one choice, got several; pass a reply with only the choice that you use",
            )
        case _:
            reject_reply(
                (),
                "expected a complete chat completion, with a model and one choice with a message",
            )
    if message.get("refusal"):
        reply.metadata[REFUSAL] = True
    annotations = message.pop("annotations", None)
    if annotations:
        reply.metadata["annotations"] = annotations
    _extract_texts(reply, message)

    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        reject_reply((*_MESSAGE, "tool_calls"), "expected a list")
    for index in range(len(calls)):
        reply.extract_call(agent.state.iteration, *_MESSAGE, "tool_calls", index)
    usage = parse_openai_usage(reply.data.get("usage"), "prompt_tokens", "completion_tokens")
    return reply.record(agent, usage, now_secs, cost_usd)


def _extract_texts(reply: Reply, message: Json) -> None:
    content = message.get("content")
    if isinstance(content, list):
        for index, part in enumerate(content):
            if isinstance(part, dict) and part.get("type") == "text":
                reply.extract_text(*_MESSAGE, "content", index, "text")
    else:
        reply.extract_text(*_MESSAGE, "content")
    for path in (("audio", "transcript"), ("refusal",)):
        reply.separate_texts("\n")
        reply.extract_text(*_MESSAGE, *path)
