"""Models are immutable values that reject invalid input and redact secrets."""

import copy
import json
import pickle
import traceback
from dataclasses import replace
from datetime import date

import pytest
from pydantic import TypeAdapter

import leviath_persistence as lp
from support import (
    DUMP,
    LOAD,
    SECRET,
    build_meta,
    build_nested_list,
    create_agent,
    load_agent,
    load_full_document,
    save_agent,
)

ENTRY = lp.RegionEntrySnapshot(content="x", tokens=1, metadata={"a": [1]})
NEWER_META = build_meta(
    status="sleeping", waiting_on={"reason": "moon", "phase": [1]}, later={"a": [1]}
)
CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)


@pytest.mark.parametrize(
    ("model", "key", "value", "cause"),
    [
        (ENTRY, "taitn", "Private", "unknown key"),
        (ENTRY, "taint", "private", "'Public', 'Internal' or 'Private'"),
        (ENTRY, "kind", {"type": "Text", "typo": 1}, "unknown key"),
        (ENTRY, "tokens", True, "integer"),
        (ENTRY, "tokens", 9.0, "integer"),
        (ENTRY, "tokens", -1, "greater than"),
        (ENTRY, "tokens", 2**64, "less than"),
        (ENTRY, "content", "\ud800", "lone surrogate"),
        (ENTRY, "metadata", {"a": [float("nan")]}, "finite"),
        (ENTRY, "metadata", {"a": "\udc00"}, "lone surrogate"),
        (ENTRY, "metadata", {"\udc00": "a"}, "lone surrogate"),
        (ENTRY, "metadata", {1: "a"}, "keys must be strings"),
        (ENTRY, "metadata", {"a": {1}}, "set is not a JSON type"),
        (ENTRY, "metadata", 10**400, "fits a double"),
        (ENTRY, "metadata", build_nested_list(128), "nested too deep"),
        (ENTRY, "metadata", CYCLIC_LIST, "nested too deep"),
        (build_meta(), "status", "runing", "'runing' is not a value"),
        (build_meta(), "cost_usd", float("nan"), "finite"),
        (build_meta(), "cost_priced_usd", float("inf"), "finite"),
        (build_meta(), "cost_usd", True, "number"),
        (build_meta(), "metadata", {"a": 1}, "string"),
        (build_meta(), "metadata", {"\ud800": "a"}, "lone surrogate"),
        (build_meta(), "children", "kid", "list"),
        (build_meta(), "callback_secret", "\ud800", "lone surrogate"),
        (build_meta(), "waiting_on", {"reason": "tool_aproval"}, "not a value"),
        (lp.NeedsSetup(blocker="forbidden", remedy=""), "blocker", "forbiden", "not a value"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_invalid_value_is_reported_for_every_construction_method(model, key, value, cause):
    fields = dict(model) | {key: value}
    for make in (
        lambda: type(model)(**fields),
        lambda: type(model).model_construct(**fields),
        lambda: model.model_copy(update={key: value}),
    ):
        with pytest.raises(lp.InvalidDocument, match=f"/{key}.*{cause}") as caught:
            make()
        str(caught.value).encode()


def test_undeclared_enum_values_are_accepted_only_from_documents():
    with pytest.raises(ValueError, match="sleeping"):
        lp.RunStatus("sleeping")
    with pytest.raises(lp.InvalidDocument, match="moon"):
        lp.UnknownWaitReason(reason="moon")
    assert (NEWER_META.status, NEWER_META.status.known) == ("sleeping", False)
    dumped = json.loads(lp.dump_meta(NEWER_META.model_copy(update={"title": "t"})))
    assert dumped == json.loads(lp.dump_meta(NEWER_META)) | {"title": "t"}


@pytest.mark.parametrize(
    "change",
    [
        lambda: setattr(ENTRY, "tokens", 2),
        lambda: ENTRY.metadata.update(b=1),
        lambda: ENTRY.metadata["a"].append(2),
        lambda: ENTRY.metadata["a"].__iadd__([2]),
        lambda: NEWER_META.metadata.clear(),
        lambda: NEWER_META.children.append("x"),
        lambda: NEWER_META.model_extra.pop("later"),
        lambda: NEWER_META.model_extra["later"]["a"].sort(),
        lambda: lp.RunFlags().modified_files.append("x"),
        lambda: lp.StageLedger(["a"]).records[0].region_tokens.setdefault("a", 1),
    ],
)
def test_models_are_deeply_immutable(change):
    with pytest.raises((TypeError, AttributeError, ValueError), match=r"immutable|frozen|'tuple'"):
        change()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_models_support_copy_and_equality(clone):
    for kind, model in [
        ("meta", NEWER_META),
        *((k, LOAD[k](json.dumps(load_full_document(k)))) for k in LOAD),
    ]:
        before = DUMP[kind](model)
        assert clone(model) == model and hash(clone(model)) == hash(model)
        assert DUMP[kind](clone(model)) == before
    assert build_meta(later=1) != build_meta(later=2)
    with pytest.raises(TypeError, match="immutable"):
        clone(ENTRY).metadata["a"].append(1)
    agent = create_agent()
    agent.finish("done", 5)
    assert clone(agent) == agent


def test_only_dump_meta_outputs_secret():
    meta = build_meta()
    agent = lp.restore_agent(lp.Snapshot(meta))
    fresh = create_agent(callback_secret=SECRET)
    shown = [
        meta,
        dict(meta),
        meta.model_dump(),
        meta.model_dump_json(),
        meta.model_dump_json(serialize_as_any=True),
        meta.model_dump_json(context={"reveal": True}),
        TypeAdapter(list[lp.RunMeta]).dump_json([meta]),
        agent,
        fresh,
        fresh.metadata.callback_secret,
        lp.Snapshot(meta),
    ]
    assert not [thing for thing in shown if SECRET in repr(thing) + str(thing)]
    assert meta.model_dump(mode="json")["callback_secret"] is None
    for holder in (agent, fresh):
        assert SECRET.encode() in lp.dump_meta(lp.snapshot_agent(holder, 5).meta)


@pytest.mark.parametrize(
    "fail",
    [
        lambda: lp.RunMeta(callback_secret=SECRET),
        lambda: build_meta(run_id=5),
        lambda: build_meta(callback_secret=[SECRET]),
        lambda: build_meta().model_copy(update={"callback_secret": SECRET + "\ud800"}),
        lambda: lp.load_meta(json.dumps(load_full_document("meta"))[:-5]),
        lambda: lp.load_context(json.dumps(load_full_document("meta"))),
        lambda: lp.dump_meta(load_full_document("meta")),
    ],
)
def test_errors_contain_no_secret(fail):
    with pytest.raises(lp.InvalidDocument) as caught:
        fail()
    error = caught.value
    assert error.__context__ is None and error.__cause__ is None
    assert SECRET not in repr(error) + "".join(traceback.format_exception(error))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_pydantic_json_schema_has_non_object_defaults(mode):
    entry = lp.ContextSnapshot.model_json_schema(mode=mode)["$defs"]["RegionEntrySnapshot"]
    assert entry["properties"]["taint"]["default"] == "Internal"
    assert "default" not in entry["properties"]["kind"]


@pytest.mark.parametrize("option", ["exclude_unset", "exclude_defaults"])
def test_dump_without_defaults_loads_again(option):
    agent = create_agent()
    agent.add_user_message("hi")
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="ls", arguments={})])
    agent.add_tool_result("c", "ls", "")
    agent.state.status, agent.state.waiting_on = "waiting", lp.ToolApproval()
    snapshot = lp.snapshot_agent(agent, 5)
    for model in (snapshot.meta, snapshot.context, build_meta(), lp.Children(outstanding=1)):
        assert type(model).model_validate_json(
            model.model_dump_json(**{option: True})
        ) == model.model_validate_json(model.model_dump_json())


