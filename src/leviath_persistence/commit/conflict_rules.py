"""The conflict rules of optimistic concurrency control. This module does no I/O.

A snapshot is committed if it descends from the run's latest commit, so a snapshot without ancestors
can only create a run. The first matching rule in `RULES` decides. `decide_missing_run`
distinguishes a new run from a deleted one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.core.change_tracking.lineage import (
    NULL_SNAPSHOT_ID,
    SnapshotLineage,
    VersionToken,
)
from leviath_persistence.errors import (
    RunCancelled,
    RunConflict,
    RunDeleted,
    RunIdInUse,
    RunOwnedByLeviath,
    RunTakenOver,
)
from leviath_persistence.journal.commit_records import Commit
from leviath_persistence.models.generated import RunMeta, RunStatus


class SaveDecision(Enum):
    CREATE = auto()
    APPEND = auto()
    SKIP = auto()


class Conflict(NamedTuple):
    kind: type[RunConflict]
    cause: str

    def build_error(self, run_id: str) -> RunConflict:
        return self.kind(f"run {run_id!r} {self.cause}")


OWNED_BY_LEVIATH = Conflict(
    RunOwnedByLeviath, "is owned by Leviath, which has written to its journal; fork it to continue"
)
DELETED = Conflict(
    RunDeleted, "was deleted after it was loaded or saved; to reuse its id, call take_over"
)
CANCELLED = Conflict(RunCancelled, "was cancelled")
ID_IN_USE = Conflict(RunIdInUse, "already exists with a different started_at, agent_name or task")
_UNREADABLE = Conflict(RunIdInUse, "already exists but is unreadable; load it to get the cause")
_TAKEN_OVER = Conflict(
    RunTakenOver,
    "has a commit that this snapshot does not descend from; load the run and repeat the "
    "change, or call take_over",
)


class TakeOver(NamedTuple):
    """The stored state that a `take_over` call observed."""

    was_run_missing: bool
    observed_state_ids: tuple[str, ...]
    """The run's `StoredRunState.observed_state_ids` at that time."""


def decide_missing_run(
    was_stored_here: bool, take_over: TakeOver | None
) -> SaveDecision | Conflict:
    """Decide on a missing run. `was_stored_here` means that this store has loaded or saved it."""
    is_deletion_accepted = take_over is not None and take_over.was_run_missing
    return DELETED if was_stored_here and not is_deletion_accepted else SaveDecision.CREATE


@dataclass(frozen=True, slots=True)
class SaveRequest:
    """A snapshot to save, and the stored state to compare it with."""

    stored_state: StoredRunState
    meta: RunMeta
    checksums: Mapping[str, int]
    lineage: SnapshotLineage
    version_token: VersionToken | None
    """The latest version token that this store issued to the snapshot's lineage."""
    take_over: TakeOver | None
    """Set from a `take_over` call until the next save."""
    was_stored_here: bool
    """Whether a version token or a tombstone shows that the run existed in this store."""


def _is_owned_by_leviath(request: SaveRequest) -> bool:
    return request.stored_state.is_owned_by_leviath


def _is_new_run(request: SaveRequest) -> bool:
    decision = decide_missing_run(request.was_stored_here, request.take_over)
    return not request.stored_state.has_run and decision is SaveDecision.CREATE


def _is_run_deleted(request: SaveRequest) -> bool:
    return not request.stored_state.has_run


def _is_state_taken_over(request: SaveRequest) -> bool:
    take_over = request.take_over
    return take_over is not None and set(request.stored_state.observed_state_ids) <= set(
        take_over.observed_state_ids
    )


def _would_undo_leviath_cancel(request: SaveRequest) -> bool:
    """An agent loaded after the cancel may resume. Once it has saved, any cancel is a new one."""
    if request.stored_state.cancel_id is None or request.meta.status is RunStatus.CANCELLED:
        return False
    has_saved = request.version_token is not None and bool(request.version_token.saved_ids)
    return has_saved or request.stored_state.cancel_id not in request.lineage.loaded_state_ids


