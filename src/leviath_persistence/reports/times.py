"""Formatting of timestamps."""

from datetime import UTC, datetime, tzinfo


def format_time(zone: tzinfo, secs: int, time_format: str) -> str:
    """Format `secs` in `zone`. A timestamp outside the range of `datetime` is shown as a number."""
    try:
        return datetime.fromtimestamp(secs, zone).strftime(time_format)
    except (OverflowError, ValueError, OSError):
        return f"@{secs}"


def format_utc(secs: int, time_format: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return format_time(UTC, secs, time_format)
