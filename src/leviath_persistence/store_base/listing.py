"""Filtering and pagination of runs."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from leviath_persistence.core import run_state
from leviath_persistence.core.process import resolve_timestamp
from leviath_persistence.errors import InvalidArgument
from leviath_persistence.models.generated import RunMeta, RunStatus
from leviath_persistence.store_base.problems import Problem

Order = Literal["started", "activity"]


@dataclass(frozen=True, slots=True)
class RunListing:
    """A page of runs, newest first, and a `Problem` for each unreadable run in the store."""

    runs: list[RunMeta]
    problems: list[Problem]
    next_cursor: str | None = None
    """The `after` argument for the next page. None on the last page."""


def parse_statuses(status: str | Collection[str]) -> set[str]:
    statuses = {status} if isinstance(status, str) else set(status)
    for value in statuses:
        if not isinstance(value, RunStatus) and value not in list(RunStatus):
            raise InvalidArgument(f"status: expected one of {', '.join(RunStatus)}, got {value!r}")
    return statuses


class RunFilter(NamedTuple):
    """The filters of `list_runs`. None matches every run."""

    status: str | Collection[str] | None = None
    agent: str | None = None
    parent: str | None = None
    started_since: int | None = None
    started_before: int | None = None
    labels: Mapping[str, str] | None = None
    needs_person: bool | None = None
    idle_for: int | None = None
    now_secs: int | None = None


def build_filters(run_filter: RunFilter) -> list[Callable[[RunMeta], bool]]:
    """Return a predicate for each filter that is not None."""
    status, agent, parent, started_since, started_before, labels, needs_person, idle_for, _ = (
        run_filter
    )
    filters: list[Callable[[RunMeta], bool]] = []
    if status is not None:
        requested_statuses = parse_statuses(status)
        filters.append(lambda run: run.status in requested_statuses)
    if agent is not None:
        filters.append(lambda run: run.agent_name == agent)
    if parent is not None:
        filters.append(lambda run: run.parent_run_id == parent)
    if started_since is not None:
        filters.append(lambda run: run.started_at >= started_since)
    if started_before is not None:
        filters.append(lambda run: run.started_at < started_before)
    if labels:
        filters.append(lambda run: labels.items() <= run.metadata.items())
    if needs_person is not None:
        filters.append(lambda run: run_state.needs_person(run) == needs_person)
    if idle_for is not None:
        now = resolve_timestamp(run_filter.now_secs)
        filters.append(run_state.should_be_working)
        filters.append(lambda run: run_state.idle_secs(run, now) >= idle_for)
    return filters


def get_last_activity_time(run: RunMeta) -> int:
    return run.updated_at if run.last_progress_at is None else run.last_progress_at


class PageRequest(NamedTuple):
    order: Order
    limit: int | None
    after_key: tuple[int, str] | None
    """The sort key of the previous page's last run. It remains valid if that run is deleted."""

    def get_sort_key(self, run: RunMeta) -> tuple[int, str]:
        secs = get_last_activity_time(run) if self.order == "activity" else run.started_at
        return secs, run.run_id


def parse_page_request(order: Order, limit: int | None, after: str | None) -> PageRequest:
    if order not in get_args(Order):
        raise InvalidArgument(f"order: expected one of {', '.join(get_args(Order))}, got {order!r}")
    if limit is not None and limit < 1:
        raise InvalidArgument(f"limit: expected at least 1, got {limit}")
    return PageRequest(order, limit, None if after is None else _parse_cursor(after))


def get_page(metas: list[RunMeta], page: PageRequest) -> tuple[list[RunMeta], str | None]:
    """Return one page of `metas`, which are sorted by start time, and the next page's cursor."""
    if page.order == "activity":
        metas = sorted(metas, key=page.get_sort_key, reverse=True)
    start = 0
    if after_key := page.after_key:
        start = bisect_left(metas, True, key=lambda run: page.get_sort_key(run) < after_key)
    if page.limit is None or start + page.limit >= len(metas):
        return metas[start:], None
    page_runs = metas[start : start + page.limit]
    return page_runs, format_cursor(*page.get_sort_key(page_runs[-1]))


def format_cursor(secs: int, run_id: str) -> str:
    return f"{secs}:{run_id}"


def _parse_cursor(cursor: str) -> tuple[int, str]:
    try:
        secs, name = cursor.split(":")
        return int(secs), name
    except ValueError:
        raise InvalidArgument(f"after: expected a listing's next_cursor, got {cursor!r}") from None
