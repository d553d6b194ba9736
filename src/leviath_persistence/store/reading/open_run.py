"""Opening of a run directory's views and journal."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import NamedTuple

from leviath_persistence.codec.load import (
    META_FILE,
)
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.commit.stored_state import read_stored_state
from leviath_persistence.commit.views import MaterializedView, Views
from leviath_persistence.errors import RunIdInUse
from leviath_persistence.journal.commit_records import compute_view_checksum
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.store.disk.directory import Directory, open_regular_file
from leviath_persistence.store.disk.names import BLUEPRINT, DELETION_MARKER, JOURNAL


class _DirectoryViews(NamedTuple):
    directory: Directory
    max_file_bytes: int

    def read_views(self, names: Iterable[str]) -> Views:
        views = {}
        for name in names:
            file_data = self.directory.read(name, self.max_file_bytes)
            if file_data is not None:
                data, signature = file_data
                views[name] = MaterializedView(compute_view_checksum(name, data), signature, data)
        return views

    def get_location(self, name: str) -> str:
        return self.directory / name

    def has_deletion_marker(self) -> bool:
        return self.directory.stat_entry(DELETION_MARKER) is not None

    def has_blueprint_file(self) -> bool:
        return self.directory.stat_entry(BLUEPRINT) is not None


@dataclass
class OpenRun(StoredRun):
    directory: Directory
    journal_inode: int


@contextmanager
def open_run(
    directory: Directory, max_file_bytes: int, parts: Iterable[str] = ()
) -> Iterator[OpenRun]:
    """Open a run. `parts` names the views to read in addition to `meta.json`.

    Views are read before the journal, so a concurrent save can make them stale but never newer.
    """
    names = list(dict.fromkeys([META_FILE, *parts]))
    source = _DirectoryViews(directory, max_file_bytes)
    views = source.read_views(names)
    with ExitStack() as cleanup:
        frames = None
        inode = 0
        try:
            file, stat_result = open_regular_file(directory / JOURNAL)
        except FileNotFoundError:
            pass
        else:
            reader = cleanup.enter_context(BufferedReader(file))
            frames = FrameReader(reader, stat_result.st_size, directory / JOURNAL, max_file_bytes)
            inode = stat_result.st_ino
        stored_state = read_stored_state(source, frames, views, names)
        if stored_state.meta is not None:
            _require_same_case(os.path.basename(directory.path), stored_state.meta.run_id)
        yield OpenRun(source, max_file_bytes, frames, stored_state, directory, inode)


def _require_same_case(requested_id: str, run_id: str) -> None:
    """Raise if a case-insensitive file system resolved `requested_id` to a different run."""
    if requested_id != run_id and requested_id.lower() == run_id.lower():
        raise RunIdInUse(
            f"run_id {requested_id!r} resolves to another run, whose id differs only in case"
        )
