"""Collection of a document's validation errors, at a cost proportional to its size.

Validation stops at the first invalid item of each list. To find later errors, this module drops the
items up to that index and validates again, within a fixed byte budget.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce
from operator import getitem
from typing import Any

from pydantic import ValidationError

from leviath_persistence.errors import Fault
from leviath_persistence.models.validation_errors import JsonPath, collect_messages_by_path

MAX_FAULTS = 100
_BUDGET_BYTES = 16 * 1024 * 1024


def collect_all_faults(value: Any, size: int, validate: Callable[[object], object]) -> list[Fault]:
    """Return the validation errors of `value`, parsed from `size` bytes. Truncates its lists."""
    document = _TruncatableDocument(value)
    faults: dict[Fault, None] = {}  # An insertion-ordered set.
    for _ in range(1 + min(MAX_FAULTS, _BUDGET_BYTES // size)):
        try:
            validate(value)
            break
        except ValidationError as error:
            messages_by_path = collect_messages_by_path(error, value)
        for path, cause in messages_by_path.items():
            faults[Fault.at(document.get_original_path(path), cause)] = None
        if not document.drop_invalid_items(messages_by_path) or len(faults) >= MAX_FAULTS:
            break
    if not faults:
        # The parser retains only the last value of a duplicate key, so the error was in an earlier
        # one.
        return [Fault("", "a duplicate key has an invalid value; expected each key once")]
    return list(faults)[:MAX_FAULTS]


class _TruncatableDocument:
    def __init__(self, value: Any) -> None:
        self._value = value
        self._dropped_counts = Counter[JsonPath]()
        """The number of items dropped from the start of each list, by the list's original path."""

    def get_original_path(self, path: JsonPath) -> JsonPath:
        """Translate `path` in the truncated document to the path in the original file."""
        original_path: JsonPath = ()
        for step in path:
            original_path += (
                step + self._dropped_counts[original_path] if isinstance(step, int) else step,
            )
        return original_path

    def drop_invalid_items(self, invalid_paths: Iterable[JsonPath]) -> bool:
        """Truncate the innermost list on each invalid path, up to and including the invalid item.

        Return False if no path is inside a list.
        """
        counts: dict[JsonPath, int] = {}
        for path in invalid_paths:
            for depth, step in reversed(list(enumerate(path))):
                if isinstance(step, int):
                    counts[path[:depth]] = step + 1
                    break
        # Retain an outer item until all errors in its nested lists have been collected.
        outer_paths = {path[:length] for path in counts for length in range(len(path))}
        for path in counts.keys() - outer_paths:
            self._dropped_counts[self.get_original_path(path)] += counts[path]
            del reduce(getitem, path, self._value)[: counts[path]]
        return bool(counts)
