"""pydantic's documented features on a user's subclass of a model."""

import json
from functools import cached_property

import pytest
from pydantic import ConfigDict, computed_field, field_validator
from pydantic.alias_generators import to_camel

import leviath_persistence as lp
from support import NOW, SECRET, build_meta, create_agent, load_full_document

CAMEL_CASE = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class RunWithTotal(lp.RunMeta):
    @computed_field
    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class CamelCaseFlags(lp.RunFlags):
    model_config = CAMEL_CASE


class CamelCaseRun(lp.RunMeta):
    model_config = CAMEL_CASE

    flags: CamelCaseFlags


class EntryWithWordCount(lp.RegionEntrySnapshot):
    @cached_property
    def word_count(self):
        return len(lp.entry_text(self).split())


@pytest.mark.parametrize("dump", [lp.dump_meta, RunWithTotal.model_dump_json])
def test_computed_field_is_serialized_once_after_round_trip(dump):
    run = RunWithTotal.model_validate(load_full_document("meta"))
    reloaded = RunWithTotal.model_validate_json(dump(run))
    text = reloaded.model_copy(
        update={"prompt_tokens": 1, "completion_tokens": 2}
    ).model_dump_json()
    assert text.count('"total_tokens"') == 1
    assert json.loads(text)["total_tokens"] == 3


def test_dump_meta_writes_schema_keys_despite_alias_generator():
    data = lp.dump_meta(CamelCaseRun.model_validate(load_full_document("meta")))
    assert data == lp.dump_meta(build_meta())
    assert SECRET.encode() in data


@pytest.mark.parametrize("key", ["unpriced_calls", "unknown_calls", "unpricedCalls"])
def test_alias_generator_renames_a_key_that_has_aliases(key):
    document = load_full_document("meta")
    del document["unpriced_calls"]
    dumped = CamelCaseRun.model_validate(document | {key: 37}).model_dump()
    assert {name: value for name, value in dumped.items() if value == 37} == {"unpricedCalls": 37}


def test_model_copy_recomputes_cached_property():
    entry = EntryWithWordCount(content="a b", tokens=1)
    assert entry.word_count == 2
    assert entry.model_copy(update={"content": "a b c"}).word_count == 3


def test_cached_property_is_not_saved():
    class Stage(lp.StageRecord):
        @cached_property
        def title(self):
            return self.name.title()

    agent = create_agent()
    agent.ledger.records[0] = stage = Stage(**dict(agent.ledger.records[0]))
    entry = EntryWithWordCount(content="a b", tokens=1)
    agent.window.region("conversation").entries.append(entry)
    assert (stage.title, entry.word_count) == ("Plan", 2)
    agent.record_call(NOW, "acme", "big", 1)
    snapshot = lp.snapshot_agent(agent, NOW)
    assert not snapshot.stages[0].model_extra
    assert not snapshot.context.regions[1].entries[0].model_extra


def test_validator_receives_only_the_callers_context():
    contexts = []

    class Entry(lp.RegionEntrySnapshot):
        @field_validator("tokens")
        @classmethod
        def record_context(cls, tokens, info):
            contexts.append(info.context)
            return tokens

    Entry(content="a", tokens=5).model_copy(update={"tokens": 6})
    Entry.model_validate({"content": "a", "tokens": 5}, context={"max_tokens": 1})
    assert contexts == [None, None, {"max_tokens": 1}]


def test_subclass_constructor_rejects_undeclared_enum_value():
    with pytest.raises(lp.InvalidDocument, match="runing"):
        RunWithTotal(**dict(build_meta()) | {"status": "runing"})
