"""Removal of the verbatim copy of a tool call's arguments after the call is edited.

`record` stores a reply template in an entry's `reasoning`. If the model's JSON for the arguments
matches no standard style, the template has that text verbatim, beside a placeholder for the name.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

PLACEHOLDER = 0
"""Replaces a value in a reply template that the entry itself holds."""


def remove_stale_arguments(reasoning: str, current_arguments: Sequence[object]) -> str:
    """Return `reasoning` without any verbatim arguments that differ from `current_arguments`."""
    if '"arguments":"' not in reasoning:
        return reasoning
    # `reasoning` may be another program's token, in any format.
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        template = from_json(reasoning)
        stale_functions = [
            function
            for function in _find_verbatim_functions(template)
            if from_json(function["arguments"]) not in current_arguments
        ]
        for function in stale_functions:
            function["arguments"] = PLACEHOLDER
        if stale_functions:
            return to_json(template).decode()
    return reasoning


def _find_verbatim_functions(template: Any) -> Iterator[dict[str, Any]]:
    for path in template["calls"]:
        call = template["reply"]
        for step in path:
            call = call[step]
        function = call.get("function", call)  # Only Chat Completions nests the arguments.
        # A refused or incomplete call retains its name: the template is its only copy.
        if function.get("name") == PLACEHOLDER and isinstance(function.get("arguments"), str):
            yield function
