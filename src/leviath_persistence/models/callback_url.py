"""The webhook URL type, which is redacted in every output except `dump_meta`."""

import re
from collections.abc import Callable
from typing import Annotated, TypeAlias

from pydantic import SerializationInfo, StrictStr, WrapValidator

_SCHEME_AND_HOST = re.compile(
    r"""(?sx)
    (?P<scheme> [A-Za-z][A-Za-z0-9+.-]*:// )
    # Any user and password. If no port follows the colon, the password may hold a bare slash.
    (?: [^/?\#:\[]*:(?![0-9]*[/?\#]).*@ | [^/?\#]*@ )?
    (?P<host> \[[0-9A-Fa-f:.]+\] | [\w.-]+ )
    # The host must end at a port, a path or the end of the text.
    (?= :[0-9]*(?:[/?\#]|\Z) | [/?\#] | \Z )"""
)


REDACTED_PREFIX = "hidden:"
"""The prefix of a redacted URL. HTTP clients reject such a URL, and so does every store."""


def redact_url(url: str) -> str:
    """Return only the scheme and host of `url`, because the rest often contains a token."""
    if not url:
        return ""
    match = _SCHEME_AND_HOST.match(url.removeprefix(REDACTED_PREFIX))
    return REDACTED_PREFIX + match["scheme"] + match["host"] if match else REDACTED_PREFIX


class Url(str):
    """The full URL as an ordinary string. Only its `repr` is redacted."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(redact_url(self))


class _RedactedUrl(str):
    """The redacted URL in a `model_dump`. Validating that dump restores the full URL."""

    full_url: str


def serialize_url(url: str, info: SerializationInfo) -> str:
    redacted_url = redact_url(str(url))
    if redacted_url == url or info.mode_is_json():
        return redacted_url
    dumped = _RedactedUrl(redacted_url)
    dumped.full_url = url
    return dumped


def _validate_url(value: object, validate_string: Callable[[object], str]) -> Url:
    return Url(validate_string(value.full_url if isinstance(value, _RedactedUrl) else value))


CallbackUrl: TypeAlias = Annotated[StrictStr, WrapValidator(_validate_url)]
