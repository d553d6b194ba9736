"""The schema keywords for renamed and removed keys: `x-aliases` and `deprecated`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]


def _iterate_definitions(schemas: dict[str, Schema]) -> Iterator[tuple[str, Schema]]:
    for schema in schemas.values():
        for model_name, definition in schema["$defs"].items():
            if "properties" in definition:
                yield model_name, definition


def get_aliases(schemas: dict[str, Schema]) -> dict[str, list[str]]:
    """Return the value of the generator's `--aliases` option: all spellings by `Model.key`."""
    return {
        f"{model_name}.{key}": [key, *node["x-aliases"]]
        for model_name, definition in _iterate_definitions(schemas)
        for key, node in definition["properties"].items()
        if node.get("x-aliases")
    }


def find_keyword_errors(schemas: dict[str, Schema]) -> Iterator[str]:
    """Yield a message for each use of the two keywords that would generate a wrong model."""
    for model_name, definition in _iterate_definitions(schemas):
        name_counts = Counter(definition["properties"].keys())
        required_keys = definition.get("required", ())
        for key, node in definition["properties"].items():
            aliases = node.get("x-aliases", [])
            if isinstance(aliases, list) and all(isinstance(alias, str) for alias in aliases):
                name_counts.update(aliases)
            else:
                yield f"`x-aliases` of {model_name}.{key} is {aliases!r}: expected a list of names."
            has_empty_default = "default" in node and not node["default"]
            if node.get("deprecated") and (key in required_keys or not has_empty_default):
                yield (
                    f"{model_name}.{key} is deprecated, so new files lack it. Remove it from "
                    '`required`, and set its `default` to null, 0, false, "" or [].'
                )
        for name, count in name_counts.items():
            if count > 1:
                yield f"{model_name} has {count} keys or aliases named {name!r}: expected one."
        for key in required_keys:
            if key not in definition["properties"]:
                yield f"`required` of {model_name} lists {key!r}, which is not in `properties`."
