"""Discovery of the runs and loose documents under a directory."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from leviath_persistence.codec.load import (
    ANSWER_FILE,
    DOCUMENTS,
    META,
    META_FILE,
    VIEWS,
    Document,
    identify_by_keys,
)
from leviath_persistence.errors import PersistenceError
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.directory import read_file
from leviath_persistence.store.disk.names import BLOBS, BLUEPRINT, JOURNAL, STAGE_LOGS
from leviath_persistence.store_base.ids import is_run_id
from leviath_persistence.store_base.store import DEFAULT_MAX_FILE_BYTES

_RUN_FILES = {*VIEWS, JOURNAL}
_RUN_ENTRIES = {*_RUN_FILES, BLOBS, STAGE_LOGS, BLUEPRINT, "fanout.json", "interactions.json"}


def read_checked_file(path: Path) -> bytes:
    # Unlike the store, this follows a link to a run's file, as Leviath does.
    return read_file(str(path), DEFAULT_MAX_FILE_BYTES, follow_links=True)[0]


def try_parse_json(data: bytes) -> Any:
    """Return the JSON value, even of an invalid document, or None if `data` is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    return None


def _find_document_by_suffix(path: Path) -> Document[Any] | None:
    name = path.name.lower()
    return next((document for document in DOCUMENTS if name.endswith(document.file_name)), None)


def identify_document(path: Path, data: bytes) -> Document[Any]:
    """Identify the document type by name suffix, then by keys, then by a name substring."""
    identified = _find_document_by_suffix(path) or identify_by_keys(try_parse_json(data))
    if identified:
        return identified
    for document in DOCUMENTS:
        if document.file_name.removesuffix(".json") in path.name.lower():
            return document
    return META


def _is_loose_document(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    if _find_document_by_suffix(path):
        return True
    try:
        return identify_by_keys(try_parse_json(read_checked_file(path))) is not None
    except (OSError, PersistenceError):
        return True  # It may be a document, so the check reports the error.


def _is_run_directory(directory: Path, entries: list[os.DirEntry[str]]) -> bool:
    """Distinguish a run from a fixture directory, which may also contain a `meta.json`."""
    file_names = {entry.name for entry in entries if not system.is_real_directory(entry)}
    if not file_names & _RUN_FILES:
        return False
    if file_names & {JOURNAL, ANSWER_FILE} or all(entry.name in _RUN_ENTRIES for entry in entries):
        return True
    with suppress(OSError, PersistenceError):
        meta = try_parse_json(read_checked_file(directory / META_FILE))
        return isinstance(meta, dict) and meta.get("run_id") == directory.resolve().name
    return False


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return [entry for entry in entries if not _is_ignored(entry)]


def _is_ignored(entry: os.DirEntry[str]) -> bool:
    """Hidden files include lock files, and the `._meta.json` that macOS adds to an archive."""
    return entry.name.startswith(".") or entry.name == "node_modules"


def _search_directory(root: Path) -> Iterator[Path]:
    unvisited = [root]
    while unvisited:
        directory = unvisited.pop()
        try:
            entries = _list_entries(directory)
        except FileNotFoundError:
            continue
        except OSError:
            # The check reports the error. A volume's `lost+found` is not a run id.
            if directory == root or is_run_id(directory.name):
                yield directory
            continue
        if _is_run_directory(directory, entries):
            yield directory
            continue
        for entry in entries:
            path = Path(entry.path)
            if system.is_real_directory(entry):
                unvisited.append(path)
            elif entry.is_file(follow_symlinks=False) and _is_loose_document(path):
                yield path


def find_targets(path: Path) -> list[Path]:
    """Return `path` if it is a file or a run, and otherwise the runs and documents under it."""
    return sorted(_search_directory(path)) if path.is_dir() else [path]
