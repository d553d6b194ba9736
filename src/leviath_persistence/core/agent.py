"""The `Agent` aggregate of components, and its state transitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, Unpack, cast, overload

from leviath_persistence.core.clock import Progress, WorkClock, set_clock_running
from leviath_persistence.core.components import AgentState, RunMetadata, TreePosition
from leviath_persistence.core.keys import get_keys_by_field
from leviath_persistence.core.ledger import StageLedger
from leviath_persistence.core.mapping.meta import restore_state
from leviath_persistence.core.mapping.window import restore_window
from leviath_persistence.core.outcome import FinalOutput, RunOutcomeFlags, restore_answer
from leviath_persistence.core.process import resolve_timestamp
from leviath_persistence.core.run_state import INTERRUPTED_ERROR_PREFIX
from leviath_persistence.core.snapshot import (
    Point,
    Snapshot,
    get_commit_id,
    get_events,
    get_lineage,
    require_declared_enum_values,
    require_snapshot,
)
from leviath_persistence.core.stage_records import reopen_last_visit
from leviath_persistence.core.status import (
    STOPPED_STATUSES,
    AgentStatus,
    clock_runs,
    get_status_for_wait,
    run_status_from,
)
from leviath_persistence.core.text import (
    AssistantEntry,
    Content,
    create_entry,
    escape_surrogates,
    estimate_tokens,
)
from leviath_persistence.core.tool_calls import find_pending_calls
from leviath_persistence.core.totals import TokenTotals
from leviath_persistence.core.usage import TokenCounts, build_model_call
from leviath_persistence.core.window import ContextWindow, Region
from leviath_persistence.errors import InvalidArgument
from leviath_persistence.models.base import copy_without_validation
from leviath_persistence.models.generated import (
    AssistantTurn,
    RegionEntrySnapshot,
    SerializedToolCall,
    Text,
    ToolResult,
    UserMessage,
    WaitReason,
)
from leviath_persistence.models.generated.keywords import EntryKeywords

# Default region names.
CONVERSATION = "conversation"
TASK = "task"
SYSTEM = "system"

DEFAULT_WINDOW_TOKENS = 200_000
PINNED_TOKENS = 8_000
"""The default token budget of a pinned region."""

_REQUIRED: Any = None
"""The default for a required parameter that follows an optional one. It fails validation."""


def _build_default_window(task: str) -> ContextWindow:
    pinned = Region(TASK, "pinned", max(PINNED_TOKENS, estimate_tokens(task)))
    conversation = Region(CONVERSATION, "sliding_window", DEFAULT_WINDOW_TOKENS - PINNED_TOKENS)
    return ContextWindow(pinned.max_tokens + conversation.max_tokens, [pinned, conversation])


@dataclass(slots=True)
class Agent:
    """The components of one agent. Reuse the same component objects for the lifetime of the run.

    The `add_*` methods accept further `RegionEntrySnapshot` keywords, such as `taint`. They
    estimate `tokens` if it is None, and raise `InvalidArgument` if `region` does not exist.
    `now_secs` defaults to the current Unix time.
    """

    metadata: RunMetadata
    state: AgentState
    window: ContextWindow = field(default_factory=lambda: ContextWindow(0))
    totals: TokenTotals = field(default_factory=TokenTotals)
    flags: RunOutcomeFlags = field(default_factory=RunOutcomeFlags)
    ledger: StageLedger = field(default_factory=StageLedger)
    final_output: FinalOutput | None = None
    clock: WorkClock = field(default_factory=WorkClock)
    tree: TreePosition = field(default_factory=TreePosition)

    @classmethod
    def start(
        cls, metadata: RunMetadata, stage_names: Sequence[str], window: ContextWindow | None = None
    ) -> Self:
        """Create an active agent that enters its first stage at `metadata.started_at`.

        `window` is copied; the default has a pinned `task` region and an empty `conversation`. An
        empty `task` region receives `metadata.task`. Raises `InvalidArgument` if `stage_names` is
        empty.
        """
        ledger = StageLedger(stage_names)
        if not ledger.records:
            raise InvalidArgument("stage_names is empty; expected at least one stage name")
        metadata.unsaved.discard_events()  # `metadata` may be a copy of another agent's.
        state = AgentState(AgentStatus.ACTIVE, ledger.records[0].name)
        window = window.copy() if window else _build_default_window(metadata.task)
        agent = cls(metadata, state, window, ledger=ledger)
        for region in agent.window.regions:
            if region.name == TASK and not region.entries:
                region.entries.append(create_entry(metadata.task, Text()))
        agent.enter_stage(0, metadata.started_at)
        return agent

    def enter_stage(
        self, stage: str | int, now_secs: int | None = None, visit_id: str | None = None
    ) -> None:
        """Enter `stage`, a name or an index. Raises `InvalidArgument` if it does not exist."""
        now_secs = resolve_timestamp(now_secs)
        self.ledger.enter(stage, now_secs, visit_id)
        self.state.current_stage = self.ledger.records[self.ledger.current_index].name
        # Otherwise a stage that is exited before the next snapshot would be marked as skipped.
        advance_agent(self, now_secs)

    @overload
    def record_call(
        self,
        now_secs: int | None,
        provider: str,
        model: str,
        prompt_tokens: int,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost_usd: float | None = None,
        cost_reported: bool = False,
        *,
        region_tokens: Mapping[str, int] | None = None,
    ) -> None: ...

    @overload
    def record_call(
        self,
        *,
        provider: str,
        model: str,
        prompt_tokens: int,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost_usd: float | None = None,
        cost_reported: bool = False,
        region_tokens: Mapping[str, int] | None = None,
    ) -> None: ...

    def record_call(
        self,
        now_secs: int | None = None,
        provider: str = _REQUIRED,
        model: str = _REQUIRED,
        prompt_tokens: int = _REQUIRED,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost_usd: float | None = None,
        cost_reported: bool = False,
        *,
        region_tokens: Mapping[str, int] | None = None,
    ) -> None:
        """Record a model call in the totals and the ledger, and increment `state.iteration`.

        `prompt_tokens` excludes `cached_tokens` and `cache_write_tokens`. If `cost_usd` is None,
        the run's cost becomes unknown. `cost_reported` means that the provider reported the cost.
        `region_tokens` defaults to the current region sizes. Raises `InvalidArgument` for an
        invalid count or cost.
        """
        call = build_model_call(
            TokenCounts(prompt_tokens, completion_tokens, cached_tokens, cache_write_tokens),
            cost_usd,
            cost_reported,
            at=resolve_timestamp(now_secs),
            provider=provider,
            model=model,
            stage=self.state.current_stage,
            iteration=self.state.iteration + 1,
        )
        if _is_ledger_in_another_stage(self):
            advance_agent(self, call.at)
        if region_tokens is None:
            region_tokens = {region.name: region.current_tokens for region in self.window.regions}
        self.ledger.add_usage(call, region_tokens)
        self.totals.add_usage(call)
        self.state.iteration += 1
        self.metadata.unsaved.record_event("InferenceUsage", vars(call))
        if self.metadata.model is None and self.ledger.current_index == 0:
            self.metadata.model = f"{provider}/{model}"

    def add_user_message(
        self,
        content: Content,
        *,
        tokens: int | None = None,
        region: str = CONVERSATION,
        **more: Unpack[EntryKeywords],
    ) -> RegionEntrySnapshot:
        """Append a user message to `region`, and return the entry."""
        return append_entry(self, region, create_entry(content, UserMessage(), tokens, **more))

    def add_assistant_turn(
        self,
        content: Content,
        tool_calls: Sequence[SerializedToolCall] = (),
        *,
        tokens: int | None = None,
        region: str = CONVERSATION,
        **more: Unpack[EntryKeywords],
    ) -> AssistantEntry:
        """Append a model reply to `region`, count its tool calls, and return the entry."""
        turn = AssistantTurn(tool_calls=tool_calls)
        entry = append_entry(self, region, create_entry(content, turn, tokens, **more))
        return cast(AssistantEntry, entry)

    def add_tool_result(
        self,
        tool_call_id: str,
        tool_name: str,
        content: Content,
        *,
        is_error: bool = False,
        tokens: int | None = None,
        region: str = CONVERSATION,
        **more: Unpack[EntryKeywords],
    ) -> RegionEntrySnapshot:
        """Append a tool result to `region`, and return the entry."""
        result = ToolResult(tool_call_id=tool_call_id, tool_name=tool_name, is_error=is_error)
        entry = append_entry(self, region, create_entry(content, result, tokens, **more))
        result_keys = {"iteration": self.state.iteration, "call_id": tool_call_id, "result": ""}
        self.metadata.unsaved.record_event("ToolCallDone", result_keys)
        return entry

    def pending_tool_calls(self) -> list[SerializedToolCall]:
        """Return the tool calls that have no result.

        After a crash, they may or may not have run.
        """
        return find_pending_calls(region.entries for region in self.window.regions)

    def finish(self, answer: str, now_secs: int | None = None, format: str | None = None) -> None:
        """Submit `answer` from the current stage, and set the status to complete."""
        now_secs = resolve_timestamp(now_secs)
        self.final_output = FinalOutput(answer, self.state.current_stage, now_secs, format)
        self._set_status(AgentStatus.COMPLETE, now_secs)

    def wait(self, reason: WaitReason, now_secs: int | None = None) -> None:
        """Set the status to waiting, or to paused if `reason` is `NeedsSetup`."""
        self._set_status(get_status_for_wait(reason), now_secs, reason)

    def pause(self, now_secs: int | None = None) -> None:
        """Set the status to paused, without a wait reason."""
        self._set_status(AgentStatus.PAUSED, now_secs)

    def resume(self, now_secs: int | None = None) -> None:
        """Set the status to active. A stopped run reopens its last visit and clears its answer."""
        self._set_status(AgentStatus.ACTIVE, now_secs)

    def fail(self, error: BaseException | str, now_secs: int | None = None) -> None:
        """Set the status to error. Lone surrogates in `error` are stored as escape sequences."""
        if isinstance(error, BaseException):
            error = f"{type(error).__name__}: {error}".removesuffix(": ")
        text = escape_surrogates(str(error))
        # An error propagated from an interrupted child must not mark this run as interrupted.
        if text.startswith(INTERRUPTED_ERROR_PREFIX):
            text = f"error: {text}"
        self._set_status(AgentStatus.ERROR, now_secs, error=text)

    def cancel(self, now_secs: int | None = None) -> None:
        """Set the status to cancelled."""
        self._set_status(AgentStatus.CANCELLED, now_secs)

    def rewind(self, point: Point, now_secs: int | None = None) -> None:
        """Restore the window, stage, status and answer from `point`, a point of the run's journal.

        Usage totals are not reverted, and the next save appends to the history. Raises
        `InvalidArgument` if `point` belongs to another run, and `UnsupportedFormat` if its status
        is from a newer Leviath.
        """
        metadata = self.metadata
        meta = point.meta
        if meta.run_id not in (metadata.run_id, metadata.labels.get("forked_from")):
            raise InvalidArgument(
                f"point belongs to run {meta.run_id!r}; expected run {metadata.run_id!r}"
            )
        require_declared_enum_values(Snapshot(meta), "it cannot be rewound to")
        now_secs = resolve_timestamp(now_secs)
        _check_timestamp(now_secs)
        point_state = restore_state(meta)
        point_window = restore_window(point.context)

        if self.ledger.records and point_state.current_stage != self.state.current_stage:
            self.ledger.enter(point_state.current_stage, now_secs)
        self.state.current_stage = point_state.current_stage
        for name in get_keys_by_field(ContextWindow):
            setattr(self.window, name, getattr(point_window, name))
        self._set_status(point_state.status, now_secs, point_state.waiting_on, point_state.error)
        metadata.unsaved.record_rewind(get_commit_id(point), point.context, now_secs)
        _replace_answer(self, restore_answer(meta.final_output, point.answer))
        drop_answer_if_reopened(self)

    def mark_saved(self, snapshot: Snapshot) -> None:
        """Release the events that `snapshot` carries, such as model calls, once it is stored.

        Only a host that stores or sends snapshots itself needs this: a store does it on each save.
        Raises `InvalidArgument` if `snapshot` is not a snapshot of this agent.
        """
        require_snapshot(snapshot)
        lineage = get_lineage(snapshot)
        events = get_events(snapshot)
        if events is None or not self.metadata.writer.latest.includes(lineage.snapshot_id):
            raise InvalidArgument(
                f"snapshot: expected a snapshot of this agent (run {self.metadata.run_id!r}), but "
                f"got one of run {snapshot.meta.run_id!r} that was loaded or has another origin"
            )
        self.metadata.unsaved.mark_saved(events)
        self.metadata.writer.mark_saved(lineage)

    def _set_status(
        self,
        status: AgentStatus,
        now_secs: int | None,
        reason: WaitReason | None = None,
        error: str | None = None,
    ) -> None:
        now_secs = resolve_timestamp(now_secs)
        _check_timestamp(now_secs)
        _sync_ledger_stage(self, now_secs)
        drop_answer_if_reopened(self)
        is_reopening = self.state.status in STOPPED_STATUSES and status not in STOPPED_STATUSES
        self.state.waiting_on = reason
        self.state.error = error
        self.state.status = status
        records = self.ledger.records
        index = self.ledger.current_index
        if is_reopening and index < len(records):
            records[index] = reopen_last_visit(records[index], now_secs)
        advance_agent(self, now_secs)


def append_entry(agent: Agent, region: str, entry: RegionEntrySnapshot) -> RegionEntrySnapshot:
    """Append a new `entry` to `region`, and add its tool calls to the totals."""
    agent.window.region(region).entries.append(entry)
    agent.metadata.unsaved.record_entry(entry)
    if isinstance(entry.kind, AssistantTurn):
        agent.totals.tool_calls += len(entry.kind.tool_calls)
    return entry


def _check_timestamp(now_secs: int) -> None:
    if type(now_secs) is not int:
        raise InvalidArgument(f"now_secs: expected integer Unix seconds, got {now_secs!r}")


def get_progress(agent: Agent) -> Progress:
    state = agent.state
    return Progress(state.iteration, agent.ledger.current_index, state.current_stage, state.status)


def _replace_answer(agent: Agent, answer: FinalOutput | None) -> None:
    """Set the answer, and clear the descriptor that `origin` holds if the text was not loaded."""
    agent.final_output = answer
    if agent.metadata.origin is not None:
        agent.metadata.origin = copy_without_validation(agent.metadata.origin, final_output=None)


def drop_answer_if_reopened(agent: Agent) -> None:
    """Clear the answer when a stopped run is resumed, because it answers the previous request.

    A host may assign the status directly, so this compares it with the last observed status.
    """
    clock = agent.clock
    has_stopped = agent.state.status in STOPPED_STATUSES
    if clock.was_stopped and not has_stopped and agent.final_output is clock.answer_at_stop:
        _replace_answer(agent, None)
    clock.was_stopped = has_stopped
    clock.answer_at_stop = agent.final_output if has_stopped else None


def _is_ledger_in_another_stage(agent: Agent) -> bool:
    records = agent.ledger.records
    index = agent.ledger.current_index
    is_in_same_stage = index < len(records) and records[index].name == agent.state.current_stage
    return bool(records) and not is_in_same_stage


def _sync_ledger_stage(agent: Agent, now_secs: int) -> None:
    """Make the ledger enter `state.current_stage`, which a host may have assigned directly."""
    if not _is_ledger_in_another_stage(agent):
        return
    stage = agent.state.current_stage
    last_progress = agent.clock.progress
    if agent.ledger.current_index != (last_progress.stage_index if last_progress else 0):
        raise InvalidArgument(
            f"ledger.current_index is {agent.ledger.current_index}, but state.current_stage "
            f"is {stage!r}; expected the same stage, so set both or call enter_stage"
        )
    # If neither value has changed, the mismatch was already in the restored files.
    if last_progress is None or last_progress.stage_name != stage:
        agent.ledger.enter(stage, now_secs)


def advance_agent(agent: Agent, now_secs: int) -> None:
    """Update the clocks and the ledger to match the agent's stage and status at `now_secs`."""
    _check_timestamp(now_secs)
    _sync_ledger_stage(agent, now_secs)
    if agent.ledger.records:
        agent.metadata.num_stages = len(agent.ledger.records) + agent.ledger.missing_records
    drop_answer_if_reopened(agent)
    status = agent.state.status
    clock = agent.clock
    is_clock_running = clock_runs(status, agent.state.waiting_on)
    agent.ledger.reconcile(status, now_secs, is_clock_running)
    clock.active = set_clock_running(clock.active, is_clock_running, now_secs)
    agent.metadata.unsaved.record_timestamp(now_secs)

    progress = get_progress(agent)
    if progress == clock.progress:
        return
    if clock.progress and clock.progress.status != status:
        change = {"status": run_status_from(status), "at": now_secs}
        agent.metadata.unsaved.record_event("StatusChanged", change)
    clock.progress = progress
    clock.last_progress_at = now_secs
