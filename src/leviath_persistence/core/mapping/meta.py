"""Conversion between components and `meta.json`.

A field maps to the key of the same name, so this module lists only the exceptions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isclose

from leviath_persistence.core.components import AgentState, RunMetadata
from leviath_persistence.core.keys import get_constructor_arguments, get_values_by_key, saved_as
from leviath_persistence.core.outcome import FinalOutput, RunOutcomeFlags, is_empty_output
from leviath_persistence.core.run_state import get_agent_status, get_priced_usd, was_interrupted
from leviath_persistence.core.status import BLOCKED_STATUSES, AgentStatus, run_status_from
from leviath_persistence.core.totals import TokenTotals, get_stored_key, set_manual_tokens_priced
from leviath_persistence.core.usage import TOKEN_COUNTS
from leviath_persistence.models.base import build_model, to_generated_model
from leviath_persistence.models.generated import (
    ActiveClock,
    FinalOutputDescriptor,
    RunFlags,
    RunMeta,
    StageModelUse,
    StageRecord,
)


@dataclass(slots=True)
class RunMetaSources:
    """The components from which `build_run_meta` builds `meta.json`."""

    metadata: RunMetadata
    state: AgentState
    totals: TokenTotals
    flags: RunOutcomeFlags
    final_output: FinalOutput | None = None
    stage_models: Sequence[StageModelUse] = ()


@dataclass(slots=True)
class RunPosition:
    """The stage index, time and tree position of a snapshot."""

    stage_index: int
    now_secs: int = field(metadata=saved_as("updated_at"))
    last_progress_at: int | None = None
    depth: int = 0
    max_child_depth: int = 0
    active: ActiveClock | None = None


def build_run_meta(sources: RunMetaSources, position: RunPosition) -> RunMeta:
    """Build the model of `meta.json`, without modifying any component.

    Raises `InvalidDocument` if a component holds an invalid value.
    """
    state = sources.state
    totals = sources.totals
    answer = _get_answer_descriptor(sources)
    keys = {
        **get_values_by_key(RunMetadata, sources.metadata),
        **get_values_by_key(AgentState, state),
        **get_values_by_key(TokenTotals, totals),
        **get_values_by_key(RunPosition, position),
        "status": run_status_from(state.status),
        "error": state.error if state.status is AgentStatus.ERROR else None,
        "waiting_on": state.waiting_on if state.status in BLOCKED_STATUSES else None,
        "cost_usd": totals.cost_usd,
        "cost_is_exact": totals.cost_is_exact,
        "manual_tokens_priced": None,  # It is not Leviath's key, so only `snapshot_agent` sets it.
        "stage_models": sources.stage_models,
        "final_output": answer,
        "flags": _compute_saved_flags(sources.flags, state.status, has_answer=answer is not None),
    }
    if totals.cost_usd is None and not totals.unpriced_calls:
        keys[get_stored_key("unpriced_calls")] = 1  # Manual tokens came from at least one call.
    return build_model(RunMeta, sources.metadata.origin, keys)


def _get_answer_descriptor(sources: RunMetaSources) -> FinalOutputDescriptor | None:
    if sources.final_output is not None:
        return sources.final_output.describe()
    # A run restored without its answer's text must retain the descriptor of the stored file.
    origin = sources.metadata.origin
    return origin.final_output if origin else None


def _compute_saved_flags(flags: RunFlags, status: AgentStatus, has_answer: bool) -> RunFlags:
    """Return `flags` with `produced_output` and `empty_output` recomputed."""
    if type(flags) is not RunOutcomeFlags:
        flags = to_generated_model(flags, RunFlags, "flags")
    flags = build_model(RunFlags, flags, {"produced_output": has_answer, "empty_output": False})
    if is_empty_output(status, flags):
        return build_model(RunFlags, flags, {"empty_output": True})
    return flags


def restore_metadata(meta: RunMeta) -> RunMetadata:
    return RunMetadata(
        **get_constructor_arguments(meta, RunMetadata, labels=dict(meta.metadata), origin=meta)
    )


def restore_state(meta: RunMeta) -> AgentState:
    error = None if was_interrupted(meta) else meta.error
    overrides = {"status": get_agent_status(meta), "error": error, "children": list(meta.children)}
    return AgentState(**get_constructor_arguments(meta, AgentState, **overrides))


def restore_totals(meta: RunMeta, records: Sequence[StageRecord]) -> TokenTotals:
    totals = TokenTotals(
        **get_constructor_arguments(meta, TokenTotals, priced_usd=get_priced_usd(meta))
    )
    is_exact = meta.cost_is_exact
    if meta.manual_tokens_priced is False and totals.unpriced_calls == 1:
        totals.unpriced_calls = 0  # `build_run_meta` wrote the 1 for the manual tokens.
        is_exact = all(record.cost_is_exact for record in records)
    elif meta.cost_usd is None and not totals.unpriced_calls:
        # The file predates cost tracking, so all of its calls are unpriced.
        totals.unpriced_calls = max(1, meta.iteration)
    if _raise_totals_to_ledger(totals, records):
        is_exact = is_exact and all(record.cost_is_exact for record in records)
    # `computed_calls` is not stored. Any nonzero value keeps `cost_is_exact` false.
    if not is_exact and not totals.unpriced_calls:
        totals.computed_calls = 1
    set_manual_tokens_priced(totals, meta.manual_tokens_priced)
    return totals


def _raise_totals_to_ledger(totals: TokenTotals, records: Sequence[StageRecord]) -> bool:
    """Increase each total to its sum over `records`. Return whether any total changed.

    In a run without a journal, a crash can leave `stages.json` one save ahead of `meta.json`.
    """
    was_behind = False
    for name in (*TOKEN_COUNTS, "unpriced_calls", "priced_usd"):
        total = getattr(totals, name)
        ledger_total = sum(vars(record)[get_stored_key(name)] for record in records)
        # The ledger sums costs in a different order, so allow for rounding error.
        if ledger_total > total and not isclose(ledger_total, total, rel_tol=1e-12):
            setattr(totals, name, ledger_total)
            was_behind = True
    return was_behind
