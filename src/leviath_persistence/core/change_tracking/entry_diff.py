"""Identity-based diff of a region's entries between consecutive snapshots.

An entry that the agent appended is new. An entry that is the same object as before is retained. A
`model_copy` of a removed entry is an edit. Any other entry was constructed by the host: it is
retained if it equals a removed entry in the same order, and is new otherwise.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from operator import is_

from leviath_persistence.core.change_tracking.content_diff import (
    find_matching_blocks,
    get_content_key,
)
from leviath_persistence.models.entry import get_provenance
from leviath_persistence.models.generated import ContextSnapshot, RegionEntrySnapshot

Entries = tuple[RegionEntrySnapshot, ...]


def group_entries_by_region(context: ContextSnapshot | None) -> dict[str, Entries]:
    """Return the entries by region name. Regions with the same name are concatenated."""
    entries_by_name: dict[str, Entries] = {}
    for region in context.regions if context else ():
        if region.name in entries_by_name:
            entries_by_name[region.name] += tuple(region.entries)
        else:
            entries_by_name[region.name] = tuple(region.entries)
    return entries_by_name


def find_old_indexes(
    old_entries: Entries, entries: Entries, added_ids: Collection[int]
) -> tuple[int, list[int | None]]:
    """Return `(evicted_count, old_indexes)`.

    `entries` starts with `old_entries[evicted_count:]`. For each remaining entry, `old_indexes` has
    its index in `old_entries`, or None if it is new. `added_ids` has the `id` of each entry that
    the agent appended.
    """
    evicted_count = _count_evicted_entries(old_entries, entries)
    remaining_entries = entries[len(old_entries) - evicted_count :]
    old_indexes_by_id = defaultdict[int, deque[int]](deque)
    for entry_index in range(evicted_count):
        old_indexes_by_id[id(old_entries[entry_index])].append(entry_index)
    old_indexes = [
        old_indexes_by_id[id(entry)].popleft() if old_indexes_by_id[id(entry)] else None
        for entry in remaining_entries
    ]
    if evicted_count == len(old_entries):
        _match_edits(old_entries, entries, old_indexes)
        _match_by_content(old_entries, entries, old_indexes, added_ids)
    return evicted_count, old_indexes


def _count_evicted_entries(old_entries: Entries, entries: Entries) -> int:
    """Return the number of evicted entries. Any change but evict-and-append counts as all."""
    if entries:
        for evicted_count, entry in enumerate(old_entries):
            if entry is entries[0]:
                retained_entries = old_entries[evicted_count:]
                if len(retained_entries) <= len(entries) and all(
                    map(is_, retained_entries, entries)
                ):
                    return evicted_count
                break
    return len(old_entries)


def _match_edits(old_entries: Entries, entries: Entries, old_indexes: list[int | None]) -> None:
    """Set `old_indexes` for each entry that is a `model_copy` of a removed entry."""
    retained_indexes = {
        old: entry_index for entry_index, old in enumerate(old_indexes) if old is not None
    }
    removed_by_origin = defaultdict[object, deque[tuple[int, int]]](deque)
    for old_index, entry in enumerate(old_entries):
        provenance = None if old_index in retained_indexes else get_provenance(entry)
        if provenance:
            removed_by_origin[provenance.origin_id].append((old_index, provenance.generation))

    last_retained_old_index = max(retained_indexes.keys(), default=-1)
    last_retained_new_index = max(retained_indexes.values(), default=-1)
    for entry_index, entry in enumerate(entries):
        provenance = get_provenance(entry) if old_indexes[entry_index] is None else None
        if provenance is None or not removed_by_origin[provenance.origin_id]:
            continue
        old_index, generation = removed_by_origin[provenance.origin_id][0]
        # Copies of the same template have the same generation, and are not edits of each other.
        is_later_copy = provenance.generation > generation
        has_moved_to_end = (
            entry_index > last_retained_new_index and old_index < last_retained_old_index
        )
        if is_later_copy and not has_moved_to_end:
            old_indexes[entry_index] = old_index
            removed_by_origin[provenance.origin_id].popleft()


def _match_by_content(
    old_entries: Entries,
    entries: Entries,
    old_indexes: list[int | None],
    added_ids: Collection[int],
) -> None:
    """Set `old_indexes` for each entry that the host replaced with an equal object."""
    candidate_indexes = [
        entry_index for entry_index, entry in enumerate(entries) if id(entry) not in added_ids
    ]
    retained_indexes = set(old_indexes) - {None}
    if len(retained_indexes) in (len(old_entries), len(candidate_indexes)):
        return  # No entry was removed, or the host constructed none.

    def get_match_key(entry: RegionEntrySnapshot, old_index: int | None) -> Hashable:
        return old_index if old_index in retained_indexes else get_content_key(entry)

    old_keys = [get_match_key(entry, entry_index) for entry_index, entry in enumerate(old_entries)]
    new_keys = [
        get_match_key(entries[entry_index], old_indexes[entry_index])
        for entry_index in candidate_indexes
    ]
    for block in find_matching_blocks(
        old_keys, new_keys, [entries[entry_index] for entry_index in candidate_indexes]
    ):
        for offset in range(block.length):
            entry_index = candidate_indexes[block.new_index + offset]
            old_indexes[entry_index] = block.old_index + offset


def sort_by_append_order(
    new_indexes: Sequence[int], entries: Entries, added_ids: Sequence[int]
) -> list[int]:
    """Sort the indexes of agent-appended entries by append order. Other indexes do not move."""
    append_order = {entry_id: index for index, entry_id in enumerate(added_ids)}
    appended_indexes = [
        entry_index for entry_index in new_indexes if id(entries[entry_index]) in append_order
    ]
    sorted_indexes = sorted(
        appended_indexes, key=lambda entry_index: append_order[id(entries[entry_index])]
    )
    replacements = dict(zip(appended_indexes, sorted_indexes, strict=True))
    return [replacements.get(entry_index, entry_index) for entry_index in new_indexes]
