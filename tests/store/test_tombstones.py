"""A deleted run is not recreated by a snapshot that has no version token for the directory."""

import errno
import os
import time

import pytest

import leviath_persistence as lp
from command_line import run_cli
from leviath_persistence.store.disk.directory import Directory
from support import (
    NOW,
    TOMBSTONES,
    create_agent,
    list_root,
    load_agent,
    pickle_round_trip,
    reopen_store,
    save_agent,
)

RUN_ID = "chat-of-ann"


def save_pickled(store, agent):
    reopen_store(store).save(pickle_round_trip(lp.snapshot_agent(agent, NOW)))


@pytest.fixture
def agent(store):
    save_pickled(store, agent := create_agent(RUN_ID))
    return agent


def test_pickled_snapshot_raises_run_deleted(store, agent):
    store.delete(RUN_ID)
    with pytest.raises(lp.RunDeleted):
        save_pickled(store, agent)
    assert list_root(store.root) == []


def test_pickled_snapshot_raises_run_deleted_when_the_directory_exists(store, agent):
    store.delete(RUN_ID)
    (store.root / RUN_ID).mkdir()
    with pytest.raises(lp.RunDeleted):
        save_pickled(store, agent)


def test_loaded_agent_raises_run_deleted_under_another_mount_path(store, agent):
    loaded_agent = load_agent(store, RUN_ID)
    store.delete(RUN_ID)
    with pytest.raises(lp.RunDeleted):
        save_pickled(lp.RunStore(store.root.rename(store.root.with_name("mounted"))), loaded_agent)


@pytest.mark.both_stores
def test_new_run_reuses_the_id_and_start_time(store, agent):
    store.delete(RUN_ID)
    save_pickled(store, create_agent(RUN_ID, title="New"))
    assert store.load_meta(RUN_ID).title == "New"


@pytest.mark.both_stores
def test_manual_snapshot_creates_the_run_again(store, agent):
    meta = store.load_meta(RUN_ID)
    store.delete(RUN_ID)
    store.save(lp.Snapshot(meta))
    assert store.load_meta(RUN_ID) == meta


@pytest.mark.both_stores
def test_take_over_overrides_the_tombstone(store, agent):
    store.delete(RUN_ID)
    store.take_over(RUN_ID)
    assert save_agent(store, agent) == store.load(RUN_ID)


def test_tombstone_is_empty_and_hides_the_run_id(store, agent):
    store.delete(RUN_ID)
    (tombstone,) = (store.root / TOMBSTONES).iterdir()
    assert (tombstone.read_bytes(), "ann" in tombstone.name) == (b"", False)
    assert store.scan() == ({}, [])


@pytest.mark.parametrize(("age_days", "tombstone_count"), [(29, 1), (31, 0)])
def test_prune_removes_tombstone_after_30_days(store, agent, age_days, tombstone_count):
    store.delete(RUN_ID)
    (tombstone,) = (store.root / TOMBSTONES).iterdir()
    os.utime(tombstone, (0, time.time() - age_days * 86400))
    run_cli("prune", "--older-than", "0s", "--yes", store=store)
    assert len(os.listdir(store.root / TOMBSTONES)) == tombstone_count


def test_tombstone_is_written_once_deletion_frees_a_full_disk(store, agent, monkeypatch):
    make_directory = Directory.make_directory

    def fail_while_run_exists(self, name):
        if (store.root / RUN_ID / "run.lvr").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        make_directory(self, name)

    monkeypatch.setattr(Directory, "make_directory", fail_while_run_exists)
    store.delete(RUN_ID)
    with pytest.raises(lp.RunDeleted):
        save_pickled(store, agent)


def test_tombstone_precedes_the_removal_of_files(store, agent, monkeypatch):
    def interrupt(_path):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", interrupt)
        store.delete(RUN_ID)
    with pytest.raises(lp.RunDeleted):
        save_pickled(store, agent)
