"""The public interface for reading a journal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from leviath_persistence.core.agent import CONVERSATION
from leviath_persistence.core.snapshot import Point
from leviath_persistence.errors import InvalidArgument
from leviath_persistence.journal.commit_records import iterate_commits_before, verify_frames
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.journal.pending import find_pending_batch
from leviath_persistence.journal.points import iterate_points_reversed, replay_all_steps
from leviath_persistence.journal.transcript import Transcript
from leviath_persistence.models.generated import InferenceUsage, RegionEntrySnapshot, ToolBatch


class Journal:
    """A run's history, as of the time when it was loaded.

    Nothing is cached: each call reads the records that it needs, and raises `InvalidDocument` if
    one is corrupt, or `RunNotFound` if the journal was deleted or compacted.
    """

    def __init__(
        self,
        open_frames: Callable[[], AbstractContextManager[FrameReader]],
        is_owned_by_leviath: bool,
    ) -> None:
        self.open_frames = open_frames
        """Not public."""
        self.is_owned_by_leviath = is_owned_by_leviath
        """Not public."""

    def points(self, reverse: bool = False) -> Iterator[Point]:
        """Yield the run's state at each step, oldest first, or newest first if `reverse` is set.

        In reverse, a journal that this package wrote is read only as far as you iterate.
        """
        with self.open_frames() as frames:
            if not reverse:
                yield from (step.point for step in replay_all_steps(frames))
            elif self.is_owned_by_leviath:  # Without commit records, it cannot be read backwards.
                yield from reversed([step.point for step in replay_all_steps(frames)])
            else:
                yield from iterate_points_reversed(frames)

    def transcript(
        self, region: str = CONVERSATION, undone: bool = True
    ) -> list[RegionEntrySnapshot]:
        """Return every entry ever saved in `region`, once and in order, including evicted ones.

        `undone=False` excludes the entries that a rewind removed.
        """
        transcript = read_transcript(self, region)
        if undone:
            return transcript.entries
        return [
            transcript.entries[entry_index]
            for entry_index in transcript.get_current_branch_indexes()
        ]

    @property
    def model_calls(self) -> list[InferenceUsage]:
        """The recorded model calls.

        Leviath may omit calls before the first step, and before 0.3 omits all.
        """
        with self.open_frames() as frames:
            verified_frames = (frame for frame, _ in verify_frames(frames, frames))
            records = frames.parse_records(
                frame for frame in verified_frames if frame.kind == "InferenceUsage"
            )
            return [record.inference_usage for record in records if record.inference_usage]

    @property
    def pending(self) -> ToolBatch | None:
        """The turn that is not yet in the window, with its tool results so far, or None."""
        if not self.is_owned_by_leviath:
            return None  # This package adds a turn to the window before its tools run.
        with self.open_frames() as frames:
            return find_pending_batch(frames)


def read_valid_model_calls(frames: FrameReader, end: int) -> list[InferenceUsage]:
    """Return the model calls committed before `end`, skipping corrupt transactions."""
    calls = []
    for commit in reversed(list(iterate_commits_before(frames, end))):
        if commit.is_checksum_valid(frames):
            records = frames.parse_records(commit.find_frames(frames, "InferenceUsage"))
            calls += [record.inference_usage for record in records if record.inference_usage]
    return calls


def read_transcript(journal: Journal, region: str) -> Transcript:
    with journal.open_frames() as frames:
        return Transcript(replay_all_steps(frames), region)


def get_point_at(journal: Journal | None, index: int) -> Point:
    if journal is None:
        raise InvalidArgument(f"point index {index!r} is out of range: the run has no journal")
    count = 0
    for point in journal.points():
        if type(index) is int and count == index:
            return point
        count += 1
    raise InvalidArgument(f"point index {index!r} is out of range: expected 0 <= index < {count}")
