"""The codec: invalid input, re-saved files and the encoding cache."""

import gc
import json
import os
import tracemalloc
import weakref
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

import leviath_persistence as lp
from strategies import entries, texts
from support import (
    DUMP,
    LOAD,
    NOW,
    RECORDED_STORE,
    build_meta,
    build_nested_list,
    create_agent,
    dump_for_comparison,
    load_full_document,
    posix_only,
    run_python,
)

META = (RECORDED_STORE.root / "odd-text/meta.json").read_bytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (META[:300], r"truncated at line \d+"),
        (META.decode().encode("utf-16"), "UTF-16"),
        (META.decode().encode("utf-16-le"), "UTF-16"),
        (META.decode().encode("utf-16-be"), "UTF-16"),
        (b'{\n"task": "caf\xe9"}', "line 2.*not valid UTF-8"),
        (b"status: running", "not JSON.*line 1"),
        (META + b"}", "not JSON: trailing"),
        (b'{"task": "\\ud800"}', "lone surrogate"),
        (b"[" * 100_000, "nested too deep"),
        (json.dumps(load_full_document("context")), "expected a meta.json, got a context.json"),
        (json.dumps(load_full_document("stages")), "expected a meta.json, got a stages.json"),
        (META.replace(b'"metadata": {', b'"metadata": {"a": 1, "a": ""'), "a duplicate key"),
        (b"null", "expected an object"),
        (None, "expected bytes, str"),
        (META.replace(b'"cost_usd": null', b'"cost_usd": NaN'), "/cost_usd: .*finite"),
        (META.replace(b'"cost_usd": null', b'"cost_usd": 1e999'), "/cost_usd: .*finite"),
        (META.replace(b'"pid": 0', b'"later": [Infinity]'), "/later/0: .*finite"),
        (
            json.dumps(load_full_document("meta") | {"waiting_on": {"reason": "children"}}),
            "^meta.json: /waiting_on/outstanding: required key is missing$",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_load_error_names_cause_of_invalid_input(data, cause):
    with pytest.raises(lp.InvalidDocument, match=cause):
        lp.load_meta(data)


@pytest.mark.parametrize("kind", LOAD)
def test_resaved_files_load_like_originals(kind):
    text = json.dumps(load_full_document(kind), indent=4)
    for resaved in ("\ufeff" + text, text.replace("\n", "\r\n") + "\r\n"):
        for data in (resaved, resaved.encode(), bytearray(resaved.encode())):
            assert LOAD[kind](data) == LOAD[kind](text)


def test_nesting_limit_is_counted_from_document_root():
    assert build_meta(later=build_nested_list(126)).later == build_nested_list(126)
    with pytest.raises(lp.InvalidDocument, match=r"/later.*nested too deep"):
        build_meta(later=build_nested_list(127))

    def context(levels):
        entry = lp.RegionEntrySnapshot(content="", tokens=0, metadata=build_nested_list(levels))
        window = lp.ContextWindow(1, [lp.Region("r", "pinned", 1, entries=[entry])])
        return lp.build_context_snapshot(window, "s")

    if os.name == "nt":  # On Windows, pydantic has a lower limit.
        assert lp.load_context(lp.dump_context(context(90))) == context(90)
        with pytest.raises(lp.InvalidDocument, match="nested deeper"):
            lp.dump_context(context(122))
    else:
        assert dump_for_comparison("meta", build_meta(later=build_nested_list(126)))[
            "later"
        ] == build_nested_list(126)
        assert lp.load_context(lp.dump_context(context(122))) == context(122)
    with pytest.raises(lp.InvalidDocument, match="/metadata: nested too deep"):
        context(123)


def iterate_objects(value, path=()):
    if isinstance(value, (dict, list)):
        yield from [path] if isinstance(value, dict) else []
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_objects(item, (*path, key))


@pytest.mark.parametrize("kind", LOAD)
def test_value_is_accepted_up_to_nesting_limit_at_any_path(kind):
    def load_with(path, levels):
        document = load_full_document(kind)
        reduce(getitem, path, document)["later"] = build_nested_list(levels)
        return LOAD[kind](json.dumps(document))

    maps = ("metadata",), (0, "region_tokens")
    for path in (
        path for path in iterate_objects(load_full_document(kind)) if path[-2:] not in maps
    ):
        capacity = 127 - len(path) - 1
        # These two models also occur deeper, and a model has one limit for all its locations.
        is_shared = {"active", "stage_models"} & set(path)
        assert load_with(path, capacity - 3 if is_shared else capacity) != LOAD[kind](
            load_full_document(kind)
        )
        with pytest.raises(lp.InvalidDocument, match="nested too deep"):
            load_with(path, capacity + 1)


def test_load_reports_error_for_each_invalid_item():
    context = load_full_document("context")
    good, bad = {"content": "", "tokens": 0}, {"content": "", "tokens": -1}
    region = context["regions"][0]
    context["regions"] = [
        region | {"entries": [good, bad, good, bad], "name": 5},
        region,
        region | {"entries": [bad]},
    ]
    with pytest.raises(lp.InvalidDocument) as caught:
        lp.load_context(json.dumps(context))
    assert [fault.pointer.removeprefix("/regions/") for fault in caught.value.faults] == [
        "0/name",
        "0/entries/1/tokens",
        "0/entries/3/tokens",
        "2/entries/0/tokens",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "document"),
    [
        ("stages", [{}] * 30_000),
        ("context", {"regions": [{"entries": [{"content": [{}] * 30_000}]}]}),
        ("meta", {"children": [1] * 30_000, "metadata": dict.fromkeys(range(10_000), 1)}),
        ("meta", dict.fromkeys(range(20_000), float("nan"))),
    ],
    ids=["stages", "parts", "lists and maps", "unknown keys"],
)
def test_load_memory_is_bounded_for_file_with_many_errors(kind, document):
    data = json.dumps(document)
    tracemalloc.start()
    try:
        with pytest.raises(lp.InvalidDocument) as caught:
            LOAD[kind](data)
        assert tracemalloc.get_traced_memory()[1] < 100 * len(data)
    finally:
        tracemalloc.stop()
    assert len(caught.value.faults) <= 100


