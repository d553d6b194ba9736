"""Save and read Leviath agent runs. The names in `__all__` are the public API."""

import importlib
import typing

from leviath_persistence import _exports

# Type checkers and bundlers such as PyInstaller read these imports. At run time, `__getattr__`
# imports each name on first use.
if typing.TYPE_CHECKING:
    from leviath_persistence import models as models
    from leviath_persistence import providers as providers
    from leviath_persistence.check.schemas import load_schema
    from leviath_persistence.codec.dump import dump_context, dump_meta, dump_stages
    from leviath_persistence.codec.load import load_context, load_meta, load_stages
    from leviath_persistence.codec.webhook import load_webhook
    from leviath_persistence.core.agent import Agent
    from leviath_persistence.core.clock import WorkClock
    from leviath_persistence.core.components import AgentState, RunMetadata, TreePosition
    from leviath_persistence.core.ledger import StageLedger
    from leviath_persistence.core.mapping.agent import restore_agent, snapshot_agent
    from leviath_persistence.core.mapping.meta import RunMetaSources, RunPosition, build_run_meta
    from leviath_persistence.core.mapping.window import build_context_snapshot
    from leviath_persistence.core.outcome import FinalOutput, RunOutcomeFlags, is_empty_output
    from leviath_persistence.core.run_state import (
        has_stopped,
        idle_secs,
        needs_person,
        was_interrupted,
        working_secs,
    )
    from leviath_persistence.core.snapshot import Point, Snapshot
    from leviath_persistence.core.status import (
        AgentStatus,
        clock_runs,
        run_status_from,
        stage_status_from,
    )
    from leviath_persistence.core.text import entry_text, estimate_tokens
    from leviath_persistence.core.totals import TokenTotals
    from leviath_persistence.core.window import ContextWindow, Region
    from leviath_persistence.errors import (
        AnswerMissing,
        BlobNotFound,
        Fault,
        FileTooLarge,
        InvalidArgument,
        InvalidDocument,
        InvalidRunId,
        InvalidSignature,
        LaneClosed,
        LaneFull,
        PersistenceError,
        RunCancelled,
        RunConflict,
        RunDeleted,
        RunIdInUse,
        RunNotFound,
        RunOwnedByLeviath,
        RunTakenOver,
        StorageError,
        TimedOut,
        UnsupportedFormat,
    )
    from leviath_persistence.follow.wait import RunResult, wait_for_run
    from leviath_persistence.follow.watch import RunChange, watch_runs
    from leviath_persistence.host.agents import Recovery, restore_unfinished, start_agent
    from leviath_persistence.host.dispatcher import SnapshotDispatcher
    from leviath_persistence.host.hand_off import hand_off
    from leviath_persistence.host.hold import hold
    from leviath_persistence.host.lane import WriteLane
    from leviath_persistence.journal.reader import Journal
    from leviath_persistence.models.generated import (
        ActiveClock,
        Artifact,
        ArtifactSpec,
        AssistantTurn,
        BlobRef,
        Children,
        ContextSnapshot,
        Delivery,
        EntryKind,
        FanOutWorkers,
        FinalOutputDescriptor,
        InferenceUsage,
        InteractionPoint,
        KnownWaitReason,
        MimeType,
        NeedsSetup,
        OnValidatorError,
        OutputSpec,
        Part,
        ReadPathGrantCounts,
        RegionEntrySnapshot,
        RegionSnapshot,
        RunFlags,
        RunMeta,
        RunStatus,
        SerializedToolCall,
        SetupBlocker,
        StageModelUse,
        StageRecord,
        StageRunStatus,
        StageVisitRecord,
        TaintGate,
        TaintLevel,
        Text,
        ToolApproval,
        ToolBatch,
        ToolBatchCall,
        ToolResult,
        UnknownWaitReason,
        UserMessage,
        UserPrompt,
        WaitReason,
        WebhookAnswer,
        WebhookEvent,
        WebhookTokens,
    )
    from leviath_persistence.models.secret import Secret
    from leviath_persistence.providers.recording import IncompleteReply
    from leviath_persistence.reports.totals import RunTotals, TreeRow, run_tree, total_runs
    from leviath_persistence.store.disk.names import default_runs_dir
    from leviath_persistence.store.reading.scan import Scan
    from leviath_persistence.store.run_store import RunStore
    from leviath_persistence.store_base.ids import new_run_id
    from leviath_persistence.store_base.listing import RunListing
    from leviath_persistence.store_base.problems import Problem
