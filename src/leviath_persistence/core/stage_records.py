"""Pure updates of a stage record. Each returns a new record, or its argument if unchanged.

A *visit* is one period in a stage. Only the last can be open, and only the first 128 are listed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from leviath_persistence.core.clock import set_clock_running
from leviath_persistence.core.status import STOPPED_STATUSES, AgentStatus, stage_status_from
from leviath_persistence.core.totals import get_stored_key
from leviath_persistence.core.usage import TokenCounts, add_token_counts, get_model_pair
from leviath_persistence.models.base import build_model
from leviath_persistence.models.generated import (
    InferenceUsage,
    StageModelUse,
    StageRecord,
    StageRunStatus,
    StageVisitRecord,
)

MAX_VISITS = 128

StageOrVisit = TypeVar("StageOrVisit", StageRecord, StageVisitRecord)

_UNPRICED_CALLS_KEY = get_stored_key("unpriced_calls")
_ZERO_USAGE: dict[str, Any] = {
    **TokenCounts()._asdict(),
    _UNPRICED_CALLS_KEY: 0,
    "cost_usd": 0,
    "cost_priced_usd": 0,
    "cost_is_exact": True,
}


def create_record(name: str, index: int) -> StageRecord:
    keys = {"name": name, "index": index, "status": StageRunStatus.PENDING}
    return build_model(StageRecord, None, keys | _ZERO_USAGE)


def _update_record(record: StageOrVisit, **updates: Any) -> StageOrVisit:
    """Apply `updates`. An unchanged record is returned as is, to retain its cached encoding."""
    if updates.items() <= vars(record).items():
        return record
    return build_model(type(record), record, updates)


# Visits


def _get_open_visit(record: StageRecord) -> StageVisitRecord | None:
    if record.visits and record.visits[-1].left_at is None:
        return record.visits[-1]
    return None


def _update_open_visit(
    record: StageRecord, now_secs: int, *, running: bool, close: bool
) -> Sequence[StageVisitRecord]:
    """Return the visits with the open one closed, or with its clock started or stopped."""
    visit = _get_open_visit(record)
    if visit is None:
        return record.visits
    clock = set_clock_running(visit.active, running and not close, now_secs)
    updated = _update_record(visit, active=clock, left_at=now_secs if close else None)
    return record.visits if updated is visit else (*record.visits[:-1], updated)


def open_visit(record: StageRecord, now_secs: int, visit_id: str | None) -> StageRecord:
    visits = record.visits
    if len(visits) < MAX_VISITS:
        keys = {"id": visit_id or "", "entered_at": now_secs}
        visits = (*visits, build_model(StageVisitRecord, None, keys | _ZERO_USAGE))
    return _update_record(record, visits=visits, visit_count=record.visit_count + 1)


def reopen_last_visit(record: StageRecord, now_secs: int) -> StageRecord:
    """Reopen the last visit. Its clock was stopped, so the closed interval is not counted."""
    if not record.visits:
        return open_visit(record, now_secs, None)
    if record.visit_count > len(record.visits):
        return record  # The last visit is beyond `MAX_VISITS`, and is not listed.
    return _update_record(
        record, visits=(*record.visits[:-1], _update_record(record.visits[-1], left_at=None))
    )


def close_visit(record: StageRecord, now_secs: int) -> StageRecord:
    return _update_record(
        record, visits=_update_open_visit(record, now_secs, running=False, close=True)
    )


def stop_record_clocks(record: StageRecord, at_secs: int) -> StageRecord:
    """Stop the record's clocks. A record or visit that predates clocks is not given one."""
    visit = _get_open_visit(record)
    if visit and visit.active:
        record = _update_record(
            record, visits=_update_open_visit(record, at_secs, running=False, close=False)
        )
    if record.active:
        record = _update_record(record, active=set_clock_running(record.active, False, at_secs))
    return record


# Model calls


def add_call_usage(
    record: StageRecord, call: InferenceUsage, region_tokens: Mapping[str, int] | None
) -> StageRecord:
    """Add `call` to the record. `region_tokens` is None unless it is one of the stage's turns."""
    if _get_open_visit(record) is None and len(record.visits) < MAX_VISITS:
        record = open_visit(record, call.at, None)
    update = _compute_usage_keys(call, record)

    visit = _get_open_visit(record)
    if visit is not None:
        updated_visit = build_model(type(visit), visit, _compute_usage_keys(call, visit))
        update["visits"] = (*record.visits[:-1], updated_visit)
    if get_model_pair(call) not in map(get_model_pair, record.models):
        update["models"] = (*record.models, StageModelUse(provider=call.provider, model=call.model))
    if region_tokens is not None:
        update["region_tokens"] = _update_peaks(record.region_tokens, region_tokens)
        if record.first_call_prompt_tokens is None:
            update["first_call_prompt_tokens"] = call.prompt_tokens
    return build_model(type(record), record, update)


def _compute_usage_keys(
    call: InferenceUsage, record: StageRecord | StageVisitRecord
) -> dict[str, Any]:
    priced_usd = record.cost_priced_usd + (call.cost_usd or 0)
    is_cost_known = call.cost_usd is not None and record.cost_usd is not None
    unpriced_call_count = vars(record)[_UNPRICED_CALLS_KEY] + (call.cost_usd is None)
    return add_token_counts(call, record) | {
        _UNPRICED_CALLS_KEY: unpriced_call_count,
        "cost_priced_usd": priced_usd,
        "cost_usd": priced_usd if is_cost_known else None,
        "cost_is_exact": record.cost_is_exact and bool(call.cost_reported_by_provider),
    }


def _update_peaks(peaks: Mapping[str, int], sizes: Mapping[str, int]) -> Mapping[str, int]:
    new_peaks = {name: size for name, size in sizes.items() if size > peaks.get(name, -1)}
    return dict(sorted({**peaks, **new_peaks}.items())) if new_peaks else peaks


# Reconciliation with the run's status


def reconcile_current_stage(
    record: StageRecord, status: AgentStatus, now_secs: int, clock_runs: bool
) -> StageRecord:
    ends_now = status == AgentStatus.COMPLETE and record.ended_at is None
    return _update_record(
        record,
        entered=True,
        status=stage_status_from(status),
        started_at=now_secs if record.started_at is None else record.started_at,
        ended_at=now_secs if ends_now else record.ended_at,
        active=set_clock_running(record.active, clock_runs, now_secs),
        visits=_update_open_visit(
            record, now_secs, running=clock_runs, close=status in STOPPED_STATUSES
        ),
    )


def reconcile_other_stage(record: StageRecord, status: AgentStatus, now_secs: int) -> StageRecord:
    """Update the record of a stage that is not the current one."""
    clock = set_clock_running(record.active, False, now_secs)
    # In files that predate `entered`, only the token counts show that the stage ran.
    if not (record.entered or record.prompt_tokens or record.completion_tokens):
        unvisited_status = (
            StageRunStatus.SKIPPED if status in STOPPED_STATUSES else StageRunStatus.PENDING
        )
        return _update_record(record, status=unvisited_status, active=clock)
    return _update_record(
        record,
        entered=True,
        status=StageRunStatus.COMPLETE,
        ended_at=now_secs if record.ended_at is None else record.ended_at,
        active=clock,
        visits=_update_open_visit(record, now_secs, running=False, close=True),
    )
