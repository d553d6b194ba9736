"""`AgentStatus`, and its mapping to the stored statuses.

`make` checks that each table here covers every value of its enum in the schemas.
"""

from enum import Enum, StrEnum, auto
from typing import NoReturn

from leviath_persistence.errors import InvalidArgument
from leviath_persistence.models.generated import (
    Children,
    FanOutWorkers,
    InteractionPoint,
    NeedsSetup,
    RunStatus,
    StageRunStatus,
    TaintGate,
    ToolApproval,
    UserPrompt,
    WaitReason,
)


class AgentStatus(StrEnum):
    """The status of an agent in its host."""

    IDLE = "idle"
    ACTIVE = "active"
    WAITING = "waiting"
    PAUSED = "paused"
    COMPLETE = "complete"
    ERROR = "error"
    CANCELLED = "cancelled"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise InvalidArgument(f"status: expected one of {', '.join(cls)}, got {value!r}")


STOPPED_STATUSES = frozenset({AgentStatus.COMPLETE, AgentStatus.ERROR, AgentStatus.CANCELLED})
BLOCKED_STATUSES = frozenset({AgentStatus.WAITING, AgentStatus.PAUSED})
WORKING_STATUSES = frozenset({AgentStatus.IDLE, AgentStatus.ACTIVE})

_STORED_STATUSES = {
    AgentStatus.IDLE: (RunStatus.RUNNING, StageRunStatus.ACTIVE),
    AgentStatus.ACTIVE: (RunStatus.RUNNING, StageRunStatus.ACTIVE),
    AgentStatus.PAUSED: (RunStatus.PAUSED, StageRunStatus.ACTIVE),
    AgentStatus.WAITING: (RunStatus.WAITING_INPUT, StageRunStatus.WAITING_INPUT),
    AgentStatus.COMPLETE: (RunStatus.COMPLETE, StageRunStatus.COMPLETE),
    AgentStatus.ERROR: (RunStatus.ERROR, StageRunStatus.ERROR),
    AgentStatus.CANCELLED: (RunStatus.CANCELLED, StageRunStatus.ERROR),
}

AGENT_STATUS_BY_RUN_STATUS = {
    RunStatus.STARTING: AgentStatus.IDLE,
    RunStatus.RUNNING: AgentStatus.ACTIVE,
    RunStatus.PAUSED: AgentStatus.PAUSED,
    RunStatus.WAITING_INPUT: AgentStatus.WAITING,
    RunStatus.COMPLETE: AgentStatus.COMPLETE,
    RunStatus.COMPLETE_INTERACTIVE: AgentStatus.COMPLETE,
    RunStatus.ERROR: AgentStatus.ERROR,
    RunStatus.CANCELLED: AgentStatus.CANCELLED,
}

STAGE_HAS_ENDED = {
    StageRunStatus.PENDING: False,
    StageRunStatus.ACTIVE: False,
    StageRunStatus.WAITING_INPUT: False,
    StageRunStatus.COMPLETE: True,
    StageRunStatus.ERROR: True,
    StageRunStatus.SKIPPED: True,
}

READ_ONLY_STAGE_STATUSES: set[StageRunStatus] = set()
"""The stage statuses that only Leviath writes. `make` checks that the ledger writes all others."""


class WaitTarget(Enum):
    """The party that a waiting run is blocked on."""

    PERSON = auto()
    OTHER_AGENTS = auto()
    """The wait counts as working time."""
    OPERATOR = auto()
    """A person who must fix the setup. The run's status is paused."""


WAIT_TARGETS: dict[type, WaitTarget] = {
    ToolApproval: WaitTarget.PERSON,
    UserPrompt: WaitTarget.PERSON,
    TaintGate: WaitTarget.PERSON,
    InteractionPoint: WaitTarget.PERSON,
    FanOutWorkers: WaitTarget.OTHER_AGENTS,
    Children: WaitTarget.OTHER_AGENTS,
    NeedsSetup: WaitTarget.OPERATOR,
}


def run_status_from(status: AgentStatus) -> RunStatus:
    """Return the status that `meta.json` stores for an agent with `status`."""
    return _STORED_STATUSES[AgentStatus(status)][0]


def stage_status_from(status: AgentStatus) -> StageRunStatus:
    """Return the status that `stages.json` stores for the current stage, given `status`."""
    return _STORED_STATUSES[AgentStatus(status)][1]


def _get_wait_target(reason: WaitReason | None) -> WaitTarget | None:
    """Return the target of `reason` or of its base class, or None for an unknown reason."""
    return next((WAIT_TARGETS[base] for base in type(reason).__mro__ if base in WAIT_TARGETS), None)


def is_waiting_for_agents(reason: WaitReason | None) -> bool:
    return _get_wait_target(reason) is WaitTarget.OTHER_AGENTS


def get_status_for_wait(reason: WaitReason) -> AgentStatus:
    return (
        AgentStatus.PAUSED
        if _get_wait_target(reason) is WaitTarget.OPERATOR
        else AgentStatus.WAITING
    )


def clock_runs(status: AgentStatus | None, waiting_on: WaitReason | None) -> bool:
    """Return whether the work clock runs: while active, or while waiting for other agents."""
    return status in WORKING_STATUSES or (
        status == AgentStatus.WAITING and is_waiting_for_agents(waiting_on)
    )
