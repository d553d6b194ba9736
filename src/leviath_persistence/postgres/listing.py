"""The filters and pagination of `list_runs`, in SQL."""

from pathlib import Path
from typing import Any

from leviath_persistence.codec.load import META, META_FILE
from leviath_persistence.core.process import resolve_timestamp
from leviath_persistence.errors import FileTooLarge, InvalidDocument, check_size
from leviath_persistence.postgres.reading import RunReader
from leviath_persistence.postgres.tables import encode_labels, escape_text
from leviath_persistence.store_base.listing import (
    PageRequest,
    RunFilter,
    RunListing,
    format_cursor,
    parse_statuses,
)
from leviath_persistence.store_base.problems import Problem


def _build_conditions(run_filter: RunFilter) -> list[tuple[str, list[Any]]]:
    """Return the SQL text and the parameters of each condition."""
    conditions: list[tuple[str, list[Any]]] = []
    if run_filter.status is not None:
        statuses = [escape_text(str(status)) for status in parse_statuses(run_filter.status)]
        # Only an equality lets the index also supply the order.
        if len(statuses) == 1:
            conditions.append(("status = %s", statuses))
        else:
            conditions.append(("status = ANY (%s::text[])", [statuses]))
    if run_filter.agent is not None:
        # The index has only a prefix of the name, because an index entry has a maximum size.
        condition = "left(agent_name, 200) = left(%s, 200) AND agent_name = %s"
        conditions.append((condition, [escape_text(run_filter.agent)] * 2))
    if run_filter.parent is not None:
        conditions.append(("parent_run_id = %s", [escape_text(run_filter.parent)]))
    if run_filter.started_since is not None:
        conditions.append(("started_at >= %s", [run_filter.started_since]))
    if run_filter.started_before is not None:
        conditions.append(("started_at < %s", [run_filter.started_before]))
    if run_filter.labels:
        conditions.append(("labels @> %s::jsonb", [encode_labels(run_filter.labels)]))
    if run_filter.needs_person is not None:
        conditions.append(("needs_person" if run_filter.needs_person else "NOT needs_person", []))
    if run_filter.idle_for is not None:
        conditions.append(("is_working", []))
        if run_filter.idle_for > 0:
            latest_activity = resolve_timestamp(run_filter.now_secs) - run_filter.idle_for
            conditions.append(("activity_at <= %s", [latest_activity]))
    return conditions


def list_runs(reader: RunReader, run_filter: RunFilter, page: PageRequest) -> RunListing:
    time_column = "activity_at" if page.order == "activity" else "started_at"
    conditions = [("{is_supported}", []), *_build_conditions(run_filter)]
    if page.after_key is not None:
        secs, run_id = page.after_key
        conditions.append((f"({time_column}, run_id) < (%s, %s)", [secs, escape_text(run_id)]))
    statement = reader.tables.format_statement(
        f"SELECT {time_column}, run_id, meta FROM {{schema}}.runs"
        f" WHERE {' AND '.join(text for text, _ in conditions)}"
        f" ORDER BY {time_column} DESC, run_id DESC LIMIT %s"
    )
    parameters = [value for _, values in conditions for value in values]
    # One extra row shows whether there is a next page.
    parameters.append(None if page.limit is None else min(page.limit + 1, 2**62))
    # The best index depends on the values, so the statement must not get a generic plan.
    rows = reader.database.run(
        lambda cursor: cursor.execute(statement, parameters, binary=True, prepare=False).fetchall()
    )

    page_rows = rows[: page.limit]
    runs = []
    problems = []
    for _, run_id, meta_json in page_rows:
        try:
            check_size(len(meta_json), reader.max_file_bytes, f"{run_id}/{META_FILE}")
            runs.append(META.load(meta_json, f"{run_id}/{META_FILE}"))
        except (FileTooLarge, InvalidDocument) as error:
            problems.append(Problem(Path("runs", run_id, META_FILE), error.with_traceback(None)))
    next_cursor = format_cursor(*page_rows[-1][:2]) if len(rows) > len(page_rows) else None
    return RunListing(runs, problems, next_cursor)
