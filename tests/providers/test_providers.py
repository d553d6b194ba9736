"""Requests built from conversations, and the recording of replies."""

import base64
import copy
import json

import pytest
from anthropic.types import Message
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from rules import (
    CHECKS,
    build_anthropic_reply,
    build_function_call,
    build_openai_reply,
    build_thinking_block,
    build_tool_use,
)

import leviath_persistence as lp
from leviath_persistence.providers import anthropic, openai, responses
from strategies import json_values
from support import (
    ALL_RUNS,
    JOURNALS,
    NOW,
    RECORDED_STORE,
    create_agent,
    get_run_name,
    load_agent,
    save_agent,
)

IMAGE_BYTES = next((JOURNALS / "0.6.4/picture/blobs").iterdir()).read_bytes()
every_api = pytest.mark.parametrize("name", CHECKS)


def build_checked_request(name, agent, store=None):
    request = getattr(lp.providers, name).request(agent, store)
    CHECKS[name](request)
    assert json.loads(json.dumps(request)) == request
    return request


def to_sdk_object(kind, reply):
    """The SDK's type must declare every key that these tests use."""
    return kind.model_validate(reply, extra="forbid")


@every_api
@pytest.mark.parametrize("run", ALL_RUNS, ids=get_run_name)
def test_request_is_valid_for_every_recorded_run(name, run):
    store = lp.RunStore(run.parent)
    agent = load_agent(store, run.name)
    text = json.dumps(build_checked_request(name, agent, store))
    for entry in (entry for region in agent.window.regions for entry in region.entries):
        assert not isinstance(entry.content, str) or json.dumps(entry.content)[1:-1] in text


@every_api
@pytest.mark.parametrize("run_id", ["mid-batch", "waiting-question", "running", "evicted"])
def test_request_is_valid_for_fork(name, journal_store, run_id):
    agent = load_agent(journal_store, journal_store.fork(run_id))
    text = json.dumps(build_checked_request(name, agent, journal_store))
    assert not [call for call in agent.pending_tool_calls() if call.id in text]


ids = st.sampled_from(["a", "b", "", "a.b", "a_b", "x" * 50])
texts = st.sampled_from(["", " \n", "text ", "Help"])
calls = st.builds(lp.SerializedToolCall, id=ids, name=ids, arguments=json_values)
steps = st.one_of(
    st.tuples(st.just(lp.Agent.add_user_message), texts),
    st.tuples(st.just(lp.Agent.add_assistant_turn), texts, st.lists(calls, max_size=3)),
    st.tuples(st.just(lp.Agent.add_tool_result), ids, ids, texts),
    st.tuples(
        st.just(
            lambda a, i, t: anthropic.record(
                a,
                build_anthropic_reply(
                    build_thinking_block("x"),
                    {"type": "text", "text": t},
                    build_thinking_block("y"),
                    build_tool_use(i),
                ),
                NOW,
            )
        ),
        ids,
        texts,
    ),
)


@given(st.lists(steps, min_size=5, max_size=15), st.integers(0, 4), texts)
def test_request_is_valid_for_any_window(steps, evicted, task):
    agent = lp.start_agent("helper", task, ["work"], system=task)
    for step, *arguments in steps:
        step(agent, *arguments)
    del agent.window.region("conversation").entries[:evicted]
    for name in CHECKS:
        build_checked_request(name, agent)


def test_request_includes_system_text_task_and_other_regions():
    agent = create_agent(system="Be brief.")
    agent.window.regions.append(lp.Region("facts", "hashmap", 9))
    agent.add_user_message("Paris", region="facts", key="capital")
    agent.add_user_message("Help")
    system = "Be brief.\n\n## facts\ncapital: Paris"
    assert build_checked_request("openai", agent) == {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": "Help"}]
    }
    assert build_checked_request("anthropic", agent) == {
        "system": system,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Help"}]}],
    }
    assert "system" not in build_checked_request("anthropic", create_agent())


def test_openai_record_stores_tokens_and_calls():
    details = {"cached_tokens": 60, "cache_write_tokens": 30}
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 7,
        "total_tokens": 107,
        "prompt_tokens_details": details,
    }
    texts = ['{"a":[1]}', '{"cut', '"text"', ""]
    reply = build_openai_reply(
        usage,
        content="Looking.",
        tool_calls=[build_function_call(f"c{n}", t) for n, t in enumerate(texts)],
    )
    agent, plain = create_agent(), create_agent()
    turn = openai.record(agent, to_sdk_object(ChatCompletion, reply), NOW, cost_usd=0.5)
    openai.record(plain, reply, NOW, cost_usd=0.5)
    assert agent == plain and agent.metadata.model == "openai/gpt"
    expected_totals = lp.TokenTotals(tool_calls=4)
    expected_totals.record_call(10, 7, 60, 30, cost_usd=0.5)
    assert agent.totals == expected_totals
    assert [call.arguments for call in turn.kind.tool_calls] == [{"a": [1]}, *texts[1:]]
    for call in agent.pending_tool_calls():
        agent.add_tool_result(call.id, call.name, "")
    sent = build_checked_request("openai", agent)["messages"][1]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [
        {"a": [1]},
        {"arguments": '{"cut'},
        {"arguments": '"text"'},
        {},
    ]
    build_checked_request("anthropic", agent)


