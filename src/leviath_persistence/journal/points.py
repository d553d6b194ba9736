"""Forward and reverse replay of a journal as a sequence of points."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from leviath_persistence.core.snapshot import Point, build_committed_point
from leviath_persistence.core.text import entry_text
from leviath_persistence.journal.commit_records import iterate_commits_before, verify_frames
from leviath_persistence.journal.frames import PREAMBLE, STEPS, FrameReader
from leviath_persistence.journal.replay import REGION_CHANGES, ReplayedWindow
from leviath_persistence.models.base import copy_without_validation
from leviath_persistence.models.generated import JournalRecord, OpeningRecord, RunMeta

_REPLAYED = STEPS | {"Header", "StatusChanged", "SaveOpening"}


class Step(NamedTuple):
    point: Point
    begin_record: OpeningRecord | None
    """The begin record of the step's transaction. None for Leviath's steps."""
    window: ReplayedWindow
    """Valid only until the next step is read."""


def get_record_meta(record: JournalRecord) -> RunMeta | None:
    record_body = record.header or record.progress or record.checkpoint or record.save_splice
    return record_body.meta if record_body else None


def replay_steps(frames: FrameReader, start: int, end: int) -> Iterator[Step]:
    """Replay from `start`, the offset of the header or of a transaction with a checkpoint."""
    window = ReplayedWindow()
    meta: RunMeta | None = None
    begin_record: OpeningRecord | None = None
    committed_answer: str | None = None
    lacks_checkpoint = start > len(PREAMBLE)
    for frame, commit_record in verify_frames(frames, frames.iterate_frames(start, end)):
        if frame.kind not in _REPLAYED:
            continue
        record = frames.parse_complete_record(frame)
        if record is None:
            return
        meta = get_record_meta(record) or meta
        if record.save_opening:
            begin_record = record.save_opening
            if begin_record.answer is not None:
                committed_answer = begin_record.answer
        if record.status_changed and meta:
            meta = copy_without_validation(meta, status=record.status_changed.status)
        if frame.kind not in STEPS:
            continue

        if meta is None:
            raise frames.build_corruption_error(
                frame.start, "is a step that precedes the journal's header"
            )
        if lacks_checkpoint and not record.checkpoint:
            raise frames.build_corruption_error(
                frame.start, "is not a checkpoint, but a commit record points to it as one"
            )
        if _has_unknown_change(record):
            raise frames.build_corruption_error(
                frame.start, "contains an unknown kind of region change"
            )
        at = window.apply_record(record)
        assert at is not None
        # Version 0.3.0 could reuse a commit id, but start offsets are unique.
        commit_id = f"{commit_record.id}-{commit_record.start}" if commit_record else ""
        point = build_committed_point(commit_id, at, meta, window.latest.build_context)
        if meta.final_output:
            point.answer = _find_answer_by_size(meta.final_output.bytes, window, committed_answer)
        yield Step(point, begin_record, window)
        begin_record = None
        lacks_checkpoint = False


def replay_all_steps(frames: FrameReader) -> Iterator[Step]:
    return replay_steps(frames, len(PREAMBLE), frames.size)


def read_last_point(frames: FrameReader) -> Point | None:
    last = deque(replay_all_steps(frames), maxlen=1)
    return last[0].point if last else None


def iterate_points_reversed(frames: FrameReader) -> Iterator[Point]:
    """Yield points newest first, replaying one checkpoint interval at a time."""
    end = frames.size
    while end > len(PREAMBLE):
        last = next(iterate_commits_before(frames, end), None)
        start = last.commit_record.checkpoint_start if last else len(PREAMBLE)
        if not len(PREAMBLE) <= start < end:
            raise frames.build_corruption_error(
                end, "follows a commit record with an invalid checkpoint_start"
            )
        points = [step.point for step in replay_steps(frames, start, end)]
        yield from reversed(points)
        end = start


def _has_unknown_change(record: JournalRecord) -> bool:
    delta_record = record.progress or record.context_diff or record.save_splice
    changes = delta_record.delta.regions if delta_record else ()
    return not all(any(getattr(change, kind) for kind in REGION_CHANGES) for change in changes)


def _find_answer_by_size(
    size: int, window: ReplayedWindow, committed_answer: str | None
) -> str | None:
    """Return the answer that has `size` bytes. Leviath stores it in the `final_output` region."""
    window_answers = map(entry_text, window.get_entries("final_output"))
    for answer in (*window_answers, committed_answer):
        if answer is not None and len(answer.encode()) == size:
            return answer
    return None
