"""The `stats` command: totals by group."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from leviath_persistence.cli import output
from leviath_persistence.core.totals import sum_tokens
from leviath_persistence.errors import InvalidDocument, PersistenceError
from leviath_persistence.journal.reader import read_valid_model_calls
from leviath_persistence.models.generated import InferenceUsage, RunMeta, StageRecord
from leviath_persistence.reports.groups import (
    PARTIAL_RUN_GROUPINGS,
    Grouping,
    Period,
    Report,
    build_run_report,
    build_usage_report,
)
from leviath_persistence.reports.totals import RunTotals
from leviath_persistence.reports.usage import UsageItem, split_usage
from leviath_persistence.store.run_store import RunStore


def build_report(
    store: RunStore, runs: list[RunMeta], grouping: Grouping, period: Period
) -> Report:
    if grouping in ("agent", "status") and period.is_all_time:
        return build_run_report(grouping, runs)
    runs_with_items = ((run, _load_usage_items(store, run, grouping)) for run in runs)
    return build_usage_report(grouping, runs_with_items, period)


def _load_usage_items(store: RunStore, run: RunMeta, grouping: Grouping) -> list[UsageItem]:
    """Return the run's usage items.

    Unreadable usage is reported, and attributed to the run's start.
    """
    calls: Sequence[InferenceUsage] = ()
    stages: Sequence[StageRecord] = ()
    try:
        calls = _load_model_calls(store, run.run_id)
    except PersistenceError as error:
        output.print_warning(error)
    has_every_call = bool(calls) and sum(map(sum_tokens, calls)) == sum_tokens(run)
    if grouping in PARTIAL_RUN_GROUPINGS and not has_every_call:
        try:
            stages = store.load_stages(run.run_id)
        except PersistenceError as error:
            output.print_warning(error)
    return split_usage(run, calls, stages)


def _load_model_calls(store: RunStore, run_id: str) -> list[InferenceUsage]:
    journal = store.load_journal(run_id)
    if journal is None:
        return []
    try:
        return journal.model_calls
    except InvalidDocument as corruption:
        output.print_warning(corruption)
    with journal.open_frames() as frames:
        return read_valid_model_calls(frames, frames.size)


def serialize_group(grouping: Grouping, name: str, totals: RunTotals) -> dict[str, Any]:
    keys = {grouping: name, **asdict(totals)}
    if grouping in PARTIAL_RUN_GROUPINGS:
        del keys["empty"], keys["failed"]
    return keys


def print_report(grouping: Grouping, report: Report) -> None:
    has_outcomes = grouping not in PARTIAL_RUN_GROUPINGS
    headings = [grouping.upper(), ">RUNS", ">TOKENS", ">COST"]
    if has_outcomes:
        headings += [">EMPTY", ">FAILED"]
    table = output.create_table(*headings)
    for name, totals in (*report.groups.items(), ("TOTAL", report.total)):
        cells = [
            name,
            totals.runs,
            output.format_count(sum_tokens(totals)),
            _format_cost(totals),
        ]
        if has_outcomes:
            cells += [totals.empty, totals.failed]
        table.add_row(
            *map(output.build_text, cells), style="bold" if totals is report.total else ""
        )
    output.create_console().print(table)


def _format_cost(totals: RunTotals) -> str:
    if not totals.unknown_costs:
        return output.format_usd(totals.priced_usd)
    unknown = f"{totals.unknown_costs} unknown"
    return f"{output.format_usd(totals.priced_usd)} + {unknown}" if totals.priced_usd else unknown
