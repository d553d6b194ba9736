# Generated from schemas/ by `make`. Do not edit.

from typing import Any, Literal, TypedDict

from . import context_schema


class EntryKeywords(TypedDict, total=False):
    """The further keys of a `RegionEntrySnapshot` that the `add_*` methods take."""

    metadata: Any
    key: str | None
    taint: context_schema.TaintLevel | Literal["Public", "Internal", "Private"]
    reasoning: str | None
