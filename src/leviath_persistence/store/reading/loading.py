"""Lock-free loading of one run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

from leviath_persistence.codec.load import META_FILE
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.errors import RunNotFound, translate_os_errors
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.journal.reader import Journal
from leviath_persistence.journal.tail import find_commit_before_torn_write
from leviath_persistence.store.disk.directory import Directory, open_regular_file
from leviath_persistence.store.disk.names import JOURNAL
from leviath_persistence.store.disk.runs_directory import RunsDirectory, check_not_binary
from leviath_persistence.store.reading import leviath_runs
from leviath_persistence.store.reading.open_run import OpenRun, open_run


@contextmanager
def open_existing_run(
    root: RunsDirectory, run_id: str, *parts: str, wait_until_written: bool = False
) -> Iterator[OpenRun]:
    """Open an existing run, or raise `RunNotFound`.

    With `wait_until_written`, wait for the files of a run that Leviath is in the process of
    stopping.
    """
    deadline = time.monotonic() + leviath_runs.GRACE_SECS
    with root.enter_run_directory(run_id) as directory:
        while True:
            with open_run(directory, root.max_file_bytes, parts) as run:
                if not is_run_present(run):
                    check_not_binary(directory)
                    raise root.build_not_found_error(run_id)
                if (
                    not wait_until_written
                    or time.monotonic() > deadline
                    or not leviath_runs.is_partially_written(run)
                ):
                    yield run
                    return
            time.sleep(0.005)


@contextmanager
def open_readable_directory(root: RunsDirectory, run_id: str) -> Iterator[Directory]:
    """Open a run's directory to read blobs or logs, which can precede its first save."""
    with root.enter_run_directory(run_id) as directory, open_run(directory, root.max_file_bytes):
        yield directory


def is_run_present(run: OpenRun) -> bool:
    """Return whether the run still exists. A concurrent deletion may have removed files."""
    if not run.stored_state.has_run:
        return False
    return (
        run.directory.stat_entry(META_FILE if run.stored_state.meta_signature else JOURNAL)
        is not None
    )


def open_journal(directory: Directory, max_file_bytes: int) -> Journal | None:
    with open_run(directory, max_file_bytes) as run:
        if run.frames is None:
            return None
        run.frames.check_preamble()
        last_commit = run.stored_state.last_commit
        may_be_torn = last_commit and find_commit_before_torn_write(run.frames, last_commit)
    if may_be_torn:  # Resolving a torn write requires all views.
        with open_run(directory, max_file_bytes, ALL_PARTS) as run:
            return _build_journal(run)
    return _build_journal(run)


def _build_journal(run: OpenRun) -> Journal:
    path = run.directory / JOURNAL
    size = run.stored_state.journal_end or run.stored_state.journal_size or 0
    inode = run.journal_inode
    max_file_bytes = run.max_file_bytes

    @contextmanager
    def open_frames() -> Iterator[FrameReader]:
        with translate_os_errors(path):
            try:
                file, stat_result = open_regular_file(path)
            except FileNotFoundError:
                raise RunNotFound(f"{path} has been deleted") from None
            with BufferedReader(file) as reader:
                if stat_result.st_ino != inode:
                    raise RunNotFound(f"{path} has been replaced; load the journal again")
                yield FrameReader(reader, size, path, max_file_bytes)

    return Journal(open_frames, run.stored_state.is_owned_by_leviath)
