"""Values derived from a run's `meta.json`.

On start-up, Leviath's daemon sets the status `error` on each live run that it cannot resume. Such a
run is *interrupted*, not failed, so these functions use its status before the interruption.
"""

from leviath_persistence.core.clock import compute_elapsed_secs
from leviath_persistence.core.status import (
    AGENT_STATUS_BY_RUN_STATUS,
    BLOCKED_STATUSES,
    STOPPED_STATUSES,
    AgentStatus,
    clock_runs,
    get_status_for_wait,
    is_waiting_for_agents,
)
from leviath_persistence.models.generated import RunMeta, RunStatus

INTERRUPTED_ERROR_PREFIX = "the daemon exited while this run was active"


def was_interrupted(meta: RunMeta) -> bool:
    """Return whether the status `error` was set by a restarting daemon, and not by a failure."""
    return meta.status is RunStatus.ERROR and (meta.error or "").startswith(
        INTERRUPTED_ERROR_PREFIX
    )


def get_agent_status(meta: RunMeta) -> AgentStatus | None:
    """Return the run's status before any interruption, or None for an undeclared value."""
    if not was_interrupted(meta):
        return AGENT_STATUS_BY_RUN_STATUS.get(meta.status)
    if meta.waiting_on is not None:
        return get_status_for_wait(meta.waiting_on)
    is_clock_running = meta.active is not None and meta.active.since is not None
    return AgentStatus.ACTIVE if is_clock_running else AgentStatus.PAUSED


def has_stopped(meta: RunMeta) -> bool:
    """Return whether the run completed, failed or was cancelled. False if it was interrupted."""
    return get_agent_status(meta) in STOPPED_STATUSES


def needs_person(meta: RunMeta) -> bool | None:
    """Return whether the run is blocked on a person, or None if its wait reason is unknown."""
    status = get_agent_status(meta)
    if status is not None and status not in BLOCKED_STATUSES:
        return False
    if meta.waiting_on is not None:
        return not is_waiting_for_agents(meta.waiting_on)
    return False if status is AgentStatus.PAUSED else None


def should_be_working(meta: RunMeta) -> bool:
    return clock_runs(get_agent_status(meta), meta.waiting_on)


def get_last_alive_time(meta: RunMeta) -> int:
    """Return the last time at which the run's host is known to have been running."""
    if not was_interrupted(meta):
        return meta.updated_at
    # The daemon overwrote the last heartbeat in `updated_at`, possibly days later.
    times = [meta.started_at, meta.last_progress_at, meta.active.since if meta.active else None]
    latest = max(time for time in times if time is not None)
    return min(meta.updated_at, latest)


def get_clock_end_time(meta: RunMeta, now_secs: int) -> int:
    """Return the time up to which a clock counts. A cancel or interruption leaves `since` set."""
    return (
        get_last_alive_time(meta)
        if AGENT_STATUS_BY_RUN_STATUS.get(meta.status) in STOPPED_STATUSES
        else now_secs
    )


def working_secs(meta: RunMeta, now_secs: int) -> int:
    """Return the run's working time at `now_secs`, excluding pauses and waits for a person."""
    if meta.active is None:
        return max(0, get_last_alive_time(meta) - meta.started_at)
    return compute_elapsed_secs(meta.active, get_clock_end_time(meta, now_secs))


def idle_secs(meta: RunMeta, now_secs: int) -> int:
    """Return the seconds since the last progress. A large value does not imply a dead host."""
    last = meta.updated_at if meta.last_progress_at is None else meta.last_progress_at
    return max(0, now_secs - last)


def get_priced_usd(meta: RunMeta) -> float:
    return meta.cost_priced_usd if meta.cost_usd is None else meta.cost_usd
