"""A reply is stored losslessly, is replayed only to its own model, and is marked if incomplete."""

import json
import pickle
import shutil
from typing import get_args

import pytest
from anthropic.types.beta import BetaStopReason
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat.chat_completion import Choice
from openai.types.responses import ResponseStatus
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

import leviath_persistence as lp
from leviath_persistence.providers import anthropic, openai, responses
from strategies import json_values
from support import FIXTURES, create_agent, load_agent, save_agent

words = st.text('ab é🦀"\n', min_size=1, max_size=8).filter(str.strip)
without_null = st.recursive(
    st.booleans() | st.integers(-9, 9) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)
unknown_keys = st.dictionaries(words.map("x-{}".format), without_null, max_size=2)
arguments = st.dictionaries(words, json_values, max_size=2)
layouts = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 3}, {"ensure_ascii": False}])
argument_texts = st.builds(lambda value, layout: json.dumps(value, **layout), arguments, layouts)


def extend_with_unknown_keys(strategy):
    return st.builds(dict.__or__, strategy, unknown_keys)


def build_list_strategy(*strategies, last):
    items = st.lists(extend_with_unknown_keys(st.one_of(strategies)), max_size=4)
    return st.builds(lambda some, final: [*some, final], items, extend_with_unknown_keys(last))


unknown_blocks = words.map(lambda word: {"type": f"x-{word}"})
text_blocks = st.builds(
    lambda text, cited: {"type": "text", "text": text} | cited,
    words,
    st.sampled_from([{}, {"citations": [{"url": "u"}]}]),
)
anthropic_blocks = build_list_strategy(
    text_blocks,
    words.map(build_thinking_block),
    unknown_blocks,
    st.just({"type": "server_tool_use", "id": "srv", "name": "search", "input": {"q": None}}),
    arguments.map(lambda given: build_tool_use("") | {"input": given}),
    last=text_blocks,
)
responses_items = build_list_strategy(
    words.map(build_reasoning_item),
    unknown_blocks,
    argument_texts.map(lambda text: build_call_item("", text)),
    words.map(
        lambda text: {"type": "custom_tool_call", "call_id": "", "name": "sh", "input": text}
    ),
    last=words.map(build_message_item),
)
chat_calls = st.lists(
    extend_with_unknown_keys(
        argument_texts.map(lambda text: build_function_call("", text))
        | words.map(
            lambda text: {"id": "", "type": "custom", "custom": {"name": "sh", "input": text}}
        )
    ),
    min_size=1,
    max_size=3,
)
chat_messages = extend_with_unknown_keys(
    st.fixed_dictionaries(
        {
            "role": st.just("assistant"),
            "content": words | build_list_strategy(unknown_blocks, last=text_blocks),
        },
        optional={
            "tool_calls": chat_calls,
            "reasoning_content": st.just("") | words,
            "thinking_blocks": st.lists(words.map(build_thinking_block), min_size=1, max_size=2),
        },
    )
)


def format_arguments(value):
    return json.dumps(value, sort_keys=True)


def assign_call_ids(items, key):
    return [
        item | {key: f"{n}_{'x' * 70}"} if item.get(key) == "" else item
        for n, item in enumerate(items)
    ]


def reload_agent(root, provider, reply):
    store, agent = lp.RunStore(root, always_sync=False), create_agent()
    for call in provider.record(agent, reply).kind.tool_calls:
        agent.add_tool_result(call.id, call.name, "done")
    save_agent(store, agent)
    return provider.request(load_agent(store))


@given(anthropic_blocks)
def test_any_anthropic_reply_is_replayed_unchanged(tmp_path_factory, blocks):
    blocks = assign_call_ids(blocks, "id")
    request = reload_agent(
        tmp_path_factory.mktemp("runs"), anthropic, build_anthropic_reply(*blocks)
    )
    assert format_arguments(request["messages"][1]["content"]) == format_arguments(blocks)


@given(responses_items)
def test_any_responses_reply_is_replayed_unchanged(tmp_path_factory, items):
    items = assign_call_ids(items, "call_id")
    request = reload_agent(
        tmp_path_factory.mktemp("runs"), responses, build_responses_reply(*items)
    )
    assert format_arguments(request["input"][1 : 1 + len(items)]) == format_arguments(items)
    results = [item["type"] for item in request["input"][1 + len(items) :]]
    assert results == [f"{item['type']}_output" for item in items if "call_id" in item]


@given(chat_messages)
def test_any_chat_reply_is_replayed_unchanged(tmp_path_factory, message):
    if "tool_calls" in message:
        message = message | {"tool_calls": assign_call_ids(message["tool_calls"], "id")}
    reply = build_openai_reply(refusal=None, annotations=[], parsed={"a": 1}, **message)
    assert reload_agent(tmp_path_factory.mktemp("runs"), openai, reply)["messages"][1] == message


def answer_pending_calls(name, agent, **keys):
    turn = getattr(lp.providers, name).record(agent, build_reply(name, **keys))
    agent.add_tool_result("c", "look", "done")
    return turn


