"""`make test-faults`: a full XFS volume, and a case-insensitive exFAT volume."""

import itertools
import os
from contextlib import suppress

import pytest

import leviath_persistence as lp
from command_line import run_cli
from disk_images import create_image, mount_image
from support import create_agent, list_root, save_agent

pytestmark = pytest.mark.power


def fill_volume(mount_point):
    with open(mount_point / "filler", "wb", buffering=0) as file:
        size = 0
        for chunk_size in (2**24, 2**20, 2**16, 2**12):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), size, chunk_size)
                    size += chunk_size
    with suppress(OSError):
        for index in itertools.count():
            (mount_point / f"filler-{index}").touch()


def test_prune_frees_a_full_xfs_volume_except_for_a_held_run(tmp_path):
    create_image(tmp_path / "image", "xfs")
    with mount_image(tmp_path / "image") as mount_point:
        store = lp.RunStore(mount_point / "runs")
        for run_id in ("first", "held", "last"):
            agent = create_agent(run_id, now=1000)
            agent.finish("Done.", 1000)
            save_agent(store, agent, 1000)
        with lp.hold(store, "held"):
            fill_volume(mount_point)
            with pytest.raises(OSError, match="No space"):
                (store.root / "first/probe").touch()
            run_cli("prune", "--older-than", "1d", "--yes", store=store)
        assert list_root(store.root) == ["held"]


@pytest.mark.skipif(
    not os.path.exists("/dev/fuse"), reason="exFAT WAS NOT TESTED: there is no FUSE"
)
def test_first_save_rejects_another_case_of_an_uploads_id_on_exfat(tmp_path):
    create_image(tmp_path / "image", "exfat")
    with mount_image(tmp_path / "image", "mount.exfat-fuse") as mount_point:
        store = lp.RunStore(mount_point / "runs")
        store.append_lines("Alice", 0, ["private"])
        with pytest.raises(lp.RunIdInUse):
            save_agent(store, create_agent("alice"))
        save_agent(store, create_agent("Alice"))
        assert [meta.run_id for meta in store.list_runs().runs] == ["Alice"]
