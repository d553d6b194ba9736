"""Access to the parts of a run, from its views or, if they are stale, from its journal."""

from dataclasses import dataclass
from functools import cached_property

from leviath_persistence.codec.load import (
    ANSWER_FILE,
    CONTEXT,
    CONTEXT_FILE,
    META_FILE,
    STAGES,
    STAGES_FILE,
)
from leviath_persistence.commit.answers import decode_answer
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import ViewSource
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.journal.commit_records import Commit
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.journal.recovery import read_committed_state
from leviath_persistence.models.generated import ContextSnapshot, RunMeta, StageRecord


@dataclass
class StoredRun:
    """An absent part is None. Access only the parts whose views were read."""

    source: ViewSource
    max_file_bytes: int
    frames: FrameReader | None
    stored_state: StoredRunState

    @property
    def meta(self) -> RunMeta:
        if self.stored_state.meta is None:
            raise self.stored_state.corruption or FileNotFoundError(
                self.source.get_location(META_FILE)
            )
        return self.stored_state.meta

    @cached_property
    def context(self) -> ContextSnapshot | None:
        if CONTEXT_FILE in self.stored_state.stale_views:
            return self._replayed_state.context
        data = self.read_view(CONTEXT_FILE)
        return None if data is None else CONTEXT.load(data, self.source.get_location(CONTEXT_FILE))

    @cached_property
    def stages(self) -> tuple[StageRecord, ...] | None:
        if STAGES_FILE in self.stored_state.stale_views:
            stages = self._replayed_state.stages
            return None if stages is None else tuple(stages)
        data = self.read_view(STAGES_FILE)
        return None if data is None else STAGES.load(data, self.source.get_location(STAGES_FILE))

    @cached_property
    def answer(self) -> str | None:
        if self.meta.final_output is None:
            return None
        if ANSWER_FILE in self.stored_state.stale_views:
            return self._replayed_state.answer
        data = self.read_view(ANSWER_FILE)
        return None if data is None else decode_answer(data, self.source.get_location(ANSWER_FILE))

    def build_snapshot(self) -> Snapshot:
        return Snapshot(self.meta, self.context, self.stages, self.answer)

    def is_commit_valid(self, commit: Commit) -> bool:
        assert self.frames
        return commit.is_checksum_valid(self.frames)

    def read_view(self, name: str) -> bytes | None:
        """Return the stored bytes of a view, even if it is stale."""
        if (
            self.stored_state.corruption
            and self.stored_state.last_commit is None
            and self.stored_state.journal_end
        ):
            # Without a valid commit record, no view can be verified.
            raise self.stored_state.corruption
        view = self.stored_state.views.get(name)
        return view.data if view else None

    @cached_property
    def _replayed_state(self) -> Snapshot:
        assert self.frames and self.stored_state.last_commit
        return read_committed_state(self.frames, self.stored_state.last_commit)
