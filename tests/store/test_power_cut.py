"""`make test-faults`: a copy of a mounted disk image has only what survives a power failure."""

import os
from dataclasses import replace

import pytest

import leviath_persistence as lp
from disk_images import create_image, mount_image, run_command
from support import (
    INTERRUPTED_ERROR,
    NOW,
    create_agent,
    dump_store,
    pickle_round_trip,
    rewrite_meta,
    save_agent,
)

pytestmark = pytest.mark.power


def read_store_contents(store):
    """Return every blob and run, without the last heartbeat's time, which may be lost."""
    runs = {name: store.load(name) for name in store.scan().runs}
    timeless = {
        n: replace(r, meta=r.meta.model_copy(update={"updated_at": 0})) for n, r in runs.items()
    }
    return timeless, {name: data for name, data in dump_store(store).items() if "blobs" in name}


@pytest.mark.parametrize("other_program_syncs", [False, True])
@pytest.mark.parametrize("always_sync", [True, False])
@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_acknowledged_save_survives_power_failure(tmp_path, kind, always_sync, other_program_syncs):
    image, cut = tmp_path / "image", tmp_path / "cut"
    create_image(image, kind)
    with mount_image(image) as disk:
        store = lp.RunStore(disk / "home/runs", always_sync=always_sync)
        agents = [create_agent(name) for name in ("heartbeat", "turn", "marked", "finished", "new")]
        heartbeat, turn, marked, finished, _ = agents
        for agent in agents[:4]:
            save_agent(store, agent)
        stale = (store.root / "marked/meta.json").read_bytes()
        for agent in turn, marked:
            agent.record_call(NOW, "acme", "big", 5)
            agent.add_user_message("more")
        finished.finish("done", NOW)
        for agent in agents:
            if not always_sync and agent is not finished:
                agent.state.status = "paused"
            store.save(pickle_round_trip(lp.snapshot_agent(agent, NOW + 30)))
        save_agent(store, heartbeat, NOW + 60)
        (store.root / "marked/meta.json").write_bytes(stale)
        rewrite_meta(store, "marked", status="error", error=INTERRUPTED_ERROR)
        store.write_blob("finished", b"a picture")
        store.fork("finished", "fork")
        store.write_blob("unsaved", b"before the first save")
        if other_program_syncs:  # This commits the renames, even if their data is not on disk.
            with open(disk / "other", "w") as other:
                os.fsync(other.fileno())
        run_command("cp", "--sparse=always", image, cut)
        expected = read_store_contents(store)
    with mount_image(cut) as disk:
        store = lp.RunStore(disk / "home/runs")
        assert read_store_contents(store) == expected and len(expected[0]) == 6
        assert len(lp.restore_unfinished(store).agents) == 4
        for journal in store.root.glob("*/run.lvr"):
            journal.unlink()
        assert read_store_contents(store) == expected
