"""The dispatcher, which decides on each tick which agents to snapshot.

Each agent is compared with its fingerprint at its last snapshot. Once a second, the lane also polls
the files of the live runs. If a poll or a save finds a conflict, the next tick halts the agent.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from leviath_persistence.core.agent import Agent
from leviath_persistence.core.change_tracking.lineage import (
    NULL_SNAPSHOT_ID,
    SnapshotId,
    VersionToken,
)
from leviath_persistence.core.mapping.agent import snapshot_agent
from leviath_persistence.core.snapshot import Snapshot, get_lineage
from leviath_persistence.core.status import STOPPED_STATUSES, AgentStatus
from leviath_persistence.errors import (
    LaneClosed,
    PersistenceError,
    RunCancelled,
    RunConflict,
    RunDeleted,
    RunIdInUse,
)
from leviath_persistence.host.changes import (
    Fingerprint,
    compute_fingerprint,
    copy_fingerprint,
    has_any_change,
    is_unchanged_since_restore,
)
from leviath_persistence.host.failures import raise_or_add_note, to_run_error
from leviath_persistence.host.job import FailureKey
from leviath_persistence.host.lane import WriteLane
from leviath_persistence.store.saving.queued import QueuedSave

HEARTBEAT_SECS = 30

_INVALID_AGENT_ERRORS = PersistenceError, AttributeError, TypeError
"""The errors that an invalid component or value causes. Any other exception propagates."""


class _ConflictListener:
    """The `on_conflict` callback for one agent. It is called on a lane thread."""

    conflict_type: type[RunConflict] | None = None
    """The type of the agent's conflict, if it has one."""
    has_no_unsaved_changes = False
    """Whether the agent is unmodified since its restore, so that a conflict loses nothing."""

    def __call__(self, conflict: RunConflict) -> bool:
        """Record `conflict`. Return True if it is expected, and no flush should raise it."""
        self.conflict_type = type(conflict)
        return self.has_no_unsaved_changes or isinstance(conflict, (RunCancelled, RunDeleted))


@dataclass(slots=True, eq=False)
class _TrackedAgent:
    """The dispatcher's state for one agent."""

    run_id: str
    agent: Agent
    conflicts: _ConflictListener = field(default_factory=_ConflictListener)
    """The lane references it weakly, so it applies to log lines while the run is tracked."""
    last_seen_tick: int = 0
    fingerprint: Fingerprint | None = None
    """The agent's fingerprint when it was last submitted."""
    latest: Snapshot | None = None
    """The last submitted snapshot, or None once the run has stopped."""
    submitted_at: int = 0
    submitted_id: SnapshotId = NULL_SNAPSHOT_ID
    claim: str | None = None
    """Hides the run from `restore_unfinished` until it stops or is no longer tracked."""
    has_snapshot_error: bool = False
    """Whether the last attempt to snapshot the agent failed."""

    def has_changed(self) -> bool:
        return compute_fingerprint(self.agent) != self.fingerprint

    def is_same_agent(self, agent: Agent) -> bool:
        """Return whether `agent` is the tracked agent or descends from its last snapshot."""
        tracked_writer = self.agent.metadata.writer
        other_writer = agent.metadata.writer
        return other_writer is tracked_writer or other_writer.latest.includes(
            tracked_writer.latest.snapshot_id
        )


