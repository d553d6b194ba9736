"""Validation of a file or run directory against what Leviath 0.6.4 accepts."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from leviath_persistence.check.blobs import find_blob_faults
from leviath_persistence.check.discovery import identify_document, read_checked_file, try_parse_json
from leviath_persistence.check.journals import find_stale_views, verify_journal
from leviath_persistence.codec.audit import audit_document, find_unknown_keys
from leviath_persistence.codec.load import (
    ANSWER_FILE,
    DOCUMENTS,
    META,
    META_FILE,
)
from leviath_persistence.commit.answers import decode_answer, format_size_mismatch
from leviath_persistence.errors import InvalidDocument, PersistenceError
from leviath_persistence.store.disk.directory import Directory
from leviath_persistence.store.disk.names import JOURNAL
from leviath_persistence.store.disk.runs_directory import check_not_binary
from leviath_persistence.store_base.ids import is_run_id

_MISSING = "the file is missing"


class Finding(NamedTuple):
    file: Path
    pointer: str
    cause: str


def _build_read_finding(path: Path, error: Exception) -> Finding:
    if isinstance(error, FileNotFoundError):
        return Finding(path, "", _MISSING)
    cause = error.strerror if isinstance(error, OSError) else None
    return Finding(path, "", cause or str(error).removeprefix(str(path)).lstrip(": "))


def _audit_file(path: Path, data: bytes, strict: bool) -> list[Finding]:
    document = identify_document(path, data)
    faults = audit_document(document, data)
    if strict:
        faults += find_unknown_keys(document, data)
    return [Finding(path, *fault) for fault in faults]


def _check_directory_against_meta(directory: Path, meta: Any) -> Iterator[Finding]:
    match meta:
        case {"run_id": str(run_id)}:
            name = os.path.basename(os.path.abspath(directory))
            if not is_run_id(run_id):
                yield Finding(directory / META_FILE, "/run_id", f"{run_id!r} is not a valid run id")
            if run_id != name:
                cause = f"the run id is {run_id!r}; expected the directory name {name!r}"
                yield Finding(directory / META_FILE, "/run_id", cause)
    match meta:
        case {"final_output": dict(descriptor)}:
            try:
                answer = read_checked_file(directory / ANSWER_FILE)
                size = descriptor.get("bytes", 0)
                if type(size) is int and size != len(answer):
                    cause = format_size_mismatch(len(answer), size)
                    yield Finding(directory / META_FILE, f"/{ANSWER_FILE}/bytes", cause)
                decode_answer(answer, str(directory / ANSWER_FILE))
            except (OSError, PersistenceError) as error:
                yield _build_read_finding(directory / ANSWER_FILE, error)


def _check_documents(directory: Path, strict: bool) -> Iterator[Finding]:
    for document in DOCUMENTS:
        path = directory / document.file_name
        try:
            if document is META and not os.path.lexists(path):
                check_not_binary(Directory(str(directory)))
            data = read_checked_file(path)
        except (OSError, PersistenceError) as error:
            if document is META or not isinstance(error, FileNotFoundError):
                yield _build_read_finding(path, error)
            continue
        yield from _audit_file(path, data, strict)
        with suppress(InvalidDocument):  # The audit has reported the cause.
            for fault in find_blob_faults(directory, document.load(data)):
                yield Finding(path, *fault)
        if document is META:
            yield from _check_directory_against_meta(directory, try_parse_json(data))


def _check_journal(directory: Path) -> Iterator[Finding]:
    try:
        verify_journal(directory)
    except (OSError, PersistenceError) as error:
        yield _build_read_finding(directory / JOURNAL, error)


def _check_views(directory: Path) -> Iterator[Finding]:
    with suppress(OSError, PersistenceError):  # The check of that file reports the error.
        for name in find_stale_views(directory):
            if os.path.lexists(directory / name):
                yield Finding(
                    directory / name, "", "is stale and ignored: it does not match the last commit"
                )
            else:
                yield Finding(directory / name, "", _MISSING)


def _check_run(directory: Path, strict: bool) -> list[Finding]:
    if not os.path.lexists(directory / JOURNAL):
        return list(_check_documents(directory, strict))
    findings = [*_check_documents(directory, strict), *_check_journal(directory)]
    if findings:  # A concurrent save can cause a false error, so report only errors that repeat.
        repeated_findings = {*_check_documents(directory, strict), *_check_journal(directory)}
        findings = [finding for finding in findings if finding in repeated_findings]
    return list(dict.fromkeys([*findings, *_check_views(directory)]))


def check_target(path: Path, strict: bool) -> list[Finding]:
    """Return all errors in one file or run directory. With `strict`, unknown keys are errors."""
    if path.is_dir():
        return _check_run(path, strict)
    if path.name == JOURNAL:
        return list(_check_journal(path.parent))
    try:
        data = read_checked_file(path)
        if path.name == ANSWER_FILE:
            decode_answer(data, str(path))
            return []
        return _audit_file(path, data, strict)
    except (OSError, PersistenceError) as error:
        return [_build_read_finding(path, error)]
