"""A real store with injectable disk stalls and failures."""

import errno
import threading

import leviath_persistence as lp


class FaultyStore(lp.RunStore):
    def __init__(self, root):
        super().__init__(root)
        self.saved = []
        self.full_disk_run_ids, self.stalled_run_ids = set(), set()
        self.stall_started, self.disk_available = threading.Event(), threading.Event()
        self.disk_available.set()

    def _simulate_disk(self, run_id):
        if run_id in self.stalled_run_ids:
            self.stall_started.set()
            assert self.disk_available.wait(60)
        if run_id in self.full_disk_run_ids:
            raise OSError(errno.ENOSPC, "No space left on device")

    def save(self, snapshot):
        self._simulate_disk(snapshot.meta.run_id)
        super().save(snapshot)
        self.saved.append(snapshot)

    def append_lines(self, run_id, *rest):
        self._simulate_disk(run_id)
        super().append_lines(run_id, *rest)

    def stall(self, lane, snapshot):
        """Return once the lane is blocked writing `snapshot`.

        `disk_available.set()` unblocks it.
        """
        self.stalled_run_ids.add(snapshot.meta.run_id)
        self.disk_available.clear()
        self.stall_started.clear()
        lane.submit(snapshot)
        assert self.stall_started.wait(60)
