"""Serialization of models for queues, JSON columns and service responses."""

import asyncio
import json
import os
import shutil
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import leviath_persistence as lp
from support import JOURNALS, NOW, SECRET, create_agent, posix_only, save_agent

URL = "http://host:8443/notify/t0k3n"


def build_meta_with_webhook(url=URL):
    return lp.snapshot_agent(create_agent(callback_url=url, callback_secret=SECRET), NOW).meta


def round_trip_through_pydantic(meta):
    return lp.RunMeta.model_validate_json(meta.model_dump_json())


def test_redacted_webhook_loads_and_remains_redacted():
    once = round_trip_through_pydantic(build_meta_with_webhook())
    assert once.callback_url == "hidden:http://host"
    assert round_trip_through_pydantic(once) == once


@pytest.mark.parametrize("url", [URL, "http://host", "no url"])
def test_save_rejects_redacted_webhook(store, url):
    snapshot = lp.Snapshot(round_trip_through_pydantic(build_meta_with_webhook(url)))
    with pytest.raises(lp.InvalidDocument, match=r"/callback_url: .*dump_meta"):
        store.save(snapshot)
    assert store.scan().runs == {}


def test_redacted_webhook_can_be_set_again(store):
    agent = lp.restore_agent(lp.Snapshot(round_trip_through_pydantic(build_meta_with_webhook())))
    agent.metadata.callback_url = URL
    save_agent(store, agent)
    assert store.load_meta("run").callback_url == URL


def test_dump_meta_preserves_webhook(store):
    store.save(lp.Snapshot(lp.load_meta(lp.dump_meta(build_meta_with_webhook()))))
    saved = store.load_meta("run")
    assert (saved.callback_url, saved.callback_secret.get_secret_value()) == (URL, SECRET)


def test_dump_meta_rejects_a_redacted_webhook():
    with pytest.raises(lp.InvalidDocument, match=r"/callback_url: is redacted"):
        lp.dump_meta(round_trip_through_pydantic(build_meta_with_webhook()))


def get_served_response(annotation, value, **route_options):
    app = FastAPI()

    @app.get("/", **route_options)
    def read() -> annotation:
        return value

    client = TestClient(app)
    assert client.get("/openapi.json").status_code == 200
    return client.get("/").json()


READERS = {
    lp.Snapshot: lambda store: store.load("run"),
    lp.RunMeta: lambda store: store.load_meta("run"),
    lp.RunListing: lambda store: store.list_runs(),
    lp.Scan: lambda store: store.scan(),
    list[lp.Point]: lambda store: list(store.load_journal("run").points()),
    list[lp.TreeRow]: lambda store: lp.run_tree(store.list_runs().runs),
    lp.RunResult: lambda store: asyncio.run(lp.wait_for_run(store, "run", timeout_secs=60)),
    lp.RunChange: lambda store: asyncio.run(get_first_change(store)),
}


async def get_first_change(store):
    async for change in lp.watch_runs(store):
        return change


@pytest.mark.parametrize("annotation", READERS, ids=str)
def test_response_omits_secrets(store, annotation):
    agent = create_agent(callback_url=URL, callback_secret=SECRET)
    agent.finish("Done.", NOW)
    save_agent(store, agent)
    text = json.dumps(get_served_response(annotation, READERS[annotation](store)))
    assert '"callback_url": "hidden:http://host"' in text
    assert SECRET not in text
    assert "t0k3n" not in text


def test_point_serializes_with_named_fields(store):
    agent = create_agent()
    agent.finish("Done.", NOW)
    save_agent(store, agent)
    point = get_served_response(lp.Point, next(store.load_journal("run").points()))
    assert (point["at"], point["meta"]["run_id"], point["answer"]) == (NOW, "run", "Done.")
    assert point["context"]["stage_name"] == "plan"


def test_include_and_exclude_apply_to_a_point(store):
    save_agent(store, create_agent())
    point = next(store.load_journal("run").points())
    response = get_served_response(lp.Point, point, response_model_exclude={"context"})
    assert list(response) == ["at", "meta", "answer"]
    response = get_served_response(lp.Point, point, response_model_include={"meta": {"run_id"}})
    assert response == {"meta": {"run_id": "run"}}


def test_include_and_exclude_apply_to_a_listing(store):
    save_agent(store, create_agent())
    shutil.copytree(store.root / "run", store.root / "copy")
    include = {"runs": {"__all__": {"run_id"}}, "problems": True}
    exclude = {"problems": {"__all__": {"cause"}}}
    options = {"response_model_include": include, "response_model_exclude": exclude}
    assert get_served_response(lp.RunListing, store.list_runs(), **options) == {
        "runs": [{"run_id": "run"}],
        "problems": [{"path": "copy", "error": "RunIdInUse"}],
    }


def test_other_journal_values_serialize():
    journal = lp.RunStore(JOURNALS / "0.6.4").load_journal("mid-batch")
    assert get_served_response(lp.ToolBatch | None, journal.pending)["calls"]
    assert get_served_response(list[lp.InferenceUsage], journal.model_calls)[0]["provider"]


def test_problem_serializes_without_absolute_paths(store, tmp_path):
    save_agent(store, create_agent())
    shutil.copytree(store.root / "run", store.root / "copy")
    for name in ("binary", "broken", "directory/meta.json"):
        (store.root / name).mkdir(parents=True)
    (store.root / "binary/run.lvr").write_bytes(b"LVR2")
    (store.root / "broken/meta.json").write_text("[]")

    problems = get_served_response(lp.RunListing, store.list_runs())["problems"]
    assert [(problem["path"], problem["error"]) for problem in problems] == [
        ("binary", "UnsupportedFormat"),
        ("broken/meta.json", "InvalidDocument"),
        ("copy", "RunIdInUse"),
        ("directory/meta.json", "StorageError"),
    ]
    assert problems[1]["cause"].startswith(f"broken{os.sep}meta.json: ")
    assert tmp_path.name not in json.dumps(problems)


@posix_only
@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")
def test_problem_serializes_non_utf8_name(store):
    directory = store.root / os.fsdecode(b"caf\xe9")
    directory.mkdir(parents=True)
    (directory / "meta.json").write_text("{}")
    (problem,) = get_served_response(lp.RunListing, store.list_runs())["problems"]
    assert problem["path"] == r"caf\udce9/meta.json"
