"""Detection of TOML tables that `tomllib` and Leviath would order differently.

`tomllib` orders `[stages.a]` by its first mention, which may be an earlier
`[stages.a.transitions]`. Leviath orders it by its own header.
"""

import tomllib
from collections.abc import Iterator
from typing import Any


def find_misplaced_table(text: str, parent: tuple[str, ...]) -> str | None:
    """Return the first subtable with a sibling between its first reference and its header."""
    mentioned: list[str] = []
    for keys in _iterate_headers(text):
        if keys[: len(parent)] != parent or len(keys) == len(parent):
            continue
        name = keys[len(parent)]
        is_own_header = len(keys) == len(parent) + 1
        if name not in mentioned:
            mentioned.append(name)
        elif is_own_header and name != mentioned[-1]:
            return name
    return None


def _iterate_headers(text: str) -> Iterator[tuple[str, ...]]:
    """Yield the keys of each table header in the valid TOML document `text`.

    A line inside a string or array can resemble a header. In that case the text since the previous
    header is incomplete, and does not parse.
    """
    section = ""
    for line in text.split("\n"):
        header = _try_parse_toml(line + "\n") if line.lstrip().startswith("[") else None
        if header is not None and _try_parse_toml(section) is not None:
            yield _get_header_keys(header)
            section = ""
        section += line + "\n"


def _try_parse_toml(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return None


def _get_header_keys(header: Any) -> tuple[str, ...]:
    """Return the key path of `header`, which parses as nested empty tables."""
    keys = []
    while isinstance(header, dict) and header:
        ((key, header),) = header.items()
        keys.append(key)
    return tuple(keys)
