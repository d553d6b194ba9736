"""Replay of a journal's steps onto a window.

A step may repeat entries that the window already has. The existing objects are reused, so that all
points of one conversation share each entry.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from leviath_persistence.codec.dump import to_json
from leviath_persistence.core.change_tracking.content_diff import (
    find_matching_blocks,
    get_content_key,
    get_unmatched_entries,
)
from leviath_persistence.models.base import copy_without_validation
from leviath_persistence.models.generated import (
    ContextDelta,
    ContextSnapshot,
    JournalRecord,
    KeptRange,
    RegionChange,
    RegionEntrySnapshot,
    RegionSnapshot,
)

EMPTY_WINDOW = ContextSnapshot(stage_name="", total_tokens=0, max_tokens=0, regions=())

REGION_CHANGES = "set", "append", "clear", "remove"
"""The kinds of `RegionChange` that `ReplayedWindow` can apply."""


@dataclass(slots=True)
class _Region:
    """A region at one step: the first `count` of `shared_entries`, which later steps may extend."""

    settings: RegionSnapshot
    """The region without its entries."""
    shared_entries: list[RegionEntrySnapshot]
    count: int
    current_tokens: int
    _snapshot: RegionSnapshot | None = None

    def build_snapshot(self) -> RegionSnapshot:
        if self._snapshot is None:
            entries = tuple(self.shared_entries)[: self.count]
            self._snapshot = copy_without_validation(
                self.settings, entries=entries, current_tokens=self.current_tokens
            )
        return self._snapshot


def _build_region(region: RegionSnapshot, entries: list[RegionEntrySnapshot]) -> _Region:
    return _Region(
        copy_without_validation(region, entries=()), entries, len(entries), region.current_tokens
    )


class WindowAtStep(NamedTuple):
    """The window after one step. Only `build_context` takes time proportional to its entries."""

    settings: ContextSnapshot
    """The last checkpointed window, without its regions."""
    changed_keys: Mapping[str, Any]
    regions: Sequence[_Region]

    def build_context(self) -> ContextSnapshot:
        regions = tuple([region.build_snapshot() for region in self.regions])
        return copy_without_validation(self.settings, **{**self.changed_keys, "regions": regions})


class ReplayedWindow:
    """The window as of the last applied step."""

    def __init__(self) -> None:
        self.latest = WindowAtStep(EMPTY_WINDOW, {}, ())
        self.unmatched = defaultdict[str, list[RegionEntrySnapshot]](list)
        """The entries of the last step that match no earlier entry, by region name."""

    def get_entries(self, name: str) -> Sequence[RegionEntrySnapshot]:
        """Return the entries of all regions called `name`. The next step may mutate the result."""
        entry_lists = [
            region.shared_entries for region in self.latest.regions if region.settings.name == name
        ]
        if len(entry_lists) == 1:
            return entry_lists[0]
        return [entry for entries in entry_lists for entry in entries]

    def apply_record(self, record: JournalRecord) -> int | None:
        """Apply `record`. Return its timestamp if it is a step, or else None."""
        self.unmatched.clear()
        if record.save_splice:
            self._apply_delta(record.save_splice.delta, record.save_splice.kept)
            return record.save_splice.at
        delta_record = record.progress or record.context_diff
        if delta_record:
            self._apply_delta(delta_record.delta, {})
            return delta_record.at
        if record.context_checkpoint:
            self._replace_window(record.context_checkpoint.snapshot)
            return record.context_checkpoint.at
        if record.checkpoint:
            self._replace_window(record.checkpoint.context)
            return record.checkpoint.at
        return None

    def _replace_window(self, context: ContextSnapshot) -> None:
        old_entries_by_name = {
            region.settings.name: region.shared_entries for region in reversed(self.latest.regions)
        }
        regions = [
            self._reuse_entries(region, old_entries_by_name.get(region.name, ()))
            for region in context.regions
        ]
        self.latest = WindowAtStep(copy_without_validation(context, regions=()), {}, regions)

    def _apply_delta(
        self, delta: ContextDelta, retained_ranges: Mapping[str, Sequence[KeptRange]]
    ) -> None:
        regions = list(self.latest.regions)
        for change in delta.regions:
            self._change_region(regions, change, retained_ranges)
        # Drop the delta's regions, or each point would retain the entries that a `Set` repeats.
        self.latest = WindowAtStep(self.latest.settings, vars(delta) | {"regions": ()}, regions)

    def _change_region(
        self,
        regions: list[_Region],
        change: RegionChange,
        retained_ranges: Mapping[str, Sequence[KeptRange]],
    ) -> None:
        target = change.set or change.append or change.clear or change.remove
        assert target is not None
        names = [region.settings.name for region in regions]
        if target.name not in names:
            if change.set:
                regions.append(self._reuse_entries(change.set, ()))
            return
        index = names.index(target.name)
        old = regions[index]
        if change.set and target.name in retained_ranges:
            regions[index] = self._splice_region(
                change.set, old.shared_entries, retained_ranges[target.name]
            )
        elif change.set:
            regions[index] = self._reuse_entries(change.set, old.shared_entries)
        elif change.append:
            self.unmatched[target.name] += change.append.entries
            old.shared_entries += change.append.entries
            tokens = change.append.current_tokens
            regions[index] = _Region(
                old.settings, old.shared_entries, len(old.shared_entries), tokens
            )
        elif change.clear:
            regions[index] = _Region(old.settings, [], 0, 0)
        else:
            del regions[index]

    def _splice_region(
        self,
        region: RegionSnapshot,
        old: Sequence[RegionEntrySnapshot],
        retained_ranges: Sequence[KeptRange],
    ) -> _Region:
        self.unmatched[region.name] += region.entries
        entries = list(region.entries)
        for retained_range in retained_ranges:
            retained_entries = old[
                retained_range.old_position : retained_range.old_position + retained_range.count
            ]
            entries[retained_range.new_position : retained_range.new_position] = retained_entries
        return _build_region(region, entries)

    def _reuse_entries(self, region: RegionSnapshot, old: Sequence[RegionEntrySnapshot]) -> _Region:
        """Return `region`, with each repeated entry replaced by its existing object in `old`."""
        entries = list(region.entries)
        if not old:
            self.unmatched[region.name] += entries
            return _build_region(region, entries)
        old_keys = list(map(get_content_key, old))
        blocks = find_matching_blocks(old_keys, list(map(get_content_key, entries)), entries)
        self.unmatched[region.name] += get_unmatched_entries(blocks, entries)
        for start, new_start, length in blocks:
            for entry_index, old_entry in enumerate(old[start : start + length], new_start):
                # Compare bytes, because 1 and true are equal in Python.
                if to_json(old_entry) == to_json(entries[entry_index]):
                    entries[entry_index] = old_entry
        return _build_region(region, entries)