def test_copy_preserves_fields_set():
    assert ENTRY.model_copy(update={"key": "k"}).model_fields_set == {
        "content",
        "tokens",
        "metadata",
        "key",
    }


def add_subclass_field(model):
    class Subclass(type(model)):
        due: date = date(2027, 1, 2)
        tags: list[str] = []  # noqa: RUF012

    return Subclass(**dict(model), tags=["a"])


def test_subclass_fields_are_saved_as_extra_keys(store):
    agent, extra = create_agent(callback_secret=SECRET), {"due": "2027-01-02", "tags": ["a"]}
    call = add_subclass_field(lp.SerializedToolCall(id="c", name="ls", arguments={}))
    agent.add_assistant_turn("", [call])
    agent.window.regions[0].entries.append(entry := add_subclass_field(ENTRY))
    agent.ledger.records[0] = add_subclass_field(agent.ledger.records[0])
    agent.flags = add_subclass_field(agent.flags)
    agent.state.status, agent.state.waiting_on = "waiting", add_subclass_field(lp.UserPrompt())
    agent.record_call(5, "acme", "big", 1)
    meta = save_agent(store, agent).meta
    store.save(replace(store.load("run"), meta=add_subclass_field(meta)))

    saved = lp.snapshot_agent(load_agent(store), 5)
    task, conversation = saved.context.regions
    holders = saved.meta, saved.meta.flags, saved.meta.waiting_on, saved.stages[0], task.entries[1]
    for holder in (*holders, conversation.entries[0].kind.tool_calls[0]):
        assert holder.model_extra == extra
    assert SECRET.encode() in lp.dump_meta(add_subclass_field(meta))
    entry.tags.append("b")
    assert b'"tags":["a","b"]' in lp.dump_context(lp.snapshot_agent(agent, 5).context)


