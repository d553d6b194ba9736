"""`prune` deletes only entire trees, and completes interrupted deletions."""

import json
import os
import shutil

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from leviath_persistence.cli.commands import lev_runs
from support import (
    create_agent,
    dump_store,
    list_root,
    load_agent,
    make_snapshot,
    save_agent,
    update_run,
)

OLD_TIMESTAMP = 1000


def run_prune(store, *options, code=0):
    arguments = ["prune", "--dir", str(store.root), "--older-than", "1d", "--yes", "--json"]
    result = CliRunner().invoke(lev_runs, [*arguments, *options], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return [json.loads(line)["run_id"] for line in result.stdout.splitlines()]


def save_run_chain(store, *statuses):
    agents = []
    for depth, status in enumerate(statuses):
        agents.append(
            create_agent(f"depth-{depth}", OLD_TIMESTAMP, parent=agents[-1] if agents else None)
        )
        agents[-1].state.status = status
    for agent in agents:
        save_agent(store, agent, OLD_TIMESTAMP)


@pytest.mark.parametrize(
    ("statuses", "options"),
    [(["complete", "complete", "active"], []), (["complete", "error"], ["--status", "complete"])],
)
def test_prune_retains_tree_when_one_run_is_retained(store, statuses, options):
    save_run_chain(store, *statuses)
    assert run_prune(store, *options) == [] and len(store.scan().runs) == len(statuses)


def test_prune_deletes_children_first(store):
    save_run_chain(store, "complete", "error", "cancelled")
    assert run_prune(store) == ["depth-2", "depth-1", "depth-0"] and not list_root(store.root)


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda s: update_run(s, "depth-0", status="active"),
        lambda s: save_agent(s, create_agent("late", parent=load_agent(s, "depth-1"))),
    ],
    ids=["reopened", "a new child"],
)
def test_prune_retains_tree_that_changes_concurrently(store, monkeypatch, meanwhile):
    save_run_chain(store, "complete", "complete")
    scan, scans = lp.RunStore.scan, []

    def scan_after_change(self):
        scans.append(self)
        if len(scans) == 2:
            meanwhile(store)
        return scan(self)

    monkeypatch.setattr(lp.RunStore, "scan", scan_after_change)
    assert run_prune(store, code=1) == [] and {"depth-0", "depth-1"} <= store.scan().runs.keys()


@pytest.mark.parametrize("finisher", ["prune", "delete", "a new run"])
@pytest.mark.parametrize("removed", range(4))
def test_prune_completes_interrupted_deletion(store, monkeypatch, removed, finisher):
    agent = create_agent(title="private")
    agent.finish("private", OLD_TIMESTAMP)
    save_agent(store, agent)
    unlink, done = os.unlink, []

    def unlink_until_in_use(path):
        if ".lp-lock" not in path and len(done) == removed:
            raise OSError(16, "Device or resource busy")
        done.extend([path] * (".lp-lock" not in path))
        unlink(path)

    with monkeypatch.context() as patch, pytest.raises(lp.StorageError):
        patch.setattr(os, "unlink", unlink_until_in_use)
        store.delete("run")
    assert store.scan() == ({}, [])
    with pytest.raises(lp.RunNotFound):
        store.load_journal("run")
    if finisher == "a new run":
        store.save(make_snapshot())
    else:
        run_prune(store) if finisher == "prune" else store.delete("run")
        assert not list_root(store.root)
    assert b"private" not in b"".join(dump_store(store).values())


def test_prune_reports_and_retains_renamed_copy(store):
    save_run_chain(store, "complete")
    shutil.copytree(store.root / "depth-0", store.root / "backup")
    listing = store.list_runs()
    assert len(listing.runs) == 1 and "is a copy of run 'depth-0'" in str(listing.problems[0])
    assert run_prune(store) == ["depth-0"] and store.load("backup").meta.run_id == "depth-0"


def test_prune_reports_skipped_runs_with_json_output(store):
    store.save(make_snapshot("waiting", OLD_TIMESTAMP, status="waiting"))
    arguments = ["prune", "--dir", str(store.root), "--older-than", "0s", "--yes", "--json"]
    result = CliRunner().invoke(lev_runs, arguments)
    assert (result.stdout, result.stderr) == ("", "lev-runs: left 1 matching run: 1 not stopped\n")