@pytest.mark.parametrize("name", CHECKS)
def test_template_does_not_duplicate_entry_content(name):
    stored = answer_pending_calls(name, create_agent()).model_dump_json()
    assert [stored.count(word) for word in ("TEXT", "ARGUMENT", "OWN")] == [1, 1, 1]


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    ("gave", "asked", "is_own"),
    [
        ("big-5-2026-08-07", None, True),
        ("big-5-2026-08-07", "big-5", True),
        ("big-4-20260514", "big-4-0", True),
        ("big-4-20260514", "gateway/big-4-latest", True),
        ("big-4-20260514", "big-4-20261001", False),
        ("big-5", "big-5-mini", False),
        ("big-4-5", "big-4", False),
    ],
)
def test_other_models_receive_only_text_and_calls(name, gave, asked, is_own):
    answer_pending_calls(name, agent := create_agent(), model=gave)
    request = getattr(lp.providers, name).request(agent, model=asked)
    text = json.dumps(request)
    assert ("OWN" in text, request.get("model")) == (is_own, asked)
    assert "TEXT" in text and "ARGUMENT" in text


@pytest.mark.parametrize("name", CHECKS)
def test_target_model_defaults_to_last_replying_model(name):
    agent = create_agent()
    for model in ("first", "second"):
        answer_pending_calls(name, agent, model=model)
    assert json.dumps(getattr(lp.providers, name).request(agent)).count('"OWN"') == 1


@pytest.mark.parametrize("name", CHECKS)
def test_edited_entry_is_sent_in_edited_form(name):
    turn = answer_pending_calls(name, agent := create_agent())
    agent.window.region("conversation").entries[0] = turn.model_copy(
        update={"content": "[redacted]"}
    )
    CHECKS[name](request := getattr(lp.providers, name).request(agent))
    assert "[redacted]" in json.dumps(request) and "TEXT" not in json.dumps(request)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.window.region("conversation").entries.pop(0),
        lambda a: a.add_user_message("A note.", region="system"),
    ],
)
@pytest.mark.parametrize("while_the_model_thinks", [False, True])
def test_signed_thinking_is_sent_only_with_unchanged_prefix(change, while_the_model_thinks):
    agent = create_agent(system="Be brief.")
    agent.add_user_message("Hello.")
    anthropic.request(agent)
    if while_the_model_thinks:
        change(agent)
    answer_pending_calls("anthropic", agent)
    if not while_the_model_thinks:
        assert "OWN" in json.dumps(anthropic.request(agent))
        change(agent)
    assert "OWN" not in json.dumps(anthropic.request(agent))
    answer_pending_calls("anthropic", agent)
    assert json.dumps(anthropic.request(agent)).count("OWN") == 1


def test_turns_from_version_0_2_0_replay_reasoning(store):
    shutil.copytree(FIXTURES / "written/0.2.0", store.root)
    assert anthropic.request(agent := load_agent(store, "thinking"))["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"},
        {"type": "text", "text": "Looking."},
        build_tool_use("toolu_1", at=1),
    ]
    assert "SIGNED" not in json.dumps(anthropic.request(agent, model="claude-2"))
    message = openai.request(load_agent(store, "reasoning"), model="local-1")["messages"][1]
    signed = {"extra_content": {"google": {"thought_signature": "SIGNED"}}}
    assert (message["content"], message["reasoning_content"]) == ("Looking.", "Hm.")
    assert message["tool_calls"] == [build_function_call("call_1", '{"at":1}') | signed]


COMPLETE_REPLIES = {
    "stop",
    "tool_calls",
    "function_call",
    "end_turn",
    "stop_sequence",
    "tool_use",
    "completed",
    "refusal",
}
STOP_REASONS = [
    *(("anthropic", "stop_reason", word) for word in (*get_args(BetaStopReason), None)),
    *(
        ("openai", "finish_reason", w)
        for w in (*get_args(Choice.model_fields["finish_reason"].annotation), None)
    ),
    *(("responses", "status", word) for word in get_args(ResponseStatus)),
]


@pytest.mark.parametrize(("name", "key", "word"), STOP_REASONS)
def test_every_sdk_stop_reason_is_classified(name, key, word):
    agent, provider, reply = (
        create_agent(),
        getattr(lp.providers, name),
        build_reply(name, **{key: word}),
    )
    if word in COMPLETE_REPLIES:
        turn = provider.record(agent, reply, cost_usd=1)
    else:
        with pytest.raises(lp.IncompleteReply) as caught:
            provider.record(agent, reply, cost_usd=1)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (turn := error.turn).metadata["incomplete"] == error.reason == (word or "unfinished")
    assert agent.window.region("conversation").entries == [turn] and turn.content == "TEXT"
    assert (agent.totals.completion_tokens, agent.totals.cost_usd) == (5, 1)
    assert len(agent.pending_tool_calls()) == (word in COMPLETE_REPLIES - {"refusal"})
    assert "ARGUMENT" in turn.model_dump_json()
    agent.add_user_message("Go on.")
    for other in CHECKS:
        CHECKS[other](getattr(lp.providers, other).request(agent, model="other"))


