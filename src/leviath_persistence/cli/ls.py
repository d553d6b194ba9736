"""Rendering of the table of runs."""

from collections.abc import Iterator, Sequence

from rich import cells as rich_cells

from leviath_persistence.cli import output
from leviath_persistence.core.run_state import has_stopped, idle_secs, working_secs
from leviath_persistence.core.totals import sum_tokens
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.reports.totals import TreeRow, run_tree

_HEADINGS = ("RUN", "STATUS", "STAGE", "TOKENS", "COST", "WORK", "IDLE")
_RUN, _STATUS, _STAGE, _FIRST_NUMERIC_COLUMN = range(4)
"""Column indexes."""
_MAX_INDENT = 6
_MIN_STAGE_WIDTH = 6
_MAX_STAGE_WIDTH = 20
_MIN_TITLE_WIDTH = 10


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else rich_cells.cell_len(text)


def _format_cells(row: TreeRow, now_secs: int) -> list[str]:
    depth, run = row
    branch = " " * min(depth - 1, _MAX_INDENT) + "└ " if depth else ""
    return [
        branch + output.escape_line(run.run_id),
        output.format_status(run),
        output.escape_line(run.current_stage),
        output.format_count(sum_tokens(run)),
        output.format_usd(run.cost_usd),
        output.format_duration(working_secs(run, now_secs)),
        "-" if has_stopped(run) else output.format_duration(idle_secs(run, now_secs)),
    ]


def _fit_to_width(text: str, width: int) -> str:
    spare_width = width - _measure_width(text)
    return (
        text + " " * spare_width
        if spare_width >= 0
        else rich_cells.set_cell_size(text, width - 1) + "…"
    )


def _compute_spare_width(widths: list[int], terminal_width: int) -> int:
    """Return the unused terminal width, which is negative if the columns do not fit."""
    return terminal_width - sum(widths) - (len(widths) - 1)


def _compute_column_widths(table: list[list[str]], terminal_width: int) -> list[int]:
    """Return the column widths.

    On a narrow terminal, shrink the stage column and then the run column.
    """
    widths = [max(map(_measure_width, column)) for column in zip(_HEADINGS, *table, strict=True)]
    max_stage_width = max(
        _MIN_STAGE_WIDTH, widths[_STAGE] + _compute_spare_width(widths, terminal_width)
    )
    widths[_STAGE] = min(widths[_STAGE], _MAX_STAGE_WIDTH, max_stage_width)
    max_run_width = max(len("RUN"), widths[_RUN] + _compute_spare_width(widths, terminal_width))
    widths[_RUN] = min(widths[_RUN], max_run_width)
    return widths


def _render_columns(
    cells: Sequence[str], widths: list[int], status_style: str
) -> list[tuple[str, str]]:
    stage = _fit_to_width(cells[_STAGE], widths[_STAGE])
    numeric_cells = map(str.rjust, cells[_FIRST_NUMERIC_COLUMN:], widths[_FIRST_NUMERIC_COLUMN:])
    return [
        (_fit_to_width(cells[_RUN], widths[_RUN]) + " ", ""),
        (_fit_to_width(cells[_STATUS], widths[_STATUS]), status_style),
        (" ".join(["", stage, *numeric_cells]), ""),
    ]


def _render_run(
    run: RunMeta, cells: list[str], widths: list[int], terminal_width: int
) -> Iterator[output.Line]:
    style = output.get_status_style(cells[_STATUS])
    if _measure_width(cells[_RUN]) > widths[_RUN]:  # Never truncate an id; give it its own line.
        yield [(cells[_RUN], "")]
        cells[_RUN] = ""
    line = _render_columns(cells, widths, style)

    # The remaining width is for the wait reason, or else the title.
    note_width = _compute_spare_width(widths, terminal_width) - 2
    reason = output.format_wait_reason(run)
    if reason and len(reason) > note_width:
        yield line
        indent = max(0, min(widths[_RUN] + 1, terminal_width - len(reason) - 2))
        yield [(f"{' ' * indent}└ {reason}", style)]
    elif reason:
        yield [*line, (f"  {reason}", style)]
    elif note_width >= _MIN_TITLE_WIDTH:
        title = output.escape_line((run.title or run.task)[: 2 * terminal_width])
        yield [*line, (f"  {_fit_to_width(title, note_width)}".rstrip(), "dim")]
    else:
        yield line


def _render_table(rows: list[TreeRow], now_secs: int, terminal_width: int) -> Iterator[output.Line]:
    table = [_format_cells(row, now_secs) for row in rows]
    widths = _compute_column_widths(table, terminal_width)
    yield [("".join(text for text, _ in _render_columns(_HEADINGS, widths, "")), "bold")]
    for row, cells in zip(rows, table, strict=True):
        yield from _render_run(row.meta, cells, widths, terminal_width)


def print_runs(runs: list[RunMeta], now_secs: int) -> None:
    out = output.create_console()
    output.print_lines(out, _render_table(run_tree(runs), now_secs, out.width))
