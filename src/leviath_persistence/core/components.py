"""The components for a run's metadata, state and position in the run tree."""

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from leviath_persistence.core.change_tracking.events import UnsavedEvents
from leviath_persistence.core.change_tracking.lineage import LineageTracker
from leviath_persistence.core.keys import NOT_SAVED, saved_as
from leviath_persistence.core.status import AgentStatus
from leviath_persistence.core.text import encode_utf8
from leviath_persistence.models.base import validate_constructed
from leviath_persistence.models.callback_url import Url
from leviath_persistence.models.generated import (
    OutputSpec,
    ReadPathGrantCounts,
    RunMeta,
    WaitReason,
)
from leviath_persistence.models.secret import Secret

_WAIT_REASON: TypeAdapter[WaitReason] = TypeAdapter(WaitReason, config={"defer_build": True})


@dataclass(slots=True)
class AgentState:
    """An agent's status, stage and iteration.

    `error` is saved only if the status is error, and `waiting_on` only if it is waiting or paused.
    """

    status: AgentStatus
    current_stage: str
    iteration: int = 0
    error: str | None = None
    waiting_on: WaitReason | None = None
    children: list[str] = field(default_factory=list)

    # Validate on assignment, not at a later save. Type checkers must not see `__setattr__`, or they
    # would accept any attribute name.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "status":
                value = AgentStatus(value)
            elif name == "error" and value is not None:
                encode_utf8(value, name)
            elif name == "waiting_on" and value is not None:
                value = validate_constructed(_WAIT_REASON.validate_python, value, name)
            elif name == "children" and isinstance(value, list):
                value = value.copy()
            object.__setattr__(self, name, value)


@dataclass(slots=True)
class RunMetadata:
    """The component that identifies a run and holds its launch parameters.

    It is one of the sources of `RunMeta`, the model of `meta.json`. Each field maps to the key of
    the same name, except that `labels` maps to `metadata` and `unattended` to `yolo`.
    """

    run_id: str
    agent_name: str
    task: str
    workdir: str
    started_at: int
    agent_path: str = ""
    num_stages: int = 1
    labels: dict[str, str] = field(default_factory=dict, metadata=saved_as("metadata"))
    unattended: bool = field(default=False, metadata=saved_as("yolo"))
    _: KW_ONLY
    model: str | None = None
    model_override: str | None = None
    title: str | None = None
    title_error: str | None = None
    parent_run_id: str | None = None
    callback_url: str | None = None
    callback_secret: Secret | str | None = field(default=None, repr=False)
    yolo_profile: str | None = None
    read_paths: ReadPathGrantCounts | None = None
    output_request: OutputSpec | None = None
    blueprint_digest: str | None = None
    origin: RunMeta | None = field(default=None, repr=False, compare=False, metadata=NOT_SAVED)
    """The meta that the run was restored from. It supplies the keys that no component holds."""
    writer: LineageTracker = field(
        default_factory=LineageTracker, repr=False, compare=False, metadata=NOT_SAVED
    )
    """Not public. Tracks the lineage of the agent's snapshots."""
    unsaved: UnsavedEvents = field(
        default_factory=UnsavedEvents, repr=False, compare=False, metadata=NOT_SAVED
    )
    """Not public. The events since the last save, for the journal."""

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "callback_secret" and isinstance(value, str):
                value = Secret(value)
            elif name == "callback_url" and isinstance(value, str):
                value = Url(value)
            elif name == "labels" and isinstance(value, dict):
                value = dict(value)
            elif name in ("writer", "unsaved"):
                # Otherwise `copy.copy` and `dataclasses.replace` would share them between agents.
                value = value.copy()
            object.__setattr__(self, name, value)


@dataclass(slots=True)
class TreePosition:
    """A run's depth in the tree of sub-agents, and the tree's maximum depth."""

    depth: int = 0
    max_child_depth: int = 0
