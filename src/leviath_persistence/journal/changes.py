"""Deltas between two snapshots, in the form of journal records."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from leviath_persistence.codec.dump import get_entry_chunks, to_json
from leviath_persistence.core.change_tracking.content_diff import (
    MatchingBlock,
    find_matching_blocks,
    get_unmatched_entries,
)
from leviath_persistence.models.base import copy_without_validation
from leviath_persistence.models.generated import (
    ContextDelta,
    ContextSnapshot,
    RegionSnapshot,
    StageRecord,
)

_MAX_REPEATED_BYTES = 4096
_DELTA_KEYS = set(ContextDelta.model_fields)

Keys = dict[str, Any]


class WindowChange(NamedTuple):
    """The keys of a `SpliceRecord` that describe the window."""

    delta: Keys
    kept: dict[str, list[Keys]]
    """The retained entries that the delta omits. If there are any, Leviath cannot apply it."""


def compute_window_change(old: ContextSnapshot, new: ContextSnapshot) -> WindowChange | None:
    """Return the delta from `old` to `new`, or None if no delta can express the change."""
    if not _is_expressible_as_delta(old, new):
        return None
    old_regions = {region.name: region for region in old.regions}
    new_names = {region.name for region in new.regions}
    changes: list[Keys] = [
        {"Remove": {"name": name}} for name in old_regions if name not in new_names
    ]
    retained_ranges = {}
    for region in new.regions:
        change, blocks = _compute_region_change(old_regions.get(region.name), region)
        if change:
            changes.append(change)
        if blocks:
            retained_ranges[region.name] = [
                {"old_position": old_index, "new_position": new_index, "count": length}
                for old_index, new_index, length in blocks
            ]
    delta = {key: getattr(new, key) for key in _DELTA_KEYS} | {"regions": changes}
    return WindowChange(delta, retained_ranges)


def _is_expressible_as_delta(old: ContextSnapshot, new: ContextSnapshot) -> bool:
    """A delta identifies regions by name, appends new ones at the end, and has only some keys."""
    old_names = [region.name for region in old.regions]
    new_names = [region.name for region in new.regions]
    if len(set(old_names)) < len(old_names) or len(set(new_names)) < len(new_names):
        return False
    retained_names = [name for name in old_names if name in new_names]
    if new_names[: len(retained_names)] != retained_names:
        return False
    return to_json(old, exclude=_DELTA_KEYS) == to_json(new, exclude=_DELTA_KEYS)


def _compute_region_change(
    old: RegionSnapshot | None, new: RegionSnapshot
) -> tuple[Keys | None, list[MatchingBlock]]:
    """Return a `RegionChange`, and the blocks of retained entries that it omits."""
    if old is new:
        return None, []
    if old is None:
        return {"Set": new}, []
    # Compare bytes, because equal models can serialize differently (1 and true).
    old_chunks = get_entry_chunks(old)
    new_chunks = get_entry_chunks(new)
    if new_chunks[: len(old_chunks)] == old_chunks and _encode_region_settings(
        old
    ) == _encode_region_settings(new):
        added = new.entries[len(old_chunks) :]
        if not added and old.current_tokens == new.current_tokens:
            return None, []
        append = {"name": new.name, "entries": added, "current_tokens": new.current_tokens}
        return {"Append": append}, []

    blocks = find_matching_blocks(old_chunks, new_chunks, new.entries)
    repeated_bytes = 0
    for start, _, length in blocks:
        repeated_bytes += sum(map(len, old_chunks[start : start + length]))
    if repeated_bytes <= _MAX_REPEATED_BYTES:
        return {"Set": new}, []
    new_entries = tuple(get_unmatched_entries(blocks, new.entries))
    return {"Set": copy_without_validation(new, entries=new_entries)}, blocks


def _encode_region_settings(region: RegionSnapshot) -> bytes:
    return to_json(region, exclude={"entries", "current_tokens"})


def compute_stage_changes(old: Sequence[StageRecord], new: Sequence[StageRecord]) -> Iterator[Keys]:
    """Yield the keys of a `StageChange` for each record that differs."""
    for stage_index, record in enumerate(new):
        old_record = old[stage_index] if stage_index < len(old) else None
        if old_record is record or old_record == record:
            continue
        retained_visit_count = _count_unchanged_visits(old_record, record) if old_record else 0
        if retained_visit_count:
            record = copy_without_validation(record, visits=record.visits[retained_visit_count:])
        yield {"position": stage_index, "kept_visits": retained_visit_count, "record": record}


def _count_unchanged_visits(old_record: StageRecord, record: StageRecord) -> int:
    """Only the last visit changes, unless the host has edited the ledger."""
    if record.visits[: len(old_record.visits)] == old_record.visits:
        return len(old_record.visits)
    count = len(old_record.visits) - 1
    return count if record.visits[:count] == old_record.visits[:count] else 0
