"""Files that real Leviath releases wrote."""

import json

import pytest

import leviath_persistence as lp
from releases import (
    VECTORS_RELEASE,
    dump_normalized,
    normalize_document,
    normalize_file,
    parse_version,
)
from support import (
    ALL_RUNS,
    DUMP,
    FIXTURES,
    LOAD,
    dump_for_comparison,
    get_run_name,
    load_full_document,
)

RECENT_RUNS = [
    run for run in ALL_RUNS if parse_version(run.parent.name) >= parse_version(VECTORS_RELEASE)
]
"""The releases with this package's format, so that the output must be byte-identical."""


def assert_contains(local, stored):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(local[key], value)
    elif isinstance(stored, list):
        for our_item, item in zip(local, stored, strict=True):
            assert_contains(our_item, item)
    else:
        assert (type(local), local) == (type(stored), stored)


def test_every_release_is_recorded():
    assert {run.parent.name for run in ALL_RUNS} >= {"0.1.2", "0.3.10", "0.6.4"}


@pytest.mark.parametrize("kind", LOAD)
@pytest.mark.parametrize("run", ALL_RUNS, ids=get_run_name)
def test_recording_round_trips(run, kind):
    data = (run / f"{kind}.json").read_bytes()
    model = LOAD[kind](data)
    assert_contains(json.loads(DUMP[kind](model)), normalize_document(kind, json.loads(data)))
    if run in RECENT_RUNS:
        assert dump_normalized(run.parent.name, kind, model) == normalize_file(
            run.parent.name, kind, data
        )


@pytest.mark.parametrize("kind", LOAD)
def test_dump_preserves_order_of_optional_keys(kind):
    text = json.dumps(load_full_document(kind))
    assert json.dumps(dump_for_comparison(kind, LOAD[kind](text))) == json.dumps(
        normalize_document(kind, load_full_document(kind))
    )


def test_api_responses_load():
    def load_reply(name):
        return json.loads((FIXTURES / f"api-replies/{name}.json").read_bytes())

    documents = [("meta", item["meta"]) for item in load_reply("runs")["items"]]
    documents += [("meta", load_reply("run")), ("context", load_reply("context"))]
    for kind, document in [*documents, ("stages", load_reply("stages")["stages"])]:
        expected = normalize_document(kind, document)
        assert dump_for_comparison(kind, LOAD[kind](json.dumps(document))) == expected
        assert dump_for_comparison(kind, LOAD[kind](document)) == expected
    wrapped = (FIXTURES / "api-replies/stages.json").read_bytes()
    assert (
        lp.load_stages(wrapped)
        == lp.load_stages(load_reply("stages"))
        == lp.load_stages(load_reply("stages")["stages"])
    )
    with pytest.raises(lp.InvalidDocument, match="/0/name"):
        lp.load_stages({"stages": [{}]})
    with pytest.raises(lp.InvalidDocument, match="not JSON"):
        lp.load_meta(load_reply("run") | {"children": {"a"}})


@pytest.mark.parametrize("run", RECENT_RUNS, ids=get_run_name)
def test_restore_then_snapshot_reproduces_files(run):
    saved = lp.RunStore(run.parent).load(run.name)
    reloaded = lp.snapshot_agent(lp.restore_agent(saved), saved.meta.updated_at)
    for kind in DUMP:
        dumped = dump_normalized(run.parent.name, kind, getattr(reloaded, kind))
        assert dumped == normalize_file(run.parent.name, kind, (run / f"{kind}.json").read_bytes())
    assert reloaded.answer == saved.answer


@pytest.mark.parametrize("run", [r for r in ALL_RUNS if r not in RECENT_RUNS], ids=get_run_name)
def test_old_runs_continue_with_unknown_cost(run, store):
    saved = lp.RunStore(run.parent).load(run.name)
    agent, later = lp.restore_agent(saved), saved.meta.updated_at + 1000
    agent.record_call(later, "acme", "big-1", 10, cost_usd=0.5, cost_reported=True)
    store.save(lp.snapshot_agent(agent, later))

    reloaded = store.load(run.name)
    assert (reloaded.meta.cost_usd, reloaded.meta.cost_priced_usd) == (None, 0.5)
    assert reloaded.stages[saved.meta.stage_index].cost_usd is None
    assert reloaded.meta.active.banked_secs == saved.meta.updated_at - saved.meta.started_at
    assert [r.entries for r in reloaded.context.regions] == [
        r.entries for r in saved.context.regions
    ]
    assert not {"sliding", "history"} & {region.kind for region in reloaded.context.regions}