def test_incomplete_response_reports_its_reason():
    reply = build_responses_reply(
        status="incomplete", incomplete_details={"reason": "max_output_tokens"}
    )
    with pytest.raises(lp.IncompleteReply, match="max_output_tokens"):
        responses.record(create_agent(), reply)


def test_paused_turn_is_replayed_completely_or_not_at_all():
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    actual = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
    first, second = (
        [build_thinking_block("One."), search],
        [actual, build_thinking_block("Two."), {"type": "text", "text": "Found."}],
    )
    with pytest.raises(lp.IncompleteReply):
        anthropic.record(
            agent := create_agent(), build_anthropic_reply(*first, stop_reason="pause_turn")
        )
    abandoned = pickle.loads(pickle.dumps(agent))
    assert anthropic.request(agent)["messages"][1:] == [{"role": "assistant", "content": first}]
    anthropic.record(agent, build_anthropic_reply(*second))
    agent.add_user_message("Thanks.")
    assert anthropic.request(agent)["messages"][1]["content"] == first + second

    del agent.window.region("conversation").entries[0]
    abandoned.add_user_message("Never mind.")
    assert "srv" not in json.dumps([anthropic.request(agent), anthropic.request(abandoned)])


@pytest.mark.parametrize(
    "item",
    [{"type": "reasoning", "id": "rs", "summary": []}, {"type": "computer_call", "call_id": "x"}],
)
def test_unreplayable_response_is_sent_as_text(item):
    responses.record(
        agent := create_agent(), build_responses_reply(item, build_message_item("TEXT"))
    )
    assert responses.request(agent)["input"][1:] == [{"role": "assistant", "content": "TEXT"}]


@pytest.mark.parametrize(
    ("usage", "completion"),
    [
        ({"completion_tokens": 410, "total_tokens": 430, "reasoning": 400}, 410),
        ({"completion_tokens": 10, "total_tokens": 430, "reasoning": 400}, 410),
        ({"completion_tokens": 500, "total_tokens": 920, "reasoning": 400}, 900),
        ({"completion_tokens": 10, "total_tokens": 430, "reasoning": None}, 410),
        ({"completion_tokens": 10, "reasoning": 400}, 410),
    ],
)
def test_reasoning_is_counted_once(usage, completion):
    details = {"completion_tokens_details": {"reasoning_tokens": usage["reasoning"]}}
    openai.record(
        agent := create_agent(), build_openai_reply({"prompt_tokens": 20, **usage, **details})
    )
    assert agent.totals.completion_tokens == completion


@pytest.mark.parametrize(("given", "expected"), [(None, (0.25, True)), (1, (1, False))])
def test_cost_in_reply_is_marked_as_reported(given, expected):
    openai.record(
        agent := create_agent(),
        build_openai_reply({"prompt_tokens": 1, "cost": 0.25}),
        cost_usd=given,
    )
    assert (agent.totals.cost_usd, agent.totals.cost_is_exact) == expected


def test_compaction_usage_is_counted():
    steps = [
        {"type": kind, "input_tokens": 10, "output_tokens": 5} for kind in ("compaction", "message")
    ]
    usage = {"input_tokens": 10, "output_tokens": 5, "iterations": steps}
    anthropic.record(agent := create_agent(), build_anthropic_reply(usage=usage))
    assert (agent.totals.prompt_tokens, agent.totals.completion_tokens) == (20, 10)


def test_responses_citations_reach_metadata_and_are_sent_again():
    citation = {"type": "url_citation", "url": "https://example.com", "title": "Tea"}
    part = {"type": "output_text", "text": "Tea.", "annotations": [citation]}
    message = {"type": "message", "role": "assistant", "content": [part]}
    agent = lp.start_agent("clerk", "Search.", ["work"])
    turn = lp.providers.responses.record(agent, {"model": "big", "output": [message]})
    assert turn.metadata == {"annotations": [citation]}
    assert lp.providers.responses.request(agent, model="big")["input"][-1] == message


def test_responses_output_carries_the_caller_of_its_call():
    caller = {"type": "program", "caller_id": "call_program"}
    call = {"type": "function_call", "call_id": "c", "name": "count", "arguments": "{}"}
    agent = lp.start_agent("clerk", "Count.", ["work"])
    lp.providers.responses.record(agent, {"model": "big", "output": [call | {"caller": caller}]})
    agent.add_tool_result("c", "count", "3")
    assert lp.providers.responses.request(agent, model="big")["input"][-1]["caller"] == caller


@pytest.mark.parametrize(("extra_keys", "is_plain"), [({}, True), ({"reasoning": "Hm."}, False)])
def test_only_text_reply_is_marked_plain(extra_keys, is_plain):
    agent = lp.start_agent("chat", "Hello", ["chat"])
    message = {"role": "assistant", "content": "Hi.", **extra_keys}
    turn = lp.providers.openai.record(agent, {"model": "big", "choices": [{"message": message}]})
    assert json.loads(turn.reasoning).get("is_plain", False) is is_plain
    assert lp.providers.openai.request(agent)["messages"][-1] == message
