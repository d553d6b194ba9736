"""Reconstruction of a region's transcript, and of its current branch after rewinds.

A transaction lists its new entries. For Leviath's steps, and for transactions from version 0.3.0 or
from a manual snapshot, an entry is new if it matches no entry of the previous step. An edited entry
appears once, in its first saved revision.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from leviath_persistence.core.change_tracking.content_diff import get_content_key
from leviath_persistence.core.snapshot import get_commit_id
from leviath_persistence.journal.points import Step
from leviath_persistence.models.generated import OpeningRecord, RegionEntrySnapshot


class _Link(NamedTuple):
    """A branch of the conversation, as a linked list from its last entry.

    Each commit retains its list head, so a rewind only has to restore that head.
    """

    entry_index: int
    """The index of the last entry in `Transcript.entries`."""
    previous: "_Link | None"


class Transcript:
    def __init__(self, steps: Iterable[Step], region: str) -> None:
        self.entries: list[RegionEntrySnapshot] = []
        self._region = region
        self._indexes_by_content = defaultdict[Hashable, list[int]](list)
        """The indexes in `entries` of each content key. `_index_contents` updates it."""
        self._indexed_count = 0
        self._revisions: set[Hashable] = set()
        """The content keys that edits have produced."""
        self._branch_head: _Link | None = None
        self._branch_heads_by_commit_id: dict[str, _Link | None] = {}
        for step in steps:
            self._apply_step(step)

    def get_current_branch_indexes(self) -> list[int]:
        """Return the indexes in `entries` of the current branch."""
        entry_indexes = []
        link = self._branch_head
        while link is not None:
            entry_indexes.append(link.entry_index)
            link = link.previous
        return entry_indexes[::-1]

    def _apply_step(self, step: Step) -> None:
        begin_record = step.begin_record
        for entry_index in (
            begin_record.edited_entries.get(self._region, ()) if begin_record else ()
        ):
            self._revisions.add(get_content_key(step.window.get_entries(self._region)[entry_index]))
        if begin_record is None or (
            begin_record.new_entries is None and begin_record.rewound_to is None
        ):
            self._append_entries(self._exclude_edits(step.window.unmatched[self._region]))
        else:
            self._apply_transaction(step, begin_record)
        commit_id = get_commit_id(step.point)
        if commit_id:
            self._branch_heads_by_commit_id[commit_id] = self._branch_head

    def _apply_transaction(self, step: Step, begin_record: OpeningRecord) -> None:
        entries = step.window.get_entries(self._region)
        references = (begin_record.new_entries or {}).get(self._region, ())
        new_entries = [
            entries[reference] if isinstance(reference, int) else reference
            for reference in references
        ]

        if begin_record.rewound_to in self._branch_heads_by_commit_id:
            self._branch_head = self._branch_heads_by_commit_id[begin_record.rewound_to]
        # An entry that the agent already had can be new to this journal, as in a fork's first save.
        new_ids = set(map(id, new_entries))
        unmatched_entries = [
            entry for entry in step.window.unmatched[self._region] if id(entry) not in new_ids
        ]
        self._append_entries(self._exclude_known_entries(self._exclude_edits(unmatched_entries)))
        if (
            begin_record.rewound_to is not None
            and begin_record.rewound_to not in self._branch_heads_by_commit_id
        ):
            new_indexes = {reference for reference in references if isinstance(reference, int)}
            self._set_current_branch(
                [entry for index, entry in enumerate(entries) if index not in new_indexes]
            )
        self._append_entries(new_entries)

    def _append_entries(self, entries: Iterable[RegionEntrySnapshot]) -> None:
        for entry in entries:
            self._branch_head = _Link(len(self.entries), self._branch_head)
            self.entries.append(entry)

    def _exclude_edits(self, entries: list[RegionEntrySnapshot]) -> list[RegionEntrySnapshot]:
        if not self._revisions:
            return entries
        return [entry for entry in entries if get_content_key(entry) not in self._revisions]

    def _exclude_known_entries(
        self, entries: list[RegionEntrySnapshot]
    ) -> list[RegionEntrySnapshot]:
        if entries:
            self._index_contents()
        return [
            entry for entry in entries if get_content_key(entry) not in self._indexes_by_content
        ]

    def _set_current_branch(self, entries: Sequence[RegionEntrySnapshot]) -> None:
        """Set the branch to `entries`, after a rewind to a point that this journal lacks."""
        self._index_contents()
        unused_indexes = {
            key: self._indexes_by_content[key].copy() for key in map(get_content_key, entries)
        }
        entry_indexes = []
        for key in map(get_content_key, reversed(entries)):
            if unused_indexes[key]:
                entry_indexes.append(unused_indexes[key].pop())
        self._branch_head = None
        for entry_index in reversed(entry_indexes):
            self._branch_head = _Link(entry_index, self._branch_head)

    def _index_contents(self) -> None:
        for entry_index in range(self._indexed_count, len(self.entries)):
            self._indexes_by_content[get_content_key(self.entries[entry_index])].append(entry_index)
        self._indexed_count = len(self.entries)
