# Generated from schemas/ by `make`. Do not edit.

from typing import Annotated

from pydantic import StrictBool, StrictStr

from leviath_persistence.models.base import Model
from leviath_persistence.models.fields import Field
from leviath_persistence.models.frozen import Mapping, Sequence

from .common_schema import Count, UnixTime, Usd
from .context_schema import ContextSnapshot, Part, RegionEntrySnapshot, RegionSnapshot
from .meta_schema import RunMeta, RunStatus
from .stages_schema import StageRecord


class RunIdentity(Model):
    """The creator of a journal."""

    machine_id: Annotated[
        StrictStr,
        Field(description="The writer's machine; `leviath-persistence` for this library."),
    ]
    """The writer's machine; `leviath-persistence` for this library."""

    world_id: Annotated[
        StrictStr, Field(description="The writer's process; empty for this library.")
    ]
    """The writer's process; empty for this library."""

    run_id: Annotated[StrictStr, Field(description="The run's id.")]
    """The run's id."""

    created_at: Annotated[UnixTime, Field(description="When the journal was created.")]
    """When the journal was created."""


class KeptRange(Model):
    """A contiguous range of entries that a region retains."""

    old_position: Annotated[Count, Field(description="The range's start index in the old region.")]
    """The range's start index in the old region."""

    new_position: Annotated[Count, Field(description="The range's start index in the new region.")]
    """The range's start index in the new region."""

    count: Annotated[Count, Field(description="The number of entries.")]
    """The number of entries."""


