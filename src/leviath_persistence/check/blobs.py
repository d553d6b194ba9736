"""Validation of the blob references in a run's window and answer."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from leviath_persistence.errors import Fault
from leviath_persistence.models.generated import Artifact, BlobRef, ContextSnapshot, RunMeta
from leviath_persistence.store.disk.names import BLOBS
from leviath_persistence.store_base.ids import is_blob_name


class _BlobReference(NamedTuple):
    json_path: tuple[str | int, ...]
    sha256: str
    size: int | None


def _find_window_references(context: ContextSnapshot) -> Iterator[_BlobReference]:
    for region_index, region in enumerate(context.regions):
        for entry_index, entry in enumerate(region.entries):
            parts = () if isinstance(entry.content, str) else entry.content
            for part_index, part in enumerate(parts):
                if isinstance(part.body, BlobRef):
                    entry_path = "regions", region_index, "entries", entry_index
                    json_path = *entry_path, "content", part_index, "body"
                    yield _BlobReference(json_path, part.body.sha256, part.body.size)


def _find_answer_references(meta: RunMeta) -> Iterator[_BlobReference]:
    for index, artifact in enumerate(meta.final_output.artifacts if meta.final_output else ()):
        if isinstance(artifact, Artifact) and artifact.sha256:
            size = artifact.size or None  # The default, 0, means that the size is unknown.
            yield _BlobReference(("final_output", "artifacts", index), artifact.sha256, size)


def find_blob_faults(run_directory: Path, document: object) -> Iterator[Fault]:
    """Yield a fault for each blob of the loaded `document` that is missing or of the wrong size."""
    if isinstance(document, ContextSnapshot):
        references = _find_window_references(document)
    elif isinstance(document, RunMeta):
        references = _find_answer_references(document)
    else:
        return
    for json_path, sha256, expected_size in references:
        path = run_directory / BLOBS / sha256
        if not is_blob_name(sha256) or not os.path.isfile(path):
            yield Fault.at(json_path, f"the blob {sha256!r} is missing from {BLOBS}/")
        elif expected_size not in (None, size := path.stat().st_size):
            yield Fault.at(
                json_path, f"the blob {sha256!r} has {size} bytes; expected {expected_size}"
            )
