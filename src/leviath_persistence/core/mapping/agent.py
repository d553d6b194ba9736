"""Conversion between an `Agent` and a `Snapshot`."""

from collections.abc import Sequence
from dataclasses import replace

from leviath_persistence.core.agent import (
    Agent,
    advance_agent,
    drop_answer_if_reopened,
    get_progress,
)
from leviath_persistence.core.change_tracking.events import UnsavedEvents
from leviath_persistence.core.change_tracking.lineage import LineageTracker
from leviath_persistence.core.clock import WorkClock, set_clock_running
from leviath_persistence.core.components import TreePosition
from leviath_persistence.core.keys import (
    get_constructor_arguments,
    get_keys_by_field,
    get_values_by_key,
)
from leviath_persistence.core.ledger import StageLedger
from leviath_persistence.core.mapping import meta as meta_json
from leviath_persistence.core.mapping.window import build_context_snapshot, restore_window
from leviath_persistence.core.outcome import RunOutcomeFlags, restore_answer
from leviath_persistence.core.run_state import get_last_alive_time, working_secs
from leviath_persistence.core.snapshot import (
    Snapshot,
    get_events,
    get_lineage,
    require_declared_enum_values,
)
from leviath_persistence.core.totals import get_manual_tokens_priced
from leviath_persistence.core.usage import get_model_pair
from leviath_persistence.models.base import build_model, copy_without_validation
from leviath_persistence.models.generated import ActiveClock, StageModelUse


def snapshot_agent(agent: Agent, now_secs: int) -> Snapshot:
    """Advance the agent's clocks and ledger to `now_secs`, and return a snapshot of it.

    If the agent has no window or no stages, that part of the snapshot is None. Raises
    `InvalidDocument` if a component holds an invalid value.
    """
    advance_agent(agent, now_secs)
    answer = agent.final_output
    sources = meta_json.RunMetaSources(
        agent.metadata, agent.state, agent.totals, agent.flags, answer, _get_stage_models(agent)
    )
    position_keys = {
        **get_values_by_key(StageLedger, agent.ledger),
        **get_values_by_key(WorkClock, agent.clock),
        **get_values_by_key(TreePosition, agent.tree),
    }
    keys = get_keys_by_field(meta_json.RunPosition).items()
    position_fields = {name: position_keys[key] for name, key in keys if key in position_keys}
    position = meta_json.RunPosition(now_secs=now_secs, **position_fields)
    meta = meta_json.build_run_meta(sources, position)
    manual_tokens_priced = get_manual_tokens_priced(agent.totals)
    if manual_tokens_priced is not None:
        meta = copy_without_validation(meta, manual_tokens_priced=manual_tokens_priced)

    window = agent.window
    has_window = window.regions or window.max_tokens or window.origin
    context = build_context_snapshot(window, agent.state.current_stage) if has_window else None

    if agent.metadata.writer.latest.run_id != meta.run_id:
        agent.metadata.unsaved.restart_history()
    lineage = agent.metadata.writer.create_next_lineage(meta.run_id)
    events = agent.metadata.unsaved.collect_for_snapshot(context)
    text = str(answer.content) if answer else None
    return Snapshot(meta, context, agent.ledger.records or None, text, lineage, events)


def _get_stage_models(agent: Agent) -> Sequence[StageModelUse]:
    restored_models = agent.metadata.origin.stage_models if agent.metadata.origin else ()
    ledger_models = agent.ledger.stage_models
    if not ledger_models:  # The run may have been loaded without its stages.json.
        return restored_models
    # Prefer the restored value, which may have unknown keys.
    by_pair = {get_model_pair(use): use for use in restored_models}
    return [by_pair.get(get_model_pair(use), use) for use in ledger_models]


def restore_agent(snapshot: Snapshot) -> Agent:
    """Rebuild an agent from `snapshot`. Its clocks are stopped until its next snapshot.

    The status and stage come from `meta`, even if other parts are newer. Raises `UnsupportedFormat`
    for a status or wait reason from a newer Leviath.
    """
    require_declared_enum_values(snapshot, "it cannot be restored")
    meta = snapshot.meta
    records = list(snapshot.stages or ())
    agent = Agent(
        meta_json.restore_metadata(meta),
        meta_json.restore_state(meta),
        totals=meta_json.restore_totals(meta, records),
        flags=build_model(RunOutcomeFlags, meta.flags, {}),
        tree=TreePosition(**get_constructor_arguments(meta, TreePosition)),
    )
    if snapshot.context is not None:
        agent.window = restore_window(snapshot.context)

    agent.ledger.records = records
    agent.ledger.current_index = meta.stage_index
    agent.ledger.missing_records = max(0, meta.num_stages - len(records))

    # Downtime of the host does not count as working time.
    agent.ledger.stop_clocks(get_last_alive_time(meta))
    clock = meta.active or ActiveClock(banked_secs=working_secs(meta, meta.updated_at))
    clock = set_clock_running(clock, False, get_last_alive_time(meta))
    agent.clock = WorkClock(
        **get_constructor_arguments(meta, WorkClock, active=clock, progress=get_progress(agent))
    )

    agent.final_output = restore_answer(meta.final_output, snapshot.answer)
    if agent.final_output is not None:  # The component replaces the descriptor in `origin`.
        agent.metadata.origin = copy_without_validation(meta, final_output=None)
    drop_answer_if_reopened(agent)

    lineage = get_lineage(snapshot)
    # Several agents may be restored from one snapshot, so each needs its own version tokens.
    agent.metadata.writer = LineageTracker(
        replace(lineage, version_tokens=lineage.version_tokens.copy())
    )
    agent.metadata.unsaved = UnsavedEvents(snapshot.context, get_events(snapshot))
    return agent


def build_cancelled_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot that the agent would have taken, had it been cancelled first.

    Of the agent's later snapshots, only a cancelled one can be saved after the result.
    """
    meta = snapshot.meta
    agent = restore_agent(Snapshot(meta, stages=snapshot.stages, answer=snapshot.answer))
    agent.cancel(meta.updated_at)
    cancelled = snapshot_agent(agent, meta.updated_at)
    lineage = get_lineage(snapshot)
    snapshot_ids = (*lineage.snapshot_ids, lineage.snapshot_id.to_cancelled())
    lineage = replace(lineage, snapshot_ids=snapshot_ids)
    return replace(snapshot, meta=cancelled.meta, stages=cancelled.stages, lineage=lineage)