def test_subclass_cannot_add_values_that_leviath_rejects():
    class FloatTokensEntry(lp.RegionEntrySnapshot):
        tokens: float

    region = lp.Region("r", "pinned", 9, entries=[FloatTokensEntry(content="", tokens=0.5)])
    with pytest.raises(lp.InvalidDocument, match="tokens"):
        region.snapshot()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://bot:hunter2@example.com:8443/a?b=c", "hidden:https://example.com"),
        ("https://bot:a@hunter2@[::1]/", "hidden:https://[::1]"),
        ("https://bot:a/hunter2#@example.com", "hidden:https://example.com"),
        ("https://hunter2@example.com", "hidden:https://example.com"),
        ("https://example.com:8443/@hunter2?to=a@b", "hidden:https://example.com"),
        ("https://example.com?hunter2", "hidden:https://example.com"),
        ("http://[::1]:80/a@hunter2", "hidden:http://[::1]"),
        ("bot:hunter2@example.com/a", "hidden:"),
        ("https://bot:hunter2", "hidden:"),
    ],
)
def test_only_dump_meta_outputs_full_callback_url(store, url, shown):
    save_agent(store, fresh := create_agent(callback_url=url))
    meta, agent = store.load_meta("run"), load_agent(store)
    assert meta.callback_url == url == json.loads(lp.dump_meta(meta))["callback_url"]
    assert (
        meta.model_dump(mode="json")["callback_url"] == meta.model_dump()["callback_url"] == shown
    )
    dumps = (
        meta.model_dump_json(),
        meta.model_dump_json(serialize_as_any=True),
        json.dumps(meta.model_dump()),
    )
    for thing in (meta, dict(meta), fresh, agent, store.load("run"), copy.deepcopy(meta), *dumps):
        assert "hunter2" not in repr(thing) + str(thing)
    assert lp.RunMeta.model_validate(meta.model_dump()) == meta
    assert save_agent(store, agent).meta.callback_url == url
