"""The providers' rules for a request, and a loopback server that enforces them."""

import base64
import hashlib
import json
import re
from typing import Required, get_origin

from anthropic import types as claude
from openai.types import chat, responses
from typing_extensions import get_type_hints

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

# The SDKs' types define the allowed keys.
OPENAI_TYPES = {
    "system": chat.ChatCompletionSystemMessageParam,
    "user": chat.ChatCompletionUserMessageParam,
    "assistant": chat.ChatCompletionAssistantMessageParam,
    "tool": chat.ChatCompletionToolMessageParam,
    "function": chat.ChatCompletionMessageFunctionToolCallParam,
    "text": chat.ChatCompletionContentPartTextParam,
    "image_url": chat.ChatCompletionContentPartImageParam,
    "file": chat.chat_completion_content_part_param.File,
}
RESPONSES_TYPES = {
    "user": responses.EasyInputMessageParam,
    "assistant": responses.EasyInputMessageParam,
    "message": responses.ResponseOutputMessageParam,
    "reasoning": responses.ResponseReasoningItemParam,
    "function_call": responses.ResponseFunctionToolCallParam,
    "function_call_output": responses.response_input_param.FunctionCallOutput,
    "input_text": responses.ResponseInputTextParam,
    "input_image": responses.ResponseInputImageParam,
    "input_file": responses.ResponseInputFileParam,
    "output_text": responses.ResponseOutputTextParam,
}
ANTHROPIC_TYPES = {
    "user": claude.UserMessageParam,
    "assistant": claude.AssistantMessageParam,
    "text": claude.TextBlockParam,
    "image": claude.ImageBlockParam,
    "base64": claude.Base64ImageSourceParam,
    "document": claude.DocumentBlockParam,
    "thinking": claude.ThinkingBlockParam,
    "redacted_thinking": claude.RedactedThinkingBlockParam,
    "tool_use": claude.ToolUseBlockParam,
    "tool_result": claude.ToolResultBlockParam,
}
HINTS = {
    kind: get_type_hints(kind, include_extras=True)
    for kind in (*OPENAI_TYPES.values(), *ANTHROPIC_TYPES.values(), *RESPONSES_TYPES.values())
}


def check_keys(value, kind):
    required = {key for key, hint in HINTS[kind].items() if get_origin(hint) is Required}
    assert required and required <= value.keys() <= HINTS[kind].keys(), (kind, list(value))


def check_openai(request):
    messages, owed, ids = request["messages"], [], set()
    assert next(m["role"] for m in messages if m["role"] != "system") == "user"
    for message in messages:
        check_keys(message, OPENAI_TYPES[role := message["role"]])
        if role == "tool":
            owed.remove(message["tool_call_id"])
        else:
            assert not owed, "a call has no result"
        content = message.get("content")
        if isinstance(content, list):
            assert role == "user" and content
            for part in content:
                check_keys(part, OPENAI_TYPES[part["type"]])
                assert part.get("text", "x").strip()
                assert part.get("image_url", {"url": "data:image/"})["url"].startswith(
                    "data:image/"
                )
        else:
            assert message["tool_calls"] if content is None else content.strip()
        assert message.get("tool_calls") != []
        for call in message.get("tool_calls", ()):
            # Gemini's signature is in a key that OpenAI's types lack.
            standard = {key: call[key] for key in call if key != "extra_content"}
            check_keys(standard, OPENAI_TYPES[call["type"]])
            if "extra_content" in call:
                signature = call["extra_content"]["google"]["thought_signature"]
                assert signature and call["extra_content"] == {
                    "google": {"thought_signature": signature}
                }
            assert 0 < len(call["id"]) <= 40 and call["id"] not in ids
            assert (
                NAME.fullmatch(call["function"]["name"])
                and type(json.loads(call["function"]["arguments"])) is dict
            )
            ids.add(call["id"])
            owed.append(call["id"])
    assert not owed, "a call has no result"


def check_block(block):
    check_keys(block, ANTHROPIC_TYPES[block["type"]])
    assert block.get("text", "x").strip()
    if block["type"] == "image":
        check_keys(block["source"], ANTHROPIC_TYPES["base64"])
        assert base64.b64decode(block["source"]["data"], validate=True)
    for inner in block.get("content", ()):
        assert inner["type"] == "text" or not block.get("is_error")
        check_block(inner)


