"""Immutable values for the state of a run at one time."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, replace
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, GetPydanticSchema
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import CoreSchema

from leviath_persistence.core.change_tracking.events import SnapshotEvents
from leviath_persistence.core.change_tracking.lineage import SnapshotLineage
from leviath_persistence.errors import Fault, InvalidDocument, UnsupportedFormat
from leviath_persistence.models.base import to_generated_model
from leviath_persistence.models.generated import (
    ContextSnapshot,
    NeedsSetup,
    RunMeta,
    StageRecord,
    UnknownWaitReason,
)
from leviath_persistence.models.serialization import build_serialization_schema

# pydantic must validate and serialize only the four public fields of a `Snapshot`.
_OPAQUE = GetPydanticSchema(lambda _source, handler: handler(Any))


@dataclass(frozen=True)
class Snapshot:
    """The contents of a run's files at one time. A save leaves the file of a None part unchanged.

    A snapshot from `snapshot_agent` or `RunStore.load` also has a lineage, which pickling and
    `dataclasses.replace` preserve and equality ignores.
    """

    meta: RunMeta
    context: ContextSnapshot | None = None
    stages: Sequence[StageRecord] | None = None
    answer: str | None = None
    lineage: InitVar[Annotated[SnapshotLineage | None, _OPAQUE, SkipJsonSchema()]] = None
    """Not public. Read it with `get_lineage`."""
    events: InitVar[Annotated[SnapshotEvents | None, _OPAQUE, SkipJsonSchema()]] = None
    """Not public. Read it with `get_events`."""
    predecessors: InitVar[Annotated[Sequence[Any] | None, _OPAQUE, SkipJsonSchema()]] = None
    """Not public. Read it with `get_predecessors`."""

    def __post_init__(
        self,
        lineage: SnapshotLineage | None,
        events: SnapshotEvents | None,
        predecessors: "Sequence[Snapshot] | None",
    ) -> None:
        parts = vars(self)  # The dataclass is frozen, so assign through `vars`.
        parts["lineage"] = lineage
        parts["events"] = events
        parts["predecessors"] = predecessors
        parts["meta"] = to_generated_model(self.meta, RunMeta, "meta")
        if self.context is not None:
            parts["context"] = to_generated_model(self.context, ContextSnapshot, "context")
        if self.stages is not None:
            parts["stages"] = tuple(
                to_generated_model(record, StageRecord, "stages") for record in self.stages
            )


class Point(Sequence[Any]):
    """The state of a run at one step of its journal.

    It unpacks and compares as `at, meta, context`.
    """

    answer: str | None = None
    """The answer that `meta` describes, if the journal has it."""
    _commit_id = ""

    def __init__(
        self, at: int, meta: RunMeta, context: ContextSnapshot | Callable[[], ContextSnapshot]
    ) -> None:
        self.at = at
        self.meta = meta
        self._context = context

    @property
    def context(self) -> ContextSnapshot:
        """The window at this point. It is built lazily, so skipping a point costs no copy."""
        context = self._context
        if callable(context):
            context = self._context = context()
        return context

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return (self.at, self.meta, self.context)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Point, tuple)) and self[:] == other[:]

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return "Point(at={!r}, meta={!r}, context={!r})".format(*self)

    @classmethod
    def __get_pydantic_core_schema__(
        cls, _source: type, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return build_serialization_schema(cls, ServedPoint, _serialize_point, handler)


@dataclass
class ServedPoint:
    """The state of a run at one step of its journal."""

    at: int
    meta: RunMeta
    context: ContextSnapshot
    answer: str | None


def _serialize_point(point: Point) -> ServedPoint:
    return ServedPoint(point.at, point.meta, point.context, point.answer)


def build_committed_point(
    commit_id: str, at: int, meta: RunMeta, context: Callable[[], ContextSnapshot]
) -> Point:
    """Return a point with the `commit_id` that `rewind` records."""
    point = Point(at, meta, context)
    point._commit_id = commit_id
    return point


def get_commit_id(point: Point) -> str:
    """Return the point's commit id. It is empty for Leviath's points and for manual ones."""
    return point._commit_id


def require_snapshot(value: object) -> None:
    if not isinstance(value, Snapshot):
        cause = f"expected a Snapshot, got {type(value).__name__}"
        raise InvalidDocument("snapshot", Fault("", cause))


def get_lineage(snapshot: Snapshot) -> SnapshotLineage:
    """Return the lineage.

    A manual snapshot, or one with a changed run id, has no stored ancestor.
    """
    lineage: SnapshotLineage | None = vars(snapshot)["lineage"]
    run_id = snapshot.meta.run_id
    if lineage is None:
        return SnapshotLineage(run_id)
    if lineage.run_id != run_id:
        return SnapshotLineage(run_id, snapshot_ids=lineage.snapshot_ids)
    return lineage


def get_events(snapshot: Snapshot) -> SnapshotEvents | None:
    """Return the snapshot's events, or None unless it is from `snapshot_agent`."""
    events: SnapshotEvents | None = vars(snapshot)["events"]
    return events


def get_predecessors(snapshot: Snapshot) -> Sequence[Snapshot] | None:
    """Return the queued snapshots that a lane commits before this one. None outside a lane."""
    predecessors: Sequence[Snapshot] | None = vars(snapshot)["predecessors"]
    return predecessors


def fill_missing_parts(old: Snapshot, new: Snapshot) -> Snapshot:
    """Return `new`, with each part that it lacks taken from `old`."""
    missing_parts: dict[str, Any] = {}
    if new.context is None and old.context is not None:
        missing_parts["context"] = old.context
    if not new.stages and old.stages is not None:
        missing_parts["stages"] = old.stages
    if new.answer is None and new.meta.final_output and old.answer is not None:
        missing_parts["answer"] = old.answer
    return replace(new, **missing_parts) if missing_parts else new


def require_declared_enum_values(snapshot: Snapshot, consequence: str) -> None:
    """Raise `UnsupportedFormat` for a status, wait reason or blocker that the schemas lack."""
    meta = snapshot.meta
    reason = meta.waiting_on
    undeclared_values: list[tuple[str, str]] = [
        ("stage status", stage.status) for stage in snapshot.stages or () if not stage.status.known
    ]
    if not meta.status.known:
        undeclared_values.append(("status", meta.status))
    if type(reason) is UnknownWaitReason:
        undeclared_values.append(("waiting_on reason", reason.reason))
    elif type(reason) is NeedsSetup and not reason.blocker.known:
        undeclared_values.append(("waiting_on blocker", reason.blocker))
    if undeclared_values:
        description = " and ".join(
            f"the {location} {str(value)!r}" for location, value in undeclared_values
        )
        raise UnsupportedFormat(
            f"run {meta.run_id!r} has {description}, unknown to Leviath 0.6.4, so {consequence}"
        )
