"""Load every recorded run with the current models, and report what the schemas lack for them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leviath_persistence.codec.audit import find_unknown_keys
from leviath_persistence.codec.load import DOCUMENTS, Document
from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.journal.frames import FrameReader
from leviath_persistence.models.enums import call_with_closed_enums
from leviath_persistence.models.generated import JournalRecord, WebhookEvent
from leviath_persistence.models.validation_errors import MISSING_KEY, UNKNOWN_KEY

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
RUN_DIRECTORY_PATTERNS = "runs/*/*", "journals/*/*", "written/*/*", "vectors/full"

IGNORED_JOURNAL_KEYS = {
    "/ToolBatch/calls/*/execution_id",
    "/ToolBatch/requested_by",
    "/ToolBatch/visit_id",
    "/ToolCallDone/execution_id",
    "/ToolCallDone/outcome",
}
"""Keys of Leviath's records that the journal schema omits, because nothing reads them."""

JOURNAL_RECORD = Document("run.lvr", JournalRecord)
WEBHOOK = Document("webhook", WebhookEvent)


def _read_recordings() -> Iterator[tuple[Document[Any], Path, bytes]]:
    for pattern in RUN_DIRECTORY_PATTERNS:
        for directory in sorted(FIXTURES.glob(pattern)):
            for document in DOCUMENTS:
                path = directory / document.file_name
                if path.is_file():
                    yield document, path, path.read_bytes()
    path = FIXTURES / "api-replies/webhook.json"
    yield WEBHOOK, path, json.loads(path.read_bytes())["body"].encode()
    for path in sorted(FIXTURES.glob("*/*/*/run.lvr")):
        size = path.stat().st_size
        with path.open("rb") as file:
            frames = FrameReader(file, size, str(path), size)
            for frame in frames:
                yield JOURNAL_RECORD, path, frames.read_record(frame)


def _find_faults(document: Document[Any], data: bytes) -> list[Fault]:
    faults = find_unknown_keys(document, data)
    try:
        call_with_closed_enums(document.load, data)
    except InvalidDocument as error:
        faults += error.faults
    return faults


def _format_remedy(key: str, cause: str) -> str:
    if cause == UNKNOWN_KEY:
        return (
            f"The schemas lack the recorded key {key!r}. If it was renamed, add it to the new "
            'key\'s "x-aliases". If it was removed, restore it with "deprecated": true. If it is '
            "new, add it to `properties`."
        )
    if cause == MISSING_KEY:
        return (
            f"Recordings lack the required key {key!r}. If it was renamed, list its old name in "
            'its "x-aliases". If it is new, remove it from `required`, and give it a default.'
        )
    return (
        f"A recorded value of {key!r} no longer loads: {cause}. Make the schema accept that value, "
        'or give the new form its own key and mark this one "deprecated": true.'
    )


def find_recording_errors() -> Iterator[str]:
    """Yield one message for each key that is unknown, missing or invalid in any recording."""
    examples_by_error = defaultdict[tuple[str, str], dict[str, Path]](dict)
    for document, path, data in _read_recordings():
        for pointer, cause in _find_faults(document, data):
            pattern = re.sub(r"/[0-9]+(?=/|$)", "/*", pointer)
            if pattern in IGNORED_JOURNAL_KEYS:
                continue
            key = pattern.rstrip("/*").rpartition("/")[2]
            examples = examples_by_error[key, cause]
            # A journal contains copies of the other documents, so skip errors that are already
            # reported.
            if document is not JOURNAL_RECORD or not examples:
                examples.setdefault(pattern, path)
    for (key, cause), examples in examples_by_error.items():
        lines = [_format_remedy(key, cause)]
        for pattern, path in examples.items():
            lines.append(f"    at {pattern} in {path.relative_to(FIXTURES.parents[1]).as_posix()}")
        yield "\n".join(lines)