def check_anthropic(request):
    messages, owed, ids = request["messages"], [], set()
    assert request.get("system", "x").strip()
    assert [m["role"] for m in messages] == ["user", "assistant"] * (len(messages) // 2) + ["user"]
    for index, message in enumerate(messages):
        check_keys(message, ANTHROPIC_TYPES[message["role"]])
        blocks = message["content"]
        for block in blocks:
            check_block(block)
        kinds = {block["type"] for block in blocks}
        if message["role"] == "user":
            assert blocks and kinds <= {"text", "image", "document", "tool_result"}
            assert [block.get("tool_use_id") for block in blocks] == owed + [None] * (
                len(blocks) - len(owed)
            )
            continue
        assert blocks[-1]["type"] in ("text", "tool_use") and not kinds & {"image", "tool_result"}
        owed = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for block in blocks:
            if block["type"] == "thinking":
                signature, _, binding = block["signature"].partition(".")
                assert signature == compute_signature(block["thinking"])
                assert binding in ("", compute_binding(request, index)), (
                    "the messages before changed"
                )
            elif block["type"] == "tool_use":
                assert re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]) and block["id"] not in ids
                assert NAME.fullmatch(block["name"]) and type(block["input"]) is dict
                ids.add(block["id"])


def check_responses(request):
    items, owed, ids = request["input"], [], set()
    assert request.get("instructions", "x").strip() and items[0]["role"] == "user"
    for item, following in zip(items, [*items[1:], {}], strict=True):
        check_keys(item, RESPONSES_TYPES[kind := item.get("type") or item["role"]])
        content = item.get("content", item.get("output", "x"))
        assert content.strip() if isinstance(content, str) else content
        for part in content if isinstance(content, list) else ():
            check_keys(part, RESPONSES_TYPES[part["type"]])
        if kind == "reasoning":
            assert item["encrypted_content"] == compute_signature(item["id"])
            assert following.get("id"), "reasoning lacks the item that it led to"
        elif kind == "function_call":
            assert 0 < len(item["call_id"]) <= 64 and item["call_id"] not in ids
            assert NAME.fullmatch(item["name"]) and type(json.loads(item["arguments"])) is dict
            ids.add(item["call_id"])
            owed.append(item["call_id"])
        elif kind == "function_call_output":
            owed.remove(item["call_id"])
    assert not owed, "a call has no result"


CHECKS = {"openai": check_openai, "anthropic": check_anthropic, "responses": check_responses}


def compute_binding(request, index=None):
    before = [request.get("system"), request["messages"][:index]]
    return hashlib.sha256(json.dumps(before, sort_keys=True).encode()).hexdigest()[:16]


def compute_signature(thinking):
    return base64.b64encode(thinking.encode()).decode()


def build_thinking_block(text):
    return {"type": "thinking", "thinking": text, "signature": compute_signature(text)}


def build_openai_reply(usage=None, **message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    return {
        "id": "r",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt",
        "choices": [choice],
        "usage": usage,
    }


def build_function_call(call_id, arguments, name="look"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def build_anthropic_reply(*blocks, **keys):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": "claude",
        "content": list(blocks),
        "usage": usage,
    } | keys


def build_tool_use(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "look", "input": arguments}


def build_responses_reply(*items, **keys):
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    head = {"id": "r", "object": "response", "created_at": 1, "model": "gpt", "status": "completed"}
    return head | {"output": list(items), "usage": usage} | keys


def build_reasoning_item(item_id):
    secret = compute_signature(item_id)
    return {"type": "reasoning", "id": item_id, "summary": [], "encrypted_content": secret}


def build_call_item(call_id, arguments="{}"):
    keys = {"id": f"fc_{call_id}", "call_id": call_id, "name": "look", "arguments": arguments}
    return {"type": "function_call", **keys}


def build_message_item(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": "msg",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def build_reply(name, model="m", text="TEXT", **keys):
    """Build a reply with text, a call, and reasoning that only its own model may receive."""
    if name == "anthropic":
        blocks = (
            build_thinking_block("OWN"),
            {"type": "text", "text": text},
            build_tool_use("c", at="ARGUMENT"),
        )
        return build_anthropic_reply(*blocks, model=model, **keys)
    given = '{"at": "ARGUMENT"}'
    if name == "responses":
        items = build_reasoning_item("OWN"), build_message_item(text), build_call_item("c", given)
        return build_responses_reply(*items, model=model, **keys)
    reply = build_openai_reply(
        content=text, reasoning="OWN", tool_calls=[build_function_call("c", given)]
    )
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    return reply | {"model": model, "usage": usage, "choices": [reply["choices"][0] | keys]}
