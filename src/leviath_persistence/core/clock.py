"""Accounting of working time."""

from dataclasses import dataclass, field
from typing import NamedTuple

from leviath_persistence.core.keys import NOT_SAVED
from leviath_persistence.core.outcome import FinalOutput
from leviath_persistence.core.status import AgentStatus
from leviath_persistence.models.base import build_model
from leviath_persistence.models.generated import ActiveClock

_NEVER_STARTED = ActiveClock()


def compute_elapsed_secs(clock: ActiveClock, now_secs: int) -> int:
    if clock.since is None:
        return clock.banked_secs
    return clock.banked_secs + max(0, now_secs - clock.since)


def set_clock_running(clock: ActiveClock | None, is_running: bool, now_secs: int) -> ActiveClock:
    """Return `clock` started or stopped at `now_secs`, or the same object if unchanged."""
    clock = clock or _NEVER_STARTED
    was_running = clock.since is not None
    if is_running == was_running:
        return clock
    keys = {
        "banked_secs": compute_elapsed_secs(clock, now_secs),
        "since": now_secs if is_running else None,
    }
    return build_model(ActiveClock, clock, keys)


class Progress(NamedTuple):
    """A change in any of these fields counts as progress."""

    iteration: int
    stage_index: int
    stage_name: str
    status: AgentStatus


@dataclass(slots=True)
class WorkClock:
    """The run's working time and last progress time. `snapshot_agent` updates it."""

    active: ActiveClock | None = None
    last_progress_at: int | None = None
    progress: Progress | None = field(default=None, metadata=NOT_SAVED)
    """Not public. The progress values at `last_progress_at`."""
    was_stopped: bool = field(default=False, repr=False, compare=False, metadata=NOT_SAVED)
    """Not public. Whether the run was stopped at the last update."""
    answer_at_stop: FinalOutput | None = field(
        default=None, repr=False, compare=False, metadata=NOT_SAVED
    )
    """Not public. The run's answer at that update."""
