"""Recovery of a run's state from the journal, for views that do not match the last commit."""

from collections.abc import Sequence

from leviath_persistence.codec.load import ANSWER_FILE, CONTEXT_FILE, STAGES_FILE
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.journal.commit_records import Commit
from leviath_persistence.journal.frames import STEPS, FrameReader
from leviath_persistence.journal.points import get_record_meta, replay_steps
from leviath_persistence.models.base import copy_without_validation
from leviath_persistence.models.generated import OpeningRecord, RunMeta, StageRecord


def read_committed_meta(frames: FrameReader, commit: Commit) -> RunMeta:
    """Return the meta of `commit`. Every step has the full meta, so no replay is needed."""
    if not commit.is_checksum_valid(frames):
        raise frames.build_corruption_error(
            commit.end, "follows a commit record whose checksum does not match its transaction"
        )
    steps = (
        frame
        for frame in frames.iterate_frames(commit.commit_record.start, commit.end)
        if frame.kind in STEPS
    )
    for record in frames.parse_records(steps):
        meta = get_record_meta(record)
        if meta is not None:
            return meta
    raise frames.build_corruption_error(commit.end, "follows a transaction that has no step")


def read_committed_state(frames: FrameReader, commit: Commit) -> Snapshot:
    state = replay_state(frames, commit.commit_record.checkpoint_start, commit.end)
    view_checksums = commit.commit_record.views
    return Snapshot(
        state.meta,
        state.context if CONTEXT_FILE in view_checksums else None,
        state.stages if STAGES_FILE in view_checksums else None,
        state.answer if ANSWER_FILE in view_checksums else None,
    )


def replay_state(frames: FrameReader, checkpoint_start: int, end: int) -> Snapshot:
    """Return the state at the last step before `end`. An absent part may be empty or stale."""
    point = None
    stages: Sequence[StageRecord] = ()
    answer = None
    for step in replay_steps(frames, checkpoint_start, end):
        point = step.point
        if step.begin_record:
            stages = _apply_stage_changes(stages, step.begin_record)
            if step.begin_record.answer is not None:
                answer = step.begin_record.answer
    if point is None:
        raise frames.build_corruption_error(
            end, "follows a commit record with an invalid checkpoint_start"
        )
    return Snapshot(point.meta, point.context, stages, answer)


def _apply_stage_changes(
    records: Sequence[StageRecord], begin_record: OpeningRecord
) -> list[StageRecord]:
    records_by_index = dict(enumerate(records[: begin_record.stage_count]))
    for change in begin_record.stages:
        record = change.record
        if change.kept_visits:
            retained_visits = records_by_index[change.position].visits[: change.kept_visits]
            record = copy_without_validation(record, visits=(*retained_visits, *record.visits))
        records_by_index[change.position] = record
    return list(records_by_index.values())
