"""Deviations of real servers from the basic protocols."""

import json
import shutil
import struct
from typing import Required, get_args, get_origin

import pytest
from anthropic.types.beta import BetaMessageParam
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseInputItemParam
from rules import (
    CHECKS,
    build_anthropic_reply,
    build_call_item,
    build_function_call,
    build_message_item,
    build_openai_reply,
    build_reasoning_item,
    build_reply,
    build_responses_reply,
    build_thinking_block,
    build_tool_use,
)
from typing_extensions import get_type_hints, is_typeddict

import leviath_persistence as lp
from leviath_persistence.providers import anthropic, openai, responses
from support import FIXTURES, create_agent, load_agent, save_agent


def test_record_handles_repeated_role_and_missing_call_type():
    stream = ChatCompletionStreamState()
    call = {"index": 0, "id": "c", "function": {"name": "look", "arguments": "{}"}}
    for delta, reason in [({"content": "A "}, None), ({"content": "robin."}, "stop")]:
        choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": reason}
        chunk = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        stream.handle_chunk(ChatCompletionChunk(**chunk, choices=[choice]))
    openai.record(agent := create_agent(), stream.current_completion_snapshot)
    openai.record(agent, build_openai_reply(tool_calls=[call]) | {"model": "m"})
    agent.add_tool_result("c", "look", "seen")
    CHECKS["openai"](request := openai.request(agent))
    assert request["messages"][1] == {"role": "assistant", "content": "A robin."}


STOP_REASON_KEYS = {"openai": "finish_reason", "anthropic": "stop_reason", "responses": "status"}


@pytest.mark.parametrize("name", CHECKS)
def test_only_known_stop_reasons_count_as_complete(name):
    def record(word):
        return getattr(lp.providers, name).record(
            create_agent(), build_reply(name, **{STOP_REASON_KEYS[name]: word})
        )

    for word in ("", "STOP", "eos", "eos_token", "End_Turn", "COMPLETE", "tool-calls", "ToolCall"):
        assert record(word).kind.tool_calls
    for word in ("aborted", "repetition", "content_filter: RECITATION", "stop: blocked", "new"):
        with pytest.raises(lp.IncompleteReply) as caught:
            record(word)
        assert caught.value.reason == word and not caught.value.turn.kind.tool_calls


@pytest.mark.both_stores
@pytest.mark.parametrize("name", CHECKS)
def test_reasoning_is_replayed_when_server_renames_model(store, name):
    provider, agent = getattr(lp.providers, name), create_agent()
    for served_as in ("big-5-2026-08-07", "big-5-backup"):
        provider.request(agent, model="my-deployment")
        provider.record(agent, build_reply(name, model=served_as))
        agent.add_tool_result("c", "look", "done")
        save_agent(store, agent)
        agent = load_agent(store)

    def get_own_turns(model):
        return json.dumps(provider.request(agent, model=model)).count('"OWN"')

    assert list(map(get_own_turns, ["my-deployment", None, "big-5", "other"])) == [2, 2, 1, 0]


def build_text(words, **keys):
    return {"type": "text", "text": words, **keys}


def test_texts_are_separated_at_tool_but_not_at_citation():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    cited = build_text("nine", citations=[{"url": "u"}])
    blocks = [
        build_text("Looking"),
        search,
        build_text(""),
        build_text("There are "),
        cited,
        build_text("."),
    ]
    turn = anthropic.record(agent := create_agent(), build_anthropic_reply(*blocks))
    assert turn.content == "Looking\n\nThere are nine."
    assert anthropic.request(agent)["messages"][1]["content"] == blocks[:2] + blocks[3:]


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        ([None, None, None], "one\n\ntwo\n\nthree"),
        (["commentary"] * 3, "one\n\ntwo\n\nthree"),
        (["commentary", "commentary", "final_answer"], "three"),
        (["final_answer", "commentary", "final_answer"], "one\n\nthree"),
    ],
)
def test_final_answer_is_entry_text_and_commentary_is_replayed(phases, expected):
    items = [
        build_message_item(words) | ({"phase": phase} if phase else {})
        for words, phase in zip(["one", "two", "three"], phases, strict=True)
    ]
    assert (
        responses.record(agent := create_agent(), build_responses_reply(*items)).content == expected
    )
    assert responses.request(agent)["input"][1:] == items


