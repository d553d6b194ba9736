"""Content-based diff of a region's entries.

The result is a heuristic, because equal entries can recur. It is used only for entries that have no
recorded provenance.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from hashlib import blake2b
from typing import NamedTuple

from pydantic_core import to_json

from leviath_persistence.models.generated import RegionEntrySnapshot


class MatchingBlock(NamedTuple):
    """A contiguous range of entries that is in both versions of a region, as in `difflib`."""

    old_index: int
    new_index: int
    length: int


def get_content_key(entry: RegionEntrySnapshot) -> Hashable:
    """Return the entry's comparison key. It excludes size and taint, which a restart may reset."""
    return entry.content, entry.kind, entry.key, entry.metadata


def compute_content_digest(entry: RegionEntrySnapshot) -> bytes:
    """Return a digest of the entry's `get_content_key` that is the same in every process."""
    return blake2b(to_json(get_content_key(entry)), digest_size=16).digest()


def find_matching_blocks(
    old_keys: Sequence[Hashable],
    new_keys: Sequence[Hashable],
    new_entries: Sequence[RegionEntrySnapshot],
) -> list[MatchingBlock]:
    """Diff two versions of a region. `old_keys` and `new_keys` have one key for each entry."""
    if not new_keys:
        return []
    # Fast path: after appends and evictions, a suffix of `old_keys` is a prefix of `new_keys`.
    for start, key in enumerate(old_keys):
        length = len(old_keys) - start
        if key == new_keys[0] and old_keys[start:] == new_keys[:length]:
            return [MatchingBlock(start, 0, length)]

    old_indexes = _match_in_order(old_keys, new_keys)
    if len(old_keys) - 1 not in old_indexes.values():
        old_indexes = _exclude_repeated_messages(old_indexes, new_entries)

    blocks: list[MatchingBlock] = []
    for new_index, old_index in old_indexes.items():
        if old_indexes.get(new_index - 1) == old_index - 1:
            blocks[-1] = blocks[-1]._replace(length=blocks[-1].length + 1)
        else:
            blocks.append(MatchingBlock(old_index, new_index, 1))
    return blocks


def _match_in_order(old_keys: Sequence[Hashable], new_keys: Sequence[Hashable]) -> dict[int, int]:
    """Map new indexes to old indexes, assuming that the order of entries is preserved."""
    old_indexes_by_key = defaultdict(list)
    for entry_index, key in enumerate(old_keys):
        old_indexes_by_key[key].append(entry_index)
    old_indexes = {}
    first_unused_index = 0
    for new_index, key in enumerate(new_keys):
        index = bisect_left(old_indexes_by_key[key], first_unused_index)
        if index < len(old_indexes_by_key[key]):
            old_indexes[new_index] = old_indexes_by_key[key][index]
            first_unused_index = old_indexes_by_key[key][index] + 1
    return old_indexes


def _exclude_repeated_messages(
    old_indexes: dict[int, int], new_entries: Sequence[RegionEntrySnapshot]
) -> dict[int, int]:
    """Drop matches of plain messages that follow a new entry: they are probably repetitions."""
    first_new_index = 0
    while first_new_index in old_indexes:
        first_new_index += 1
    return {
        entry_index: old_index
        for entry_index, old_index in old_indexes.items()
        if entry_index < first_new_index
        or new_entries[entry_index].key
        or new_entries[entry_index].metadata
    }


def get_unmatched_entries(
    blocks: Sequence[MatchingBlock], entries: Sequence[RegionEntrySnapshot]
) -> list[RegionEntrySnapshot]:
    unmatched_entries = list(entries)
    for _, entry_index, length in reversed(blocks):
        del unmatched_entries[entry_index : entry_index + length]
    return unmatched_entries
