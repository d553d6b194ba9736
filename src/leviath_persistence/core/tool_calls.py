"""Parsing of tool calls, and pairing of calls with their results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_core import from_json

from leviath_persistence.models.frozen import freeze_json
from leviath_persistence.models.generated import (
    AssistantTurn,
    RegionEntrySnapshot,
    SerializedToolCall,
    ToolResult,
)

_MAX_ARGUMENT_DEPTH = 80  # Deeper arguments could exceed a document's nesting limit.


def parse_tool_call(
    call_id: str, name: str, arguments: str, signature: str | None = None
) -> SerializedToolCall:
    """Create a tool call from JSON `arguments`. Unparsable arguments are stored as a string."""
    call = SerializedToolCall(
        id=call_id, name=name, arguments=arguments, thought_signature=signature
    )
    with suppress(ValueError):
        parsed = freeze_json(from_json(arguments), _MAX_ARGUMENT_DEPTH)
        return call.model_copy(update={"arguments": parsed})
    return call


@dataclass(slots=True)
class ToolCallPair:
    call: SerializedToolCall
    result: RegionEntrySnapshot | None = None


PairsByTurn = dict[tuple[int, int], list[ToolCallPair]]
"""The pairs of each assistant turn, by region index and entry index."""


class _OrphanResult(NamedTuple):
    """A tool result with no preceding call in its own region."""

    region: int
    entry: RegionEntrySnapshot


def pair_calls(regions: Iterable[Sequence[RegionEntrySnapshot]]) -> PairsByTurn:
    """Pair each tool call with its result.

    Some models reuse ids, so a result is paired with the latest preceding turn that has a pending
    call with that id. Orphan results are paired, in order, with the pending calls of other regions.
    """
    turns: PairsByTurn = {}
    orphan_results = defaultdict[str, list[_OrphanResult]](list)
    for region, entries in enumerate(regions):
        open_calls = defaultdict[str, list[ToolCallPair]](list)
        for entry_index, entry in enumerate(entries):
            kind = entry.kind
            if isinstance(kind, ToolResult):
                open_pairs = open_calls[kind.tool_call_id]
                if open_pairs:
                    open_pairs.pop().result = entry
                else:
                    orphan_results[kind.tool_call_id].append(_OrphanResult(region, entry))
            elif isinstance(kind, AssistantTurn) and kind.tool_calls:
                pairs = [ToolCallPair(call) for call in kind.tool_calls]
                turns[region, entry_index] = pairs
                # Reversed, so that `pop` returns the turn's first call.
                for pair in reversed(pairs):
                    open_calls[pair.call.id].append(pair)
    if orphan_results:
        _pair_across_regions(turns, orphan_results)
    return turns


def _pair_across_regions(
    turns: PairsByTurn, orphan_results: defaultdict[str, list[_OrphanResult]]
) -> None:
    pending_pairs = defaultdict[tuple[int, str], list[ToolCallPair]](list)
    for (region, _entry_index), pairs in turns.items():
        for pair in pairs:
            if pair.result is None:
                pending_pairs[region, pair.call.id].append(pair)

    for (region, call_id), pairs in pending_pairs.items():
        other_region_results = [
            orphan_result
            for orphan_result in orphan_results[call_id]
            if orphan_result.region != region
        ]
        # If there are more results than calls, the oldest belong to evicted calls.
        latest_results = other_region_results[-len(pairs) :]
        for pair, orphan_result in zip(pairs, latest_results, strict=False):
            pair.result = orphan_result.entry
            orphan_results[call_id].remove(orphan_result)


def find_pending_calls(
    regions: Iterable[Sequence[RegionEntrySnapshot]],
) -> list[SerializedToolCall]:
    turns = pair_calls(regions).values()
    return [pair.call for turn in turns for pair in turn if pair.result is None]