class Seal(Model):
    """The commit record of a transaction, padded with spaces to 376 bytes. A checksum is the data's length times 2^32, plus its CRC-32."""

    id: Annotated[
        StrictStr,
        Field(description="The commit id, from which a loaded snapshot descends."),
    ]
    """The commit id, from which a loaded snapshot descends."""

    writer: Annotated[
        StrictStr,
        Field(
            description="The writer id of the snapshot's agent; empty for a manual snapshot. It ends in `!` if a lane saved the snapshot as cancelled."
        ),
    ]
    """The writer id of the snapshot's agent; empty for a manual snapshot. It ends in `!` if a lane saved the snapshot as cancelled."""

    number: Annotated[Count, Field(description="The snapshot's sequence number for that writer.")]
    """The snapshot's sequence number for that writer."""

    start: Annotated[Count, Field(description="The file offset of the transaction's first record.")]
    """The file offset of the transaction's first record."""

    checksum: Annotated[
        Count,
        Field(description="The checksum of the bytes from `start` up to this record."),
    ]
    """The checksum of the bytes from `start` up to this record."""

    views: Annotated[
        Mapping[str, Count],
        Field(
            description="The checksum of each view, by file name. For `meta.json`, it excludes the `updated_at` line."
        ),
    ]
    """The checksum of each view, by file name. For `meta.json`, it excludes the `updated_at` line."""

    checkpoint_start: Annotated[
        Count,
        Field(description="The `start` of the last transaction with a `Checkpoint`."),
    ]
    """The `start` of the last transaction with a `Checkpoint`."""

    skipped_bytes: Annotated[
        Count,
        Field(description="The total size of the steps since that checkpoint that Leviath skips."),
    ]
    """The total size of the steps since that checkpoint that Leviath skips."""

    only_cancels: Annotated[
        StrictBool, Field(description="Whether the transaction only cancelled the run.")
    ]
    """Whether the transaction only cancelled the run."""

    grouped: Annotated[
        StrictBool,
        Field(
            description="Whether the transaction was appended and synced with the previous one, which a power failure may therefore also have torn.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = False
    """Whether the transaction was appended and synced with the previous one, which a power failure may therefore also have torn."""


class RegionName(Model):
    """Names a region."""

    name: Annotated[StrictStr, Field(description="The region's name.")]
    """The region's name."""


class InferenceUsage(Model):
    """One call to a model."""

    kind: Annotated[
        StrictStr,
        Field(description="The call's purpose: `stage`, `compaction`, `title` or `routing`."),
    ] = "stage"
    """The call's purpose: `stage`, `compaction`, `title` or `routing`."""

    stage: Annotated[StrictStr, Field(description="The stage that made it; empty for a title.")]
    """The stage that made it; empty for a title."""

    iteration: Annotated[Count, Field(description="The run's turn count at the time.")]
    """The run's turn count at the time."""

    provider: Annotated[StrictStr, Field(description="The provider's name.")]
    """The provider's name."""

    model: Annotated[StrictStr, Field(description="The model's name at that provider.")]
    """The model's name at that provider."""

    prompt_tokens: Annotated[
        Count,
        Field(description="Input tokens, not counting cache reads or cache writes."),
    ]
    """Input tokens, not counting cache reads or cache writes."""

    completion_tokens: Annotated[Count, Field(description="Tokens that the model generated.")]
    """Tokens that the model generated."""

    cached_tokens: Annotated[
        Count, Field(description="Input tokens read from the prompt cache.")
    ] = 0
    """Input tokens read from the prompt cache."""

    cache_write_tokens: Annotated[
        Count, Field(description="Input tokens written to the prompt cache.")
    ] = 0
    """Input tokens written to the prompt cache."""

    cost_usd: Annotated[
        Usd | None,
        Field(
            description="The call's cost. Null means unknown.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The call's cost. Null means unknown."""

    cost_reported_by_provider: Annotated[
        StrictBool | None,
        Field(
            description="True if the provider reported the cost, false if it was computed from a rate card.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """True if the provider reported the cost, false if it was computed from a rate card."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class StatusRecord(Model):
    """A status change."""

    status: Annotated[RunStatus, Field(description="The new status.")]
    """The new status."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class ToolBatchCall(Model):
    """One call of a batch."""

    id: Annotated[StrictStr, Field(description="Pairs the call with its result.")]
    """Pairs the call with its result."""

    name: Annotated[StrictStr, Field(description="The tool to run.")]
    """The tool to run."""

    arguments: Annotated[
        StrictStr,
        Field(
            description="The tool's input as JSON text. If it does not parse, the text itself is the input."
        ),
    ]
    """The tool's input as JSON text. If it does not parse, the text itself is the input."""

    result: Annotated[
        StrictStr | Sequence[Part] | None,
        Field(
            description="The tool's result; null until it finishes.",
            union_mode="left_to_right",
        ),
    ] = None
    """The tool's result; null until it finishes."""

    thought_signature: Annotated[
        StrictStr | None,
        Field(
            description="An opaque token that the provider requires when this call is sent again.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """An opaque token that the provider requires when this call is sent again."""


class ToolCallDone(Model):
    """The result of a call in the last batch."""

    iteration: Annotated[Count, Field(description="The batch's turn.")]
    """The batch's turn."""

    call_id: Annotated[StrictStr, Field(description="The call's `id`.")]
    """The call's `id`."""

    result: Annotated[
        StrictStr | Sequence[Part],
        Field(description="The tool's result.", union_mode="left_to_right"),
    ]
    """The tool's result."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class StageChange(Model):
    """A new value for one record of the ledger."""

    position: Annotated[Count, Field(description="The record's index in the ledger.")]
    """The record's index in the ledger."""

    kept_visits: Annotated[
        Count,
        Field(description="The number of the old record's visits that precede those in `record`."),
    ]
    """The number of the old record's visits that precede those in `record`."""

    record: Annotated[StageRecord, Field(description="The record, without the retained visits.")]
    """The record, without the retained visits."""


class ToolBatch(Model):
    """A turn's tool calls, written before they run."""

    calls: Annotated[Sequence[ToolBatchCall], Field(description="The calls, in the model's order.")]
    """The calls, in the model's order."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""

    stage_index: Annotated[Count, Field(description="The index of the turn's stage.")] = 0
    """The index of the turn's stage."""

    iteration: Annotated[Count, Field(description="The turn's number.")] = 0
    """The turn's number."""

    response: Annotated[StrictStr, Field(description="The text of the model's reply.")] = ""
    """The text of the model's reply."""


class OpeningRecord(Model):
    """The begin record: the changes of a transaction that Leviath's steps cannot express."""

    stage_count: Annotated[Count, Field(description="The new number of records in the ledger.")]
    """The new number of records in the ledger."""

    stages: Annotated[
        Sequence[StageChange],
        Field(description="The records that changed; with a `Checkpoint`, all of them."),
    ]
    """The records that changed; with a `Checkpoint`, all of them."""

    answer: Annotated[
        StrictStr | None,
        Field(
            description="The answer, if it changed or the step is a `Checkpoint`. It is valid while the meta describes an answer.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The answer, if it changed or the step is a `Checkpoint`. It is valid while the meta describes an answer."""

    new_entries: Annotated[
        Mapping[str, Sequence[Count | RegionEntrySnapshot]] | None,
        Field(
            description="The new entries by region name, in append order. A number is an index into the region after this transaction's step. Version 0.4.0 stored an entire entry if it was already evicted. Null means unknown.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The new entries by region name, in append order. A number is an index into the region after this transaction's step. Version 0.4.0 stored an entire entry if it was already evicted. Null means unknown."""

    edited_entries: Annotated[
        Mapping[str, Sequence[Count]],
        Field(
            description="By region name, the indexes after this transaction's step of entries that are revisions of earlier ones.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = {}
    """By region name, the indexes after this transaction's step of entries that are revisions of earlier ones."""

    rewound_to: Annotated[
        StrictStr | None,
        Field(
            description="The point that the agent was rewound to before the new entries: the `id` and `start` of its commit record, joined by a hyphen. Empty if that point has no commit record.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The point that the agent was rewound to before the new entries: the `id` and `start` of its commit record, joined by a hyphen. Empty if that point has no commit record."""

    last_event: Annotated[
        Count,
        Field(
            description="The sequence number of the agent's latest event. Its next transaction records only later events."
        ),
    ] = 0
    """The sequence number of the agent's latest event. Its next transaction records only later events."""

    event_ids: Annotated[
        Sequence[StrictStr],
        Field(
            description="The nonces of the events in this transaction, so that a copy of the agent does not record them again.",
            json_schema_extra={"x-omit-when": "empty"},
        ),
    ] = []
    """The nonces of the events in this transaction, so that a copy of the agent does not record them again."""


class RegionAppend(Model):
    """Entries to append to a region."""

    name: Annotated[StrictStr, Field(description="The region's name.")]
    """The region's name."""

    entries: Annotated[Sequence[RegionEntrySnapshot], Field(description="The new entries.")]
    """The new entries."""

    current_tokens: Annotated[Count, Field(description="The region's new size in tokens.")]
    """The region's new size in tokens."""


class RegionChange(Model):
    """An object with one key, the kind of change."""

    set: Annotated[
        RegionSnapshot | None,
        Field(
            alias="Set",
            description="Replaces the region of that name, or appends a new region.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Replaces the region of that name, or appends a new region."""

    append: Annotated[
        RegionAppend | None,
        Field(
            alias="Append",
            description="Appends entries to the region of that name, if it exists.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Appends entries to the region of that name, if it exists."""

    clear: Annotated[
        RegionName | None,
        Field(
            alias="Clear",
            description="Empties the region of that name, if it exists.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Empties the region of that name, if it exists."""

    remove: Annotated[
        RegionName | None,
        Field(
            alias="Remove",
            description="Removes a region from the window.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """Removes a region from the window."""


class HeaderRecord(Model):
    """The run's state when the journal was created."""

    identity: Annotated[
        RunIdentity | None,
        Field(description="The journal's creator. Leviath requires it."),
    ] = None
    """The journal's creator. Leviath requires it."""

    meta: Annotated[RunMeta, Field(description="The new meta.")]
    """The new meta."""


class WindowRecord(Model):
    """The entire window."""

    snapshot: Annotated[ContextSnapshot, Field(description="The new window.")]
    """The new window."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class CheckpointRecord(Model):
    """The meta and the entire window."""

    meta: Annotated[RunMeta, Field(description="The new meta.")]
    """The new meta."""

    context: Annotated[ContextSnapshot, Field(description="The new window.")]
    """The new window."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class ContextDelta(Model):
    """The difference between two windows."""

    stage_name: Annotated[StrictStr, Field(description="The window's new `stage_name`.")]
    """The window's new `stage_name`."""

    total_tokens: Annotated[Count, Field(description="The window's new `total_tokens`.")]
    """The window's new `total_tokens`."""

    max_tokens: Annotated[Count, Field(description="The window's new `max_tokens`.")]
    """The window's new `max_tokens`."""

    regions: Annotated[Sequence[RegionChange], Field(description="Changes to regions, in order.")]
    """Changes to regions, in order."""


class SpliceRecord(Model):
    """Like `Progress`, but a region that is `Set` holds only its new entries."""

    meta: Annotated[RunMeta, Field(description="The new meta.")]
    """The new meta."""

    delta: Annotated[ContextDelta, Field(description="The window delta.")]
    """The window delta."""

    kept: Annotated[
        Mapping[str, Sequence[KeptRange]],
        Field(
            description="By region name, the ranges of old entries to insert among the new ones, in order."
        ),
    ]
    """By region name, the ranges of old entries to insert among the new ones, in order."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class ProgressRecord(Model):
    """The most common step: the meta and a window delta."""

    meta: Annotated[RunMeta, Field(description="The new meta.")]
    """The new meta."""

    delta: Annotated[ContextDelta, Field(description="The window delta.")]
    """The window delta."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class DiffRecord(Model):
    """A window delta without a meta."""

    delta: Annotated[ContextDelta, Field(description="The window delta.")]
    """The window delta."""

    at: Annotated[UnixTime, Field(description="When the record was written.")]
    """When the record was written."""


class JournalRecord(Model):
    """An object whose only key is the record's tag. Unlisted tags change neither the meta nor the window."""

    header: Annotated[
        HeaderRecord | None,
        Field(
            alias="Header",
            description="The first record.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The first record."""

    context_checkpoint: Annotated[
        WindowRecord | None,
        Field(
            alias="ContextCheckpoint",
            description="A step with the entire window.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A step with the entire window."""

    progress: Annotated[
        ProgressRecord | None,
        Field(
            alias="Progress",
            description="A step with the meta and a window delta.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A step with the meta and a window delta."""

    checkpoint: Annotated[
        CheckpointRecord | None,
        Field(
            alias="Checkpoint",
            description="A step with the meta and the entire window.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A step with the meta and the entire window."""

    context_diff: Annotated[
        DiffRecord | None,
        Field(
            alias="ContextDiff",
            description="A step with a window delta.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A step with a window delta."""

    status_changed: Annotated[
        StatusRecord | None,
        Field(
            alias="StatusChanged",
            description="A new status.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A new status."""

    inference_usage: Annotated[
        InferenceUsage | None,
        Field(
            alias="InferenceUsage",
            description="A model call.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A model call."""

    tool_batch: Annotated[
        ToolBatch | None,
        Field(
            alias="ToolBatch",
            description="A turn's tool calls.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A turn's tool calls."""

    tool_call_done: Annotated[
        ToolCallDone | None,
        Field(
            alias="ToolCallDone",
            description="One call's result.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """One call's result."""

    save_opening: Annotated[
        OpeningRecord | None,
        Field(
            alias="SaveOpening",
            description="The begin record of a transaction by this library. Leviath skips it.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The begin record of a transaction by this library. Leviath skips it."""

    save_splice: Annotated[
        SpliceRecord | None,
        Field(
            alias="SaveSplice",
            description="A step by this library that repeats no entry. Leviath skips it.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """A step by this library that repeats no entry. Leviath skips it."""

    save_seal: Annotated[
        Seal | None,
        Field(
            alias="SaveSeal",
            description="The commit record of a transaction by this library. Leviath skips it.",
            json_schema_extra={"x-omit-when": "null"},
        ),
    ] = None
    """The commit record of a transaction by this library. Leviath skips it."""
