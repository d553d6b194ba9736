"""Assembly of a stored run's parts into one consistent snapshot."""

from collections import deque
from contextlib import suppress

from leviath_persistence.commit.answers import build_answer_missing_error
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.core.run_state import has_stopped
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.core.status import STAGE_HAS_ENDED
from leviath_persistence.errors import PersistenceError
from leviath_persistence.journal.frames import STEPS, FrameReader
from leviath_persistence.journal.points import read_last_point
from leviath_persistence.models.generated import ContextSnapshot, JournalRecord


def read_described_answer(run: StoredRun) -> str | None:
    if run.answer is None and run.meta.final_output:
        raise build_answer_missing_error(run.meta)
    return run.answer


def read_snapshot(run: StoredRun) -> Snapshot:
    meta = run.meta
    answer = read_described_answer(run)
    context = run.context
    # Leviath may have crashed between two files.
    if run.stored_state.is_owned_by_leviath and has_stopped(meta):
        context = _read_final_window(run)
    if answer is not None and meta.final_output:
        size = len(answer.encode())
        if size != meta.final_output.bytes:  # Possible only without this package's journal.
            descriptor = meta.final_output.model_copy(update={"bytes": size})
            meta = meta.model_copy(update={"final_output": descriptor})
    return Snapshot(meta, context, run.stages, answer)


def _read_final_window(run: StoredRun) -> ContextSnapshot | None:
    """Return a stopped run's final window, from the journal if `context.json` may be stale."""
    saved = run.context
    # Fall back to `context.json` if the journal is unreadable or lacks the final step.
    with suppress(PersistenceError):
        step = read_last_step(run)
        if step and step.progress and has_stopped(step.progress.meta):
            is_same_size = saved and saved.total_tokens == step.progress.delta.total_tokens
            if is_ledger_stale(run) or not is_same_size:
                point = read_last_point(_get_frames(run))
                return point.context if point else saved
    return saved


def is_ledger_stale(run: StoredRun) -> bool:
    """Return whether the ledger predates the stopped status in the meta."""
    if run.stages is None:
        return run.meta.num_stages > 0
    current = (stage for stage in run.stages if stage.index == run.meta.stage_index)
    return any(STAGE_HAS_ENDED.get(stage.status) is False for stage in current)


def _get_frames(run: StoredRun) -> FrameReader:
    assert run.frames
    run.frames.check_preamble()
    return run.frames


def read_last_step(run: StoredRun) -> JournalRecord | None:
    """Return the record of the last step, without a replay."""
    frames = _get_frames(run)
    last = deque((frame for frame in frames if frame.kind in STEPS), maxlen=1)
    return next(frames.parse_records(last), None)
