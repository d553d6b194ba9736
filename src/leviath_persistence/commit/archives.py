"""A run's complete stored form, for copying it between stores."""

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import nullcontext
from typing import NamedTuple

from leviath_persistence.codec.dump import dump_views
from leviath_persistence.codec.load import META_FILE
from leviath_persistence.commit.blob_references import find_history_only_blobs
from leviath_persistence.commit.conflict_rules import (
    CANCELLED,
    ID_IN_USE,
    OWNED_BY_LEVIATH,
    get_run_identity,
)
from leviath_persistence.commit.loading import read_snapshot
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.errors import RunTakenOver, check_size
from leviath_persistence.journal.commit_records import Commit, iterate_commits_before
from leviath_persistence.journal.reader import Journal, read_valid_model_calls
from leviath_persistence.models.generated import InferenceUsage, RunMeta, RunStatus


class RunArchive(NamedTuple):
    meta: RunMeta
    files: Mapping[str, bytes]
    """The current views, by file name."""
    journal: bytes
    commit_ends: Sequence[int]
    """The end offset of each transaction in `journal`. Empty if Leviath owns the run."""
    model_calls: Sequence[InferenceUsage]
    upload_offsets: Mapping[str, int]
    """The journal's size at each blob's last upload, by SHA-256."""
    version_keys: Set[str]
    """The `get_version_key` of the run's current state and of all its ancestors."""


def get_version_key(stored_state: StoredRunState) -> str:
    """Identify a stored state. Unlike a commit id, the key changes with a compaction."""
    if stored_state.last_commit:
        return _get_commit_key(stored_state.last_commit)
    if stored_state.is_owned_by_leviath:
        return f"{stored_state.state_id}+{stored_state.journal_size}"
    return stored_state.state_id


def _get_commit_key(commit: Commit) -> str:
    return f"{commit.commit_record.id}-{commit.commit_record.checksum}"


def _list_commits(run: StoredRun) -> list[Commit]:
    if run.frames is None:
        return []
    return list(iterate_commits_before(run.frames, run.stored_state.journal_end))[::-1]


def collect_version_keys(run: StoredRun) -> set[str]:
    commits = _list_commits(run)
    keys = {get_version_key(run.stored_state), *map(_get_commit_key, commits)}
    # If the run had views before it had a journal, their key is the first commit's id.
    return keys | {commit.commit_record.id for commit in commits[:1]}


def build_archive(
    run: StoredRun, upload_offsets: Mapping[str, int], compacted_keys: Iterable[str] = ()
) -> RunArchive:
    """`compacted_keys` are the version keys of commits that the journal no longer has."""
    stored_state = run.stored_state
    snapshot = read_snapshot(run)
    files = {name: view.data for name, view in stored_state.views.items()}
    stale_names = stored_state.stale_views | ({META_FILE} if stored_state.cancel_id else set())
    if stale_names:
        files = {name: data for name, data in files.items() if name not in stale_names}
        files |= {name: data for name, data in dump_views(snapshot).items() if name in stale_names}

    journal = b""
    model_calls = []
    if frames := run.frames:
        frames.check_preamble()
        if stored_state.is_owned_by_leviath:
            journal = frames.read(0, frames.size)
            model_calls = Journal(lambda: nullcontext(frames), True).model_calls
        else:
            journal = frames.read(0, stored_state.journal_end)
            model_calls = read_valid_model_calls(frames, stored_state.journal_end)
    commit_ends = [commit.end for commit in _list_commits(run)]
    version_keys = collect_version_keys(run).union(compacted_keys)
    return RunArchive(
        run.meta, files, journal, commit_ends, model_calls, upload_offsets, version_keys
    )


def require_ancestor(stored_state: StoredRunState, archive: RunArchive) -> None:
    """Raise a `RunConflict` if replacing the stored run with `archive` would lose a change."""
    if not stored_state.has_run and not stored_state.is_owned_by_leviath:
        return
    meta = archive.meta
    if stored_state.meta is None or get_run_identity(stored_state.meta) != get_run_identity(meta):
        raise ID_IN_USE.build_error(meta.run_id)
    is_ancestor = get_version_key(stored_state) in archive.version_keys
    if stored_state.is_owned_by_leviath and not is_ancestor:
        raise OWNED_BY_LEVIATH.build_error(meta.run_id)
    if stored_state.meta.status is RunStatus.CANCELLED and meta.status is not RunStatus.CANCELLED:
        if stored_state.cancel_id or not is_ancestor:
            raise CANCELLED.build_error(meta.run_id)
    if not is_ancestor:
        raise RunTakenOver(
            f"run {meta.run_id!r} has changes in the destination that the source lacks; "
            "to discard them, delete it there first"
        )


def check_archive_size(archive: RunArchive, max_file_bytes: int) -> None:
    for name, data in archive.files.items():
        check_size(len(data), max_file_bytes, f"{archive.meta.run_id}/{name}")


def find_erased_blobs(
    run: StoredRun, upload_offsets: Mapping[str, int], archive: RunArchive
) -> set[str]:
    """Return the blobs that the outdated copy `run` references, but the source has erased."""
    if run.frames is None:
        return set()
    return find_history_only_blobs(upload_offsets, run.frames, ()) - archive.upload_offsets.keys()
