"""Terminal output.

Text from a run must go through `escape_line`, `escape_block` or `build_text`.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pydantic_core import to_json
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from leviath_persistence.core.run_state import (
    has_stopped,
    idle_secs,
    needs_person,
    was_interrupted,
    working_secs,
)
from leviath_persistence.models.generated import Children, FanOutWorkers, NeedsSetup, RunMeta

# Control, bidirectional and line separator characters. Tab and newline are handled separately.
_CONTROL_CHARACTERS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_LINE_ESCAPE_PATTERN = re.compile(rf"[\t\n{_CONTROL_CHARACTERS}]")
_BLOCK_ESCAPE_PATTERN = re.compile(f"[{_CONTROL_CHARACTERS}]")

_STATUS_STYLES = {
    "starting": "cyan",
    "running": "cyan",
    "waiting": "yellow",
    "paused": "yellow",
    "interrupted": "magenta",
    "complete": "green",
    "complete_interactive": "green",
    "error": "red",
}

Line = Iterable[tuple[str, str]]
"""Segments of escaped text, each with a style or ""."""


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def escape_line(text: object) -> str:
    """Return `text` as one line, with all terminal control characters escaped."""
    return _LINE_ESCAPE_PATTERN.sub(_escape_match, str(text))


def escape_block(text: str, indent: str = "") -> str:
    """Like `escape_line`, but preserve newlines and tabs, and prefix each line with `indent`."""
    text = _BLOCK_ESCAPE_PATTERN.sub(_escape_match, text.replace("\r\n", "\n").removesuffix("\n"))
    return indent + text.replace("\n", "\n" + indent)


def build_text(text: object, style: str = "") -> Text:
    return Text(escape_line(text), style)


def create_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def print_warning(message: object) -> None:
    print(f"lev-runs: {escape_line(message)}", file=sys.stderr, flush=True)


def print_lines(out: Console, lines: Iterable[Line]) -> None:
    """Print without rich's layout engine, which takes about a millisecond for each line."""
    if not out.is_terminal:
        out.file.writelines("".join([text for text, _ in line]) + "\n" for line in lines)
        return
    segments: Iterator[Segment] = (
        Segment(text, Style.parse(style) if style else None)
        for line in lines
        for text, style in (*line, ("\n", ""))
    )
    while batch := list(islice(segments, 2000)):
        out.print(Segments(batch), crop=False)


def print_json(value: Any, indent: int | None = None) -> None:
    # Emit only ASCII, so that no control character reaches the terminal unescaped.
    text = to_json(value, indent=indent, ensure_ascii=True, inf_nan_mode="null").decode()
    print(text.replace("\x7f", r"\u007f"))


def serialize_run(run: RunMeta, now_secs: int) -> dict[str, Any]:
    return run.model_dump(mode="json") | {
        "working_secs": working_secs(run, now_secs),
        "idle_secs": idle_secs(run, now_secs),
        "stopped": has_stopped(run),
        "interrupted": was_interrupted(run),
        "needs_person": needs_person(run),
    }


def create_table(*headings: str) -> Table:
    """Create a borderless table. A heading that starts with ">" is right-aligned."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        result.add_column(heading.lstrip(">"), justify=justify, overflow="fold")
    return result


def format_status(run: RunMeta) -> str:
    if was_interrupted(run):
        return "interrupted"
    return "waiting" if run.status == "waiting_input" else escape_line(run.status)


def get_status_style(status: str) -> str:
    return _STATUS_STYLES.get(status, "")


def format_wait_reason(run: RunMeta) -> str:
    reason = run.waiting_on
    if reason is None or has_stopped(run):
        return ""
    if isinstance(reason, (Children, FanOutWorkers)):
        return escape_line(f"{reason.reason} ({reason.outstanding})")
    if isinstance(reason, NeedsSetup):
        return escape_line(f"{reason.reason} ({reason.blocker})")
    return escape_line(reason.reason)


def format_count(number: int) -> str:
    for size, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if number >= size * 0.99995:  # Otherwise 999,960 would be shown as 1000.0k.
            return f"{number / size:.1f}{suffix}"
    return str(number)


def pluralize_noun(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def format_usd(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    if 0 < usd < 0.0001:
        return "<$.0001"
    return f"${usd:.4f}" if 0 < usd < 0.01 else f"${usd:,.2f}"


def format_duration(secs: int) -> str:
    for size, suffix in ((86400, "d"), (3600, "h"), (60, "m")):
        if secs >= size * 2:
            return f"{secs // size}{suffix}"
    return f"{secs}s"
