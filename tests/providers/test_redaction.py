"""An edit of a tool call's arguments removes their verbatim copy from `reasoning`."""

import pytest

import leviath_persistence as lp
from leviath_persistence.providers import openai, responses
from support import NOW, create_agent, dump_store, save_agent

IRREGULAR_ARGUMENTS = '{"card": "4111-1111","amount":5}'
OTHER_ARGUMENTS = '{"to" : "ann"}'


def record_chat_completion(agent, finish_reason="tool_calls"):
    calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": "pay", "arguments": text}}
        for index, text in enumerate([IRREGULAR_ARGUMENTS, OTHER_ARGUMENTS])
    ]
    choice = {"finish_reason": finish_reason, "message": {"role": "assistant", "tool_calls": calls}}
    return openai.record(agent, {"model": "big", "choices": [choice]}, NOW)


def record_response(agent):
    items = [
        {"type": "function_call", "call_id": f"c{index}", "name": "pay", "arguments": text}
        for index, text in enumerate([IRREGULAR_ARGUMENTS, OTHER_ARGUMENTS])
    ]
    return responses.record(agent, {"model": "big", "output": items}, NOW)


def edit_by_copy(turn, kind):
    return turn.model_copy(update={"kind": kind})


def edit_by_constructor(turn, kind):
    return lp.RegionEntrySnapshot(**dict(turn) | {"kind": kind})


@pytest.mark.parametrize("edit_entry", [edit_by_copy, edit_by_constructor])
@pytest.mark.parametrize(
    ("provider", "record"), [(openai, record_chat_completion), (responses, record_response)]
)
def test_redacted_arguments_are_erased_and_others_stay_verbatim(
    store, provider, record, edit_entry
):
    agent = create_agent()
    turn = record(agent)
    save_agent(store, agent)
    first_call, second_call = turn.kind.tool_calls
    redacted_call = first_call.model_copy(update={"arguments": {"card": "****"}})
    kind = lp.AssistantTurn(tool_calls=[redacted_call, second_call])
    agent.window.region("conversation").entries[0] = edit_entry(turn, kind)
    for call_id in ("c0", "c1"):
        agent.add_tool_result(call_id, "pay", "paid")
    save_agent(store, agent)
    store.forget_history("run")
    assert b"4111-1111" not in b"".join(dump_store(store).values())
    request_text = repr(provider.request(agent, model="big"))
    assert '{"card":"****"}' in request_text
    assert OTHER_ARGUMENTS in request_text


def test_removing_a_call_erases_its_arguments():
    turn = record_chat_completion(create_agent())
    assert "4111-1111" in turn.reasoning
    assert "4111-1111" not in edit_by_copy(turn, lp.AssistantTurn(tool_calls=[])).reasoning


def test_call_of_an_incomplete_reply_retains_its_arguments():
    with pytest.raises(lp.IncompleteReply) as caught:
        record_chat_completion(create_agent(), finish_reason="length")
    assert "4111-1111" in caught.value.turn.reasoning
