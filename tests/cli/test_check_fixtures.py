"""`lev-runs check` on a dashboard's directory of fixtures."""

import json
import shutil
from pathlib import Path

import pytest

import leviath_persistence as lp
from command_line import run_cli, run_cli_json
from support import ALL_RUNS, RECORDED_STORE, RUNS, load_full_document, posix_only

INVALID_META = load_full_document("meta") | {"iteration": -1}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def find_faults(directory, *options):
    return [
        (Path(row["file"]).relative_to(directory).as_posix(), row["pointer"])
        for row in run_cli_json("check", directory, *options, code=1)
    ]


def copy_run(run_id, directory):
    return shutil.copytree(RECORDED_STORE.root / run_id, directory / run_id)


def test_check_finds_runs_at_any_depth(tmp_path):
    shutil.copytree(RUNS, tmp_path / "a/b")
    assert run_cli("check", "--strict", tmp_path).stdout == f"{len(ALL_RUNS)} checked, 0 faults\n"


@pytest.mark.parametrize(
    ("name", "value", "pointer"),
    [
        ("bad.meta.json", INVALID_META, "/iteration"),
        ("deep/er/RunMeta.JSON", INVALID_META, "/iteration"),
        ("by-its-keys.json", INVALID_META, "/iteration"),
        ("list.json", [load_full_document("stages")[0] | {"index": -1}], "/0/index"),
        ("bad-context.json", [], ""),
        ("bad_stages.json", {}, ""),
        ("wrong-kind.meta.json", load_full_document("context"), ""),
    ],
)
def test_check_reports_invalid_loose_document(tmp_path, name, value, pointer):
    copy_run("running", tmp_path)
    write_json(tmp_path / name, value)
    assert find_faults(tmp_path) == [(name, pointer)]


@pytest.mark.parametrize(
    "name",
    [
        ".cache/bad.meta.json",
        "._bad.meta.json",
        "node_modules/package/bad.meta.json",
        "running/bad.meta.json",
        "running/stages/nested/meta.json",
        "bad.meta.txt",
    ],
)
def test_check_ignores_file_outside_the_search(tmp_path, name):
    copy_run("running", tmp_path)
    write_json(tmp_path / name, INVALID_META)
    assert run_cli("check", tmp_path).stdout == "1 checked, 0 faults\n"


def test_check_ignores_other_json(tmp_path):
    write_json(tmp_path / "package.json", {"name": "dashboard"})
    (tmp_path / "tsconfig.json").write_text("{ // not JSON")
    assert run_cli("check", tmp_path).stdout == "0 checked, 0 faults\n"


@posix_only
def test_check_does_not_follow_links(tmp_path):
    write_json(tmp_path / "outside/bad.meta.json", INVALID_META)
    (fixtures := tmp_path / "fixtures").mkdir()
    (fixtures / "directory").symlink_to(tmp_path / "outside")
    (fixtures / "file.meta.json").symlink_to(tmp_path / "outside/bad.meta.json")
    assert run_cli("check", fixtures).stdout == "0 checked, 0 faults\n"


def test_check_searches_fixture_directory_that_has_a_meta_json(tmp_path):
    write_json(tmp_path / "meta.json", load_full_document("meta"))
    write_json(tmp_path / "errors/bad.json", INVALID_META)
    assert find_faults(tmp_path) == [("errors/bad.json", "/iteration")]


@pytest.mark.parametrize("is_deleted", [True, False], ids=["missing", "wrong size"])
@pytest.mark.parametrize("referrer", ["window", "answer"])
def test_check_reports_bad_blob(store, referrer, is_deleted):
    agent = lp.start_agent("helper", "Help", ["plan"], run_id="run")
    part = store.attach("run", b"tea,3", "text/csv")
    agent.finish("Done.")
    if referrer == "window":
        agent.add_user_message([part])
        expected_fault = "run/context.json", "/regions/1/entries/0/content/0/body"
    else:
        blob_keys = {"mime_type": "text/csv", "size": 5, "sha256": part.body.sha256}
        agent.final_output.artifacts = [lp.Artifact(name="a", path="a.csv", **blob_keys)]
        expected_fault = "run/meta.json", "/final_output/artifacts/0"
    store.save(agent)
    assert run_cli_json("check", store.root) == []

    blob_path = store.root / "run/blobs" / part.body.sha256
    if is_deleted:
        blob_path.unlink()
    else:
        blob_path.write_bytes(b"tea")
    assert find_faults(store.root) == [expected_fault]


def test_only_strict_check_reports_unknown_keys(tmp_path):
    write_json(tmp_path / "a.meta.json", load_full_document("meta") | {"costUsd": 1})
    run_directory = copy_run("running", tmp_path)
    stages = json.loads((run_directory / "stages.json").read_bytes())
    write_json(run_directory / "stages.json", [stages[0] | {"visitCount": 1}])
    assert run_cli_json("check", tmp_path) == []
    assert find_faults(tmp_path, "--strict") == [
        ("a.meta.json", "/costUsd"),
        ("running/stages.json", "/0/visitCount"),
    ]


def test_only_strict_check_fails_when_nothing_is_found(tmp_path):
    assert "contains no run" in run_cli("check", tmp_path).stderr
    assert find_faults(tmp_path, "--strict") == [(".", "")]
