"""Rendering of a journal's points, one on each line."""

from collections.abc import Iterable, Iterator
from typing import Any

from leviath_persistence.cli import output
from leviath_persistence.core.snapshot import Point
from leviath_persistence.core.totals import sum_tokens
from leviath_persistence.reports.times import format_utc

_LINE = "{:>5} {:19} {:14} {:11} {:>5} {:>7} {:>8} {:>4}"


def serialize_point(index: int, point: Point) -> dict[str, Any]:
    at, meta, context = point
    return {
        "point": index,
        "at": at,
        "stage": context.stage_name,
        "status": meta.status,
        "iteration": meta.iteration,
        "tokens": sum_tokens(meta),
        "cost_usd": meta.cost_usd,
        "window_tokens": context.total_tokens,
        "max_tokens": context.max_tokens,
    }


def _render_lines(points: Iterable[Point]) -> Iterator[output.Line]:
    headings = "POINT", "TIME (UTC)", "STAGE", "STATUS", "TURNS", "TOKENS", "COST", "FULL"
    yield [(_LINE.format(*headings), "bold")]
    for index, (at, meta, context) in enumerate(points):
        cells = (
            index,
            format_utc(at, "%Y-%m-%d %H:%M:%S"),
            output.escape_line(context.stage_name),
            output.format_status(meta),
            meta.iteration,
            output.format_count(sum_tokens(meta)),
            output.format_usd(meta.cost_usd),
            f"{context.total_tokens / context.max_tokens:.0%}" if context.max_tokens else "-",
        )
        yield [(_LINE.format(*cells), "")]


def print_history(points: Iterable[Point]) -> None:
    output.print_lines(output.create_console(), _render_lines(points))