def _is_superseded(request: SaveRequest) -> bool:
    snapshot_id = request.lineage.snapshot_id
    last = request.stored_state.last_commit
    if (
        last
        and last.commit_record.writer == snapshot_id.writer
        and last.commit_record.number > snapshot_id.number
    ):
        return True
    # A heartbeat writes no commit record, so only the version token shows it.
    return request.version_token is not None and request.version_token.is_later_than(snapshot_id)


def _is_descendant(request: SaveRequest, commit: Commit) -> bool:
    return commit.commit_record.id in request.lineage.loaded_state_ids or request.lineage.includes(
        commit.snapshot_id
    )


def _is_descendant_of_last_commit(request: SaveRequest) -> bool:
    last = request.stored_state.last_commit
    return last is not None and _is_descendant(request, last)


def _has_matching_content_hash(request: SaveRequest) -> bool:
    """Identify by content a run that has no journal, or whose last commit record is lost."""
    state_id = request.stored_state.state_id
    if request.version_token is not None and request.version_token.content_hash == state_id:
        return True
    return state_id in request.lineage.loaded_state_ids


def _is_retry_without_agent(request: SaveRequest) -> bool:
    """A manual snapshot has no id, so a retry is recognized by its checksums."""
    last = request.stored_state.last_commit
    if last is None or request.lineage.snapshot_id != NULL_SNAPSHOT_ID:
        return False
    return request.checksums.items() <= last.commit_record.views.items()


def _is_compatible_with_cancel(request: SaveRequest) -> bool:
    """A cancelled snapshot may overwrite cancel-only commits, which preserves its last turn."""
    if request.meta.status is not RunStatus.CANCELLED:
        return False
    last = request.stored_state.last_commit
    if last and request.lineage.includes(last.snapshot_id.to_original()):
        return True  # A lane has saved an earlier snapshot of the agent as cancelled.
    return any(
        _is_descendant(request, commit) for commit in request.stored_state.commits_before_cancel
    )


def _is_unreadable_unknown_run(request: SaveRequest) -> bool:
    return request.stored_state.meta is None and request.version_token is None


def _is_different_run(request: SaveRequest) -> bool:
    stored_meta = request.stored_state.meta
    return stored_meta is not None and get_run_identity(stored_meta) != get_run_identity(
        request.meta
    )


def get_run_identity(meta: RunMeta) -> tuple[object, ...]:
    return meta.run_id, meta.started_at, meta.agent_name, meta.task


def _would_undo_concurrent_cancel(request: SaveRequest) -> bool:
    stored_meta = request.stored_state.meta
    is_cancelled = stored_meta is not None and stored_meta.status is RunStatus.CANCELLED
    return is_cancelled and request.meta.status is not RunStatus.CANCELLED


def _is_any_other_state(_request: SaveRequest) -> bool:
    return True


class Rule(NamedTuple):
    predicate: Callable[[SaveRequest], bool]
    decision: SaveDecision | Conflict


RULES = (
    Rule(_is_owned_by_leviath, OWNED_BY_LEVIATH),
    Rule(_is_new_run, SaveDecision.CREATE),
    Rule(_is_run_deleted, DELETED),
    Rule(_is_state_taken_over, SaveDecision.APPEND),
    Rule(_would_undo_leviath_cancel, CANCELLED),
    Rule(_is_superseded, SaveDecision.SKIP),
    Rule(_is_descendant_of_last_commit, SaveDecision.APPEND),
    Rule(_has_matching_content_hash, SaveDecision.APPEND),
    Rule(_is_retry_without_agent, SaveDecision.APPEND),
    Rule(_is_compatible_with_cancel, SaveDecision.APPEND),
    Rule(_is_unreadable_unknown_run, _UNREADABLE),
    Rule(_is_different_run, ID_IN_USE),
    Rule(_would_undo_concurrent_cancel, CANCELLED),
    Rule(_is_any_other_state, _TAKEN_OVER),
)


def decide_save(request: SaveRequest) -> SaveDecision | Conflict:
    return next(rule.decision for rule in RULES if rule.predicate(request))
