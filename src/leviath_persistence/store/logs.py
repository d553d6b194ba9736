"""The log files of a run's stages."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from leviath_persistence.errors import check_size
from leviath_persistence.store.disk.directory import Directory, open_regular_file
from leviath_persistence.store.disk.names import STAGE_LOGS, Pane, get_log_location


def read_log(
    directory: Directory, stage_index: int, pane: Pane, max_file_bytes: int, start: int = 0
) -> bytes:
    """Return a log's content from offset `start`, or empty bytes if it does not exist."""
    stage, name = get_log_location(stage_index, pane)
    with suppress(FileNotFoundError):
        path = directory.open_subdirectory(STAGE_LOGS).open_subdirectory(stage) / name
        file, stat_result = open_regular_file(path)
        with file:
            check_size(stat_result.st_size - start, max_file_bytes, path)
            file.seek(start)
            return file.readall()
    return b""


def split_lines(data: bytes) -> list[str]:
    # `splitlines` would also split at a carriage return or form feed within a line.
    return data.decode(errors="replace").removesuffix("\n").split("\n") if data else []


def list_logged_stages(directory: Directory) -> Iterator[int]:
    with suppress(FileNotFoundError):
        names = os.listdir(directory.open_subdirectory(STAGE_LOGS).path)
        yield from sorted({int(name) for name in names if name.isascii() and name.isdigit()})


def renumber_logs(directory: Directory, new_index: Mapping[int, int]) -> None:
    """Move each stage's logs to its `new_index`. The caller must hold the write lock."""
    moved_indexes = [old for old in list_logged_stages(directory) if new_index.get(old, old) != old]
    if not moved_indexes:
        return
    logs = directory.open_subdirectory(STAGE_LOGS)
    # Rename in two passes, because one stage's new index may be another's old index.
    for old in moved_indexes:
        os.rename(logs / str(old), logs / f"{old}.moving")
    for old in moved_indexes:
        os.rename(logs / f"{old}.moving", logs / str(new_index[old]))