def get_token_counts(agent):
    totals = agent.totals
    return (
        totals.prompt_tokens,
        totals.completion_tokens,
        totals.cached_tokens,
        totals.cache_write_tokens,
    )


def test_advisor_usage_is_counted_without_double_counting():
    used = {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 1}
    steps = [used | {"type": kind} for kind in ("message", "advisor_message", "fallback_message")]
    usage = {key: 2 * count for key, count in used.items()} | {"iterations": steps}
    anthropic.record(agent := create_agent(), build_anthropic_reply(usage=usage))
    assert get_token_counts(agent) == (300, 30, 3, 0)


@pytest.mark.parametrize(
    ("cached", "written", "total", "expected"),
    [
        (300, 100, 510, (100, 10, 300, 100)),
        (490, 490, 510, (0, 10, 490, 10)),
        (490, 490, None, (0, 10, 490, 10)),
        (900, 50, 1460, (500, 10, 900, 50)),
        (900, 0, None, (500, 10, 900, 0)),
    ],
)
def test_cached_tokens_are_counted_once(cached, written, total, expected):
    details = {"cached_tokens": cached, "cache_write_tokens": written}
    usage = {"prompt_tokens": 500, "completion_tokens": 10, "total_tokens": total}
    openai.record(
        agent := create_agent(), build_openai_reply(usage | {"prompt_tokens_details": details})
    )
    assert get_token_counts(agent) == expected


@pytest.mark.parametrize(
    ("called", "asked", "is_sent"),
    [
        (["gemini-3-pro"], "gemini-3-pro", True),
        (["gemini-3-pro"], None, True),
        (["gemini-3-pro"], "gpt-5", False),
        (["gemini-3-pro"], "gemini-3-flash", False),
        (["gpt-5", "gemini-3-pro"], "google/gemini-3-pro", True),
        (["gpt-5", "gemini-3-pro"], "gpt-5", False),
        (["house-model"], "house-model", True),
        ([], "gemini-3-pro", True),
        ([], "gpt-5", False),
    ],
)
@pytest.mark.parametrize("is_forked", [False, True])
def test_call_signature_is_replayed_to_its_model(store, called, asked, is_sent, is_forked):
    agent = create_agent()
    for model in called[-1:] if is_forked else called:
        agent.record_call(provider="any", model=model, prompt_tokens=1)
    call = lp.SerializedToolCall(id="c", name="look", arguments={}, thought_signature="SIGNED")
    agent.add_assistant_turn("", [call])
    agent.add_tool_result("c", "look", "seen")
    if is_forked:
        save_agent(store, agent)
        agent = load_agent(store, store.fork("run"))
    (sent,) = openai.request(agent, model=asked)["messages"][1]["tool_calls"]
    assert (sent.get("extra_content") == {"google": {"thought_signature": "SIGNED"}}) == is_sent


def test_call_signature_survives_text_edit():
    signed = build_function_call("c", "{}") | {
        "extra_content": {"google": {"thought_signature": "S"}}
    }
    turn = openai.record(
        agent := create_agent(), build_openai_reply(content="TEXT", tool_calls=[signed])
    )
    agent.add_tool_result("c", "look", "seen")
    agent.window.region("conversation").entries[0] = turn.model_copy(update={"content": "Edited."})
    assert openai.request(agent)["messages"][1]["tool_calls"] == [signed]
    assert "extra_content" not in json.dumps(openai.request(agent, model="gemini-2.5-pro"))


def test_tool_result_includes_toolset_name():
    anthropic.record(
        agent := create_agent(),
        build_anthropic_reply(build_tool_use("c") | {"toolset_name": "computer"}),
    )
    agent.add_tool_result("c", "look", "seen")
    CHECKS["anthropic"](request := anthropic.request(agent))
    assert request["messages"][2]["content"][0]["toolset_name"] == "computer"
    assert "toolset_name" not in json.dumps(anthropic.request(agent, model="other"))


