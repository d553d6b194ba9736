"""Forking: creation of a new run from a copy of another."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any

from leviath_persistence.codec.dump import dump_views
from leviath_persistence.commit.blob_references import (
    find_history_only_blobs,
    find_referenced_blobs,
)
from leviath_persistence.core.agent import Agent
from leviath_persistence.core.clock import WorkClock
from leviath_persistence.core.ledger import StageLedger
from leviath_persistence.core.mapping.agent import restore_agent
from leviath_persistence.core.run_state import get_agent_status, has_stopped
from leviath_persistence.core.snapshot import Point, Snapshot
from leviath_persistence.core.status import AgentStatus, clock_runs
from leviath_persistence.core.tool_calls import find_pending_calls
from leviath_persistence.core.totals import TokenTotals
from leviath_persistence.errors import (
    InvalidDocument,
    PersistenceError,
    RunIdInUse,
    UnsupportedFormat,
)
from leviath_persistence.journal.pending import append_pending_turn
from leviath_persistence.journal.points import read_last_point
from leviath_persistence.journal.reader import Journal, get_point_at
from leviath_persistence.models.generated import RunStatus
from leviath_persistence.store.blobs import list_stored_blobs, read_upload_offsets
from leviath_persistence.store.deletion.deleting import clear_orphaned_files
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.lock_files import LockFiles
from leviath_persistence.store.disk.names import BLOBS, HOLD_LOCK_FILE, STAGE_LOGS, is_log_name
from leviath_persistence.store.disk.run_lock import RunLock
from leviath_persistence.store.disk.runs_directory import RunsDirectory
from leviath_persistence.store.reading.open_run import open_run
from leviath_persistence.store_base.ids import is_blob_name

_PROGRESS_KEYS = "iteration", "tool_calls", "current_stage", "stage_index"


def load_latest_snapshot(saved: Snapshot, open_journal: Callable[[], Journal | None]) -> Snapshot:
    """Return `saved` with its latest turn, which for a Leviath run may be only in the journal."""
    status = get_agent_status(saved.meta)
    if status is AgentStatus.COMPLETE:
        return saved
    try:
        journal = open_journal()
        point = _load_last_point(journal) if journal and journal.is_owned_by_leviath else None
        if journal is None or point is None or point.meta.iteration < saved.meta.iteration:
            return saved
        context = append_pending_turn(point.context, journal.pending)
    except (InvalidDocument, UnsupportedFormat):
        if status is AgentStatus.ERROR:
            return saved  # A failed run has no turn in progress.
        raise
    meta = saved.meta
    if point.meta.iteration > meta.iteration:  # The run has advanced since `meta.json` was read.
        meta = meta.model_copy(update={key: getattr(point.meta, key) for key in _PROGRESS_KEYS})
    return Snapshot(meta, context, saved.stages, saved.answer)


def _load_last_point(journal: Journal) -> Point | None:
    with journal.open_frames() as frames:
        return read_last_point(frames)


def load_snapshot_at_point(saved: Snapshot, journal: Journal | None, index: int) -> Snapshot:
    """Return the run's state at the journal point `index`."""
    point = get_point_at(journal, index)
    meta = point.meta
    update: dict[str, Any] = {}

    # The fork remains waiting only if its window has the pending calls.
    open_calls = find_pending_calls(region.entries for region in point.context.regions)
    is_still_waiting = meta.status is RunStatus.WAITING_INPUT and bool(open_calls)
    if not has_stopped(meta) and not is_still_waiting:
        update |= {"status": RunStatus.PAUSED, "waiting_on": None, "error": None}

    # Leviath records some windows without a meta, so the window's stage may be more recent.
    stage = point.context.stage_name
    stage_names = [record.name for record in saved.stages or ()]
    if stage != meta.current_stage and stage in stage_names:
        update |= {"current_stage": stage, "stage_index": stage_names.index(stage)}

    answer = point.answer
    if answer is None and meta.final_output == saved.meta.final_output:
        answer = saved.answer
    if answer is None:
        update["final_output"] = None
    return Snapshot(meta.model_copy(update=update), point.context, saved.stages, answer)


def create_forked_agent(original: Snapshot, new_id: str, now_secs: int) -> Agent:
    """Return an agent at the state of `original`, with zero usage and no external links."""
    meta = original.meta.model_copy(
        update={
            "run_id": new_id,
            "started_at": now_secs,
            "metadata": {**original.meta.metadata, "forked_from": original.meta.run_id},
            "stage_models": (),
            # Otherwise Leviath's daemon would run the fork, possibly unattended.
            "agent_path": "",
            "yolo": False,
            "yolo_profile": None,
            "callback_url": None,
            "callback_secret": None,
            # Leviath follows both links when it deletes a run.
            "parent_run_id": None,
            "children": (),
            "depth": 0,
        }
    )
    agent = restore_agent(Snapshot(meta, original.context, None, original.answer))
    agent.totals = TokenTotals(tool_calls=meta.tool_calls)
    agent.clock = WorkClock()
    agent.ledger = StageLedger(record.name for record in original.stages or ())
    if meta.stage_index < len(agent.ledger.records):
        agent.ledger.enter(meta.stage_index, now_secs)
    agent.ledger.current_index = meta.stage_index
    if clock_runs(agent.state.status, agent.state.waiting_on):
        agent.state.status = AgentStatus.PAUSED
        agent.state.waiting_on = None
    return agent


@contextmanager
def reserve_fork_directory(root: RunsDirectory, new_id: str) -> Iterator[Directory]:
    """Yield an empty directory for `new_id`, locked until the fork is saved.

    A killed fork leaves its lock file, which distinguishes its files from attachments that were
    uploaded for the id. An upload removes such a lock file.
    """
    in_use_error = RunIdInUse(
        f"run_id {new_id!r} is in use by a run or by uploaded files; expected an unused id"
    )
    was_abandoned = os.path.lexists(os.path.join(root.path, new_id, HOLD_LOCK_FILE))
    with RunLock(root, new_id, LockFiles()) as lock:
        if not lock.try_acquire(create=True):
            raise in_use_error
        directory = root.open().open_subdirectory(new_id)
        max_modified_time = inf if was_abandoned else None
        if not root.run_with_lock(
            directory, lambda: clear_orphaned_files(directory, max_modified_time)
        ):
            raise in_use_error
        try:
            yield directory
        except BaseException:
            with suppress(OSError, PersistenceError):
                root.run_with_lock(
                    directory, lambda: clear_orphaned_files(directory, max_modified_time=inf)
                )
            raise


def copy_files(
    source: Directory,
    target: Directory,
    fork: Snapshot,
    max_file_bytes: int,
    *,
    is_historical: bool,
) -> None:
    """Copy blobs and logs, except history-only blobs, which the fork could never erase."""
    views = dump_views(fork).values()
    blobs = set(filter(is_blob_name, list_stored_blobs(source)))
    if is_historical:
        blobs = find_referenced_blobs(blobs, views)
    else:
        with open_run(source, max_file_bytes) as run:
            if run.frames:
                upload_offsets = read_upload_offsets(source, max_file_bytes)
                blobs -= find_history_only_blobs(upload_offsets, run.frames, views)
        source.copy_subdirectory(STAGE_LOGS, target, is_log_name, max_file_bytes)
    source.copy_subdirectory(BLOBS, target, blobs.__contains__, max_file_bytes)