class SnapshotDispatcher:
    """Submits a snapshot of an agent to `lane` when it changes, and every `heartbeat_secs`.

    Use it on the thread that modifies the agents, and close it before its lane. Errors go to the
    lane's `on_error`, and the lane's `flush` and `close` raise them. `clock` supplies the default
    `now_secs`. `restore_unfinished` skips the runs of a live dispatcher.
    """

    def __init__(
        self,
        lane: WriteLane,
        *,
        heartbeat_secs: int = HEARTBEAT_SECS,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._lane = lane
        self._committer = lane.store.committer
        self._heartbeat_secs = heartbeat_secs
        self._clock = clock
        self._tracked: dict[str, _TrackedAgent] = {}
        self._tick_count = 0
        self._last_now_secs: int | None = None
        self._polled_at_secs: int | None = None
        self._polled_at_monotonic = 0.0

    def tick(self, agents: Iterable[Agent], now_secs: int | None = None) -> None:
        """Submit the snapshots that are due. `agents` must contain every agent of the world.

        An omitted agent gets a final snapshot, and is no longer tracked. An agent whose run was
        cancelled or deleted becomes cancelled, and one whose run another writer has taken over
        becomes paused. Raises `LaneClosed` if the lane is closed.
        """
        self._last_now_secs = now_secs
        now = int(self._clock() if now_secs is None else now_secs)
        self._tick_count += 1
        for agent in agents:
            try:
                tracked = self._track_agent(agent)
            except (AttributeError, TypeError, RunIdInUse) as error:
                run_id = error.run_id if isinstance(error, RunIdInUse) else None
                failure = to_run_error(error, run_id)
                self._lane.report_unsaved(FailureKey(run_id, self), failure, is_persistent=False)
            else:
                self._submit_if_due(tracked, now)
        for tracked in list(self._tracked.values()):
            if tracked.last_seen_tick < self._tick_count:
                self._submit_if_due(tracked, now, is_final=True)
                self._release_claim(tracked)
                self._tracked.pop(tracked.run_id, None)
        self._poll_if_due(now)

    def close(self, now_secs: int | None = None) -> None:
        """Submit a final snapshot of every agent. `now_secs` defaults to that of the last tick."""
        self.tick((), self._last_now_secs if now_secs is None else now_secs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, exc_value: BaseException | None, _traceback: object) -> None:
        try:
            self.close()
        except PersistenceError as failure:
            raise_or_add_note(failure, exc_value)

    def _track_agent(self, agent: Agent) -> _TrackedAgent:
        run_id = agent.metadata.run_id
        tracked = self._tracked.get(run_id)
        if tracked is not None and tracked.last_seen_tick == self._tick_count:
            raise to_run_error(
                RunIdInUse(
                    f"two agents in one tick have the run id {run_id!r}; expected unique ids"
                ),
                run_id,
            )
        if tracked is not None and tracked.agent is not agent and not tracked.is_same_agent(agent):
            # A different agent replaces the tracked one, whose last changes must still be saved.
            if not tracked.conflicts.conflict_type:
                self._submit_if_due(
                    tracked, tracked.submitted_at, is_final=tracked.has_snapshot_error
                )
            tracked = _TrackedAgent(run_id, agent, claim=tracked.claim)
            self._tracked[run_id] = tracked
        elif tracked is None:
            tracked = _TrackedAgent(run_id, agent)
            self._tracked[run_id] = tracked
        tracked.agent = agent
        tracked.last_seen_tick = self._tick_count
        return tracked

    def _submit_if_due(self, tracked: _TrackedAgent, now: int, is_final: bool = False) -> None:
        """Submit a snapshot if one is due. `is_final` means that the agent is being removed."""
        failure_key = FailureKey(tracked.run_id, tracked.conflicts)
        try:
            if not self._is_due(tracked, now, is_final):
                return
            self._submit(tracked, now)
            self._lane.clear_unsaved_error(failure_key)
            tracked.has_snapshot_error = False
        except LaneClosed as error:
            error.run_id = tracked.run_id
            raise
        except _INVALID_AGENT_ERRORS as error:
            failure = to_run_error(error, tracked.run_id)
            self._lane.report_unsaved(failure_key, failure, is_persistent=not is_final)
            tracked.has_snapshot_error = True
        # Update the fingerprint after an error too, so that it is not reported on every tick.
        with suppress(AttributeError, TypeError):  # The agent may lack a component.
            tracked.fingerprint = copy_fingerprint(tracked.agent)
            tracked.submitted_at = now

    def _submit(self, tracked: _TrackedAgent, now: int) -> None:
        tracked.conflicts.has_no_unsaved_changes = self._has_no_unsaved_changes(tracked)
        snapshot = snapshot_agent(tracked.agent, now)
        has_stopped = tracked.agent.state.status in STOPPED_STATUSES
        if tracked.claim is None and not has_stopped:
            tracked.claim = self._lane.claim_run(tracked.run_id)
        self._lane.submit(snapshot, on_conflict=tracked.conflicts)
        tracked.latest = None if has_stopped else snapshot
        tracked.submitted_id = get_lineage(snapshot).snapshot_id
        if has_stopped:
            self._release_claim(tracked)

    def _release_claim(self, tracked: _TrackedAgent) -> None:
        if tracked.claim is not None:
            self._lane.release_claim(tracked.run_id, tracked.claim)
            tracked.claim = None

    def _get_version_token(self, tracked: _TrackedAgent) -> VersionToken | None:
        return self._committer.get_version_token(tracked.agent.metadata.writer.latest)

    def _has_no_unsaved_changes(self, tracked: _TrackedAgent) -> bool:
        version_token = self._get_version_token(tracked)
        if version_token is None or version_token.saved_ids:
            return False  # The agent was not restored from this store, or has saved since.
        if tracked.fingerprint is None:
            return is_unchanged_since_restore(tracked.agent)
        return tracked.conflicts.has_no_unsaved_changes and not tracked.has_changed()

    def _is_due(self, tracked: _TrackedAgent, now: int, is_final: bool) -> bool:
        conflict = tracked.conflicts.conflict_type
        if conflict and self._has_reacquired_run(tracked):
            tracked.conflicts.conflict_type = None
            return True
        if conflict:
            return self._halt_agent(tracked, conflict)
        if tracked.fingerprint is None or tracked.has_changed():
            return True
        if is_final and (
            tracked.has_snapshot_error or has_any_change(tracked.agent, tracked.fingerprint)
        ):
            return True
        # `abs` prevents a backward clock step from delaying the heartbeat.
        is_heartbeat_due = is_final or abs(now - tracked.submitted_at) >= self._heartbeat_secs
        return is_heartbeat_due and tracked.agent.state.status not in STOPPED_STATUSES

    def _has_reacquired_run(self, tracked: _TrackedAgent) -> bool:
        """Return whether the host has called `take_over` or saved the agent since the conflict."""
        version_token = self._get_version_token(tracked)
        if version_token and version_token.is_later_than(tracked.submitted_id):
            return True
        return self._committer.is_taken_over(tracked.run_id)

    def _halt_agent(self, tracked: _TrackedAgent, conflict: type[RunConflict]) -> bool:
        """Stop an agent after a conflict. Return whether its snapshot must still be submitted."""
        state = tracked.agent.state
        if conflict is RunCancelled:
            # One more save, as cancelled, preserves the agent's last turn.
            state.status = AgentStatus.CANCELLED
            return tracked.has_changed()

        # A final status, or the first change after a restore, must not be lost silently. Submitting
        # it makes the next flush raise the conflict.
        has_stopped = state.status in STOPPED_STATUSES
        must_report_conflict = has_stopped or tracked.conflicts.has_no_unsaved_changes
        is_due = must_report_conflict and conflict is not RunDeleted and tracked.has_changed()
        if not has_stopped:
            state.status = AgentStatus.CANCELLED if conflict is RunDeleted else AgentStatus.PAUSED
            if not is_due:  # The dispatcher's own status change must not be reported later.
                tracked.fingerprint = copy_fingerprint(tracked.agent)
        return is_due

    def _poll_if_due(self, now: int) -> None:
        """Have the lane poll for cancels, once a second by the host's or the monotonic clock."""
        if now == self._polled_at_secs and time.monotonic() - self._polled_at_monotonic < 1:
            return
        self._polled_at_secs = now
        self._polled_at_monotonic = time.monotonic()
        live_saves = [
            QueuedSave(tracked.latest, tracked.conflicts)
            for tracked in list(self._tracked.values())
            if tracked.latest and not tracked.conflicts.conflict_type
        ]
        if live_saves:
            self._lane.poll_runs(live_saves)
