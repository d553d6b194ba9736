"""Options that several commands share."""

import re
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import click

from leviath_persistence.cli.output import format_status
from leviath_persistence.models.generated import RunMeta, RunStatus
from leviath_persistence.store_base.listing import RunFilter, build_filters

F = TypeVar("F", bound=Callable[..., Any])

_UNIT_SECS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _parse_duration(text: str) -> int:
    if match := re.fullmatch(r"([0-9]+)([smhd]?)", text):
        return int(match[1]) * _UNIT_SECS[match[2]]
    raise ValueError(f"{text!r} is not a duration such as 90s, 15m, 2h or 7d")


def parse_age(text: str) -> int:
    # Require a unit: a bare 30 could mean days, but would be parsed as seconds.
    if not text.endswith(("s", "m", "h", "d")):
        raise ValueError(f"{text!r} needs a unit, as in 12h or 30d")
    return _parse_duration(text)


def _parse_timestamp(text: str) -> int:
    if re.fullmatch(r"[0-9]{9,}", text):
        return int(text)
    if text.endswith(("s", "m", "h", "d")):
        return int(time.time()) - _parse_duration(text)
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not an ISO date, Unix seconds or an age such as 2h"
        ) from None
    zone = click.get_current_context().params.get("zone", UTC)
    return int(timestamp.replace(tzinfo=timestamp.tzinfo or zone).timestamp())


def _parse_time_zone(_context: click.Context, _option: click.Parameter, name: str | None) -> tzinfo:
    try:
        return UTC if name is None else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise click.BadParameter(f"{name!r} is not a time zone such as Asia/Seoul") from None


def _parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key, value


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON; JSON Lines for lists.")
runs_dir = click.option(
    "--dir",
    "root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The runs directory.  [default: Leviath's]",
)
time_zone = click.option(
    "--tz",
    "zone",
    metavar="NAME",
    callback=_parse_time_zone,
    is_eager=True,  # Parse it first, because --since and --until depend on it.
    help="The time zone for day boundaries and for dates without an offset.  [default: UTC]",
)

_FILTERS = (
    click.option(
        "--status",
        type=click.Choice([*map(str, RunStatus), "waiting", "interrupted"]),
        multiple=True,
        callback=lambda _context, _option, statuses: statuses or None,
        help="Status as stored, or as `ls` prints it. May be repeated.",
    ),
    click.option("--agent", metavar="NAME", help="Runs of this agent."),
    click.option("--parent", metavar="RUN", help="Children of this run. Requires the full id."),
    click.option(
        "--since",
        "started_since",
        type=_parse_timestamp,
        metavar="WHEN",
        help="Started (for stats: spent) since an ISO date or time, Unix seconds or an age like 2h."
        " Times are UTC by default.",
    ),
    click.option(
        "--until",
        "started_before",
        type=_parse_timestamp,
        metavar="WHEN",
        help="Started (for stats: spent) before this time. Same formats as --since.",
    ),
    click.option(
        "--label",
        "labels",
        type=_parse_label,
        metavar="KEY=VALUE",
        multiple=True,
        callback=lambda _context, _option, pairs: dict(pairs),
        help="Runs with this label. May be repeated.",
    ),
    click.option(
        "--needs-person", is_flag=True, default=None, help="Runs that are blocked on a person."
    ),
    click.option(
        "--idle-for",
        type=_parse_duration,
        metavar="DURATION",
        help="Working runs with no progress for this duration, such as 10m.",
    ),
)


def add_filter_options(command: F) -> F:
    """Add an option for each filter of `RunStore.list_runs`, under the same name."""
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def build_predicate(status: Collection[str] | None, **values: Any) -> Callable[[RunMeta], bool]:
    """Return a predicate for the values of the options that `add_filter_options` adds."""
    predicates = build_filters(RunFilter(**values))
    if status:
        predicates.append(lambda run: run.status in status or format_status(run) in status)
    return lambda run: all(predicate(run) for predicate in predicates)
