"""Selection of the files that a commit replaces and syncs."""

from collections.abc import Mapping
from dataclasses import dataclass

from leviath_persistence.codec.load import ANSWER_FILE, META_FILE
from leviath_persistence.commit.plan import CommitPlan
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import get_view_checksums
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.core.status import AGENT_STATUS_BY_RUN_STATUS, WORKING_STATUSES
from leviath_persistence.journal.writer import Transaction
from leviath_persistence.store.disk.names import JOURNAL


@dataclass(frozen=True)
class WritePlan:
    """The input of the write step."""

    transaction: Transaction
    """The last transaction of the group."""
    records: bytes
    """The bytes to append to the journal. Empty for a heartbeat."""
    views: Mapping[str, bytes]
    """The files to replace, with `meta.json` last."""
    synced: frozenset[str]
    """The files to sync before the save returns."""


def plan_writes(stored_state: StoredRunState, plan: CommitPlan, always_sync: bool) -> WritePlan:
    transaction, records, old, is_from_cache = plan
    stored_checksums = get_view_checksums(stored_state.views)
    views = {
        name: data
        for name, data in transaction.files.items()
        if name == META_FILE or stored_checksums.get(name) != transaction.checksums[name]
    }
    written = {*views, JOURNAL} if records else set(views)
    # An earlier attempt at this save may have failed before its syncs.
    may_be_retry = bool(stored_state.stale_views) or (not records and not is_from_cache)
    synced = _select_files_to_sync(transaction, old, written, always_sync, may_be_retry)
    return WritePlan(transaction, records, views, frozenset(synced))


def _select_files_to_sync(
    new: Transaction, old: Snapshot | None, written: set[str], always_sync: bool, may_be_retry: bool
) -> set[str]:
    """Return the files to sync. `written` names the replaced views, and the journal if appended."""
    status = new.snapshot.meta.status
    is_working = AGENT_STATUS_BY_RUN_STATUS[status] in WORKING_STATUSES
    all_files = {*new.files, JOURNAL}
    if is_working and not always_sync:
        return written & {ANSWER_FILE}
    if may_be_retry:
        return all_files
    if is_working and old is not None and old.meta.status is status:
        return written & {ANSWER_FILE, JOURNAL}  # A load can recover a lost view from the journal.
    if JOURNAL not in written:
        return written  # This is a heartbeat; the last commit synced the other files.
    return all_files  # The run may be idle for a long time, and Leviath reads only the views.
