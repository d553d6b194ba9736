"""Usage reports, grouped by agent, status, day, model or stage."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from typing import Any, Literal, NamedTuple

from leviath_persistence.core.run_state import was_interrupted
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.reports.times import format_time
from leviath_persistence.reports.totals import RunTotals, total_runs
from leviath_persistence.reports.usage import UsageItem

Grouping = Literal["agent", "status", "day", "model", "stage"]

PARTIAL_RUN_GROUPINGS = "model", "stage"
"""The groupings that split a run, and so have no counts of started, empty or failed runs."""

UNATTRIBUTED = "(unattributed)"


class Period(NamedTuple):
    since: int | None = None
    until: int | None = None
    zone: tzinfo = UTC
    """The time zone that defines day boundaries."""

    @property
    def is_all_time(self) -> bool:
        return self.since is None and self.until is None

    def format_day(self, secs: int) -> str:
        return format_time(self.zone, secs, "%Y-%m-%d")

    def includes(self, secs: int) -> bool:
        is_after_start = self.since is None or self.since <= secs
        return is_after_start and (self.until is None or secs < self.until)


class Report(NamedTuple):
    groups: dict[str, RunTotals]
    total: RunTotals


def build_run_report(grouping: Grouping, runs: Sequence[RunMeta]) -> Report:
    """Return all-time totals by agent or status. This needs only each run's meta."""
    groups = defaultdict(list)
    for run in runs:
        groups[_get_run_group(grouping, run, Period())].append(run)
    return Report({name: total_runs(groups[name]) for name in sorted(groups)}, total_runs(runs))


@dataclass
class _Group:
    started: list[RunMeta] = field(default_factory=list)
    run_ids: set[str] = field(default_factory=set)
    unpriced_run_ids: set[str] = field(default_factory=set)
    amounts: Counter[str] = field(default_factory=Counter)

    def add_start(self, run: RunMeta) -> None:
        self.started.append(run)
        self.run_ids.add(run.run_id)

    def add_item(self, run: RunMeta, item: UsageItem) -> None:
        self.run_ids.add(run.run_id)
        self.amounts.update(item.amounts)
        if item.is_unpriced:
            self.unpriced_run_ids.add(run.run_id)

    def compute_totals(self) -> RunTotals:
        """Empty and failed runs count in the period of their start, so periods are additive."""
        outcomes = total_runs(self.started)
        amounts: dict[str, Any] = {**self.amounts, "priced_usd": float(self.amounts["priced_usd"])}
        return replace(
            total_runs(()),
            runs=len(self.run_ids),
            unknown_costs=len(self.unpriced_run_ids),
            empty=outcomes.empty,
            failed=outcomes.failed,
            **amounts,
        )


def build_usage_report(
    grouping: Grouping, runs: Iterable[tuple[RunMeta, Sequence[UsageItem]]], period: Period
) -> Report:
    """Return totals for `period`. A run counts in each group in which it started or had usage."""
    groups = defaultdict[str, _Group](_Group)
    total = _Group()
    for run, items in runs:
        if period.includes(run.started_at):
            total.add_start(run)
            if grouping not in PARTIAL_RUN_GROUPINGS:
                groups[_get_run_group(grouping, run, period)].add_start(run)
        for item in items:
            if period.includes(item.at):
                total.add_item(run, item)
                groups[_get_item_group(grouping, run, item, period)].add_item(run, item)
    names = sorted(groups, key=lambda name: (name == UNATTRIBUTED, name))
    return Report({name: groups[name].compute_totals() for name in names}, total.compute_totals())


def _get_run_group(grouping: Grouping, run: RunMeta, period: Period) -> str:
    if grouping == "agent":
        return run.agent_name
    if grouping == "status":
        return "interrupted" if was_interrupted(run) else str(run.status)
    return period.format_day(run.started_at)


def _get_item_group(grouping: Grouping, run: RunMeta, item: UsageItem, period: Period) -> str:
    if grouping == "model":
        return item.model or UNATTRIBUTED
    if grouping == "stage":
        return item.stage or UNATTRIBUTED
    if grouping == "day":
        return period.format_day(item.at)
    return _get_run_group(grouping, run, period)