@pytest.mark.both_stores
def test_anthropic_record_stores_tokens_and_replays_thinking(store):
    usage = {
        "input_tokens": 10,
        "output_tokens": 7,
        "cache_read_input_tokens": 60,
        "cache_creation_input_tokens": 30,
    }
    blocks = [
        build_thinking_block(" First 🦀\n"),
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "text", "text": "Looking 🦀. "},
        build_tool_use("a", z=1.0, a=[None]),
        build_thinking_block(""),
        {"type": "text", "text": "And more."},
        build_tool_use("b"),
    ]
    agent = create_agent()
    turn = anthropic.record(
        agent, to_sdk_object(Message, build_anthropic_reply(*blocks, usage=usage)), NOW
    )
    assert turn.content == "Looking 🦀. \n\nAnd more."
    assert agent.totals == lp.TokenTotals(10, 7, 60, 30, 2, unpriced_calls=1)
    agent.add_tool_result("b", "look", "no", is_error=True)
    agent.add_tool_result("a", "look", "yes")
    save_agent(store, agent)
    _, local, results = build_checked_request("anthropic", load_agent(store))["messages"]
    assert local["content"] == blocks and list(local["content"][3]["input"]) == ["z", "a"]
    assert [result.get("is_error") for result in results["content"]] == [None, True]
    assert "First" not in json.dumps(build_checked_request("openai", agent))


def test_reasoning_is_replayed_only_to_its_own_server():
    call = build_function_call("", {"parsed": True}) | {
        "extra_content": {"google": {"thought_signature": "SIGNED"}}
    }
    agent = create_agent()
    openai.record(agent, build_openai_reply(reasoning_content="PONDER", tool_calls=[call]), NOW)
    agent.add_tool_result(agent.pending_tool_calls()[0].id, "look", "yes")
    stored = lp.SerializedToolCall(id="x", name="look", arguments={}, thought_signature="STORED")
    agent.add_assistant_turn("Leviath's", [stored], reasoning="FOREIGN")
    agent.add_tool_result("x", "look", "yes")
    to_openai, to_anthropic = (
        json.dumps(openai.request(agent)),
        json.dumps(build_checked_request("anthropic", agent)),
    )
    words = "PONDER", "SIGNED", "STORED", "FOREIGN"
    assert [(word in to_openai, word in to_anthropic) for word in words] == [
        (True, False),
        (True, False),
        (True, False),
        (False, False),
    ]


def test_record_marks_refusal():
    agent = create_agent()
    first = openai.record(
        agent, to_sdk_object(ChatCompletion, build_openai_reply(refusal="No.")), NOW
    )
    second = anthropic.record(
        agent, to_sdk_object(Message, build_anthropic_reply(stop_reason="refusal")), NOW
    )
    assert [(t.content, t.metadata) for t in (first, second)] == [
        ("No.", {"refusal": True}),
        ("", {"refusal": True}),
    ]


@pytest.mark.parametrize(
    ("provider", "reply"),
    [(openai, build_openai_reply()), (anthropic, build_anthropic_reply(usage=None))],
)
@pytest.mark.parametrize("cost_usd", [None, 0.5])
def test_reply_without_usage_uses_given_cost(provider, reply, cost_usd):
    provider.record(agent := create_agent(), reply, cost_usd=cost_usd)
    assert (agent.state.iteration, agent.totals.cost_usd) == (1, cost_usd)


@pytest.mark.parametrize(
    ("provider", "reply", "cause"),
    [
        (openai, build_openai_reply(tool_calls=[5]), "tool_calls/0"),
        (openai, build_openai_reply(content="\ud800"), "surrogate"),
        (openai, build_openai_reply(reasoning="\ud800"), "surrogate"),
        (openai, build_openai_reply({"prompt_tokens": "9"}), "/usage/prompt_tokens"),
        (
            openai,
            build_openai_reply() | {"choices": build_openai_reply()["choices"] * 2},
            "several",
        ),
        (openai, build_openai_reply() | {"choices": [{"delta": {}}]}, "complete chat completion"),
        (openai, build_anthropic_reply(), "complete chat completion"),
        (anthropic, build_openai_reply(), "complete message"),
        (anthropic, None, "complete message"),
        (anthropic, build_anthropic_reply(build_tool_use("a"), {}), "/content/1"),
        (responses, build_openai_reply(), "complete response"),
        (anthropic, build_anthropic_reply(usage={"input_tokens": 2**64}), "prompt_tokens"),
    ],
)
def test_record_rejects_invalid_reply_without_modifying_agent(provider, reply, cause):
    agent = create_agent()
    before = copy.deepcopy(agent)
    with pytest.raises(lp.PersistenceError, match=cause):
        provider.record(agent, reply, NOW)
    assert agent == before