def test_dump_omits_metadata_only_when_null():
    for value in ({}, [], 0, False, "", None):
        entry = lp.RegionEntrySnapshot(content="", tokens=0, metadata=value)
        assert ("metadata" in json.loads(entry.model_dump_json())) == (value is not None)


@pytest.mark.parametrize("kind", DUMP)
def test_dump_rejects_other_model_types(kind):
    with pytest.raises(lp.InvalidDocument, match=f"{kind}.json: expected a"):
        DUMP[kind]([{}])


def test_empty_stage_list_round_trips():
    assert lp.dump_stages([]) == b"[]" and lp.load_stages("[]") == ()


def test_codec_does_not_configure_garbage_collector(monkeypatch):
    for switch in ("disable", "enable", "freeze"):
        monkeypatch.setattr(gc, switch, None)
    assert lp.RunStore(RECORDED_STORE.root).list_runs().runs and RECORDED_STORE.load("long").context


EDITS = {
    "append": lambda region, entry, at: region.entries.append(entry),
    "slide": lambda region, entry, at: setattr(region, "entries", [*region.entries[1:], entry]),
    "drop": lambda region, entry, at: region.entries.__delitem__(slice(at)),
    "cut": lambda region, entry, at: region.entries.__delitem__(slice(at, at + 1)),
    "insert": lambda region, entry, at: region.entries.insert(at, entry),
    "replace": lambda region, entry, at: region.entries.__setitem__(slice(at, at + 1), [entry]),
    "repeat": lambda region, entry, at: region.entries.extend(region.entries[:at]),
    "reverse": lambda region, entry, at: region.entries.reverse(),
    "copy": lambda region, entry, at: setattr(
        region, "entries", [e.model_copy(update={"tokens": at}) for e in region.entries]
    ),
    "describe": lambda region, entry, at: setattr(region, "description", entry.key),
    "resize": lambda region, entry, at: setattr(region, "max_tokens", at),
}


@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(EDITS)), entries, st.integers(0, 3), st.integers(0, 2), texts
        ),
        min_size=8,
        max_size=25,
    )
)
def test_cached_encoding_matches_fresh_encoding_after_random_edits(steps):
    agent, taken = create_agent(), []
    region = agent.window.regions[0]
    for edit, entry, at, effort, stage in steps:
        EDITS[edit](region, entry, at)
        if effort == 0:
            continue
        agent.record_call(NOW, "acme", stage, at)
        context = lp.build_context_snapshot(agent.window, stage)
        fresh = lp.RegionSnapshot(
            name=region.name,
            kind=region.kind,
            max_tokens=region.max_tokens,
            description=region.description,
            entries=region.entries,
            current_tokens=sum(entry.tokens for entry in region.entries),
        )
        assert context.regions[0].model_dump_json() == fresh.model_dump_json()
        taken.append((context, context.model_dump_json().encode()))
        if effort == 2:
            assert lp.dump_context(context) == taken[-1][1]
            records = agent.ledger.records
            dumped = json.loads(lp.dump_stages(records))
            assert dumped == [record.model_dump(mode="json") for record in records]
    for context, expected in taken:
        assert lp.dump_context(context) == expected
        assert lp.load_context(expected) == context