def find_objects_with_required_nulls(hint, seen):
    """Return the tag and null-valued keys of each SDK type that has required nullable keys."""
    if not is_typeddict(hint):
        for member in get_args(hint):
            yield from find_objects_with_required_nulls(member, seen)
    elif hint not in seen:
        seen.add(hint)
        hints = get_type_hints(hint, include_extras=True)
        required = {key: get_args(h)[0] for key, h in hints.items() if get_origin(h) is Required}
        nulls = {key: None for key, inner in required.items() if type(None) in get_args(inner)}
        if nulls:
            yield {"type": next(iter(get_args(required["type"])), "an error"), **nulls}
        for inner in hints.values():
            yield from find_objects_with_required_nulls(inner, seen)


def test_anthropic_request_includes_required_nulls():
    block = build_text(
        "Tea.", citations=list(find_objects_with_required_nulls(BetaMessageParam, set()))
    )
    anthropic.record(agent := create_agent(), build_anthropic_reply(block))
    assert anthropic.request(agent)["messages"][1]["content"] == [block] and block["citations"]


def test_responses_request_includes_required_nulls():
    actual = list(find_objects_with_required_nulls(ResponseInputItemParam, set()))
    (error,) = (element for element in actual if element["type"] == "an error")
    actual.remove(error)
    items = [
        {"type": "image_generation_call", "result": None, "error": error},
        {"type": "x", "inside": actual, "arguments": {"kept": None, "type": "function"}},
    ]
    responses.record(agent := create_agent(), build_responses_reply(*items))
    assert responses.request(agent)["input"][1:] == items and len(actual) > 4


@pytest.mark.both_stores
@pytest.mark.parametrize("provider", [openai, responses])
@pytest.mark.parametrize(("width", "height", "is_sent"), [(6400, 4800, True), (6401, 4800, False)])
def test_image_over_30_000_patches_becomes_stand_in(store, provider, width, height, is_sent):
    agent = create_agent()
    agent.add_user_message(
        [store.attach("run", b"GIF89a" + struct.pack("<HH", width, height), "image/gif")]
    )
    assert ("data:image/gif" in json.dumps(provider.request(agent, store))) == is_sent


@pytest.mark.parametrize("name", ["anthropic", "responses"])
@pytest.mark.parametrize(
    ("turn", "expected"),
    [  # Digits are reasoning and T is text. Of the calls, only b has a result.
        ("1a2b", "2b"),
        ("1b2a", "1b"),
        ("12aT", "T"),
        ("1a2c3b", "3b"),
        ("1ab", "1b"),
        ("1Ta", "1T"),
    ],
)
def test_reasoning_is_omitted_with_its_calls(name, turn, expected):
    is_anthropic = name == "anthropic"
    makers = (
        (build_thinking_block, build_text, build_tool_use)
        if is_anthropic
        else (build_reasoning_item, build_message_item, build_call_item)
    )

    def items(letters):
        return [makers[0 if c.isdigit() else 1 if c == "T" else 2](c) for c in letters]

    provider, agent = getattr(lp.providers, name), create_agent()
    provider.record(
        agent, (build_anthropic_reply if is_anthropic else build_responses_reply)(*items(turn))
    )
    agent.add_tool_result("b", "look", "seen")
    CHECKS[name](request := provider.request(agent))
    sent = request["messages"][1]["content"] if is_anthropic else request["input"][1:]
    assert [item for item in sent if item["type"] != "function_call_output"] == items(expected)


def test_gateway_reasoning_is_omitted_by_call_id():
    details = [{"type": "reasoning.encrypted", "id": name, "data": name} for name in "ab"]
    calls = [build_function_call(name, "{}") for name in "ab"]
    openai.record(
        agent := create_agent(), build_openai_reply(tool_calls=calls, reasoning_details=details)
    )
    agent.add_tool_result("b", "look", "seen")
    assert openai.request(agent)["messages"][1]["reasoning_details"] == details[1:]


@pytest.mark.parametrize("name", CHECKS)
def test_turns_from_version_0_3_0_produce_identical_requests(store, name):
    shutil.copytree(FIXTURES / "written/0.3.0", store.root)
    expected = json.loads((FIXTURES / "requests/0.3.0.json").read_bytes())[name]
    if name == "anthropic":
        expected["messages"][1]["content"][-2]["citations"][0]["document_title"] = None
    assert getattr(lp.providers, name).request(load_agent(store, f"{name}-turns")) == expected
