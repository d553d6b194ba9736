"""Best-effort loading of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from leviath_persistence.cli.conversation import TranscriptEntry
from leviath_persistence.core.agent import CONVERSATION
from leviath_persistence.core.change_tracking.entry_diff import group_entries_by_region
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.core.text import create_entry, entry_text
from leviath_persistence.errors import PersistenceError, RunNotFound
from leviath_persistence.journal.pending import build_batch_entries
from leviath_persistence.journal.reader import Journal, get_point_at, read_transcript
from leviath_persistence.models.generated import ContextSnapshot, UserMessage
from leviath_persistence.store.fork import load_latest_snapshot
from leviath_persistence.store.run_store import RunStore

T = TypeVar("T")


@dataclass
class PartialRun:
    """Loads a run for `show`. A corrupt part is omitted, and its error is added to `errors`."""

    store: RunStore
    run_id: str
    errors: list[PersistenceError] = field(default_factory=list)

    def _try_load(self, load: Callable[[str], T]) -> T | None:
        try:
            return load(self.run_id)
        except RunNotFound:
            raise
        except PersistenceError as error:
            self.errors.append(error)
            return None

    def load_window(self) -> ContextSnapshot | None:
        """Return the window, including a turn that Leviath has written only to its journal."""
        meta = self.store.load_meta(self.run_id)
        saved = Snapshot(meta, self._try_load(self.store.load_context))
        latest = self._try_load(
            lambda run_id: load_latest_snapshot(saved, partial(self.store.load_journal, run_id))
        )
        return (latest or saved).context

    def load_current(self) -> Snapshot:
        meta = self.store.load_meta(self.run_id)
        # Load the answer first, because that waits for a run that Leviath is stopping.
        answer = self._try_load(self.store.load_answer)
        return Snapshot(meta, self.load_window(), self._try_load(self.store.load_stages), answer)

    def load_at_point(self, index: int) -> Snapshot:
        point = get_point_at(self.store.load_journal(self.run_id), index)
        return Snapshot(point.meta, point.context, None, point.answer)

    def load_transcript(self) -> list[TranscriptEntry]:
        """Return the task and the transcript. Without a journal, use the window's entries."""
        journal = self.store.load_journal(self.run_id)
        if journal is None:
            regions = group_entries_by_region(self.store.load_context(self.run_id))
            transcript_entries = [TranscriptEntry(entry) for entry in regions.get(CONVERSATION, ())]
        else:
            transcript_entries = _read_transcript_entries(journal)
        task = self.store.load_meta(self.run_id).task
        starts_with_task = (
            bool(transcript_entries) and entry_text(transcript_entries[0].entry) == task
        )
        if task and not starts_with_task:
            transcript_entries.insert(0, TranscriptEntry(create_entry(task, UserMessage())))
        return transcript_entries


def _read_transcript_entries(journal: Journal) -> list[TranscriptEntry]:
    transcript = read_transcript(journal, CONVERSATION)
    current_indexes = set(transcript.get_current_branch_indexes())
    transcript_entries = [
        TranscriptEntry(entry, entry_index not in current_indexes)
        for entry_index, entry in enumerate(transcript.entries)
    ]
    pending = journal.pending
    if pending is not None:
        transcript_entries += map(TranscriptEntry, build_batch_entries(pending))
    return transcript_entries