def test_cache_distinguishes_equal_entries_with_different_encodings():
    region = lp.Region("r", "pinned", 9, entries=[None])
    for value, text in [(1, b":1,"), (True, b":true,"), (1.0, b":1.0,")]:
        region.entries[0] = lp.RegionEntrySnapshot(content="", tokens=0, metadata=value)
        context = lp.build_context_snapshot(lp.ContextWindow(9, [region]), "s")
        assert b'"metadata"' + text in lp.dump_context(context)


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize(
    ("item", "named"),
    [("text", "/entries/"), (lp.RegionEntrySnapshot(content="", tokens=2**64 - 1), "current_tok")],
)
def test_invalid_entry_is_rejected_at_any_index(at, item, named):
    region = lp.Region("r", "pinned", 9)
    (entries := region.entries).extend(lp.RegionEntrySnapshot(content=t, tokens=1) for t in "ab")
    region.snapshot()
    entries.insert(at, item)
    with pytest.raises(lp.InvalidDocument, match=named):
        region.snapshot()
    del entries[at]
    assert region.snapshot().current_tokens == 2


@pytest.mark.parametrize("visits", [1, 2, 128, 130])
def test_cached_stage_encoding_matches_full_encoding_with_many_visits(visits):
    similar_text = '\n    "visits": [\n]'
    record = load_full_document("stages")[0] | {"name": similar_text, "new": {"visits": []}}
    record["visits"] = [record["visits"][0] | {"new": [{"visits": []}]}]
    agent = create_agent()
    agent.ledger.records[0] = lp.load_stages(json.dumps([record]))[0]
    ledger_adapter = TypeAdapter(list[lp.StageRecord])
    for now in range(NOW, NOW + visits - 1):
        agent.enter_stage(0, now, similar_text)
        agent.record_call(now, "acme", "big", 1)
        records = agent.ledger.records
        assert lp.dump_stages(records) == ledger_adapter.dump_json(records, indent=2)


def test_cached_encoding_is_correct_after_scattered_replacements():
    agent = create_agent()
    held = agent.window.region("conversation").entries
    for number in range(100):
        agent.add_user_message(str(number))
    for step in (1, 2, 12, 13, 100):
        held[::step] = [entry.model_copy(update={"tokens": step}) for entry in held[::step]]
        context = lp.snapshot_agent(agent, NOW).context
        assert lp.dump_context(context) == context.model_dump_json().encode()


@pytest.mark.slow
def test_sliding_window_releases_evicted_entries():
    agent = create_agent()
    held = agent.window.region("conversation").entries

    def apply_edits(turns):
        for turn in range(turns):
            agent.add_user_message(f"{turn:0500}")
            del held[:-20]
            lp.dump_context(lp.snapshot_agent(agent, NOW).context)
        gc.collect()  # This also empties the interpreter's free lists.
        return tracemalloc.get_traced_memory()[0]

    first = weakref.ref(agent.add_user_message("first"))
    tracemalloc.start()
    try:
        settled, later = apply_edits(500), apply_edits(2000)
    finally:
        tracemalloc.stop()
    assert first() is None and later - settled < 50_000


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("kind", LOAD)
def test_keyboard_interrupt_propagates_from_load_and_dump(kind):
    program = f"""
import random, signal, leviath_persistence as lp

def ctrl_c(*_):
    global is_armed
    is_armed = False
    raise KeyboardInterrupt

# In a function, because Python 3.13 leaves a loop's jump back outside the `try` around it.
def work():
    while is_armed:
        lp.dump_{kind}(lp.load_{kind}({json.dumps(load_full_document(kind))!r}))

signal.signal(signal.SIGALRM, ctrl_c)
chance = random.Random(0)
for _ in range(500):
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
        work()
        print("swallowed")
    except KeyboardInterrupt:
        pass
"""
    assert run_python("-c", program) == ""


def test_unchanged_region_is_reused_in_next_snapshot():
    before = lp.snapshot_agent(agent := create_agent(), NOW).context.regions
    agent.add_user_message("more")
    after = lp.snapshot_agent(agent, NOW).context.regions
    assert after[0] is before[0] and after[1] != before[1]
