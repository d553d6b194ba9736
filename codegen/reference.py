"""Render the schemas as the field reference page."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

INTRODUCTION = """\
<!-- Generated from schemas/ by `make`. Do not edit. -->

# Field reference

Keys are listed in the order in which they are written. *If absent* is the value that a reader
assumes. A key marked ° is omitted when it is null or empty; every other key is always written.
Every object may hold further keys, which are preserved. In Python, the key `schema` is `schema_`.
"""


def _format_type(node: Schema) -> str:
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if members := node.get("anyOf") or node.get("oneOf"):
        return " or ".join(map(_format_type, members))
    if "const" in node:
        return f"`{json.dumps(node['const'])}`"
    match node.get("type", "any JSON"):
        case "array":
            return f"list of ({_format_type(node.get('items', {}))})"
        case "object":
            return f"map of string to {_format_type(node.get('additionalProperties', {}))}"
        case list(names):
            return " or ".join(names)
        case name:
            return str(name)


def _render_key_rows(definition: Schema) -> Iterator[str]:
    yield "| Key | Type | If absent | Meaning |"
    yield "|---|---|---|---|"
    for key, node in definition["properties"].items():
        required = key in definition.get("required", ())
        absent = "**required**" if required else f"`{json.dumps(node.get('default'))}`"
        mark = " °" if "x-omit-when" in node else ""
        since = f" Since Leviath {node['x-since']}." if "x-since" in node else ""
        meaning = node.get("description", "").replace("|", r"\|") + since
        if aliases := node.get("x-aliases"):
            meaning += f" Also read as {', '.join(f'`{alias}`' for alias in aliases)}."
        if node.get("deprecated"):
            meaning += " **Deprecated:** not written for a new run."
        yield f"| `{key}`{mark} | {_format_type(node)} | {absent} | {meaning} |"


def _render_definition(definition: Schema) -> str:
    if "properties" in definition:
        return "\n".join(_render_key_rows(definition))
    if values := definition.get("enum") or definition.get("x-extensible-enum"):
        label = "One of" if "enum" in definition else "Declared values"
        return f"{label}: " + ", ".join(f"`{value}`" for value in values) + "."
    limits = [
        f", {keyword} `{definition[keyword]}`"
        for keyword in ("minimum", "maximum", "pattern")
        if keyword in definition
    ]
    return f"Type: {_format_type(definition)}{''.join(limits)}."


def render_reference(schemas: dict[str, Schema]) -> str:
    blocks = [INTRODUCTION.rstrip()]
    for schema in sorted(
        schemas.values(),
        key=lambda schema_document: not schema_document["title"].startswith("meta"),
    ):
        blocks += [f"## {schema['title']}", schema["description"]]
        for name, definition in schema["$defs"].items():
            blocks += [
                f"### {name}",
                definition.get("description", ""),
                _render_definition(definition),
            ]
    return "\n\n".join(blocks) + "\n"
