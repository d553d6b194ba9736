"""Conversion of pydantic's errors to messages with a JSON pointer and without the value."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from leviath_persistence.errors import Fault
from leviath_persistence.models.fields import OTHER_UNION_MEMBER
from leviath_persistence.models.frozen import LONE_SURROGATE

JsonPath = tuple[str | int, ...]

UNKNOWN_KEY = "unknown key"
_MAX_ERROR_COUNT = 10_000
MISSING_KEY = "required key is missing"
_MESSAGES_BY_ERROR_TYPE = {
    "missing": MISSING_KEY,
    "union_tag_not_found": MISSING_KEY,
    "extra_forbidden": UNKNOWN_KEY,
    "model_type": "expected an object",
    "model_attributes_type": "expected an object",
    "dict_type": "expected an object",
    "tuple_type": "expected a list",
    "string_unicode": LONE_SURROGATE,
}


def _get_json_path(detail: ErrorDetails, value: Any) -> JsonPath:
    # `loc` mixes union member names with keys. Retain only the segments that exist in `value`.
    path: list[str | int] = []
    for segment in detail["loc"]:
        is_index = isinstance(segment, int) and isinstance(value, (list, tuple))
        if is_index or (isinstance(value, Mapping) and segment in value):
            value = value[segment]
            path.append(segment)
    context = detail.get("ctx", {})
    if detail["type"] == "missing":
        path.append(detail["loc"][-1])
    elif "discriminator" in context:
        path.append(context["discriminator"].strip("'"))
    return (*path, *context.get("path", ()))


def collect_faults(error: ValidationError, value: object) -> list[Fault]:
    """Convert pydantic's `error` about `value` to one `Fault` for each JSON path."""
    return [Fault.at(path, cause) for path, cause in collect_messages_by_path(error, value).items()]


def collect_messages_by_path(error: ValidationError, value: object) -> dict[JsonPath, str]:
    """Return one message for each path, ignoring errors from non-matching union members."""
    if error.error_count() > _MAX_ERROR_COUNT:
        return {(): f"has more than {_MAX_ERROR_COUNT:,} validation errors"}
    details = error.errors(include_url=False, include_input=False)
    other_union_members = {
        detail["loc"][:-1] for detail in details if detail["type"] == OTHER_UNION_MEMBER
    }
    other_union_members.discard(())

    messages_by_path: dict[JsonPath, list[str]] = {}
    for detail in details:
        if detail["loc"][:-1] in other_union_members:
            continue
        path = _get_json_path(detail, value)
        if detail["type"] in ("unknown_word", "union_tag_invalid"):
            messages_by_path.pop(path, None)  # This error is more specific than others at `path`.
        cause = _MESSAGES_BY_ERROR_TYPE.get(detail["type"]) or detail["msg"].removeprefix("Input ")
        if cause not in messages_by_path.setdefault(path, []):
            messages_by_path[path].append(cause)

    # If one union member matched to a deeper path, drop the errors of the other members.
    parents = {path[:length] for path in messages_by_path for length in range(len(path))}
    return {
        path: ", or ".join(messages)
        for path, messages in messages_by_path.items()
        if path not in parents
    }