else:

    def __getattr__(name: str) -> object:
        if name in ("errors", "models", "providers"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(_exports.get_module_name(name)), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "models", "providers"})


__all__ = [  # noqa: RUF022 (grouped by what a user is doing, not sorted)
    # Models: meta.json, generated from the schemas
    "RunMeta",
    "RunStatus",
    "RunFlags",
    "ActiveClock",
    "Secret",
    "StageModelUse",
    "ReadPathGrantCounts",
    "FinalOutputDescriptor",
    "Artifact",
    "ArtifactSpec",
    "OutputSpec",
    "OnValidatorError",
    # Models: wait reasons
    "WaitReason",
    "KnownWaitReason",
    "UnknownWaitReason",
    "UserPrompt",
    "ToolApproval",
    "InteractionPoint",
    "TaintGate",
    "Children",
    "FanOutWorkers",
    "NeedsSetup",
    "SetupBlocker",
    # Models: context.json
    "ContextSnapshot",
    "RegionSnapshot",
    "RegionEntrySnapshot",
    "EntryKind",
    "Text",
    "UserMessage",
    "AssistantTurn",
    "ToolResult",
    "SerializedToolCall",
    "TaintLevel",
    "Part",
    "BlobRef",
    "MimeType",
    "Delivery",
    # Models: stages.json, the journal and the webhook
    "StageRecord",
    "StageRunStatus",
    "StageVisitRecord",
    "InferenceUsage",
    "ToolBatch",
    "ToolBatchCall",
    "WebhookEvent",
    "WebhookAnswer",
    "WebhookTokens",
    # Models: parsing and serialization
    "load_meta",
    "load_context",
    "load_stages",
    "load_webhook",
    "load_schema",
    "dump_meta",
    "dump_context",
    "dump_stages",
    # Models: derived values
    "has_stopped",
    "was_interrupted",
    "needs_person",
    "working_secs",
    "idle_secs",
    "entry_text",
    "estimate_tokens",
    # Mapping: components
    "RunMetadata",
    "AgentState",
    "AgentStatus",
    "TokenTotals",
    "RunOutcomeFlags",
    "FinalOutput",
    "ContextWindow",
    "Region",
    "StageLedger",
    "WorkClock",
    "TreePosition",
    "Agent",
    # Mapping: conversion between components and models
    "build_run_meta",
    "RunMetaSources",
    "RunPosition",
    "build_context_snapshot",
    "run_status_from",
    "stage_status_from",
    "clock_runs",
    "is_empty_output",
    "snapshot_agent",
    "restore_agent",
    "Snapshot",
    # Store: saving and reading
    "RunStore",
    "default_runs_dir",
    "new_run_id",
    "RunListing",
    "Scan",
    "Problem",
    "Journal",
    "Point",
    # Store: watching and aggregating runs
    "wait_for_run",
    "RunResult",
    "watch_runs",
    "RunChange",
    "total_runs",
    "RunTotals",
    "run_tree",
    "TreeRow",
    # Hosting agents
    "start_agent",
    "hold",
    "WriteLane",
    "SnapshotDispatcher",
    "restore_unfinished",
    "Recovery",
    "hand_off",
    # Errors: invalid input
    "PersistenceError",
    "InvalidArgument",
    "InvalidRunId",
    "InvalidDocument",
    "Fault",
    "InvalidSignature",
    "UnsupportedFormat",
    "FileTooLarge",
    "IncompleteReply",
    # Errors: missing data and failed operations
    "RunNotFound",
    "AnswerMissing",
    "BlobNotFound",
    "StorageError",
    "TimedOut",
    "LaneFull",
    "LaneClosed",
    # Errors: write conflicts
    "RunConflict",
    "RunCancelled",
    "RunDeleted",
    "RunTakenOver",
    "RunOwnedByLeviath",
    "RunIdInUse",
]
