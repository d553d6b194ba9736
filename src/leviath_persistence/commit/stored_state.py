"""The stored state of a run at one time, as an immutable value.

The journal is authoritative. A view is valid only if its checksum matches the last commit record;
otherwise it is *stale* and ignored. The exception is a cancel, which Leviath writes only to
`meta.json`. Without a commit record, the views are authoritative.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from leviath_persistence.codec.dump import dump_views
from leviath_persistence.codec.load import META, META_FILE, VIEWS
from leviath_persistence.commit.views import MaterializedView, Views, ViewSource, get_view_checksums
from leviath_persistence.errors import InvalidDocument
from leviath_persistence.journal.commit_records import (
    COMMIT_FRAME_BYTES,
    Commit,
    compute_checksum,
    compute_content_hash,
    compute_view_checksums,
    iterate_commits_before,
)
from leviath_persistence.journal.frames import LENGTH_BYTES, PREAMBLE, FrameReader
from leviath_persistence.journal.recovery import read_committed_meta, replay_state
from leviath_persistence.journal.tail import (
    find_commit_before_torn_write,
    find_next_commit_offset,
    is_commit_record_torn,
    read_journal_tail,
)
from leviath_persistence.models.generated import RunMeta, RunStatus


@dataclass(frozen=True, slots=True)
class StoredRunState:
    views: Views
    """The requested views, always including `meta.json`."""
    has_run: bool = False
    is_owned_by_leviath: bool = False
    meta: RunMeta | None = None
    """The authoritative meta. If it is None for an existing run, `corruption` has the cause."""
    corruption: InvalidDocument | None = None
    last_commit: Commit | None = None
    """None if Leviath owns the run, there is no journal, or the last commit record is corrupt."""
    commits_before_cancel: tuple[Commit, ...] = ()
    """The predecessor of each trailing commit that only cancelled the run."""
    cancel_id: str | None = None
    """Identifies a cancel that is only in `meta.json`, such as one from `lev cancel`."""
    stale_views: frozenset[str] = frozenset()
    journal_size: int | None = None
    journal_end: int = 0
    """The offset after the last commit. Any later bytes are a torn write."""

    @property
    def meta_signature(self) -> tuple[int, ...] | None:
        return self.views[META_FILE].signature if META_FILE in self.views else None

    @property
    def state_id(self) -> str:
        """The id of the current state. Requires that all views were read."""
        return (
            self.last_commit.commit_record.id
            if self.last_commit
            else compute_content_hash(get_view_checksums(self.views))
        )

    @property
    def observed_state_ids(self) -> tuple[str, ...]:
        """The state ids that a load or `take_over` observes."""
        if not self.has_run or self.is_owned_by_leviath:
            return ()
        return (self.state_id, self.cancel_id) if self.cancel_id else (self.state_id,)


def read_stored_state(
    source: ViewSource,
    frames: FrameReader | None,
    views: Views,
    names: Collection[str],
) -> StoredRunState:
    """Build the stored state. `views` has the files in `names`, read before the journal."""
    stored_state = (
        StoredRunState(views)
        if frames is None
        else _read_journal_state(source, frames, views, names)
    )
    has_run = META_FILE in views or (
        stored_state.journal_end > 0 and not source.has_deletion_marker()
    )
    if not has_run:
        return StoredRunState(
            views,
            is_owned_by_leviath=stored_state.is_owned_by_leviath,
            journal_size=stored_state.journal_size,
        )
    if stored_state.corruption:
        return replace(stored_state, has_run=True)
    try:
        if frames and stored_state.last_commit and META_FILE in stored_state.stale_views:
            return _apply_committed_meta(stored_state, frames, stored_state.last_commit)
        meta = META.load(views[META_FILE].data, source.get_location(META_FILE))
        return replace(stored_state, has_run=True, meta=meta)
    except InvalidDocument as corruption:
        return replace(stored_state, has_run=True, corruption=corruption.with_traceback(None))


def _read_journal_state(
    source: ViewSource,
    frames: FrameReader,
    views: Views,
    names: Collection[str],
) -> StoredRunState:
    last, is_owned_by_leviath = read_journal_tail(frames)
    if is_owned_by_leviath:
        return StoredRunState(views, is_owned_by_leviath=True, journal_size=frames.size)

    record_offset = find_next_commit_offset(frames, last)
    # A complete transaction follows, with an unreadable commit record.
    if record_offset is not None:
        end = record_offset + COMMIT_FRAME_BYTES
        state_from_views = StoredRunState(views, journal_size=frames.size, journal_end=end)
        if _do_views_match_uncommitted_records(source, frames, last, record_offset):
            return state_from_views
        if not is_commit_record_torn(frames, record_offset):
            cause = "is a corrupt commit record, and the other files do not match its transaction"
            return replace(
                state_from_views,
                corruption=frames.build_corruption_error(record_offset + LENGTH_BYTES, cause),
            )

    if last and _find_stale_views(names, views, last):
        last = _resolve_torn_write(source, frames, last)
    if last is None:
        return StoredRunState(views, journal_size=frames.size)
    return StoredRunState(
        views,
        last_commit=last,
        commits_before_cancel=_find_commits_before_cancel(frames, last),
        stale_views=_find_stale_views(names, views, last),
        journal_size=frames.size,
        journal_end=last.end,
    )


def _find_stale_views(names: Collection[str], views: Views, last: Commit) -> frozenset[str]:
    stored_checksums = get_view_checksums(views)
    return frozenset(
        name for name in names if stored_checksums.get(name) != last.commit_record.views.get(name)
    )


def _do_views_match_uncommitted_records(
    source: ViewSource,
    frames: FrameReader,
    previous: Commit | None,
    record_offset: int,
) -> bool:
    """Views are written after the commit record, so matching views prove the commit."""
    stored_checksums = get_view_checksums(source.read_views(VIEWS))
    if (
        previous
        and stored_checksums == previous.commit_record.views
        and is_commit_record_torn(frames, record_offset)
    ):
        return False
    with suppress(InvalidDocument):
        start = previous.commit_record.checkpoint_start if previous else len(PREAMBLE)
        state = replay_state(frames, start, record_offset)
        context = state.context if state.context and state.context.regions else None
        answer = state.answer if state.meta.final_output else None
        expected = compute_view_checksums(
            dump_views(replace(state, context=context, answer=answer))
        )
        return expected.items() <= stored_checksums.items()
    return False


def _resolve_torn_write(source: ViewSource, frames: FrameReader, last: Commit) -> Commit:
    """Return the last complete commit: a power failure can persist `last` but not its records."""
    previous = find_commit_before_torn_write(frames, last)
    if previous is None:
        return last
    for name, checksum in get_view_checksums(source.read_views(VIEWS)).items():
        if checksum == last.commit_record.views.get(name) != previous.commit_record.views.get(name):
            return last  # A view was written after `last`, so it was committed.
    return previous


def _find_commits_before_cancel(frames: FrameReader, last: Commit) -> tuple[Commit, ...]:
    commits = []
    if last.commit_record.only_cancels:
        for commit in iterate_commits_before(frames, last.record_offset):
            commits.append(commit)
            if not commit.commit_record.only_cancels:
                break
    return tuple(commits)


def _apply_committed_meta(
    stored_state: StoredRunState, frames: FrameReader, last: Commit
) -> StoredRunState:
    """Take the meta from the journal, and only the status from a cancel in a stale `meta.json`."""
    committed_meta = read_committed_meta(frames, last)
    view = stored_state.views.get(META_FILE)
    cancelled = _find_leviath_cancel(view, committed_meta, frames) if view else None
    if view is None or cancelled is None:
        return replace(stored_state, has_run=True, meta=committed_meta)
    update = {
        "status": RunStatus.CANCELLED,
        "waiting_on": None,
        "error": None,
        "updated_at": max(committed_meta.updated_at, cancelled.updated_at),
    }
    return replace(
        stored_state,
        has_run=True,
        meta=committed_meta.model_copy(update=update),
        cancel_id=f"cancel {compute_checksum(view.data)}",
        stale_views=stored_state.stale_views - {META_FILE},
    )


def _find_leviath_cancel(
    view: MaterializedView, committed_meta: RunMeta, frames: FrameReader
) -> RunMeta | None:
    """Return the meta in `view` if Leviath wrote a cancel over the last or an earlier commit."""
    try:
        meta = META.load(view.data)
    except InvalidDocument:
        return None
    if meta.status is not RunStatus.CANCELLED:
        return None
    if _get_progress_key(meta) > _get_progress_key(committed_meta):
        return None  # It is from a later save, as in a backup that copied the journal first.
    committed_checksums = (
        commit.commit_record.views for commit in iterate_commits_before(frames, frames.size)
    )
    if any(checksums[META_FILE] == view.checksum for checksums in committed_checksums):
        return None  # This package wrote the cancel, and the run was resumed afterwards.
    return meta


def _get_progress_key(meta: RunMeta) -> tuple[int, int]:
    return meta.last_progress_at or 0, meta.iteration
