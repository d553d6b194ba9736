"""One runs directory, shared by several user ids."""

import multiprocessing
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from leviath_persistence.cli.commands import lev_runs
from support import (
    create_agent,
    list_root,
    load_conversation_texts,
    posix_only,
    reopen_store,
    save_agent,
)

pytestmark = posix_only
as_root = pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root can change its user id"
)

GROUP = 62100
FIRST, SECOND = 62101, 62102


@pytest.fixture
def volume():
    """A directory outside pytest's, which is accessible to only one user."""
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, 0, GROUP)
        os.chmod(directory, 0o2775)
        yield Path(directory)


def run_as_user(user_id, work, root, *, groups=(GROUP,), umask=0o002):
    """Return the result or exception of `work`, called in a process of that user."""

    def main():
        os.setgroups(groups)
        os.setgid(user_id)
        os.setuid(user_id)
        os.umask(umask)
        try:
            sender.send(work(lp.RunStore(root, share_with_group=True)))
        except Exception as error:
            sender.send(error)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else None


def run_turn(store):
    with lp.hold(store, "run", start=create_agent, timeout_secs=0) as agent:
        agent.add_user_message(f"from {os.getuid()}")
        store.attach("run", b"%d" % os.getuid(), "text/plain")
        store.append_lines("run", 0, ["a line"])


def collect_created_modes(root, umask, **options):
    store = lp.RunStore(root / "a/b", **options)
    old_umask = os.umask(umask)
    try:
        run_turn(store)
        store.fork("run", "fork")
        store.forget_history("run")
        with lp.hold(store, "run"):
            return {stat.filemode(path.stat().st_mode) for path in root.rglob("*")}
    finally:
        os.umask(old_umask)


def test_shared_store_grants_access_to_group_only(tmp_path):
    modes = collect_created_modes(tmp_path, 0, share_with_group=True)
    assert modes == {"drwxrwx---", "-rw-rw----"}


def test_umask_limits_shared_store(tmp_path):
    modes = collect_created_modes(tmp_path, 0o027, share_with_group=True)
    assert modes == {"drwxr-x---", "-rw-r-----"}


def test_store_is_private_in_world_accessible_directory(tmp_path):
    tmp_path.chmod(0o777)
    assert collect_created_modes(tmp_path, 0) == {"drwx------", "-rw-------"}


@as_root
def test_group_member_can_read_every_save(volume):
    run_as_user(FIRST, run_turn, volume, umask=0o027)
    run_as_user(FIRST, run_turn, volume, umask=0o027)
    assert run_as_user(SECOND, load_conversation_texts, volume) == [f"from {FIRST}"] * 2


@as_root
def test_user_outside_group_cannot_read(volume):
    run_as_user(FIRST, run_turn, volume)
    assert isinstance(
        run_as_user(SECOND, load_conversation_texts, volume, groups=()), lp.StorageError
    )


@as_root
def test_two_users_can_write_alternately(volume):
    for user_id in (FIRST, SECOND, FIRST):
        assert run_as_user(user_id, run_turn, volume) is None
    assert load_conversation_texts(lp.RunStore(volume)) == [
        f"from {FIRST}",
        f"from {SECOND}",
        f"from {FIRST}",
    ]


@as_root
def test_hold_waits_for_other_user(volume):
    run_as_user(FIRST, run_turn, volume)
    umask = os.umask(0o002)
    try:
        with lp.hold(lp.RunStore(volume, share_with_group=True), "run"):
            assert isinstance(run_as_user(SECOND, run_turn, volume), lp.TimedOut)
    finally:
        os.umask(umask)


@as_root
def test_hold_acquires_run_after_other_user_is_killed(volume):
    def die_in_hold(store):
        with lp.hold(store, "run"):
            os._exit(1)

    run_as_user(FIRST, run_turn, volume)
    run_as_user(FIRST, die_in_hold, volume)
    assert (volume / "run/.lp-held").exists()
    assert run_as_user(SECOND, run_turn, volume) is None
    assert load_conversation_texts(lp.RunStore(volume))[-1] == f"from {SECOND}"


@as_root
def test_user_can_delete_run_of_other_user(volume):
    run_as_user(FIRST, run_turn, volume)
    assert run_as_user(SECOND, lambda store: store.delete("run"), volume) is None
    assert list_root(volume) == []


def collect_problems_and_faults(store):
    problems = [problem.path.parent.name for problem in store.list_runs().problems]
    return problems, CliRunner().invoke(lev_runs, ["check", str(store.root)]).exit_code


@as_root
@pytest.mark.parametrize("has_run", [True, False])
def test_listing_ignores_lost_and_found(volume, has_run):
    collect_problems_and_faults(lp.RunStore(volume))  # Another user may be unable to import.
    (volume / "lost+found").mkdir(0o700)
    if has_run:
        run_as_user(FIRST, run_turn, volume)
    assert run_as_user(FIRST, collect_problems_and_faults, volume) == ([], 0)


@as_root
def test_listing_reports_inaccessible_run_directory(volume):
    collect_problems_and_faults(lp.RunStore(volume))
    save_agent(lp.RunStore(volume), create_agent())
    assert run_as_user(FIRST, collect_problems_and_faults, volume) == (["run"], 1)


def add_files_with_default_store(store):
    default_store = reopen_store(store)
    run_turn(default_store)
    default_store.append_lines("run", 1, ["a line"])
    default_store.forget_history("run")


@as_root
@pytest.mark.parametrize("umask", [0o007, 0o077])
def test_new_files_inherit_run_permissions(volume, umask):
    os.chmod(volume, 0o2770)
    assert run_as_user(FIRST, run_turn, volume) is None
    assert run_as_user(SECOND, add_files_with_default_store, volume, umask=umask) is None
    modes = {stat.filemode(path.stat().st_mode) for path in volume.rglob("*")}
    assert modes == {"-rw-rw----", "drwxrws---"}
    assert run_as_user(FIRST, run_turn, volume) is None


def test_private_run_stays_private_in_a_sharing_store(store):
    run_turn(store)
    run_turn(reopen_store(store, share_with_group=True))
    modes = {stat.filemode(path.stat().st_mode) for path in store.root.rglob("*")}
    assert modes == {"-rw-------", "drwx------"}