def test_attach_returns_same_part_as_leviath(store):
    (stored,) = (
        next(r for r in RECORDED_STORE.load_context("picture").regions if r.name == "pictures")
        .entries[0]
        .content
    )
    assert store.attach("run", IMAGE_BYTES, "Image/PNG; x=1", "photo.png") == stored
    assert store.read_blob("run", stored.body.sha256) == IMAGE_BYTES
    with pytest.raises(lp.InvalidDocument, match="mime_type"):
        store.attach("other", b"x", "png")
    assert not (store.root / "other").exists()


@pytest.mark.both_stores
@pytest.mark.parametrize(
    "name",
    ["plain.jpg", "progressive.jpg", "plain.gif", "lossy.webp", "lossless.webp", "alpha.webp"],
)
def test_stand_in_includes_image_size(store, name):
    data = (JOURNALS.parent / "pictures" / name).read_bytes()
    assert " 37x21, " in store.attach("run", data, "image/any").body.stand_in
    for length in range(0, 36, 3):
        assert store.attach("run", data[:length], "image/any").body.size == length


@pytest.mark.both_stores
@every_api
def test_media_are_read_from_store_or_replaced_by_stand_ins(name, store):
    agent, encoded = create_agent(), base64.b64encode(IMAGE_BYTES).decode()
    image = store.attach("run", IMAGE_BYTES, "image/jpeg", "photo.png")
    missing = lp.Part(
        mime_type="image/png",
        body=image.body.model_copy(update={"sha256": "0" * 64, "stand_in": "[gone]"}),
    )
    others = (
        store.attach("run", b"a,b", "text/csv"),
        store.attach("run", b"%PDF", "application/pdf"),
    )
    agent.add_user_message([image], region="task")
    agent.add_user_message(
        [
            "What is this?",
            image,
            missing,
            image.model_copy(update={"deliver": "stand_in"}),
            *others,
        ]
    )
    agent.add_assistant_turn([image], [lp.SerializedToolCall(id="c", name="look", arguments={})])
    agent.add_tool_result("c", "look", [image])
    text, without = (
        json.dumps(build_checked_request(name, agent, store)),
        json.dumps(build_checked_request(name, agent)),
    )
    assert text.count(encoded) == 3 == text.count("image/png") and "a,b" in text
    assert "[gone]" in text and "[application/pdf, 4 B]" in text
    assert encoded not in without and "a,b" not in without and "32x24, 163 B] photo.png" in without


@pytest.mark.both_stores
def test_oldest_images_become_stand_ins_above_limit(store):
    agent = create_agent()
    huge = store.attach("run", IMAGE_BYTES + bytes(4_000_000), "image/png")
    wide = store.attach("run", b"GIF89a\xff\xff\1\0", "image/gif")
    agent.add_user_message([huge, wide, *[store.attach("run", IMAGE_BYTES, "image/png")] * 101])
    kinds = [
        block["type"]
        for block in build_checked_request("anthropic", agent, store)["messages"][0]["content"]
    ]
    assert kinds == ["text"] * 4 + ["image"] * 100


@pytest.mark.both_stores
@every_api
def test_pdfs_are_sent_as_documents_and_invalid_files_as_stand_ins(name, store):
    agent, pdf = create_agent(), b"%PDF-1.4 /Type /Page"
    false = [
        store.attach("run", b"<html>", "image/png"),
        store.attach("run", b"GIF89a\0\0\0\0", "image/gif"),
        store.attach("run", pdf + b" /Encrypt", "application/pdf"),
        store.attach("run", pdf + b" /Type/Page" * 100, "application/pdf"),
    ]
    agent.add_user_message([store.attach("run", pdf, "application/pdf", "a.pdf"), *false])
    text = json.dumps(build_checked_request(name, agent, store))
    assert base64.b64encode(pdf).decode() in text and text.count("base64") == 1
    assert all(part.body.stand_in in text for part in false)


@pytest.mark.both_stores
def test_anthropic_error_result_uses_image_stand_in(store):
    agent = create_agent()
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="look", arguments={})])
    agent.add_tool_result(
        "c", "look", [store.attach("run", IMAGE_BYTES, "image/png")], is_error=True
    )
    assert "[image/png 32x24" in json.dumps(build_checked_request("anthropic", agent, store))


def test_checklist_includes_ids_and_marks():
    agent = create_agent()
    agent.window.regions.append(lp.Region("todo", "checklist", 9))
    for number, text in enumerate(["pay", "ship"], 1):
        marks = {"checklist_id": number, "checklist_done": number == 1}
        agent.add_user_message(text, region="todo", metadata=marks)
    assert build_checked_request("anthropic", agent)["system"] == "## todo\n[x] 1. pay\n[ ] 2. ship"


@every_api
def test_request_without_task_starts_with_user_message(name):
    agent = lp.start_agent("chat", "", ["chat"])
    agent.add_user_message("Hello.")
    agent.add_assistant_turn("Hi.")
    assert "Begin." not in json.dumps(build_checked_request(name, agent))
    del agent.window.region("conversation").entries[0]
    assert "Begin." in json.dumps(build_checked_request(name, agent))
