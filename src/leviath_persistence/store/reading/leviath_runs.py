"""Consistent reads of a run that Leviath is writing.

Leviath writes the journal, `meta.json`, the window, the answer and the ledger, in that order. So
`meta.json` can briefly show a stopped run while the other files are one snapshot behind. Once the
ledger shows the stop, all files are current.
"""

import os
import time
from contextlib import suppress

from leviath_persistence.codec.load import ANSWER_FILE, META_FILE
from leviath_persistence.commit.loading import is_ledger_stale, read_last_step
from leviath_persistence.core.run_state import has_stopped
from leviath_persistence.errors import PersistenceError
from leviath_persistence.journal.points import get_record_meta
from leviath_persistence.store.reading.open_run import OpenRun

GRACE_SECS = 5.0
"""The grace period for Leviath to write the other files, measured from the time of `meta.json`."""


def is_recent(stat_result: os.stat_result | None) -> bool:
    # Also check ctime, because copying a directory may preserve mtime.
    times = (stat_result.st_mtime, stat_result.st_ctime) if stat_result else ()
    return any(abs(time.time() - changed) < GRACE_SECS for changed in times)


def is_partially_written(run: OpenRun) -> bool:
    """Return whether Leviath has yet to write the described answer or a stopped run's files."""
    if not run.stored_state.is_owned_by_leviath or not is_recent(
        run.directory.stat_entry(META_FILE)
    ):
        return False
    if run.meta.final_output:
        answer = run.read_view(ANSWER_FILE)
        if answer is None or len(answer) != run.meta.final_output.bytes:
            return True
    if not (has_stopped(run.meta) and is_ledger_stale(run)):
        return False
    # A cancel rewrites only `meta.json`, so no other file follows.
    with suppress(PersistenceError):
        step = read_last_step(run)
        meta = get_record_meta(step) if step else None
        if meta is not None:
            return has_stopped(meta)
    return True
